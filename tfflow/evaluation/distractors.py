"""Distractor counts, the paper's metric for descriptors.

A distractor of an anchor pixel in the first image is a pixel of the second image whose descriptor is closer to the
anchor's than that of its true match is.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfflow.core.config import Config, define_field
from tfflow.datasets.pair import DISPLACEMENT_EDGES, FlowPair
from tfflow.runtime.threads import prefetch_items

DISC_RADIUS = 25  # px; the disc has 1,961 pixels
# The labels of the displacement ranges, in px, which are the keys of a table.
DISPLACEMENT_RANGES = (
    *(f"{low}-{high}" for low, high in itertools.pairwise(DISPLACEMENT_EDGES)),
    f"{DISPLACEMENT_EDGES[-1]}+",
)
# Where distractors are counted: in the disc around the true match (as in the paper), in the disc around the anchor's
# own position, and in the entire image.
REGIONS = ("match", "start", "frame")

_PAIR_SUMS_SHAPE = (len(DISPLACEMENT_RANGES), 2 + len(REGIONS))
_TILE_SIZE = 64  # px; candidates are processed tile by tile, so their descriptors are never all in memory
_MAX_GLOBAL_CANDIDATES = 4096  # the sample from which the count in the entire image is estimated
_ANCHOR_BATCH_SIZE = 1024
_TIE_TOLERANCE = 1e-6  # the float32 resolution of a squared distance, relative to the descriptors' squared norms

# Maps an RGB image and sets of points [N, 2], (x, y) in px, to the float32 descriptors [N, D] of each set.
type DescribeFn = Callable[[np.ndarray, Sequence[np.ndarray]], Iterator[np.ndarray]]
# Keyed by region or "anchors", then by displacement range or "all".
type DistractorTable = dict[str, dict[str, float | None]]


@dataclasses.dataclass(frozen=True)
class DistractorConfig(Config):
    """The sample sizes of the distractor count."""

    max_anchors: int = define_field(
        2000,
        "Maximum number of anchor pixels per pair whose distractors are counted.",
        minimum=1,
        maximum=10_000_000,
        flag="samples",
    )
    max_candidates: int = define_field(
        500_000,
        "Maximum number of pixels of a second image whose descriptors are computed. For a larger image, counts are"
        " extrapolated from a random sample; 15000 suits the patchbatch networks on a CPU.",
        minimum=100,
        maximum=10_000_000,
        flag="candidates",
    )


@dataclasses.dataclass(frozen=True)
class DistractorSums:
    """The distractor counts of P pairs.

    Attributes:
        values: [P, len(DISPLACEMENT_RANGES), 2 + len(REGIONS)]. The columns are the number of anchors, the number of
            pixels that they represent, and the total count of those pixels in each region.
    """

    values: np.ndarray

    def get_pair_totals(self, region: str) -> list[float]:
        """Returns each pair's total count in `region`, over all of its pixels."""
        return [float(sums[:, 2 + REGIONS.index(region)].sum()) for sums in self.values]

    def to_table(self) -> DistractorTable:
        """Computes the mean number of distractors per pixel, for each region and displacement range.

        Returns:
            `table[region][range]` is the mean count, or None if no anchor is in the range. `table["anchors"][range]` is
            the number of anchors. The range "all" covers every displacement.
        """
        sums = self.values.sum(0)
        table: DistractorTable = {key: {} for key in (*REGIONS, "anchors")}
        for range_name, range_sums in zip((*DISPLACEMENT_RANGES, "all"), (*sums, sums.sum(0)), strict=True):
            anchor_count, pixel_count, *total_counts = range_sums
            table["anchors"][range_name] = int(anchor_count)
            for region, total_count in zip(REGIONS, total_counts, strict=True):
                table[region][range_name] = float(total_count / pixel_count) if pixel_count else None
        return table


class _PairCounts(NamedTuple):
    """The distractor counts of the N anchors of one pair."""

    displacements: np.ndarray  # [N], in px
    weights: np.ndarray  # [N], the number of pixels that each anchor represents
    counts: np.ndarray  # [N, len(REGIONS)]


