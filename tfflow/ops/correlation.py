"""Local correlation of two feature maps [B, H, W, C]: cost volumes, their peaks, and scores of candidate flows.

A cost volume holds dot products, so higher is better. For unit-length features they are cosine similarities. Its
channels follow `sampling.make_window_offsets`. Offsets are in feature-map pixels.
"""

import math

import numpy as np
import tensorflow as tf

from tfflow.ops import channels_first, sampling
from tfflow.ops.channels_first import NEIGHBOR_OFFSETS, BilinearTaps
from tfflow.runtime.shapes import Dim, get_shape, get_spatial_size

_TILE_SIZE = 4
_LARGE_TILE_SIZE = 8
_LARGE_TILE_MIN_RADIUS = 6

# Logits per unit of similarity. The first selects among peaks, where a softer selection would amplify rounding errors.
# The second locates the selected peak between pixels.
_PEAK_INVERSE_TEMPERATURE = 1e6
_SUBPIXEL_INVERSE_TEMPERATURE = 12.0

# Added to the curvature of the similarity. It shortens the Newton step where the features barely vary.
_NEWTON_DAMPING = 0.03


def _count_tiles(size: Dim, tile_size: int) -> Dim:
    return -(-size // tile_size)


def _compute_tile_products(features1: tf.Tensor, features2: tf.Tensor, *, radius: int, tile_size: int) -> tf.Tensor:
    """Multiplies each tile of `features1` with its search region in `features2`, which is zero-padded.

    Gathering a cost volume from these products is three times faster than one shifted product per offset.

    Returns:
        [tile count, tile_size^2 * (tile_size + 2 * radius)^2].
    """
    batch_size, height, width, channel_count = get_shape(features1)
    row_count = _count_tiles(height, tile_size)
    column_count = _count_tiles(width, tile_size)
    region_size = tile_size + 2 * radius
    padded1 = sampling.pad_to_size(features1, (row_count * tile_size, column_count * tile_size))
    tiles = tf.nn.space_to_depth(padded1, tile_size)

    pad_bottom = row_count * tile_size - height + radius
    pad_right = column_count * tile_size - width + radius
    padded2 = tf.pad(features2, [[0, 0], [radius, pad_bottom], [radius, pad_right], [0, 0]])
    padded_height, padded_width = (tf.cast(dim, tf.int64) for dim in get_spatial_size(padded2))

    first_rows = sampling.make_indices(batch_size)[:, None] * padded_height
    region_rows = first_rows + tile_size * sampling.make_indices(row_count)
    region_starts = region_rows[:, :, None] * padded_width + tile_size * sampling.make_indices(column_count)
    region_starts = tf.reshape(region_starts, [-1, 1])
    region_offsets = sampling.make_indices(region_size)[:, None] * padded_width + sampling.make_indices(region_size)
    region_offsets = tf.reshape(region_offsets, [-1])
    regions = tf.gather(tf.reshape(padded2, [-1, channel_count]), region_starts + region_offsets)

    products = tf.matmul(tf.reshape(tiles, [-1, tile_size**2, channel_count]), regions, transpose_b=True)
    return tf.reshape(products, [-1, (tile_size * region_size) ** 2])


def _compute_product_indices(*, radius: int, tile_size: int) -> np.ndarray:
    """Computes the column of `_compute_tile_products` for each tile pixel and offset, as int64 [pixels, offsets]."""
    region_size = tile_size + 2 * radius
    pixel_indices = np.arange(tile_size**2)[:, None]
    dx, dy = np.transpose(sampling.make_window_offsets(radius))
    region_rows = pixel_indices // tile_size + radius + dy
    region_columns = pixel_indices % tile_size + radius + dx
    return np.asarray((pixel_indices * region_size + region_rows) * region_size + region_columns, np.int64)


def compute_cost_volume(features1: tf.Tensor, features2: tf.Tensor, *, radius: int) -> tf.Tensor:
    """Computes the dot product of each pixel of `features1` with a square window of `features2` around it.

    Args:
        features1: Float [B, H, W, C].
        features2: Float [B, H, W, C].
        radius: The largest offset along each axis, in pixels.

    Returns:
        The channels-first cost volume, float [(2 * radius + 1)^2, B, H, W]. It is 0 for positions out of bounds.
    """
    batch_size, height, width, _ = get_shape(features1)
    tile_size = _LARGE_TILE_SIZE if radius >= _LARGE_TILE_MIN_RADIUS else _TILE_SIZE
    row_count = _count_tiles(height, tile_size)
    column_count = _count_tiles(width, tile_size)
    offset_count = (2 * radius + 1) ** 2
    product_indices = _compute_product_indices(radius=radius, tile_size=tile_size).T.ravel()
    cost_volume = tf.transpose(_compute_tile_products(features1, features2, radius=radius, tile_size=tile_size))
    cost_volume = tf.gather(cost_volume, tf.constant(product_indices))
    cost_volume = tf.reshape(cost_volume, [offset_count, tile_size, tile_size, batch_size * row_count, column_count])
    cost_volume = tf.transpose(cost_volume, [0, 3, 1, 4, 2])
    cost_volume = tf.reshape(cost_volume, [offset_count, batch_size, row_count * tile_size, column_count * tile_size])
    return channels_first.crop_to_size(cost_volume, (height, width))


def compute_cost_volume_channels_last(features1: tf.Tensor, features2: tf.Tensor, *, radius: int) -> tf.Tensor:
    """Computes the values of `compute_cost_volume` directly in channels-last layout.

    Args:
        features1: Float [B, H, W, C].
        features2: Float [B, H, W, C].
        radius: The largest offset along each axis, in pixels.

    Returns:
        Float [B, H, W, (2 * radius + 1)^2]. It is 0 for positions out of bounds.
    """
    batch_size, height, width, _ = get_shape(features1)
    row_count = _count_tiles(height, _TILE_SIZE)
    column_count = _count_tiles(width, _TILE_SIZE)
    product_indices = _compute_product_indices(radius=radius, tile_size=_TILE_SIZE).ravel()
    tiles = _compute_tile_products(features1, features2, radius=radius, tile_size=_TILE_SIZE)
    tiles = tf.gather(tiles, tf.constant(product_indices), axis=1)
    tiles = tf.reshape(tiles, [batch_size, row_count, column_count, len(product_indices)])
    return tf.nn.depth_to_space(tiles, _TILE_SIZE)[:, :height, :width]


def _get_radius(cost_volume: tf.Tensor) -> int:
    return math.isqrt(cost_volume.shape[0]) // 2


def crop_cost_volume(cost_volume: tf.Tensor, *, radius: int) -> tf.Tensor:
    """Crops a `cost_volume` [K, B, H, W] to the offsets within `radius`, as [(2 * radius + 1)^2, B, H, W]."""
    full_radius = _get_radius(cost_volume)
    if radius == full_radius:
        return cost_volume
    all_offsets = sampling.make_window_offsets(full_radius)
    channel_indices = [all_offsets.index(offset) for offset in sampling.make_window_offsets(radius)]
    return tf.gather(cost_volume, tf.constant(channel_indices, tf.int64))


def find_peak(cost_volume: tf.Tensor, *, distance_penalty: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the offset of the highest similarity for each pixel, with subpixel precision.

    Args:
        cost_volume: Float32 [K, B, H, W].
        distance_penalty: What is subtracted from a similarity whose offset is as long as the radius. The penalty is
            quadratic in the offset, and resolves ties in favor of short offsets.

    Returns:
        The offset, float32 [2, B, H, W] in pixels, and its penalized similarity, float32 [B, H, W].
    """
    radius = _get_radius(cost_volume)
    window_size = 2 * radius + 1
    similarities = tf.reshape(cost_volume, [window_size, window_size, *get_shape(cost_volume)[1:]])  # [dy, dx, ...]
    offsets = channels_first.make_channel_constant(range(-radius, radius + 1))
    similarities -= distance_penalty / radius**2 * (tf.square(offsets) + tf.square(offsets)[:, None])
    # The maximum for each dx and for each dy, [window_size, 2, B, H, W].
    profiles = tf.stack([tf.reduce_max(similarities, axis=0), tf.reduce_max(similarities, axis=1)], axis=1)
    max_similarity = tf.reduce_max(profiles, axis=0)
    offsets = offsets[:, None]
    peak_weights = channels_first.compute_softmax(_PEAK_INVERSE_TEMPERATURE * profiles)
    integer_offset = tf.reduce_sum(peak_weights * offsets, axis=0)
    subpixel_logits = _SUBPIXEL_INVERSE_TEMPERATURE * profiles - tf.square(offsets - integer_offset)
    subpixel_offset = tf.reduce_sum(channels_first.compute_softmax(subpixel_logits) * offsets, axis=0)
    return subpixel_offset, max_similarity[0]


def compute_newton_step(cost_volume: tf.Tensor) -> tf.Tensor:
    """Computes the damped step to the vertex of a parabola through the three similarities along each axis.

    The slope is averaged over both directions between the images, so the step is 0 for identical feature maps.

    Args:
        cost_volume: Float32 [9, B, H, W], of radius 1.

    Returns:
        Float32 [2, B, H, W], in pixels.
    """
    similarities = dict(zip(sampling.make_window_offsets(radius=1), tf.unstack(cost_volume), strict=True))
    left, right, top, bottom = NEIGHBOR_OFFSETS
    steps = []
    for negative_offset, positive_offset in ((left, right), (top, bottom)):
        negative = similarities[negative_offset]
        positive = similarities[positive_offset]
        # The same two similarities with the roles of the images swapped.
        (reverse_negative,) = channels_first.gather_neighbors(positive, (negative_offset,))
        (reverse_positive,) = channels_first.gather_neighbors(negative, (positive_offset,))
        curvature = tf.nn.relu(2 * similarities[0, 0] - positive - negative) + _NEWTON_DAMPING
        steps.append((positive - reverse_positive + reverse_negative - negative) / (4 * curvature))
    return tf.stack(steps)


def correlate_candidates(features1: tf.Tensor, features2: tf.Tensor, taps: BilinearTaps) -> tf.Tensor:
    """Computes the dot product of each pixel of `features1` with `features2`, interpolated at K candidate targets.

    Args:
        features1: Float32 [B, H, W, C].
        features2: Float32 [B, H, W, C].
        taps: The taps of the candidate flows [2, K, B, H, W].

    Returns:
        Float32 [K, B, H, W].
    """
    batch_size, height, width, channel_count = get_shape(features1)
    pixel_count = batch_size * height * width
    # Each 2x2 block of `features2` becomes one row, so that one gather fetches all four taps.
    block_indices = sampling.make_indices(pixel_count)[:, None] + channels_first.make_block_index_offsets(width)
    block_indices = tf.minimum(block_indices, tf.cast(pixel_count - 1, tf.int64))
    blocks = tf.gather(tf.reshape(features2, [-1, channel_count]), block_indices)
    blocks = tf.reshape(blocks, [-1, 4 * channel_count])
    repeated_features1 = tf.concat([tf.reshape(features1, [-1, channel_count])] * 4, axis=1)
    top_left_indices = tf.reshape(taps.top_left_indices, [-1, pixel_count])
    # A product with this matrix [4, 4C] sums the channels of each tap.
    summation_matrix = tf.constant(np.eye(4, dtype=np.float32).repeat(channel_count, axis=1))

    def correlate_taps(candidate_index: int) -> tf.Tensor:
        candidate_indices = tf.gather(top_left_indices, candidate_index)  # LiteRT cannot unstack int64.
        products = repeated_features1 * tf.gather(blocks, candidate_indices)
        return tf.matmul(summation_matrix, products, transpose_b=True)

    candidate_count = taps.top_left_indices.shape[0]
    tap_products = [correlate_taps(candidate_index) for candidate_index in range(candidate_count)]
    tap_similarities = tf.reshape(tf.stack(tap_products, axis=1), get_shape(taps.weights))
    return tf.reduce_sum(taps.weights * tap_similarities, axis=0)
