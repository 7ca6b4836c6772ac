"""Frame sequences: a video, an animation, a multi-page TIFF, a directory of images, or a file name pattern."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfflow.core.errors import InputError
from tfflow.io import files, images, tiff
from tfflow.io.frame_order import sort_frame_paths
from tfflow.io.frames import FrameOrError, to_frame
from tfflow.io.paths import PathLike, to_local_path
from tfflow.io.video import reader
from tfflow.io.video.pixels import SRGB, ColorEncoding

DEFAULT_FRAME_RATE = 24.0
_FINGERPRINT_LENGTH = 16
_PRINTF_INTEGER = re.compile(r"%(\d*)d")


class ImageSource(NamedTuple):
    """An image file, or one page of a multi-page TIFF file."""

    path: Path
    page_index: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.page_index is None else f"page {self.page_index + 1} of {self.path}"

    def read_remaining_pages(self) -> Iterator[np.ndarray]:
        """Reads this image and the later pages of its file, each as grayscale [H, W] or RGB [H, W, 3]."""
        if self.page_index is None:
            return iter([images.read_pixels(self.path)])
        return tiff.read_pages(self.path, start=self.page_index)


def list_image_files(directory: Path) -> list[Path]:
    """Lists the visible files in `directory` that have an image suffix, and rejects a broken link among them."""
    names = files.list_visible_names(directory)
    paths = [directory / name for name in names if Path(name).suffix.lower() in images.FRAME_SUFFIXES]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: is a broken symbolic link")
    return [path for path in paths if path.is_file()]


def list_image_sources(path: Path) -> list[ImageSource]:
    """Lists the pages of a multi-page TIFF file, or the single image of any other file."""
    is_tiff = path.suffix.lower() in tiff.SUFFIXES and tiff.is_tiff(path)
    page_count = tiff.count_pages(path) if is_tiff else 1
    if page_count > 1:
        return [ImageSource(path, page_index) for page_index in range(page_count)]
    return [ImageSource(path)]


def format_frame_index(index: int) -> str:
    """Pads `index` with zeros, so that file names sort in frame order."""
    return f"{index:07d}"


def _hash_metadata(metadata: object) -> str:
    """Hashes the text of `metadata`. Output directories store the result, so it must be stable across releases."""
    return hashlib.sha256(ascii(metadata).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


@dataclasses.dataclass(frozen=True)
class FrameSequence:
    """A video or a list of images, whose frames are read on demand.

    Attributes:
        path: The file, directory or file name pattern.
        image_sources: The images in temporal order. It is empty for a video.
        frame_count: The number of frames. For a video it is the header's estimate, or 0 if there is none.
        frame_rate: Frames per second.
        requires_pair: Whether reading raises an InputError if a video has only one frame.
    """

    path: Path
    image_sources: list[ImageSource]
    frame_count: int
    frame_rate: float
    requires_pair: bool = True

    @property
    def audio_source(self) -> Path | None:
        """The audio for `write_video`, or None for images."""
        return None if self.image_sources else self.path

    def get_output_stem(self, index: int) -> str:
        """Returns the file stem for the flow that starts at frame `index`. Stems sort in frame order."""
        if self.image_sources and self.image_sources[index].path != self.path:
            return f"{format_frame_index(index)}_{self.image_sources[index].path.stem}"
        return format_frame_index(index)

    def read_pixel_aspect_ratio(self) -> Fraction:
        """Returns the displayed width of a pixel divided by its height."""
        return Fraction(1) if self.image_sources else reader.read_pixel_aspect_ratio(self.path)

    def read_color_encoding(self) -> ColorEncoding:
        """Returns the meaning of the frames' RGB values. Images count as sRGB."""
        return SRGB if self.image_sources else reader.read_color_encoding(self.path)

    def list_paths(self) -> list[Path]:
        """Lists the video's file, or the file of each image."""
        return [source.path for source in self.image_sources] or [self.path]

    def _read_file_metadata(self) -> list[tuple[str, int, int]]:
        """Reads the name, size and modification time of the video, or of each image's file."""
        metadata = []
        with files.translate_os_errors(self.path, "read"):
            for path in self.list_paths():
                status = path.stat()
                metadata.append((path.name, status.st_size, status.st_mtime_ns))
        return metadata

    def compute_fingerprint(self) -> str:
        """Computes a hash that changes with the name, size or modification time of any file.

        Releases up to 0.4.0 did not mirror frames. A video whose display matrix mirrors them gets a different hash
        than in those releases, so that a resumed run cannot mix two orientations in one output directory.
        """
        metadata = self._read_file_metadata()
        if not self.image_sources and reader.read_first_orientation(self.path).is_mirrored:
            return _hash_metadata((metadata, "mirrored"))
        return _hash_metadata(metadata)

    def compute_file_fingerprints(self) -> list[str]:
        """Computes a hash of each image's file metadata. The list is empty for a video."""
        if not self.image_sources:
            return []
        return [_hash_metadata(metadata) for metadata in self._read_file_metadata()]

    def read_frames(
        self, start: int = 0, *, mask: np.ndarray | None = None, is_selected: Callable[[int], bool] = lambda _: True
    ) -> Iterator[FrameOrError]:
        """Reads frames one at a time.

        Args:
            start: The index of the first frame.
            mask: Bool [H, W], true for valid pixels.
            is_selected: Returns whether the frame with a given index is needed.

        Returns:
            An iterator over (index, frame), with an InputError for each corrupt range of a video. An unreadable image
            file raises its error instead.
        """
        if self.image_sources:
            return self._read_image_frames(start, mask, is_selected)
        return self._read_video_frames(start, mask, is_selected)

    def _read_image_frames(
        self, start: int, mask: np.ndarray | None, is_selected: Callable[[int], bool]
    ) -> Iterator[FrameOrError]:
        all_indices = range(start, len(self.image_sources))
        for _, file_indices in itertools.groupby(all_indices, key=lambda index: self.image_sources[index].path):
            indices = list(itertools.dropwhile(lambda index: not is_selected(index), file_indices))
            if not indices:
                continue
            pages = self.image_sources[indices[0]].read_remaining_pages()
            for index, pixels in zip(indices, pages, strict=False):
                if is_selected(index):
                    yield index, to_frame(pixels, str(self.image_sources[index]), mask)

    def _read_video_frames(
        self, start: int, mask: np.ndarray | None, is_selected: Callable[[int], bool]
    ) -> Iterator[FrameOrError]:
        decoded_count = 0
        has_error = False
        for item in reader.read_frames(self.path, start):
            if isinstance(item, InputError):
                has_error = True
                yield item
                continue
            decoded_count += 1
            if is_selected(item.frame_index):
                frame = to_frame(item.pixels, f"frame {item.frame_index} of {self.path}", mask)
                yield item.frame_index, dataclasses.replace(frame, timestamp_seconds=item.timestamp_seconds)
        if self.requires_pair and start == 0 and decoded_count < 2 and not has_error:
            raise InputError(f"{self.path}: flow needs two frames, and this video has {decoded_count}")


