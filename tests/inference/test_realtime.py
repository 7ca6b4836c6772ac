"""The `realtime` preset."""

import itertools

import numpy as np
import pytest

from tests import samples

HEIGHT = 180
WIDTH = 320  # Every stage downscales frames of this size.


@pytest.fixture(scope="module")
def realtime_estimator(get_estimator):
    return get_estimator("realtime")


@pytest.fixture(scope="module")
def frames():
    return samples.make_translating_frames(6, HEIGHT, WIDTH, shift=(7, -3))


def test_realtime_recovers_a_translation_with_confidence_and_occlusion(realtime_estimator, frames):
    result = realtime_estimator(*frames[:2])
    assert np.median(samples.compute_epe(result.flow, (7, -3))) < 0.2
    assert np.median(samples.compute_epe(result.backward, (-7, 3))) < 0.2
    assert np.median(result.confidence) > 0.9
    np.testing.assert_array_equal(result.occlusion[:, -5:], True)
    assert result.occlusion[8:, :-12].mean() < 0.02
    assert not result.cut


def test_realtime_gives_zero_flow_for_identical_frames(realtime_estimator, frames):
    np.testing.assert_allclose(realtime_estimator(frames[0], frames[0]).flow, 0, atol=1e-3)


@pytest.mark.parametrize("make_iterable", [list, iter])
def test_realtime_stream_equals_separate_calls(realtime_estimator, frames, make_iterable):
    irregular_frames = [frames[index] for index in (0, 1, 3, 2, 5)]
    results = realtime_estimator.stream(make_iterable(irregular_frames))
    for result, pair in zip(results, itertools.pairwise(irregular_frames), strict=True):
        np.testing.assert_array_equal(result.flow, realtime_estimator(*pair).flow)


def test_realtime_stream_does_not_read_an_iterator_ahead(realtime_estimator, frames):
    frame_iterator = iter(frames)
    results = realtime_estimator.stream(frame_iterator)
    for _ in range(3):
        next(results)
    assert len(list(frame_iterator)) == len(frames) - 4
