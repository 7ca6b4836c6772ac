import math

import pytest

from tfflow.runtime import execution
from tfflow.runtime.execution import ExecutionMode, ExecutionModeSelector


@pytest.mark.parametrize(
    ("pair_count", "frame_size", "expected_modes"),
    [
        (1, (2160, 3840), [ExecutionMode.EAGER, ExecutionMode.RECORDED]),
        # A video's header may understate its length.
        (2, (234, 416), [ExecutionMode.EAGER] * 3 + [ExecutionMode.RECORDED] * 2),
        (8, (1080, 1920), [ExecutionMode.RECORDED]),
        (40, (234, 416), [ExecutionMode.RECORDED]),
        (1000, (1080, 1920), [ExecutionMode.RECORDED]),
    ],
)
def test_mode_selector_traces_long_jobs_and_avoids_xla_on_cpu(monkeypatch, pair_count, frame_size, expected_modes):
    monkeypatch.setattr(execution, "has_gpu", lambda: False)
    selector = ExecutionModeSelector(pair_count=pair_count, sequence_pair_count=pair_count)
    modes = [selector.select_next_mode(pixel_count=math.prod(frame_size)) for _ in expected_modes]
    assert modes == expected_modes


@pytest.mark.parametrize(("sequence_pair_count", "expects_xla"), [(900, True), (100, False)])
@pytest.mark.parametrize("remaining_pair_count", [1, 100])
def test_select_execution_mode_selects_xla_on_gpu_by_sequence_length(
    monkeypatch, remaining_pair_count, sequence_pair_count, expects_xla
):
    monkeypatch.setattr(execution, "has_gpu", lambda: True)
    mode = execution.select_execution_mode(
        pair_count=remaining_pair_count, sequence_pair_count=sequence_pair_count, pixel_count=1080 * 1920
    )
    assert mode.uses_xla == expects_xla
