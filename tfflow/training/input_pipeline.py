"""The tf.data pipelines. The sample at a given index depends only on the data, the config and that index."""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfflow.datasets import records
from tfflow.datasets.manifest import Shard
from tfflow.runtime.threads import THREAD_COUNT
from tfflow.runtime.tracing import disable_autograph
from tfflow.training.augmentation import make_sample
from tfflow.training.config import TrainConfig
from tfflow.training.samples import StepSamples, TrainingSample, make_sample_seed
from tfflow.training.scenes import SceneSource

_TRAINING_PREFETCH_SIZE = 4  # batches
_VALIDATION_PREFETCH_SIZE = 2  # samples
_MAX_VALIDATION_SCENES = 256  # they stay in memory


def _disable_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Disables tf.data's tuning thread, which can sleep for a minute while a finished run waits to join it."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def _shuffle_shards(shards: list[Shard], *, seed: int, start_index: int, stop_index: int) -> tuple[list[Shard], int]:
    """Orders the shards for the samples from `start_index` to `stop_index`, with a new permutation for each pass.

    Returns:
        The shards in reading order, and the number of records to skip in the first of them.
    """
    pairs_per_pass = sum(shard.pair_count for shard in shards)
    ordered_shards: list[Shard] = []
    for pass_index in range(start_index // pairs_per_pass, math.ceil(stop_index / pairs_per_pass)):
        permutation = np.random.default_rng([seed, pass_index]).permutation(len(shards))
        ordered_shards += [shards[index] for index in permutation]
    shard_ends = list(itertools.accumulate(shard.pair_count for shard in ordered_shards))
    consumed_pair_count = start_index % pairs_per_pass
    consumed_shard_count = bisect.bisect_right(shard_ends, consumed_pair_count)
    skip_count = consumed_pair_count - sum(shard.pair_count for shard in ordered_shards[:consumed_shard_count])
    return ordered_shards[consumed_shard_count:], skip_count


def _read_slots(shards: list[Shard], *, skip_count: int, slots: range, pairs_per_step: int) -> tf.data.Dataset:
    """Reads the serialized records that fill the `slots` of each step, after the first `skip_count` records."""
    if len(slots) == pairs_per_step:
        paths = [shard.path for shard in shards]
        return tf.data.TFRecordDataset(paths, buffer_size=0).skip(skip_count)  # a buffer would cost a copy

    def is_in_slots(record_index: int) -> bool:
        return record_index >= skip_count and (record_index - skip_count) % pairs_per_step in slots

    return records.read_selected_records(shards, is_in_slots)


def _read_steps(shards: list[Shard], config: TrainConfig, *, steps: range, slots: range) -> tf.data.Dataset:
    """Reads the serialized records [len(slots)] of each of `steps`, which count only the steps that read records."""
    pairs_per_step = config.pairs_per_step
    ordered_shards, skip_count = _shuffle_shards(
        shards, seed=config.seed, start_index=steps.start * pairs_per_step, stop_index=steps.stop * pairs_per_step
    )
    dataset = _read_slots(ordered_shards, skip_count=skip_count, slots=slots, pairs_per_step=pairs_per_step)
    return dataset.batch(len(slots), drop_remainder=True).take(len(steps))


def _generate_steps(scenes: SceneSource, config: TrainConfig, *, steps: range, slots: range) -> tf.data.Dataset:
    """Generates the serialized records [len(slots)] of each of `steps`, which count only the steps of scenes."""

    def generate_records() -> Iterator[bytes]:
        indices = (step * config.pairs_per_step + slot for step in steps for slot in slots)
        return scenes.generate_training_records(indices)

    dataset = tf.data.Dataset.from_generator(generate_records, output_signature=tf.TensorSpec([], tf.string))
    return dataset.batch(len(slots), drop_remainder=True)


def _get_scene_fraction(config: TrainConfig, *, has_records: bool, has_scenes: bool) -> float:
    """Returns the fraction f of generated elements. Of the first n elements, int(n * f) are generated."""
    return config.synthetic_fraction if has_records and has_scenes else float(has_scenes)


def _interleave_sources(
    stored: tf.data.Dataset, generated: tf.data.Dataset, *, indices: range, scene_fraction: float
) -> tf.data.Dataset:
    """Takes the element at each of `indices` from one of two datasets, and skips it if that dataset is exhausted."""

    @disable_autograph
    def select_source(index: tf.Tensor) -> tf.Tensor:
        scene_counts = tf.cast(
            tf.cast([index, index + 1], tf.float64) * tf.constant(scene_fraction, tf.float64), tf.int64
        )
        return scene_counts[1] - scene_counts[0]

    choices = tf.data.Dataset.range(indices.start, indices.stop).map(select_source)
    return tf.data.Dataset.choose_from_datasets([stored, generated], choices, stop_on_empty_dataset=False)


def _make_step_records(
    shards: list[Shard], scenes: SceneSource | None, config: TrainConfig, *, steps: range, slots: range
) -> tf.data.Dataset:
    """Makes the serialized records of each of `steps`. A step has one source, so that its crops have one size."""
    scene_fraction = _get_scene_fraction(config, has_records=bool(shards), has_scenes=scenes is not None)
    scene_steps = range(int(steps.start * scene_fraction), int(steps.stop * scene_fraction))
    record_steps = range(steps.start - scene_steps.start, steps.stop - scene_steps.stop)
    if scenes is None:
        return _read_steps(shards, config, steps=record_steps, slots=slots)
    generated = _generate_steps(scenes, config, steps=scene_steps, slots=slots)
    if not record_steps:
        return generated
    stored = _read_steps(shards, config, steps=record_steps, slots=slots)
    return _interleave_sources(stored, generated, indices=steps, scene_fraction=scene_fraction)


def make_training_dataset(
    shards: list[Shard],
    config: TrainConfig,
    *,
    scenes: SceneSource | None = None,
    completed_steps: int = 0,
    slots: range | None = None,
    simulate_padding: bool = False,
) -> tf.data.Dataset:
    """Makes a dataset with the augmented `StepSamples` of each remaining step of a run.

    Args:
        shards: The training shards, if any.
        config: The run's options.
        scenes: The source of generated scenes, if any.
        completed_steps: The number of steps to skip.
        slots: The indices, within a step, of the pairs that this process reads. None selects all.
        simulate_padding: Whether to pad some samples, for a model that pads its inputs.
    """
    pairs_per_step = config.pairs_per_step
    local_slots = range(pairs_per_step) if slots is None else slots

    @tf.function(autograph=False)  # the slots share one trace
    def decode_sample(sample_index: tf.Tensor, serialized_record: tf.Tensor) -> TrainingSample:
        sample_seed = make_sample_seed(config.seed, sample_index)
        record = records.parse_record_lazily(serialized_record)
        sample = make_sample(record, sample_seed, config, augment=True, simulate_padding=simulate_padding)
        return sample if config.trains_decoder else sample.drop_dense_fields()

    @disable_autograph
    def decode_batch(step: tf.Tensor, serialized_records: tf.Tensor) -> StepSamples:
        return tuple(
            decode_sample(step * pairs_per_step + slot, serialized_records[index])
            for index, slot in enumerate(local_slots)
        )

    steps = range(completed_steps, config.step_count)
    dataset = _make_step_records(shards, scenes, config, steps=steps, slots=local_slots).enumerate(start=steps.start)
    dataset = dataset.map(decode_batch, num_parallel_calls=THREAD_COUNT, deterministic=True)
    return _disable_autotune(dataset.prefetch(_TRAINING_PREFETCH_SIZE))


def _read_validation_records(shards_by_dataset: list[list[Shard]], *, max_count: int) -> tf.data.Dataset:
    """Reads serialized records round-robin from all shards."""
    interleaved_shards = itertools.chain.from_iterable(itertools.zip_longest(*shards_by_dataset))
    paths = [shard.path for shard in interleaved_shards if shard is not None][:max_count]
    dataset = tf.data.Dataset.from_tensor_slices(tf.constant(paths, tf.string))
    return dataset.interleave(tf.data.TFRecordDataset, cycle_length=max(len(paths), 1)).take(max_count)


def make_validation_dataset(
    shards_by_dataset: list[list[Shard]], config: TrainConfig, *, scenes: SceneSource | None = None
) -> tf.data.Dataset:
    """Makes a dataset of unaugmented samples of the shards and the `scenes`, identical in every iteration."""

    @disable_autograph
    def decode_sample(index: tf.Tensor, serialized_record: tf.Tensor) -> TrainingSample:
        record = records.parse_record_lazily(serialized_record)
        return make_sample(record, make_sample_seed(config.seed, -1 - index), config, augment=False)

    pair_count = config.max_validation_pairs
    dataset = _read_validation_records(shards_by_dataset, max_count=pair_count)
    if scenes is not None:
        scene_fraction = _get_scene_fraction(config, has_records=bool(shards_by_dataset), has_scenes=True)
        scene_records = scenes.generate_validation_records(
            min(int(pair_count * scene_fraction), _MAX_VALIDATION_SCENES)
        )
        generated = tf.data.Dataset.from_tensor_slices(tf.constant(scene_records, tf.string))
        dataset = _interleave_sources(dataset, generated, indices=range(pair_count), scene_fraction=scene_fraction)
    dataset = dataset.enumerate().map(decode_sample)
    return _disable_autotune(dataset.prefetch(_VALIDATION_PREFETCH_SIZE))
