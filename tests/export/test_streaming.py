"""The streaming exports, through the loops in the docs and through the browser example. They share one conversion."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import tfflow
from tests import samples
from tfflow.cli.main import run_command_line
from tfflow.inference.estimator import load_estimator
from tfflow.models import registry
from tfflow.runtime.execution import ExecutionMode

ROOT = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = ROOT / "examples/browser"
HEIGHT = 70
WIDTH = 150
FILE_NAMES = {"litert": "stream.tflite", "onnx": "stream.onnx"}
CAMERA_SHIFT = (2, -1)
VIDEO_SHIFT = (-1, 2)
BROWSER_TIMEOUT_MS = 60_000


@pytest.fixture(scope="module", autouse=True)
def shorten_realtime_preset():
    """Keeps one update of the coarsest level, which is faster to convert."""
    presets = registry.ARCHITECTURES["pyramid"].presets
    preset = presets["realtime"]
    stage = dataclasses.replace(preset.stages[0], updates=preset.stages[0].updates[:1])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(
            presets, "realtime", dataclasses.replace(preset, stages=(stage,), variational_update_count=0)
        )
        yield


@pytest.fixture(scope="module")
def get_export(tmp_path_factory):
    """Returns a function that gets the path of a format's streaming export, which it converts on the first call."""

    @functools.cache
    def export_model(format_name):
        path = tmp_path_factory.mktemp(format_name) / FILE_NAMES[format_name]
        flags = {"format": format_name, "size": f"{WIDTH}x{HEIGHT}", "preset": "realtime", "output": path}
        assert run_command_line(["export", "--streaming", *samples.format_flags(flags)]) == 0
        return path

    return export_model


@pytest.fixture
def documented_example(format_name, get_export, monkeypatch):
    """Executes the code block of docs/serving.md that loads the format's export, and returns its global variables."""
    monkeypatch.chdir(get_export(format_name).parent)
    code_blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in code_blocks if FILE_NAMES[format_name] in block]
    namespace = {}
    exec(code, namespace)
    return namespace


@pytest.fixture(scope="module")
def frames():
    """Returns two shots with opposite motion, whose last frame is repeated."""
    shot1 = samples.make_translating_frames(3, HEIGHT, WIDTH, shift=(7, -3))
    shot2 = samples.make_translating_frames(2, HEIGHT, WIDTH, shift=(-4, 2), seed=1)
    return [*shot1, *shot2, shot2[-1]]


@pytest.fixture(scope="module")
def expected_results(frames):
    return list(load_estimator(None, "realtime", ExecutionMode.EAGER).stream(frames))


@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_documented_loop_matches_stream(documented_example, frames, expected_results):
    outputs = list(documented_example["stream_flow"](frames))
    assert np.median(samples.compute_epe(outputs[0][0], (7, -3))) < 2
    for (flow, confidence, occlusion), expected in zip(outputs, expected_results, strict=True):
        assert samples.is_same_flow(flow, expected.flow)
        np.testing.assert_allclose(confidence, expected.confidence, atol=0.01)
        assert occlusion.dtype == bool
        assert (occlusion == expected.occlusion).mean() > 0.999


@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_interleaved_videos_share_one_file(documented_example, frames, expected_results):
    stream_flow = documented_example["stream_flow"]
    outputs = list(zip(stream_flow(frames[:3]), stream_flow(frames[3:]), strict=True))
    for index, ((flow1, _, _), (flow2, _, _)) in enumerate(outputs):
        assert samples.is_same_flow(flow1, expected_results[index].flow)
        assert samples.is_same_flow(flow2, expected_results[index + 3].flow)


@pytest.mark.parametrize("format_name", ["onnx"])
def test_first_call_returns_zeros_under_documented_names(documented_example, frames):
    session = documented_example["session"]
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    names = ["flow", "confidence", "occlusion", "next_state"]
    *outputs, next_state = session.run(names, {"image": np.float32(frames[:1]), "state": state})
    for output in outputs:
        np.testing.assert_array_equal(output, 0)
    assert next_state.shape == state.shape


