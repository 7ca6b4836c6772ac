"""Frame interpolation.

The flow is splatted to the intermediate time, and both images are sampled along it. Colors are never splatted, so the
result has no holes. Each direction of the flow gives its own prediction, and the predictions are blended.
"""

import collections
import numbers
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from tfflow.applications import inputs
from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.limits import check_remap_size
from tfflow.io.video.writer import TimedFrame

if TYPE_CHECKING:
    from tfflow.inference.estimator import Estimator
    from tfflow.inference.result import Result

# Photometric errors are in gray levels, of which the images' contrast spans 255. Sigmas are in px.
_CONTRAST_LEVELS = 255
_CONTRAST_PERCENTILES = (0.1, 99.9)
_STATISTICS_STRIDE = 8  # in px
_ERROR_SIGMA = 3.0
_ERROR_FLOOR = 2.0  # Noise alone causes about this error.
_SPLAT_ERROR_SCALE = 20.0
_MIN_SPLAT_LOG_WEIGHT = -10.0
_SPLAT_SIGMA = 0.7
_HOLE_WEIGHT = 1e-12  # Of the unsplatted flow, which fills the pixels that receive no vector.
_COVERAGE_SIGMA = 1.0
_MIN_VISIBILITY = 0.01
_OUT_OF_FRAME_VISIBILITY = 1e-3
_SMOOTH_FLOW_SIGMA = 10.0
_SMOOTH_FLOW_WEIGHT = 2.0
_SMOOTH_FLOW_ERROR_SCALE = 10.0
_REFINEMENT_IMAGE_SIGMA = 0.7
_REFINEMENT_WINDOW_SIGMA = 3.0
_REFINEMENT_DAMPING = 20.0  # in squared gray levels per px
_REFINEMENT_ERROR_SCALE = 50.0  # A larger residual indicates an occlusion, and shortens the step.
_STATIC_ERROR_SCALE = 5.0
_SMOOTHING_SIGMA = 2.0
_DISAGREEMENT_SIGMA = 6.0
_DISAGREEMENT_SCALE = 7.0  # The standard deviation of the predictions at which a pixel is half smoothed.


class _Direction(NamedTuple):
    """The flow [H, W, 2] in px from one image to the other, with its photometric error and splat weight [H, W]."""

    flow: np.ndarray
    error: np.ndarray
    splat_weight: np.ndarray


