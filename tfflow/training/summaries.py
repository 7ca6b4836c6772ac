"""Reports a run's progress in TensorBoard and the terminal. Every tag's x axis is the number of completed steps."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tqdm
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.hparams import summary_v2 as hparams_summary

from tfflow.core.progress import track_progress
from tfflow.datasets.pair import DISPLACEMENT_EDGES, DISPLACEMENT_RANGES
from tfflow.evaluation.distractors import DistractorConfig, sum_distractors
from tfflow.evaluation.flow_colors import colorize, compute_color_scale
from tfflow.io import files
from tfflow.io.images import to_uint8
from tfflow.io.paths import Location
from tfflow.models.base import DescriptorNetwork, Metrics
from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber
from tfflow.training.config import TrainConfig
from tfflow.training.samples import TrainingSample
from tfflow.training.validation import FlowValidator, MetricValues, to_flow_pair

DISPLACEMENT_TAG = "displacement_px"
NEGATIVE_DISTANCE_TAG = "negative_to_match_px"
_RANGE_TAGS = [f"{start:02d}_to_{stop}_px" for start, stop in DISPLACEMENT_RANGES]
_MAX_SUMMARY_PAIRS = 8
_MAX_DISTRACTOR_ANCHORS = 128  # per pair
_MAX_LOG_INTERVAL = 10  # steps
_MIN_LOGS_PER_EPOCH = 4
_PRINTED_METRICS = (
    "loss",
    "val_loss",
    "val_distractors",
    "val_epe",
    "val_outliers",
    "val_flow_epe",
    "val_flow_outliers",
    "R",
)

# Writes summaries to the default writer, and returns metrics to add to those of the epoch.
type SummaryFunction = Callable[[], MetricValues]


def make_flow_summary(validator: FlowValidator) -> SummaryFunction:
    """Makes a summary with the image, estimated flow and ground truth of each of the `validator`'s previews."""

    def write_flow_images() -> MetricValues:
        for index, (image1, flow, ground_truth) in enumerate(validator.previews):
            scale = compute_color_scale(ground_truth.flow[ground_truth.valid])
            tiles = [to_uint8(image1), colorize(flow, scale), colorize(ground_truth.flow, scale, ground_truth.valid)]
            tf.summary.image(f"frame_flow_truth/{index}", np.hstack(tiles)[None])
        return {}

    return write_flow_images


def make_triplet_summary(
    dataset: tf.data.Dataset, statistics_fn: Callable[[TrainingSample], dict[str, tf.Tensor]]
) -> SummaryFunction:
    """Makes a summary with a histogram of each triplet statistic, and the negatives' distance by displacement range.

    Args:
        dataset: The validation samples.
        statistics_fn: Returns float32 [N, ...] tensors by tag, including `DISPLACEMENT_TAG` and
            `NEGATIVE_DISTANCE_TAG`.
    """
    traced_fn = tf.function(statistics_fn, input_signature=[dataset.element_spec], autograph=False)

    def write_histograms() -> MetricValues:
        results = [traced_fn(sample) for sample in dataset.take(_MAX_SUMMARY_PAIRS)]
        values_by_tag = {}
        for tag in results[0]:
            values_by_tag[tag] = np.concatenate([result[tag] for result in results])
            tf.summary.histogram(tag, values_by_tag[tag])
        range_indices = np.digitize(values_by_tag[DISPLACEMENT_TAG], DISPLACEMENT_EDGES[1:])
        for range_index in np.unique(range_indices):
            mean_distance = values_by_tag[NEGATIVE_DISTANCE_TAG][range_indices == range_index].mean()
            tf.summary.scalar(f"negative_distance_by_displacement/{_RANGE_TAGS[range_index]}", mean_distance)
        return {}

    return write_histograms


def make_distractor_summary(dataset: tf.data.Dataset, network: DescriptorNetwork) -> SummaryFunction:
    """Makes a summary with the paper's distractor count, estimated from the same pixels in every epoch."""
    describer = PixelDescriber(network)
    config = DistractorConfig(max_anchors=_MAX_DISTRACTOR_ANCHORS, max_candidates=network.max_summary_points)

    def write_distractor_counts() -> MetricValues:
        samples = list(dataset.take(_MAX_SUMMARY_PAIRS))
        crop_offsets = [sample.get_crop_offset().numpy() for sample in samples]
        table = sum_distractors(describer, map(to_flow_pair, samples), config, crop_offsets=crop_offsets).to_table()
        *range_counts, overall_count = table["match"].values()
        for tag, count in zip(_RANGE_TAGS, range_counts, strict=True):
            if count is not None:
                tf.summary.scalar(f"distractors/{tag}", count)
        return {} if overall_count is None else {"val_distractors": overall_count}

    return write_distractor_counts


def _is_superseded(record: bytes, first_step: int) -> bool:
    event = tf.compat.v1.Event.FromString(record)
    return any(
        event.step >= first_step or value.tag == hparams_metadata.SESSION_START_INFO_TAG
        for value in event.summary.value
    )


