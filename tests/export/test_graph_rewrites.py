import collections

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from tfflow.export import portable
from tfflow.ops import channels_first, sampling

SHAPE = (2, 1, 6, 10)


def trace_function(function):
    signature = [tf.TensorSpec(SHAPE, name="x")]
    return tf.function(lambda x: {"flow": function(x)}, input_signature=signature, autograph=False)


def make_input():
    return np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)


def gather_scalars(x):
    return channels_first.gather_pixels(x[0], tf.cast(tf.abs(x) * 10, tf.int64))


def splat_rows(x):
    flow = channels_first.to_channels_last(x)
    return sampling.splat_bilinear(flow, flow)


def splat_scalars(x):
    return channels_first.compute_bilinear_taps(x).splat_channel(x[0])


def swap_and_square_channels(x):
    first, second = tf.unstack(x)
    return tf.stack([second * second, first + second])


def select_among_branches(x):
    """Has nested branches that call functions and read outer tensors, as the schedules of a warm start do."""
    y = x[1] * 2
    duplicate = x[1] * 2

    def select_inner_branch():
        return tf.cond(
            x[0, 0, 0, 1] > 0, lambda: gather_scalars(x) + y, lambda: duplicate * swap_and_square_channels(x)
        )

    @tf.function(autograph=False)
    def convolve_and_resize():
        features = tf.nn.conv2d(x + y, np.ones((1, 2, 10, 10), np.float32) / 20, strides=1, padding="SAME")
        return channels_first.resize_bilinear(channels_first.resize_bilinear(features, (5, 7)), SHAPE[2:])

    return tf.cond(x[0, 0, 0, 0] > 0, convolve_and_resize, select_inner_branch) + x[0]


@pytest.mark.parametrize(
    ("function", "expected_op_counts"),
    [
        (gather_scalars, {"Gather": 0, "GatherElements": 1}),
        (splat_rows, {"ScatterND": 0, "ScatterElements": 4}),
        (splat_scalars, {"ScatterND": 0, "ScatterElements": 1}),
        (channels_first.space_to_depth, {"Transpose": 2}),
        (lambda x: channels_first.resize_bilinear(x, (9, 7)), {"Transpose": 0, "Resize": 1}),
        (lambda x: channels_first.pad_edge(x, pad_x=2, pad_y=1), {"Concat": 0, "Slice": 0, "Pad": 1}),
        (lambda x: tf.concat([x[..., -1:], x, x[..., :1]], axis=-1), {"Concat": 1, "Pad": 0}),
        (lambda x: tf.where(x > 0, tf.sqrt(x), 0.0), {"Where": 1}),
        (lambda x: tf.stack([tf.reduce_sum(tf.stack([x[x > 0], -x[x > 0]]) ** 2)] * 2), {"NonZero": 1}),
        (lambda x: tf.reduce_sum(tf.reshape(x, [2, 6, 1, 10]), axis=[0, 3]), {"ReduceSum": 1}),
        (swap_and_square_channels, {"Squeeze": 0, "Unsqueeze": 0, "Reshape": 0}),
        (lambda x: x[0, 0, :, 0][:, None] * x[1, 0, :, 1][None], {"Mul": 1}),
        (lambda x: tf.reduce_max(tf.reshape(x, [2, 10, 6])[:, 1:], axis=1), {"ReduceMax": 1}),
    ],
)
def test_onnx_conversion_rewrites_ops_and_keeps_values(function, expected_op_counts):
    content = portable.FORMATS["onnx"].convert(trace_function(function))
    (output,) = onnxruntime.InferenceSession(content).run(None, {"x": make_input()})
    np.testing.assert_allclose(output, function(tf.constant(make_input())), atol=1e-5, strict=True)
    op_counts = collections.Counter(node.op_type for node in onnx.load_from_string(content).graph.node)
    assert {op_type: op_counts[op_type] for op_type in expected_op_counts} == expected_op_counts


def test_litert_conversion_rewrites_ops_and_keeps_values():
    def resize_sum(x):
        return channels_first.resize_bilinear(tf.add_n([x, tf.abs(x), tf.exp(x)]), (9, 7))

    content = portable.FORMATS["litert"].convert(trace_function(resize_sum))
    output = Interpreter(model_content=content).get_signature_runner()(x=make_input())["flow"]
    np.testing.assert_allclose(output, resize_sum(tf.constant(make_input())), atol=1e-5, strict=True)
    model = schema.ModelT.InitFromPackedBuf(content)
    ops = [model.operatorCodes[operator.opcodeIndex].builtinCode for operator in model.subgraphs[0].operators]
    assert schema.BuiltinOperator.ADD_N not in ops
    assert ops.count(schema.BuiltinOperator.RESIZE_BILINEAR) == 2
    file_address = np.frombuffer(content, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - file_address) % 16 for buffer in model.buffers if buffer.data is not None} == {0}


@pytest.mark.parametrize("format_name", portable.FORMATS)
def test_conversion_keeps_nested_branches(format_name, capfd):
    content = portable.FORMATS[format_name].convert(trace_function(select_among_branches))
    x = make_input()
    for x[0, 0, 0, :2] in ((1, 1), (-1, 1), (-1, -1)):
        if format_name == "onnx":
            onnx.checker.check_model(content)
            (output,) = onnxruntime.InferenceSession(content).run(None, {"x": x})
        else:
            output = Interpreter(model_content=content).get_signature_runner()(x=x)["flow"]
        np.testing.assert_allclose(output, select_among_branches(tf.constant(x)), atol=1e-5)
    assert "W:onnxruntime" not in capfd.readouterr().err
