"""Times and indices of decoded frames, also where the container's timestamps are absent, permuted or have gaps."""

import array
import collections
import heapq
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.format import Flags

from tfflow.io.video.decoding import FrameOrGap
from tfflow.io.video.demuxing import (
    AVI,
    MATROSKA,
    MP4,
    MPEG_TS,
    REORDERING_CODECS,
    PacketOrGap,
    has_complete_index,
    open_packets,
)

_PROGRAM_STREAM = "mpeg"
_DEFAULT_FRAME_RATE = 25
_MAX_TICKS_PER_FRAME = 1.5  # Above this ratio to the guessed frame rate, an AVI header's rate counts ticks.
_MAX_B_FRAMES = 16  # Consecutive ones, in H.264 and HEVC encoders.
_MAX_REORDER_DISTANCE = 32  # In packets, between a frame's positions in decode order and in display order.
_GAP_MARKER_TOLERANCE = 3  # In packets, between a gap in the timestamps and the marker that explains it.
_TIMESTAMP_TOLERANCE_SECONDS = 1.001e-3  # Timestamps are often rounded to milliseconds.
_ONE_FRAME_PER_PACKET_CODECS = ("h264", "hevc", "vp9", "av1", "mjpeg", "ffv1", "prores")  # In MP4 and Matroska.
_FORMATS_WITH_STORED_TIMESTAMPS = (MP4, MATROSKA, MPEG_TS, "flv")  # Other demuxers may generate them by counting.


def get_frame_rate(stream: av.VideoStream) -> float | None:
    """Returns the mean number of frames per second, or None if it is unknown."""
    container_format = stream.container.format
    guessed_rate = stream.guessed_rate
    if container_format.name == "dv" or container_format.flags & Flags.no_timestamps.value:
        rate = guessed_rate or stream.average_rate  # A raw stream's average rate is a demuxer default.
    else:
        rate = stream.average_rate or guessed_rate
    if rate and container_format.name == AVI and guessed_rate and rate > _MAX_TICKS_PER_FRAME * guessed_rate:
        rate = guessed_rate
    return float(rate) if rate else None


def detect_decode_order_timestamps(
    stream: av.VideoStream, packets: Iterator[PacketOrGap]
) -> tuple[bool, Iterator[PacketOrGap]]:
    """Checks whether a stream has B-frames although its timestamps increase in decode order, as in AVI.

    Returns:
        The result, and an iterator that replaces `packets`.
    """
    if stream.codec_context.name not in REORDERING_CODECS or not stream.codec_context.has_b_frames:
        return False, packets
    first_packets = list(itertools.islice(packets, _MAX_B_FRAMES))
    timestamps = [packet.pts for packet in first_packets if packet is not None and packet.pts is not None]
    is_complete = len(timestamps) == len(first_packets)
    return is_complete and timestamps == sorted(timestamps), itertools.chain(first_packets, packets)


def sort_timestamps(frames: Iterator[FrameOrGap]) -> Iterator[FrameOrGap]:
    """Reassigns the timestamps of `frames`, which are in display order, so that they increase."""
    pending_frames: collections.deque[av.VideoFrame] = collections.deque()
    timestamp_heap: list[int] = []

    def release_frames(*, keep_count: int) -> Iterator[av.VideoFrame]:
        while len(pending_frames) > keep_count:
            frame = pending_frames.popleft()
            frame.pts = heapq.heappop(timestamp_heap)
            yield frame

    for frame in frames:
        if frame is None or frame.pts is None:
            yield from release_frames(keep_count=0)
            yield frame
        else:
            pending_frames.append(frame)
            heapq.heappush(timestamp_heap, frame.pts)
            yield from release_frames(keep_count=_MAX_B_FRAMES)
    yield from release_frames(keep_count=0)


