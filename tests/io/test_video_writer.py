"""Writing of videos."""

import contextlib
import os
import resource
import signal
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange, Colorspace

from tests.io.video_samples import assert_clip_is_intact, make_clip, read_clip
from tests.samples import make_texture, make_translating_frames
from tfflow.core.errors import InputError
from tfflow.io.video.reader import read_header
from tfflow.io.video.writer import VIDEO_SUFFIXES, TimedFrame, write_video


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes writes beyond `byte_count` fail, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "concat:a", "take %03d"])
def test_video_io_handles_special_file_names_and_non_utf8_metadata(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    images = make_translating_frames(3)
    path = Path(name, f"{name}.mp4")
    write_video(path, images, frame_rate=24)
    frames, _ = read_clip(path)
    assert list(frames) == [0, 1, 2]

    titled_path = make_clip(path.with_suffix(".mkv"), images, title="cafe")
    data = titled_path.read_bytes()
    assert data.count(b"cafe") == 2
    titled_path.write_bytes(data.replace(b"cafe", "café".encode("latin-1")))
    frames, _ = read_clip(titled_path)
    assert list(frames) == [0, 1, 2]


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_write_video_preserves_colors_and_frame_rate(tmp_path, suffix, capfd):
    colors = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (0, 0, 0), (255, 255, 255)] * 12
    path = tmp_path / f"output{suffix.upper()}"
    write_video(path, (np.full((33, 47, 3), color, np.uint8) for color in colors), frame_rate=120.037)
    frames, errors = read_clip(path)
    assert errors == []
    assert list(frames) == list(range(60))
    expected = [np.full((34, 48, 3), color) for color in colors]
    np.testing.assert_allclose(list(frames.values()), expected, rtol=0, atol=5)
    assert read_header(path).frame_rate == pytest.approx(120.037, rel=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
@pytest.mark.parametrize("frame_rate", [1e-9, 0.3, 30000 / 1001, np.pi, 1e9])
def test_write_video_accepts_any_frame_rate(tmp_path, suffix, frame_rate):
    path = tmp_path / f"output{suffix}"
    write_video(path, make_translating_frames(8, 16, 16), frame_rate=frame_rate)
    assert_clip_is_intact(path, frame_count=8)


def test_write_video_produces_browser_compatible_mp4(tmp_path):
    path = tmp_path / "output.mp4"
    write_video(path, make_translating_frames(3), frame_rate=24)
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(path) as container:
        decoder = container.streams.video[0].codec_context
        assert decoder.name == "h264"
        assert decoder.pix_fmt == "yuv420p"
        assert decoder.colorspace == Colorspace.ITU709
        assert decoder.color_range == ColorRange.MPEG


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
@pytest.mark.parametrize("writable_fraction", [0.02, 0.5, 0.999])
def test_write_video_keeps_existing_file_on_full_disk(tmp_path, suffix, writable_fraction):
    path = tmp_path / f"output{suffix}"
    images = make_translating_frames(10)
    write_video(path, images, frame_rate=24)
    original_data = path.read_bytes()
    with (
        limit_file_size(int(writable_fraction * len(original_data))),
        pytest.raises(InputError, match=f"{path.name}: cannot be written: File too large"),
    ):
        write_video(path, images, frame_rate=24)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == original_data


@pytest.mark.parametrize("images", [[], [make_texture(16, 16), make_texture(16, 32)]])
def test_write_video_rejects_empty_input_and_mixed_sizes(tmp_path, images):
    with pytest.raises(InputError, match="cannot be written"):
        write_video(tmp_path / "output.mp4", images, frame_rate=24)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "image",
    [
        np.full((16, 24), 51, np.uint8),
        np.full((16, 24, 4), 51, np.int64),
        np.full((16, 24, 3), 13107, np.uint16),
        np.full((16, 24, 1), 0.2, np.float16),
    ],
)
def test_write_video_scales_pixels_by_dtype_range(tmp_path, image):
    write_video(str(tmp_path / "output.mp4"), [image, image], 24)
    frames, _ = read_clip(tmp_path / "output.mp4")
    np.testing.assert_allclose(list(frames.values()), np.full((2, 16, 24, 3), 51), rtol=0, atol=2)


