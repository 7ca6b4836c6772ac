"""`tfflow flow` on corrupt or unusual sequences, and on output directories that are locked or partly written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

import tfflow
from tests import samples
from tests.io.video_samples import make_clip, zero_bytes
from tfflow.io import images
from tfflow.io.files import lock_directory
from tfflow.io.video.reader import read_frames
from tfflow.models.config import COLD_START_INTERVAL

pytestmark = pytest.mark.usefixtures("shared_estimator")
FLOW_COMMAND = ("flow", "--output=out", "--preset=fast")


@pytest.fixture(autouse=True)
def enter_directory_with_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, frame in enumerate(samples.make_translating_frames(5)):
        images.write_image(f"frames/{index}.png", frame)


def read_flows_by_index(directory="out"):
    return {int(path.name[:7]): tfflow.read_flow(path)[0] for path in sorted(Path(directory).glob("*.flo"))}


def read_median_errors(directory="out"):
    return [np.median(samples.compute_epe(flow)) for flow in read_flows_by_index(directory).values()]


def find_cold_start(pair_index, existing_indices):
    """Finds the last pair up to `pair_index` that follows a gap or is a scheduled cold start."""
    while pair_index - 1 in existing_indices and pair_index % COLD_START_INTERVAL != 0:
        pair_index -= 1
    return pair_index


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9"), ("a.mkv", "libx264"), ("a.ts", "libx264")]
)
def test_flow_computes_the_intact_pairs_of_a_corrupt_video_and_fails(
    get_estimator, run_cli_expecting_error, name, codec
):
    video_path = make_clip(Path(name), samples.make_translating_frames(48, 32, 64, shift=(2, -1)), codec)
    intact_frames = [frame.pixels for frame in read_frames(video_path)]
    zero_bytes(video_path).replace(video_path)
    for _ in range(2):
        message = run_cli_expecting_error(*FLOW_COMMAND, name, "--picture=c.mp4")
        assert message.startswith(f"tfflow: {name}: frames ")

    flows = read_flows_by_index()
    assert 0 in flows
    assert 46 in flows
    assert len(flows) < 45
    estimator = get_estimator("fast")
    boundary_indices = [index for index in flows if index - 1 not in flows or index + 1 not in flows]
    for index in boundary_indices:
        *_, expected = estimator.stream(intact_frames[find_cold_start(index, flows) : index + 2])
        np.testing.assert_array_equal(flows[index], expected.flow)
    is_rendered = [frame.pixels.max() > 128 for frame in read_frames(Path("c.mp4"))]
    assert is_rendered == [index in flows for index in range(47)]
    with pytest.raises(tfflow.InputError, match="are corrupt"):
        list(estimator.stream(name))


def test_flow_with_realtime_writes_and_resumes_the_flow_of_separate_calls(get_estimator, run_cli):
    frames = samples.make_translating_frames(6, 180, 320)
    frames = [frames[index] for index in (0, 1, 3, 2, 5)]
    for index, frame in enumerate(frames):
        images.write_image(f"frames/{index}.png", frame)
    command = ("flow", "frames", "--output=out", "--preset=realtime")
    run_cli(*command)
    sorted(Path("out").glob("*.flo"))[2].unlink()
    run_cli(*command)

    flows = read_flows_by_index()
    assert list(flows) == [0, 1, 2, 3]
    for index, flow in flows.items():
        np.testing.assert_array_equal(flow, get_estimator("realtime")(*frames[index : index + 2]).flow)


def test_flow_accepts_a_variable_frame_rate_and_longer_audio(run_cli):
    frames = samples.make_translating_frames(5)
    make_clip(Path("a.mkv"), frames, timestamps_ms=[0, 40, 80, 400, 440], audio_seconds=3.0)
    assert run_cli(*FLOW_COMMAND, "a.mkv").err == ""
    assert len(read_flows_by_index()) == 4


def test_flow_recovers_motion_from_a_narrow_16_bit_range(run_cli):
    frames = [7970 + frame[..., 0].astype(np.uint16) * 100 // 255 for frame in samples.make_translating_frames(3)]
    make_clip(Path("a.mkv"), frames, "ffv1", pixel_format="gray16le", source_format="gray16le")
    run_cli(*FLOW_COMMAND, "a.mkv")
    errors = read_median_errors()
    assert len(errors) == 2
    assert max(errors) < 0.3


def test_flow_rejects_a_video_that_changes_size(run_cli_expecting_error):
    parts = [make_clip(Path(f"{width}.h264"), samples.make_translating_frames(2, width=width)) for width in (96, 80)]
    Path("a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert "frame 2 of a.h264 is 80x64" in run_cli_expecting_error(*FLOW_COMMAND, "a.h264")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such names")
def test_flow_accepts_file_names_that_are_not_utf8():
    name = os.fsdecode("café".encode("latin-1"))
    make_clip(Path("a.mp4"), samples.make_shifted_pair()).rename(f"{name}.mp4")  # one pair needs no tracing
    arguments = ["flow", f"{name}.mp4", f"--output={name}", f"--picture={name}.webm", "--preset=fast"]
    subprocess.run([sys.executable, "-m", "tfflow", *arguments], check=True)
    assert max(read_median_errors(name)) < 0.5
    assert len(list(read_frames(Path(f"{name}.webm")))) == 1


def test_flow_accepts_nan_in_a_float_tiff_only_under_a_mask(run_cli, run_cli_expecting_error):
    stack = np.stack(samples.make_translating_frames(3))[..., 0].astype(np.float32)
    stack[:, :, 70:] = np.nan
    tifffile.imwrite("stack.tif", stack, photometric="minisblack")
    mask = np.zeros((64, 96), np.uint8)
    mask[:, :70] = 255
    images.write_image("mask.png", mask)
    arguments = (*FLOW_COMMAND, "stack.tif", "--confidence=confidence")
    assert "page 1 of stack.tif: has NaN" in run_cli_expecting_error(*arguments)

    run_cli(*arguments, "--mask=mask.png")
    confidence = images.read_image("confidence/0000001.png")
    np.testing.assert_array_equal(confidence[:, 70:], 0)
    assert confidence[:, :60].mean() > 200
    errors = [np.median(samples.compute_epe(flow[:, :60])) for flow in read_flows_by_index().values()]
    np.testing.assert_array_less(errors, [0.3, 0.3])

    mask[:, :4] = 0
    images.write_image("mask.png", mask)
    assert "differ in mask" in run_cli_expecting_error(*arguments, "--mask=mask.png")


def test_flow_rejects_a_broken_link_and_a_duplicate_frame(run_cli_expecting_error):
    Path("frames/5.png").symlink_to("missing.png")
    assert "5.png: is a broken symbolic link" in run_cli_expecting_error(*FLOW_COMMAND, "frames")
    Path("frames/5.png").unlink()
    shutil.copy("frames/1.png", "frames/1.jpg")
    assert "1.jpg: names the same frame as 1.png" in run_cli_expecting_error(*FLOW_COMMAND, "frames")
    assert not Path("out").exists()


def test_commands_reject_an_output_directory_while_it_is_locked(run_cli, run_cli_expecting_error):
    expected_message = "out: is in use by another run"
    with lock_directory(Path("out")):
        assert expected_message in run_cli_expecting_error(*FLOW_COMMAND, "frames")
        assert expected_message in run_cli_expecting_error("convert", "--dataset=synthetic", "--output=out")
    run_cli(*FLOW_COMMAND, "frames")


def test_resume_rewrites_only_incomplete_files_and_deletes_temporary_ones(run_cli):
    arguments = (*FLOW_COMMAND, "frames", "--confidence=confidence")
    run_cli(*arguments)
    expected_flows = read_flows_by_index()
    paths = sorted(Path("out").glob("*.flo"))
    modification_time = paths[2].stat().st_mtime_ns
    paths[0].write_bytes(b"")
    paths[1].write_bytes(paths[1].read_bytes()[:-8])
    Path("confidence/0000003_3.png").write_bytes(b"")
    Path(f"out/.partial-{'a' * 32}.flo").write_bytes(b"PIEH")

    run_cli(*arguments)
    np.testing.assert_equal(read_flows_by_index(), expected_flows)
    assert paths[2].stat().st_mtime_ns == modification_time
    assert images.read_image("confidence/0000003_3.png").mean() > 128
    assert sorted(path.name for path in Path("out").glob(".*")) == [".tfflow.json", ".tfflow.rows"]


@pytest.mark.parametrize(("is_restored", "expected_dx"), [(True, [7, 7, 7, 7]), (False, [7, 7, 14])])
def test_flow_resumes_after_a_corrupt_frame_is_restored_or_deleted(
    run_cli, run_cli_expecting_error, is_restored, expected_dx
):
    frame_path = Path("frames/3.png")
    intact_bytes = frame_path.read_bytes()
    frame_path.write_bytes(intact_bytes[:100])
    assert "3.png: is not an image" in run_cli_expecting_error(*FLOW_COMMAND, "frames")
    modification_time = Path("out/0000001_1.flo").stat().st_mtime_ns
    if is_restored:
        frame_path.write_bytes(intact_bytes)
    else:
        frame_path.unlink()
    run_cli(*FLOW_COMMAND, "frames")
    assert Path("out/0000001_1.flo").stat().st_mtime_ns == modification_time
    assert [round(np.median(flow[..., 0])) for flow in read_flows_by_index().values()] == expected_dx


def test_flow_does_not_replace_flow_files_that_it_did_not_write(run_cli_expecting_error):
    tfflow.write_flow("out/0000000_0.flo", samples.make_constant_flow((1, 1)))
    assert "contains other files, such as 0000000_0.flo" in run_cli_expecting_error(*FLOW_COMMAND, "frames")
    assert os.listdir("out") == ["0000000_0.flo"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_flow_memory_does_not_grow_with_video_length():
    code = """
