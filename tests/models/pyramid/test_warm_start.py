import numpy as np
import pytest
import tensorflow as tf

from tfflow.models.base import normalize_features
from tfflow.models.pyramid.feature_encoder import StageInputs
from tfflow.models.pyramid.warm_start import is_warm_start_valid


@pytest.mark.parametrize(
    ("dx", "unpadded_fraction", "expected"), [(1, (0.5, 0.75), True), (1, (1, 1), False), (3, (0.5, 0.75), False)]
)
def test_warm_start_validation_ignores_padding(dx, unpadded_fraction, expected):
    """Uses a 6x10 image in an 8x20 map whose remainder matches nothing. With dx = 3, too many pixels leave it."""
    noise = np.random.default_rng(0).standard_normal((2, 1, 8, 20, 32), np.float32)
    features1, features2 = normalize_features(noise).numpy()
    features2[:, :6, dx:10] = features1[:, :6, : 10 - dx]
    unpadded_fraction = tf.constant(unpadded_fraction, tf.float32)
    inputs1 = StageInputs(image=None, features=tf.constant(features1), unpadded_fraction=unpadded_fraction)
    inputs2 = StageInputs(image=None, features=tf.constant(features2), unpadded_fraction=unpadded_fraction)
    initial_flow = tf.zeros((1, 8, 20, 2)) + (dx, 0)
    np.testing.assert_array_equal(is_warm_start_valid(initial_flow, inputs1, inputs2), [expected])
