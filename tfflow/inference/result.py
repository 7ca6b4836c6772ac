"""The output of an estimator for one image pair."""

import functools
from collections.abc import Callable

import numpy as np

_PICKLED_ATTRIBUTES = ("flow", "confidence", "occlusion", "backward", "cut")


class Result:
    """The flow between two frames, as NumPy arrays.

    `backward` and `cut` are computed on first access, or when the result is pickled.

    Attributes:
        flow: Float32 [H, W, 2], (u, v) = (right, down) in px. Pixel p of the first frame is at p + flow[p] in the
            second frame.
        confidence: Float32 [H, W] in 0..1, the estimated probability that a vector is within 3 px of the ground truth.
        occlusion: Bool [H, W], True where the pixel is hidden in the second frame or has left it.
        backward: Float32 [H, W, 2], the flow from the second frame to the first, in px.
        cut: True if the two frames show different shots.
    """

    def __init__(
        self,
        flow: np.ndarray,
        confidence: np.ndarray,
        occlusion: np.ndarray,
        backward_fn: Callable[[], np.ndarray],
        cut_fn: Callable[[], bool],
    ) -> None:
        self.flow = flow
        self.confidence = confidence
        self.occlusion = occlusion
        self._backward_fn = backward_fn
        self._cut_fn = cut_fn

    @functools.cached_property
    def backward(self) -> np.ndarray:
        """The flow from the second frame to the first: float32 [H, W, 2], in px."""
        return self._backward_fn()

    @functools.cached_property
    def cut(self) -> bool:
        """Whether the two frames show different shots."""
        return self._cut_fn()

    def __getstate__(self) -> dict[str, np.ndarray | bool]:
        return {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}
