import keras
import numpy as np
import pytest
import tensorflow as tf

from tfflow.models.patchbatch.layers import ActivationNorm, MaxPool2x2, is_tracing_for_xla


def pool_with_gradient(inputs, *, for_xla):
    with is_tracing_for_xla.set(for_xla), tf.GradientTape() as tape:
        tape.watch(inputs)
        pooled = MaxPool2x2(name="pool")(inputs)
    return pooled, tape.gradient(pooled, inputs)


def run_training_step(layer, inputs, upstream):
    """Returns the training output, its gradients, the updated moving statistics, and then the inference output."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs, training=True)
    gradients = tape.gradient(outputs, [inputs, *layer.trainable_weights], output_gradients=upstream)
    return [outputs, *gradients, *layer.non_trainable_weights, layer(inputs)]


@pytest.mark.parametrize("size", [5, 6])
def test_max_pool_for_xla_matches_op_in_values_and_tied_gradients(size):
    inputs = tf.constant(np.random.default_rng(0).integers(-3, 0, (2, size, size, 3)), tf.float32)
    pooled, gradient = pool_with_gradient(inputs, for_xla=True)
    expected_pooled, expected_gradient = pool_with_gradient(inputs, for_xla=False)
    np.testing.assert_array_equal(pooled, expected_pooled)
    np.testing.assert_array_equal(gradient, expected_gradient)


def test_activation_norm_initializes_gamma_randomly_near_one():
    layer = ActivationNorm(name="norm", seed=0)
    layer.build((None, 3, 4, 2))
    np.testing.assert_allclose(layer.gamma, 1, atol=0.05)
    assert np.ptp(layer.gamma.numpy()) > 0


def test_activation_norm_matches_batch_norm_on_flattened_inputs():
    inputs, upstream = np.random.default_rng(0).normal(2, 3, (2, 19, 3, 4, 2)).astype(np.float32)
    flat_shape = (19, 24)
    layer = ActivationNorm(name="norm", seed=0)
    layer.build(inputs.shape)
    reference_layer = keras.layers.BatchNormalization(momentum=0.99, epsilon=1e-3)
    reference_layer.build(flat_shape)
    reference_layer.gamma.assign(np.ravel(layer.gamma))

    actual_values = run_training_step(layer, tf.constant(inputs), tf.constant(upstream))
    expected_values = run_training_step(
        reference_layer, tf.reshape(inputs, flat_shape), tf.reshape(upstream, flat_shape)
    )
    for actual, expected in zip(actual_values, expected_values, strict=True):
        np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), atol=1e-4)
