import dataclasses
import hashlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from tensorflow.python.framework import config as tensorflow_config

import tfflow
from tests import samples
from tests.training.configs import SMALL_DECODER, use_single_update_presets
from tests.training.event_files import read_events, read_values
from tfflow.inference.estimator import make_estimate_fn
from tfflow.io import files
from tfflow.io.frames import to_frame_pair
from tfflow.models import registry
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE, PRETRAINED_DIRECTORY, read_weight_file
from tfflow.training.checkpoints import CheckpointCallback
from tfflow.training.config import ExecutionConfig, TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.optimizer import build_optimizer
from tfflow.training.run import build_trainer, run_training

CONFIG = TrainConfig(epoch_count=5, steps_per_epoch=15, anchor_count=128, reference_epoch=1, max_validation_pairs=2)
SCALARS_ONLY = ExecutionConfig(write_detailed_summaries=False)
SHORT_RUN_FLAGS = ("--steps_per_epoch=2", "--anchors=8", "--validation_pairs=1", "--nopanels")
PATCHBATCH_FLAGS = ("--network=patchbatch51", "--loss=softmax", "--pairs_per_step=1", *SHORT_RUN_FLAGS)  # traces fast
TEMPERATURE_ATTRIBUTE = "tfflow.training.losses.SOFTMAX_TEMPERATURE"
PAPER_RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("paper_*.flags"))


@pytest.fixture(scope="module")
def trained_work_directory(records_directory, tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("trained")
    flags = samples.format_flags(CONFIG.to_flags())
    assert tfflow.run_command_line(["train", f"--data={records_directory}", f"--workdir={work_directory}", *flags]) == 0
    return work_directory


@pytest.fixture
def work_directory_copy(trained_work_directory, tmp_path):
    return shutil.copytree(trained_work_directory, tmp_path / "copy")


def read_run_metadata(work_directory):
    return json.loads(Path(work_directory, "run.json").read_text())


def test_training_lowers_validation_loss_and_distractor_count(trained_work_directory):
    logs = read_values(trained_work_directory)
    assert len(logs["validation/loss"]) == 6
    assert logs["validation/loss"][-1] < 0.95 * logs["validation/loss"][1]
    assert logs["validation/distractors"][-1] < logs["validation/distractors"][0]


def test_spci_hardens_negatives_as_validation_loss_falls(trained_work_directory):
    logs = read_values(trained_work_directory)
    losses = logs["validation/loss"]
    assert logs["train/R"][:2] == [0, 0]
    assert logs["train/R"][-1] == pytest.approx(1 - losses[4] / losses[1], abs=1e-5)
    distance_tags = [tag for tag in logs if tag.startswith("negative_distance_by_displacement/")]
    distances = logs[distance_tags[-1]]
    assert distances[-1] < distances[0]


def test_training_logs_documented_tensorboard_tags(trained_work_directory):
    tags = read_values(trained_work_directory).keys()
    assert {"train/loss", "validation/flow_epe", "frame_flow_truth/0", "distance_stride8/negative"} <= tags
    assert any(tag.startswith("distractors/") for tag in tags)


def test_patchbatch_trains_with_paper_defaults(patchbatch_work_directory):
    expected = {
        "loss": "hinge_sd",
        "margin": 100,
        "sd_lambda": 0.8,
        "optimizer": "adadelta",
        "learning_rate": 1,
        "turns": True,
        "anchors": 4,
    }
    assert expected.items() <= read_run_metadata(patchbatch_work_directory).items()
    logs = read_values(Path(patchbatch_work_directory))
    assert 60 < logs["train/loss"][0] < 90
    assert len(logs["validation/distractors"]) == 3


def test_step_metrics_are_logged_within_epochs(trained_work_directory):
    events = read_events(trained_work_directory)
    for tag in ("step/loss", "step/learning_rate", "step/gradient_norm", "step/pairs_per_second"):
        assert [step for step, _ in events[tag]] == list(range(3, 76, 3))
        assert all(value > 0 for _, value in events[tag])
    schedule = keras.optimizers.schedules.deserialize(build_optimizer(CONFIG).get_config()["learning_rate"])
    steps, learning_rates = zip(*events["step/learning_rate"], strict=True)
    np.testing.assert_allclose(learning_rates, [schedule(step - 1) for step in steps], rtol=1e-5)


def test_fine_tuning_that_degrades_flow_keeps_initial_weights_across_resume(records_directory, tmp_path, run_cli):
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path}", *SHORT_RUN_FLAGS)
    arguments += ("--init=shipped", "--stage=descriptors", "--learning_rate=0.3")
    run_cli(*arguments, "--epochs=1")
    *_, recommendation, comparison = run_cli(*arguments, "--epochs=2").out.splitlines()
    initial_epe, _, final_epe = read_values(tmp_path)["validation/flow_epe"]
    assert final_epe > initial_epe
    assert f"(EPE): {initial_epe:.3f} px before training, {final_epe:.3f} px after epoch 2" in comparison
    assert comparison.endswith("worse); best/ holds the initial weights")
    assert f"--model={tmp_path / 'best'}," in recommendation
    for file_name in (DESCRIPTORS_FILE, DECODER_FILE):
        expected_arrays = read_weight_file(PRETRAINED_DIRECTORY / file_name).arrays
        np.testing.assert_equal(read_weight_file(tmp_path / "best" / file_name).arrays, expected_arrays)
    assert run_cli(*arguments, "--epochs=2").out.splitlines()[-1] == comparison


