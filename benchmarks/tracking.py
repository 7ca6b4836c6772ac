"""Point tracking on TAP-Vid videos, and the lifetime of tracks on the moving objects of any video.

python -m benchmarks.tracking ROOT [--methods=lucas_kanade,chained,tfflow] [--preset=balanced] [--model=DIRECTORY]
python -m benchmarks.tracking VIDEO [--start=0] [--image=docs/tracking.jpg]

ROOT has the layout that benchmarks/tapvid.py describes.
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness, tapvid
from tfflow.applications.tracking import TrackedFrame, Tracks, sample_at_points
from tfflow.cli.track import draw_trails, make_grid_points, make_point_colors
from tfflow.io.frames import to_frame
from tfflow.io.images import write_image

_METHODS = flags.DEFINE_list("methods", "lucas_kanade,chained,tfflow", "The trackers to compare.")
_PRESET = flags.DEFINE_string("preset", "balanced", "The preset of chained and tfflow.")
_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_START = flags.DEFINE_integer("start", 0, "For a video: the index of the first frame.")
_IMAGE = flags.DEFINE_string("image", None, "For a video: an image that shows the tracks of each method.")

_THRESHOLDS = np.array([1, 2, 4, 8, 16])  # in px of a frame of _METRIC_SIDE x _METRIC_SIDE
_METRIC_SIDE = 256
_MAX_ROUND_TRIP_ERROR = 1  # px, of Lucas-Kanade's forward-backward check
_GRID_SPACING = 16
_MIN_SPEED = 1  # px per frame, of a moving point
_PAIR_COUNT = 10

type TrackFn = Callable[[list[np.ndarray], np.ndarray], Tracks]


def track_with_lucas_kanade(frames: list[np.ndarray], points: np.ndarray) -> Tracks:
    """Tracks with OpenCV's pyramidal Lucas-Kanade, and drops a point when it fails a forward-backward check."""
    positions = [points]
    visible = [np.ones(len(points), bool)]
    grayscale_frames = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    for image1, image2 in itertools.pairwise(grayscale_frames):
        next_positions, status, _ = cv2.calcOpticalFlowPyrLK(image1, image2, positions[-1], np.empty(0))
        round_trip_positions, _, _ = cv2.calcOpticalFlowPyrLK(image2, image1, next_positions, np.empty(0))
        is_consistent = np.linalg.norm(round_trip_positions - positions[-1], axis=-1) < _MAX_ROUND_TRIP_ERROR
        visible.append(visible[-1] & (status[:, 0] == 1) & is_consistent)
        positions.append(next_positions)
    return Tracks(np.stack(positions), np.stack(visible))


def track_by_chaining(frames: list[np.ndarray], points: np.ndarray, *, estimator: tfflow.Estimator) -> Tracks:
    """Adds up the flow of consecutive frames, and drops a point at its first occlusion."""
    positions = [points]
    visible = [np.ones(len(points), bool)]
    for result in estimator.stream(frames):
        visible.append(visible[-1] & (sample_at_points(result.occlusion, positions[-1]) < 0.5))
        positions.append(positions[-1] + sample_at_points(result.flow, positions[-1]))
    return Tracks(np.stack(positions), np.stack(visible))


def compute_metrics(tracks: Tracks, ground_truth: Tracks, *, height: int, width: int) -> dict[str, float]:
    """Computes TAP-Vid's metrics of one video in percent, over the frames after frame 0."""
    offsets = (tracks.positions - ground_truth.positions)[1:] * _METRIC_SIDE / (width, height)
    is_predicted_visible = tracks.visible[1:]
    is_visible = ground_truth.visible[1:]
    jaccard_indices = []
    accuracies = []
    for threshold in _THRESHOLDS:
        is_correct = is_visible & (np.linalg.norm(offsets, axis=-1) < threshold)
        false_positive_count = (is_predicted_visible & ~is_correct).sum()
        jaccard_indices.append((is_predicted_visible & is_correct).sum() / (is_visible.sum() + false_positive_count))
        accuracies.append(is_correct.sum() / is_visible.sum())
    return {
        "Average Jaccard": 100 * float(np.mean(jaccard_indices)),
        "position accuracy": 100 * float(np.mean(accuracies)),
        "occlusion accuracy": 100 * float(np.mean(is_predicted_visible == is_visible)),
    }


def _evaluate_video(directory: Path, track_fn: TrackFn) -> dict[str, float]:
    frames, ground_truth = tapvid.read_tracked_video(directory)
    height, width = frames[0].shape[:2]
    return compute_metrics(track_fn(frames, ground_truth.positions[0].copy()), ground_truth, height=height, width=width)


def _evaluate_method(root: Path, method: str, track_fn: TrackFn) -> harness.TableRow:
    rows = [_evaluate_video(directory, track_fn) for directory in tapvid.list_video_directories(root)]
    jaccard_indices = [row["Average Jaccard"] for row in rows]
    return {
        "method": method,
        **{name: float(np.mean([row[name] for row in rows])) for name in rows[0]},
        "AJ, even videos": float(np.mean(jaccard_indices[::2])),
        "AJ, odd videos": float(np.mean(jaccard_indices[1::2])),
    }


def _count_surviving_points(path: Path, track_fns: dict[str, TrackFn], estimator: tfflow.Estimator) -> None:
    frames = list(harness.read_video_frames(path, max_count=_PAIR_COUNT + 1, start_index=_START.value))
    height, width = frames[0].shape[:2]
    grid = make_grid_points(height=height, width=width, spacing=_GRID_SPACING)
    speeds = np.linalg.norm(sample_at_points(estimator(frames[0], frames[1]).flow, grid), axis=-1)
    points = grid[speeds > _MIN_SPEED]
    rows: list[harness.TableRow] = []
    images = []
    for method, track_fn in track_fns.items():
        tracks = track_fn(frames, points)
        rows.append({"method": method, "moving points": len(points), "visible at the end": tracks.visible[-1].sum()})
        last_frame = to_frame(frames[-1], "the last frame")
        history = [TrackedFrame(last_frame, *row) for row in zip(tracks.positions, tracks.visible, strict=True)]
        images.append(draw_trails(history[-1].frame.pixels, history, make_point_colors(points)))
    harness.print_table(rows)
    if _IMAGE.value:
        write_image(_IMAGE.value, np.hstack(images), [cv2.IMWRITE_JPEG_QUALITY, 80])


def main(arguments: list[str]) -> None:
    """Prints a table with a row for each method."""
    if len(arguments) != 2:
        raise app.UsageError("specify a directory of TAP-Vid videos, or one video file")
    path = Path(arguments[1])
    estimator = tfflow.load(_MODEL.value, _PRESET.value)
    all_track_fns: dict[str, TrackFn] = {
        "lucas_kanade": track_with_lucas_kanade,
        "chained": functools.partial(track_by_chaining, estimator=estimator),
        "tfflow": functools.partial(tfflow.track_points, estimator=estimator),
    }
    track_fns = {method: all_track_fns[method] for method in _METHODS.value}
    if path.is_dir():
        harness.print_table(_evaluate_method(path, method, track_fn) for method, track_fn in track_fns.items())
    else:
        _count_surviving_points(path, track_fns, estimator)


if __name__ == "__main__":
    app.run(main)
