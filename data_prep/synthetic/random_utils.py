"""Random scalars, directions and noise fields, and the rotation matrix that orients them."""

import cv2
import numpy as np

type Size = tuple[int, int]  # (height, width) in px


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Samples a value between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], *, wavelength: float) -> np.ndarray:
    """Samples Gaussian noise on a coarse grid and upsamples it bicubically.

    Args:
        rng: Random generator.
        shape: (H, W) or (H, W, C).
        wavelength: Spacing of the coarse grid in px.

    Returns:
        float32 array of `shape` with mean 0 and a standard deviation near 1.
    """
    height, width = shape[:2]
    grid_shape = (int(height / wavelength) + 2, int(width / wavelength) + 2, *shape[2:])
    grid = rng.standard_normal(grid_shape, np.float32)
    return cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC).reshape(shape)


def make_rotation_matrix(angle: float | np.ndarray) -> np.ndarray:
    """Returns the float64 matrix [2, 2] that rotates by `angle` radians, or [2, 2, N] for N angles."""
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def sample_direction(rng: np.random.Generator, *, max_angle: float = 2 * np.pi) -> np.ndarray:
    """Samples a float64 unit vector [2] whose angle is uniform between 0 and `max_angle` radians."""
    direction: np.ndarray = make_rotation_matrix(rng.uniform(0, max_angle))[0]
    return direction
