"""PatchMatch with integer vectors and propagation in raster order.

A pixel depends only on its left and upper neighbors. All pixels of one anti-diagonal are therefore updated in parallel,
and the result equals that of a sequential loop over rows and columns.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.models.patchbatch.config import PaperPreset
from tfflow.ops.sampling import make_coords_grid

_SWEEP_COUNT = 2


class _Match(NamedTuple):
    """The matches of the pixels of one anti-diagonal, one for each row."""

    flow: tf.Tensor  # int32 [H, 2], in px
    cost: tf.Tensor  # float32 [H, 1], the squared descriptor distance


def compute_search_radii(max_radius: int) -> list[int]:
    """Computes the radii of the random search, in px, by halving `max_radius` down to 1."""
    return [max_radius >> level for level in range(max_radius.bit_length())]


def sample_initial_flow(seed: tf.Tensor, size: tuple[int, int], *, radius: tuple[int, int]) -> tf.Tensor:
    """Samples a vector for each pixel, uniformly among those that end inside the image.

    Args:
        seed: Int32 [2], a stateless seed.
        size: (H, W).
        radius: The largest (|dx|, |dy|), in px.

    Returns:
        Int32 [H, W, 2], in px.
    """
    height, width = size
    coords = make_coords_grid(height, width)
    max_coords = tf.constant([width - 1, height - 1], tf.float32)
    max_displacement = tf.constant(radius, tf.float32)
    min_flow = tf.maximum(-coords, -max_displacement)
    max_flow = tf.minimum(max_coords - coords, max_displacement)
    offsets = tf.floor(tf.random.stateless_uniform([height, width, 2], seed) * (max_flow - min_flow + 1))
    return tf.cast(tf.minimum(min_flow + offsets, max_flow), tf.int32)


def sample_search_offsets(seed: tf.Tensor, size: tuple[int, int], *, max_radius: int) -> tf.Tensor:
    """Samples the offsets of the random search, one for each pixel and each of the R search radii.

    Args:
        seed: Int32 [2], a stateless seed.
        size: (H, W).
        max_radius: The first search radius, in px.

    Returns:
        Int32 [H, W, R, 2], in px.
    """
    radii = tf.constant(compute_search_radii(max_radius))[:, None]
    integers = tf.random.stateless_uniform([*size, len(radii), 2], seed, minval=0, maxval=2**30, dtype=tf.int32)
    return integers % (2 * radii + 1) - radii


def _select_better_match(best: _Match, candidate: _Match) -> _Match:
    flow = tf.where(candidate.cost < best.cost, candidate.flow, best.flow)
    return _Match(flow, tf.minimum(candidate.cost, best.cost))


@tf.function(jit_compile=True, autograph=False)
def run_sweep(
    descriptors1: tf.Tensor, descriptors2: tf.Tensor, flow: tf.Tensor, search_offsets: tf.Tensor, *, reverse: tf.Tensor
) -> tf.Tensor:
    """Improves `flow` with one pass of propagation and random search.

    Each pixel tests the vectors of its two preceding neighbors, and then its best vector plus each search offset.
    Targets are clamped to the image. A candidate is accepted only if its squared distance is strictly smaller.

    Args:
        descriptors1: Float [H, W, D].
        descriptors2: Float [H, W, D].
        flow: Int32 [H, W, 2] from `descriptors1` to `descriptors2`, in px.
        search_offsets: Int32 [H, W, R, 2], in px.
        reverse: A bool scalar. If True, the pass starts at the bottom right pixel.

    Returns:
        Int32 [H, W, 2], in px.
    """
    height, width, descriptor_size = descriptors1.shape
    diagonal_count = height + width - 1
    rows = tf.range(height)
    max_coords = tf.constant([width - 1, height - 1])
    direction = tf.where(reverse, -1, 1)
    flat_descriptors1 = tf.reshape(descriptors1, [-1, descriptor_size])
    flat_descriptors2 = tf.reshape(descriptors2, [-1, descriptor_size])
    flat_flow = tf.reshape(flow, [-1, 2])
    flat_offsets = tf.reshape(search_offsets, [-1, *search_offsets.shape[2:]])

    def update_diagonal(previous_flow: tf.Tensor, diagonal: tf.Tensor) -> tf.Tensor:
        """Computes the flow [H, 2] of each row's pixel on `diagonal`, given that on the previous diagonal."""
        coords = tf.stack([tf.clip_by_value(diagonal - rows, 0, width - 1), rows], -1)
        flat_indices = rows * width + coords[:, 0]
        queries = tf.cast(tf.gather(flat_descriptors1, flat_indices), tf.float32)

        def evaluate_candidate(candidate_flow: tf.Tensor) -> _Match:
            targets = tf.clip_by_value(coords + candidate_flow, 0, max_coords)
            target_descriptors = tf.gather(flat_descriptors2, targets[:, 1] * width + targets[:, 0])
            difference = tf.cast(target_descriptors, tf.float32) - queries
            return _Match(targets - coords, tf.reduce_sum(difference * difference, -1, keepdims=True))

        best = evaluate_candidate(tf.gather(flat_flow, flat_indices))
        has_neighbor = (coords - direction >= 0) & (coords - direction <= max_coords)
        previous_row_flow = tf.gather(previous_flow, tf.clip_by_value(rows - direction, 0, height - 1))
        for axis, neighbor_flow in enumerate((previous_flow, previous_row_flow)):
            propagated_flow = tf.where(has_neighbor[:, axis, None], neighbor_flow, best.flow)
            best = _select_better_match(best, evaluate_candidate(propagated_flow))
        for offset in tf.unstack(tf.gather(flat_offsets, flat_indices), axis=1):
            best = _select_better_match(best, evaluate_candidate(best.flow + offset))
        return best.flow

    def to_scan_order(diagonals: tf.Tensor) -> tf.Tensor:
        return tf.where(reverse, diagonal_count - 1 - diagonals, diagonals)

    diagonal_flows = tf.scan(update_diagonal, to_scan_order(tf.range(diagonal_count)), tf.zeros([height, 2], tf.int32))
    scan_steps = to_scan_order(rows[:, None] + tf.range(width))
    return tf.gather(tf.reshape(diagonal_flows, [-1, 2]), scan_steps * height + rows[:, None])


def run_patchmatch(descriptors1: tf.Tensor, descriptors2: tf.Tensor, preset: PaperPreset) -> tf.Tensor:
    """Finds an approximate nearest neighbor for each descriptor. The seeds are fixed, so the result is deterministic.

    Args:
        descriptors1: Float [H, W, D].
        descriptors2: Float [H, W, D].
        preset: The initial radius and the search radius.

    Returns:
        Float32 [H, W, 2], the integer-valued flow from `descriptors1` to `descriptors2`, in px.
    """
    size = (descriptors1.shape[0], descriptors1.shape[1])
    flow = sample_initial_flow(tf.constant([0, _SWEEP_COUNT]), size, radius=preset.initial_radius)
    for sweep_index in range(_SWEEP_COUNT):
        search_offsets = sample_search_offsets(tf.constant([0, sweep_index]), size, max_radius=preset.search_radius)
        flow = run_sweep(descriptors1, descriptors2, flow, search_offsets, reverse=tf.constant(sweep_index % 2 == 1))
    return tf.cast(flow, tf.float32)