@pytest.mark.parametrize(
    ("strategy", "network"), list(zip(("curriculum", "self_paced", "spci"), registry.NETWORKS, strict=True))
)
def test_resumed_run_is_bit_identical_for_every_schedule_and_network(
    records_directory, tmp_path, monkeypatch, strategy, network
):
    """Covers each use of the `ScheduleState`: in a strategy's centers, in its anchor mask and as R."""
    sizes = {"epochs": 3, "steps_per_epoch": 2, "anchors": 4, "pairs_per_step": 1, "validation_pairs": 1}
    config = TrainConfig.from_overrides(sizes | {"network": network, "strategy": strategy, "reference_epoch": 1})
    uninterrupted_directory = tmp_path / "uninterrupted"
    resumed_directory = tmp_path / "resumed"
    save_checkpoint = CheckpointCallback.on_epoch_end

    def save_and_copy_checkpoint(callback, epoch, logs):
        save_checkpoint(callback, epoch, logs)
        if epoch == 1:
            shutil.copytree(uninterrupted_directory, resumed_directory)

    monkeypatch.setattr(CheckpointCallback, "on_epoch_end", save_and_copy_checkpoint)
    checkpoint_paths = (uninterrupted_directory / "checkpoint.npz", resumed_directory / "checkpoint.npz")
    run_training([records_directory], uninterrupted_directory, config, execution=SCALARS_ONLY)
    assert samples.compute_max_weight_change(*checkpoint_paths) > 0
    run_training([records_directory], resumed_directory, config, execution=SCALARS_ONLY)
    assert samples.compute_max_weight_change(*checkpoint_paths) == 0


def test_run_metadata_without_a_flag_implies_its_default(work_directory_copy, records_directory):
    metadata = read_run_metadata(work_directory_copy)
    for flag in ("margin", "sd_lambda", "pairs_per_step", "optimizer", "mixed_precision", "turns"):
        del metadata[flag]
    (work_directory_copy / "run.json").write_text(json.dumps(metadata))
    run_training([records_directory], work_directory_copy, CONFIG)
    with pytest.raises(tfflow.InputError, match="--turns=False, not True"):
        run_training([records_directory], work_directory_copy, dataclasses.replace(CONFIG, use_rotations=True))


def test_train_rejects_network_that_conflicts_with_stage_or_init(
    records_directory, patchbatch_work_directory, tmp_path, run_cli_expecting_error
):
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path}")
    message = run_cli_expecting_error(*arguments, f"--init={patchbatch_work_directory}")
    assert "holds a patchbatch51 network, and --network is pyramid" in message
    assert "pyramid" in run_cli_expecting_error(*arguments, "--network=patchbatch71", "--stage=refiner")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--min_displacement=10", "--max_displacement=5"])
def test_train_rejects_displacement_range_without_anchors(tmp_path, run_cli, run_cli_expecting_error, flag):
    run_cli(
        "convert", "--dataset=pairs", f"--root={samples.write_pairs_csv(tmp_path)}", f"--output={tmp_path / 'records'}"
    )
    message = run_cli_expecting_error("train", f"--data={tmp_path / 'records'}", f"--workdir={tmp_path / 'run'}", flag)
    assert flag in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", PAPER_RECIPES, ids=lambda path: path.name)
def test_paper_recipe_trains_patchbatch71(records_directory, tmp_path, run_cli, recipe):
    flags = {"data": records_directory, "workdir": tmp_path, "epochs": 1, "steps_per_epoch": 1, "anchors": 2}
    run_cli("train", f"--flagfile={recipe}", *samples.format_flags(flags), "--pairs_per_step=1", "--nopanels")
    assert registry.load_descriptor_network(tmp_path / "best").architecture == "patchbatch71"


