"""Procedural textures: a cached bank of base textures, and the random blends of them that cover the layers."""

import functools
import string

import cv2
import numpy as np

from data_prep.synthetic import shapes
from data_prep.synthetic.random_utils import Size, make_rotation_matrix, sample_log_uniform, sample_smooth_noise

_TEXTURE_COUNT = 320  # base textures per `texture_seed`
_TEXTURE_SIDE = 384  # px
_TEXTURE_SHAPE = (_TEXTURE_SIDE, _TEXTURE_SIDE, 3)
_TEXTURE_MEAN = 128  # gray levels
_TEXTURE_STD = 40
_NOISE_OCTAVE_COUNT = 7
_AXIS_ALIGNED_LEAVES_PROBABILITY = 0.4
_MIN_LEAF_STRETCH = 0.2
_MAX_LEAF_STRETCH = 1.8
_AXIS_ALIGNED_PATTERN_PROBABILITY = 0.5
_DARK_SURFACE_PROBABILITY = 0.2


def _sample_colors(rng: np.random.Generator, *, count: int) -> list[list[float]]:
    """Samples `count` RGB colors in 0..255 of similar saturation."""
    tint_std = rng.uniform(2, 40)
    tints = rng.normal(0, tint_std, (count, 3))
    gray_levels = rng.uniform(10, 245, (count, 1))
    colors: list[list[float]] = np.clip(gray_levels + tints, 0, 255).tolist()
    return colors


def _make_fractal_noise(rng: np.random.Generator) -> np.ndarray:
    """Makes power-law noise, from sand to smoke, sometimes rectified into veins or saturated into patches."""
    exponent = rng.uniform(-0.1, 0.9)
    octaves = [
        sample_smooth_noise(rng, (_TEXTURE_SIDE, _TEXTURE_SIDE, 1), wavelength=1.3 * 2**octave)
        * 2 ** (octave * exponent)
        for octave in range(_NOISE_OCTAVE_COUNT)
    ]
    noise = np.sum(octaves, axis=0)
    noise /= noise.std()
    variants = (noise, noise, np.abs(noise), np.tanh(4 * noise))
    luminance = variants[rng.integers(len(variants))]
    texture: np.ndarray = luminance * rng.uniform(0.7, 1.3, 3)
    texture += 0.15 * sample_smooth_noise(rng, _TEXTURE_SHAPE, wavelength=sample_log_uniform(rng, 4, 60))
    return texture


