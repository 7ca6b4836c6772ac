"""The feature pyramid: unit-length descriptors at several strides, each from its own small network."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfflow.models.base import FeatureEncoder, FeatureMaps, normalize_features
from tfflow.models.layers import ConvFactory
from tfflow.models.pyramid.config import (
    ARCHITECTURE,
    DEFAULT_FEATURE_PYRAMID_CONFIG,
    EncoderLevelConfig,
    FeaturePyramidConfig,
    get_input_stride,
)
from tfflow.ops import channels_first, sampling


class StageInputs(NamedTuple):
    """One image, as one stage of a preset reads it.

    Attributes:
        image: Float32 [B, H, W, 3], standardized and downsampled to the stage's input stride.
        features: Float32 [B, h, w, C], the unit-length descriptors of `image`.
        unpadded_fraction: Float32 [2], the fractions of the width and the height that are image rather than padding.
            In training it is [B, 1, 1, 2], because each example has its own padding.
    """

    image: tf.Tensor
    features: tf.Tensor
    unpadded_fraction: tf.Tensor


class EncodedImage(NamedTuple):
    """Everything that the model computes from one image alone.

    Attributes:
        input_shape: An empty tensor [B, H, W, 0], which carries the static and dynamic size of the input.
        image: Float32 [B, H', W', 3], standardized, padded and resized for the variational refinement.
        stages: The inputs of each stage of the preset.
    """

    input_shape: tf.Tensor
    image: tf.Tensor
    stages: tuple[StageInputs, ...]


def _build_encoder(config: EncoderLevelConfig, factory: ConvFactory) -> keras.Model:
    """Builds the network from an image at the input stride to unnormalized features at `config.stride`."""
    prefix = f"encoder{config.stride}"
    image = keras.Input((None, None, 3))
    x = image
    stride = get_input_stride(config.stride)
    skips = []
    for index, (width, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
        if stride >= config.stride:
            skips.append(x)
        stride *= 2
        name = f"{prefix}_down{stride}"
        if index == 0:
            x = factory.make_stem(name, width)(x)
        else:
            x = factory.make_strided_conv(name, width, kernel_size=2 if skips else 4)(x)
        for conv_index in range(depth):
            x = factory.make_conv(f"{name}_conv{conv_index}", width)(x)

    for index, skip in enumerate(reversed(skips)):
        conv = factory.make_conv(f"{prefix}_up{index}_conv", skip.shape[-1])
        transposed_conv = factory.make_transposed_conv(f"{prefix}_up{index}", skip.shape[-1])
        x = skip + conv(skip + transposed_conv(x))
    features = factory.make_projection(f"{prefix}_projection", config.output_channels)(x)
    return keras.Model(image, features)


class FeaturePyramid(FeatureEncoder):
    """One encoder for each stride. They share nothing, so each can run at its own resolution, or on a warped image.

    Args:
        config: The architecture.
        seed: The seed of the initial weights, or None for zeros that will be overwritten.
    """

    architecture = ARCHITECTURE

    def __init__(self, config: FeaturePyramidConfig = DEFAULT_FEATURE_PYRAMID_CONFIG, *, seed: int | None = 0) -> None:
        super().__init__({encoder.stride: encoder.output_channels for encoder in config.encoders})
        self.config = config
        factory = ConvFactory(seed)
        self.encoders = {str(encoder.stride): _build_encoder(encoder, factory) for encoder in config.encoders}
        self.built = True

    def get_architecture_config(self) -> dict[str, Any]:
        return self.config.to_dict()

    def encode_level(self, stride: int, image: tf.Tensor) -> tf.Tensor:
        """Computes the features of one stride.

        Args:
            stride: The stride of the features, relative to the full-resolution image.
            image: Float32 [B, H, W, 3], standardized and already downsampled by `get_input_stride(stride)`.

        Returns:
            Float32 [B, h, w, C], with unit-length vectors.
        """
        return normalize_features(self.encoders[str(stride)](image))

    def _downsample_and_encode(self, stride: int, image: tf.Tensor) -> tf.Tensor:
        return self.encode_level(stride, sampling.average_pool(image, factor=get_input_stride(stride)))

    def compute_feature_maps(self, image: tf.Tensor) -> FeatureMaps:
        return {stride: self._downsample_and_encode(stride, image) for stride in self.strides}

    def compute_fine_feature_maps(self, image: tf.Tensor) -> FeatureMaps:
        """Halves the finest stride, by interleaving the features of four shifts of `image` by a quarter of it."""
        finest_stride, *coarser_strides = sorted(self.strides)
        shifts = tuple(
            ((2 * x - 1) * finest_stride // 4, (2 * y - 1) * finest_stride // 4)
            for x, y in channels_first.BLOCK_OFFSETS
        )
        shifted_images = channels_first.gather_neighbors(channels_first.from_channels_last(image), shifts)
        shifted_features = [
            self._downsample_and_encode(finest_stride, channels_first.to_channels_last(shifted_image))
            for shifted_image in shifted_images
        ]
        feature_maps = {stride: self._downsample_and_encode(stride, image) for stride in coarser_strides}
        feature_maps[finest_stride // 2] = tf.nn.depth_to_space(tf.concat(shifted_features, axis=-1), block_size=2)
        return feature_maps
