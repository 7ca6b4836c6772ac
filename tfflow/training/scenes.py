"""The source of `--data=synthetic`: records that worker processes generate during a run, and that no file stores."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tfflow.core.errors import InputError
from tfflow.datasets.pair import FlowPair
from tfflow.datasets.records import serialize_record
from tfflow.training.config import TrainConfig
from tfflow.training.workers import WorkerPool

_MAX_WORKER_COUNT = 32
_VALIDATION_SEED = 2**31  # above every --seed, so all runs share the validation scenes and none trains on them

# A picklable, pure function from (seed, index, (height, width), triplet count) to a pair and its triplets [N, 3, 2].
type SceneFunction = Callable[[int, int, tuple[int, int], int], tuple[FlowPair, np.ndarray]]


class SceneSource:
    """Generates serialized records of the maximum crop size of `config`, by calling `scene_fn` in the `pool`."""

    def __init__(self, scene_fn: SceneFunction, config: TrainConfig, pool: WorkerPool) -> None:
        self._scene_fn = scene_fn
        self._config = config
        self._pool = pool

    def _generate_records(self, seed: int, indices: Iterable[int]) -> Iterator[bytes]:
        calls = (
            functools.partial(self._scene_fn, seed, index, self._config.max_crop_size, self._config.anchor_count)
            for index in indices
        )
        for pair, triplets in self._pool.run_calls(calls):
            yield serialize_record("", pair, triplets)

    def generate_training_records(self, indices: Iterable[int]) -> Iterator[bytes]:
        """Yields the records at `indices` of the sequence that `--seed` selects."""
        return self._generate_records(self._config.seed, indices)

    def generate_validation_records(self, count: int) -> list[bytes]:
        """Returns the first `count` validation records."""
        return list(self._generate_records(_VALIDATION_SEED, range(count)))


@contextlib.contextmanager
def open_scene_source(scene_fn: SceneFunction | None, config: TrainConfig) -> Iterator[SceneSource | None]:
    """Yields a source with a worker for each CPU core, or None without a `scene_fn`."""
    if scene_fn is None:
        yield None
        return
    with WorkerPool(min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)) as pool:
        try:
            yield SceneSource(scene_fn, config, pool)
        except Exception:  # tf.data replaces the type of an exception
            if pool.failure_status is None:
                raise
            raise InputError(
                f"--data=synthetic: a worker process exited with status {pool.failure_status};"
                " run the command again to resume"
            ) from None
