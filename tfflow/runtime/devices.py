"""Queries about the devices that TensorFlow uses."""

from tfflow.core.lazy import tf


def has_gpu() -> bool:
    """Returns whether a GPU is visible to TensorFlow."""
    return bool(tf.config.get_visible_devices("GPU"))
