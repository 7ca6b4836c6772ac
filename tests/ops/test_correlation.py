import numpy as np
import pytest
import tensorflow as tf

from tests.ops.inputs import make_unit_features, make_wave_pattern
from tfflow.ops import channels_first, correlation, sampling

_FEATURE_SHAPE = (2, 9, 14, 24)


def _compute_shifted_products(features1, features2, *, radius):
    """Computes the channels-first cost volume with one product for each offset."""
    _, height, width, _ = features1.shape
    padded2 = np.pad(features2, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    products = []
    for dx, dy in sampling.make_window_offsets(radius):
        shifted2 = padded2[:, radius + dy : radius + dy + height, radius + dx : radius + dx + width]
        products.append(np.sum(features1.numpy() * shifted2, axis=-1))
    return np.stack(products)


@pytest.mark.parametrize("radius", [1, 3, 8])
def test_cost_volume_equals_shifted_products(radius):
    features1 = make_unit_features(_FEATURE_SHAPE, seed=0)
    features2 = make_unit_features(_FEATURE_SHAPE, seed=1)
    expected = _compute_shifted_products(features1, features2, radius=radius)
    cost_volume = correlation.compute_cost_volume(features1, features2, radius=radius)
    np.testing.assert_allclose(cost_volume, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 8, 12, 32), _FEATURE_SHAPE])
@pytest.mark.parametrize("radius", [1, 3])
def test_channels_last_cost_volume_equals_shifted_products(radius, shape):
    features1 = make_unit_features(shape, seed=0)
    features2 = make_unit_features(shape, seed=1)
    expected = np.moveaxis(_compute_shifted_products(features1, features2, radius=radius), 0, -1)
    cost_volume = correlation.compute_cost_volume_channels_last(features1, features2, radius=radius)
    np.testing.assert_allclose(cost_volume, expected, atol=1e-5)


@pytest.mark.parametrize("radius", [1, 3, 8])
def test_crop_cost_volume_equals_volume_of_smaller_radius(radius):
    features1 = make_unit_features(_FEATURE_SHAPE, seed=0)
    features2 = make_unit_features(_FEATURE_SHAPE, seed=1)
    cost_volume = correlation.compute_cost_volume(features1, features2, radius=radius)
    expected = correlation.compute_cost_volume(features1, features2, radius=1)
    np.testing.assert_allclose(correlation.crop_cost_volume(cost_volume, radius=1), expected, atol=1e-5)


def test_correlate_candidates_equals_product_with_warped_features():
    rng = np.random.default_rng(0)
    features1, features2 = tf.constant(rng.normal(size=(2, 2, 4, 7, 5)), tf.float32)
    candidates = tf.constant(rng.normal(0, 3, (2, 3, 2, 4, 7)), tf.float32)
    scores = correlation.correlate_candidates(features1, features2, channels_first.compute_bilinear_taps(candidates))
    for score, flow in zip(scores, tf.unstack(candidates, axis=1), strict=True):
        warped2 = sampling.warp_backward(features2, channels_first.to_channels_last(flow))
        np.testing.assert_allclose(score, np.sum(features1 * warped2, axis=-1), atol=1e-5)


def test_find_peak_recovers_translation():
    features1 = make_unit_features(_FEATURE_SHAPE, seed=0)
    features2 = tf.roll(features1, shift=(-1, 3), axis=(1, 2))
    cost_volume = correlation.compute_cost_volume(features1, features2, radius=4)
    offset, similarity = correlation.find_peak(cost_volume, distance_penalty=0.016)
    np.testing.assert_allclose(channels_first.to_channels_last(offset)[:, 1:, :-3] - (3, -1), 0, atol=0.02)
    np.testing.assert_allclose(similarity[:, 1:, :-3], 0.99, atol=1e-4)


def test_find_peak_resolves_ties_to_zero_offset():
    offset, _ = correlation.find_peak(tf.ones([49, 1, 2, 3]), distance_penalty=0.01)
    np.testing.assert_allclose(offset, 0, atol=1e-4)


@pytest.mark.parametrize("shift", [(0, 0), (0.3, -0.15)])
def test_newton_step_recovers_subpixel_shift(shift):
    features1 = tf.math.l2_normalize(make_wave_pattern((0, 0), size=(24, 40), channel_count=32), axis=-1)
    features2 = tf.math.l2_normalize(make_wave_pattern(shift, size=(24, 40), channel_count=32), axis=-1)
    step = correlation.compute_newton_step(correlation.compute_cost_volume(features1, features2, radius=1))
    mean_step = np.mean(step[:, 0, 1:-1, 1:-1], axis=(1, 2))
    damping_factor = 0.82
    np.testing.assert_allclose(mean_step, np.multiply(shift, damping_factor), rtol=0.05, atol=1e-6)
