"""The first step of an update: the cost volume, the candidate vectors, and the motion features that describe both.

Tensors are channels-first [..., B, h, w], except feature maps, which are [B, h, w, C]. Flows and offsets are in
feature-map pixels. The constant factors and offsets on the motion features bring each to about unit range.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfflow.models.base import MatchPair, normalize_features
from tfflow.models.pyramid import sparse_matching
from tfflow.models.pyramid.channel_layout import ChannelLayout, concat_named_channels, count_channels
from tfflow.models.pyramid.config import DecoderLevelConfig
from tfflow.ops import channels_first, correlation, sampling

_INVERSE_TEMPERATURE = 10.0  # Converts a difference of cosine similarities to a logit.
_DISTANCE_PENALTY = 0.06  # The similarity that a peak loses at the search radius.
_SATURATING_MISMATCH = 0.01  # The squared feature distance from which corrections are no longer attenuated.

_WINDOW_3X3 = sampling.make_window_offsets(radius=1)
_CENTER_INDEX = _WINDOW_3X3.index((0, 0))
_EIGHT_NEIGHBORS = tuple(offset for offset in _WINDOW_3X3 if offset != (0, 0))

# The features that the coarsest level reads in addition to those of `get_motion_feature_layout`, and after them.
_GLOBAL_MATCH_LAYOUT = {
    "neighbor_disagreement": len(_EIGHT_NEIGHBORS),
    "forward_backward_error": 1,
    "match_similarity": 1,
    "backward_advantage": 1,
}


class CostVolumeSummary(NamedTuple):
    """The correlation of features1 with the warped features2. Offsets are relative to the current flow.

    Attributes:
        similarities_3x3: Float32 [9, B, h, w], the cost volume of radius 1.
        max_similarity: Float32 [B, h, w], the maximum within the level's `cost_volume_radius`.
        relative_likelihoods: Float32 [N, B, h, w] in (0, 1], the likelihood of each offset within that radius, divided
            by that of the best offset.
        soft_argmax: Float32 [2, B, h, w], the mean offset under those likelihoods.
        peak_offset: Float32 [2, B, h, w], the offset that becomes a candidate. It has no gradient.
        peak_similarity: Float32 [B, h, w], the similarity at `peak_offset`.
    """

    similarities_3x3: tf.Tensor
    max_similarity: tf.Tensor
    relative_likelihoods: tf.Tensor
    soft_argmax: tf.Tensor
    peak_offset: tf.Tensor
    peak_similarity: tf.Tensor


class Candidates(NamedTuple):
    """The K candidate vectors of each pixel, and the local corrections. The update block's outputs weight them.

    Attributes:
        deltas: Float32 [2, K, B, h, w], each candidate minus the current flow. The first is the current flow itself.
        logits: Float32 [K, B, h, w], the scaled similarity of each candidate minus that of the current flow.
        rematch_logits: Float32 [B, h, w], added to the logit of the last candidate. None without sparse matching.
        soft_argmax: Float32 [2, B, h, w], the soft argmax of the cost volume.
        newton_step: Float32 [2, B, h, w], the step to the nearest maximum of the cost volume.
        mismatch: Float32 [B, h, w] in [0, 1]. It is exactly 0 where the warped features2 equal features1.
    """

    deltas: tf.Tensor
    logits: tf.Tensor
    rematch_logits: tf.Tensor | None
    soft_argmax: tf.Tensor
    newton_step: tf.Tensor
    mismatch: tf.Tensor


def count_extra_candidates(*, has_global_matches: bool) -> int:
    """Counts the candidates that `stack_extra_candidates` returns."""
    return 3 if has_global_matches else 2


def stack_extra_candidates(initial_flow: tf.Tensor, matches: MatchPair | None) -> tf.Tensor:
    """Stacks the candidates that all updates of a stage share: zero flow, the initial flow and the global match.

    Args:
        initial_flow: Float32 [2, B, h, w].
        matches: The result of global matching, or None at the finer levels.

    Returns:
        Float32 [2, E, B, h, w].
    """
    candidates = [0 * initial_flow, initial_flow]
    if matches is not None:
        forward, _ = matches
        candidates.append(channels_first.from_channels_last(forward.flow))
    return tf.stack(candidates, axis=1)


def count_candidates(level: DecoderLevelConfig, *, extra_count: int) -> int:
    """Counts the candidates of a pixel: its vector, its neighbors', the peak, the extra ones and the sparse match."""
    current_count = 1
    peak_count = 1
    sparse_match_count = 1 if level.use_sparse_matching else 0
    return current_count + len(level.neighbor_offsets) + peak_count + extra_count + sparse_match_count


