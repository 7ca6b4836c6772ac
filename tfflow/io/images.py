"""Image files and arrays. Within the package an image is an RGB array [H, W, 3] of any numeric dtype."""

import contextlib
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

import cv2
import numpy as np
import numpy.typing as npt
import PIL.Image

from tfflow.core.errors import InputError
from tfflow.io import tiff
from tfflow.io.files import read_bytes, write_bytes
from tfflow.io.limits import MAX_PIXELS, check_image_size
from tfflow.io.paths import PathLike

WRITABLE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm")
FRAME_SUFFIXES = (*WRITABLE_SUFFIXES, ".pgm", ".pnm", ".jp2")
UNCOMPRESSED_PNG_OPTIONS = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)

_WEBP_FLAGS_OFFSET = 20
_WEBP_ANIMATION_FLAG = 0x02
_ANIMATION_FORMATS = ("PNG", "GIF", "WEBP")
_QUARTILE_SAMPLE_COUNT = 10_000
_MIN_LEVELS_FOR_QUARTILES = 8
_MAX_FLOAT32_MAGNITUDE = 1e38

ImageLike = PathLike | npt.ArrayLike


def _has_several_frames(header: PIL.Image.Image) -> bool:
    return header.format in _ANIMATION_FORMATS and getattr(header, "is_animated", False)


def _has_webp_animation_flag(path: Path) -> bool:
    """Reads the flag directly, because Pillow cannot open a truncated WebP file."""
    try:
        with path.open("rb") as file:
            header = file.read(_WEBP_FLAGS_OFFSET + 1)
    except OSError:
        return False
    return header[8:16] == b"WEBPVP8X" and bool(int.from_bytes(header[_WEBP_FLAGS_OFFSET:]) & _WEBP_ANIMATION_FLAG)


def is_animation(path: Path) -> bool:
    """Checks from its header whether a file is a PNG, GIF or WebP with several frames.

    An unreadable .gif file counts as an animation, as does an unreadable WebP file whose header declares one, so that
    the video reader reports it.
    """
    try:
        with warnings.catch_warnings(action="ignore"), PIL.Image.open(path) as header:
            return _has_several_frames(header)
    except OSError, ValueError, PIL.Image.DecompressionBombError:
        return path.suffix.lower() == ".gif" or _has_webp_animation_flag(path)


def _check_still_image(path: PathLike, data: bytes) -> None:
    """Rejects the contents `data` of an oversized or animated image file. Corruption is left to the decoder."""
    try:
        with warnings.catch_warnings(action="ignore"), PIL.Image.open(io.BytesIO(data)) as header:
            width, height = header.size
            is_animated = _has_several_frames(header)
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{path}: exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except OSError, ValueError:
        return
    check_image_size(path, width=width, height=height)
    if is_animated:
        raise InputError(f"{path}: is an animation, not one image; pass it as the only input")


def decode_image(path: PathLike, flags: int) -> np.ndarray:
    """Reads an image file with `cv2.imdecode`, whose `flags` select the channels and the dtype."""
    data = read_bytes(path)
    _check_still_image(path, data)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        cause = "is not an image, or is truncated or corrupt" if data else "is empty"
        raise InputError(f"{path}: {cause}")
    return pixels


