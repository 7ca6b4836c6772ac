"""Flow files: Middlebury .flo, KITTI .png, .pfm, .npy and Spring's .flo5. Each format preserves invalid pixels."""

import io
import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import numpy.typing as npt

from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.files import read_bytes, write_bytes
from tfflow.io.limits import check_image_size
from tfflow.io.paths import PathLike

FLO_MAGIC = b"PIEH"
FLO_HEADER = struct.Struct("<4sii")  # The magic number, the width and the height.
MAX_VALID_FLOW = 1e9  # In pixels. A larger component marks an invalid vector, as in Middlebury's format.
_FLO_INVALID_VALUE = 1e10

_KITTI_SCALE = 64
_KITTI_OFFSET = 2**15
KITTI_RANGE = (-_KITTI_OFFSET / _KITTI_SCALE, (_KITTI_OFFSET - 1) / _KITTI_SCALE)  # In pixels.

_TARTANAIR_MAX_MASK_CODE = 255
_TARTANAIR_OUT_OF_RANGE_CODE = 200

_PFM_HEADER = re.compile(rb"PF\s+(?P<width>\d{1,9})\s+(?P<height>\d{1,9})\s+(?P<sign>[-+]?)[\d.eE+-]+[ \r]*\n")


def _is_flow_array(array: Any) -> bool:
    """Checks whether a NumPy array or an HDF5 dataset is numeric, nonempty and of shape [H, W, 2]."""
    return bool(array.ndim == 3 and array.shape[2] == 2 and array.size and array.dtype.kind in "uif")


