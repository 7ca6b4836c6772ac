"""The vector files and quiver plots of `tfflow flow`."""

import os
from pathlib import Path

import mat4py
import numpy as np
import pytest

from tests import samples
from tfflow.inference import estimator as estimator_module
from tfflow.inference.result import Result
from tfflow.io import images
from tfflow.io.files import list_visible_names
from tfflow.io.result_files import is_complete_file

PAIR = ("flow", "frames/0.png", "frames/1.png")
UNITS = ("--grid_spacing=32", "--pixel_size=0.5", "--time_step=0.25")
EXPECTED_X = np.array([[8, 24, 40]] * 2)
EXPECTED_Y = np.array([[8] * 3, [24] * 3])
EXPECTED_U = EXPECTED_Y / 4
EXPECTED_V = EXPECTED_X / -8


class FakeEstimator:
    """Returns the flow (y / 16, -x / 32), with confidence 0.5."""

    def estimate_frames(self, frame1, frame2, previous_flow=None):
        y, x = np.indices(frame1.pixels.shape[:2], np.float32)
        flow = np.dstack([y / 16, x / -32])
        return Result(flow, np.full_like(x, 0.5), x < 0, backward_fn=lambda: -flow, cut_fn=lambda: False)


@pytest.fixture(autouse=True)
def enter_directory_with_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(estimator_module, "load_estimator", lambda *_: FakeEstimator())
    for index, frame in enumerate(samples.make_translating_frames(3)):
        images.write_image(f"frames/{index}.png", frame)


def read_csv(path):
    return np.genfromtxt(path, delimiter=",", names=True)


def test_csv_has_a_row_for_each_grid_point_in_physical_units(run_cli):
    run_cli(*PAIR, "--output=v.csv", *UNITS)
    table = read_csv("v.csv")
    assert table.dtype.names == ("x", "y", "u", "v", "confidence", "median_residual", "outlier")
    for name, expected in {"x": EXPECTED_X, "y": EXPECTED_Y, "u": EXPECTED_U, "v": EXPECTED_V}.items():
        np.testing.assert_array_equal(table[name], expected.ravel())
    np.testing.assert_array_equal(table["confidence"], 0.5)


def test_vtk_has_the_grid_geometry_and_big_endian_vectors(run_cli):
    run_cli(*PAIR, "--output=v.vtk", *UNITS)
    header, _, data = Path("v.vtk").read_bytes().partition(b"VECTORS velocity double\n")
    assert header.endswith(b"DIMENSIONS 3 2 1\nORIGIN 8.0 8.0 0\nSPACING 16.0 16.0 16.0\nPOINT_DATA 6\n")
    velocity = np.frombuffer(data, ">f8", count=18).reshape(2, 3, 3)
    np.testing.assert_array_equal(velocity, np.dstack([EXPECTED_U, EXPECTED_V, np.zeros((2, 3))]))


def test_mat_has_a_matrix_for_each_column_and_no_creation_time(run_cli):
    run_cli(*PAIR, "--output=v.mat", *UNITS)
    matrices = mat4py.loadmat("v.mat")
    assert list(matrices) == ["x", "y", "u", "v", "confidence", "median_residual", "outlier"]
    np.testing.assert_array_equal(matrices["u"], EXPECTED_U)
    assert Path("v.mat").read_bytes()[:116].rstrip() == b"MATLAB 5.0 MAT-file, written by tfflow"


def test_masked_points_have_no_vector(run_cli):
    mask = np.full((64, 96), 255, np.uint8)
    mask[:, 64:] = 0
    images.write_image("mask.png", mask)
    run_cli(*PAIR, "--output=v.csv", "--mask=mask.png", *UNITS)
    np.testing.assert_array_equal(np.isnan(read_csv("v.csv")["u"]), EXPECTED_X.ravel() == 40)


def test_sequence_divides_by_the_gap_and_writes_a_quiver_plot_for_each_pair(run_cli):
    run_cli("flow", "frames", "--output=out", "--format=csv", "--quiver=plots", "--gap=2", *UNITS)
    np.testing.assert_array_equal(read_csv("out/0000000_0.csv")["u"], EXPECTED_U.ravel() / 2)
    assert list_visible_names(Path("plots")) == ["0000000_0.png"]


@pytest.mark.parametrize("file_format", ["csv", "vtk", "mat"])
def test_resume_rewrites_only_a_truncated_vector_file(run_cli, run_cli_expecting_error, file_format):
    arguments = ("flow", "frames", "--output=out", f"--format={file_format}")
    run_cli(*arguments)
    intact_path, truncated_path = sorted(Path("out").glob("0*"))
    inode = intact_path.stat().st_ino
    data = truncated_path.read_bytes()
    for size in (len(data) - 1, data.rfind(b"\n", 0, -1) + 1, len(data) // 2, 0):
        os.truncate(truncated_path, size)
        assert not is_complete_file(truncated_path)
    run_cli(*arguments)
    assert truncated_path.read_bytes() == data
    assert intact_path.stat().st_ino == inode
    assert "differ in pixel_size" in run_cli_expecting_error(*arguments, "--pixel_size=2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*PAIR, "--output=v.flo", "--pixel_size=2"), "--pixel_size applies only to"),
        ((*PAIR, "--output=v.csv", "--time_step=0"), "--time_step=0.0: must be from"),
        ((*PAIR, "--output=v.csv", "--pixel_size=nan"), "--pixel_size=nan: must be from"),
        ((*PAIR, "--output=v.csv", "--short_side=32"), "would change the pixel size"),
        ((*PAIR, "--output=v.csv", "--backward=b.csv"), "b.csv: a flow file's name"),
        ((*PAIR, "--quiver=q.pdf"), "q.pdf: an image's name"),
        (("flow", "frames", "--output=v.csv"), "specify a directory"),
        (("flow", "frames", "--output=out", "--format=mat", "--picture=a.mp4"), "--picture needs dense flow"),
    ],
)
def test_flow_rejects_inconsistent_vector_flags(run_cli_expecting_error, arguments, message):
    assert message in run_cli_expecting_error(*arguments)
    assert os.listdir() == ["frames"]
