"""Scene cut detection on thumbnails of two frames and of their flow.

A pair is a cut if its colors change and nothing indicates a single shot. Bars, captions, logos and hot pixels are
masked, and intensities are normalized by quantiles of the rest, so the dtype and the value range do not matter.
"""

import functools
from collections.abc import Callable

import cv2
import numpy as np

_THUMBNAIL_PIXEL_COUNT = 128 * 96
_MAX_SUPERSAMPLING = 4
_WINDOW_SIZE = (9, 9)
_HISTOGRAM_BIN_COUNT = 6  # for each color channel
_SUBSAMPLING_STEP = 4  # quantiles are estimated from every fourth value

# A cut satisfies all of these limits.
_MAX_MEAN_CONFIDENCE = 0.85  # a cut stays below it, even in a portrait video between black bars
_MIN_CHANGED_FRACTION = 0.1
_MIN_HISTOGRAM_DISTANCE = 0.08  # total variation; noise, rain and water stay below it
_MAX_SATURATED_FRACTION = 0.7  # a flash exceeds it
_MIN_STRUCTURE_RATIO = 0.5  # of the frame difference
_MAX_MATCHED_FRACTION = 0.02  # of the textured pixels
_MAX_LAYOUT_CORRELATION = 0.95
_MAX_CONTENT_ALIGNMENT = 0.25
_MAX_FRAME_ALIGNMENT = 0.4  # overlays included

_STATIC_TOLERANCE = 0.05  # relative to the 90th percentile of the frame difference
_OVERLAY_MIN_CONTRAST = 0.3  # relative to the content's intensity range
_OVERLAY_TOLERANCE = 0.1  # frame difference, relative to the local contrast
_OVERLAY_MIN_EDGE_COUNT = 4  # static edge pixels in a 3x3 window; in fine texture, isolated ones occur by chance
_SATURATION_LEVEL = 0.98
_MIN_TEXTURE_AMPLITUDE = 0.01  # relative to the frame's standard deviation
_MATCH_MIN_CORRELATION = 0.7
_MATCH_MIN_CONFIDENCE = 0.5


