"""Flow visualization: hue encodes direction, and saturation encodes magnitude."""

import math

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.io.flow_files import to_flow_and_mask

# The Middlebury color wheel (Baker et al. 2011) has red, yellow, green, cyan, blue and magenta at these positions.
_KEY_POSITIONS = (0, 15, 21, 25, 36, 49, 55)
_KEY_COLORS = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])
_HUE_COUNT = 1024
_HUE_POSITIONS = np.arange(_HUE_COUNT) * _KEY_POSITIONS[-1] / _HUE_COUNT
_COLOR_WHEEL = np.stack([np.interp(_HUE_POSITIONS, _KEY_POSITIONS, channel) for channel in _KEY_COLORS.T], axis=-1)
_MIN_SCALE = 2.0  # px; keeps a static scene white, where scaling to its largest vector would amplify noise
_MAX_SAMPLE_COUNT = 20_000


def compute_color_scale(vectors: tf.Tensor) -> tf.Tensor:
    """Computes the default magnitude of full saturation: the 99th percentile of an evenly spaced sample.

    Args:
        vectors: Float32 [N, 2], in px. N may be 0.

    Returns:
        A float32 scalar, in px, of at least 2.
    """
    sample_stride = tf.shape(vectors)[0] // _MAX_SAMPLE_COUNT + 1
    magnitudes = tf.norm(vectors[::sample_stride], axis=-1)
    padded_magnitudes = tf.pad(magnitudes, [[0, 1]])  # top_k needs at least one element
    top_percent = tf.math.top_k(padded_magnitudes, k=tf.size(magnitudes) // 100 + 1).values
    return tf.maximum(top_percent[-1], _MIN_SCALE)


def render_flow(flow: tf.Tensor, scale: tf.Tensor | float) -> tf.Tensor:
    """Renders flow in color, with TensorFlow ops only, so that an exported model can contain it.

    Args:
        flow: Float32 [H, W, 2], in px.
        scale: The magnitude, in px, at which the saturation is full.

    Returns:
        Uint8 RGB [H, W, 3].
    """
    u, v = tf.unstack(flow, axis=-1)
    hue_positions = tf.atan2(v, u) * (_HUE_COUNT / (2 * math.pi))
    hue_indices = tf.cast(tf.round(hue_positions), tf.int64) % _HUE_COUNT
    saturation = tf.minimum(tf.sqrt(u * u + v * v) / scale, 1.0)[..., None]
    complementary_colors = tf.gather(tf.constant(255 * (1 - _COLOR_WHEEL), tf.float32), hue_indices)
    return tf.cast(255.5 - saturation * complementary_colors, tf.uint8)  # the extra 0.5 makes the cast round


def colorize(flow: npt.ArrayLike, scale: float | None = None, valid: npt.ArrayLike | None = None) -> np.ndarray:
    """Renders flow with the Middlebury color wheel.

    Args:
        flow: [H, W, 2], (u, v) in px.
        scale: The magnitude, in px, at which the saturation is full. The default is the 99th percentile of this flow.
            Pass the same value to make visualizations comparable.
        valid: Bool [H, W], False where the flow is invalid.

    Returns:
        Uint8 RGB [H, W, 3]. Invalid pixels are black.
    """
    vectors, valid_mask = to_flow_and_mask(flow, valid)
    if scale is not None and not scale > 0:
        raise InputError(f"scale must be a positive number of pixels, got {scale}")
    color_scale = compute_color_scale(vectors[valid_mask]) if scale is None else float(scale)
    visualization: np.ndarray = render_flow(vectors, color_scale).numpy()
    visualization[~valid_mask] = 0
    return visualization