class _Tile(NamedTuple):
    candidate_indices: np.ndarray  # of the candidates in the tile that need a descriptor
    disc_indices: np.ndarray  # of the discs that may overlap the tile


def _compute_row_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    dots: np.ndarray = np.einsum("nd,nd->n", left, right)
    return dots


class _Anchors:
    """Anchor descriptors [N, D], with a threshold for each that turns the distance test into a matrix product.

    A candidate c is closer to anchor a than its match m is if a.c - |c|^2 / 2 > a.m - |m|^2 / 2.
    """

    def __init__(self, descriptors: np.ndarray, match_descriptors: np.ndarray) -> None:
        anchor_squares = _compute_row_dots(descriptors, descriptors)
        match_squares = _compute_row_dots(match_descriptors, match_descriptors)
        tolerances = _TIE_TOLERANCE * (anchor_squares + match_squares)
        self._descriptors = descriptors
        self._thresholds = _compute_row_dots(descriptors, match_descriptors) - (match_squares - tolerances) / 2

    def find_distractors(self, anchor_indices: np.ndarray, candidate_descriptors: np.ndarray) -> np.ndarray:
        """Marks, as bool [K, M], which of `candidate_descriptors` [M, D] are distractors of `anchor_indices` [K]."""
        scores = self._descriptors[anchor_indices] @ candidate_descriptors.T
        scores -= _compute_row_dots(candidate_descriptors, candidate_descriptors) / 2
        distractor_mask: np.ndarray = scores > self._thresholds[anchor_indices, None]
        return distractor_mask


def _split_into_batches(indices: np.ndarray) -> Iterator[np.ndarray]:
    return (indices[start : start + _ANCHOR_BATCH_SIZE] for start in range(0, len(indices), _ANCHOR_BATCH_SIZE))


def _sample_candidates(rng: np.random.Generator, size: tuple[int, ...], *, max_count: int) -> np.ndarray:
    """Samples distinct pixels of an image of `size` (H, W). Returns their (x, y) [M, 2] in raster order."""
    height, width = size
    flat_indices = np.sort(rng.choice(height * width, min(max_count, height * width), replace=False))
    y, x = np.divmod(flat_indices, width)
    return np.stack([x, y], -1)