def write_translating_video(path, *, shift, codec):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=5, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for frame in samples.make_translating_frames(20, HEIGHT, WIDTH, shift=shift):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Starts headless Chromium, whose camera shows a texture that moves by `CAMERA_SHIFT`."""
    chromium_path = shutil.which("chromium")
    if not (chromium_path and shutil.which("node") and (EXAMPLE_DIRECTORY / "node_modules").is_dir()):
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("needs chromium and node on PATH, and `npm ci` in examples/browser")
    camera_path = tmp_path_factory.mktemp("camera") / "camera.y4m"
    write_translating_video(camera_path, shift=CAMERA_SHIFT, codec="rawvideo")
    arguments = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={camera_path}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=arguments)


@pytest.fixture(scope="module")
def page(browser, get_export):
    """Opens the example, which its own server serves on a free loopback port."""
    command = ["node", EXAMPLE_DIRECTORY / "server.js", f"--model={get_export('onnx')}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page = browser.new_page(permissions=["camera"])
            page.set_default_timeout(BROWSER_TIMEOUT_MS)
            expect.set_options(timeout=BROWSER_TIMEOUT_MS)
            page.goto(server.stdout.readline().strip())
            expect(page.get_by_role("status")).to_have_text("Choose a video file or the camera.")
            yield page
        finally:
            server.terminate()


# Resolves once the median hue of the flow canvas is within 20 degrees of that of an RGB color. Dropped frames change
# only the saturation.
HAS_FLOW_HUE = """(color) => {
  const getHue = ([red, green, blue]) => Math.atan2(Math.sqrt(3) * (green - blue), 2 * red - green - blue);
  const canvas = document.getElementById("flow");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const getMedian = (channel) => data.filter((_, index) => index % 4 === channel).sort()[data.length >> 3];
  return Math.cos(getHue([0, 1, 2].map(getMedian)) - getHue(color)) > Math.cos(Math.PI / 9);
}"""


def wait_until_page_shows_motion(page, shift):
    expect(page.locator("#metrics")).to_contain_text(re.compile(r"^\d+\.\d frames/s"))
    color = tfflow.colorize(np.float32([[shift]]))[0, 0]
    page.wait_for_function(HAS_FLOW_HUE, arg=color.tolist(), polling=100)


def test_page_shows_flow_and_frame_rate_of_camera_then_video_file(page, tmp_path):
    assert page.evaluate("crossOriginIsolated")
    page.get_by_role("button", name="Use the camera").click()
    wait_until_page_shows_motion(page, CAMERA_SHIFT)
    write_translating_video(tmp_path / "clip.webm", shift=VIDEO_SHIFT, codec="libvpx-vp9")
    page.get_by_label("Video file").set_input_files(tmp_path / "clip.webm")
    expect(page.get_by_role("status")).to_have_text(f"clip.webm at {WIDTH}x{HEIGHT}")
    wait_until_page_shows_motion(page, VIDEO_SHIFT)


def test_page_names_file_that_is_no_video(page):
    page.get_by_label("Video file").set_input_files({"name": "notes.mp4", "mimeType": "video/mp4", "buffer": b"text"})
    expect(page.get_by_role("status")).to_contain_text("notes.mp4: ")


def test_page_renders_flow_like_colorize(page):
    flow = np.random.default_rng(0).normal(0, 4, (5, 9, 2)).astype(np.float32)
    script = """async (flow) => {
      const image = new ImageData(9, 5);
      (await import("./rendering.js")).renderFlow(image, flow, 6);
      return Array.from(image.data);
    }"""
    rgba = np.reshape(page.evaluate(script, flow.ravel().tolist()), (5, 9, 4))
    np.testing.assert_allclose(rgba[..., :3], tfflow.colorize(flow, scale=6), atol=1)
