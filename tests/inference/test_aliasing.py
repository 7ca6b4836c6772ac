import itertools

import numpy as np
import pytest

from tests import samples
from tfflow.inference.aliasing import is_flow_aliased


def make_periodic_image(periods, *, height, width):
    period_x, period_y = periods
    return np.tile(samples.make_texture(period_y, period_x), (height // period_y, width // period_x, 1))


@pytest.mark.parametrize(
    ("periods", "shift", "estimate", "expected"),
    [
        ((24, 24), (0, 0), (24, 0), True),
        ((24, 24), (-10, 3), (14, 3), True),
        ((24, 24), (-10, 3), (-10, 3), False),
        ((8, 10), (1, -2), (1, 8), True),
        ((90, 60), (7, -20), (7, 40), True),
        ((90, 60), (7, -20), (7, -20), False),
        ((360, 240), (31, -12), (31, -12), False),
    ],
)
def test_is_flow_aliased_finds_shorter_period(periods, shift, estimate, expected):
    image1 = make_periodic_image(periods, height=240, width=360)
    image2 = np.roll(image1, shift, axis=(1, 0))
    assert is_flow_aliased(image1, image2, samples.make_constant_flow(estimate, 240, 360)) == expected


def test_is_flow_aliased_ignores_edges_and_flat_areas():
    image = np.zeros((240, 360, 3), np.uint8)
    image[100:] = 200
    assert not is_flow_aliased(image, image, samples.make_constant_flow((20, 0), 240, 360))


@pytest.mark.parametrize(("axis", "period"), [(1, 24), (0, 16)])
def test_stream_matches_separate_calls_on_repeating_pattern(estimator, axis, period):
    image = make_periodic_image((period, period), height=96, width=192)
    shifts = np.array([5, -5, -3, -1, 0]) * period // 12
    frames = [np.roll(image, position, axis) for position in np.cumsum([0, *shifts])]
    streamed_flows = [result.flow for result in estimator.stream(frames)]
    separate_flows = [estimator(*pair).flow for pair in itertools.pairwise(frames)]
    np.testing.assert_allclose(np.median(streamed_flows, (1, 2)), np.median(separate_flows, (1, 2)), atol=0.1)
    np.testing.assert_allclose(streamed_flows[-1], 0, atol=0.1)


def test_is_flow_aliased_ignores_an_error_of_one_pixel_on_a_fine_texture():
    image1 = np.random.default_rng(0).integers(0, 256, (240, 360, 3), np.uint8)
    image2 = np.roll(image1, (-3, 9), axis=(0, 1))
    assert not is_flow_aliased(image1, image2, samples.make_constant_flow((10, -3), 240, 360))
