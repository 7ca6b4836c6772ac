"""The update block: the network that reads the motion features, and the functions that apply its predictions.

Unlike RAFT's, this update block does not regress the flow increment. It mostly predicts weights for measured
corrections and candidate vectors. Its one free term is scaled by the feature mismatch, so identical images keep a flow
of zero for any network weights.

Flows and predictions are channels-first [..., B, h, w], and flows are in feature-map pixels. The constants named
`_DEFAULT_*` give the behavior for a prediction of 0.
"""

import math
from typing import NamedTuple

import keras
import tensorflow as tf

from tfflow.models.layers import ConvFactory
from tfflow.models.pyramid import sparse_attention
from tfflow.models.pyramid.channel_layout import ChannelLayout, NamedChannels, count_channels, split_named_channels
from tfflow.models.pyramid.config import DecoderLevelConfig, VariationalConfig, get_input_stride
from tfflow.models.pyramid.motion_features import Candidates
from tfflow.ops import affine_fit, channels_first, sampling
from tfflow.ops.upsampling import upsample_convex

_CONTEXT_STEM_WIDTH = 16

_DEFAULT_SIMILARITY_GAIN = 0.5  # The weight of the candidates' similarity logits in the selection.
_DEFAULT_CURRENT_FLOW_LOGIT = 2.0  # The bias toward keeping the current vector.
_DEFAULT_SOFT_ARGMAX_GAIN = 0.3
_DEFAULT_NEWTON_GAIN = 0.4
_DEFAULT_EDGE_COST_LOGITS = (-2.5, -4.0)  # For each affine fit.
_DEFAULT_EDGE_SENSITIVITY = 4.0  # The upsampling logit lost per standard deviation of intensity difference.
_RESIDUAL_SCALE = 0.25  # Feature-map pixels per unit of the predicted residual.
_MAX_EDGE_COST = 12.0
_MAX_LOG_FIT_WEIGHT = 10.0

_UPSAMPLING_LAYOUT = {
    "mask_logits": 16,  # Four coarse pixels for each of four fine pixels.
    "edge_sensitivity": 1,
    "confidence_and_occlusion": 2,
}


class Proposals(NamedTuple):
    """The flows that an update has blended. Training supervises each of them.

    Attributes:
        candidate_flows: Float32 [2, K, B, h, w].
        candidate_weights: Float32 [K, B, h, w], which sum to 1 over K.
        fitted_flows: Float32 [2, B, h, w] for each affine fit.
    """

    candidate_flows: tf.Tensor
    candidate_weights: tf.Tensor
    fitted_flows: list[tf.Tensor]


class FlowUpdate(NamedTuple):
    """The result of one update.

    Attributes:
        flow: Float32 [2, B, h, w], the updated flow.
        hidden_state: [B, h, w, width], the hidden state of the update block.
        upsampling_logits: Float32 [C, B, h, w], the input of `upsample_flow`.
        proposals: The flows that were blended, or None for a variational update.
    """

    flow: tf.Tensor
    hidden_state: tf.Tensor
    upsampling_logits: tf.Tensor
    proposals: Proposals | None = None


def _apply_unet(
    name: str, x: keras.KerasTensor, factory: ConvFactory, *, widths: tuple[int, ...], bottleneck_depth: int
) -> keras.KerasTensor:
    """Applies a new residual U-Net to `x` [B, h, w, widths[0]], and returns a tensor of the same shape."""
    skips = []
    for index, width in enumerate(widths):
        if index > 0:
            skips.append(x)
            x = factory.make_patch_merge(f"{name}_down{index}", width)(x)
        x = factory.apply_residual_block(f"{name}_encoder{index}", x)
    for index in range(1, bottleneck_depth):
        x = factory.apply_residual_block(f"{name}_bottleneck{index}", x)
    for index, skip in reversed(list(enumerate(skips))):
        x = skip + factory.make_transposed_conv(f"{name}_up{index}", skip.shape[-1], gain=0.05)(x)
        x = factory.apply_residual_block(f"{name}_decoder{index}", x)
    return x


