"""Sampling along a flow, and the forward-backward error, on NumPy arrays."""

import cv2
import numpy as np

from tfflow.io.limits import check_remap_size


def warp_backward(values: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Samples `values` bilinearly at p + flow[p], replicating the border.

    Args:
        values: Float32 [H, W] or [H, W, C], on the grid of image 2.
        flow: Float32 [H, W, 2] in px, from image 1 to image 2.

    Returns:
        An array like `values`, on the grid of image 1.
    """
    height, width = flow.shape[:2]
    check_remap_size(width=width, height=height)
    x = flow[..., 0] + np.arange(width, dtype=np.float32)
    y = flow[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def compute_forward_backward_error(flow: np.ndarray, backward_flow: np.ndarray) -> np.ndarray:
    """Computes how far from each pixel it ends to follow `flow` and then `backward_flow`.

    Args:
        flow: Float32 [H, W, 2] in px, from image 1 to image 2.
        backward_flow: Float32 [H, W, 2] in px, from image 2 to image 1.

    Returns:
        Float32 [H, W] in px. It is meaningless where `flow` leaves the image.
    """
    residual = flow + warp_backward(backward_flow, flow)
    error: np.ndarray = np.hypot(residual[..., 0], residual[..., 1])
    return error