def get_motion_feature_layout(level: DecoderLevelConfig, *, extra_count: int) -> ChannelLayout:
    """Returns the order and the channel counts of the features of `compute_motion_features`."""
    alternative_count = count_candidates(level, extra_count=extra_count) - 1
    layout = {
        "cost_volume": len(sampling.make_window_offsets(level.cost_volume_radius)),
        "cost_volume_3x3": len(_WINDOW_3X3),
        "similarities": 5,  # Maximum, center, current flow on the scoring channels, peak, center at the peak.
        "soft_argmax": 2,
        "newton_step": 2,
        "candidate_deltas": 2 * alternative_count,
        "candidate_advantages": alternative_count,
        "current_collisions": 1,
        "candidate_collisions": alternative_count - len(level.neighbor_offsets),
        "boundary_distance": 1,
        "out_of_bounds_distance": 1,
        "flow_magnitude": 1,
        "is_image_warped": 1,
        "ones": 1,  # With the zero padding of the convolutions, this channel marks the border of the map.
    }
    if level.use_sparse_matching:
        layout["sparse_match_support"] = sparse_matching.SUPPORT_CHANNELS
    return layout


def count_input_channels(level: DecoderLevelConfig, *, has_global_matches: bool) -> int:
    """Counts the channels that the update block of `level` reads."""
    extra_count = count_extra_candidates(has_global_matches=has_global_matches)
    channel_count = count_channels(get_motion_feature_layout(level, extra_count=extra_count))
    if has_global_matches:
        channel_count += count_channels(_GLOBAL_MATCH_LAYOUT)
    return channel_count


def compute_global_match_features(matches: MatchPair) -> tf.Tensor:
    """Computes how good each global match is, and how well it agrees with its neighbors and the backward match.

    Args:
        matches: The forward and the backward result of global matching.

    Returns:
        Float32 [C, B, h, w].
    """
    forward, backward = matches
    forward_flow = channels_first.from_channels_last(forward.flow)
    backward_flow = channels_first.from_channels_last(backward.flow)
    similarity = forward.scores[..., 0]

    target_x, target_y = channels_first.compute_target_coords(forward_flow)
    target_indices = channels_first.compute_flat_indices(target_x, target_y, channels_first.get_size(forward_flow))
    backward_at_target = [
        channels_first.gather_pixels(channel, target_indices) for channel in tf.unstack(backward_flow)
    ]
    backward_similarity = channels_first.gather_pixels(backward.scores[..., 0], target_indices)
    neighbor_flows = tf.stack(channels_first.gather_neighbors(forward_flow, _EIGHT_NEIGHBORS), axis=1)

    features = {
        "neighbor_disagreement": channels_first.compute_log_magnitude(neighbor_flows - forward_flow[:, None]),
        "forward_backward_error": channels_first.compute_log_magnitude(forward_flow + tf.stack(backward_at_target)),
        "match_similarity": 4 * similarity - 3,
        "backward_advantage": 8 * (backward_similarity - similarity),
    }
    return concat_named_channels(features, _GLOBAL_MATCH_LAYOUT)


