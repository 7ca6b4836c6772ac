"""Frame interpolation, with known flow."""

import numpy as np
import pytest

from tests.samples import make_texture
from tfflow.applications.interpolation import interpolate_frame
from tfflow.core.errors import InputError
from tfflow.inference.result import Result

HEIGHT = 48
WIDTH = 80
CANVAS = make_texture(HEIGHT + 40, WIDTH + 40)
MOTION = (8, -4)


def make_estimator(flow, backward_flow=None, *, is_cut=False):
    flow = np.broadcast_to(np.float32(flow), (HEIGHT, WIDTH, 2)).copy()
    backward_flow = -flow if backward_flow is None else backward_flow
    confidence = np.ones((HEIGHT, WIDTH), np.float32)
    return lambda *_: Result(flow, confidence, confidence < 0, lambda: backward_flow, lambda: is_cut)


def render_pan(time):
    left = 20 - round(time * MOTION[0])
    top = 20 - round(time * MOTION[1])
    return CANVAS[top : top + HEIGHT, left : left + WIDTH].copy()


def render_moving_square(time, *, side, dx):
    """Returns a frame in which a bright square moves right by `dx` over a static texture, and the square's flow."""
    frame = render_pan(0) // 2
    region = np.s_[16 : 16 + side, 10 + round(time * dx) : 10 + round(time * dx) + side]
    frame[region] = 128 + make_texture(side, side, seed=1) // 2
    flow = np.zeros((HEIGHT, WIDTH, 2), np.float32)
    flow[region] = (dx, 0)
    return frame, flow


@pytest.mark.parametrize("time", [0, 0.25, 0.5, 0.75, 1])
def test_interpolate_frame_reproduces_pan_up_to_the_edges(time):
    frame = interpolate_frame(render_pan(0), render_pan(1), time, estimator=make_estimator(MOTION))
    error = np.abs(np.float32(frame) - render_pan(time))
    assert error[8:-8, 12:-12].max() <= 1
    assert error.mean() < 1.5


@pytest.mark.parametrize(("side", "dx"), [(20, 12), (8, 40)])
def test_interpolate_frame_draws_moving_object_in_front_of_background(side, dx):
    (image1, flow1), (expected, middle_flow), (image2, flow2) = (
        render_moving_square(time, side=side, dx=dx) for time in (0, 0.5, 1)
    )
    error = np.abs(np.float32(interpolate_frame(image1, image2, estimator=make_estimator(flow1, -flow2))) - expected)
    cross_fade_error = np.abs((np.float32(image1) + image2) / 2 - expected)
    is_object = middle_flow[..., 0] > 0
    assert error[is_object].mean() < 0.25 * cross_fade_error[is_object].mean()
    is_vacated = ((flow1 + flow2)[..., 0] > 0) & ~is_object
    assert error[is_vacated].mean() < 0.25 * cross_fade_error[is_vacated].mean()
    assert error[-4:].max() <= 1


def test_interpolate_frame_keeps_static_overlay_that_the_flow_moves():
    image1 = render_pan(0)
    image2 = render_pan(1)
    overlay = make_texture(24, 24, seed=1)
    image1[12:36, 28:52] = overlay
    image2[12:36, 28:52] = overlay
    frame = interpolate_frame(image1, image2, estimator=make_estimator(MOTION))
    cross_fade = (np.float32(image1[14:38, 24:48]) + image2[10:34, 32:56]) / 2
    error = np.abs(np.float32(frame[12:36, 28:52]) - overlay)[6:-6, 6:-6]
    assert error.mean() < 0.6 * np.abs(cross_fade - overlay)[6:-6, 6:-6].mean()


def test_interpolate_frame_leaves_no_holes_with_erratic_flow():
    flow, backward_flow = np.random.default_rng(0).normal(0, 40, (2, HEIGHT, WIDTH, 2)).astype(np.float32)
    image1 = np.full((HEIGHT, WIDTH), 200.0)
    image1[0, 0] = 0
    frame = interpolate_frame(image1, image1 + 20, estimator=make_estimator(flow, backward_flow))
    assert np.isfinite(frame).all()
    assert np.mean(frame < 150) < 0.02


@pytest.mark.parametrize(("time", "expected_index"), [(0.3, 0), (0.5, 0), (0.6, 1)])
def test_interpolate_frame_returns_nearest_image_at_cut(time, expected_index):
    pair = [make_texture(HEIGHT, WIDTH, seed=seed) for seed in (0, 1)]
    frame = interpolate_frame(*pair, time, estimator=make_estimator(MOTION, is_cut=True))
    np.testing.assert_array_equal(frame, pair[expected_index])


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.uint16, 257, 0),
        (np.int16, 10, -1000),
        (np.int64, 1, 10**12),
        (np.float16, 1 / 256, 0),
        (np.float32, 1e-9, 0),
        (np.float64, 1, 1e9),
    ],
)
@pytest.mark.parametrize("channels", [0, [0], [0, 1, 2], [0, 1, 2, 0]])
def test_interpolate_frame_keeps_shape_dtype_and_range(dtype, scale, offset, channels):
    image1, expected, image2 = (
        (np.float64(render_pan(time)[..., channels]) * scale + offset).astype(dtype) for time in (0, 0.5, 1)
    )
    frame = interpolate_frame(image1, image2, estimator=make_estimator(MOTION))
    assert frame.dtype == dtype
    assert frame.shape == image1.shape
    np.testing.assert_allclose(frame[8:-8, 12:-12], expected[8:-8, 12:-12], rtol=0, atol=scale)


@pytest.mark.parametrize("value", [np.uint8(0), np.uint8(255), np.True_, np.uint32(2**32 - 1)])
def test_interpolate_frame_keeps_constant_image(value):
    image = np.full((HEIGHT, WIDTH, 3), value)
    np.testing.assert_array_equal(interpolate_frame(image, image, estimator=make_estimator(MOTION)), image, strict=True)


@pytest.mark.parametrize("time", [-0.1, 1.5, np.nan, "half"])
def test_interpolate_frame_rejects_invalid_time(time):
    with pytest.raises(InputError, match="time: expected a number from 0 to 1"):
        interpolate_frame(render_pan(0), render_pan(1), time)


def test_interpolate_frame_rejects_an_image_that_is_too_wide_to_warp():
    image = np.zeros((1, 40_000), np.uint8)
    with pytest.raises(InputError, match="40000x1: an image to warp is limited"):
        interpolate_frame(image, image, estimator=make_estimator(MOTION))


def test_interpolate_frame_rejects_different_shapes():
    with pytest.raises(InputError, match=r"image1 is \[48, 80, 3\], image2 is \[48, 80\]"):
        interpolate_frame(render_pan(0), render_pan(1)[..., 0])
