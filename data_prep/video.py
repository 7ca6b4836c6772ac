"""Conversion of unlabeled video into model-labelled records."""

import collections
import dataclasses
import functools
import itertools
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from data_prep.chaining import FlowStep, chain_steps, reverse_steps
from data_prep.clips import PAIRS_PER_STEP, Clip, ClipSplit, count_steps, find_intact_clips, sample_clips, split_clips
from data_prep.config import VIDEO, ConvertConfig, VideoConfig
from data_prep.convert import finish_conversion, prepare_output_directory
from data_prep.shards import ShardJob, ShardResult, write_shard
from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.manifest import Manifest
from tfflow.datasets.pair import FlowPair, PairSource
from tfflow.datasets.videos import EstimatePairFn, list_videos
from tfflow.io import files
from tfflow.io.frames import Frame, SelectionConfig
from tfflow.io.paths import Location, to_local_path, to_tensorflow_location
from tfflow.runtime.threads import open_background_writer

_MIN_GAP = 2  # frames; at a gap of 1 the label is the model's own estimate
_MIN_VALID_FRACTION = 0.05  # below it the model has failed on the pair, and the remaining pixels are not trusted
_RECORD_BYTES_PER_PIXEL = 14
_BYTES_PER_GIGABYTE = 1e9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labeler:
    """The model that computes the labels.

    Attributes:
        make_estimate_fn: Receives the expected number of calls, and returns the function that estimates a pair.
        metadata: Identifies the model in the manifest.
    """

    make_estimate_fn: Callable[[int], EstimatePairFn]
    metadata: dict[str, str]


