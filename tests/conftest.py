"""Process settings that make the tests quick, and the fixtures that several test packages share."""

import dataclasses
import functools
import gc
import os
import re
import runpy
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import config as tf_config
from tensorflow.python.util import tf_stack

from tests.samples import format_flags
from tfflow.cli.main import run_command_line
from tfflow.inference import estimator as estimator_module
from tfflow.models import registry
from tfflow.models.pyramid.config import DEFAULT_PRESET, WARP_IMAGE
from tfflow.runtime.execution import ExecutionMode
from tfflow.training import run as training_run

_SITECUSTOMIZE_DIRECTORY = Path(__file__).parent / "quick"
_SLOWEST_PACKAGES = ("training", "export", "cli", "models", "pyramid", "released")
_PROGRESS_BAR = re.compile(r"\r[^\r\n]*\[\d+:\d+[^\r\n]*\n?|\r *\r")

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core. Its subprocesses inherit these values.
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}

os.environ["AUTOGRAPH_STRICT_CONVERSION"] = "1"  # AutoGraph warnings, which users of tf.function would see, are errors.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"  # These small graphs take longer to compile than to run.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITECUSTOMIZE_DIRECTORY), os.environ.get("PYTHONPATH")]))
runpy.run_path(str(_SITECUSTOMIZE_DIRECTORY / "sitecustomize.py"))
tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)  # Recording pytest's deep stack for each op is slow.
tf.debugging.disable_traceback_filtering()

# The tests of tf.distribute need two logical devices, which must be configured before any op runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Grappler takes longer than these small graphs run, and so does wrapping each eager op in a function. Both remain
# enabled in the tests that start a subprocess.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
context.ensure_initialized()
pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)
_load_cached_estimator = functools.cache(estimator_module.load_estimator)


def pytest_collection_modifyitems(items):
    """Moves the slowest packages to the front, so that no worker runs a long test alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in _SLOWEST_PACKAGES)


@pytest.fixture(autouse=True)
def reset_process_settings(request):
    """Restores the process-wide settings that commands change, because the tests run all commands in one process."""
    if request.path.parent.name == "training":  # `tfflow train` enables it too.
        tf_config.enable_op_determinism()
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)
    tf_config.disable_op_determinism()
    gc.enable()
    gc.freeze()  # Otherwise each full collection, as in `clear_session`, traverses the graphs of all previous tests.


@functools.cache
def _load_validation_model():
    return registry.load_flow_model(None, preset=DEFAULT_PRESET, mode=ExecutionMode.GRAPH)


@pytest.fixture(autouse=True)
def share_validation_model(monkeypatch):
    """Makes all runs of the default architecture validate with one traced model, into which their weights are copied.

    Session and module fixtures are set up before this one, so they trace a separate model, as the command does.
    """
    build_flow_model = training_run.build_flow_model

    def build_shared_model(networks):
        model = build_flow_model(networks)
        if model is None or model.get_config() != _load_validation_model().get_config():
            return model

        def estimate_flow(images):
            shared_model = _load_validation_model()
            shared_model.feature_pyramid.set_weights(model.feature_pyramid.get_weights())
            shared_model.decoder.set_weights(model.decoder.get_weights())
            return shared_model(images)

        return estimate_flow

    monkeypatch.setattr(training_run, "build_flow_model", build_shared_model)


@pytest.fixture(scope="session")
def get_estimator():
    """Returns a function that gets the pretrained estimator of a preset, which is traced once for all tests."""
    return lambda preset: _load_cached_estimator(None, preset, ExecutionMode.GRAPH)


@pytest.fixture(scope="session")
def estimator(get_estimator):
    return get_estimator("balanced")


@pytest.fixture(scope="session")
def records_directory(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("records"))
    flags = format_flags({"pairs": 14, "height": 64, "width": 96, "triplets_per_pair": 256})
    assert run_command_line(["convert", "--dataset=synthetic", f"--output={directory}", *flags]) == 0
    return directory


@pytest.fixture(scope="session")
def patchbatch_work_directory(records_directory, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("patchbatch"))
    paths = format_flags({"data": records_directory, "workdir": directory})
    sizes = format_flags({"epochs": 2, "steps_per_epoch": 2, "anchors": 4, "pairs_per_step": 2, "validation_pairs": 1})
    assert run_command_line(["train", "--network=patchbatch51", *paths, *sizes]) == 0
    return directory


@pytest.fixture
def shared_estimator(get_estimator, monkeypatch):
    """Makes commands without --model reuse the session's estimator of their preset, which is already traced."""
    load_estimator = estimator_module.load_estimator

    def load_shared_estimator(model, preset, mode):
        return load_estimator(model, preset, mode) if model else get_estimator(preset)

    monkeypatch.setattr(estimator_module, "load_estimator", load_shared_estimator)


@pytest.fixture
def light_presets(monkeypatch):
    """Reduces the presets to one update at each stride, so that newly loaded models are quicker to trace."""
    architecture = registry.ARCHITECTURES["pyramid"]
    presets = {}
    for name, preset in architecture.presets.items():
        stages = tuple(dataclasses.replace(stage, updates=(WARP_IMAGE,)) for stage in preset.stages)
        presets[name] = dataclasses.replace(preset, stages=stages)
    monkeypatch.setitem(registry.ARCHITECTURES, "pyramid", dataclasses.replace(architecture, presets=presets))


def _read_captured_output(capsys):
    """Reads stdout and stderr without the progress bars, whose presence depends on the speed of the machine."""
    output = capsys.readouterr()
    return output._replace(err=_PROGRESS_BAR.sub("", output.err))


@pytest.fixture
def run_cli(capsys):
    """Returns a function that runs a command, asserts that it succeeds, and returns its `.out` and `.err`."""

    def run_command(*arguments):
        exit_status = run_command_line([str(argument) for argument in arguments])
        output = _read_captured_output(capsys)
        assert exit_status == 0, output.err
        return output

    return run_command


@pytest.fixture
def run_cli_expecting_error(capsys):
    """Returns a function that runs a command, asserts that it fails with one line on stderr, and returns that line."""

    def run_command(*arguments):
        capsys.readouterr()
        assert run_command_line([str(argument) for argument in arguments]) == 1
        (line,) = _read_captured_output(capsys).err.splitlines()
        return line

    return run_command
