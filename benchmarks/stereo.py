"""The error of flow on Middlebury's rectified stereo pairs, whose true flow is (-disparity, 0).

A root is a directory such as MiddEval3/trainingQ: each scene has im0.png, im1.png, disp0GT.pfm and mask0nocc.png.
"""

from pathlib import Path

import numpy as np
from absl import app
from PIL import Image

from benchmarks.harness import FlowFn
from tfflow.evaluation.metrics import compute_magnitudes
from tfflow.io.images import read_image

_DISPARITY_FILE = "disp0GT.pfm"
_NON_OCCLUDED = 255  # in mask0nocc.png
_OUTLIER_THRESHOLD = 1  # px


def _compute_errors(estimate_flow: FlowFn, directory: Path) -> np.ndarray:
    """Computes the EPE in px of each non-occluded pixel with ground truth."""
    disparity = np.asarray(Image.open(directory / _DISPARITY_FILE))  # OpenCV would apply the header's scale
    is_scored = np.isfinite(disparity) & (np.asarray(Image.open(directory / "mask0nocc.png")) == _NON_OCCLUDED)
    flow = estimate_flow(read_image(directory / "im0.png"), read_image(directory / "im1.png"))
    return compute_magnitudes(flow[is_scored] - np.outer(disparity[is_scored], (-1, 0)))


def evaluate_flow(estimate_flow: FlowFn, root: Path) -> dict[str, float]:
    """Computes the percentage of errors over 1 px and the EPE of each scene in `root`, and averages them."""
    scene_errors = [_compute_errors(estimate_flow, path.parent) for path in sorted(root.glob(f"*/{_DISPARITY_FILE}"))]
    if not scene_errors:
        raise app.UsageError(f"{root}: no subdirectory has a {_DISPARITY_FILE}")
    return {
        "outliers": 100 * float(np.mean([(errors > _OUTLIER_THRESHOLD).mean() for errors in scene_errors])),
        "epe": float(np.mean([errors.mean() for errors in scene_errors])),
    }