class FrameClock:
    """The time since the first frame. Frame durations bridge missing and restarting timestamps.

    Attributes:
        origin_pts: The timestamp of time 0, or None to take it from the next frame.
        seconds: The time of the latest frame.
    """

    def __init__(self, stream: av.VideoStream, *, origin_pts: int | None) -> None:
        self.origin_pts: float | None = origin_pts
        self.seconds = 0.0
        self._end_seconds = 0.0
        self._time_base = float(stream.time_base or 0)
        self._default_duration = 1 / (get_frame_rate(stream) or _DEFAULT_FRAME_RATE)
        self._format = stream.container.format
        self._uses_timestamps = bool(self._time_base)

    def update_time(self, frame: av.VideoFrame) -> None:
        """Updates `seconds` for the next frame in display order."""
        seconds = self._end_seconds
        if frame.pts is not None and self._uses_timestamps:
            is_backward = self.origin_pts is not None and (frame.pts - self.origin_pts) * self._time_base < self.seconds
            may_restart = frame.key_frame or self._format.flags & Flags.ts_discont.value
            if self.origin_pts is None or (is_backward and may_restart):
                self.origin_pts = frame.pts - seconds / self._time_base
                # A program stream omits most timestamps, and after a restart FFmpeg interpolates them wrongly.
                self._uses_timestamps = not (is_backward and self._format.name == _PROGRAM_STREAM)
            seconds = (frame.pts - self.origin_pts) * self._time_base
        duration = (frame.duration or 0) * self._time_base
        self.seconds = seconds
        self._end_seconds = seconds + (duration or self._default_duration)


class SeekPoint(NamedTuple):
    """A keyframe at which decoding can start."""

    frame_index: int
    pts: int
    origin_pts: int  # The timestamp of the video's first frame.


def find_seek_point(path: Path, *, max_frame_index: int) -> SeekPoint | None:
    """Finds the last keyframe up to `max_frame_index`.

    The packets before it are counted rather than skipped by a seek, because at a variable frame rate a timestamp does
    not determine the index.

    Returns:
        The keyframe, or None if it is the first frame or its index is uncertain.
    """
    if not max_frame_index:
        return None
    timestamps = array.array("q")
    keyframe_timestamps = array.array("q")
    with open_packets(path) as (stream, packets):
        codec_name = stream.codec_context.codec.canonical_name
        if stream.container.format.name not in (MP4, MATROSKA) or codec_name not in _ONE_FRAME_PER_PACKET_CODECS:
            return None
        for packet_index, packet in enumerate(packets):
            if packet is None or packet.pts is None or (packet_index == 0 and not packet.is_keyframe):
                return None
            if not packet.is_discard:
                timestamps.append(packet.pts)
                if packet.is_keyframe:
                    keyframe_timestamps.append(packet.pts)
            if len(timestamps) > max_frame_index + _MAX_REORDER_DISTANCE:
                break
    sorted_timestamps = np.unique(timestamps)
    if not keyframe_timestamps or len(sorted_timestamps) < len(timestamps) or (np.diff(keyframe_timestamps) < 0).any():
        return None
    if timestamps[0] == keyframe_timestamps[0] and sorted_timestamps[0] < keyframe_timestamps[0]:
        return None  # Frames that are displayed before the first keyframe may be undecodable.
    keyframe_indices = sorted_timestamps.searchsorted(keyframe_timestamps)
    frame_index = int(keyframe_indices[keyframe_indices <= max_frame_index].max(initial=0))
    if not frame_index:
        return None
    return SeekPoint(frame_index, pts=int(sorted_timestamps[frame_index]), origin_pts=int(sorted_timestamps[0]))


class FrameTable(NamedTuple):
    """The frames that remain in a corrupt video.

    Attributes:
        timestamps: Int64 [N], increasing, in units of the stream's time base.
        frame_indices: Int64 [N], the index that each frame had in the intact video.
    """

    timestamps: np.ndarray
    frame_indices: np.ndarray

    def get_frame_index(self, pts: int | None) -> int | None:
        """Returns the index of the frame with the timestamp `pts`, or None if there is no such frame."""
        if pts is None:
            return None
        row = np.searchsorted(self.timestamps, pts)
        if row < len(self.timestamps) and self.timestamps[row] == pts:
            return int(self.frame_indices[row])
        return None

    def interpolate_ticks(self, frame_index: int) -> float:
        """Interpolates the time from the table's first frame to `frame_index`, in units of the time base."""
        return float(np.interp(frame_index, self.frame_indices, self.timestamps) - self.timestamps[0])


