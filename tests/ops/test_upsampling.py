import numpy as np
import tensorflow as tf

from tfflow.ops import channels_first
from tfflow.ops.upsampling import upsample_convex


def test_upsample_convex_is_bilinear_for_zero_logits():
    values = tf.constant(np.random.default_rng(0).normal(size=(2, 1, 3, 4)), tf.float32)
    upsampled = upsample_convex(
        values, logits=tf.zeros([16, 1, 3, 4]), guide=tf.zeros([4, 1, 3, 4]), edge_sensitivity=tf.zeros([1, 3, 4])
    )
    np.testing.assert_allclose(upsampled, channels_first.resize_bilinear(values, (6, 8)), atol=1e-5)


def test_upsample_convex_follows_image_edge():
    image = tf.constant(np.broadcast_to(np.arange(8) >= 3, (1, 6, 8)), tf.float32)
    values = tf.constant(np.broadcast_to([0, 5, 5, 5], (1, 1, 3, 4)), tf.float32)
    upsampled = upsample_convex(
        values, logits=tf.zeros([16, 1, 3, 4]), guide=channels_first.space_to_depth(image), edge_sensitivity=40.0
    )
    np.testing.assert_allclose(upsampled[0], 5 * image, atol=1e-3)