def read_pixels(path: PathLike) -> np.ndarray:
    """Reads an image file in its display orientation, without changing its values.

    Returns:
        Grayscale [H, W] or RGB [H, W, 3] in the file's dtype. Floating-point values may be NaN.
    """
    if not tiff.is_tiff(path):
        return decode_image(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    page_count = tiff.count_pages(path)
    if page_count > 1:
        raise InputError(
            f"{path}: has {page_count} pages, so it is a frame sequence, not one image; pass it as the only input"
        )
    return next(tiff.read_pages(path))


def read_image(path: PathLike) -> np.ndarray:
    """Reads an image file in its display orientation, without alpha.

    Returns:
        RGB [H, W, 3] of uint8, uint16 or float32, depending on the file's bit depth.
    """
    return to_image(path, str(path))


def read_mask(path: PathLike) -> np.ndarray:
    """Reads an image file as a bool mask [H, W] that is true where the image is not black."""
    red, green, blue = np.moveaxis(to_rgb(path, str(path)), -1, 0)
    mask: np.ndarray = (red != 0) | (green != 0) | (blue != 0)
    return mask


def to_rgb(image: ImageLike, name: str) -> np.ndarray:
    """Converts an image to three channels.

    Args:
        image: A path, or an array [H, W] or [H, W, C] with 1 to 4 channels. Alpha is dropped.
        name: The image's name in error messages.

    Returns:
        RGB [H, W, 3] in the input's dtype. A masked array keeps its mask.
    """
    pixels = read_pixels(image) if is_path(image) else np.asanyarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or not pixels.size:
        raise InputError(f"{name}: expected an image of shape [H, W] or [H, W, 1|3|4], got {list(np.shape(pixels))}")
    height, width, channel_count = pixels.shape
    check_image_size(name, width=width, height=height)
    if pixels.dtype.kind not in "buif":
        raise InputError(f"{name}: expected uint8, uint16 or float pixels, got {pixels.dtype}")
    if channel_count >= 3:
        return pixels[..., :3]
    return pixels[..., :1].repeat(3, axis=-1)


def check_finite(pixels: np.ndarray, name: str) -> None:
    """Raises an InputError that starts with `name` if `pixels` has a NaN or an infinity."""
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise InputError(f"{name}: has NaN or infinite pixels outside any mask")


def _rescale_to_float32_range(pixels: np.ndarray) -> np.ndarray:
    """Centers `pixels` so that float32 resolves their typical values, and scales them if they are out of its range."""
    values = pixels / np.float64(2)  # Halved, so that no difference overflows.
    sample_stride = values.size // _QUARTILE_SAMPLE_COUNT | 1
    # Each distinct value counts once, so that a frequent no-data value has little influence.
    levels = np.unique(values.flat[::sample_stride])
    if len(levels) < _MIN_LEVELS_FOR_QUARTILES:
        center = levels[np.argmin(np.abs(levels))]
        interquartile_range = 0.0
    else:
        lower_quartile, center, upper_quartile = levels[len(levels) * np.arange(1, 4) // 4]
        interquartile_range = upper_quartile - lower_quartile
    values -= center
    max_magnitude = max(values.max(), -values.min())
    if max_magnitude > _MAX_FLOAT32_MAGNITUDE:
        scale = max(1.0, interquartile_range)
    elif 0 < max_magnitude < 1:
        scale = max_magnitude
    else:
        scale = 1.0
    rescaled: np.ndarray = np.clip(values / scale, -_MAX_FLOAT32_MAGNITUDE, _MAX_FLOAT32_MAGNITUDE)
    return rescaled


def narrow_dtype(pixels: np.ndarray) -> np.ndarray:
    """Converts pixels to a dtype that the models accept.

    Args:
        pixels: Finite values of any shape and numeric dtype.

    Returns:
        A contiguous array of the same shape. Bool becomes uint8, uint8 and uint16 are kept, and any other dtype
        becomes float32. Values of a dtype that float32 cannot represent are shifted and may be scaled.
    """
    if pixels.dtype.kind in "bu" and pixels.itemsize <= 2:
        return np.ascontiguousarray(pixels, f"u{pixels.itemsize}")
    if not np.can_cast(pixels.dtype, np.float32):
        pixels = _rescale_to_float32_range(pixels)
    return np.ascontiguousarray(pixels, np.float32)


def to_image(image: ImageLike, name: str) -> np.ndarray:
    """Converts a path or an array to finite RGB [H, W, 3] of uint8, uint16 or float32. Errors start with `name`."""
    pixels = np.asarray(to_rgb(image, name))
    check_finite(pixels, name)
    return narrow_dtype(pixels)


def is_path(image: object) -> TypeGuard[PathLike]:
    """Checks whether `image` is a file path rather than an array."""
    return isinstance(image, str | os.PathLike)


def get_image_name(image: ImageLike, default_name: str) -> str:
    """Returns the name of `image` in error messages: its path, or `default_name` for an array."""
    return os.fspath(image) if is_path(image) else default_name


def check_same_size(arrays_by_name: dict[str, np.ndarray]) -> None:
    """Raises an InputError if the arrays [H, W, ...] differ in height or width."""
    if len({array.shape[:2] for array in arrays_by_name.values()}) > 1:
        sizes = ", ".join(f"{name} is {array.shape[1]}x{array.shape[0]}" for name, array in arrays_by_name.items())
        raise InputError(f"sizes differ: {sizes}")


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Converts an image to uint8 for display. The value range of any other dtype is mapped to 0 to 255."""
    if image.dtype == np.uint8:
        return image
    return cv2.normalize(image, np.empty(0), alpha=0, beta=255, norm_type=cv2.NORM_MINMAX, dtype=cv2.CV_8U)


def encode_image(image: np.ndarray, suffix: str = ".png", options: Sequence[int] = ()) -> bytes:
    """Encodes an image.

    Args:
        image: RGB [H, W, 3] or grayscale [H, W], in a dtype that the format supports.
        suffix: The file suffix that selects the format.
        options: The parameters for `cv2.imencode`.

    Returns:
        The file's contents.
    """
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    elif suffix == ".ppm":  # PPM has no grayscale mode.
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    with contextlib.suppress(cv2.error):
        is_encoded, data = cv2.imencode(suffix, image, options)
        if is_encoded:
            return data.tobytes()
    raise InputError(f"a {suffix} file cannot store {image.shape[1]}x{image.shape[0]} pixels; write .png instead")


def get_image_suffix(path: PathLike) -> str:
    """Returns the lowercase suffix of `path`, and rejects one that is not in `WRITABLE_SUFFIXES`."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITABLE_SUFFIXES:
        raise InputError(f"{path}: an image's name must end in one of {', '.join(WRITABLE_SUFFIXES)}")
    return suffix


def write_image(path: PathLike, image: np.ndarray, options: Sequence[int] = ()) -> None:
    """Writes an RGB [H, W, 3] or grayscale [H, W] image atomically, with the `options` of `encode_image`."""
    write_bytes(path, encode_image(image, get_image_suffix(path), options))
