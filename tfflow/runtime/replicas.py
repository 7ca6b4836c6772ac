"""Collective operations over the replicas among which `tf.distribute` splits a batch."""

from collections.abc import Sequence

import tensorflow as tf


def sum_across_replicas(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """Sums each of `values` elementwise over all replicas."""
    replica_context = tf.distribute.get_replica_context()
    if replica_context.num_replicas_in_sync == 1:
        return values
    return list(replica_context.all_reduce("sum", values))


def gather_global_batch(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates the `tensors` of all replicas, in replica order. The result is differentiable.

    Args:
        tensors: This replica's tensors, each [N, ...].

    Returns:
        [sum of all N on all replicas, ...].
    """
    replica_context = tf.distribute.get_replica_context()
    local_batch = tf.concat(tensors, axis=0)
    if replica_context.num_replicas_in_sync == 1:
        return local_batch
    return replica_context.all_gather(local_batch, axis=0)
