"""`tfflow evaluate` on each dataset layout, for a model and for the flow files of another method."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples
from tfflow import write_flow

pytestmark = pytest.mark.usefixtures("shared_estimator")
PREDICTIONS_FLAG = "--predictions=predictions"
KITTI_FLAGS = ("--dataset=kitti2015", "--root=dataset")


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_evaluation(run_cli):
    """Returns a function that runs `tfflow evaluate` and returns its decoded JSON file."""

    def evaluate_dataset(dataset, root, *flags):
        run_cli("evaluate", f"--dataset={dataset}", f"--root={root}", "--json=metrics.json", *flags)
        return json.loads(Path("metrics.json").read_text())

    return evaluate_dataset


@pytest.fixture
def kitti_root(tmp_path):
    return samples.write_kitti(tmp_path / "dataset")


@pytest.mark.parametrize("dataset", samples.LAYOUTS)
def test_evaluate_scores_the_true_motion_in_each_layout(tmp_path, run_evaluation, dataset):
    write_layout, pair_count = samples.LAYOUTS[dataset]
    metrics = run_evaluation(dataset, write_layout(tmp_path / "dataset"))
    assert metrics["pairs"] == pair_count
    assert 0 < metrics["epe"] < 0.3


@pytest.mark.parametrize("dataset", ["images", "synthetic"])
def test_evaluate_scores_generated_pairs(tmp_path, run_evaluation, dataset):
    samples.write_pair("a.png", "b.png")
    metrics = run_evaluation(dataset, tmp_path, "--pairs=4", "--height=128", "--width=192")
    assert metrics["pairs"] == 4
    assert 0 < metrics["outliers"] < 60


@pytest.mark.parametrize("hard_flag", ["--hard", "--nohard"])
def test_evaluate_defaults_to_a_seed_that_was_not_used_for_training(tmp_path, run_evaluation, hard_flag):
    arguments = ("synthetic", tmp_path, "--pairs=1", "--height=64", "--width=96", hard_flag)
    default_epe = run_evaluation(*arguments)["epe"]
    matching_seeds = [seed for seed in range(3) if run_evaluation(*arguments, f"--seed={seed}")["epe"] == default_epe]
    assert matching_seeds == [2]


def test_evaluate_writes_null_for_metrics_without_ground_truth(kitti_root, run_evaluation):
    shutil.rmtree(kitti_root / "training/flow_occ")
    metrics = run_evaluation("kitti2015", kitti_root)
    assert [metrics[name] for name in ("fl_all", "fl_bg", "fl_fg", "fl_all_noc")] == [None, None, None, 0]


@pytest.mark.parametrize("path_format", ["{}.png", "{}.flo", "flow/{}.png", "training/flow_noc/{}.png"])
def test_evaluate_finds_predictions_laid_out_like_the_ground_truth(kitti_root, run_evaluation, path_format):
    for index in range(3):
        path = Path("predictions", path_format.format(f"{index:06d}_10"))
        write_flow(path, samples.make_constant_flow((7 + 2 * index, -3)))
    metrics = run_evaluation("kitti2015", kitti_root, PREDICTIONS_FLAG)
    assert metrics["epe"] == pytest.approx(2)
    assert metrics["fl_all"] == pytest.approx(100 / 3)


def test_evaluate_accepts_predictions_for_one_sintel_pass(tmp_path, run_evaluation):
    root = samples.write_sintel(tmp_path / "dataset")
    shutil.copytree(root / "training/flow", "predictions/final")
    metrics = run_evaluation("sintel", root, PREDICTIONS_FLAG)
    assert metrics["pairs"] == 4
    assert metrics["final_epe"] == 0
    assert metrics["clean_epe"] is None


def test_evaluate_reports_the_density_of_sparse_predictions_and_rejects_empty_ones(
    kitti_root, run_evaluation, run_cli_expecting_error
):
    for index, valid_column_count in enumerate((96, 48, 24)):
        valid_mask = np.broadcast_to(np.arange(96) < valid_column_count, (64, 96))
        write_flow(f"predictions/{index:06d}_10.png", samples.make_constant_flow((7 + index, -3)), valid_mask)
    metrics = run_evaluation("kitti2015", kitti_root, PREDICTIONS_FLAG)
    rows = [(row["name"], row["density"], row["epe"]) for row in metrics["per_pair"]]
    assert rows == [("000000_10", 100, 0), ("000001_10", 50, 1), ("000002_10", 25, 2)]
    assert metrics["density"] == pytest.approx(175 / 3)
    assert metrics["predictions"] == "predictions"

    write_flow("predictions/000001_10.png", samples.make_constant_flow(np.nan))
    message = run_cli_expecting_error("evaluate", *KITTI_FLAGS, PREDICTIONS_FLAG)
    assert "000001_10.png: every vector is marked invalid" in message


def test_evaluate_rejects_a_missing_prediction(kitti_root, run_cli_expecting_error):
    write_flow("predictions/000000_10.png", samples.make_constant_flow())
    message = run_cli_expecting_error("evaluate", *KITTI_FLAGS, PREDICTIONS_FLAG)
    assert "2 of 3" in message
    assert "000001_10.png" in message


def test_evaluate_and_distractors_skip_and_list_corrupt_pairs(
    kitti_root, run_evaluation, run_cli, run_cli_expecting_error
):
    (kitti_root / "training/flow_occ/000000_10.png").write_bytes(b"corrupt")
    metrics = run_evaluation("kitti2015", kitti_root, "--preset=fast")
    assert metrics["pairs"] == 2
    assert metrics["model"] == "shipped"
    assert metrics["preset"] == "fast"
    assert "flow_occ/000000_10.png" in metrics["skipped"][0]
    assert "skipped 1 pair" in run_cli("distractors", *KITTI_FLAGS, "--samples=9").err
    for index in (1, 2):
        (kitti_root / f"training/image_2/{index:06d}_11.png").write_bytes(b"")
    assert "no pair can be read" in run_cli_expecting_error("evaluate", *KITTI_FLAGS)


def test_evaluate_reports_held_out_metrics_for_a_work_directory(kitti_root, run_evaluation, run_cli, light_presets):
    run_cli("convert", *KITTI_FLAGS, "--output=records")
    training_flags = ("--epochs=1", "--steps_per_epoch=1", "--anchors=8", "--init=shipped", "--nopanels")
    run_cli("train", "--data=records", "--workdir=run", "--stage=descriptors", *training_flags)
    (held_out_scene,) = json.loads(Path("records/manifest.json").read_text())["held_out"]

    metrics = run_evaluation("kitti2015", kitti_root, "--model=run/best", "--preset=fast", "--report=report.html")
    (held_out_row,) = [row for row in metrics["per_pair"] if not row["trained_on"]]
    assert held_out_row["name"] == f"{held_out_scene}_10"
    assert metrics["pairs"] == 3
    assert metrics["pairs_trained_on"] == 2
    assert metrics["held_out"]["pairs"] == 1
    assert metrics["held_out"]["epe"] == held_out_row["epe"]
    assert metrics["held_out"]["epe"] != metrics["epe"]
    page = Path("report.html").read_text()
    assert "run/best" in page
    assert "fast" in page
    assert "held out" in page


def test_evaluate_reports_unknown_training_pairs_for_a_keras_file(kitti_root, run_cli, estimator, monkeypatch):
    tfflow.load_model().save("model.keras")
    monkeypatch.setattr("tfflow.inference.estimator.load_estimator", lambda *_: estimator)  # same weights, and traced
    output = run_cli("evaluate", *KITTI_FLAGS, "--model=model.keras", "--json=metrics.json")
    metrics = json.loads(Path("metrics.json").read_text())
    assert re.search("pairs_trained_on +not recorded", output.out)
    assert metrics["model"] == "model.keras"
    assert metrics["pairs_trained_on"] is None
    assert metrics["held_out"] is None
    assert [row["trained_on"] for row in metrics["per_pair"]] == [None, None, None]


def test_report_embeds_its_images_sorts_worst_first_and_escapes_names(tmp_path, run_evaluation):
    root = samples.write_sintel(tmp_path / "dataset", scenes=("a", "<img src=x>"), frame_count=2)
    shutil.rmtree(root / "training/final")
    for scene, vector in (("a", (30, 0)), ("<img src=x>", (7, -3))):
        write_flow(Path("predictions", scene, "frame_0001.flo"), samples.make_constant_flow(vector))
    run_evaluation("sintel", root, PREDICTIONS_FLAG, "--report=report.html")
    page = Path("report.html").read_text()
    assert re.findall("<h3>(.*?) <span>", page) == ["clean/a/frame_0001", "clean/&lt;img src=x&gt;/frame_0001"]
    assert re.findall('<img [^>]*src="(.{10})', page) == ["data:image"] * 8
