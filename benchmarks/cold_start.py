"""Measures one runtime from the start of a process. `benchmarks.runtimes` runs this module.

python -m benchmarks.cold_start RUNTIME MODEL streaming|pairs DIRECTORY

It reads DIRECTORY/frames.npy, writes DIRECTORY/flows.npy, and prints its measurements as JSON. Until the first flow it
imports only NumPy and the selected runtime, because imports count toward the cold time and the peak memory.
"""

import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

FRAMES_FILE = "frames.npy"  # uint8 [N, H, W, 3]
FLOWS_FILE = "flows.npy"  # float32 [N - 1, H, W, 2] in px
_ROUND_COUNT = 3
_THREAD_IDLE_SECONDS = 0.1  # A runtime's threads spin after its last call, which would slow down the next runtime.

type _SequenceFn = Callable[[np.ndarray], Iterator[np.ndarray]]  # from N frames to N - 1 flows
type _Tensors = dict[str, np.ndarray]


def read_peak_megabytes() -> float:
    """Reads this process's peak resident memory on Linux. `resource.getrusage` would include its parent's."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return kilobytes / 1024


def _run_export(run_model: Callable[..., _Tensors], state_shape: Any, frames: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the flows of a streaming export, or those of a two-image export if `state_shape` is None."""
    images = (frame[None].astype(np.float32) for frame in frames)
    if state_shape is None:
        yield from (run_model(first=first, second=second)["flow"][0] for first, second in itertools.pairwise(images))
        return
    outputs = run_model(image=next(images), state=np.zeros(state_shape, np.float32))
    for image in images:
        outputs = run_model(image=image, state=outputs["next_state"])
        yield outputs["flow"][0]


def _load_tensorflow(preset: str, *, is_streaming: bool) -> _SequenceFn:
    import tfflow

    estimator = tfflow.load(preset=preset)
    if is_streaming:
        return lambda frames: (result.flow for result in estimator.stream(frames))
    return lambda frames: (estimator(*pair).flow for pair in itertools.pairwise(frames))


def _load_litert(model_path: str, *, is_streaming: bool) -> _SequenceFn:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_path, num_threads=os.process_cpu_count()).get_signature_runner()
    state_shape = runner.get_input_details()["state"]["shape"] if is_streaming else None
    return functools.partial(_run_export, runner, state_shape)


def _load_onnx(model_path: str, *, is_streaming: bool) -> _SequenceFn:
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)
    output_names = [output.name for output in session.get_outputs()]

    def run_model(**inputs: np.ndarray) -> _Tensors:
        return dict(zip(output_names, session.run(None, inputs), strict=True))

    return functools.partial(_run_export, run_model, session.get_inputs()[1].shape if is_streaming else None)


def _load_dis(*_: object, **__: object) -> _SequenceFn:
    import cv2

    untyped_cv2: Any = cv2
    algorithm = untyped_cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

    def estimate_flows(frames: np.ndarray) -> Iterator[np.ndarray]:
        grayscale_frames = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
        return (algorithm.calc(*pair, None) for pair in itertools.pairwise(grayscale_frames))

    return estimate_flows


_LOADERS: dict[str, Callable[..., _SequenceFn]] = {
    "TensorFlow": _load_tensorflow,
    "litert": _load_litert,
    "onnx": _load_onnx,
    "DIS": _load_dis,
}


def _measure_seconds_per_flow(estimate_flows: _SequenceFn, frames: np.ndarray) -> float:
    time.sleep(_THREAD_IDLE_SECONDS)
    start_time = time.perf_counter()
    flow_count = sum(1 for _ in estimate_flows(frames))
    return (time.perf_counter() - start_time) / flow_count


def main(runtime: str, model: str, mode: str, directory: str) -> None:
    """Prints the Unix time of the first flow, the peak memory until then, and the warm times of `runtime` and DIS."""
    frames = np.load(Path(directory, FRAMES_FILE), mmap_mode="r")
    estimate_flows = _LOADERS[runtime](model, is_streaming=mode == "streaming")
    flows = estimate_flows(frames)
    first_flow = next(flows)
    measurements = {"first_flow_time": time.time(), "peak_megabytes": read_peak_megabytes()}
    np.save(Path(directory, FLOWS_FILE), [first_flow, *flows])

    functions = (estimate_flows, _load_dis())
    rounds = [[_measure_seconds_per_flow(function, frames) for function in functions] for _ in range(_ROUND_COUNT)]
    measurements["warm_seconds"], measurements["dis_seconds"] = np.median(rounds, axis=0).tolist()
    print(json.dumps(measurements))


if __name__ == "__main__":
    main(*sys.argv[1:])
