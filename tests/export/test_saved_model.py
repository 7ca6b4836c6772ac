import base64
import io
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import tfflow
from tests import samples
from tfflow.export import codecs
from tfflow.export.saved_model import METADATA_FILE, WARMUP_FILE, export_saved_model
from tfflow.io.images import encode_image, read_image

EXIF_MAKE_TAG = 0x010F
EXIF_ORIENTATION_TAG = 0x0112
HUGE_PNG_HEADER = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", 30_000, 30_000)


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("export")
    for name in ("2", "9", "old"):
        (base_directory / name).mkdir()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})  # as in users' processes
    try:
        return export_saved_model(base_directory, tfflow.load_model(), {})
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture(scope="module")
def saved_model(export_directory):
    return tf.saved_model.load(export_directory)


@pytest.fixture(scope="module")
def graph_def(export_directory):
    (meta_graph,) = SavedModel.FromString((export_directory / "saved_model.pb").read_bytes()).meta_graphs
    return meta_graph.graph_def


def list_nodes(graph_def):
    nodes = list(graph_def.node)
    for function in graph_def.library.function:
        nodes += function.node_def
    return nodes


def encode_with_pillow(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_file_request(file_pairs):
    files1, files2 = zip(*file_pairs, strict=True)
    return {"first_bytes": tf.constant(files1), "second_bytes": tf.constant(files2)}


def assert_decoded_like_read_image(path, content):
    path.write_bytes(content)
    np.testing.assert_array_equal(codecs.decode_image(content), read_image(path))


def select_kernel_shapes(shapes):
    return sorted(tuple(shape) for shape in shapes if len(shape) == 4 and min(shape[2:]) > 1)


def test_export_writes_only_the_next_version(export_directory):
    assert export_directory.name == "10"
    assert sorted(path.name for path in export_directory.parent.iterdir()) == ["10", "2", "9", "old"]


def test_export_metadata_names_the_architecture(export_directory):
    assert json.loads((export_directory / METADATA_FILE).read_text())["architecture"] == "pyramid"


def test_export_leaves_no_directory_when_interrupted(tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(tf.saved_model, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_saved_model(tmp_path, tfflow.load_model(preset="fast"), {})
    assert not list(tmp_path.iterdir())


def test_both_loaders_match_estimator_on_mixed_file_formats(export_directory, estimator, tmp_path):
    pairs = [
        (".jpg", samples.make_shifted_pair(70, 101)),
        (".png", [image[..., 0].astype(np.uint16) + 1000 for image in samples.make_shifted_pair(90, 45)]),
        (".bmp", samples.make_shifted_pair(37, 53)),
        (".png", [np.dstack([image, image[..., 0]]) for image in samples.make_shifted_pair(40, 60)]),
        (".bmp", [image[..., 0] for image in samples.make_shifted_pair(37, 53)]),
    ]
    path_pairs = []
    for index, (suffix, images) in enumerate(pairs):
        paths = [tmp_path / f"{index}_{name}{suffix}" for name in ("first", "second")]
        for path, image in zip(paths, images, strict=True):
            cv2.imwrite(str(path), image)
        path_pairs.append(paths)

    command = [sys.executable, Path(__file__).with_name("client.py"), export_directory, tmp_path]
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"})
    assert b"meta_optimizer" not in process.stderr  # no Grappler pass has failed
    for index, paths in enumerate(path_pairs):
        expected = estimator(*paths).flow
        assert np.median(samples.compute_epe(expected)) < 0.3
        for loader in ("v1", "v2"):
            assert samples.is_same_flow(tfflow.read_flow(tmp_path / f"{index}_{loader}.flo")[0], expected)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_signatures_return_one_output_per_sample(saved_model, estimator, batch_size):
    pairs = [samples.make_shifted_pair(seed=seed) for seed in range(batch_size)]
    images1, images2 = map(tf.constant, np.stack(pairs, axis=1))
    expected = estimator(*pairs[-1])

    outputs = saved_model.signatures["tensors"](first=images1, second=images2)
    assert len(outputs["flow"]) == batch_size
    assert len(outputs["confidence"]) == batch_size
    assert samples.is_same_flow(outputs["flow"][-1].numpy(), expected.flow)
    np.testing.assert_allclose(outputs["confidence"][-1], expected.confidence, atol=0.01)

    request = make_file_request([(encode_image(image1), encode_image(image2)) for image1, image2 in pairs])
    visualizations = saved_model.signatures["picture"](**request)["picture_bytes"]
    assert len(visualizations) == batch_size
    visualization = tf.io.decode_png(visualizations[-1]).numpy().astype(int)
    np.testing.assert_allclose(visualization, tfflow.colorize(expected.flow), atol=3)

    feature_maps = saved_model.signatures["describe"](image=images1)
    assert {name: features.shape for name, features in feature_maps.items()} == {
        "stride4": (batch_size, 16, 24, 32),
        "stride8": (batch_size, 8, 12, 48),
        "stride16": (batch_size, 4, 6, 64),
    }
    np.testing.assert_allclose(np.linalg.norm(feature_maps["stride4"], axis=-1), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("file2", "message"),
    [
        pytest.param(HUGE_PNG_HEADER, "40,000,000", id="too many pixels"),
        pytest.param(b"GIF89a", "PNG, JPEG or BMP", id="gif"),
        pytest.param(b"", "PNG, JPEG or BMP", id="empty"),
        pytest.param(encode_image(samples.make_texture(9, 9)), "differ in size", id="different size"),
        pytest.param(encode_image(np.zeros((1, 70_000), np.uint8)), "65,535 per side", id="too wide"),
        pytest.param(encode_with_pillow(PIL.Image.new("1", (32, 32)), "BMP"), "8, 24 or 32 bits", id="one bit"),
    ],
)
def test_serving_default_rejects_invalid_file(saved_model, file2, message):
    request = make_file_request([(encode_image(samples.make_texture(32, 32)), file2)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        saved_model.signatures["serving_default"](**request)


def test_signatures_reject_empty_batch(saved_model):
    no_files = tf.constant([], tf.string)
    with pytest.raises(tf.errors.InvalidArgumentError, match="the batch is empty"):
        saved_model.signatures["picture"](first_bytes=no_files, second_bytes=no_files)
    with pytest.raises(tf.errors.InvalidArgumentError, match="the batch is empty"):
        saved_model.signatures["describe"](image=tf.zeros([0, 32, 32, 3], tf.uint8))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize("orientation", range(10))
def test_decode_image_applies_exif_orientation(tmp_path, image_format, byte_order, orientation):
    exif = PIL.Image.Exif()
    exif.endian = byte_order
    exif[EXIF_MAKE_TAG] = "maker"
    exif[EXIF_ORIENTATION_TAG] = orientation
    content = encode_with_pillow(PIL.Image.fromarray(samples.make_texture(21, 34)), image_format, exif=exif)
    assert_decoded_like_read_image(tmp_path / "image", content)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("image_format", ["BMP", "PNG"])
def test_decode_image_converts_color_mode_to_rgb(tmp_path, mode, image_format):
    content = encode_with_pillow(PIL.Image.fromarray(samples.make_texture(21, 34)).convert(mode), image_format)
    assert_decoded_like_read_image(tmp_path / "image", content)


def test_graph_has_only_core_ops_without_xla(graph_def):
    nodes = list_nodes(graph_def)
    ops = {node.op for node in nodes}
    assert "Conv2D" in ops
    assert ops <= set(dir(tf.raw_ops))
    assert not [op for op in ops if "PyFunc" in op or "Xla" in op]
    assert not any(item.attr["_XlaMustCompile"].b for item in [*nodes, *graph_def.library.function])


def test_graph_stores_each_weight_once_as_a_constant(graph_def):
    model = tfflow.load_model()
    nodes = list_nodes(graph_def)
    assert not {"ReadVariableOp", "Conv3D"} & {node.op for node in nodes}

    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    kernel_shapes = select_kernel_shapes(tf.TensorShape(constant.tensor_shape) for constant in constants)
    assert kernel_shapes == select_kernel_shapes(weight.shape for weight in model.weights)
    contents = [constant.tensor_content for constant in constants]
    biases = [weight.numpy() for weight in model.weights if weight.ndim == 1]
    assert {contents.count(bias.tobytes()) for bias in biases} == {1}
    assert sum(map(np.prod, kernel_shapes)) + sum(bias.size for bias in biases) == model.count_params()


def test_convolutions_read_kernels_directly_from_constants(graph_def):
    """Only then is oneDNN fast on every processor."""
    for function in graph_def.library.function:
        ops_by_name = {node.name: node.op for node in function.node_def}
        kernel_names = [node.input[1].split(":")[0] for node in function.node_def if node.op == "Conv2D"]
        assert {ops_by_name[name] for name in kernel_names} <= {"Const"}


def test_grappler_optimizes_only_the_stages_with_networks(graph_def):
    stages = {
        function.signature.name: function for function in graph_def.library.function if function.attr["_noinline"].b
    }
    optimized_names = set()
    unoptimized_names = set()
    for node in list_nodes(graph_def):
        if node.op.endswith("PartitionedCall") and node.attr["f"].func.name in stages:
            config = tf.compat.v1.ConfigProto.FromString(node.attr["config_proto"].s)
            is_disabled = config.graph_options.rewrite_options.disable_meta_optimizer
            names = unoptimized_names if is_disabled else optimized_names
            names.add(node.attr["f"].func.name)
    assert len(optimized_names) == 3 + 4  # encoder levels and update blocks
    assert len(unoptimized_names) > 10
    for name in optimized_names:
        assert "BiasAdd" in {node.op for node in stages[name].node_def}


def test_warmup_requests_run_every_signature(export_directory, saved_model):
    records = tf.data.TFRecordDataset(export_directory / WARMUP_FILE)
    requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert {request.model_spec.signature_name for request in requests} == set(saved_model.signatures)
    for request in requests:
        inputs = {name: tf.constant(tf.make_ndarray(value)) for name, value in request.inputs.items()}
        outputs = saved_model.signatures[request.model_spec.signature_name](**inputs)
        assert {len(output) for output in outputs.values()} == {1}


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH")
def test_model_server_answers_rest_request(export_directory, estimator, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--net"]  # the server listens on every interface
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot create a network namespace")
    shutil.copytree(export_directory, tmp_path / "tfflow/1")
    images = samples.make_shifted_pair()
    file1, file2 = ({"b64": base64.b64encode(encode_image(image)).decode()} for image in images)
    request = json.dumps({"instances": [{"first_bytes": file1, "second_bytes": file2}]}).encode()
    command = [*unshare, sys.executable, Path(__file__).with_name("rest_client.py"), tmp_path / "tfflow"]
    response = json.loads(subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout)
    (tmp_path / "out.flo").write_bytes(base64.b64decode(response["predictions"][0]["b64"]))
    assert samples.is_same_flow(tfflow.read_flow(tmp_path / "out.flo")[0], estimator(*images).flow)