def _blur_array(array: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(array, (0, 0), sigma).reshape(array.shape)


def _sample_image(image: np.ndarray, positions: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.remap(image, positions, None, interpolation, borderMode=cv2.BORDER_REPLICATE).reshape(image.shape)


def _average_channels(image: np.ndarray) -> np.ndarray:
    """Averages the color channels of [H, W, C], without alpha. It is several times faster than `np.mean`."""
    channel_count = image.shape[2]
    color_count = 3 if channel_count >= 3 else 1
    weights = (np.arange(channel_count, dtype=np.float32) < color_count) / np.float32(color_count)
    return cv2.transform(image, weights[None]).reshape(image.shape[:2])


def _compute_error(image1: np.ndarray, image2: np.ndarray) -> np.ndarray:
    return _average_channels(np.abs(image1 - image2))


def _compute_frame_membership(positions: np.ndarray) -> np.ndarray:
    """Returns [H, W], 1 for the `positions` [H, W, 2] in the frame, falling to 0 one pixel outside of it."""
    return cv2.remap(np.ones(positions.shape[:2], np.float32), positions, None, cv2.INTER_LINEAR)


def _splat_nearest(channels: list[np.ndarray], positions: np.ndarray) -> np.ndarray:
    """Sums the values of `channels` [H, W] at the pixels nearest to `positions` [H, W, 2], into [H, W, C]."""
    height, width = positions.shape[:2]
    x, y = np.moveaxis(np.rint(positions).astype(np.int64), -1, 0)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    flat_indices = np.where(is_inside, y * width + x, height * width).ravel()
    sums = [np.bincount(flat_indices, channel.ravel(), minlength=height * width + 1)[:-1] for channel in channels]
    return np.stack(sums, axis=-1, dtype=np.float32).reshape(height, width, -1)


class PairInterpolator:
    """Renders frames between two images of one shape, with the flow `result` between them."""

    def __init__(self, image1: np.ndarray, image2: np.ndarray, result: Result) -> None:
        self._images = (image1, image2)
        self._is_cut = result.cut
        if self._is_cut:
            return
        pixels = np.stack([inputs.to_float(image1), inputs.to_float(image2)])
        self._value_range = (pixels.min(), pixels.max())
        samples = pixels[:, ::_STATISTICS_STRIDE, ::_STATISTICS_STRIDE, :3]
        self._black_level, white_level = np.percentile(samples, _CONTRAST_PERCENTILES, method="nearest")
        contrast = (white_level - self._black_level) or (self._value_range[1] - self._value_range[0]) or 1
        self._level_size = contrast / _CONTRAST_LEVELS
        self._pixels1, self._pixels2 = ((pixels - self._black_level) / self._level_size).astype(np.float32, copy=False)
        self._grayscale1 = _average_channels(self._pixels1)
        self._grayscale2 = _average_channels(self._pixels2)

        height, width = image1.shape[:2]
        check_remap_size(width=width, height=height)
        self._grid = np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
        self._forward = self._prepare_direction(self._pixels1, self._pixels2, result.flow)
        self._backward = self._prepare_direction(self._pixels2, self._pixels1, result.backward)

        # A logo or a border that the flow moves with the scene matches better without any motion. A background that
        # a small object crosses matches no better than with its own flow, so it does not erase the object.
        static_error = _blur_array(_compute_error(self._pixels1, self._pixels2), _ERROR_SIGMA)
        flow_error = _blur_array(np.maximum(self._forward.error, self._backward.error), _ERROR_SIGMA)
        static_gain = np.maximum(flow_error - static_error, 0) / (static_error + _ERROR_FLOOR)
        self._static_weight = static_gain**2 * np.exp(-static_error / _STATIC_ERROR_SCALE)

    def _prepare_direction(self, source: np.ndarray, target: np.ndarray, flow: np.ndarray) -> _Direction:
        """Weights each vector. Where vectors collide, one that matches and moves against the scene is in front."""
        error = cv2.blur(_compute_error(source, _sample_image(target, self._grid + flow)), (3, 3))
        relative_flow = flow - np.median(flow[::_STATISTICS_STRIDE, ::_STATISTICS_STRIDE], axis=(0, 1))
        relative_speed = np.hypot(relative_flow[..., 0], relative_flow[..., 1])
        match_weight = np.exp(np.maximum(-error / _SPLAT_ERROR_SCALE, _MIN_SPLAT_LOG_WEIGHT))
        return _Direction(flow, error, match_weight * (1 + relative_speed))

    def _splat_flow(self, direction: _Direction, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Moves the flow along itself by the fraction `time`. Returns it, and the source image's visibility [H, W]."""
        flow, _, weight = direction
        channels = [weight * flow[..., 0], weight * flow[..., 1], weight, np.ones_like(weight)]
        sums = _splat_nearest(channels, self._grid + time * flow)
        coverage = _blur_array(np.minimum(sums[..., 3], 1), _COVERAGE_SIGMA)
        sums = _blur_array(sums, _SPLAT_SIGMA)
        splatted_flow = (sums[..., :2] + _HOLE_WEIGHT * flow) / (sums[..., 2:3] + _HOLE_WEIGHT)
        return splatted_flow, coverage**2 + _MIN_VISIBILITY  # Squaring suppresses the outline of a vacated region.

    def _refine_flow(self, flow: np.ndarray, time: float) -> np.ndarray:
        """Aligns the two images' samples with one damped Lucas-Kanade step, so that their blend is sharp."""
        samples1 = _sample_image(self._grayscale1, self._grid - time * flow)
        samples2 = _sample_image(self._grayscale2, self._grid + (1 - time) * flow)
        mean = _blur_array((samples1 + samples2) / 2, _REFINEMENT_IMAGE_SIGMA)
        residual = _blur_array(samples2 - samples1, _REFINEMENT_IMAGE_SIGMA)
        gradient_x = cv2.Sobel(mean, -1, 1, 0, scale=1 / 8)
        gradient_y = cv2.Sobel(mean, -1, 0, 1, scale=1 / 8)
        xx = _blur_array(gradient_x * gradient_x, _REFINEMENT_WINDOW_SIGMA) + _REFINEMENT_DAMPING
        yy = _blur_array(gradient_y * gradient_y, _REFINEMENT_WINDOW_SIGMA) + _REFINEMENT_DAMPING
        xy = _blur_array(gradient_x * gradient_y, _REFINEMENT_WINDOW_SIGMA)
        rhs_x = _blur_array(gradient_x * residual, _REFINEMENT_WINDOW_SIGMA)
        rhs_y = _blur_array(gradient_y * residual, _REFINEMENT_WINDOW_SIGMA)
        determinant = np.maximum(xx * yy - xy * xy, _REFINEMENT_DAMPING**2)
        update = np.dstack([(yy * rhs_x - xy * rhs_y) / determinant, (xx * rhs_y - xy * rhs_x) / determinant])
        step_size = 1 / (1 + _blur_array(residual**2, _REFINEMENT_WINDOW_SIGMA) / _REFINEMENT_ERROR_SCALE**2)
        refined_flow: np.ndarray = flow - step_size[..., None] * update
        return refined_flow

    def _predict_frame(
        self, flow: np.ndarray, time: float, visibility1: np.ndarray, visibility2: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Blends the images along the `flow` at `time`. Returns the frame, and the photometric error [H, W]."""
        positions1 = self._grid - time * flow
        positions2 = self._grid + (1 - time) * flow
        samples1 = _sample_image(self._pixels1, positions1, cv2.INTER_CUBIC)
        samples2 = _sample_image(self._pixels2, positions2, cv2.INTER_CUBIC)
        weight1 = (1 - time) * visibility1 * (_compute_frame_membership(positions1) + _OUT_OF_FRAME_VISIBILITY)
        weight2 = time * visibility2 * (_compute_frame_membership(positions2) + _OUT_OF_FRAME_VISIBILITY)
        prediction = samples1 + (weight2 / (weight1 + weight2))[..., None] * (samples2 - samples1)
        return prediction, _blur_array(_compute_error(samples1, samples2), _ERROR_SIGMA)

    def _blend_predictions(self, time: float) -> np.ndarray:
        forward_flow, visibility1 = self._splat_flow(self._forward, time)
        backward_flow, visibility2 = self._splat_flow(self._backward, 1 - time)
        smooth_flow = _blur_array((forward_flow - backward_flow) / 2, _SMOOTH_FLOW_SIGMA)
        candidates = [
            self._predict_frame(self._refine_flow(flow, time), time, visibility1, visibility2)
            for flow in (forward_flow, -backward_flow, smooth_flow)
        ]
        predictions = [prediction for prediction, _ in candidates]
        weights = [1 / (error + _ERROR_FLOOR) for _, error in candidates]
        # The smooth flow would erase a small, fast object, so it counts only where the two directions differ.
        squared_difference = _blur_array(_compute_error(predictions[0], predictions[1]), _ERROR_SIGMA) ** 2
        weights[2] *= _SMOOTH_FLOW_WEIGHT * squared_difference / (squared_difference + _SMOOTH_FLOW_ERROR_SCALE**2)
        predictions.append(self._pixels1 + time * (self._pixels2 - self._pixels1))
        weights.append(self._static_weight * sum(weights))

        normalized_weights = weights / np.sum(weights, axis=0)
        blend: np.ndarray = np.zeros_like(self._pixels1)
        for prediction, weight in zip(predictions, normalized_weights, strict=True):
            blend += prediction * weight[..., None]

        # Where the predictions disagree, their blend has torn edges. Smoothing turns those into motion blur.
        deviations = np.array([_average_channels(prediction - blend) for prediction in predictions])
        standard_deviation = np.sqrt(np.sum(normalized_weights * deviations**2, axis=0))
        disagreement = _blur_array(standard_deviation, _DISAGREEMENT_SIGMA) ** 2
        smoothed_fraction = disagreement / (disagreement + _DISAGREEMENT_SCALE**2)
        blend += smoothed_fraction[..., None] * (_blur_array(blend, _SMOOTHING_SIGMA) - blend)
        return blend

    def render_frame(self, time: float) -> np.ndarray:
        """Renders the frame at `time` in 0..1, with the shape and dtype of the first image."""
        image1, image2 = self._images
        if self._is_cut or time in (0, 1):
            nearest_image: np.ndarray = (image1 if time <= 0.5 else image2).astype(image1.dtype)
            return nearest_image
        pixels = self._blend_predictions(time) * self._level_size + self._black_level
        frame = inputs.restore_format(pixels, image1, value_range=self._value_range)
        if np.ma.isMaskedArray(image1):
            return np.ma.masked_array(frame, np.ma.getmaskarray(image1) | np.ma.getmaskarray(image2))
        return frame


def interpolate_frame(
    image1: images.ImageLike, image2: images.ImageLike, time: float = 0.5, *, estimator: Estimator | None = None
) -> np.ndarray:
    """Interpolates a frame between two images. At a scene cut it is the nearest image, or `image1` at `time` 0.5.

    Args:
        image1: An image file's path, or a grayscale, RGB or RGBA array [H, W] or [H, W, C] of any numeric dtype.
        image2: An image of the same shape and value range.
        time: From 0 for `image1` to 1 for `image2`.
        estimator: The result of `tfflow.load`, or None for the pretrained model's default preset.

    Returns:
        An array with the shape and dtype of `image1`.

    Raises:
        InputError: If `time` is out of range, an image is invalid, or their shapes differ.
    """
    if not isinstance(time, numbers.Real) or not 0 <= float(time) <= 1:
        raise InputError(f"time: expected a number from 0 to 1, got {time!r}")
    pixels1 = inputs.copy_image(image1, "image1")
    pixels2 = inputs.copy_image(image2, "image2")
    if pixels1.shape != pixels2.shape:
        raise InputError(f"shapes differ: image1 is {list(pixels1.shape)}, image2 is {list(pixels2.shape)}")
    result = (estimator or inputs.load_default_estimator())(pixels1, pixels2)
    return PairInterpolator(pixels1, pixels2, result).render_frame(float(time))


def interpolate_video(
    frames: Iterable[TimedFrame], estimator: Estimator, *, factor: int, frame_rate: float
) -> Iterator[TimedFrame]:
    """Yields `factor` evenly spaced frames for each of `frames`, of which the first is the input frame itself.

    The last frame is repeated over 1 / `frame_rate` seconds, so that the duration does not change.
    """
    pending_frames: collections.deque[TimedFrame] = collections.deque()

    def buffer_images() -> Iterator[np.ndarray]:
        for frame in frames:
            pending_frames.append(frame)
            yield frame.image

    times = [step / factor for step in range(factor)]
    for result in estimator.stream(buffer_images()):
        frame1 = pending_frames.popleft()
        frame2 = pending_frames[0]
        interpolator = PairInterpolator(frame1.image, frame2.image, result)
        duration = frame2.timestamp_seconds - frame1.timestamp_seconds
        for time in times:
            yield TimedFrame(interpolator.render_frame(time), frame1.timestamp_seconds + time * duration)
    for image, timestamp_seconds in pending_frames:
        for time in times:
            yield TimedFrame(image, timestamp_seconds + time / frame_rate)
