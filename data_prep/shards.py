"""The writer of one shard. Its bytes depend only on its job and config, so shards can be written in any order."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from data_prep.config import ConvertConfig
from data_prep.triplets import sample_triplets
from tfflow.core.errors import InputError
from tfflow.datasets import records
from tfflow.datasets.manifest import Shard
from tfflow.datasets.pair import DISPLACEMENT_EDGES, FlowPair, PairSource
from tfflow.io import files
from tfflow.io.paths import Location, translate_tensorflow_errors

_MIN_IMAGE_SIDE = 32  # px: the smallest input of the networks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardJob:
    """The pairs to write to one shard."""

    file_name: str
    split: str
    sources: list[PairSource]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardResult:
    """One shard's contribution to the manifest.

    Attributes:
        shard: The shard's entry.
        displacement_histogram: The number of triplets in each displacement range.
        skipped: One message for each pair that was not written.
        digests: The digest of each pair that was written.
    """

    shard: Shard
    displacement_histogram: list[int]
    skipped: list[str]
    digests: list[str]

    def to_json(self) -> dict[str, Any]:
        """Returns the result as plain values, which a Beam worker can send back."""
        return vars(self) | {"shard": self.shard.to_json()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Inverts `to_json`."""
        return cls(
            shard=Shard.from_json(content["shard"]),
            displacement_histogram=content["displacement_histogram"],
            skipped=content["skipped"],
            digests=content["digests"],
        )


def _check_images(pair: FlowPair) -> None:
    if min(pair.image1.shape[:2]) < _MIN_IMAGE_SIDE:
        raise InputError(f"its images are under {_MIN_IMAGE_SIDE} px on a side")
    if "f" in (pair.image1.dtype.kind, pair.image2.dtype.kind):
        raise InputError("its images have float pixels; records store 8 or 16 bits")


def _convert_pair(source: PairSource, config: ConvertConfig) -> tuple[bytes, np.ndarray, str]:
    """Returns the serialized record of a pair, its triplet count in each displacement range, and its digest."""
    pair = source.load_pair()
    _check_images(pair)
    name_hash = zlib.crc32(source.name.encode(errors="replace"))
    rng = np.random.default_rng([config.seed, name_hash])
    triplets = sample_triplets(rng, pair.ground_truth, count=config.triplets_per_pair)
    if len(triplets) == 0:
        raise InputError("no pixel with ground truth stays visible")
    displacements = np.linalg.norm(triplets[:, 1] - triplets[:, 0], axis=-1)
    histogram, _ = np.histogram(displacements, bins=(*DISPLACEMENT_EDGES, np.inf))
    return records.serialize_record(source.name, pair, triplets), histogram, pair.compute_digest()


def write_shard(
    directory: Location, job: ShardJob, config: ConvertConfig, *, progress_callback: Callable[[], object] = lambda: None
) -> ShardResult:
    """Writes the usable pairs of `job` atomically, and calls `progress_callback` after each pair, usable or not."""
    path = directory / job.file_name
    histogram = np.zeros(len(DISPLACEMENT_EDGES), np.int64)
    skipped = []
    digests = []
    with (
        files.write_atomically(path) as temporary_path,
        translate_tensorflow_errors(),
        tf.io.TFRecordWriter(str(temporary_path)) as writer,
    ):
        for source in job.sources:
            try:
                serialized_record, pair_histogram, digest = _convert_pair(source, config)
            except InputError as error:
                skipped.append(f"{source.name}: {error}")
            else:
                writer.write(serialized_record)
                digests.append(digest)
                histogram += pair_histogram
            progress_callback()
    shard = Shard(
        path=job.file_name,
        split=job.split,
        pair_count=len(digests),
        triplet_count=int(histogram.sum()),
        byte_count=path.stat().st_size,
    )
    return ShardResult(shard=shard, displacement_histogram=histogram.tolist(), skipped=skipped, digests=digests)
