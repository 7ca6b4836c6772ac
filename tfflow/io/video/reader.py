"""Video reading. A frame that is corrupt, or whose index is uncertain, is never returned."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tfflow.core.errors import InputError
from tfflow.io.limits import check_image_size
from tfflow.io.video.decoding import FrameOrGap, decode_intact_frames
from tfflow.io.video.demuxing import AVI, PacketOrGap, open_packets, open_video
from tfflow.io.video.log import capture_ffmpeg_log
from tfflow.io.video.pixels import (
    ColorEncoding,
    Orientation,
    convert_to_rgb,
    get_color_encoding,
    get_orientation,
    get_pixel_aspect_ratio,
)
from tfflow.io.video.timestamps import (
    FrameClock,
    FrameTable,
    SeekPoint,
    build_frame_table,
    detect_decode_order_timestamps,
    find_seek_point,
    get_frame_rate,
    sort_timestamps,
)

_PREFETCH_BATCH_SIZE = 3
_PREFETCH_BATCH_COUNT = 2
PERSISTENT_ORIENTATION_CODECS = ("h264", "hevc")  # A display matrix on one frame applies until the next matrix.


@dataclasses.dataclass(frozen=True)
class VideoHeader:
    """The metadata of a video.

    Attributes:
        frame_count: The count that the header states or implies, or 0 if it is unknown. It is only for progress bars.
        frame_rate: Frames per second, or None if it is unknown.
    """

    frame_count: int
    frame_rate: float | None


class DecodedFrame(NamedTuple):
    """An intact video frame.

    Attributes:
        frame_index: The index in display order, from 0.
        pixels: RGB [H, W, 3] of uint8, uint16 or float32, in display orientation.
        timestamp_seconds: The time since the first frame.
    """

    frame_index: int
    pixels: np.ndarray
    timestamp_seconds: float


def read_header(path: Path) -> VideoHeader:
    """Reads the frame count and the frame rate of a video file."""
    with open_video(path) as (container, stream, _):
        frame_rate = get_frame_rate(stream)
        frame_count = stream.frames
        if container.format.name == AVI and frame_rate and stream.average_rate:
            frame_count = round(frame_count * frame_rate / float(stream.average_rate))  # The header counts ticks.
        if not frame_count:
            stream_seconds = (stream.duration or 0) * (stream.time_base or 0)
            container_seconds = (container.duration or 0) / av.time_base
            frame_count = round((stream_seconds or container_seconds) * (frame_rate or 0))
        return VideoHeader(max(frame_count, 0), frame_rate)


def read_first_orientation(path: Path) -> Orientation:
    """Reads the display orientation of the first decodable frame. Corruption is left for `read_frames` to report."""
    with (
        open_video(path) as (container, stream, _),
        contextlib.suppress(av.FFmpegError, OSError),
        capture_ffmpeg_log(),
    ):
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            with contextlib.suppress(av.FFmpegError):
                for frame in packet.decode():
                    return get_orientation(frame, default=Orientation())
    return Orientation()


def read_pixel_aspect_ratio(path: Path) -> Fraction:
    """Returns the width of a pixel divided by its height, in the frames that `read_frames` yields."""
    with open_video(path) as (_, stream, _):
        ratio = get_pixel_aspect_ratio(stream)
    if ratio != 1 and read_first_orientation(path).transpose:
        return 1 / ratio
    return ratio


def read_color_encoding(path: Path) -> ColorEncoding:
    """Reads the primaries and the transfer function of the frames that `read_frames` yields."""
    with open_video(path) as (_, stream, _):
        return get_color_encoding(stream.codec_context)


def _prefetch_frames(frames: Iterator[FrameOrGap], executor: ThreadPoolExecutor) -> Iterator[FrameOrGap]:
    """Decodes the next batches on the executor's single thread while the caller converts the current one."""

    def decode_batch() -> list[FrameOrGap]:
        return list(itertools.islice(frames, _PREFETCH_BATCH_SIZE))

    futures = collections.deque(executor.submit(decode_batch) for _ in range(_PREFETCH_BATCH_COUNT))
    while batch := futures.popleft().result():
        futures.append(executor.submit(decode_batch))
        yield from batch


def _decode_stream(
    stream: av.VideoStream, packets: Iterator[PacketOrGap], seek_point: SeekPoint | None
) -> Iterator[FrameOrGap]:
    has_decode_order_timestamps, packets = detect_decode_order_timestamps(stream, packets)
    if seek_point:
        packets = itertools.dropwhile(lambda packet: packet is None or packet.pts != seek_point.pts, packets)
    frames = decode_intact_frames(stream.codec_context, packets)
    return sort_timestamps(frames) if has_decode_order_timestamps else frames


