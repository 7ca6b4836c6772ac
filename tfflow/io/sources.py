"""One entry point for every source of frames: stored frame sequences, and live sources such as pipes and URLs."""

import contextlib
import dataclasses
import os
import stat
import urllib.parse
from collections.abc import Generator, Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from tfflow.core.errors import InputError
from tfflow.io.frame_sequence import DEFAULT_FRAME_RATE, FrameSequence, format_frame_index, open_frame_sequence
from tfflow.io.frames import Frame, FrameOrError, to_frame
from tfflow.io.images import is_path
from tfflow.io.limits import DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS
from tfflow.io.paths import PathLike, is_url, redact_url
from tfflow.io.video.audio import AudioSource
from tfflow.io.video.live import Address, LiveReader
from tfflow.io.video.pixels import ColorEncoding

_STANDARD_INPUT = "-"
_STANDARD_INPUT_DESCRIPTOR = 0
_FILE_URL_PREFIX = "file://"


class LiveSource:
    """Standard input, a FIFO or a URL. It is opened when its first frame is read, and can be read only once.

    Attributes:
        name: The source's name in messages, without the parts of a URL that may hold credentials.
        frame_count: 0, which means unknown in a `FrameSequence` too.
    """

    frame_count = 0

    def __init__(self, address: Address, *, name: str, timeout_seconds: float) -> None:
        self.name = name
        self._address = address
        self._reader = LiveReader(address, name=name, timeout_seconds=timeout_seconds)

    @property
    def frame_rate(self) -> float:
        """Frames per second. It is valid once a frame has been read."""
        return self._reader.frame_rate or DEFAULT_FRAME_RATE

    def read_pixel_aspect_ratio(self) -> Fraction:
        """Returns the displayed width of a pixel divided by its height. It is valid once a frame has been read."""
        return self._reader.pixel_aspect_ratio

    def read_color_encoding(self) -> ColorEncoding:
        """Returns the meaning of the frames' RGB values. It is valid once a frame has been read."""
        return self._reader.color_encoding

    @property
    def audio_source(self) -> AudioSource | None:
        """The audio for `write_video`, or None without `enable_audio`. It is valid once a frame has been read."""
        return self._reader.audio_source

    def enable_audio(self) -> None:
        """Makes `read_frames` buffer the audio for `audio_source`. The first frame then takes longer to arrive."""
        self._reader.enable_audio()

    def request_stop(self) -> None:
        """Makes `read_frames` end as if the stream had. A signal handler may call it."""
        self._reader.request_stop()

    def list_paths(self) -> list[Path]:
        """Lists the FIFO, or a name for standard input, which may be redirected from a file. A URL has no path."""
        if isinstance(self._address, str):
            return []
        return [Path(f"/dev/fd/{self._address}") if isinstance(self._address, int) else self._address]

    def get_output_stem(self, index: int) -> str:
        """Returns the file stem for the flow that starts at frame `index`."""
        return format_frame_index(index)

    def read_frames(self, *, mask: np.ndarray | None = None) -> Generator[FrameOrError]:
        """Yields (index, frame) as each frame arrives, and an InputError for each corrupt range.

        The frames are prefetched already. `mask` is bool [H, W], true for valid pixels.
        """
        with contextlib.closing(self._reader.read_frames()) as items:
            for item in items:
                if isinstance(item, InputError):
                    yield item
                    continue
                frame = to_frame(item.pixels, f"frame {item.frame_index} of {self.name}", mask)
                yield item.frame_index, dataclasses.replace(frame, timestamp_seconds=item.timestamp_seconds)


def resolve_file_url(source: PathLike) -> PathLike:
    """Converts a file:// URL to its path, so that it gets the restrictions of a file. Other sources are unchanged."""
    if isinstance(source, str) and source.lower().startswith(_FILE_URL_PREFIX):
        return urllib.parse.unquote(source[len(_FILE_URL_PREFIX) :].removeprefix("localhost"))
    return source


def _is_fifo(path: PathLike) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError, ValueError:
        return False


def find_live_source(source: PathLike, *, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> LiveSource | None:
    """Returns the live source that `source` names, or None if it names a stored frame sequence."""
    if not 0 < timeout_seconds <= MAX_TIMEOUT_SECONDS:
        raise InputError(f"timeout_seconds must be above 0 and at most {MAX_TIMEOUT_SECONDS:,}, got {timeout_seconds}")
    source = resolve_file_url(source)
    if source == _STANDARD_INPUT:
        if os.isatty(_STANDARD_INPUT_DESCRIPTOR):
            raise InputError("standard input: is a terminal; pipe a video into it")
        return LiveSource(_STANDARD_INPUT_DESCRIPTOR, name="standard input", timeout_seconds=timeout_seconds)
    if is_url(source):
        return LiveSource(os.fspath(source), name=redact_url(source), timeout_seconds=timeout_seconds)
    if _is_fifo(source):
        return LiveSource(Path(source), name=os.fspath(source), timeout_seconds=timeout_seconds)
    return None


def open_source(
    source: PathLike, *, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS, requires_pair: bool = True
) -> FrameSequence | LiveSource:
    """Opens a live source with `timeout_seconds`, or a stored `FrameSequence` with `requires_pair`."""
    if live_source := find_live_source(source, timeout_seconds=timeout_seconds):
        return live_source
    return dataclasses.replace(open_frame_sequence(resolve_file_url(source)), requires_pair=requires_pair)


def iterate_intact_frames(items: Iterable[FrameOrError]) -> Iterator[Frame]:
    """Yields the frames of `items`, and raises the error of the first corrupt range."""
    for item in items:
        if isinstance(item, InputError):
            raise item
        _, frame = item
        yield frame


def read_frames(source: PathLike, *, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Iterator[np.ndarray]:
    """Reads the frames of a video or an image sequence one at a time, in constant memory.

    Args:
        source: A video, an animation, a multi-page TIFF, a directory of images or a pattern such as `%04d.png`; or a
            live source: "-" for standard input, a FIFO, or a URL that FFmpeg opens.
        timeout_seconds: The maximum wait for the next frame of a live source.

    Returns:
        An iterator over RGB arrays [H, W, 3] in display orientation: uint8, uint16 or float32, by the source's bit
        depth. The caller owns each array.

    Raises:
        InputError: If the source cannot be read or times out, or on reaching a corrupt part of it.
    """
    if not is_path(source):
        raise InputError(f"source: expected a path or a URL, got {type(source).__name__}")
    items = open_source(source, timeout_seconds=timeout_seconds, requires_pair=False).read_frames()
    return (frame.pixels for frame in iterate_intact_frames(items))
