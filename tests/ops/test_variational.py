import numpy as np
import pytest
import tensorflow as tf

from tests import samples
from tests.ops.inputs import make_wave_pattern
from tfflow.ops import channels_first, variational


def _make_blurred_image(shift):
    return variational.blur_image(tf.constant(make_wave_pattern(shift, size=(48, 64))[..., 0]))


@pytest.mark.parametrize(("shift", "initial_error"), [((0.25, -0.1), 0.2), ((-3.4, 2.75), -0.3), ((1.2, 0.8), 0)])
def test_variational_refinement_removes_subpixel_error_without_bias(shift, initial_error):
    template = variational.make_template(_make_blurred_image((0, 0)))
    image2 = _make_blurred_image(shift)
    flow = channels_first.make_channel_constant(np.add(shift, initial_error)) + tf.zeros([2, 1, 24, 32])
    interior_mask = tf.pad(tf.ones([1, 16, 24]), [(0, 0), (4, 4), (4, 4)])
    for _ in range(3):
        residuals = variational.compute_residuals(template, image2, flow)
        coarse_term, fine_term = variational.compute_data_terms(template, residuals)
        flow += variational.solve_flow_increment(
            flow,
            structure_tensor=interior_mask * (coarse_term.structure_tensor + fine_term.structure_tensor),
            rhs=interior_mask * (coarse_term.rhs + fine_term.rhs),
            damping=tf.fill(interior_mask.shape, 1e-3),
            smoothness_weights=tf.fill(flow.shape, 0.5),
            iteration_count=20,
        )
    interior_flow = channels_first.to_channels_last(flow)[0, 6:-6, 6:-6].numpy()
    assert samples.compute_epe(interior_flow.mean(axis=(0, 1)), shift) < 0.007
    assert samples.compute_epe(interior_flow, shift).mean() < 0.02


def test_solve_flow_increment_converges_to_least_squares_solution():
    rng = np.random.default_rng(0)
    flow, rhs, gradients = tf.constant(rng.normal(size=(3, 2, 1, 3, 4)), tf.float32)
    smoothness_weights = tf.constant(rng.uniform(0, 2, flow.shape), tf.float32)
    damping = tf.fill(flow.shape[1:], 0.3)
    increment = variational.solve_flow_increment(
        flow,
        structure_tensor=tf.stack([gradients[0] ** 2, gradients[1] ** 2, gradients[0] * gradients[1]]),
        rhs=rhs,
        damping=damping,
        smoothness_weights=smoothness_weights,
        iteration_count=120,
    )
    with tf.GradientTape() as tape:
        tape.watch(increment)
        updated_flow = flow + increment
        differences_x = updated_flow[..., 1:] - updated_flow[..., :-1]
        differences_y = updated_flow[:, :, 1:] - updated_flow[:, :, :-1]
        energy = tf.reduce_sum(tf.reduce_sum(gradients * increment, axis=0) ** 2)
        energy += tf.reduce_sum(damping * increment**2 - 2 * rhs * increment)
        energy += tf.reduce_sum(smoothness_weights[0, ..., :-1] * differences_x**2)
        energy += tf.reduce_sum(smoothness_weights[1, :, :-1] * differences_y**2)
    assert np.abs(increment).max() > 0.5
    assert np.abs(tape.gradient(energy, increment)).max() < 1e-3
