import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples

RNG = np.random.default_rng(0)
IMAGE1, IMAGE2 = RNG.normal(size=(2, 2, 9, 14, 3)).astype(np.float32)
FLOW = RNG.uniform(-3, 3, (2, 9, 14, 2)).astype(np.float32)


class Case(NamedTuple):
    function: Callable
    operand: np.ndarray  # the argument after IMAGE1
    output_channels: int


CASES = {
    "warp": Case(tfflow.warp, FLOW, output_channels=3),
    "nearest": Case(lambda image, flow: tfflow.warp(image, flow, interpolation="nearest"), FLOW, output_channels=3),
    "splat": Case(tfflow.splat, FLOW, output_channels=3),
    "correlation": Case(
        lambda image1, image2: tfflow.correlation(image1, image2, radius=2), IMAGE2, output_channels=25
    ),
}


@pytest.mark.parametrize("dtype", [np.uint16, np.int64, np.float64, np.float16, bool])
def test_warp_preserves_shape_and_dtype(dtype):
    image1, image2 = (
        (frame[..., 0].astype(np.int64) * 200 % 2048).astype(dtype) for frame in samples.make_shifted_pair()
    )
    warped = tfflow.warp(image2, samples.make_constant_flow())
    assert type(warped) is np.ndarray
    np.testing.assert_array_equal(warped[3:, :-7], image1[3:, :-7], strict=True)


def test_warp_interpolates_clamps_to_border_and_ignores_unknown_flow():
    ramp = 10 * np.arange(3.0)[:, None] + np.arange(5)
    flow = samples.make_constant_flow((0.25, -0.5), 3, 5)
    flow[2, 0] = np.nan
    flow[2, 1] = 1e10
    warped = tfflow.warp(ramp, flow)
    np.testing.assert_allclose(warped[[0, 1, 1, 2, 2], [0, 1, 4, 0, 1]], [0.25, 6.25, 9, 20, 21])


def test_warp_nearest_preserves_labels():
    labels = np.array([[2**40 + 1, 7, 300]] * 2)
    warped = tfflow.warp(labels, samples.make_constant_flow((0.6, 0.2), 2, 3), "nearest")
    np.testing.assert_array_equal(warped, [[7, 300, 300]] * 2)


def test_warp_matches_addons_dense_image_warp_after_conversion():
    """TensorFlow Addons defines output[b, y, x] = image[b, y - flow[b, y, x, 0], x - flow[b, y, x, 1]]."""
    addons_flow = np.broadcast_to(np.float32([2, -1]), FLOW.shape)
    warped = tfflow.warp(IMAGE1, -addons_flow[..., ::-1])
    np.testing.assert_array_equal(warped[:, 2:, :-1], IMAGE1[:, :-2, 1:])


def test_warp_gradient_is_finite_beside_nan():
    image = IMAGE1[0].copy()
    image[3, 4] = np.nan
    flow = tf.Variable(tf.zeros((9, 14, 2)))
    with tf.GradientTape() as tape:
        warped = tfflow.warp(image, flow)
        loss = tf.reduce_sum(tf.where(tf.math.is_nan(warped), 0.0, warped))
    assert np.isfinite(tape.gradient(loss, flow)).all()


def test_warp_gradient_at_zero_flow_equals_image_gradient():
    ramp = np.float32(10 * np.arange(3)[:, None] + np.arange(5))
    flow = tf.Variable(tf.zeros((3, 5, 2)))
    with tf.GradientTape() as tape:
        warped = tfflow.warp(ramp, flow)
    np.testing.assert_array_equal(tape.gradient(warped, flow)[:-1, :-1], samples.make_constant_flow((1, 10), 2, 4))


def test_splat_reproduces_second_image_with_zeros_in_holes():
    image1, image2 = samples.make_shifted_pair()
    splatted = tfflow.splat(image1, samples.make_constant_flow())
    np.testing.assert_array_equal(splatted[:-3, 7:], image2[:-3, 7:])
    np.testing.assert_array_equal(splatted[-3:], 0)
    np.testing.assert_array_equal(splatted[:, :7], 0)


def test_splat_computes_weighted_mean_of_contributions():
    image = np.float32([[10, 40, 70, 0]])
    flow = np.float32([[(1.25, 0), (0, 0), (9, 0), (0, -1)]])
    np.testing.assert_allclose(tfflow.splat(image, flow), [[0, (7.5 + 40) / 1.75, 10, 0]], rtol=1e-6)
    np.testing.assert_allclose(tfflow.splat(image, flow, [[4, 1, 1, 1]]), [[0, (30 + 40) / 4, 10, 0]], rtol=1e-6)