@pytest.mark.parametrize(
    ("name", "frames", "frame_rate", "message"),
    [
        ("output.gif", [make_texture(16, 16)], 24, "must end in one of .mp4"),
        ("output.mp4", [make_texture(16, 16)], 0, "frame_rate: expected a positive, finite number, got 0"),
        ("output.mp4", [make_texture(16, 16)], np.nan, "frame_rate: .* got nan"),
        ("output.mp4", [make_texture(16, 16)], "24", "frame_rate: .* got '24'"),
        ("output.mp4", "input.mp4", 24, "frames: expected an iterable of images"),
        ("output.mp4", make_texture(16, 16), 24, r"frames: .* got one image of shape \[16, 16, 3\]"),
        ("output.mp4", [np.zeros((2, 20000), np.uint8)], 24, "libx264 rejects 20000x2 frames"),
        ("output.mp4", [np.zeros((16, 16, 5), np.uint8)], 24, "frame 0: expected an image of shape"),
        ("output.mp4", [np.zeros((16, 16)), np.full((16, 16), 255.0)], 24, "frame 1: .* from 0 to 1, got 255 to 255"),
        ("output.mp4", [np.full((16, 16), np.nan)], 24, "frame 0: .* got nan"),
    ],
)
def test_write_video_rejects_invalid_arguments(tmp_path, name, frames, frame_rate, message):
    with pytest.raises(InputError, match=message):
        write_video(tmp_path / name, frames, frame_rate)
    assert list(tmp_path.iterdir()) == []


def read_timestamps(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
def test_write_video_keeps_variable_frame_times(tmp_path, suffix):
    timestamps = [0, 0.02, 0.04, 0.25, 0.3, 0.31, 0.6]
    frames = map(TimedFrame, make_translating_frames(7, 16, 16), timestamps, strict=True)
    write_video(tmp_path / f"output{suffix}", frames, frame_rate=10)
    np.testing.assert_allclose(read_timestamps(tmp_path / f"output{suffix}"), timestamps, rtol=0, atol=0.002)


@pytest.mark.parametrize("frame_rate", [0.1, 24])
def test_write_video_keeps_the_duration_and_the_bursts_of_a_screen_recording(tmp_path, frame_rate):
    timestamps = [0, 0.02, 0.04, 0.06, 0.08, 50]
    frames = map(TimedFrame, [make_texture(16, 16)] * 6, timestamps, strict=True)
    write_video(tmp_path / "output.mp4", frames, frame_rate)
    np.testing.assert_allclose(read_timestamps(tmp_path / "output.mp4"), timestamps, rtol=0, atol=0.002)
    with av.open(tmp_path / "output.mp4") as container:
        assert container.duration / av.time_base == pytest.approx(50 + 1 / frame_rate, abs=0.01)


def test_write_video_drops_frames_that_would_lag_in_avi(tmp_path):
    frames = map(TimedFrame, make_translating_frames(20, 16, 16), np.arange(20) / 40, strict=True)
    write_video(tmp_path / "output.avi", frames, frame_rate=10)
    assert read_timestamps(tmp_path / "output.avi")[-1] == pytest.approx(0.5, abs=0.11)


def test_write_video_restores_constant_rate_from_rounded_timestamps(tmp_path):
    frame_rate = 60000 / 1001
    frames = map(TimedFrame, make_translating_frames(20, 16, 16), np.round(np.arange(20) / frame_rate, 3), strict=True)
    write_video(tmp_path / "output.mp4", frames, frame_rate)
    np.testing.assert_allclose(read_timestamps(tmp_path / "output.mp4"), np.arange(20) / frame_rate, atol=1e-6)
    assert read_header(tmp_path / "output.mp4").frame_rate == pytest.approx(frame_rate)
