"""The split of a dataset into training and validation pairs."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import numpy as np

from tfflow.core.errors import InputError
from tfflow.datasets.pair import FlowPair, PairSource


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetSplit:
    """The pairs of each split. `split_by` and `held_out` are as in `Manifest`."""

    split_by: str
    held_out: list[str]
    train: list[PairSource]
    validation: list[PairSource]


def _split_by_assignment(sources: list[PairSource]) -> DatasetSplit:
    train = [source for source in sources if source.split != "validation"]
    validation = [source for source in sources if source.split == "validation"]
    if not train:
        raise InputError("the split file assigns every pair under --root to validation, so none is left to train on")
    held_out = sorted({source.scene for source in validation})
    return DatasetSplit(split_by="split file", held_out=held_out, train=train, validation=validation)


def _split_by_key(
    sources: list[PairSource],
    keys: list[str],
    *,
    get_key: Callable[[PairSource], str],
    split_by: str,
    validation_fraction: float,
) -> DatasetSplit:
    """Holds out the pairs of the last `validation_fraction` of `keys`, leaving at least one key in each split."""
    held_out_count = min(max(1, round(validation_fraction * len(keys))), len(keys) - 1)
    held_out = set(keys[-held_out_count:])
    return DatasetSplit(
        split_by=split_by,
        held_out=sorted(held_out),
        train=[source for source in sources if get_key(source) not in held_out],
        validation=[source for source in sources if get_key(source) in held_out],
    )


def _load_region(source: PairSource, *, validation_fraction: float, is_validation: bool) -> FlowPair:
    """Loads a pair with ground truth only in the rightmost `validation_fraction` of columns, or only in the others."""
    pair = source.load_pair()
    width = pair.image1.shape[1]
    validation_columns = np.arange(width) >= min(width * (1 - validation_fraction), width - 1)
    column_mask = validation_columns if is_validation else ~validation_columns
    flow = pair.ground_truth.flow * column_mask[:, None]
    valid = pair.ground_truth.valid & column_mask
    return dataclasses.replace(pair, ground_truth=dataclasses.replace(pair.ground_truth, flow=flow, valid=valid))


def _split_by_region(sources: list[PairSource], *, validation_fraction: float) -> DatasetSplit:
    def restrict_source(source: PairSource, *, is_validation: bool) -> PairSource:
        load_pair = functools.partial(
            _load_region, source, validation_fraction=validation_fraction, is_validation=is_validation
        )
        return dataclasses.replace(source, load_pair=load_pair)

    return DatasetSplit(
        split_by="region",
        held_out=[f"the right {validation_fraction:.0%} of the first frame"],
        train=[restrict_source(source, is_validation=False) for source in sources],
        validation=[restrict_source(source, is_validation=True) for source in sources],
    )


def split_sources(sources: list[PairSource], rng: np.random.Generator, *, validation_fraction: float) -> DatasetSplit:
    """Holds out the dataset's official validation pairs, if it has any.

    Otherwise holds out `validation_fraction` of the scenes, at random. A single scene is split into its first and last
    frames, and a single pair into its left and right columns.
    """
    if any(source.split == "validation" for source in sources):
        return _split_by_assignment(sources)

    split_by_key = functools.partial(_split_by_key, sources, validation_fraction=validation_fraction)
    scenes = sorted({source.scene for source in sources})
    if len(scenes) > 1:
        return split_by_key(rng.permutation(scenes).tolist(), get_key=operator.attrgetter("scene"), split_by="scene")
    frame_ids = sorted({source.frame_id for source in sources})
    if len(frame_ids) > 1:
        return split_by_key(frame_ids, get_key=operator.attrgetter("frame_id"), split_by="frame")
    return _split_by_region(sources, validation_fraction=validation_fraction)
