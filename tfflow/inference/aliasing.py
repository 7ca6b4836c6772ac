"""Detects flow that a repeating pattern makes ambiguous.

A warm start keeps whichever period it begins in, so an error of one period would last for the rest of the sequence.
"""

import itertools

import cv2
import numpy as np

_PROBE_ROW_COUNT = 4
_PROBE_COLUMN_COUNT = 6
_PATCH_RADIUS = 8  # px
_MIN_DISPLACEMENT = 2.0  # px; a shorter vector has no alias at a period that the model resolves
_MAX_SEARCH_RADIUS = 24  # px; a probe with a longer vector is downsampled to fit
_MIN_CORRELATION = 0.8  # from which a patch counts as matched
_ALIAS_TOLERANCE = 0.03  # correlation by which an alias may fall short of the match
_MIN_VALLEY_DEPTH = 0.4  # of the correlation between the two; along an edge or in a flat area there is no valley
_MIN_ALIASED_PROBES = 2


def _sample_patch(image: np.ndarray, center: np.ndarray, *, radius: int, stride: int) -> np.ndarray:
    """Crops the float32 green patch [2 radius + 1, 2 radius + 1] around `center` (x, y), pooled by `stride`."""
    side = 2 * radius + 1
    left, top = center - radius * stride - stride // 2
    crop_size = side * stride
    green_crop = image[max(top, 0) : top + crop_size, max(left, 0) : left + crop_size, 1]
    patch: np.ndarray = green_crop.astype(np.float32)
    if patch.shape != (crop_size, crop_size):
        top_pad = max(-top, 0)
        left_pad = max(-left, 0)
        bottom_pad = crop_size - patch.shape[0] - top_pad
        right_pad = crop_size - patch.shape[1] - left_pad
        patch = cv2.copyMakeBorder(patch, top_pad, bottom_pad, left_pad, right_pad, cv2.BORDER_REPLICATE)
    return cv2.resize(patch, (side, side), interpolation=cv2.INTER_AREA)


def _has_shorter_alias(image1: np.ndarray, image2: np.ndarray, center: np.ndarray, vector: np.ndarray) -> bool:
    """Tests whether the patch at `center` matches as well at a separate peak that is nearer than `vector`."""
    length = float(np.hypot(*vector))
    if not _MIN_DISPLACEMENT < length < max(image1.shape):
        return False
    stride = int(np.ceil(length / _MAX_SEARCH_RADIUS))
    radius = int(length / stride) + 2
    template = _sample_patch(image1, center, radius=_PATCH_RADIUS, stride=stride)
    window = _sample_patch(image2, center, radius=radius + _PATCH_RADIUS, stride=stride)
    if not np.ptp(template):
        return False
    mean = template.mean()  # removed, since the correlation is accumulated in float32
    correlation = cv2.matchTemplate(window - mean, template - mean, cv2.TM_CCOEFF_NORMED)

    # The match is the best position next to `vector`, so that the vector's own error does not count as a valley.
    top, left = np.rint(vector[::-1] / stride).astype(int) + radius - 1
    _, match_score, _, (match_dx, match_dy) = cv2.minMaxLoc(correlation[top : top + 3, left : left + 3])
    match = np.array([top + match_dy, left + match_dx])
    offsets = np.arange(-radius, radius + 1)
    is_shorter = np.hypot(offsets[:, None], offsets) < length / stride - 0.5
    is_peak = correlation >= cv2.dilate(correlation, np.ones((3, 3), np.uint8))
    is_alias = is_shorter & is_peak & (correlation > max(match_score - _ALIAS_TOLERANCE, _MIN_CORRELATION))
    if match_score < _MIN_CORRELATION or not is_alias.any():
        return False
    aliases = np.argwhere(is_alias)
    paths = np.rint(np.linspace(match, aliases, 2 * radius)).astype(int)
    return bool(correlation[paths[..., 0], paths[..., 1]].min() < match_score - _MIN_VALLEY_DEPTH)


def _compute_probe_positions(length: int, *, count: int) -> np.ndarray:
    """Computes the centers of `count` equal intervals of an axis of `length` px."""
    return ((np.arange(count) + 0.5) * length / count).astype(int)


def is_flow_aliased(image1: np.ndarray, image2: np.ndarray, flow: np.ndarray) -> bool:
    """Tests on a grid of patches whether a shorter motion explains part of the pair as well as `flow` does.

    Args:
        image1: RGB [H, W, 3] of uint8, uint16 or float32, in any range.
        image2: The next frame, with the same shape and range.
        flow: Float32 [H, W, 2] from `image1` to `image2`, in px.

    Returns:
        True if at least two patches have a shorter alias.
    """
    rows = _compute_probe_positions(flow.shape[0], count=_PROBE_ROW_COUNT)
    columns = _compute_probe_positions(flow.shape[1], count=_PROBE_COLUMN_COUNT)
    aliased_count = 0
    for y, x in itertools.product(rows, columns):
        if _has_shorter_alias(image1, image2, np.array([x, y]), flow[y, x]):
            aliased_count += 1
        if aliased_count == _MIN_ALIASED_PROBES:
            return True
    return False
