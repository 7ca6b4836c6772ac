"""Applies an update block's predictions to the flow.

The network mostly weights motion features and neighboring vectors. Its only free residual is scaled by the mismatch,
so identical images keep a zero flow for any weights.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfflow.models.legacy.config import DecoderLevelConfig, UpdateGains
from tfflow.models.legacy.motion_features import FlowEstimate, MotionFeatures
from tfflow.ops import sampling
from tfflow.ops.affine_fit import fit_affine_flow
from tfflow.runtime.shapes import get_shape

_MAX_LOG_WEIGHT = 10.0  # of a pixel in an affine fit
_MAX_EDGE_COST = 12.0
_EDGE_COST_LOGIT_OFFSET = 2.5  # about log(_MAX_EDGE_COST), so that a zero prediction gives about exp(fit_log_cost)

# The weights of three neighbors along one axis, for each half of a pixel. They have the centroid of linear
# interpolation, but no zero, which a predicted logit could not raise.
_LINEAR_WEIGHTS = np.array([[0.27, 0.71, 0.02], [0.02, 0.71, 0.27]])
_BILINEAR_LOGITS = np.log(np.einsum("ay,bx->abyx", _LINEAR_WEIGHTS, _LINEAR_WEIGHTS)).reshape(4, 9).astype(np.float32)

Predictions = dict[str, tf.Tensor]  # float32 [B, h, w, C], with the names and sizes of `get_prediction_channels`


class Proposals(NamedTuple):
    """The flows that an update has blended, each of which has its own loss term. Vectors are in px."""

    candidates: tf.Tensor  # [B, h, w, K, 2]
    candidate_weights: tf.Tensor  # [B, h, w, K], summing to 1
    affine_flows: list[tf.Tensor]  # each [B, h, w, 2]


def get_prediction_channels(level: DecoderLevelConfig) -> dict[str, int]:
    """Returns the channel count of each prediction, in the order of the update block's output channels."""
    channels = {
        "residual": 2,
        "peak_gain": 1,
        "newton_gain": 1,
        "candidate_logits": level.candidate_count,
        "score_gain": 1,
        "upsampling_logits": _BILINEAR_LOGITS.size,
        "logits": 2 * 4,  # confidence and occlusion, for each of the four upsampled pixels
    }
    fit_count = len(level.fit_log_costs)
    if fit_count:
        channels |= {"fit_weights": fit_count, "edge_costs": 2 * fit_count, "blend_logits": fit_count + 1}
    return channels


def upsample_convex(flow: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Doubles the resolution, with each output vector a convex combination of 3x3 input vectors.

    Args:
        flow: Float32 [B, h, w, 2].
        logits: Float32 [B, h, w, 4 * 9]. Zeros interpolate linearly.

    Returns:
        Float32 [B, 2h, 2w, 2], in the unit of `flow`.
    """
    weights = tf.nn.softmax(tf.reshape(logits, [-1, 4, 9]) + _BILINEAR_LOGITS)
    neighbors = tf.reshape(sampling.gather_neighbors(flow, sampling.make_window_offsets(1)), [-1, 1, 9, 2])
    blocks = _blend_vectors(neighbors, weights)
    return tf.nn.depth_to_space(tf.reshape(blocks, [*get_shape(flow)[:3], 4 * 2]), 2)


def _blend_vectors(vectors: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Computes the sum [..., 2] of `vectors` [..., K, 2] with `weights` [..., K]."""
    components = [tf.reduce_sum(weights * component, axis=-1) for component in tf.unstack(vectors, axis=-1)]
    return tf.stack(components, axis=-1)


def _fit_affine_flows(level: DecoderLevelConfig, flow: tf.Tensor, predictions: Predictions) -> list[tf.Tensor]:
    fit_count = len(level.fit_log_costs)
    log_weights = _MAX_LOG_WEIGHT * tf.tanh(predictions["fit_weights"] * 0.2)
    fit_weights = tf.split(tf.exp(log_weights), fit_count, axis=-1)
    fit_cost_logits = tf.split(2 * predictions["edge_costs"], fit_count, axis=-1)
    affine_flows = []
    for weights, cost_logits, log_cost in zip(fit_weights, fit_cost_logits, level.fit_log_costs, strict=True):
        edge_costs = _MAX_EDGE_COST * tf.sigmoid(cost_logits + (log_cost - _EDGE_COST_LOGIT_OFFSET))
        affine_flows.append(fit_affine_flow(flow, weights, edge_costs).flow)
    return affine_flows


def apply_update(
    level: DecoderLevelConfig,
    gains: UpdateGains,
    estimate: FlowEstimate,
    motion: MotionFeatures,
    predictions: Predictions,
) -> tuple[FlowEstimate, Proposals]:
    """Blends each corrected vector with its candidates, and the result with local affine fits.

    Args:
        level: The level to update.
        gains: The decoder's gains.
        estimate: The current flow.
        motion: The motion features of `estimate`.
        predictions: The update block's outputs for `motion`.

    Returns:
        The new estimate, with the shapes of `estimate`, and the flows that were blended.
    """
    residual = gains.residual * predictions["residual"] + (gains.peak + predictions["peak_gain"]) * motion.peak_offset
    correction = motion.mismatch * residual + (gains.newton + predictions["newton_gain"]) * motion.newton_step
    current_mask = tf.one_hot(0, level.candidate_count)
    offsets = motion.candidate_offsets + current_mask[:, None] * tf.expand_dims(correction, 3)
    candidates = tf.expand_dims(estimate.flow, 3) + level.stride * offsets
    scores = (gains.score + predictions["score_gain"]) * motion.candidate_logits
    candidate_logits = 2 * predictions["candidate_logits"] + scores + gains.current_flow_bias * current_mask
    candidate_weights = tf.nn.softmax(candidate_logits)
    flow = _blend_vectors(candidates, candidate_weights)

    affine_flows = []
    if level.fit_log_costs:
        affine_flows = _fit_affine_flows(level, flow, predictions)
        flow = _blend_vectors(tf.stack([flow, *affine_flows], axis=3), tf.nn.softmax(2 * predictions["blend_logits"]))

    upsampled_flow = upsample_convex(flow, 2 * predictions["upsampling_logits"])
    logits = tf.nn.depth_to_space(2 * predictions["logits"], 2)
    return FlowEstimate(flow, upsampled_flow, logits), Proposals(candidates, candidate_weights, affine_flows)
