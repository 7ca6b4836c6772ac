"""Global matching: the best match of each pixel among all pixels of the other feature map."""

from typing import NamedTuple

import tensorflow as tf

from tfflow.ops import sampling
from tfflow.runtime.control_flow import unroll_or_scan
from tfflow.runtime.shapes import Dim, get_shape

# A match with the displacement d, in pixels, loses _DISTANCE_PENALTY * |d - _PENALTY_CENTER|^2 of its score. That is
# well above the rounding error, so ties in textureless regions go to small motion in any order of summation. The center
# is not zero, so that ties between displacements of equal length are resolved too.
_DISTANCE_PENALTY = 2e-5
_PENALTY_CENTER = (0.13, 0.29)
_MAX_CROSS_TERM_FACTOR = 2.0**-7  # The range of 2 * _DISTANCE_PENALTY * coordinate that `_split_for_tf32` resolves.

_TF32_LEVEL_COUNT = 2.0**11  # A GPU's TF32 matrix product keeps 11 bits of each factor.


class Matches(NamedTuple):
    """The best match of each pixel.

    Attributes:
        flow: Float32 [B, H, W, 2], the displacement to the match, in whole feature-map pixels.
        scores: Float32 [B, H, W, 1], the cosine similarity minus the distance penalty.
    """

    flow: tf.Tensor
    scores: tf.Tensor


def _round_to_matmul_precision(features: tf.Tensor) -> tf.Tensor:
    """Rounds `features` as this device's matrix product does: not at all in float32, and to 11 bits in TF32."""
    return tf.matmul(features, tf.eye(features.shape[-1]))


def _split_for_tf32(values: tf.Tensor, *, max_magnitude: float) -> list[tf.Tensor]:
    """Splits `values` into two summands. TF32 represents the first exactly up to `max_magnitude`, a power of two."""
    high_part = tf.round(values * (_TF32_LEVEL_COUNT / max_magnitude)) * (max_magnitude / _TF32_LEVEL_COUNT)
    return [high_part, values - high_part]


def _compute_bias_terms(features: tf.Tensor, coords: tf.Tensor) -> list[tf.Tensor]:
    """Computes the part of the score that depends on one pixel only, as two summands [B, H, W, 1]."""
    norm_correction = (1 - tf.reduce_sum(features * features, axis=-1, keepdims=True)) / 2
    penalty = _DISTANCE_PENALTY * tf.reduce_sum(coords * coords, axis=-1, keepdims=True)
    return _split_for_tf32(norm_correction - penalty, max_magnitude=1)


def _make_queries_and_keys(features1: tf.Tensor, features2: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Appends channels to the features a and b, so that their dot product is 1 - |a - b|^2 / 2 minus the penalty.

    The rounding error of TF32 exceeds the distance penalty. The penalty is therefore split into terms that TF32 keeps,
    and the norms of the rounded features are accounted for, so that an identical feature remains the best match.
    """
    features1 = _round_to_matmul_precision(features1)
    features2 = _round_to_matmul_precision(features2)
    key_coords = sampling.make_coords_grid_like(features2) - tf.floor(sampling.get_extent(features2) / 2)
    query_coords = key_coords + _PENALTY_CENTER
    query_biases = _compute_bias_terms(features1, query_coords)
    key_biases = _compute_bias_terms(features2, key_coords)
    ones = tf.ones_like(query_biases[0])
    cross_factors = _split_for_tf32(2 * _DISTANCE_PENALTY * query_coords, max_magnitude=_MAX_CROSS_TERM_FACTOR)
    query_cross_terms = [ones * factor for factor in cross_factors]
    queries = tf.concat([features1, *query_cross_terms, *query_biases, ones, ones], axis=-1)
    key_cross_terms = [ones * key_coords for _ in cross_factors]
    keys = tf.concat([features2, *key_cross_terms, ones, ones, *key_biases], axis=-1)
    return queries, keys


def _select_best_matches(column_scores: tf.Tensor, row_scores: tf.Tensor) -> Matches:
    """Selects each pixel's match from its scores by column [B, H, W, W] and by row [B, H, W, H] of the other map."""
    x = tf.cast(tf.argmax(column_scores, axis=-1), tf.float32)
    y = tf.cast(tf.argmax(row_scores, axis=-1), tf.float32)
    flow = tf.stack([x, y], axis=-1) - sampling.make_coords_grid_like(row_scores)
    return Matches(flow, scores=tf.reduce_max(row_scores, axis=-1, keepdims=True))


def match_globally(features1: tf.Tensor, features2: tf.Tensor) -> tuple[Matches, Matches]:
    """Finds the best match of each pixel in both directions. No gradient passes to the features.

    The scores are computed for one row of `features1` at a time, so that they stay in the cache. Only their maxima
    along rows and columns are kept, because an argmax over all pairs costs five times as much.

    Args:
        features1: Float32 [B, H, W, C], of unit length.
        features2: Float32 [B, H, W, C], of unit length.

    Returns:
        The forward matches, from `features1` to `features2`, and the backward matches.
    """
    batch_size, height, width, _ = get_shape(features1)
    queries, keys = _make_queries_and_keys(tf.stop_gradient(features1), tf.stop_gradient(features2))
    keys = tf.reshape(keys, [batch_size, height * width, keys.shape[-1]])
    keys = tf.transpose(keys, [0, 2, 1])

    def compute_row_scores(row_index: Dim) -> tf.Tensor:
        """Computes the scores [B, x1, y2, x2] of one row y1."""
        return tf.reshape(tf.matmul(queries[:, row_index], keys), [batch_size, width, height, width])

    def match_row(row_index: Dim, max_scores: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        scores = compute_row_scores(row_index)
        forward_row_scores = tf.reduce_max(scores, axis=3)
        first_rows = sampling.make_indices(batch_size * width) * tf.cast(height, tf.int64)
        best_rows = first_rows + tf.reshape(tf.argmax(forward_row_scores, axis=2), [-1])
        forward_column_scores = tf.gather(tf.reshape(scores, [-1, width]), best_rows)
        forward_column_scores = tf.reshape(forward_column_scores, [batch_size, width, width])
        max_scores = tf.maximum(max_scores, scores)
        backward_row_scores = tf.reduce_max(scores, axis=1)
        return max_scores, [backward_row_scores, forward_column_scores, forward_row_scores]

    # The state of the scan is the maximum over y1, and its outputs are stacked along y1.
    backward_column_scores, outputs = unroll_or_scan(height, match_row, compute_row_scores(0), output_count=3)
    backward_row_scores, forward_column_scores, forward_row_scores = outputs
    forward = _select_best_matches(
        tf.transpose(forward_column_scores, [1, 0, 2, 3]), tf.transpose(forward_row_scores, [1, 0, 2, 3])
    )
    backward = _select_best_matches(
        tf.transpose(backward_column_scores, [0, 2, 3, 1]), tf.transpose(backward_row_scores, [1, 2, 3, 0])
    )
    matches: tuple[Matches, Matches] = tf.nest.map_structure(tf.stop_gradient, (forward, backward))
    return matches
