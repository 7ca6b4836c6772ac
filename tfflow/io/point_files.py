"""Tables of points, as spreadsheets, ImageJ, napari and NumPy save them."""

import csv
import math
import re
from typing import NamedTuple

import numpy as np

from tfflow.core.errors import InputError
from tfflow.io.files import read_text

_DELIMITERS = ";\t, "  # in order of precedence: beside the first two, a comma is a decimal separator
_UNIT_PATTERN = re.compile(r" *(\(.*?\)|\[.*?\])")  # as in the column name "x (px)"
# The patterns of the names of the x and y columns, in order of precedence.
_COLUMN_PATTERNS = (
    ("x", "y"),
    (r"(.*[\W_])?x([\W_].*|\d+)?", r"(.*[\W_])?y([\W_].*|\d+)?"),
    ("col|column", "row"),
)
_NAPARI_HEADER = ["index", "axis-0", "axis-1"]
_SUMMARY_LABELS = frozenset(("total", "sum", "mean", "average"))


class _Header(NamedTuple):
    line_number: int
    column_count: int
    coordinate_indices: tuple[int, ...]  # of x and y


def _parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_numbers(line: str, delimiter: str) -> int:
    return sum(_parse_number(cell) is not None for cell in _split_cells(line, delimiter))


def _find_coordinate_columns(names: list[str]) -> tuple[int, ...] | None:
    """Returns the indices of x and y in the lowercase `names`, or None unless exactly one column matches each."""
    if names == _NAPARI_HEADER:
        return 2, 1
    for patterns in _COLUMN_PATTERNS:
        x_indices, y_indices = (
            [index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns
        )
        if len(x_indices) == len(y_indices) == 1 and x_indices != y_indices:
            return x_indices[0], y_indices[0]
    return None


def _find_header(lines: dict[int, str], delimiter: str) -> _Header | None:
    """Finds the last line before the data that names x and y. It may be a comment, with a delimiter of its own."""
    header = None
    for line_number, line in lines.items():
        if not line.startswith("#") and _count_numbers(line, delimiter) >= 2:
            break
        text = _UNIT_PATTERN.sub("", line.removeprefix("#")).casefold()
        for header_delimiter in _DELIMITERS if line.startswith("#") else delimiter:
            names = _split_cells(text, header_delimiter)
            if indices := _find_coordinate_columns(names):
                header = _Header(line_number, len(names), indices)
                break
    return header


def _parse_point(cells: list[str], header: _Header | None) -> list[float] | None:
    """Returns (x, y), or None for an invalid row. Cells beyond the header may be the halves of decimal commas."""
    if header is None:
        cells = [cell for cell in cells if cell]
    elif len(cells) > max(header.coordinate_indices) and not any(cells[header.column_count :]):
        cells = [cells[index] for index in header.coordinate_indices]
    else:
        return None
    point = [value for value in map(_parse_number, cells) if value is not None and math.isfinite(value)]
    return point if len(point) == len(cells) == 2 else None


def _parse_points(lines: dict[int, str], *, name: str) -> list[list[float]]:
    rows = {line_number: line for line_number, line in lines.items() if not line.startswith("#")}
    delimiter = max(_DELIMITERS, key=lambda candidate: sum(_count_numbers(row, candidate) > 1 for row in rows.values()))
    header = _find_header(lines, delimiter)
    points: list[list[float]] = []
    for line_number, row in rows.items():
        if header and line_number <= header.line_number:
            continue
        cells = _split_cells(row.casefold(), delimiter)
        if not points and not _count_numbers(row, delimiter):  # a title, or a header without both names
            if header is None and not {"x", "y"}.isdisjoint(cells):
                raise InputError(f"{name}, line {line_number}: expected one column x and one column y, got {row!r}")
            continue
        if not _SUMMARY_LABELS.isdisjoint(cells):
            raise InputError(f"{name}, line {line_number}: is a summary, not a point; delete {row!r}")
        point = _parse_point(cells, header)
        if point is None:
            expected = "two numbers, or columns named x and y"
            if header:
                expected = f"{header.column_count} cells with numbers in the columns x and y"
            raise InputError(f"{name}, line {line_number}: expected {expected}, got {row!r}")
        points.append(point)
    return points


def read_points(path: str) -> np.ndarray:
    """Reads points from the columns named x and y of a CSV file, or from its only two columns.

    Args:
        path: A UTF-8 file whose cells are separated by commas, semicolons, tabs or spaces. The header is optional, and
            titles may precede it. Lines that start with "#" are comments.

    Returns:
        Float64 [N, 2], (x, y) in px.
    """
    numbered_lines = enumerate(read_text(path).splitlines(), start=1)
    lines = {line_number: line.strip(" ") for line_number, line in numbered_lines if line.strip(_DELIMITERS)}
    try:
        points = _parse_points(lines, name=path)
    except csv.Error as error:
        raise InputError(f"{path}: is not a CSV file: {error}") from None
    if not points:
        raise InputError(f"{path}: has no points; expected an x and a y on each line")
    return np.array(points)
