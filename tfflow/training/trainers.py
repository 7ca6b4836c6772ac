"""The Keras models whose `train_step` updates a network: one for each value of `--stage`."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfflow.models.base import DescriptorNetwork, Distances, FlowModel, LossOutput, Metrics, TrainingExample, Triplets
from tfflow.models.weight_files import Variables, WeightFile, get_named_variables
from tfflow.ops.sampling import sample_points
from tfflow.runtime.replicas import gather_global_batch, sum_across_replicas
from tfflow.training import summaries
from tfflow.training.config import TrainConfig
from tfflow.training.losses import LOSSES, compute_safe_sqrt
from tfflow.training.negative_sampling import (
    HardeningSchedule,
    ScheduleState,
    compute_anchor_mask,
    sample_negatives,
)
from tfflow.training.optimizer import build_optimizer
from tfflow.training.registration import check_result
from tfflow.training.samples import Batch, Buckets, TrainingSample, stack_samples

_MAX_GRADIENT_NORM = 1.0
_TRIPLET_LOSS_WEIGHT = 0.3  # relative to the flow loss
_ANCHOR_COLUMN_COUNT = 4  # loss, displacement, weight and squared positive distance


class Trainer(keras.Model):
    """Base class of the trainers. A subclass implements `compute_losses`.

    Args:
        network: The network whose weights are trained.
        config: The run's options.
    """

    def __init__(self, network: keras.Model, config: TrainConfig) -> None:
        super().__init__()
        self.network = network
        self.config = config
        self.built = True
        self.compile(build_optimizer(config), jit_compile=False)
        self.optimizer.build(network.trainable_weights)

    def compute_losses(self, batch: Batch, *, training: bool) -> Metrics:
        """Computes float32 scalars by name, including "loss", over `batch` and the other replicas' batches."""
        raise NotImplementedError

    def get_checkpoint_variables(self) -> Variables:
        """Returns all variables that a resumed run needs, by their keys in the checkpoint.

        The optimizer's variables are keyed by position, which follows the order of `network.trainable_weights`. Its
        step count also determines the position in the data.
        """
        optimizer_variables = {
            f"optimizer/{index}": variable for index, variable in enumerate(self.optimizer.variables)
        }
        return get_named_variables(self.network) | optimizer_variables

    def restore_checkpoint(self, checkpoint: WeightFile) -> None:
        """Restores all variables except a constant learning rate, which the user may have lowered since."""
        checkpoint.assign_to(self.get_checkpoint_variables())
        if self.config.optimizer == "adadelta":
            self.optimizer.learning_rate = self.config.learning_rate

    def get_callbacks(self) -> list[keras.callbacks.Callback]:
        """Returns the callbacks that must receive each epoch's metrics before its checkpoint is saved."""
        return []

    def make_summaries(self, dataset: tf.data.Dataset) -> list[summaries.SummaryFunction]:
        """Makes the TensorBoard summaries that are specific to this stage, on the validation `dataset`."""
        return []

    def get_completed_steps(self) -> int:
        """Returns the number of optimizer steps so far, including those before a restored checkpoint."""
        return int(self.optimizer.iterations.numpy())

    def train_step(self, data: Batch) -> Metrics:
        # Every replica computes the global loss, and the optimizer sums the gradients over the replicas.
        replica_fraction = 1 / tf.distribute.get_strategy().num_replicas_in_sync
        variables = self.network.trainable_weights
        with tf.GradientTape() as tape:
            metrics = self.compute_losses(data, training=True)
            replica_loss = replica_fraction * metrics["loss"]
        gradients = tape.gradient(replica_loss, variables, unconnected_gradients="zero")  # --spec may add unused layers
        global_gradients = sum_across_replicas(gradients)
        gradient_norm = tf.linalg.global_norm(global_gradients)
        if self.config.optimizer == "muon":  # Keras would clip each replica's gradients instead of their sum
            clipped_gradients, _ = tf.clip_by_global_norm(global_gradients, _MAX_GRADIENT_NORM, use_norm=gradient_norm)
            gradients = [replica_fraction * gradient for gradient in clipped_gradients]
        learning_rate = tf.convert_to_tensor(self.optimizer.learning_rate)
        self.optimizer.apply(gradients, variables)
        return metrics | {"gradient_norm": gradient_norm, "learning_rate": learning_rate}

    def test_step(self, data: Batch) -> Metrics:
        return self.compute_losses(data, training=False)


