"""Computes the flow of a live source, and writes each pair's results at once. Memory use does not grow with time."""

import contextlib
import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.evaluation.flow_colors import colorize
from tfflow.inference.estimator import make_estimate_fn
from tfflow.inference.result import Result
from tfflow.inference.warm_start import WarmStartTracker
from tfflow.io import images
from tfflow.io.frames import Frame, FrameOrError
from tfflow.io.sources import LiveSource
from tfflow.io.video.writer import TimedFrame, has_video_suffix, write_video
from tfflow.runtime.threads import open_background_writer
from tfflow.sequence.config import SequenceConfig
from tfflow.sequence.outputs import VISUALIZATION_FIELD, SequenceOutputs
from tfflow.sequence.statistics import PairStatistics, append_table_row, compute_statistics


@contextlib.contextmanager
def _open_video_writer(path: Path, source: LiveSource, *, step: int) -> Iterator[Callable[[TimedFrame], None]]:
    """Yields a function that appends a frame to a video. The file is completed on exit, also after an exception."""
    frames: queue.Queue[TimedFrame] = queue.Queue(maxsize=1)

    def iterate_frames() -> Iterator[TimedFrame]:
        with contextlib.suppress(queue.ShutDown):
            while True:
                yield frames.get()

    def encode_frames() -> None:
        try:
            remaining_frames = iterate_frames()
            first_frame = next(remaining_frames, None)
            if first_frame is not None:
                write_video(
                    path,
                    itertools.chain([first_frame], remaining_frames),
                    frame_rate=source.frame_rate / step,
                    pixel_aspect_ratio=source.read_pixel_aspect_ratio(),
                )
        finally:
            frames.shutdown(immediate=True)

    with ThreadPoolExecutor(max_workers=1) as executor:
        encoding = executor.submit(encode_frames)
        try:
            yield frames.put
        finally:
            frames.shutdown()
            encoding.result()  # If the encoder failed, its error replaces the `ShutDown` that `put` raised.


@dataclasses.dataclass
class LiveRunner:
    """Writes the results that `config` requests for a live `source`. The counts are valid after an exception too.

    Attributes:
        source: The input frames.
        config: What to compute, and where to write it.
        table_path: A CSV file that gets a row for each pair, or None.
        report_cut_fn: Called with the statistics of each pair that is a scene cut.
        report_corruption_fn: Called with one line for each corrupt range of the source.
        pair_count: The number of pairs that were written.
        corruption_count: The number of corrupt ranges.
        clipped_vector_count: The number of vectors that exceeded the range of the format.
    """

    source: LiveSource
    config: SequenceConfig
    table_path: Path | None
    report_cut_fn: Callable[[PairStatistics], None]
    report_corruption_fn: Callable[[str], None]
    pair_count: int = 0
    corruption_count: int = 0
    clipped_vector_count: int = 0
    _start_seconds: float | None = None  # the timestamp of the first pair

    def _select_frames(self, items: Iterator[FrameOrError]) -> Iterator[FrameOrError]:
        """Resizes the frames that belong to a selected pair, and ends at the last one without waiting for another."""
        selection = self.config.selection
        pair_indices = selection.get_start_indices()
        for item in items:
            if isinstance(item, InputError):
                yield item
                continue
            index, frame = item
            if index in pair_indices or index - selection.gap in pair_indices:
                yield index, selection.downscale_frame(frame)
            if index >= pair_indices[-1] + selection.gap:
                return

    def _write_pair(
        self,
        outputs: SequenceOutputs,
        append_frame_fn: Callable[[TimedFrame], None] | None,
        index: int,
        frame1: Frame,
        result: Result,
    ) -> None:
        self.clipped_vector_count += outputs.write_pair(index, frame1, result)
        if self.config.visualization_path:
            visualization: np.ndarray = colorize(result.flow, self.config.visualization_scale)
            if append_frame_fn:
                seconds = frame1.timestamp_seconds or 0.0
                if self._start_seconds is None:
                    self._start_seconds = seconds
                append_frame_fn(TimedFrame(visualization, seconds - self._start_seconds))
            else:
                images.write_image(outputs.get_paths(VISUALIZATION_FIELD, index)[0], visualization)
        row = compute_statistics(index, frame1, result)
        if self.table_path:
            append_table_row(self.table_path, row)
        self.pair_count += 1
        if row.cut:
            self.report_cut_fn(row)

    def run(self) -> None:
        """Processes the source until it ends, or until `selection.stop`.

        Raises:
            InputError: If an output already has results, or the source fails, times out or has no pair.
        """
        config = self.config
        selection = config.selection
        video_path = config.visualization_path
        if video_path and not has_video_suffix(video_path):
            video_path = None
        for path in (self.table_path, video_path):
            if path and path.exists():
                raise InputError(f"{path}: exists, and a live source cannot resume; delete it or choose another file")
        outputs = SequenceOutputs.from_config(self.source, config, include_visualization=True)
        estimate_fn = make_estimate_fn(config.model, config.preset, pair_count=len(selection.get_start_indices()))
        tracker = WarmStartTracker(estimate_fn, selection, uses_warm_start=config.uses_warm_start)

        with contextlib.ExitStack() as stack:
            stack.enter_context(outputs.lock_directories(config.get_provenance()))
            append_frame_fn = None
            if video_path:
                append_frame_fn = stack.enter_context(_open_video_writer(video_path, self.source, step=selection.step))
            submit = stack.enter_context(open_background_writer())
            items = stack.enter_context(contextlib.closing(self.source.read_frames(mask=config.mask)))
            bar = stack.enter_context(track_progress(range(0), label="flow", total=None))
            for pair in selection.iterate_pairs(self._select_frames(items)):
                if isinstance(pair, InputError):
                    self.corruption_count += 1
                    self.report_corruption_fn(str(pair))
                    continue
                index, frame1, frame2 = pair
                result = tracker.estimate_pair(index, frame1, frame2)
                outputs.compute_deferred_fields(result)
                submit(functools.partial(self._write_pair, outputs, append_frame_fn, index, frame1, result))
                bar.update()
        if not (self.pair_count or self.corruption_count):
            raise selection.make_no_pair_error(self.source.name)
