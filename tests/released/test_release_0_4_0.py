"""Opens, scores and resumes what release 0.4.0 stored. write_0.4.0.py describes the files."""

import csv
import hashlib
import json
import tarfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfflow
import tfflow.layers
from tests import samples
from tfflow import migrations
from tfflow.models import registry
from tfflow.models.pyramid.config import FLOW_MODEL_PRESETS, Preset
from tfflow.models.weight_files import DECODER_FILE, hash_files
from tfflow.runtime.execution import ExecutionMode
from tfflow.training.config import TrainConfig
from tfflow.training.spec import parse_spec

COMMON_FLAGS = ("--data=records", "--anchors=64", "--validation_pairs=1")
JOINT_FLAGS = (*COMMON_FLAGS, "--nopanels", "--stage=joint", "--spec=joint_spec.json")


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "0.4.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_eagerly(monkeypatch):
    """Runs models op by op, since tracing takes longer than a few calls on 64x96 images."""
    monkeypatch.setattr(ExecutionMode, "trace_function", lambda self, function, *args, **kwargs: function)
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def get_modification_times(directory, pattern):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob(pattern)}


def assert_same_flow(path, expected_path):
    assert samples.is_same_flow(tfflow.read_flow(path)[0], tfflow.read_flow(expected_path)[0])


def load_weight_vector(work_directory):
    """Concatenates the weights of the loaded model, so that the files' keys do not matter."""
    return np.concatenate([array.ravel() for array in tfflow.load_model(work_directory).get_weights()])


@pytest.mark.parametrize("split", ["train", "validation"])
def test_records_decode_to_the_same_arrays(split):
    expected_records = read_json("expected/records.json")[split]
    for record, expected in zip(tfflow.read_records("records", split), expected_records, strict=True):
        hashes = {field: hashlib.sha256(getattr(record, field).numpy().tobytes()).hexdigest() for field in expected}
        assert hashes == expected


@pytest.mark.parametrize("work_directory", ["spec_run", "descriptors_run"])
def test_work_directory_gives_the_same_flow_and_scores(run_cli, run_eagerly, work_directory):
    """`descriptors_run` has no decoder of its own, so its results depend on the pretrained one."""
    run_cli("flow", "frames/0.png", "frames/1.png", f"--model={work_directory}", "--output=flow.flo")
    assert_same_flow("flow.flo", f"expected/{work_directory}.flo")

    run_cli("evaluate", "--dataset=kitti2015", "--root=kitti", f"--model={work_directory}", "--json=scores.json")
    scores = read_json("scores.json")
    expected = read_json(f"expected/{work_directory}.json")
    for name in ("epe", "fl_all", "pairs_trained_on"):
        assert scores[name] == pytest.approx(expected[name], rel=0.01)


@pytest.mark.parametrize(
    ("work_directory", "flags"),
    [("spec_run", JOINT_FLAGS), ("descriptors_run", (*COMMON_FLAGS, "--nopanels", "--spec=pyramid_spec.json"))],
)
def test_finished_run_is_not_trained_again(run_cli, work_directory, flags):
    before = get_modification_times(work_directory, "**/*.npz")
    run_cli(
        "train", *flags, f"--workdir={work_directory}", "--epochs=1", "--steps_per_epoch=100", "--learning_rate=0.005"
    )
    assert get_modification_times(work_directory, "**/*.npz") == before


@pytest.mark.filterwarnings("ignore:.*does not apply to tf.data functions")
def test_joint_run_resumes_to_the_weights_of_the_uninterrupted_run(run_cli, run_eagerly):
    expected = load_weight_vector("expected/whole_run")
    initial_distance = np.linalg.norm(load_weight_vector("half_run") - expected)
    flags = ("--workdir=half_run", "--epochs=2", "--steps_per_epoch=3", "--learning_rate=0.01")
    output = run_cli("train", *JOINT_FLAGS, *flags).out
    assert "epoch 1/2" not in output
    assert "epoch 2/2" in output
    assert np.linalg.norm(load_weight_vector("half_run") - expected) < 0.02 * initial_distance