class DescriptorTrainer(Trainer):
    """The trainer of a descriptor network, on triplets whose negatives are sampled anew in every step.

    Args:
        descriptor_network: The network that computes the triplets' distances.
        config: The run's options.
        parent_model: A model that contains `descriptor_network`, if all of its weights are trained.
    """

    def __init__(
        self, descriptor_network: DescriptorNetwork, config: TrainConfig, *, parent_model: keras.Model | None = None
    ) -> None:
        super().__init__(parent_model or descriptor_network, config)
        self.descriptor_network = descriptor_network
        self.schedule = HardeningSchedule(config)

    def compute_losses(self, batch: Batch, *, training: bool) -> Metrics:
        state = self._get_schedule_state(training=training)
        triplets = [self._sample_triplets(bucket, state) for bucket in batch.buckets]
        distances = self.descriptor_network.compute_distances(triplets, training=training)
        anchor_weights = [tf.ones_like(bucket.compute_displacements()) for bucket in batch.buckets]
        return self._compute_triplet_losses(batch.buckets, distances, anchor_weights, state)

    def get_checkpoint_variables(self) -> Variables:
        return super().get_checkpoint_variables() | self.schedule.get_checkpoint_variables()

    def get_callbacks(self) -> list[keras.callbacks.Callback]:
        return [self.schedule]

    def make_summaries(self, dataset: tf.data.Dataset) -> list[summaries.SummaryFunction]:
        return [
            summaries.make_triplet_summary(dataset, self._compute_triplet_statistics),
            summaries.make_distractor_summary(dataset, self.descriptor_network),
        ]

    def _get_schedule_state(self, *, training: bool) -> ScheduleState:
        """Returns the current state. Validation uses a fixed one, or the loss that controls R would depend on R."""
        if not training:
            return ScheduleState(progress=tf.ones([]), hardening=tf.zeros([]))
        progress = tf.cast(self.optimizer.iterations, tf.float32) / self.config.step_count
        return ScheduleState(progress=progress, hardening=self.schedule.hardening.value)

    def _sample_triplets(self, bucket: TrainingSample, state: ScheduleState) -> Triplets:
        negatives = {
            stride: sample_negatives(bucket, self.config, state, stride=stride)
            for stride in self.descriptor_network.strides
        }
        return Triplets(
            image1=bucket.image1,
            image2=bucket.image2,
            anchors=bucket.anchor_coords,
            positives=bucket.match_coords,
            negatives=negatives,
        )

    def _compute_anchor_losses(self, distances: Distances) -> tf.Tensor:
        loss = LOSSES[self.config.loss]
        squared_negatives = distances.to_negatives
        if loss.use_dense_negatives and self.config.use_dense_negatives and distances.to_all_pixels is not None:
            squared_negatives = tf.concat([squared_negatives, distances.to_all_pixels], axis=1)
        losses = loss.compute_anchor_losses(distances.to_positive, squared_negatives, self.config.margin)
        expected_shape = list(distances.to_positive.shape)
        check_result(losses, origin=f"--loss={self.config.loss}", dtype=tf.float32, shapes=[expected_shape])
        return losses

    def _compute_stride_loss(
        self, buckets: Buckets, bucket_distances: list[Distances], bucket_weights: list[tf.Tensor], state: ScheduleState
    ) -> tf.Tensor:
        """Computes one stride's loss. Ranks and standard deviations are taken over the anchors of all replicas."""
        local_rows = []  # a row for each anchor, so that one collective op gathers everything
        for bucket, distances, weights in zip(buckets, bucket_distances, bucket_weights, strict=True):
            losses = self._compute_anchor_losses(distances)
            displacements = tf.reshape(bucket.compute_displacements(), [-1])
            columns = tf.stack([losses, displacements, tf.reshape(weights, [-1]), distances.to_positive], axis=1)
            local_rows.append(tf.concat([columns, distances.to_negatives], axis=1))
        rows = gather_global_batch(local_rows)
        losses, displacements, weights, squared_positive = tf.unstack(
            rows[:, :_ANCHOR_COLUMN_COUNT], num=_ANCHOR_COLUMN_COUNT, axis=1
        )
        squared_negatives = rows[:, _ANCHOR_COLUMN_COUNT:]
        weights = weights * compute_anchor_mask(self.config, losses, displacements, state.progress)
        return LOSSES[self.config.loss].reduce_batch(
            losses, squared_positive, squared_negatives, weights=weights, sd_lambda=self.config.sd_lambda
        )

    def _compute_triplet_losses(
        self,
        buckets: Buckets,
        distances_by_stride: dict[int, list[Distances]],
        anchor_weights: list[tf.Tensor],
        state: ScheduleState,
    ) -> Metrics:
        """Computes each stride's loss and their sum. `anchor_weights` holds float32 [B, N] for each bucket."""
        stride_losses = {
            f"loss_stride{stride}": self._compute_stride_loss(buckets, distances, anchor_weights, state)
            for stride, distances in distances_by_stride.items()
        }
        return {"loss": tf.add_n(list(stride_losses.values())), **stride_losses}

    def _compute_triplet_statistics(self, sample: TrainingSample) -> dict[str, tf.Tensor]:
        """Computes the descriptor distances and the negatives' distances in px at the current schedule state."""
        triplets = self._sample_triplets(stack_samples([sample]), self._get_schedule_state(training=True))
        finest_negatives = triplets.negatives[min(triplets.negatives)][0]
        statistics = {
            summaries.DISPLACEMENT_TAG: sample.compute_displacements(),
            summaries.NEGATIVE_DISTANCE_TAG: tf.norm(finest_negatives - sample.match_coords[:, None], axis=-1),
        }
        for stride, (distances,) in self.descriptor_network.compute_distances([triplets], training=False).items():
            statistics[f"distance_stride{stride}/positive"] = compute_safe_sqrt(distances.to_positive)
            statistics[f"distance_stride{stride}/negative"] = compute_safe_sqrt(distances.to_negatives)
        return statistics


