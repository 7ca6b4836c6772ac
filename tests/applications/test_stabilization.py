"""Video stabilization, with the exact flow of synthetic camera paths."""

import itertools

import numpy as np
import pytest

from tests.samples import make_texture
from tfflow.applications.stabilization import compute_stabilizing_transforms, stabilize_frames
from tfflow.core.errors import InputError
from tfflow.inference.result import Result

HEIGHT = 48
WIDTH = 80
POINTS = np.arange(WIDTH) - (WIDTH - 1) / 2 + 1j * (np.arange(HEIGHT) - (HEIGHT - 1) / 2)[:, None]


class KnownCamera:
    """A fake estimator. Point z of frame i shows the world at `factors[i]` * z + `offsets[i]`."""

    def __init__(self, offsets, angles=0.0, *, cut_indices=(), get_subject_mask=None):
        self.offsets = np.asarray(offsets, complex)
        self.factors = np.exp(1j * np.broadcast_to(angles, self.offsets.shape))
        self.cut_indices = cut_indices
        self.get_subject_mask = get_subject_mask

    def make_frames(self):
        """Makes float32 frames [H, W, 4] with each pixel's world coordinates, its frame's index and a constant."""
        for index, (factor, offset) in enumerate(zip(self.factors, self.offsets, strict=True)):
            world = factor * POINTS + offset
            yield np.dstack([world.real, world.imag, np.full(POINTS.shape, index), np.ones(POINTS.shape)]).astype("f4")

    def stream(self, frames):
        for index, _ in enumerate(itertools.pairwise(frames)):
            world = self.factors[index] * POINTS + self.offsets[index]
            motion = (world - self.offsets[index + 1]) / self.factors[index + 1] - POINTS
            if self.get_subject_mask:
                motion[self.get_subject_mask(index)] = 4 * (-1) ** index + 2j
            flow = np.dstack([motion.real, motion.imag]).astype(np.float32)
            confidence = np.ones((HEIGHT, WIDTH), np.float32)
            yield Result(flow, confidence, confidence < 0, None, lambda index=index: index + 1 in self.cut_indices)

    def compute_stabilized_coords(self, smoothing_frames=10):
        """Returns the world coordinates [T, H, W] that the stabilized frames show."""
        frames = np.array(list(stabilize_frames(self.make_frames(), smoothing_frames, estimator=self)))
        return frames[..., 0] + 1j * frames[..., 1]


def make_shake(count, *, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 2)) @ [1, 0.7j]


def test_stabilizing_transforms_remove_shake_and_keep_pan():
    pan = np.arange(40) * (2 - 0.5j)
    camera = KnownCamera(pan + make_shake(40), 0.02 * make_shake(40, seed=1).real)
    matrices = np.array(list(compute_stabilizing_transforms(camera.make_frames(), camera, smoothing_frames=10)))
    corners = [1, 1j] @ matrices @ [[0, WIDTH - 1], [0, HEIGHT - 1], [1, 1]] + POINTS[0, 0]
    world = camera.factors[:, None] * corners + camera.offsets[:, None]
    assert np.abs(np.diff(world, n=2, axis=0)).mean() < 0.05 * np.abs(np.diff(camera.offsets, n=2)).mean()
    np.testing.assert_allclose(world.mean(axis=1), pan, rtol=0, atol=0.7)


def test_stabilize_frames_resamples_along_the_smoothed_path():
    world = KnownCamera((-1) ** np.arange(30) * (1 + 0.5j)).compute_stabilized_coords()
    np.testing.assert_allclose(world[5:-5].mean(axis=(1, 2)), 0, rtol=0, atol=0.1)


@pytest.mark.parametrize("velocity", [0, 3 - 1j])
def test_stabilize_frames_leaves_steady_video_uncropped(velocity):
    camera = KnownCamera(np.arange(12) * velocity)
    np.testing.assert_allclose(
        camera.compute_stabilized_coords(), POINTS + camera.offsets[:, None, None], rtol=0, atol=0.01
    )


def test_stabilizing_transforms_show_no_border_and_bound_the_crop():
    abrupt_pan = 15 * np.clip(np.arange(50) - 20, 0, 10) * (1 + 0.4j)
    camera = KnownCamera(abrupt_pan + 3 * make_shake(50), 0.1 * make_shake(50, seed=1).real)
    matrices = np.array(list(compute_stabilizing_transforms(camera.make_frames(), camera, smoothing_frames=10)))
    corners = matrices @ np.array([[x, y, 1] for x in (-0.5, WIDTH - 0.5) for y in (-0.5, HEIGHT - 0.5)]).T
    assert corners.min() >= -0.5 - 1e-6
    assert corners[:, 0].max() <= WIDTH - 0.5 + 1e-6
    assert corners[:, 1].max() <= HEIGHT - 0.5 + 1e-6
    assert np.linalg.det(matrices[:, :, :2]).min() > 0.55


