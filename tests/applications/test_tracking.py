"""Point tracking, with an estimator whose flow is known and with the pretrained one."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfflow
from tests import samples
from tfflow.applications import tracking
from tfflow.io.images import write_image

HEIGHT = 48
WIDTH = 160
VELOCITY = np.float32([2, -0.5])  # px per frame
POINTS = np.float32([[10, 40], [30.25, 30.5]])


class FakeEstimator:
    """Returns the flow of a scene that moves by `VELOCITY`, for the frames of `make_indexed_frames`.

    The scene is hidden in `occluded_indices`, behind an occluder that moves down, and replaced by another shot in
    `other_shot_indices`. Every flow has the error `bias`, whatever its gap.
    """

    def __init__(self, *, bias=(0, 0), occluded_indices=(), other_shot_indices=()):
        self.bias = np.float32(bias)
        self.occluded_indices = occluded_indices
        self.other_shot_indices = other_shot_indices
        self.index_pairs = []
        self.live_frames = weakref.WeakSet()
        self.max_live_frame_count = 0

    def estimate_frames(self, frame1, frame2, previous_flow=None):
        index1, index2 = (int(frame.pixels[0, 0, 0]) for frame in (frame1, frame2))
        self.index_pairs.append((index1, index2))
        self.live_frames.update((frame1, frame2))
        self.max_live_frame_count = max(self.max_live_frame_count, len(self.live_frames))
        is_cut = (index1 in self.other_shot_indices) != (index2 in self.other_shot_indices)
        is_occluded = index2 in self.occluded_indices and index1 not in self.occluded_indices
        velocity = np.float32([0, 3]) if index1 in self.occluded_indices else VELOCITY
        vector = (9, 9) if is_cut or is_occluded else (index2 - index1) * velocity + self.bias
        return tfflow.Result(
            flow=samples.make_constant_flow(vector, HEIGHT, WIDTH),
            confidence=np.full((HEIGHT, WIDTH), 0.1 if is_occluded else 0.98, np.float32),
            occlusion=np.full((HEIGHT, WIDTH), is_occluded),
            backward_fn=None,
            cut_fn=lambda: is_cut,
        )


def make_indexed_frames(count, hidden_indices=()):
    """Yields black frames, or gray ones in `hidden_indices`, with a white top row that starts with the index."""
    for index in range(count):
        frame = np.full((HEIGHT, WIDTH, 3), 128 if index in hidden_indices else 0, np.uint8)
        frame[0] = 255
        frame[0, 0] = index
        yield frame


def compute_expected_positions(frame_count, points=POINTS, velocity=VELOCITY):
    return points + np.arange(frame_count)[:, None, None] * np.float32(velocity)


@pytest.mark.parametrize("frame_count", [1, 2, 5, 7, 30])
def test_track_points_follows_exact_flow(frame_count):
    tracks = tfflow.track_points(make_indexed_frames(frame_count), POINTS.tolist(), estimator=FakeEstimator())
    assert tracks.positions.dtype == np.float32
    assert_allclose(tracks.positions, compute_expected_positions(frame_count), atol=1e-3)
    assert_array_equal(tracks.visible, np.ones((frame_count, 2), bool), strict=True)


def test_track_points_removes_the_drift_of_consecutive_flows():
    tracks = tfflow.track_points(make_indexed_frames(49), POINTS, estimator=FakeEstimator(bias=(0.25, 0)))
    assert_allclose(tracks.positions, compute_expected_positions(49), atol=1.5)  # chaining would be off by 12 px


@pytest.mark.parametrize("hidden_indices", [range(5, 7), range(7, 10), range(6, 30)])
@pytest.mark.parametrize("cause", ["occluded_indices", "other_shot_indices"])
def test_track_points_finds_hidden_points_again(cause, hidden_indices):
    frames = make_indexed_frames(41, hidden_indices)
    tracks = tfflow.track_points(frames, POINTS, estimator=FakeEstimator(**{cause: hidden_indices}))
    expected_visible = ~np.isin(np.arange(41), hidden_indices)
    assert_array_equal(tracks.visible[:, 0], expected_visible)
    assert_allclose(tracks.positions[expected_visible], compute_expected_positions(41)[expected_visible], atol=0.05)
    assert np.isfinite(tracks.positions).all()


def test_track_points_hides_points_from_a_cut_on_although_the_shots_look_alike():
    tracks = tfflow.track_points(
        make_indexed_frames(20), POINTS, estimator=FakeEstimator(other_shot_indices=range(6, 20))
    )
    assert_array_equal(tracks.visible.any(axis=1), np.arange(20) < 6)
    assert_array_equal(tracks.positions[6], tracks.positions[5])


def test_track_points_ignores_a_confident_direct_flow_to_a_different_patch():
    class MismatchingEstimator(FakeEstimator):
        def estimate_frames(self, frame1, frame2, previous_flow=None):
            result = super().estimate_frames(frame1, frame2)
            if self.index_pairs[-1] == (0, 4):
                result.flow[:] = (0, -40)  # onto the white row
            return result

    tracks = tfflow.track_points(make_indexed_frames(5), POINTS[:1], estimator=MismatchingEstimator())
    assert_allclose(tracks.positions, compute_expected_positions(5, POINTS[:1]), atol=1e-3)


def test_track_points_marks_a_point_outside_the_frame_as_not_visible():
    points = np.float32([[WIDTH - 10, 20], [10, 40]])
    tracks = tfflow.track_points(make_indexed_frames(20), points, estimator=FakeEstimator())
    assert_array_equal(tracks.visible[:, 0], np.arange(20) < 6)
    assert tracks.visible[:, 1].all()
    assert_allclose(tracks.positions, compute_expected_positions(20, points), atol=1e-3)


def test_track_points_keeps_a_bounded_number_of_frames_and_flows():
    estimator = FakeEstimator()
    tfflow.track_points(make_indexed_frames(65), POINTS, estimator=estimator)
    assert estimator.max_live_frame_count <= 10
    assert len(estimator.index_pairs) <= tracking.PAIRS_PER_FRAME * 64
    assert len(set(estimator.index_pairs)) == len(estimator.index_pairs)


def test_track_points_accepts_no_points():
    tracks = tfflow.track_points(make_indexed_frames(6), [], estimator=FakeEstimator())
    assert tracks.positions.shape == (6, 0, 2)
    assert tracks.visible.shape == (6, 0)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([1, 2, 3], r"points: expected \[N, 2\]"),
        ([[1, 2], [3]], "points: expected numbers"),
        ([[1, 2], [np.nan, 2]], r"point 1, \(nan, 2\), is outside"),
        ([[40, 100]], r"point 0, \(40, 100\), is outside the first frame, which is 160x48"),
    ],
)
def test_track_points_rejects_invalid_points(points, message):
    with pytest.raises(tfflow.InputError, match=message):
        tfflow.track_points(make_indexed_frames(2), points, estimator=FakeEstimator())


@pytest.mark.parametrize(
    ("frames", "message"), [([], "is empty"), (None, "got None"), (np.zeros((HEIGHT, WIDTH, 3)), "got one image")]
)
def test_track_points_rejects_invalid_frames(frames, message):
    with pytest.raises(tfflow.InputError, match=f"frames: .*{message}"):
        tfflow.track_points(frames, POINTS, estimator=FakeEstimator())


def test_sample_at_points_interpolates_and_clamps():
    y, x = np.indices((3, 5), np.float32)
    values = tracking.sample_at_points(np.dstack([x, 10 * y]), np.float32([[1.25, 0.5], [4, 2], [-3, 9]]))
    assert_allclose(values, [[1.25, 5], [4, 20], [0, 20]])


def test_track_points_follows_a_texture_in_a_directory_with_the_pretrained_model(estimator, tmp_path):
    for index, frame in enumerate(samples.make_translating_frames(6, shift=(3, -1))):
        write_image(tmp_path / f"{index}.png", frame)
    points = np.float32([[20, 30], [50.5, 44]])
    tracks = tfflow.track_points(tmp_path, points, estimator=estimator)
    assert_allclose(tracks.positions, compute_expected_positions(6, points, (3, -1)), atol=0.3)
    assert tracks.visible.all()
