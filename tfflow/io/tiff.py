"""TIFF files as time series of pages. OpenCV would drop later pages, reject wide dtypes and premultiply alpha."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.lazy import tifffile
from tfflow.io.files import translate_os_errors
from tfflow.io.limits import check_image_size
from tfflow.io.paths import PathLike, to_local_path

type _Axes = list[tuple[str, int]]  # The axis codes of tifffile with their sizes, outermost first.

SUFFIXES = (".tif", ".tiff")

_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_COMPRESSIONS = (6, 7)  # Their decoder converts YCbCr to RGB.
_SAMPLES_PER_COUNTED_PIXEL = 5  # The size limit counts a pixel with more samples as several pixels.

_ORIENTATION_TAG = 274
_MAX_UNTRANSPOSED_ORIENTATION = 4
_FLIP_X_ORIENTATIONS = (2, 3, 6, 7)
_FLIP_Y_ORIENTATIONS = (3, 4, 7, 8)

_TIME_AXES = ("T", "I", "Q")  # I and Q are unlabeled.
_IMAGE_AXES = "YXSCQ"  # Channels within one page are its colors.
_SCANIMAGE_CHANNEL_COUNT = re.compile(r"\.numberOfChannelsSave *= *(\d+)")
_SCANIMAGE_CHANNEL_LIST = re.compile(r"\.channels?Save *= *\[([\d ;,]+)\]")
_SCANIMAGE_SLICE_COUNT = re.compile(r"\.(?:numberOfZSlices|stackNumSlices|hStackManager\.numSlices) *= *(\d+)")


def is_tiff(path: PathLike) -> bool:
    """Checks whether a file starts with the magic number of TIFF or BigTIFF."""
    with translate_os_errors(path, "read"), to_local_path(path).open("rb") as file:
        return file.read(4) in _MAGIC_NUMBERS


@contextlib.contextmanager
def _open_tiff(path: PathLike) -> Iterator[tifffile.TiffFile]:
    try:
        # For ScanImage files tifffile would extrapolate page offsets from the file size, and miss the last page.
        with tifffile.TiffFile(path, is_scanimage=False) as file:
            file.is_scanimage = file.pages.first.is_scanimage  # type: ignore[attr-defined]
            yield file
    except InputError:
        raise
    except Exception:  # Each codec has its own exception types.
        raise InputError(f"{path}: is not an image, or is truncated or corrupt") from None


def _get_scanimage_axes(page: Any, axes: _Axes) -> _Axes:
    """Corrects `axes` from the acquisition settings, which tifffile reads only in part."""
    settings = f"{page.software}\n{page.description}"
    channel_count = dict(axes).get("C", 1)
    slice_count = dict(axes).get("Z", 1)
    if match := _SCANIMAGE_CHANNEL_COUNT.search(settings):
        channel_count = int(match[1])
    elif match := _SCANIMAGE_CHANNEL_LIST.search(settings):
        channel_count = len(re.findall(r"\d+", match[1]))
    if "hStackManager.enable = false" in settings:
        slice_count = 1
    elif match := _SCANIMAGE_SLICE_COUNT.search(settings):
        slice_count = int(match[1])
    frame_count = math.prod(size for _, size in axes) // max(slice_count * channel_count, 1)
    sizes = {"Z": slice_count, "T": frame_count, "C": channel_count}
    return [(code, size) for code, size in sizes.items() if size > 1]


def _split_axes(series: Any) -> tuple[_Axes, _Axes]:
    """Returns the axes that run across pages and those within a page, without axes of size 1."""
    outer_axes = [(code, size) for code, size in zip(series.axes.upper(), series.shape, strict=True) if size > 1]
    inner_axes: _Axes = []
    while outer_axes and math.prod(size for _, size in inner_axes) < series.keyframe.size:
        inner_axes.insert(0, outer_axes.pop())
    if series.kind == "scanimage":
        return _get_scanimage_axes(series.keyframe, outer_axes), inner_axes
    # ImageJ labels the images of every plain stack as slices, so there the label does not mean depth.
    is_plain_stack = series.kind == "imagej" and not {"hyperstack", "spacing"} & series.parent.imagej_metadata.keys()
    if is_plain_stack and [code for code, _ in outer_axes] == ["Z"]:
        return [("I", outer_axes[0][1])], inner_axes
    return outer_axes, inner_axes


def _format_axes(axes: _Axes) -> str:
    names = tifffile.TIFF.AXES_NAMES | {"P": "position or phase", "R": "position", "Q": "unlabeled", "I": "unlabeled"}
    codes = "".join(code for code, _ in axes)
    sizes = ", ".join(f"{names.get(code, code)}={size}" for code, size in axes)
    return f"{codes} ({sizes})"


def _is_full_resolution_image(page: Any) -> bool:
    return not page.is_reduced and not page.is_mask


def _select_time_series(path: PathLike, file: Any, pages: list[Any]) -> list[Any]:
    """Orders the pages of a TIFF file by time.

    Args:
        path: The file's name in error messages.
        file: The open `tifffile.TiffFile`.
        pages: Its full-resolution pages, in file order.

    Returns:
        The pages in time order.

    Raises:
        InputError: If the file has several series, or an axis other than time, such as channels or slices.
    """
    if all(page.keyframe.description.startswith(f'{{"shape": {list(page.shape)}}}') for page in pages):
        return pages  # The file was written page by page, and tifffile takes quadratic time to make each a series.
    all_series = [series for series in file.series if _is_full_resolution_image(series.keyframe)]
    for series in all_series:
        outer_axes, inner_axes = _split_axes(series)
        is_time_series = not outer_axes or (len(outer_axes) == 1 and outer_axes[0][0] in _TIME_AXES)
        if not is_time_series or any(code not in _IMAGE_AXES for code, _ in inner_axes):
            raise InputError(
                f"{path}: has axes {_format_axes(outer_axes + inner_axes)}; "
                "save one channel, slice and position as axes TYX, with one page for each time point"
            )
        # Generic series only group pages by their encoding, and tifffile starts a shaped series at each write.
        is_page_group = series.kind == "generic" or (series.kind == "shaped" and not outer_axes)
        if len(all_series) > 1 and not is_page_group:
            raise InputError(
                f"{path}: has {len(all_series)} series, such as stage positions, with axes "
                f"{_format_axes(outer_axes + inner_axes)}; save each series in its own file"
            )
    if all_series and all_series[0].kind == "ome":  # OME metadata may map time points to pages in any order.
        return [page for page in all_series[0] if page is not None and page.parent is file] or pages
    return pages


def _count_contiguous_frames(file: tifffile.TiffFile) -> int:
    """Counts the frames of a stack that lists only its first page, as ImageJ's do above 4 GB. Returns 0 otherwise."""
    series = file.series[0] if len(file.pages) == 1 else None
    if not series or not series.is_truncated:
        return 0
    return series.size // math.prod(series.keyframe.shape)


