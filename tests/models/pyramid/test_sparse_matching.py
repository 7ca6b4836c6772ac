import numpy as np
import pytest
import tensorflow as tf

from tfflow.models.pyramid.sparse_matching import match_unmatched_pixels

SIZE = (24, 60)


def _make_features(*, seed, size=SIZE):
    features = np.random.default_rng(seed).normal(size=(*size, 32)).astype(np.float32)
    return tf.math.l2_normalize(features, axis=-1).numpy()


def _make_pair(corner1, corner2, *, background=None):
    """Makes two feature maps with a 3x4 object whose top left corners are these (x, y). None omits the object."""
    feature_maps = []
    for corner in (corner1, corner2):
        features = _make_features(seed=0) if background is None else background.copy()
        if corner is not None:
            x, y = corner
            features[y : y + 3, x : x + 4] = _make_features(seed=1, size=(3, 4))
        feature_maps.append(features)
    return feature_maps


def _compute_candidates(*pairs, pan=(0, 0), unpadded_fraction=(1.0, 1.0)):
    """Rolls each second map by `pan`, which is also the current flow, and returns the candidates [B, h, w, 2]."""
    features1, aligned_features2 = (tf.stack(feature_maps) for feature_maps in zip(*pairs, strict=True))
    features2 = tf.roll(aligned_features2, pan, axis=(2, 1))
    flow = tf.zeros([2, len(pairs), *SIZE]) + np.float32(pan)[:, None, None, None]
    similarity = tf.reduce_sum(features1 * aligned_features2, axis=-1)
    candidates, _ = match_unmatched_pixels(features1, features2, flow, similarity, tf.constant(unpadded_fraction))
    return np.moveaxis(candidates.numpy(), 0, -1)


@pytest.mark.parametrize("pan", [(0, 0), (3, -1)])
def test_sparse_matching_finds_a_distant_object_and_dilates_it_locally(pan):
    corners = [((5, 9), (48, 4)), ((30, 6), (22, 17))]
    batch = _compute_candidates(*(_make_pair(*pair_corners) for pair_corners in corners), pan=pan)
    for candidates, (corner1, corner2) in zip(batch, corners, strict=True):
        x, y = corner1
        expected_motion = np.subtract(corner2, corner1) + pan
        np.testing.assert_allclose(candidates[y - 1 : y + 4, x - 1 : x + 5] - expected_motion, 0, atol=0.25)
        candidates[y - 2 : y + 5, x - 2 : x + 6] = pan
        np.testing.assert_array_equal(candidates - pan, 0)


def test_sparse_matching_skips_pixels_that_leave_the_image():
    candidates = _compute_candidates(_make_pair((53, 9), (20, 4)), pan=(3, 0))[0, 9:12]
    np.testing.assert_array_equal(candidates[:, 57:] - (3, 0), 0)
    np.testing.assert_array_less(candidates[:, 53:57, 0], -25)


def test_sparse_matching_excludes_padding():
    pairs = [_make_pair((5, 9), (50, 4)), _make_pair((50, 4), (5, 9)), _make_pair((5, 9), (30, 20))]
    for candidates in _compute_candidates(*pairs):
        assert candidates.any()
    np.testing.assert_array_equal(_compute_candidates(*pairs, unpadded_fraction=(0.8, 0.75)), 0)


def test_sparse_matching_has_subpixel_accuracy():
    features1, features2 = _make_pair((30, 9), (40, 12))
    _, shifted_features2 = _make_pair(None, (41, 12))
    region = np.s_[12:15, 40:45]
    features2[region] = 0.65 * features2[region] + 0.35 * shifted_features2[region]
    features2 /= np.linalg.norm(features2, axis=-1, keepdims=True)
    candidates = _compute_candidates((features1, features2))[0, 9:12, 30:34]
    np.testing.assert_allclose(np.median(candidates, axis=(0, 1)), (10.35, 3), atol=0.12)


def test_sparse_matching_prefers_the_nearer_of_two_duplicates():
    features1, features2 = _make_pair((30, 9), (40, 12))
    features2[2:5, 3:7] = features2[12:15, 40:44]
    candidates = _compute_candidates((features1, features2))[0, 9:12, 30:34]
    np.testing.assert_allclose(candidates - (10, 3), 0, atol=0.25)


def test_sparse_matching_assigns_a_uniform_rod_its_shortest_motion():
    feature_maps = _make_pair(None, None)
    cross_section = _make_features(seed=1, size=(2, 1))
    for features, row, seed in zip(feature_maps, (8, 11), (2, 3), strict=True):
        noise = 0.15 * _make_features(seed=seed, size=(2, 40))
        features[row : row + 2, 10:50] = tf.math.l2_normalize(cross_section + noise, axis=-1)
    candidates = _compute_candidates(feature_maps)[0, 8:10, 12:48]
    assert np.linalg.norm(candidates - (0, 3), axis=-1).mean() < 2


def test_sparse_matching_ignores_vanishing_objects_and_periodic_patterns():
    pattern = np.tile(_make_features(seed=2, size=(4, 5)), (6, 12, 1))
    candidates = _compute_candidates(
        _make_pair((5, 9), None),
        _make_pair(None, None, background=pattern),
        _make_pair((5, 9), None, background=pattern),
    )
    np.testing.assert_array_equal(candidates, 0)
