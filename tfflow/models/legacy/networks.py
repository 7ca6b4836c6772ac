"""The feature encoder and the decoder. Their layer names are the keys of stored weight files."""

from typing import Any

import keras
import tensorflow as tf

from tfflow.models.base import Decoder, FeatureEncoder, FeatureMaps, normalize_features
from tfflow.models.layers import ConvFactory
from tfflow.models.legacy.config import (
    ARCHITECTURE,
    DEFAULT_DECODER_CONFIG,
    DEFAULT_FEATURE_PYRAMID_CONFIG,
    DecoderConfig,
    DecoderLevelConfig,
    FeaturePyramidConfig,
    UpdateGains,
)
from tfflow.models.legacy.flow_update import Predictions, get_prediction_channels
from tfflow.models.legacy.motion_features import FlowEstimate, compute_motion_features
from tfflow.ops import sampling
from tfflow.ops.global_matching import Matches

_MIN_CONTRAST = 0.02  # in image standard deviations; fainter detail is not amplified further
_CONTEXT_INPUT_CHANNELS = 5  # color, and two edge strengths


def _compute_local_mean(feature_map: tf.Tensor) -> tf.Tensor:
    """Averages a stride-4 feature map over about 14 px, and upsamples it to stride 1."""
    return sampling.upsample_bilinear(tf.nn.avg_pool2d(feature_map, 3, 1, "SAME"), factor=4)


def _split_detail_and_color(image: tf.Tensor) -> list[tf.Tensor]:
    """Returns the contrast-normalized high frequencies [B, H, W, 3] and the color [B, H/4, W/4, 3] of `image`."""
    color = sampling.average_pool(image, factor=4)
    detail = image - _compute_local_mean(color)
    energy = tf.reduce_mean(sampling.average_pool(tf.square(detail), factor=4), axis=-1, keepdims=True)
    return [detail * tf.math.rsqrt(_compute_local_mean(energy) + _MIN_CONTRAST**2), color]


def _build_encoder(config: FeaturePyramidConfig, factory: ConvFactory) -> keras.Model:
    """Builds the encoder. The order in which layers are created determines their seeds."""
    width2, width4, width8, width16, width32 = config.widths
    detail = keras.Input((None, None, 3))
    color = keras.Input((None, None, 3))
    stride2 = factory.make_conv("s2b", width2)(factory.make_strided_conv("s2a", width2)(detail))
    stride4 = factory.make_strided_conv("s4a", width4 - color.shape[-1])(stride2)
    stride4 = keras.ops.concatenate([stride4, color], axis=-1)
    stride4 = factory.make_conv("s4c", width4)(factory.make_conv("s4b", width4)(stride4))
    stride8 = factory.make_conv("s8b", width8)(factory.make_strided_conv("s8a", width8)(stride4))
    stride16 = factory.make_conv("s16b", width16)(factory.make_strided_conv("s16a", width16)(stride8))
    stride32 = factory.make_conv("s32b", width32)(factory.make_strided_conv("s32a", width32, kernel_size=2)(stride16))

    upsampler = keras.layers.UpSampling2D(2, interpolation="bilinear")
    fusion16 = factory.make_conv("s16c", width16)
    top_down = upsampler(factory.make_projection("s32up", width16, gain=0.25)(stride32))
    stride16 = stride16 + fusion16(stride16 + top_down)
    fusion8 = factory.make_conv("s8c", width8)
    top_down = upsampler(factory.make_projection("s16up", width8, gain=0.25)(stride16))
    stride8 = fusion8(stride8 + top_down)

    feature_maps = {2: stride2, 4: stride4, 8: stride8, 16: stride16}
    outputs = [
        factory.make_projection(f"d{stride}", channel_count)(feature_maps[stride])
        for stride, channel_count in zip(config.strides, config.channels, strict=True)
    ]
    return keras.Model([detail, color], outputs)


class LegacyFeaturePyramid(FeatureEncoder):
    """One encoder for all strides. The finer ones have small receptive fields, so they are cheap to recompute."""

    architecture = ARCHITECTURE

    def __init__(self, config: FeaturePyramidConfig = DEFAULT_FEATURE_PYRAMID_CONFIG, *, seed: int | None = 0) -> None:
        super().__init__(dict(zip(config.strides, config.channels, strict=True)))
        self.config = config
        self.encoder = _build_encoder(config, ConvFactory(seed, activation=keras.activations.relu))
        self.built = True

    def get_architecture_config(self) -> dict[str, Any]:
        return self.config.to_dict()

    def compute_feature_maps(self, image: tf.Tensor, strides: tuple[int, ...] | None = None) -> FeatureMaps:
        """Computes unit-length descriptors.

        Args:
            image: Float32 [B, H, W, 3], standardized. H and W are multiples of 32.
            strides: The strides to return, or None for all. A graph does not compute the others.

        Returns:
            Float32 [B, H / stride, W / stride, C] for each stride.
        """
        outputs = dict(zip(self.strides, self.encoder(_split_detail_and_color(image)), strict=True))
        return {stride: normalize_features(outputs[stride]) for stride in strides or self.strides}


def _compute_context_input(image: tf.Tensor) -> tf.Tensor:
    """Returns [B, H/2, W/2, 5]: the color, and the edge strengths to the right and downward."""
    color = sampling.average_pool(image, factor=2)
    padded = tf.pad(color, [[0, 0], [0, 1], [0, 1], [0, 0]], "SYMMETRIC")
    channels = [color]
    for neighbor in (padded[:, :-1, 1:], padded[:, 1:, :-1]):
        difference = tf.reduce_sum(tf.abs(neighbor - color), axis=-1, keepdims=True)
        channels.append(tf.sqrt(4 * difference + 1e-3))
    return tf.concat(channels, axis=-1)


