"""Sampling, warping, splatting and resizing of channels-last feature maps [B, H, W, C].

Coordinates and flow vectors are (x, y), in feature-map pixels. In a feature map of stride s, pixel i covers the image
pixels s*i to s*i + s - 1, so its center is at the image coordinate s*i + (s - 1)/2. Pooling, `tf.image.resize` and
`tf.nn.depth_to_space` all follow this convention.

Indices are int64, because TensorFlow runs the int32 arithmetic of a GPU on the host.
"""

from collections.abc import Callable

import tensorflow as tf

from tfflow.runtime.shapes import Dim, Size, get_shape, get_spatial_size, is_static

Offsets = tuple[tuple[int, int], ...]  # Integer (dx, dy) pairs.

_LUMA_WEIGHTS = ((0.299,), (0.587,), (0.114,))

# In `forward_warp_flow`: the length in pixels that is added to each vector's, so that static pixels have a weight too,
# and the weight of the unwarped vector, which matters only where no vector arrives.
_SPLAT_MAGNITUDE_OFFSET = 0.1
_UNWARPED_FLOW_WEIGHT = 1e-5


def _make_range(count: Dim, dtype: tf.DType) -> tf.Tensor:
    # The raw op needs fewer ops than `tf.range`.
    return tf.raw_ops.Range(start=tf.constant(0, dtype), limit=tf.cast(count, dtype), delta=1)


def make_indices(count: Dim) -> tf.Tensor:
    """Returns 0, 1, 2, ... as int64 [count]."""
    return _make_range(count, tf.int64)


def make_coords(count: Dim) -> tf.Tensor:
    """Returns 0, 1, 2, ... as float32 [count]."""
    return _make_range(count, tf.float32)


def make_coords_grid(height: Dim, width: Dim) -> tf.Tensor:
    """Returns the (x, y) of each pixel, as float32 [height, width, 2]."""
    x = make_coords(width)
    y = make_coords(height)[:, None]
    return tf.stack([x + 0 * y, y + 0 * x], axis=-1)


