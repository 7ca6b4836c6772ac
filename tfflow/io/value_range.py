"""Conversion of a source's frames to 8 bits, with one mapping for all of them so that a video does not flicker."""

import functools
from collections.abc import Callable

import numpy as np

from tfflow.io.frame_sequence import FrameSequence
from tfflow.io.sources import LiveSource, iterate_intact_frames


def _find_value_range(source: FrameSequence | LiveSource, *, is_float: bool) -> tuple[float, float]:
    """Returns the values of black and white. Only an integer video states them, so other sequences are read for it."""
    if isinstance(source, LiveSource) or not (source.image_sources or is_float):
        return 0, 1 if is_float else np.iinfo(np.uint16).max
    min_value = 0.0
    max_value = 1.0
    for frame in iterate_intact_frames(source.read_frames()):
        min_value = min(min_value, float(frame.pixels.min()))
        max_value = max(max_value, float(frame.pixels.max()))
    if is_float:
        return min_value, max_value
    return 0, 2 ** int(max_value).bit_length() - 1  # Cameras store 10 to 14 bits in 16, without scaling them.


def make_uint8_converter(source: FrameSequence | LiveSource) -> Callable[[np.ndarray], np.ndarray]:
    """Makes a function that converts the pixels [H, W, 3] of any frame of `source` to uint8."""
    get_value_range = functools.cache(functools.partial(_find_value_range, source))

    def convert_pixels(pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8:
            return pixels
        black, white = get_value_range(is_float=pixels.dtype.kind == "f")
        scale = 255 / (white - black)
        levels: np.ndarray = np.rint(pixels * np.float32(scale) - np.float32(black * scale))
        return levels.clip(0, 255).astype(np.uint8)

    return convert_pixels
