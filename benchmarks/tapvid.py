"""TAP-Vid's real videos with point tracks, and the error of flow at those points.

A root has a directory for each video, with its frames as .jpg files and tracks.npz. That file holds `points` [N, T, 2],
(x, y) as fractions of the frame size, and `visible` [N, T], for the points that are visible in frame 0.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from absl import app

from benchmarks.harness import FlowFn
from tfflow.evaluation.metrics import OUTLIER_THRESHOLD, compute_magnitudes
from tfflow.io.images import read_image

if TYPE_CHECKING:
    from tfflow.applications.tracking import Tracks

_TRACKS_FILE = "tracks.npz"
_FRAME_GAP = 4  # from one image of a scored pair to the other
_FRAME_STEP = 8  # from one scored pair to the next


class TrackedVideo(NamedTuple):
    """The T frames of a video, uint8 RGB [H, W, 3] each, and the ground-truth tracks in px."""

    frames: list[np.ndarray]
    tracks: Tracks

    def get_correspondences(self, index1: int, index2: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Returns the (rows, columns) in frame `index1` of the points visible in both frames, and their flow [N, 2]."""
        is_visible = self.tracks.visible[index1] & self.tracks.visible[index2]
        points1, points2 = self.tracks.positions[[index1, index2]][:, is_visible]
        height, width = self.frames[0].shape[:2]
        columns, rows = np.rint(points1).clip(0, (width - 1, height - 1)).astype(int).T
        return (rows, columns), points2 - points1


def list_video_directories(root: Path) -> list[Path]:
    """Lists the subdirectories of `root` that have tracks."""
    directories = sorted(path.parent for path in root.glob(f"*/{_TRACKS_FILE}"))
    if not directories:
        raise app.UsageError(f"{root}: no subdirectory has a {_TRACKS_FILE}")
    return directories


def read_tracked_video(directory: Path) -> TrackedVideo:
    """Reads the frames and the tracks of one video."""
    from tfflow.applications.tracking import Tracks  # imports TensorFlow, which would add to a baseline's peak memory

    frames = [read_image(path) for path in sorted(directory.glob("*.jpg"))]
    height, width = frames[0].shape[:2]
    with np.load(directory / _TRACKS_FILE) as arrays:
        positions = arrays["points"].swapaxes(0, 1) * (width, height) - 0.5  # TAP-Vid's origin is the frame's corner
        return TrackedVideo(frames, Tracks(positions.astype(np.float32), arrays["visible"].T))


def evaluate_flow(estimate_flow: FlowFn, root: Path) -> dict[str, float]:
    """Computes the percentage of errors over 3 px and the EPE, pooled over the points of all videos in `root`."""
    pair_errors = []
    for video in map(read_tracked_video, list_video_directories(root)):
        for index1 in range(0, len(video.frames) - _FRAME_GAP, _FRAME_STEP):
            index2 = index1 + _FRAME_GAP
            pixel_indices, true_flow = video.get_correspondences(index1, index2)
            flow = estimate_flow(video.frames[index1], video.frames[index2])
            pair_errors.append(compute_magnitudes(flow[pixel_indices] - true_flow))
    errors = np.concatenate(pair_errors)
    return {"outliers": 100 * float((errors > OUTLIER_THRESHOLD).mean()), "epe": float(errors.mean())}
