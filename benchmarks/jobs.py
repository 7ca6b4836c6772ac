"""Time of conversion, training input, evaluation and distractor counts, on a dataset's pairs repeated to given counts.

TF_ENABLE_ONEDNN_OPTS=1 python -m benchmarks.jobs kitti2015=ROOT [--pairs=200,2000] [--noscore]

Each command runs in its own process. 2,000 KITTI pairs need 14 GB of temporary disk space.
"""

import csv
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from benchmarks import harness
from tfflow.datasets.manifest import find_shards
from tfflow.datasets.pair_files import PairFiles
from tfflow.io import images
from tfflow.io.flow_files import read_flow
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.input_pipeline import make_training_dataset
from tfflow.training.loop import build_train_step
from tfflow.training.run import build_trainer
from tfflow.training.samples import StepSamples

_PAIR_COUNTS = flags.DEFINE_list("pairs", "200,2000", "Number of pairs in each run.")
_SCORE = flags.DEFINE_bool("score", True, "Also time `evaluate` and `distractors`, which are the slowest commands.")
_WARMUP_STEP_COUNT = 6  # before each timing, until the pipeline's prefetch buffers reach their steady state


class _Schedule(NamedTuple):
    round_count: int
    steps_per_round: int


_SCHEDULES_BY_NETWORK = {
    "pyramid": _Schedule(round_count=80, steps_per_round=15),
    "patchbatch51": _Schedule(round_count=8, steps_per_round=5),
}


class _CsvRow(NamedTuple):
    image1_path: Path
    image2_path: Path
    flow_path: Path


def _make_csv_row(pair: PairFiles) -> _CsvRow:
    flow_path = pair.flow_path or pair.visible_flow_path
    assert flow_path is not None  # a listing contains only complete pairs
    return _CsvRow(pair.image1_path.resolve(), pair.image2_path.resolve(), flow_path.resolve())


def _transcode_pair(row: _CsvRow) -> None:
    read_flow(row.flow_path)
    for path in (row.image1_path, row.image2_path):
        images.encode_image(images.read_image(path))


def _transcode_pairs(rows: list[_CsvRow]) -> None:
    """Decodes each pair's three files and encodes its two images, which is the minimum work of a converter."""
    with ThreadPoolExecutor(max_workers=os.process_cpu_count()) as executor:
        list(executor.map(_transcode_pair, rows))


def _time_commands(rows: list[_CsvRow], *, csv_path: Path, records_directory: Path) -> harness.TableRow:
    with csv_path.open("w", newline="", encoding="utf-8") as csv_file:
        csv.writer(csv_file).writerows(rows)
    dataset_flags = ("--dataset=pairs", f"--root={csv_path}")
    timings: harness.TableRow = {
        "seconds for pairs": len(rows),
        "decode and encode only": harness.measure_seconds(_transcode_pairs, rows),
        "convert": harness.measure_command_seconds("convert", *dataset_flags, f"--output={records_directory}"),
    }
    if _SCORE.value:
        timings["evaluate --preset=fast"] = harness.measure_command_seconds("evaluate", "--preset=fast", *dataset_flags)
        timings["distractors"] = harness.measure_command_seconds("distractors", *dataset_flags)
    return timings


def _measure_step_seconds(
    train_step: Callable[[StepSamples], object], batches: Iterator[StepSamples], *, step_count: int
) -> float:
    def run_steps(count: int) -> None:
        for batch in itertools.islice(batches, count):
            train_step(batch)

    run_steps(_WARMUP_STEP_COUNT)
    return harness.measure_seconds(run_steps, step_count) / step_count


def _time_training_step(network: str, records_directory: Path) -> harness.TableRow:
    """Times a step on cached batches and on the live input pipeline, in alternation.

    The input's fraction of the time is computed within each round, because a machine's speed drifts by more than that.
    """
    schedule = _SCHEDULES_BY_NETWORK[network]
    config = TrainConfig.from_overrides({"network": network})
    replicas = start_replicas("off")
    dataset = make_training_dataset(find_shards(records_directory, "train"), config)
    trainer, _ = build_trainer(config, replicas)
    train_step = build_train_step(trainer, replicas)
    cached_batches = itertools.cycle(list(dataset.take(schedule.steps_per_round)))
    live_batches = iter(dataset)

    cached_seconds = []
    live_seconds = []
    for _ in range(schedule.round_count):
        cached_seconds.append(_measure_step_seconds(train_step, cached_batches, step_count=schedule.steps_per_round))
        live_seconds.append(_measure_step_seconds(train_step, live_batches, step_count=schedule.steps_per_round))
    input_fractions = [1 - cached / live for cached, live in zip(cached_seconds, live_seconds, strict=True)]
    return {
        "network": network,
        "step without input, ms": 1000 * statistics.median(cached_seconds),
        "step with input, ms": 1000 * statistics.median(live_seconds),
        "input %": 100 * statistics.median(input_fractions),
    }


def main(arguments: list[str]) -> None:
    """Prints a table of command times and one of training step times for each pair count."""
    datasets = harness.parse_datasets(arguments[1:])
    distinct_rows = [_make_csv_row(pair) for pairs in datasets.values() for pair in pairs]
    for pair_count in map(int, _PAIR_COUNTS.value):
        rows = list(itertools.islice(itertools.cycle(distinct_rows), pair_count))
        with tempfile.TemporaryDirectory() as directory:
            records_directory = Path(directory, "records")
            timings = _time_commands(rows, csv_path=Path(directory, "pairs.csv"), records_directory=records_directory)
            harness.print_table([timings])
            harness.print_table(_time_training_step(network, records_directory) for network in _SCHEDULES_BY_NETWORK)


if __name__ == "__main__":
    app.run(main)
