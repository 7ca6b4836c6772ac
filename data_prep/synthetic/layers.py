"""Textured planar layers, the factory that makes them, their motion, and the lighting effects on them."""

import dataclasses
from collections.abc import Callable

import cv2
import numpy as np

from data_prep.synthetic import shapes, textures
from data_prep.synthetic.random_utils import (
    Size,
    make_rotation_matrix,
    sample_direction,
    sample_log_uniform,
    sample_smooth_noise,
)

_FRAME_MARGIN = 48  # px of a layer that are kept outside image 1, because they can move into image 2
_MIN_LAYER_SIDE = 3  # px
_MAX_COORDINATE = 1e4  # px
_TEXTURELESS_PROBABILITY = 1 / 6
_TEXTURELESS_CONTRAST_RANGE = (0.003, 0.02)
_TEXTURED_CONTRAST_RANGE = (0.02, 0.22)
_STRAIN_TO_SHEAR_RATIO = 2.5  # shear and perspective are this much weaker than rotation and zoom

_MAX_SHADOW_ALPHA = 0.49  # above 0.5, the renderer would give the shadow's pixels the shadow's flow
_SHADOW_SIGMA_RANGE = (2.0, 24.0)  # px; a small object's sharp shadow would look like another small object
_MAX_FULL_RESOLUTION_SIGMA = 3.0  # px; a wider blur is computed on a downscaled mask


@dataclasses.dataclass(frozen=True)
class Layer:
    """A textured plane. Pixel p of image 1 shows scene point p + deformation(p), which `homography` maps to image 2.

    Attributes:
        rgba: float32 [h, w, 4], color and alpha.
        origin: Scene position [2] of the top-left pixel of `rgba`, in px.
        homography: [3, 3], from the scene to image 2.
        deformation_std: Standard deviation of the smooth non-rigid part of the motion, in px.
        deformation_persistence: Fraction of `deformation_std` that remains at each halving of the wavelength.
        relighting_std: Standard deviation of a patchy log gain in image 2, as from a change of pose.
        is_unbounded: Whether `rgba` is mirrored beyond its borders.
    """

    rgba: np.ndarray
    origin: np.ndarray
    homography: np.ndarray
    deformation_std: float = 0.0
    deformation_persistence: float = 0.0
    relighting_std: float = 0.0
    is_unbounded: bool = False

    @property
    def rgb(self) -> np.ndarray:
        """Returns a writable view [h, w, 3] of the color."""
        return self.rgba[..., :3]

    @property
    def alpha(self) -> np.ndarray:
        """Returns a writable view [h, w] of the alpha channel."""
        return self.rgba[..., 3]

    @property
    def size(self) -> Size:
        """Returns (h, w)."""
        return self.rgba.shape[0], self.rgba.shape[1]

    @property
    def center(self) -> np.ndarray:
        """Returns the scene position [2] of the center, in px."""
        center: np.ndarray = self.origin + np.array(self.size[::-1]) / 2
        return center

    def compute_mean_color(self) -> np.ndarray:
        """Returns the mean color, float32 [3], of all pixels, transparent ones included."""
        mean_color: np.ndarray = self.rgb.mean(axis=(0, 1))
        return mean_color


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Makes the layers of one scene.

    Attributes:
        rng: The scene's random generator.
        size: (H, W) of the images.
        texture_seed: Seed of the bank of base textures.
        photograph: float32 RGB [h, w, 3] in 0..1. If set, surfaces are crops of it instead of procedural textures.
        contrast_range: If set, the range that `sample_contrast` draws from.
    """

    rng: np.random.Generator
    size: Size
    _: dataclasses.KW_ONLY
    texture_seed: int
    photograph: np.ndarray | None = None
    contrast_range: tuple[float, float] | None = None

    @property
    def extent(self) -> np.ndarray:
        """Returns the images' (width, height) in px as float64 [2]."""
        return np.array(self.size[::-1], float)

    def sample_position(self) -> np.ndarray:
        """Samples a point [2] uniformly inside the image, in px."""
        position: np.ndarray = self.rng.uniform(0, 1, 2) * self.extent
        return position

    def sample_contrast(self) -> float:
        """Samples a texture contrast. Without a `contrast_range`, one surface in six is nearly textureless."""
        if self.contrast_range is not None:
            return sample_log_uniform(self.rng, *self.contrast_range)
        if self.rng.random() < _TEXTURELESS_PROBABILITY:
            return sample_log_uniform(self.rng, *_TEXTURELESS_CONTRAST_RANGE)
        return sample_log_uniform(self.rng, *_TEXTURED_CONTRAST_RANGE)

    def make_polygon(
        self, vertices: np.ndarray, homography: np.ndarray, *, contrast: float | None = None
    ) -> list[Layer]:
        """Makes a textured polygon.

        Args:
            vertices: Scene positions [N, 2] in px.
            homography: [3, 3], from the scene to image 2.
            contrast: Standard deviation of the texture; sampled if None.

        Returns:
            A list of one layer, or an empty list if the polygon is out of view.
        """
        if contrast is None:
            contrast = self.sample_contrast()
        top_left = np.maximum(vertices.min(axis=0) - 2, -_FRAME_MARGIN) - self.rng.random(2)
        bottom_right = np.minimum(vertices.max(axis=0) + 3, self.extent + _FRAME_MARGIN)
        width, height = (bottom_right - top_left).astype(int).tolist()
        if min(width, height) < _MIN_LAYER_SIDE:
            return []
        size = (height, width)
        alpha = shapes.rasterize_polygon(np.clip(vertices - top_left, -_MAX_COORDINATE, _MAX_COORDINATE), size)
        if self.photograph is None:
            rgb = textures.sample_surface(self.rng, size, texture_seed=self.texture_seed, contrast=contrast)
        else:
            rgb = textures.sample_photograph_crop(self.rng, self.photograph, size)
        return [Layer(rgba=np.dstack([rgb, alpha]), origin=top_left, homography=homography)]

    def make_plane(self, homography: np.ndarray, *, contrast: float | None = None, top: float = -np.inf) -> Layer:
        """Makes an unbounded layer that covers everything below row `top`. See `make_polygon` for the arguments."""
        vertices = shapes.make_square(np.zeros(2), radius=_MAX_COORDINATE)
        (layer,) = self.make_polygon(vertices, homography, contrast=contrast)
        rows = np.arange(layer.size[0]) + layer.origin[1]
        layer.alpha[:] = np.clip(rows - top, 0, 1)[:, None]
        return dataclasses.replace(layer, is_unbounded=True)

    def cut_layer(self, layer: Layer, cut_alpha: Callable[[np.random.Generator, np.ndarray], np.ndarray]) -> Layer:
        """Returns a copy of `layer` whose alpha has passed through `cut_alpha`, one of the `shapes.cut_*` functions."""
        alpha = cut_alpha(self.rng, layer.alpha)
        return dataclasses.replace(layer, rgba=np.dstack([layer.rgb, alpha]))


