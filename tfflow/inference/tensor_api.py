"""The public warping, splatting and correlation functions, and their Keras layers.

NumPy inputs give a NumPy output. If any input is a tensor, the output is a differentiable tensor, and if any is a
symbolic Keras tensor, so is the output. The batch axis is optional.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.flow_files import MAX_VALID_FLOW
from tfflow.ops import sampling
from tfflow.ops.correlation import compute_cost_volume_channels_last
from tfflow.runtime.tracing import disable_autograph

_INTERPOLATIONS = ("bilinear", "nearest")
_MAX_CORRELATION_RADIUS = 64  # px
_NUMERIC_DTYPE_KINDS = "buif"

# Maps an image [B, H, W, C] and a float32 flow [B, H, W, 2] to an image of the same shape and dtype.
type _ResampleFn = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _is_any_symbolic(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in inputs)


def _load_array(value: Any) -> np.ndarray:
    """Converts `value` to a numeric array. A path is read as an RGB image."""
    array = images.to_rgb(value, str(value)) if images.is_path(value) else np.asarray(value)
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise InputError(f"expected numbers, got dtype {array.dtype}")
    return array


def _call_with_tensors(function: Callable[..., tf.Tensor], inputs: Sequence[Any]) -> Any:
    """Calls `function` with `inputs` as tensors. Returns a tensor if any input is one, and otherwise an array."""
    if any(tf.is_tensor(value) or isinstance(value, keras.Variable) for value in inputs):
        return function(*map(tf.convert_to_tensor, inputs))
    tensors = [tf.convert_to_tensor(_load_array(value)) for value in inputs]
    return function(*tensors).numpy()


def _resample_image(resample_fn: _ResampleFn, image: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Applies `resample_fn` to inputs whose batch and channel axes are optional. Unknown vectors become zero."""
    flow_rank = flow.shape.rank
    if flow_rank not in (3, 4) or flow.shape[-1] not in (2, None):
        raise InputError(f"flow: expected shape [H, W, 2] or [B, H, W, 2], got {flow.shape}")
    pixel_rank = flow_rank - 1
    has_valid_rank = image.shape.rank in (pixel_rank, flow_rank)
    if not has_valid_rank or not image.shape[:pixel_rank].is_compatible_with(flow.shape[:-1]):
        raise InputError(f"sizes differ: image has shape {image.shape}, and flow has shape {flow.shape}")

    added_axes = []
    batched_flow = flow
    if flow_rank == 3:
        added_axes.append(0)
        batched_flow = tf.expand_dims(flow, 0)
    if image.shape.rank == pixel_rank:
        added_axes.append(3)
    batched_image = functools.reduce(tf.expand_dims, added_axes, image)
    batched_flow = tf.cast(batched_flow, tf.float32)

    size_check = tf.debugging.assert_equal(tf.shape(batched_image)[:3], tf.shape(batched_flow)[:3], "sizes differ")
    with tf.control_dependencies([size_check]):
        valid_mask = tf.reduce_all(tf.abs(batched_flow) <= MAX_VALID_FLOW, -1, keepdims=True)
    resampled = resample_fn(batched_image, tf.where(valid_mask, batched_flow, 0.0))
    if added_axes:
        resampled = tf.squeeze(resampled, added_axes)
    static_shape = image.shape[:pixel_rank].merge_with(flow.shape[:-1]) + image.shape[pixel_rank:]
    return tf.ensure_shape(resampled, static_shape)


def _promote_to_float(image: tf.Tensor) -> tf.Tensor:
    """Casts `image` to float32, or to float64 if float32 cannot represent its dtype."""
    needs_float64 = image.dtype.size > 2 and image.dtype != tf.float32
    return tf.cast(image, tf.float64 if needs_float64 else tf.float32)