def _list_frame_pages(path: PathLike, file: Any) -> list[Any]:
    """Lists the full-resolution pages in time order, and rejects a file that is not one complete time series."""
    pages = [page for page in file.pages if _is_full_resolution_image(page.keyframe)]
    file.filehandle.seek(file.pages.next_page_offset)
    null_offset = bytes(file.tiff.offsetsize)
    if not pages or file.filehandle.read(len(null_offset)) != null_offset:
        raise InputError(f"{path}: is truncated or corrupt after page {len(pages)}")
    has_unlisted_frames = file.is_imagej and len(pages) == 1 and file.imagej_metadata.get("images", 1) > 1
    if has_unlisted_frames and not _count_contiguous_frames(file):
        trailing_byte_count = file.filehandle.size - pages[0].dataoffsets[0] - pages[0].nbytes
        # With fewer trailing bytes, this is a single image that kept the description of its stack.
        if trailing_byte_count >= pages[0].nbytes:
            raise InputError(f"{path}: is truncated")
    return _select_time_series(path, file, pages)


def count_pages(path: PathLike) -> int:
    """Counts the frames of a TIFF file, without thumbnails and masks."""
    with _open_tiff(path) as file:
        return max(len(_list_frame_pages(path, file)), _count_contiguous_frames(file))


def _convert_color_space(path: PathLike, page: Any, samples: np.ndarray) -> np.ndarray:
    """Converts the samples [H, W, S] of a page to grayscale [H, W] or RGB [H, W, 3]."""
    photometric = tifffile.PHOTOMETRIC
    if page.photometric == photometric.MINISBLACK:
        return samples if samples.shape[-1] == 3 else samples[..., 0]
    if page.photometric == photometric.MINISWHITE:
        return -samples[..., 0] if samples.dtype.kind == "f" else ~samples[..., 0]
    if page.photometric == photometric.PALETTE:
        return np.asarray(page.colormap.T[samples[..., 0].astype(np.intp)])
    if page.photometric == photometric.SEPARATED and samples.dtype.kind == "u":
        brightness = ~samples[..., 3:4] / np.iinfo(samples.dtype).max
        return np.asarray(~samples[..., :3] * brightness).astype(samples.dtype)
    is_ycbcr = page.photometric == photometric.YCBCR
    if is_ycbcr and page.compression not in _JPEG_COMPRESSIONS and samples.dtype == np.uint8:
        return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    if is_ycbcr or page.photometric == photometric.RGB:
        return samples[..., :3]
    raise InputError(f"{path}: has {photometric(page.photometric).name} samples; save it as grayscale or RGB")


def _convert_page(path: PathLike, page: Any, samples: np.ndarray) -> np.ndarray:
    """Converts the stored samples of a page to grayscale [H, W] or RGB [H, W, 3] in display orientation."""
    samples = np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else samples[..., None]
    pixels = _convert_color_space(path, page, samples)
    orientation = int(page.tags.valueof(_ORIENTATION_TAG, default=1))
    if orientation > _MAX_UNTRANSPOSED_ORIENTATION:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _FLIP_Y_ORIENTATIONS:
        pixels = pixels[::-1]
    if orientation in _FLIP_X_ORIENTATIONS:
        pixels = pixels[:, ::-1]
    return pixels


def read_pages(path: PathLike, start: int = 0) -> Iterator[np.ndarray]:
    """Reads the frames of a TIFF file one at a time.

    Args:
        path: A local TIFF file.
        start: The index of the first frame.

    Yields:
        Grayscale [H, W] or RGB [H, W, 3] in the file's dtype, in display orientation and without alpha.
    """
    with _open_tiff(path) as file:
        pages = _list_frame_pages(path, file)
        if _count_contiguous_frames(file):
            first_page = pages[0]
            check_image_size(path, width=first_page.imagewidth, height=first_page.imagelength)
            stack = file.series[0].asarray(out="memmap").reshape(-1, *first_page.shape)
            for samples in stack[start:]:
                yield _convert_page(path, first_page, np.array(samples))
            return
        for page in itertools.islice(pages, start, None):
            keyframe = page.keyframe
            plane_count = keyframe.imagedepth * math.ceil(keyframe.samplesperpixel / _SAMPLES_PER_COUNTED_PIXEL)
            check_image_size(path, width=keyframe.imagewidth * plane_count, height=keyframe.imagelength)
            if max(np.add(page.dataoffsets, page.databytecounts)) > file.filehandle.size:
                raise InputError(f"{path}: is truncated")
            yield _convert_page(path, keyframe, page.asarray())
