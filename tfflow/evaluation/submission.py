"""Writes flow for a benchmark's test set, in the layout that its server accepts."""

import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets import layouts
from tfflow.datasets.catalog import KITTI_CAMERAS
from tfflow.io.files import check_outputs, write_atomically
from tfflow.io.flow_files import KITTI_RANGE, write_flow
from tfflow.io.frames import Frame, to_frame_pair
from tfflow.runtime.threads import prefetch_items


class _KittiArchive(NamedTuple):
    name_prefix: str  # the directory inside the zip file
    pair_count: int


_KITTI_ARCHIVES = {
    "kitti2012": _KittiArchive(name_prefix="", pair_count=195),
    "kitti2015": _KittiArchive(name_prefix="flow/", pair_count=200),
}
BENCHMARKS = (*_KITTI_ARCHIVES, "sintel")

# The two image paths of each pair, by the relative path of its flow file.
type SubmissionPairs = dict[str, tuple[Path, Path]]
# Maps two frames to their float32 flow [H, W, 2], in px.
type FlowFn = Callable[[Frame, Frame], np.ndarray]


def _plan_kitti_submission(dataset: str, root: Path, output_path: Path) -> SubmissionPairs:
    archive = _KITTI_ARCHIVES[dataset]
    pairs = layouts.list_kitti_test_pairs(root, KITTI_CAMERAS[dataset], pair_count=archive.pair_count)
    if output_path.suffix.lower() != ".zip":
        raise InputError(f"{output_path}: a KITTI submission is a zip file, so its name must end in .zip")
    check_outputs([output_path])
    return {archive.name_prefix + name: image_paths for name, image_paths in pairs.items()}


def _plan_sintel_submission(root: Path, output_path: Path) -> SubmissionPairs:
    pairs = layouts.list_sintel_test_pairs(root)
    if not pairs:
        raise InputError(f"{root}: expected test/{{clean,final}}/SCENE/frame_NNNN.png")
    if output_path.exists() and (output_path.is_file() or any(output_path.iterdir())):
        raise InputError(f"{output_path}: already exists; a Sintel submission needs a new or empty directory")
    return pairs


def plan_submission(dataset: str, root: Path, output_path: Path) -> SubmissionPairs:
    """Lists the test pairs of `dataset` under `root`.

    Raises:
        InputError: If `output_path` is unusable, or if any frame is missing, because the servers require all pairs.
    """
    if dataset in _KITTI_ARCHIVES:
        pairs = _plan_kitti_submission(dataset, root, output_path)
    else:
        pairs = _plan_sintel_submission(root, output_path)
    missing_paths = {path for image_paths in pairs.values() for path in image_paths if not path.is_file()}
    if missing_paths:
        raise InputError(f"{root}: lacks {len(missing_paths)} test frame(s), such as {min(missing_paths)}")
    return pairs


def _write_flow_files(directory: Path, pairs: SubmissionPairs, flow_fn: FlowFn) -> int:
    clipped_count = 0
    named_frames = prefetch_items((name, to_frame_pair(*image_paths)) for name, image_paths in pairs.items())
    for name, (frame1, frame2) in track_progress(named_frames, label="submit", total=len(pairs)):
        flow = flow_fn(frame1, frame2)
        stored_flow = np.clip(flow, *KITTI_RANGE) if name.endswith(".png") else flow
        clipped_count += int((stored_flow != flow).any(axis=-1).sum())
        write_flow(directory / name, stored_flow)
    return clipped_count


def write_submission(dataset: str, pairs: SubmissionPairs, flow_fn: FlowFn, output_path: Path) -> int:
    """Writes KITTI's zip file or Sintel's directory, atomically.

    Returns:
        The number of vectors that were clipped to the range of KITTI's format.
    """
    with (
        write_atomically(output_path) as temporary_path,
        tempfile.TemporaryDirectory(prefix=".partial-", dir=temporary_path.parent) as scratch_directory,
    ):
        flow_directory = Path(scratch_directory, "results")
        clipped_count = _write_flow_files(flow_directory, pairs, flow_fn)
        if dataset in _KITTI_ARCHIVES:
            with zipfile.ZipFile(temporary_path, "w") as archive:
                for name in pairs:
                    archive.write(flow_directory / name, name)
        else:
            flow_directory.rename(temporary_path)
    return clipped_count
