import numpy as np
import tensorflow as tf

from tfflow.runtime.control_flow import constant_fold


@constant_fold
def _scale_size(size, *, factor):
    return tf.stack(size) * factor


def test_constant_fold_returns_python_values_for_static_arguments():
    scaled_size = _scale_size((3, 5), factor=2)
    assert scaled_size == (6, 10)
    assert not any(map(tf.is_tensor, scaled_size))


def test_constant_fold_returns_tensors_for_tensor_keyword_argument():
    scaled_size = _scale_size((3, 5), factor=tf.constant(2))
    np.testing.assert_array_equal(scaled_size, (6, 10))
    assert all(map(tf.is_tensor, scaled_size))