def test_splat_ignores_nan_at_zero_weight_and_keeps_nan_weight_local():
    image = np.float32([[np.nan, 4, 7, 9]])
    flow = np.float32([[(1, 0), (0, 0), (0, 0), (0, 0)]])
    np.testing.assert_array_equal(tfflow.splat(image, flow, weights=[[0, 1, np.nan, 1]]), [[0, 4, np.nan, 9]])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("function", "shift", "positions"),
    [
        (tfflow.warp, (0, 0), [(3, 4)]),
        (tfflow.warp, (2, -1), [(4, 2)]),
        (tfflow.warp, (0.25, 1), [(2, 3), (2, 4)]),
        (tfflow.splat, (2, -1), [(2, 6)]),
        (tfflow.splat, (0.25, 1), [(4, 4), (4, 5)]),
        (tfflow.splat, (7, 0), []),
    ],
)
def test_resampling_keeps_nonfinite_values_local(function, shift, positions, value):
    image = IMAGE1[0, :6, :9].copy()
    flow = samples.make_constant_flow(shift, 6, 9)
    expected = function(image, flow)
    for y, x in positions:
        expected[y, x, 1] = value
    image[3, 4, 1] = value
    np.testing.assert_array_equal(function(image, flow), expected)


@pytest.mark.parametrize("radius", [0, 1, 4])
def test_correlation_matches_addons_correlation_cost(radius):
    """The reference has kernel_size=1, max_displacement=pad=radius and strides of 1: channel means in raster order."""
    padded = np.pad(IMAGE2, ((0, 0), (radius, radius), (radius, radius), (0, 0)))
    offsets = itertools.product(range(2 * radius + 1), repeat=2)
    expected = np.stack([(IMAGE1 * padded[:, y : y + 9, x : x + 14]).mean(-1) for y, x in offsets], -1)
    np.testing.assert_allclose(tfflow.correlation(IMAGE1, IMAGE2, radius), expected, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_tensor_functions_agree_across_execution_contexts(name):
    function, operand, output_channels = CASES[name]
    arrays = (IMAGE1, operand)
    expected = np.stack([function(*sample) for sample in zip(*arrays, strict=True)])
    dataset = tf.data.Dataset.from_tensor_slices(arrays).map(function)
    inputs = [keras.Input(array.shape[1:]) for array in arrays]
    model = keras.Model(inputs, function(*inputs))
    dynamic_signature = [tf.TensorSpec([None, None, None, array.shape[-1]]) for array in arrays]
    eager_output = function(tf.constant(IMAGE1), operand)

    assert dataset.element_spec.shape == (9, 14, output_channels)
    assert model.output.shape[1:] == (9, 14, output_channels)
    assert tf.is_tensor(eager_output)
    for actual in (
        eager_output,
        list(dataset),
        model.predict(list(arrays), verbose=0),
        tf.function(function, input_signature=dynamic_signature)(*arrays),
        tf.function(function, jit_compile=True)(*arrays),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["warp", "splat", "correlation"])
def test_tensor_function_gradients_match_finite_differences(name):
    case = CASES[name]
    inputs = [tf.constant(array[:1, :2, :3]) for array in (IMAGE1, case.operand / 8 + 0.5)]
    traced_function = tf.function(case.function, autograph=False)  # it runs once for each output value
    for analytic, numeric in zip(*tf.test.compute_gradient(traced_function, inputs), strict=True):
        assert np.abs(analytic).max() > 0.1
        np.testing.assert_allclose(analytic, numeric, atol=5e-3)


def test_layers_round_trip_through_keras_file_with_float32_flow(tmp_path):
    image = keras.Input((9, 14, 3))
    flow = keras.Input((9, 14, 2))
    nearest_warped = tfflow.layers.Warp("nearest")([image, flow])
    outputs = [
        tfflow.layers.Correlation(radius=1)([image, nearest_warped]),
        tfflow.layers.Warp(dtype="mixed_bfloat16")([image, flow]),
    ]
    keras.Model([image, flow], outputs).save(tmp_path / "model.keras")

    cost_volume, warped = keras.saving.load_model(tmp_path / "model.keras")([IMAGE1, FLOW])
    expected_cost_volume = tfflow.correlation(IMAGE1, tfflow.warp(IMAGE1, FLOW, "nearest"), radius=1)
    np.testing.assert_allclose(cost_volume, expected_cost_volume, atol=1e-6)
    np.testing.assert_allclose(warped, tfflow.warp(IMAGE1, FLOW), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (tfflow.warp, (IMAGE1, FLOW[:, 1:]), "sizes differ"),
        (tfflow.warp, (IMAGE1, IMAGE1), "flow: expected shape"),
        (tfflow.warp, (IMAGE1, FLOW, "cubic"), "nearest"),
        (tfflow.warp, (None, FLOW), "expected numbers"),
        (tfflow.splat, (IMAGE1, FLOW, FLOW), "weights: expected shape"),
        (tfflow.correlation, (IMAGE1, FLOW, 1), "of one shape"),
        (tfflow.correlation, (IMAGE1, IMAGE2, -1), "radius=-1"),
    ],
)
def test_tensor_functions_reject_invalid_arguments(function, args, message):
    with pytest.raises(tfflow.InputError, match=message):
        function(*args)
