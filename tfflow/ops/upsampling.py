"""Image-guided convex upsampling of channels-first tensors."""

import tensorflow as tf

from tfflow.ops import channels_first, sampling
from tfflow.ops.channels_first import BLOCK_OFFSETS

# The weights of 2x bilinear upsampling, in sixteenths: nearest, horizontal, vertical and diagonal coarse pixel.
_BILINEAR_WEIGHTS = (9, 3, 3, 1)


def _gather_3x3_neighbors(tensor: tf.Tensor) -> dict[tuple[int, int], tf.Tensor]:
    offsets = sampling.make_window_offsets(radius=1)
    return dict(zip(offsets, channels_first.gather_neighbors(tensor, offsets), strict=True))


def upsample_convex(values: tf.Tensor, logits: tf.Tensor, guide: tf.Tensor, edge_sensitivity: tf.Tensor) -> tf.Tensor:
    """Upsamples by a factor of 2. Each fine pixel is a convex combination of the four coarse pixels around it.

    With zero `logits` and zero `edge_sensitivity` this is bilinear interpolation.

    Args:
        values: Float32 [C, B, H, W].
        logits: Float32 [16, B, H, W]. For each of the four fine pixels, what is added to the four log weights.
        guide: Float32 [4, B, H, W], a grayscale image of the fine resolution after `space_to_depth`.
        edge_sensitivity: Float32 [B, H, W]. What a coarse pixel's logit loses per unit of difference between its mean
            intensity and the fine pixel's intensity.

    Returns:
        Float32 [C, B, 2H, 2W].
    """
    coarse_guide = tf.reduce_mean(guide, axis=0)
    neighbor_values = _gather_3x3_neighbors(values)
    neighbor_intensities = _gather_3x3_neighbors(coarse_guide)
    bilinear_logits = tf.math.log(channels_first.make_channel_constant(_BILINEAR_WEIGHTS))
    subpixels = zip(BLOCK_OFFSETS, tf.split(logits, len(BLOCK_OFFSETS)), tf.unstack(guide), strict=True)
    subpixel_values = []
    for (subpixel_x, subpixel_y), subpixel_logits, intensity in subpixels:
        direction_x = 2 * subpixel_x - 1
        direction_y = 2 * subpixel_y - 1
        offsets = [(dx * direction_x, dy * direction_y) for dx, dy in BLOCK_OFFSETS]
        intensity_differences = tf.abs(tf.stack([neighbor_intensities[offset] for offset in offsets]) - intensity)
        total_logits = subpixel_logits + bilinear_logits - edge_sensitivity * intensity_differences
        weights = tf.unstack(channels_first.compute_softmax(total_logits))
        terms = [weight * neighbor_values[offset] for weight, offset in zip(weights, offsets, strict=True)]
        subpixel_values.append(tf.add_n(terms))
    return channels_first.depth_to_space(tf.stack(subpixel_values))
