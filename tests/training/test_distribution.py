import contextlib
import json
import os
import socket
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from tensorflow.python.framework import config as tensorflow_config

import tfflow
from tests import samples
from tests.training.configs import SMALL_DECODER, SMALL_PYRAMID, use_single_update_presets
from tfflow.datasets.manifest import find_shards
from tfflow.models import registry
from tfflow.models.weight_files import DESCRIPTORS_FILE, PRETRAINED_DIRECTORY
from tfflow.training.config import ExecutionConfig, TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.input_pipeline import make_training_dataset
from tfflow.training.loop import build_train_step
from tfflow.training.run import build_trainer, run_training
from tfflow.training.spec import NetworkSpec

SMALL_SPEC = NetworkSpec("pyramid", {"feature_pyramid": SMALL_PYRAMID, "decoder": SMALL_DECODER})
FLAGS_BY_CASE = {  # named after what must be computed over all replicas
    "deviations, ranks and norms": {"network": "patchbatch51", "strategy": "neg_mining", "anchors": 6},
    "log-normal rescaling and gradient clipping": {"loss": "cent_sd", "anchors": 32, "rescale_group": 512},
    "flow loss": {"stage": "refiner", "anchors": 2, "optimizer": "adadelta"},
}


class Update(NamedTuple):
    loss: float
    weight_change: np.ndarray


def flatten_weights(network):
    return np.concatenate([np.ravel(variable) for variable in network.weights])


def run_first_update(records_directory, flags, *, distribution="off", use_xla=False):
    """Runs steps until one changes the weights. That is Muon's second, as its warm-up starts at 0."""
    config = TrainConfig.from_overrides({"epochs": 1, "steps_per_epoch": 2} | flags)
    replicas = start_replicas(distribution)
    assert replicas.count == (2 if distribution == "devices" else 1)
    source = PRETRAINED_DIRECTORY if config.stage == "refiner" else None
    spec = SMALL_SPEC if config.network == "pyramid" else None
    trainer, _ = build_trainer(config, replicas, source=source, spec=spec)
    slots = replicas.get_local_slots(config.pairs_per_step)
    dataset = make_training_dataset(find_shards(records_directory, "train"), config, slots=slots)
    step_fn = build_train_step(trainer, replicas, use_xla=use_xla)
    initial_weights = flatten_weights(trainer.network)
    step_count = 2 if config.optimizer == "muon" else 1
    losses = [float(step_fn(batch)["loss"]) for batch in dataset.take(step_count)]
    assert all(variable.dtype == "float32" for variable in trainer.network.weights)
    return Update(loss=losses[-1], weight_change=flatten_weights(trainer.network) - initial_weights)


def assert_updates_close(actual, expected, *, tolerance):
    assert actual.loss == pytest.approx(expected.loss, rel=tolerance / 10)
    difference = np.linalg.norm(actual.weight_change - expected.weight_change)
    assert difference < tolerance * np.linalg.norm(expected.weight_change)


@pytest.mark.parametrize("case", FLAGS_BY_CASE)
def test_train_step_on_two_devices_matches_one_device(records_directory, case, monkeypatch):
    use_single_update_presets(monkeypatch)
    flags = FLAGS_BY_CASE[case] | {"pairs_per_step": 2}
    actual = run_first_update(records_directory, flags, distribution="devices")
    assert_updates_close(actual, run_first_update(records_directory, flags), tolerance=2e-3)


@pytest.mark.parametrize("case", [case for case in FLAGS_BY_CASE if case != "flow loss"])  # it compiles for a minute
def test_train_step_with_xla_matches_graph_mode(records_directory, case):
    assert tensorflow_config.is_op_determinism_enabled()
    flags = FLAGS_BY_CASE[case] | {"pairs_per_step": 1}
    actual = run_first_update(records_directory, flags, use_xla=True)
    assert_updates_close(actual, run_first_update(records_directory, flags), tolerance=2e-2)


