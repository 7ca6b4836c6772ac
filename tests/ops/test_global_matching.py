import numpy as np
import pytest
import tensorflow as tf

from tests.ops.inputs import make_unit_features
from tfflow.ops import sampling
from tfflow.ops.global_matching import match_globally


def _round_to_tf32(values):
    """Rounds to the 11 bits that a GPU's matrix product keeps."""
    bits = np.array(values, np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_match_globally_recovers_permutation_in_both_directions(seed):
    features2 = make_unit_features((1, 8, 12, 32), seed=seed)
    permutation = np.random.default_rng(seed).permutation(96)
    features1 = tf.reshape(tf.gather(tf.reshape(features2, (96, 32)), permutation), features2.shape)
    forward, backward = match_globally(features1, features2)
    for matches, expected_indices in ((forward, permutation), (backward, np.argsort(permutation))):
        x, y = (sampling.make_coords_grid(8, 12) + matches.flow).numpy().reshape(96, 2).T
        np.testing.assert_array_equal(y * 12 + x, expected_indices)
        np.testing.assert_allclose(matches.scores, 1, atol=0.01)


def test_match_globally_resolves_ties_to_zero_flow():
    features = tf.math.l2_normalize(tf.ones((1, 40, 150, 64)), axis=-1)
    for matches in match_globally(features, features):
        np.testing.assert_array_equal(matches.flow, 0)


@pytest.mark.parametrize("noise_scale", [0, 1e-4, 3e-3])
def test_match_globally_resolves_ties_to_zero_flow_in_tf32(monkeypatch, noise_scale):
    float32_matmul = tf.matmul
    monkeypatch.setattr(tf, "matmul", lambda a, b: float32_matmul(_round_to_tf32(a), _round_to_tf32(b)))
    noise = noise_scale * make_unit_features((1, 24, 156, 64), seed=1)
    features = tf.math.l2_normalize(make_unit_features((1, 1, 1, 64), seed=0) + noise, axis=-1)
    for matches in match_globally(features, features):
        np.testing.assert_array_equal(matches.flow, 0)
