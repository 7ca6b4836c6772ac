"""The layout of a work directory, and its files run.json and trained_on.json. This module needs no TensorFlow."""

import dataclasses
import hashlib
import math
from typing import Any

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.datasets.manifest import read_manifest
from tfflow.io import files
from tfflow.io.paths import Location
from tfflow.models.weight_files import DESCRIPTORS_FILE
from tfflow.training.config import FINE_TUNING_DEFAULTS, SYNTHETIC_DATA, TrainConfig, check_registered

FORMAT_VERSION = 1
RUN_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.npz"
LOG_DIRECTORY = "logs"
BEST_DIRECTORY = "best"
_TRAINING_PAIRS_FILE = "trained_on.json"
_FINGERPRINT_LENGTH = 12  # hexadecimal digits

# The content of run.json: the `TrainConfig` by flag name, "data" (fingerprints), "init", "pairs_asked" (the value of
# --pairs_per_step before rounding), "refiner" (the decoder used in validation) and "diverged".
type RunMetadata = dict[str, Any]


def _compute_data_fingerprint(records_directory: str) -> str:
    """Identifies records by their manifest and not their path, so that they can be moved during a run."""
    manifest = read_manifest(records_directory)
    key = migrations.format_manifest_key(manifest.seed, [dataclasses.astuple(shard) for shard in manifest.shards])
    return f"{manifest.dataset}:{hashlib.sha256(key.encode()).hexdigest()[:_FINGERPRINT_LENGTH]}"


def _read_run_metadata(work_directory: Location) -> RunMetadata | None:
    """Reads run.json, with defaults for the flags that it lacks. Returns None if no run has saved any weights."""
    file_names = files.list_visible_names(work_directory)
    if not file_names:
        return None
    if RUN_FILE not in file_names:
        raise InputError(f"{work_directory}: holds other files, such as {file_names[0]}; choose an empty --workdir")
    if DESCRIPTORS_FILE in file_names and CHECKPOINT_FILE not in file_names:
        raise InputError(
            f"{work_directory}: holds trained weights but no {CHECKPOINT_FILE} to resume from; use them with --model,"
            f" or fine-tune them with --init={work_directory} and a new --workdir"
        )
    metadata = TrainConfig().to_flags() | files.read_document(work_directory / RUN_FILE, max_version=FORMAT_VERSION)
    has_weights = CHECKPOINT_FILE in file_names or BEST_DIRECTORY in file_names
    return metadata if has_weights else None


def read_resumed_flags(work_directory: Location) -> dict[str, Any]:
    """Reads the stored values of the flags that have fine-tuning defaults, or nothing if the run is new.

    They take the place of those defaults, so that a run resumes with its command whichever release started it.
    """
    stored = _read_run_metadata(work_directory)
    return {flag: stored[flag] for flag in FINE_TUNING_DEFAULTS} if stored else {}


def _is_compatible_value(flag: str, value: Any, stored: RunMetadata) -> bool:
    """Returns whether the run described by `stored` may be resumed with this `value` of `flag`."""
    if flag == "epochs":
        return bool(value >= stored[flag])
    if flag == "learning_rate" and stored.get("diverged"):
        return bool(value <= stored[flag])
    if flag == "pairs_per_step":
        # Without "pairs_asked", the stored value may have been rounded up from any smaller one.
        return value in (stored[flag], stored.get("pairs_asked", min(value, stored[flag])))
    return bool(value == stored.get(flag))


def _check_resumable(work_directory: Location, stored: RunMetadata, requested: RunMetadata) -> None:
    try:
        check_registered(loss=stored["loss"], strategy=stored["strategy"])
    except InputError as error:
        raise InputError(f"{work_directory}: was started with {error}") from None
    changes = [
        f"--{flag}={stored.get(flag)}, not {value}"
        for flag, value in requested.items()
        if not _is_compatible_value(flag, value, stored)
    ]
    if changes:
        raise InputError(
            f"{work_directory}: was started with {'; '.join(changes)}. Use a new --workdir, with --init to fine-tune"
        )


def resolve_run_metadata(
    work_directory: Location,
    config: TrainConfig,
    *,
    records_directories: list[str],
    uses_scenes: bool,
    init: str | None,
    replica_count: int,
) -> RunMetadata:
    """Returns the metadata of the run that starts or resumes in `work_directory`, without writing it.

    Args:
        work_directory: The value of `--workdir`.
        config: The requested options.
        records_directories: The directories of `--data`.
        uses_scenes: Whether `--data` also selects generated scenes.
        init: The value of `--init`.
        replica_count: The number of devices. A new run rounds `--pairs_per_step` up to a multiple of it.

    Raises:
        InputError: If the directory holds other files, or a run that these arguments cannot resume.
    """
    fingerprints = [_compute_data_fingerprint(directory) for directory in records_directories]
    if uses_scenes:
        fingerprints.append(SYNTHETIC_DATA)
    requested = config.to_flags() | {
        "data": ",".join(fingerprints),
        "init": init and init.rstrip("/"),
    }
    stored = _read_run_metadata(work_directory)
    if stored is None:
        pairs_per_step = math.ceil(config.pairs_per_step / replica_count) * replica_count
        return requested | {"pairs_asked": config.pairs_per_step, "pairs_per_step": pairs_per_step}
    _check_resumable(work_directory, stored, requested)
    pairs_per_step = stored["pairs_per_step"]
    if pairs_per_step % replica_count:
        raise InputError(
            f"{work_directory}: its --pairs_per_step={pairs_per_step} cannot be split evenly among {replica_count}"
            " devices"
        )
    return stored | requested | {"pairs_per_step": pairs_per_step, "diverged": False}


def write_run_metadata(work_directory: Location, metadata: RunMetadata) -> None:
    """Writes run.json atomically."""
    files.write_document(work_directory / RUN_FILE, metadata, version=FORMAT_VERSION)


def read_training_pairs(model_directory: Location) -> set[str] | None:
    """Reads the digests of the pairs that a model was trained on, so that evaluation can report them separately.

    Args:
        model_directory: A work directory or its `best/`.

    Returns:
        The digests, or None if they are unknown, as for work directories and records of release 0.3.0.
    """
    path = model_directory / _TRAINING_PAIRS_FILE
    if model_directory.name == BEST_DIRECTORY and not path.exists():
        path = model_directory.parent / _TRAINING_PAIRS_FILE
    if not path.exists():
        return None
    digests = files.read_document(path, max_version=FORMAT_VERSION).get("pairs")
    return None if digests is None else set(digests)


def write_training_pairs(
    work_directory: Location, *, records_directories: list[str], init_directory: Location | None
) -> None:
    """Writes the digests of the training pairs of the records and of `init_directory`, or None if any are unknown."""
    digest_groups: list[list[str] | set[str] | None] = [
        read_manifest(directory).train_digests for directory in records_directories
    ]
    if init_directory:
        digest_groups.append(read_training_pairs(init_directory))
    known_groups = [group for group in digest_groups if group is not None]
    digests = sorted(set().union(*known_groups)) if len(known_groups) == len(digest_groups) else None
    files.write_document(work_directory / _TRAINING_PAIRS_FILE, {"pairs": digests}, version=FORMAT_VERSION)
