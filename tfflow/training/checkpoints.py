"""Saves and restores a run's checkpoint, its latest weights, and its best weights in `best/`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from tfflow.core.errors import InputError
from tfflow.io import files
from tfflow.io.paths import Location
from tfflow.models import registry
from tfflow.models.weight_files import DESCRIPTORS_FILE, get_named_variables, read_weight_file, write_checkpoint
from tfflow.training.trainers import Trainer
from tfflow.training.validation import MetricValues
from tfflow.training.work_directory import BEST_DIRECTORY, CHECKPOINT_FILE, FORMAT_VERSION

type Networks = dict[str, keras.Model]  # by the name of their weight file

_VALIDATION_FILE = "validation.json"
_BEST_RESULT_FILE = "best.json"
_FLOW_EPE = "val_flow_epe"
_LOSS = "val_loss"

# "epoch" (0 for the initial weights), "val_loss", and "val_flow_epe" if it was measured.
type EpochResult = dict[str, Any]


class DivergenceError(InputError):
    """The training or validation loss is not finite."""


def serialize_networks(networks: Networks) -> dict[str, bytes]:
    """Serializes the weight files, by name. The descriptors come last, as they mark a directory as complete."""
    file_names = sorted(networks, key=lambda file_name: file_name == DESCRIPTORS_FILE)
    return {file_name: registry.serialize_network(networks[file_name]) for file_name in file_names}


def write_weight_files(directory: Location, weight_files: dict[str, bytes]) -> None:
    """Writes the result of `serialize_networks` to `directory`, in its order."""
    for file_name, content in weight_files.items():
        files.write_bytes(directory / file_name, content)


def _is_up_to_date(path: Location, network: keras.Model) -> bool:
    if not path.exists():
        return False
    arrays = read_weight_file(path).arrays
    variables = get_named_variables(network)
    return all(np.array_equal(arrays.get(name, ()), variable) for name, variable in variables.items())


def restore_checkpoint(work_directory: Location, trainer: Trainer, networks: Networks, *, is_chief: bool) -> None:
    """Restores `trainer` from the checkpoint in `work_directory`.

    The chief also rewrites weight files that are older than the checkpoint, as a run that is killed while it saves
    leaves them.
    """
    trainer.restore_checkpoint(read_weight_file(work_directory / CHECKPOINT_FILE))
    if is_chief and not all(_is_up_to_date(work_directory / name, network) for name, network in networks.items()):
        write_weight_files(work_directory, serialize_networks(networks))


class DivergenceCallback(keras.callbacks.Callback):
    """A callback that raises `DivergenceError` before an epoch with a non-finite loss is logged or saved."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"] + logs["val_loss"]):
            raise DivergenceError(
                f"the loss is not finite in epoch {epoch + 1}, which is not saved; run the same command with a lower"
                " --learning_rate"
            )


class CheckpointCallback(keras.callbacks.Callback):
    """A callback that saves the checkpoint and then the weight files after each epoch.

    With this order, weight files without a checkpoint are never the result of an interrupted run.
    """

    def __init__(self, work_directory: Location, networks: Networks) -> None:
        super().__init__()
        self._work_directory = work_directory
        self._networks = networks

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        write_checkpoint(
            self._work_directory / CHECKPOINT_FILE,
            self.model.get_checkpoint_variables(),
            architecture=self.model.network.architecture,
        )
        write_weight_files(self._work_directory, serialize_networks(self._networks))


def _make_result(epoch: int, metrics: MetricValues) -> EpochResult:
    return {"epoch": epoch} | {name: metrics[name] for name in (_LOSS, _FLOW_EPE) if name in metrics}


def _get_error(result: EpochResult, metric_name: str) -> float:
    error: float = result.get(metric_name, math.nan)
    return math.inf if math.isnan(error) else error


def _get_metric_name(result: EpochResult) -> str:
    return _FLOW_EPE if _FLOW_EPE in result else _LOSS


def _read_results(path: Location) -> dict[str, Any]:
    """Reads validation.json or best.json. A missing file gives an empty dict."""
    return files.read_document(path, max_version=FORMAT_VERSION) if path.exists() else {}


class _Candidate(NamedTuple):
    result: EpochResult
    weight_files: dict[str, bytes]


