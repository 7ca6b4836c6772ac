"""`Estimator.stream` compared with separate calls: error on generated videos, or time on the given video files.

python -m benchmarks.streams [--model=DIRECTORY] [--preset=balanced] [--frames=40]
python -m benchmarks.streams VIDEO... [--preset=realtime] [--size=640x360] [--command]

Times are milliseconds per pair, and multiples of the time of OpenCV's DIS (medium) on the same frames. The methods
alternate in rounds, and each time is the median of the rounds.
"""

import collections
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness
from benchmarks.synthetic_video import AnnotatedFrame, generate_video

_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_PRESET = flags.DEFINE_string("preset", "balanced", "The preset to measure.")
_FRAME_COUNT = flags.DEFINE_integer("frames", 40, "Number of frames in each generated video.", lower_bound=5)
_SIZE = flags.DEFINE_string("size", "640x360", "The WIDTHxHEIGHT to which the timed videos are resized.")
_COMMAND = flags.DEFINE_bool("command", False, "Whether to time `tfflow flow` too, without its startup.")
_FRAME_SIZE = (256, 512)
_SPEEDS_BY_VIDEO = {  # px per frame
    "static camera": {"camera_speed": 0, "object_speed": 4},
    "moving camera": {"camera_speed": 5, "object_speed": 10},
    "fast motion": {"camera_speed": 25, "object_speed": 40},
}
_TIMED_PAIR_COUNT = 32
_COMMAND_PAIR_COUNT = 3 * _TIMED_PAIR_COUNT  # The first third is the warm-up.
_ROUND_COUNT = 3


def _compute_errors(frames: list[AnnotatedFrame], flows: list[np.ndarray]) -> harness.TableRow:
    """Computes mean errors in px, given the first frame of each pair and its estimated flow [H, W, 2].

    Flicker is the change of the error vector between consecutive pairs, on background that is visible in both.
    """
    error_vectors = np.array([flow - frame.flow for frame, flow in zip(frames, flows, strict=True)], np.float32)
    epe = np.linalg.norm(error_vectors, axis=-1)
    occlusion_mask = np.array([frame.occlusion_mask for frame in frames])
    motion_onset_mask = np.array([frame.motion_onset_mask for frame in frames])
    visible_background_mask = np.array([frame.background_mask for frame in frames]) & ~occlusion_mask
    flicker = np.linalg.norm(np.diff(error_vectors, axis=0), axis=-1)
    return {
        "EPE": float(epe.mean()),
        "last quarter": float(epe[-len(epe) // 4 :].mean()),
        "occluded": float(epe[occlusion_mask].mean()),
        "motion onset": float(epe[motion_onset_mask].mean()),
        "flicker": float(flicker[visible_background_mask[1:] & visible_background_mask[:-1]].mean()),
    }


def _make_result_iterators(estimator: tfflow.Estimator, images: list[np.ndarray]) -> dict[str, Iterator[tfflow.Result]]:
    return {"separate": itertools.starmap(estimator, itertools.pairwise(images)), "stream": estimator.stream(images)}


def _evaluate_generated_videos(estimator: tfflow.Estimator) -> Iterator[harness.TableRow]:
    for seed, (video_name, speeds) in enumerate(_SPEEDS_BY_VIDEO.items()):
        frames = list(itertools.islice(generate_video(_FRAME_SIZE, seed=seed, **speeds), _FRAME_COUNT.value))
        for mode, results in _make_result_iterators(estimator, [frame.image for frame in frames]).items():
            flows = [result.flow for result in results]
            yield {"video": video_name, "mode": mode} | _compute_errors(frames[:-1], flows)


def _measure_command_seconds(images: list[np.ndarray]) -> float:
    """Measures the mean interval between the flow files that `tfflow flow` writes for a video of `images`."""
    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory, "video.mp4")
        tfflow.write_video(video_path, images, 30)
        model_flags = [f"--model={_MODEL.value}"] if _MODEL.value else []
        output_flag = f"--output={directory}/flow"
        harness.measure_command_seconds("flow", video_path, output_flag, f"--preset={_PRESET.value}", *model_flags)
        write_times = sorted(path.stat().st_mtime for path in Path(directory).glob("flow/*.flo"))
    return float(np.diff(write_times[_TIMED_PAIR_COUNT:]).mean())


def _time_video(estimator: tfflow.Estimator, path: Path) -> Iterator[harness.TableRow]:
    height, width = harness.parse_size(_SIZE.value)
    frames = harness.read_video_frames(path, max_count=_COMMAND_PAIR_COUNT + 1)
    all_images = [cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA) for frame in frames]
    images = all_images[-_TIMED_PAIR_COUNT - 1 :]
    dis_fn = harness.make_flow_fn("dis")
    iterator_factories: dict[str, Callable[[], Iterator[object]]] = {
        "DIS": lambda: itertools.starmap(dis_fn, itertools.pairwise(images)),
        "separate calls": lambda: itertools.starmap(estimator, itertools.pairwise(images)),
        "stream of a list": lambda: estimator.stream(images),
        "stream of an iterator": lambda: estimator.stream(iter(images)),
    }
    next(estimator.stream(images))
    seconds_by_method = collections.defaultdict(list)
    for _ in range(_ROUND_COUNT):
        for method, make_iterator in iterator_factories.items():
            seconds = harness.measure_seconds(collections.deque, make_iterator(), maxlen=0)
            seconds_by_method[method].append(seconds / (len(images) - 1))
        if _COMMAND.value:
            seconds_by_method["command"].append(_measure_command_seconds(all_images))
    dis_seconds = statistics.median(seconds_by_method["DIS"])
    for method, round_seconds in seconds_by_method.items():
        seconds = statistics.median(round_seconds)
        yield {"video": path.name, "method": method, "ms": 1000 * seconds, "times DIS": seconds / dis_seconds}


def main(arguments: list[str]) -> None:
    """Prints a table of times if `arguments` name videos, and a table of errors otherwise."""
    estimator = tfflow.load(_MODEL.value, _PRESET.value)
    if video_names := arguments[1:]:
        harness.print_table(row for name in video_names for row in _time_video(estimator, Path(name)))
    else:
        harness.print_table(_evaluate_generated_videos(estimator))


if __name__ == "__main__":
    app.run(main)
