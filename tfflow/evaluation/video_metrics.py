"""Metrics for video without ground truth: the warping error and forward-backward consistency.

No metric uses the method's own occlusion mask or confidence, so a method cannot improve it by excluding pixels.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.pair import compute_in_bounds_mask
from tfflow.datasets.videos import EstimatePairFn, Video
from tfflow.datasets.warping import compute_forward_backward_error, warp_backward
from tfflow.evaluation.metrics import Metrics, compute_magnitudes
from tfflow.io.frames import Frame, SelectionConfig
from tfflow.runtime.threads import prefetch_items

_CONSISTENCY_THRESHOLD = 1.0  # px


@dataclasses.dataclass(frozen=True, kw_only=True)
class VideoPairScore:
    """The means over all pixels of one pair.

    Attributes:
        warp_error: The absolute difference between image 1 and the warped image 2, in percent of the pair's intensity
            range. A pixel whose vector leaves the image counts as if it had not moved.
        no_motion_error: The warping error of zero flow.
        consistent: The percentage of pixels that stay in bounds, and that the backward flow returns to within 1 px.
        in_frame: The percentage of pixels that stay in bounds.
        mean_motion: The magnitude of the flow, in px.
    """

    warp_error: float
    no_motion_error: float
    consistent: float
    in_frame: float
    mean_motion: float


def score_video_pair(
    image1: np.ndarray, image2: np.ndarray, *, flow: np.ndarray, backward_flow: np.ndarray
) -> VideoPairScore:
    """Scores the flow of one pair.

    Args:
        image1: RGB [H, W, 3] of any dtype and range.
        image2: RGB [H, W, 3] in the same range.
        flow: Float32 [H, W, 2] in px, from `image1` to `image2`.
        backward_flow: Float32 [H, W, 2] in px, from `image2` to `image1`.

    Returns:
        The pair's score.
    """
    pixels = np.stack([image1, image2], dtype=np.float32)
    pixels -= pixels.min()
    pixels *= 100 / (pixels.max() or 1)
    in_bounds_mask = compute_in_bounds_mask(flow)
    warped_pixels = np.where(in_bounds_mask[..., None], warp_backward(pixels[1], flow), pixels[1])
    consistent_mask = in_bounds_mask & (compute_forward_backward_error(flow, backward_flow) <= _CONSISTENCY_THRESHOLD)
    return VideoPairScore(
        warp_error=float(np.abs(warped_pixels - pixels[0]).mean()),
        no_motion_error=float(np.abs(pixels[1] - pixels[0]).mean()),
        consistent=100 * float(consistent_mask.mean()),
        in_frame=100 * float(in_bounds_mask.mean()),
        mean_motion=float(compute_magnitudes(flow).mean()),
    )


def _average_scores(scores: list[VideoPairScore]) -> Metrics:
    """Averages each field over the pairs. "warp_error_ratio" is None if the images of each pair are identical."""
    names = [field.name for field in dataclasses.fields(VideoPairScore)]
    means = {name: float(np.mean([getattr(score, name) for score in scores])) for name in names}
    ratio = means["warp_error"] / means["no_motion_error"] if means["no_motion_error"] else None
    return {"warp_error_ratio": ratio, **means}


@dataclasses.dataclass(frozen=True)
class VideoEvaluation:
    """The evaluation of one method on videos.

    Attributes:
        scores: The score of each pair by name, except for the cuts.
        cuts: The names of the pairs whose frames show different shots.
        skipped: One message for each part of a video that cannot be read.
    """

    scores: dict[str, VideoPairScore] = dataclasses.field(default_factory=dict)
    cuts: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)

    def compute_metrics(self) -> Metrics:
        """Computes the means over the scored pairs, and the pair counts."""
        return _average_scores(list(self.scores.values())) | {"pairs": len(self.scores), "cuts": len(self.cuts)}

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns a JSON object for each scored pair."""
        return [{"name": name, **_average_scores([score])} for name, score in self.scores.items()]


def estimate_pair_count(videos: list[Video], selection: SelectionConfig) -> int:
    """Estimates the number of selected pairs from the videos' headers."""
    return sum(len(selection.get_start_indices(video.sequence.frame_count)) for video in videos)


def evaluate_videos(estimate_fn: EstimatePairFn, videos: list[Video], selection: SelectionConfig) -> VideoEvaluation:
    """Scores the flow of `estimate_fn` on the pairs of `selection` in each video, except for those at a cut.

    Raises:
        InputError: If no pair is left to score.
    """
    evaluation = VideoEvaluation()

    def read_named_pairs() -> Iterator[tuple[str, Frame, Frame]]:
        for video in videos:
            for index, frame1, frame2 in video.read_pairs(selection, evaluation.skipped):
                yield video.format_pair_name(index, index + selection.gap), frame1, frame2

    pair_count = estimate_pair_count(videos, selection)
    pairs = prefetch_items(read_named_pairs())
    for name, frame1, frame2 in track_progress(pairs, label="evaluate", total=pair_count or None):
        estimate = estimate_fn(frame1, frame2)
        if estimate.cut:
            evaluation.cuts.append(name)
        else:
            evaluation.scores[name] = score_video_pair(
                frame1.pixels, frame2.pixels, flow=estimate.flow, backward_flow=estimate.backward
            )
    if evaluation.scores:
        return evaluation
    causes = [f"{name} is a cut" for name in evaluation.cuts] + evaluation.skipped
    causes.append(f"no video is long enough for --start={selection.start} and --gap={selection.gap}")
    raise InputError(f"no pair can be scored; {causes[0]}")
