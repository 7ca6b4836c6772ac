"""Labels for distant frames, from the composition of the model's flows between successive frames.

The model is far more accurate on successive frames than on distant ones, so such a label can be correct where the
model's own estimate for the pair is wrong.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfflow.datasets.pair import GroundTruth, compute_in_bounds_mask
from tfflow.datasets.videos import FlowEstimate
from tfflow.datasets.warping import warp_backward

# Consistency rejects most wrong vectors. A higher confidence threshold mainly rejects the correct ones of fast objects.
_MIN_CONFIDENCE = 0.3
_MAX_FORWARD_BACKWARD_ERROR = 1.0  # px, in each step
_MAX_OCCLUSION = 0.5  # of the interpolated mask

_FLOW_CHANNELS = slice(0, 2)
_CONFIDENCE_CHANNEL = 2
_OCCLUSION_CHANNEL = 3


def _stack_channels(estimate: FlowEstimate) -> np.ndarray:
    return np.concatenate(
        [estimate.flow, estimate.confidence[..., None], estimate.occlusion[..., None]], axis=-1, dtype=np.float32
    )


@dataclasses.dataclass(frozen=True)
class FlowStep:
    """The estimates between two successive frames.

    Attributes:
        forward: Float32 [H, W, 4] on the grid of the first frame: u and v in px, confidence and occlusion.
        backward: The same for the opposite direction, on the grid of the second frame.
    """

    forward: np.ndarray
    backward: np.ndarray

    @classmethod
    def from_estimates(cls, forward: FlowEstimate, backward: FlowEstimate) -> Self:
        """Builds a step from the estimates for both orders of its frames."""
        return cls(_stack_channels(forward), _stack_channels(backward))


def reverse_steps(steps: Sequence[FlowStep]) -> list[FlowStep]:
    """Returns the steps from the last frame of `steps` to the first. The arrays are shared."""
    return [FlowStep(forward=step.backward, backward=step.forward) for step in reversed(steps)]


def chain_steps(steps: Sequence[FlowStep]) -> GroundTruth:
    """Follows each pixel of the first frame through `steps`.

    Returns:
        The flow from the first frame to the last. A pixel is valid if in every step it stays in bounds and unoccluded,
        both directions are confident, and the backward flow returns it to where that step started.
    """
    height, width = steps[0].forward.shape[:2]
    flow = np.zeros((height, width, 2), np.float32)
    valid = np.ones((height, width), bool)
    for step in steps:
        forward = warp_backward(step.forward, flow)
        flow += forward[..., _FLOW_CHANNELS]
        backward = warp_backward(step.backward, flow)
        valid &= compute_in_bounds_mask(flow)
        valid &= forward[..., _OCCLUSION_CHANNEL] < _MAX_OCCLUSION
        valid &= np.minimum(forward[..., _CONFIDENCE_CHANNEL], backward[..., _CONFIDENCE_CHANNEL]) > _MIN_CONFIDENCE
        residual = forward + backward
        valid &= np.hypot(residual[..., 0], residual[..., 1]) < _MAX_FORWARD_BACKWARD_ERROR
    flow[~valid] = 0
    return GroundTruth(flow=flow, valid=valid, covers_occluded=False)
