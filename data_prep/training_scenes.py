"""The scenes of `tfflow train --data=synthetic`. Worker processes import this module, so it needs no TensorFlow."""

import numpy as np

from data_prep.synthetic.generator import generate_scene
from data_prep.synthetic.random_utils import Size
from data_prep.synthetic.scene_types import SceneMode
from data_prep.triplets import sample_triplets
from tfflow.datasets.pair import FlowPair

# Every worker generates the texture bank of each scene seed anew, so a seed must serve many scenes.
_SCENES_PER_TEXTURE_BANK = 8192
_SEED_SHIFT = 32  # bits; keeps the scene seeds apart from each other and from those of `tfflow convert`
_RETRY_INDEX_OFFSET = 2**48  # beyond the sample indices of any run


def generate_training_scene(seed: int, index: int, size: Size, triplet_count: int) -> tuple[FlowPair, np.ndarray]:
    """Generates scene `index` of the unbounded sequence `seed`. The result depends on the arguments alone.

    Args:
        seed: A non-negative integer.
        index: A non-negative integer.
        size: (H, W) of the images in px.
        triplet_count: Upper bound of N.

    Returns:
        The pair, and its triplets as float32 [N, 3, 2] with N >= 1.
    """
    bank_number = index // _SCENES_PER_TEXTURE_BANK + 1
    scene_seed = (bank_number << _SEED_SHIFT) + seed
    while True:
        pair = generate_scene(scene_seed, index, size, mode=SceneMode.EXTENDED)
        triplets = sample_triplets(np.random.default_rng([seed, index]), pair.ground_truth, triplet_count)
        if len(triplets):
            return pair, triplets
        index += _RETRY_INDEX_OFFSET  # no pixel stays visible


def to_arrays(pair: FlowPair, triplets: np.ndarray, *, triplet_count: int) -> list[np.ndarray]:
    """Converts a scene to the fields of a `Record` after its name, with uint8 images and `triplet_count` triplets."""
    ground_truth = pair.ground_truth
    assert pair.previous_flow is not None  # every EXTENDED scene has one
    return [
        pair.image1,
        pair.image2,
        ground_truth.flow.astype(np.float32, copy=False),
        ground_truth.valid,
        ground_truth.valid & ~ground_truth.compute_visible_mask(),
        np.resize(triplets, (triplet_count, 3, 2)),  # repeats them if there are too few
        pair.previous_flow.astype(np.float32, copy=False),
    ]
