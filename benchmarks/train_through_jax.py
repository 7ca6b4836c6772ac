"""Trains through JAX on generated scenes, with the programs that benchmarks.export_training wrote beside this file.

python DIRECTORY/train_through_jax.py (--workdir=DIRECTORY [--new_scenes=N] [--buffer_scenes=N] [--seconds=N] | --check)

This script is standalone: it needs Python 3.12, JAX, NumPy, OpenCV and PyAV. It saves the weights after each epoch, and
the same command resumes it.
"""

import argparse
import functools
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np

from data_prep.training_scenes import generate_training_scene, to_arrays
from tfflow.training.workers import WorkerPool

_PROGRAM_DIRECTORY = Path(__file__).parent
_STATE_FILE = "state.npz"
_STEP_COUNT_KEY = "optimizer/0"
_MAX_PENDING_STEPS = 2  # on the device
_MAX_UPDATE_ERROR = 0.05  # relative to the norm of TensorFlow's update

type State = dict[str, Any]  # the weights and the optimizer's variables, by name


def _compile_program(file_name: str) -> Any:
    backend = jax.extend.backend.get_backend()
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    return backend.compile_and_load((_PROGRAM_DIRECTORY / file_name).read_text(), backend.devices()[:1], options)


def _read_state(directory: Path) -> State:
    return {name: jax.device_put(array) for name, array in np.load(directory / _STATE_FILE).items()}


def _write_archive(path: Path, arrays: State) -> None:
    temporary_path = path.with_name(f".partial-{path.name}")
    np.savez(temporary_path, **arrays)
    temporary_path.replace(path)


def _run_step(program: Any, description: dict[str, Any], state: State, batch: list[Any]) -> tuple[State, State]:
    """Returns the metrics and the next state. The arrays of `state` may be overwritten."""
    outputs = iter(program.execute(batch + [state[name] for name in description["arguments"]]))
    metrics = {name: next(outputs) for name in description["metrics"]}
    return metrics, {name: next(outputs) for name in description["results"]}


def _check_step(description: dict[str, Any]) -> None:
    """Repeats TensorFlow's steps on its batch, prints the differences, and exits with status 1 if they are large."""
    program = _compile_program("step.mlir")
    batch = [jax.device_put(array) for array in np.load(_PROGRAM_DIRECTORY / "reference_batch.npz").values()]
    expected = dict(np.load(_PROGRAM_DIRECTORY / "reference_results.npz"))
    state = _read_state(_PROGRAM_DIRECTORY)
    for expected_loss in expected.pop("losses"):
        metrics, state = _run_step(program, description, state, batch)
        print(f"loss {float(metrics['loss']):.6f}, in TensorFlow {expected_loss:.6f}")

    def compute_distance(weights: State) -> float:
        return math.hypot(*(np.linalg.norm(weights[name] - array) for name, array in expected.items()))

    error = compute_distance(state) / compute_distance(np.load(_PROGRAM_DIRECTORY / _STATE_FILE))
    print(f"the weights differ from TensorFlow's by {error:.2%} of their update")
    sys.exit(0 if error < _MAX_UPDATE_ERROR else 1)


def _load_scenes(
    pool: WorkerPool, description: dict[str, Any], arguments: argparse.Namespace, *, steps: range
) -> Iterator[list[Any]]:
    """Yields the arguments of the augmentation for each of `steps`: a step's new scenes, and random recent ones."""
    flags = description["flags"]
    batch_size = flags["pairs_per_step"]
    new_count = min(arguments.new_scenes or batch_size, batch_size)
    buffer_size = batch_size if new_count == batch_size else max(arguments.buffer_scenes, batch_size)
    next_index = max(batch_size + steps.start * new_count - buffer_size, 0)
    calls = (
        functools.partial(generate_training_scene, flags["seed"], index, tuple(description["size"]), flags["anchors"])
        for index in itertools.count(next_index)
    )
    scenes = pool.run_calls(calls)
    ring_buffer = {}
    for step in steps:
        stop_index = batch_size + step * new_count
        for index in range(next_index, stop_index):
            ring_buffer[index % buffer_size] = to_arrays(*next(scenes), triplet_count=flags["anchors"])
        next_index = stop_index
        rng = np.random.default_rng([flags["seed"], step])
        old_ages = rng.choice(range(new_count, min(buffer_size, stop_index)), batch_size - new_count, replace=False)
        ages = rng.permutation([*range(new_count), *old_ages])
        selected = [ring_buffer[(stop_index - 1 - age) % buffer_size] for age in ages]
        yield jax.device_put([np.int32(step), *map(np.stack, zip(*selected, strict=True))])


