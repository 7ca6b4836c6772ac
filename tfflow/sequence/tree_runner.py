"""Computes flow for a directory tree of videos. Each video resumes independently, and a failed one stops no other."""

import contextlib
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.inference.estimator import count_pixels, make_estimate_fn
from tfflow.inference.result import Result
from tfflow.inference.warm_start import EstimateFn
from tfflow.io.frame_sequence import open_frame_sequence
from tfflow.io.frames import Frame
from tfflow.models.base import MAX_BATCH_PIXELS
from tfflow.runtime.beam import map_with_beam
from tfflow.runtime.threads import THREAD_COUNT
from tfflow.sequence.config import SequenceConfig
from tfflow.sequence.runner import SequenceRunner, get_worker_estimate_fn
from tfflow.sequence.statistics import read_statistics, write_tree_table

_ASSUMED_PAIRS_PER_VIDEO = 100  # only decides whether the job is long enough to trace the model


class VideoSummary(NamedTuple):
    """The outcome for one video. A pair's index is the index of its first frame.

    Attributes:
        pair_count: The number of pairs whose files are complete.
        last_pair_index: The index of the last of them, or -1.
        cut_indices: The pairs that are scene cuts.
        clipped_vector_count: The number of vectors that exceeded the range of the format, in the files of this run.
        error_message: One line if the video is corrupt or was rejected, else None.
    """

    pair_count: int
    last_pair_index: int
    cut_indices: list[int]
    clipped_vector_count: int
    error_message: str | None


def _run_video(path: Path, config: SequenceConfig, estimate_fn: EstimateFn) -> VideoSummary:
    try:
        outcome = SequenceRunner(open_frame_sequence(path), config).run(estimate_fn=estimate_fn)
    except InputError as error:
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        return VideoSummary(
            pair_count=0, last_pair_index=-1, cut_indices=[], clipped_vector_count=0, error_message=message
        )
    rows = read_statistics(config.state_directory, outcome.pair_indices)
    return VideoSummary(
        pair_count=len(outcome.pair_indices),
        last_pair_index=max(outcome.pair_indices, default=-1),
        cut_indices=[row.frame for row in rows if row.cut],
        clipped_vector_count=outcome.clipped_vector_count,
        error_message=next(iter(outcome.corruption_messages), None),
    )


def _run_videos_in_threads(videos: dict[Path, Path], config: SequenceConfig, *, pair_count: int) -> list[VideoSummary]:
    """Runs videos concurrently, because a small frame does not saturate the cores.

    Videos with large frames run one at a time, which bounds the memory use.
    """
    estimate_fn = make_estimate_fn(config.model, config.preset, pair_count=pair_count)
    large_video_lock = threading.Lock()
    stop_event = threading.Event()

    def run_in_thread(subdirectory: Path, path: Path) -> VideoSummary:
        held_locks = contextlib.ExitStack()
        holds_lock = False

        def estimate_frames(frame1: Frame, frame2: Frame, previous_flow: np.ndarray | None = None) -> Result:
            nonlocal holds_lock
            if not holds_lock and count_pixels(frame1) > MAX_BATCH_PIXELS:
                held_locks.enter_context(large_video_lock)
                holds_lock = True
            if stop_event.is_set():
                raise CancelledError
            return estimate_fn(frame1, frame2, previous_flow)

        with held_locks:
            return _run_video(path, config.append_subdirectory(subdirectory), estimate_frames)

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        try:
            summaries = executor.map(run_in_thread, videos.keys(), videos.values())
            return list(track_progress(summaries, label="flow", total=len(videos), unit="video"))
        finally:  # An interrupt must not wait for the end of a video.
            stop_event.set()
            executor.shutdown(cancel_futures=True)


def _run_videos_with_beam(
    videos: dict[Path, Path], config: SequenceConfig, *, pair_count: int, beam_options: str
) -> list[VideoSummary]:
    config = config.make_paths_absolute()

    def run_on_worker(job: tuple[Path, Path]) -> VideoSummary:
        subdirectory, path = job
        estimate_fn = get_worker_estimate_fn(
            config.model, config.preset, weights_fingerprint=config.weights_fingerprint, pair_count=pair_count
        )
        return _run_video(path, config.append_subdirectory(subdirectory), estimate_fn)

    jobs = [(subdirectory, path.absolute()) for subdirectory, path in videos.items()]
    results = map_with_beam(run_on_worker, jobs, beam_options=beam_options, output_directory=config.state_directory)
    return [VideoSummary(*values) for values in results]


def _write_summary_table(path: Path, summaries: dict[Path, VideoSummary], *, state_directory: Path) -> None:
    """Writes the statistics of all videos. `summaries` is keyed by output subdirectory."""
    failed_subdirectories = {subdirectory for subdirectory, summary in summaries.items() if summary.error_message}
    video_rows = (
        (subdirectory, read_statistics(state_directory / subdirectory, range(summary.last_pair_index + 1)))
        for subdirectory, summary in summaries.items()
    )
    write_tree_table(path, video_rows, failed_subdirectories=failed_subdirectories)


def run_video_tree(
    videos: dict[Path, Path], config: SequenceConfig, *, beam_options: str | None, table_path: Path | None
) -> list[VideoSummary]:
    """Writes the missing results of every video. Each process loads the model once.

    Args:
        videos: The path of each video, keyed by its output subdirectory.
        config: The configuration, with the root output directories.
        beam_options: The options of a Beam pipeline to run on, or None to run in this process.
        table_path: A CSV file for the statistics of all pairs, or None.

    Returns:
        A summary for each video, in the order of `videos`.
    """
    selection = config.selection
    assumed_frame_count = selection.start + _ASSUMED_PAIRS_PER_VIDEO + selection.gap
    pair_count = len(videos) * len(selection.get_start_indices(assumed_frame_count))
    if beam_options is None:
        summaries = _run_videos_in_threads(videos, config, pair_count=pair_count)
    else:
        summaries = _run_videos_with_beam(videos, config, pair_count=pair_count, beam_options=beam_options)
    if table_path and any(summary.pair_count for summary in summaries):
        summaries_by_subdirectory = dict(zip(videos, summaries, strict=True))
        _write_summary_table(table_path, summaries_by_subdirectory, state_directory=config.state_directory)
    return summaries
