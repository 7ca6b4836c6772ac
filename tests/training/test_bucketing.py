import numpy as np
import pytest
import tensorflow as tf

from tests.training.configs import SMALL_DECODER, SMALL_PYRAMID, use_single_update_presets
from tests.training.records import generate_samples, serialize_translation
from tfflow.models.pyramid.config import DEFAULT_FEATURE_PYRAMID_CONFIG
from tfflow.training.bucketing import make_batch_spec, make_batches
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.run import build_trainer
from tfflow.training.samples import Batch, stack_samples
from tfflow.training.spec import NetworkSpec

CONFIG = TrainConfig(stage="joint", anchor_count=4, crop_height=40, crop_width=96)


@pytest.fixture(scope="module")
def samples_by_width():
    records = {width: serialize_translation((5, -2), height=32, width=width) for width in (32, 64, 96)}
    return {
        width: list(generate_samples(record, CONFIG, count=3, simulate_padding=True))
        for width, record in records.items()
    }


def get_bucket_shapes(buckets):
    """Returns the batch size and the width of each bucket, or of each bucket's spec."""
    return [(bucket.image1.shape[0], bucket.image1.shape[2]) for bucket in buckets]


@pytest.mark.parametrize(
    ("widths", "expected_shapes", "expected_spec_shapes"),
    [
        ([96, 96, 96], [(3, 96)], [(3, 96)]),
        ([64, 64, 64], [(3, 64)], [(3, None)]),
        ([96, 64, 96], [(2, 96), (1, 64)], [(None, None)] * 2),
        ([96, 64, 32], [(1, 96), (1, 64), (1, 32)], [(None, None)] * 3),
        ([96, 64, 32, 64, 64], [(1, 96), (2, 64), (1, 32), (1, 64)], [(None, None)] * 4),
    ],
)
def test_make_batches_stacks_samples_by_size(samples_by_width, widths, expected_shapes, expected_spec_shapes):
    batches = make_batches([samples_by_width[width][0] for width in widths], CONFIG, replica_count=1)
    assert get_bucket_shapes(batches[0].buckets) == expected_shapes
    assert get_bucket_shapes(make_batch_spec(batches, CONFIG).buckets) == expected_spec_shapes


def test_make_batches_gives_each_replica_the_same_bucket_count(samples_by_width):
    batches = make_batches([samples_by_width[width][0] for width in (96, 96, 64, 32)], CONFIG, replica_count=2)
    assert [get_bucket_shapes(batch.buckets) for batch in batches] == [[(1, 96), (1, 96)], [(1, 64), (1, 32)]]


@pytest.mark.parametrize("network", ["pyramid", "patchbatch51"])
def test_losses_of_buckets_equal_those_of_separate_samples(samples_by_width, network):
    config = TrainConfig.from_overrides({"network": network, "anchors": 4, "strategy": "interleaving"})
    spec = NetworkSpec("pyramid", {"feature_pyramid": SMALL_PYRAMID}) if network == "pyramid" else None
    trainer, _ = build_trainer(config, start_replicas("off"), spec=spec)
    samples = [samples_by_width[96][0], samples_by_width[64][1], samples_by_width[96][2]]
    batches = make_batches(samples, config, replica_count=1)
    test_step = tf.function(trainer.test_step, [make_batch_spec(batches, config)], autograph=False)
    expected = trainer.test_step(Batch(tuple(stack_samples([sample]) for sample in samples)))
    np.testing.assert_allclose(test_step(batches[0])["loss"], expected["loss"], rtol=1e-4)


def test_trace_of_joint_losses_does_not_grow_with_the_batch(samples_by_width, monkeypatch):
    use_single_update_presets(monkeypatch)
    pyramid_config = {"encoders": DEFAULT_FEATURE_PYRAMID_CONFIG.to_dict()["encoders"][:1]}
    spec = NetworkSpec("pyramid", {"feature_pyramid": pyramid_config, "decoder": SMALL_DECODER})
    trainer, _ = build_trainer(CONFIG, start_replicas("off"), spec=spec)

    def count_nodes(batch_size):
        batches = make_batches(samples_by_width[96][:1] * batch_size, CONFIG, replica_count=1)
        test_step = tf.function(trainer.test_step, [make_batch_spec(batches, CONFIG)], autograph=False)
        graph = test_step.get_concrete_function().graph.as_graph_def()
        return len(graph.node) + sum(len(function.node_def) for function in graph.library.function)

    assert count_nodes(16) < 1.01 * count_nodes(2)  # `tf.zeros` takes two more nodes for a large tensor