def test_stabilizing_transforms_account_for_pixel_aspect_ratio():
    camera = KnownCamera(make_shake(8), 0.02 * make_shake(8, seed=1).real)
    frames = list(camera.make_frames())
    square_matrices = list(compute_stabilizing_transforms(frames, camera, smoothing_frames=4))
    narrow_frames = [frame[:, ::2] for frame in frames]
    matrices = list(compute_stabilizing_transforms(narrow_frames, camera, smoothing_frames=4, pixel_aspect_ratio=2))
    to_square = np.array([[2, 0, 0.5], [0, 1, 0], [0, 0, 1]])
    expected = np.linalg.inv(to_square)[:2, :2] @ (square_matrices @ to_square - [[0, 0, 0.5], [0, 0, 0]])
    np.testing.assert_allclose(matrices, expected, rtol=0, atol=1e-6)


def test_stabilize_frames_ignores_subject_that_grows_to_most_of_the_frame():
    def get_subject_mask(index):
        fraction = min(0.3 + 0.05 * index, 0.85)
        return (np.abs(POINTS.real) < fraction * WIDTH / 2) & (np.abs(POINTS.imag) < fraction * HEIGHT / 2)

    expected = KnownCamera(make_shake(30)).compute_stabilized_coords()
    actual = KnownCamera(make_shake(30), get_subject_mask=get_subject_mask).compute_stabilized_coords()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.1)


def test_stabilize_frames_restarts_at_cuts():
    offsets = np.concatenate([make_shake(12), [500], 100 + 2 * np.arange(8)])
    world = KnownCamera(offsets, cut_indices=(12, 13)).compute_stabilized_coords()
    np.testing.assert_array_equal(world[:12], KnownCamera(offsets[:12]).compute_stabilized_coords())
    np.testing.assert_allclose(world[12:], POINTS + offsets[12:, None, None], rtol=0, atol=0.01)


def test_stabilize_frames_reads_a_bounded_number_of_frames_ahead():
    camera = KnownCamera(make_shake(40))
    frames = camera.make_frames()
    next(stabilize_frames(frames, 4, estimator=camera))
    assert 40 - len(list(frames)) <= 4 * 4 + 2


def test_stabilize_frames_copies_a_reused_buffer():
    def fill_buffer():
        buffer = np.zeros((HEIGHT, WIDTH), np.uint8)
        for index in range(5):
            buffer[:] = index
            yield buffer

    frames = stabilize_frames(fill_buffer(), estimator=KnownCamera(np.zeros(5)))
    assert [frame[0, 0] for frame in frames] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int32, np.float16, np.float64])
@pytest.mark.parametrize("channels", [0, slice(1), slice(3)])
def test_stabilize_frames_keeps_shape_and_dtype(dtype, channels):
    image = make_texture(HEIGHT, WIDTH)[..., channels].astype(dtype)
    frames = list(stabilize_frames([image] * 2, estimator=KnownCamera([0, 0])))
    assert frames[1].dtype == dtype
    np.testing.assert_allclose(frames[1], image, rtol=0, atol=1e-3, strict=True)


def test_stabilize_frames_keeps_masked_pixels_masked():
    image = make_texture(HEIGHT, WIDTH)[..., 0].astype(np.float32)
    image[20:30, 30:50] = np.nan
    for frame in stabilize_frames([np.ma.masked_invalid(image)] * 3, estimator=KnownCamera([0, 1, 0])):
        assert frame.mask[22:28, 32:48].all()
        assert not frame.mask[:15].any()
        assert np.isfinite(frame.data).all()


@pytest.mark.parametrize("frame_count", [0, 1])
def test_stabilize_frames_passes_through_too_few_frames(frame_count):
    frames = [make_texture(HEIGHT, WIDTH)] * frame_count
    np.testing.assert_array_equal(list(stabilize_frames(frames, estimator=KnownCamera([0]))), frames)


@pytest.mark.parametrize("smoothing_frames", [0, 2.5, None, 10**30])
def test_stabilize_frames_rejects_invalid_smoothing_frames(smoothing_frames):
    with pytest.raises(InputError, match=f"smoothing_frames: .* got {smoothing_frames}"):
        stabilize_frames([], smoothing_frames)


def test_stabilize_frames_rejects_mixed_sizes():
    frames = [make_texture(HEIGHT, WIDTH), make_texture(WIDTH, HEIGHT)]
    with pytest.raises(InputError, match="frame 0 is 80x48, frame 1 is 48x80"):
        list(stabilize_frames(frames, estimator=KnownCamera([0, 0])))
