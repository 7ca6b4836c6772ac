"""The sources and the video output of `track`, `interpolate` and `stabilize`, with an estimator of zero flow."""

import itertools
import os
import signal
import time
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.testing import assert_allclose

import tfflow
from tests.io.live_samples import TIMEOUT_SECONDS, encode_y4m_frames, serve_fifo, serve_rtsp
from tests.io.test_video_audio import make_clip_with_beep, measure_beep_delay
from tests.io.video_samples import decode_reference_frames, make_clip
from tests.samples import make_translating_frames
from tfflow.cli import stabilize
from tfflow.inference import estimator as estimator_module
from tfflow.io import sources
from tfflow.io.frames import to_frame

FRAMES = make_translating_frames(4, 16, 32)
COMMANDS = pytest.mark.parametrize(
    ("command", "factor"),
    [
        (("track", "--picture=out.mp4", "--grid_spacing=32"), 1),
        (("interpolate", "--output=out.mp4"), 2),
        (("stabilize", "--output=out.mp4"), 1),
    ],
    ids=["track", "interpolate", "stabilize"],
)


class StaticEstimator:
    """Returns zero flow, and sends this process each of `signals[N]` while it estimates pair N."""

    def __init__(self):
        self.signals = {}
        self.pair_indices = itertools.count()

    def estimate_frames(self, frame1, frame2, previous_flow=None):
        for signal_number in self.signals.get(next(self.pair_indices), ()):
            signal.raise_signal(signal_number)
        confidence = np.ones(frame1.pixels.shape[:2], np.float32)
        flow = np.zeros((*confidence.shape, 2), np.float32)
        return tfflow.Result(flow, confidence, confidence < 0, backward_fn=lambda: flow, cut_fn=lambda: False)

    def stream(self, images):
        frames = (to_frame(image, "frame") for image in images)
        return itertools.starmap(self.estimate_frames, itertools.pairwise(frames))


@pytest.fixture(autouse=True)
def static_estimator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    estimator = StaticEstimator()
    monkeypatch.setattr(estimator_module, "load_estimator", lambda *_, **__: estimator)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    yield estimator
    assert signal.signal(signal.SIGINT, previous_handler) == signal.default_int_handler


@COMMANDS
def test_live_source_gives_the_video_of_the_same_file(run_cli, command, factor):
    path = make_clip(Path("input.mkv"), FRAMES, timestamps_ms=[0, 40, 200, 240], rotation=90)
    run_cli(*command, path)
    expected = Path("out.mp4").read_bytes()
    Path("out.mp4").unlink()
    with serve_fifo("fifo", [path.read_bytes()]):
        run_cli(*command, "fifo")
    assert Path("out.mp4").read_bytes() == expected
    assert np.shape(decode_reference_frames("out.mp4")) == (4 * factor, 32, 16, 3)


@COMMANDS
def test_interrupt_of_a_live_source_completes_the_video(static_estimator, command, factor):
    static_estimator.signals = {2: [signal.SIGINT]}
    with serve_fifo("fifo", encode_y4m_frames(FRAMES), stall=True):
        start_time = time.monotonic()
        assert tfflow.run_command_line([*command, "fifo"]) == 130
        assert time.monotonic() - start_time < TIMEOUT_SECONDS
    assert len(decode_reference_frames("out.mp4")) == 4 * factor


def test_second_interrupt_of_a_live_source_leaves_no_output(static_estimator):
    static_estimator.signals = {2: [signal.SIGINT] * 2}
    with serve_fifo("fifo", encode_y4m_frames(FRAMES), stall=True):
        assert tfflow.run_command_line(["track", "fifo", "--output=out.npz", "--picture=out.mp4"]) == 130
    assert os.listdir() == []


def test_timeout_of_a_live_source_keeps_the_tracks(run_cli_expecting_error):
    with serve_fifo("fifo", encode_y4m_frames(FRAMES), stall=True):
        assert "timed out" in run_cli_expecting_error("track", "fifo", "--output=out.npz", "--timeout_seconds=0.5")
    assert np.load("out.npz")["positions"].shape == (4, 2, 2)


@pytest.mark.parametrize(
    ("command", "name", "codec", "video_start"),
    [("stabilize", "input.ts", "aac", 0.4), ("interpolate", "input.mkv", "pcm_s16le", 0)],
)
def test_live_source_keeps_its_audio_in_sync(run_cli, command, name, codec, video_start):
    path = make_clip_with_beep(Path(name), codec, video_start=video_start)
    run_cli(command, path, "--output=expected.mp4")
    with serve_fifo("fifo", [path.read_bytes()]):
        run_cli(command, "fifo", "--output=out.mp4")
    assert measure_beep_delay("out.mp4") == pytest.approx(measure_beep_delay("expected.mp4"), abs=0.003)


def test_rtsp_source_keeps_its_frames_and_its_audio_in_sync(run_cli):
    path = make_clip_with_beep(Path("input.mp4"), "aac")
    with serve_rtsp(path) as url:
        run_cli("stabilize", url, "--output=out.mp4")
    assert len(decode_reference_frames("out.mp4")) == 10
    assert measure_beep_delay("out.mp4") == pytest.approx(measure_beep_delay(path), abs=0.003)


def test_stabilize_limits_the_buffer_of_a_live_source(run_cli_expecting_error, monkeypatch):
    monkeypatch.setattr(stabilize, "_MAX_BUFFER_GIGABYTES", 1e-4)
    with serve_fifo("fifo", encode_y4m_frames(FRAMES)):
        assert "--smoothing_seconds=1: buffers" in run_cli_expecting_error("stabilize", "fifo", "--output=out.mp4")


@COMMANDS
def test_video_of_one_frame_is_accepted(run_cli, command, factor):
    run_cli(*command, make_clip(Path("input.mp4"), FRAMES[:1]))
    assert len(list(tfflow.read_frames("out.mp4"))) == factor


@COMMANDS
@pytest.mark.parametrize("values", [np.uint16([819, 4095]), np.float32([-100, 400, -225])], ids=["12-bit", "float"])
def test_stack_is_scaled_by_the_range_of_all_frames(run_cli, command, factor, values):
    tifffile.imwrite("stack.tif", np.tile(values[:, None, None], (1, 16, 32)), photometric="minisblack")
    run_cli(*command, "stack.tif")
    frames = decode_reference_frames("out.mp4")
    assert_allclose([frames[0][0, 0, 0], frames[factor][0, 0, 0]], [51, 255], atol=3)


def test_output_declares_the_color_encoding_of_the_source(run_cli):
    make_clip(Path("input.mp4"), FRAMES, encoder_options={"color_primaries": "bt2020", "color_trc": "arib-std-b67"})
    run_cli("stabilize", "input.mp4", "--output=out.mp4")
    with av.open("out.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.color_primaries == ColorPrimaries.BT2020
    assert frame.color_trc == ColorTrc.ARIB_STD_B67


def test_output_must_not_be_the_input_under_another_name(run_cli_expecting_error, monkeypatch):
    make_clip(Path("input.mkv"), FRAMES)
    os.link("input.mkv", "link.mkv")
    assert "would overwrite an input" in run_cli_expecting_error("stabilize", "input.mkv", "--output=link.mkv")
    with open("input.mkv", "rb") as file:
        monkeypatch.setattr(sources, "_STANDARD_INPUT_DESCRIPTOR", file.fileno())
        assert "would overwrite an input" in run_cli_expecting_error("stabilize", "-", "--output=input.mkv")
