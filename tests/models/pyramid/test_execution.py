"""How the model executes: XLA, the number of traces, GPU placement and memory."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tfflow
from data_prep.synthetic.generator import generate_scene
from tests.samples import compute_epe, is_same_flow, make_shifted_pair
from tfflow.inference.estimator import Estimator
from tfflow.models import registry
from tfflow.runtime import tracing
from tfflow.runtime.execution import ExecutionMode

_get_registered_kernels = functools.cache(kernels.get_registered_kernels_for_op)


def test_xla_mode_matches_graph_mode(estimator):
    xla_estimator = tfflow.load(compile=True)
    scene = generate_scene(5, 1, (120, 185))
    for pair in (make_shifted_pair(119, 186), make_shifted_pair(114, 168), (scene.image1, scene.image2)):
        for image in pair:
            image[:40] = 255
            image[-30:, :60] = 90
        assert is_same_flow(xla_estimator(*pair).flow, estimator(*pair).flow)


def test_xla_mode_reuses_traces_and_shapes_for_equal_rounded_sizes(monkeypatch):
    xla_input_shapes = set()
    traced_functions = []
    trace_function = tracing.trace_function

    def record_shapes(shapes):
        xla_input_shapes.add(tuple(shapes))

    def trace_with_spy(function, *, use_xla, use_grappler):
        def call_with_spy(*args):
            traced_functions.append(function)
            tensors = list(filter(tf.is_tensor, tf.nest.flatten(args))) if use_xla else []
            shapes = tf.concat([[0], *map(tf.shape, tensors)], axis=0)
            with tf.control_dependencies([tf.numpy_function(record_shapes, [shapes], [])]):
                return tf.nest.map_structure(lambda x: x if x is None else tf.identity(x), function(*args))

        return trace_function(call_with_spy)

    monkeypatch.setattr(tracing, "trace_function", trace_with_spy)
    estimator = Estimator(registry.load_flow_model(None, preset="balanced", mode=ExecutionMode.XLA))
    counts = set()
    for size in ((119, 186), (114, 168), (128, 161)):
        assert np.median(compute_epe(estimator(*make_shifted_pair(*size)).flow)) < 0.2
        counts.add((len(xla_input_shapes), len(traced_functions)))
    assert len(counts) == 1
    assert len(xla_input_shapes) > 1


def _has_gpu_kernel(op):
    """Tests whether `op` has a GPU kernel for its dtypes that keeps the first output in device memory."""
    for kernel in _get_registered_kernels(op.type).kernel:
        supports_dtypes = all(op.get_attr(item.name) in item.allowed_values.list.type for item in kernel.constraint)
        has_device_output = op.op_def.output_arg[0].name not in kernel.host_memory_arg
        if kernel.device_type in ("GPU", "DEFAULT") and supports_dtypes and has_device_output:
            return True
    return False


def test_model_has_gpu_kernels_for_all_large_tensors(eager_model):
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow has no GPU kernels")
    int32_graph = tf.function(lambda x: x + x).get_concrete_function(tf.range(9)).graph
    assert not _has_gpu_kernel(int32_graph.get_operations()[1])

    image_spec = tf.TensorSpec([1, 96, 160, 3])
    function = tf.function(lambda image1, image2: eager_model([image1, image2]), autograph=False)
    ops = function.get_concrete_function(image_spec, image_spec).graph.get_operations()
    large_ops = [op for op in ops if op.outputs and (op.outputs[0].shape.num_elements() or 0) > 200]
    assert len(large_ops) > 3000
    assert {(op.type, op.outputs[0].dtype.name) for op in large_ops if not _has_gpu_kernel(op)} == set()


_THIN_IMAGE_SCRIPT = """
import numpy, tfflow
from tests.samples import compute_epe, make_shifted_pair, read_peak_memory_bytes
flow = tfflow.load()(*make_shifted_pair(8, 65535, shift=(7, 0))).flow
print(numpy.median(compute_epe(flow, (7, 0))), read_peak_memory_bytes())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_model_needs_under_four_gigabytes_for_the_thinnest_images():
    """Covers the extreme aspect ratio only. benchmarks.sizes measures 4K images."""
    process = subprocess.run(
        [sys.executable, "-c", _THIN_IMAGE_SCRIPT], capture_output=True, check=True, cwd=Path(__file__).parents[3]
    )
    median_epe, peak_bytes = map(float, process.stdout.split())
    assert median_epe < 0.2
    assert peak_bytes < 4e9