def _make_dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Makes overlapping polygons with power-law sizes, which have the edge statistics of photographs."""
    texture = np.full(_TEXTURE_SHAPE, _TEXTURE_MEAN, np.uint8)
    leaf_count = int(sample_log_uniform(rng, 60, 2500))
    min_radius = _TEXTURE_SIDE / np.sqrt(leaf_count) / 3
    radii = np.minimum(min_radius * rng.uniform(0, 1, leaf_count) ** -0.6, _TEXTURE_SIDE / 4)
    is_axis_aligned = rng.random() < _AXIS_ALIGNED_LEAVES_PROBABILITY
    vertex_count = rng.choice([3, 4, 12])
    colors = _sample_colors(rng, count=leaf_count)

    # Each leaf has two stretch factors, a rotation unless it is axis-aligned, and a center.
    parameters = rng.random((leaf_count, 1, 4 if is_axis_aligned else 5))
    stretches = _MIN_LEAF_STRETCH + (_MAX_LEAF_STRETCH - _MIN_LEAF_STRETCH) * parameters[..., :2]
    centers = _TEXTURE_SIDE * parameters[..., -2:]
    revolutions = (np.arange(4) + 0.5) / 4 if is_axis_aligned else np.arange(vertex_count) / vertex_count
    angles = 2 * np.pi * revolutions
    polygons = np.stack([np.cos(angles), np.sin(angles)], axis=-1) * radii[:, None, None] * stretches
    if not is_axis_aligned:
        rotations = make_rotation_matrix(np.pi * parameters[:, 0, 2])
        polygons = polygons @ np.moveaxis(rotations, -1, 0)
    for polygon, color in zip(shapes.to_fixed_point(polygons + centers), colors, strict=True):
        cv2.fillConvexPoly(texture, polygon, color, lineType=cv2.LINE_AA, shift=shapes.SUBPIXEL_BITS)
    return texture


def _make_strokes(rng: np.random.Generator) -> np.ndarray:
    """Makes line segments of similar direction, as of grass, hair, branches or planks."""
    texture = np.full(_TEXTURE_SHAPE, _TEXTURE_MEAN, np.uint8)
    max_half_length = sample_log_uniform(rng, 6, 400)
    angle_std = sample_log_uniform(rng, 0.01, 2)
    stroke_count = int(sample_log_uniform(rng, 4_000, 40_000) / max_half_length) + 4
    for color in _sample_colors(rng, count=stroke_count):
        center = rng.uniform(0, _TEXTURE_SIDE, 2)
        direction = make_rotation_matrix(rng.normal(0, angle_std))[0]
        half_axis = direction * max_half_length * rng.uniform(0.2, 1)
        thickness = int(sample_log_uniform(rng, 1, 5))
        shapes.draw_segments(texture, [(center - half_axis, center + half_axis)], color=color, thickness=thickness)
    return texture


def _make_lattice(rng: np.random.Generator) -> np.ndarray:
    """Makes a repeated tile, as of bricks, windows or fences, so that patches have near-perfect distractors."""
    period_x = int(sample_log_uniform(rng, 6, 70))
    period_y = int(sample_log_uniform(rng, 6, 70))
    background_color, tile_color = np.array(_sample_colors(rng, count=2))
    texture = np.full(_TEXTURE_SHAPE, background_color, np.float32)
    tile_width = max(1, int(period_x * rng.uniform(0.3, 0.95)))
    tile_height = max(1, int(period_y * rng.uniform(0.3, 0.95)))
    odd_row_offset = rng.choice([0, period_x // 2])
    brightness_std = rng.uniform(0, 25)
    for row, y in enumerate(range(0, _TEXTURE_SIDE, period_y)):
        for x in range(row % 2 * odd_row_offset, _TEXTURE_SIDE, period_x):
            texture[y : y + tile_height, x : x + tile_width] = tile_color + rng.normal(0, brightness_std)
    return texture


def _make_text(rng: np.random.Generator) -> np.ndarray:
    """Makes overlapping strings of random letters and digits."""
    texture = np.full(_TEXTURE_SHAPE, _TEXTURE_MEAN, np.uint8)
    for color in _sample_colors(rng, count=int(rng.integers(15, 80))):
        text = "".join(rng.choice(list(string.ascii_letters + string.digits), size=8))
        origin = rng.integers(-40, _TEXTURE_SIDE, 2).tolist()
        font_scale = sample_log_uniform(rng, 0.4, 3)
        cv2.putText(
            texture, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, color, thickness=2, lineType=cv2.LINE_AA
        )
    return texture


# The bank cycles through this list, so repetition sets each texture type's frequency.
_TEXTURE_FUNCTIONS = (
    [_make_fractal_noise] * 5 + [_make_dead_leaves] * 6 + [_make_strokes] * 2 + [_make_lattice] * 2 + [_make_text]
)


@functools.lru_cache(maxsize=_TEXTURE_COUNT)
def _get_base_texture(texture_seed: int, index: int) -> np.ndarray:
    """Returns texture `index` of a bank as uint8 `_TEXTURE_SHAPE`, normalized to `_TEXTURE_MEAN` and `_TEXTURE_STD`."""
    rng = np.random.default_rng([texture_seed, index])
    make_texture = _TEXTURE_FUNCTIONS[index % len(_TEXTURE_FUNCTIONS)]
    texture = make_texture(rng).astype(np.float32)
    texture -= texture.mean(axis=(0, 1))
    gain = _TEXTURE_STD / (texture.std() + 1e-3)
    normalized: np.ndarray = np.clip(texture * gain + _TEXTURE_MEAN, 0, 255)
    return normalized.astype(np.uint8)


def _resample_affine(image: np.ndarray, output_to_input: np.ndarray, size: Size) -> np.ndarray:
    """Samples `image`, mirrored beyond its borders, at the positions that the affine matrix [2, 3] gives."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, output_to_input, size[::-1], flags=flags, borderMode=cv2.BORDER_REFLECT_101)