def test_killed_run_resumes_to_state_of_uninterrupted_run(trained_work_directory, records_directory, tmp_path, run_cli):
    arguments = ["train", f"--data={records_directory}", f"--workdir={tmp_path}", "--nopanels"]
    arguments += samples.format_flags(CONFIG.to_flags())
    script = """
import runpy, tensorflow
tensorflow.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # to round as this process does
runpy.run_module("tfflow", run_name="__main__")
"""
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("epoch 3/"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    (tmp_path / f".partial-{32 * '0'}.npz").write_bytes(b"half written")

    output = run_cli(*arguments).out
    assert "epoch 5/5" in output
    assert "epoch 3/5" not in output
    assert not list(tmp_path.glob(".*"))
    assert np.load(tmp_path / "checkpoint.npz")["spci/R"] > 0
    for file_name in ("checkpoint.npz", DESCRIPTORS_FILE):
        assert samples.compute_max_weight_change(trained_work_directory / file_name, tmp_path / file_name) == 0
    resumed_events = read_events(tmp_path)
    expected_events = read_events(trained_work_directory)
    for tag in ("step/loss", "step/learning_rate", "step/gradient_norm", "validation/loss", "validation/flow_epe"):
        np.testing.assert_allclose(resumed_events[tag], expected_events[tag], rtol=1e-5)


def test_trained_descriptors_estimate_flow_with_pretrained_decoder(trained_work_directory):
    estimate_fn = make_estimate_fn(trained_work_directory, "balanced", pair_count=1)
    result = estimate_fn(*to_frame_pair(*samples.make_shifted_pair()))
    assert np.median(samples.compute_epe(result.flow)) < 0.2


def test_resume_rejects_changed_flag_by_name(work_directory_copy, records_directory):
    with pytest.raises(tfflow.InputError, match="--strategy=spci, not baseline"):
        run_training([records_directory], work_directory_copy, dataclasses.replace(CONFIG, strategy="baseline"))


def test_fine_tuning_starts_at_step_zero_from_init_weights(trained_work_directory, tmp_path, run_cli):
    records_path = tmp_path / "records"
    work_directory = tmp_path / "run"
    run_cli("convert", "--dataset=pairs", f"--root={samples.write_pairs_csv(tmp_path)}", f"--output={records_path}")
    config = dataclasses.replace(CONFIG, epoch_count=1, steps_per_epoch=3, loss="hinge_sd", learning_rate=1e-5)
    run_training([str(records_path)], work_directory, config, init=str(trained_work_directory), execution=SCALARS_ONLY)
    assert np.load(work_directory / "checkpoint.npz")["optimizer/0"] == 3
    change = samples.compute_max_weight_change(
        trained_work_directory / DESCRIPTORS_FILE, work_directory / DESCRIPTORS_FILE
    )
    assert 0 < change < 1e-3


@pytest.mark.parametrize(
    ("overrides", "expected_stage", "expected_learning_rate"),
    [
        ({}, "joint", 3e-4),
        ({"stage": "joint"}, "joint", 3e-4),
        ({"learning_rate": 1e-5}, "joint", 1e-5),
        ({"optimizer": "adadelta"}, "joint", 1),
        ({"stage": "refiner"}, "refiner", TrainConfig.learning_rate),
        ({"network": "patchbatch51"}, "descriptors", 1),
    ],
)
def test_init_selects_fine_tuning_defaults(overrides, expected_stage, expected_learning_rate):
    config = TrainConfig.from_overrides(overrides, has_init=True)
    assert (config.stage, config.learning_rate) == (expected_stage, expected_learning_rate)


def test_joint_fine_tuning_of_descriptors_starts_from_the_pretrained_decoder(trained_work_directory, tmp_path):
    assert not (trained_work_directory / DECODER_FILE).exists()
    config = TrainConfig.from_overrides({}, has_init=True)
    _, networks = build_trainer(config, start_replicas("off"), source=trained_work_directory)
    np.testing.assert_equal(networks[DECODER_FILE].get_weights(), registry.load_decoder(None).get_weights())


def test_refiner_stage_trains_decoder_and_freezes_descriptors(
    trained_work_directory, work_directory_copy, records_directory, tmp_path, monkeypatch
):
    use_single_update_presets(monkeypatch)
    work_directory = tmp_path / "run"
    init = str(work_directory_copy)
    config = dataclasses.replace(CONFIG, stage="refiner", epoch_count=3)
    run_training([records_directory], work_directory, config, init=init, execution=SCALARS_ONLY, spec=SMALL_DECODER)
    shutil.rmtree(init)
    run_training([records_directory], work_directory, config, init=init)  # resuming does not read --init
    losses = read_values(work_directory)["validation/loss"]
    assert losses[-1] < losses[0]
    assert (
        samples.compute_max_weight_change(trained_work_directory / DESCRIPTORS_FILE, work_directory / DESCRIPTORS_FILE)
        == 0
    )
    assert registry.find_weight_file(work_directory, DECODER_FILE) == work_directory / "refiner.npz"


def test_nonfinite_loss_stops_run_without_saving(records_directory, tmp_path, monkeypatch, capsys):
    arguments = ["train", f"--data={records_directory}", f"--workdir={tmp_path}", "--epochs=1", *PATCHBATCH_FLAGS]
    with monkeypatch.context() as patch:
        patch.setattr(TEMPERATURE_ATTRIBUTE, float("nan"))
        patch.setattr(sys.stderr, "isatty", lambda: True)
        assert tfflow.run_command_line(arguments) == 1
    assert "\ntfflow: the loss is not finite" in capsys.readouterr().err  # the progress bar has ended its line
    assert not list(tmp_path.rglob("*.npz"))
    assert tfflow.run_command_line([*arguments, "--learning_rate=1e-4"]) == 0


def test_resume_accepts_more_epochs_and_lower_learning_rate_after_divergence(
    records_directory, tmp_path, run_cli, run_cli_expecting_error, monkeypatch
):
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path}", *PATCHBATCH_FLAGS)
    run_cli(*arguments, "--epochs=1")
    assert tensorflow_config.is_op_determinism_enabled()
    first_epoch_kernel = np.load(tmp_path / DESCRIPTORS_FILE)["patchbatch51_conv2/kernel"]
    message = run_cli_expecting_error(*arguments, "--epochs=2", "--learning_rate=1e-9")
    assert "--learning_rate=1.0, not 1e-09" in message
    with monkeypatch.context() as patch:
        patch.setattr(TEMPERATURE_ATTRIBUTE, float("nan"))
        assert "lower --learning_rate" in run_cli_expecting_error(*arguments, "--epochs=2")

    output = run_cli(*arguments, "--epochs=2", "--learning_rate=1e-9").out
    assert "epoch 2/2" in output
    assert "epoch 1/" not in output
    second_epoch_kernel = np.load(tmp_path / DESCRIPTORS_FILE)["patchbatch51_conv2/kernel"]
    np.testing.assert_allclose(first_epoch_kernel, second_epoch_kernel, atol=1e-7)
    assert "--epochs=2, not 1" in run_cli_expecting_error(*arguments, "--epochs=1", "--learning_rate=1e-9")


