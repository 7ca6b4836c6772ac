"""A video's packets, with markers for missing or corrupt data, which each container format exposes differently."""

import collections
import contextlib
import io
import itertools
import math
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.logging
from av.container import Flags, InputContainer
from av.stream import Discard, Disposition

from tfflow.core.errors import InputError
from tfflow.io.files import translate_os_errors
from tfflow.io.limits import check_image_size
from tfflow.io.video.log import LogRecords, capture_ffmpeg_log

type PacketOrGap = av.Packet[Any] | None  # None marks missing or corrupt data.

# FFmpeg's names of container formats.
MP4 = "mov,mp4,m4a,3gp,3g2,mj2"
MATROSKA = "matroska,webm"
MPEG_TS = "mpegts"
AVI = "avi"

REORDERING_CODECS = ("h264", "hevc")  # FFmpeg cannot derive their presentation timestamps from decoding timestamps.

_MAX_CONSECUTIVE_FAILURES = 10_000  # The TS demuxer fails after each 64 KiB of invalid data.
_MIN_AUDIO_OVERRUN_SECONDS = 1.0  # Audio that continues this long after the last frame shows that the video ended.
_MAX_DTS_STEP = 1.5  # In packet durations. A larger step leaves time for a missing frame.
_RESYNC_MESSAGES = ("edit unit sync lost", "freeing incomplete packet")  # MXF and WMV do not log these as errors.
_CORRUPTION_MESSAGES = ("Continuity check failed", "Packet corrupt")

_BOX_HEADER_SIZE = 8  # Bytes of an MP4 box's size and type. A 64-bit size follows if the size is 1.
_RIFF_HEADER_SIZE = 8
_MAX_RIFF_SIZE = 2**31  # A larger value is the placeholder of a file that was written to a pipe.
_ZEROED_TAIL_SIZE = 16

# A TS packet starts with a sync byte, and may have 4 bytes before it or 16 after it. Each layout is the distance of the
# last sync byte from the end of the file, and the distance between sync bytes.
_TS_LAYOUTS = ((188, 188), (188, 192), (204, 204))
_TS_MAX_PACKET_SIZE = 204
_TS_SYNC_BYTE = b"\x47"
_TS_PAYLOAD_START_FLAG = 0x4000
_TS_ZEROED_PACKET = bytes(_TS_MAX_PACKET_SIZE)
_TS_FIRST_PROGRAM_TABLE = re.compile(rb"\x47\x40\x00[\x10\x30]")  # A header with PID 0 and continuity counter 0.
_TS_PACKETS_BEFORE_BOUNDARY = 3  # The demuxer and its parser report a counter reset up to this many packets early.
_TS_PACKETS_AFTER_BOUNDARY = 2  # They report it up to this many packets late.
_TS_MAX_GAP_SECONDS = 10  # FFmpeg's threshold for a timestamp discontinuity.
_TS_MAX_READ_BYTES = 2**24


def _has_demuxer_error(records: LogRecords, container: InputContainer) -> bool:
    for level, source, message in records:
        if source == container.format.name and (level <= av.logging.ERROR or message.startswith(_RESYNC_MESSAGES)):
            return True
    return False


