"""Object outlines as polygon vertices, and the operations on alpha masks that cut holes in them."""

from collections.abc import Iterable

import cv2
import numpy as np

from data_prep.synthetic.random_utils import Size, make_rotation_matrix, sample_log_uniform, sample_smooth_noise

SUBPIXEL_BITS = 4  # fractional bits of the coordinates that OpenCV's drawing functions receive

_SMOOTH_BLOB_PROBABILITY = 0.55
_THIN_BLOB_PROBABILITY = 0.2
_SMOOTH_BLOB_VERTEX_COUNT = 72
_MIN_BLOB_HALF_WIDTH = 2  # px
_ELLIPSE_VERTEX_COUNT = 24
_BRANCH_LENGTH_DECAY = 0.75  # per fork of a tree
_BRANCH_THICKNESS_DECAY = 0.65


def to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Converts coordinates in px to int32 with `SUBPIXEL_BITS` fractional bits."""
    fixed_point: np.ndarray = (points * 2**SUBPIXEL_BITS).astype(np.int32)
    return fixed_point


def draw_segments(
    image: np.ndarray,
    segments: Iterable[tuple[np.ndarray, np.ndarray]],
    *,
    color: float | list[float] = 255,
    thickness: int,
) -> None:
    """Draws anti-aliased line segments in place.

    Args:
        image: uint8 [H, W] or [H, W, 3].
        segments: The start and end point [2] of each segment, in px.
        color: Gray level or RGB color in 0..255.
        thickness: Line thickness in px.
    """
    polylines = [to_fixed_point(np.array(segment)) for segment in segments]
    cv2.polylines(
        image, polylines, isClosed=False, color=color, thickness=thickness, lineType=cv2.LINE_AA, shift=SUBPIXEL_BITS
    )


def rasterize_polygon(vertices: np.ndarray, size: Size) -> np.ndarray:
    """Returns the anti-aliased mask, float32 [H, W] in 0..1, of the polygon with `vertices` [N, 2] in px."""
    mask = np.zeros(size, np.uint8)
    cv2.fillPoly(mask, [to_fixed_point(vertices)], color=255, lineType=cv2.LINE_AA, shift=SUBPIXEL_BITS)
    return mask.astype(np.float32) / 255


def _rotate_randomly(rng: np.random.Generator, vertices: np.ndarray) -> np.ndarray:
    rotated: np.ndarray = vertices @ make_rotation_matrix(rng.uniform(0, np.pi))
    return rotated


def sample_blob(rng: np.random.Generator, *, radius: float) -> np.ndarray:
    """Samples a smooth or jagged outline, which is sometimes as thin as a rod.

    Args:
        rng: Random generator.
        radius: Approximate half length in px.

    Returns:
        float64 vertices [N, 2] around the origin, in px.
    """
    if rng.random() < _SMOOTH_BLOB_PROBABILITY:
        angles = np.linspace(0, 2 * np.pi, _SMOOTH_BLOB_VERTEX_COUNT, endpoint=False)
        frequencies = np.arange(2, 9)[:, None]
        amplitudes = rng.normal(0, 0.35, frequencies.shape) / frequencies
        phases = rng.uniform(0, 7, frequencies.shape)
        harmonics = amplitudes * np.sin(frequencies * angles + phases)
        relative_radii = np.exp(harmonics.sum(axis=0))
    else:
        vertex_count = rng.integers(4, 10)
        angles = (np.arange(vertex_count) + rng.uniform(0, 0.8, vertex_count)) * 2 * np.pi / vertex_count
        relative_radii = rng.uniform(0.5, 1.2, vertex_count)
    is_thin = rng.random() < _THIN_BLOB_PROBABILITY
    aspect_ratio = sample_log_uniform(rng, 0.03, 0.2) if is_thin else rng.uniform(0.3, 1)
    x = np.cos(angles) * relative_radii * radius
    y = np.sin(angles) * relative_radii * max(radius * aspect_ratio, _MIN_BLOB_HALF_WIDTH)
    return _rotate_randomly(rng, np.stack([x, y], axis=-1))


def sample_ellipse(rng: np.random.Generator, *, radius: float) -> np.ndarray:
    """Samples float64 vertices [N, 2] of an ellipse around the origin whose semi-major axis is `radius` px."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    aspect_ratio = rng.uniform(0.3, 1)
    vertices = np.stack([np.cos(angles), np.sin(angles) * aspect_ratio], axis=-1) * radius
    return _rotate_randomly(rng, vertices)