def warp_backward(feature_map: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Samples a `feature_map` or image [B, h, w, C] bilinearly at the targets of `flow` [2, B, h, w]."""
    x, y = channels_first.compute_target_coords(flow)
    return sampling.sample_bilinear(feature_map, x, y)


def warp_features(features: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Warps `features` [B, h, w, C] backward by `flow` [2, B, h, w], and restores their unit length."""
    return normalize_features(warp_backward(features, flow))


def _compute_cost_volumes(
    level: DecoderLevelConfig, features1: tf.Tensor, warped_features2: tf.Tensor, *, is_training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes the cost volume of `cost_volume_radius`, and that of `search_radius` without a gradient."""
    if is_training and level.search_radius > level.cost_volume_radius + 1:
        # A second correlation costs less than the gradient of a crop of a much wider volume.
        search_volume = correlation.compute_cost_volume(
            tf.stop_gradient(features1), tf.stop_gradient(warped_features2), radius=level.search_radius
        )
        cost_volume = correlation.compute_cost_volume(features1, warped_features2, radius=level.cost_volume_radius)
        return cost_volume, search_volume
    search_volume = correlation.compute_cost_volume(features1, warped_features2, radius=level.search_radius)
    cost_volume = correlation.crop_cost_volume(search_volume, radius=level.cost_volume_radius)
    return cost_volume, tf.stop_gradient(search_volume)


def summarize_cost_volume(
    level: DecoderLevelConfig,
    features1: tf.Tensor,
    warped_features2: tf.Tensor,
    is_first_update: bool,
    is_training: bool,
) -> CostVolumeSummary:
    """Correlates two feature maps locally, and locates the maximum of each pixel's cost volume.

    Args:
        level: The config of the decoder level.
        features1: Float32 [B, h, w, C], of unit length.
        warped_features2: Float32 [B, h, w, C], of unit length, warped by the current flow.
        is_first_update: If true, the peak is the maximum within `search_radius`. Otherwise it is the soft argmax.
        is_training: Whether a gradient will be computed.

    Returns:
        The summary.
    """
    if is_first_update:
        cost_volume, search_volume = _compute_cost_volumes(level, features1, warped_features2, is_training=is_training)
    else:
        cost_volume = correlation.compute_cost_volume(features1, warped_features2, radius=level.cost_volume_radius)

    max_similarity = tf.reduce_max(cost_volume, axis=0)
    likelihoods = tf.exp(_INVERSE_TEMPERATURE * (cost_volume - max_similarity))
    offsets = tf.constant(np.transpose(sampling.make_window_offsets(level.cost_volume_radius)), tf.float32)
    soft_argmax = tf.tensordot(offsets, likelihoods, axes=1) / tf.reduce_sum(likelihoods, axis=0)

    if is_first_update:
        peak_offset, peak_similarity = correlation.find_peak(search_volume, distance_penalty=_DISTANCE_PENALTY)
    else:
        peak_offset = tf.stop_gradient(soft_argmax)
        peak_similarity = max_similarity
    return CostVolumeSummary(
        similarities_3x3=correlation.crop_cost_volume(cost_volume, radius=1),
        max_similarity=max_similarity,
        relative_likelihoods=likelihoods,
        soft_argmax=soft_argmax,
        peak_offset=peak_offset,
        peak_similarity=peak_similarity,
    )


def _score_candidates(
    features1: tf.Tensor, features2: tf.Tensor, taps: channels_first.BilinearTaps, *, channels: int
) -> tf.Tensor:
    """Computes each candidate's cosine similarity [K, B, h, w] on the leading `channels`, without a gradient."""
    features1 = normalize_features(tf.stop_gradient(features1)[..., :channels])
    features2 = normalize_features(tf.stop_gradient(features2)[..., :channels])
    return correlation.correlate_candidates(features1, features2, taps)


def _compute_collision_weights(
    taps: channels_first.BilinearTaps, similarity: tf.Tensor, *, neighbor_count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes how strongly well-matched pixels already map to each target, which is evidence of occlusion.

    Args:
        taps: The targets of all K candidates.
        similarity: Float32 [B, h, w], the similarity along the current flow.
        neighbor_count: The number of candidates that are the vectors of neighbors.

    Returns:
        The weight of other pixels at the target of the current flow, float32 [B, h, w], and the total weight at the
        target of each candidate after the neighbors, float32 [K - 1 - neighbor_count, B, h, w].
    """
    splat_weight = tf.exp(_INVERSE_TEMPERATURE / 2 * (tf.stop_gradient(similarity) - 1))
    current_taps = taps.select_candidates(0)
    total_weight = current_taps.splat_channel(splat_weight)
    self_weight = splat_weight * tf.reduce_sum(tf.square(current_taps.weights), axis=0)
    current_collisions = current_taps.sample_channel(total_weight) - self_weight
    candidate_collisions = taps.select_candidates(slice(1 + neighbor_count, None)).sample_channel(total_weight)
    return current_collisions, candidate_collisions


def compute_motion_features(
    level: DecoderLevelConfig,
    features1: tf.Tensor,
    features2: tf.Tensor,
    warped_features2: tf.Tensor,
    is_image_warped: tf.Tensor,
    unpadded_fraction: tf.Tensor,
    summary: CostVolumeSummary,
    flow: tf.Tensor,
    extra_candidates: tf.Tensor,
) -> tuple[tf.Tensor, Candidates]:
    """Collects and scores the candidate vectors of each pixel, and computes the input of the update block.

    Args:
        level: The config of the decoder level.
        features1: Float32 [B, h, w, C], of unit length.
        features2: Float32 [B, h, w, C], of unit length.
        warped_features2: Float32 [B, h, w, C], the features of image2 at the targets of `flow`.
        is_image_warped: Float32 scalar: 1 if `warped_features2` encode the warped image, 0 if they are interpolated.
        unpadded_fraction: Float32 [2] or [B, 1, 1, 2], the fractions of w and of h that are image rather than padding.
        summary: The cost volume of `features1` and `warped_features2`.
        flow: Float32 [2, B, h, w], the current flow.
        extra_candidates: Float32 [2, E, B, h, w], from `stack_extra_candidates`.

    Returns:
        The motion features, float32 [C, B, h, w] in the order of `get_motion_feature_layout`, and the candidates.
    """
    layout = get_motion_feature_layout(level, extra_count=extra_candidates.shape[1])
    features = {}
    center_similarity = summary.similarities_3x3[_CENTER_INDEX]
    newton_step = tf.tanh(correlation.compute_newton_step(summary.similarities_3x3))
    squared_distance = tf.reduce_sum(tf.math.squared_difference(features1, warped_features2), axis=-1)
    mismatch = tf.minimum(tf.stop_gradient(squared_distance) / _SATURATING_MISMATCH, 1.0)

    # The peak is a position in the warped map, so its offset is composed with the flow at that position.
    peak_taps = channels_first.compute_bilinear_taps(summary.peak_offset)
    flow_at_peak = tf.stack([peak_taps.sample_channel(channel) for channel in tf.unstack(flow)])
    peak_candidate = mismatch * summary.peak_offset + flow_at_peak

    rematch_logits = None
    if level.use_sparse_matching:
        sparse_candidate, support = sparse_matching.match_unmatched_pixels(
            features1, features2, flow, center_similarity, unpadded_fraction
        )
        extra_candidates = tf.concat([extra_candidates, sparse_candidate[:, None]], axis=1)
        features["sparse_match_support"] = support
        rematch_logits = sparse_matching.compute_rematch_logits(support)

    neighbor_flows = channels_first.gather_neighbors(flow, level.neighbor_offsets)
    local_candidates = tf.stack([flow, *neighbor_flows, peak_candidate], axis=1)
    candidate_flows = tf.concat([local_candidates, extra_candidates], axis=1)
    deltas = candidate_flows - flow[:, None]

    taps = channels_first.compute_bilinear_taps(candidate_flows)
    candidate_similarities = _score_candidates(features1, features2, taps, channels=level.scoring_channels)
    advantages = candidate_similarities - candidate_similarities[0]
    current_collisions, candidate_collisions = _compute_collision_weights(
        taps, center_similarity, neighbor_count=len(level.neighbor_offsets)
    )

    similarities = [
        summary.max_similarity,
        center_similarity,
        candidate_similarities[0],
        summary.peak_similarity,
        peak_taps.sample_channel(tf.stop_gradient(center_similarity)),
    ]
    boundary_distance = channels_first.compute_boundary_distance(flow, unpadded_fraction)
    ones = tf.ones_like(summary.max_similarity)
    features |= {
        "cost_volume": summary.relative_likelihoods,
        "cost_volume_3x3": 4 * (summary.similarities_3x3 - center_similarity),
        "similarities": 3 * tf.stack(similarities) - 2,
        "soft_argmax": summary.soft_argmax,
        "newton_step": 2 * newton_step,
        "candidate_deltas": channels_first.compress_range(deltas[:, 1:]),
        "candidate_advantages": 4 * advantages[1:],
        "current_collisions": tf.sqrt(tf.nn.relu(current_collisions) + 0.01),
        "candidate_collisions": tf.sqrt(tf.nn.relu(candidate_collisions) + 0.01),
        "boundary_distance": tf.tanh(boundary_distance / 2),
        "out_of_bounds_distance": tf.math.log1p(tf.nn.relu(-boundary_distance)),
        "flow_magnitude": channels_first.compute_log_magnitude(flow),
        "is_image_warped": ones * is_image_warped,
        "ones": ones,
    }
    candidates = Candidates(
        deltas=deltas,
        logits=_INVERSE_TEMPERATURE * advantages,
        rematch_logits=rematch_logits,
        soft_argmax=summary.soft_argmax,
        newton_step=newton_step,
        mismatch=mismatch,
    )
    return concat_named_channels(features, layout), candidates