def _infer_constant_rate_indices(
    timestamps: np.ndarray, gap_positions: list[int], *, tolerance: float
) -> np.ndarray | None:
    """Infers frame indices from timestamps.

    Args:
        timestamps: Int64 [N] in decode order, distinct, with a minimum of 0.
        gap_positions: The positions in `timestamps` near which frames may be missing.
        tolerance: The rounding error of a timestamp, in its own unit.

    Returns:
        Int64 [N], the frame index of each timestamp in sorted order. None if the frame rate is not constant, or if
        frames are missing elsewhere than near `gap_positions`.
    """
    display_order = np.argsort(timestamps)
    timestamps = timestamps[display_order]
    max_distance = np.abs(display_order - np.arange(len(display_order))).max() + _GAP_MARKER_TOLERANCE
    intervals = np.diff(timestamps)
    median_interval = np.sort(intervals)[(len(intervals) - 1) // 2]
    regular_intervals = intervals[np.abs(intervals - median_interval) <= tolerance]
    index_steps = np.rint(intervals / regular_intervals.mean()).astype(np.int64)
    frame_indices = np.concatenate([[0], np.cumsum(index_steps)])
    for position in np.flatnonzero(index_steps > 1):
        if np.abs(np.subtract(gap_positions, position)).min() > max_distance:
            return None
    expected_timestamps = frame_indices * timestamps[-1] / frame_indices[-1]
    if index_steps.min() <= 0 or np.abs(timestamps - expected_timestamps).max() > tolerance:
        return None
    if index_steps.max() * 4 * tolerance > regular_intervals.sum():
        return None  # Over the longest gap, rounding errors could add up to a frame.
    return frame_indices


def _collect_timestamps(
    packets: Iterator[PacketOrGap], *, is_indexed: bool
) -> tuple[array.array[int], list[int]] | None:
    """Collects the timestamps from the first keyframe on, in decode order, and the positions of gaps among them.

    Returns None if the start of the stream is missing, or if the timestamps are corrupt or restart.
    """
    timestamps = array.array("q")
    gap_positions = []
    first_pts = None
    max_pts = -math.inf
    for packet in packets:
        if packet is None:
            if first_pts is None:
                return None
            gap_positions.append(len(timestamps))
        elif packet.pts is not None and (first_pts is not None or packet.is_keyframe):
            if first_pts is None:
                first_pts = packet.pts
            if packet.is_discard or (packet.pts < first_pts and len(timestamps) < 2):
                continue
            if packet.pts < first_pts or (packet.is_keyframe and packet.pts < max_pts and not is_indexed):
                return None
            timestamps.append(packet.pts)
            max_pts = max(max_pts, packet.pts)
    return timestamps, gap_positions


def build_frame_table(path: Path, *, intact_frame_count: int) -> FrameTable | None:
    """Indexes the frames of a video that is corrupt after its first `intact_frame_count` frames.

    Returns:
        The table, or None if the indices are uncertain.
    """
    with open_packets(path) as (stream, packets):
        format_name = stream.container.format.name
        is_indexed = has_complete_index(path, stream)
        collected = _collect_timestamps(packets, is_indexed=is_indexed)
        time_base = float(stream.time_base or 1)
        has_b_frames = stream.codec_context.has_b_frames
    if collected is None:
        return None
    timestamps, gap_positions = collected
    sorted_timestamps = np.unique(timestamps)
    frame_count = len(sorted_timestamps)
    if frame_count < max(len(timestamps), 2):
        return None
    if format_name == AVI and (gap_positions or (has_b_frames and (sorted_timestamps == timestamps).all())):
        return None  # AVI stores no presentation timestamps, and FFmpeg cannot always derive them.
    if is_indexed or (format_name == MATROSKA and not gap_positions):
        return FrameTable(sorted_timestamps, np.arange(frame_count))
    if format_name not in _FORMATS_WITH_STORED_TIMESTAMPS:
        return None
    frame_indices = _infer_constant_rate_indices(
        timestamps - sorted_timestamps[0],
        [*gap_positions, intact_frame_count, frame_count],
        tolerance=_TIMESTAMP_TOLERANCE_SECONDS / time_base,
    )
    return None if frame_indices is None else FrameTable(sorted_timestamps, frame_indices)