def to_flow_and_mask(flow: npt.ArrayLike, valid: npt.ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Validates a flow field and separates its invalid vectors.

    Args:
        flow: Numeric [H, W, 2], in pixels. A vector is invalid if it is NaN, infinite or above `MAX_VALID_FLOW`.
        valid: Bool [H, W], false for further invalid vectors.

    Returns:
        A float32 copy [H, W, 2] that is zero where invalid, and the bool mask [H, W] of the valid vectors.
    """
    vectors = np.asarray(flow)
    if not _is_flow_array(vectors):
        raise InputError(f"flow must be numbers of shape [H, W, 2], got {vectors.dtype} {list(vectors.shape)}")
    vectors = np.array(vectors, np.float32, order="C")
    valid_mask = (np.abs(vectors[..., 0]) <= MAX_VALID_FLOW) & (np.abs(vectors[..., 1]) <= MAX_VALID_FLOW)
    if valid is not None:
        if np.shape(valid) != valid_mask.shape:
            raise InputError(f"valid must have the flow's shape {list(valid_mask.shape)}, got {list(np.shape(valid))}")
        valid_mask &= np.asarray(valid, bool)
    # Zeroes both components with one integer multiplication, which is much faster than a masked assignment.
    vectors.view(np.uint64)[..., 0] *= valid_mask
    return vectors, valid_mask


def _parse_payload(path: PathLike, payload: bytes, dtype: npt.DTypeLike, shape: tuple[int, int, int]) -> np.ndarray:
    """Views `payload` as an array, and rejects it if its length does not match the header's `shape`."""
    height, width, _ = shape
    if min(shape) < 1 or len(payload) != np.dtype(dtype).itemsize * math.prod(shape):
        raise InputError(
            f"{path}: its header specifies {width}x{height}, which does not fit {len(payload):,} bytes of data"
        )
    return np.frombuffer(payload, dtype).reshape(shape)


def _read_flo(path: PathLike) -> np.ndarray:
    data = read_bytes(path)
    if len(data) < FLO_HEADER.size or not data.startswith(FLO_MAGIC):
        raise InputError(f"{path}: is not a .flo file (no PIEH header)")
    _, width, height = FLO_HEADER.unpack_from(data)
    return _parse_payload(path, data[FLO_HEADER.size :], "<f4", (height, width, 2))


def _read_pfm(path: PathLike) -> np.ndarray:
    data = read_bytes(path)
    header = _PFM_HEADER.match(data)
    if not header:
        raise InputError(f"{path}: is not a three-channel PFM file")
    dtype = "<f4" if header["sign"] == b"-" else ">f4"
    shape = (int(header["height"]), int(header["width"]), 3)
    bottom_up_rows = _parse_payload(path, data[header.end() :], dtype, shape)
    return bottom_up_rows[::-1, :, :2]


def read_array(path: PathLike) -> np.ndarray:
    """Memory-maps a .npy file for reading. Pickled objects are rejected."""
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError, OverflowError:
        raise InputError(f"{path}: is not a complete .npy file of numbers") from None
    return array


def _read_npy(path: PathLike) -> np.ndarray:
    flow = read_array(path)
    if not _is_flow_array(flow):
        raise InputError(f"{path}: expected numbers of shape [H, W, 2], got {flow.dtype} {list(flow.shape)}")
    return flow


def _read_flo5(path: PathLike) -> np.ndarray:
    import h5py

    format_error = InputError(
        f'{path}: is not a complete .flo5 file, which is HDF5 with an embedded dataset "flow" of [H, W, 2] numbers'
    )
    content = read_bytes(path)
    try:
        # Not a file object: if an exception kept h5py's driver for one alive, the process would crash at exit.
        with h5py.File.in_memory(content) as file:
            # Links, external storage and virtual datasets are rejected, because they could read other files.
            is_hard_link = isinstance(file.get("flow", getlink=True), h5py.HardLink)
            dataset = file["flow"] if is_hard_link else None
            if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
                raise format_error
            if not _is_flow_array(dataset):
                raise format_error
            check_image_size(path, width=dataset.shape[1], height=dataset.shape[0])
            flow: np.ndarray = dataset[()]
    except OSError, KeyError, RuntimeError:
        raise format_error from None
    return flow


def _read_png(path: PathLike) -> np.ndarray:
    """Reads KITTI's encoding, whose RGB channels are (u, v, valid), or TartanAir's, with (mask code, v, u)."""
    bgr = images.decode_image(path, cv2.IMREAD_UNCHANGED)
    if bgr.dtype != np.uint16 or bgr.shape[2:] != (3,):
        raise InputError(f"{path}: is not KITTI flow, which is a 16-bit RGB PNG")
    blue = bgr[..., 0]
    red = bgr[..., 2]
    max_blue = blue.max()
    if max_blue > _TARTANAIR_MAX_MASK_CODE >= red.max():
        quantized_flow = bgr[..., :2]
        valid_mask = red != _TARTANAIR_OUT_OF_RANGE_CODE
    elif not max_blue and (bgr % _KITTI_OFFSET).any():
        raise InputError(f"{path}: is not KITTI's flow or TartanAir's: it has vectors, but its blue mask is all zero")
    elif ((blue == 0) | (blue == max_blue)).all():
        quantized_flow = bgr[..., :0:-1]
        valid_mask = blue > 0
    else:
        raise InputError(f"{path}: is not KITTI's flow or TartanAir's: neither its blue nor its red channel is a mask")
    flow = (quantized_flow.astype(np.float32) - _KITTI_OFFSET) / _KITTI_SCALE
    return np.where(valid_mask[..., None], flow, np.float32("nan"))


def _encode_flo(flow: np.ndarray) -> bytes:
    height, width, _ = flow.shape
    payload = np.where(np.isnan(flow), np.float32(_FLO_INVALID_VALUE), flow)
    return FLO_HEADER.pack(FLO_MAGIC, width, height) + payload.astype("<f4").tobytes()


def _encode_pfm(flow: np.ndarray) -> bytes:
    height, width, _ = flow.shape
    payload = np.pad(flow[::-1], ((0, 0), (0, 0), (0, 1)))
    return f"PF\n{width} {height}\n-1.0\n".encode() + payload.astype("<f4").tobytes()


def _encode_npy(flow: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, flow)
    return buffer.getvalue()


def _encode_flo5(flow: np.ndarray) -> bytes:
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.create_dataset("flow", data=flow, compression="gzip", compression_opts=5)
    return buffer.getvalue()


def _encode_kitti(flow: np.ndarray) -> bytes:
    quantized_flow = np.rint(flow.astype(np.float64) * _KITTI_SCALE) + _KITTI_OFFSET
    if ((quantized_flow < 0) | (quantized_flow > np.iinfo(np.uint16).max)).any():
        max_component = np.nanmax(np.abs(flow))
        raise InputError(
            f"KITTI PNG stores -512 to 511.98 px and this flow reaches {max_component:.1f}; write .flo instead"
        )
    valid_mask = ~np.isnan(flow[..., 0])
    channels = np.nan_to_num(np.dstack([quantized_flow, valid_mask]))
    return images.encode_image(channels.astype(np.uint16))


class _FlowFormat(NamedTuple):
    read: Callable[[PathLike], np.ndarray]
    encode: Callable[[np.ndarray], bytes]  # Takes float32 [H, W, 2] that is NaN where invalid.


_FORMATS = {
    ".flo": _FlowFormat(_read_flo, _encode_flo),
    ".png": _FlowFormat(_read_png, _encode_kitti),
    ".pfm": _FlowFormat(_read_pfm, _encode_pfm),
    ".npy": _FlowFormat(_read_npy, _encode_npy),
    ".flo5": _FlowFormat(_read_flo5, _encode_flo5),
}
FLOW_SUFFIXES = tuple(_FORMATS)


def get_flow_suffix(path: PathLike) -> str:
    """Returns the lowercase suffix of `path`, and rejects one that is not in `FLOW_SUFFIXES`."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"{path}: a flow file's name must end in one of {', '.join(_FORMATS)}")
    return suffix


def read_flow(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Reads a flow file.

    Args:
        path: A .flo, .png (KITTI or TartanAir), .pfm, .npy or .flo5 file.

    Returns:
        Float32 flow [H, W, 2] as (u, v) in pixels, zero where invalid, and the bool mask [H, W] of the valid vectors.
    """
    flow_format = _FORMATS[get_flow_suffix(path)]
    return to_flow_and_mask(flow_format.read(path))


def write_flow(path: PathLike, flow: npt.ArrayLike, valid: npt.ArrayLike | None = None) -> None:
    """Writes a flow file atomically.

    Args:
        path: The output file, whose suffix selects the format: .flo, .png (KITTI), .pfm, .npy or .flo5.
        flow: Numeric [H, W, 2] as (u, v) in pixels. NaN and infinite vectors are stored as invalid.
        valid: Bool [H, W], false for further vectors to store as invalid.
    """
    flow_format = _FORMATS[get_flow_suffix(path)]
    vectors, valid_mask = to_flow_and_mask(flow, valid)
    vectors[~valid_mask] = np.nan
    try:
        data = flow_format.encode(vectors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    write_bytes(path, data)
