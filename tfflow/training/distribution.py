"""The devices and processes that share a run through tf.distribute."""

import dataclasses
import functools
import os

import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.runtime.replicas import gather_global_batch


@dataclasses.dataclass(frozen=True)
class Replicas:
    """A distribution strategy, and the ids of the replicas that run in this process."""

    strategy: tf.distribute.Strategy
    local_ids: range

    @property
    def count(self) -> int:
        """The number of replicas in all processes."""
        return int(self.strategy.num_replicas_in_sync)

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that writes the work directory."""
        return 0 in self.local_ids

    def get_local_slots(self, pairs_per_step: int) -> range:
        """Returns the indices, within a step, of the pairs that this process reads."""
        pairs_per_replica = pairs_per_step // self.count
        return range(self.local_ids.start * pairs_per_replica, self.local_ids.stop * pairs_per_replica)

    def is_equal_in_all_processes(self, value: int) -> bool:
        """Returns whether every process passes the same `value`. Blocks until all of them have called it."""

        @tf.function(autograph=False)
        def gather_values() -> tf.Tensor:
            return gather_global_batch([tf.constant([value], tf.int64)])

        values = self.strategy.experimental_local_results(self.strategy.run(gather_values))[0]
        return bool(tf.reduce_all(values == value))


def _create_mirrored_strategy() -> tf.distribute.Strategy:
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy(devices)


def _create_multi_worker_strategy() -> tf.distribute.Strategy:
    if not os.environ.get("TF_CONFIG"):
        raise InputError("--distribute=workers needs TF_CONFIG, with the cluster and this process's task")
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, TypeError, AttributeError, tf.errors.OpError) as error:
        raise InputError(f"TF_CONFIG: cannot join the cluster: {str(error).splitlines()[0]}") from None


@functools.cache  # two strategies in one process would give their collective ops the same keys
def start_replicas(distribution: str) -> Replicas:
    """Starts the replicas for a value of `--distribute`. A worker must call this before it runs any TensorFlow op."""
    factories = {
        "off": tf.distribute.get_strategy,
        "devices": _create_mirrored_strategy,
        "workers": _create_multi_worker_strategy,
    }
    strategy = factories[distribution]()
    replica_ids = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    local_ids = strategy.experimental_local_results(replica_ids)
    return Replicas(strategy, range(int(local_ids[0]), int(local_ids[-1]) + 1))
