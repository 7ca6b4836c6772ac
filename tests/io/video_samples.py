"""Intact and corrupt video files for tests."""

from fractions import Fraction

import av
import numpy as np

from tests.samples import make_translating_frames
from tfflow.core.errors import InputError
from tfflow.io.video.reader import read_frames

_AUDIO_SAMPLE_RATE = 48000
_ENCODER_OPTIONS = {  # A keyframe every 12 frames, and B-frames if the codec has them.
    "libx264": {"x264-params": "keyint=12:scenecut=0:bframes=2:b-adapt=0", "preset": "veryfast"},
    "libx265": {"x265-params": "keyint=12:scenecut=0:bframes=2:b-adapt=0:log-level=none", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "12", "deadline": "realtime", "cpu-used": "8"},
    "mpeg4": {"g": "12", "bf": "2", "sc_threshold": "1000000000"},
    "mpeg2video": {"g": "12", "bf": "2", "sc_threshold": "1000000000"},
    "mjpeg": {"color_range": "pc"},
}
_DEFAULT_FRAMES = make_translating_frames(60, shift=(2, -1))


def _add_audio_noise(container, *, codec, seconds):
    stream = container.add_stream(codec, _AUDIO_SAMPLE_RATE, layout="mono")
    noise = np.random.default_rng(0).normal(0, 0.1, (1, int(_AUDIO_SAMPLE_RATE * seconds)))
    frame = av.AudioFrame.from_ndarray(noise.astype(np.float32), format="fltp", layout="mono")
    frame.sample_rate = _AUDIO_SAMPLE_RATE
    frame.pts = 0
    container.mux(stream.encode(frame) + stream.encode())


def make_clip(
    path,
    frames=None,
    codec="libx264",
    *,
    pixel_format="yuv420p",
    source_format="rgb24",
    frame_rate=24,
    timestamps_ms=None,
    audio_seconds=0.0,
    encoder_options=None,
    container_options=None,
    rotation=0,
    title=None,
):
    """Encodes `frames` (60 by default), which are arrays in `source_format`, and returns `path`."""
    if frames is None:
        frames = _DEFAULT_FRAMES
    default_container_options = {"cluster_time_limit": "200"} if path.suffix in (".mkv", ".webm") else {}
    container_options = default_container_options | (container_options or {})
    encoder_options = _ENCODER_OPTIONS.get(codec, {}) | (encoder_options or {})
    with av.open(f"file:{path}", "w", container_options=container_options) as container:
        stream = container.add_stream(codec, frame_rate, encoder_options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pixel_format
        encoder.thread_count = 1
        if timestamps_ms is not None:
            encoder.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if title:
            container.metadata["title"] = title
            stream.metadata["title"] = title
        if audio_seconds:
            _add_audio_noise(container, codec="libopus" if path.suffix == ".webm" else "aac", seconds=audio_seconds)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, source_format)
            frame.pts = index if timestamps_ms is None else timestamps_ms[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def zero_bytes(path, start=0.4, length=0.125):
    """Writes a copy with a zeroed range, and returns its path. Floats are fractions of the file, integers are bytes."""
    data = bytearray(path.read_bytes())
    if isinstance(start, float):
        start = int(start * len(data))
    if isinstance(length, float):
        length = int(length * len(data))
    byte_range = slice(start, start + length)
    data[byte_range] = bytes(len(data[byte_range]))
    output_path = path.with_stem(f"{path.stem}-zeroed")
    output_path.write_bytes(data)
    return output_path


def truncate_file(path, *, fraction=0.6):
    """Writes a copy of the first `fraction` of the bytes, and returns its path."""
    data = path.read_bytes()
    output_path = path.with_stem(f"{path.stem}-truncated")
    output_path.write_bytes(data[: int(fraction * len(data))])
    return output_path


def list_packet_ranges(path, stream_type="video"):
    """Lists the byte position and the size of each packet in the first stream of `stream_type`."""
    with av.open(f"file:{path}") as container:
        packets = container.demux(**{stream_type: 0})
        return [(packet.pos, packet.size) for packet in packets if packet.size and packet.pos]


def decode_reference_frames(path):
    """Decodes a video with PyAV alone."""
    with av.open(f"file:{path}") as container:
        return [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode(video=0)]


def read_clip(path, start=0):
    """Returns the pixels from `read_frames` by frame index, and its error messages."""
    frames = {}
    errors = []
    for item in read_frames(path, start):
        if isinstance(item, InputError):
            errors.append(str(item))
        else:
            frames[item.frame_index] = item.pixels
    return frames, errors


def assert_clip_is_intact(path, *, frame_count=None):
    """Asserts that `read_frames` agrees with PyAV and reports no error, both from the start and after a seek."""
    expected = decode_reference_frames(path)
    if frame_count is not None:
        assert len(expected) == frame_count
    for start in (0, 2 * len(expected) // 3):
        frames, errors = read_clip(path, start)
        assert errors == []
        assert list(frames) == list(range(start, len(expected)))
        np.testing.assert_array_equal(list(frames.values()), expected[start:])
