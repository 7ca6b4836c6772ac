"""Measures the error of the flow that a run's networks estimate on the validation pairs."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.evaluation import metrics
from tfflow.models.base import FlowModel
from tfflow.training.samples import TrainingSample

type MetricValues = dict[str, float]

_MAX_PREVIEW_COUNT = 4


class FlowPreview(NamedTuple):
    """A validation crop and its motion in the uncropped images, for TensorBoard."""

    image1: np.ndarray  # float32 [H, W, 3], standardized
    flow: np.ndarray  # float32 [H, W, 2], px
    ground_truth: GroundTruth


def to_flow_pair(sample: TrainingSample, *, offset: np.ndarray | float = 0.0) -> FlowPair:
    """Converts `sample` to NumPy arrays, and subtracts `offset` [2], in px, from its flow."""
    ground_truth = GroundTruth(sample.flow.numpy() - offset, sample.valid.numpy(), sample.occluded.numpy())
    return FlowPair(sample.image1.numpy(), sample.image2.numpy(), ground_truth)


class FlowValidator:
    """The flow metrics of `model`, which shares its variables with the networks in training, on a validation dataset.

    Attributes:
        previews: The first few pairs of the latest `compute_metrics` call.
    """

    def __init__(self, dataset: tf.data.Dataset, model: FlowModel) -> None:
        self._dataset = dataset
        self._model = model
        self.previews: list[FlowPreview] = []

    def compute_metrics(self) -> MetricValues:
        """Computes "val_flow_epe" in px and "val_flow_outliers" in percent, each a mean over the pairs."""
        self.previews = []
        pair_scores = []
        for sample in self._dataset:
            offset = sample.get_crop_offset().numpy()
            pair = to_flow_pair(sample, offset=offset)
            outputs = self._model([pair.image1[None], pair.image2[None]])
            flow = outputs["flow"][0].numpy() - offset
            pair_scores.append(metrics.score_pair("", flow, pair.ground_truth))
            if len(self.previews) < _MAX_PREVIEW_COUNT:
                self.previews.append(FlowPreview(pair.image1, flow, pair.ground_truth))
        means = metrics.compute_generic_metrics(pair_scores)
        return {f"val_flow_{name}": value for name, value in means.items() if value is not None}
