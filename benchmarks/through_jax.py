"""Verifies and times the programs that benchmarks.stablehlo wrote, with JAX's XLA backend.

python through_jax.py DIRECTORY

This script is standalone: it needs only JAX, NumPy and Python 3.12. Times are warm medians with the images and the flow
on the device. Each program runs with matrix products in TF32, which is TensorFlow's default on a GPU, and in float32,
which the tfflow commands use.
"""

import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np

_RUN_COUNT = 49
_FLOW_TOLERANCE = 0.05  # px between the device's flow and the CPU's
_STABLEHLO_PRECISIONS = {"TF32": "DEFAULT", "float32": "HIGHEST"}


def _compile_program(path: Path, precision: str) -> Any:
    program_text = np.load(path)["program"].tobytes().decode()
    program_text = program_text.replace("DEFAULT", _STABLEHLO_PRECISIONS[precision])
    backend = jax.extend.backend.get_backend()
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    return backend.compile_and_load(program_text, backend.devices()[:1], options)


def _measure_executable(executable: Any, path: Path) -> tuple[float, float]:
    """Returns the median time in ms, and the percentage of vectors within `_FLOW_TOLERANCE` of those in `path`."""
    archive = np.load(path)
    arguments = [jax.device_put(archive[name]) for name in archive if name.startswith("arr_")]
    flow = executable.execute(arguments)[0].block_until_ready()  # also the warm-up
    seconds = []
    for _ in range(_RUN_COUNT):
        start_time = time.perf_counter()
        executable.execute(arguments)[0].block_until_ready()
        seconds.append(time.perf_counter() - start_time)
    stride = int(archive["sampled"])
    difference = np.linalg.norm(np.asarray(flow)[::stride, ::stride] - archive["flow"], axis=-1)
    return 1000 * statistics.median(seconds), 100 * float((difference < _FLOW_TOLERANCE).mean())


def main(directory: str) -> None:
    """Prints a table with a row for each program in `directory` and each precision."""
    cases = list(itertools.product(sorted(Path(directory).glob("*.npz")), _STABLEHLO_PRECISIONS))
    with ThreadPoolExecutor() as executor:
        executables = list(executor.map(lambda case: _compile_program(*case), cases))
    print(f"| on {jax.devices()[0].device_kind} | precision | ms | % within {_FLOW_TOLERANCE} px of the CPU's flow |")
    print("|---|---|---|---|")
    for (path, precision), executable in zip(cases, executables, strict=True):
        milliseconds, matching_percentage = _measure_executable(executable, path)
        print(f"| {path.stem} | {precision} | {milliseconds:.2f} | {matching_percentage:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