def make_coords_grid_like(feature_map: tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of each pixel of `feature_map` [B, H, W, ...], as float32 [H, W, 2]."""
    return make_coords_grid(*get_spatial_size(feature_map))


def make_window_offsets(radius: int) -> Offsets:
    """Returns the (2 * radius + 1)^2 offsets (dx, dy) of a square window, in row-major order."""
    steps = range(-radius, radius + 1)
    return tuple((dx, dy) for dy in steps for dx in steps)


def get_extent(feature_map: tf.Tensor) -> tf.Tensor:
    """Returns the (width, height) of `feature_map` [B, H, W, C] or [H, W, C], as float32 [2]."""
    height, width = get_shape(feature_map)[-3:-1]
    return tf.cast([width, height], tf.float32)


def to_grayscale(image: tf.Tensor) -> tf.Tensor:
    """Converts a float32 RGB `image` [..., 3] to its luma, float32 [...]."""
    luma = tf.matmul(tf.reshape(image, [-1, 3]), _LUMA_WEIGHTS)
    return tf.reshape(luma, get_shape(image)[:-1])


def to_feature_coords(image_coords: tf.Tensor, *, stride: int) -> tf.Tensor:
    """Converts float `image_coords` of any shape to coordinates in a feature map of `stride`."""
    return (image_coords - (stride - 1) / 2) / stride


def clamp_coords(coords: tf.Tensor, size: Dim) -> tf.Tensor:
    """Clamps float32 `coords` of any shape to the range from 0 to `size` - 1. NaN becomes 0."""
    return tf.minimum(tf.where(coords >= 0, coords, 0.0), tf.cast(size - 1, tf.float32))


def compute_target_coords(flow: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes p + flow[p] for each pixel p.

    Args:
        flow: Float32 [B, H, W, 2], in pixels.

    Returns:
        The x and the y coordinates, each float32 [B, H, W].
    """
    height, width = get_spatial_size(flow)
    dx, dy = tf.unstack(flow, num=2, axis=-1)
    return dx + make_coords(width), dy + make_coords(height)[:, None]


def _compute_row_start_indices(feature_map: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Computes the index of the first pixel of each of the integer-valued `rows` [B, ...] in the flattened batch."""
    batch_size, height, width = get_shape(feature_map)[:3]
    first_rows = make_indices(batch_size) * tf.cast(height, tf.int64)
    first_rows = tf.reshape(first_rows, [-1] + [1] * (rows.shape.rank - 1))
    return (tf.cast(rows, tf.int64) + first_rows) * tf.cast(width, tf.int64)


def _flatten_pixels(feature_map: tf.Tensor) -> tf.Tensor:
    return tf.reshape(feature_map, [-1, *get_shape(feature_map)[3:]])


def sample_bilinear(
    feature_map: tf.Tensor, x: tf.Tensor, y: tf.Tensor, *, linear_fn: Callable[[tf.Tensor], tf.Tensor] | None = None
) -> tf.Tensor:
    """Samples a feature map with bilinear interpolation. Coordinates outside it are clamped to the border.

    Args:
        feature_map: Float [B, H, W, C] or [B, H, W].
        x: Float32 [B, ...], in pixels.
        y: Float32 [B, ...], in pixels.
        linear_fn: A linear function that is applied to the values of each of the four taps before interpolation.

    Returns:
        [B, ..., C], or [B, ...] if the values have no channel axis, with the dtype of `feature_map`.
    """
    height, width = get_spatial_size(feature_map)
    pixels = _flatten_pixels(feature_map)
    x = clamp_coords(x, width)
    y = clamp_coords(y, height)
    left = tf.floor(x)
    top = tf.floor(y)
    right = tf.minimum(left + 1, tf.cast(width - 1, tf.float32))
    bottom = tf.minimum(top + 1, tf.cast(height - 1, tf.float32))
    fraction_x = tf.cast(x - left, feature_map.dtype)
    fraction_y = tf.cast(y - top, feature_map.dtype)
    top_start = _compute_row_start_indices(feature_map, top)
    bottom_start = _compute_row_start_indices(feature_map, bottom)
    left_column = tf.cast(left, tf.int64)
    right_column = tf.cast(right, tf.int64)

    def gather_tap(flat_indices: tf.Tensor) -> tf.Tensor:
        values = tf.gather(pixels, flat_indices)
        return linear_fn(values) if linear_fn else values

    top_left = gather_tap(top_start + left_column)
    top_right = gather_tap(top_start + right_column)
    bottom_left = gather_tap(bottom_start + left_column)
    bottom_right = gather_tap(bottom_start + right_column)
    if top_left.shape.rank > x.shape.rank:
        fraction_x = tf.expand_dims(fraction_x, axis=-1)
        fraction_y = tf.expand_dims(fraction_y, axis=-1)
    top_values = top_left + fraction_x * (top_right - top_left)
    bottom_values = bottom_left + fraction_x * (bottom_right - bottom_left)
    return top_values + fraction_y * (bottom_values - top_values)


def sample_nearest(feature_map: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Samples the nearest pixel of a feature map. Coordinates outside it are clamped to the border.

    Args:
        feature_map: [B, H, W, C] or [B, H, W], of any dtype.
        x: Float32 [B, ...], in pixels.
        y: Float32 [B, ...], in pixels.

    Returns:
        [B, ..., C] or [B, ...], with the dtype of `feature_map`.
    """
    height, width = get_spatial_size(feature_map)
    columns = tf.floor(clamp_coords(x, width) + 0.5)
    rows = tf.floor(clamp_coords(y, height) + 0.5)
    pixels = _flatten_pixels(feature_map)
    flat_indices = _compute_row_start_indices(feature_map, rows) + tf.cast(columns, tf.int64)
    return tf.gather(pixels, flat_indices)


def sample_points(feature_map: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Applies `sample_bilinear` to `feature_map` at the (x, y) `points`, float32 [B, ..., 2]."""
    x, y = tf.unstack(points, axis=-1)
    return sample_bilinear(feature_map, x, y)


def sample_points_unbatched(feature_map: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Applies `sample_points` to one `feature_map` [H, W, C] or [H, W] at the (x, y) `points`, float32 [..., 2]."""
    samples = sample_points(tf.expand_dims(feature_map, axis=0), tf.expand_dims(points, axis=0))
    return tf.squeeze(samples, axis=0)


def warp_backward(feature_map: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Samples a feature map bilinearly at p + flow[p] for each pixel p, clamped to the border.

    Args:
        feature_map: Float [B, H, W, C] or [B, H, W].
        flow: Float32 [B, H, W, 2], in pixels.

    Returns:
        The warped feature map, with the same shape and dtype.
    """
    return sample_bilinear(feature_map, *compute_target_coords(flow))


def splat_bilinear(feature_map: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Distributes the value of each pixel p among the four pixels around p + flow[p], and sums the contributions.

    Args:
        feature_map: Float [B, H, W, C].
        flow: Float32 [B, H, W, 2], in pixels. Contributions to pixels outside the feature map are dropped.

    Returns:
        The sums, with the shape and dtype of `feature_map`.
    """
    batch_size, height, width, _ = get_shape(feature_map)
    x, y = compute_target_coords(flow)
    left = tf.floor(x)
    top = tf.floor(y)
    tap_sums = []
    for dx, dy in ((0, 0), (1, 0), (0, 1), (1, 1)):
        columns = clamp_coords(left + dx, width)
        rows = clamp_coords(top + dy, height)
        is_in_bounds = (columns == left + dx) & (rows == top + dy)
        fraction_x = tf.where(is_in_bounds, x - left, 0.0)
        fraction_y = tf.where(is_in_bounds, y - top, 0.0)
        weight_x = fraction_x if dx else 1 - fraction_x
        weight_y = fraction_y if dy else 1 - fraction_y
        weights = weight_x * weight_y * tf.cast(is_in_bounds, tf.float32)
        flat_indices = _compute_row_start_indices(feature_map, rows) + tf.cast(columns, tf.int64)
        contributions = feature_map * tf.cast(weights, feature_map.dtype)[..., None]
        tap_sums.append(tf.math.unsorted_segment_sum(contributions, flat_indices, batch_size * height * width))
    return tf.reshape(tf.add_n(tap_sums), get_shape(feature_map))


def forward_warp_flow(flow: tf.Tensor) -> tf.Tensor:
    """Splats a flow along itself, which predicts the flow of the next frame pair.

    Where several vectors arrive the longest dominates, because moving objects are usually in the foreground. Where none
    arrives the flow is unchanged.

    Args:
        flow: Float32 [B, H, W, 2], in pixels.

    Returns:
        Float32 [B, H, W, 2], in pixels.
    """
    weights = tf.square(_SPLAT_MAGNITUDE_OFFSET + tf.reduce_sum(tf.abs(flow), axis=-1, keepdims=True))
    sums = splat_bilinear(tf.concat([flow * weights, weights], axis=-1), flow)
    flow_sums, weight_sums = tf.split(sums, [2, 1], axis=-1)
    return (flow_sums + _UNWARPED_FLOW_WEIGHT * flow) / (weight_sums + _UNWARPED_FLOW_WEIGHT)


def average_pool(feature_map: tf.Tensor, *, factor: int) -> tf.Tensor:
    """Averages blocks of a float `feature_map` [B, H, W, C], to [B, H // factor, W // factor, C]."""
    return tf.nn.avg_pool2d(feature_map, ksize=factor, strides=factor, padding="VALID")


def resize_bilinear(feature_map: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes a feature map with bilinear interpolation and half-pixel centers.

    Args:
        feature_map: [B, H, W, C].
        size: The output (height, width).

    Returns:
        Float32 [B, height, width, C], or `feature_map` itself if it statically has that size.
    """
    if is_static(*size) and feature_map.shape[1:3] == size:
        return feature_map
    # The raw op has less Python overhead than `tf.image.resize`.
    return tf.raw_ops.ResizeBilinear(images=feature_map, size=size, half_pixel_centers=True)


def upsample_bilinear(feature_map: tf.Tensor, *, factor: int) -> tf.Tensor:
    """Resizes `feature_map` [B, H, W, C] bilinearly to float32 [B, factor * H, factor * W, C]."""
    height, width = get_spatial_size(feature_map)
    return resize_bilinear(feature_map, (height * factor, width * factor))


def pad_to_size(feature_map: tf.Tensor, size: Size) -> tf.Tensor:
    """Pads `feature_map` [B, H, W, C] or [B, H, W] with zeros at the bottom and right, to `size` (height, width)."""
    height, width = get_spatial_size(feature_map)
    padded_height, padded_width = size
    paddings = [[0, 0], [0, padded_height - height], [0, padded_width - width], [0, 0]]
    return tf.pad(feature_map, paddings[: feature_map.shape.rank])


def _compute_shifted_indices(size: Dim, shifts: tuple[int, ...]) -> tf.Tensor:
    """Computes index + shift along one axis, clamped to the border, as int64 [size, len(shifts)]."""
    return tf.clip_by_value(make_indices(size)[:, None] + shifts, 0, tf.cast(size - 1, tf.int64))


def gather_neighbors(feature_map: tf.Tensor, offsets: Offsets) -> tf.Tensor:
    """Gathers the neighbors of each pixel, with edge padding.

    Args:
        feature_map: [B, H, W, C], of any dtype.
        offsets: K integer offsets (dx, dy).

    Returns:
        [B, H, W, K, C].
    """
    batch_size, height, width, channel_count = get_shape(feature_map)
    shifts_x, shifts_y = zip(*offsets, strict=True)
    columns = _compute_shifted_indices(width, shifts_x)
    rows = _compute_shifted_indices(height, shifts_y)
    flat_indices = rows[:, None] * tf.cast(width, tf.int64) + columns
    pixels = tf.reshape(feature_map, [batch_size, height * width, channel_count])
    neighbors = tf.gather(pixels, tf.reshape(flat_indices, [-1]), axis=1)
    return tf.reshape(neighbors, [batch_size, height, width, len(offsets), channel_count])
