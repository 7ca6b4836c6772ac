"""The forward pass: global matching and coarse updates at each scale, fine updates, and variational refinement."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfflow import migrations
from tfflow.models.base import (
    FeatureMaps,
    FlowModel,
    FlowOutput,
    LossOutput,
    MatchPair,
    TrainingExample,
    normalize_features,
)
from tfflow.models.legacy import losses, scales, small_objects
from tfflow.models.legacy.config import ARCHITECTURE, DecoderConfig, DecoderLevelConfig, FeaturePyramidConfig, Preset
from tfflow.models.legacy.flow_update import Proposals, apply_update
from tfflow.models.legacy.motion_features import FlowEstimate, compute_motion_features
from tfflow.models.legacy.networks import LegacyDecoder, LegacyFeaturePyramid
from tfflow.models.sizes import compute_working_size, resize_image, round_up_size
from tfflow.ops import sampling
from tfflow.ops.global_matching import Matches, match_globally
from tfflow.ops.normalization import normalize_image
from tfflow.ops.total_variation import refine_flow
from tfflow.runtime.control_flow import select_branch
from tfflow.runtime.execution import ExecutionMode
from tfflow.runtime.shapes import get_spatial_size

_OCCLUSION_THRESHOLD = 0.5  # probability

type _UpdateCallback = Callable[[DecoderLevelConfig, FlowEstimate, Proposals], None]


class ScaledImage(NamedTuple):
    """An image at one scale, with its descriptors."""

    image: tf.Tensor  # float32 [B, H, W, 3], standardized; H and W are multiples of 32
    feature_maps: FeatureMaps


class EncodedImage(NamedTuple):
    """Everything that depends on one image alone."""

    image: tf.Tensor  # float32 [B, H, W, 3], standardized, at the input size
    stages: tuple[ScaledImage, ...]


class _LevelInputs(NamedTuple):
    """The tensors that are constant over a level's updates."""

    features1: FeatureMaps
    features2: FeatureMaps
    image2: tf.Tensor
    context: tf.Tensor
    matches: tuple[Matches, ...]  # forward and backward, or empty if the level uses no global matching


