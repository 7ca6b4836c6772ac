"""The sizes at which images are processed, and the transfer of an estimate from one level or scale to the next.

A size is a pair of Python integers for a static input shape, and of tensors otherwise.
"""

import tensorflow as tf

from tfflow.models.legacy.config import DecoderLevelConfig
from tfflow.models.legacy.motion_features import FlowEstimate
from tfflow.models.sizes import compute_working_size
from tfflow.ops import sampling
from tfflow.runtime.control_flow import constant_fold
from tfflow.runtime.shapes import Size, get_spatial_size

MAX_MATCHING_PIXELS = 640_000  # the cost of global matching is quadratic in the area
MAX_DETAIL_PIXELS = 2_200_000  # for the networks; larger images get their last detail from variational refinement
_MIN_PIXELS = 100_000  # a smaller image is cheap already, so it is not downscaled
_MIN_DETAIL_AREA_RATIO = 1.4  # from which the detail size gets its own fine updates
_MERGE_SHARPNESS = 4.0  # high enough that two motions are rarely averaged, yet continuous, so rounding cannot flip it
_MERGE_WINDOW = 5  # feature-map pixels over which the confidence logits are averaged


def compute_matching_size(size: Size, *, scale: float) -> Size:
    """Computes the (height, width) in px at which an image of `size` is matched globally."""
    matching_size: Size = compute_working_size(
        size, scale=scale, max_pixels=MAX_MATCHING_PIXELS, min_pixels=_MIN_PIXELS
    )
    return matching_size


def compute_detail_size(size: Size, *, scale: float) -> Size:
    """Computes the largest (height, width) in px at which the networks process an image of `size`."""
    detail_size: Size = compute_working_size(size, scale=scale, max_pixels=MAX_DETAIL_PIXELS, min_pixels=_MIN_PIXELS)
    return detail_size


@constant_fold
def needs_detail_updates(detail_size: Size, matching_size: Size) -> tf.Tensor:
    """Returns bool []: whether `detail_size` is large enough, relative to `matching_size`, to update the flow again."""
    return tf.reduce_prod(detail_size) / tf.reduce_prod(matching_size) > _MIN_DETAIL_AREA_RATIO


def get_image_size(level: DecoderLevelConfig, estimate: FlowEstimate) -> Size:
    """Returns the (height, width) in px of the images that `estimate` belongs to."""
    height, width = get_spatial_size(estimate.flow)
    return height * level.stride, width * level.stride


def resize_flow(flow: tf.Tensor, size: Size, *, from_image_size: Size, to_image_size: Size) -> tf.Tensor:
    """Resizes `flow` [B, h, w, 2] to `size`, and converts its unit from px of one image size to px of another."""
    scale = tf.cast(to_image_size[::-1], tf.float32) / tf.cast(from_image_size[::-1], tf.float32)
    return sampling.resize_bilinear(flow * scale, size)


def rescale_estimate(
    level: DecoderLevelConfig, estimate: FlowEstimate, *, image_size: Size, stride: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Resamples an estimate of `level` for images of another size.

    Returns:
        The flow in px of `image_size` and its logits, each float32 [B, H / stride, W / stride, 2].
    """
    size = image_size[0] // stride, image_size[1] // stride
    flow = resize_flow(
        estimate.upsampled_flow, size, from_image_size=get_image_size(level, estimate), to_image_size=image_size
    )
    return flow, sampling.resize_bilinear(estimate.logits, size)


def make_initial_estimate(flow: tf.Tensor, logits: tf.Tensor) -> FlowEstimate:
    """Makes an estimate from `flow` in px and `logits`, each float32 [B, h, w, 2], by bilinear upsampling."""
    return FlowEstimate(
        flow=flow,
        upsampled_flow=sampling.upsample_bilinear(flow, factor=2),
        logits=sampling.upsample_bilinear(logits, factor=2),
    )


def merge_estimates(estimate: FlowEstimate, other_flow: tf.Tensor, other_logits: tf.Tensor) -> FlowEstimate:
    """Adopts the flow of a smaller scale where `estimate` has low confidence and that flow has more.

    A smaller scale has a larger receptive field, so it finds large, blurred or zooming objects that a larger one loses.

    Args:
        estimate: The estimate of the current scale.
        other_flow: Float32 [B, 2h, 2w, 2], in px of the current scale.
        other_logits: Float32 [B, 2h, 2w, 2].

    Returns:
        An estimate with the shapes of `estimate`.
    """
    confidence_logits = tf.concat([estimate.logits[..., :1], other_logits[..., :1]], axis=-1)
    smoothed_logits = tf.nn.avg_pool2d(confidence_logits, _MERGE_WINDOW, 1, "SAME")
    confidence, other_confidence = tf.split(_MERGE_SHARPNESS * smoothed_logits, 2, axis=-1)
    weight = tf.sigmoid(-confidence) * tf.sigmoid(other_confidence - confidence)
    flow_change = weight * (other_flow - estimate.upsampled_flow)
    return FlowEstimate(
        flow=estimate.flow + sampling.average_pool(flow_change, factor=2),
        upsampled_flow=estimate.upsampled_flow + flow_change,
        logits=estimate.logits + weight * (other_logits - estimate.logits),
    )
