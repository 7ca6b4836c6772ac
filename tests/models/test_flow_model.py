"""The flow model as a Keras model: inputs, batches, gradients and saving."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests.samples import SHIFT, compute_epe, is_same_flow, make_constant_flow, make_shifted_pair
from tfflow.models import base


@pytest.fixture(scope="module")
def fast_model():
    return tfflow.load_model(preset="fast")


def _stack_pairs(*pairs):
    return [np.stack(images).astype(np.float32) for images in zip(*pairs, strict=True)]


def test_model_estimates_each_pair_of_a_batch_independently(fast_model, get_estimator):
    shifts = [(7, -3), (-11, 2), (0, 5)]
    pairs = [make_shifted_pair(70, 130, shift=shift, seed=seed) for seed, shift in enumerate(shifts)]
    pairs[1] = [image / 1000 + 5 for image in pairs[1]]
    outputs = fast_model(_stack_pairs(*pairs))
    assert {name: output.shape for name, output in outputs.items()} == {
        "flow": (3, 70, 130, 2),
        "confidence": (3, 70, 130),
        "occlusion": (3, 70, 130),
    }
    for index, pair in enumerate(pairs):
        assert is_same_flow(outputs["flow"][index], get_estimator("fast")(*pair).flow)
    assert np.median(compute_epe(outputs["flow"][1], shifts[1])) < 0.3


@pytest.mark.parametrize("marker", [np.nan, np.inf, 1e10, -9999.0])
def test_model_treats_unknown_initial_vectors_as_zero(fast_model, marker):
    images = _stack_pairs(make_shifted_pair())
    initial_flow = make_constant_flow(SHIFT)[None]
    initial_flow[:, :8, :20] = 0
    expected = fast_model([*images, initial_flow])["flow"]
    initial_flow[:, :8, :20, 0] = marker
    np.testing.assert_array_equal(fast_model([*images, initial_flow])["flow"], expected)
    assert np.median(compute_epe(expected)) < 0.3


def test_model_runs_a_large_batch_in_ordered_chunks(fast_model, monkeypatch):
    inputs = _stack_pairs(*(make_shifted_pair(shift=(dx, -3), seed=dx) for dx in (2, 5, 8)))
    expected = fast_model(inputs)
    batch_sizes = []
    encode_image = fast_model.encode_image

    def record_batch_size(image):
        batch_sizes.append(len(image))
        return encode_image(image)

    monkeypatch.setattr(base, "MAX_BATCH_PIXELS", 2 * 64 * 96)
    monkeypatch.setattr(fast_model, "encode_image", record_batch_size)
    actual = fast_model(inputs)
    assert batch_sizes == [2, 2, 1, 1]
    assert is_same_flow(actual["flow"], expected["flow"])
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=0.01)


def test_model_keeps_static_shapes_in_a_dataset(fast_model):
    images = _stack_pairs(make_shifted_pair(), make_shifted_pair(seed=1))
    pairs = tf.data.Dataset.from_tensor_slices(tuple(images)).batch(2)
    flows = pairs.map(lambda image1, image2: fast_model([image1, image2])["flow"])
    assert flows.element_spec.shape.as_list() == [None, 64, 96, 2]
    assert np.median(compute_epe(next(iter(flows)))) < 0.3


_LOAD_AND_PREDICT_SCRIPT = """
import keras, numpy, tensorflow, tfflow.layers
tensorflow.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
model = keras.saving.load_model("user_model.keras")
numpy.save("flow.npy", model.predict(list(numpy.load("images.npy")))[0])
"""


def test_model_nested_in_a_user_model_passes_gradients_and_loads_in_a_new_process(light_presets, tmp_path):
    flow_model = tfflow.load_model(preset="fast")
    image1 = keras.Input((32, 64, 3))
    image2 = keras.Input((32, 64, 3))
    identity = keras.initializers.Constant(np.eye(3)[None, None])
    color_transform = keras.layers.Conv2D(3, kernel_size=1, kernel_initializer=identity)
    flow = flow_model([color_transform(image1), color_transform(image2)])["flow"]
    user_model = keras.Model([image1, image2], [flow, tfflow.layers.Warp()([image2, flow])])
    assert flow.shape == (None, 32, 64, 2)

    images = _stack_pairs(make_shifted_pair(32, 64, shift=(3, -1)))
    with tf.GradientTape() as tape:
        predicted_flow, warped_image2 = user_model(images)
        loss = tf.reduce_mean(tf.abs(warped_image2 - images[0]))
    assert 0 < np.abs(tape.gradient(loss, color_transform.kernel)).max() < np.inf
    assert np.median(compute_epe(predicted_flow, (3, -1))) < 0.3

    user_model.save(tmp_path / "user_model.keras")
    np.save(tmp_path / "images.npy", images)
    subprocess.run([sys.executable, "-c", _LOAD_AND_PREDICT_SCRIPT], cwd=tmp_path, check=True)
    assert is_same_flow(np.load(tmp_path / "flow.npy"), predicted_flow)


@pytest.mark.parametrize(
    "shapes", [[(64, 96, 3)] * 2, [(1, 8, 9, 3), (1, 8, 8, 3)], [(1, 8, 8, 1)] * 2, [(1, 8, 8, 3)]]
)
def test_model_rejects_invalid_input_shapes(fast_model, shapes):
    with pytest.raises(tfflow.InputError, match=r"each \[B, H, W, 3\]"):
        fast_model([np.zeros(shape) for shape in shapes])


def test_model_config_round_trips_through_keras(fast_model):
    restored = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(fast_model))
    assert restored.feature_pyramid.config == fast_model.feature_pyramid.config
    assert restored.decoder.config == fast_model.decoder.config
    assert restored.preset == fast_model.preset