def _warp_feature_maps(level: DecoderLevelConfig, feature_maps: FeatureMaps, estimate: FlowEstimate) -> FeatureMaps:
    flows = {level.stride: estimate.flow, level.stride // 2: estimate.upsampled_flow}
    return {
        stride: normalize_features(sampling.warp_backward(feature_maps[stride], flow / stride))
        for stride, flow in flows.items()
    }


@keras.saving.register_keras_serializable("tfflow", "FlowModelV1")
class LegacyFlowModel(FlowModel):
    """The flow model of the architecture "pyramid_v1"."""

    architecture = ARCHITECTURE
    feature_pyramid: LegacyFeaturePyramid
    decoder: LegacyDecoder

    def __init__(
        self,
        feature_pyramid: LegacyFeaturePyramid,
        decoder: LegacyDecoder,
        preset: Preset,
        mode: ExecutionMode = ExecutionMode.GRAPH,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_pyramid, decoder, preset, **kwargs)
        if mode is ExecutionMode.RECORDED:  # Each stage runs at several sizes, which share a trace but no recording.
            mode = ExecutionMode.GRAPH
        self._uses_xla = mode.uses_xla
        # oneDNN runs the encoder faster than XLA does, and XLA does not speed up global matching or small objects.
        self._feature_maps_fn = mode.trace_function(feature_pyramid.compute_feature_maps)
        self._match_fn = mode.trace_function(match_globally)
        self._small_objects_fn = mode.trace_function(small_objects.recover_small_objects)
        self._normalize_fn = mode.trace_function(normalize_image)
        self._context_fn = mode.trace_function(decoder.compute_context)
        self._warp_image_fn = mode.trace_function(sampling.warp_backward, allow_xla=True)
        self._warp_features_fn = mode.trace_function(_warp_feature_maps, allow_xla=True)
        self._update_fn = mode.trace_function(self._compute_update, allow_xla=True)
        self._variational_fn = mode.trace_function(self._refine_padded_flow, allow_xla=True)
        # One graph around the stages saves 5% of a call, and adds seconds to the first.
        self._encode_fn = mode.trace_function(self._encode_image) if mode.uses_xla else self._encode_image
        self._estimate_fn = mode.trace_function(self._estimate_flow) if mode.uses_xla else self._estimate_flow
        self.built = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LegacyFlowModel:
        config = migrations.migrate_model_config(config)
        feature_pyramid = LegacyFeaturePyramid(FeaturePyramidConfig.from_dict(config["feature_pyramid"]))
        decoder = LegacyDecoder(DecoderConfig.from_dict(config["decoder"]))
        model = cls(feature_pyramid, decoder, Preset.from_dict(config["preset"]), name=config["name"])
        model.trainable = config["trainable"]
        return model

    def compute_descriptors(self, image: tf.Tensor) -> FeatureMaps:
        scaled_images = self._resize_to_stages(self._normalize_fn(image))
        return self._encode_scale(scaled_images[-1]).feature_maps

    def encode_image(self, image: tf.Tensor) -> EncodedImage:
        return self._encode_fn(image)

    def match_features(self, encoded1: EncodedImage, encoded2: EncodedImage) -> tuple[MatchPair, ...]:
        stride = self.decoder.config.levels[0].stride
        return tuple(
            self._match_fn(scaled1.feature_maps[stride], scaled2.feature_maps[stride])
            for scaled1, scaled2 in zip(encoded1.stages, encoded2.stages, strict=True)
        )

    def estimate_flow(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        initial_flow: tf.Tensor | None = None,
    ) -> FlowOutput:
        return self._estimate_fn(encoded1, encoded2, matches, initial_flow)

    def compute_losses(self, example: TrainingExample) -> LossOutput:
        encoded1 = EncodedImage(example.image1, (self._encode_scale(example.image1),))
        encoded2 = EncodedImage(example.image2, (self._encode_scale(example.image2),))
        get_target = functools.cache(functools.partial(losses.make_loss_target, example))
        update_losses = []

        def add_update_loss(level: DecoderLevelConfig, estimate: FlowEstimate, proposals: Proposals) -> None:
            target = get_target(stride=level.stride)
            upsampled_target = get_target(stride=level.stride // 2)
            loss = losses.compute_update_loss(estimate, proposals, target=target, upsampled_target=upsampled_target)
            update_losses.append(loss)

        matches = self.match_features(encoded1, encoded2)
        estimate = self._decode_flow(encoded1, encoded2, matches, on_update=add_update_loss)
        output_stride = self.decoder.config.levels[-1].stride // 2
        metrics = losses.compute_flow_metrics(estimate, get_target(stride=output_stride))
        return LossOutput(
            metrics={"loss": tf.reduce_mean(update_losses, axis=0)} | metrics,
            feature_maps=(encoded1.stages[0].feature_maps, encoded2.stages[0].feature_maps),
            anchor_weights=tf.cast(example.valid, tf.float32),
        )

    def _resize_to_stages(self, image: tf.Tensor) -> list[tf.Tensor]:
        """Resizes a standardized image to the scale of each stage, each from the next larger one."""
        *smaller_stages, largest_stage = self.preset.stages
        largest_size = scales.compute_matching_size(get_spatial_size(image), scale=largest_stage.scale)
        images = [resize_image(image, largest_size)]
        for stage in reversed(smaller_stages):
            relative_scale = stage.scale / largest_stage.scale
            size = compute_working_size(largest_size, scale=relative_scale, max_pixels=scales.MAX_MATCHING_PIXELS)
            images.insert(0, resize_image(images[0], size))
        return images

    def _encode_scale(self, image: tf.Tensor, level: DecoderLevelConfig | None = None) -> ScaledImage:
        """Computes the descriptors that `level` reads, or those of every stride."""
        return ScaledImage(image, self._feature_maps_fn(image, level.descriptor_strides if level else None))

    def _encode_image(self, image: tf.Tensor) -> EncodedImage:
        image = self._normalize_fn(image)
        *smaller_images, largest_image = self._resize_to_stages(image)
        coarse_level = self.decoder.config.levels[0]
        smaller_stages = [self._encode_scale(smaller_image, coarse_level) for smaller_image in smaller_images]
        return EncodedImage(image, (*smaller_stages, self._encode_scale(largest_image)))

    def _prepare_level(
        self, level: DecoderLevelConfig, scaled1: ScaledImage, scaled2: ScaledImage, matches: Sequence[Matches] = ()
    ) -> _LevelInputs:
        return _LevelInputs(
            features1={stride: scaled1.feature_maps[stride] for stride in level.descriptor_strides},
            features2={stride: scaled2.feature_maps[stride] for stride in level.descriptor_strides},
            image2=scaled2.image,
            context=self._context_fn(level, scaled1.image),
            matches=tuple(matches),
        )

    def _initialize_estimate(
        self, level: DecoderLevelConfig, inputs: _LevelInputs, initial_flow: tf.Tensor | None
    ) -> FlowEstimate:
        """Starts from `initial_flow` [B, H, W, 2], in px of its own size, or else from the global matches."""
        if initial_flow is None:
            flow = inputs.matches[0].flow * level.stride
        else:
            flow = scales.resize_flow(
                initial_flow,
                get_spatial_size(inputs.context),
                from_image_size=get_spatial_size(initial_flow),
                to_image_size=get_spatial_size(inputs.image2),
            )
        return scales.make_initial_estimate(flow, tf.zeros_like(flow))

    def _compute_update(
        self,
        level: DecoderLevelConfig,
        inputs: _LevelInputs,
        estimate: FlowEstimate,
        warped_features2: FeatureMaps,
        image_warp_flag: tf.Tensor,
    ) -> tuple[FlowEstimate, Proposals]:
        gains = self.decoder.config.gains
        motion = compute_motion_features(
            level,
            gains,
            estimate,
            features1=inputs.features1,
            features2=inputs.features2,
            warped_features2=warped_features2,
            matches=inputs.matches,
            image_warp_flag=image_warp_flag,
            uses_xla=self._uses_xla,
        )
        predictions = self.decoder.predict_update(level, motion.features, inputs.context)
        return apply_update(level, gains, estimate, motion, predictions)

    def _run_updates(
        self,
        level: DecoderLevelConfig,
        inputs: _LevelInputs,
        estimate: FlowEstimate,
        *,
        count: int,
        warp_image: bool = True,
        on_update: _UpdateCallback | None = None,
    ) -> FlowEstimate:
        """Updates `estimate` `count` times.

        With `warp_image`, image 2 is warped and encoded again. That costs more than warping its descriptors, but
        undoes zoom and shear.
        """
        for _ in range(count):
            if warp_image:
                # Upsampled outside XLA, whose resize is slow.
                flow = sampling.upsample_bilinear(estimate.upsampled_flow, factor=level.stride // 2)
                warped_features2 = self._encode_scale(self._warp_image_fn(inputs.image2, flow), level).feature_maps
            else:
                warped_features2 = self._warp_features_fn(level, inputs.features2, estimate)
            image_warp_flag = tf.constant(float(warp_image), shape=(1, 1, 1, 1))
            estimate, proposals = self._update_fn(level, inputs, estimate, warped_features2, image_warp_flag)
            if on_update:  # each update learns to improve any input, so no gradient passes between updates
                on_update(level, estimate, proposals)
                estimate = tf.nest.map_structure(tf.stop_gradient, estimate)
        return estimate

    def _decode_flow(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        initial_flow: tf.Tensor | None = None,
        *,
        on_update: _UpdateCallback | None = None,
    ) -> FlowEstimate:
        """Runs the coarse level in every stage, and then the finer levels at the scale of the last stage."""
        coarse_level, *finer_levels = self.decoder.config.levels
        run_updates = functools.partial(self._run_updates, on_update=on_update)
        previous_estimate = None
        stages = zip(self.preset.stages, encoded1.stages, encoded2.stages, matches, strict=True)
        for stage, scaled1, scaled2, stage_matches in stages:
            inputs = self._prepare_level(coarse_level, scaled1, scaled2, stage_matches)
            estimate = self._initialize_estimate(coarse_level, inputs, initial_flow)
            # Raw matches are too noisy to warp an image with.
            estimate = run_updates(coarse_level, inputs, estimate, count=1, warp_image=False)
            estimate = run_updates(coarse_level, inputs, estimate, count=stage.update_count)
            if previous_estimate is not None:
                image_size = get_spatial_size(scaled1.image)
                previous_flow, previous_logits = scales.rescale_estimate(
                    coarse_level, previous_estimate, image_size=image_size, stride=coarse_level.stride // 2
                )
                estimate = scales.merge_estimates(estimate, previous_flow, previous_logits)
            estimate = run_updates(coarse_level, inputs, estimate, count=stage.merged_update_count)
            previous_estimate = estimate

        scaled1 = encoded1.stages[-1]
        scaled2 = encoded2.stages[-1]
        for level in finer_levels:
            flow = estimate.upsampled_flow
            if self.preset.recover_small_objects and level.stride == small_objects.STRIDE:
                flow = self._small_objects_fn(scaled1.image, scaled2.image, flow, estimate.logits)
            inputs = self._prepare_level(level, scaled1, scaled2)
            estimate = scales.make_initial_estimate(flow, estimate.logits)
            estimate = run_updates(level, inputs, estimate, count=self.preset.fine_update_count)
        return estimate

    def _upsample_to_input(self, image1: tf.Tensor, image2: tf.Tensor, estimate: FlowEstimate) -> list[tf.Tensor]:
        """Returns the flow, confidence and occlusion probability at the input size. Large inputs get more updates."""
        level = self.decoder.config.levels[-1]
        size = get_spatial_size(image1)
        detail_size = scales.compute_detail_size(size, scale=self.preset.detail_scale)

        def resize_outputs(final_estimate: FlowEstimate) -> list[tf.Tensor]:
            image_size = scales.get_image_size(level, final_estimate)
            flow = scales.resize_flow(
                final_estimate.upsampled_flow, size, from_image_size=image_size, to_image_size=size
            )
            probabilities = sampling.resize_bilinear(tf.sigmoid(final_estimate.logits), size)
            return [flow, *tf.unstack(probabilities, axis=-1)]

        def update_and_resize_outputs() -> list[tf.Tensor]:
            scaled1 = self._encode_scale(resize_image(image1, detail_size), level)
            scaled2 = self._encode_scale(resize_image(image2, detail_size), level)
            inputs = self._prepare_level(level, scaled1, scaled2)
            flow, logits = scales.rescale_estimate(level, estimate, image_size=detail_size, stride=level.stride)
            initial_estimate = scales.make_initial_estimate(flow, logits)
            return resize_outputs(
                self._run_updates(level, inputs, initial_estimate, count=self.preset.fine_update_count)
            )

        needs_updates = scales.needs_detail_updates(detail_size, scales.get_image_size(level, estimate))
        return select_branch(needs_updates, update_and_resize_outputs, lambda: resize_outputs(estimate))

    def _pad_and_refine_flow(
        self, image1: tf.Tensor, image2: tf.Tensor, flow: tf.Tensor, visibility: tf.Tensor
    ) -> tf.Tensor:
        """Refines `flow` on inputs padded to multiples of 32 px, so that similar sizes share one XLA compilation."""
        height, width = get_spatial_size(image1)
        padded_size = round_up_size((height, width))
        inputs = (sampling.to_grayscale(image1), sampling.to_grayscale(image2), flow, visibility)
        padded_inputs = [sampling.pad_to_size(tensor, padded_size) for tensor in inputs]
        return self._variational_fn(*padded_inputs)[:, :height, :width]

    def _refine_padded_flow(
        self, gray1: tf.Tensor, gray2: tf.Tensor, flow: tf.Tensor, visibility: tf.Tensor
    ) -> tf.Tensor:
        warp_count = self.preset.variational_warp_count
        iteration_count = self.preset.solver_iteration_count
        return refine_flow(gray1, gray2, flow, visibility, warp_count=warp_count, iteration_count=iteration_count)

    def _estimate_flow(
        self,
        encoded1: EncodedImage,
        encoded2: EncodedImage,
        matches: Sequence[MatchPair],
        initial_flow: tf.Tensor | None,
    ) -> FlowOutput:
        estimate = self._decode_flow(encoded1, encoded2, matches, initial_flow)
        flow, confidence, occlusion = self._upsample_to_input(encoded1.image, encoded2.image, estimate)
        if self.preset.variational_warp_count:
            flow = self._pad_and_refine_flow(encoded1.image, encoded2.image, flow, confidence * (1 - occlusion))
        shape = encoded1.image.shape[:3]
        return FlowOutput(
            flow=tf.ensure_shape(flow, [*shape, 2]),
            confidence=tf.ensure_shape(confidence, shape),
            occlusion=tf.ensure_shape(occlusion, shape) > _OCCLUSION_THRESHOLD,
        )
