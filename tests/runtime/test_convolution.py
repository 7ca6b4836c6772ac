import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tfflow.runtime import convolution, onednn

_ENCODER_GRADIENT_SCRIPT = """
import tensorflow as tf
import tfflow

feature_pyramid = tfflow.load_model().feature_pyramid
image = tf.ones([1, 32, 64, 3])
with tf.GradientTape() as tape:
    features = [feature_pyramid.encode_level(stride, image) for stride in feature_pyramid.strides]
tape.gradient(features, feature_pyramid.trainable_variables)
"""
_AVX2_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "OPENCV_CPU_DISABLE": "AVX512-SKX"}


@pytest.mark.parametrize(("kernel_size", "stride", "padding"), [(3, 1, "SAME"), (4, 2, "SAME"), (4, 2, "VALID")])
def test_conv3d_workaround_equals_conv2d(monkeypatch, kernel_size, stride, padding):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1, 9, 14, 3)).astype(np.float32)
    kernel = rng.normal(size=(kernel_size, kernel_size, 3, 5)).astype(np.float32)
    monkeypatch.setattr(convolution, "_needs_conv3d_workaround", lambda _: True)
    outputs = convolution.apply_conv2d(inputs, kernel, stride=stride, padding=padding)
    np.testing.assert_allclose(outputs, tf.nn.conv2d(inputs, kernel, stride, padding), atol=1e-4)


@pytest.mark.parametrize("uses_workaround", [False, True])
def test_transposed_conv2d_expands_each_pixel_to_its_block(monkeypatch, uses_workaround):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1, 3, 5, 4)).astype(np.float32)
    kernel = rng.normal(size=(2, 2, 6, 4)).astype(np.float32)
    monkeypatch.setattr(convolution, "_needs_conv3d_workaround", lambda _: uses_workaround)
    expected = np.einsum("bhwc,yxdc->bhywxd", inputs, kernel).reshape(1, 6, 10, 6)
    np.testing.assert_allclose(convolution.apply_transposed_conv2d(tf.constant(inputs), kernel), expected, atol=1e-5)


@pytest.mark.skipif(not onednn.has_avx2(), reason="requires a CPU with AVX2")
def test_convolutions_avoid_onednn_reference_kernel_without_avx512():
    process = subprocess.run(
        [sys.executable, "-c", _ENCODER_GRADIENT_SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | _AVX2_ENVIRONMENT | {"ONEDNN_VERBOSE": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    kernels = set(re.findall(r"exec,cpu,convolution,([^,]+),(\w+)", process.stdout))
    assert len(kernels) >= 3
    assert not [implementation for implementation, _ in kernels if implementation.startswith("ref")]
