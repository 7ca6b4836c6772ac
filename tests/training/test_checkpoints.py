import json

import numpy as np
import pytest

from tests.training.configs import SMALL_PYRAMID
from tfflow.models import registry
from tfflow.models.weight_files import DESCRIPTORS_FILE
from tfflow.training.checkpoints import BestWeightsCallback, read_report


class FakeRun:
    """A network whose first variable holds its epoch, which indexes a table of validation metrics."""

    def __init__(self, work_directory, metrics):
        self.work_directory = work_directory
        self.metrics = metrics
        self.network = registry.build_descriptor_network("pyramid", SMALL_PYRAMID, seed=None)

    def set_epoch(self, epoch):
        self.network.weights[0].assign(np.full(self.network.weights[0].shape, epoch))

    def get_metrics(self):
        return self.metrics[get_epoch(self.network)]

    def make_callback(self):
        networks = {DESCRIPTORS_FILE: self.network}
        return BestWeightsCallback(self.work_directory, networks, validate_fn=self.get_metrics, method="test")

    def train_epoch(self, callback, *, epoch):
        self.set_epoch(epoch)
        callback.on_epoch_end(epoch - 1, self.get_metrics())


def get_epoch(network):
    return int(network.weights[0].numpy().flat[0])


def make_metrics(flow_errors):
    """Makes a table in which the loss falls in every epoch, regardless of the flow error."""
    return [{"val_loss": 9.0 - epoch, "val_flow_epe": error} for epoch, error in enumerate(flow_errors)]


@pytest.mark.parametrize(
    ("metrics", "best_epoch", "expected_text"),
    [
        (make_metrics([0.05, 0.06, 0.08]), 0, "0.050 px before training, 0.080 px after epoch 2 (60.0% worse)"),
        (make_metrics([4.0, 1.0, 2.0]), 1, "(50.0% better); best/ holds 1.000 px after epoch 1"),
        (make_metrics([np.nan, 2.0, 1.0]), 2, "best/ holds these weights"),
        (make_metrics([1.0, np.nan, 2.0]), 0, "best/ holds the initial weights"),
        ([{"val_loss": loss} for loss in (3.0, 1.0, 2.0)], 1, "validation loss: 3.000 before training"),
    ],
)
def test_best_weights_callback_selects_lowest_error_across_resume(tmp_path, metrics, best_epoch, expected_text):
    run = FakeRun(tmp_path, metrics)
    callback = run.make_callback()
    callback.start_run()
    run.train_epoch(callback, epoch=1)
    callback = run.make_callback()
    callback.resume_run(epoch=1, init_directory=None)
    run.train_epoch(callback, epoch=2)
    assert get_epoch(registry.load_descriptor_network(tmp_path / "best")) == best_epoch
    assert expected_text in read_report(tmp_path).format_line()


@pytest.mark.parametrize(
    ("init_exists", "best_epoch", "expected_text"),
    [(True, 0, "(EPE): 1.000 px before training"), (False, 1, "(EPE): 3.000 px after epoch 2")],
)
def test_best_weights_callback_rescores_run_without_stored_results(tmp_path, init_exists, best_epoch, expected_text):
    run = FakeRun(tmp_path, make_metrics([1.0, 2.0, 3.0, 4.0]))
    if init_exists:
        registry.save_network(tmp_path / "init" / DESCRIPTORS_FILE, run.network)
    run.set_epoch(1)
    registry.save_network(tmp_path / "best" / DESCRIPTORS_FILE, run.network)
    (tmp_path / "best/best.json").write_text(json.dumps({"format_version": 1, "epoch": 1, "val_loss": 8.0}))
    run.set_epoch(2)
    callback = run.make_callback()
    callback.resume_run(epoch=2, init_directory=tmp_path / "init")
    assert get_epoch(run.network) == 2
    run.train_epoch(callback, epoch=3)
    assert get_epoch(registry.load_descriptor_network(tmp_path / "best")) == best_epoch
    assert expected_text in read_report(tmp_path).format_line()
