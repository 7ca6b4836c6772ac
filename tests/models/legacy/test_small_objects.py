import numpy as np
import pytest
import tensorflow as tf

from tests import samples
from tfflow.models.legacy.small_objects import recover_small_objects
from tfflow.ops.normalization import standardize_image

FLOW_SHAPE = (1, 32, 72, 2)
OBJECT_CORNER = (48, 44)


def render_image(corners):
    image = samples.make_texture(128, 288)
    for x, y in corners:
        image[y : y + 40, x : x + 40] = samples.make_texture(40, 40, seed=1)
    return standardize_image(tf.cast(image[None], tf.float32))


def recover_flow(target_corners, *, logit=0.0):
    """Starts from zero flow, with the object at `OBJECT_CORNER` in image 1 and at `target_corners` in image 2."""
    image1 = render_image([OBJECT_CORNER])
    image2 = render_image(target_corners)
    return recover_small_objects(image1, image2, tf.zeros(FLOW_SHAPE), tf.fill(FLOW_SHAPE, logit))[0].numpy()


@pytest.mark.parametrize("shift", [(150, -8), (151, 33)])
def test_recover_small_objects_changes_only_the_object(shift):
    flow = recover_flow([np.add(OBJECT_CORNER, shift)])
    assert np.mean(samples.compute_epe(flow[12:20, 13:21], shift) == 0) > 0.9
    flow[10:22, 11:23] = 0
    np.testing.assert_array_equal(flow, 0)


def test_recover_small_objects_ignores_vanished_object():
    np.testing.assert_array_equal(recover_flow([]), 0)


def test_recover_small_objects_rejects_ambiguous_match():
    np.testing.assert_array_equal(recover_flow([(140, 20), (220, 70)])[:, :30], 0)


def test_recover_small_objects_keeps_confident_flow():
    np.testing.assert_array_equal(recover_flow([(198, 36)], logit=5.0), 0)