def _average_flow_metrics(outputs: list[LossOutput]) -> Metrics:
    """Averages each metric over the samples of all replicas."""
    means = {}
    for name in outputs[0].metrics:
        local_values = [output.metrics[name] for output in outputs]
        means[name] = tf.reduce_mean(gather_global_batch(local_values))
    return means


class DecoderTrainer(Trainer):
    """The trainer of a flow model's decoder, on dense ground truth and with a frozen feature pyramid."""

    def __init__(self, model: FlowModel, config: TrainConfig) -> None:
        super().__init__(model.decoder, config)
        self.model = model

    def compute_losses(self, batch: Batch, *, training: bool) -> Metrics:
        return _average_flow_metrics([self.model.compute_losses(bucket.to_example()) for bucket in batch.buckets])


class JointTrainer(DescriptorTrainer):
    """The trainer of a whole flow model. The feature pyramid gets the gradients of the triplet and flow losses."""

    def __init__(self, model: FlowModel, config: TrainConfig) -> None:
        super().__init__(model.feature_pyramid, config, parent_model=model)
        self.model = model

    def compute_losses(self, batch: Batch, *, training: bool) -> Metrics:
        state = self._get_schedule_state(training=training)
        metrics = self._compute_joint_losses(batch.buckets, self.model.compute_losses, state)
        if not batch.zoomed_buckets:
            return metrics
        zoomed_metrics = self._compute_joint_losses(batch.zoomed_buckets, self.model.compute_zoomed_losses, state)
        return metrics | {"loss": metrics["loss"] + zoomed_metrics["loss"], "zoomed_loss": zoomed_metrics["loss"]}

    def _compute_joint_losses(
        self, buckets: Buckets, flow_loss_fn: Callable[[TrainingExample], LossOutput], state: ScheduleState
    ) -> Metrics:
        """Computes the flow losses, and the triplet losses on the feature maps of the same forward pass."""
        outputs = [flow_loss_fn(bucket.to_example()) for bucket in buckets]
        triplets_with_maps = []
        anchor_weights = []
        for bucket, output in zip(buckets, outputs, strict=True):
            triplets_with_maps.append((self._sample_triplets(bucket, state), *output.feature_maps))
            anchor_weights.append(sample_points(output.anchor_weights, bucket.anchor_coords))
        flow_metrics = _average_flow_metrics(outputs)
        distances = self.model.feature_pyramid.compute_distances_from_maps(triplets_with_maps)
        triplet_metrics = self._compute_triplet_losses(buckets, distances, anchor_weights, state)
        total_loss = flow_metrics["loss"] + _TRIPLET_LOSS_WEIGHT * triplet_metrics["loss"]
        return flow_metrics | triplet_metrics | {"loss": total_loss, "flow_loss": flow_metrics["loss"]}
