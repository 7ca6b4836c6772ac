"""Working resolutions, padding and resizing. A size is Python integers if the image size is static, else tensors."""

import tensorflow as tf

from tfflow.models.config import SIZE_MULTIPLE
from tfflow.ops import channels_first, sampling
from tfflow.runtime.control_flow import constant_fold
from tfflow.runtime.shapes import Size, get_spatial_size

# The largest working resolution of each level. The cost of global matching grows with the square of the area.
MAX_PIXELS_BY_STRIDE = {16: 700_000, 8: 2_200_000, 4: 2_200_000, 2: 9_000_000}
_MAX_HALVING_COUNT = 2


def round_up_size(size: Size) -> Size:
    """Rounds (height, width) up to multiples of 32. Images with the same rounded size share one XLA compilation."""
    height, width = (-(-side // SIZE_MULTIPLE) * SIZE_MULTIPLE for side in size)
    return height, width


@constant_fold
def compute_working_size(size: Size, *, scale: float, max_pixels: int, min_pixels: int = 0) -> tf.Tensor:
    """Scales a size within limits on its area, and rounds it up to multiples of 32.

    Args:
        size: The (height, width) of the image.
        scale: The requested scale factor.
        max_pixels: The scale is reduced to keep the area near this limit.
        min_pixels: A scale below 1 is raised, at most to 1, to keep the area above this limit.

    Returns:
        The working (height, width).
    """
    sides = tf.cast(size, tf.float32)
    area = tf.reduce_prod(sides)
    min_scale = tf.minimum(1.0, tf.sqrt(min_pixels / area))
    max_scale = tf.sqrt(max_pixels / area)
    clamped_scale = tf.minimum(tf.maximum(float(scale), min_scale), max_scale)
    scaled_sides = tf.cast(sides * clamped_scale, tf.int32)
    # Rounding up can multiply the area of a very thin image, so the long side has its own limit.
    max_side = max_pixels // (2 * SIZE_MULTIPLE)
    scaled_sides = tf.clip_by_value(scaled_sides, 1, max_side)
    return tf.stack(round_up_size(tf.unstack(scaled_sides)))


def compute_level_size(size: Size, *, scale: float, stride: int, min_pixels: int) -> Size:
    """Computes the (height, width), in image pixels, at which the level of `stride` works on a padded image."""
    max_pixels = MAX_PIXELS_BY_STRIDE[min(stride, max(MAX_PIXELS_BY_STRIDE))]
    level_size: Size = compute_working_size(size, scale=scale, max_pixels=max_pixels, min_pixels=min_pixels)
    return level_size


def pad_to_multiple(feature_map: tf.Tensor) -> tf.Tensor:
    """Replicates the last row and column of [B, H, W, C] up to multiples of 32. Resizing would blur motion edges."""
    height, width = get_spatial_size(feature_map)
    padded_height, padded_width = round_up_size((height, width))
    right_padding = tf.tile(feature_map[:, :, -1:], [1, 1, padded_width - width, 1])
    feature_map = tf.concat([feature_map, right_padding], axis=2)
    bottom_padding = tf.tile(feature_map[:, -1:], [1, padded_height - height, 1, 1])
    return tf.concat([feature_map, bottom_padding], axis=1)


@constant_fold
def _compute_intermediate_size(size: Size, target_size: Size) -> tf.Tensor:
    """Computes half of `size` if `target_size` is smaller than that, else `target_size`."""
    sides = tf.stack(size)
    target_sides = tf.stack(target_size)
    needs_halving = tf.reduce_all(sides > 2 * target_sides) | (sides > 3 * target_sides)
    return tf.where(needs_halving, (sides + 1) // 2, target_sides)


def resize_image(image: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes an image bilinearly. A large reduction is split into halvings, because a single step would alias.

    Args:
        image: Float32 [B, H, W, C].
        size: The output (height, width).

    Returns:
        Float32 [B, height, width, C].
    """
    for _ in range(_MAX_HALVING_COUNT):  # Unrolled, because XLA rejects a loop whose shapes change.
        intermediate_size = _compute_intermediate_size(get_spatial_size(image), size)
        image = sampling.resize_bilinear(image, intermediate_size)
    return sampling.resize_bilinear(image, size)


def resize_flow(flow: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes a flow field and rescales its vectors.

    Args:
        flow: Float32 [2, B, h, w], in pixels of its own grid.
        size: The output (height, width).

    Returns:
        Float32 [2, B, height, width], in pixels of the output grid.
    """
    input_extent = tf.cast(channels_first.get_size(flow)[::-1], tf.float32)
    output_extent = tf.cast(size[::-1], tf.float32)
    scale = tf.reshape(output_extent / input_extent, [2, 1, 1, 1])
    return channels_first.resize_bilinear(flow * scale, size)
