"""The selection of the frame ranges to label, and their split into training and validation."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.videos import Video
from tfflow.io.video import reader

PAIRS_PER_STEP = 2  # one in each direction of time
_STEPS_PER_SAMPLED_CLIP = 16  # Shorter clips would cover more scenes, but cut more chains short.
_MIN_SINGLE_VIDEO_FRAME_COUNT = 4  # two for each split
_MAX_MARGIN_FRACTION = 0.1  # of a single video's steps


@dataclasses.dataclass(frozen=True)
class Clip:
    """The frames of `video` from `first_index` to `last_index`, inclusive. A step is two successive frames."""

    video: Video
    first_index: int
    last_index: int

    @property
    def step_count(self) -> int:
        return self.last_index - self.first_index


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClipSplit:
    """The clips of each split, which share no frame. `split_by` and `held_out` are as in `Manifest`."""

    split_by: str
    held_out: list[str]
    train: list[Clip]
    validation: list[Clip]


def _read_intact_indices(video: Video, skipped: list[str]) -> Iterator[int]:
    try:
        items = reader.read_frames(video.sequence.path)
        total = video.sequence.frame_count or None
        for item in track_progress(items, label=f"scan {video.name}", total=total, unit="frame", transient=True):
            if isinstance(item, InputError):
                skipped.append(str(item))
            else:
                yield item.frame_index
    except InputError as error:
        skipped.append(str(error))


def find_intact_clips(video: Video, skipped: list[str]) -> list[Clip]:
    """Finds the runs of two or more intact frames, and appends a message to `skipped` for each corrupt range.

    A video file is decoded once for this, because the frame count in its header may be wrong or missing.
    """
    if video.sequence.image_sources:
        return [Clip(video, 0, video.sequence.frame_count - 1)]
    clips: list[Clip] = []
    for index in _read_intact_indices(video, skipped):
        if clips and clips[-1].last_index == index - 1:
            clips[-1] = dataclasses.replace(clips[-1], last_index=index)
        else:
            clips.append(Clip(video, index, index))
    if [clip.step_count for clip in clips] == [0]:
        skipped.append(f"{video.sequence.path}: flow needs two frames, and this video has 1")
    return [clip for clip in clips if clip.step_count]


def count_steps(clips: list[Clip]) -> int:
    """Counts the steps of all `clips`."""
    return sum(clip.step_count for clip in clips)


def _slice_steps(clips: list[Clip], start: int, stop: int) -> list[Clip]:
    """Returns the steps from `start` up to `stop` of the concatenation of `clips`."""
    sliced_clips = []
    offset = 0
    for clip in clips:
        first_index = clip.first_index + max(start - offset, 0)
        last_index = clip.first_index + min(stop - offset, clip.step_count)
        if first_index < last_index:
            sliced_clips.append(Clip(clip.video, first_index, last_index))
        offset += clip.step_count
    return sliced_clips


def _split_by_frame(clips: list[Clip], *, validation_fraction: float, margin: int) -> ClipSplit:
    step_count = count_steps(clips)
    if step_count < _MIN_SINGLE_VIDEO_FRAME_COUNT - 1:
        raise InputError(
            f"{clips[0].video.sequence.path}: a single video needs {_MIN_SINGLE_VIDEO_FRAME_COUNT} frames, two for"
            " training and two for validation"
        )
    margin_step_count = max(1, min(margin, int(_MAX_MARGIN_FRACTION * step_count)))
    usable_step_count = step_count - margin_step_count
    validation_step_count = min(max(1, round(validation_fraction * usable_step_count)), usable_step_count - 1)
    validation = _slice_steps(clips, step_count - validation_step_count, step_count)
    return ClipSplit(
        split_by="frame",
        held_out=[f"{validation[0].video.name} from frame {validation[0].first_index}"],
        train=_slice_steps(clips, 0, usable_step_count - validation_step_count),
        validation=validation,
    )


def _select_held_out_videos(step_counts: dict[Video, int], rng: np.random.Generator, *, fraction: float) -> set[Video]:
    """Selects, in random order, each video that brings the held-out steps closer to `fraction` of all steps."""
    videos = list(step_counts)
    missing_step_count = fraction * sum(step_counts.values())
    held_out: set[Video] = set()
    for video_index in rng.permutation(len(videos)):
        video = videos[video_index]
        if step_counts[video] < 2 * missing_step_count and len(held_out) < len(videos) - 1:
            held_out.add(video)
            missing_step_count -= step_counts[video]
    return held_out or {min(videos, key=step_counts.__getitem__)}


def split_clips(clips: list[Clip], rng: np.random.Generator, *, validation_fraction: float, margin: int) -> ClipSplit:
    """Holds out whole videos, or the last frames of a single video.

    Args:
        clips: At least one clip. Those of one video are adjacent and in temporal order.
        rng: The source of randomness.
        validation_fraction: The approximate fraction of the steps to hold out.
        margin: The number of steps that separate the two parts of a single video. A short video gets fewer.

    Returns:
        A split with at least one step on each side.
    """
    clips_by_video = itertools.groupby(clips, key=lambda clip: clip.video)
    step_counts = {video: count_steps(list(video_clips)) for video, video_clips in clips_by_video}
    if len(step_counts) == 1:
        return _split_by_frame(clips, validation_fraction=validation_fraction, margin=margin)
    held_out = _select_held_out_videos(step_counts, rng, fraction=validation_fraction)
    return ClipSplit(
        split_by="video",
        held_out=sorted(video.name for video in held_out),
        train=[clip for clip in clips if clip.video not in held_out],
        validation=[clip for clip in clips if clip.video in held_out],
    )


def sample_clips(clips: list[Clip], *, max_step_count: int) -> list[Clip]:
    """Returns `clips` if they have at most `max_step_count` steps, else evenly spaced parts with that many in total."""
    unused_step_count = count_steps(clips) - max_step_count
    if unused_step_count <= 0:
        return clips
    sample_count = math.ceil(max_step_count / _STEPS_PER_SAMPLED_CLIP)
    sampled_clips = []
    for sample_index in range(sample_count):
        offset = unused_step_count * (2 * sample_index + 1) // (2 * sample_count)
        start = offset + max_step_count * sample_index // sample_count
        stop = offset + max_step_count * (sample_index + 1) // sample_count
        sampled_clips += _slice_steps(clips, start, stop)
    return sampled_clips
