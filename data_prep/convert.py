"""Conversion of a dataset into a directory of sharded triplet records."""

import math
import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.clips import ClipSplit
from data_prep.config import ConvertConfig
from data_prep.shards import ShardJob, ShardResult, write_shard
from data_prep.sources import list_sources
from data_prep.split import DatasetSplit, split_sources
from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.manifest import FILE_NAME as MANIFEST_FILE
from tfflow.datasets.manifest import SPLITS, Manifest, write_manifest
from tfflow.io import files
from tfflow.io.paths import Location, to_absolute, to_tensorflow_location
from tfflow.runtime.beam import map_with_beam
from tfflow.runtime.threads import THREAD_COUNT

_PAIRS_PER_SHARD = 8  # training shuffles shards, not records, so shards are small and filled in random order
_PLAN_FILE = ".tfflow-unfinished.json"  # lists the shards and options of a conversion until it finishes
_PLAN_VERSION = 1


def _plan_shards(split: DatasetSplit, rng: np.random.Generator) -> list[ShardJob]:
    jobs = []
    for split_name, sources in (("train", split.train), ("validation", split.validation)):
        shard_count = math.ceil(len(sources) / _PAIRS_PER_SHARD)
        indices_by_shard = np.array_split(rng.permutation(len(sources)), shard_count)
        for shard_index, source_indices in enumerate(indices_by_shard):
            file_name = f"{split_name}-{shard_index:05d}-of-{shard_count:05d}.tfrecord"
            shard_sources = [sources[index] for index in source_indices]
            jobs.append(ShardJob(file_name=file_name, split=split_name, sources=shard_sources))
    return jobs


def _is_same_plan(plan: dict[str, Any], previous_plan: dict[str, Any]) -> bool:
    """Compares the entries that `previous_plan` has. An option that its configuration omits has the default value."""
    if "configuration" in previous_plan:
        previous_plan = previous_plan | {"configuration": ConvertConfig().to_flags() | previous_plan["configuration"]}
    return plan | previous_plan == plan


def prepare_output_directory(directory: Location, shard_names: list[str], configuration: dict[str, object]) -> None:
    """Deletes the shards of an interrupted conversion, rejects any other content, and writes the plan file.

    A bucket has no locks, so that conversion may still be running. Nothing is deleted there, and only the same
    `configuration`, which writes the same bytes, is accepted.
    """
    file_names = files.list_visible_names(directory)
    if MANIFEST_FILE in file_names:
        raise InputError(f"{directory}: already contains finished records; delete it or choose another --output")
    plan_path = directory / _PLAN_FILE
    previous_plan = files.read_document(plan_path, max_version=_PLAN_VERSION) if plan_path.exists() else {}
    unrelated_names = set(file_names) - set(previous_plan.get("shards", []))
    if unrelated_names:
        raise InputError(f"{directory}: contains other files, such as {min(unrelated_names)}; choose an empty --output")

    plan = {"shards": shard_names, "configuration": configuration}
    if isinstance(directory, Path):
        with files.translate_os_errors(directory, "written"):
            for file_name in file_names:
                (directory / file_name).unlink(missing_ok=True)
    elif not _is_same_plan(plan, previous_plan):
        raise InputError(
            f"{directory}: contains a different conversion, which may still be running; delete it or choose another"
            " --output"
        )
    files.write_document(plan_path, plan, version=_PLAN_VERSION)


def finish_conversion(
    directory: Location,
    results: list[ShardResult],
    *,
    dataset: str,
    root: str | None,
    seed: int,
    split: DatasetSplit | ClipSplit,
    skipped: list[str],
    label_metadata: dict[str, Any] | None = None,
) -> Manifest:
    """Writes the manifest of `results` and deletes the plan file, unless a split has no pair.

    The manifest lists `skipped` before the pairs that `results` skipped. See `Manifest` for `label_metadata`.
    """
    unusable_messages = sorted(message for result in results for message in result.skipped)
    for split_name in SPLITS:
        if not any(result.shard.pair_count for result in results if result.shard.split == split_name):
            cause = (unusable_messages or skipped)[0]
            raise InputError(f"{root or dataset}: no usable pair is left for the {split_name} split; {cause}")
    train_results = [result for result in results if result.shard.split == "train"]
    manifest = Manifest(
        dataset=dataset,
        seed=seed,
        split_by=split.split_by,
        held_out=split.held_out,
        shards=[result.shard for result in results],
        displacement_histogram=np.sum([result.displacement_histogram for result in results], axis=0).tolist(),
        skipped=skipped + unusable_messages,
        train_digests=[digest for result in train_results for digest in result.digests],
        label_metadata=label_metadata,
    )
    write_manifest(directory, manifest)
    (directory / _PLAN_FILE).unlink(missing_ok=True)
    return manifest


def _write_shards_with_threads(directory: Location, jobs: list[ShardJob], config: ConvertConfig) -> list[ShardResult]:
    sources = [source for job in jobs for source in job.sources]
    stop_event = threading.Event()
    with (
        track_progress(sources, label="convert", total=len(sources)) as progress_bar,
        ThreadPoolExecutor(max_workers=THREAD_COUNT) as executor,
    ):

        def update_progress() -> None:
            if stop_event.is_set():
                raise CancelledError
            progress_bar.update()

        def run_job(job: ShardJob) -> ShardResult:
            return write_shard(directory, job, config, progress_callback=update_progress)

        try:
            return list(executor.map(run_job, jobs))
        finally:
            stop_event.set()  # after an error or an interrupt, the running jobs stop at their next pair


def _write_shards_with_beam(
    directory: Location, jobs: list[ShardJob], config: ConvertConfig, *, beam_options: str
) -> list[ShardResult]:
    def run_job(job: ShardJob) -> dict[str, Any]:
        return write_shard(directory, job, config).to_json()

    results = map_with_beam(run_job, jobs, beam_options=beam_options, output_directory=directory)
    return [ShardResult.from_json(result) for result in results]


def convert_dataset(
    dataset: str, root: str | None, output_directory: str, config: ConvertConfig, beam_options: str | None = None
) -> Manifest:
    """Converts the usable pairs of a dataset into records, and lists the other pairs in the manifest.

    Args:
        dataset: The --dataset name.
        root: The dataset's location, or None for synthetic scenes.
        output_directory: A local path or a URL. It must be new, empty or the output of an interrupted conversion.
        config: The options of generation, sampling and splitting.
        beam_options: Pipeline options to run on Apache Beam, or None to use threads. Both write the same bytes.

    Returns:
        The manifest that was written.
    """
    directory = to_tensorflow_location(output_directory)
    source_root = root
    if root and beam_options is not None:
        source_root = os.path.abspath(root)  # a worker may have another working directory
    sources, incomplete_messages = list_sources(dataset, source_root, config)
    rng = np.random.default_rng(config.seed)
    split = split_sources(sources, rng, validation_fraction=config.validation_fraction)
    jobs = _plan_shards(split, rng)

    with files.lock_directory(directory):
        configuration = {"dataset": dataset, "root": root, **config.to_flags()}
        prepare_output_directory(directory, [job.file_name for job in jobs], configuration)
        if beam_options is None:
            results = _write_shards_with_threads(directory, jobs, config)
        else:
            results = _write_shards_with_beam(to_absolute(directory), jobs, config, beam_options=beam_options)
        return finish_conversion(
            directory, results, dataset=dataset, root=root, seed=config.seed, split=split, skipped=incomplete_messages
        )
