"""`tfflow track`, with an estimator whose flow is known."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.applications.test_tracking import POINTS, FakeEstimator, compute_expected_positions, make_indexed_frames
from tfflow.applications import tracking
from tfflow.inference import estimator as estimator_module
from tfflow.io.images import write_image
from tfflow.io.sources import read_frames

FRAME_COUNT = 10


@pytest.fixture(autouse=True)
def enter_directory_with_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(estimator_module, "load_estimator", lambda *_: FakeEstimator(occluded_indices=[5]))
    for index, frame in enumerate(make_indexed_frames(FRAME_COUNT, hidden_indices=[5])):
        write_image(f"frames/{index}.png", frame)
    np.savetxt("points.csv", POINTS, delimiter=",")


def test_track_writes_a_csv_row_for_each_frame_and_point(run_cli):
    output = run_cli("track", "frames", "--points=points.csv", "--output=out/tracks.csv")
    table = np.genfromtxt("out/tracks.csv", delimiter=",", names=True).reshape(FRAME_COUNT, 2)
    assert table.dtype.names == ("frame", "point", "x", "y", "visible")
    assert_array_equal([table["frame"], table["point"]], np.indices(table.shape))
    assert_array_equal(table["visible"], table["frame"] != 5)
    assert_allclose(np.dstack([table["x"], table["y"]])[6:], compute_expected_positions(FRAME_COUNT)[6:], atol=0.05)
    assert "2 points in 10 frames" in output.out


def test_track_writes_the_tracks_of_a_grid_as_npz(run_cli):
    run_cli("track", "frames", "--grid_spacing=60", "--output=tracks.NPZ")
    with np.load("tracks.NPZ") as arrays:
        assert_array_equal(arrays["positions"][0], np.float32([[30, 24], [90, 24], [150, 24]]), strict=True)
        assert_array_equal(arrays["visible"][-1], [True, True, False], strict=True)


def test_track_draws_only_the_visible_points(run_cli):
    run_cli("track", "frames", "--points=points.csv", "--picture=tracks.mp4")
    images = list(read_frames("tracks.mp4"))
    x, y = np.rint(compute_expected_positions(FRAME_COUNT)[-1, 0]).astype(int)
    assert len(images) == FRAME_COUNT
    assert images[-1][y, x].max() > 100
    assert np.ptp(images[5][8:]) < 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frames"], "--output is required"),
        (["missing.mp4", "--output=out.csv"], "missing.mp4: no such file"),
        (["frames", "--output=out.txt"], "out.txt: --output must end in .csv or .npz"),
        (["frames", "--output=out.csv", "--picture=out.png"], "out.png: a video's name must end in"),
        (["frames", "--output=points.csv", "--points=points.csv"], "would overwrite an input"),
        (["frames", "--output=out.csv", "--points=points.csv", "--grid_spacing=8"], "exclude each other"),
        (["frames", "--output=out.csv", "--points=outside.csv"], "outside.csv: point 0, (5, 100), is outside"),
        (["frames", "--output=out.csv", "--points="], "--points is required"),
        (
            ["frames", "--output=out.csv", "--grid_spacing=1"],
            "--grid_spacing=1: 7,680 points exceed the limit of 1,000",
        ),
    ],
)
def test_track_rejects_invalid_arguments(run_cli_expecting_error, monkeypatch, arguments, message):
    monkeypatch.setattr(tracking, "_MAX_POINT_COUNT", 1000)
    Path("outside.csv").write_text("5,100")
    assert message in run_cli_expecting_error("track", *arguments)
    assert not list(Path().glob("out.*"))


def test_track_writes_nothing_if_a_frame_is_corrupt(run_cli_expecting_error):
    Path("frames/7.png").write_bytes(b"corrupt")
    assert "7.png" in run_cli_expecting_error("track", "frames", "--output=out.csv", "--picture=out.mp4")
    assert sorted(path.name for path in Path().iterdir()) == ["frames", "points.csv"]
