"""The PatchBatch networks, which map a grayscale patch of 51 or 71 px to a descriptor of 512 or 2,048 values."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfflow.models.base import DescriptorNetwork, Distances, Triplets
from tfflow.models.patchbatch import fused_blocks
from tfflow.models.patchbatch.layers import ActivationNorm, MatmulConv2D, MaxPool2x2
from tfflow.ops.normalization import normalize_image, standardize_image
from tfflow.ops.sampling import make_indices, to_grayscale
from tfflow.runtime.shapes import get_shape


class _BlockConfig(NamedTuple):
    kernel_size: int
    channels: int


_BLOCK_CONFIGS = (
    _BlockConfig(kernel_size=3, channels=32),
    _BlockConfig(kernel_size=3, channels=64),
    _BlockConfig(kernel_size=3, channels=128),
    _BlockConfig(kernel_size=3, channels=256),
    _BlockConfig(kernel_size=2, channels=512),
)
_STRIDE = 1


def _standardize_grayscale(image: tf.Tensor) -> tf.Tensor:
    """Converts RGB `image` [B, H, W, 3] to grayscale images [B, H, W], each with mean 0 and standard deviation 1."""
    return standardize_image(to_grayscale(image)[..., None])[..., 0]


def extract_patches(image: tf.Tensor, points: tf.Tensor, *, patch_size: int) -> tf.Tensor:
    """Extracts square patches. Outside its bounds, the image is reflected about its edge pixels.

    Args:
        image: Float32 [H, W], or a batch [B, H, W].
        points: Float32 [N, 2] or [B, N, 2], the patch centers (x, y) in px. They are rounded to the nearest pixel.
        patch_size: The side length, an odd number of px.

    Returns:
        Float32 [N, patch_size, patch_size], or [B, N, patch_size, patch_size].
    """
    coords = tf.cast(tf.round(points), tf.int64)[..., None] + make_indices(patch_size) - patch_size // 2
    size = tf.shape(image, tf.int64)[-2:]
    max_coords = size[::-1, None] - 1
    reflected_coords = max_coords - tf.abs(coords % tf.maximum(2 * max_coords, 1) - max_coords)
    x, y = tf.unstack(reflected_coords, axis=-2)
    flat_indices = y[..., None] * size[1] + x[..., None, :]
    pixels = tf.reshape(image, [*get_shape(image)[:-2], -1])
    return tf.gather(pixels, flat_indices, batch_dims=image.shape.rank - 2)


_extract_patches_with_xla = fused_blocks.compile_with_xla(extract_patches)


def _build_blocks(name: str, *, patch_size: int, seed: int) -> keras.Model:
    """Builds the model from patches [N, patch_size, patch_size, 1] to descriptors. `name` prefixes its layer names."""
    patches = keras.Input((patch_size, patch_size, 1))
    feature_map = patches
    for block_number, config in enumerate(_BLOCK_CONFIGS, start=1):
        is_last = block_number == len(_BLOCK_CONFIGS)
        block_seed = seed % 2**20 * 1000 + 2 * block_number
        conv_class = MatmulConv2D if is_last else keras.layers.Conv2D
        conv = conv_class(
            filters=config.channels,
            kernel_size=config.kernel_size,
            kernel_initializer=keras.initializers.GlorotUniform(seed=block_seed),
            name=f"{name}_conv{block_number}",
        )
        feature_map = conv(feature_map)
        feature_map = ActivationNorm(name=f"{name}_norm{block_number}", seed=block_seed + 1)(feature_map)
        # The paper pools after the activation. The activation is monotonic, so this order is equivalent and cheaper.
        if not is_last:
            feature_map = MaxPool2x2(name=f"{name}_pool{block_number}")(feature_map)
        feature_map = keras.layers.LeakyReLU(negative_slope=fused_blocks.LEAKY_RELU_SLOPE)(feature_map)
    return keras.Model(patches, keras.layers.Flatten()(feature_map))


class PatchBatch(DescriptorNetwork):
    """The paper's patch descriptor network.

    Its normalization has separate weights for each position in the patch, so it cannot run fully convolutionally: each
    pixel needs its own forward pass.

    Args:
        patch_size: 51 or 71 px.
        seed: The seed of the initial weights, or None for a network whose weights will be loaded.
    """

    strides = (_STRIDE,)
    point_batch_size = 512  # a smaller batch does not amortize reading the kernels
    max_summary_points = 1024

    def __init__(self, patch_size: int, *, seed: int | None = 0) -> None:
        architecture = f"patchbatch{patch_size}"
        super().__init__(name=architecture)
        self.architecture = architecture
        self.patch_size = patch_size
        self.blocks = _build_blocks(architecture, patch_size=patch_size, seed=0 if seed is None else seed)
        self.descriptor_size = self.blocks.output_shape[-1]
        self.built = True

    def call(self, patches: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps `patches` [N, patch_size, patch_size] to float32 [N, descriptor_size], without L2 normalization."""
        return tf.cast(self.blocks(patches[..., None], training=training), tf.float32)

    def prepare_image(self, image: tf.Tensor) -> tf.Tensor:
        """Converts an RGB `image` [H, W, 3] of any range to a standardized float32 grayscale image [H, W]."""
        return _standardize_grayscale(normalize_image(image[None]))[0]

    def _fold_block_weights(self, block_number: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns a block's kernel, and the scale and offset that combine its bias and its normalization."""
        conv = self.blocks.get_layer(f"{self.name}_conv{block_number}")
        norm = self.blocks.get_layer(f"{self.name}_norm{block_number}")
        scale, offset = norm.compute_scale_and_offset()
        return tf.convert_to_tensor(conv.kernel), scale, offset + scale * conv.bias

    def describe_points(self, prepared: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        """Computes descriptors with the fused inference blocks. XLA compiles once for each image size and point count.

        Args:
            prepared: Float32 [H, W], from `prepare_image`.
            points: Float32 [N, 2], (x, y) in px.

        Returns:
            Float32 [N, descriptor_size], as `call` gives for the patches around `points`.
        """
        block_weights = [self._fold_block_weights(number) for number in range(1, len(_BLOCK_CONFIGS) + 1)]
        patches = _extract_patches_with_xla(prepared, points, patch_size=self.patch_size)
        feature_map = fused_blocks.apply_first_block(patches, *block_weights[0], dtype=self.compute_dtype)
        for weights in block_weights[1:-1]:
            feature_map = fused_blocks.apply_middle_block(feature_map, *weights)
        feature_map = fused_blocks.apply_last_block(feature_map, *block_weights[-1])
        return tf.reshape(feature_map, [-1, self.descriptor_size])

    def _extract_triplet_patches(self, triplets: Triplets) -> tf.Tensor:
        """Extracts patches [B, (2 + K) * N, S, S]: N anchors, then their positives, then each of K negatives."""
        negatives = tf.unstack(triplets.negatives[_STRIDE], axis=2)
        points2 = tf.concat([triplets.positives, *negatives], axis=1)
        patches1 = extract_patches(
            _standardize_grayscale(triplets.image1), triplets.anchors, patch_size=self.patch_size
        )
        patches2 = extract_patches(_standardize_grayscale(triplets.image2), points2, patch_size=self.patch_size)
        return tf.concat([patches1, patches2], axis=1)

    def compute_distances(self, triplets: Sequence[Triplets], *, training: bool) -> dict[int, list[Distances]]:
        """Computes squared descriptor distances. The patches of all image pairs form one batch for the normalization.

        Args:
            triplets: Batches of image pairs, each pair with N anchors that have one positive and K negatives each.
            training: Whether the normalization uses and updates batch statistics.

        Returns:
            Under the stride 1, each batch's float32 distances to the positives [B * N] and the negatives [B * N, K].
        """
        anchor_count, negative_count = triplets[0].negatives[_STRIDE].shape[1:3]
        patches = tf.concat([self._extract_triplet_patches(batch) for batch in triplets], axis=0)
        descriptors = self(tf.reshape(patches, [-1, self.patch_size, self.patch_size]), training=training)
        descriptors = tf.reshape(descriptors, [-1, 2 + negative_count, anchor_count, self.descriptor_size])
        squared_distances = tf.reduce_sum(tf.square(descriptors[:, 1:] - descriptors[:, :1]), -1)
        rows = tf.reshape(tf.transpose(squared_distances, [0, 2, 1]), [-1, 1 + negative_count])
        row_counts = [get_shape(batch.anchors)[0] * anchor_count for batch in triplets]
        distances = [
            Distances(to_positive=batch_rows[:, 0], to_negatives=batch_rows[:, 1:])
            for batch_rows in tf.split(rows, row_counts)
        ]
        return {_STRIDE: distances}
