"""Video stabilization: the camera path is smoothed, and the frames are zoomed so that no border shows.

Points are complex numbers x + iy relative to the frame's center, in units of the height of a pixel. A similarity
transform maps z to exp(log_scale + i angle) z + dx + i dy, and is stored as the vector (dx, dy, angle, log_scale).
"""

import collections
import itertools
import numbers
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from tfflow.applications import inputs
from tfflow.core.errors import InputError
from tfflow.core.iterators import duplicate_iterator
from tfflow.io import images
from tfflow.io.frames import check_image_iterable, to_frame
from tfflow.io.paths import PathLike
from tfflow.io.sources import read_frames

if TYPE_CHECKING:
    from tfflow.inference.estimator import Estimator
    from tfflow.inference.result import Result

_MAX_SMOOTHING_FRAMES = 1_000_000
_ANALYSIS_PIXEL_COUNT = 448 * 256  # Larger frames are downscaled to this for the flow.
_GRID_SIDE = 40  # The approximate number of flow samples along each side of the frame.
_HYPOTHESIS_COUNT = 64
_REWEIGHTING_ITERATION_COUNT = 8
# A sample is an outlier if its residual is much larger than the residual scale. Parallax grows with the camera's speed,
# so the scale does too. Otherwise the fit would jump between the background's depth layers.
_MIN_RESIDUAL_SCALE = 0.5  # in downscaled px
_RESIDUAL_SCALE_PER_SPEED = 0.4
_SPEED_UPDATE_RATE = 0.2
_CENTER_WEIGHT = 0.15  # Relative to the frame's edge, because a subject is usually near the center.
_MIN_BACKGROUND_WEIGHT = 0.05  # It lets a subject that has stopped count as background again.
_BACKGROUND_UPDATE_RATE = 0.3
_ROTATION_JITTER_DECAY = 0.9  # per frame
_MAX_MASKED_FRACTION = 1e-3  # An output pixel to which masked pixels contribute more is masked.

# The largest correction. It bounds the crop where a pan starts or ends abruptly.
_MAX_SHIFT_FRACTION = 0.08  # of the frame's width and height
_MAX_ANGLE = 0.05  # in radians
_MAX_LOG_SCALE = 0.02
# Each pass is (fraction of the smoothing radius, fraction of the largest correction). Clipping a correction restores
# the jitter, so each later pass smooths it again, with a smaller radius and a higher limit.
_SMOOTHING_PASSES = ((1.0, 0.6), (0.5, 0.8), (0.25, 1.0))
_ZOOM_RELEASE = 0.005  # The largest decrease of the zoom over one smoothing radius. A faster one would be visible.


class _Window(NamedTuple):
    """The neighborhood of one value of a sequence. It is truncated at the sequence's ends."""

    center: np.ndarray
    values: np.ndarray  # [N, ...]
    offsets: np.ndarray  # [N], the indices relative to the center
    weights: np.ndarray  # [N], a Hann window with a sum of 1


def _fit_similarity(points: np.ndarray, displacements: np.ndarray, weights: np.ndarray) -> tuple[complex, complex]:
    """Fits `displacements` = slope * `points` + offset by weighted least squares, and returns (slope, offset)."""
    weights = weights / weights.sum()
    centroid = weights @ points
    centered_points = points - centroid
    variance = weights @ np.abs(centered_points) ** 2
    slope = (weights * centered_points.conj()) @ displacements / (variance + 1e-6)
    return slope, weights @ displacements - slope * centroid


def _compute_inlier_weights(residuals: np.ndarray, *, scale: float) -> np.ndarray:
    weights: np.ndarray = 1 / (1 + np.abs(residuals / scale) ** 2)
    return weights


def _fit_dominant_motion(
    points: np.ndarray, displacements: np.ndarray, weights: np.ndarray, *, residual_scale: float
) -> tuple[complex, complex]:
    """Like `_fit_similarity`, but ignores outliers: RANSAC selects the start of a Geman-McClure regression."""
    rng = np.random.default_rng(0)
    indices1, indices2 = rng.choice(len(points), size=(2, _HYPOTHESIS_COUNT), p=weights / weights.sum())
    baselines = points[indices2] - points[indices1]
    slopes = (displacements[indices2] - displacements[indices1]) / np.where(baselines == 0, 1, baselines)
    offsets = displacements[indices1] - slopes * points[indices1]
    residuals = displacements - slopes[:, None] * points - offsets[:, None]
    scores = _compute_inlier_weights(residuals, scale=residual_scale) @ weights
    slope = slopes[scores.argmax()]
    offset = offsets[scores.argmax()]
    for _ in range(_REWEIGHTING_ITERATION_COUNT):
        inlier_weights = _compute_inlier_weights(displacements - slope * points - offset, scale=residual_scale)
        slope, offset = _fit_similarity(points, displacements, weights * inlier_weights**2)
    return slope, offset


