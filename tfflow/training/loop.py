"""The training loop. It replaces `keras.Model.fit`, which fails with several workers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import keras
import tensorflow as tf

from tfflow.models.base import Metrics
from tfflow.models.patchbatch.layers import is_tracing_for_xla
from tfflow.runtime.devices import has_gpu
from tfflow.runtime.private_api import configure_grappler
from tfflow.training import bucketing
from tfflow.training.distribution import Replicas
from tfflow.training.samples import Batch, StepSamples, TrainingSample, stack_samples
from tfflow.training.trainers import Trainer
from tfflow.training.validation import MetricValues

type StepFunction = Callable[[StepSamples], Metrics]


def compile_with_xla(step_fn: Callable[[Batch], Metrics]) -> Any:
    """Wraps a trainer's `train_step` in a `tf.function` that XLA compiles."""

    def run_step(batch: Batch) -> Metrics:
        with is_tracing_for_xla.set(True):
            return step_fn(batch)

    return tf.function(run_step, jit_compile=True, autograph=False)


def _configure_grappler(trainer: Trainer) -> AbstractContextManager[None]:
    """Disables Grappler for the large graph of a decoder on a CPU, where it would delay the first step by minutes."""
    return configure_grappler(enabled=has_gpu() or not trainer.config.trains_decoder)


def build_train_step(trainer: Trainer, replicas: Replicas, *, use_xla: bool = False) -> StepFunction:
    """Builds a function that splits this process's samples among its replicas and runs one training step on them.

    Args:
        trainer: The trainer, built in the scope of `replicas.strategy`.
        replicas: The devices.
        use_xla: Whether to compile the step with XLA.

    Returns:
        A function from the samples of a step to its metrics, as float32 scalars by name.
    """
    strategy = replicas.strategy
    replica_step = compile_with_xla(trainer.train_step) if use_xla else trainer.train_step

    def run_distributed_step(*batches: Batch) -> Metrics:
        def get_replica_batch(context: tf.distribute.experimental.ValueContext) -> Batch:
            return batches[replicas.local_ids.index(context.replica_id_in_sync_group)]

        replica_batches = strategy.experimental_distribute_values_from_function(get_replica_batch)
        metrics: Metrics = strategy.experimental_local_results(strategy.run(replica_step, (replica_batches,)))[0]
        return metrics

    @functools.cache
    def get_traced_step(batch_spec: Batch) -> Callable[..., Metrics]:
        signature = [batch_spec] * len(replicas.local_ids)
        return cast(Callable[..., Metrics], tf.function(run_distributed_step, signature, autograph=False))

    def run_step(samples: StepSamples) -> Metrics:
        batches = bucketing.make_batches(samples, trainer.config, replica_count=len(replicas.local_ids))
        traced_step = get_traced_step(bucketing.make_batch_spec(batches, trainer.config))
        with _configure_grappler(trainer):
            return traced_step(*batches)

    return run_step


def _average_metrics(step_metrics: Iterable[Metrics]) -> MetricValues:
    """Averages each metric over the steps. The sums stay on the device, so that no step waits for the host."""
    sums: Metrics = {}
    step_count = 0
    for metrics in step_metrics:
        sums = {name: value + sums.get(name, 0.0) for name, value in metrics.items()}
        step_count += 1
    return {name: float(value) / step_count for name, value in sums.items()}


def build_loss_validator(trainer: Trainer, dataset: tf.data.Dataset) -> Callable[[], MetricValues]:
    """Builds a function that averages the trainer's losses over the validation `dataset`, under "val_" names."""

    @tf.function(input_signature=[dataset.element_spec], autograph=False)
    def validate_sample(sample: TrainingSample) -> Metrics:
        return trainer.test_step(Batch(buckets=(stack_samples([sample]),)))

    def compute_validation_losses() -> MetricValues:
        samples = iter(dataset)
        with _configure_grappler(trainer):
            losses = _average_metrics(map(validate_sample, samples))
        return {f"val_{name}": value for name, value in losses.items()}

    return compute_validation_losses


def _run_steps(
    step_fn: StepFunction, batches: Iterable[StepSamples], callbacks: list[keras.callbacks.Callback]
) -> Iterator[Metrics]:
    for step_index, batch in enumerate(batches):
        metrics = step_fn(batch)
        for callback in callbacks:
            callback.on_train_batch_end(step_index, metrics)
        yield metrics


def run_epochs(
    trainer: Trainer,
    dataset: tf.data.Dataset,
    *,
    step_fn: StepFunction,
    validate_fn: Callable[[], MetricValues],
    callbacks: list[keras.callbacks.Callback],
) -> None:
    """Runs the epochs that `trainer` has not completed.

    Args:
        trainer: The trainer, with its checkpoint restored.
        dataset: The batches of the remaining steps.
        step_fn: The result of `build_train_step`.
        validate_fn: Computes the validation metrics. Every process calls it after each epoch.
        callbacks: Keras callbacks, which are called in this order.
    """
    config = trainer.config
    batches = iter(dataset)
    for callback in callbacks:
        callback.set_model(trainer)
    try:
        for epoch in range(trainer.get_completed_steps() // config.steps_per_epoch, config.epoch_count):
            for callback in callbacks:
                callback.on_epoch_begin(epoch)
            epoch_batches = itertools.islice(batches, config.steps_per_epoch)
            logs = _average_metrics(_run_steps(step_fn, epoch_batches, callbacks))
            logs |= validate_fn()
            for callback in callbacks:
                callback.on_epoch_end(epoch, logs)
    finally:  # so that the progress bar ends its line before an error is printed
        for callback in callbacks:
            callback.on_train_end({})
