"""Negative sampling strategies. Importing this module does not import TensorFlow.

A strategy determines the centers around which negatives are sampled, the anchors that contribute to the loss, and the
hardening term R of each epoch. In the paper's notation, p is an anchor's position, p_T its true match, v = |p_T - p|,
and X a log-normal variable rescaled to [0, 1]. The paper gives formulas for `interleaving` and `spci` only, and
describes the other strategies in words.
"""

from __future__ import annotations  # dataclasses evaluate their annotations, which would import TensorFlow

import dataclasses
from collections.abc import Callable

from tfflow.core.lazy import tf
from tfflow.training.registration import check_registration

_INITIAL_DISPLACEMENT_LIMIT = 10.0  # px
_FINAL_DISPLACEMENT_LIMIT = 1000.0  # px


@dataclasses.dataclass(frozen=True)
class SamplingContext:
    """The inputs from which a strategy computes the centers of K negatives for each of N anchors.

    Tensors are float32. Coordinates are (x, y) in px of the second image's crop.

    Attributes:
        anchor_coords: [N, 1, 2], p: where each anchor would be without motion.
        match_coords: [N, 1, 2], p_T: its true match.
        log_normal: [N, K, 1], X.
        directions: [N, K, 2], random unit vectors.
        far_distance: `--far_distance`, in px.
        progress: A scalar, the fraction of the run's steps that are completed; 1 in validation.
        hardening: A scalar, R; 0 in validation.
    """

    anchor_coords: tf.Tensor
    match_coords: tf.Tensor
    log_normal: tf.Tensor
    directions: tf.Tensor
    far_distance: float
    progress: tf.Tensor
    hardening: tf.Tensor


type CenterFunction = Callable[[SamplingContext], tf.Tensor]
type AnchorFunction = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
type HardeningFunction = Callable[[int, int, float, float], float]


def _get_match_coords(context: SamplingContext) -> tf.Tensor:
    return context.match_coords


def compute_interleaved_centers(context: SamplingContext) -> tf.Tensor:
    """Computes p_L, float32 [N, K, 2] in px: on the segment from p_T to p, at the distance d = v(1 - X - R) from p_T.

    The paper does not define d for X + R > 1. It is clamped to 0 here, as negatives beyond p_T would be easier again.
    """
    match_to_anchor = context.anchor_coords - context.match_coords
    fraction = tf.maximum(1 - context.log_normal - context.hardening, 0.0)
    return context.match_coords + match_to_anchor * fraction


def _compute_curriculum_centers(context: SamplingContext) -> tf.Tensor:
    distance = context.far_distance * (1 - context.progress)
    return context.match_coords + distance * context.directions


def _compute_far_centers(context: SamplingContext) -> tf.Tensor:
    distance = context.far_distance * (1 - context.log_normal)
    return context.match_coords + distance * context.directions


def _compute_anti_interleaved_centers(context: SamplingContext) -> tf.Tensor:
    displacement = tf.norm(context.match_coords - context.anchor_coords, axis=-1, keepdims=True)
    distance = tf.nn.relu(context.far_distance - displacement) * (1 - context.log_normal)
    return context.match_coords + distance * context.directions


def _compute_quantiles(values: tf.Tensor) -> tf.Tensor:
    """Computes, for each of `values` [N], the fraction of them that precede it in ascending order."""
    ranks = tf.math.invert_permutation(tf.argsort(values))
    return tf.cast(ranks / tf.size(values), tf.float32)


def _select_all_anchors(losses: tf.Tensor, displacements: tf.Tensor, progress: tf.Tensor) -> tf.Tensor:
    return tf.ones_like(losses, tf.bool)


def _select_hard_anchors(losses: tf.Tensor, displacements: tf.Tensor, progress: tf.Tensor) -> tf.Tensor:
    return _compute_quantiles(losses) >= 0.5


def _select_easy_anchors(losses: tf.Tensor, displacements: tf.Tensor, progress: tf.Tensor) -> tf.Tensor:
    return _compute_quantiles(losses) < 0.5 + progress / 2


def _select_small_displacements(losses: tf.Tensor, displacements: tf.Tensor, progress: tf.Tensor) -> tf.Tensor:
    growth = _FINAL_DISPLACEMENT_LIMIT / _INITIAL_DISPLACEMENT_LIMIT
    return displacements < _INITIAL_DISPLACEMENT_LIMIT * growth**progress


def _get_zero_hardening(epoch: int, epoch_count: int, previous_loss: float, reference_loss: float) -> float:
    return 0.0


def _compute_spci_hardening(epoch: int, epoch_count: int, previous_loss: float, reference_loss: float) -> float:
    """Computes R_i = (i / M) max(0, 1 - l_(i-1) / l_init), which is 0 until l_init is known."""
    if reference_loss > 0:
        return epoch / epoch_count * max(0.0, 1 - previous_loss / reference_loss)
    return 0.0


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The three functions that `register_strategy` describes. The defaults are those of `baseline`."""

    compute_centers: CenterFunction = _get_match_coords
    select_anchors: AnchorFunction = _select_all_anchors
    compute_hardening: HardeningFunction = _get_zero_hardening


STRATEGIES = {
    "baseline": Strategy(),
    "neg_mining": Strategy(select_anchors=_select_hard_anchors),
    "curriculum": Strategy(compute_centers=_compute_curriculum_centers),
    "curriculum_displacement": Strategy(select_anchors=_select_small_displacements),
    "self_paced": Strategy(select_anchors=_select_easy_anchors),
    "anti_interleaving": Strategy(compute_centers=_compute_anti_interleaved_centers),
    "far": Strategy(compute_centers=_compute_far_centers),
    "interleaving": Strategy(compute_centers=compute_interleaved_centers),
    "spci": Strategy(compute_centers=compute_interleaved_centers, compute_hardening=_compute_spci_hardening),
}
_BUILTIN_NAMES = frozenset(STRATEGIES)


def register_strategy(
    name: str,
    *,
    compute_centers: CenterFunction = _get_match_coords,
    select_anchors: AnchorFunction = _select_all_anchors,
    compute_hardening: HardeningFunction = _get_zero_hardening,
) -> None:
    """Registers a strategy, which `--strategy=NAME` and `--variants=NAME` then select in this process's commands.

    An omitted function is that of `baseline`. The first two run in a `tf.function` without AutoGraph. They must take
    all randomness from their arguments, or a resumed run differs from an uninterrupted one.

    Args:
        name: Lowercase ASCII letters, digits and underscores. Registering a name again replaces its strategy.
        compute_centers: Called with a `SamplingContext`. Returns the points around which the negatives are sampled:
            float32 [N, K, 2] or [N, 1, 2], in px.
        select_anchors: Called as `select_anchors(losses, displacements, progress)`, with each anchor's loss and
            displacement in px, both float32 [N], and the completed fraction of the run. Returns a bool [N] mask of the
            anchors that contribute to the loss.
        compute_hardening: Called after each epoch as `compute_hardening(epoch, epoch_count, previous_loss,
            reference_loss)`. Returns R for `epoch`, the next one counted from 1, given the latest validation loss and
            that of `--reference_epoch`, which is 0 until then.

    Raises:
        InputError: If `name` is invalid or built in, or a function is not callable.
    """
    check_registration(name, compute_centers, select_anchors, compute_hardening, builtin_names=_BUILTIN_NAMES)
    STRATEGIES[name] = Strategy(
        compute_centers=compute_centers, select_anchors=select_anchors, compute_hardening=compute_hardening
    )