def _quantize_floats(image1: np.ndarray, image2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps the joint value range of a float pair to uint16, because records store only integer pixels."""
    if "f" not in (image1.dtype.kind, image2.dtype.kind):
        return image1, image2
    pixels = np.stack([image1, image2], dtype=np.float64)
    pixels -= pixels.min()
    quantized = np.rint(pixels * (np.iinfo(np.uint16).max / (pixels.max() or 1))).astype(np.uint16)
    return quantized[0], quantized[1]


def _label_pair(frame1: Frame, frame2: Frame, steps: Sequence[FlowStep]) -> FlowPair:
    labels = chain_steps(steps)
    if labels.valid.mean() < _MIN_VALID_FRACTION:
        raise InputError(f"the flow is reliable at under {_MIN_VALID_FRACTION:.0%} of the pixels")
    image1, image2 = _quantize_floats(frame1.pixels, frame2.pixels)
    return FlowPair(image1, image2, labels)


def _make_selection(clip: Clip, config: VideoConfig) -> SelectionConfig:
    return SelectionConfig(start=clip.first_index, stop=clip.last_index + 1, short_side=config.short_side)


def _label_clip(
    clip: Clip, estimate_fn: EstimatePairFn, config: VideoConfig, *, seed: int, skipped: list[str]
) -> Iterator[PairSource]:
    """Yields two pairs for each step: one that ends at its second frame, and one that leads back from that frame.

    Each pair has a random gap. Only the last `config.max_gap` steps are in memory, and they are dropped at a cut or
    an unreadable frame, so that no chain crosses one.
    """
    video = clip.video
    rng = np.random.default_rng([seed, zlib.crc32(video.name.encode(errors="replace")), clip.first_index])
    steps: collections.deque[FlowStep] = collections.deque(maxlen=config.max_gap)
    start_frames: collections.deque[Frame] = collections.deque(maxlen=config.max_gap)  # of each of `steps`
    last_index = None

    def make_source(index1: int, index2: int, load_pair: Callable[[], FlowPair]) -> PairSource:
        name = video.format_pair_name(index1, index2)
        return PairSource(name=name, scene=video.name, frame_id=f"{index1:07d}", load_pair=load_pair)

    for index, frame1, frame2 in video.read_pairs(_make_selection(clip, config), skipped):
        estimate = estimate_fn(frame1, frame2)
        if estimate.cut:
            skipped.append(f"{video.format_pair_name(index, index + 1)}: is a cut")
            continue
        if index != last_index:
            steps.clear()
            start_frames.clear()
        last_index = index + 1
        # `estimate.backward` has no confidence. The second call reuses the encodings of both frames.
        steps.append(FlowStep.from_estimates(estimate, estimate_fn(frame2, frame1)))
        start_frames.append(frame1)

        min_gap = min(_MIN_GAP, len(steps))
        forward_gap, backward_gap = rng.integers(min_gap, len(steps), size=PAIRS_PER_STEP, endpoint=True).tolist()
        forward_steps = list(steps)[-forward_gap:]
        backward_steps = reverse_steps(list(steps)[-backward_gap:])
        label_forward_pair = functools.partial(_label_pair, start_frames[-forward_gap], frame2, forward_steps)
        label_backward_pair = functools.partial(_label_pair, frame2, start_frames[-backward_gap], backward_steps)
        yield make_source(last_index - forward_gap, last_index, label_forward_pair)
        yield make_source(last_index, last_index - backward_gap, label_backward_pair)


def _select_clips(
    root: Path, directory: Location, config: ConvertConfig, video_config: VideoConfig, rng: np.random.Generator
) -> tuple[ClipSplit, list[str]]:
    """Returns the clips to label, which give at most `config.pair_count` pairs, and the messages of corrupt videos."""
    max_step_count = config.pair_count // PAIRS_PER_STEP
    if max_step_count < 2:
        raise InputError(f"--pairs={config.pair_count}: --dataset={VIDEO} needs at least {2 * PAIRS_PER_STEP}")
    videos, skipped = list_videos(root, excluded_paths=[directory] if isinstance(directory, Path) else [])
    clips = [clip for video in videos for clip in find_intact_clips(video, skipped)]
    if not clips:
        raise InputError(skipped[0])
    split = split_clips(clips, rng, validation_fraction=config.validation_fraction, margin=video_config.max_gap)

    # Each split may use the steps that the other one cannot fill.
    validation_step_count = max(
        round(config.validation_fraction * max_step_count), max_step_count - count_steps(split.train), 1
    )
    validation = sample_clips(split.validation, max_step_count=min(validation_step_count, max_step_count - 1))
    train = sample_clips(split.train, max_step_count=max_step_count - count_steps(validation))
    return dataclasses.replace(split, train=train, validation=validation), skipped


def _check_free_space(directory: Path, clips: list[Clip], config: VideoConfig) -> None:
    """Rejects a conversion that would fill the disk, before the model runs. It reads one pair of each video."""
    byte_count = 0
    for video, grouped_clips in itertools.groupby(clips, key=lambda clip: clip.video):
        video_clips = list(grouped_clips)
        for _, frame, _ in itertools.islice(video.read_pairs(_make_selection(video_clips[0], config), []), 1):
            pair_count = PAIRS_PER_STEP * count_steps(video_clips)
            byte_count += pair_count * frame.pixels[..., 0].size * _RECORD_BYTES_PER_PIXEL
    free_byte_count = shutil.disk_usage(directory).free
    if byte_count > free_byte_count:
        raise InputError(
            f"{directory}: the records need {byte_count / _BYTES_PER_GIGABYTE:,.1f} GB, and"
            f" {free_byte_count / _BYTES_PER_GIGABYTE:,.1f} GB are free; lower --pairs or --short_side"
        )


def _plan_shard_names(split_name: str, clips: list[Clip], rng: np.random.Generator) -> list[str]:
    """Names one shard for each pair. Training shuffles only shards, and successive pairs are nearly the same."""
    return [f"{split_name}-{index:07d}.tfrecord" for index in rng.permutation(PAIRS_PER_STEP * count_steps(clips))]


def convert_videos(
    root: str, output_directory: str, labeler: Labeler, config: ConvertConfig, video_config: VideoConfig
) -> Manifest:
    """Labels the videos under `root` with a model, and writes the labels as records.

    Args:
        root: A video, a directory of frames, or a directory tree of either.
        output_directory: As for `convert_dataset`.
        labeler: The model.
        config: The options of sampling and splitting. `pair_count` is an upper bound.
        video_config: The options of labeling.

    Returns:
        The manifest that was written.
    """
    directory = to_tensorflow_location(output_directory)
    rng = np.random.default_rng(config.seed)
    split, skipped = _select_clips(to_local_path(root), directory, config, video_config, rng)
    clips_by_split = {"train": split.train, "validation": split.validation}
    names_by_split = {name: _plan_shard_names(name, clips, rng) for name, clips in clips_by_split.items()}
    shard_names = list(itertools.chain.from_iterable(names_by_split.values()))
    label_metadata = labeler.metadata | video_config.to_flags()
    estimate_fn = labeler.make_estimate_fn(len(shard_names))
    results: list[ShardResult] = []

    def generate_jobs() -> Iterator[ShardJob]:
        for split_name, clips in clips_by_split.items():
            sources = itertools.chain.from_iterable(
                _label_clip(clip, estimate_fn, video_config, seed=config.seed, skipped=skipped) for clip in clips
            )
            for source, file_name in zip(sources, names_by_split[split_name], strict=False):
                yield ShardJob(file_name=file_name, split=split_name, sources=[source])

    def run_job(job: ShardJob) -> None:
        result = write_shard(directory, job, config)
        if result.shard.pair_count:
            results.append(result)
        else:
            skipped.extend(result.skipped)
            with files.translate_os_errors(directory, "written"):
                (directory / job.file_name).unlink(missing_ok=True)

    with files.lock_directory(directory):
        configuration = {"dataset": VIDEO, "root": root, **config.to_flags(), **label_metadata}
        prepare_output_directory(directory, shard_names, configuration)
        if isinstance(directory, Path):
            _check_free_space(directory, split.train + split.validation, video_config)
        with open_background_writer() as submit_job:
            for job in track_progress(generate_jobs(), label="label", total=len(shard_names)):
                submit_job(functools.partial(run_job, job))
        results.sort(key=lambda result: result.shard.path)
        return finish_conversion(
            directory,
            results,
            dataset=VIDEO,
            root=root,
            seed=config.seed,
            split=split,
            skipped=sorted(set(skipped)),
            label_metadata=label_metadata,
        )
