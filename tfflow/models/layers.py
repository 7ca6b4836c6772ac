"""Convolution layers, and the factory that creates them with seeded initial weights."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfflow.runtime.convolution import apply_conv2d, apply_transposed_conv2d, read_weight
from tfflow.runtime.shapes import get_shape

_NEGATIVE_SLOPE = 0.1  # With a plain ReLU, the steps of the Muon optimizer kill most units of the coarse U-Nets.
_KERNEL_BLUR_SIGMA = 1.5  # In kernel taps.

_MIN_STEM_GAIN = 3.0
_MAX_STEM_GAIN = 30.0
_STEM_COLOR_FILTER_RATIO = 4  # One in this many filters of the stem also responds to the mean color.
_STEM_OUTPUT_SCALE = 1.5

_SEED_MODULUS = 2**20
_SEEDS_PER_NETWORK = 1000

Initializer = Callable[..., tf.Tensor]  # Takes a shape and a dtype.


def apply_leaky_relu(inputs: tf.Tensor) -> tf.Tensor:
    """Applies the default activation of the networks."""
    return tf.nn.leaky_relu(inputs, alpha=_NEGATIVE_SLOPE)


def _initialize_zeros(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Returns zeros from NumPy. `tf.zeros` sets up a kernel for each shape, a seventh of a model's loading time."""
    return tf.constant(np.zeros(shape, dtype))


