import cv2
import numpy as np
import pytest

from tests import samples
from tfflow.inference.scene_cuts import prepare_cut_detection

IMAGE1, IMAGE2 = samples.make_shifted_pair(128, 192)
OTHER_SHOT = samples.make_texture(128, 192, seed=1) // 2
BLACK = np.zeros_like(IMAGE1)


def add_bars_and_caption(frame):
    frame = cv2.putText(frame.copy(), "News", (60, 80), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 2)
    frame[:20] = 0
    frame[-20:] = 0
    return frame


def make_dark_noise(*, seed):
    return np.uint8(np.random.default_rng(seed).normal(20, 3, IMAGE1.shape))


def add_hot_pixels(frame):
    frame = frame.copy()
    frame[10::40, 15::50] = 255
    return frame


def make_microscopy_frame(*, seed, level, vignetting=0):
    """Renders three beads, shifted by 2 px for each increment of `seed`, on a noisy background."""
    beads = np.zeros(IMAGE1.shape[:2])
    beads[[30, 70, 100], np.array([40, 150, 90]) + 2 * seed] = 1500
    illumination = level - vignetting * np.linspace(-1, 1, beads.shape[1]) ** 2
    gray = cv2.GaussianBlur(beads, (0, 0), 2) + np.random.default_rng(seed).normal(illumination, 4, beads.shape)
    return np.uint8(np.dstack([gray] * 3))


def add_foreground(frame, *, left, color):
    """Adds sensor noise and an object that covers a quarter of the width."""
    frame = np.uint8(np.clip(frame + np.random.default_rng(left).normal(0, 2, frame.shape), 0, 255))
    frame[:, left : left + 48] = color
    return frame


def detect_cut_without_matches(image1, image2):
    size = image1.shape[:2]
    zero_flow = np.zeros((*size, 2), np.float32)
    zero_confidence = np.zeros(size, np.float32)
    return prepare_cut_detection(image1, image2, zero_flow, zero_confidence)()


CUTS = {
    "another shot": (IMAGE1, OTHER_SHOT),
    "float range": (IMAGE1 * 1e-3 - 5, OTHER_SHOT * 1e-3 - 5),
    "with overlays": (add_bars_and_caption(IMAGE1), add_bars_and_caption(OTHER_SHOT)),
    "dark with hot pixels": (add_hot_pixels(IMAGE1 // 8), add_hot_pixels(OTHER_SHOT // 8)),
    "dark with overlays": (add_bars_and_caption(IMAGE1 // 8), add_bars_and_caption(OTHER_SHOT // 8)),
    "low contrast with overlays": (
        add_bars_and_caption(IMAGE1 // 8 + 110),
        add_bars_and_caption(OTHER_SHOT // 8 + 110),
    ),
    "to black": (IMAGE1, BLACK),
    "from black": (BLACK, IMAGE1),
}
SINGLE_SHOTS = {
    "flash": (IMAGE1 // 2, cv2.convertScaleAbs(IMAGE2, alpha=1.3, beta=60)),
    "saturated frame": (IMAGE1, np.full_like(IMAGE1, 255)),
    "fast pan": [cv2.blur(frame, (15, 1)) for frame in samples.make_shifted_pair(128, 192, shift=(70, 4))],
    "dark noise": (make_dark_noise(seed=0), make_dark_noise(seed=1)),
    "black frames": (BLACK, BLACK),
    "eight rows": (IMAGE1[:8], IMAGE2[:8]),
}
UNMATCHED_SINGLE_SHOTS = {
    "level drift": (make_microscopy_frame(seed=0, level=100), make_microscopy_frame(seed=1, level=120)),
    "level drift with vignetting": (
        make_microscopy_frame(seed=0, level=100, vignetting=15),
        make_microscopy_frame(seed=1, level=80, vignetting=15),
    ),
    "exposure change": (IMAGE1 // 6, cv2.convertScaleAbs(IMAGE1, alpha=1.6)),
    "large gap with a static camera": (
        add_foreground(IMAGE1, left=10, color=(250, 0, 0)),
        add_foreground(IMAGE1, left=120, color=(0, 0, 90)),
    ),
    "constant frames at two levels": (np.full_like(IMAGE1, 40), np.full_like(IMAGE1, 20)),
}
PAIRS = CUTS | SINGLE_SHOTS | UNMATCHED_SINGLE_SHOTS


@pytest.mark.parametrize("name", CUTS | SINGLE_SHOTS)
def test_result_cut_distinguishes_cuts_from_single_shots(get_estimator, name):
    assert get_estimator("fast")(*PAIRS[name]).cut is (name in CUTS)


@pytest.mark.parametrize("name", [name for name in CUTS | UNMATCHED_SINGLE_SHOTS if name != "float range"])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [(np.uint16, 16, 3000), (np.float32, 1e-12, 0), (np.float32, 1e20, -1e22)]
)
def test_cut_detection_classifies_unmatched_frames_in_any_range(name, dtype, scale, offset):
    frames = [(np.float64(frame) * scale + offset).astype(dtype) for frame in PAIRS[name]]
    assert detect_cut_without_matches(*frames) is (name in CUTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 40), (40, 1), (2, 3)])
def test_cut_detection_ignores_level_drift_in_tiny_frames(height, width):
    frame = np.float32(IMAGE1[:height, :width])
    assert not detect_cut_without_matches(frame, frame + 50)


def test_result_cut_ignores_later_changes_to_arrays(get_estimator):
    result = get_estimator("fast")(*SINGLE_SHOTS["flash"])
    result.flow *= 20
    result.confidence[:] = 0
    assert not result.cut


def test_stream_returns_single_pair_result_at_cut(get_estimator):
    estimator = get_estimator("fast")
    frames = samples.make_two_shots()
    results = list(estimator.stream(frames))
    assert [result.cut for result in results] == [False, False, True, False, False]
    for index in (2, 3):  # the cut, and the cold start after it
        expected = estimator(frames[index], frames[index + 1])
        for field in ("flow", "confidence", "occlusion", "backward"):
            np.testing.assert_array_equal(getattr(results[index], field), getattr(expected, field))
    assert np.median(samples.compute_epe(results[1].flow)) < 0.2
    assert np.median(samples.compute_epe(results[3].flow, (-2, 1))) < 0.2
