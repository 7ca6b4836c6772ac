"""A .keras file as a source of weights. tests/released covers the files of earlier releases."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest

import tfflow
from tests import samples
from tfflow.models import registry
from tfflow.models.pyramid.config import DEFAULT_DECODER_CONFIG
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE
from tfflow.runtime.execution import ExecutionMode

SMALL_PYRAMID = {
    "encoders": [
        {"stride": 4, "widths": [8], "depths": [0], "output_channels": 24},
        {"stride": 8, "widths": [8, 8], "depths": [0, 0], "output_channels": 24},
        {"stride": 16, "widths": [8, 8], "depths": [0, 0], "output_channels": 24},
    ]
}


def build_small_model(*, seed):
    decoder_config = DEFAULT_DECODER_CONFIG.to_dict()
    for level in decoder_config["levels"]:
        level.update(unet_widths=[8], bottleneck_depth=1)
    feature_pyramid = registry.build_descriptor_network("pyramid", SMALL_PYRAMID, seed=seed)
    decoder = registry.build_decoder("pyramid", decoder_config, seed=seed)
    return registry.assemble_flow_model(feature_pyramid, decoder, preset="fast", mode=ExecutionMode.EAGER)


class UserModel(keras.Model):
    """Is not registered and has no config, so Keras cannot load it. Only its attributes lead to the flow models."""

    def __init__(self, *flow_models):
        super().__init__()
        self.head = keras.layers.Dense(2)
        self.head.build((1, 2))
        self.flow_models = list(flow_models)
        self.built = True

    def get_config(self):
        return {}


def wrap_in_functional_model(flow_model):
    images = [keras.Input((32, 64, 3)), keras.Input((32, 64, 3))]
    outputs = keras.layers.Lambda(lambda flow: 2 * flow)(flow_model(images)["flow"])  # which safe mode refuses to load
    return keras.Model(images, outputs)


def assert_same_weights(model, expected_model):
    for array, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_array_equal(array, expected)


@pytest.fixture(scope="module")
def flow_model():
    return build_small_model(seed=7)


@pytest.fixture(scope="module")
def keras_path(flow_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "user.keras"
    UserModel(flow_model).save(path)
    return path


@pytest.mark.parametrize(
    "wrap_model", [lambda model: model, wrap_in_functional_model, UserModel], ids=["bare", "functional", "subclassed"]
)
def test_load_model_reads_flow_model_from_keras_file(flow_model, tmp_path, wrap_model):
    wrap_model(flow_model).save(tmp_path / "model.keras")
    assert_same_weights(tfflow.load_model(tmp_path / "model.keras"), flow_model)


def test_keras_file_stores_each_weight_once_by_layer_name(flow_model, tmp_path):
    flow_model.save(tmp_path / "model.keras")
    paths = []
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5"))).visit(paths.append)
    assert "vars/decoder.update16_recurrent_projection.kernel" in paths
    assert len(paths) == len(flow_model.weights) + len(["vars", "vars/tfflow_metadata"])


def test_keras_restores_weights_and_optimizer_of_compiled_model(tmp_path):
    model = build_small_model(seed=3)
    model.compile(keras.optimizers.SGD())
    model.optimizer.build(model.trainable_weights)
    model.optimizer.iterations.assign(5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_weights(loaded, model)
    assert loaded.optimizer.iterations.numpy() == 5


def test_flow_command_gives_same_flow_for_keras_file_and_work_directory(run_cli, flow_model, keras_path, tmp_path):
    registry.save_network(tmp_path / "run" / DESCRIPTORS_FILE, flow_model.feature_pyramid)
    registry.save_network(tmp_path / "run" / DECODER_FILE, flow_model.decoder)
    image_paths = [tmp_path / "1.png", tmp_path / "2.png"]
    for path, image in zip(image_paths, samples.make_shifted_pair(32, 64), strict=True):
        keras.utils.save_img(path, image, scale=False)
    run_cli("flow", *image_paths, f"--model={keras_path}", f"--output={tmp_path / 'actual.flo'}")
    run_cli("flow", *image_paths, f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'expected.flo'}")
    assert (tmp_path / "actual.flo").read_bytes() == (tmp_path / "expected.flo").read_bytes()


def test_fingerprint_changes_with_weights_in_keras_file(keras_path, tmp_path):
    UserModel(build_small_model(seed=8)).save(tmp_path / "other.keras")
    assert registry.compute_fingerprint(tmp_path / "other.keras") != registry.compute_fingerprint(keras_path)


def test_load_rejects_keras_file_without_flow_model(tmp_path):
    UserModel().save(tmp_path / "model.keras")
    with pytest.raises(tfflow.InputError, match=r"model\.keras: holds no tfflow flow model$"):
        tfflow.load(tmp_path / "model.keras")


def test_load_rejects_keras_file_with_two_flow_models(flow_model, tmp_path):
    UserModel(flow_model, build_small_model(seed=None)).save(tmp_path / "model.keras")
    with pytest.raises(tfflow.InputError, match="holds 2 tfflow flow models"):
        tfflow.load(tmp_path / "model.keras")


def test_load_rejects_truncated_keras_file(keras_path, tmp_path):
    (tmp_path / "model.keras").write_bytes(keras_path.read_bytes()[:-100])
    with pytest.raises(tfflow.InputError, match="is corrupt"):
        tfflow.load(tmp_path / "model.keras")


def test_load_rejects_missing_keras_file(tmp_path):
    with pytest.raises(tfflow.InputError, match="cannot be read"):
        tfflow.load(tmp_path / "model.keras")
