"""Selection of the K highest-scoring pixels, with K so small that comparing all pairs is linear in the image area."""

from typing import NamedTuple

import tensorflow as tf

from tfflow.ops import sampling
from tfflow.runtime.control_flow import constant_fold
from tfflow.runtime.shapes import Dim, Size, get_shape

_MAX_SELECTED_FRACTION = 1 / 8


class TopK(NamedTuple):
    """The selected pixels of each sample, in descending order of their scores.

    Attributes:
        values: Float32 [B, K], the scores.
        flat_indices: Int64 [B, K], indices into the flattened batch [B * H * W].
        coords: Float32 [B, K, 2], (x, y) in pixels.
    """

    values: tf.Tensor
    flat_indices: tf.Tensor
    coords: tf.Tensor


@constant_fold
def _compute_selection_count(size: Size, count_per_side: float) -> tf.Tensor:
    height, width = size
    area = tf.cast(height * width, tf.float32)
    count = tf.minimum(_MAX_SELECTED_FRACTION * area, count_per_side * tf.sqrt(area))
    return tf.cast(tf.maximum(count, 1.0), tf.int32)


def to_batch_indices(indices: tf.Tensor, count_per_sample: Dim) -> tf.Tensor:
    """Converts int64 `indices` [B, K] among the `count_per_sample` items of a sample to indices in the flat batch."""
    batch_size = get_shape(indices)[0]
    return indices + sampling.make_indices(batch_size)[:, None] * tf.cast(count_per_sample, tf.int64)


def select_top_k(scores: tf.Tensor, *, count_per_side: float) -> TopK:
    """Selects the K pixels of each sample that have the highest scores.

    Args:
        scores: Float32 [B, H, W].
        count_per_side: K divided by sqrt(H * W). K is at least 1, and otherwise at most an eighth of the pixels.

    Returns:
        The selected pixels.
    """
    batch_size, height, width = get_shape(scores)
    flat_scores = tf.reshape(scores, [batch_size, -1])
    values, indices = tf.math.top_k(flat_scores, k=_compute_selection_count((height, width), count_per_side))
    indices = tf.cast(indices, tf.int64)
    coords = tf.gather(tf.reshape(sampling.make_coords_grid(height, width), [-1, 2]), indices)
    return TopK(values, to_batch_indices(indices, height * width), coords)


def scatter_to_dense(values: tf.Tensor, flat_indices: tf.Tensor, shape: list[Dim]) -> tf.Tensor:
    """Scatters the values of selected pixels to a channels-first tensor that is 0 elsewhere.

    Args:
        values: Float32 [B, K, C].
        flat_indices: Int64 [B, K], indices into the flattened batch.
        shape: [B, H, W].

    Returns:
        Float32 [C, B, H, W].
    """
    channel_count = values.shape[-1]
    zeros = tf.reshape(tf.zeros(shape), [-1])
    indices = tf.reshape(flat_indices, [-1, 1])
    sparse_channels = tf.unstack(tf.reshape(values, [-1, channel_count]), axis=1)
    dense_channels = [tf.tensor_scatter_nd_add(zeros, indices, channel) for channel in sparse_channels]
    return tf.reshape(tf.stack(dense_channels), [channel_count, *shape])
