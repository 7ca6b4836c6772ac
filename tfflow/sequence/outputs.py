"""The output files of a sequence run, and their visualization.

Each output directory has a metadata file with the provenance of its results, so that a run never overwrites the results
of another input or configuration, and never mixes with them.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.evaluation.flow_colors import colorize, compute_color_scale
from tfflow.evaluation.vectors import GridConfig
from tfflow.inference.result import Result
from tfflow.io import files, images
from tfflow.io.flow_files import read_flow
from tfflow.io.frame_sequence import FrameSequence
from tfflow.io.frames import Frame, SelectionConfig
from tfflow.io.result_files import (
    StorageConfig,
    get_denseflow_names,
    is_complete_file,
    read_denseflow,
    write_denseflow,
)
from tfflow.io.sources import LiveSource
from tfflow.io.video.writer import has_video_suffix, write_video
from tfflow.runtime.threads import prefetch_items
from tfflow.sequence.config import SequenceConfig
from tfflow.sequence.pair_outputs import QUIVER_FIELD, write_pair_outputs
from tfflow.sequence.statistics import STATISTICS_FILE

FORMAT_VERSION = 2
VISUALIZATION_FIELD = "picture"  # as stored in the metadata

_PRESET_REVISION = 1  # Increase it when a preset is redefined, and rename the former definition in `migrations`.
_METADATA_FILE = ".tfflow.json"
_SEQUENCE_FINGERPRINT_KEY = "footage"
_FILE_FINGERPRINTS_KEY = "pictures"
_LIVE_FINGERPRINT = "live"
_FLOW_FIELDS = ("flow", "backward")
_SCALE_PERCENTILE = 90  # of the per-pair scales, so that a few fast pairs do not desaturate the others


@dataclasses.dataclass(frozen=True)
class SequenceOutputs:
    """The output directories of one sequence. A pair's index is the index of its first frame.

    Attributes:
        sequence: The input frames.
        directories: The directory of each field, which is an attribute of `Result`, `QUIVER_FIELD` or
            `VISUALIZATION_FIELD`.
        selection: Which pairs are computed, and at which size.
        storage: The format of the flow files.
        grid: The grid and the units of vector files and quiver plots.
    """

    sequence: FrameSequence | LiveSource
    directories: dict[str, Path]
    selection: SelectionConfig
    storage: StorageConfig
    grid: GridConfig

    @classmethod
    def from_config(
        cls, sequence: FrameSequence | LiveSource, config: SequenceConfig, *, include_visualization: bool = False
    ) -> SequenceOutputs:
        """Collects the output directories of `config`, and optionally that of its visualization, if it has one."""
        directories = dict(config.output_directories)
        visualization_path = config.visualization_path
        if include_visualization and visualization_path and not has_video_suffix(visualization_path):
            directories[VISUALIZATION_FIELD] = visualization_path
        return cls(sequence, directories, config.selection, config.storage, config.grid)

    def _get_suffix(self, field: str) -> str:
        return f".{self.storage.format}" if field in _FLOW_FIELDS else ".png"

    def _uses_denseflow(self, field: str) -> bool:
        return self._get_suffix(field) == ".jpg"

    def _get_field_metadata(self, field: str) -> dict[str, Any]:
        """Returns the metadata that differs between directories. Only results on the grid depend on its options."""
        uses_grid = field == QUIVER_FIELD or (field == "flow" and self.storage.is_vector_format)
        return {"field": field, **(self.grid.to_flags() if uses_grid else {})}

    def get_paths(self, field: str, index: int) -> list[Path]:
        """Returns the file of pair `index`, or denseflow's two files, which are numbered by pair and not by frame."""
        directory = self.directories[field]
        if self._uses_denseflow(field):
            pair_number = self.selection.get_start_indices().index(index)
            return [directory / name for name in get_denseflow_names(pair_number, gap=self.selection.gap)]
        return [directory / (self.sequence.get_output_stem(index) + self._get_suffix(field))]

    def has_pair(self, index: int) -> bool:
        """Checks whether every file of pair `index` exists and is complete."""
        return all(is_complete_file(path) for field in self.directories for path in self.get_paths(field, index))

    def compute_deferred_fields(self, result: Result) -> None:
        """Computes `result.backward` if it is written. Call it in the estimator's thread, which has the encodings."""
        if "backward" in self.directories:
            _ = result.backward

    def write_pair(self, index: int, frame1: Frame, result: Result) -> int:
        """Writes the files of pair `index`, except its visualization. Returns the number of clipped vectors."""
        clipped_vector_count = 0
        paths_by_field = {}
        for field in self.directories:
            paths = self.get_paths(field, index)
            if self._uses_denseflow(field):
                clipped_vector_count += write_denseflow(paths, getattr(result, field), bound=self.storage.bound)
            elif field != VISUALIZATION_FIELD:
                paths_by_field[field] = paths[0]
        write_pair_outputs(paths_by_field, frame1, result, self.grid, frame_gap=self.selection.gap)
        return clipped_vector_count

    def read_flow(self, index: int) -> np.ndarray:
        """Reads the flow of pair `index`: float32 [H, W, 2], in px."""
        paths = self.get_paths("flow", index)
        if self._uses_denseflow("flow"):
            return read_denseflow(paths, bound=self.storage.bound)
        flow, _ = read_flow(paths[0])
        return flow

    def _check_distinct_directories(self) -> None:
        contents_by_directory = {}
        if isinstance(self.sequence, FrameSequence):
            input_path = self.sequence.path
            if not input_path.exists():  # it is a file name pattern
                input_path = input_path.parent
            contents_by_directory[input_path.resolve()] = "the frames"
        for field, directory in self.directories.items():
            contents = contents_by_directory.setdefault(directory.resolve(), field)
            if contents != field:
                raise InputError(f"{directory}: is already used for {contents}; give {field} a separate directory")

    def _find_unchanged_outputs(
        self, field: str, stored_metadata: dict[str, Any], metadata: dict[str, Any]
    ) -> set[str]:
        """Finds the output file names of the pairs whose two image files have unchanged fingerprints."""
        stored_fingerprints = stored_metadata.get(_FILE_FINGERPRINTS_KEY, [])
        fingerprints = metadata[_FILE_FINGERPRINTS_KEY]
        is_unchanged = [stored == current for stored, current in zip(stored_fingerprints, fingerprints, strict=False)]
        names: set[str] = set()
        for index in self.selection.get_start_indices(len(is_unchanged)):
            if is_unchanged[index] and is_unchanged[index + self.selection.gap]:
                names.update(path.name for path in self.get_paths(field, index))
        return names

    def _check_provenance(self, field: str, metadata: dict[str, Any]) -> None:
        """Rejects a directory with results that a run with this `metadata` would not write.

        An image file that no stored result depends on may have changed, so a corrupt frame can be repaired or removed.
        If the directory has no results, its stale statistics are deleted.
        """
        directory = self.directories[field]
        suffixes = [self._get_suffix(field)]
        stored_metadata: dict[str, Any] = {}
        if (directory / _METADATA_FILE).exists():
            stored_metadata = files.read_document(directory / _METADATA_FILE, max_version=FORMAT_VERSION)
        if stored_metadata:
            stored_metadata = migrations.migrate_sequence_metadata(stored_metadata)
            suffixes.append(f".{stored_metadata['format']}")
        result_names = [name for name in files.list_visible_names(directory) if name.endswith(tuple(suffixes))]
        if not result_names:
            (directory / STATISTICS_FILE).unlink(missing_ok=True)
            return
        if not stored_metadata:
            raise InputError(f"{directory}: contains other files, such as {result_names[0]}; choose another directory")
        if _LIVE_FINGERPRINT in (metadata[_SEQUENCE_FINGERPRINT_KEY], stored_metadata.get(_SEQUENCE_FINGERPRINT_KEY)):
            raise InputError(
                f"{directory}: contains the results of an earlier run, and a live source cannot resume; delete it or"
                " choose another directory"
            )

        if stored_metadata.get(_SEQUENCE_FINGERPRINT_KEY) != metadata[_SEQUENCE_FINGERPRINT_KEY]:
            _check_stale_results(
                directory,
                result_names,
                valid_names=self._find_unchanged_outputs(field, stored_metadata, metadata),
                gap=self.selection.gap,
            )
        # A run may continue with another --stop.
        ignored_keys = (_SEQUENCE_FINGERPRINT_KEY, _FILE_FINGERPRINTS_KEY, "stop")
        for key, value in metadata.items():
            if key not in ignored_keys and stored_metadata.get(key) != value:
                remedy = f"resume with --preset={stored_metadata.get(key)}, " if key == "preset" else ""
                raise _make_mismatch_error(directory, key, remedy=remedy)

    def _migrate_denseflow_names(self, directory: Path) -> None:
        for name in files.list_visible_names(directory):
            migrated_name = migrations.migrate_denseflow_name(name, gap=self.selection.gap)
            if migrated_name != name:
                with files.translate_os_errors(directory / name, "renamed"):
                    (directory / name).replace(directory / migrated_name)

    @contextlib.contextmanager
    def lock_directories(self, provenance: dict[str, str | None]) -> Iterator[None]:
        """Locks the directories, checks the provenance of their results, and writes their metadata.

        Args:
            provenance: The result of `SequenceConfig.get_provenance`.

        Raises:
            InputError: If a directory is locked, is used twice, or has results of another input or configuration.
        """
        self._check_distinct_directories()
        fingerprint = _LIVE_FINGERPRINT
        file_fingerprints = []
        if isinstance(self.sequence, FrameSequence):
            fingerprint = self.sequence.compute_fingerprint()
            file_fingerprints = self.sequence.compute_file_fingerprints()
        metadata = {
            **provenance,
            **self.selection.to_flags(),
            **self.storage.to_flags(),
            _SEQUENCE_FINGERPRINT_KEY: fingerprint,
            _FILE_FINGERPRINTS_KEY: file_fingerprints,
        }
        with contextlib.ExitStack() as locks:
            for field, directory in self.directories.items():
                locks.enter_context(files.lock_directory(directory))
                self._check_provenance(field, metadata | self._get_field_metadata(field))
            for field, directory in self.directories.items():
                if self._uses_denseflow(field):
                    self._migrate_denseflow_names(directory)
                field_metadata = metadata | self._get_field_metadata(field) | {"preset_revision": _PRESET_REVISION}
                files.write_document(directory / _METADATA_FILE, field_metadata, version=FORMAT_VERSION)
                if isinstance(self.sequence, LiveSource):  # It is opened later, and may prove unreachable.
                    locks.callback(_remove_unused_metadata, directory)
            yield


