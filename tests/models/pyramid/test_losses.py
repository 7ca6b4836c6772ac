import numpy as np
import pytest
import tensorflow as tf

from tests.samples import make_constant_flow, make_shifted_pair
from tfflow.models.base import TrainingExample
from tfflow.models.pyramid.config import TRAINING_PRESET
from tfflow.models.pyramid.decoder import FlowDecoder
from tfflow.models.pyramid.losses import SequenceLoss, make_loss_target
from tfflow.models.pyramid.model import PyramidFlowModel
from tfflow.models.pyramid.update_block import FlowUpdate
from tfflow.ops.normalization import standardize_image
from tfflow.runtime.execution import ExecutionMode


def _make_example(images, motion, *, update_fractions=(1.0,)):
    """Makes a batch of copies of one pair, with one copy for each of the `update_fractions`."""
    batch_size = len(update_fractions)
    height, width, _ = images[0].shape
    image1, image2 = tf.unstack(standardize_image(tf.cast(images, tf.float32)))
    return TrainingExample(
        image1=tf.stack([image1] * batch_size),
        image2=tf.stack([image2] * batch_size),
        flow=tf.stack([make_constant_flow(motion, height, width)] * batch_size),
        valid=tf.ones([batch_size, height, width], tf.bool),
        occluded=tf.zeros([batch_size, height, width], tf.bool),
        initial_flow=tf.zeros([batch_size, height // 4, width // 4, 2]),
        update_fraction=tf.constant(update_fractions),
        unpadded_fraction=tf.ones([batch_size, 2]),
    )


@pytest.fixture(scope="module")
def model_with_untrained_coarsest_level(eager_model):
    decoder = FlowDecoder(eager_model.decoder.config)
    for variable, pretrained in zip(decoder.weights, eager_model.decoder.weights, strict=True):
        if "update16_" not in variable.path:
            variable.assign(pretrained)
    return PyramidFlowModel(eager_model.feature_pyramid, decoder, eager_model.preset, ExecutionMode.EAGER)


@pytest.mark.parametrize(("update_fraction", "uses_coarsest_level"), [(0.0, False), (0.1, True)])
def test_compute_losses_bypasses_the_coarsest_level_at_update_fraction_zero(
    eager_model, model_with_untrained_coarsest_level, update_fraction, uses_coarsest_level
):
    example = _make_example(make_shifted_pair(32, 64), (3, -1), update_fractions=[update_fraction])
    loss = eager_model.compute_losses(example).metrics["flow_loss_stride8"]
    untrained_loss = model_with_untrained_coarsest_level.compute_losses(example).metrics["flow_loss_stride8"]
    assert bool(loss != untrained_loss) == uses_coarsest_level


def test_compute_losses_of_a_batch_equal_those_of_its_examples(eager_model):
    model = PyramidFlowModel(eager_model.feature_pyramid, eager_model.decoder, TRAINING_PRESET, ExecutionMode.EAGER)
    example = _make_example(make_shifted_pair(32, 64), (7, -3), update_fractions=(0.0, 1.0, 1.0))
    valid = example.valid.numpy()
    valid[1:, :, 40:] = False
    example = example._replace(valid=tf.constant(valid), unpadded_fraction=tf.constant([[1, 1], [1, 1], [0.625, 1]]))
    examples = [TrainingExample(*(field[index : index + 1] for field in example)) for index in range(3)]
    expected = np.concatenate([model.compute_losses(single_example).metrics["loss"] for single_example in examples])
    assert np.abs(np.diff(expected) / expected[1]).min() > 0.01
    np.testing.assert_allclose(model.compute_losses(example).metrics["loss"], expected, rtol=1e-3)


def test_select_exit_update_applies_the_fraction_of_each_example():
    example = _make_example(make_shifted_pair(32, 64), (0, 0), update_fractions=[0.5, 0.0, 1.0, 0.3])
    updates = [
        FlowUpdate(tf.fill([2, 4, 3, 5], index), tf.fill([4, 3, 5, 6], index), tf.fill([7, 4, 3, 5], index))
        for index in range(3)
    ]
    selected = SequenceLoss(example).select_exit_update(updates)
    expected_indices = [1, 0, 2, 0]
    np.testing.assert_array_equal(selected.flow[0, :, 0, 0], expected_indices)
    np.testing.assert_array_equal(selected.hidden_state[:, 0, 0, 0], expected_indices)
    np.testing.assert_array_equal(selected.upsampling_logits[0, :, 0, 0], expected_indices)


def test_compute_zoomed_losses_measures_errors_in_example_pixels(eager_model):
    images = make_shifted_pair(64, 96, shift=(14, -6))
    correct = eager_model.compute_zoomed_losses(_make_example(images, (14, -6)))
    assert correct.feature_maps[0][8].shape == (1, 8, 12, 64)
    for rescaled_motion in ((7, -3), (28, -12)):
        rescaled = eager_model.compute_zoomed_losses(_make_example(images, rescaled_motion))
        assert correct.metrics["loss"] < 0.6 * rescaled.metrics["loss"]


def test_loss_target_upweights_only_small_and_thin_objects():
    y, x = np.indices((96, 200))
    flow = np.float32(0.1 * np.dstack([x, y]))
    flow[30:50, 30:42] += (3, 0)
    flow[:, 80:83] -= (0, 5)
    flow[:, 130:] += 20
    valid = np.ones((1, 96, 200), bool)
    weights = make_loss_target(tf.constant(flow[None]), occluded=~valid, valid=valid).weights[0].numpy()
    np.testing.assert_array_equal(weights[30:50, 30:42], 5)
    np.testing.assert_array_equal(weights[:, 80:83], 5)
    np.testing.assert_array_equal(weights[:, 100:], 1)
