"""Applies a strategy to a bucket of samples: samples its negatives, weights its anchors and schedules R."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfflow.datasets.pair import NEGATIVE_RANGE
from tfflow.models.weight_files import Variables
from tfflow.ops import sampling
from tfflow.runtime.shapes import get_shape
from tfflow.training.config import TrainConfig
from tfflow.training.registration import check_result
from tfflow.training.samples import NegativeNoise, RandomStream, TrainingSample, derive_seed
from tfflow.training.strategies import STRATEGIES, SamplingContext

# In feature-map pixels. A negative closer to the true match would mostly interpolate the match's own descriptors.
_MIN_NEGATIVE_DISTANCE = 0.75
# The stride that the offsets are given for, and that smaller strides use too: at a distance of 1.5 px or more, a patch
# network's negative never rounds to the pixel of the match.
_BASE_STRIDE = 2
_MIN_DIRECTION_LENGTH = 1e-3  # px; a shorter offset has no usable direction


class ScheduleState(NamedTuple):
    """The state of a run that a strategy depends on, as float32 scalars."""

    progress: tf.Tensor  # the fraction of the steps that are completed
    hardening: tf.Tensor  # SPCI's R


def sample_rescaled_log_normal(seed: tf.Tensor, *, count: int, group_size: int) -> tf.Tensor:
    """Samples the paper's X.

    Args:
        seed: int64 [2].
        count: The number of values.
        group_size: The number of log-normal values (sigma = 1) that are rescaled together, which cancels mu.

    Returns:
        float32 [count]. Each group spans [0, 1].
    """
    group_count = math.ceil(count / group_size)
    values = tf.exp(tf.random.stateless_normal([group_count, group_size], seed))
    minima = tf.reduce_min(values, axis=1, keepdims=True)
    maxima = tf.reduce_max(values, axis=1, keepdims=True)
    rescaled = tf.math.divide_no_nan(values - minima, maxima - minima)
    return tf.reshape(rescaled, [-1])[:count]


def sample_negative_noise(sample_seed: tf.Tensor, config: TrainConfig) -> NegativeNoise:
    """Samples the random values for the negatives of the sample with the seed `sample_seed`, int64 [2].

    X is sampled for the whole step and then sliced, so that it is rescaled identically on any number of devices.
    """
    step_shape = (config.pairs_per_step, config.anchor_count, config.negative_count)
    slot = sample_seed[1] % config.pairs_per_step
    step_seed = derive_seed(sample_seed - tf.stack([0, slot]), RandomStream.LOG_NORMAL)
    log_normal = sample_rescaled_log_normal(
        step_seed, count=math.prod(step_shape), group_size=config.rescale_group_size
    )
    direction_seed = derive_seed(sample_seed, RandomStream.DIRECTIONS)
    offset_seed = derive_seed(sample_seed, RandomStream.OFFSETS)
    return NegativeNoise(
        log_normal=tf.gather(tf.reshape(log_normal, step_shape), slot),
        directions=tf.random.stateless_uniform([config.anchor_count, config.negative_count, 1], direction_seed),
        offsets=tf.random.stateless_uniform([config.anchor_count, config.negative_count - 1, 2], offset_seed),
    )


def _to_unit_vectors(angle_fractions: tf.Tensor) -> tf.Tensor:
    """Converts angles [..., 1], as fractions of a full circle, to unit vectors [..., 2]."""
    angles = 2 * math.pi * angle_fractions
    return tf.concat([tf.cos(angles), tf.sin(angles)], axis=-1)


def _merge_anchor_axes(tensor: tf.Tensor) -> tf.Tensor:
    """Reshapes [B, N, ...] to [B * N, ...]."""
    batch_size, anchor_count, *row_shape = get_shape(tensor)
    return tf.reshape(tensor, [batch_size * anchor_count, *row_shape])


def _compute_offsets(triplets: tf.Tensor, noise: NegativeNoise) -> tf.Tensor:
    """Computes the offsets [N, K, 2] from the centers, in px at `_BASE_STRIDE`. The first is the stored negative's."""
    angle_fractions, radius_fractions = tf.split(noise.offsets, 2, axis=-1)
    min_radius, max_radius = NEGATIVE_RANGE
    radii = min_radius + (max_radius - min_radius) * radius_fractions
    stored_offsets = triplets[:, 2:] - triplets[:, 1:2]
    return tf.concat([stored_offsets, radii * _to_unit_vectors(angle_fractions)], axis=1)


