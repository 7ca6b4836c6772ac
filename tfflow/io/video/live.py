"""Reading of a video from a pipe or a URL, which can be read only once and may never end."""

import collections
import contextlib
import errno
import io
import itertools
import os
import queue
import select
import threading
import time
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from tfflow.core.errors import InputError
from tfflow.io.files import translate_os_errors
from tfflow.io.limits import check_image_size
from tfflow.io.video.audio import AudioSource, convert_to_seconds
from tfflow.io.video.decoding import FrameOrGap, decode_intact_frames
from tfflow.io.video.demuxing import PacketOrGap, demux_live_stream, find_video_stream
from tfflow.io.video.log import capture_ffmpeg_log
from tfflow.io.video.pixels import (
    SRGB,
    Orientation,
    convert_to_rgb,
    get_color_encoding,
    get_orientation,
    get_pixel_aspect_ratio,
)
from tfflow.io.video.reader import PERSISTENT_ORIENTATION_CODECS, DecodedFrame, format_position
from tfflow.io.video.timestamps import FrameClock, get_frame_rate

type Address = int | Path | str  # A file descriptor, a FIFO or a URL.

_POLL_SECONDS = 0.1
_QUEUE_SIZE = 2
_MAX_FRAME_RATE = 1000  # From here on, the value is the clock rate, which FFmpeg reports if it knows no frame rate.
# By default, FFmpeg analyzes up to 5 seconds of a stream before it returns the first packet.
_LOW_LATENCY_OPTIONS = {"fpsprobesize": "0", "analyzeduration": "100000"}
_PIPE_OPTIONS = {"protocol_whitelist": "none"}  # A piped playlist must not open files or URLs.
_URL_OPTIONS = {"protocol_blacklist": "file,pipe,fd"}  # A remote playlist must not open local files.
_OPTIONS_BY_SCHEME = {
    "rtsp": {"rtsp_flags": "prefer_tcp"},  # UDP would lose packets whenever the reader falls behind.
    # The buffer, in TS packets, must last while the model is traced.
    "udp": {"fifo_size": str(2**26 // 188), "overrun_nonfatal": "1"},
}


class _Pipe(io.FileIO):
    """A pipe whose reads return end-of-file once `stop_event` is set, instead of blocking."""

    def __init__(self, address: int | Path, stop_event: threading.Event) -> None:
        if isinstance(address, int):
            super().__init__(address, closefd=False)
        else:  # Without O_NONBLOCK, opening a FIFO blocks until it has a writer.
            super().__init__(os.open(address, os.O_RDONLY | os.O_NONBLOCK))
        self.name = "pipe"  # PyAV requires a string.
        self._stop_event = stop_event

    def read(self, size: int | None = -1, /) -> bytes:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        while not self._stop_event.is_set():
            if poller.poll(_POLL_SECONDS * 1000):
                return super().read(size)
        return b""


class LiveReader:
    """Reads a live video once. A background thread decodes it, so that the caller's waits can always be interrupted.

    Attributes:
        frame_rate: Frames per second, or None if it is unknown. It is set before the first frame is returned.
        pixel_aspect_ratio: The displayed width of a pixel divided by its height. It is set at the same time.
        color_encoding: The meaning of the RGB values. It is set at the same time.
        audio_source: The audio, after `enable_audio`. It is set at the same time.
    """

    def __init__(self, address: Address, *, name: str, timeout_seconds: float) -> None:
        """Initializes the reader without opening `address`. Messages show only `name`."""
        self.frame_rate: float | None = None
        self.pixel_aspect_ratio = Fraction(1)
        self.color_encoding = SRGB
        self.audio_source: AudioSource | None = None
        self._audio_packets: collections.deque[av.Packet[av.AudioStream]] | None = None
        self._is_stop_requested = False
        self._address = address
        self._name = name
        self._timeout_seconds = timeout_seconds
        self._stop_event = threading.Event()
        self._failure: Exception | None = None

    def enable_audio(self) -> None:
        """Makes `read_frames` buffer the audio packets until they are taken from `audio_source`."""
        self._audio_packets = collections.deque()

    def request_stop(self) -> None:
        """Makes `read_frames` end as if the stream had. It takes no lock, so a signal handler may call it."""
        self._is_stop_requested = True

    def _make_timeout_error(self) -> InputError:
        return InputError(f"{self._name}: timed out, because no frame arrived for {self._timeout_seconds:g} s")

    def _translate_error(self, error: av.FFmpegError) -> InputError:
        """Describes `error` without its text, which quotes the URL."""
        if isinstance(error, av.error.ExitError):
            return self._make_timeout_error()
        if isinstance(error, av.error.InvalidDataError | av.error.EOFError):
            return InputError(f"{self._name}: is empty, is not a video, or is in a format that cannot be streamed")
        return InputError(f"{self._name}: cannot be read: {error.strerror}")

    @contextlib.contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        # The first audio packet, which has the format, may follow the first frame by longer than the short analysis.
        probe_options = _LOW_LATENCY_OPTIONS if self._audio_packets is None else {}
        with contextlib.ExitStack() as stack:
            with capture_ffmpeg_log():
                if isinstance(self._address, str):
                    scheme, _, _ = self._address.partition(":")
                    options = probe_options | _URL_OPTIONS | _OPTIONS_BY_SCHEME.get(scheme, {})
                    container = av.open(self._address, container_options=options, timeout=self._timeout_seconds)
                else:
                    with translate_os_errors(self._name, "read"):
                        pipe = stack.enter_context(_Pipe(self._address, self._stop_event))
                    container = av.open(pipe, "r", container_options=probe_options | _PIPE_OPTIONS)
            if self._audio_packets is None:  # Otherwise `audio_source` outlives this thread, and owns the container.
                stack.enter_context(container)
            yield container

    def _read_packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[PacketOrGap]:
        """Yields packets until a read fails. The error is deferred, so that the decoder outputs its last frames."""
        try:
            yield from demux_live_stream(
                container, stream, stop_event=self._stop_event, audio_packets=self._audio_packets
            )
        except av.FFmpegError as error:
            # HTTP and RTMP report EIO when the server closes a stream of unknown size, which is its normal end.
            if error.errno != errno.EIO or container.size:
                self._failure = self._translate_error(error)

    def _open_audio_source(
        self, container: InputContainer, stream: av.VideoStream, frames: Iterator[FrameOrGap]
    ) -> Iterator[FrameOrGap]:
        """Sets `audio_source` if audio is enabled, and returns an iterator that replaces `frames`."""
        packets = self._audio_packets
        if packets is None:
            return frames
        # Over RTSP, the first frame has no timestamp, so the clock needs the second one.
        first_frames = list(itertools.islice(itertools.dropwhile(lambda frame: frame is None, frames), 2))
        clock = FrameClock(stream, origin_pts=None)
        for frame in filter(None, first_frames):
            clock.update_time(frame)
        self.audio_source = AudioSource(
            name=self._name,
            streams=container.streams.audio,
            origin_seconds=convert_to_seconds(round(clock.origin_pts or 0), stream),
            read_packet_fn=lambda: packets.popleft() if packets else None,
        )
        return itertools.chain(first_frames, frames)

    def _decode_frames(self, container: InputContainer) -> Iterator[DecodedFrame | InputError]:
        stream = find_video_stream(container)
        if stream is None or stream.codec_context is None:
            raise InputError(f"{self._name}: has no video stream that FFmpeg can decode")
        decoder = stream.codec_context
        check_image_size(self._name, width=decoder.width, height=decoder.height)
        frame_rate = get_frame_rate(stream)
        self.frame_rate = frame_rate if frame_rate and frame_rate < _MAX_FRAME_RATE else None
        aspect_ratio = get_pixel_aspect_ratio(stream)
        reformatter = VideoReformatter()
        clock = FrameClock(stream, origin_pts=None)
        orientation = Orientation()
        next_index = 0
        interval_seconds = 0.0  # Between the last two consecutive frames.
        follows_gap = False
        frames = decode_intact_frames(decoder, self._read_packets(container, stream), delay_output=False)
        for frame in self._open_audio_source(container, stream, frames):
            if frame is None:
                if next_index and not follows_gap:  # A reader that joins a running stream starts within a frame.
                    follows_gap = True
                    yield InputError(f"{self._name}: is truncated or corrupt {format_position(next_index, clock)}")
                continue
            self.color_encoding = get_color_encoding(decoder)
            previous_seconds = clock.seconds
            clock.update_time(frame)
            elapsed_seconds = clock.seconds - previous_seconds
            if follows_gap:
                lost_count = round(elapsed_seconds / interval_seconds) - 1 if interval_seconds else 0
                next_index += max(lost_count, 1)
                follows_gap = False
            else:
                interval_seconds = elapsed_seconds
            is_persistent = decoder.name in PERSISTENT_ORIENTATION_CODECS
            orientation = get_orientation(frame, default=orientation if is_persistent else Orientation())
            self.pixel_aspect_ratio = 1 / aspect_ratio if orientation.transpose else aspect_ratio
            check_image_size(f"frame {next_index} of {self._name}", width=frame.width, height=frame.height)
            yield DecodedFrame(next_index, convert_to_rgb(frame, reformatter, orientation), clock.seconds)
            next_index += 1
        if not next_index and not self._failure:
            raise InputError(f"{self._name}: has no decodable frame; in a pipe, an MP4 file needs its index first")

    def _enqueue_item[T](self, items: queue.Queue[T], item: T) -> None:
        while not self._stop_event.is_set():
            with contextlib.suppress(queue.Full):
                items.put(item, timeout=_POLL_SECONDS)
                return

    def _fill_queue(self, items: queue.Queue[DecodedFrame | InputError | None]) -> None:
        """Enqueues each frame and then None. An error that ends the stream is left in `_failure`."""
        try:
            with self._open_container() as container:
                for item in self._decode_frames(container):
                    self._enqueue_item(items, item)
        except av.FFmpegError as error:
            self._failure = self._translate_error(error)
        except Exception as error:
            self._failure = error
        self._enqueue_item(items, None)

    def _dequeue_item[T](self, items: queue.Queue[T]) -> T | None:
        deadline = time.monotonic() + self._timeout_seconds
        while not self._is_stop_requested:
            with contextlib.suppress(queue.Empty):
                return items.get(timeout=min(_POLL_SECONDS, self._timeout_seconds))
            if time.monotonic() >= deadline:
                raise self._make_timeout_error()
        return None

    def read_frames(self) -> Generator[DecodedFrame | InputError]:
        """Opens the source, and yields each frame as soon as it is decoded.

        Yields:
            Each intact frame, and an InputError at the start of each corrupt range. Indices count from the first
            decodable frame. They skip a corrupt range by the frames that fit in its duration, and by at least one.

        Raises:
            InputError: If the source cannot be opened, fails, or keeps the caller waiting beyond the timeout.
        """
        items: queue.Queue[DecodedFrame | InputError | None] = queue.Queue(_QUEUE_SIZE)
        # A daemon, because only its timeout ends a blocked network read.
        threading.Thread(target=self._fill_queue, args=(items,), name="tfflow-live-reader", daemon=True).start()
        try:
            while (item := self._dequeue_item(items)) is not None:
                yield item
        finally:
            self._stop_event.set()
        if self._failure:
            raise self._failure
