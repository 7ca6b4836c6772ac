"""Accuracy of the labels of `tfflow convert --dataset=video` against TAP-Vid's point tracks.

python -m benchmarks.video_labels VIDEO_DIRECTORY ... [--frames=13] [--gap=4]

Each directory is one video in the layout that benchmarks/tapvid.py describes. Every pair of frames that are --gap apart
is scored, at the points that are visible in both.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness, tapvid
from data_prep.chaining import FlowStep, chain_steps
from tfflow.evaluation.metrics import OUTLIER_THRESHOLD, compute_magnitudes

_FRAME_COUNT = flags.DEFINE_integer("frames", 13, "The number of frames to use from the start of each video.")
_GAP = flags.DEFINE_integer("gap", 4, "The number of frames from one image of a pair to the other.")


def _measure_errors(estimator: tfflow.Estimator, directory: Path) -> Iterator[np.ndarray]:
    """Yields [N, 2] for each pair: the EPE in px of the direct estimate, and of the label or NaN if there is none."""
    video = tapvid.read_tracked_video(directory)
    frames = video.frames[: _FRAME_COUNT.value]
    steps = [
        FlowStep.from_estimates(estimator(frame1, frame2), estimator(frame2, frame1))
        for frame1, frame2 in itertools.pairwise(frames)
    ]
    for index1 in range(len(frames) - _GAP.value):
        index2 = index1 + _GAP.value
        pixel_indices, true_flow = video.get_correspondences(index1, index2)
        labels = chain_steps(steps[index1:index2])
        direct_epe = compute_magnitudes(estimator(frames[index1], frames[index2]).flow[pixel_indices] - true_flow)
        label_epe = compute_magnitudes(labels.flow[pixel_indices] - true_flow)
        label_epe[~labels.valid[pixel_indices]] = np.nan
        yield np.stack([direct_epe, label_epe], axis=-1)


def _make_row(name: str, epe: np.ndarray) -> harness.TableRow:
    outlier_percentage = 100 * float((epe > OUTLIER_THRESHOLD).mean())
    return {"flow": name, "points": len(epe), "EPE": float(epe.mean()), "over 3 px, %": outlier_percentage}


def main(arguments: list[str]) -> None:
    """Prints the errors, pooled over the points of all videos."""
    estimator = tfflow.load()
    errors = [pair_errors for path in arguments[1:] for pair_errors in _measure_errors(estimator, Path(path))]
    direct_epe, label_epe = np.concatenate(errors).T
    is_labeled = ~np.isnan(label_epe)
    is_direct_outlier = direct_epe > OUTLIER_THRESHOLD
    epe_by_name = {
        "direct, all points": direct_epe,
        "direct, labeled points": direct_epe[is_labeled],
        "labels": label_epe[is_labeled],
        "direct, its labeled outliers": direct_epe[is_labeled & is_direct_outlier],
        "labels at those outliers": label_epe[is_labeled & is_direct_outlier],
    }
    harness.print_table(_make_row(name, epe) for name, epe in epe_by_name.items())


if __name__ == "__main__":
    app.run(main)