def test_sequence_resumes_to_the_flows_and_rows_of_the_uninterrupted_run(run_cli, run_eagerly):
    before = get_modification_times("half_clip", "*.flo")
    assert len(before) == 2
    run_cli("flow", "frames", "--model=spec_run", "--output=half_clip", "--table=table.csv")
    after = get_modification_times("half_clip", "*.flo")
    assert len(after) == 4
    assert before.items() <= after.items()
    for path in after:
        assert_same_flow(path, f"expected/whole_clip/{path.name}")

    for row, expected in zip(read_table("table.csv"), read_table("expected/whole_clip.csv"), strict=True):
        for column in ("frame", "cut", "motion", "confidence"):
            assert float(row[column]) == pytest.approx(float(expected[column]), abs=0.01)


def test_sequence_of_the_former_fast_preset_resumes_only_with_that_preset(
    run_cli, run_cli_expecting_error, run_eagerly
):
    metadata_path = Path("half_clip/.tfflow.json")
    metadata_path.write_text(json.dumps(read_json(metadata_path) | {"preset": "fast"}))
    arguments = ("flow", "frames", "--model=spec_run", "--output=half_clip")
    assert "resume with --preset=fast_0.4" in run_cli_expecting_error(*arguments, "--preset=fast")
    assert "4 flow files" in run_cli(*arguments, "--preset=fast_0.4").out


@pytest.mark.parametrize(("file_name", "preset"), [("user_model.keras", "fast_0.4"), ("flow_model.keras", "balanced")])
def test_stored_model_config_is_a_valid_spec_with_a_known_preset(file_name, preset):
    with zipfile.ZipFile(file_name) as archive:
        (model_config,) = migrations.find_keras_model_configs(json.loads(archive.read("config.json")))
    assert Preset.from_dict(model_config["preset"]) == FLOW_MODEL_PRESETS[preset]
    assert parse_spec(model_config, TrainConfig(stage="joint"), has_init=False).architecture == "pyramid"


def test_ablation_reuses_stored_scores_and_computes_the_missing_pair(run_cli):
    # No computation gives a negative rate, so this value survives only if the stored pair is reused.
    partial_scores = read_json("ablation/spci_seed0/scores.json")
    partial_scores["pairs"][0]["matching"] = -1.0
    Path("ablation/spci_seed0/scores.json").write_text(json.dumps(partial_scores))
    before = get_modification_times("ablation", "**/*.npz")
    before |= get_modification_times("ablation", "baseline_seed0/scores.json")

    flags = ("--workdir=ablation", "--score=kitti2015=kitti", "--variants=baseline,spci", "--seeds=1", "--samples=50")
    run_cli("ablate", *COMMON_FLAGS, "--epochs=1", "--steps_per_epoch=4", *flags)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    variants = read_json("ablation/ablation.json")["variants"]
    expected = read_json("expected/ablation.json")["variants"]
    assert variants["baseline"] == expected["baseline"]
    assert variants["spci"][0]["distractors"] == expected["spci"][0]["distractors"]
    stored_pair, computed_pair = variants["spci"][0]["pairs"]
    assert stored_pair == partial_scores["pairs"][0]
    assert computed_pair == pytest.approx(expected["spci"][0]["pairs"][1], abs=0.5)


@pytest.mark.parametrize("name", ["user_model", "flow_model", "user_model_v1"])
def test_keras_file_gives_the_same_outputs(run_eagerly, name):
    outputs = keras.saving.load_model(f"{name}.keras")(list(np.load("keras_inputs.npy")))
    expected = np.load(f"expected/{name}.npz")
    assert set(outputs) == set(expected)
    assert samples.is_same_flow(outputs["flow"].numpy(), expected["flow"])
    assert np.abs(outputs["confidence"] - expected["confidence"]).mean() < 1e-3
    assert np.mean(outputs["occlusion"] != expected["occlusion"]) < 0.005
    if "aligned" in expected:
        assert np.abs(outputs["aligned"] - expected["aligned"]).mean() < 0.1


@pytest.mark.parametrize("name", ["user_model", "flow_model", "user_model_v1"])
def test_load_model_reads_the_weights_that_keras_loads(name):
    keras_model = keras.saving.load_model(f"{name}.keras")
    (expected_model,) = [
        layer for layer in (keras_model, *keras_model.layers) if isinstance(layer, tfflow.layers.FlowModel)
    ]
    model = tfflow.load_model(f"{name}.keras")
    for array, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_array_equal(array, expected)


def test_work_directory_without_decoder_gets_the_one_of_its_release():
    decoder_path = registry.find_weight_file(Path("descriptors_run"), DECODER_FILE)
    assert hash_files(decoder_path) == read_json("descriptors_run/run.json")["refiner"].removeprefix("shipped:")
