import numpy as np
import pytest
import tensorflow as tf

from tests import samples
from tfflow.models.legacy.flow_update import upsample_convex
from tfflow.models.legacy.motion_features import compute_gauss_newton_step, correlate_candidates
from tfflow.ops import sampling


def make_descriptors(*, seed):
    return tf.math.l2_normalize(np.random.default_rng(seed).normal(size=(2, 8, 12, 32)).astype(np.float32), axis=-1)


def test_gauss_newton_step_recovers_subpixel_shift():
    frequencies = np.random.default_rng(0).normal(0, 0.4, (2, 16)).astype(np.float32)

    def encode_coords(coords):
        phase = tf.tensordot(coords, frequencies, 1)
        return tf.concat([tf.cos(phase), tf.sin(phase)], axis=-1)[None] / 4

    coords = sampling.make_coords_grid(8, 12)
    step, _, _ = compute_gauss_newton_step(encode_coords(coords), encode_coords(coords - (0.3, -0.2)))
    assert samples.compute_epe(step[0, 1:-1, 1:-1], (0.3, -0.2)).max() < 0.03


def test_upsample_convex_is_linear_for_zero_logits():
    upsampled = upsample_convex(sampling.make_coords_grid(4, 6)[None], tf.zeros((1, 4, 6, 36)))[0]
    expected = sampling.to_feature_coords(sampling.make_coords_grid(8, 12), stride=2)
    np.testing.assert_allclose(upsampled[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5)


@pytest.mark.parametrize("uses_xla", [False, True])
def test_correlate_candidates_equals_dot_product_with_interpolated_descriptors(uses_xla):
    features1 = make_descriptors(seed=0)
    features2 = make_descriptors(seed=1)
    candidates = tf.broadcast_to([[0.0, 0], [2.25, -1]], (2, 8, 12, 2, 2))
    scores = correlate_candidates(features1, features2, candidates, uses_xla=uses_xla)
    interpolated = 0.75 * features2[:, :-1, 2:-1] + 0.25 * features2[:, :-1, 3:]
    np.testing.assert_allclose(scores[..., 0], np.sum(features1 * features2, axis=-1), atol=1e-5)
    np.testing.assert_allclose(scores[:, 1:, :-3, 1], np.sum(features1[:, 1:, :-3] * interpolated, axis=-1), atol=1e-5)
