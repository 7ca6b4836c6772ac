"""Limits on the memory that an input can make a decoder allocate, and on the time that it can block a reader."""

from tfflow.core.errors import InputError

MAX_PIXELS = 40_000_000  # 8K has 33 million.
MAX_SIDE = 65_535  # In pixels; the same limit as JPEG's.
MAX_REMAP_SIDE = 32_766  # In pixels; the limit of `cv2.remap`.
DEFAULT_TIMEOUT_SECONDS = 30.0  # For the next frame of a live source.
MAX_TIMEOUT_SECONDS = 1_000_000


def check_image_size(name: object, *, width: int, height: int) -> None:
    """Raises an InputError that starts with `name` if the size exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"{name}: {width}x{height} exceeds the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side")


def check_remap_size(*, width: int, height: int) -> None:
    """Raises an InputError if an image of this size is too large for `cv2.remap`."""
    if max(width, height) > MAX_REMAP_SIDE:
        raise InputError(f"{width}x{height}: an image to warp is limited to {MAX_REMAP_SIDE:,} pixels a side")