def constrain_negatives(
    negative_coords: tf.Tensor, match_coords: tf.Tensor, extent: tf.Tensor, *, min_distance: float
) -> tf.Tensor:
    """Moves negatives into the image and away from their true matches.

    Args:
        negative_coords: float32 [N, K, 2], in px.
        match_coords: float32 [N, 2], in px.
        extent: float32 [2], the image's width and height.
        min_distance: The minimum distance from a negative to its match, in px.

    Returns:
        float32 [N, K, 2], in px.
    """
    match_coords = match_coords[:, None]
    max_coords = extent - 1
    offsets = tf.clip_by_value(negative_coords, 0.0, max_coords) - match_coords
    distances = tf.norm(offsets, axis=-1, keepdims=True)
    extended_offsets = offsets * tf.maximum(min_distance / distances, 1.0)
    offsets = tf.where(distances > _MIN_DIRECTION_LENGTH, extended_offsets, [min_distance, 0.0])
    moved_coords = match_coords + offsets
    is_moved_outside = (distances < min_distance) & ((moved_coords < 0) | (moved_coords > max_coords))
    offsets = tf.where(is_moved_outside, -offsets, offsets)
    return tf.clip_by_value(match_coords + offsets, 0.0, max_coords)


def sample_negatives(bucket: TrainingSample, config: TrainConfig, state: ScheduleState, *, stride: int) -> tf.Tensor:
    """Samples K negatives for each of the N anchors of B samples, with the strategy of `config`.

    Args:
        bucket: The stacked crops, anchors and random values. The strategy receives all B * N anchors in one axis.
        config: The run's options.
        state: The run's progress and R.
        stride: The stride of the descriptors, which scales the offsets from the strategy's centers.

    Returns:
        float32 [B, N, K, 2], coordinates in px of the second crop.
    """
    noise = NegativeNoise(*map(_merge_anchor_axes, bucket.negative_noise))
    triplets = _merge_anchor_axes(bucket.triplets)
    match_coords = _merge_anchor_axes(bucket.match_coords)
    context = SamplingContext(
        anchor_coords=_merge_anchor_axes(bucket.zero_motion_coords)[:, None],
        match_coords=match_coords[:, None],
        log_normal=noise.log_normal[..., None],
        directions=_to_unit_vectors(noise.directions),
        far_distance=config.far_distance,
        progress=state.progress,
        hardening=state.hardening,
    )
    centers = STRATEGIES[config.strategy].compute_centers(context)
    anchor_count, negative_count = noise.log_normal.shape
    check_result(
        centers,
        origin=f"--strategy={config.strategy}: compute_centers",
        dtype=tf.float32,
        shapes=[[anchor_count, negative_count, 2], [anchor_count, 1, 2]],
    )
    stride = max(stride, _BASE_STRIDE)
    negative_coords = centers + _compute_offsets(triplets, noise) * (stride / _BASE_STRIDE)
    extent = sampling.get_extent(bucket.image2)
    negative_coords = constrain_negatives(
        negative_coords, match_coords, extent, min_distance=_MIN_NEGATIVE_DISTANCE * stride
    )
    return tf.reshape(negative_coords, [*get_shape(bucket.negative_noise.log_normal), 2])


def compute_anchor_mask(
    config: TrainConfig, losses: tf.Tensor, displacements: tf.Tensor, progress: tf.Tensor
) -> tf.Tensor:
    """Computes which anchors contribute to the loss, by the strategy and the displacement range of `config`.

    Args:
        config: The run's options.
        losses: float32 [N], each anchor's loss.
        displacements: float32 [N], in px.
        progress: A float32 scalar, the fraction of the steps that are completed.

    Returns:
        float32 [N], 1 for the anchors that contribute and 0 for the others.
    """
    is_in_range = (displacements >= config.min_displacement) & (displacements < config.max_displacement)
    is_selected = STRATEGIES[config.strategy].select_anchors(losses, displacements, progress)
    origin = f"--strategy={config.strategy}: select_anchors"
    check_result(is_selected, origin=origin, dtype=tf.bool, shapes=[list(losses.shape)])
    return tf.cast(is_in_range & is_selected, tf.float32)


class HardeningSchedule(keras.callbacks.Callback):
    """A callback that sets R for the next epoch from the validation loss, by the strategy's rule.

    Attributes:
        hardening: A float32 scalar variable, R.
        reference_loss: A float32 scalar variable, l_init: the validation loss of the reference epoch, 0 until then.
    """

    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self._config = config
        self.hardening = keras.Variable(0.0, trainable=False)
        self.reference_loss = keras.Variable(0.0, trainable=False)

    def get_checkpoint_variables(self) -> Variables:
        """Returns the variables by their keys in the checkpoint."""
        return {"spci/R": self.hardening, "spci/l_init": self.reference_loss}

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        completed_epochs = epoch + 1
        logs["R"] = float(self.hardening.numpy())
        if completed_epochs == self._config.reference_epoch:
            self.reference_loss.assign(logs["val_loss"])
        reference_loss = float(self.reference_loss.numpy())
        strategy = STRATEGIES[self._config.strategy]
        self.hardening.assign(
            strategy.compute_hardening(completed_epochs + 1, self._config.epoch_count, logs["val_loss"], reference_loss)
        )