def make_rectangle(center: np.ndarray, half_axis: np.ndarray, *, width: float) -> np.ndarray:
    """Returns the vertices [4, 2] of a rectangle, `width` px wide, that extends `half_axis` [2] from `center` [2]."""
    half_side = half_axis[::-1] * (1, -1) * width / 2 / np.linalg.norm(half_axis)
    offsets = np.array([half_axis + half_side, half_axis - half_side, -half_axis - half_side, half_side - half_axis])
    vertices: np.ndarray = center + offsets
    return vertices


def make_square(center: np.ndarray, *, radius: float) -> np.ndarray:
    """Returns the vertices [4, 2] of an axis-aligned square around `center` [2] with a side of 2 * `radius` px."""
    return make_rectangle(center, np.array([radius, 0]), width=2 * radius)


def cut_holes(rng: np.random.Generator, alpha: np.ndarray) -> np.ndarray:
    """Returns `alpha` (float32 [H, W] in 0..1) with irregular holes, as in foliage."""
    wavelength = sample_log_uniform(rng, 10, 60)
    coarse_noise = sample_smooth_noise(rng, alpha.shape, wavelength=wavelength)
    fine_noise = sample_smooth_noise(rng, alpha.shape, wavelength=wavelength / 4)
    level_set = coarse_noise + 0.4 * fine_noise + rng.uniform(0.3, 1.3)
    masked: np.ndarray = alpha * np.clip(level_set * wavelength / 2, 0, 1)
    return masked


def cut_vertical_gaps(rng: np.random.Generator, alpha: np.ndarray) -> np.ndarray:
    """Returns `alpha` (float32 [H, W] in 0..1) with periodic vertical gaps, as in a fence or a row of posts."""
    period = sample_log_uniform(rng, 8, 90)
    phase = np.arange(alpha.shape[1], dtype=np.float32) % period
    half_width = period * rng.uniform(0.08, 0.35)
    masked: np.ndarray = alpha * np.clip(half_width - np.abs(phase - period / 2), 0, 1)
    return masked


def cut_bush(rng: np.random.Generator, alpha: np.ndarray) -> np.ndarray:
    """Returns `alpha` (float32 [H, W] in 0..1) restricted to forking lines, as of a leafless bush."""
    mask = np.zeros(alpha.shape, np.uint8)
    extent = np.array(alpha.shape[::-1])
    nodes = [rng.uniform(0, 1, 2) * extent]
    thickness_limit = rng.integers(2, 7)
    for _ in range(rng.integers(4, 22)):
        start = nodes[rng.integers(len(nodes))]
        end = np.clip(start + rng.normal(0, 0.22, 2) * extent, 0, extent)
        nodes.append(end)
        draw_segments(mask, [(start, end)], thickness=int(rng.integers(1, thickness_limit)))
    masked: np.ndarray = alpha * mask / np.float32(255)
    return masked


def cut_tree(rng: np.random.Generator, alpha: np.ndarray) -> np.ndarray:
    """Returns `alpha` (float32 [H, W] in 0..1) restricted to a leafless tree.

    The tree grows from the center of the bottom row, and its branches become shorter and thinner at each fork.
    """
    mask = np.zeros(alpha.shape, np.uint8)
    height, width = alpha.shape
    branches = [(np.array([width / 2, height]), -np.pi / 2)]  # start point and angle
    length = 0.26 * height
    thickness = rng.uniform(3, 10)
    for _ in range(rng.integers(3, 8)):
        segments = [
            (start, start + make_rotation_matrix(angle)[:, 0] * length * rng.uniform(0.6, 1.3))
            for start, angle in branches
        ]
        draw_segments(mask, segments, thickness=max(1, int(thickness)))
        child_branches = []
        for (_, angle), (_, end) in zip(branches, segments, strict=True):
            child_count = rng.integers(2, 4)
            child_branches += [(end, angle + rng.normal(0, 0.6)) for _ in range(child_count)]
        branches = child_branches
        length *= _BRANCH_LENGTH_DECAY
        thickness *= _BRANCH_THICKNESS_DECAY
    masked: np.ndarray = alpha * mask / np.float32(255)
    return masked
