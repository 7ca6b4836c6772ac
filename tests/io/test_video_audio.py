"""Copying of audio tracks by `write_video`."""

from fractions import Fraction

import av
import numpy as np
import pytest

from tests.io.video_samples import make_clip
from tfflow.core.errors import InputError
from tfflow.io.video.writer import write_video

FRAME_RATE = 10
FLASH_INDEX = 5
FRAMES = [np.full((16, 32, 3), 255 * (index == FLASH_INDEX), np.uint8) for index in range(10)]


def make_clip_with_beep(path, codec, *, video_start=0.0, audio_start=0.0, sample_rate=48000, languages=("fra",)):
    """Writes `FRAMES` with audio tracks in which a beep starts exactly at the white frame."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", FRAME_RATE, width=32, height=16)
        tracks = [container.add_stream(codec, sample_rate, layout="mono") for _ in languages]
        for track, language in zip(tracks, languages, strict=True):
            track.metadata["language"] = language
        times = np.arange(audio_start, video_start + 1, 1 / sample_rate) - video_start - FLASH_INDEX / FRAME_RATE
        samples = 0.8 * np.sin(2 * np.pi * 1000 * times) * (times > 0)
        for track in tracks:
            audio_frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="fltp", layout="mono")
            audio_frame.sample_rate = sample_rate
            audio_frame.time_base = Fraction(1, sample_rate)
            audio_frame.pts = round(audio_start * sample_rate)
            container.mux(track.encode(audio_frame) + track.encode())
        for index, pixels in enumerate(FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = index + round(video_start * FRAME_RATE)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def measure_beep_delay(path):
    """Measures the time in seconds from the white frame to the start of the beep."""
    with av.open(path) as container:
        flash_seconds = next(frame.time for frame in container.decode(video=0) if frame.to_ndarray()[0, 0] > 128)
    with av.open(path) as container:
        resampler = av.AudioResampler(format="flt")
        for frame in container.decode(audio=0):
            is_loud = np.abs(resampler.resample(frame)[0].to_ndarray()[0]) > 0.4
            if is_loud.any():
                return frame.time + is_loud.argmax() / frame.sample_rate - flash_seconds
    raise AssertionError(f"{path} has no beep")


def read_audio_packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


@pytest.mark.parametrize(("video_start", "audio_start"), [(0, 0), (0, 0.3), (0.4, 0)])
@pytest.mark.parametrize(
    ("source_name", "codec", "output_name", "expected_codec"),
    [
        ("source.mp4", "aac", "output.mp4", "aac"),
        ("source.ts", "aac", "output.mkv", "aac"),
        ("source.ts", "mp2", "output.mov", "aac"),
        ("source.mkv", "libmp3lame", "output.mp4", "mp3"),
        ("source.mkv", "pcm_s16le", "output.mp4", "aac"),
        ("source.mp4", "aac", "output.webm", "opus"),
        ("source.mp4", "aac", "output.avi", "pcm_s16le"),
    ],
)
def test_write_video_keeps_audio_in_sync(
    tmp_path, capfd, source_name, codec, output_name, expected_codec, video_start, audio_start
):
    source = make_clip_with_beep(
        tmp_path / source_name, codec, video_start=video_start, audio_start=audio_start, sample_rate=44100
    )
    capfd.readouterr()
    write_video(tmp_path / output_name, FRAMES, FRAME_RATE, audio_source=source)
    assert capfd.readouterr() == ("", "")
    assert measure_beep_delay(tmp_path / output_name) == pytest.approx(measure_beep_delay(source), abs=0.003)
    with av.open(tmp_path / output_name) as container:
        assert container.streams.audio[0].codec_context.codec.canonical_name == expected_codec


def test_write_video_copies_every_track_unchanged(tmp_path):
    source = make_clip_with_beep(tmp_path / "source.mp4", "aac", languages=("fra", "jpn"))
    write_video(tmp_path / "output.mp4", FRAMES, FRAME_RATE, audio_source=source)
    assert read_audio_packets(tmp_path / "output.mp4") == read_audio_packets(source)
    with av.open(tmp_path / "output.mp4") as container:
        assert [stream.language for stream in container.streams.audio] == ["fra", "jpn"]


@pytest.mark.parametrize("output_name", ["output.mp4", "output.webm"])
def test_write_video_continues_audio_after_timestamp_restart(tmp_path, output_name):
    part1 = make_clip_with_beep(tmp_path / "part1.ts", "aac")
    part2 = make_clip_with_beep(tmp_path / "part2.ts", "aac")
    source = tmp_path / "source.ts"
    source.write_bytes(part1.read_bytes() + part2.read_bytes())
    write_video(tmp_path / output_name, FRAMES * 2, FRAME_RATE, audio_source=source)
    with av.open(tmp_path / output_name) as container:
        assert max(frame.time for frame in container.decode(audio=0)) == pytest.approx(2, abs=0.06)


def test_write_video_accepts_silent_audio_source(tmp_path):
    source = make_clip(tmp_path / "source.mp4", FRAMES)
    write_video(tmp_path / "output.mp4", FRAMES, FRAME_RATE, audio_source=source)
    with av.open(tmp_path / "output.mp4") as container:
        assert [stream.type for stream in container.streams] == ["video"]


@pytest.mark.parametrize(("name", "message"), [("missing.mp4", "cannot be read"), ("output.mp4", "would overwrite")])
def test_write_video_rejects_invalid_audio_source(tmp_path, name, message):
    with pytest.raises(InputError, match=f"{name}: {message}"):
        write_video(tmp_path / "output.mp4", FRAMES, FRAME_RATE, audio_source=tmp_path / name)
    assert list(tmp_path.iterdir()) == []
