import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples
from tfflow.models.patchbatch.network import PatchBatch, extract_patches
from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber
from tfflow.models.registry import build_descriptor_network
from tfflow.training.run import use_precision


def build_randomized_network(patch_size):
    """Builds a network whose biases and normalization weights differ from their initial values, as after training."""
    network = PatchBatch(patch_size)
    rng = np.random.default_rng(0)
    for variable in network.weights:
        if "kernel" not in variable.path:
            min_value = 0.5 if "variance" in variable.path else -1
            variable.assign(rng.uniform(min_value, 1.5, variable.shape))
    return network


def count_trainable_parameters(network, layer_type):
    return sum(np.prod(weight.shape) for weight in network.trainable_weights if layer_type in weight.path)


@pytest.mark.parametrize(
    ("architecture", "conv_sizes", "pool_sizes", "descriptor_size", "norm_parameter_count"),
    [
        ("patchbatch51", [49, 23, 10, 3, 1], [25, 12, 5, 2], 512, 252_608),
        ("patchbatch71", [69, 33, 15, 6, 2], [35, 17, 8, 3], 2048, 524_224),
    ],
)
def test_patchbatch_layer_shapes_match_paper(
    architecture, conv_sizes, pool_sizes, descriptor_size, norm_parameter_count
):
    network = build_descriptor_network(architecture, seed=0)
    block_channels = (32, 64, 128, 256, 512)
    for layer_type, sizes in (("conv", conv_sizes), ("norm", conv_sizes), ("pool", pool_sizes)):
        shapes = [layer.output.shape[1:] for layer in network.blocks.layers if f"_{layer_type}" in layer.name]
        assert shapes == [(size, size, channels) for size, channels in zip(sizes, block_channels, strict=False)]
    assert count_trainable_parameters(network, "conv") == 912_640
    assert count_trainable_parameters(network, "norm") == norm_parameter_count
    assert network.descriptor_size == descriptor_size


@pytest.mark.parametrize("patch_size", [51, 71])
def test_patchbatch_matches_reference_that_pools_after_activation(patch_size):
    network = build_randomized_network(patch_size)
    patches = np.random.default_rng(0).normal(size=(2, patch_size, patch_size)).astype(np.float32)
    expected = patches[..., None]
    for block_number in range(1, 6):
        conv = network.blocks.get_layer(f"patchbatch{patch_size}_conv{block_number}")
        norm = network.blocks.get_layer(f"patchbatch{patch_size}_norm{block_number}")
        expected = tf.nn.conv2d(expected, conv.kernel, strides=1, padding="VALID") + conv.bias
        expected = (expected - norm.mean) / np.sqrt(norm.variance + 1e-3) * norm.gamma + norm.beta
        expected = np.where(expected > 0, expected, 0.1 * expected)
        if block_number < 5:
            expected = tf.nn.max_pool2d(expected, ksize=2, strides=2, padding="SAME")
    np.testing.assert_allclose(network(patches), np.reshape(expected, (2, -1)), atol=1e-4)


@pytest.mark.parametrize(
    ("patch_size", "mixed_precision", "tolerance"), [(51, False, 1e-5), (71, False, 1e-5), (51, True, 2e-2)]
)
def test_describe_points_matches_unfused_network(patch_size, mixed_precision, tolerance):
    with use_precision(mixed=mixed_precision):
        network = build_randomized_network(patch_size)
    reference_network = build_randomized_network(patch_size) if mixed_precision else network
    image = network.prepare_image(samples.make_texture(60, 90))
    points = np.float32([(0, 0), (70, 20), (33, 59)])
    expected = reference_network(extract_patches(image, points, patch_size=patch_size))
    relative_error = np.linalg.norm(network.describe_points(image, points) - expected) / np.linalg.norm(expected)
    assert relative_error < tolerance
    assert (relative_error > 1e-4) == mixed_precision


@pytest.fixture(scope="module")
def network():
    return PatchBatch(51)


@pytest.mark.parametrize(("height", "width"), [(60, 90), (7, 12), (1, 5)])
def test_extract_patches_reflects_standardized_image(network, height, width):
    image = samples.make_texture(height, width).astype(np.float32)
    gray = image @ (0.299, 0.587, 0.114)
    padded = np.pad((gray - gray.mean()) / gray.std(), 25, "reflect")
    points = np.array([(0, 0), (width - 1, height - 1), (3.4, 0.2)], np.float32)
    expected = [padded[y : y + 51, x : x + 51] for x, y in np.rint(points).astype(int)]
    np.testing.assert_allclose(
        extract_patches(network.prepare_image(image), points, patch_size=51), expected, atol=1e-3
    )


@pytest.fixture(scope="module")
def describer(network):
    return PixelDescriber(network)


def test_pixel_describer_is_independent_of_batching(describer):
    image = samples.make_texture(20, 30)
    points = np.random.default_rng(0).integers(0, 20, (530, 2))
    descriptors, empty_descriptors, last_descriptors = describer(image, [points, points[:0], points[-3:]])
    dense_descriptors = describer.describe_all_pixels(image).numpy()
    np.testing.assert_allclose(last_descriptors, descriptors[-3:], atol=1e-5)
    np.testing.assert_allclose(dense_descriptors[points[:, 1], points[:, 0]], descriptors, atol=1e-3)
    assert empty_descriptors.shape == (0, 512)


def test_describe_all_pixels_rejects_oversized_image(describer):
    with pytest.raises(tfflow.InputError, match="at most 2,097,152 pixels"):
        describer.describe_all_pixels(np.zeros((1025, 2048, 3), np.uint8))
