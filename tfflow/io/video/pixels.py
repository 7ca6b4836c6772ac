"""Conversion of a decoded frame to an RGB array in its display orientation, at the file's bit depth."""

import struct
from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter

from tfflow.io.video.log import capture_ffmpeg_log

_MAX_SKEW = 0.02  # The tangent of about 1 degree, which is FFmpeg's tolerance.
_FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}  # For `cv2.flip`, by (flip_x, flip_y).
_RGB_INDICES_BY_FORMAT_PREFIX = {
    "gra": [0, 0, 0],
    "ya1": [0, 0, 0],
    "yaf": [0, 0, 0],
    "rgb": [0, 1, 2],
    "bgr": [2, 1, 0],
    "gbr": [2, 0, 1],
}
_SUPPORTED_COLOR_SPACES = (0, 1, 2, 4, 5, 6, 7, 9)  # The values of AVColorSpace that FFmpeg's scaler accepts.
_UNSPECIFIED_CODE_POINTS = (0, 2, 3)  # Two of them are reserved.


class ColorEncoding(NamedTuple):
    """The meaning of RGB values, as the code points of ITU-T H.273. The default is sRGB."""

    primaries: int = ColorPrimaries.BT709
    transfer: int = ColorTrc.IEC61966_2_1


SRGB = ColorEncoding()


def get_color_encoding(decoder: av.VideoCodecContext) -> ColorEncoding:
    """Returns the encoding of a stream, which `convert_to_rgb` keeps. An unspecified part is that of sRGB."""
    return ColorEncoding(
        primaries=SRGB.primaries if decoder.color_primaries in _UNSPECIFIED_CODE_POINTS else decoder.color_primaries,
        transfer=SRGB.transfer if decoder.color_trc in _UNSPECIFIED_CODE_POINTS else decoder.color_trc,
    )


class Orientation(NamedTuple):
    """The operations that display a stored frame, in the order of application."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @property
    def is_mirrored(self) -> bool:
        """Whether the operations amount to a reflection rather than a rotation."""
        return self.transpose ^ self.flip_x ^ self.flip_y


def get_orientation(frame: av.VideoFrame, *, default: Orientation) -> Orientation:
    """Reads a frame's display matrix, which the decoder copies from the container or from the bitstream.

    Args:
        frame: The decoded frame.
        default: The result for a frame without a matrix.

    Returns:
        One of the eight orientations. A rotation that is not a multiple of 90 degrees is ignored.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return default
    a, b, _, c, d = struct.unpack_from("5i", memoryview(matrix))  # (x, y) is displayed at (a x + c y, b x + d y).
    if abs(b) < _MAX_SKEW * abs(a):
        return Orientation(flip_x=a < 0, flip_y=d < 0)
    if abs(a) < _MAX_SKEW * abs(b):
        return Orientation(transpose=True, flip_x=c < 0, flip_y=b < 0)
    return Orientation()


def get_pixel_aspect_ratio(stream: av.VideoStream) -> Fraction:
    """Returns the displayed width of a stored pixel divided by its height."""
    ratio = stream.sample_aspect_ratio
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)


def _apply_orientation(pixels: np.ndarray, orientation: Orientation) -> np.ndarray:
    if orientation.transpose:
        pixels = cv2.transpose(pixels)
    if orientation.flip_x or orientation.flip_y:
        pixels = cv2.flip(pixels, _FLIP_CODES[orientation.flip_x, orientation.flip_y])
    return np.ascontiguousarray(pixels)


def _view_plane(plane: VideoPlane, dtype: np.dtype, *, channel_count: int) -> np.ndarray:
    """Views a plane as [H, W, channel_count]. With a negative line size, the top row is the last one in its buffer."""
    offset = max(-plane.line_size, 0) * (plane.height - 1)
    strides = (plane.line_size, channel_count * dtype.itemsize, dtype.itemsize)
    return np.ndarray((plane.height, plane.width, channel_count), dtype, memoryview(plane), offset, strides)


def _copy_high_bit_depth_planes(frame: av.VideoFrame) -> np.ndarray:
    """Copies grayscale or RGB samples of more than 8 bits to [H, W, 3]. The scaler would round or clip them."""
    pixel_format = frame.format
    is_float = "f16" in pixel_format.name or "f32" in pixel_format.name
    byte_order = ">" if pixel_format.is_big_endian else "<"
    type_code = "f" if is_float else "u"
    item_size = 4 if pixel_format.components[0].bits > 16 else 2
    dtype = np.dtype(f"{byte_order}{type_code}{item_size}")
    channels_per_plane = len(pixel_format.components) // len(frame.planes)
    planes = [_view_plane(plane, dtype, channel_count=channels_per_plane) for plane in frame.planes]
    rgb_indices = _RGB_INDICES_BY_FORMAT_PREFIX[pixel_format.name[:3]]
    return np.dstack(planes)[..., rgb_indices].astype(np.float32 if is_float else np.uint16)


def _reformat_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter, *, rgb_format: str) -> np.ndarray:
    color_space = None if frame.colorspace in _SUPPORTED_COLOR_SPACES else Colorspace.ITU601
    with capture_ffmpeg_log():
        rgb_frame = reformatter.reformat(
            frame, format=rgb_format, src_colorspace=color_space, interpolation="BICUBIC", threads=1
        )
    if rgb_frame is frame:  # No conversion was needed, and the decoder may still predict from this buffer.
        return _view_plane(frame.planes[0], np.dtype(np.uint8), channel_count=3).copy()
    return rgb_frame.to_ndarray()


def convert_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter, orientation: Orientation) -> np.ndarray:
    """Converts a frame to the image that a player displays.

    Args:
        frame: The decoded frame, in any pixel format.
        reformatter: The scaler, which is reused between frames.
        orientation: The frame's display orientation.

    Returns:
        Contiguous RGB [H, W, 3] of uint8, uint16 or float32, depending on the frame's bit depth.
    """
    pixel_format = frame.format
    is_high_bit_depth = pixel_format.components[0].bits > 8 or (pixel_format.is_bayer and "16" in pixel_format.name)
    if is_high_bit_depth and pixel_format.name[:3] in _RGB_INDICES_BY_FORMAT_PREFIX:
        pixels = _copy_high_bit_depth_planes(frame)
    else:
        pixels = _reformat_to_rgb(frame, reformatter, rgb_format="rgb48le" if is_high_bit_depth else "rgb24")
    return _apply_orientation(pixels, orientation)
