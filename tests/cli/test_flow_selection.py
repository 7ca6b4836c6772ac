"""Which pairs of a sequence `tfflow flow` computes, and in which format it stores them."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest

import tfflow
from tests import samples
from tests.io.video_samples import make_clip
from tfflow.io import images
from tfflow.io.frames import SelectionConfig
from tfflow.io.result_files import get_denseflow_names, read_denseflow, write_denseflow
from tfflow.io.video.reader import read_frames

pytestmark = pytest.mark.usefixtures("shared_estimator")
FLOW_COMMAND = ("flow", "--output=out", "--preset=fast")
FRAMES = samples.make_translating_frames(9, shift=(2, -1))


@pytest.fixture(autouse=True)
def enter_directory_with_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, frame in enumerate(FRAMES):
        images.write_image(f"frames/{index:03d}.png", frame)


def read_median_motions():
    flows = {path.name: tfflow.read_flow(path)[0] for path in sorted(Path("out").glob("0*"))}
    return {name: tuple(np.rint(np.median(flow, axis=(0, 1)))) for name, flow in flows.items()}


def list_denseflow_names():
    return sorted(path.name for path in Path("out").glob("f*"))


def count_video_frames(path):
    return len(list(read_frames(Path(path))))


@pytest.mark.parametrize("seed", range(20))
def test_iterate_pairs_yields_the_selected_pairs_whose_frames_exist(seed):
    rng = np.random.default_rng(seed)
    gap, step = rng.integers(1, 5, size=2).tolist()
    start = int(rng.integers(6))
    existing_indices = np.flatnonzero(rng.random(30) < 0.8).tolist()
    selection = SelectionConfig(gap=gap, step=step, start=start, stop=25)
    pairs = selection.iterate_pairs((index, f"frame {index}") for index in existing_indices)
    expected = [
        (index, f"frame {index}", f"frame {index + gap}")
        for index in range(start, 25 - gap, step)
        if index in existing_indices and index + gap in existing_indices
    ]
    assert list(pairs) == expected


def test_flow_resumes_and_extends_a_range_with_gap_and_step(run_cli, run_cli_expecting_error):
    make_clip(Path("a.mp4"), FRAMES)
    arguments = (*FLOW_COMMAND, "a.mp4", "--gap=2", "--step=3", "--start=1", "--format=npy")
    run_cli(*arguments, "--stop=6")
    assert read_median_motions() == {"0000001.npy": (4, -2)}
    flow_path = Path("out/0000001.npy")
    flow_path.write_bytes(flow_path.read_bytes()[:-4])
    run_cli(*arguments, "--picture=c.mp4")
    assert read_median_motions() == {"0000001.npy": (4, -2), "0000004.npy": (4, -2)}
    assert count_video_frames("c.mp4") == 2
    assert "differ in gap" in run_cli_expecting_error(*arguments, "--gap=1")
    assert "differ in format" in run_cli_expecting_error(*arguments, "--format=flo")


def test_flow_reads_only_the_frames_of_a_pattern_and_downscales_them(run_cli):
    for unmatched_name in ("1.png", "0004.png", "mask.png"):
        images.write_image(f"frames/{unmatched_name}", np.zeros_like(FRAMES[0]))
    run_cli(*FLOW_COMMAND, "frames/%03d.png", "--gap=4", "--step=4", "--short_side=32")
    assert read_median_motions() == {"0000000_000.flo": (4, -2), "0000004_004.flo": (4, -2)}
    assert tfflow.read_flow("out/0000000_000.flo")[0].shape == (32, 48, 2)


def test_jpg_format_uses_the_denseflow_layout_and_reports_clipped_vectors(run_cli):
    output = run_cli(*FLOW_COMMAND, "frames", "--format=jpg", "--bound=5", "--gap=3", "--step=4")
    assert list_denseflow_names() == [f"flow_{axis}_p3_{index:05d}.jpg" for axis in "xy" for index in (0, 1)]
    u_levels = cv2.imread("out/flow_x_p3_00001.jpg", cv2.IMREAD_UNCHANGED)
    v_levels = cv2.imread("out/flow_y_p3_00001.jpg", cv2.IMREAD_UNCHANGED)
    assert u_levels.shape == (64, 96)
    assert np.median(u_levels) == 255
    assert np.median(v_levels) == pytest.approx(51, abs=3)
    clipped_count = int(re.search(r"clipped ([\d,]+)", output.err)[1].replace(",", ""))
    assert 0.9 < clipped_count / (2 * 64 * 96) <= 1


def test_jpg_resume_renames_the_files_of_earlier_releases(run_cli):
    arguments = (*FLOW_COMMAND, "frames", "--format=jpg", "--gap=2", "--step=4")
    run_cli(*arguments, "--stop=3")
    for axis in "xy":
        Path(f"out/flow_{axis}_p2_00000.jpg").rename(f"out/flow_{axis}_00000.jpg")
    modification_time = Path("out/flow_y_00000.jpg").stat().st_mtime_ns
    Path("frames/008.png").unlink()
    run_cli(*arguments)
    assert list_denseflow_names() == sorted([*get_denseflow_names(0, gap=2), *get_denseflow_names(1, gap=2)])
    assert Path("out/flow_y_p2_00000.jpg").stat().st_mtime_ns == modification_time


def test_write_denseflow_quantizes_like_denseflow():
    paths = [Path(name) for name in get_denseflow_names(0)]
    assert paths == [Path("flow_x_00000.jpg"), Path("flow_y_00000.jpg")]
    for vector, expected_levels, clipped_count in (((0, -20), [128, 0], 0), ((7.3, 20.1), [174, 255], 64)):
        flow = samples.make_constant_flow(vector, height=8, width=8)
        assert write_denseflow(paths, flow, bound=20) == clipped_count
        assert [images.read_image(path)[0, 0, 0] for path in paths] == expected_levels
    np.testing.assert_allclose(read_denseflow(paths, bound=20)[0, 0], (7.3, 20), atol=0.08)


def test_picture_flag_needs_no_output_and_leaves_no_other_files(run_cli):
    run_cli("flow", "frames", "--stop=3", "--picture=c.mp4", "--preset=fast")
    run_cli("flow", "frames/000.png", "frames/001.png", "--picture=p.png", "--preset=fast", "--short_side=32")
    assert sorted(path.name for path in Path().iterdir()) == ["c.mp4", "frames", "p.png"]
    assert count_video_frames("c.mp4") == 2
    assert images.read_image("p.png").shape == (32, 48, 3)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("frames --start=8", "has no frame 9"),
        ("frames --start=4 --stop=5", "leaves no pair"),
        ("frames --gap=0", "--gap=0: must be from 1"),
        ("frames --bound=9", "only with --format=jpg"),
        ("frames/%02d.png", "this pattern has 0"),
        ("frames/%03d.png --output=frames --format=png", "already used for the frames"),
        ("frames/000.png frames/001.png --output=a.flo --gap=2", "--gap is for a video"),
        ("frames --table=t.xlsx", "--table writes a .csv"),
        ("frames/000.png frames/001.png --output=a.flo --table=t.csv", "--table is for a video"),
        ("same_stem", "same directory as a.avi"),
    ],
)
def test_flow_rejects_invalid_sequence_arguments(run_cli_expecting_error, arguments, expected_message):
    Path("same_stem").mkdir()
    for name in ("a.avi", "a.mp4"):
        Path("same_stem", name).touch()
    assert expected_message in run_cli_expecting_error(*FLOW_COMMAND, *arguments.split())