def _estimate_camera_path(results: Iterable[Result], size: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Accumulates the background's motion.

    A map of the background follows the flow from pair to pair, so a subject that grows to fill most of the frame
    still has a low weight.

    Args:
        results: The flow between consecutive frames, with square pixels at any resolution.
        size: The (width, height) of the frames, which sets the unit of the translations.

    Yields:
        For each frame, the index of its shot and the sum [4] of the transforms since the shot's first frame.
    """
    shot_index = 0
    position = np.zeros(4)
    background = None
    speed = 0.0
    rotation_jitter = 0j  # The high-pass filtered log_scale + i angle.
    yield shot_index, position
    for result in results:
        if result.cut:
            shot_index += 1
            position = np.zeros(4)
            background = None
            rotation_jitter = 0j
            yield shot_index, position
            continue
        height, width = result.confidence.shape
        stride = max(round((height * width) ** 0.5 / _GRID_SIDE), 1)
        rows, columns = np.mgrid[min(stride, height) // 2 : height : stride, min(stride, width) // 2 : width : stride]
        points = (columns - (width - 1) / 2) + 1j * (rows - (height - 1) / 2)
        displacements = result.flow[rows, columns] @ np.array([1, 1j])
        edge_proximity = 2 * np.maximum(np.abs(points.real) / width, np.abs(points.imag) / height)
        weights = (result.confidence[rows, columns] + 1e-3) * (_CENTER_WEIGHT + edge_proximity**2)
        if background is not None:
            weights *= _MIN_BACKGROUND_WEIGHT + background**2
        samples = (points.ravel(), displacements.ravel(), weights.ravel())
        _, coarse_offset = _fit_dominant_motion(*samples, residual_scale=_MIN_RESIDUAL_SCALE)
        speed = abs(coarse_offset) if background is None else speed + _SPEED_UPDATE_RATE * (abs(coarse_offset) - speed)
        residual_scale = max(_MIN_RESIDUAL_SCALE, _RESIDUAL_SCALE_PER_SPEED * speed)
        slope, offset = _fit_dominant_motion(*samples, residual_scale=residual_scale)

        inlier_weights = _compute_inlier_weights(displacements - slope * points - offset, scale=residual_scale)
        if background is None:
            background = inlier_weights
        background = background + _BACKGROUND_UPDATE_RATE * (inlier_weights - background)
        sources = np.dstack([columns - columns[0, 0] - displacements.real, rows - rows[0, 0] - displacements.imag])
        source_cells = (sources / stride).astype(np.float32)
        background = cv2.remap(background, source_cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

        # The offset is measured along the shaking frame's axes. Left so, a steady pan would appear to change direction.
        log_factor = np.log(1 + slope)
        rotation_jitter = _ROTATION_JITTER_DECAY * (rotation_jitter + log_factor)
        offset *= np.exp(-rotation_jitter)
        translation = np.array([offset.real, offset.imag]) * size / (width, height)
        position = position + np.array([*translation, log_factor.imag, log_factor.real])
        yield shot_index, position


def _iterate_windows(values: Iterable[np.ndarray], *, radius: int) -> Iterator[_Window]:
    remaining_values = iter(values)
    buffer = collections.deque(itertools.islice(remaining_values, radius + 1))
    center_index = 0
    while center_index < len(buffer):
        offsets = np.arange(len(buffer)) - center_index
        weights = np.cos(np.pi / 2 * offsets / (radius + 1)) ** 2
        yield _Window(buffer[center_index], np.array(buffer), offsets, weights / weights.sum())
        buffer.extend(itertools.islice(remaining_values, 1))
        if center_index == radius:
            buffer.popleft()
        else:
            center_index += 1


def _smooth_path(path: Iterable[np.ndarray], *, radius: int, max_correction: np.ndarray) -> Iterator[np.ndarray]:
    """Smooths by local linear regression, which keeps a steady pan up to the first and the last frame.

    Args:
        path: For each frame [2, 4]: the camera's position, and its correction so far.
        radius: The radius of the window, in frames.
        max_correction: The limit [4] of each parameter's correction.

    Yields:
        For each frame [2, 4]: the camera's position, and its new correction.
    """
    for window in _iterate_windows(path, radius=radius):
        position = window.center[0]
        mean_offset = window.weights @ window.offsets
        centered_offsets = window.offsets - mean_offset
        variance = window.weights @ centered_offsets**2
        kernel = window.weights * (1 - mean_offset * centered_offsets / (variance or 1))
        correction = kernel @ (window.values.sum(axis=1) - position)
        yield np.array([position, correction.clip(-max_correction, max_correction)])


def _invert_correction(correction: np.ndarray) -> tuple[complex, complex]:
    """Returns the (factor, offset) that map a point of the corrected frame to the original frame."""
    dx, dy, angle, log_scale = correction
    factor = np.exp(-complex(log_scale, angle))
    return factor, -factor * complex(dx, dy)


def _compute_min_zoom(correction: np.ndarray, size: np.ndarray) -> float:
    """Computes the smallest zoom of at least 1 at which the output's corners are inside the original frame."""
    factor, offset = _invert_correction(correction)
    half_size = size / 2
    corner_extents = abs(factor.real) * half_size + abs(factor.imag) * half_size[::-1]
    return float(max(1, *corner_extents / (half_size - np.abs([offset.real, offset.imag]))))


def _append_zoom_envelope(corrections: Iterable[np.ndarray], size: np.ndarray, *, radius: int) -> Iterator[np.ndarray]:
    """Appends to each correction [4] a zoom that suffices for all frames within `radius`, and decreases slowly."""
    rows = (np.append(correction, _compute_min_zoom(correction, size)) for correction in corrections)
    zoom = 1.0
    for window in _iterate_windows(rows, radius=radius):
        zoom = max(window.values[:, -1].max(), zoom - _ZOOM_RELEASE / radius)
        yield np.append(window.center[:-1], zoom)


def _plan_shot(positions: Iterable[np.ndarray], size: np.ndarray, *, radius: int) -> Iterator[tuple[complex, complex]]:
    """Yields, for each camera position [4] of one shot, the (factor, offset) that map output points to input points."""
    # The angle's limit keeps the crop of a very wide or tall frame as small as that of a 16:9 frame.
    max_angle = _MAX_ANGLE * min(1, 2 * size.min() / size.max())
    max_correction = np.array([*_MAX_SHIFT_FRACTION * size, max_angle, _MAX_LOG_SCALE])
    path: Iterable[np.ndarray] = (np.array([position, np.zeros(4)]) for position in positions)
    for radius_fraction, correction_fraction in _SMOOTHING_PASSES:
        pass_radius = round(radius_fraction * radius)
        path = _smooth_path(path, radius=pass_radius, max_correction=correction_fraction * max_correction)
    envelope = _append_zoom_envelope((correction for _, correction in path), size, radius=radius)
    for window in _iterate_windows(envelope, radius=radius):
        zoom = window.weights @ window.values[:, -1]  # Each zoom in the window suffices for the center's frame.
        factor, offset = _invert_correction(window.center[:-1])
        yield factor / zoom, offset


def _downscale_image(image: np.ndarray, name: str, size: np.ndarray) -> np.ndarray:
    """Resizes an image whose displayed (width, height) is `size` to at most `_ANALYSIS_PIXEL_COUNT` square pixels."""
    frame = to_frame(image, name)
    scale = min(1, (_ANALYSIS_PIXEL_COUNT / size.prod()) ** 0.5)
    width, height = (max(round(scale * length), 1) for length in size)
    pixels = cv2.resize(frame.pixels, (width, height), interpolation=cv2.INTER_AREA)
    if frame.valid_mask is None:
        return pixels
    valid_fraction = cv2.resize(frame.valid_mask.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    return np.ma.masked_array(pixels, np.dstack([valid_fraction < 0.5] * 3))


def count_lookahead_frames(smoothing_frames: int) -> int:
    """Returns an upper bound on the frames that `compute_stabilizing_transforms` reads ahead of its output."""
    return 4 * smoothing_frames + 1


def compute_stabilizing_transforms(
    frames: Iterable[np.ndarray], estimator: Estimator, *, smoothing_frames: int, pixel_aspect_ratio: float = 1
) -> Iterator[np.ndarray]:
    """Computes the transform of each frame, reading at most `count_lookahead_frames` frames ahead.

    Args:
        frames: Images [H, W] or [H, W, C] of one size.
        estimator: The estimator of the flow.
        smoothing_frames: The radius of the smoothing window, at least 1.
        pixel_aspect_ratio: The displayed width of a pixel divided by its height.

    Yields:
        For each frame, the float64 [2, 3] matrix that maps (x, y, 1) of an output pixel to its position in the input.
    """
    remaining_frames = iter(frames)
    first_frame = next(remaining_frames, None)
    if first_frame is None:
        return
    height, width = first_frame.shape[:2]
    pixel_size = np.array([pixel_aspect_ratio, 1])
    size = pixel_size * (width, height)
    center = (np.array([width, height]) - 1) / 2

    def iterate_downscaled_frames() -> Iterator[np.ndarray]:
        for index, image in enumerate(itertools.chain([first_frame], remaining_frames)):
            images.check_same_size({"frame 0": first_frame, f"frame {index}": image})
            yield _downscale_image(image, f"frame {index}", size)

    camera_path = _estimate_camera_path(estimator.stream(iterate_downscaled_frames()), size)
    for _, shot in itertools.groupby(camera_path, key=operator.itemgetter(0)):
        for factor, offset in _plan_shot((position for _, position in shot), size, radius=smoothing_frames):
            rotation = np.array([[factor.real, -factor.imag], [factor.imag, factor.real]])
            linear = rotation * pixel_size / pixel_size[:, None]
            translation = center + np.array([offset.real, offset.imag]) / pixel_size - linear @ center
            yield np.column_stack([linear, translation])


def transform_image(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Resamples an image bicubically with a matrix from `compute_stabilizing_transforms`, and keeps its format."""

    def warp_pixels(pixels: np.ndarray, interpolation: int) -> np.ndarray:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(pixels, matrix, image.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)

    if image.dtype in (np.uint8, np.uint16) and not np.ma.isMaskedArray(image):
        return warp_pixels(image, cv2.INTER_CUBIC).reshape(image.shape)
    pixels = inputs.to_float(image)
    value_range = (pixels.min(), pixels.max())
    warped = inputs.restore_format(warp_pixels(pixels, cv2.INTER_CUBIC), image, value_range=value_range)
    if not np.ma.isMaskedArray(image):
        return warped
    masked_fraction = warp_pixels(np.ma.getmaskarray(image).astype(np.float32), cv2.INTER_CUBIC)
    return np.ma.masked_array(warped, np.abs(masked_fraction.reshape(image.shape)) > _MAX_MASKED_FRACTION)


def stabilize_frames(
    frames: PathLike | Iterable[images.ImageLike], smoothing_frames: int = 25, *, estimator: Estimator | None = None
) -> Iterator[np.ndarray]:
    """Removes camera shake and keeps pans. Each shot is stabilized separately, and zoomed so that no border shows.

    Args:
        frames: Anything that `Estimator.stream` accepts.
        smoothing_frames: The radius of the smoothing window. Motion that reverses within about this many frames is
            removed. At most 4 * `smoothing_frames` + 2 frames are held in memory.
        estimator: The result of `tfflow.load`, or None for the pretrained model's default preset.

    Returns:
        An iterator over one frame for each input frame, with its shape and dtype.

    Raises:
        InputError: If `smoothing_frames` is out of range, or a frame cannot be read or differs in size.
    """
    if not isinstance(smoothing_frames, numbers.Integral) or not 1 <= smoothing_frames <= _MAX_SMOOTHING_FRAMES:
        raise InputError(
            f"smoothing_frames: expected an integer from 1 to {_MAX_SMOOTHING_FRAMES:,}, got {smoothing_frames!r}"
        )
    source_images = read_frames(frames) if images.is_path(frames) else frames
    check_image_iterable(source_images)
    leading_frames, trailing_frames = duplicate_iterator(
        inputs.copy_image(image, f"frame {index}") for index, image in enumerate(source_images)
    )
    matrices = compute_stabilizing_transforms(
        leading_frames, estimator or inputs.load_default_estimator(), smoothing_frames=int(smoothing_frames)
    )
    return (transform_image(image, matrix) for matrix, image in zip(matrices, trailing_frames, strict=True))
