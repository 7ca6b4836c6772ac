"""Execution modes, and the selection of a mode for a job. Other packages only pass a mode along."""

import enum
from collections.abc import Callable
from typing import Any

from tfflow.runtime.devices import has_gpu

# The cost of tracing a model, and the time that eager execution loses against the traced model.
_TRACING_SECONDS = 6.0
_RECORDING_SECONDS = 2.0  # This suffices if all frames have one size.
_EAGER_OVERHEAD_SECONDS_PER_PAIR = 0.45
_EAGER_OVERHEAD_SECONDS_PER_MEGAPIXEL = 0.7

MAX_RECORDED_SIZE_COUNT = 2  # Images of more sizes are better served by one trace for all of them.
_GPU_XLA_MIN_SEQUENCE_MEGAPIXELS = 1000


class ExecutionMode(enum.Enum):
    """How the stages of a model run. All modes run the same kernels, except XLA, which differs only in rounding.

    Attributes:
        EAGER: As plain Python: op by op, or inlined into the caller's graph.
        GRAPH: Each stage as a graph. Eager calls share one trace for all batch and image sizes.
        RECORDED: The first call of a stage runs eagerly and records a graph for its shapes, which starts sooner and
            runs faster than a trace. Further shapes run as in GRAPH. It has no gradients, and the weights are fixed.
        XLA: As GRAPH, with XLA for the stages that it speeds up. Those all work on sizes rounded to 32 px.
    """

    EAGER = enum.auto()
    GRAPH = enum.auto()
    RECORDED = enum.auto()
    XLA = enum.auto()

    @classmethod
    def from_jit_compile(cls, jit_compile: bool) -> ExecutionMode:
        """Returns the mode for a job of unknown length: XLA if the user sets `jit_compile`, else a graph mode."""
        return cls.XLA if jit_compile else _select_graph_mode()

    @property
    def uses_xla(self) -> bool:
        return self is ExecutionMode.XLA

    def trace_function[Function: Callable[..., Any]](
        self, function: Function, *, allow_xla: bool = False, use_grappler: bool = False, use_serial_ops: bool = False
    ) -> Function:
        """Wraps one stage of a model so that it runs in this mode.

        Args:
            function: The stage. See `tracing.trace_function` for the arguments that it may take.
            allow_xla: Whether the XLA mode compiles this stage.
            use_grappler: Whether Grappler optimizes the graph of this stage.
            use_serial_ops: Whether a recorded graph runs each op on one thread, which suits small ops.

        Returns:
            A function with the same signature. In the EAGER mode, `function` itself.
        """
        if self is ExecutionMode.EAGER:
            return function
        from tfflow.runtime import recording, tracing  # Deferred, because they import TensorFlow.

        traced = tracing.trace_function(function, use_xla=allow_xla and self.uses_xla, use_grappler=use_grappler)
        if self is ExecutionMode.RECORDED:
            return recording.record_function(
                function, traced_function=traced, max_size_count=MAX_RECORDED_SIZE_COUNT, use_serial_ops=use_serial_ops
            )
        return traced


def _select_graph_mode() -> ExecutionMode:
    """Selects RECORDED, except on a GPU, where recording would copy each constant to the host."""
    return ExecutionMode.GRAPH if has_gpu() else ExecutionMode.RECORDED


def select_execution_mode(*, pair_count: int, sequence_pair_count: int, pixel_count: int) -> ExecutionMode:
    """Selects the fastest mode that cannot make the flow depend on `pair_count`.

    XLA rounds differently, and warm starts amplify the difference, so only the length of the entire sequence may
    select it. On a CPU it gains too little to be selected at all.

    Args:
        pair_count: The number of frame pairs that remain to be computed.
        sequence_pair_count: The number of pairs including completed ones, or 0 if the frames may differ in size.
        pixel_count: The height times the width of a frame.

    Returns:
        The execution mode.
    """
    megapixels = pixel_count / 1e6
    if sequence_pair_count * megapixels > _GPU_XLA_MIN_SEQUENCE_MEGAPIXELS and has_gpu():
        return ExecutionMode.XLA
    eager_overhead_seconds = _EAGER_OVERHEAD_SECONDS_PER_PAIR + megapixels * _EAGER_OVERHEAD_SECONDS_PER_MEGAPIXEL
    setup_seconds = _RECORDING_SECONDS if sequence_pair_count and not has_gpu() else _TRACING_SECONDS
    if pair_count == 1 or pair_count * eager_overhead_seconds < setup_seconds:
        return ExecutionMode.EAGER
    return _select_graph_mode()


class ExecutionModeSelector:
    """The mode selection of one job, whose expected `pair_count` may be too low. It is not thread-safe.

    A video's header may understate its length, so a job that starts in the EAGER mode switches to a graph once it
    proves long enough. Any other mode is final. See `select_execution_mode` for the counts.
    """

    def __init__(self, *, pair_count: int, sequence_pair_count: int = 0) -> None:
        self._expected_pair_count = pair_count
        self._sequence_pair_count = sequence_pair_count
        self._started_pair_count = 0
        self._mode = ExecutionMode.EAGER

    def select_next_mode(self, *, pixel_count: int) -> ExecutionMode:
        """Counts one more pair, whose frames have `pixel_count` pixels each, and returns the mode for it."""
        self._started_pair_count += 1
        if self._mode is ExecutionMode.EAGER:
            self._mode = select_execution_mode(
                pair_count=max(self._expected_pair_count, self._started_pair_count),
                sequence_pair_count=self._sequence_pair_count,
                pixel_count=pixel_count,
            )
        return self._mode