def test_train_step_in_mixed_precision_approximates_float32(records_directory):
    mixed_update = run_first_update(records_directory, {"anchors": 64, "mixed_precision": True})
    float32_update = run_first_update(records_directory, {"anchors": 64, "mixed_precision": False})
    assert_updates_close(mixed_update, float32_update, tolerance=0.5)
    assert mixed_update.loss != float32_update.loss


def test_run_on_two_devices_rounds_up_pairs_and_resumes_on_one(records_directory, tmp_path, run_cli, light_presets):
    flags = {"epochs": 1, "steps_per_epoch": 1, "anchors": 8, "validation_pairs": 1, "optimizer": "adadelta"}
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path}", *samples.format_flags(flags))
    assert "val_flow_epe" in run_cli(*arguments, "--distribute=devices").out
    assert "epoch 1/" not in run_cli(*arguments, "--pairs_per_step=2").out
    assert "epoch 2/2" in run_cli(*arguments, "--epochs=2", "--nopanels").out
    assert json.loads((tmp_path / "run.json").read_text())["pairs_per_step"] == 2


@contextlib.contextmanager
def start_two_workers(arguments):
    """Runs a command in two worker processes on free loopback ports, and kills them on exit."""
    with socket.create_server(("127.0.0.1", 0)) as server1, socket.create_server(("127.0.0.1", 0)) as server2:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (server1, server2)]}
    command = [sys.executable, "-m", "tfflow", *arguments, "--distribute=workers"]
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": tf_config}
            environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
            process = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def test_two_workers_resume_after_worker_failure_and_match_one_device(records_directory, tmp_path):
    flags = {
        "network": "patchbatch51",
        "epochs": 6,
        "steps_per_epoch": 2,
        "anchors": 8,
        "validation_pairs": 1,
        "pairs_per_step": 2,
        "learning_rate": 0.01,
        "reference_epoch": 1,
    }
    shared_directory = tmp_path / "shared"
    arguments = ["train", f"--data={records_directory}", f"--workdir={shared_directory}", "--nopanels"]
    arguments += samples.format_flags(flags)
    with start_two_workers(arguments) as (chief, worker):
        assert any(line.startswith("epoch 2/") for line in chief.stdout), chief.stderr.read()
        worker.kill()
        _, chief_errors = chief.communicate(timeout=180)
    assert chief.returncode == 1
    assert "Traceback" not in chief_errors
    assert "another worker has stopped" in chief_errors

    with start_two_workers(arguments) as (chief, worker):
        chief_output, _ = chief.communicate(timeout=300)
        worker_output, _ = worker.communicate(timeout=300)
    assert chief.returncode == 0
    assert worker.returncode == 0
    assert "epoch 6/6" in chief_output
    assert "epoch 2/6" not in chief_output
    assert "epoch" not in worker_output
    assert len(list((shared_directory / "logs").iterdir())) == 2  # one for each start of the chief

    config = TrainConfig.from_overrides(flags)
    execution = ExecutionConfig(write_detailed_summaries=False)
    run_training([records_directory], tmp_path / "single", config, execution=execution)
    expected_path = tmp_path / "single" / DESCRIPTORS_FILE
    initial_path = tmp_path / "initial.npz"
    registry.save_network(initial_path, registry.build_descriptor_network(config.network, seed=config.seed))
    training_change = samples.compute_max_weight_change(initial_path, expected_path)
    assert (
        samples.compute_max_weight_change(expected_path, shared_directory / DESCRIPTORS_FILE) < 0.01 * training_change
    )


@pytest.mark.parametrize("tf_config", ["", "{not json", '{"cluster": {"worker": []}}'])
def test_train_rejects_invalid_tf_config(records_directory, tmp_path, monkeypatch, tf_config):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    with pytest.raises(tfflow.InputError, match="TF_CONFIG"):
        run_training([records_directory], tmp_path, TrainConfig(), execution=ExecutionConfig(distribution="workers"))
