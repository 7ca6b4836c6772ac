"""Operations on channels-first tensors, float32 [C, B, H, W] or more generally [..., B, H, W].

This layout is not NCHW: the channel axes come before the batch axis, so each channel [B, H, W] is contiguous. Sums,
products and softmaxes over a few channels run several times faster this way than on channels-last [B, H, W, C].
A flow is [2, ..., B, H, W], with dx before dy, in feature-map pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfflow.ops import sampling
from tfflow.ops.sampling import Offsets
from tfflow.runtime.shapes import Dim, Size, get_shape

NEIGHBOR_OFFSETS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # (dx, dy) of the left, right, top and bottom neighbors.
BLOCK_OFFSETS = ((0, 0), (1, 0), (0, 1), (1, 1))  # (dx, dy) of the pixels of a 2x2 block, in row-major order.


def from_channels_last(feature_map: tf.Tensor) -> tf.Tensor:
    """Transposes [B, H, W, C] to [C, B, H, W]."""
    return tf.transpose(feature_map, [3, 0, 1, 2])


def to_channels_last(tensor: tf.Tensor) -> tf.Tensor:
    """Transposes [C, B, H, W] to [B, H, W, C]."""
    return tf.transpose(tensor, [1, 2, 3, 0])


def get_size(tensor: tf.Tensor) -> Size:
    """Returns the (height, width) of `tensor` [..., H, W]."""
    height, width = get_shape(tensor)[-2:]
    return height, width


def resize_bilinear(tensor: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes float32 [..., H, W] bilinearly to [..., *size], where `size` is (height, width)."""
    *leading_shape, height, width = get_shape(tensor)
    resized = sampling.resize_bilinear(tf.reshape(tensor, [-1, height, width, 1]), size)
    return tf.reshape(resized, [*leading_shape, *size])


