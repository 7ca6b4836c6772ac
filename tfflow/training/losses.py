"""Triplet losses on descriptor distances. Importing this module does not import TensorFlow.

D+ is the descriptor distance from an anchor to its true match, D- that to a negative, and m the margin. Every
`compute_*_loss` function has the signature that `register_loss` describes.
"""

from __future__ import annotations  # dataclasses evaluate their annotations, which would import TensorFlow

import dataclasses
from collections.abc import Callable

from tfflow.core.lazy import tf
from tfflow.training.registration import check_registration

SOFTMAX_TEMPERATURE = 0.48  # in units of m^2, so that it follows the scale of the descriptors
_MIN_SQUARED_DISTANCE = 1e-8

type LossFunction = Callable[[tf.Tensor, tf.Tensor, float], tf.Tensor]


def compute_safe_sqrt(values: tf.Tensor) -> tf.Tensor:
    """Computes the elementwise square root, with a finite gradient at zero."""
    return tf.sqrt(tf.maximum(values, _MIN_SQUARED_DISTANCE))


def compute_drlim_loss(squared_positive: tf.Tensor, squared_negatives: tf.Tensor, margin: float) -> tf.Tensor:
    """Computes the mean of D+^2 / 2 and max(0, m - D-)^2 / 2, as in a batch of equally many matches and non-matches."""
    violations = tf.nn.relu(margin - compute_safe_sqrt(squared_negatives))
    return (squared_positive + tf.reduce_mean(tf.square(violations), axis=1)) / 4


def compute_cent_loss(squared_positive: tf.Tensor, squared_negatives: tf.Tensor, margin: float) -> tf.Tensor:
    """Computes the mean of D+^2 / 2 and max(0, m^2 - D-^2) / 2."""
    violations = tf.nn.relu(margin**2 - squared_negatives)
    return (squared_positive + tf.reduce_mean(violations, axis=1)) / 4


def compute_doubled_cent_loss(squared_positive: tf.Tensor, squared_negatives: tf.Tensor, margin: float) -> tf.Tensor:
    """Computes the mean of D+^2 and max(0, m^2 - D-^2): the paper's CENT+SD omits the factors of 1/2."""
    return 2 * compute_cent_loss(squared_positive, squared_negatives, margin)


def compute_hinge_loss(squared_positive: tf.Tensor, squared_negatives: tf.Tensor, margin: float) -> tf.Tensor:
    """Computes max(0, m + D+ - D-), averaged over each anchor's negatives."""
    threshold = margin + compute_safe_sqrt(squared_positive)[:, None]
    violations = tf.nn.relu(threshold - compute_safe_sqrt(squared_negatives))
    return tf.reduce_mean(violations, axis=1)


def compute_softmax_loss(squared_positive: tf.Tensor, squared_negatives: tf.Tensor, margin: float) -> tf.Tensor:
    """Computes the cross-entropy of classifying the true match among its negatives."""
    squared_distances = tf.concat([squared_positive[:, None], squared_negatives], axis=1)
    logits = squared_distances * (-1 / (SOFTMAX_TEMPERATURE * margin**2))
    labels = tf.zeros_like(squared_positive, tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _compute_weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(weights * values), tf.reduce_sum(weights))


def _compute_standard_deviation(distances: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Computes the standard deviation of all `distances` [N, K], whose rows have the `weights` [N]."""
    mean = _compute_weighted_mean(tf.reduce_mean(distances, axis=1), weights)
    variance = _compute_weighted_mean(tf.reduce_mean(tf.square(distances - mean), axis=1), weights)
    return compute_safe_sqrt(variance)


@dataclasses.dataclass(frozen=True)
class TripletLoss:
    """A per-anchor loss and its reduction over a batch. `register_loss` describes the fields."""

    compute_anchor_losses: LossFunction
    penalize_deviation: bool = False
    use_dense_negatives: bool = False

    def reduce_batch(
        self,
        anchor_losses: tf.Tensor,
        squared_positive: tf.Tensor,
        squared_negatives: tf.Tensor,
        *,
        weights: tf.Tensor,
        sd_lambda: float,
    ) -> tf.Tensor:
        """Reduces the losses of N anchors to the loss of their batch.

        Args:
            anchor_losses: float32 [N], from `compute_anchor_losses`.
            squared_positive: float32 [N], D+^2.
            squared_negatives: float32 [N, K], D-^2.
            weights: float32 [N], the weight of each anchor.
            sd_lambda: The weight of the mean against the standard deviations.

        Returns:
            A float32 scalar: the weighted mean L, or with `penalize_deviation`,
            sd_lambda * L + (1 - sd_lambda) * (std(D+) + std(D-)).
        """
        if not self.penalize_deviation:
            return _compute_weighted_mean(anchor_losses, weights)
        positive_deviation = _compute_standard_deviation(compute_safe_sqrt(squared_positive)[:, None], weights)
        negative_deviation = _compute_standard_deviation(compute_safe_sqrt(squared_negatives), weights)
        deviation = positive_deviation + negative_deviation
        return sd_lambda * _compute_weighted_mean(anchor_losses, weights) + (1 - sd_lambda) * deviation


LOSSES = {
    "drlim": TripletLoss(compute_drlim_loss),
    "cent": TripletLoss(compute_cent_loss),
    "cent_sd": TripletLoss(compute_doubled_cent_loss, penalize_deviation=True),
    "hinge": TripletLoss(compute_hinge_loss),
    "hinge_sd": TripletLoss(compute_hinge_loss, penalize_deviation=True),
    "softmax": TripletLoss(compute_softmax_loss, use_dense_negatives=True),
}
_BUILTIN_NAMES = frozenset(LOSSES)


def register_loss(
    name: str, function: LossFunction, *, penalize_deviation: bool = False, use_dense_negatives: bool = False
) -> None:
    """Registers a triplet loss, which `--loss=NAME` then selects in the commands that this process runs.

    Args:
        name: Lowercase ASCII letters, digits and underscores. Registering a name again replaces its loss.
        function: Called as `function(squared_positive, squared_negatives, margin)` in a `tf.function` without
            AutoGraph. It receives the squared descriptor distances from N anchors to their true matches, float32 [N],
            and to their negatives, float32 [N, K], and `--margin`. It returns each anchor's loss, float32 [N].
        penalize_deviation: Whether to add the standard deviations of the distances, as `hinge_sd` does.
        use_dense_negatives: Whether `--all_cells` appends every pixel of the coarsest feature map to the negatives.
            These would dominate a loss that averages over its negatives.

    Raises:
        InputError: If `name` is invalid or built in, or `function` is not callable.
    """
    check_registration(name, function, builtin_names=_BUILTIN_NAMES)
    LOSSES[name] = TripletLoss(function, penalize_deviation=penalize_deviation, use_dense_negatives=use_dense_negatives)
