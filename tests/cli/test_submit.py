"""The submission files of each benchmark."""

import zipfile

import numpy as np
import pytest

from tests import samples
from tfflow import read_flow
from tfflow.evaluation.submission import plan_submission, write_submission


def estimate_constant_flow(frame1, _frame2):
    height, width = frame1.pixels.shape[:2]
    return samples.make_constant_flow((1, -2), height, width)


@pytest.mark.parametrize(
    ("dataset", "camera", "name_prefix", "pair_count"),
    [("kitti2012", "image_0", "", 195), ("kitti2015", "image_2", "flow/", 200)],
)
def test_kitti_submission_is_a_zip_of_all_pairs(
    tmp_path, run_cli_expecting_error, dataset, camera, name_prefix, pair_count
):
    image_directory = tmp_path / "testing" / camera
    output_path = tmp_path / "upload.zip"
    widths = [9 + index % 4 for index in range(pair_count)]
    for index, width in enumerate(widths):
        prefix = image_directory / f"{index:06d}"
        samples.write_pair(f"{prefix}_10.png", f"{prefix}_11.png", height=8, width=width)

    pairs = plan_submission(dataset, tmp_path, output_path)
    clipped_count = write_submission(dataset, pairs, estimate_constant_flow, output_path)
    assert clipped_count == 0
    with zipfile.ZipFile(output_path) as archive:
        assert archive.namelist() == [f"{name_prefix}{index:06d}_10.png" for index in range(pair_count)]
        for name, width in zip(archive.namelist(), widths, strict=True):
            flow, _ = read_flow(archive.extract(name, tmp_path / "extracted"))
            np.testing.assert_array_equal(flow, samples.make_constant_flow((1, -2), height=8, width=width))

    (image_directory / "000007_11.png").unlink()
    message = run_cli_expecting_error("submit", f"--dataset={dataset}", f"--root={tmp_path}", f"--output={output_path}")
    assert "000007_11.png" in message


def test_sintel_submission_has_a_directory_for_each_pass(tmp_path, run_cli, shared_estimator):
    samples.write_sintel(tmp_path, scenes=("tiger",))
    (tmp_path / "training").rename(tmp_path / "test")
    output_directory = tmp_path / "upload"
    run_cli("submit", "--dataset=sintel", f"--root={tmp_path}", f"--output={output_directory}")
    paths = sorted(path for path in output_directory.rglob("*") if path.is_file())
    assert paths == [
        output_directory / f"{render_pass}/tiger/frame{number:04d}.flo"
        for render_pass in ("clean", "final")
        for number in (1, 2)
    ]
    assert np.median(samples.compute_epe(read_flow(paths[0])[0])) < 0.1
