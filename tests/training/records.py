"""Serialized records with known motion, and the training samples made from them."""

import numpy as np
import tensorflow as tf

from data_prep.triplets import sample_triplets
from tests import samples
from tfflow.datasets import records
from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.training.augmentation import make_sample


def serialize_translation(shift, *, height=64, width=96, triplet_count=50, previous_shift=None):
    """Serializes a pair whose content moves by `shift`, in px, after it moved by `previous_shift`."""
    ground_truth = GroundTruth(np.full((height, width, 2), shift, np.float32), np.ones((height, width), bool))
    previous_flow = None
    if previous_shift is not None:
        previous_flow = np.full((height // 4, width // 4, 2), previous_shift, np.float32)
    pair = FlowPair(
        *samples.make_shifted_pair(height=height, width=width, shift=shift), ground_truth, previous_flow=previous_flow
    )
    return records.serialize_record("", pair, sample_triplets(np.random.default_rng(0), ground_truth, triplet_count))


def generate_samples(record, config, *, count, augment=True, simulate_padding=False):
    """Yields `count` samples of one record, each with another seed."""
    for index in range(count):
        seed = tf.constant([0, index], tf.int64)
        yield make_sample(
            records.parse_record_lazily(record), seed, config, augment=augment, simulate_padding=simulate_padding
        )
