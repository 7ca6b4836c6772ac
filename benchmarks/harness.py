"""What the benchmarks share: flow methods, inputs, timers, process isolation and result tables.

`benchmarks.interfaces` runs this module against other releases of tfflow, so its top level imports only tfflow's public
names. Functions that need internal modules import them when they are called.
"""

import itertools
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from absl import app

import tfflow

if TYPE_CHECKING:
    from tfflow.datasets.pair_files import PairFiles

SCENE_SEED = 9  # of generated scenes; the pretrained weights are not trained on this seed
MODEL_HELP = "A work directory whose weights replace the pretrained ones."

type FlowFn = Callable[[np.ndarray, np.ndarray], np.ndarray]  # two uint8 RGB [H, W, 3] to float32 [H, W, 2] in px
type Datasets = dict[str, list[PairFiles]]  # by name
type TableRow = dict[str, object]


def has_opencv_contrib() -> bool:
    """Checks whether OpenCV has the contrib module with DeepFlow and TV-L1."""
    return hasattr(cv2, "optflow")


def list_baselines() -> list[str]:
    """Lists the OpenCV methods that tfflow is compared with."""
    return ["dis", "deepflow"] if has_opencv_contrib() else ["dis"]


def create_opencv_algorithm(name: str) -> Any:
    """Creates the cv2.DenseOpticalFlow named "dis", "deepflow" or "tvl1". The last two need opencv-contrib."""
    untyped_cv2: Any = cv2
    if name == "dis":
        return untyped_cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    if name == "deepflow":
        return untyped_cv2.optflow.createOptFlow_DeepFlow()
    return untyped_cv2.optflow.DualTVL1OpticalFlow_create()


def make_flow_fn(method_name: str, *, use_xla: bool = True) -> FlowFn:
    """Makes the function of a baseline, a preset, or PRESET@DIRECTORY for the weights of a work directory."""
    if method_name not in list_baselines():
        preset, _, work_directory = method_name.partition("@")
        estimator = tfflow.load(work_directory or None, preset, compile=use_xla)
        return lambda image1, image2: estimator(image1, image2).flow
    algorithm = create_opencv_algorithm(method_name)

    def estimate_flow(image1: np.ndarray, image2: np.ndarray) -> np.ndarray:
        grayscale1 = cv2.cvtColor(image1, cv2.COLOR_RGB2GRAY)
        grayscale2 = cv2.cvtColor(image2, cv2.COLOR_RGB2GRAY)
        flow: np.ndarray = algorithm.calc(grayscale1, grayscale2, None)
        return flow

    return estimate_flow


def parse_datasets(arguments: list[str]) -> Datasets:
    """Lists the evaluation pairs of each DATASET=ROOT in `arguments`."""
    from tfflow.datasets.catalog import list_evaluation_pairs

    if not arguments:
        raise app.UsageError("specify each dataset as DATASET=ROOT")
    return {dataset: listing.pairs for dataset, listing in list_evaluation_pairs(arguments).items()}


def parse_size(text: str) -> tuple[int, int]:
    """Parses WIDTHxHEIGHT into (height, width)."""
    width, height = map(int, text.split("x"))
    return height, width


def read_video_frames(path: Path, *, max_count: int, start_index: int = 0) -> Iterator[np.ndarray]:
    """Yields up to `max_count` consecutive frames as RGB [H, W, 3], and omits corrupt ones."""
    from tfflow.io.video.reader import DecodedFrame, read_frames

    items = itertools.islice(read_frames(path, start_index), max_count)
    return (item.pixels for item in items if isinstance(item, DecodedFrame))


def make_panning_frames(*, frame_count: int, height: int, width: int, dx: int) -> list[np.ndarray]:
    """Makes uint8 RGB frames [height, width, 3] of a texture that moves to the right by `dx` px per frame."""
    from data_prep.synthetic.textures import sample_surface

    rng = np.random.default_rng(1)
    canvas_size = (height, width + dx * (frame_count - 1))
    texture = np.mean([sample_surface(rng, canvas_size, texture_seed=1, contrast=0.2) for _ in range(3)], axis=0)
    canvas = np.clip(128 + 45 * (texture - texture.mean()) / texture.std(), 0, 255).astype(np.uint8)
    left_edges = [dx * index for index in reversed(range(frame_count))]
    return [canvas[:, left : left + width].copy() for left in left_edges]


def time_call[T](function: Callable[..., T], *arguments: object, **keywords: object) -> tuple[T, float]:
    """Calls `function`, and returns its result and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


def measure_seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Measures the wall time of one call of `function`."""
    _, seconds = time_call(function, *arguments, **keywords)
    return seconds


def measure_warm_seconds(function: Callable[..., object], *arguments: object, run_count: int = 5) -> float:
    """Measures the median wall time of `run_count` calls of `function`, after one warm-up call."""
    function(*arguments)
    return statistics.median(measure_seconds(function, *arguments) for _ in range(run_count))


def measure_python_seconds(*arguments: object) -> float:
    """Measures the wall time of a new Python interpreter with the command-line `arguments`."""
    return measure_seconds(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def measure_command_seconds(*arguments: object) -> float:
    """Measures the wall time of the `tfflow` command with `arguments`."""
    return measure_python_seconds("-m", "tfflow", *arguments)


def run_in_subprocess[T](function: Callable[..., T], *arguments: object, **keywords: object) -> T:
    """Calls `function` in a new process, so that earlier calls do not affect its peak memory or its caches."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments, **keywords).result()


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if value < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def print_table(rows: Iterable[TableRow]) -> None:
    """Prints a Markdown table with the columns of the first row."""
    from tfflow.evaluation.tables import format_markdown_table

    formatted_rows = [{column: _format_cell(value) for column, value in row.items()} for row in rows]
    print(format_markdown_table(formatted_rows), end="\n\n", flush=True)
