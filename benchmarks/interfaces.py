"""Time of the default preset through the command line, Python, Keras and the SavedModel, compared with OpenCV's DIS.

python -m benchmarks.interfaces [--width=1242 --height=375 --frames=40] [--model=DIRECTORY] [--against=DIR] [--rounds=3]

DIR is a checkout of another release, or the result of `pip install --no-deps --target DIR CHECKOUT`. Each release is
timed in a new process. This module uses only tfflow's public names, so that it runs with either release.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import tensorflow as tf
from absl import app, flags

import tfflow
from benchmarks import harness
from benchmarks.harness import measure_command_seconds, measure_seconds, measure_warm_seconds

_WIDTH = flags.DEFINE_integer("width", 1242, "Frame width in px.")
_HEIGHT = flags.DEFINE_integer("height", 375, "Frame height in px.")
_FRAME_COUNT = flags.DEFINE_integer("frames", 40, "Number of frames in the sequence.", lower_bound=9)
_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_AGAINST = flags.DEFINE_string("against", None, "A directory with another release, which is timed in its own column.")
_ROUND_COUNT = flags.DEFINE_integer(
    "rounds", 1, "Number of times to measure each release, alternating. The table shows the minimum.", lower_bound=1
)
_PAN_SPEED = 9  # px per frame
_BATCH_SIZES = (1, 8)

type _Timings = Iterator[tuple[str, float]]  # label and seconds


def _time_commands(frame_paths: list[Path], model: Path | None, *, output_directory: Path) -> _Timings:
    def time_model_command(*arguments: object, output_name: str) -> float:
        model_flags = [f"--model={model}"] if model else []
        return measure_command_seconds(*arguments, f"--output={output_directory / output_name}", *model_flags)

    yield "`import tensorflow`", harness.measure_python_seconds("-c", "import tensorflow")
    yield "`tfflow flow --help`", measure_command_seconds("flow", "--help")
    yield "`tfflow flow A B`", time_model_command("flow", *frame_paths[:2], output_name="pair.flo")
    sequence_seconds = time_model_command("flow", frame_paths[0].parent, output_name="sequence")
    yield f"`tfflow flow DIRECTORY`, {len(frame_paths)} frames", sequence_seconds
    write_times = sorted(path.stat().st_mtime for path in (output_directory / "sequence").glob("*.flo"))
    yield "`tfflow flow DIRECTORY`, median per pair", float(np.median(np.diff(write_times)))
    yield "`tfflow export`", time_model_command("export", output_name="export")


def _time_python_api(frames: list[np.ndarray], model: Path | None) -> _Timings:
    yield "OpenCV DIS, warm", measure_warm_seconds(harness.make_flow_fn("dis"), *frames[:2])
    for use_xla in (False, True):
        label = f"Python, compile={use_xla}"
        estimator, load_seconds = harness.time_call(tfflow.load, model, compile=use_xla)
        yield f"{label}, `tfflow.load`", load_seconds
        yield f"{label}, first call", measure_seconds(estimator, *frames[:2])
        yield f"{label}, warm", measure_warm_seconds(estimator, *frames[:2])


def _time_keras_model(frames: list[np.ndarray], model: Path | None) -> _Timings:
    if not hasattr(tfflow, "load_model"):  # as in release 0.3.0
        return
    keras_model: Any = tfflow.load_model(model)
    for batch_size in _BATCH_SIZES:
        images1 = tf.constant(np.stack(frames[:batch_size]))
        images2 = tf.constant(np.stack(frames[1 : batch_size + 1]))
        batch_seconds = measure_warm_seconds(keras_model, [images1, images2], run_count=2)
        yield f"Keras, warm, per pair in a batch of {batch_size}", batch_seconds / batch_size


def _time_saved_model(export_directory: Path, frame_paths: list[Path], frames: list[np.ndarray]) -> _Timings:
    saved_model, load_seconds = harness.time_call(tf.saved_model.load, export_directory)
    yield "`tf.saved_model.load`", load_seconds
    inputs_by_signature = {
        "serving_default": {
            "first_bytes": tf.constant([frame_paths[0].read_bytes()]),
            "second_bytes": tf.constant([frame_paths[1].read_bytes()]),
        },
        "tensors": {"first": tf.constant(frames[0][None]), "second": tf.constant(frames[1][None])},
    }
    for signature, inputs in inputs_by_signature.items():
        call_signature = functools.partial(saved_model.signatures[signature], **inputs)
        yield f"SavedModel `{signature}`, first call", measure_seconds(call_signature)
        yield f"SavedModel `{signature}`, warm", measure_warm_seconds(call_signature)


def _write_frames(directory: Path, frames: list[np.ndarray]) -> list[Path]:
    directory.mkdir()
    frame_paths = [directory / f"{index}.png" for index in range(len(frames))]
    for path, frame in zip(frame_paths, frames, strict=True):
        cv2.imwrite(str(path), cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    return frame_paths


def _time_interfaces(frames: list[np.ndarray], model: Path | None) -> dict[str, float]:
    """Returns seconds by label for the release that this process imports, and logs each timing to stderr."""
    print(f"timing {Path(tfflow.__file__).resolve().parent}", file=sys.stderr, flush=True)
    seconds_by_label = {}
    with tempfile.TemporaryDirectory() as directory:
        frame_paths = _write_frames(Path(directory, "frames"), frames)
        timings = itertools.chain(
            _time_commands(frame_paths, model, output_directory=Path(directory)),
            _time_python_api(frames, model),
            _time_keras_model(frames, model),
            _time_saved_model(Path(directory, "export", "1"), frame_paths, frames),
        )
        for label, seconds in timings:
            print(f"{label}: {seconds:.3f}", file=sys.stderr, flush=True)
            seconds_by_label[label] = seconds
    return seconds_by_label


@contextlib.contextmanager
def _use_release(release_directory: Path) -> Iterator[None]:
    """Makes new processes import the packages in `release_directory`, except its own version of these benchmarks."""
    with tempfile.TemporaryDirectory() as import_directory:
        for path in release_directory.resolve().iterdir():
            if path.name != "benchmarks":
                Path(import_directory, path.name).symlink_to(path)
        with contextlib.chdir(import_directory), mock.patch.object(sys, "path", [import_directory, *sys.path]):
            yield


def _time_releases(frames: list[np.ndarray]) -> dict[str, dict[str, float]]:
    """Returns the result of `_time_interfaces` for each release, by column name."""
    model = Path(_MODEL.value).resolve() if _MODEL.value else None
    columns = {"seconds": harness.run_in_subprocess(_time_interfaces, frames, model=model)}
    if _AGAINST.value:
        with _use_release(Path(_AGAINST.value)):
            columns["other release"] = harness.run_in_subprocess(_time_interfaces, frames, model=None)
    return columns


def main(_: list[str]) -> None:
    """Prints a table with a row for each interface and a column for each release."""
    frames = harness.make_panning_frames(
        frame_count=_FRAME_COUNT.value, height=_HEIGHT.value, width=_WIDTH.value, dx=_PAN_SPEED
    )
    rounds = [_time_releases(frames) for _ in range(_ROUND_COUNT.value)]
    rows = []
    for label in rounds[0]["seconds"]:
        row: harness.TableRow = {"interface": label}
        for column, seconds_by_label in rounds[0].items():
            row[column] = min(columns[column][label] for columns in rounds) if label in seconds_by_label else ""
        rows.append(row)
    harness.print_table(rows)


if __name__ == "__main__":
    app.run(main)