class BestWeightsCallback(keras.callbacks.Callback):
    """A callback that saves the weights with the lowest validation EPE, or the lowest loss if flow is not measured.

    Args:
        work_directory: The run's directory.
        networks: The networks in training.
        validate_fn: Computes the validation metrics of the current values of `networks`.
        method: Identifies how the metrics are computed. Results stored under another method are computed again.
    """

    def __init__(
        self, work_directory: Location, networks: Networks, *, validate_fn: Callable[[], MetricValues], method: str
    ) -> None:
        super().__init__()
        self._validation_path = work_directory / _VALIDATION_FILE
        self._best_directory = work_directory / BEST_DIRECTORY
        self._best_path = self._best_directory / _BEST_RESULT_FILE
        self._networks = networks
        self._validate_fn = validate_fn
        self._method = method
        self._baseline: EpochResult = {}
        self._candidates: list[_Candidate] = []  # saved with the next epoch, so that a failed start stores no weights

    def start_run(self) -> MetricValues:
        """Validates the initial weights, enters them as a candidate, and returns their metrics."""
        self._rescore_best()
        metrics = self._validate_fn()
        self._candidates = [self._make_candidate(0, metrics)]
        self._baseline = self._candidates[0].result
        return metrics

    def resume_run(self, *, epoch: int, init_directory: Location | None) -> None:
        """Restores the baseline of a run that has finished `epoch` epochs.

        If none is stored, it is measured on the weights in `init_directory`, or else on those of the checkpoint.
        """
        stored = _read_results(self._validation_path)
        if stored.get("method") == self._method:
            self._baseline = stored["baseline"]
            return
        self._rescore_best()
        self._candidates = [self._make_candidate(epoch, self._validate_fn())]
        if init_directory:
            with contextlib.suppress(InputError):  # it was deleted, or now holds another architecture
                self._candidates.insert(0, self._load_candidate(0, init_directory))
        self._baseline = self._candidates[0].result

    def _make_candidate(self, epoch: int, metrics: MetricValues) -> _Candidate:
        return _Candidate(_make_result(epoch, metrics), serialize_networks(self._networks))

    def _load_candidate(self, epoch: int, directory: Location) -> _Candidate:
        """Validates the weights in `directory` through the networks in training, whose graphs are already traced."""
        saved_values = [(network, network.get_weights()) for network in self._networks.values()]
        try:
            for file_name, network in self._networks.items():
                registry.read_weights(directory, file_name).assign_to(get_named_variables(network))
            return self._make_candidate(epoch, self._validate_fn())
        finally:
            for network, values in saved_values:
                network.set_weights(values)

    def _rescore_best(self) -> None:
        if self._best_path.exists():
            epoch = files.read_document(self._best_path, max_version=FORMAT_VERSION)["epoch"]
            candidate = self._load_candidate(epoch, self._best_directory)
            files.write_document(self._best_path, candidate.result, version=FORMAT_VERSION)

    def on_epoch_end(self, epoch: int, logs: MetricValues) -> None:
        latest = self._make_candidate(epoch + 1, logs)
        metric_name = _get_metric_name(latest.result)
        candidates = [*self._candidates, latest]
        best_candidate = min(candidates, key=lambda candidate: _get_error(candidate.result, metric_name))
        best_result = _read_results(self._best_path)
        if not best_result or _get_error(best_candidate.result, metric_name) < _get_error(best_result, metric_name):
            write_weight_files(self._best_directory, best_candidate.weight_files)
            files.write_document(self._best_path, best_candidate.result, version=FORMAT_VERSION)
        self._candidates = []
        results = {"method": self._method, "baseline": self._baseline, "latest": latest.result}
        files.write_document(self._validation_path, results, version=FORMAT_VERSION)


@dataclasses.dataclass(frozen=True)
class ValidationReport:
    """The validation results of a run's initial, latest and best weights."""

    baseline: EpochResult
    latest: EpochResult
    best: EpochResult

    @property
    def latest_is_best(self) -> bool:
        return bool(self.best["epoch"] == self.latest["epoch"])

    def _format_result(self, result: EpochResult) -> str:
        metric_name = _get_metric_name(self.latest)
        unit = " px" if metric_name == _FLOW_EPE else ""
        position = f"after epoch {result['epoch']}" if result["epoch"] else "before training"
        return f"{_get_error(result, metric_name):.3f}{unit} {position}"

    def format_line(self) -> str:
        """Formats the before/after comparison, and names the weights in `best/`."""
        metric_name = _get_metric_name(self.latest)
        line = "validation flow error (EPE)" if metric_name == _FLOW_EPE else "validation loss"
        line += f": {self._format_result(self.baseline)}, {self._format_result(self.latest)}"
        initial_error = _get_error(self.baseline, metric_name)
        latest_error = _get_error(self.latest, metric_name)
        if 0 < initial_error < math.inf and latest_error != initial_error:
            direction = "better" if latest_error < initial_error else "worse"
            line += f" ({abs(latest_error / initial_error - 1):.1%} {direction})"
        if self.best["epoch"] == 0:
            return f"{line}; best/ holds the initial weights"
        return f"{line}; best/ holds {'these weights' if self.latest_is_best else self._format_result(self.best)}"


def read_report(work_directory: Location) -> ValidationReport | None:
    """Reads the stored results of a run. Returns None if it has none, as after 0.4.0 or without `best/`."""
    validation_path = work_directory / _VALIDATION_FILE
    best_path = work_directory / BEST_DIRECTORY / _BEST_RESULT_FILE
    if not validation_path.exists() or not best_path.exists():
        return None
    results = files.read_document(validation_path, max_version=FORMAT_VERSION)
    best_result = files.read_document(best_path, max_version=FORMAT_VERSION)
    return ValidationReport(baseline=results["baseline"], latest=results["latest"], best=best_result)