def _remove_unused_metadata(directory: Path) -> None:
    with files.translate_os_errors(directory, "written"):
        if all(path.name.startswith(".") for path in directory.iterdir()):
            (directory / _METADATA_FILE).unlink(missing_ok=True)


def _make_mismatch_error(directory: Path, setting: str, *, remedy: str = "") -> InputError:
    return InputError(
        f"{directory}: contains results that differ in {setting}; {remedy}delete it or choose another directory"
    )


def _check_stale_results(directory: Path, result_names: list[str], *, valid_names: set[str], gap: int) -> None:
    """Rejects the results of a changed input sequence, unless all `result_names` are among the `valid_names`."""
    if not valid_names:
        raise _make_mismatch_error(directory, "input frames")
    stale_names = [name for name in result_names if migrations.migrate_denseflow_name(name, gap=gap) not in valid_names]
    if stale_names:
        raise InputError(
            f"{directory}: the input frames have changed since {len(stale_names)} of its results were written, from"
            f" {stale_names[0]} to {stale_names[-1]}; delete those or choose another directory"
        )


def _read_flows(outputs: SequenceOutputs, pair_indices: list[int], *, label: str) -> Iterable[np.ndarray]:
    flows = prefetch_items(map(outputs.read_flow, pair_indices))
    return track_progress(flows, label=label, total=len(pair_indices))


