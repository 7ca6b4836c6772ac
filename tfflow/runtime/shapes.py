"""Tensor shapes whose dimensions are Python integers where they are static, and scalar tensors otherwise."""

import tensorflow as tf

type Dim = int | tf.Tensor
Size = tuple[Dim, Dim]  # (height, width)


def get_shape(tensor: tf.Tensor) -> list[Dim]:
    """Returns the shape of `tensor`, with an int32 scalar tensor for each dimension that is not static."""
    static_shape = tensor.shape.as_list()
    if None not in static_shape:
        return list(static_shape)
    dynamic_shape = tf.unstack(tf.shape(tensor))
    return [dynamic_shape[axis] if dim is None else dim for axis, dim in enumerate(static_shape)]


def get_spatial_size(feature_map: tf.Tensor) -> Size:
    """Returns the (height, width) of a channels-last `feature_map` [B, H, W, ...]."""
    height, width = get_shape(feature_map)[1:3]
    return height, width


def is_static(*dims: Dim) -> bool:
    """Returns whether all `dims` are Python values rather than tensors."""
    return not any(map(tf.is_tensor, dims))
