"""Opens, scores and resumes what release 0.3.0 stored. write_0.3.0.py describes the files."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples
from tfflow.models import registry
from tfflow.models.weight_files import DECODER_FILE, PRETRAINED_DIRECTORY

TRAIN_FLAGS = ("--data=records", "--init=shipped", "--steps_per_epoch=2", "--anchors=16", "--validation_pairs=1")


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text())


def test_records_have_positives_that_follow_the_flow():
    records = [*tfflow.read_records("records", "train"), *tfflow.read_records("records", "validation")]
    assert [record.first.shape for record in records] == [(32, 64, 3)] * 4
    for record in records:
        anchors, positives, _ = record.triplets.numpy().transpose(1, 0, 2)
        x, y = anchors.astype(int).T
        np.testing.assert_allclose(positives - anchors, record.flow.numpy()[y, x], atol=1e-4)


def test_work_directory_gives_the_same_scores(run_cli):
    dataset_flags = ("--dataset=synthetic", "--pairs=3", "--height=64", "--width=96")
    run_cli("evaluate", *dataset_flags, "--model=finished_run", "--json=actual.json")
    scores = read_json("actual.json")
    expected = read_json("scores.json")
    assert scores["epe"] == pytest.approx(expected["epe"], rel=0.01)
    assert scores["outliers"] == pytest.approx(expected["outliers"], rel=0.01)
    assert scores["pairs_trained_on"] is None


def test_sequence_resumes_to_the_flows_of_the_uninterrupted_run(run_cli):
    finished_path = Path("half_clip/0000001_1.flo")
    modification_time = finished_path.stat().st_mtime_ns
    run_cli("flow", "frames", "--model=finished_run", "--output=half_clip")
    assert finished_path.stat().st_mtime_ns == modification_time
    for path in Path("whole_clip").glob("*.flo"):
        assert samples.is_same_flow(tfflow.read_flow(f"half_clip/{path.name}")[0], tfflow.read_flow(path)[0])


def test_finished_run_is_not_trained_again(run_cli):
    decoder_path = Path("finished_run/refiner.npz")
    expected = decoder_path.read_bytes()
    flags = ("--workdir=finished_run", "--stage=refiner", "--epochs=1", "--learning_rate=0.01")
    assert "epoch" not in run_cli("train", *TRAIN_FLAGS, *flags).out
    assert decoder_path.read_bytes() == expected


@pytest.mark.parametrize("was_killed_while_saving", [False, True])
def test_run_resumes_to_the_weights_of_the_uninterrupted_run(run_cli, was_killed_while_saving):
    expected = read_json("whole_run.json")  # the first 8 values of each variable
    del expected["format_version"]

    def compute_distance():
        arrays = np.load("half_run/descriptors.npz")
        return np.linalg.norm([arrays[name].ravel()[:8] - values for name, values in expected.items()])

    initial_distance = compute_distance()
    if was_killed_while_saving:
        Path("half_run/descriptors.npz").unlink()
    output = run_cli("train", *TRAIN_FLAGS, "--workdir=half_run", "--epochs=2", "--reference_epoch=1", "--nopanels").out
    assert "epoch 1/2" not in output
    assert "epoch 2/2" in output
    assert compute_distance() < 0.02 * initial_distance


def test_work_directory_without_decoder_gets_the_one_of_its_release():
    expected = Path("half_run/refiner.npz").read_bytes()
    Path("half_run/refiner.npz").unlink()
    assert registry.find_weight_file(Path("half_run"), DECODER_FILE).read_bytes() == expected


def test_load_rejects_decoder_of_another_architecture():
    shutil.copy(PRETRAINED_DIRECTORY / DECODER_FILE, "half_run")
    with pytest.raises(tfflow.InputError, match="do not go together"):
        tfflow.load("half_run")


def test_model_rejects_zoomed_pairs():
    with pytest.raises(tfflow.InputError, match="--zoomed_pairs needs"):
        tfflow.load_model("finished_run").compute_zoomed_losses(None)


def test_export_serves_the_same_flow_as_its_work_directory():
    image1, image2 = samples.make_shifted_pair()
    signature = tf.saved_model.load("export/1").signatures["tensors"]
    flow = signature(first=tf.constant(image1[None]), second=tf.constant(image2[None]))["flow"]
    assert samples.is_same_flow(flow[0], tfflow.load("finished_run", "fast")(image1, image2).flow)
