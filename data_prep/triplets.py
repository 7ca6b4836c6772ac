"""Sampling of the (anchor, positive, negative) points that a record stores."""

import numpy as np

from tfflow.datasets.pair import NEGATIVE_RANGE, GroundTruth


def sample_triplets(rng: np.random.Generator, ground_truth: GroundTruth, count: int) -> np.ndarray:
    """Samples triplets whose anchors are distinct pixels that are valid and visible in image 2.

    Args:
        rng: The source of randomness.
        ground_truth: The pair's flow and masks.
        count: Upper bound of N, which is smaller if fewer pixels are visible.

    Returns:
        float32 [N, 3, 2], (x, y) in px of the anchor in image 1, its true match in image 2, and a negative at a
        distance in `NEGATIVE_RANGE` from that match.
    """
    height, width = ground_truth.valid.shape
    anchors, flow = ground_truth.sample_visible_pixels(rng, max_count=count)
    positives = anchors.astype(np.float32) + flow

    angles = rng.uniform(0, 2 * np.pi, size=len(anchors))
    distances = rng.uniform(*NEGATIVE_RANGE, size=(len(anchors), 1))
    offsets = np.stack([np.cos(angles), np.sin(angles)], axis=-1) * distances
    candidates = positives + offsets
    is_out_of_bounds = (candidates < 0) | (candidates > (width - 1, height - 1))  # per axis
    negatives = positives + np.where(is_out_of_bounds, -offsets, offsets)
    return np.stack([anchors, positives, negatives], axis=1).astype(np.float32)