def test_train_rejects_weights_without_checkpoint(work_directory_copy, records_directory):
    (work_directory_copy / "checkpoint.npz").unlink()
    with pytest.raises(tfflow.InputError, match=r"no checkpoint\.npz to resume from"):
        run_training([records_directory], work_directory_copy, CONFIG)


def test_resume_rewrites_weights_older_than_checkpoint(trained_work_directory, work_directory_copy, records_directory):
    shutil.copy(PRETRAINED_DIRECTORY / DESCRIPTORS_FILE, work_directory_copy)
    run_training([records_directory], work_directory_copy, CONFIG)
    assert (
        samples.compute_max_weight_change(
            trained_work_directory / DESCRIPTORS_FILE, work_directory_copy / DESCRIPTORS_FILE
        )
        == 0
    )


def test_train_rejects_locked_work_directory(records_directory, tmp_path):
    with files.lock_directory(tmp_path), pytest.raises(tfflow.InputError, match="in use by another run"):
        run_training([records_directory], tmp_path, CONFIG)


def test_run_metadata_identifies_validation_decoder(trained_work_directory):
    digest = hashlib.sha256((PRETRAINED_DIRECTORY / DECODER_FILE).read_bytes()).hexdigest()[:16]
    assert read_run_metadata(trained_work_directory)["refiner"] == f"shipped:{digest}"


def test_custom_spec_is_trained_loaded_and_checked_on_resume(
    records_directory, tmp_path, run_cli, run_cli_expecting_error
):
    spec_path = tmp_path / "spec.json"
    work_directory = tmp_path / "run"
    arguments = ("train", f"--data={records_directory}", f"--workdir={work_directory}", f"--spec={spec_path}")
    arguments += SHORT_RUN_FLAGS
    spec_path.write_text(json.dumps({"encoders": [{"stride": 4}]}))
    assert "--spec: feature_pyramid.encoders[0] lacks the key 'widths'" in run_cli_expecting_error(*arguments)

    encoders = [
        {"stride": stride, "widths": [8, 8], "depths": [0, 1], "output_channels": stride + 8} for stride in (4, 8, 16)
    ]
    spec_path.write_text(json.dumps({"encoders": encoders}))
    run_cli(*arguments, "--epochs=1")
    assert tfflow.load_model(work_directory).feature_pyramid.descriptor_size == 52
    run_cli(*arguments, "--epochs=1")

    encoders[0]["output_channels"] = 16
    spec_path.write_text(json.dumps({"encoders": encoders}))
    for epoch_count in (1, 2):
        assert "different feature_pyramid than --spec" in run_cli_expecting_error(*arguments, f"--epochs={epoch_count}")
