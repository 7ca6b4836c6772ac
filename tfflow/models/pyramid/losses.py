"""The training loss of the flow updates against dense ground truth. Tensors are channels-first [..., B, h, w]."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import (
    OUTLIER_THRESHOLD,
    FeatureMaps,
    LossOutput,
    Metrics,
    TrainingExample,
    compute_weighted_mean,
)
from tfflow.models.pyramid.sparse_attention import compute_motion_contrast
from tfflow.models.pyramid.update_block import FlowUpdate, upsample_flow
from tfflow.ops import channels_first

_SMALL_OBJECT_OFFSETS = ((16, 0), (0, 16), (11, 11), (11, -11))  # An object thinner than one of these is small.
_SMALL_OBJECT_WEIGHT = 4.0  # Added to the loss weight of 1 that every valid pixel has.
_SMALL_OBJECT_POOLING_WEIGHT = 100  # Added to a pixel's weight of 1 when the ground truth is downsampled.
_LOG_PENALTY_SCALE = 0.2  # The error, in pixels of the estimate's grid, from which the penalty is clearly concave.
_LINEAR_PENALTY_WEIGHT = 0.03  # Per image pixel of error.
_PROPOSAL_LOSS_WEIGHT = 0.15
_CROSS_ENTROPY_WEIGHT = 0.3
_EPE_EPSILON = 1e-5  # Keeps the gradient of the square root finite.


class LossTarget(NamedTuple):
    """The ground truth at one stride.

    Attributes:
        flow: Float32 [2, B, h, w], in image pixels.
        occluded: Float32 [B, h, w] in [0, 1].
        valid: Float32 [B, h, w], 1 where the flow is known and 0 elsewhere.
        small_object_mask: Float32 [B, h, w] in [0, 1], a soft mask of small or thin, independently moving objects.
    """

    flow: tf.Tensor
    occluded: tf.Tensor
    valid: tf.Tensor
    small_object_mask: tf.Tensor

    @property
    def weights(self) -> tf.Tensor:
        """The loss weight of each pixel, float32 [B, h, w]."""
        return self.valid * (1 + _SMALL_OBJECT_WEIGHT * self.small_object_mask)


def make_loss_target(flow: tf.Tensor, *, occluded: tf.Tensor, valid: tf.Tensor) -> LossTarget:
    """Converts ground truth to channels-first, and finds its small objects.

    Args:
        flow: Float32 [B, H, W, 2], in pixels.
        occluded: Bool [B, H, W].
        valid: Bool [B, H, W].

    Returns:
        The target at stride 1.
    """
    flow = channels_first.from_channels_last(flow)
    valid = tf.cast(valid, tf.float32)
    contrast = compute_motion_contrast(flow, _SMALL_OBJECT_OFFSETS, valid)
    small_object_mask = tf.clip_by_value(contrast / 2 - 0.1, 0.0, 1.0)  # A ramp from 0.2 to 2.2 squared pixels.
    return LossTarget(flow, tf.cast(occluded, tf.float32), valid, small_object_mask)


def _downsample_target(target: LossTarget, stride: int) -> LossTarget:
    """Averages the four pixels at the center of each block, where a small object outweighs its background."""
    if stride == 1:
        return target
    weights = target.valid * (1 + _SMALL_OBJECT_POOLING_WEIGHT * target.small_object_mask)
    values = [target.flow, target.occluded, target.small_object_mask, tf.ones_like(weights)]
    weighted_values = channels_first.concat_channels(values) * weights
    center_offsets = (stride // 2 - 1, stride // 2)
    sums = tf.add_n([weighted_values[..., y::stride, x::stride] for y in center_offsets for x in center_offsets])
    means = tf.math.divide_no_nan(sums, sums[4])  # The last channel is the sum of the weights.
    return LossTarget(flow=means[:2], occluded=means[2], small_object_mask=means[3], valid=means[4])


def _compute_epe(flow: tf.Tensor, target: LossTarget) -> tf.Tensor:
    """Computes the endpoint error of `flow` [2, B, h, w], or of K flows [2, K, B, h, w], in image pixels."""
    target_flow = target.flow if flow.shape.rank == 4 else target.flow[:, None]
    difference = flow - target_flow
    return tf.sqrt(tf.reduce_sum(difference * difference, axis=0) + _EPE_EPSILON)


def _compute_robust_penalty(epe: tf.Tensor, *, stride: int) -> tf.Tensor:
    """Computes a concave penalty, under which selecting one motion beats averaging two.

    The linear term keeps a gradient on large errors.
    """
    return tf.math.log1p(epe / (_LOG_PENALTY_SCALE * stride)) + _LINEAR_PENALTY_WEIGHT * epe


def compute_flow_metrics(flow: tf.Tensor, target: LossTarget) -> Metrics:
    """Computes the accuracy of a flow over the valid pixels.

    Args:
        flow: Float32 [2, B, H, W], in pixels.
        target: The ground truth at stride 1.

    Returns:
        Float32 [B] each: the mean endpoint error in pixels, and the percentages of outliers overall and on small
        objects.
    """
    epe = _compute_epe(flow, target)
    outlier_percentage = 100 * tf.cast(epe > OUTLIER_THRESHOLD, tf.float32)
    return {
        "epe": compute_weighted_mean(epe, target.valid),
        "outliers": compute_weighted_mean(outlier_percentage, target.valid),
        "small_outliers": compute_weighted_mean(outlier_percentage, target.valid * target.small_object_mask),
    }


class SequenceLoss:
    """The loss of all updates of one forward pass, accumulated stage by stage.

    Attributes:
        target: The ground truth of the example, at stride 1.
    """

    def __init__(self, example: TrainingExample) -> None:
        self.target = make_loss_target(example.flow, occluded=example.occluded, valid=example.valid)
        self._get_target = functools.cache(functools.partial(_downsample_target, self.target))
        self._update_fraction = example.update_fraction
        self._stage_losses: Metrics = {}

    def _compute_update_loss(self, update: FlowUpdate, guide: tf.Tensor, *, stride: int) -> tf.Tensor:
        """Computes the loss [B] of an update's upsampled flow, confidence and occlusion, and of its proposals."""
        fine_stride = stride // 2
        fine_target = self._get_target(fine_stride)
        flow, logits = upsample_flow(update.flow, update.upsampling_logits, guide)
        epe = _compute_epe(fine_stride * flow, fine_target)
        labels = tf.stack([tf.cast(epe < OUTLIER_THRESHOLD, tf.float32), fine_target.occluded])
        cross_entropy = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits), axis=0)
        pixel_losses = _compute_robust_penalty(epe, stride=fine_stride) + _CROSS_ENTROPY_WEIGHT * cross_entropy
        loss = compute_weighted_mean(pixel_losses, fine_target.weights)
        if update.proposals is None:
            return loss

        # Each proposal is supervised separately. Otherwise one that is never selected would never improve.
        target = self._get_target(stride)

        def compute_penalty(proposed_flow: tf.Tensor) -> tf.Tensor:
            return _compute_robust_penalty(_compute_epe(stride * proposed_flow, target), stride=fine_stride)

        candidate_flows, candidate_weights, fitted_flows = update.proposals
        candidate_penalty = tf.reduce_sum(candidate_weights * compute_penalty(candidate_flows), axis=0)
        fit_penalties = [compute_penalty(fitted_flow) for fitted_flow in fitted_flows]
        proposal_loss = compute_weighted_mean(tf.add_n([candidate_penalty, *fit_penalties]), target.weights)
        return loss + _PROPOSAL_LOSS_WEIGHT * proposal_loss

    def add_stage(self, updates: Sequence[FlowUpdate], guide: tf.Tensor, *, stride: int) -> None:
        """Records the mean loss of the updates of one stage.

        Args:
            updates: The updates, on a grid [B, h, w].
            guide: Float32 [B, 2h, 2w], the guide for their upsampling.
            stride: The stride of that grid, relative to the example.
        """
        update_losses = [self._compute_update_loss(update, guide, stride=stride) for update in updates]
        self._stage_losses[f"flow_loss_stride{stride}"] = tf.add_n(update_losses) / len(update_losses)

    def select_exit_update(self, updates: Sequence[FlowUpdate]) -> FlowUpdate:
        """Selects, for each example, the first of a stage's `updates` that completes its `update_fraction`.

        An early exit trains the next stage on the less accurate flow that it receives in a faster preset.
        """
        selected = updates[-1]
        for count in range(len(updates) - 1, 0, -1):
            early = updates[count - 1]
            exits = tf.reshape(self._update_fraction <= count / len(updates), [-1, 1, 1])
            selected = FlowUpdate(
                flow=tf.where(exits, early.flow, selected.flow),
                hidden_state=tf.where(exits[..., None], early.hidden_state, selected.hidden_state),
                upsampling_logits=tf.where(exits, early.upsampling_logits, selected.upsampling_logits),
            )
        return selected

    def make_output(self, feature_maps: tuple[FeatureMaps, FeatureMaps], flow_metrics: Metrics) -> LossOutput:
        """Sums the losses of the recorded stages, and bundles them with `feature_maps` and `flow_metrics`."""
        total_loss = tf.add_n(list(self._stage_losses.values()))
        metrics = {"loss": total_loss, **self._stage_losses, **flow_metrics}
        anchor_weights = self.target.weights * (1 - self.target.occluded)
        return LossOutput(metrics, feature_maps, anchor_weights)
