import numpy as np
import tensorflow as tf

from tfflow.ops.top_k import scatter_to_dense, select_top_k


def _make_sparse_scores():
    """Returns scores [2, 3, 6], an eighth of whose pixels is two per sample."""
    scores = np.zeros((2, 3, 6), np.float32)
    scores[0, 1, 4] = 5
    scores[0, 2, 0] = 7
    scores[1, 0, 3] = 2
    scores[1, 2, 5] = 1
    return tf.constant(scores)


def test_select_top_k_returns_descending_scores_with_positions():
    selection = select_top_k(_make_sparse_scores(), count_per_side=10.0)
    np.testing.assert_array_equal(selection.values, [[7, 5], [2, 1]])
    np.testing.assert_array_equal(selection.coords, [[(0, 2), (4, 1)], [(3, 0), (5, 2)]])
    np.testing.assert_array_equal(selection.flat_indices, [[12, 10], [21, 35]])


def test_scatter_to_dense_inverts_select_top_k():
    scores = _make_sparse_scores()
    selection = select_top_k(scores, count_per_side=10.0)
    dense = scatter_to_dense(selection.values[..., None], selection.flat_indices, [2, 3, 6])
    np.testing.assert_array_equal(dense, scores[None])
