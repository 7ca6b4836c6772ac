"""The paper's pipeline: descriptors, PatchMatch, match filtering, interpolation and variational refinement."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.models.base import FlowOutput
from tfflow.models.patchbatch.config import PaperPreset
from tfflow.models.patchbatch.densification import compute_consistency_mask, interpolate_matches, remove_small_regions
from tfflow.models.patchbatch.patchmatch import run_patchmatch
from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber
from tfflow.ops.normalization import normalize_image
from tfflow.ops.sampling import to_grayscale
from tfflow.ops.total_variation import refine_flow
from tfflow.runtime.tracing import trace_function

# The interpolation's memory grows with the pixel count times the side lengths.
_MAX_PIXEL_COUNT = 2_100_000
_MAX_SIDE = 2048  # px
_SOLVER_ITERATION_COUNT = 20

# The unfiltered forward and backward matches of each pair: float32 [H, W, 2], in px.
type Matches = list[tuple[tf.Tensor, tf.Tensor]]


class DescribedImage(NamedTuple):
    """A batch of images with the descriptor of each pixel."""

    image: tf.Tensor  # float32 [B, H, W, 3], standardized
    descriptors: list[tf.Tensor]  # B tensors, float16 [H, W, D]


@functools.partial(trace_function, use_xla=True)
def _refine_flow(
    image1: tf.Tensor, image2: tf.Tensor, flow: tf.Tensor, confidence: tf.Tensor, warp_count: int, /
) -> tf.Tensor:
    """Refines `flow` [B, H, W, 2] between grayscale images [B, H, W]. A traced function takes no keyword arguments."""
    return refine_flow(image1, image2, flow, confidence, warp_count=warp_count, iteration_count=_SOLVER_ITERATION_COUNT)


class PaperMatcher:
    """The paper's pipeline as a `Matcher`. It processes the pairs of a batch sequentially."""

    uses_warm_start = False
    is_pipelined = False

    def __init__(self, describer: PixelDescriber, preset: PaperPreset) -> None:
        self._describer = describer
        self._preset = preset

    def encode_image(self, image: tf.Tensor) -> DescribedImage:
        """Computes the descriptors of RGB images, float32 [B, H, W, 3] of any range."""
        height, width = image.shape[1:3]
        if height * width > _MAX_PIXEL_COUNT or max(height, width) > _MAX_SIDE:
            raise InputError(
                f'preset="paper" supports images of at most {_MAX_PIXEL_COUNT:,} pixels and {_MAX_SIDE} px per side,'
                f" not {width}x{height}"
            )
        descriptors = [self._describer.describe_all_pixels(sample) for sample in image]
        return DescribedImage(normalize_image(image), descriptors)

    def match_features(self, encoded1: DescribedImage, encoded2: DescribedImage) -> Matches:
        """Runs PatchMatch in both directions for each pair."""
        matches = []
        for descriptors1, descriptors2 in zip(encoded1.descriptors, encoded2.descriptors, strict=True):
            forward_flow = run_patchmatch(descriptors1, descriptors2, self._preset)
            backward_flow = run_patchmatch(descriptors2, descriptors1, self._preset)
            matches.append((forward_flow, backward_flow))
        return matches

    def estimate_flow(self, encoded1: DescribedImage, encoded2: DescribedImage, matches: Matches) -> FlowOutput:
        """Filters, interpolates and refines the `matches`.

        Returns:
            The flow, float32 [B, H, W, 2] in px. The confidence, float32 [B, H, W], is 1 where a match was kept and 0
            elsewhere. The occlusion, bool [B, H, W], is True where the forward-backward check failed.
        """
        consistency_masks = []
        confidences = []
        dense_flows = []
        for image, (forward_flow, backward_flow) in zip(encoded1.image, matches, strict=True):
            consistency_mask = compute_consistency_mask(forward_flow, backward_flow)
            match_mask = remove_small_regions(consistency_mask, min_area=self._preset.min_region_area).astype(
                np.float32
            )
            # If no match passes the filters, all of them are interpolated.
            interpolation_mask = match_mask if match_mask.any() else np.ones_like(match_mask)
            consistency_masks.append(consistency_mask)
            confidences.append(match_mask)
            dense_flows.append(interpolate_matches(image, forward_flow, interpolation_mask[..., None]))

        confidence = tf.constant(np.stack(confidences))
        gray1 = to_grayscale(encoded1.image)
        gray2 = to_grayscale(encoded2.image)
        flow = _refine_flow(gray1, gray2, tf.stack(dense_flows), confidence, self._preset.warp_count)
        return FlowOutput(flow, confidence, occlusion=tf.constant(~np.stack(consistency_masks)))

    def prepare_stream(self, encoded1: DescribedImage, encoded2: DescribedImage) -> None:
        """Does nothing, because every pair runs the graphs of the first one."""

    def estimate_with_warm_start(
        self,
        encoded1: DescribedImage,
        encoded2: DescribedImage,
        match_fn: Callable[[], Matches],
        previous_flow: tf.Tensor,
    ) -> FlowOutput:
        """Calls `estimate_flow` and ignores `previous_flow`, because the paper's pipeline has no warm start."""
        return self.estimate_flow(encoded1, encoded2, match_fn())
