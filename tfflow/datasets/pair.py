"""An image pair and its ground truth, independent of the dataset that it comes from."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

DISPLACEMENT_EDGES = (0, 5, 10, 20, 30, 45, 60, 90)  # px: the lower bound of each of the paper's displacement ranges
DISPLACEMENT_RANGES = tuple(itertools.pairwise((*DISPLACEMENT_EDGES, np.inf)))
NEGATIVE_RANGE = (1.0, 8.0)  # px from the true match to the paper's baseline negative
PREVIOUS_FLOW_STRIDE = 4
_DIGEST_ROW_STRIDE = 8
_DIGEST_LENGTH = 12  # hexadecimal digits


def compute_in_bounds_mask(flow: np.ndarray) -> np.ndarray:
    """Computes where p + flow[p] lies between the outermost pixel centers of the image.

    Args:
        flow: float32 [H, W, 2], (u, v) in px.

    Returns:
        bool [H, W].
    """
    height, width = flow.shape[:2]
    x = flow[..., 0] + np.arange(width, dtype=np.float32)
    y = flow[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    in_bounds_mask: np.ndarray = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    return in_bounds_mask


@dataclasses.dataclass(frozen=True)
class GroundTruth:
    """The true flow of a pair. An optional array is None if the dataset does not provide it.

    Attributes:
        flow: float32 [H, W, 2], (u, v) in px; zero at invalid pixels.
        valid: bool [H, W], the pixels whose flow is known.
        occluded: bool [H, W], the pixels that image 2 does not show.
        foreground: bool [H, W], the pixels of moving objects.
        covers_occluded: False if only the pixels that stay visible have ground truth.
        subpixel_flow: float32 [H, W, 4, 2] in px, Spring's four vectors for each pixel.
    """

    flow: np.ndarray
    valid: np.ndarray
    occluded: np.ndarray | None = None
    foreground: np.ndarray | None = None
    covers_occluded: bool = True
    subpixel_flow: np.ndarray | None = None

    def compute_visible_mask(self) -> np.ndarray:
        """Computes the bool [H, W] mask of the valid pixels that stay in bounds and are not known to be occluded."""
        visible_mask: np.ndarray = self.valid & compute_in_bounds_mask(self.flow)
        if self.occluded is not None:
            visible_mask = visible_mask & ~self.occluded
        return visible_mask

    def sample_visible_pixels(self, rng: np.random.Generator, *, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples distinct visible pixels in random order.

        Args:
            rng: The source of randomness.
            max_count: Upper bound of N. If fewer pixels are visible, all of them are returned.

        Returns:
            Their integer (x, y) coordinates [N, 2], and their float32 flow [N, 2] in px.
        """
        visible_indices = np.flatnonzero(self.compute_visible_mask())
        flat_indices = rng.choice(visible_indices, size=min(max_count, len(visible_indices)), replace=False)
        y, x = np.divmod(flat_indices, self.valid.shape[1])
        return np.stack([x, y], axis=-1), self.flow[y, x]


@dataclasses.dataclass(frozen=True)
class FlowPair:
    """Two images and the true flow between them.

    Attributes:
        image1: RGB [H, W, 3].
        image2: RGB [H, W, 3].
        ground_truth: The flow from `image1` to `image2`.
        previous_flow: float32 [H/4, W/4, 2] in full-resolution px, the flow from the preceding frame to `image1`.
    """

    image1: np.ndarray
    image2: np.ndarray
    ground_truth: GroundTruth
    previous_flow: np.ndarray | None = None

    def compute_digest(self) -> str:
        """Computes a hash of `image1`, which identifies the pair regardless of its name and dataset."""
        sampled_rows = self.image1[::_DIGEST_ROW_STRIDE]
        return hashlib.sha256(sampled_rows.tobytes()).hexdigest()[:_DIGEST_LENGTH]


@dataclasses.dataclass(frozen=True)
class PairSource:
    """A pair that is read or generated on demand.

    Attributes:
        name: Identifies the pair in records and reports.
        scene: Groups the pairs that must not be split between training and validation.
        frame_id: Sort key of the pair within its scene. Different renderings of one pair share it.
        load_pair: Reads or generates the pair.
        paths: The files that `load_pair` reads.
        split: "train" or "validation", if the dataset assigns one.
    """

    name: str
    scene: str
    frame_id: str
    load_pair: Callable[[], FlowPair]
    paths: tuple[Path, ...] = ()
    split: str | None = None
