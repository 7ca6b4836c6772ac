"""A user's own loss and strategy, through public names only."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples
from tests.training.event_files import read_values

SHORT_RUN_FLAGS = ("--steps_per_epoch=2", "--anchors=8", "--validation_pairs=1", "--optimizer=adadelta")
CUSTOM_FLAGS = ("--loss=constant", "--strategy=offset")
LOSS_VALUE = 7.0
CENTER_OFFSET = 20.0  # px
STRIDE_COUNT = 3


def compute_constant_loss(squared_positive, squared_negatives, margin):
    """Computes `LOSS_VALUE` for each anchor, with the gradient of the squared distance to its match."""
    return LOSS_VALUE + (squared_positive - tf.stop_gradient(squared_positive))


def compute_offset_centers(context):
    """Computes centers at `CENTER_OFFSET` from the match, toward the middle of a 96 px wide crop."""
    is_left = context.match_coords[..., :1] < 48
    return context.match_coords + tf.where(is_left, 1.0, -1.0) * [CENTER_OFFSET, 0.0]


def compute_epoch_hardening(epoch, epoch_count, previous_loss, reference_loss):
    return epoch / 8


def register_custom_functions():
    tfflow.register_loss("constant", compute_constant_loss)
    tfflow.register_strategy(
        "offset", compute_centers=compute_offset_centers, compute_hardening=compute_epoch_hardening
    )


def make_train_arguments(records_directory, work_directory):
    return ["train", f"--data={records_directory}", f"--workdir={work_directory}", *SHORT_RUN_FLAGS]


@pytest.fixture(scope="module")
def custom_work_directory(records_directory, tmp_path_factory):
    """The first run of an ablation study of the custom loss and strategy, after one epoch."""
    register_custom_functions()
    directory = tmp_path_factory.mktemp("custom")
    dataset_root = samples.write_kitti(tmp_path_factory.mktemp("kitti"), pair_count=1)
    arguments = ["ablate", f"--data={records_directory}", f"--workdir={directory}", f"--score=kitti2015={dataset_root}"]
    arguments += ["--loss=constant", "--variants=offset", "--seeds=1", "--epochs=1", "--samples=50", "--noflow"]
    assert (
        tfflow.run_command_line(
            [*arguments, *SHORT_RUN_FLAGS, "--noturns", "--rescale_group=16", "--reference_epoch=5"]
        )
        == 0
    )
    return directory / "offset_seed0"


def test_ablate_accepts_registered_loss_and_strategy(custom_work_directory):
    assert "| offset" in (custom_work_directory.parent / "ablation.md").read_text("utf-8")
    metadata = json.loads((custom_work_directory / "run.json").read_text())
    assert metadata["loss"] == "constant"
    assert metadata["strategy"] == "offset"


def test_train_resumes_with_registered_loss_and_strategy(custom_work_directory, records_directory, tmp_path, run_cli):
    work_directory = shutil.copytree(custom_work_directory, tmp_path / "run")
    output = run_cli(*make_train_arguments(records_directory, work_directory), *CUSTOM_FLAGS, "--epochs=2").out
    assert "epoch 1/" not in output
    logs = read_values(work_directory)
    np.testing.assert_allclose(logs["train/loss"], [STRIDE_COUNT * LOSS_VALUE] * 2, rtol=1e-6)
    np.testing.assert_array_equal(logs["train/R"], [0, 2 / 8])
    distances = [values for tag, values in logs.items() if tag.startswith("negative_distance_by_displacement/")]
    assert distances
    np.testing.assert_allclose(distances, CENTER_OFFSET, atol=6)
    assert (
        samples.compute_max_weight_change(custom_work_directory / "descriptors.npz", work_directory / "descriptors.npz")
        > 0
    )


@pytest.mark.parametrize("flag", ["loss", "strategy"])
def test_resume_rejects_run_with_unregistered_name(
    custom_work_directory, records_directory, tmp_path, run_cli_expecting_error, flag
):
    work_directory = shutil.copytree(custom_work_directory, tmp_path / "run")
    metadata_path = work_directory / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {flag: "unregistered"}))
    arguments = make_train_arguments(records_directory, work_directory)
    message = run_cli_expecting_error(*arguments)
    assert f"was started with --{flag}=unregistered" in message
    assert f"tfflow.register_{flag}('unregistered', ...)" in message
    assert f"--{flag}=unregistered" in run_cli_expecting_error(*arguments, f"--{flag}=unregistered")


@pytest.mark.parametrize(
    ("flag", "expected_text"),
    [
        ("--loss=scalar", "--loss=scalar must return a float32 tensor [8], got float32 []"),
        ("--strategy=flat_centers", "compute_centers must return a float32 tensor [8, 8, 2] or [8, 1, 2], got"),
        ("--strategy=float_mask", "select_anchors must return a bool tensor [8], got float32 [8]"),
    ],
)
def test_train_rejects_registered_function_with_wrong_result(
    records_directory, tmp_path, run_cli_expecting_error, flag, expected_text
):
    tfflow.register_loss("scalar", lambda squared_positive, *_: tf.reduce_mean(squared_positive))
    tfflow.register_strategy("flat_centers", compute_centers=lambda context: context.match_coords[:, 0])
    tfflow.register_strategy("float_mask", select_anchors=lambda losses, *_: losses)
    assert expected_text in run_cli_expecting_error(*make_train_arguments(records_directory, tmp_path), flag)
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize(
    ("name", "function", "expected_text"),
    [
        ("hinge", abs, "is built in"),
        ("a,b", abs, "letters"),
        ("Hinge", abs, "lowercase"),
        (abs, "mine", "letters"),
        ("mine", 3, "a function"),
    ],
)
def test_register_loss_rejects_invalid_argument(name, function, expected_text):
    with pytest.raises(tfflow.InputError, match=expected_text):
        tfflow.register_loss(name, function)


def test_register_strategy_rejects_builtin_name():
    with pytest.raises(tfflow.InputError, match="is built in"):
        tfflow.register_strategy("spci")


def test_help_lists_registered_names_without_importing_tensorflow():
    script = """
import sys, tfflow
tfflow.register_loss("my_loss", abs)
tfflow.register_strategy("my_strategy")
tfflow.run_command_line(["train", "--help"])
sys.exit("tensorflow" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "my_loss" in output
    assert "my_strategy" in output
