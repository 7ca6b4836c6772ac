"""Time, memory and accuracy from 320x240 to 4K, on a texture that moves by a quarter of the image width.

python -m benchmarks.sizes [--preset=balanced] [--sizes=320x240,640x480] [--noxla]

The first flow is timed from after TensorFlow's import, and includes loading the model.
"""

import importlib

import numpy as np
from absl import app, flags

from benchmarks import harness
from benchmarks.cold_start import read_peak_megabytes
from tfflow.models.pyramid.config import DEFAULT_PRESET, PRESETS

_PRESET = flags.DEFINE_enum("preset", DEFAULT_PRESET, list(PRESETS), "The preset to measure.")
_SIZES = flags.DEFINE_list(
    "sizes", "320x240,640x480,1242x375,1280x720,1920x1080,3840x2160", "Image sizes as WIDTHxHEIGHT."
)
_XLA = flags.DEFINE_bool("xla", True, "Whether to compile the model with XLA.")
_RUN_COUNT = 3


def _measure_pair(image1: np.ndarray, image2: np.ndarray, *, preset: str, dx: int, use_xla: bool) -> harness.TableRow:
    height, width = image1.shape[:2]
    importlib.import_module("tensorflow")
    estimate_flow, load_seconds = harness.time_call(harness.make_flow_fn, preset, use_xla=use_xla)
    flow, first_call_seconds = harness.time_call(estimate_flow, image1, image2)
    epe = np.linalg.norm(flow[:, : width - dx] - (dx, 0), axis=-1)
    seconds = harness.measure_warm_seconds(estimate_flow, image1, image2, run_count=_RUN_COUNT)
    return {
        "size": f"{width}x{height}",
        "first flow, seconds": load_seconds + first_call_seconds,
        "seconds": seconds,
        "seconds per megapixel": seconds * 1e6 / (width * height),
        "peak MB": round(read_peak_megabytes()),
        "visible pixels within 1 px, %": 100 * float((epe < 1).mean()),
        "DIS seconds": harness.measure_warm_seconds(harness.make_flow_fn("dis"), image1, image2, run_count=_RUN_COUNT),
    }


def _measure_size(size: str) -> harness.TableRow:
    """Generates and measures a pair in separate processes, so that the peak memory is only that of the estimator."""
    height, width = harness.parse_size(size)
    dx = width // 4
    images = harness.run_in_subprocess(harness.make_panning_frames, frame_count=2, height=height, width=width, dx=dx)
    return harness.run_in_subprocess(_measure_pair, *images, preset=_PRESET.value, dx=dx, use_xla=_XLA.value)


def main(_: list[str]) -> None:
    """Prints a table with a row for each size."""
    harness.print_table(map(_measure_size, _SIZES.value))


if __name__ == "__main__":
    app.run(main)