def sample_pattern(rng: np.random.Generator, size: Size, *, texture_seed: int, zoom: float) -> np.ndarray:
    """Samples a rotated and stretched crop of a random base texture.

    Args:
        rng: Random generator.
        size: (H, W) of the result.
        texture_seed: Seed of the bank of base textures.
        zoom: Mean magnification of the texture.

    Returns:
        float32 [H, W, 3] with mean 0 and a standard deviation near 1.
    """
    if rng.random() < _AXIS_ALIGNED_PATTERN_PROBABILITY:
        angle = int(rng.integers(4)) * np.pi / 2 + rng.normal(0, 0.05)
    else:
        angle = rng.uniform(0, 2 * np.pi)
    stretch = np.diag(np.exp(rng.normal(0, 0.25, 2)))
    linear_map = make_rotation_matrix(angle) @ stretch / zoom
    texture = _get_base_texture(texture_seed, int(rng.integers(_TEXTURE_COUNT)))
    offset = rng.uniform(0, _TEXTURE_SIDE, 2)
    crop = _resample_affine(texture, np.column_stack([linear_map, offset]), size)
    return (crop.astype(np.float32) - _TEXTURE_MEAN) / _TEXTURE_STD


def sample_surface(rng: np.random.Generator, size: Size, *, texture_seed: int, contrast: float) -> np.ndarray:
    """Samples the color of a surface: a base color plus a coarse and a fine pattern, under smooth shading.

    Args:
        rng: Random generator.
        size: (H, W) of the result.
        texture_seed: Seed of the bank of base textures.
        contrast: Standard deviation of the coarse pattern.

    Returns:
        float32 RGB [H, W, 3], mostly in 0..1.
    """
    brightness = sample_log_uniform(rng, 0.12, 0.85)
    tint_std = rng.uniform(0, 0.35)
    base_color = (brightness * np.exp(rng.normal(0, tint_std, 3))).astype(np.float32)

    coarse_pattern = sample_pattern(rng, size, texture_seed=texture_seed, zoom=sample_log_uniform(rng, 0.9, 5))
    coarse_pattern *= contrast
    fine_pattern = sample_pattern(rng, size, texture_seed=texture_seed, zoom=sample_log_uniform(rng, 0.6, 1.5))
    modulation_std = rng.uniform(0, 0.9)
    modulation = sample_smooth_noise(rng, (*size, 1), wavelength=sample_log_uniform(rng, 30, 150))
    fine_contrast = contrast * sample_log_uniform(rng, 0.08, 0.8)
    fine_pattern *= np.exp(modulation_std * modulation) * fine_contrast

    shading_std = rng.uniform(0, 0.25)
    shading = 1 + shading_std * sample_smooth_noise(rng, (*size, 1), wavelength=sample_log_uniform(rng, 40, 250))
    gain = sample_log_uniform(rng, 0.15, 0.7) if rng.random() < _DARK_SURFACE_PROBABILITY else 1.0
    color: np.ndarray = (coarse_pattern + fine_pattern + base_color) * (shading * gain)
    return color


def sample_photograph_crop(rng: np.random.Generator, photograph: np.ndarray, size: Size) -> np.ndarray:
    """Samples an axis-aligned crop at about the photograph's own scale, mirrored where the photograph is too small.

    Args:
        rng: Random generator.
        photograph: float32 RGB [h, w, 3].
        size: (H, W) of the result.

    Returns:
        float32 RGB [H, W, 3].
    """
    scale = sample_log_uniform(rng, 0.8, 1.25)
    max_offset = np.array(photograph.shape[1::-1]) - scale * np.array(size[::-1])
    left, top = max_offset * rng.random(2)
    return _resample_affine(photograph, np.array([[scale, 0, left], [0, scale, top]]), size)