def _make_thumbnail(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Averages up to `_MAX_SUPERSAMPLING` squared bilinear samples for each pixel, so the cost is bounded."""
    factor = min(round(image.shape[1] / width), _MAX_SUPERSAMPLING)
    supersampled = cv2.resize(image, (factor * width, factor * height))
    # Averaging integers would round a dark frame to a few levels.
    return cv2.resize(supersampled.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)


def _dilate_mask(mask: np.ndarray, *, size: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((size, size), np.uint8)) > 0


def _convert_to_gray(thumbnails: np.ndarray) -> np.ndarray:
    gray: np.ndarray = thumbnails @ np.full(3, 1 / 3, thumbnails.dtype)
    return gray


def _find_outliers(grays: np.ndarray, low: float, high: float) -> np.ndarray:
    """Marks the pixels that lie, in either frame, further outside `low`..`high` than that range is wide."""
    outliers: np.ndarray = (np.abs(grays - (low + high) / 2) > 1.5 * (high - low)).any(0)
    return outliers


def _find_static_edges(grays: np.ndarray, difference: np.ndarray, intensity_range: float) -> np.ndarray:
    """Marks strong edges that both frames share, such as those of a caption or a logo."""
    kernel = np.ones((3, 3), np.uint8)
    contrast = np.min([cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, kernel) for gray in grays], 0)
    edges = (contrast > _OVERLAY_MIN_CONTRAST * intensity_range) & (difference < _OVERLAY_TOLERANCE * contrast)
    edge_counts = cv2.boxFilter(edges.astype(np.uint8), -1, (3, 3), normalize=False)
    return edge_counts >= _OVERLAY_MIN_EDGE_COUNT


def _compute_histogram_distance(colors: np.ndarray) -> float:
    """Computes the total variation distance between the histograms of two sets of `colors` [2, N, 3] in 0..1."""
    channel_bins = (colors * (_HISTOGRAM_BIN_COUNT - 0.001)).astype(np.int32)  # 1.0 belongs to the last bin
    bin_indices = channel_bins @ np.array([_HISTOGRAM_BIN_COUNT**2, _HISTOGRAM_BIN_COUNT, 1], np.int32)
    counts1 = np.bincount(bin_indices[0], minlength=_HISTOGRAM_BIN_COUNT**3)
    counts2 = np.bincount(bin_indices[1], minlength=_HISTOGRAM_BIN_COUNT**3)
    return float(np.abs(counts1 - counts2).sum() / (2 * colors.shape[1]))


def _compute_structure_ratio(values: np.ndarray, blurred: np.ndarray) -> float:
    """Computes the fraction of the intensity spread left after blurring: near 1 for a scene, near 0 for noise."""
    quantiles = np.quantile([values[::_SUBSAMPLING_STEP], blurred[::_SUBSAMPLING_STEP]], (0.15, 0.85), axis=1)
    spread, blurred_spread = np.ptp(quantiles, axis=0)
    return float(blurred_spread / max(spread, blurred_spread, 1e-4))


def _compute_correlation(values: np.ndarray) -> float:
    """Computes the Pearson correlation of the rows of `values` [2, N], or 0 if either is constant."""
    covariance = np.cov(values, bias=True)
    return float(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + 1e-16))


def _compute_gradient_alignment(grays: np.ndarray) -> np.ndarray:
    """Computes the cosine [h, w] between the frames' gradients, which exposure does not change. It is 0 where flat."""
    directions = []
    for gray in grays:
        smoothed = cv2.GaussianBlur(gray, (0, 0), 1)
        gradient = np.array([cv2.Sobel(smoothed, -1, 1, 0), cv2.Sobel(smoothed, -1, 0, 1)])
        directions.append(gradient / (cv2.magnitude(*gradient) + 1e-3))
    alignment: np.ndarray = (directions[0] * directions[1]).sum(0)
    return alignment


def _extract_detail(gray: np.ndarray) -> np.ndarray:
    """Applies a high-pass filter, and scales the result by the image's standard deviation."""
    detail: np.ndarray = (gray - cv2.blur(gray, (5, 5))) / (gray.std() + 1e-6)
    return detail


def _compute_matched_fraction(grays: np.ndarray, flow: np.ndarray, eligible_mask: np.ndarray) -> float:
    """Computes the fraction of the first frame's textured pixels in `eligible_mask` that correlate along `flow`."""
    y, x = np.indices(eligible_mask.shape, np.float32)
    warped = cv2.remap(grays[1], x + flow[..., 0], y + flow[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    detail1 = _extract_detail(grays[0])
    detail2 = _extract_detail(warped)
    variance1 = cv2.blur(detail1 * detail1, _WINDOW_SIZE)
    variance2 = cv2.blur(detail2 * detail2, _WINDOW_SIZE)
    correlation = cv2.blur(detail1 * detail2, _WINDOW_SIZE) / np.sqrt(np.abs(variance1 * variance2) + 1e-8)
    textured_mask = variance1 > _MIN_TEXTURE_AMPLITUDE**2
    matched_mask = textured_mask & eligible_mask & (correlation > _MATCH_MIN_CORRELATION)
    return float(matched_mask.sum() / max(textured_mask.sum(), 1))


def _is_single_shot(grays: np.ndarray, flow: np.ndarray, confidence: np.ndarray, content_mask: np.ndarray) -> bool:
    """Tests whether a pair whose colors differ still belongs to one shot.

    Args:
        grays: Float32 [2, h, w] in 0..1.
        flow: Float32 [h, w, 2], in thumbnail px.
        confidence: Float32 [h, w].
        content_mask: Bool [h, w], False on and near overlays. At least one pixel is True.

    Returns:
        True for a flash, motion that the flow explains, two frames of noise, or two frames of one view.
    """
    values = np.array([gray[content_mask] for gray in grays])
    if (values > _SATURATION_LEVEL).mean(1).max() > _MAX_SATURATED_FRACTION:
        return True
    eligible_mask = ~_dilate_mask(~content_mask, size=5) & (confidence > _MATCH_MIN_CONFIDENCE)
    if _compute_matched_fraction(grays, flow, eligible_mask) > _MAX_MATCHED_FRACTION:
        return True
    weights = content_mask.astype(np.float32)
    blurred = np.array([cv2.blur(gray * weights, _WINDOW_SIZE)[content_mask] for gray in grays])
    blurred /= cv2.blur(weights, _WINDOW_SIZE)[content_mask]
    # Subtracting the frames cancels illumination that both share, such as vignetting.
    if _compute_structure_ratio(values[0] - values[1], blurred[0] - blurred[1]) < _MIN_STRUCTURE_RATIO:
        return True
    if _compute_correlation(blurred) > _MAX_LAYOUT_CORRELATION:
        return True
    alignment = _compute_gradient_alignment(grays)
    return bool(alignment[content_mask].mean() > _MAX_CONTENT_ALIGNMENT or alignment.mean() > _MAX_FRAME_ALIGNMENT)


def _detect_cut(images: tuple[np.ndarray, np.ndarray], flow: np.ndarray, confidence: np.ndarray) -> bool:
    """Tests two full-size `images` for a cut, given `flow` and `confidence` at the size of the thumbnails."""
    if confidence.mean() > _MAX_MEAN_CONFIDENCE:
        return False
    thumbnails = np.array([_make_thumbnail(image, *confidence.shape) for image in images], np.float64)
    channel_differences = np.abs(thumbnails[0] - thumbnails[1]).transpose(2, 0, 1)
    difference = functools.reduce(np.maximum, channel_differences)
    static_threshold = _STATIC_TOLERANCE * np.quantile(difference[::2, ::2], 0.9)
    static_mask = ~_dilate_mask(difference > static_threshold, size=3)  # such as black bars
    changed_mask = ~_dilate_mask(static_mask, size=3)
    if changed_mask.mean() < _MIN_CHANGED_FRACTION:
        return False

    grays = _convert_to_gray(thumbnails)
    deciles = np.quantile([gray[changed_mask][::_SUBSAMPLING_STEP] for gray in grays], (0.1, 0.9), axis=1)
    outlier_mask = _find_outliers(grays, deciles.min(), deciles.max())
    overlay_mask = outlier_mask | _find_static_edges(grays, difference, np.ptp(deciles))
    content_mask = ~(_dilate_mask(static_mask, size=9) | _dilate_mask(overlay_mask, size=7))
    if not content_mask.any():
        return False

    inlier_mask = (changed_mask & ~outlier_mask).ravel()
    colors = thumbnails.reshape(2, -1, 3).compress(inlier_mask, axis=1)
    low, high = np.quantile(colors[:, ::_SUBSAMPLING_STEP], (0.01, 0.99))
    normalized = ((thumbnails.clip(low, high) - low) / (high - low or 1)).astype(np.float32)
    normalized_colors = normalized.reshape(2, -1, 3).compress(inlier_mask, axis=1)
    if _compute_histogram_distance(normalized_colors) < _MIN_HISTOGRAM_DISTANCE:
        return False
    return not _is_single_shot(_convert_to_gray(normalized), flow, confidence, content_mask)


def prepare_cut_detection(
    image1: np.ndarray, image2: np.ndarray, flow: np.ndarray, confidence: np.ndarray
) -> Callable[[], bool]:
    """Prepares a deferred scene cut test. Later changes to `flow` and `confidence` do not affect it.

    Args:
        image1: RGB [H, W, 3] of any dtype and range.
        image2: The next frame, in the same range.
        flow: Float32 [H, W, 2], in px.
        confidence: Float32 [H, W] in 0..1.

    Returns:
        A function that returns True if the frames show different shots.
    """
    frame_size = np.array(confidence.shape[::-1])
    scale = (_THUMBNAIL_PIXEL_COUNT / frame_size.prod()) ** 0.5
    max_size = np.minimum(frame_size, _THUMBNAIL_PIXEL_COUNT)
    thumbnail_size = np.clip(np.rint(frame_size * scale), 1, max_size).astype(int)
    thumbnail_flow = cv2.resize(flow, thumbnail_size.tolist()) * (thumbnail_size / frame_size).astype(np.float32)
    thumbnail_confidence = cv2.resize(confidence, thumbnail_size.tolist())
    return functools.partial(_detect_cut, (image1, image2), thumbnail_flow, thumbnail_confidence)
