"""The initial flow of a pair of video frames, and the tests of whether it is accurate enough to skip updates."""

import tensorflow as tf

from tfflow.models import sizes
from tfflow.models.base import INITIAL_FLOW_STRIDE
from tfflow.models.pyramid.feature_encoder import StageInputs
from tfflow.models.pyramid.motion_features import warp_features
from tfflow.ops import channels_first, sampling
from tfflow.runtime.shapes import get_spatial_size

VALIDATION_STRIDE = 8  # The stride of the features that validate a warm start.

_MIN_SIMILARITY = 0.3  # Correct vectors on a faint, noisy wall often have a similarity below 0.7.
_MAX_MISMATCHED_FRACTION = 0.02
_MIN_IN_BOUNDS_FRACTION = 0.75
_MAX_STATIC_DISPLACEMENT = 0.3  # In image pixels.
_MIN_STATIC_FRACTION = 0.5


def predict_initial_flow(previous_flow: tf.Tensor) -> tf.Tensor:
    """Predicts the flow of a pair from that of the preceding pair, assuming constant velocity.

    Args:
        previous_flow: Float32 [B, H, W, 2] in pixels, the flow from the preceding frame to image1.

    Returns:
        Float32 [B, H'/4, W'/4, 2] in pixels of its own grid, where H' and W' are the padded size.
    """
    pooled_flow = sampling.average_pool(sizes.pad_to_multiple(previous_flow), factor=INITIAL_FLOW_STRIDE)
    return sampling.forward_warp_flow(pooled_flow / INITIAL_FLOW_STRIDE)


def _count_pixels(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(mask, tf.float32), axis=(1, 2))


def is_warm_start_valid(initial_flow: tf.Tensor, inputs1: StageInputs, inputs2: StageInputs) -> tf.Tensor:
    """Tests whether most pixels stay in the image under a flow, and nearly all of those map to a similar descriptor.

    The coarsest level then adds little, and could replace the motion of a repeating pattern by a shorter alias.

    Args:
        initial_flow: Float32 [B, h, w, 2] of any size, in pixels of its own grid.
        inputs1: The features of image1.
        inputs2: The features of image2.

    Returns:
        Bool [B].
    """
    flow = sizes.resize_flow(channels_first.from_channels_last(initial_flow), get_spatial_size(inputs1.features))
    similarity = tf.reduce_sum(inputs1.features * warp_features(inputs2.features, flow), axis=-1)
    is_unpadded, is_in_bounds = channels_first.compute_in_bounds_masks(flow, inputs1.unpadded_fraction)
    in_bounds_count = _count_pixels(is_in_bounds)
    mismatched_count = _count_pixels(is_in_bounds & (similarity < _MIN_SIMILARITY))
    has_few_mismatches = mismatched_count < _MAX_MISMATCHED_FRACTION * in_bounds_count
    stays_in_bounds = in_bounds_count > _MIN_IN_BOUNDS_FRACTION * _count_pixels(is_unpadded)
    return has_few_mismatches & stays_in_bounds


def is_camera_static(initial_flow: tf.Tensor) -> tf.Tensor:
    """Tests whether most vectors are near zero. The flow of a moving camera changes far more between frames.

    Args:
        initial_flow: The result of `predict_initial_flow`.

    Returns:
        A bool scalar, for the entire batch.
    """
    is_static = tf.reduce_max(tf.abs(initial_flow), axis=-1) < _MAX_STATIC_DISPLACEMENT / INITIAL_FLOW_STRIDE
    return tf.reduce_mean(tf.cast(is_static, tf.float32)) > _MIN_STATIC_FRACTION
