"""The tensors that a training step receives for each image pair, and the seeds from which they are generated.

Every random value is a function of the run's seed, the sample's index and a `RandomStream`. A resumed or distributed
run therefore repeats the values of an uninterrupted run on one device.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import INITIAL_FLOW_STRIDE, TrainingExample
from tfflow.ops import sampling


class RandomStream(enum.IntEnum):
    """The independent random streams of one sample. Changing a value changes the result of a seeded run."""

    CROP_TRIPLET = 0
    CROP_ORIGIN = 1
    FLIPS = 2
    CHANNELS = 3
    ANCHORS = 4
    LOG_NORMAL = 5
    OFFSETS = 6
    DIRECTIONS = 7
    TRANSPOSE = 8
    INITIAL_FLOW = 9
    PADDING = 10
    INITIAL_FLOW_NOISE = 11


def make_sample_seed(run_seed: int, sample_index: tf.Tensor) -> tf.Tensor:
    """Makes a sample's seed, int64 [2]. Training samples are indexed from 0 up, validation samples from -1 down."""
    return tf.stack([tf.constant(run_seed, tf.int64), sample_index])


def derive_seed(sample_seed: tf.Tensor, stream: RandomStream) -> tf.Tensor:
    """Derives the seed, int64 [2], of one random stream of a sample."""
    return sample_seed + tf.constant([stream << 32, 0], tf.int64)


class NegativeNoise(NamedTuple):
    """The random values, float32 in [0, 1], from which K negatives are sampled for each of N anchors.

    The input pipeline generates them, because in the step XLA would produce other values for the same seed.

    Attributes:
        log_normal: [N, K], the paper's X.
        directions: [N, K, 1], uniform angles as fractions of a full circle.
        offsets: [N, K - 1, 2], a uniform angle as above and a uniform fraction of the offset radius range. The offset
            of the remaining negative is stored in the record.
    """

    log_normal: tf.Tensor
    directions: tf.Tensor
    offsets: tf.Tensor


class TrainingSample(NamedTuple):
    """Crops of an image pair with their ground truth. Coordinates are (x, y) in px of the crop that they lie in.

    In a bucket, which `stack_samples` makes, every tensor has a leading batch axis in addition to the shape below.

    Attributes:
        negative_noise: The random values for negative sampling.
        image1: float32 [H, W, 3], standardized.
        image2: float32 [H, W, 3], standardized. Its crop may have another origin than that of `image1`.
        flow: float32 [H, W, 2] in px, from the first crop to the second.
        valid: bool [H, W], where `flow` is known.
        occluded: bool [H, W], where the match is occluded or outside the second crop.
        triplets: float32 [N, 3, 2], the coordinates of each anchor, its true match and its stored negative.
        zero_motion_coords: float32 [N, 2], where each anchor would be in the second crop without motion.
        initial_flow: float32 [H, W, 2] in px, the flow that the decoder starts from.
        update_fraction: A float32 scalar in [0, 1], as in `TrainingExample`.
        unpadded_fraction: float32 [2], the fractions of the width and the height that are not padding.
    """

    negative_noise: NegativeNoise
    image1: tf.Tensor
    image2: tf.Tensor
    flow: tf.Tensor
    valid: tf.Tensor
    occluded: tf.Tensor
    triplets: tf.Tensor
    zero_motion_coords: tf.Tensor
    initial_flow: tf.Tensor
    update_fraction: tf.Tensor
    unpadded_fraction: tf.Tensor

    @property
    def anchor_coords(self) -> tf.Tensor:
        """The anchors in the first crop, float32 [N, 2]."""
        return self.triplets[..., 0, :]

    @property
    def match_coords(self) -> tf.Tensor:
        """The anchors' true matches in the second crop, float32 [N, 2]."""
        return self.triplets[..., 1, :]

    def compute_displacements(self) -> tf.Tensor:
        """Computes the length of each anchor's motion in the uncropped images: float32 [N], in px."""
        return tf.norm(self.match_coords - self.zero_motion_coords, axis=-1)

    def get_crop_offset(self) -> tf.Tensor:
        """Returns the part of `flow` that is due to the two crops' different origins: float32 [2], in px."""
        return self.zero_motion_coords[0] - self.triplets[0, 0]

    def to_example(self) -> TrainingExample:
        """Converts a bucket to the flow model's training input."""
        return TrainingExample(
            image1=self.image1,
            image2=self.image2,
            flow=self.flow,
            valid=self.valid,
            occluded=self.occluded,
            initial_flow=sampling.average_pool(self.initial_flow, factor=INITIAL_FLOW_STRIDE),
            update_fraction=self.update_fraction,
            unpadded_fraction=self.unpadded_fraction,
        )

    def drop_dense_fields(self) -> TrainingSample:
        """Returns a copy with empty flows and masks, so that a graph that outputs it never decodes them."""
        empty_mask = tf.zeros([0, 0], tf.bool)
        empty_flow = tf.zeros([0, 0, 2])
        return self._replace(
            flow=empty_flow, valid=empty_mask, occluded=empty_mask, initial_flow=empty_flow, update_fraction=tf.ones([])
        )


type StepSamples = tuple[TrainingSample, ...]  # not stacked, because the crop sizes may differ
type Buckets = tuple[TrainingSample, ...]  # each stacks samples of one crop size


class Batch(NamedTuple):
    """The input of a trainer's step on one replica. The network runs once for each bucket, usually a single one.

    Attributes:
        buckets: The samples that train the whole network.
        zoomed_buckets: The samples of `--zoomed_pairs`.
    """

    buckets: Buckets
    zoomed_buckets: Buckets = ()


def stack_samples(samples: Sequence[TrainingSample]) -> TrainingSample:
    """Stacks `samples` of one crop size to a bucket."""
    bucket: TrainingSample = tf.nest.map_structure(lambda *tensors: tf.stack(tensors), *samples)
    return bucket