def _group_into_tiles(candidates: np.ndarray, centers: np.ndarray, global_mask: np.ndarray) -> list[_Tile]:
    """Groups `candidates` [M, 2] by tile, and finds the discs around `centers` [K, 2] that may overlap each tile.

    A tile that no disc overlaps keeps only the candidates in `global_mask` [M].
    """
    tile_columns, tile_rows = (candidates // _TILE_SIZE).T
    tile_keys = tile_rows << 32 | tile_columns
    order = np.argsort(tile_keys, kind="stable")
    tile_starts = np.flatnonzero(np.diff(tile_keys[order])) + 1
    tiles = []
    for candidate_indices in np.split(order, tile_starts):
        corner = candidates[candidate_indices[0]] // _TILE_SIZE * _TILE_SIZE
        x, y = (centers - corner).T
        may_overlap = (np.minimum(x, y) >= -DISC_RADIUS) & (np.maximum(x, y) < _TILE_SIZE + DISC_RADIUS)
        needed_indices = candidate_indices if may_overlap.any() else candidate_indices[global_mask[candidate_indices]]
        tiles.append(_Tile(needed_indices, np.flatnonzero(may_overlap)))
    return tiles


def _count_in_discs(distractor_mask: np.ndarray, centers: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Counts the `candidates` [M, 2] in `distractor_mask` [K, M] that lie in the discs around `centers` [K, 2]."""
    disc_indices, candidate_indices = np.divmod(np.flatnonzero(distractor_mask), len(candidates))
    dx = candidates[:, 0][candidate_indices] - centers[:, 0][disc_indices]
    dy = candidates[:, 1][candidate_indices] - centers[:, 1][disc_indices]
    is_in_disc = dx * dx + dy * dy <= DISC_RADIUS**2
    return np.bincount(disc_indices[is_in_disc], minlength=len(centers))


def _count_pair_distractors(
    describe_fn: DescribeFn,
    pair: FlowPair,
    config: DistractorConfig,
    *,
    rng: np.random.Generator,
    crop_offset: np.ndarray | float,
) -> _PairCounts:
    """Counts the distractors of anchors that are sampled from the pixels with ground truth that remain visible.

    An anchor's match is the pixel nearest to the end of its ground-truth vector.
    """
    visible_mask = pair.ground_truth.compute_visible_mask()
    anchor_coords, flow = pair.ground_truth.sample_visible_pixels(rng, max_count=config.max_anchors)
    anchor_count = len(anchor_coords)
    match_coords = np.rint(anchor_coords + flow).astype(int)
    centers = np.concatenate([match_coords, anchor_coords])  # disc i belongs to anchor i % anchor_count

    candidates = _sample_candidates(rng, visible_mask.shape, max_count=config.max_candidates)
    global_indices = rng.choice(len(candidates), min(_MAX_GLOBAL_CANDIDATES, len(candidates)), replace=False)
    global_mask = np.zeros(len(candidates), bool)
    global_mask[global_indices] = True
    tiles = _group_into_tiles(candidates, centers, global_mask)

    tile_coords = [candidates[tile.candidate_indices] for tile in tiles]
    descriptor_sets2 = prefetch_items(describe_fn(pair.image2, [match_coords, *tile_coords]))
    anchor_descriptors = next(describe_fn(pair.image1, [anchor_coords]))
    match_descriptors = next(descriptor_sets2)
    anchors = _Anchors(anchor_descriptors, match_descriptors)

    disc_counts = np.zeros(len(centers))
    global_descriptor_sets = []
    for tile, coords, descriptors in zip(tiles, tile_coords, descriptor_sets2, strict=True):
        global_descriptor_sets.append(descriptors[global_mask[tile.candidate_indices]])
        for disc_indices in _split_into_batches(tile.disc_indices):
            distractor_mask = anchors.find_distractors(disc_indices % anchor_count, descriptors)
            disc_counts[disc_indices] += _count_in_discs(distractor_mask, centers[disc_indices], coords)

    global_descriptors = np.concatenate(global_descriptor_sets)
    global_fractions = np.zeros(anchor_count)
    for anchor_indices in _split_into_batches(np.arange(anchor_count)):
        distractor_mask = anchors.find_distractors(anchor_indices, global_descriptors)
        global_fractions[anchor_indices] = np.count_nonzero(distractor_mask, axis=1) / len(global_descriptors)

    match_fractions, start_fractions = disc_counts.reshape(2, anchor_count) / len(candidates)
    return _PairCounts(
        displacements=np.linalg.norm(flow - crop_offset, axis=-1),
        weights=np.full(anchor_count, visible_mask.sum() / max(anchor_count, 1)),
        counts=np.stack([match_fractions, start_fractions, global_fractions], -1) * visible_mask.size,
    )


def sum_distractors(
    describe_fn: DescribeFn,
    pairs: Iterable[FlowPair],
    config: DistractorConfig,
    *,
    crop_offsets: Sequence[np.ndarray] = (),
) -> DistractorSums:
    """Counts the distractors of each pair, by displacement range.

    Args:
        describe_fn: Computes the descriptors to evaluate.
        pairs: Image pairs with ground truth. The sample of each is seeded with its index.
        config: The sample sizes.
        crop_offsets: For cropped pairs, the component [2] of each pair's flow, in px, that is due to the crop.
    """
    pair_sums = []
    for pair_index, pair in enumerate(pairs):
        crop_offset = crop_offsets[pair_index] if crop_offsets else 0.0
        rng = np.random.default_rng(pair_index)
        displacements, weights, counts = _count_pair_distractors(
            describe_fn, pair, config, rng=rng, crop_offset=crop_offset
        )
        sums = np.zeros(_PAIR_SUMS_SHAPE)
        range_indices = np.digitize(displacements, DISPLACEMENT_EDGES[1:])
        np.add.at(sums, range_indices, np.column_stack([np.ones_like(weights), weights, counts * weights[:, None]]))
        pair_sums.append(sums)
    return DistractorSums(np.reshape(pair_sums, (-1, *_PAIR_SUMS_SHAPE)))