def format_position(next_index: int, clock: FrameClock) -> str:
    """Describes the position before frame `next_index`, for an error message."""
    return f"after frame {next_index - 1} ({clock.seconds:.2f} s)" if next_index else "at its start"


def _format_corrupt_range(indices: range, frame_table: FrameTable, *, time_base: float) -> str:
    first_seconds = frame_table.interpolate_ticks(indices[0]) * time_base
    last_seconds = frame_table.interpolate_ticks(indices[-1]) * time_base
    if len(indices) == 1:
        return f"frame {indices[0]} ({last_seconds:.2f} s) is corrupt"
    return f"frames {indices[0]} to {indices[-1]} ({first_seconds:.2f} s to {last_seconds:.2f} s) are corrupt"


def _build_verified_frame_table(path: Path, *, next_index: int, previous_pts: int | None) -> FrameTable | None:
    """Builds the frame table, and discards it if it disagrees with the count of the frames decoded so far."""
    frame_table = build_frame_table(path, intact_frame_count=next_index)
    if frame_table is not None and next_index and frame_table.get_frame_index(previous_pts) != next_index - 1:
        return None  # Packets and frames do not correspond one to one.
    return frame_table


def _read_frames_from(path: Path, seek_point: SeekPoint | None, *, start: int) -> Generator[DecodedFrame | InputError]:
    """Decodes from `seek_point` or the first frame. Yields nothing if the frame at `seek_point` is not decodable."""
    reformatter = VideoReformatter()
    next_index = seek_point.frame_index if seek_point else 0
    previous_pts = None
    follows_gap = False
    frame_table = None  # Built at the first gap. Until then, frames are counted.
    with open_packets(path) as (stream, packets), ThreadPoolExecutor(max_workers=1) as executor:
        time_base = float(stream.time_base or 0)
        is_orientation_persistent = stream.codec_context.name in PERSISTENT_ORIENTATION_CODECS
        orientation = read_first_orientation(path) if seek_point and is_orientation_persistent else Orientation()
        clock = FrameClock(stream, origin_pts=seek_point.origin_pts if seek_point else None)
        for frame in _prefetch_frames(_decode_stream(stream, packets, seek_point), executor):
            if seek_point and previous_pts is None and (frame is None or frame.pts != seek_point.pts):
                return
            if frame is None:
                follows_gap = True
                continue

            if follows_gap and frame_table is None:
                frame_table = _build_verified_frame_table(path, next_index=next_index, previous_pts=previous_pts)
            if frame_table is not None:
                index = frame_table.get_frame_index(frame.pts)
            else:
                index = None if follows_gap else next_index
            if index is None or index < next_index:
                position = format_position(next_index, clock)
                yield InputError(f"{path}: is corrupt {position}, and the frames after that cannot be indexed")
                return
            if frame_table is not None and index > next_index:
                description = _format_corrupt_range(range(next_index, index), frame_table, time_base=time_base)
                yield InputError(f"{path}: {description}")
            if frame_table is not None and next_index == 0:
                clock.origin_pts = int(frame_table.timestamps[0])

            clock.update_time(frame)
            orientation = get_orientation(frame, default=orientation if is_orientation_persistent else Orientation())
            next_index = index + 1
            previous_pts = frame.pts
            follows_gap = False
            check_image_size(f"frame {index} of {path}", width=frame.width, height=frame.height)
            if index >= start:
                yield DecodedFrame(index, convert_to_rgb(frame, reformatter, orientation), clock.seconds)
        if follows_gap or next_index == 0:
            yield InputError(f"{path}: is truncated or corrupt {format_position(next_index, clock)}")


def read_frames(path: Path, start: int = 0) -> Iterator[DecodedFrame | InputError]:
    """Reads a video one frame at a time.

    Decoding starts at the last keyframe up to `start`, or at the first frame if that keyframe is corrupt or its index
    is uncertain.

    Args:
        path: A local video file.
        start: The index of the first frame to return.

    Yields:
        Each intact frame in display order, and an InputError for each corrupt range of frames.
    """
    seek_point = find_seek_point(path, max_frame_index=start)
    if seek_point:
        with contextlib.closing(_read_frames_from(path, seek_point, start=start)) as items:
            first_item = next(items, None)
            if isinstance(first_item, DecodedFrame):
                yield first_item
                yield from items
                return
    yield from _read_frames_from(path, seek_point=None, start=start)
