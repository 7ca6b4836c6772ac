"""Inputs that several test modules of the ops share."""

import numpy as np
import tensorflow as tf

from tfflow.ops import sampling

_WAVE_COUNT = 40
_WAVE_FREQUENCY = 0.7  # RMS, in radians per pixel.


def make_unit_features(shape, *, seed):
    return tf.math.l2_normalize(np.random.default_rng(seed).normal(size=shape).astype(np.float32), axis=-1)


def make_wave_pattern(shift, *, size, channel_count=1):
    """Returns a smooth pattern [1, H, W, channel_count] that is translated by exactly `shift`."""
    rng = np.random.default_rng(0)
    coords = sampling.make_coords_grid(*size).numpy() - shift
    frequencies = rng.normal(0, _WAVE_FREQUENCY / 2**0.5, (2, _WAVE_COUNT * channel_count))
    phases = rng.uniform(0, 7, _WAVE_COUNT * channel_count)
    waves = np.sin(coords @ frequencies + phases).reshape(1, *size, channel_count, _WAVE_COUNT)
    return np.float32(waves.sum(axis=-1) / 5)
