"""Readers for the ground truth formats that are specific to one dataset. `tfflow.io` reads the common ones."""

import io
import zipfile
import zlib
from pathlib import Path

import cv2
import numpy as np

from tfflow.core.errors import InputError
from tfflow.io import files, images
from tfflow.io.flow_files import read_array, read_flow, to_flow_and_mask

_KITTI_DISPARITY_SCALE = 256  # stored units per px
_BGR_RED_CHANNEL = 2


def read_kitti_disparity(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads KITTI's left disparity as the flow from the left camera to the right one.

    Returns:
        float32 flow [H, W, 2] in px, and the bool [H, W] mask of its valid pixels.
    """
    encoded_disparity = images.decode_image(path, cv2.IMREAD_UNCHANGED)
    if encoded_disparity.dtype != np.uint16 or encoded_disparity.ndim != 2:
        raise InputError(f"{path}: is not KITTI disparity, which is a 16-bit grayscale PNG")
    dx = encoded_disparity.astype(np.float32) / -_KITTI_DISPARITY_SCALE
    return np.dstack([dx, np.zeros_like(dx)]), encoded_disparity > 0


def read_spring_flow(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads Spring's ground truth, which has twice the image's width and height.

    Returns:
        float32 [H, W, 4, 2], each pixel's four vectors in px of the image, and the bool [H, W] mask of the pixels whose
        four vectors are all valid.
    """
    flow, valid = read_flow(path)
    height, width = flow.shape[:2]
    if height % 2 or width % 2:
        raise InputError(f"{path}: expected twice the image's width and height, got {width}x{height}")
    subpixel_slices = [np.s_[y::2, x::2] for y in (0, 1) for x in (0, 1)]
    subpixel_flow = np.stack([flow[subpixel_slice] for subpixel_slice in subpixel_slices], axis=2)
    all_valid = np.logical_and.reduce([valid[subpixel_slice] for subpixel_slice in subpixel_slices])
    return subpixel_flow, all_valid


def read_tartanair_mask(path: Path) -> np.ndarray:
    """Reads TartanAir's mask from an .npy file, or from the red channel of a flow PNG.

    Returns:
        bool [H, W], True at occluded and out-of-frame pixels and on moving objects.
    """
    if path.suffix == ".npy":
        codes = read_array(path)
    else:
        codes = images.decode_image(path, cv2.IMREAD_UNCHANGED)[..., _BGR_RED_CHANNEL]
    if codes.ndim != 2 or codes.dtype.kind not in "buif":
        raise InputError(f"{path}: expected a mask of shape [H, W], got {codes.dtype} {list(codes.shape)}")
    return np.asarray(codes != 0)


def read_tartanair_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads the forward flow of a TartanAir *_flow.npz file.

    Returns:
        float32 flow [H, W, 2] in px, and the bool [H, W] mask of the pixels that both images show.
    """
    buffer = io.BytesIO(files.read_bytes(path))
    try:
        with np.lib.npyio.NpzFile(buffer) as archive:
            (flow,) = archive["flow_fwd"]
            (covisible_mask,) = archive["covisible_mask_fwd"]
        return to_flow_and_mask(flow.transpose(1, 2, 0), covisible_mask)
    except ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
        raise InputError(
            f"{path}: expected an intact .npz file with flow_fwd [1, 2, H, W] and covisible_mask_fwd [1, H, W]"
        ) from None
