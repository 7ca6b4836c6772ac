"""Variational refinement: a subpixel update at stride 2, whose weights an update block predicts.

Tensors are channels-first [..., B, h, w]. The constants named `_DEFAULT_*` give the behavior for a prediction of 0.
"""

import tensorflow as tf

from tfflow.models.pyramid.channel_layout import NamedChannels, concat_named_channels
from tfflow.models.pyramid.config import VARIATIONAL_STRIDE
from tfflow.ops import channels_first, variational
from tfflow.ops.variational import DataTerm

_DATA_TERM_NAMES = ("block_mean", "within_block")  # In the order of `compute_data_terms`.
_RIGHT_AND_BOTTOM_OFFSETS = ((1, 0), (0, 1))

FEATURE_LAYOUT = {
    "block_mean_structure_tensor": 3,
    "block_mean_rhs": 2,
    "block_mean_log_energies": 2,
    "within_block_structure_tensor": 3,
    "within_block_rhs": 2,
    "within_block_log_energies": 2,
    "flow_differences": 2 * len(_RIGHT_AND_BOTTOM_OFFSETS),
    "residuals": len(channels_first.BLOCK_OFFSETS),
}
PREDICTION_LAYOUT = {
    "data_weights": len(_DATA_TERM_NAMES),
    "rhs_gain": 1,
    "damping": 1,
    "smoothness_weights": len(_RIGHT_AND_BOTTOM_OFFSETS),
}

_NOISE_FLOOR = 0.02  # The image gradient, in standard deviations per pixel, below which it says little about motion.
_RESIDUAL_PENALTY = 4.0  # How strongly its own squared residual reduces the weight of a data term.
_CHARBONNIER_EPSILON = 0.15  # The flow difference between neighbors, in pixels, from which smoothing weakens.
_DEFAULT_DAMPING = 0.15
_DEFAULT_SMOOTHNESS_WEIGHT = 0.3
_MAX_LOG_FACTOR = 5.0


def linearize_energy(
    gray1: tf.Tensor, gray2: tf.Tensor, flow: tf.Tensor
) -> tuple[tf.Tensor, list[DataTerm], tf.Tensor]:
    """Linearizes the data terms and the total variation about the current flow.

    Args:
        gray1: Float32 [B, 2h, 2w], the standardized image1 in grayscale.
        gray2: Float32 [B, 2h, 2w], the standardized image2 in grayscale.
        flow: Float32 [2, B, h, w], in pixels of its own grid.

    Returns:
        The input of the update block, float32 [C, B, h, w] in the order of `FEATURE_LAYOUT`; the two data terms,
        normalized to pixels of motion; and the total variation weights to the right and bottom neighbors, float32
        [2, B, h, w].
    """
    image_flow = flow * VARIATIONAL_STRIDE
    template = variational.make_template(variational.blur_image(gray1))
    residuals = variational.compute_residuals(template, variational.blur_image(gray2), image_flow)

    features = {}  # The constant factors and offsets bring each feature to about unit range.
    data_terms = []
    for name, term in zip(_DATA_TERM_NAMES, variational.compute_data_terms(template, residuals), strict=True):
        gradient_energy = term.structure_tensor[0] + term.structure_tensor[1] + _NOISE_FLOOR**2
        scale = 1 / (gradient_energy + _RESIDUAL_PENALTY * term.squared_residual)
        normalized = DataTerm(term.structure_tensor * scale, term.rhs * scale, term.squared_residual * scale)
        data_terms.append(normalized)
        energies = tf.stack([gradient_energy, term.squared_residual + _NOISE_FLOOR**2 / 4])
        features[f"{name}_structure_tensor"] = 2 * normalized.structure_tensor
        features[f"{name}_rhs"] = 6 * normalized.rhs
        features[f"{name}_log_energies"] = 0.3 * tf.math.log(energies) + 1.2

    neighbor_flows = tf.stack(channels_first.gather_neighbors(image_flow, _RIGHT_AND_BOTTOM_OFFSETS), axis=1)
    flow_differences = neighbor_flows - image_flow[:, None]
    squared_differences = tf.reduce_sum(flow_differences * flow_differences, axis=0)
    total_variation_weights = tf.math.rsqrt(squared_differences + _CHARBONNIER_EPSILON**2)
    features["flow_differences"] = tf.nn.softsign(2 * flow_differences)
    features["residuals"] = 2 * tf.nn.softsign(4 * tf.abs(residuals))
    return concat_named_channels(features, FEATURE_LAYOUT), data_terms, total_variation_weights


def _to_bounded_factor(logits: tf.Tensor) -> tf.Tensor:
    return tf.exp(_MAX_LOG_FACTOR * tf.nn.softsign(logits * (2 / _MAX_LOG_FACTOR)))


def minimize_energy(
    flow: tf.Tensor,
    data_terms: list[DataTerm],
    total_variation_weights: tf.Tensor,
    predictions: NamedChannels,
    iteration_count: int,
) -> tf.Tensor:
    """Weights the terms of the linearized energy by the update block's predictions, and solves for the flow.

    Args:
        flow: Float32 [2, B, h, w], in pixels of its own grid.
        data_terms: The result of `linearize_energy`.
        total_variation_weights: Float32 [2, B, h, w], the result of `linearize_energy`.
        predictions: The groups of `PREDICTION_LAYOUT`.
        iteration_count: The number of Jacobi iterations.

    Returns:
        The refined flow, with the shape and the unit of `flow`.
    """
    mean_term, detail_term = data_terms
    mean_weight, detail_weight = tf.unstack(_to_bounded_factor(predictions["data_weights"]))
    structure_tensor = mean_weight * mean_term.structure_tensor + detail_weight * detail_term.structure_tensor
    rhs = (mean_weight * mean_term.rhs + detail_weight * detail_term.rhs) * (1 + predictions["rhs_gain"] / 2)
    smoothness_factors = _DEFAULT_SMOOTHNESS_WEIGHT * _to_bounded_factor(predictions["smoothness_weights"])
    increment = variational.solve_flow_increment(
        VARIATIONAL_STRIDE * flow,
        structure_tensor=structure_tensor,
        rhs=rhs,
        damping=_DEFAULT_DAMPING * _to_bounded_factor(predictions["damping"][0]),
        smoothness_weights=smoothness_factors * total_variation_weights,
        iteration_count=iteration_count,
    )
    return flow + increment / VARIATIONAL_STRIDE
