"""The manifest of a records directory. It is written last, so a directory that has one is complete."""

import dataclasses
from typing import Any, Self

from tfflow.core.errors import InputError
from tfflow.datasets.pair import DISPLACEMENT_EDGES, DISPLACEMENT_RANGES
from tfflow.io import files
from tfflow.io.paths import Location, PathLike, to_tensorflow_location

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
SPLITS = ("train", "validation")


@dataclasses.dataclass(frozen=True)
class Shard:
    """One TFRecord file. Work directories store a hash of these fields in this order.

    Attributes:
        path: The file name in a manifest, and the full path in the result of `find_shards`.
        split: One of `SPLITS`.
    """

    path: str
    split: str
    pair_count: int
    triplet_count: int
    byte_count: int

    def to_json(self) -> dict[str, Any]:
        """Returns the shard's entry in manifest.json."""
        return {
            "file": self.path,
            "split": self.split,
            "pairs": self.pair_count,
            "triplets": self.triplet_count,
            "size": self.byte_count,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Builds a shard from its entry in manifest.json."""
        return cls(
            path=entry["file"],
            split=entry["split"],
            pair_count=entry["pairs"],
            triplet_count=entry["triplets"],
            byte_count=entry["size"],
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """The description of a finished conversion.

    Attributes:
        dataset: The --dataset name.
        seed: The --seed value.
        split_by: What the validation split consists of: "scene", "video", "frame", "region" or "split file".
        held_out: The validation scenes, videos, frames or region.
        shards: The shards of both splits.
        displacement_histogram: The number of triplets in each of `DISPLACEMENT_RANGES`.
        skipped: One message for each pair that was not converted.
        train_digests: `FlowPair.compute_digest` of each training pair, or None if the manifest does not list them.
        label_metadata: The model and the options that labeled the pairs, or None if they have ground truth.
    """

    dataset: str
    seed: int
    split_by: str
    held_out: list[str]
    shards: list[Shard]
    displacement_histogram: list[int]
    skipped: list[str]
    train_digests: list[str] | None = None
    label_metadata: dict[str, Any] | None = None

    def count_by_split(self) -> dict[str, dict[str, int]]:
        """Counts the "pairs" and "triplets" of each split."""
        return {
            split: {
                "pairs": sum(shard.pair_count for shard in self.shards if shard.split == split),
                "triplets": sum(shard.triplet_count for shard in self.shards if shard.split == split),
            }
            for split in SPLITS
        }

    def has_displacements_between(self, min_displacement: float, max_displacement: float) -> bool:
        """Checks whether a non-empty histogram bin overlaps [`min_displacement`, `max_displacement`), in px."""
        bins = zip(DISPLACEMENT_RANGES, self.displacement_histogram, strict=True)
        return any(count > 0 and low < max_displacement and min_displacement < high for (low, high), count in bins)

    def to_json(self) -> dict[str, Any]:
        """Returns the content of manifest.json. "counts" and "displacement_edges" are derived, and never read back."""
        content = {
            "counts": self.count_by_split(),
            "displacement_edges": DISPLACEMENT_EDGES,
            "dataset": self.dataset,
            "seed": self.seed,
            "split_by": self.split_by,
            "held_out": self.held_out,
            "shards": [shard.to_json() for shard in self.shards],
            "displacement_histogram": self.displacement_histogram,
            "skipped": self.skipped,
            "train_pairs": self.train_digests,
        }
        if self.label_metadata is None:
            return content
        return {"model_labelled": self.label_metadata, **content}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Builds a manifest from the content of manifest.json."""
        return cls(
            dataset=content["dataset"],
            seed=content["seed"],
            split_by=content["split_by"],
            held_out=content["held_out"],
            shards=[Shard.from_json(entry) for entry in content["shards"]],
            displacement_histogram=content["displacement_histogram"],
            skipped=content["skipped"],
            train_digests=content.get("train_pairs"),
            label_metadata=content.get("model_labelled"),
        )


def write_manifest(records_directory: Location, manifest: Manifest) -> None:
    """Writes manifest.json, which marks `records_directory` as complete."""
    files.write_document(records_directory / FILE_NAME, manifest.to_json(), version=FORMAT_VERSION)


def read_manifest(records_directory: PathLike) -> Manifest:
    """Reads the manifest of a `tfflow convert` output, and rejects an unfinished or corrupt one."""
    directory = to_tensorflow_location(records_directory)
    file_names = files.list_directory(directory)
    if not file_names:
        raise InputError(f"{directory}: is missing or empty")
    if FILE_NAME not in file_names:
        raise InputError(f"{directory}: has no {FILE_NAME}: not a finished `tfflow convert` output")
    content = files.read_document(directory / FILE_NAME, max_version=FORMAT_VERSION)
    try:
        return Manifest.from_json(content)
    except KeyError, TypeError:
        raise InputError(f"{directory / FILE_NAME}: is corrupt") from None


def find_shards(records_directory: PathLike, split: str) -> list[Shard]:
    """Returns the shards of `split` with full paths, after checking each file's size against the manifest."""
    if split not in SPLITS:
        raise InputError(f"split={split!r}: choose one of {', '.join(SPLITS)}")
    directory = to_tensorflow_location(records_directory)
    shards = [shard for shard in read_manifest(records_directory).shards if shard.split == split]
    for shard in shards:
        path = directory / shard.path
        if not path.exists():
            raise InputError(f"{path}: is missing, though the manifest lists it")
        byte_count = path.stat().st_size
        if byte_count != shard.byte_count:
            raise InputError(f"{path}: is truncated or changed: {byte_count:,} bytes, not {shard.byte_count:,}")
    return [dataclasses.replace(shard, path=str(directory / shard.path)) for shard in shards]