def _fill_missing_frames(numbered_images: Iterable[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
    """Inserts black, the color of unknown flow, for each missing number, so that the video keeps its timing."""
    next_number = 0
    for number, image in numbered_images:
        yield from itertools.repeat(np.zeros_like(image), number - next_number)
        yield image
        next_number = number + 1


def write_visualization(outputs: SequenceOutputs, pair_indices: list[int], path: Path, *, scale: float | None) -> None:
    """Renders stored flow files in color, with one scale for all of them.

    Args:
        outputs: The directories with the flow files.
        pair_indices: The pairs to render, in ascending order.
        path: A video file, or the directory of `VISUALIZATION_FIELD` in `outputs`.
        scale: The magnitude in px that gets full saturation, or None to derive it from the flow.
    """
    if scale is None:
        flows = _read_flows(outputs, pair_indices, label="scale")
        pair_scales = [float(compute_color_scale(flow.reshape(-1, 2))) for flow in flows]
        scale = float(np.percentile(pair_scales, _SCALE_PERCENTILE))
    visualizations = (colorize(flow, scale) for flow in _read_flows(outputs, pair_indices, label="visualization"))
    if has_video_suffix(path):
        pair_numbers = map(outputs.selection.get_start_indices().index, pair_indices)
        video_frames = _fill_missing_frames(zip(pair_numbers, visualizations, strict=True))
        frame_rate = outputs.sequence.frame_rate / outputs.selection.step
        write_video(
            path, video_frames, frame_rate=frame_rate, pixel_aspect_ratio=outputs.sequence.read_pixel_aspect_ratio()
        )
    else:
        for index, visualization in zip(pair_indices, visualizations, strict=True):
            images.write_image(outputs.get_paths(VISUALIZATION_FIELD, index)[0], visualization)
