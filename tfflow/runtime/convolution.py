"""Convolutions that avoid oneDNN's reference kernel, which is hundreds of times slower than its optimized kernels.

Without AVX-512, TensorFlow 2.22 runs the reference kernel for a 2-D float32 convolution with batch size 1, unless the
filter is a constant. On such a CPU the convolution therefore runs in 3-D with a depth of 1. An export, whose CPU is
unknown, gets 2-D convolutions with constant filters.
"""

import contextvars
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from tfflow.runtime import onednn, private_api
from tfflow.runtime.devices import has_gpu
from tfflow.runtime.shapes import get_shape

_is_exporting = contextvars.ContextVar("is_exporting", default=False)


def wrap_for_export[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wraps `function` so that it traces to 2-D convolutions whose weights are constants."""

    @functools.wraps(function)
    def call_for_export(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _is_exporting.set(True):
            return function(*args, **kwargs)

    return call_for_export


def read_weight(weight: keras.Variable, transform: Callable[[tf.Tensor], tf.Tensor] = lambda value: value) -> tf.Tensor:
    """Returns `transform(weight)`. In an export that is a single constant, because no later pass is sure to fold it."""
    if not _is_exporting.get():
        return transform(tf.convert_to_tensor(weight))
    with tf.init_scope():
        value = transform(tf.convert_to_tensor(weight)).numpy()
    return tf.constant(value)


def _needs_conv3d_workaround(inputs: tf.Tensor) -> bool:
    is_cpu_affected = private_api.is_onednn_enabled() and onednn.has_avx2() and not onednn.has_avx512()
    return is_cpu_affected and not has_gpu() and inputs.dtype == tf.float32 and not _is_exporting.get()


def apply_conv2d(inputs: tf.Tensor, kernel: tf.Tensor, *, stride: int, padding: str) -> tf.Tensor:
    """Computes the same convolution as `tf.nn.conv2d`.

    Args:
        inputs: Float [B, H, W, C].
        kernel: Float [kernel height, kernel width, C, D].
        stride: The stride along both spatial axes.
        padding: "SAME" or "VALID".

    Returns:
        Float [B, H', W', D].
    """
    if not _needs_conv3d_workaround(inputs):
        return tf.nn.conv2d(inputs, kernel, strides=stride, padding=padding)
    inputs_3d = tf.expand_dims(inputs, axis=1)
    kernel_3d = tf.expand_dims(kernel, axis=0)
    outputs_3d = tf.nn.conv3d(inputs_3d, kernel_3d, strides=[1, 1, stride, stride, 1], padding=padding)
    return tf.squeeze(outputs_3d, axis=1)


def apply_transposed_conv2d(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes a 2x2 transposed convolution of stride 2. Its gradient is a convolution, so it needs the workaround too.

    Args:
        inputs: Float [B, H, W, C].
        kernel: Float [2, 2, D, C].

    Returns:
        Float [B, 2H, 2W, D].
    """
    batch_size, height, width, _ = get_shape(inputs)
    sample_shape = [2 * height, 2 * width, kernel.shape[2]]
    if not _needs_conv3d_workaround(inputs):
        return tf.nn.conv2d_transpose(inputs, kernel, [batch_size, *sample_shape], strides=2, padding="VALID")
    inputs_3d = tf.expand_dims(inputs, axis=1)
    kernel_3d = tf.expand_dims(kernel, axis=0)
    outputs_3d = tf.nn.conv3d_transpose(
        inputs_3d, kernel_3d, [batch_size, 1, *sample_shape], strides=[1, 1, 2, 2, 1], padding="VALID"
    )
    return tf.squeeze(outputs_3d, axis=1)
