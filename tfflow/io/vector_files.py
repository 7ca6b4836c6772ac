"""Vectors on a regular grid in physical units, and their CSV, VTK and MAT files."""

import dataclasses
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfflow.io.files import write_atomically

_COLUMNS = ("x", "y", "u", "v", "confidence", "median_residual", "outlier")
_CSV_FORMATS = ("%.10g", "%.10g", "%.7g", "%.7g", "%.4f", "%.4f", "%d")
_VTK_LAST_ARRAY = re.compile(rb"\noutlier 1 (\d+) unsigned_char\n")

_MAT_DESCRIPTION = b"MATLAB 5.0 MAT-file, written by tfflow".ljust(116)
_MAT_HEADER_SIZE = 128
_MAT_TAG = struct.Struct("<II")  # The type of an element, and its size in bytes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorGrid:
    """Vectors on a grid. Each array is [rows, columns], and all but `outlier` are float64.

    Attributes:
        x: The position to the right of the top left pixel's center, in length units.
        y: The position below it.
        u: The velocity to the right, in length units per time unit. It is NaN at a masked point.
        v: The downward velocity.
        confidence: From 0 to 1.
        median_residual: The statistic of the normalized median test, or NaN where it is undefined.
        outlier: Bool, True where the vector fails that test.
        spacing: The distance between adjacent points, in length units.
    """

    x: np.ndarray
    y: np.ndarray
    u: np.ndarray
    v: np.ndarray
    confidence: np.ndarray
    median_residual: np.ndarray
    outlier: np.ndarray
    spacing: float


def _write_csv(path: Path, grid: VectorGrid) -> None:
    table = np.column_stack([getattr(grid, name).ravel() for name in _COLUMNS])
    with path.open("wb") as file:
        np.savetxt(file, table, fmt=_CSV_FORMATS, delimiter=",", header=",".join(_COLUMNS), comments="")


def _is_complete_csv(data: bytes) -> bool:
    """Checks that the last line is terminated and ends a grid row. The format does not store the number of rows."""
    x_values = [line.partition(b",")[0] for line in data.splitlines()[1:]]
    return data.endswith(b"\n") and bool(x_values) and len(x_values) % len(set(x_values)) == 0


def _write_vtk(path: Path, grid: VectorGrid) -> None:
    """Writes legacy structured points. They are binary, because VTK's text reader stops at NaN."""
    row_count, column_count = grid.x.shape
    point_count = grid.x.size
    velocity = np.dstack([grid.u, grid.v, np.zeros_like(grid.u)])
    lines: list[str | np.ndarray] = [
        "# vtk DataFile Version 3.0",
        "tfflow vectors",
        "BINARY",
        "DATASET STRUCTURED_POINTS",
        f"DIMENSIONS {column_count} {row_count} 1",
        f"ORIGIN {grid.x[0, 0]} {grid.y[0, 0]} 0",
        f"SPACING {grid.spacing} {grid.spacing} {grid.spacing}",
        f"POINT_DATA {point_count}",
        "VECTORS velocity double",
        velocity.astype(">f8"),
        "FIELD validation 3",  # By default, VTK reads only the first of several SCALARS sections.
        f"confidence 1 {point_count} double",
        grid.confidence.astype(">f8"),
        f"median_residual 1 {point_count} double",
        grid.median_residual.astype(">f8"),
        f"outlier 1 {point_count} unsigned_char",
        grid.outlier.astype(np.uint8),
    ]
    path.write_bytes(b"".join((line.encode() if isinstance(line, str) else line.tobytes()) + b"\n" for line in lines))


def _is_complete_vtk(data: bytes) -> bool:
    header = _VTK_LAST_ARRAY.search(data)
    return header is not None and len(data) == header.end() + int(header[1]) + 1


def _write_mat(path: Path, grid: VectorGrid) -> None:
    import mat4py

    mat4py.savemat(str(path), {name: getattr(grid, name).tolist() for name in _COLUMNS})
    with path.open("r+b") as file:
        file.write(_MAT_DESCRIPTION)  # It replaces the creation time, so that equal grids give equal files.


def _is_complete_mat(data: bytes) -> bool:
    offset = _MAT_HEADER_SIZE
    for _ in _COLUMNS:
        if offset + _MAT_TAG.size > len(data):
            return False
        _, byte_count = _MAT_TAG.unpack_from(data, offset)
        offset += _MAT_TAG.size + byte_count
    return offset == len(data)


class _VectorFormat(NamedTuple):
    write_fn: Callable[[Path, VectorGrid], None]
    is_complete_fn: Callable[[bytes], bool]


_FORMATS = {
    ".csv": _VectorFormat(_write_csv, _is_complete_csv),
    ".vtk": _VectorFormat(_write_vtk, _is_complete_vtk),
    ".mat": _VectorFormat(_write_mat, _is_complete_mat),
}
VECTOR_SUFFIXES = tuple(_FORMATS)


def has_vector_suffix(path: Path) -> bool:
    """Checks whether `write_vectors` supports the suffix of `path`."""
    return path.suffix.lower() in _FORMATS


def write_vectors(path: Path, grid: VectorGrid) -> None:
    """Writes `grid` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_path:
        _FORMATS[path.suffix.lower()].write_fn(temporary_path, grid)


def is_complete_vector_file(path: Path) -> bool:
    """Checks that a file of `write_vectors` is not truncated. Raises an OSError if it cannot be read."""
    return _FORMATS[path.suffix.lower()].is_complete_fn(path.read_bytes())
