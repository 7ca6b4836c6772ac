"""The Keras layers of the PatchBatch networks."""

import contextvars
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from tfflow.models.patchbatch.fused_blocks import POOL_OFFSETS, compile_with_xla, convolve_as_matmul, pad_to_even_size
from tfflow.runtime.replicas import sum_across_replicas

_EPSILON = 1e-3
_MOMENTUM = 0.99
_BATCH_CHUNK_COUNT = 8

is_tracing_for_xla = contextvars.ContextVar("is_tracing_for_xla", default=False)


def _split_batch(feature_map: tf.Tensor) -> list[tf.Tensor]:
    """Splits `feature_map` [N, h, w, C] into float32 chunks of equal size, padding the batch with zeros."""
    padding_count = -tf.shape(feature_map)[0] % _BATCH_CHUNK_COUNT
    padded = tf.pad(feature_map, [[0, padding_count], [0, 0], [0, 0], [0, 0]])
    return [tf.cast(chunk, tf.float32) for chunk in tf.split(padded, _BATCH_CHUNK_COUNT)]


@compile_with_xla
def _add_batch_chunks(values: tf.Tensor, factors: tf.Tensor) -> list[tf.Tensor]:
    value_chunks = _split_batch(values)
    value_sum = tf.add_n(value_chunks)
    products = [value * factor for value, factor in zip(value_chunks, _split_batch(factors), strict=True)]
    return [value_sum, tf.add_n(products)]


def _sum_over_batch(values: tf.Tensor, factors: tf.Tensor) -> list[tf.Tensor]:
    """Computes the float32 sums [h, w, C] of `values` and of `values * factors` over the batch axis.

    On a CPU, XLA stores every input of a reduction. It therefore only adds chunks of the batch, which takes one pass.
    """
    return [tf.reduce_sum(partial_sum, 0) for partial_sum in _add_batch_chunks(values, factors)]


@compile_with_xla
def _combine_linearly(feature_maps: list[tf.Tensor], scales: list[tf.Tensor], offset: tf.Tensor) -> tf.Tensor:
    """Computes `offset + sum(feature_map * scale)` in float32, and casts it to the dtype of the first feature map."""
    result = offset
    for feature_map, scale in zip(feature_maps, scales, strict=True):
        result += tf.cast(feature_map, tf.float32) * scale
    return tf.cast(result, feature_maps[0].dtype)


@tf.custom_gradient
def _normalize_batch(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
) -> tuple[list[tf.Tensor], Callable[..., object]]:
    """Applies batch normalization with the statistics of the global batch of all replicas.

    The gradient is explicit so that XLA fuses the passes over `inputs`, which Keras's layer makes separately.

    Args:
        inputs: Float [N, h, w, C].
        gamma: Float32 [h, w, C].
        beta: Float32 [h, w, C].

    Returns:
        The normalized `inputs`, and their float32 mean and variance [h, w, C].
    """
    batch_size = tf.cast(tf.shape(inputs)[0], tf.float32)
    sample_count, value_sum, square_sum = sum_across_replicas([batch_size, *_sum_over_batch(inputs, inputs)])
    mean = value_sum / sample_count
    variance = tf.nn.relu(square_sum / sample_count - mean * mean)
    inverse_stddev = tf.math.rsqrt(variance + _EPSILON)
    scale = gamma * inverse_stddev

    def compute_gradients(upstream: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        beta_gradient, product_sum = _sum_over_batch(upstream, inputs)
        gamma_gradient = (product_sum - mean * beta_gradient) * inverse_stddev
        global_beta_gradient, global_gamma_gradient = sum_across_replicas([beta_gradient, gamma_gradient])
        slope = -scale * inverse_stddev * global_gamma_gradient / sample_count
        intercept = -scale * global_beta_gradient / sample_count - slope * mean
        input_gradient = _combine_linearly([upstream, inputs], [scale, slope], intercept)
        return input_gradient, gamma_gradient, beta_gradient

    normalized = _combine_linearly([inputs], [scale], beta - mean * scale)
    return [normalized, mean, variance], compute_gradients


class ActivationNorm(keras.Layer):
    """Batch normalization with a separate mean, variance, gamma and beta for each (y, x, channel)."""

    def __init__(self, *, name: str, seed: int) -> None:
        super().__init__(name=name)
        self._seed = seed

    def build(self, input_shape: tuple[int, ...]) -> None:
        add_parameter = functools.partial(self.add_weight, shape=input_shape[1:], autocast=False)
        add_statistic = functools.partial(add_parameter, trainable=False, aggregation="only_first_replica")
        gamma_initializer = keras.initializers.RandomUniform(minval=0.95, maxval=1.05, seed=self._seed)
        self.gamma = add_parameter(name="gamma", initializer=gamma_initializer)
        self.beta = add_parameter(name="beta", initializer="zeros")
        self.mean = add_statistic(name="mean", initializer="zeros")
        self.variance = add_statistic(name="variance", initializer="ones")

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def compute_scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Computes the float32 scale and offset [h, w, C] that the layer applies at inference."""
        scale = self.gamma * tf.math.rsqrt(self.variance + _EPSILON)
        return scale, self.beta - self.mean * scale

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Normalizes `inputs` [N, h, w, C]. In training, it also updates the moving mean and variance."""
        if not training:
            scale, offset = self.compute_scale_and_offset()
            return inputs * tf.cast(scale, inputs.dtype) + tf.cast(offset, inputs.dtype)
        gamma = tf.convert_to_tensor(self.gamma)
        beta = tf.convert_to_tensor(self.beta)
        normalized, batch_mean, batch_variance = _normalize_batch(inputs, gamma, beta)
        self.mean.assign(_MOMENTUM * self.mean + (1 - _MOMENTUM) * batch_mean)
        self.variance.assign(_MOMENTUM * self.variance + (1 - _MOMENTUM) * batch_variance)
        return normalized


class MaxPool2x2(keras.layers.MaxPool2D):
    """Max pooling of square feature maps over 2x2 windows, with "same" padding.

    XLA has no deterministic kernel for MaxPoolGrad. While `is_tracing_for_xla` is set, the layer therefore takes the
    elementwise maximum of four strided slices. Both forms send the gradient to the first maximum of a window.
    """

    def __init__(self, *, name: str) -> None:
        super().__init__(pool_size=2, padding="same", name=name)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `inputs` [N, S, S, C] to [N, ceil(S / 2), ceil(S / 2), C] of the same dtype."""
        if not is_tracing_for_xla.get():
            return super().call(inputs)
        padded = pad_to_even_size(inputs, value=-float("inf"))
        return functools.reduce(tf.maximum, (padded[:, y::2, x::2] for y, x in POOL_OFFSETS))


class MatmulConv2D(keras.layers.Conv2D):
    """A "valid" convolution that runs as one matrix product, which is faster on inputs of a few pixels."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return convolve_as_matmul(inputs, kernel)
