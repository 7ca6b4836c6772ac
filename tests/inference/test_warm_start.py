from unittest import mock

import numpy as np

from tests import samples
from tfflow.inference.estimator import Estimator
from tfflow.inference.result import Result


def test_stream_warm_starts_each_pair_after_the_first(monkeypatch):
    previous_flows = []

    def estimate_frames(frame1, frame2, previous_flow=None):
        previous_flows.append(previous_flow)
        return Result(samples.make_constant_flow(), None, None, backward_fn=None, cut_fn=lambda: False)

    estimator = Estimator(matcher=mock.Mock(uses_warm_start=True, is_pipelined=False))
    monkeypatch.setattr(estimator, "estimate_frames", estimate_frames)
    list(estimator.stream(samples.make_translating_frames(3)))

    assert len(previous_flows) == 2
    assert previous_flows[0] is None
    np.testing.assert_array_equal(previous_flows[1], samples.make_constant_flow())
