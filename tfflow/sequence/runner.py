"""Computes and writes the flow of a frame sequence pair by pair. An interrupted run resumes where it stopped.

A pair's index is the index of its first frame.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.inference.estimator import make_estimate_fn
from tfflow.inference.result import Result
from tfflow.inference.warm_start import EstimateFn, WarmStartTracker
from tfflow.io.frame_sequence import FrameSequence, open_frame_sequence
from tfflow.io.frames import Frame, FrameOrError
from tfflow.io.paths import Location
from tfflow.models.config import COLD_START_INTERVAL
from tfflow.models.pyramid.config import is_pipelined_preset
from tfflow.runtime.beam import map_with_beam
from tfflow.runtime.threads import map_concurrently, open_background_writer, prefetch_items
from tfflow.sequence.config import SequenceConfig
from tfflow.sequence.outputs import SequenceOutputs, write_visualization
from tfflow.sequence.statistics import PairStatistics, append_statistics, compute_statistics, read_statistics_log

# A chunk is the range of pairs of one Beam job.
_MAX_CHUNK_SIZE = 64
_MIN_CHUNK_COUNT = 4
_MAX_VIDEO_CHUNK_COUNT = 32  # each job reads the file up to its first frame, and for some formats decodes it too

type _PairOrError = tuple[int, Frame, Frame] | InputError


class SequenceOutcome(NamedTuple):
    """The outcome of a run.

    Attributes:
        pair_indices: The pairs whose files are complete, including those of earlier runs.
        corruption_messages: One line for each corrupt segment of a video.
        clipped_vector_count: The number of vectors that exceeded the range of the format, in the files of this run.
    """

    pair_indices: list[int]
    corruption_messages: list[str]
    clipped_vector_count: int


@functools.lru_cache(maxsize=1)
def get_worker_estimate_fn(
    model: Location | None, preset: str, *, weights_fingerprint: str, pair_count: int, sequence_pair_count: int = 0
) -> EstimateFn:
    """Caches `make_estimate_fn` between the jobs of a Beam worker. A new `weights_fingerprint` invalidates it."""
    return make_estimate_fn(model, preset, pair_count=pair_count, sequence_pair_count=sequence_pair_count)


@dataclasses.dataclass(frozen=True)
class SequenceRunner:
    """Writes the results that `config` requests for one frame `sequence`."""

    sequence: FrameSequence
    config: SequenceConfig

    def _make_statistics_check(self) -> Callable[[int], bool]:
        """Makes a test of whether a pair's statistics are stored or not required. It reads the log once, now."""
        if not self.config.requires_statistics:
            return lambda _: True
        rows_by_index = read_statistics_log(self.config.state_directory)
        return lambda index: index in rows_by_index

    def _find_completed_prefix(self, pair_indices: range, has_statistics: Callable[[int], bool]) -> list[int]:
        """Finds the `pair_indices` before the first pair that lacks a file or its statistics."""
        outputs = SequenceOutputs.from_config(self.sequence, self.config)
        return list(itertools.takewhile(lambda index: has_statistics(index) and outputs.has_pair(index), pair_indices))

    def _read_frames(self, pair_indices: range) -> Iterator[FrameOrError]:
        """Reads and resizes the frames of a nonempty range of pairs. Yields an error for each corrupt segment."""
        selection = self.config.selection
        last_index = pair_indices[-1] + selection.gap

        def is_needed(index: int) -> bool:
            # If the last frame is corrupt, a later one must be yielded to end the loop.
            return index in pair_indices or index - selection.gap in pair_indices or index > last_index

        for item in self.sequence.read_frames(pair_indices[0], mask=self.config.mask, is_selected=is_needed):
            if isinstance(item, InputError):
                yield item
                continue
            index, frame = item
            if index <= last_index:
                yield index, selection.downscale_frame(frame)
            if index >= last_index:
                return

    def _read_pairs(self, pair_indices: range) -> Iterator[_PairOrError]:
        if not pair_indices:
            return
        for pair in self.config.selection.iterate_pairs(prefetch_items(self._read_frames(pair_indices))):
            if isinstance(pair, InputError) or pair[0] in pair_indices:
                yield pair

    def _restore_warm_start(self, tracker: WarmStartTracker, index: int) -> None:
        """Recomputes the skipped pairs that the warm start of pair `index` depends on."""
        for pair in self._read_pairs(tracker.get_prerequisite_indices(index)):
            if not isinstance(pair, InputError):
                tracker.estimate_pair(*pair)

    def _process_pairs(
        self,
        pair_indices: range,
        estimate_fn: EstimateFn,
        *,
        store_statistics_fn: Callable[[list[PairStatistics]], None],
        progress_fn: Callable[[], object] = lambda: None,
        is_pipelined: bool = False,
    ) -> SequenceOutcome:
        """Computes and writes the incomplete pairs among `pair_indices`, several at once if `is_pipelined`."""
        outputs = SequenceOutputs.from_config(self.sequence, self.config)
        tracker = WarmStartTracker(estimate_fn, self.config.selection, uses_warm_start=self.config.uses_warm_start)
        has_statistics = self._make_statistics_check()
        completed_indices = self._find_completed_prefix(pair_indices, has_statistics)
        corruption_messages = []
        clipped_vector_count = 0

        def write_result(index: int, frame1: Frame, result: Result, *, has_files: bool) -> None:
            nonlocal clipped_vector_count
            store_statistics_fn([compute_statistics(index, frame1, result)])
            if not has_files:
                clipped_vector_count += outputs.write_pair(index, frame1, result)

        def estimate_pair(pair: _PairOrError) -> tuple[_PairOrError, Callable[[], None] | None]:
            """Returns `pair`, and the job that writes its result unless it is corrupt or complete."""
            if isinstance(pair, InputError):
                return pair, None
            index, frame1, frame2 = pair
            has_files = outputs.has_pair(index)
            if has_files and has_statistics(index):
                return pair, None
            self._restore_warm_start(tracker, index)
            result = tracker.estimate_pair(index, frame1, frame2)
            if not has_files:
                outputs.compute_deferred_fields(result)
            return pair, functools.partial(write_result, index, frame1, result, has_files=has_files)

        pairs = self._read_pairs(pair_indices[len(completed_indices) :])
        jobs = map_concurrently(estimate_pair, pairs, is_concurrent_fn=lambda _: is_pipelined)
        with open_background_writer() as submit, contextlib.closing(jobs):
            for pair, write_job in jobs:
                if isinstance(pair, InputError):
                    corruption_messages.append(str(pair))
                    continue
                if write_job:
                    submit(write_job)
                completed_indices.append(pair[0])
                progress_fn()
        return SequenceOutcome(completed_indices, corruption_messages, clipped_vector_count)

    def _split_into_chunks(self, pair_indices: range, *, expected_count: int) -> list[range]:
        """Splits `pair_indices`. The last chunk is open-ended, as a video's header may understate `expected_count`."""
        chunk_size = min(_MAX_CHUNK_SIZE, math.ceil(expected_count / _MIN_CHUNK_COUNT))
        if not self.sequence.image_sources:
            chunk_size = max(chunk_size, math.ceil(expected_count / _MAX_VIDEO_CHUNK_COUNT))
        if self.config.uses_warm_start:  # A chunk that starts at a cold start need not recompute earlier pairs.
            chunk_size += -chunk_size % COLD_START_INTERVAL
        skipped_count = (pair_indices.start - self.config.selection.start) // pair_indices.step
        first_chunk_size = chunk_size - skipped_count % chunk_size
        boundaries = [0, *range(first_chunk_size, expected_count, chunk_size), len(pair_indices)]
        return [pair_indices[start:stop] for start, stop in itertools.pairwise(boundaries)]

    def _process_pairs_with_beam(
        self, pair_indices: range, *, expected_count: int, sequence_pair_count: int, beam_options: str
    ) -> SequenceOutcome:
        config = self.config.make_paths_absolute()
        worker_runner = SequenceRunner(open_frame_sequence(self.sequence.path.absolute()), config)

        def process_chunk(chunk: range) -> tuple[object, ...]:
            estimate_fn = get_worker_estimate_fn(
                config.model,
                config.preset,
                weights_fingerprint=config.weights_fingerprint,
                pair_count=expected_count,
                sequence_pair_count=sequence_pair_count,
            )
            rows: list[PairStatistics] = []
            outcome = worker_runner._process_pairs(chunk, estimate_fn, store_statistics_fn=rows.extend)
            return *outcome, rows

        chunks = self._split_into_chunks(pair_indices, expected_count=expected_count)
        results = map_with_beam(
            process_chunk, chunks, beam_options=beam_options, output_directory=config.state_directory
        )
        index_lists, message_lists, clipped_vector_counts, row_lists = zip(*results, strict=True)
        append_statistics(config.state_directory, itertools.chain(*row_lists))
        absolute_path = str(worker_runner.sequence.path)
        messages = [line.replace(absolute_path, str(self.sequence.path)) for line in itertools.chain(*message_lists)]
        return SequenceOutcome(
            pair_indices=list(itertools.chain(*index_lists)),
            corruption_messages=list(dict.fromkeys(messages)),  # adjacent chunks may report the same segment
            clipped_vector_count=sum(clipped_vector_counts),
        )

    def _process_remaining_pairs(self, *, beam_options: str | None, estimate_fn: EstimateFn | None) -> SequenceOutcome:
        config = self.config
        expected_indices = config.selection.get_start_indices(self.sequence.frame_count)
        sequence_pair_count = len(expected_indices)
        # A video may be longer than its header states, so its range is open-ended.
        pair_indices = expected_indices if self.sequence.image_sources else config.selection.get_start_indices()
        completed_indices = self._find_completed_prefix(pair_indices, self._make_statistics_check())
        remaining_indices = pair_indices[len(completed_indices) :]
        expected_count = max(sequence_pair_count - len(completed_indices), 1)
        store_statistics_fn = functools.partial(append_statistics, config.state_directory)

        if estimate_fn is not None:
            outcome = self._process_pairs(remaining_indices, estimate_fn, store_statistics_fn=store_statistics_fn)
        elif beam_options is not None:
            outcome = self._process_pairs_with_beam(
                remaining_indices,
                expected_count=expected_count,
                sequence_pair_count=sequence_pair_count,
                beam_options=beam_options,
            )
        else:
            estimate_fn = make_estimate_fn(
                config.model, config.preset, pair_count=expected_count, sequence_pair_count=sequence_pair_count
            )
            total = sequence_pair_count or None
            with track_progress(range(0), label="flow", total=total, initial=len(completed_indices)) as bar:
                outcome = self._process_pairs(
                    remaining_indices,
                    estimate_fn,
                    store_statistics_fn=store_statistics_fn,
                    progress_fn=bar.update,
                    is_pipelined=is_pipelined_preset(config.preset),
                )
        return outcome._replace(pair_indices=completed_indices + outcome.pair_indices)

    def run(self, *, beam_options: str | None = None, estimate_fn: EstimateFn | None = None) -> SequenceOutcome:
        """Writes the missing results, and then the visualization.

        Args:
            beam_options: The options of a Beam pipeline to run on, or None to run in this process.
            estimate_fn: An estimator that several sequences share. If it is given, the caller shows the progress.

        Returns:
            The completed pairs, and the corrupt segments that were skipped.

        Raises:
            InputError: If the selection has no pair, or an output directory cannot be used.
        """
        config = self.config
        visualization_path = config.visualization_path
        outputs = SequenceOutputs.from_config(self.sequence, config, include_visualization=True)
        with outputs.lock_directories(config.get_provenance()):
            outcome = self._process_remaining_pairs(beam_options=beam_options, estimate_fn=estimate_fn)
            if not (outcome.pair_indices or outcome.corruption_messages):
                raise config.selection.make_no_pair_error(self.sequence.path)
            if visualization_path and outcome.pair_indices:
                write_visualization(outputs, outcome.pair_indices, visualization_path, scale=config.visualization_scale)
        return outcome
