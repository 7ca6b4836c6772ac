"""Copying of a video's audio tracks into another container, in sync with its first frame."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import av.filter
from av.container import OutputContainer

from tfflow.core.errors import InputError
from tfflow.io.video.demuxing import open_video

_TRANSCODED_SAMPLE_RATE = 48_000  # Opus supports few others.
_BIT_RATE_PER_CHANNEL = 96_000
_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")  # By channel count; AAC and Opus support each.
_PREROLL_SECONDS = 0.1  # A decoder needs the packets of this interval before the first audible sample.


@dataclasses.dataclass(frozen=True)
class AudioFormat:
    """The audio that a container format stores.

    Attributes:
        copied_codecs: The codecs whose packets are copied unchanged.
        encoder: The encoder for tracks of any other codec.
    """

    copied_codecs: tuple[str, ...]
    encoder: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioSource:
    """The audio of an open video.

    Attributes:
        name: The video's name in error messages.
        streams: Its audio streams.
        origin_seconds: The time of its first frame, on the clock of the packets.
        read_packet_fn: Returns the next packet of any of `streams`, or None if none is available.
    """

    name: str
    streams: Sequence[av.AudioStream]
    origin_seconds: Fraction
    read_packet_fn: Callable[[], av.Packet[av.AudioStream] | None]


def convert_to_seconds(pts: int | None, stream: av.VideoStream) -> Fraction:
    """Converts a timestamp of `stream` to seconds. A missing one is 0."""
    time_base = stream.time_base or Fraction(0)
    return Fraction((pts or 0) * time_base.numerator, time_base.denominator)


@contextlib.contextmanager
def open_audio_source(path: Path) -> Iterator[AudioSource]:
    """Opens the audio of the video file `path`."""
    with open_video(path) as (container, video_stream, _):
        streams = container.streams.audio
        packets = container.demux(audio=tuple(range(len(streams)))) if streams else iter([])
        yield AudioSource(
            name=str(path),
            streams=streams,
            origin_seconds=convert_to_seconds(video_stream.start_time, video_stream),
            read_packet_fn=lambda: next(packets, None),
        )


class _Track:
    """An audio track whose packets are copied, with their timestamps shifted by `origin_seconds`."""

    def __init__(self, source: av.AudioStream, target: av.AudioStream, *, origin_seconds: Fraction) -> None:
        assert source.time_base is not None
        self._target = target
        self._time_base = source.time_base
        self._offset = -round(origin_seconds / Fraction(source.time_base.numerator, source.time_base.denominator))
        self._previous_pts: int | None = None
        self._next_pts = 0
        target.metadata.update({key: source.metadata[key] for key in ("language", "title") if key in source.metadata})
        target.disposition = source.disposition

    def shift_packet(self, packet: av.Packet[av.AudioStream]) -> float:
        """Shifts the timestamps of `packet`, bridging missing and restarting ones. Returns its time in seconds."""
        pts = self._next_pts if packet.pts is None else packet.pts + self._offset
        if self._previous_pts is not None and pts <= self._previous_pts:
            self._offset += self._next_pts - pts
            pts = self._next_pts
        packet.pts = pts
        packet.dts = pts
        self._previous_pts = pts
        self._next_pts = pts + (packet.duration or 1)
        return float(pts * self._time_base)

    def convert_packet(self, packet: av.Packet[av.AudioStream] | None) -> list[av.Packet[av.AudioStream]]:
        """Returns the output packets for a shifted `packet`, or the buffered ones for None."""
        if packet is None:
            return []
        packet.stream = self._target
        return [packet]


class _TranscodedTrack(_Track):
    """An audio track that is encoded again. It starts at time 0 and has no gaps, because AVI stores no timestamps."""

    def __init__(self, source: av.AudioStream, target: av.AudioStream, *, origin_seconds: Fraction) -> None:
        super().__init__(source, target, origin_seconds=origin_seconds)
        self._decoder = source.codec_context
        self._graph: av.filter.Graph | None = None
        self._graph_input: tuple[str, str, int] | None = None
        self._sample_count = 0

    def _build_graph(self, frame: av.AudioFrame) -> av.filter.Graph:
        graph = av.filter.Graph()
        first_pts = self._sample_count * frame.sample_rate // _TRANSCODED_SAMPLE_RATE
        encoder = self._target.codec_context
        assert encoder.format is not None
        output_format = f"osr={_TRANSCODED_SAMPLE_RATE}:ochl={encoder.layout.name}:osf={encoder.format.name}"
        graph.link_nodes(
            graph.add_abuffer(
                format=frame.format.name,
                sample_rate=frame.sample_rate,
                layout=frame.layout.name,
                time_base=self._time_base,
            ),
            graph.add("aresample", f"{output_format}:async=1:min_hard_comp=0.02:first_pts={first_pts}"),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def _encode_frame(self, frame: av.AudioFrame | None) -> list[av.Packet[av.AudioStream]]:
        """Resamples and encodes `frame`. None flushes the resampler."""
        packets: list[av.Packet[av.AudioStream]] = []
        if self._graph is None:
            return packets
        self._graph.push(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                resampled = self._graph.pull()
                assert isinstance(resampled, av.AudioFrame)
                resampled.pts = self._sample_count
                self._sample_count += resampled.samples
                packets += self._target.encode(resampled)
        return packets

    def convert_packet(self, packet: av.Packet[av.AudioStream] | None) -> list[av.Packet[av.AudioStream]]:
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError:
            frames = []  # The resampler replaces a corrupt packet with silence.
        packets = []
        for frame in frames:
            graph_input = (frame.format.name, frame.layout.name, frame.sample_rate)
            if graph_input != self._graph_input:  # Broadcasts change their channel layout between programs.
                packets += self._encode_frame(None)
                self._graph = self._build_graph(frame)
                self._graph_input = graph_input
            packets += self._encode_frame(frame)
        if packet is None:
            packets += self._encode_frame(None) + self._target.encode()
        return packets


def _add_track(
    output: OutputContainer, source: av.AudioStream, audio_format: AudioFormat, *, origin_seconds: Fraction
) -> _Track:
    if source.codec_context.codec.canonical_name in audio_format.copied_codecs:
        return _Track(source, output.add_stream_from_template(source, opaque=True), origin_seconds=origin_seconds)
    channel_count = min(source.codec_context.channels, len(_LAYOUTS))
    target = output.add_stream(audio_format.encoder, _TRANSCODED_SAMPLE_RATE, layout=_LAYOUTS[channel_count - 1])
    assert isinstance(target, av.AudioStream)
    target.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * channel_count
    return _TranscodedTrack(source, target, origin_seconds=origin_seconds)


class AudioCopier:
    """Writes the audio tracks of a source to a container in step with the video, so that none is buffered."""

    def __init__(self, source: AudioSource, output: OutputContainer, audio_format: AudioFormat) -> None:
        """Adds a stream to `output` for each decodable track of `source`."""
        self._source = source
        self._output = output
        self._tracks = {
            stream.index: _add_track(output, stream, audio_format, origin_seconds=source.origin_seconds)
            for stream in source.streams
            if stream.codec_context is not None and stream.codec_context.channels
        }
        self._seconds = 0.0

    def _read_packet(self) -> av.Packet[av.AudioStream] | None:
        try:
            return self._source.read_packet_fn()
        except av.FFmpegError:
            name = self._source.name
            raise InputError(f"{name}: its audio is truncated or corrupt after {self._seconds:.2f} s") from None

    def copy_until(self, seconds: float) -> None:
        """Writes the packets up to the time `seconds` after the first frame."""
        while self._seconds <= seconds and (packet := self._read_packet()) is not None:
            track = self._tracks.get(packet.stream_index)
            if track is None or not packet.size:
                continue
            self._seconds = track.shift_packet(packet)
            if self._seconds + float((packet.duration or 0) * packet.time_base) > -_PREROLL_SECONDS:
                self._output.mux(track.convert_packet(packet))

    def copy_remainder(self) -> None:
        """Writes all remaining packets, and flushes the encoders."""
        self.copy_until(float("inf"))
        for track in self._tracks.values():
            self._output.mux(track.convert_packet(None))
