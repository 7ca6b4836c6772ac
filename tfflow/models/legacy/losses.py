"""The loss of one update, against dense ground truth."""

from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import OUTLIER_THRESHOLD, Metrics, TrainingExample, compute_weighted_mean
from tfflow.models.legacy.flow_update import Proposals
from tfflow.models.legacy.motion_features import FlowEstimate

_PROPOSAL_WEIGHT = 0.15
_CROSS_ENTROPY_WEIGHT = 0.3
_LINEAR_PENALTY_WEIGHT = 0.01
_EPE_EPSILON = 1e-4  # px^2; keeps the gradient finite at zero error


class LossTarget(NamedTuple):
    """The ground truth at one stride."""

    flow: tf.Tensor  # float32 [B, h, w, 2], px
    occluded: tf.Tensor  # float32 [B, h, w] in 0..1
    valid: tf.Tensor  # float32 [B, h, w], 0 or 1


def make_loss_target(example: TrainingExample, *, stride: int) -> LossTarget:
    """Averages the valid ground truth of the four image pixels at the center of each feature-map pixel."""
    valid = tf.cast(example.valid, tf.float32)[..., None]
    occluded = tf.cast(example.occluded, tf.float32)[..., None]
    masked = valid * tf.concat([example.flow, occluded, valid], axis=-1)
    center_offsets = (stride // 2 - 1, stride // 2)
    sums = tf.add_n([masked[:, y::stride, x::stride] for y in center_offsets for x in center_offsets])
    means = tf.math.divide_no_nan(sums, sums[..., 3:])
    return LossTarget(flow=means[..., :2], occluded=means[..., 2], valid=means[..., 3])


def _compute_epe(flow: tf.Tensor, ground_truth: tf.Tensor) -> tf.Tensor:
    dx, dy = tf.unstack(flow - ground_truth, axis=-1)
    return tf.sqrt(dx * dx + dy * dy + _EPE_EPSILON)


def _compute_penalty(epe: tf.Tensor) -> tf.Tensor:
    """Applies a concave penalty, which favors one motion over the mean of two. Its linear term serves large errors."""
    return tf.math.log1p(epe) + _LINEAR_PENALTY_WEIGHT * epe


def compute_update_loss(
    estimate: FlowEstimate, proposals: Proposals, *, target: LossTarget, upsampled_target: LossTarget
) -> tf.Tensor:
    """Computes the loss on an update's flow, logits, candidates and affine fits.

    Args:
        estimate: The result of the update.
        proposals: The flows that it has blended.
        target: The ground truth at the level's stride.
        upsampled_target: The ground truth at half that stride.

    Returns:
        Float32 [B].
    """
    epe = _compute_epe(estimate.upsampled_flow, upsampled_target.flow)
    labels = tf.stack([tf.cast(epe < OUTLIER_THRESHOLD, tf.float32), upsampled_target.occluded], axis=-1)
    cross_entropy = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels, estimate.logits), axis=-1)
    candidate_penalties = _compute_penalty(_compute_epe(proposals.candidates, target.flow[:, :, :, None]))
    candidate_loss = tf.reduce_sum(proposals.candidate_weights * candidate_penalties, axis=-1)
    fit_losses = [_compute_penalty(_compute_epe(flow, target.flow)) for flow in proposals.affine_flows]
    proposal_loss = tf.add_n([candidate_loss, *fit_losses])
    output_loss = _compute_penalty(epe) + _CROSS_ENTROPY_WEIGHT * cross_entropy
    mean_output_loss = compute_weighted_mean(output_loss, upsampled_target.valid)
    return mean_output_loss + _PROPOSAL_WEIGHT * compute_weighted_mean(proposal_loss, target.valid)


def compute_flow_metrics(estimate: FlowEstimate, upsampled_target: LossTarget) -> Metrics:
    """Computes the mean "epe" in px and the percentage of "outliers" of the upsampled flow, each float32 [B]."""
    epe = _compute_epe(estimate.upsampled_flow, upsampled_target.flow)
    outlier_percentage = 100 * tf.cast(epe > OUTLIER_THRESHOLD, tf.float32)
    return {
        "epe": compute_weighted_mean(epe, upsampled_target.valid),
        "outliers": compute_weighted_mean(outlier_percentage, upsampled_target.valid),
    }
