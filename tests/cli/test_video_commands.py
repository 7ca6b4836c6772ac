"""`tfflow interpolate` and `tfflow stabilize`."""

import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from tests.io.video_samples import decode_reference_frames, make_clip, truncate_file
from tests.samples import HEIGHT, WIDTH, make_texture, make_translating_frames
from tfflow.io.images import write_image
from tfflow.io.video.reader import read_pixel_aspect_ratio
from tfflow.io.video.writer import write_video

pytestmark = pytest.mark.usefixtures("shared_estimator")


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_timestamps(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def read_audio_packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux() if packet.stream.type == "audio"]


def measure_error(image1, image2):
    return np.abs(np.float32(image1) - image2).mean(axis=-1)[8:-8, 8:-8].mean()


def make_gray_frames(frames):
    """Replicates one channel, so that chroma subsampling does not change the frames."""
    return [frame[..., :1].repeat(3, axis=-1) for frame in frames]


def test_interpolate_doubles_frame_rate_and_keeps_audio_and_aspect_ratio(run_cli):
    frames = make_gray_frames(make_translating_frames(5, shift=(2, -1)))
    audio_source = make_clip(Path("audio.mp4"), frames[::2], frame_rate=10, audio_seconds=0.3)
    write_video("input.mp4", frames[::2], 10, pixel_aspect_ratio=Fraction(4, 3), audio_source=audio_source)
    assert run_cli("interpolate", "input.mp4", "--output=output.mp4").out.endswith("wrote output.mp4\n")
    np.testing.assert_allclose(read_timestamps("output.mp4"), np.arange(6) / 20)
    assert read_audio_packets("output.mp4") == read_audio_packets("audio.mp4")
    assert read_pixel_aspect_ratio(Path("output.mp4")) == Fraction(4, 3)
    for actual, expected in zip(decode_reference_frames("output.mp4"), [*frames, frames[-1]], strict=True):
        assert measure_error(actual, expected) < 0.25 * measure_error(frames[0], frames[1])


def test_interpolate_slow_motion_stretches_variable_frame_times_and_omits_audio(run_cli):
    make_clip(Path("input.mkv"), make_translating_frames(3), timestamps_ms=[0, 40, 120], audio_seconds=0.2)
    run_cli("interpolate", "input.mkv", "--output=output.mp4", "--factor=3", "--slow_motion")
    expected = [0, 0.04, 0.08, 0.12, 0.2, 0.28, 0.36]
    np.testing.assert_allclose(read_timestamps("output.mp4")[:7], expected, rtol=0, atol=0.002)
    assert read_audio_packets("output.mp4") == []


def test_interpolate_reads_a_directory_of_images(run_cli):
    for index, frame in enumerate(make_translating_frames(2)):
        write_image(f"frames/{index}.png", frame)
    run_cli("interpolate", "frames", "--output=output.mp4")
    np.testing.assert_allclose(read_timestamps("output.mp4"), np.arange(4) / 48)


def test_stabilize_removes_shake_and_keeps_timing_and_audio(run_cli):
    (canvas,) = make_gray_frames([make_texture(HEIGHT + 2, WIDTH + 3)])
    frames = [canvas[y : y + HEIGHT, x : x + WIDTH].copy() for x, y in [(0, 0), (3, 2)] * 3]
    make_clip(Path("input.mp4"), frames, frame_rate=10, audio_seconds=0.6)
    run_cli("stabilize", "input.mp4", "--output=output.mp4")
    output_frames = decode_reference_frames("output.mp4")
    assert measure_error(*output_frames[2:4]) < 0.3 * measure_error(*frames[2:4])
    np.testing.assert_allclose(read_timestamps("output.mp4"), np.arange(6) / 10)
    assert read_audio_packets("output.mp4") == read_audio_packets("input.mp4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("interpolate input.mp4", "--output is required"),
        ("interpolate input.mp4 --output=input.mp4", "would overwrite an input"),
        ("interpolate input.mp4 --output=output.mp4 --factor=1", "--factor=1: must be from 2"),
        ("interpolate input.mp4 --output=output.mp4 --factor=50", "gives 1200 frames per second"),
        ("stabilize input.mp4 --output=output.png", "must end in one of .mp4"),
        ("stabilize missing.mp4 --output=output.mp4", "no such file"),
        ("stabilize input.mp4 --output=output.mp4 --smoothing_seconds=nan", "--smoothing_seconds=nan: must be from"),
    ],
)
def test_video_commands_reject_invalid_arguments(run_cli_expecting_error, arguments, message):
    make_clip(Path("input.mp4"), make_translating_frames(2, 16, 16))
    assert message in run_cli_expecting_error(*arguments.split())
    assert sorted(os.listdir()) == ["input.mp4"]


@pytest.mark.parametrize("command", ["interpolate", "stabilize"])
def test_video_commands_write_nothing_for_a_truncated_video(run_cli_expecting_error, command):
    path = truncate_file(make_clip(Path("input.mkv"), make_translating_frames(3)), fraction=0.9)
    assert "truncated or corrupt" in run_cli_expecting_error(command, path, "--output=output.mp4")
    assert sorted(os.listdir()) == ["input-truncated.mkv", "input.mkv"]
