"""Each pair gets the same warm start, whether a run is uninterrupted, resumed or distributed."""

from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples
from tests.io.video_samples import make_clip
from tfflow.inference.result import Result
from tfflow.sequence.runner import get_worker_estimate_fn

FLOW_COMMAND = ("flow", "a.mp4", "--output=out")
HEIGHT = 16
WIDTH = 32
CUT_INDEX = 40
COUNT_UNIT = 1 / 64  # px; keeps the fake flow too short for the aliasing check, which would force cold starts


class CountingEstimator:
    """A fake estimator whose horizontal flow counts the warm starts since the last cold start."""

    call_count = 0

    def estimate_frames(self, frame1, frame2, previous_flow=None):
        self.call_count += 1
        if previous_flow is None:
            flow = samples.make_constant_flow((0, 1), HEIGHT, WIDTH)
        else:
            flow = previous_flow + np.float32([COUNT_UNIT, 0])
        is_cut = f" {CUT_INDEX} " in frame1.name
        return Result(flow, np.ones((HEIGHT, WIDTH), np.float32), None, None, lambda: is_cut)


@pytest.fixture(autouse=True)
def counting_estimator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_clip(Path("a.mp4"), samples.make_translating_frames(71, HEIGHT, WIDTH, shift=(1, 0)))
    estimator = CountingEstimator()
    monkeypatch.setattr("tfflow.inference.estimator.load_estimator", lambda *_: estimator)
    monkeypatch.setattr("tfflow.models.registry.supports_warm_start", lambda source, preset: True)
    yield estimator
    get_worker_estimate_fn.cache_clear()


def read_warm_start_counts():
    return [tfflow.read_flow(path)[0][0, 0, 0] / COUNT_UNIT for path in sorted(Path("out").glob("*.flo"))]


@pytest.mark.parametrize("beam_flags", [(), ("--beam_options=--runner=FnApiRunner",)], ids=["local", "beam"])
def test_resumed_run_starts_cold_every_32_pairs_and_after_a_cut(run_cli, counting_estimator, beam_flags):
    expected_counts = [*range(32), *range(8), 0, *range(23), *range(6)]
    run_cli(*FLOW_COMMAND, "--stop=6")
    run_cli(*FLOW_COMMAND, *beam_flags)
    assert read_warm_start_counts() == expected_counts
    assert counting_estimator.call_count == 70 + 5 + 1  # the first run's pairs and the cut are estimated twice
    for index in (3, 7, 45):
        Path(f"out/{index:07d}.flo").unlink()
    for _ in range(2):
        run_cli(*FLOW_COMMAND, *beam_flags)
        assert read_warm_start_counts() == expected_counts
        assert counting_estimator.call_count == 76 + 8 + 14 + 1


@pytest.mark.parametrize(
    ("selection_flags", "expected_counts"),
    [("--start=3 --gap=2 --step=2", [*range(32), 0]), ("--gap=2 --stop=6", [0, 0, 0, 0])],
)
def test_warm_start_requires_pairs_that_share_a_frame(run_cli, selection_flags, expected_counts):
    run_cli(*FLOW_COMMAND, *selection_flags.split())
    assert read_warm_start_counts() == expected_counts
