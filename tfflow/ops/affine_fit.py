"""Edge-aware flow interpolation by a weighted least-squares affine fit at each pixel."""

from typing import NamedTuple

import tensorflow as tf

from tfflow.ops import sampling
from tfflow.runtime.shapes import get_shape

# Added to the variances of x and y, in pixels^2. It flattens the fit where its support is a point or a line.
_RIDGE = 0.2
_COVARIANCE_RIDGE = (_RIDGE, 0, 0, 0, 0, _RIDGE, 0, 0)
_MAX_PATH_COST = 40.0  # The affinity stops decreasing here, well before denormal numbers, which are slow.
_MIN_WEIGHT = 1e-35  # An entire row may have zero weight.

_X = 0
_Y = 1


class AffineFit(NamedTuple):
    """The affine motion of each pixel, evaluated at that pixel, as two summands.

    Attributes:
        mean_flow: Float32 [B, H, W, 2], the weighted mean of the fitted vectors.
        linear_term: Float32 [B, H, W, 2], the Jacobian times the offset from their centroid to the pixel.
    """

    mean_flow: tf.Tensor
    linear_term: tf.Tensor

    @property
    def flow(self) -> tf.Tensor:
        return self.mean_flow + self.linear_term


class _Moments(NamedTuple):
    """The moments of the weighted samples (x, y, u, v) that have been aggregated at each pixel.

    The second moments are central. About a fixed origin they would suffer from cancellation in float32.
    """

    weight: tf.Tensor  # [B, H, W, 1]
    mean: tf.Tensor  # [B, H, W, 4]
    covariance: tf.Tensor  # [B, H, W, 8]: of x with (x, y, u, v), then of y with (x, y, u, v).


def _transpose_moments(moments: _Moments) -> _Moments:
    return _Moments(*(tf.transpose(moment, [0, 2, 1, 3]) for moment in moments))


def _compute_row_affinity(edge_costs: tf.Tensor) -> tf.Tensor:
    """Computes exp(-path cost) [B, H, W, W] between the pixels of each row, from the costs [B, H, W] of each step."""
    cumulative_costs = tf.cumsum(edge_costs, axis=2, exclusive=True)
    path_costs = tf.abs(tf.expand_dims(cumulative_costs, axis=3) - tf.expand_dims(cumulative_costs, axis=2))
    return tf.exp(tf.maximum(-path_costs, -_MAX_PATH_COST))


def _aggregate_rows(moments: _Moments, affinity: tf.Tensor, *, varying_axes: tuple[int, ...]) -> _Moments:
    """Aggregates at each pixel the moments of its row, along which only the `varying_axes` of the centroid change."""
    weighted_means = tf.concat([moments.weight, moments.weight * moments.mean], axis=-1)
    weighted_moments = tf.concat([weighted_means, moments.weight * moments.covariance], axis=-1)
    weight, sums = tf.split(tf.matmul(affinity, weighted_moments), [1, 12], axis=-1)
    divisor = tf.maximum(weight, _MIN_WEIGHT)
    mean, *covariances = tf.split(sums / divisor, 3, axis=-1)
    for axis in varying_axes:
        deviations = tf.expand_dims(moments.mean[..., axis], axis=2) - mean[..., axis : axis + 1]
        deviation_moments = tf.matmul(affinity * deviations, weighted_means) / divisor
        # The mean deviation would be 0 without rounding errors.
        mean_deviation, products = tf.split(deviation_moments, [1, 4], axis=-1)
        covariances[axis] += products - mean_deviation * mean
    return _Moments(weight, mean, tf.concat(covariances, axis=-1))


def _merge_moments(moments1: _Moments, moments2: _Moments) -> _Moments:
    """Computes the moments of the union of two sets of samples."""
    weight = moments1.weight + moments2.weight
    mean_difference = moments2.mean - moments1.mean
    fraction1 = moments1.weight / weight
    fraction2 = moments2.weight / weight
    outer_product = tf.concat([mean_difference * mean_difference[..., axis : axis + 1] for axis in (_X, _Y)], axis=-1)
    covariance = fraction1 * moments1.covariance + fraction2 * (moments2.covariance + fraction1 * outer_product)
    return _Moments(weight, moments1.mean + fraction2 * mean_difference, covariance)


