import numpy as np
import tensorflow as tf

from tfflow.ops import channels_first


def _make_constant_flow_taps():
    """Returns the taps of the flow (1.25, -1) for channels [2, 3, 5]."""
    flow = channels_first.make_channel_constant([1.25, -1]) + tf.zeros([2, 2, 3, 5])
    return channels_first.compute_bilinear_taps(flow)


def test_gather_neighbors_replicates_border():
    channel = np.arange(12, dtype=np.float32).reshape(1, 3, 4)
    top_right, far_left = channels_first.gather_neighbors(tf.constant(channel), ((1, -1), (-5, 0)))
    np.testing.assert_array_equal(top_right[0], [[1, 2, 3, 3], [1, 2, 3, 3], [5, 6, 7, 7]])
    np.testing.assert_array_equal(far_left, np.broadcast_to(channel[..., :1], channel.shape))


def test_space_to_depth_follows_block_offsets_and_is_invertible():
    tensor = tf.constant(np.random.default_rng(0).normal(size=(3, 2, 4, 6)), tf.float32)
    blocks = channels_first.space_to_depth(tensor)
    for subpixel, (dx, dy) in zip(blocks, channels_first.BLOCK_OFFSETS, strict=True):
        np.testing.assert_array_equal(subpixel, tensor[..., dy::2, dx::2])
    np.testing.assert_array_equal(channels_first.depth_to_space(blocks), tensor)


def test_sample_channel_interpolates_within_each_sample():
    channel = tf.reshape(tf.range(30.0), [2, 3, 5])
    left_tap, right_tap = channels_first.gather_neighbors(channel, ((1, -1), (2, -1)))
    np.testing.assert_allclose(_make_constant_flow_taps().sample_channel(channel), 0.75 * left_tap + 0.25 * right_tap)


def test_splat_channel_accumulates_within_each_sample():
    sums = _make_constant_flow_taps().splat_channel(tf.ones([2, 3, 5]))
    np.testing.assert_allclose(sums[1], [[0, 1.5, 2, 2, 4.5], [0, 0.75, 1, 1, 2.25], [0] * 5])
