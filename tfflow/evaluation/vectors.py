"""Sampling of flow on a grid in physical units, and its validation, as in particle image velocimetry (PIV)."""

import dataclasses

import numpy as np

from tfflow.core.config import Config, define_field
from tfflow.io.limits import MAX_SIDE
from tfflow.io.vector_files import VectorGrid

# The constants of the normalized median test (Westerweel and Scarano 2005).
_NOISE_LEVEL = 0.1  # px; it keeps the statistic finite in uniform flow
_OUTLIER_THRESHOLD = 2.0
_MIN_NEIGHBOR_COUNT = 3  # as at a corner of the grid; a median of fewer values is not robust

_MIN_UNIT = 1e-15
_MAX_UNIT = 10**15


@dataclasses.dataclass(frozen=True)
class GridConfig(Config):
    """The grid and the units of vector files and quiver plots."""

    grid_spacing: int = define_field(
        16, "Vectors: the distance between grid points, in px.", minimum=1, maximum=MAX_SIDE
    )
    pixel_size: float = define_field(
        1.0, "Vectors: the side length of a pixel, in your unit of length.", minimum=_MIN_UNIT, maximum=_MAX_UNIT
    )
    time_step: float = define_field(
        1.0,
        "Vectors: the time between two consecutive frames, in your unit of time.",
        minimum=_MIN_UNIT,
        maximum=_MAX_UNIT,
    )


def compute_median_residuals(displacements: np.ndarray) -> np.ndarray:
    """Computes the statistic of the normalized median test over each point's eight neighbors.

    For each component, the distance from the neighbors' median is divided by their own median distance from it, plus
    the noise level. The statistic is the Euclidean norm of the two ratios.

    Args:
        displacements: Float [rows, columns, 2], in px. Points with NaN are no one's neighbors.

    Returns:
        Float [rows, columns]. It is NaN at a NaN point, and at one with fewer than three neighbors.
    """
    padded = np.pad(displacements, ((1, 1), (1, 1), (0, 0)), constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))
    neighbors = np.delete(windows.reshape(*displacements.shape, 9), 4, axis=-1)
    is_testable = np.isfinite(neighbors[..., 0, :]).sum(axis=-1) >= _MIN_NEIGHBOR_COUNT
    neighbors = neighbors[is_testable]
    medians = np.nanmedian(neighbors, axis=-1)
    median_deviations = np.nanmedian(np.abs(neighbors - medians[..., None]), axis=-1)
    ratios = (displacements[is_testable] - medians) / (median_deviations + _NOISE_LEVEL)
    residuals = np.full(is_testable.shape, np.nan)
    residuals[is_testable] = np.linalg.norm(ratios, axis=-1)
    return residuals


def compute_grid_positions(length: int, *, spacing: int) -> np.ndarray:
    """Computes the pixel indices along an axis. An axis that is shorter than `spacing` gets its center."""
    return np.arange(min(spacing, length) // 2, length, spacing)


def sample_vectors(
    flow: np.ndarray, confidence: np.ndarray, valid_mask: np.ndarray | None, config: GridConfig, *, frame_gap: int = 1
) -> VectorGrid:
    """Samples flow at the grid's pixels, validates it, and converts it to physical units.

    Args:
        flow: Float32 [H, W, 2], in px.
        confidence: Float32 [H, W], from 0 to 1.
        valid_mask: Bool [H, W], True at valid pixels; or None.
        config: The grid and the units.
        frame_gap: The number of time steps between the two frames.

    Returns:
        The grid. The median test works in px, so it does not depend on the units.
    """
    height, width = confidence.shape
    columns, rows = np.meshgrid(
        compute_grid_positions(width, spacing=config.grid_spacing),
        compute_grid_positions(height, spacing=config.grid_spacing),
    )
    displacements = flow[rows, columns].astype(np.float64)
    if valid_mask is not None:
        displacements[~valid_mask[rows, columns]] = np.nan
    residuals = compute_median_residuals(displacements)
    pixel_size = float(config.pixel_size)
    velocities = displacements * (pixel_size / (config.time_step * frame_gap))
    return VectorGrid(
        x=columns * pixel_size,
        y=rows * pixel_size,
        u=velocities[..., 0],
        v=velocities[..., 1],
        confidence=confidence[rows, columns].astype(np.float64),
        median_residual=residuals,
        outlier=residuals > _OUTLIER_THRESHOLD,
        spacing=config.grid_spacing * pixel_size,
    )