def _save_state(work_directory: Path, description: dict[str, Any], state: State) -> None:
    for file_name in description["weight_files"]:
        template = np.load(_PROGRAM_DIRECTORY / file_name)
        _write_archive(work_directory / file_name, {name: state.get(name, array) for name, array in template.items()})
    _write_archive(work_directory / _STATE_FILE, state)


def _open_work_directory(work_directory: Path, description: dict[str, Any]) -> State:
    """Returns the state to start from. Exits if the directory holds anything but a run of the same programs."""
    work_directory.mkdir(parents=True, exist_ok=True)
    description_path = work_directory / "step.json"
    if not any(work_directory.iterdir()):
        description_path.write_text(json.dumps(description))
    if not description_path.exists() or json.loads(description_path.read_text()) != description:
        sys.exit(f"--workdir={work_directory}: holds other files or another run")
    return _read_state(work_directory if (work_directory / _STATE_FILE).exists() else _PROGRAM_DIRECTORY)


def _train_networks(description: dict[str, Any], arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + arguments.seconds
    flags = description["flags"]
    state = _open_work_directory(arguments.workdir, description)
    steps = range(int(state[_STEP_COUNT_KEY]), flags["epochs"] * flags["steps_per_epoch"])
    augment_program = _compile_program("augment.mlir")
    step_program = _compile_program("step.mlir")
    print(f"device: {jax.devices()[0].device_kind}", flush=True)
    with WorkerPool(arguments.workers) as pool:
        history: list[State] = []
        start_time = time.monotonic()
        inputs = _load_scenes(pool, description, arguments, steps=steps)
        for step, scenes in zip(steps, inputs, strict=True):
            metrics, state = _run_step(step_program, description, state, augment_program.execute(scenes))
            history.append(metrics)
            jax.block_until_ready(history[-_MAX_PENDING_STEPS:][0])
            is_timed_out = time.monotonic() > deadline
            if (step + 1) % flags["steps_per_epoch"] and not is_timed_out:
                continue
            means = {name: np.mean([row[name] for row in history]) for name in metrics}
            pairs_per_second = len(history) * flags["pairs_per_step"] / (time.monotonic() - start_time)
            text = "  ".join(f"{name} {value:.4g}" for name, value in means.items())
            print(f"step {step + 1}/{steps.stop}  pairs_per_second {pairs_per_second:.1f}  {text}", flush=True)
            if not np.isfinite(means["loss"] + means["gradient_norm"]):
                sys.exit("the loss or its gradient is not finite; this epoch was not saved")
            _save_state(arguments.workdir, description, state)
            if is_timed_out:
                return
            history = []
            start_time = time.monotonic()


def main() -> None:
    """Trains, or checks the step against TensorFlow."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--workdir", type=Path, help="the output directory, which tfflow's --model reads")
    mode.add_argument("--check", action="store_true", help="compare with the results of the export's --reference")
    parser.add_argument("--new_scenes", type=int, help="generated for each step; the others are reused (default: all)")
    parser.add_argument("--buffer_scenes", type=int, default=1024, help="how many of the latest scenes may be reused")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes that generate scenes")
    parser.add_argument("--seconds", type=float, default=math.inf, help="save and exit after this time")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", val=True)  # the step count is an int64
    description = json.loads((_PROGRAM_DIRECTORY / "step.json").read_text())
    if arguments.check:
        _check_step(description)
    else:
        _train_networks(description, arguments)


if __name__ == "__main__":
    main()
