import numpy as np
import pytest
import tensorflow as tf

from tfflow.ops import sampling


def test_sample_points_is_exact_on_ramp_and_clamps_to_border():
    points = tf.constant([(1.25, 2.5), (-3.0, 9.0)])
    values = sampling.sample_points_unbatched(sampling.make_coords_grid(4, 7), points)
    np.testing.assert_array_equal(values, [[1.25, 2.5], [0, 3]])


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_to_feature_coords_matches_pooled_pixel_centers(stride):
    centers = sampling.average_pool(sampling.make_coords_grid(16, 24)[None], factor=stride)
    feature_coords = sampling.to_feature_coords(centers, stride=stride)[0]
    np.testing.assert_allclose(feature_coords, sampling.make_coords_grid_like(centers), atol=1e-5)


def test_forward_warp_flow_moves_vectors_to_their_targets():
    flow = np.zeros((1, 12, 20, 2), np.float32)
    flow[:, 5:8, 3:6] = (6, -2)
    warped_flow = sampling.forward_warp_flow(tf.constant(flow))[0].numpy()
    np.testing.assert_allclose(warped_flow[3:6, 9:12] - (6, -2), 0, atol=0.01)
    np.testing.assert_array_equal(warped_flow[:, 13:], 0)
