"""The files that store an estimate: flow, confidence and occlusion, and flow in denseflow's JPEG layout."""

import dataclasses
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.flow_files import FLO_HEADER, FLO_MAGIC, read_flow, write_flow
from tfflow.io.vector_files import VECTOR_SUFFIXES, has_vector_suffix, is_complete_vector_file

_TRAILERS_BY_SUFFIX = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}
_FLO_BYTES_PER_PIXEL = 8


@dataclasses.dataclass(frozen=True)
class StorageConfig(Config):
    """The file format for the flow of a frame sequence."""

    format: str = define_field(
        "flo",
        "Sequences: the format of the flow files. jpg is denseflow's layout; csv, vtk and mat are vectors on a grid.",
        choices=("flo", "png", "pfm", "npy", "jpg", "csv", "vtk", "mat"),
    )
    bound: float = define_field(
        20.0, "--format=jpg: the magnitude in pixels at which u and v are clipped.", minimum=0.01, maximum=10_000
    )

    @property
    def is_vector_format(self) -> bool:
        """Whether the files hold vectors on a grid, instead of dense flow."""
        return f".{self.format}" in VECTOR_SUFFIXES


def write_results(arrays_by_path: dict[Path, np.ndarray]) -> None:
    """Writes each array in the format of its path's suffix.

    Args:
        arrays_by_path: Flow [H, W, 2] in pixels, or confidence or occlusion [H, W] from 0 to 1. The latter are written
            as 8-bit grayscale images, with 255 for 1.
    """
    for path, array in arrays_by_path.items():
        if array.ndim == 3:
            write_flow(path, array)
        else:
            images.write_image(path, np.rint(array * np.float32(255)).astype(np.uint8))


def is_complete_file(path: Path) -> bool:
    """Checks that a result file exists and is not truncated, as even a renamed file can be after a power failure."""
    try:
        if has_vector_suffix(path):
            return is_complete_vector_file(path)
        with path.open("rb", buffering=0) as file:
            header = file.read(FLO_HEADER.size)
            file_size = file.seek(0, os.SEEK_END)
            if header.startswith(FLO_MAGIC):
                _, width, height = FLO_HEADER.unpack(header)
                return bool(file_size == FLO_HEADER.size + _FLO_BYTES_PER_PIXEL * width * height)
            trailer = _TRAILERS_BY_SUFFIX.get(path.suffix)
            if trailer:
                file.seek(-len(trailer), os.SEEK_END)
                return file.read() == trailer
        read_flow(path)
    except OSError, struct.error, InputError:
        return False
    return True


def get_denseflow_names(index: int, *, gap: int = 1) -> list[str]:
    """Returns denseflow's file names of u and v for the pair `index`, whose frames are `gap` apart."""
    gap_infix = f"_p{gap}" if gap > 1 else ""
    return [f"flow_{axis}{gap_infix}_{index:05d}.jpg" for axis in "xy"]


def write_denseflow(paths: Sequence[Path], flow: np.ndarray, *, bound: float) -> int:
    """Writes flow as two 8-bit grayscale JPEG files.

    Args:
        paths: The files for u and v.
        flow: Float [H, W, 2], in pixels.
        bound: The value in pixels that maps to 255. Its negative maps to 0.

    Returns:
        The number of vectors with a clipped component.
    """
    scaled_flow = 255 * (flow.astype(np.float64) + bound) / (2 * bound)
    quantized_flow = np.rint(np.clip(scaled_flow, 0, 255)).astype(np.uint8)
    for path, component in zip(paths, cv2.split(quantized_flow), strict=True):
        images.write_image(path, component)
    max_components = np.maximum(*cv2.split(np.abs(flow)))
    return int(np.count_nonzero(max_components > bound))


def read_denseflow(paths: Sequence[Path], *, bound: float) -> np.ndarray:
    """Reads the files of `write_denseflow` as float32 flow [H, W, 2] in pixels."""
    quantized_flow = np.dstack([images.decode_image(path, cv2.IMREAD_GRAYSCALE) for path in paths])
    return quantized_flow.astype(np.float32) * np.float32(2 * bound / 255) - np.float32(bound)
