import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.training.configs import SMALL_PYRAMID
from tfflow.datasets.manifest import find_shards
from tfflow.models import registry
from tfflow.models.weight_files import get_named_variables
from tfflow.training.bucketing import make_batch_spec, make_batches
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.input_pipeline import make_training_dataset
from tfflow.training.losses import LOSSES
from tfflow.training.optimizer import orthogonalize_matrix
from tfflow.training.run import build_trainer
from tfflow.training.strategies import STRATEGIES
from tfflow.training.trainers import DescriptorTrainer


@pytest.fixture(scope="module")
def batches(records_directory):
    config = TrainConfig(anchor_count=64)
    dataset = make_training_dataset(find_shards(records_directory, "train"), config)
    return [make_batches(samples, config, replica_count=1)[0] for samples in dataset.take(4)]


@pytest.mark.parametrize(("strategy", "loss"), list(zip(STRATEGIES, itertools.cycle(LOSSES))))
def test_descriptor_trainer_has_finite_nonzero_gradient_in_graph_mode(batches, strategy, loss):
    network = registry.build_descriptor_network("pyramid", SMALL_PYRAMID, seed=0)
    trainer = DescriptorTrainer(network, TrainConfig(strategy=strategy, loss=loss, anchor_count=64))
    variables = [variable.value for variable in network.trainable_weights]

    @tf.function(input_signature=[make_batch_spec(batches, trainer.config)], autograph=False)
    def compute_gradient_norm(batch):
        return tf.linalg.global_norm(tf.gradients(trainer.compute_losses(batch, training=True)["loss"], variables))

    assert 0 < sum(map(compute_gradient_norm, batches)) < np.inf


def test_joint_trainer_updates_every_weight_and_lowers_losses_in_mixed_precision(records_directory):
    config = TrainConfig(
        stage="joint",
        epoch_count=1,
        steps_per_epoch=4,
        anchor_count=32,
        mixed_precision=True,
        pairs_per_step=2,
        zoomed_pair_count=1,
        skip_coarsest_probability=0.0,
    )
    trainer, networks = build_trainer(config, start_replicas("off"))
    samples = next(iter(make_training_dataset(find_shards(records_directory, "train"), config)))
    (batch,) = make_batches(samples, config, replica_count=1)
    variables = [variable for network in networks.values() for variable in network.weights]
    initial_values = [variable.numpy() for variable in variables]
    step_metrics = [trainer.train_step(batch) for _ in range(3)]
    assert len(get_named_variables(trainer.network)) == len(variables)
    for variable, initial_value in zip(variables, initial_values, strict=True):
        assert np.abs(variable.numpy() - initial_value).max() > 1e-4, variable.path
    for name in ("flow_loss", "zoomed_loss", "loss_stride4", "loss_stride16"):
        assert step_metrics[-1][name] < step_metrics[0][name], name


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--pairs_per_step=2", "needs --stage=joint"),
        ("--stage=joint", "a larger --pairs_per_step"),
        ("--stage=joint --pairs_per_step=2 --distribute=devices", "one device"),
    ],
)
def test_train_rejects_unsupported_zoomed_pairs(
    records_directory, tmp_path, run_cli_expecting_error, flags, expected_text
):
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path}", "--zoomed_pairs=1")
    assert expected_text in run_cli_expecting_error(*arguments, *flags.split())


@pytest.mark.parametrize("shape", [(40, 8), (8, 40)])
def test_orthogonalize_matrix_equalizes_singular_values(shape):
    column_scales = np.geomspace(1, 20, shape[1])
    matrix = (np.random.default_rng(0).normal(size=shape) * column_scales).astype(np.float32)
    singular_values = np.linalg.svd(orthogonalize_matrix(tf.constant(matrix)), compute_uv=False)
    np.testing.assert_allclose(singular_values, 0.93, atol=0.3, rtol=0)