def _make_blurred_initializer(initializer: Initializer) -> Initializer:
    """Makes an initializer of low-pass kernels.

    A strided convolution with a random kernel aliases, and its features take hundreds of steps to tolerate a shift.
    """

    def initialize_kernel(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        taps = np.arange(shape[0])
        blur = np.exp(-0.5 * np.square((taps[:, None] - taps) / _KERNEL_BLUR_SIGMA))
        blur /= np.sqrt(np.sum(blur**2) / len(blur))
        return tf.cast(np.einsum("ay,bx,yxio->abio", blur, blur, initializer(shape)), dtype)

    return initialize_kernel


class Conv2D(keras.layers.Conv2D):
    """A convolution with a bias that runs through the oneDNN workarounds of `tfflow.runtime.convolution`."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = apply_conv2d(inputs, read_weight(self.kernel), stride=self.strides[0], padding=self.padding.upper())
        return self.activation(tf.nn.bias_add(outputs, read_weight(self.bias)))


class Conv2DTranspose(keras.layers.Conv2DTranspose):
    """A transposed convolution with a 2x2 kernel and a stride of 2."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = apply_transposed_conv2d(inputs, read_weight(self.kernel))
        return outputs + read_weight(self.bias) if self.use_bias else outputs


class _KernelLayer(keras.Layer):
    """The base class of layers that hold one convolution kernel."""

    def __init__(self, channels: int, initializer: Initializer, **kwargs: str) -> None:
        super().__init__(**kwargs)
        self.channels = channels
        self._initializer = initializer

    def _add_kernel(self, *, kernel_size: int, input_channels: int) -> None:
        shape = (kernel_size, kernel_size, input_channels, self.channels)
        self.kernel = self.add_weight(shape, self._initializer, name="kernel")

    def compute_output_shape(self, input_shape: object) -> tuple[int | None, ...]:
        return None, None, None, self.channels


class CensusStem(_KernelLayer):
    """A soft census transform from an image [B, H, W, 3] to [B, H/2, W/2, channels].

    Most filters sum to zero and all saturate, so faint texture counts about as much as a strong edge next to it.
    """

    def build(self, input_shape: tuple[int, ...]) -> None:
        self._add_kernel(kernel_size=4, input_channels=input_shape[-1])

    def _make_contrast_filters(self, kernel: tf.Tensor) -> tf.Tensor:
        kernel_mean = tf.reduce_mean(kernel, axis=(0, 1))
        gains = np.geomspace(_MIN_STEM_GAIN, _MAX_STEM_GAIN, self.channels)
        is_color_filter = np.arange(self.channels) < self.channels // _STEM_COLOR_FILTER_RATIO
        return (kernel - kernel_mean) * gains + kernel_mean * is_color_filter.astype(float)

    def call(self, image: tf.Tensor) -> tf.Tensor:
        # Edge padding by concatenation, because `tf.pad` takes several times as long.
        padded = tf.concat([image[:, :, :1], image, image[:, :, -1:]], axis=2)
        padded = tf.concat([padded[:, :1], padded, padded[:, -1:]], axis=1)
        filters = read_weight(self.kernel, self._make_contrast_filters)
        return _STEM_OUTPUT_SCALE * tf.nn.softsign(apply_conv2d(padded, filters, stride=2, padding="VALID"))


class ChannelsFirstInput(_KernelLayer):
    """A 1x1 convolution without a bias, from [C, B, h, w] to [B, h, w, channels]. The matmul transposes for free."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self._add_kernel(kernel_size=1, input_channels=input_shape[0])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        input_channels, *pixel_shape = get_shape(inputs)
        flat_inputs = tf.reshape(inputs, [input_channels, -1])
        matrix = tf.reshape(read_weight(self.kernel), [input_channels, -1])
        flat_outputs = tf.matmul(flat_inputs, matrix, transpose_a=True)
        return tf.reshape(flat_outputs, [*pixel_shape, self.channels])


class ChannelsFirstOutput(_KernelLayer):
    """A 1x1 convolution with a bias, from [B, h, w, C] to float32 [channels, B, h, w]."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self._add_kernel(kernel_size=1, input_channels=input_shape[-1])
        self.bias = self.add_weight((self.channels,), "zeros", name="bias")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        *pixel_shape, input_channels = get_shape(inputs)
        matrix = tf.reshape(read_weight(self.kernel), [input_channels, -1])
        flat_inputs = tf.reshape(inputs, [-1, input_channels])
        flat_outputs = tf.matmul(matrix, flat_inputs, transpose_a=True, transpose_b=True)
        flat_outputs += tf.expand_dims(read_weight(self.bias), axis=1)
        return tf.cast(tf.reshape(flat_outputs, [self.channels, *pixel_shape]), tf.float32)

    def compute_output_shape(self, input_shape: object) -> tuple[int | None, ...]:
        return self.channels, None, None, None


class ConvFactory:
    """A factory of named layers. Each layer takes the next seed, so the order of creation determines the weights.

    Args:
        seed: The seed of the entire network. With None the weights are zero, for a network that will be loaded.
        activation: The activation of the nonlinear layers.
    """

    def __init__(self, seed: int | None, *, activation: Callable[[tf.Tensor], tf.Tensor] = apply_leaky_relu) -> None:
        self._seeds = None if seed is None else itertools.count(seed % _SEED_MODULUS * _SEEDS_PER_NETWORK)
        self.activation = activation

    def _make_initializer(self, *, gain: float, blur: bool = False) -> Initializer:
        if self._seeds is None:
            return _initialize_zeros
        initializer: Initializer = keras.initializers.VarianceScaling(gain, seed=next(self._seeds))
        return _make_blurred_initializer(initializer) if blur else initializer

    def _make_conv2d(self, name: str, channels: int, initializer: Initializer, **kwargs: Any) -> keras.Layer:
        return Conv2D(channels, padding="same", kernel_initializer=initializer, name=name, **kwargs)

    def make_conv(self, name: str, channels: int, *, kernel_size: int = 3) -> keras.Layer:
        """Makes a convolution of stride 1, with the activation."""
        initializer = self._make_initializer(gain=2.0)
        return self._make_conv2d(name, channels, initializer, kernel_size=kernel_size, activation=self.activation)

    def make_strided_conv(self, name: str, channels: int, *, kernel_size: int = 4) -> keras.Layer:
        """Makes a convolution of stride 2, with the activation. An even kernel centers each output on its 2x2 block."""
        if kernel_size > 2:
            initializer = self._make_initializer(gain=0.5, blur=True)
        else:
            initializer = self._make_initializer(gain=2.0)
        return self._make_conv2d(
            name, channels, initializer, kernel_size=kernel_size, strides=2, activation=self.activation
        )

    def make_patch_merge(self, name: str, channels: int) -> keras.Layer:
        """Makes a linear projection of each 2x2 block, which halves the resolution."""
        return self._make_conv2d(name, channels, self._make_initializer(gain=1.0), kernel_size=2, strides=2)

    def make_transposed_conv(
        self, name: str, channels: int, *, gain: float = 1.0, use_bias: bool = False
    ) -> keras.Layer:
        """Makes a linear transposed convolution, which doubles the resolution. `gain` scales the initial variance."""
        initializer = self._make_initializer(gain=gain)
        return Conv2DTranspose(
            channels, kernel_size=2, strides=2, use_bias=use_bias, kernel_initializer=initializer, name=name
        )

    def make_projection(self, name: str, channels: int, *, gain: float = 1.0) -> keras.Layer:
        """Makes a linear 1x1 convolution. `gain` scales the initial variance."""
        return self._make_conv2d(name, channels, self._make_initializer(gain=gain), kernel_size=1)

    def make_stem(self, name: str, channels: int) -> keras.Layer:
        """Makes a `CensusStem`. It always computes in float32, because bfloat16 would round faint texture away."""
        return CensusStem(channels, self._make_initializer(gain=1.0, blur=True), name=name, dtype="float32")

    def make_input_projection(self, name: str, channels: int) -> keras.Layer:
        """Makes a linear 1x1 convolution from channels-first to channels-last."""
        return ChannelsFirstInput(channels, self._make_initializer(gain=1.0), name=name)

    def make_output_projection(self, name: str, channels: int) -> keras.Layer:
        """Makes a linear 1x1 convolution from channels-last to channels-first, whose initial outputs are near 0."""
        return ChannelsFirstOutput(channels, self._make_initializer(gain=1e-3), name=name)

    def apply_residual_block(self, name: str, inputs: keras.KerasTensor) -> keras.KerasTensor:
        """Adds a projected 3x3 convolution of `inputs` [B, h, w, C] to them.

        Without the projection the units could only add, and most of them would learn to stay off.
        """
        channels = inputs.shape[-1]
        projection = self.make_projection(f"{name}_projection", channels, gain=0.2)
        conv = self.make_conv(name, channels)
        return inputs + projection(conv(inputs))