def _restore_dtype(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(values if dtype.is_floating else tf.round(values), dtype)


def _apply_weighted_sum(
    weighted_sum_fn: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor, *, is_finite: bool
) -> tf.Tensor:
    """Applies a linear `weighted_sum_fn`, so that NaN and infinity reach only the outputs that give them a weight.

    Args:
        weighted_sum_fn: A linear map with nonnegative weights.
        values: Float [B, H, W, C].
        is_finite: Whether `values` is known to be finite, which saves the check.

    Returns:
        A tensor with the shape and dtype of `values`.
    """

    def sum_with_indicators() -> tf.Tensor:
        result = weighted_sum_fn(tf.where(tf.math.is_finite(values), values, tf.zeros_like(values)))
        # NaN counts as both infinities, whose sum is NaN again.
        for indicator, infinity in ((~(values < np.inf), np.inf), (~(values > -np.inf), -np.inf)):
            is_affected = weighted_sum_fn(tf.cast(indicator, values.dtype)) != 0
            result += tf.where(is_affected, tf.constant(infinity, values.dtype), tf.zeros_like(result))
        return result

    if is_finite:
        return weighted_sum_fn(values)
    return tf.cond(tf.math.is_finite(tf.reduce_sum(values)), lambda: weighted_sum_fn(values), sum_with_indicators)


def _warp_nearest(image: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    return sampling.sample_nearest(image, *sampling.compute_target_coords(flow))


def _warp_bilinear(image: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    warp_fn = functools.partial(sampling.warp_backward, flow=flow)
    warped = _apply_weighted_sum(warp_fn, _promote_to_float(image), is_finite=not image.dtype.is_floating)
    return _restore_dtype(warped, image.dtype)


@disable_autograph
def warp(image: Any, flow: Any, interpolation: str = "bilinear") -> Any:
    """Warps an image backward: the output at p is `image` sampled at p + flow[p].

    Given the second frame of a pair, the output resembles the first. A vector that leaves the image samples its border.
    An unknown vector (NaN, or longer than 1e9 px along an axis) counts as zero.

    Args:
        image: An image file's path, or an array or tensor of any numeric dtype with the leading axes of `flow`:
            [H, W], [H, W, C], [B, H, W] or [B, H, W, C].
        flow: [H, W, 2] or [B, H, W, 2], (u, v) = (right, down) in px.
        interpolation: "bilinear", or "nearest" for labels.

    Returns:
        The warped image, with the shape and dtype of `image`. It is a tensor if any input is one, and else an array.

    Raises:
        InputError: If the shapes do not match, an input is not numeric, or `interpolation` is unknown.
    """
    if interpolation not in _INTERPOLATIONS:
        raise InputError(f"interpolation={interpolation!r}: choose one of {', '.join(_INTERPOLATIONS)}")
    inputs = [image, flow]
    if _is_any_symbolic(inputs):
        return Warp(interpolation)(inputs)
    resample_fn = _warp_nearest if interpolation == "nearest" else _warp_bilinear
    return _call_with_tensors(functools.partial(_resample_image, resample_fn), inputs)


def _compute_splat_average(image: tf.Tensor, flow: tf.Tensor, *, weights: tf.Tensor | None) -> tf.Tensor:
    """Splats `image` [B, H, W, C] along `flow` [B, H, W, 2], and divides by the splatted `weights`."""
    values = _promote_to_float(image)
    pixel_weights = tf.ones_like(values[..., :1])
    if weights is not None:
        pixel_weights = tf.reshape(tf.cast(weights, values.dtype), tf.shape(pixel_weights))
        values = tf.where(tf.math.is_finite(values) | (pixel_weights != 0), values, tf.zeros_like(values))
    values_and_weights = tf.concat([values * pixel_weights, pixel_weights], -1)
    splat_fn = functools.partial(sampling.splat_bilinear, flow=flow)
    is_finite = weights is None and not image.dtype.is_floating
    sums = _apply_weighted_sum(splat_fn, values_and_weights, is_finite=is_finite)
    return _restore_dtype(tf.math.divide_no_nan(sums[..., :-1], sums[..., -1:]), image.dtype)


def _splat_tensor(image: tf.Tensor, flow: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    if weights is not None:
        pixel_shape = flow.shape[:-1]
        if not any(weights.shape.is_compatible_with(shape) for shape in (pixel_shape, pixel_shape + [1])):
            raise InputError(f"weights: expected shape {pixel_shape}, got {weights.shape}")
    return _resample_image(functools.partial(_compute_splat_average, weights=weights), image, flow)


@disable_autograph
def splat(image: Any, flow: Any, weights: Any = None) -> Any:
    """Warps an image forward: pixel p of `image` moves to p + flow[p].

    Given the first frame of a pair, the output resembles the second. Each pixel contributes to the four pixels around
    its target with bilinear weights. An output pixel is the weighted mean of its contributions, or 0 if it has none.
    An unknown vector counts as zero.

    Args:
        image: An image file's path, or an array or tensor of any numeric dtype with the leading axes of `flow`:
            [H, W], [H, W, C], [B, H, W] or [B, H, W, C].
        flow: [H, W, 2] or [B, H, W, 2], (u, v) = (right, down) in px.
        weights: Optional [H, W] or [B, H, W], with or without a last axis of size 1. It multiplies the bilinear
            weights of each source pixel.

    Returns:
        The splatted image, with the shape and dtype of `image`. It is a tensor if any input is one, and else an array.

    Raises:
        InputError: If the shapes do not match, or an input is not numeric.
    """
    inputs = [image, flow] if weights is None else [image, flow, weights]
    if _is_any_symbolic(inputs):
        return Splat()(inputs)
    return _call_with_tensors(_splat_tensor, inputs)


def _correlate_tensors(features1: tf.Tensor, features2: tf.Tensor, *, radius: int) -> tf.Tensor:
    if features1.shape.rank not in (3, 4) or not features1.shape.is_compatible_with(features2.shape):
        raise InputError(
            "first and second: expected feature maps [H, W, C] or [B, H, W, C] of one shape,"
            f" got {features1.shape} and {features2.shape}"
        )
    if features1.shape.rank == 3:
        return tf.squeeze(_correlate_tensors(features1[None], features2[None], radius=radius), 0)
    dtype = features1.dtype if features1.dtype.is_floating else tf.float32
    shape_check = tf.debugging.assert_equal(tf.shape(features1), tf.shape(features2), "shapes differ")
    with tf.control_dependencies([shape_check]):
        scaled_features1 = tf.cast(features1, dtype) / tf.cast(tf.shape(features1)[-1], dtype)
    cost_volume = compute_cost_volume_channels_last(scaled_features1, tf.cast(features2, dtype), radius=radius)
    return tf.ensure_shape(cost_volume, [*features1.shape[:-1], (2 * radius + 1) ** 2])


@disable_autograph
def correlation(first: Any, second: Any, radius: int) -> Any:
    """Computes the local cost volume of two feature maps.

    Output channel (dy + radius) * (2 * radius + 1) + dx + radius at (y, x) is the mean over C of
    first[y, x] * second[y + dy, x + dx], or 0 where that position is outside `second`.

    Args:
        first: An array or tensor [H, W, C] or [B, H, W, C], of any numeric dtype.
        second: An array or tensor of the same shape.
        radius: The largest |dx| and |dy|, from 0 to 64 px.

    Returns:
        [..., H, W, (2 * radius + 1) ** 2] in the dtype of `first`, or in float32 if that is not a float dtype. It is a
        tensor if any input is one, and else an array.

    Raises:
        InputError: If the shapes do not match, an input is not numeric, or `radius` is out of range.
    """
    if not isinstance(radius, int | np.integer) or not 0 <= radius <= _MAX_CORRELATION_RADIUS:
        raise InputError(f"radius={radius!r}: must be an integer from 0 to {_MAX_CORRELATION_RADIUS}")
    inputs = [first, second]
    if _is_any_symbolic(inputs):
        return Correlation(radius)(inputs)
    return _call_with_tensors(functools.partial(_correlate_tensors, radius=int(radius)), inputs)


class _ResamplingLayer(keras.Layer):
    """A layer whose output has the shape and dtype of its first input.

    Autocasting is off, because mixed precision would round the flow to 16 bits.
    """

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)

    def compute_output_spec(self, inputs: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


@keras.saving.register_keras_serializable("tfflow")
class Warp(_ResamplingLayer):
    """The layer form of `tfflow.warp`, called with `[image, flow]`.

    Args:
        interpolation: "bilinear", or "nearest" for labels.
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(self, interpolation: str = "bilinear", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.interpolation = interpolation

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        image, flow = inputs
        return warp(image, flow, self.interpolation)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "interpolation": self.interpolation}


@keras.saving.register_keras_serializable("tfflow")
class Splat(_ResamplingLayer):
    """The layer form of `tfflow.splat`, called with `[image, flow]` or `[image, flow, weights]`."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return splat(*inputs)


@keras.saving.register_keras_serializable("tfflow")
class Correlation(keras.Layer):
    """The layer form of `tfflow.correlation`, called with `[first, second]`.

    Args:
        radius: The largest |dx| and |dy|, from 0 to 64 px.
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(self, radius: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius = radius

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        features1, features2 = inputs
        return correlation(features1, features2, self.radius)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "radius": self.radius}