def _aggregate_moments(samples: tf.Tensor, weights: tf.Tensor, edge_costs: tf.Tensor, *, is_on_grid: bool) -> _Moments:
    """Aggregates `samples` [B, H, W, 4] at each pixel along both L-shaped paths.

    If the samples lie on the pixel grid, only one coordinate varies in the first pass, which saves work.
    """
    both_axes = (_X, _Y)
    row_axes = (_X,) if is_on_grid else both_axes
    column_axes = (_Y,) if is_on_grid else both_axes
    sample_moments = _Moments(weights, samples, covariance=tf.zeros([*get_shape(samples)[:3], 8]))
    row_affinity = _compute_row_affinity(edge_costs[..., _X])
    column_affinity = _compute_row_affinity(tf.transpose(edge_costs[..., _Y], [0, 2, 1]))

    rows_first = _aggregate_rows(sample_moments, row_affinity, varying_axes=row_axes)
    rows_first = _aggregate_rows(_transpose_moments(rows_first), column_affinity, varying_axes=both_axes)
    rows_first = _transpose_moments(rows_first)

    columns_first = _aggregate_rows(_transpose_moments(sample_moments), column_affinity, varying_axes=column_axes)
    columns_first = _aggregate_rows(_transpose_moments(columns_first), row_affinity, varying_axes=both_axes)
    return _merge_moments(rows_first, columns_first)


def _make_centered_coords(feature_map: tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of each pixel relative to the center of `feature_map`, as [B, H, W, 2]."""
    zeros = tf.zeros([*get_shape(feature_map)[:3], 2])
    return zeros + (sampling.make_coords_grid_like(feature_map) + 0.5 - sampling.get_extent(feature_map) / 2)


def _solve_affine_fit(moments: _Moments, coords: tf.Tensor) -> tuple[AffineFit, tf.Tensor, tf.Tensor]:
    """Solves the normal equations, and returns the fit at `coords` and its slopes [B, H, W, 2] along x and y."""
    centroid, mean_flow = tf.split(moments.mean, 2, axis=-1)
    covariance = moments.covariance + _COVARIANCE_RIDGE
    cov_xx, cov_xy, cov_x_flow, _, cov_yy, cov_y_flow = tf.split(covariance, [1, 1, 2, 1, 1, 2], axis=-1)
    determinant = cov_xx * cov_yy - cov_xy * cov_xy
    dx, dy = tf.split(coords - centroid, 2, axis=-1)
    slope_x = (cov_yy * cov_x_flow - cov_xy * cov_y_flow) / determinant
    slope_y = (cov_xx * cov_y_flow - cov_xy * cov_x_flow) / determinant
    return AffineFit(mean_flow, linear_term=slope_x * dx + slope_y * dy), slope_x, slope_y


def fit_affine_flow(flow: tf.Tensor, weights: tf.Tensor, edge_costs: tf.Tensor) -> AffineFit:
    """Fits an affine motion at each pixel to all vectors of `flow`.

    Each vector is weighted by its own weight, times the sum of exp(-cost) over both L-shaped paths to the pixel.

    Args:
        flow: Float32 [B, H, W, 2], in any unit.
        weights: Float32 [B, H, W, 1], positive.
        edge_costs: Float32 [B, H, W, 2], the costs of one step to the right and of one step down from each pixel.

    Returns:
        The fit, in the unit of `flow`.
    """
    coords = _make_centered_coords(flow)
    samples = tf.concat([coords, flow], axis=-1)
    moments = _aggregate_moments(samples, weights, edge_costs, is_on_grid=True)
    fit, _, _ = _solve_affine_fit(moments, coords)
    return fit


def fit_pooled_affine_flow(flow: tf.Tensor, weights: tf.Tensor, edge_costs: tf.Tensor) -> AffineFit:
    """Approximates `fit_affine_flow` at a third of the cost, with one affine motion for each 2x2 block.

    Each block is one sample at its weighted centroid. A step from it costs the mean of its pixels' `edge_costs`.

    Args:
        flow: Float32 [B, H, W, 2], in any unit. H and W must be even.
        weights: Float32 [B, H, W, 1], positive.
        edge_costs: Float32 [B, H, W, 2], the costs of one step to the right and of one step down.

    Returns:
        The fit at the resolution of `flow`, in its unit.
    """
    block_weights = sampling.average_pool(weights, factor=2)
    samples = tf.concat([_make_centered_coords(flow), flow], axis=-1)
    block_samples = sampling.average_pool(weights * samples, factor=2) / block_weights
    block_costs = sampling.average_pool(edge_costs, factor=2)
    moments = _aggregate_moments(block_samples, block_weights, block_costs, is_on_grid=False)
    block_fit, slope_x, slope_y = _solve_affine_fit(moments, 2 * _make_centered_coords(block_weights))
    linear_terms = [block_fit.linear_term + dx * slope_x + dy * slope_y for dy in (-0.5, 0.5) for dx in (-0.5, 0.5)]
    mean_flow = tf.nn.depth_to_space(tf.concat([block_fit.mean_flow] * 4, axis=-1), block_size=2)
    linear_term = tf.nn.depth_to_space(tf.concat(linear_terms, axis=-1), block_size=2)
    return AffineFit(mean_flow, linear_term)
