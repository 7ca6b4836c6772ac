"""Stacks the samples of a step by crop size. Padding them to one size would change the losses and waste work."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfflow.training.config import TrainConfig
from tfflow.training.samples import Batch, Buckets, StepSamples, TrainingSample, stack_samples

_DENSE_FIELDS = ("image1", "image2", "flow", "valid", "occluded", "initial_flow")


def _group_by_size(samples: StepSamples) -> list[list[TrainingSample]]:
    groups: dict[tuple[int, ...], list[TrainingSample]] = {}
    for sample in samples:
        groups.setdefault(tuple(sample.image1.shape), []).append(sample)
    return list(groups.values())


def _make_buckets(samples_by_replica: Sequence[StepSamples]) -> list[Buckets]:
    """Makes equally many buckets for each replica.

    Each bucket count needs its own trace, so the count is rounded up to a power of 2, by splitting the largest buckets.
    """
    groups_by_replica = [_group_by_size(samples) for samples in samples_by_replica]
    size_count = max(map(len, groups_by_replica))
    bucket_count = min(1 << (size_count - 1).bit_length(), len(samples_by_replica[0]))
    for groups in groups_by_replica:
        while len(groups) < bucket_count:
            groups.append([max(groups, key=len).pop()])
    return [tuple(map(stack_samples, groups)) for groups in groups_by_replica]


def make_batches(samples: StepSamples, config: TrainConfig, *, replica_count: int) -> list[Batch]:
    """Splits `samples` evenly among `replica_count` replicas, and returns batches that have the same structure."""
    samples_by_replica = list(itertools.batched(samples, len(samples) // replica_count, strict=True))
    unzoomed_count = len(samples_by_replica[0]) - config.zoomed_pair_count
    buckets = _make_buckets([replica_samples[:unzoomed_count] for replica_samples in samples_by_replica])
    zoomed_buckets = _make_buckets([replica_samples[unzoomed_count:] for replica_samples in samples_by_replica])
    return list(map(Batch, buckets, zoomed_buckets, strict=True))


def _make_bucket_spec(bucket: TrainingSample, *, has_static_batch_size: bool, has_static_size: bool) -> TrainingSample:
    def make_spec(tensor: tf.Tensor) -> tf.TensorSpec:
        batch_size = tensor.shape[0] if has_static_batch_size else None
        return tf.TensorSpec([batch_size, *tensor.shape[1:]], tensor.dtype)

    def relax_size(spec: tf.TensorSpec) -> tf.TensorSpec:
        return tf.TensorSpec([spec.shape[0], None, None, *spec.shape[3:]], spec.dtype)

    bucket_spec: TrainingSample = tf.nest.map_structure(make_spec, bucket)
    if has_static_size:
        return bucket_spec
    return bucket_spec._replace(**{field: relax_size(getattr(bucket_spec, field)) for field in _DENSE_FIELDS})


def make_batch_spec(batches: Sequence[Batch], config: TrainConfig) -> Batch:
    """Makes a `Batch` of `tf.TensorSpec`s that fits each of the `batches` of one step.

    It is static if all crops have the maximum size, which is the usual case and about 10% faster. Otherwise the crop
    size is dynamic, and so is the batch size of buckets that share their samples with other buckets.
    """
    all_buckets = [bucket for batch in batches for bucket in (*batch.buckets, *batch.zoomed_buckets)]
    has_static_size = all(bucket.image1.shape[1:3] == config.max_crop_size for bucket in all_buckets)

    def make_specs(buckets: Buckets) -> Buckets:
        is_single_bucket = len(buckets) == 1
        return tuple(
            _make_bucket_spec(bucket, has_static_batch_size=is_single_bucket, has_static_size=has_static_size)
            for bucket in buckets
        )

    return Batch(*map(make_specs, batches[0]))
