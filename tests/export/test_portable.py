import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import tfflow
from data_prep.synthetic.generator import generate_scene
from tests import samples
from tfflow.export import portable
from tfflow.inference.estimator import load_estimator
from tfflow.models import registry
from tfflow.models.pyramid.config import WARP_FEATURES, WARP_IMAGE
from tfflow.runtime.execution import ExecutionMode


def shorten_fast_preset(monkeypatch):
    """Keeps each kind of update once, which is faster to convert."""
    presets = registry.ARCHITECTURES["pyramid"].presets
    stage_updates = ((WARP_FEATURES,), (WARP_FEATURES, WARP_IMAGE), (WARP_IMAGE,))
    stages = tuple(
        dataclasses.replace(stage, updates=updates)
        for stage, updates in zip(presets["fast"].stages, stage_updates, strict=True)
    )
    monkeypatch.setitem(presets, "fast", dataclasses.replace(presets["fast"], stages=stages, solver_iteration_count=4))


def assert_builtin_ops_only(path):
    if path.suffix == ".onnx":
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
    else:
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        assert len(model.subgraphs) == 1
        assert not any(code.customCode for code in model.operatorCodes)


@pytest.mark.parametrize(("format_name", "file_name"), [("litert", "flow.tflite"), ("onnx", "flow.onnx")])
def test_exported_file_matches_estimator_without_tensorflow(tmp_path, run_cli, monkeypatch, format_name, file_name):
    shorten_fast_preset(monkeypatch)
    model_path = tmp_path / file_name
    run_cli("export", f"--format={format_name}", "--size=150x70", "--preset=fast", f"--output={model_path}")
    assert_builtin_ops_only(model_path)

    scene = generate_scene(5, 1, (70, 150))
    image_with_nodata = scene.image1 / np.float32(255)
    image_with_nodata[5, 9] = -3.4e38
    blank_image = np.zeros_like(image_with_nodata)
    pairs = [(scene.image1, scene.image2), (image_with_nodata, scene.image2 + 1e3), (blank_image, blank_image)]
    np.save(tmp_path / "pairs.npy", np.float32(pairs))
    client = Path(__file__).with_name("portable_client.py")
    subprocess.run([sys.executable, client, model_path, tmp_path / "pairs.npy", tmp_path / "outputs.npz"], check=True)

    outputs = np.load(tmp_path / "outputs.npz")
    assert set(outputs) == {"flow", "confidence"}
    estimator = load_estimator(None, "fast", ExecutionMode.EAGER)
    for pair, (flow,), confidence in zip(pairs, outputs["flow"], outputs["confidence"], strict=True):
        expected = estimator(*pair)
        assert samples.is_same_flow(flow, expected.flow)
        np.testing.assert_allclose(confidence, expected.confidence[None], atol=0.01)


def test_fixed_size_graph_has_no_control_flow_or_float64():
    function = portable.make_fixed_size_function(tfflow.load_model(), width=96, height=64)
    graph = function.get_concrete_function().graph.as_graph_def()
    nodes = list(graph.node)
    for library_function in graph.library.function:
        nodes += library_function.node_def
    ops = {node.op for node in nodes}
    assert "Conv2D" in ops
    assert not [op for op in ops if op.endswith(("While", "If")) or op.startswith("TensorList")]
    assert tf.float64.as_datatype_enum not in {node.attr[key].type for node in nodes for key in node.attr}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format=onnx", "--size is required"),
        ("--format=onnx --size=640", "WIDTHxHEIGHT"),
        ("--format=litert --size=0x9", "WIDTHxHEIGHT"),
        ("--format=litert --size=9000x9000", "exceeds the limit"),
        ("--format=litert --size=64x64 --preset=paper", "--preset=paper is no Keras model"),
        ("--size=64x64", "any size"),
        ("--streaming", "--streaming requires --format=litert or onnx"),
    ],
)
def test_export_command_rejects_invalid_flags(tmp_path, run_cli_expecting_error, flags, message):
    assert message in run_cli_expecting_error("export", f"--output={tmp_path / 'out'}", *flags.split())
    assert not list(tmp_path.iterdir())


def test_export_command_names_missing_extra(tmp_path, run_cli_expecting_error, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    message = run_cli_expecting_error("export", "--format=onnx", "--size=64x64", f"--output={tmp_path / 'a.onnx'}")
    assert "tfflow[onnx]" in message
