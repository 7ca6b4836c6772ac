import numpy as np
import pytest
import tensorflow as tf

from tests import samples
from tfflow.ops.affine_fit import fit_affine_flow, fit_pooled_affine_flow
from tfflow.ops.sampling import make_coords_grid


def _fit_unbatched(flow, weights, edge_costs):
    return fit_affine_flow(flow[None], weights[None], edge_costs[None]).flow[0]


def _make_affine_flow():
    return tf.tensordot(make_coords_grid(12, 30), tf.constant([[1.5, 0.2], [-0.4, 0.8]]), axes=1) + (7, -3)


def test_affine_fit_extrapolates_to_pixels_without_weight():
    ground_truth = _make_affine_flow()
    is_valid = make_coords_grid(12, 30)[..., :1] < 22
    flow = tf.where(is_valid, ground_truth, 99.0)
    fitted_flow = _fit_unbatched(flow, tf.where(is_valid, 1.0, 1e-9), tf.fill((12, 30, 2), 0.05))
    assert samples.compute_epe(fitted_flow, ground_truth).max() < 0.25


def test_affine_fit_keeps_precision_far_from_thin_support():
    is_valid = make_coords_grid(48, 156)[..., :1] == 150
    flow = tf.broadcast_to([300.3, -77.7], (48, 156, 2))
    fitted_flow = _fit_unbatched(flow, tf.where(is_valid, 1.0, 1e-12), tf.fill((48, 156, 2), 0.03))
    assert samples.compute_epe(fitted_flow, flow).max() < 1e-3


def test_affine_fit_preserves_motion_boundary():
    x = make_coords_grid(12, 30)[..., :1]
    ground_truth = tf.where(x <= 10, [7.0, -3.0], [-20.0, 5.0])
    edge_costs = tf.where(x == 10, [30.0, 0.05], 0.05)
    fitted_flow = _fit_unbatched(ground_truth, tf.ones_like(x), edge_costs)
    assert samples.compute_epe(fitted_flow, ground_truth).max() < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_affine_fit_equals_float64_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    size = (7, 23)
    flow = rng.normal(100, 40, (*size, 2))
    edge_costs = rng.exponential(0.7, (*size, 2))
    weights = np.exp(rng.uniform(-8, 8, (*size, 1)))
    fitted_flow = _fit_unbatched(*(tf.constant(array, tf.float32) for array in (flow, weights, edge_costs)))

    points = np.dstack([make_coords_grid(*size), flow]).reshape(-1, 4)
    cost_x = np.cumsum(edge_costs[..., 0], axis=1) - edge_costs[..., 0]
    cost_y = np.cumsum(edge_costs[..., 1], axis=0) - edge_costs[..., 1]
    for y, x in rng.integers(0, size, (10, 2)):
        row_first_cost = abs(cost_x - cost_x[:, x, None]) + abs(cost_y[:, x, None] - cost_y[y, x])
        column_first_cost = abs(cost_y - cost_y[y]) + abs(cost_x[y] - cost_x[y, x])
        point_weights = (weights[..., 0] * (np.exp(-row_first_cost) + np.exp(-column_first_cost))).ravel()
        mean = np.average(points, axis=0, weights=point_weights)
        covariance = np.cov(points.T, aweights=point_weights, bias=True)
        slopes = np.linalg.solve(covariance[:2, :2] + 0.2 * np.eye(2), covariance[:2, 2:])
        np.testing.assert_allclose(fitted_flow[y, x], mean[2:] + ((x, y) - mean[:2]) @ slopes, atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_pooled_affine_fit_extrapolates_from_off_center_weights(seed):
    ground_truth = _make_affine_flow()
    weights = np.exp(np.random.default_rng(seed).uniform(-1, 1, (12, 30, 1)), dtype=np.float32)
    weights[:, 1::2] = weights[:, 22:] = weights[::2] = 1e-9
    flow = tf.where(weights > 1e-9, ground_truth, 99.0)
    fit = fit_pooled_affine_flow(flow[None], weights[None], tf.fill((1, 12, 30, 2), 0.05))
    assert samples.compute_epe(fit.flow[0], ground_truth).max() < 0.25
    assert samples.compute_epe(fit.mean_flow[0], ground_truth).max() > 10


def test_pooled_affine_fit_does_not_overshoot_at_motion_boundary():
    x = make_coords_grid(12, 30)[None, ..., :1]
    ground_truth = tf.where(x < 10, [7.0, -3.0], [-20.0, 5.0])
    edge_costs = tf.where(x == 9, [60.0, 0.05], 0.05)
    fit = fit_pooled_affine_flow(ground_truth, tf.ones_like(x), edge_costs)
    assert samples.compute_epe(fit.flow, ground_truth).max() < 0.01
