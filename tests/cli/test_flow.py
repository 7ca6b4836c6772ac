"""The outputs of `tfflow flow` for a pair, a directory of frames and a video."""

from pathlib import Path

import numpy as np
import pytest

from tests import samples
from tfflow import read_flow
from tfflow.io import images
from tfflow.io.frame_sequence import open_frame_sequence
from tfflow.io.video.writer import write_video

pytestmark = pytest.mark.usefixtures("shared_estimator")
FRAME_MOTIONS = [[1, 0], [2, 0], [3, 0]]  # of `frames_directory`


@pytest.fixture(autouse=True)
def enter_directory_with_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write_pair("a.png", "b.png")


@pytest.fixture
def frames_directory(tmp_path):
    """Writes four frames whose content moves right by 1, 2 and 3 px, and some files that are not frames."""
    directory = tmp_path / "frames"
    canvas = samples.make_texture(64, 110)
    for name, offset in (("f2.png", 0), ("F9.PNG", 1), ("f10.bmp", 3), ("f100.png", 6)):
        left = 10 - offset
        images.write_image(directory / name, canvas[:, left : left + 96])
    for name in ("notes.txt", "._f2.png", "Thumbs.db"):
        (directory / name).write_text("not a frame")
    return directory


def read_flows(directory):
    return [read_flow(path)[0] for path in sorted(Path(directory).glob("*.flo"))]


def read_median_motions(directory):
    return [np.median(flow, axis=(0, 1)).round().tolist() for flow in read_flows(directory)]


def test_flow_writes_every_output_of_a_pair(run_cli, estimator):
    outputs = {
        "output": "o/f.flo",
        "backward": "b.pfm",
        "confidence": "c.png",
        "occlusion": "o.ppm",
        "picture": "p.png",
    }
    run_cli("flow", "a.png", "b.png", *samples.format_flags(outputs))
    expected = estimator("a.png", "b.png")
    np.testing.assert_allclose(read_flow("o/f.flo")[0], expected.flow, atol=0.01)
    np.testing.assert_allclose(read_flow("b.pfm")[0], expected.backward, atol=0.01)
    np.testing.assert_array_equal(images.read_mask("o.ppm"), expected.occlusion)
    np.testing.assert_allclose(images.read_image("c.png")[..., 0] / 255, expected.confidence, atol=0.003)
    red, green, blue = images.read_image("p.png")[32, 48]
    assert red == 255
    assert green < 30
    assert blue > 30


def test_flow_uses_the_selected_preset(run_cli, get_estimator):
    run_cli("flow", "a.png", "b.png", "--output=x.flo", "--preset=fast")
    flow, _ = read_flow("x.flo")
    np.testing.assert_array_equal(flow, get_estimator("fast")("a.png", "b.png").flow)
    assert not np.array_equal(flow, get_estimator("balanced")("a.png", "b.png").flow)


def test_flow_sorts_frames_naturally_and_uses_one_color_scale(frames_directory, run_cli):
    run_cli("flow", frames_directory, "--output=out", "--backward=back", "--confidence=confidence", "--picture=color")
    assert read_median_motions("out") == FRAME_MOTIONS
    assert read_median_motions("back") == [[-1, 0], [-2, 0], [-3, 0]]
    greens = [np.median(images.read_image(path)[..., 1]) for path in sorted(Path("color").glob("*.png"))]
    assert greens[0] > greens[1] + 50
    assert greens[1] > greens[2] + 50


def test_flow_resumes_an_interrupted_run(frames_directory, run_cli):
    run_cli("flow", frames_directory, "--output=out")
    kept_path, *deleted_paths = sorted(Path("out").glob("*.flo"))
    modification_time = kept_path.stat().st_mtime_ns
    for path in deleted_paths:
        path.unlink()
    for _ in range(2):
        assert "3 flow files" in run_cli("flow", frames_directory, "--output=out").out
    assert kept_path.stat().st_mtime_ns == modification_time
    assert read_median_motions("out") == FRAME_MOTIONS


def test_flow_rejects_an_output_directory_of_another_preset_or_input(
    frames_directory, run_cli, run_cli_expecting_error
):
    arguments = ("flow", frames_directory, "--output=out")
    run_cli(*arguments)
    assert "differ in preset" in run_cli_expecting_error(*arguments, "--preset=fast")
    images.write_image(frames_directory / "f10.bmp", samples.make_texture(64, 96, seed=3))
    assert "input frames" in run_cli_expecting_error(*arguments)


def test_flow_rejects_a_frame_of_another_size(frames_directory, run_cli_expecting_error):
    images.write_image(frames_directory / "f11.png", samples.make_texture(64, 90))
    assert "f11.png is 90x64" in run_cli_expecting_error("flow", frames_directory, "--output=out")


def test_flow_reads_a_video_and_writes_a_visualization_video(run_cli, estimator):
    write_video(Path("клип.avi"), samples.make_translating_frames(5), frame_rate=12)
    run_cli("flow", "клип.avi", "--output=out", "--picture=color.mp4")
    assert read_median_motions("out") == [[7, -3]] * 4
    visualization = open_frame_sequence("color.mp4")
    assert len(list(visualization.read_frames())) == 4
    assert visualization.frame_rate == 12
    streamed_flows = [result.flow for result in estimator.stream("клип.avi")]
    np.testing.assert_array_equal(streamed_flows, read_flows("out"))


def test_flow_prints_the_device_for_a_sequence(frames_directory, run_cli, monkeypatch):
    arguments = ("flow", frames_directory, "--output=out")
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda device_type: [])
    monkeypatch.setattr("shutil.which", lambda program: f"/usr/bin/{program}")
    assert run_cli(*arguments).out.startswith("device: CPU; TensorFlow cannot use this machine's GPU")
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda device_type: ["GPU:0"])
    monkeypatch.setattr("tensorflow.config.experimental.get_device_details", lambda gpu: {"device_name": "H100"})
    assert run_cli(*arguments).out.startswith("device: GPU (H100)")
