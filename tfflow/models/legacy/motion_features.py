"""The motion features that an update block reads: correlations, candidate scores and a Gauss-Newton step."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import FeatureMaps
from tfflow.models.legacy.config import DecoderLevelConfig, UpdateGains
from tfflow.ops import sampling
from tfflow.ops.channels_first import compress_range
from tfflow.ops.correlation import compute_cost_volume_channels_last
from tfflow.ops.global_matching import Matches
from tfflow.runtime.shapes import get_shape, get_spatial_size

_DAMPING = 0.01  # added to the squared descriptor gradient; shortens the Gauss-Newton step where descriptors are flat
_MISMATCH_SCALE = 0.01  # the squared descriptor distance at which the mismatch is 0.5


class FlowEstimate(NamedTuple):
    """The flow at one level, whose feature maps are h x w."""

    flow: tf.Tensor  # float32 [B, h, w, 2], px
    upsampled_flow: tf.Tensor  # float32 [B, 2h, 2w, 2], px
    logits: tf.Tensor  # float32 [B, 2h, 2w, 2], of the confidence and of the occlusion


class MotionFeatures(NamedTuple):
    """The inputs of one update. Vectors are in feature-map pixels."""

    features: tf.Tensor  # [B, h, w, C], in the order of the level's `feature_names`
    candidate_offsets: tf.Tensor  # [B, h, w, K, 2], from the current vector to each candidate; the first is zero
    candidate_logits: tf.Tensor  # [B, h, w, K], relative to the current vector
    peak_offset: tf.Tensor  # [B, h, w, 2], the soft argmax of the cost volume
    newton_step: tf.Tensor  # [B, h, w, 2], computed on the next finer descriptors
    mismatch: tf.Tensor  # [B, h, w, 1] in 0..1; exactly 0 where the warped descriptors equal those of image 1


def correlate_candidates(
    features1: tf.Tensor, features2: tf.Tensor, candidates: tf.Tensor, *, uses_xla: bool = False
) -> tf.Tensor:
    """Computes the dot product of each descriptor with those at the targets of its candidate vectors.

    Args:
        features1: Float32 [B, h, w, C].
        features2: Float32 [B, h, w, C].
        candidates: Float32 [B, h, w, K, 2], in feature-map pixels.
        uses_xla: Whether XLA compiles the call. Interpolating the descriptors first is faster if it does; otherwise
            interpolating four dot products is twice as fast.

    Returns:
        Float32 [B, h, w, K].
    """
    height, width = get_spatial_size(features1)
    channel_count = features1.shape[-1]
    u, v = tf.unstack(candidates, axis=-1)
    x = u + sampling.make_coords(width)[:, None]
    y = v + sampling.make_coords(height)[:, None, None]

    def compute_dot_products(targets: tf.Tensor) -> tf.Tensor:
        flat_targets = tf.reshape(targets, [-1, u.shape[-1], channel_count])
        products = tf.linalg.matvec(flat_targets, tf.reshape(features1, [-1, channel_count]))
        return tf.reshape(products, get_shape(u))

    if uses_xla:
        return compute_dot_products(sampling.sample_bilinear(features2, x, y))
    return sampling.sample_bilinear(features2, x, y, linear_fn=compute_dot_products)


def compute_gauss_newton_step(features1: tf.Tensor, features2: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Computes one Lucas-Kanade step for each 2x2 block of unit-length descriptors.

    Args:
        features1: Float32 [B, h, w, C].
        features2: Float32 [B, h, w, C].

    Returns:
        The step [B, h/2, w/2, 2] in feature-map pixels, which is exactly 0 for equal inputs; the structure tensor
        (xx, xy, yy) [B, h/2, w/2, 3]; and the block's four squared descriptor distances [B, h/2, w/2, 4].
    """
    half_mean = tf.pad((features1 + features2) / 4, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    dx = half_mean[:, 1:-1, 2:] - half_mean[:, 1:-1, :-2]
    dy = half_mean[:, 2:, 1:-1] - half_mean[:, :-2, 1:-1]
    residual = features1 - features2
    factors = ((dx, dx), (dx, dy), (dy, dy), (dx, residual), (dy, residual))
    products = tf.stack([tf.reduce_sum(left * right, axis=-1) for left, right in factors], axis=-1)
    moments = sampling.average_pool(products, factor=2)
    xx, xy, yy, xt, yt = tf.unstack(moments + (_DAMPING, 0, _DAMPING, 0, 0), axis=-1)
    step = tf.stack([yy * xt - xy * yt, xx * yt - xy * xt], axis=-1) / (xx * yy - xy * xy)[..., None]
    structure_tensor = moments[..., :3]
    squared_distances = tf.reduce_sum(residual * residual, axis=-1, keepdims=True)
    return step, structure_tensor, tf.nn.space_to_depth(squared_distances, 2)


def _compute_log_magnitude(vectors: tf.Tensor) -> tf.Tensor:
    abs_dx, abs_dy = tf.unstack(tf.abs(vectors), axis=-1)
    return 0.5 * tf.math.log(1 + abs_dx + abs_dy)


def _compute_consistency_features(flow: tf.Tensor, forward: Matches, backward: Matches) -> list[tf.Tensor]:
    """Compares the forward matches with their neighbors, and both them and `flow` with the backward matches."""
    offsets = tuple(offset for offset in sampling.make_window_offsets(1) if any(offset))
    neighbor_flow = sampling.gather_neighbors(forward.flow, offsets)
    features = [_compute_log_magnitude(neighbor_flow - tf.expand_dims(forward.flow, 3)), 4 * forward.scores - 3]
    for forward_flow in (forward.flow, flow):
        at_targets = sampling.warp_backward(tf.concat([backward.flow, backward.scores], axis=-1), forward_flow)
        backward_flow, backward_scores = tf.split(at_targets, [2, 1], axis=-1)
        features.append(tf.expand_dims(_compute_log_magnitude(forward_flow + backward_flow), -1))
        features.append(4 * backward_scores - 3)
    return features


def _compute_position_features(flow: tf.Tensor) -> list[tf.Tensor]:
    """Encodes the distance of each vector's target from the image boundary, and the vector's length."""
    targets = sampling.make_coords_grid_like(flow) + flow
    axis_distances = tf.minimum(targets + 0.5, sampling.get_extent(flow) - 0.5 - targets)
    boundary_distance = tf.reduce_min(axis_distances, axis=-1, keepdims=True)
    return [tf.tanh(boundary_distance / 2), tf.expand_dims(_compute_log_magnitude(flow), -1)]


def compute_motion_features(
    level: DecoderLevelConfig,
    gains: UpdateGains,
    estimate: FlowEstimate,
    *,
    features1: FeatureMaps,
    features2: FeatureMaps,
    warped_features2: FeatureMaps,
    matches: tuple[Matches, ...],
    image_warp_flag: float | tf.Tensor,
    uses_xla: bool = False,
) -> MotionFeatures:
    """Measures how well `estimate` and its candidate vectors align the descriptors of two images.

    Args:
        level: The level to update.
        gains: The decoder's gains.
        estimate: The current flow.
        features1: Float32 [B, H / stride, W / stride, C] for each of the level's `descriptor_strides`.
        features2: Likewise, of image 2.
        warped_features2: Likewise, of image 2 warped by `estimate`.
        matches: The forward and backward global matches, if the level uses them.
        image_warp_flag: 1 if `warped_features2` were encoded from the warped image, and 0 if they were resampled.
        uses_xla: Whether XLA compiles the call.

    Returns:
        Float32 tensors at the level's stride.
    """
    stride = level.stride
    flow = estimate.flow / stride

    cost_volume = compute_cost_volume_channels_last(
        features1[stride], warped_features2[stride], radius=level.cost_volume_radius
    )
    center_index = cost_volume.shape[-1] // 2
    max_similarity = tf.reduce_max(cost_volume, axis=-1, keepdims=True)
    center_similarity = cost_volume[..., center_index : center_index + 1]
    weights = tf.exp(gains.inverse_temperature * (cost_volume - max_similarity))
    window_offsets = tf.constant(sampling.make_window_offsets(level.cost_volume_radius), tf.float32)
    peak_offset = tf.tensordot(weights, window_offsets, 1) / tf.reduce_sum(weights, axis=-1, keepdims=True)
    newton_step, structure_tensor, squared_distances = compute_gauss_newton_step(
        features1[stride // 2], warped_features2[stride // 2]
    )
    mean_squared_distance = tf.reduce_mean(squared_distances, axis=-1, keepdims=True)

    candidates = sampling.gather_neighbors(flow, ((0, 0), *level.neighbor_offsets))
    if level.use_global_matching:
        candidates = tf.concat([candidates, tf.expand_dims(matches[0].flow, 3)], axis=3)
    similarities = correlate_candidates(features1[stride], features2[stride], candidates, uses_xla=uses_xla)
    candidate_offsets = candidates - tf.expand_dims(flow, 3)
    relative_similarities = similarities - similarities[..., :1]
    flat_offsets = tf.reshape(candidate_offsets, [*get_shape(flow)[:3], 2 * level.candidate_count])[..., 2:]

    ones = tf.ones_like(max_similarity)
    feature_builders: dict[str, Callable[[], list[tf.Tensor]]] = {
        "correlation": lambda: [weights],
        "similarities": lambda: [3 * value - 2 for value in (max_similarity, center_similarity, similarities[..., :1])],
        "peak": lambda: [peak_offset],
        "gauss_newton": lambda: [
            2 * tf.tanh(2 * newton_step),
            compress_range(8 * structure_tensor),
            2 * tf.sqrt(squared_distances + 1e-3) - 1,
        ],
        "candidates": lambda: [compress_range(flat_offsets), 4 * relative_similarities[..., 1:]],
        "position": lambda: _compute_position_features(flow),
        "logits": lambda: [tf.tanh(sampling.average_pool(estimate.logits, factor=2) / 3)],
        "flags": lambda: [ones * image_warp_flag, ones],  # with zero padding, the ones mark the image boundary
        "search": lambda: _compute_consistency_features(flow, *matches),
    }
    features = []
    for name in level.feature_names:
        features += feature_builders[name]()
    return MotionFeatures(
        features=tf.concat(features, axis=-1),
        candidate_offsets=candidate_offsets,
        candidate_logits=gains.inverse_temperature * relative_similarities,
        peak_offset=peak_offset,
        newton_step=newton_step / 2,
        mismatch=mean_squared_distance / (mean_squared_distance + _MISMATCH_SCALE),
    )