def _discard_superseded_events(log_directory: Location, *, first_step: int) -> None:
    """Removes what a resumed run writes again: the hyperparameters, and all summaries from `first_step` on."""
    event_paths = [log_directory / name for name in files.list_visible_names(log_directory) if "tfevents" in name]
    for path in event_paths:
        dataset = tf.data.TFRecordDataset(str(path)).ignore_errors()  # a killed run may leave a truncated record
        records = list(dataset.as_numpy_iterator())
        kept_records = [record for record in records if not _is_superseded(record, first_step)]
        if len(kept_records) < len(records):
            with files.write_atomically(path) as temporary_path, tf.io.TFRecordWriter(str(temporary_path)) as writer:
                for record in kept_records:
                    writer.write(record)


def _to_epoch_tag(metric_name: str) -> str:
    if metric_name.startswith("val_"):
        return f"validation/{metric_name.removeprefix('val_')}"
    return f"train/{metric_name}"


class TensorBoardCallback(keras.callbacks.Callback):
    """A callback that writes the hyperparameters, step metrics every few steps, and each epoch's summaries.

    Args:
        log_directory: The directory of the event files.
        config: The run's options.
        summary_fns: The summaries to write after each validation.
        hyperparameters: The values for TensorBoard's HParams table.
        completed_steps: The step count of the checkpoint that the run starts from.
    """

    def __init__(
        self,
        log_directory: Location,
        config: TrainConfig,
        *,
        summary_fns: list[SummaryFunction],
        hyperparameters: dict[str, Any],
        completed_steps: int,
    ) -> None:
        super().__init__()
        _discard_superseded_events(log_directory, first_step=completed_steps + 1 if completed_steps else 0)
        self._writer = tf.summary.create_file_writer(str(log_directory))
        self._summary_fns = summary_fns
        self._config = config
        self._step = completed_steps
        self._log_interval = min(_MAX_LOG_INTERVAL, max(1, config.steps_per_epoch // _MIN_LOGS_PER_EPOCH))
        self._interval_losses: list[tf.Tensor] = []
        self._interval_start = time.perf_counter()
        with self._writer.as_default():
            hparams_summary.hparams(hyperparameters)

    def on_epoch_begin(self, epoch: int) -> None:
        self._interval_start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Metrics) -> None:
        self._step += 1
        self._interval_losses.append(logs["loss"])
        epoch_step = batch + 1
        if epoch_step % self._log_interval and epoch_step < self._config.steps_per_epoch:
            return
        mean_loss = statistics.fmean(map(float, self._interval_losses))  # waits for the device
        interval_end = time.perf_counter()
        pair_count = len(self._interval_losses) * self._config.pairs_per_step
        with self._writer.as_default(step=self._step):
            tf.summary.scalar("step/loss", mean_loss)
            tf.summary.scalar("step/learning_rate", logs["learning_rate"])
            tf.summary.scalar("step/gradient_norm", logs["gradient_norm"])
            tf.summary.scalar("step/pairs_per_second", pair_count / (interval_end - self._interval_start))
        self._interval_losses = []
        self._interval_start = interval_end

    def write_metrics(self, logs: MetricValues) -> None:
        """Writes the summaries and `logs` at the current step, and adds the summaries' metrics to `logs`."""
        with self._writer.as_default(step=self._step):
            for summary_fn in self._summary_fns:
                logs |= summary_fn()
            for name, value in logs.items():
                tf.summary.scalar(_to_epoch_tag(name), value)
        self._writer.flush()

    def on_epoch_end(self, epoch: int, logs: MetricValues) -> None:
        self.write_metrics(logs)

    def on_train_end(self, logs: MetricValues) -> None:
        self._writer.close()


def print_metrics(metrics: MetricValues, *, epoch: int, epoch_count: int) -> None:
    """Prints the main `metrics` after `epoch` epochs on one line."""
    text = "  ".join(f"{name} {metrics[name]:.3f}" for name in _PRINTED_METRICS if name in metrics)
    with tqdm.tqdm.external_write_mode():
        print(f"epoch {epoch}/{epoch_count}  {text}", flush=True)


class ProgressCallback(keras.callbacks.Callback):
    """A callback that shows one progress bar for the whole run, and prints a line for each epoch."""

    def __init__(self, config: TrainConfig, *, completed_steps: int) -> None:
        super().__init__()
        self._epoch_count = config.epoch_count
        self._progress_bar = track_progress(
            range(config.step_count), label="train", total=config.step_count, initial=completed_steps, unit="step"
        )

    def on_train_batch_end(self, batch: int, logs: Metrics) -> None:
        self._progress_bar.update()

    def on_epoch_end(self, epoch: int, logs: MetricValues) -> None:
        print_metrics(logs, epoch=epoch + 1, epoch_count=self._epoch_count)

    def on_train_end(self, logs: MetricValues) -> None:
        self._progress_bar.close()