def _list_pattern_matches(pattern: Path) -> list[Path]:
    """Lists the image files whose names a pattern such as `%04d.png` can produce, ignoring case."""
    prefix, width, suffix = _PRINTF_INTEGER.split(pattern.name, maxsplit=1)
    name_pattern = re.compile(f"{re.escape(prefix)}( *[0-9]+){re.escape(suffix)}", re.IGNORECASE)
    paths = []
    for path in list_image_files(pattern.parent):
        match = name_pattern.fullmatch(path.name)
        if match and match[1] == format(int(match[1]), f"{width}d"):
            paths.append(path)
    return paths


def _open_image_files(path: Path, image_paths: list[Path], *, source_type: str) -> FrameSequence:
    sources = []
    for image_path in sort_frame_paths(image_paths):
        sources.extend(list_image_sources(image_path))
    if len(sources) < 2:
        raise InputError(f"{path}: flow needs two frames, and this {source_type} has {len(sources)} image(s)")
    return FrameSequence(path, sources, frame_count=len(sources), frame_rate=DEFAULT_FRAME_RATE)


def _open_video_file(path: Path) -> FrameSequence:
    header = reader.read_header(path)
    frame_rate = header.frame_rate or DEFAULT_FRAME_RATE
    return FrameSequence(path, image_sources=[], frame_count=header.frame_count, frame_rate=frame_rate)


def open_frame_sequence(source: PathLike) -> FrameSequence:
    """Opens a video, an animation, a multi-page TIFF, a directory of images, or a pattern such as `%04d.png`."""
    path = to_local_path(source)
    if path.is_dir():
        return _open_image_files(path, list_image_files(path), source_type="directory")
    if _PRINTF_INTEGER.search(path.name) and not path.exists():
        return _open_image_files(path, _list_pattern_matches(path), source_type="pattern")
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not path.is_file():
        raise InputError(f"{path}: is a pipe or a device, not a stored video; save the video to a file")
    if path.suffix.lower() not in images.FRAME_SUFFIXES:
        return _open_video_file(path)
    if tiff.is_tiff(path):
        sources = list_image_sources(path)
        if len(sources) > 1:
            return FrameSequence(path, sources, frame_count=len(sources), frame_rate=DEFAULT_FRAME_RATE)
    elif images.is_animation(path):
        return _open_video_file(path)
    else:
        images.read_pixels(path)  # Reports a corrupt or oversized animation, which `is_animation` cannot inspect.
    raise InputError(f"{path}: is a single image; specify two images, a video, or a directory of frames")