import dataclasses, gc, sys
gc.set_threshold(2000, 10, 10)  # Python's default
sys.path.append(sys.argv.pop())
from tests.samples import read_peak_memory_bytes
from tfflow.cli.main import run_command_line
from tfflow.models.pyramid.config import FLOW_MODEL_PRESETS
from tfflow.sequence import pair_outputs

# Downscaled frames are quicker.
FLOW_MODEL_PRESETS["fast"] = dataclasses.replace(FLOW_MODEL_PRESETS["fast"], min_pixels=0)
write_results = pair_outputs.write_results
peaks = []

def record_peak_and_write(arrays_by_path):
    peaks.append(read_peak_memory_bytes())
    return write_results(arrays_by_path)

pair_outputs.write_results = record_peak_and_write
assert run_command_line(sys.argv[1:]) == 0
print(peaks[10], peaks[40], peaks[-1])
"""
    frames = samples.make_translating_frames(300, 160, 256, shift=(1, 0))
    make_clip(Path("long.avi"), frames, "mjpeg")
    repository = Path(__file__).parents[2]
    command = [sys.executable, "-c", code, *FLOW_COMMAND, "long.avi", repository]
    stdout = subprocess.run(command, capture_output=True, check=True).stdout
    peak_at_10, peak_at_40, final_peak = map(int, stdout.split()[-3:])
    assert final_peak < 1.1 * peak_at_10
    assert final_peak - peak_at_40 < 0.7 * sum(frame.nbytes for frame in frames[40:])
