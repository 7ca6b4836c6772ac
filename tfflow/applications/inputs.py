"""What interpolation and stabilization share: images in their original format, and the default estimator."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from tfflow.io import images

if TYPE_CHECKING:
    from tfflow.inference.estimator import Estimator


@functools.cache
def load_default_estimator() -> Estimator:
    """Loads the pretrained estimator once for each process."""
    from tfflow.inference.estimator import load

    return load()


def copy_image(image: images.ImageLike, default_name: str) -> np.ndarray:
    """Reads an image file or copies an array, and validates its shape and dtype. A masked array keeps its mask."""
    pixels = images.read_pixels(image) if images.is_path(image) else np.array(image, subok=True)
    images.to_rgb(pixels, images.get_image_name(image, default_name))
    return pixels


def to_float(image: np.ndarray) -> np.ndarray:
    """Converts an image to [H, W, C] of float32, or of float64 if it needs that. Masked values become the mean."""
    pixels = np.atleast_3d(image).astype(np.promote_types(image.dtype, np.float32))
    if np.ma.is_masked(pixels):
        return np.ma.filled(pixels, fill_value=pixels.mean() if np.ma.count(pixels) else 0)
    return np.asarray(pixels)


def restore_format(pixels: np.ndarray, template: np.ndarray, *, value_range: tuple[float, float]) -> np.ndarray:
    """Converts float `pixels` to the shape and dtype of `template`, and clips overshoot to `value_range`."""
    clipped: np.ndarray = np.clip(pixels, *value_range).reshape(template.shape)
    if template.dtype.kind == "f":
        return clipped.astype(template.dtype, copy=False)
    if template.dtype.kind != "b":
        limits = np.iinfo(template.dtype)
        clipped = clipped.clip(limits.min, np.nextafter(limits.max + 0.5, 0, dtype=clipped.dtype))
    rounded: np.ndarray = np.rint(clipped)
    return rounded.astype(template.dtype)