class _VideoFile(io.FileIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Returns -1 for an invalid offset from a corrupt file, because PyAV would print an exception."""
        try:
            return super().seek(offset, whence)
        except OSError:
            return -1


def find_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Finds the first video stream that is not cover art."""
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            return stream
    return None


@contextlib.contextmanager
def open_video(path: Path, **options: str) -> Iterator[tuple[InputContainer, av.VideoStream, bool]]:
    """Opens a video file with FFmpeg's container `options`.

    Yields:
        The container, its first video stream that is not cover art, and whether probing logged a demuxer error.
    """
    options["protocol_whitelist"] = "none"  # Prevents a playlist from opening other files or URLs.
    format_error = InputError(f"{path}: is not a video, or is truncated or corrupt")
    with translate_os_errors(path, "read"):
        file = _VideoFile(path)
    with file:
        try:
            with capture_ffmpeg_log() as records:
                container = av.open(file, "r", container_options=options)
        except av.FFmpegError, OSError:
            raise format_error from None
        with container:
            stream = find_video_stream(container)
            if stream is None or stream.codec_context is None or container.format.name == "tty":
                raise format_error
            check_image_size(path, width=stream.codec_context.width, height=stream.codec_context.height)
            yield container, stream, _has_demuxer_error(records, container)


class _Mp4Structure(NamedTuple):
    is_fragmented: bool
    has_broken_box_chain: bool  # In a fragmented file, FFmpeg stops at the break without an error.


def _scan_mp4_boxes(path: Path) -> _Mp4Structure:
    is_fragmented = False
    position = 0
    file_size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while position < file_size:
            file.seek(position)
            header = file.read(2 * _BOX_HEADER_SIZE)
            box_size = int.from_bytes(header[:4])
            box_type = header[4:_BOX_HEADER_SIZE]
            if box_size == 1:
                box_size = int.from_bytes(header[_BOX_HEADER_SIZE:])
            elif box_size == 0:
                box_size = file_size - position
            if box_size < _BOX_HEADER_SIZE or not box_type.isalnum():
                break
            is_fragmented = is_fragmented or box_type == b"moof"
            position += box_size
    return _Mp4Structure(is_fragmented, has_broken_box_chain=position != file_size)


def has_complete_index(path: Path, stream: av.VideoStream) -> bool:
    """Checks whether the container has an index of all frames of `stream`."""
    format_name = stream.container.format.name
    if format_name == AVI:
        entries = stream.index_entries
        entry_count = len(entries)
        tick_count = stream.frames  # The header counts ticks, and a frame may last for several.
        return entry_count > 1 and entries[-1].timestamp * entry_count >= tick_count * (entry_count - 1) > 0
    return format_name == MP4 and not _scan_mp4_boxes(path).is_fragmented


def _is_truncated(path: Path, stream: av.VideoStream, *, packet_count: int) -> bool:
    """Detects truncation that FFmpeg reported as a normal end of file after `packet_count` packets."""
    format_name = stream.container.format.name
    file_size = path.stat().st_size
    with path.open("rb") as file:
        riff_size = int.from_bytes(file.read(_RIFF_HEADER_SIZE)[4:], "little")
        file.seek(max(file_size - 2 * _TS_MAX_PACKET_SIZE, 0))
        tail = file.read()
    if format_name == MPEG_TS:
        return not any(tail[-distance::-stride].startswith(2 * _TS_SYNC_BYTE) for distance, stride in _TS_LAYOUTS)
    if format_name == "apng":
        return b"IEND" not in tail
    if format_name == "webp_anim":
        return file_size < _RIFF_HEADER_SIZE + riff_size
    if format_name == AVI and not has_complete_index(path, stream):
        has_zeroed_tail = not any(tail[-_ZEROED_TAIL_SIZE:])
        return packet_count < stream.frames and (file_size < riff_size < _MAX_RIFF_SIZE or has_zeroed_tail)
    if format_name in (MP4, AVI) and packet_count < len(stream.index_entries):
        return True
    if format_name == MP4:
        structure = _scan_mp4_boxes(path)
        return structure.is_fragmented and structure.has_broken_box_chain
    return False


def has_timestamp_gap(previous_packet: PacketOrGap, packet: PacketOrGap) -> bool:
    """Checks whether there is time for a frame between two packets, which is normal at a variable frame rate."""
    if previous_packet is None or packet is None or previous_packet.dts is None or packet.dts is None:
        return False
    return packet.dts - previous_packet.dts > _MAX_DTS_STEP * (previous_packet.duration or 0)


def _read_byte_range(path: Path, start: int | None, stop: int | None) -> bytes:
    if start is None or stop is None or stop < start:
        return b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(min(stop - start, _TS_MAX_READ_BYTES))


class _ZeroedRangeDetector:
    """Detector of zeroed TS packets, of which the 4-bit continuity counter misses one range in sixteen."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._min_dts = -math.inf
        self._max_dts = math.inf  # Of the next packet, if no frame is missing.
        self._previous_position: int | None = None

    def detect_gap_before(self, packet: av.Packet[Any]) -> bool:
        """Checks for zeroed data since the previous packet. The file is read only at a timestamp discontinuity."""
        if packet.dts is None:
            return False
        has_gap = False
        if not self._min_dts <= packet.dts <= self._max_dts:
            has_gap = _TS_ZEROED_PACKET in _read_byte_range(self._path, self._previous_position, packet.pos)
        self._min_dts = packet.dts
        self._max_dts = packet.dts + _MAX_DTS_STEP * (packet.duration or 0)
        self._previous_position = packet.pos
        return has_gap


def _read_all_packets(container: InputContainer, *, is_live: bool) -> Iterator[tuple[PacketOrGap, LogRecords]]:
    """Yields each packet of any stream, or None for a failed read, with the records that the read logged.

    If the source `is_live`, only invalid data counts as a failed read. A timeout or a lost connection is raised.
    """
    level = av.logging.DEBUG if container.format.name == MPEG_TS else av.logging.INFO
    packets = container.demux()
    failure_count = 0
    while failure_count < _MAX_CONSECUTIVE_FAILURES:
        try:
            with capture_ffmpeg_log(level) as records:
                packet = next(packets, None)
            if packet is None:
                return
            failure_count = 0
        except (av.FFmpegError, OSError) as error:
            if is_live and not isinstance(error, av.error.InvalidDataError):
                raise
            packet = None
            packets = container.demux()
            failure_count += 1
        yield packet, records


def _configure_demuxer(container: InputContainer, stream: av.VideoStream, *, reads_audio: bool = False) -> None:
    if container.format.name != AVI:
        container.flags &= ~Flags.gen_pts.value  # Generating timestamps reads ahead, which would log errors too early.
    if container.format.name == MP4:
        for other_stream in container.streams:
            if other_stream is not stream and not (reads_audio and other_stream.type == "audio"):
                other_stream.discard = Discard.all


def _is_first_indexed_keyframe(packet: av.Packet[Any], stream: av.VideoStream) -> bool:
    entries = stream.index_entries
    return len(entries) > 0 and entries[0].is_keyframe and entries[0].timestamp in (packet.dts, packet.pts)


def _demux_stream(
    path: Path | None,
    container: InputContainer,
    stream: av.VideoStream,
    *,
    stop_event: threading.Event | None = None,
    audio_packets: collections.deque[av.Packet[Any]] | None = None,
) -> Iterator[PacketOrGap]:
    """Yields the packets of `stream`, with None where data is missing and after each corrupt packet.

    `path` is None for a live source, which skips the checks that read the file again. It ends at `stop_event`. The
    packets of the audio streams are appended to `audio_packets`, if that is set.
    """
    _configure_demuxer(container, stream, reads_audio=audio_packets is not None)
    is_transport_stream = container.format.name == MPEG_TS
    has_only_dts = container.format.name in (AVI, "asf") and stream.codec_context.name in REORDERING_CODECS
    error_delay = 3 if is_transport_stream else 1  # In packets. The TS demuxer and its parser each buffer one.
    zeroed_range_detector = _ZeroedRangeDetector(path) if path and is_transport_stream else None
    packet_count = 0
    video_seconds = math.inf
    other_stream_seconds = -math.inf
    has_missing_data = False
    is_corrupt = False
    previous_is_corrupt = False
    unverified_count = 0  # The packets to read until corruption in another stream is known not to affect this one.
    for packet, records in _read_all_packets(container, is_live=path is None):
        if stop_event and stop_event.is_set():
            return
        corruption_messages = [message for _, _, message in records if message.startswith(_CORRUPTION_MESSAGES)]
        has_missing_data = has_missing_data or packet is None or _has_demuxer_error(records, container)
        if corruption_messages:
            is_corrupt = is_corrupt or any(f"pid {stream.id} " in message for message in corruption_messages)
            unverified_count = error_delay
        if packet is None or (not packet.size and packet.dts is None):
            continue
        seconds = float((packet.pts or 0) * packet.time_base)
        if packet.stream is not stream:
            if audio_packets is not None and isinstance(packet.stream, av.AudioStream):
                audio_packets.append(packet)
            if not has_missing_data and not unverified_count:
                other_stream_seconds = seconds
            continue
        if not packet_count and _is_first_indexed_keyframe(packet, stream):
            packet.is_keyframe = True  # Corruption can clear the flag, and the file would then appear to be trimmed.
        if has_only_dts:
            packet.pts = packet.dts
        if zeroed_range_detector and zeroed_range_detector.detect_gap_before(packet):
            has_missing_data = True
        if has_missing_data:
            yield None
        if packet.size:
            yield packet
        is_corrupt = is_corrupt or packet.is_corrupt
        if is_corrupt or previous_is_corrupt:  # A parser sets the flag one packet before the corrupt one.
            yield None
        packet_count += 1
        video_seconds = seconds
        unverified_count = max(unverified_count - 1, 0)
        has_missing_data = False
        previous_is_corrupt = is_corrupt
        is_corrupt = False
    if other_stream_seconds >= video_seconds + _MIN_AUDIO_OVERRUN_SECONDS:
        return
    if container.format.name == "mpjpeg":
        return  # The demuxer fails on the boundary line that ends an intact stream.
    if has_missing_data or unverified_count or (path and _is_truncated(path, stream, packet_count=packet_count)):
        yield None


def demux_live_stream(
    container: InputContainer,
    stream: av.VideoStream,
    *,
    stop_event: threading.Event,
    audio_packets: collections.deque[av.Packet[Any]] | None,
) -> Iterator[PacketOrGap]:
    """Yields the packets of a pipe or a URL without lookahead, with None at each gap, until `stop_event` is set."""
    return _demux_stream(None, container, stream, stop_event=stop_event, audio_packets=audio_packets)


def _is_segment_start(
    path: Path, packet: av.Packet[Any], previous_position: int | None, *, seconds_elapsed: float, has_error: bool
) -> bool:
    """Checks whether timestamps or continuity counters restart at the keyframe `packet` of a TS file."""
    if packet.stream is None or packet.pos is None or (0 < seconds_elapsed <= _TS_MAX_GAP_SECONDS and not has_error):
        return False
    data = _read_byte_range(path, previous_position, packet.pos)
    if _TS_ZEROED_PACKET in data:
        return False
    if seconds_elapsed <= 0:
        return True
    header_prefix = _TS_SYNC_BYTE + (_TS_PAYLOAD_START_FLAG | packet.stream.id).to_bytes(2)
    header = _read_byte_range(path, packet.pos, packet.pos + 8)  # M2TS has 4 bytes before the 4-byte header.
    counter_is_zero = any(header_prefix + flags in header for flags in (b"\x10", b"\x30"))
    return counter_is_zero and _TS_FIRST_PROGRAM_TABLE.search(data) is not None


def _join_segments(path: Path, packets: Iterator[PacketOrGap]) -> Iterator[PacketOrGap]:
    """Puts the segments of a concatenated TS file on one timeline, and removes the gap markers at their boundaries.

    Args:
        path: The TS file.
        packets: Its video packets. The demuxer reports each segment boundary as corruption.

    Yields:
        The packets with continuous timestamps. An empty packet, which drains the decoder, precedes each segment that
        does not continue the timestamps of the previous one.
    """
    pending: collections.deque[PacketOrGap] = collections.deque()
    previous_dts: int | None = None
    previous_position: int | None = None
    end_pts = 0
    offset = 0
    packets_since_boundary = _TS_PACKETS_AFTER_BOUNDARY + 1
    for packet in packets:
        if packet is None:
            if packets_since_boundary > _TS_PACKETS_AFTER_BOUNDARY:
                pending.append(None)
            continue
        packets_since_boundary += 1
        if packet.dts is not None and packet.pts is not None:
            if packet.is_keyframe and previous_dts is not None:
                ticks_elapsed = packet.dts + offset - previous_dts
                seconds = float(ticks_elapsed * packet.time_base)
                has_error = any(item is None for item in pending)
                if _is_segment_start(path, packet, previous_position, seconds_elapsed=seconds, has_error=has_error):
                    yield from (item for item in pending if item is not None)
                    pending.clear()
                    packets_since_boundary = 1
                    if not 0 < ticks_elapsed <= _MAX_DTS_STEP * (packet.duration or 0):
                        yield av.Packet()
                        offset = end_pts - packet.pts
            packet.pts += offset
            packet.dts += offset
            default_duration = 1 if previous_dts is None else max(packet.dts - previous_dts, 1)
            end_pts = max(end_pts, packet.pts + (packet.duration or default_duration))
            previous_dts = packet.dts
        if packet.pos is not None:
            previous_position = packet.pos
        pending.append(packet)
        while sum(item is not None for item in pending) > _TS_PACKETS_BEFORE_BOUNDARY:
            yield pending.popleft()
    yield from pending


@contextlib.contextmanager
def open_packets(path: Path) -> Iterator[tuple[av.VideoStream, Iterator[PacketOrGap]]]:
    """Opens a video file, and yields its video stream and that stream's packets with None at each gap."""
    with open_video(path) as (container, stream, has_probe_error):
        format_name = container.format.name
        if format_name == AVI and has_complete_index(path, stream):
            options = {"fflags": "+sortdts"}  # Follows the index. The default would skip corrupt data silently.
        elif has_probe_error and format_name not in (MP4, MPEG_TS):
            options = {"probesize": "32"}  # Probing read past the corruption, which must be logged at its own packet.
        else:
            packets = _demux_stream(path, container, stream)
            if format_name == MPEG_TS:
                packets = _join_segments(path, packets)
            yield stream, packets
            return
    with open_video(path, **options) as (container, stream, has_probe_error):
        packets = _demux_stream(path, container, stream)
        if has_probe_error and not has_complete_index(path, stream) and (format_name == AVI or stream.start_time != 0):
            packets = itertools.chain([None], packets)
        yield stream, packets
