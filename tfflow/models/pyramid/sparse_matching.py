"""Sparse matching of the pixels that the flow leaves unmatched, which finds small objects with large displacements.

Such an object leaves an unmatched region in each image. Few pixels are unmatched, so all pairs of them can be compared,
at any distance. A repeating pattern is already matched and does not participate.

Distances are in feature-map pixels. A match map is float32 [3, B, h, w]: dx, dy and the support of the match, which is
0 where there is none.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import normalize_features
from tfflow.ops import channels_first, sampling, top_k
from tfflow.ops.sampling import Offsets
from tfflow.runtime.shapes import Dim, get_shape

# Selection of the unmatched pixels.
_SELECTED_PIXELS_PER_SIDE = 8.0  # See `top_k.select_top_k`.
_PRIOR_SIMILARITY = 0.3  # The similarity of a pixel of image2 that no vector maps to.
_PRIOR_WEIGHT = 0.2  # The weight of that prior, relative to one vector.
_NEIGHBOR_WEIGHT = 0.3  # Blurs each descriptor, so that it tolerates a shift of half a pixel.

# Matching.
_PROXIMITY_BONUS = 0.25  # The similarity that a match gains at distance 0.
_PROXIMITY_RADIUS = 8.0  # The distance at which that bonus has halved.
_DISTANT_SUPPORT_RATIO = 4.0  # An unconstrained match needs this multiple of the support of the nearby match.
_COLLISION_PENALTY = 0.5  # The fraction of its target's best similarity that a match loses.
_MIN_SIMILARITY = 0.5  # A match has no support below this similarity.
_SATURATING_DISSIMILARITY = 0.4  # The dissimilarity from which a pixel counts as fully unmatched.
_SUBPIXEL_GAIN = 1.3  # The shift of a match toward a neighbor, per unit of central difference of the similarity.

# Voting.
_AGREEMENT_RADIUS = 1.5  # Matches support each other if their vectors differ by less than this.
_DILATION_RADIUS = 2
_DILATION_DECAY = 0.7  # The fraction of the support that remains after each pixel of dilation.
_MIN_SUPPORT = 0.2
_WIDE_OFFSETS = tuple((3 * dx, 3 * dy) for dx, dy in sampling.make_window_offsets(radius=1))

# A fixed logistic model on the support of a pixel's own match, of its candidate, and at `_WIDE_OFFSETS`.
_SUPPORT_LOGIT_WEIGHTS = (0, 1.5, 5)
_SUPPORT_LOGIT_THRESHOLD = 5.5
SUPPORT_CHANNELS = len(_SUPPORT_LOGIT_WEIGHTS)


class _UnmatchedPixels(NamedTuple):
    """The K pixels of each image that have the lowest similarity along the flow.

    Attributes:
        flat_indices: Int64 [B, K].
        coords: Float32 [B, K, 2], (x, y).
        dissimilarities: Float32 [B, K, 1], 1 minus the similarity.
        descriptors: Float32 [B, K, C], blurred and of unit length.
        gradients_x: Float32 [B, K, C], the descriptor to the right minus that to the left.
        gradients_y: Float32 [B, K, C], the descriptor below minus that above.
    """

    flat_indices: tf.Tensor
    coords: tf.Tensor
    dissimilarities: tf.Tensor
    descriptors: tf.Tensor
    gradients_x: tf.Tensor
    gradients_y: tf.Tensor


def _select_unmatched_pixels(features: tf.Tensor, similarity: tf.Tensor) -> _UnmatchedPixels:
    _, height, width, channels = get_shape(features)
    selected = top_k.select_top_k(1 - similarity, count_per_side=_SELECTED_PIXELS_PER_SIDE)
    neighbor_coords = selected.coords + tf.constant(channels_first.NEIGHBOR_OFFSETS, tf.float32)[:, None, None]
    x, y = tf.split(neighbor_coords, 2, axis=-1)
    neighbor_indices = channels_first.compute_flat_indices(x, y, (height, width))[..., 0]
    flat_features = tf.reshape(features, [-1, channels])
    left, right, top, bottom = tf.unstack(tf.gather(flat_features, neighbor_indices))
    blurred = tf.gather(flat_features, selected.flat_indices) + _NEIGHBOR_WEIGHT * (left + right + top + bottom)
    return _UnmatchedPixels(
        flat_indices=selected.flat_indices,
        coords=selected.coords,
        dissimilarities=selected.values[..., None],
        descriptors=normalize_features(blurred),
        gradients_x=right - left,
        gradients_y=bottom - top,
    )


def _find_best_targets(sources: _UnmatchedPixels, targets: _UnmatchedPixels) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the most similar target of each source, without and with a bonus for proximity.

    All positions along a rod look alike, so there the first result is arbitrary. The second misses large displacements.

    Returns:
        Two index tensors, int64 [B, K], into the flattened batch of targets.
    """
    similarities = tf.matmul(sources.descriptors, targets.descriptors, transpose_b=True)
    scores = similarities - _COLLISION_PENALTY * tf.reduce_max(similarities, axis=1, keepdims=True)
    source_norms = tf.reduce_sum(tf.square(sources.coords), axis=-1)
    target_norms = tf.reduce_sum(tf.square(targets.coords), axis=-1)
    cross_terms = tf.matmul(-2 * sources.coords, targets.coords, transpose_b=True)
    squared_distances = source_norms[..., None] + target_norms[:, None] + cross_terms
    nearby_scores = scores + _PROXIMITY_BONUS * _PROXIMITY_RADIUS**2 / (squared_distances + _PROXIMITY_RADIUS**2)
    target_count = get_shape(target_norms)[1]
    unconstrained_indices = top_k.to_batch_indices(tf.argmax(scores, axis=-1), target_count)
    nearby_indices = top_k.to_batch_indices(tf.argmax(nearby_scores, axis=-1), target_count)
    return unconstrained_indices, nearby_indices


