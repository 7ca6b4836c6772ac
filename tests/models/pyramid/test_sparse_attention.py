import numpy as np
import tensorflow as tf

from tfflow.models.pyramid.channel_layout import count_channels
from tfflow.models.pyramid.sparse_attention import PREDICTION_LAYOUT, apply_sparse_attention

SIZE = (40, 72)
BACKGROUND_MOTION = np.float32([0.5, -1.5])
CHANNEL_COUNT = count_channels(PREDICTION_LAYOUT)


def _apply_attention(*flows, predictions=0.0):
    """Applies the attention to a batch of `flows` [h, w, 2], and returns [B, h, w, 2]."""
    batch = np.moveaxis(np.stack(flows), -1, 0)
    predictions = np.zeros((CHANNEL_COUNT, *batch.shape[1:]), np.float32) + predictions
    return np.moveaxis(apply_sparse_attention(tf.constant(batch), tf.constant(predictions)).numpy(), 0, -1)


def _make_rod_flow(row, motion, *, error=0.0):
    """Makes the flow of a horizontal rod, whose vectors have an `error` of alternating sign along it."""
    flow = np.zeros((*SIZE, 2), np.float32) + BACKGROUND_MOTION
    signs = np.tile([1, 1, 1, -1, -1, -1], 8)
    flow[row, 10:58] += np.float32(motion) + np.outer(signs, (error, 0))
    return flow


def test_sparse_attention_reduces_errors_along_a_rod_and_keeps_the_background():
    rods = [(8, (1, 3)), (25, (0, -2))]
    flows = _apply_attention(*(_make_rod_flow(row, motion, error=1) for row, motion in rods))
    for flow, (row, motion) in zip(flows, rods, strict=True):
        epe = np.linalg.norm(flow - _make_rod_flow(row, motion), axis=-1)
        assert epe[row, 10:58].mean() < 0.6
        assert np.delete(epe, row, axis=0).max() < 1e-4


def test_sparse_attention_mixes_adjacent_rods_by_under_two_percent():
    flow = _make_rod_flow(18, (0, 3)) + _make_rod_flow(20, (0, -3)) - BACKGROUND_MOTION
    np.testing.assert_allclose(_apply_attention(flow)[0], flow, atol=0.02 * 6)


def test_sparse_attention_preserves_rotations_and_motion_boundaries():
    y, x = np.indices(SIZE, np.float32)
    rotation = np.dstack([-0.3 * y, 0.3 * x])
    motion_boundary = np.dstack([6 * (x > 30), -2 * (x > 30)]).astype(np.float32)
    predictions = np.random.default_rng(0).standard_normal((CHANNEL_COUNT, 2, *SIZE), np.float32) / 5
    actual = _apply_attention(rotation, motion_boundary, predictions=predictions)
    interior = np.s_[:, 4:-4, 4:-4]
    np.testing.assert_allclose(actual[interior], np.stack([rotation, motion_boundary])[interior], atol=1e-3)


def test_sparse_attention_is_the_identity_with_a_closed_gate():
    flow = _make_rod_flow(8, (1, 3), error=1)
    predictions = np.zeros((CHANNEL_COUNT, 1, 1, 1), np.float32)
    predictions[0] = -4
    np.testing.assert_allclose(_apply_attention(flow, predictions=predictions)[0], flow, atol=1e-4)
