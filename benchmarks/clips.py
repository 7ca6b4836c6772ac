"""Throughput of `tfflow flow` on a directory of short clips, compared with OpenCV on the same frames and cores.

python -m benchmarks.clips VIDEO [--clips=100,1000] [--frames=30] [--model=DIRECTORY]

The clips are segments of the video at 340x256. TV-L1, which denseflow uses, needs opencv-contrib on the path.
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

from benchmarks import harness
from benchmarks.cold_start import read_peak_megabytes
from tfflow.cli.main import run_command_line
from tfflow.io.video.writer import write_video

_CLIP_COUNTS = flags.DEFINE_list("clips", "100", "Number of clips in each run.")
_FRAME_COUNT = flags.DEFINE_integer("frames", 30, "Number of frames in each clip.", lower_bound=2)
_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_CLIP_EXTENT = (340, 256)  # width and height in px
_CLIP_FRAME_RATE = 25
_MAX_SOURCE_FRAME_COUNT = 300
_DISTINCT_CLIP_COUNT = 8  # the other clips are copies of these
_BASELINE_PAIR_COUNT = 16


def _measure_baseline_throughput(algorithm_name: str, frames: list[np.ndarray]) -> float:
    """Measures pairs per second with one pair on each core, without decoding or writing."""
    grayscale_frames = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    start_indices = np.linspace(0, len(frames) - 2, _BASELINE_PAIR_COUNT, dtype=int)

    def estimate_pair(index: int) -> None:
        algorithm = harness.create_opencv_algorithm(algorithm_name)
        algorithm.calc(grayscale_frames[index], grayscale_frames[index + 1], None)

    cv2.setNumThreads(1)
    with ThreadPoolExecutor(max_workers=os.process_cpu_count()) as executor:
        seconds = harness.measure_seconds(lambda: list(executor.map(estimate_pair, start_indices)))
    return _BASELINE_PAIR_COUNT / seconds


def _write_clips(directory: Path, frames: list[np.ndarray], *, clip_count: int) -> None:
    start_indices = np.linspace(0, len(frames) - _FRAME_COUNT.value, min(clip_count, _DISTINCT_CLIP_COUNT), dtype=int)
    for clip_index, start_index in enumerate(start_indices):
        clip_frames = frames[start_index : start_index + _FRAME_COUNT.value]
        write_video(directory / f"{clip_index}.mp4", iter(clip_frames), frame_rate=_CLIP_FRAME_RATE)
    for clip_index in range(_DISTINCT_CLIP_COUNT, clip_count):
        shutil.copy(directory / f"{clip_index % _DISTINCT_CLIP_COUNT}.mp4", directory / f"{clip_index}.mp4")


def _measure_command_peak_megabytes(arguments: list[str]) -> float:
    exit_status = run_command_line(arguments)
    if exit_status != 0:
        raise RuntimeError(f"`tfflow {' '.join(arguments)}` exited with status {exit_status}")
    return read_peak_megabytes()


def _measure_command(frames: list[np.ndarray], *, clip_count: int) -> harness.TableRow:
    with tempfile.TemporaryDirectory() as directory:
        _write_clips(Path(directory), frames, clip_count=clip_count)
        arguments = ["flow", directory, f"--output={directory}/flows", "--preset=fast", "--format=jpg"]
        if _MODEL.value:
            arguments.append(f"--model={_MODEL.value}")
        megabytes, seconds = harness.time_call(harness.run_in_subprocess, _measure_command_peak_megabytes, arguments)
    pair_count = clip_count * (_FRAME_COUNT.value - 1)
    return {"clips": clip_count, "pairs per second": pair_count / seconds, "peak MB": megabytes}


def main(arguments: list[str]) -> None:
    """Prints a table of the baselines' throughput, and one of tfflow's for each clip count."""
    if len(arguments) != 2:
        raise app.UsageError("specify one video")
    source_frames = harness.read_video_frames(Path(arguments[1]), max_count=_MAX_SOURCE_FRAME_COUNT)
    frames = [cv2.resize(frame, _CLIP_EXTENT, interpolation=cv2.INTER_AREA) for frame in source_frames]
    baseline_row: harness.TableRow = {"DIS, pairs per second": _measure_baseline_throughput("dis", frames)}
    if harness.has_opencv_contrib():
        baseline_row["TV-L1, pairs per second"] = _measure_baseline_throughput("tvl1", frames)
    harness.print_table([baseline_row])
    harness.print_table(_measure_command(frames, clip_count=int(count)) for count in _CLIP_COUNTS.value)


if __name__ == "__main__":
    app.run(main)
