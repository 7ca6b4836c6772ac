"""The PatchBatch blocks for inference, with normalization, pooling and activation fused into one pass by XLA.

As separate ops, these three would cost as much as the convolutions do in bfloat16. In every function, `scale` and
`offset` are float32 [h, w, C] with the shape of the convolution's output, and combine its bias and its normalization.
"""

import functools
import itertools
from collections.abc import Callable

import tensorflow as tf

LEAKY_RELU_SLOPE = 0.1
POOL_OFFSETS = ((0, 0), (0, 1), (1, 0), (1, 1))  # (y, x) in a 2x2 window

compile_with_xla = tf.function(jit_compile=True, autograph=False)


def pad_to_even_size(feature_map: tf.Tensor, *, value: float = 0.0) -> tf.Tensor:
    """Pads a square `feature_map` [..., S, S, C] with `value` at the bottom and on the right, if S is odd."""
    batch_paddings = [[0, 0]] * (feature_map.shape.rank - 3)
    spatial_padding = [0, feature_map.shape[-2] % 2]
    return tf.pad(feature_map, [*batch_paddings, spatial_padding, spatial_padding, [0, 0]], constant_values=value)


def convolve_as_matmul(feature_map: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes a "valid" convolution as one matrix product, which is faster on the last block's few pixels.

    Args:
        feature_map: Float [N, S, S, C].
        kernel: Float [K, K, C, D].

    Returns:
        [N, S - K + 1, S - K + 1, D] in the dtype of `feature_map`.
    """
    kernel_size = kernel.shape[0]
    output_size = feature_map.shape[1] - kernel_size + 1
    tap_offsets = itertools.product(range(kernel_size), repeat=2)
    taps = tf.concat([feature_map[:, y : y + output_size, x : x + output_size] for y, x in tap_offsets], -1)
    kernel_matrix = tf.reshape(tf.cast(kernel, feature_map.dtype), [-1, kernel.shape[-1]])
    return tf.tensordot(taps, kernel_matrix, 1)


def _normalize_pool_and_activate(
    subsample_fn: Callable[[int, int], tf.Tensor], scale: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    """Completes a block whose convolution output at `[:, y::2, x::2]` is `subsample_fn(y, x)`."""
    scale = pad_to_even_size(scale)
    offset = pad_to_even_size(offset, value=-float("inf"))
    normalized = (subsample_fn(y, x) * scale[y::2, x::2] + offset[y::2, x::2] for y, x in POOL_OFFSETS)
    return tf.nn.leaky_relu(functools.reduce(tf.maximum, normalized), LEAKY_RELU_SLOPE)


@compile_with_xla
def apply_first_block(
    patches: tf.Tensor, kernel: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *, dtype: str
) -> tf.Tensor:
    """Convolves, normalizes, pools and activates grayscale patches.

    The convolution's output is never stored, which saves nearly as much time as sharing it between patches would.

    Args:
        patches: Float32 [N, S, S], with an odd S.
        kernel: Float32 [3, 3, 1, C].
        scale: Float32 [S - 2, S - 2, C].
        offset: Float32 [S - 2, S - 2, C].
        dtype: The dtype of the result.

    Returns:
        [N, (S - 1) / 2, (S - 1) / 2, C].
    """
    padded = pad_to_even_size(patches[..., None])
    size = scale.shape[0]

    def convolve_with_stride(y: int, x: int) -> tf.Tensor:
        terms = [
            padded[:, y + dy : y + dy + size : 2, x + dx : x + dx + size : 2] * kernel[dy, dx]
            for dy, dx in itertools.product(range(3), repeat=2)
        ]
        return tf.add_n(terms)

    return tf.cast(_normalize_pool_and_activate(convolve_with_stride, scale, offset), dtype)


@compile_with_xla
def _complete_middle_block(convolved: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    padded = pad_to_even_size(tf.cast(convolved, tf.float32))
    activated = _normalize_pool_and_activate(lambda y, x: padded[:, y::2, x::2], scale, offset)
    return tf.cast(activated, convolved.dtype)


def apply_middle_block(feature_map: tf.Tensor, kernel: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Convolves, normalizes, pools and activates a feature map.

    Args:
        feature_map: Float [N, S, S, C].
        kernel: Float32 [3, 3, C, D].
        scale: Float32 [S - 2, S - 2, D].
        offset: Float32 [S - 2, S - 2, D].

    Returns:
        [N, ceil(S / 2) - 1, ceil(S / 2) - 1, D] in the dtype of `feature_map`.
    """
    convolved = tf.nn.conv2d(feature_map, tf.cast(kernel, feature_map.dtype), strides=1, padding="VALID")
    return _complete_middle_block(convolved, scale, offset)


def apply_last_block(feature_map: tf.Tensor, kernel: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Convolves, normalizes and activates a feature map, without pooling.

    Args:
        feature_map: Float [N, S, S, C].
        kernel: Float32 [2, 2, C, D].
        scale: Float32 [S - 1, S - 1, D].
        offset: Float32 [S - 1, S - 1, D].

    Returns:
        Float32 [N, S - 1, S - 1, D].
    """
    convolved = tf.cast(convolve_as_matmul(feature_map, kernel), tf.float32)
    return tf.nn.leaky_relu(convolved * scale + offset, LEAKY_RELU_SLOPE)