def _build_context_encoder(
    name: str, config: DecoderLevelConfig | VariationalConfig, factory: ConvFactory
) -> keras.Model:
    """Builds the network from image1 to the context features [B, h, w, width]."""
    # The variational refinement reads the image at stride 1, so it needs one halving too.
    halving_count = max(1, round(math.log2(config.stride // get_input_stride(config.stride))))
    image = keras.Input((None, None, 3))
    context = image
    for index in range(halving_count):
        width = config.width if index == halving_count - 1 else _CONTEXT_STEM_WIDTH
        context = factory.make_strided_conv(f"{name}_down{index}", width)(context)

    if isinstance(config, DecoderLevelConfig) and config.context_widths:
        x = image
        for index in range(halving_count):
            width = config.context_widths[0] >> (halving_count - 1 - index)
            x = factory.make_strided_conv(f"{name}_unet_stem{index}", width)(x)
        x = _apply_unet(f"{name}_unet", x, factory, widths=config.context_widths, bottleneck_depth=config.context_depth)
        context = context + factory.make_projection(f"{name}_unet_output", config.width)(x)
    return keras.Model(image, context)


def _build_network(
    name: str,
    config: DecoderLevelConfig | VariationalConfig,
    factory: ConvFactory,
    *,
    input_channels: int,
    output_channels: int,
) -> keras.Model:
    """Builds the network from [motion features, context] to [hidden state, predictions]."""
    motion_features = keras.Input(batch_shape=(input_channels, None, None, None))
    context = keras.Input((None, None, config.width))
    x = factory.make_input_projection(f"{name}_motion_encoder", config.width)(motion_features)
    x = keras.layers.Activation(factory.activation)(x + context)
    if isinstance(config, DecoderLevelConfig):
        x = _apply_unet(f"{name}_unet", x, factory, widths=config.unet_widths, bottleneck_depth=config.bottleneck_depth)
    else:
        for index in range(config.depth):
            x = x + factory.make_conv(f"{name}_conv{index}", config.width)(x)
    predictions = factory.make_output_projection(f"{name}_head", output_channels)(x)
    return keras.Model([motion_features, context], [x, predictions])


class UpdateBlock(keras.Model):
    """The networks of one stride. A hidden state [B, h, w, width] passes between updates and on to the next stride.

    Args:
        config: The config of a decoder level, or of the variational refinement.
        factory: Creates the layers.
        input_channels: The number of motion features.
        prediction_layout: The outputs of the head, to which the upsampling logits are appended.
        coarser_width: The channels of the hidden state of the next coarser stride, or None at the coarsest.

    Attributes:
        context_encoder: Maps image1 to context features.
        color_affinity_encoder: Maps the color differences between neighbors to context features. Levels only.
        network: Maps the motion features and the context to the hidden state and the predictions.
        recurrent_projection: Maps the hidden state to the input of the next update. Recurrent levels only.
        state_upsampler: Maps the hidden state of the next coarser stride to this stride.
    """

    def __init__(
        self,
        config: DecoderLevelConfig | VariationalConfig,
        factory: ConvFactory,
        *,
        input_channels: int,
        prediction_layout: ChannelLayout,
        coarser_width: int | None,
    ) -> None:
        name = f"update{config.stride}"
        super().__init__(name=name)
        output_layout = prediction_layout | {"upsampling_logits": count_channels(_UPSAMPLING_LAYOUT)}
        self._output_layout = tuple(output_layout.items())  # Keras would track a dict as a container of layers.

        # The order of these attributes is the order of the weights, by which checkpoints index the optimizer's state.
        self.context_encoder = _build_context_encoder(f"{name}_context", config, factory)
        if isinstance(config, DecoderLevelConfig):
            color_differences = keras.Input(batch_shape=(len(config.neighbor_offsets), None, None, None))
            projection = factory.make_input_projection(f"{name}_color_affinity_encoder", config.width)
            self.color_affinity_encoder = keras.Model(color_differences, projection(color_differences))
        self.network = _build_network(
            name, config, factory, input_channels=input_channels, output_channels=count_channels(output_layout)
        )
        if isinstance(config, DecoderLevelConfig) and config.is_recurrent:
            hidden_state = keras.Input((None, None, config.width))
            projection = factory.make_projection(f"{name}_recurrent_projection", config.width, gain=0.1)
            self.recurrent_projection = keras.Model(hidden_state, keras.ops.softsign(projection(hidden_state)))
        if coarser_width is not None:
            coarser_state = keras.Input((None, None, coarser_width))
            transposed_conv = factory.make_transposed_conv(f"{name}_state_upsampler", config.width, gain=0.02)
            self.state_upsampler = keras.Model(coarser_state, transposed_conv(coarser_state))
        self.built = True

    def encode_context(self, level: DecoderLevelConfig, image: tf.Tensor) -> tf.Tensor:
        """Computes context features, which locate object boundaries, from learned filters and color differences.

        Args:
            level: The config of this block.
            image: Float32 [B, H, W, 3], the standardized image1 at the level's input stride.

        Returns:
            [B, h, w, width].
        """
        pooled = sampling.average_pool(image, factor=level.stride // get_input_stride(level.stride))
        colors = channels_first.from_channels_last(pooled)
        neighbor_colors = channels_first.gather_neighbors(colors, level.neighbor_offsets)
        differences = tf.stack([tf.reduce_sum(tf.abs(neighbor - colors), axis=0) for neighbor in neighbor_colors])
        return self.context_encoder(image) + self.color_affinity_encoder(2 * tf.sqrt(differences + 1e-3) - 1)

    def predict_update(self, motion_features: tf.Tensor, context: tf.Tensor) -> tuple[tf.Tensor, NamedChannels]:
        """Runs the network.

        Args:
            motion_features: Float32 [C, B, h, w].
            context: [B, h, w, width], the context features plus the projection of the preceding hidden state.

        Returns:
            The new hidden state [B, h, w, width], and the predictions by name, each float32 [n, B, h, w].
        """
        hidden_state, predictions = self.network([motion_features, context])
        return hidden_state, split_named_channels(predictions, dict(self._output_layout))


def get_prediction_layout(level: DecoderLevelConfig, *, candidate_count: int) -> ChannelLayout:
    """Returns the order and the channel counts of the predictions that `apply_update` reads."""
    layout = {
        "residual": 2,
        "soft_argmax_gain": 1,
        "newton_gain": 1,
        "candidate_logits": candidate_count,
        "similarity_gain": 1,
    }
    if level.affine_fit_count:
        layout |= {
            "fit_weights": level.affine_fit_count,
            "fit_edge_costs": 2 * level.affine_fit_count,  # Horizontal for each fit, then vertical.
            "fit_linear_gains": level.affine_fit_count,
            "blend_logits": 1 + level.affine_fit_count,
        }
    if level.use_sparse_attention:
        layout["attention"] = count_channels(sparse_attention.PREDICTION_LAYOUT)
    return layout


def _compute_correction(candidates: Candidates, predictions: NamedChannels) -> tf.Tensor:
    """Computes the local correction [2, B, h, w] of the current flow."""
    residual = _RESIDUAL_SCALE * predictions["residual"]
    soft_argmax_step = (_DEFAULT_SOFT_ARGMAX_GAIN + predictions["soft_argmax_gain"]) * candidates.soft_argmax
    newton_step = (_DEFAULT_NEWTON_GAIN + predictions["newton_gain"]) * candidates.newton_step
    return candidates.mismatch * (residual + soft_argmax_step + newton_step)


def _compute_candidate_weights(candidates: Candidates, predictions: NamedChannels) -> tf.Tensor:
    """Computes the softmax weights [K, B, h, w] of the candidates."""
    alternative_count = candidates.deltas.shape[1] - 1
    bias = channels_first.make_channel_constant([_DEFAULT_CURRENT_FLOW_LOGIT] + [0] * alternative_count)
    similarity_gain = _DEFAULT_SIMILARITY_GAIN + predictions["similarity_gain"]
    logits = 2 * predictions["candidate_logits"] + similarity_gain * candidates.logits + bias
    if candidates.rematch_logits is not None:
        logits = tf.concat([logits[:-1], logits[-1:] + candidates.rematch_logits], axis=0)
    return channels_first.compute_softmax(logits)


def _fit_affine_flows(level: DecoderLevelConfig, flow: tf.Tensor, predictions: NamedChannels) -> list[tf.Tensor]:
    """Fits edge-aware local affine models to `flow` [2, B, h, w]. All fits run as one batch."""
    fit_count = level.affine_fit_count
    size = channels_first.get_size(flow)
    flows = tf.concat([channels_first.to_channels_last(flow)] * fit_count, axis=0)

    weights = tf.exp(_MAX_LOG_FIT_WEIGHT * tf.tanh(0.2 * predictions["fit_weights"]))
    weights = tf.reshape(weights, [-1, *size, 1])
    default_logits = channels_first.make_channel_constant(_DEFAULT_EDGE_COST_LOGITS[:fit_count] * 2)
    edge_costs = _MAX_EDGE_COST * tf.sigmoid(2 * predictions["fit_edge_costs"] + default_logits)
    edge_costs = channels_first.to_channels_last(tf.reshape(edge_costs, [2, -1, *size]))
    fit_fn = affine_fit.fit_pooled_affine_flow if level.use_pooled_fits else affine_fit.fit_affine_flow
    fit = fit_fn(flows, weights, edge_costs)

    # Perspective bends the flow, and few vectors give noisy slopes, so the network may scale the linear term.
    linear_gains = 1 + tf.tanh(tf.reshape(predictions["fit_linear_gains"], [-1, *size, 1]))
    fitted_flows = channels_first.from_channels_last(fit.mean_flow + linear_gains * fit.linear_term)
    return list(tf.split(fitted_flows, fit_count, axis=1))


def apply_update(
    level: DecoderLevelConfig, flow: tf.Tensor, candidates: Candidates, predictions: NamedChannels
) -> tuple[tf.Tensor, Proposals]:
    """Updates the flow: selects softly between its correction and the other candidates, then smooths the result.

    Args:
        level: The config of the decoder level.
        flow: Float32 [2, B, h, w], the current flow.
        candidates: The result of `compute_motion_features`.
        predictions: The result of `UpdateBlock.predict_update`.

    Returns:
        The updated flow, float32 [2, B, h, w], and the flows that were blended to compute it.
    """
    correction = _compute_correction(candidates, predictions)
    deltas = tf.concat([correction[:, None], candidates.deltas[:, 1:]], axis=1)
    weights = _compute_candidate_weights(candidates, predictions)
    updated_flow = flow + tf.stack([tf.reduce_sum(weights * component, axis=0) for component in tf.unstack(deltas)])

    fitted_flows = []
    if level.affine_fit_count:
        fitted_flows = _fit_affine_flows(level, updated_flow, predictions)
        blend_weights = tf.unstack(channels_first.compute_softmax(2 * predictions["blend_logits"]))
        weighted_flows = zip(blend_weights, (updated_flow, *fitted_flows), strict=True)
        updated_flow = tf.add_n([weight * blended_flow for weight, blended_flow in weighted_flows])
    if level.use_sparse_attention:
        updated_flow = sparse_attention.apply_sparse_attention(updated_flow, predictions["attention"])
    return updated_flow, Proposals(flow[:, None] + deltas, weights, fitted_flows)


def upsample_flow(flow: tf.Tensor, upsampling_logits: tf.Tensor, guide: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Upsamples the flow, the confidence and the occlusion by a factor of 2, by convex upsampling.

    Args:
        flow: Float32 [2, B, h, w].
        upsampling_logits: Float32 [C, B, h, w], the prediction of that name.
        guide: Float32 [B, 2h, 2w], image1 in grayscale.

    Returns:
        The flow, in pixels of the finer grid, and the logits of confidence and of occlusion. Both are float32
        [2, B, 2h, 2w].
    """
    predictions = split_named_channels(2 * upsampling_logits, _UPSAMPLING_LAYOUT)
    values = tf.concat([2 * flow, predictions["confidence_and_occlusion"]], axis=0)
    edge_sensitivity = _DEFAULT_EDGE_SENSITIVITY + 2 * predictions["edge_sensitivity"][0]
    guide_blocks = channels_first.space_to_depth(guide)
    upsampled = upsample_convex(values, predictions["mask_logits"], guide_blocks, edge_sensitivity)
    upsampled_flow, logits = tf.split(upsampled, 2)
    return upsampled_flow, logits