def concat_channels(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates `tensors` [..., B, H, W] to [C, B, H, W], after flattening the static leading axes of each."""
    channel_shape = get_shape(tensors[0])[-3:]
    flattened = [tf.reshape(tensor, [tensor.shape[:-3].num_elements(), *channel_shape]) for tensor in tensors]
    return tf.concat(flattened, axis=0)


def make_channel_constant(values: npt.ArrayLike) -> tf.Tensor:
    """Converts `values` [...] to float32 [..., 1, 1, 1], which broadcasts each value over one channel."""
    return tf.constant(np.asarray(values, np.float32)[..., None, None, None])


def slice_windows(tensor: tf.Tensor, corners: Offsets, size: Size) -> list[tf.Tensor]:
    """Slices windows of equal size. Indexing gives the same values, but its gradient is much slower.

    Args:
        tensor: [..., H, W].
        corners: The (x, y) of the top left pixel of each window.
        size: The (height, width) of the windows.

    Returns:
        One tensor [..., height, width] for each corner.
    """
    leading_shape = [-1 if dim is None else dim for dim in tensor.shape[:-2]]
    leading_starts = [0] * len(leading_shape)
    window_shape = tf.convert_to_tensor([*leading_shape, *size])
    return [tf.slice(tensor, [*leading_starts, top, left], window_shape) for left, top in corners]


def crop_to_size(tensor: tf.Tensor, size: Size) -> tf.Tensor:
    """Crops `tensor` [..., H, W] at the bottom and right, to `size` (height, width)."""
    return slice_windows(tensor, ((0, 0),), size)[0]


def pad_edge(tensor: tf.Tensor, *, pad_x: int, pad_y: int) -> tf.Tensor:
    """Replicates the border of `tensor` [..., H, W], to [..., H + 2 * pad_y, W + 2 * pad_x]."""
    if pad_x:
        left_columns = [tensor[..., :1]] * pad_x
        right_columns = [tensor[..., -1:]] * pad_x
        tensor = tf.concat([*left_columns, tensor, *right_columns], axis=-1)
    if pad_y:
        top_rows = [tensor[..., :1, :]] * pad_y
        bottom_rows = [tensor[..., -1:, :]] * pad_y
        tensor = tf.concat([*top_rows, tensor, *bottom_rows], axis=-2)
    return tensor


def gather_neighbors(tensor: tf.Tensor, offsets: Offsets) -> list[tf.Tensor]:
    """Gathers the neighbors of each pixel, with edge padding.

    Args:
        tensor: [..., H, W].
        offsets: Integer offsets (dx, dy).

    Returns:
        For each offset, a tensor [..., H, W] whose pixel p holds the value at p + offset.
    """
    pad_x = max(abs(dx) for dx, _ in offsets)
    pad_y = max(abs(dy) for _, dy in offsets)
    padded = pad_edge(tensor, pad_x=pad_x, pad_y=pad_y)
    # The offset (0, 0) needs no op.
    corners = tuple((pad_x + dx, pad_y + dy) for dx, dy in offsets if dx or dy)
    windows = iter(slice_windows(padded, corners, get_size(tensor)))
    return [next(windows) if dx or dy else tensor for dx, dy in offsets]


def space_to_depth(tensor: tf.Tensor) -> tf.Tensor:
    """Rearranges [..., H, W] to [4, ..., H/2, W/2], with the pixels of each 2x2 block in `BLOCK_OFFSETS` order."""
    *leading_shape, height, width = get_shape(tensor)
    blocks = tf.reshape(tensor, [-1, 2, width // 2, 2])
    blocks = tf.transpose(blocks, [1, 3, 0, 2])
    return tf.reshape(blocks, [4, *leading_shape, height // 2, width // 2])


def depth_to_space(tensor: tf.Tensor) -> tf.Tensor:
    """Rearranges [4, ..., H, W] to [..., 2H, 2W], which inverts `space_to_depth`."""
    _, *leading_shape, height, width = get_shape(tensor)
    blocks = tf.reshape(tensor, [2, 2, -1, width])
    blocks = tf.transpose(blocks, [2, 0, 3, 1])
    return tf.reshape(blocks, [*leading_shape, 2 * height, 2 * width])


def compute_softmax(logits: tf.Tensor) -> tf.Tensor:
    """Computes the softmax over the first axis of float32 `logits` [K, ...]."""
    exponentials = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, axis=0)))
    return exponentials * (1 / tf.reduce_sum(exponentials, axis=0))


def compress_range(values: tf.Tensor) -> tf.Tensor:
    """Computes 2x / sqrt(1 + 6|x|) elementwise, which is about 2x near zero and grows like a square root."""
    return 2 * values * tf.math.rsqrt(1 + 6 * tf.abs(values))


def compute_log_magnitude(flow: tf.Tensor) -> tf.Tensor:
    """Computes log(1 + |dx| + |dy|) / 2 of a float32 `flow` [2, ...], as float32 [...]."""
    return 0.5 * tf.math.log(1 + tf.reduce_sum(tf.abs(flow), axis=0))


def compute_target_coords(flow: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes p + flow[p] for each pixel p.

    Args:
        flow: Float32 [2, ..., B, H, W], in pixels.

    Returns:
        The x and the y coordinates, each float32 [..., B, H, W].
    """
    height, width = get_size(flow)
    dx, dy = tf.unstack(flow, num=2)
    return dx + sampling.make_coords(width), dy + sampling.make_coords(height)[:, None]


def compute_boundary_distance(flow: tf.Tensor, unpadded_fraction: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Computes the signed distance from the target of each flow vector to the image boundary.

    Args:
        flow: Float32 [2, ..., B, H, W], in pixels.
        unpadded_fraction: A float32 scalar, [2] or [B, 1, 1, 2], the fractions of W and of H that are image rather than
            padding.

    Returns:
        Float32 [..., B, H, W], in pixels. It is negative outside the image.
    """
    x, y = compute_target_coords(flow + 0.5)
    padded_extent = tf.cast(get_size(flow)[::-1], tf.float32)
    width, height = tf.unstack(unpadded_fraction * padded_extent, axis=-1)
    return tf.minimum(tf.minimum(x, width - x), tf.minimum(y, height - y))


def compute_in_bounds_masks(flow: tf.Tensor, unpadded_fraction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes which pixels, and which of their targets, lie inside the unpadded image.

    Args:
        flow: Float32 [2, B, H, W], in pixels.
        unpadded_fraction: Float32 [2] or [B, 1, 1, 2], the fractions of W and of H that are image rather than padding.

    Returns:
        Two masks, bool [B, H, W]: the pixels inside the image, and those of them whose target is inside it too.
    """
    source_mask = compute_boundary_distance(0 * flow, unpadded_fraction) >= 0
    target_mask = compute_boundary_distance(flow, unpadded_fraction) >= 0
    return source_mask, source_mask & target_mask


def _ravel_coords(x: tf.Tensor, y: tf.Tensor, size: Size) -> tf.Tensor:
    """Converts in-bounds coordinates [..., B, h, w] to int64 indices into a flattened channel [B, *size]."""
    height = tf.cast(size[0], tf.int64)
    width = tf.cast(size[1], tf.int64)
    batch_indices = sampling.make_indices(get_shape(x)[-3])
    rows = tf.cast(y, tf.int64) + (batch_indices * height)[:, None, None]
    return rows * width + tf.cast(x, tf.int64)


def compute_flat_indices(x: tf.Tensor, y: tf.Tensor, size: Size) -> tf.Tensor:
    """Converts coordinates to indices into a flattened channel [B, H, W]. They are clamped, then rounded down.

    Args:
        x: Float32 [..., B, h, w], in pixels.
        y: Float32 [..., B, h, w], in pixels.
        size: The (H, W) of the channel.

    Returns:
        Int64 [..., B, h, w].
    """
    height, width = size
    return _ravel_coords(sampling.clamp_coords(x, width), sampling.clamp_coords(y, height), size)


def gather_pixels(channel: tf.Tensor, flat_indices: tf.Tensor) -> tf.Tensor:
    """Gathers from one `channel` [B, H, W] at int64 `flat_indices`. The result has the shape of the indices."""
    return tf.gather(tf.reshape(channel, [-1]), flat_indices)


def make_block_index_offsets(width: Dim) -> tf.Tensor:
    """Returns `BLOCK_OFFSETS` as differences of flat indices, int64 [4], for rows of `width` pixels."""
    offsets_x, offsets_y = zip(*BLOCK_OFFSETS, strict=True)
    return tf.constant(offsets_x, tf.int64) + tf.constant(offsets_y, tf.int64) * tf.cast(width, tf.int64)


class BilinearTaps(NamedTuple):
    """The four pixels around the target of each flow vector, and their bilinear weights.

    Every lookup at the targets must be continuous in the flow, or rounding errors would grow with each update.

    Attributes:
        top_left_indices: Int64 [..., B, H, W], the flat index of the top left pixel of each 2x2 block.
        weights: Float32 [4, ..., B, H, W], in `BLOCK_OFFSETS` order.
    """

    top_left_indices: tf.Tensor
    weights: tf.Tensor

    def select_candidates(self, index: int | slice) -> BilinearTaps:
        """Indexes the first of the leading axes, which enumerates the candidate flows."""
        return BilinearTaps(self.top_left_indices[index], self.weights[:, index])

    def compute_tap_indices(self) -> tf.Tensor:
        """Computes the flat indices of all four taps, as int64 [4, ..., B, H, W]."""
        _, width = get_size(self.top_left_indices)
        broadcast_shape = [4] + [1] * self.top_left_indices.shape.rank
        return self.top_left_indices + tf.reshape(make_block_index_offsets(width), broadcast_shape)

    def sample_channel(self, channel: tf.Tensor) -> tf.Tensor:
        """Interpolates a float32 `channel` [B, H, W] at the targets, to float32 [..., B, H, W]."""
        return tf.reduce_sum(self.weights * gather_pixels(channel, self.compute_tap_indices()), axis=0)

    def splat_channel(self, channel: tf.Tensor) -> tf.Tensor:
        """Distributes each value of a float32 `channel` [B, H, W] among its taps, and returns the sums [B, H, W]."""
        flat_indices = tf.reshape(self.compute_tap_indices(), [-1, 1])
        contributions = tf.reshape(self.weights * channel, [-1])
        zeros = 0 * tf.reshape(channel, [-1])
        return tf.reshape(tf.tensor_scatter_nd_add(zeros, flat_indices, contributions), get_shape(channel))


def _compute_linear_taps(coords: tf.Tensor, size: Dim) -> tuple[tf.Tensor, tuple[tf.Tensor, tf.Tensor]]:
    """Computes the coordinate of the first of two taps along one axis, and the weights of both."""
    coords = sampling.clamp_coords(coords, size)
    first_tap = tf.minimum(tf.floor(coords), tf.cast(size - 2, tf.float32))
    fraction = coords - first_tap
    return first_tap, (1 - fraction, fraction)


def compute_bilinear_taps(flow: tf.Tensor) -> BilinearTaps:
    """Computes the taps at p + flow[p] for each pixel p, clamped to the border. No gradient passes to `flow`.

    Args:
        flow: Float32 [2, ..., B, H, W], in pixels. H and W must be at least 2.

    Returns:
        The taps, for channels [B, H, W].
    """
    height, width = get_size(flow)
    x, y = compute_target_coords(tf.stop_gradient(flow))
    left, weights_x = _compute_linear_taps(x, width)
    top, weights_y = _compute_linear_taps(y, height)
    weights = tf.stack([weights_x[dx] * weights_y[dy] for dx, dy in BLOCK_OFFSETS])
    return BilinearTaps(_ravel_coords(left, top, (height, width)), weights)
