"""Decoding of the intact frames: those that are neither corrupt nor predicted from a corrupt frame."""

import itertools
from collections.abc import Iterator
from typing import Any

import av
import av.logging
from av.video.frame import PictureType

from tfflow.io.video.demuxing import PacketOrGap, has_timestamp_gap
from tfflow.io.video.log import capture_ffmpeg_log

type FrameOrGap = av.VideoFrame | None  # None marks missing or corrupt frames.

# These indicate corruption, unless the first frame has them too and they are a property of the encoder.
_NONCONFORMANCE_MESSAGES = ("EOI missing", "dqt: 0 quant", "Marker bit missing")
# These are logged as errors although the image is intact.
_METADATA_MESSAGES = ("SEI", "APP fields")
# These are normal in the first group of pictures of a trimmed file.
_MISSING_REFERENCE_MESSAGES = ("mmco: unref short", "number of reference frames", "short term buffer state")

_CODECS_IGNORING_ZEROED_HEADER = ("ffv1", "mjpeg", "mpeg1video", "mpeg2video", "mpeg4")
_MIN_HEADER_SIZE = 8
_MAX_HEADER_SIZE = 64
_JPEG_START_MARKER = b"\xff\xd8"


def _has_erased_header(codec_name: str, packet: av.Packet[Any]) -> bool:
    """Checks whether the start of `packet` is overwritten, which some decoders accept without an error."""
    if packet.size <= _MIN_HEADER_SIZE or codec_name not in _CODECS_IGNORING_ZEROED_HEADER:
        return False
    header = bytes(memoryview(packet)[:_MAX_HEADER_SIZE])
    if codec_name == "mjpeg":
        return _JPEG_START_MARKER not in header
    return not any(header[:_MIN_HEADER_SIZE])


def _decode_packet(decoder: av.VideoCodecContext, packet: PacketOrGap) -> tuple[list[av.VideoFrame], list[str]]:
    """Returns the frames that the decoder outputs for `packet`, and the messages that indicate corruption."""
    if packet is None or _has_erased_header(decoder.name, packet):
        return [], ["missing"]
    try:
        with capture_ffmpeg_log() as records:
            frames = decoder.decode(packet)
    except av.FFmpegError:
        return [], ["undecodable"]
    # The log is needed because a frame is flagged only when it is output, after the B-frames predicted from it.
    warning_prefixes: tuple[str, ...] = ("concealing", *_NONCONFORMANCE_MESSAGES)
    if not frames:
        warning_prefixes += ("Failed to parse header of NALU",)
    errors = [text for level, _, text in records if level <= av.logging.ERROR or text.startswith(warning_prefixes)]
    if any(frame.is_corrupt for frame in frames):
        errors.append("corrupt")
    return frames, errors


def _reset_decoder(decoder: av.VideoCodecContext) -> None:
    if decoder.name == "mpeg4" and decoder.is_open and decoder.extradata:
        # After corruption this decoder guesses new stream parameters, which a flush does not discard.
        _decode_packet(decoder, av.Packet(decoder.extradata))
    decoder.flush_buffers()


def _find_nonconformance_messages(errors: list[str]) -> list[str]:
    error_text = "\n".join(errors)
    return [message for message in _NONCONFORMANCE_MESSAGES if message in error_text]


def _contains_any(text: str, substrings: list[str]) -> bool:
    return any(substring in text for substring in substrings)


def _take_frames_before(frames: list[av.VideoFrame], packet: PacketOrGap) -> Iterator[av.VideoFrame]:
    """Yields `frames` up to the one that `packet` encodes."""
    pts = None if packet is None else packet.pts
    return itertools.takewhile(lambda frame: frame.pts != pts, frames)


def decode_intact_frames(
    decoder: av.VideoCodecContext, packets: Iterator[PacketOrGap], *, delay_output: bool = True
) -> Iterator[FrameOrGap]:
    """Decodes a stream, and resumes at the next keyframe after corruption.

    Args:
        decoder: The stream's codec context, not yet opened.
        packets: The stream's packets in decode order. An empty packet ends a segment.
        delay_output: Whether a frame is withheld until the next packet decodes without errors.

    Yields:
        The intact frames in display order, and None wherever frames are corrupt or missing.
    """
    decoder.thread_count = 1  # Worker threads would report corruption late, on another thread, or not at all.
    decoder.options = {"err_detect": "crccheck"}
    pending_frames: list[av.VideoFrame] = []  # Delayed until the next packet decodes without errors.
    previous_packet: PacketOrGap = None
    harmless_messages = list(_METADATA_MESSAGES)
    keyframe_count = 0  # Since decoding started or resumed.
    segment_frame_count = 0
    has_started = False
    is_output_enabled = False
    has_gap = False
    drain_packet = av.Packet()
    for packet_index, packet in enumerate(itertools.chain(packets, [drain_packet])):
        if packet is not None and packet.is_keyframe:
            if not keyframe_count:
                _reset_decoder(decoder)
                is_output_enabled = not has_started
                has_started = True
                has_gap = False
                previous_packet = None
            keyframe_count += 1
        elif packet is not None and has_started and not keyframe_count:
            continue

        frames, errors = _decode_packet(decoder, packet)
        if packet is not None and not has_started:  # A trimmed file may start with undecodable frames.
            frames = list(itertools.dropwhile(lambda frame: frame.pict_type != PictureType.I, frames))
            has_started = bool(frames)
            is_output_enabled = has_started
            keyframe_count = 1 if has_started else 0
            if not has_started:
                errors = []

        if packet_index == 0:
            harmless_messages += _find_nonconformance_messages(errors)
        has_gap = has_gap or has_timestamp_gap(previous_packet, packet)
        ignored_messages = harmless_messages
        if keyframe_count == 1 and not has_gap:
            ignored_messages = [*harmless_messages, *_MISSING_REFERENCE_MESSAGES]
        if packet is None or not all(_contains_any(error, ignored_messages) for error in errors):
            # Corruption often starts at the end of the previous packet, where many decoders accept it as image data.
            yield from _take_frames_before(pending_frames, previous_packet)
            yield None
            pending_frames = []
            has_started = True
            keyframe_count = 0
            continue

        if not is_output_enabled:  # Frames that are displayed before the keyframe may reference corrupt ones.
            frames = list(itertools.dropwhile(lambda frame: not frame.key_frame, frames))
            is_output_enabled = bool(frames)
        yield from pending_frames
        pending_frames = frames
        if not delay_output:
            yield from pending_frames
            pending_frames = []
        previous_packet = packet
        segment_frame_count += len(frames)

        if not packet.size:  # The decoder is drained, and a following segment starts like a new file.
            yield from pending_frames
            if not segment_frame_count and keyframe_count:  # For example, the segment uses another codec.
                yield None
            segment_frame_count = 0
            pending_frames = []
            has_started = False
            keyframe_count = 0
