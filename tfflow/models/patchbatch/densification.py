"""Filters PatchMatch's matches, and interpolates the remaining ones to dense flow.

The interpolation follows EpicFlow: a local affine fit, weighted by an edge-aware geodesic distance. It uses the flow
model's affine fit, with edge costs from the image gradient instead of learned ones.
"""

import cv2
import numpy as np
import tensorflow as tf

from tfflow.ops import sampling
from tfflow.ops.affine_fit import fit_affine_flow

_MAX_CONSISTENCY_ERROR = 1.0  # px
_MAX_REMOVED_AREA_FRACTION = 0.025  # of the image; the paper's areas would remove every region of a small image

_POOLING_STRIDE = 4  # px; the matches in each block of this size are averaged
_BASE_STEP_COST = 0.15  # of a step to the adjacent block
_EDGE_STEP_COST = 3.0  # added for each image standard deviation of color difference
_WEIGHT_SCALE = 1e15  # prevents float32 underflow of a weight that is propagated across many edges
_RESIDUAL_SCALES = (8.0, 3.0)  # px; each repeats the fit, with less weight on matches whose residual exceeds it


def compute_consistency_mask(forward_flow: tf.Tensor, backward_flow: tf.Tensor) -> np.ndarray:
    """Applies the forward-backward consistency check.

    Args:
        forward_flow: Float32 [H, W, 2], in px.
        backward_flow: Float32 [H, W, 2], in px.

    Returns:
        Bool [H, W], True where the forward vector and the backward vector at its target sum to at most 1 px.
    """
    warped_backward_flow = sampling.warp_backward(backward_flow[None], forward_flow[None])[0]
    errors = tf.norm(forward_flow + warped_backward_flow, axis=-1)
    mask: np.ndarray = (errors <= _MAX_CONSISTENCY_ERROR).numpy()
    return mask


def remove_small_regions(mask: np.ndarray, *, min_area: int) -> np.ndarray:
    """Removes the small 8-connected regions of a mask. The largest region is always kept.

    Args:
        mask: Bool [H, W].
        min_area: The area of the smallest region to keep, in pixels. It is capped at 2.5% of the image.

    Returns:
        Bool [H, W].
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=8)
    areas = statistics[:, cv2.CC_STAT_AREA]
    max_area = areas[1:].max(initial=0)  # label 0 is the background
    is_large = areas >= min(min_area, _MAX_REMOVED_AREA_FRACTION * mask.size, max_area)
    filtered_mask: np.ndarray = mask & is_large[labels.astype(np.intp)]
    return filtered_mask


def _compute_edge_costs(colors: tf.Tensor) -> tf.Tensor:
    """Computes the costs [B, h, w, 2] of a step to the right and of a step down, from `colors` [B, h, w, 3]."""
    neighbor_colors = sampling.gather_neighbors(colors, ((1, 0), (0, 1)))
    return _BASE_STEP_COST + _EDGE_STEP_COST * tf.reduce_mean(tf.abs(neighbor_colors - colors[:, :, :, None]), -1)


@tf.function(input_signature=[tf.TensorSpec([None, None, channels]) for channels in (3, 2, 1)], autograph=False)
def interpolate_matches(image: tf.Tensor, matches: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Interpolates sparse matches to dense flow, without mixing them across image edges.

    Args:
        image: Float32 [H, W, 3], standardized.
        matches: Float32 [H, W, 2], in px.
        mask: Float32 [H, W, 1], 1 where a match is valid and 0 elsewhere.

    Returns:
        Float32 [H, W, 2], in px.
    """
    size = tf.shape(image)[:2]
    stacked = tf.concat([image, matches * mask, mask], -1)[None]
    pooled = tf.nn.avg_pool2d(stacked, ksize=_POOLING_STRIDE, strides=_POOLING_STRIDE, padding="SAME")
    colors, weighted_matches, weights = tf.split(pooled, [3, 2, 1], -1)
    mean_matches = tf.math.divide_no_nan(weighted_matches, weights)
    edge_costs = _compute_edge_costs(colors)
    weights *= _WEIGHT_SCALE
    flow = fit_affine_flow(mean_matches, weights, edge_costs).flow
    for residual_scale in _RESIDUAL_SCALES:
        squared_residuals = tf.reduce_sum(tf.square(flow - mean_matches), -1, keepdims=True) / residual_scale**2
        flow = fit_affine_flow(mean_matches, weights / tf.square(1 + squared_residuals), edge_costs).flow
    return sampling.upsample_bilinear(flow, factor=_POOLING_STRIDE)[0, : size[0], : size[1]]
