"""Optical flow from patch descriptors that are learned on triplets of interleaved difficulty.

Flow is float32 [H, W, 2], (u, v) = (right, down) in px. Pixel p of the first frame is at p + flow[p] in the second.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfflow import layers
    from tfflow.applications.interpolation import interpolate_frame
    from tfflow.applications.stabilization import stabilize_frames
    from tfflow.applications.tracking import track_points
    from tfflow.cli.main import main, run_command_line
    from tfflow.core.errors import InputError
    from tfflow.datasets.records import read_records, read_triplets
    from tfflow.evaluation.flow_colors import colorize
    from tfflow.inference.estimator import Estimator, load
    from tfflow.inference.result import Result
    from tfflow.inference.tensor_api import correlation, splat, warp
    from tfflow.io.flow_files import read_flow, write_flow
    from tfflow.io.sources import read_frames
    from tfflow.io.video.writer import write_video
    from tfflow.models.registry import load_model
    from tfflow.training.losses import register_loss
    from tfflow.training.strategies import register_strategy

__all__ = [
    "Estimator",
    "InputError",
    "Result",
    "colorize",
    "correlation",
    "interpolate_frame",
    "layers",
    "load",
    "load_model",
    "main",
    "read_flow",
    "read_frames",
    "read_records",
    "read_triplets",
    "register_loss",
    "register_strategy",
    "run_command_line",
    "splat",
    "stabilize_frames",
    "track_points",
    "warp",
    "write_flow",
    "write_video",
]

# Each name is imported on first use, so that `tfflow --help` and the file functions do not import TensorFlow.
_MODULES_BY_NAME = {
    "Estimator": "tfflow.inference.estimator",
    "InputError": "tfflow.core.errors",
    "Result": "tfflow.inference.result",
    "colorize": "tfflow.evaluation.flow_colors",
    "correlation": "tfflow.inference.tensor_api",
    "interpolate_frame": "tfflow.applications.interpolation",
    "load": "tfflow.inference.estimator",
    "load_model": "tfflow.models.registry",
    "main": "tfflow.cli.main",
    "read_flow": "tfflow.io.flow_files",
    "read_frames": "tfflow.io.sources",
    "read_records": "tfflow.datasets.records",
    "read_triplets": "tfflow.datasets.records",
    "register_loss": "tfflow.training.losses",
    "register_strategy": "tfflow.training.strategies",
    "run_command_line": "tfflow.cli.main",
    "splat": "tfflow.inference.tensor_api",
    "stabilize_frames": "tfflow.applications.stabilization",
    "track_points": "tfflow.applications.tracking",
    "warp": "tfflow.inference.tensor_api",
    "write_flow": "tfflow.io.flow_files",
    "write_video": "tfflow.io.video.writer",
}


def __getattr__(name: str) -> object:
    if name == "layers":
        return importlib.import_module("tfflow.layers")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'tfflow' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
