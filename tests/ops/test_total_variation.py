import numpy as np
import tensorflow as tf

from tests import samples
from tfflow.ops.total_variation import refine_flow


def test_refine_flow_removes_subpixel_error():
    image1, image2 = (tf.constant(image[None, ..., 0] / 40, tf.float32) for image in samples.make_shifted_pair())
    initial_flow = tf.constant(samples.make_constant_flow((7.3, -3.2))[None])
    flow = refine_flow(image1, image2, initial_flow, tf.ones_like(image1), warp_count=3, iteration_count=12)
    assert np.median(samples.compute_epe(flow)) < 0.05
