"""The scene cuts that `tfflow flow` prints, and the statistics that --table stores for each pair."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples
from tests.io.video_samples import make_clip
from tfflow.io import images
from tfflow.io.video.reader import read_frames

pytestmark = pytest.mark.usefixtures("shared_estimator")
FLOW_COMMAND = ("flow", "--preset=fast")
CUT_INDEX = 2


@pytest.fixture(autouse=True)
def enter_directory_with_video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_clip(Path("a.mkv"), samples.make_two_shots(), timestamps_ms=[0, 40, 400, 440, 480, 520])


def read_table_columns():
    with Path("t.csv").open(encoding="utf-8") as file:
        return {name: values for name, *values in zip(*csv.reader(file), strict=True)}


def assert_table_matches_video(columns):
    assert columns["frame"] == list("01234")
    assert columns["cut"] == list("00100")
    np.testing.assert_allclose(np.float64(columns["seconds"]), [0, 0.04, 0.4, 0.44, 0.48])
    motion = np.float64(columns["motion"])
    confidence = np.float64(columns["confidence"])
    np.testing.assert_allclose(np.delete(motion, CUT_INDEX), np.sqrt([58, 58, 5, 5]), atol=0.3)
    np.testing.assert_allclose(np.delete(confidence, CUT_INDEX), 1, atol=0.2)
    assert motion[CUT_INDEX] > 0
    assert 0 < confidence[CUT_INDEX] < np.delete(confidence, CUT_INDEX).min()


@pytest.mark.parametrize("beam_flags", [(), ("--beam_options=--runner=FnApiRunner",)], ids=["local", "beam"])
def test_resumed_run_prints_the_cut_and_writes_a_row_for_every_pair(run_cli, get_estimator, beam_flags):
    arguments = (*FLOW_COMMAND, "a.mkv", "--output=out", *beam_flags)
    run_cli(*arguments, "--stop=4")
    assert "1 cut: frame 2 (0.40 s)" in run_cli(*arguments, "--table=t.csv").out
    frames = [frame.pixels for frame in read_frames(Path("a.mkv"))]
    expected = get_estimator("fast")(frames[2], frames[3])
    assert samples.is_same_flow(tfflow.read_flow("out/0000002.flo")[0], expected.flow)
    assert_table_matches_video(read_table_columns())


def test_table_recomputes_truncated_statistics_without_rewriting_flow(run_cli):
    run_cli(*FLOW_COMMAND, "a.mkv", "--output=out")
    modification_time = Path("out/0000004.flo").stat().st_mtime_ns
    os.truncate("out/.tfflow.rows", 50)
    run_cli(*FLOW_COMMAND, "a.mkv", "--output=out", "--table=t.csv")
    assert_table_matches_video(read_table_columns())
    assert Path("out/0000004.flo").stat().st_mtime_ns == modification_time


def test_tree_table_needs_no_output_and_escapes_formula_like_names(run_cli):
    Path("set").mkdir()
    shutil.copy("a.mkv", "set/=1+1,é.mkv")
    assert "1 cut: frame 2 of set/=1+1,é.mkv" in run_cli(*FLOW_COMMAND, "set", "--table=t.csv").out
    columns = read_table_columns()
    assert_table_matches_video(columns)
    assert set(columns["video"]) == {"./=1+1,é"}
    assert sorted(os.listdir()) == ["a.mkv", "set", "t.csv"]


def write_two_shots():
    for index, frame in enumerate(samples.make_two_shots(frames_per_shot=2)):
        images.write_image(f"frames/{index}.png", frame)


def test_table_of_image_files_has_no_timestamps_and_ignores_masked_pixels(run_cli):
    write_two_shots()
    mask = np.zeros((64, 96), np.uint8)
    mask[:, :60] = 255
    images.write_image("mask.png", mask)
    run_cli(*FLOW_COMMAND, "frames", "--table=t.csv", "--mask=mask.png", "--stop=2")
    columns = read_table_columns()
    assert columns["seconds"] == [""]
    assert float(columns["confidence"][0]) > 0.75


def test_flow_warns_about_a_pair_across_a_cut(run_cli):
    write_two_shots()
    assert "different shots" in run_cli(*FLOW_COMMAND, "frames/1.png", "frames/2.png", "--output=o.flo").err
