"""The forward pass, from images to dense flow. Training, the estimator and every export run this one model.

    feature encoder                           _encode_image             feature_encoder.py
    global matching at the coarsest stride    _match_features           tfflow/ops/global_matching.py
    for each stage, from coarse to fine:      _decode_flow
        for each update:                      _run_stage
            warping, cost volume, motion features                       motion_features.py
            update block, flow update                                   update_block.py
        convex upsampling                     _upsample_stage           update_block.py
    variational refinement                    _run_variational_stage    variational.py

A level is the feature encoder and the update block of one stride. A stage is a run of one level at one working
resolution, and a preset lists the stages (config.py). Inside the decoder a flow is channels-first, float32
[2, B, h, w], in pixels of its own grid.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.models import sizes
from tfflow.models.base import (
    INITIAL_FLOW_STRIDE,
    FeatureMaps,
    FlowModel,
    FlowOutput,
    LossOutput,
    MatchPair,
    TrainingExample,
    split_pair_batch,
)
from tfflow.models.pyramid import warm_start
from tfflow.models.pyramid.config import (
    ARCHITECTURE,
    VARIATIONAL_STRIDE,
    DecoderConfig,
    FeaturePyramidConfig,
    Preset,
    Stage,
    get_input_stride,
)
from tfflow.models.pyramid.decoder import DecoderState, FlowDecoder
from tfflow.models.pyramid.feature_encoder import EncodedImage, FeaturePyramid, StageInputs
from tfflow.models.pyramid.losses import SequenceLoss, compute_flow_metrics
from tfflow.models.pyramid.motion_features import compute_global_match_features, stack_extra_candidates
from tfflow.models.pyramid.traced_functions import TracedFunctions
from tfflow.models.pyramid.update_block import FlowUpdate
from tfflow.ops import channels_first, sampling
from tfflow.ops.global_matching import match_globally
from tfflow.ops.normalization import normalize_image
from tfflow.runtime.control_flow import select_branch
from tfflow.runtime.execution import ExecutionMode
from tfflow.runtime.shapes import get_shape, get_spatial_size

_OCCLUSION_LOGIT_THRESHOLD = -0.5  # Few pixels are occluded, so the mask has its best F1 below a probability of 0.5.


def _concat_images(example: TrainingExample) -> tuple[tf.Tensor, tf.Tensor]:
    """Concatenates both images for one encoder pass: returns [2B, H, W, 3], and unpadded fractions [2B, 1, 1, 2]."""
    images = tf.concat([example.image1, example.image2], axis=0)
    unpadded_fraction = tf.concat([example.unpadded_fraction] * 2, axis=0)
    return images, unpadded_fraction[:, None, None]


@keras.saving.register_keras_serializable("tfflow", name="FlowModel")
class PyramidFlowModel(FlowModel):
    """The coarse-to-fine flow model. `FlowModel` documents the public methods.

    Args:
        feature_pyramid: The feature encoder.
        decoder: The update blocks.
        preset: The stages to run. Their strides must be the leading ones of `decoder`.
        mode: How inference is traced. The decoder's training pass is always inlined into the caller's graph.
        **kwargs: The arguments of `keras.Model`.
    """

    architecture = ARCHITECTURE
    feature_pyramid: FeaturePyramid
    decoder: FlowDecoder
    preset: Preset

    def __init__(
        self,
        feature_pyramid: FeaturePyramid,
        decoder: FlowDecoder,
        preset: Preset,
        mode: ExecutionMode = ExecutionMode.GRAPH,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_pyramid, decoder, preset, **kwargs)
        preset_strides = tuple(dict.fromkeys(stage.stride for stage in preset.stages))
        if preset_strides != decoder.strides[: len(preset_strides)]:
            raise InputError(f"the preset has strides {preset_strides}, but the decoder has {decoder.strides}")
        self._mode = mode
        self._inference_functions = TracedFunctions(feature_pyramid, decoder, mode)
        self._training_functions = TracedFunctions(feature_pyramid, decoder, ExecutionMode.EAGER)
        # A pipelined stream occupies the cores with several pairs, so splitting each op would only add overhead.
        trace_pipelined = functools.partial(mode.trace_function, use_serial_ops=self.is_pipelined)
        self._traced_encode_image = trace_pipelined(self._encode_image)
        self._traced_match_features = trace_pipelined(self._match_features)
        self._traced_run_cold_schedule = trace_pipelined(self._run_cold_schedule)
        self._traced_run_full_schedule = mode.trace_function(self._run_full_schedule)
        self._traced_run_warm_schedule = mode.trace_function(self._run_warm_schedule)
        self._traced_predict_initial_flow = mode.trace_function(warm_start.predict_initial_flow)
        self._traced_is_warm_start_valid = mode.trace_function(self._is_warm_start_valid)
        self._traced_check_prediction = mode.trace_function(self._check_prediction)
        self.built = True

    # The forward pass.

    def _encode_image(self, image: tf.Tensor) -> EncodedImage:
        """Standardizes, pads and encodes an RGB `image` [B, H, W, 3]."""
        padded_extent = tf.cast(sizes.round_up_size(get_spatial_size(image))[::-1], tf.float32)
        unpadded_fraction = sampling.get_extent(image) / padded_extent
        input_shape = tf.zeros([*get_shape(image)[:3], 0])
        padded_image = sizes.pad_to_multiple(normalize_image(image))
        return self._encode_padded_image(padded_image, unpadded_fraction, input_shape)

    def _encode_padded_image(
        self, image: tf.Tensor, unpadded_fraction: tf.Tensor, input_shape: tf.Tensor
    ) -> EncodedImage:
        """Runs the feature encoder of each stage on a standardized `image` whose H and W are multiples of 32."""
        size = get_spatial_size(image)
        compute_size = functools.partial(sizes.compute_level_size, size, min_pixels=self.preset.min_pixels)
        variational_size = compute_size(scale=self.preset.variational_scale, stride=VARIATIONAL_STRIDE)
        variational_image = sizes.resize_image(image, variational_size)

        stage_inputs: list[StageInputs] = []
        stage_image = variational_image
        for stage in reversed(self.preset.stages):  # Each image is downsampled from the next larger one.
            height, width = compute_size(scale=stage.scale, stride=stage.stride)
            input_stride = get_input_stride(stage.stride)
            stage_image = sizes.resize_image(stage_image, (height // input_stride, width // input_stride))
            features = self._inference_functions.encode_level(stage.stride, stage_image)
            stage_inputs.insert(0, StageInputs(stage_image, features, unpadded_fraction))
        return EncodedImage(input_shape, variational_image, tuple(stage_inputs))

    def _match_features(self, encoded1: EncodedImage, encoded2: EncodedImage) -> tuple[MatchPair, ...]:
        """Runs global matching for each of the leading stages, which have the coarsest stride."""
        return tuple(
            match_globally(inputs1.features, inputs2.features)
            for stage, inputs1, inputs2 in zip(self.preset.stages, encoded1.stages, encoded2.stages, strict=True)
            if stage.stride == self.decoder.strides[0]
        )

    def _decode_flow(
        self,
        stages: Sequence[Stage],
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        state: DecoderState,
        loss: SequenceLoss | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs the stages from coarse to fine, and then the variational refinement.

        Args:
            stages: The stages of the preset. One without updates is skipped.
            encoded1: The encoded image1.
            encoded2: The encoded image2.
            matches: The global matches of the leading stages.
            state: The initial state, which each stage advances.
            loss: Accumulates the loss of every update in training. None in inference.

        Returns:
            The flow, and the logits of confidence and of occlusion. Both are float32 [2, B, H', W'], at the size of
            `encoded1.image`.
        """
        is_training = loss is not None
        for index, (stage, inputs1, inputs2) in enumerate(zip(stages, encoded1.stages, encoded2.stages, strict=True)):
            if not stage.updates:
                continue
            stage_matches = matches[index] if index < len(matches) else None
            updates, guide = self._run_stage(stage, inputs1, inputs2, stage_matches, state, is_training=is_training)
            flow, logits = self._upsample_stage(updates, guide, state, loss, stride=stage.stride)

        if not self.preset.variational_update_count:
            return flow, logits
        updates, guide = self._run_variational_stage(encoded1.image, encoded2.image, state, is_training=is_training)
        return self._upsample_stage(updates, guide, state, loss, stride=VARIATIONAL_STRIDE)

    def _run_stage(
        self,
        stage: Stage,
        inputs1: StageInputs,
        inputs2: StageInputs,
        matches: MatchPair | None,
        state: DecoderState,
        *,
        is_training: bool,
    ) -> tuple[list[FlowUpdate], tf.Tensor]:
        """Runs the updates of one stage, and returns them with the guide [B, 2h, 2w] for their upsampling."""
        functions = self._get_functions(is_training=is_training)
        level = self.decoder.get_level_config(stage.stride)
        height, width = get_spatial_size(inputs1.features)
        flow, initial_flow, projected_state = state.begin_stage(stride=stage.stride, size=(height, width))
        extra_candidates = stack_extra_candidates(initial_flow, matches)
        global_match_features = None if matches is None else compute_global_match_features(matches)
        image_context = self.decoder.get_update_block(stage.stride).encode_context(level, inputs1.image)
        context = image_context + projected_state

        updates: list[FlowUpdate] = []
        for warps_image in stage.updates:
            is_first_update = not updates
            if is_training:  # Each update learns to improve whatever flow it receives, as in RAFT.
                flow = tf.stop_gradient(flow)

            # 1. Warp image2 toward image1 by the current flow.
            if warps_image:
                image_flow = sizes.resize_flow(flow, get_spatial_size(inputs2.image))
                warped_image2 = functions.warp_backward(inputs2.image, image_flow)
                warped_features2 = functions.encode_level(stage.stride, warped_image2)
            else:
                warped_features2 = functions.warp_features(inputs2.features, flow)

            # 2. Compute the cost volume, the candidate vectors and the motion features.
            summary = functions.summarize_cost_volume(
                level, inputs1.features, warped_features2, is_first_update, is_training
            )
            is_image_warped = tf.constant(float(warps_image))
            motion_features, candidates = functions.compute_motion_features(
                level,
                inputs1.features,
                inputs2.features,
                warped_features2,
                is_image_warped,
                inputs1.unpadded_fraction,
                summary,
                flow,
                extra_candidates,
            )
            if global_match_features is not None:
                motion_features = tf.concat([motion_features, global_match_features], axis=0)

            # 3. Run the update block.
            if level.is_recurrent and not is_first_update:
                context = image_context + functions.project_hidden_state(stage.stride, updates[-1].hidden_state)
            hidden_state, predictions = functions.predict_update(stage.stride, motion_features, context)

            # 4. Blend the candidates with the predicted weights.
            flow, proposals = functions.apply_update(level, flow, candidates, predictions)
            updates.append(FlowUpdate(flow, hidden_state, predictions["upsampling_logits"], proposals))

        guide = sampling.to_grayscale(sampling.resize_bilinear(inputs1.image, (2 * height, 2 * width)))
        return updates, guide

    def _upsample_stage(
        self,
        updates: list[FlowUpdate],
        guide: tf.Tensor,
        state: DecoderState,
        loss: SequenceLoss | None,
        *,
        stride: int,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Upsamples the result of a stage by 2, advances `state`, and returns the upsampled flow and logits."""
        functions = self._get_functions(is_training=loss is not None)
        if loss is None:
            update = updates[-1]
        else:
            loss.add_stage(updates, guide, stride=stride)
            update = loss.select_exit_update(updates)
        flow, logits = functions.upsample_flow(update.flow, update.upsampling_logits, guide)
        state.end_stage(stride=stride, flow=flow, hidden_state=update.hidden_state)
        return flow, logits

    def _run_variational_stage(
        self, image1: tf.Tensor, image2: tf.Tensor, state: DecoderState, *, is_training: bool
    ) -> tuple[list[FlowUpdate], tf.Tensor]:
        """Runs the variational updates between images [B, 2h, 2w, 3], and returns them with their upsampling guide."""
        functions = self._get_functions(is_training=is_training)
        height, width = get_spatial_size(image1)
        size = (height // VARIATIONAL_STRIDE, width // VARIATIONAL_STRIDE)
        flow, _, projected_state = state.begin_stage(stride=VARIATIONAL_STRIDE, size=size)
        context = self.decoder.get_update_block(VARIATIONAL_STRIDE).context_encoder(image1) + projected_state
        gray1 = sampling.to_grayscale(image1)
        gray2 = sampling.to_grayscale(image2)

        updates = []
        for _ in range(self.preset.variational_update_count):
            if is_training:
                flow = tf.stop_gradient(flow)
            features, data_terms, total_variation_weights = functions.linearize_energy(gray1, gray2, flow)
            hidden_state, predictions = functions.predict_update(VARIATIONAL_STRIDE, features, context)
            flow = functions.minimize_energy(
                flow, data_terms, total_variation_weights, predictions, self.preset.solver_iteration_count
            )
            updates.append(FlowUpdate(flow, hidden_state, predictions["upsampling_logits"]))
        return updates, gray1

    def _make_output(self, flow: tf.Tensor, logits: tf.Tensor, input_shape: tf.Tensor) -> FlowOutput:
        """Resizes and crops the results of `_decode_flow` to the size of the input."""
        size = get_spatial_size(input_shape)
        padded_size = sizes.round_up_size(size)
        static_shape = [2, *input_shape.shape[:3]]
        flow = channels_first.crop_to_size(sizes.resize_flow(flow, padded_size), size)
        flow = tf.ensure_shape(flow, static_shape)
        logits = channels_first.crop_to_size(channels_first.resize_bilinear(logits, padded_size), size)
        confidence_logits, occlusion_logits = tf.unstack(tf.ensure_shape(logits, static_shape))
        out_of_bounds_distance = -channels_first.compute_boundary_distance(flow)
        occlusion = tf.maximum(occlusion_logits - _OCCLUSION_LOGIT_THRESHOLD, out_of_bounds_distance) > 0
        return FlowOutput(channels_first.to_channels_last(flow), tf.sigmoid(confidence_logits), occlusion)

    def _get_functions(self, *, is_training: bool) -> TracedFunctions:
        return self._training_functions if is_training else self._inference_functions

    # Inference.

    @property
    def uses_warm_start(self) -> bool:
        return self.preset.uses_warm_start

    @property
    def is_pipelined(self) -> bool:
        return not self.uses_warm_start

    def prepare_stream(self, encoded1: EncodedImage, encoded2: EncodedImage) -> None:
        if self._mode is ExecutionMode.EAGER or not self.uses_warm_start:
            return
        self.estimate_flow(encoded1, encoded2, self.match_features(encoded1, encoded2))
        zero_flow = tf.zeros([*get_shape(encoded1.input_shape)[:3], 2])
        for _ in range(2):  # A recorded graph is instantiated by its second call.
            initial_flow = self._traced_predict_initial_flow(zero_flow)
            self._traced_check_prediction(encoded1, encoded2, initial_flow, tf.constant(True))
            for camera_is_static in (False, True):
                self._traced_run_warm_schedule(encoded1, encoded2, initial_flow, camera_is_static)

    def encode_image(self, image: tf.Tensor) -> EncodedImage:
        return self._traced_encode_image(image)

    def match_features(self, encoded1: EncodedImage, encoded2: EncodedImage) -> tuple[MatchPair, ...]:
        return self._traced_match_features(encoded1, encoded2)

    def estimate_flow(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        initial_flow: tf.Tensor | None = None,
    ) -> FlowOutput:
        if initial_flow is None:
            return self._traced_run_cold_schedule(encoded1, encoded2, matches)
        initial_flow = sizes.pad_to_multiple(initial_flow)
        warm_start_is_valid = self._traced_is_warm_start_valid(encoded1, encoded2, initial_flow)
        return self._traced_run_full_schedule(encoded1, encoded2, matches, initial_flow, warm_start_is_valid)

    def estimate_with_warm_start(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        match_fn: Callable[[], Sequence[MatchPair]],
        previous_flow: tf.Tensor,
    ) -> FlowOutput:
        if not self.preset.uses_warm_start:
            return self.estimate_flow(encoded1, encoded2, match_fn())
        initial_flow = self._traced_predict_initial_flow(previous_flow)
        return self.estimate_with_predicted_flow(encoded1, encoded2, match_fn, initial_flow, tf.constant(True))

    def estimate_with_predicted_flow(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        match_fn: Callable[[], Sequence[MatchPair]],
        predicted_flow: tf.Tensor,
        has_prediction: tf.Tensor,
    ) -> FlowOutput:
        """Runs the warm schedule if `predicted_flow` is valid for every pair, and `estimate_flow` otherwise.

        An invalid prediction is discarded, because it misleads the coarsest stage about as often as it helps.

        Args:
            encoded1: The result of `encode_image` for image1.
            encoded2: The result of `encode_image` for image2.
            match_fn: Returns the result of `match_features`. The warm schedule does not call it.
            predicted_flow: The result of `warm_start.predict_initial_flow`.
            has_prediction: A bool scalar. If it is false, the result is that of `estimate_flow`.

        Returns:
            The outputs, at the size of the images.
        """
        initial_flow, is_valid, camera_is_static = self._traced_check_prediction(
            encoded1, encoded2, predicted_flow, has_prediction
        )

        def run_warm_schedule() -> FlowOutput:
            return select_branch(
                camera_is_static,
                lambda: self._traced_run_warm_schedule(encoded1, encoded2, initial_flow, True),
                lambda: self._traced_run_warm_schedule(encoded1, encoded2, initial_flow, False),
            )

        return select_branch(is_valid, run_warm_schedule, lambda: self.estimate_flow(encoded1, encoded2, match_fn()))

    def compute_descriptors(self, image: tf.Tensor) -> FeatureMaps:
        return self._get_feature_maps(self.encode_image(image))

    def _run_full_schedule(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        initial_flow: tf.Tensor,
        warm_start_is_valid: tf.Tensor | None,
    ) -> FlowOutput:
        """Runs every update of the preset, from an `initial_flow` [B, h, w, 2] in pixels of its own grid."""
        state = DecoderState(self.decoder, channels_first.from_channels_last(initial_flow), warm_start_is_valid)
        flow, logits = self._decode_flow(self.preset.stages, encoded1, encoded2, matches, state)
        return self._make_output(flow, logits, encoded1.input_shape)

    def _run_cold_schedule(
        self, encoded1: EncodedImage, encoded2: EncodedImage, matches: Sequence[MatchPair]
    ) -> FlowOutput:
        """Runs every update of the preset from a flow of zero, which is a constant of the graph."""
        zero_flow = tf.zeros([get_shape(encoded1.input_shape)[0], 1, 1, 2])
        return self._run_full_schedule(encoded1, encoded2, matches, zero_flow, warm_start_is_valid=None)

    def _run_warm_schedule(
        self, encoded1: EncodedImage, encoded2: EncodedImage, initial_flow: tf.Tensor, camera_is_static: bool
    ) -> FlowOutput:
        """Runs only the `warm_start_updates`, from a valid `initial_flow` [B, h, w, 2] in pixels of its own grid."""
        stages = []
        for stage in self.preset.stages:
            updates = stage.warm_start_updates[-1:] if camera_is_static else stage.warm_start_updates
            stages.append(dataclasses.replace(stage, updates=updates))
        state = DecoderState(self.decoder, channels_first.from_channels_last(initial_flow))
        flow, logits = self._decode_flow(stages, encoded1, encoded2, matches=(), state=state)
        return self._make_output(flow, logits, encoded1.input_shape)

    def _check_prediction(
        self, encoded1: EncodedImage, encoded2: EncodedImage, predicted_flow: tf.Tensor, has_prediction: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the initial flow, whether it is valid for every pair, and whether the camera is static."""
        max_difference = tf.reduce_max(tf.abs(encoded1.image - encoded2.image))
        initial_flow = predicted_flow * tf.cast(max_difference > 0, tf.float32)  # A repeated frame inherits no motion.
        is_valid = has_prediction & tf.reduce_all(self._is_warm_start_valid(encoded1, encoded2, initial_flow))
        return initial_flow, is_valid, warm_start.is_camera_static(initial_flow)

    def _is_warm_start_valid(
        self, encoded1: EncodedImage, encoded2: EncodedImage, initial_flow: tf.Tensor
    ) -> tf.Tensor:
        inputs1 = self._get_inputs_by_stride(encoded1)[warm_start.VALIDATION_STRIDE]
        inputs2 = self._get_inputs_by_stride(encoded2)[warm_start.VALIDATION_STRIDE]
        return warm_start.is_warm_start_valid(initial_flow, inputs1, inputs2)

    def _get_inputs_by_stride(self, encoded: EncodedImage) -> dict[int, StageInputs]:
        """Returns the inputs of the last stage of each stride."""
        return {stage.stride: inputs for stage, inputs in zip(self.preset.stages, encoded.stages, strict=True)}

    def _get_feature_maps(self, encoded: EncodedImage) -> FeatureMaps:
        return {stride: inputs.features for stride, inputs in self._get_inputs_by_stride(encoded).items()}

    # Training.

    def compute_losses(self, example: TrainingExample) -> LossOutput:
        images, unpadded_fraction = _concat_images(example)
        encoded1, encoded2 = split_pair_batch(self._encode_padded_image(images, unpadded_fraction, images[..., :0]))
        matches = self._match_features(encoded1, encoded2)
        initial_flow = channels_first.from_channels_last(example.initial_flow) / INITIAL_FLOW_STRIDE
        state = DecoderState(self.decoder, initial_flow, warm_start_is_valid=example.update_fraction <= 0)
        loss = SequenceLoss(example)
        flow, _ = self._decode_flow(self.preset.stages, encoded1, encoded2, matches, state, loss)
        feature_maps = (self._get_feature_maps(encoded1), self._get_feature_maps(encoded2))
        return loss.make_output(feature_maps, compute_flow_metrics(flow, loss.target))

    def compute_zoomed_losses(self, example: TrainingExample) -> LossOutput:
        stage = self.preset.stages[0]
        zoomed_stride = stage.stride // 2
        images, unpadded_fraction = _concat_images(example)
        zoomed_images = sampling.average_pool(images, factor=get_input_stride(stage.stride) // 2)
        features = self.feature_pyramid.encode_level(stage.stride, zoomed_images)
        inputs1, inputs2 = split_pair_batch(StageInputs(zoomed_images, features, unpadded_fraction))
        matches = match_globally(inputs1.features, inputs2.features)
        initial_flow = channels_first.from_channels_last(example.initial_flow) / INITIAL_FLOW_STRIDE
        state = DecoderState(self.decoder, initial_flow)
        updates, guide = self._run_stage(stage, inputs1, inputs2, matches, state, is_training=True)
        loss = SequenceLoss(example)
        loss.add_stage(updates, guide, stride=zoomed_stride)
        feature_maps = ({zoomed_stride: inputs1.features}, {zoomed_stride: inputs2.features})
        return loss.make_output(feature_maps, flow_metrics={})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PyramidFlowModel:
        config = migrations.migrate_model_config(config)
        feature_pyramid = FeaturePyramid(FeaturePyramidConfig.from_dict(config["feature_pyramid"]))
        decoder = FlowDecoder(DecoderConfig.from_dict(config["decoder"]))
        model = cls(feature_pyramid, decoder, Preset.from_dict(config["preset"]), name=config["name"])
        model.trainable = config["trainable"]
        return model