def _count_motion_channels(level: DecoderLevelConfig, gains: UpdateGains) -> int:
    """Counts the channels by computing the motion features of a single zero pixel."""
    pixel = tf.zeros([1, 1, 1, 2])
    block = tf.zeros([1, 2, 2, 2])
    feature_maps = {level.stride: pixel, level.stride // 2: block}
    matches = Matches(flow=pixel, scores=pixel[..., :1])
    motion = compute_motion_features(
        level,
        gains,
        FlowEstimate(flow=pixel, upsampled_flow=block, logits=block),
        features1=feature_maps,
        features2=feature_maps,
        warped_features2=feature_maps,
        matches=(matches, matches),
        image_warp_flag=0.0,
    )
    return int(motion.features.shape[-1])


def _build_context_encoder(level: DecoderLevelConfig, factory: ConvFactory) -> keras.Model:
    inputs = keras.Input((None, None, _CONTEXT_INPUT_CHANNELS))
    hidden = inputs
    for index, width in enumerate(level.context_widths):
        hidden = factory.make_strided_conv(f"{level.name}_context{index}", width)(hidden)
    return keras.Model(inputs, hidden)


def _build_update_block(level: DecoderLevelConfig, gains: UpdateGains, factory: ConvFactory) -> keras.Model:
    """Builds a U-Net with a 1x1 bypass, from the motion and context features to the predictions."""
    name = level.name
    widths = level.unet_widths
    context_channels = level.context_widths[-1] + len(level.neighbor_offsets)
    inputs = keras.Input((None, None, _count_motion_channels(level, gains) + context_channels))
    hidden = factory.make_conv(f"{name}_in", widths[0], kernel_size=1)(inputs)
    skips = []
    for depth, width in enumerate(widths):
        if depth > 0:
            skips.append(hidden)
            hidden = factory.make_strided_conv(f"{name}_down{depth}", width, kernel_size=2)(hidden)
        hidden = factory.make_conv(f"{name}_a{depth}", width)(hidden)
    hidden = factory.make_conv(f"{name}_bottom", widths[-1])(hidden)
    for depth in reversed(range(len(skips))):
        hidden = skips[depth] + factory.make_transposed_conv(f"{name}_up{depth}", widths[depth], use_bias=True)(hidden)
        hidden = hidden + factory.make_conv(f"{name}_b{depth}", widths[depth])(hidden)
    bypass = factory.make_conv(f"{name}_direct", level.bypass_width, kernel_size=1)(inputs)
    hidden = keras.ops.concatenate([hidden, bypass], axis=-1)
    output_channels = sum(get_prediction_channels(level).values())
    return keras.Model(inputs, factory.make_projection(f"{name}_out", output_channels, gain=1e-3)(hidden))


class LegacyDecoder(Decoder):
    """The update blocks. They read similarities, never descriptors, so they work with any trained feature encoder."""

    architecture = ARCHITECTURE

    def __init__(self, config: DecoderConfig = DEFAULT_DECODER_CONFIG, *, seed: int | None = 0) -> None:
        super().__init__(name="decoder")
        self.config = config
        factory = ConvFactory(seed, activation=keras.activations.relu)
        self.context_encoders = {level.name: _build_context_encoder(level, factory) for level in config.levels}
        self.update_blocks = {level.name: _build_update_block(level, config.gains, factory) for level in config.levels}
        self.strides = tuple(sorted({stride for level in config.levels for stride in level.descriptor_strides}))
        self.built = True

    def get_architecture_config(self) -> dict[str, Any]:
        return self.config.to_dict()

    def compute_context(self, level: DecoderLevelConfig, image: tf.Tensor) -> tf.Tensor:
        """Computes the features that locate object boundaries.

        Args:
            level: The level to update.
            image: Float32 [B, H, W, 3], standardized.

        Returns:
            Float32 [B, H / stride, W / stride, C]: learned features, and the color difference to each neighbor.
        """
        color = sampling.average_pool(image, factor=level.stride)
        neighbor_colors = sampling.gather_neighbors(color, level.neighbor_offsets)
        color_differences = tf.reduce_sum(tf.abs(neighbor_colors - tf.expand_dims(color, 3)), axis=-1)
        learned_features = tf.cast(self.context_encoders[level.name](_compute_context_input(image)), tf.float32)
        return tf.concat([learned_features, 2 * tf.sqrt(color_differences + 1e-3) - 1], axis=-1)

    def predict_update(self, level: DecoderLevelConfig, motion_features: tf.Tensor, context: tf.Tensor) -> Predictions:
        """Runs the update block of `level`.

        Args:
            level: The level to update.
            motion_features: Float32 [B, h, w, C].
            context: Float32 [B, h, w, C'], from `compute_context`.

        Returns:
            Float32 [B, h, w, channels] for each entry of `get_prediction_channels`.
        """
        outputs = self.update_blocks[level.name](tf.concat([motion_features, context], axis=-1))
        channels = get_prediction_channels(level)
        predictions = tf.split(tf.cast(outputs, tf.float32), list(channels.values()), axis=-1)
        return dict(zip(channels, predictions, strict=True))