def _make_translation_matrix(translation: np.ndarray) -> np.ndarray:
    matrix = np.eye(3)
    matrix[:2, 2] = translation
    return matrix


def make_similarity_matrix(center: np.ndarray, *, degrees: float, zoom: float = 1.0) -> np.ndarray:
    """Returns the homography [3, 3] that rotates counterclockwise and zooms about `center` [2], in px."""
    return np.vstack([cv2.getRotationMatrix2D(center.tolist(), degrees, zoom), (0, 0, 1)])


def sample_homography(
    rng: np.random.Generator, center: np.ndarray, translation: np.ndarray, *, radius: float, strain: float
) -> np.ndarray:
    """Samples a homography: a given translation plus a random rotation, shear, zoom and perspective tilt.

    Args:
        rng: Random generator.
        center: Point [2] that moves by exactly `translation`, in px.
        translation: [2], in px.
        radius: Distance from `center`, in px, at which the tilt has its nominal strength.
        strain: Standard deviation of the rotation in radians and of the logarithm of the zoom.

    Returns:
        float64 [3, 3].
    """
    shear_std = strain / _STRAIN_TO_SHEAR_RATIO
    rotation = make_rotation_matrix(rng.normal(0, strain))
    shear = np.eye(2) + rng.normal(0, shear_std, (2, 2))
    zoom = np.exp(rng.normal(0, strain))
    distortion = np.eye(3)
    distortion[:2, :2] = rotation @ shear * zoom
    distortion[2, :2] = rng.normal(0, shear_std / radius, 2)
    homography: np.ndarray = (
        _make_translation_matrix(center + translation) @ distortion @ _make_translation_matrix(-center)
    )
    return homography


def fade_layer(rng: np.random.Generator, layer: Layer) -> None:
    """Removes most contrast from much of `layer` in place, as haze, glare or darkness do.

    It is meant for the background, because such textureless regions seldom belong to a moving object.
    """
    noise = sample_smooth_noise(rng, (*layer.size, 1), wavelength=sample_log_uniform(rng, 90, 400))
    strength = noise + rng.uniform(0, 2)
    gain = rng.choice([0.3, 1])
    offset = rng.choice([0, 0, rng.uniform(0, 0.7)])
    target_color = layer.compute_mean_color() * gain + offset
    max_strength = 1 - sample_log_uniform(rng, 0.01, 0.2)
    layer.rgb[:] += (target_color - layer.rgb) * np.clip(strength, 0, max_strength)


def _make_shadow(layer: Layer, relative_offset: np.ndarray, *, relative_sigma: float, max_alpha: float) -> Layer:
    """Makes a black, blurred copy of `layer`. The offset [2] and the sigma are fractions of the object's size."""
    object_size = float(np.sqrt(layer.alpha.sum()))
    sigma = float(np.clip(relative_sigma * object_size, *_SHADOW_SIGMA_RANGE))
    padding = int(2.5 * sigma) + 1
    mask = np.pad(layer.alpha, padding)
    scale = min(1.0, _MAX_FULL_RESOLUTION_SIGMA / sigma)
    downscaled = cv2.resize(mask, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    blurred = cv2.GaussianBlur(downscaled, (0, 0), sigmaX=sigma * scale)
    rgba = np.zeros((*mask.shape, 4), np.float32)
    rgba[..., 3] = max_alpha * cv2.resize(blurred, mask.shape[::-1])
    return dataclasses.replace(layer, rgba=rgba, origin=layer.origin - padding + relative_offset * object_size)


def add_shadows(rng: np.random.Generator, layers: list[Layer]) -> list[Layer]:
    """Returns `layers` with a shadow behind each bounded layer, all from one light source.

    A shadow moves with the layer that casts it, while the surface under it keeps its own flow.
    """
    relative_offset = sample_direction(rng) * rng.uniform(0, 0.6)
    relative_sigma = sample_log_uniform(rng, 0.02, 0.4)
    max_alpha = rng.uniform(0.12, _MAX_SHADOW_ALPHA)
    shadowed_layers = []
    for layer in layers:
        if not layer.is_unbounded:
            shadow = _make_shadow(layer, relative_offset, relative_sigma=relative_sigma, max_alpha=max_alpha)
            shadowed_layers.append(shadow)
        shadowed_layers.append(layer)
    return shadowed_layers
