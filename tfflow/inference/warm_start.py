"""Warm starts: in a frame sequence, each pair is initialized with the flow of the previous pair."""

from typing import Protocol

import numpy as np

from tfflow.inference.aliasing import is_flow_aliased
from tfflow.inference.result import Result
from tfflow.io.frames import Frame, SelectionConfig
from tfflow.models.config import COLD_START_INTERVAL


class EstimateFn(Protocol):
    """A function that estimates the flow of one pair of frames."""

    def __call__(self, frame1: Frame, frame2: Frame, previous_flow: np.ndarray | None = None) -> Result:
        """Estimates the flow. `previous_flow`, float32 [H, W, 2] in px, is that of the pair that ends at `frame1`."""


class WarmStartTracker:
    """Estimates the pairs of a `SelectionConfig` in order, and decides which of them get a warm start.

    A pair's index is the index of its first frame. Without `uses_warm_start` it has no state, so threads may share it.
    """

    def __init__(self, estimate_fn: EstimateFn, selection: SelectionConfig, *, uses_warm_start: bool = True) -> None:
        self._uses_warm_start = uses_warm_start
        self._estimate_fn = estimate_fn
        self._selection = selection
        self._last_frame_index = 0  # of the previous pair's second frame
        self._previous_flow: np.ndarray | None = None  # None if the next pair needs a cold start

    def _find_cold_start(self, index: int) -> int:
        """Finds the last scheduled cold start up to pair `index`. If pairs share no frame, each one is a cold start."""
        selection = self._selection
        if not self._uses_warm_start or selection.gap != selection.step:
            return index
        return index - (index - selection.start) % (COLD_START_INTERVAL * selection.step)

    def get_prerequisite_indices(self, index: int) -> range:
        """Returns the pairs that must still be estimated before pair `index`, to reproduce its warm start."""
        start = max(self._find_cold_start(index), self._last_frame_index)
        return range(start, index, self._selection.step)

    def _select_previous_flow(self, index: int) -> np.ndarray | None:
        is_consecutive = index == self._last_frame_index
        if self._previous_flow is None or not is_consecutive or index == self._find_cold_start(index):
            return None
        return self._previous_flow

    def estimate_pair(self, index: int, frame1: Frame, frame2: Frame) -> Result:
        """Estimates the flow of pair `index`.

        At a scene cut, or where a repeating pattern makes the flow ambiguous, both this pair and the next one get a
        cold start, which gives the result of a separate call.
        """
        if not self._uses_warm_start:
            return self._estimate_fn(frame1, frame2)
        previous_flow = self._select_previous_flow(index)
        result = self._estimate_fn(frame1, frame2, previous_flow)
        needs_cold_start = result.cut or is_flow_aliased(frame1.pixels, frame2.pixels, result.flow)
        if needs_cold_start and previous_flow is not None:
            result = self._estimate_fn(frame1, frame2)
        self._last_frame_index = index + self._selection.gap
        self._previous_flow = None if needs_cold_start else result.flow.copy()
        return result