def _make_match_map(
    sources: _UnmatchedPixels, targets: _UnmatchedPixels, target_indices: tf.Tensor, shape: list[Dim]
) -> tf.Tensor:
    """Makes the match map [3, *shape] from each source to the subpixel position of its target in `target_indices`."""

    def gather_targets(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(values, [-1, values.shape[-1]]), target_indices)

    def correlate_with_sources(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(sources.descriptors * gather_targets(values), axis=-1, keepdims=True)

    slopes = [correlate_with_sources(targets.gradients_x), correlate_with_sources(targets.gradients_y)]
    subpixel_offsets = tf.clip_by_value(_SUBPIXEL_GAIN * tf.concat(slopes, axis=-1), -0.5, 0.5)
    vectors = gather_targets(targets.coords) + subpixel_offsets - sources.coords

    dissimilarities = tf.minimum(sources.dissimilarities, gather_targets(targets.dissimilarities))
    dissimilarities = tf.clip_by_value(dissimilarities, 0.0, _SATURATING_DISSIMILARITY)
    support = tf.nn.relu(correlate_with_sources(targets.descriptors) - _MIN_SIMILARITY) * dissimilarities
    return top_k.scatter_to_dense(tf.concat([vectors, support], axis=-1), sources.flat_indices, shape)


def _collect_votes(vectors: tf.Tensor, match_map: tf.Tensor, offsets: Offsets) -> tuple[tf.Tensor, tf.Tensor]:
    """Gathers the matches at N `offsets` from each pixel, and tests them against its `vectors` [2, B, h, w].

    Returns:
        Their vectors [2, N, B, h, w], and their support [N, B, h, w], which is 0 for those that disagree.
    """
    neighbors = tf.stack(channels_first.gather_neighbors(match_map, offsets), axis=1)
    neighbor_vectors = neighbors[:2]
    agrees = tf.reduce_max(tf.abs(neighbor_vectors - vectors[:, None]), axis=0) < _AGREEMENT_RADIUS
    return neighbor_vectors, neighbors[2] * tf.cast(agrees, tf.float32)


def _aggregate_matches(match_map: tf.Tensor) -> tf.Tensor:
    """Replaces each match by the mean vector and the total support of the agreeing matches in its 3x3 window."""
    neighbor_vectors, votes = _collect_votes(match_map[:2], match_map, sampling.make_window_offsets(radius=1))
    votes *= tf.cast(match_map[2] > 0, tf.float32)
    support = tf.reduce_sum(votes, axis=0, keepdims=True)
    mean_vectors = tf.reduce_sum(votes * neighbor_vectors, axis=1) / (support + 1e-9)
    return tf.concat([mean_vectors, support], axis=0)


def _dilate_matches(match_map: tf.Tensor) -> tf.Tensor:
    """Assigns each pixel the best-supported match nearby, because the boundary of a small object has no match."""
    steps = range(-_DILATION_RADIUS, _DILATION_RADIUS + 1)
    horizontal_offsets = tuple((step, 0) for step in steps)
    vertical_offsets = tuple((0, step) for step in steps)
    decay = channels_first.make_channel_constant([_DILATION_DECAY ** abs(step) for step in steps])
    for offsets in (horizontal_offsets, vertical_offsets):
        neighbors = tf.stack(channels_first.gather_neighbors(match_map, offsets), axis=1)
        support = neighbors[2] * decay
        max_support = tf.reduce_max(support, axis=0, keepdims=True)
        is_best = tf.cast(support >= max_support, tf.float32)
        vectors = tf.reduce_sum(is_best * neighbors[:2], axis=1) / tf.reduce_sum(is_best, axis=0)
        match_map = tf.concat([vectors, max_support], axis=0)
    return match_map


def match_unmatched_pixels(
    features1: tf.Tensor, features2: tf.Tensor, flow: tf.Tensor, similarity: tf.Tensor, unpadded_fraction: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Matches the unmatched pixels of image1 to those of image2, without a gradient.

    Args:
        features1: Float32 [B, h, w, C], of unit length.
        features2: Float32 [B, h, w, C], of unit length.
        flow: Float32 [2, B, h, w], the current flow.
        similarity: Float32 [B, h, w], the cosine similarity along `flow`.
        unpadded_fraction: Float32 [2] or [B, 1, 1, 2], the fractions of w and of h that are image rather than padding.
            Padding is excluded, because its replicated rows and columns all look alike.

    Returns:
        A candidate flow, float32 [2, B, h, w], which equals `flow` where there is no match, and its support, float32
        [3, B, h, w] in [0, 3]: that of the pixel's own match, of its candidate, and in a wider window.
    """
    features1 = tf.stop_gradient(features1)
    features2 = tf.stop_gradient(features2)
    flow = tf.stop_gradient(flow)
    similarity = tf.stop_gradient(similarity)
    is_unpadded, is_in_bounds = channels_first.compute_in_bounds_masks(flow, unpadded_fraction)
    in_bounds_mask = tf.cast(is_in_bounds, tf.float32)

    # The similarity of a pixel of image2 is the mean over the vectors that map to it.
    taps = channels_first.compute_bilinear_taps(flow)
    similarity_sum = taps.splat_channel(in_bounds_mask * similarity) + _PRIOR_WEIGHT * _PRIOR_SIMILARITY
    weight_sum = taps.splat_channel(in_bounds_mask) + _PRIOR_WEIGHT
    sources = _select_unmatched_pixels(features1, 1 - in_bounds_mask * (1 - similarity))
    targets = _select_unmatched_pixels(features2, tf.where(is_unpadded, similarity_sum / weight_sum, 1.0))

    shape = get_shape(similarity)
    unconstrained_indices, nearby_indices = _find_best_targets(sources, targets)
    unconstrained = _aggregate_matches(_make_match_map(sources, targets, unconstrained_indices, shape))
    nearby = _aggregate_matches(_make_match_map(sources, targets, nearby_indices, shape))
    match_map = tf.where(unconstrained[2] > _DISTANT_SUPPORT_RATIO * nearby[2], unconstrained, nearby)

    # A pixel that leaves the image resembles nothing, and would accept any candidate.
    dilated = _dilate_matches(match_map) * in_bounds_mask
    dilated_vectors = dilated[:2]
    dilated_support = dilated[2]
    _, wide_votes = _collect_votes(dilated_vectors, match_map, _WIDE_OFFSETS)
    wide_support = tf.reduce_mean(wide_votes, axis=0)
    support = 3 * tf.tanh(tf.stack([match_map[2], dilated_support, 1.5 * wide_support]))
    return tf.where(dilated_support > _MIN_SUPPORT, dilated_vectors, flow), support


def compute_rematch_logits(support: tf.Tensor) -> tf.Tensor:
    """Computes the logits [B, h, w] that the sparse candidate is correct, from its `support` [3, B, h, w] alone."""
    weights = channels_first.make_channel_constant(_SUPPORT_LOGIT_WEIGHTS)
    return tf.reduce_sum(weights * support, axis=0) - _SUPPORT_LOGIT_THRESHOLD
