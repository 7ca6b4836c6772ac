"""Cold and warm time of the LiteRT and ONNX exports, compared with TensorFlow and OpenCV's DIS.

python -m benchmarks.runtimes [VIDEO...] [--size=640x360] [--presets=realtime] [--nostreaming] [--frames=20]

The frames of all videos form one sequence, with a scene cut between videos. Without videos it is a generated one. The
cold time runs from the start of a process to its first flow. Each process then alternates between its runtime and DIS.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

from benchmarks import cold_start, harness
from benchmarks.harness import TableRow
from benchmarks.synthetic_video import generate_video

_SIZE = flags.DEFINE_string("size", "640x360", "Image size as WIDTHxHEIGHT.")
_PRESETS = flags.DEFINE_list("presets", "realtime", "The presets to export.")
_STREAMING = flags.DEFINE_bool("streaming", True, "Measures streaming exports and `stream`, rather than single pairs.")
_FRAME_COUNT = flags.DEFINE_integer("frames", 20, "Number of frames from the middle of each video.", lower_bound=2)
_EXPORT_FORMATS = ("litert", "onnx")
_FLOW_TOLERANCE = 0.05  # px between an export's flow and TensorFlow's
_EMPTY_EXPORT_COLUMNS: TableRow = {"export seconds": "", "file MB": "", "same flow %": "", "in the worst frame": ""}


def _load_frames(video_paths: list[str]) -> Iterator[np.ndarray]:
    height, width = harness.parse_size(_SIZE.value)
    if not video_paths:
        video = generate_video((height, width), seed=harness.SCENE_SEED, camera_speed=5, object_speed=10)
        yield from (frame.image for frame in itertools.islice(video, _FRAME_COUNT.value))
    for path in map(Path, video_paths):
        total_count = sum(1 for _ in harness.read_video_frames(path, max_count=sys.maxsize))
        start_index = max(total_count - _FRAME_COUNT.value, 0) // 2
        for frame in harness.read_video_frames(path, max_count=_FRAME_COUNT.value, start_index=start_index):
            yield cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)


def _measure_runtime(runtime: str, directory: Path, *, model: str = "") -> TableRow:
    """Runs `cold_start` in a new process. `model` is a preset for TensorFlow, and a path for an export."""
    mode = "streaming" if _STREAMING.value else "pairs"
    command = [sys.executable, "-m", cold_start.__name__, runtime, model, mode, str(directory)]
    start_time = time.time()
    measurements = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {
        "runtime": runtime,
        "cold seconds": measurements["first_flow_time"] - start_time,
        "peak MB": round(measurements["peak_megabytes"]),
        "ms per flow": 1000 * measurements["warm_seconds"],
        "times DIS": measurements["warm_seconds"] / measurements["dis_seconds"],
    }


def _measure_export(export_format: str, directory: Path, *, preset: str, expected_flows: np.ndarray) -> TableRow:
    model_path = directory / export_format
    model_flags = [f"--size={_SIZE.value}", f"--preset={preset}", f"--streaming={_STREAMING.value}"]
    export_seconds = harness.measure_command_seconds(
        "export", f"--format={export_format}", f"--output={model_path}", *model_flags
    )
    row = _measure_runtime(export_format, directory, model=str(model_path))
    difference = np.linalg.norm(np.load(directory / cold_start.FLOWS_FILE) - expected_flows, axis=-1)
    percentages = 100 * (difference < _FLOW_TOLERANCE).mean(axis=(1, 2))
    return row | {
        "export seconds": export_seconds,
        "file MB": model_path.stat().st_size / 1e6,
        "same flow %": f"{percentages.mean():.2f}",
        "in the worst frame": f"{percentages.min():.2f}",
    }


def _measure_all_runtimes(directory: Path) -> Iterator[TableRow]:
    yield {"preset": ""} | _measure_runtime("DIS", directory) | _EMPTY_EXPORT_COLUMNS
    for preset in _PRESETS.value:
        yield {"preset": preset} | _measure_runtime("TensorFlow", directory, model=preset) | _EMPTY_EXPORT_COLUMNS
        expected_flows = np.load(directory / cold_start.FLOWS_FILE)
        for export_format in _EXPORT_FORMATS:
            row = _measure_export(export_format, directory, preset=preset, expected_flows=expected_flows)
            yield {"preset": preset} | row


def main(arguments: list[str]) -> None:
    """Prints a table with a row for each preset and runtime."""
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, cold_start.FRAMES_FILE), list(_load_frames(arguments[1:])))
        harness.print_table(_measure_all_runtimes(Path(directory)))


if __name__ == "__main__":
    app.run(main)
