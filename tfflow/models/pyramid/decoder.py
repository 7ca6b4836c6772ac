"""The decoder's update blocks, and the state that passes from coarse to fine between them."""

from typing import Any

import tensorflow as tf

from tfflow.models import sizes
from tfflow.models.base import Decoder
from tfflow.models.layers import ConvFactory
from tfflow.models.pyramid import motion_features, variational
from tfflow.models.pyramid.channel_layout import NamedChannels, count_channels
from tfflow.models.pyramid.config import (
    ARCHITECTURE,
    DEFAULT_DECODER_CONFIG,
    VARIATIONAL_STRIDE,
    DecoderConfig,
    DecoderLevelConfig,
)
from tfflow.models.pyramid.update_block import UpdateBlock, get_prediction_layout
from tfflow.ops import sampling
from tfflow.runtime.shapes import Size


class FlowDecoder(Decoder):
    """One update block for each level, and one for the variational refinement.

    The blocks read similarities and never the features themselves, so they work with any trained feature pyramid.

    Args:
        config: The architecture.
        seed: The seed of the initial weights, or None for zeros that will be overwritten.
    """

    architecture = ARCHITECTURE

    def __init__(self, config: DecoderConfig = DEFAULT_DECODER_CONFIG, *, seed: int | None = 0) -> None:
        super().__init__(name="decoder")
        self.config = config
        self.strides = tuple(level.stride for level in config.levels)
        factory = ConvFactory(seed)
        update_blocks = {}
        coarser_width = None
        for level in config.levels:
            has_global_matches = coarser_width is None
            extra_count = motion_features.count_extra_candidates(has_global_matches=has_global_matches)
            candidate_count = motion_features.count_candidates(level, extra_count=extra_count)
            update_blocks[str(level.stride)] = UpdateBlock(
                level,
                factory,
                input_channels=motion_features.count_input_channels(level, has_global_matches=has_global_matches),
                prediction_layout=get_prediction_layout(level, candidate_count=candidate_count),
                coarser_width=coarser_width,
            )
            coarser_width = level.width
        update_blocks[str(VARIATIONAL_STRIDE)] = UpdateBlock(
            config.variational,
            factory,
            input_channels=count_channels(variational.FEATURE_LAYOUT),
            prediction_layout=variational.PREDICTION_LAYOUT,
            coarser_width=coarser_width,
        )
        self.update_blocks = update_blocks
        self.built = True

    def get_architecture_config(self) -> dict[str, Any]:
        return self.config.to_dict()

    def get_update_block(self, stride: int) -> UpdateBlock:
        """Returns the update block of a level's stride, or of `VARIATIONAL_STRIDE`."""
        block: UpdateBlock = self.update_blocks[str(stride)]
        return block

    def get_level_config(self, stride: int) -> DecoderLevelConfig:
        """Returns the config of the level of `stride`."""
        return self.config.levels[self.strides.index(stride)]

    def predict_update(self, stride: int, features: tf.Tensor, context: tf.Tensor) -> tuple[tf.Tensor, NamedChannels]:
        """Runs `UpdateBlock.predict_update` of the block of `stride`."""
        return self.get_update_block(stride).predict_update(features, context)

    def project_hidden_state(self, stride: int, hidden_state: tf.Tensor) -> tf.Tensor:
        """Projects a `hidden_state` [B, h, w, C] of `stride` to the input of the next update at the same stride."""
        return self.get_update_block(stride).recurrent_projection(hidden_state)

    def propagate_hidden_state(
        self, hidden_state: tf.Tensor, *, from_stride: int, to_stride: int, size: Size
    ) -> tf.Tensor:
        """Projects a `hidden_state` [B, h, w, C] to the update block of `to_stride`, and resizes it to `size`."""
        block = self.get_update_block(to_stride)
        projection = block.recurrent_projection if from_stride == to_stride else block.state_upsampler
        projected = projection(hidden_state)
        return tf.cast(sampling.resize_bilinear(projected, size), projected.dtype)


class DecoderState:
    """The flow and the hidden state that each stage passes to the next.

    The first stage starts from `initial_flow`, and every stage has it as a candidate.

    Args:
        decoder: The decoder whose hidden states are passed on.
        initial_flow: Float32 [2, B, h, w] of any size, in pixels of its own grid.
        warm_start_is_valid: Bool [B], or None. Where it is true, the second stage starts from `initial_flow` too, as if
            the first had not run. Where it is false, only the first stage sees `initial_flow`, because a wrong one
            misleads the finer stages.
    """

    def __init__(
        self, decoder: FlowDecoder, initial_flow: tf.Tensor, warm_start_is_valid: tf.Tensor | None = None
    ) -> None:
        self._decoder = decoder
        self._initial_flow = initial_flow
        self._warm_start_is_valid = warm_start_is_valid
        self._flow = initial_flow
        self._hidden_state: tf.Tensor | None = None
        self._completed_strides: list[int] = []

    def begin_stage(self, *, stride: int, size: Size) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | float]:
        """Resamples the state to the grid of the next stage.

        Args:
            stride: The stride of the stage.
            size: The (h, w) of its feature maps.

        Returns:
            The current flow and the initial flow, each float32 [2, B, h, w] in pixels of that grid, and the projected
            hidden state [B, h, w, C], which is 0.0 for the first stage and after a skipped level.
        """
        flow = sizes.resize_flow(self._flow, size)
        initial_flow = sizes.resize_flow(self._initial_flow, size)
        if not self._completed_strides or self._completed_strides[-1] > 2 * stride:
            return flow, initial_flow, 0.0
        hidden_state = self._decoder.propagate_hidden_state(
            self._hidden_state, from_stride=self._completed_strides[-1], to_stride=stride, size=size
        )
        if self._warm_start_is_valid is None:
            return flow, initial_flow, hidden_state

        is_valid = tf.reshape(self._warm_start_is_valid, [-1, 1, 1])
        if len(self._completed_strides) == 1:
            flow = tf.where(is_valid, initial_flow, flow)
            hidden_state = tf.where(is_valid[..., None], tf.zeros_like(hidden_state), hidden_state)
        return flow, initial_flow * tf.cast(is_valid, tf.float32), hidden_state

    def end_stage(self, *, stride: int, flow: tf.Tensor, hidden_state: tf.Tensor) -> None:
        """Records the upsampled `flow` [2, B, 2h, 2w] and the `hidden_state` [B, h, w, C] of a stage of `stride`."""
        self._flow = flow
        self._hidden_state = hidden_state
        self._completed_strides.append(stride)
