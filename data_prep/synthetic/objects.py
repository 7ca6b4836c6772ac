"""Foreground objects: articulated bodies, small and fast objects, and thin structures.

Each `make_*` function returns layers from back to front. Speeds are in px per frame.
"""

import dataclasses

import cv2
import numpy as np

from data_prep.synthetic import shapes
from data_prep.synthetic.layers import Layer, LayerFactory, make_similarity_matrix, sample_homography
from data_prep.synthetic.random_utils import Size, make_rotation_matrix, sample_direction, sample_log_uniform

_REFERENCE_HEIGHT = 256  # px; speeds and object counts are stated for images of this size
_REFERENCE_WIDTH = 512

_MAX_ARTICULATED_SPEED = 300.0
_MAX_ARTICULATED_STRAIN = 0.18
_VERTICAL_MOTION_SCALE = 0.6
_SHARED_COLOR_PROBABILITY = 0.5  # that all parts of an articulated object have one mean color
_PERFORATION_PROBABILITY = 0.1  # per part

_MAX_SMALL_OBJECT_SPEED = 80.0
_MAX_ROD_SPEED = 24
_MAX_ROD_STRAIN = 0.1
_MAX_BUSH_SPEED = 12
_BLOB_PROBABILITY = 0.6  # otherwise a compact object is an ellipse
_PEDESTRIAN_SHARED_COLOR_PROBABILITY = 0.6
_RECTANGLE_PROBABILITY = 0.35  # otherwise a fast object is a blob

_DARK_BACKGROUND_THRESHOLD = 0.45  # mean intensity
_MIN_OBJECT_INTENSITY = 0.06


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LimbPair:
    """Dimensions of a pedestrian's arms or legs, as fractions of its height."""

    joint_offset: float  # downward from the center of the torso
    length: float
    width: float


_LEGS = _LimbPair(joint_offset=0.18, length=0.48, width=0.09)
_ARMS = _LimbPair(joint_offset=-0.16, length=0.36, width=0.06)


def scale_speed(speed: float, size: Size) -> float:
    """Reduces `speed` in proportion for small images, whose two frames would otherwise not overlap."""
    return speed * min(1.0, max(size) / _REFERENCE_WIDTH)


def sample_anisotropic_translation(rng: np.random.Generator, *, length: float) -> np.ndarray:
    """Samples a vector [2] of at most `length` px whose horizontal component tends to be the larger."""
    direction = sample_direction(rng) * (1, _VERTICAL_MOTION_SCALE)
    translation: np.ndarray = direction * min(length, _MAX_ARTICULATED_SPEED)
    return translation


def sample_isotropic_translation(rng: np.random.Generator, *, length: float) -> np.ndarray:
    """Samples a vector [2] in any direction, of `length` px up to `_MAX_SMALL_OBJECT_SPEED`."""
    translation: np.ndarray = sample_direction(rng) * min(length, _MAX_SMALL_OBJECT_SPEED)
    return translation


def _clip_norm(vector: np.ndarray, *, max_norm: float) -> np.ndarray:
    clipped: np.ndarray = vector * min(1, max_norm / (np.linalg.norm(vector) + 1e-6))
    return clipped


def _match_mean_color(layer: Layer, reference: Layer) -> None:
    layer.rgb[:] += reference.compute_mean_color() - layer.compute_mean_color()


def attach_to_background(layer: Layer, background: Layer, *, brightness_offset: float) -> Layer:
    """Adds the background's motion to a layer's, and makes the layer distinguishable from the background.

    Args:
        layer: Its color is changed in place.
        background: The layer behind it.
        brightness_offset: Intensity that is added in front of a dark background and subtracted in front of a bright
            one, because an invisible object gives no training signal.

    Returns:
        The layer with the combined homography.
    """
    sign = np.sign(_DARK_BACKGROUND_THRESHOLD - background.rgb[::8, ::8].mean())
    layer.rgb[:] += max(sign * brightness_offset, _MIN_OBJECT_INTENSITY - layer.rgb.mean())
    return dataclasses.replace(layer, homography=background.homography @ layer.homography)


def make_articulated_object(
    factory: LayerFactory, center: np.ndarray, camera_translation: np.ndarray, *, radius: float, speed: float
) -> list[Layer]:
    """Makes a deforming body and up to four limbs, which share most of their motion and often their color.

    Args:
        factory: The scene's layer factory.
        center: Position [2] of the body in px.
        camera_translation: The background's translation [2] in px, a random multiple of which is added to the body's.
        radius: Approximate radius of the body in px.
        speed: Typical length of the body's own translation in px.

    Returns:
        A layer for each part that is in view.
    """
    rng = factory.rng
    translation = sample_anisotropic_translation(rng, length=speed * sample_log_uniform(rng, 0.2, 2))
    translation += camera_translation * rng.uniform(0, 1.3)
    translation = _clip_norm(translation, max_norm=_MAX_ARTICULATED_SPEED)
    strain = min(_MAX_ARTICULATED_STRAIN, speed * rng.uniform(0, 0.3) / radius)
    body_homography = sample_homography(rng, center, translation, radius=radius, strain=strain)
    contrast = factory.sample_contrast()
    has_shared_color = rng.random() < _SHARED_COLOR_PROBABILITY
    part_count = rng.choice([1, 1, 2, 3, 5])
    layers: list[Layer] = []
    for part_index in range(part_count):
        if part_index == 0:
            part_radius = radius
            joint = center
            homography = body_homography
        else:
            part_radius = radius * rng.uniform(0.3, 0.9)
            joint = center + sample_anisotropic_translation(rng, length=radius)
            limb_translation = sample_anisotropic_translation(rng, length=strain * part_radius)
            limb_homography = sample_homography(rng, joint, limb_translation, radius=part_radius, strain=strain)
            homography = body_homography @ limb_homography
        vertices = shapes.sample_blob(rng, radius=part_radius) + joint
        for layer in factory.make_polygon(vertices, homography, contrast=contrast):
            if has_shared_color and layers:
                _match_mean_color(layer, layers[0])
            layer = dataclasses.replace(layer, deformation_std=strain * part_radius * rng.uniform(0, 0.5))
            if rng.random() < _PERFORATION_PROBABILITY:
                layer = factory.cut_layer(layer, shapes.cut_holes)
            layers.append(layer)
    return layers


def make_close_up_objects(factory: LayerFactory) -> list[Layer]:
    """Makes fast, dark articulated objects that fill much of the image and show little but outline and shading."""
    rng = factory.rng
    speed = scale_speed(sample_log_uniform(rng, 30, 130), factory.size)
    layers = []
    for _ in range(rng.integers(1, 4)):
        radius = rng.uniform(0.3, 0.95) * min(factory.size)
        gain = sample_log_uniform(rng, 0.35, 1.2)
        center = factory.sample_position()
        for layer in make_articulated_object(factory, center, np.zeros(2), radius=radius, speed=speed):
            shading = cv2.GaussianBlur(layer.rgb, (0, 0), sigmaX=sample_log_uniform(rng, 0.8, 4))
            detail = (layer.rgb - shading) * rng.uniform(0, 0.6)
            layer.rgb[:] = (shading + detail) * gain
            layers.append(dataclasses.replace(layer, deformation_std=layer.deformation_std * 1.3))
    return layers


def _make_compact_object(factory: LayerFactory, center: np.ndarray, translation: np.ndarray) -> list[Layer]:
    rng = factory.rng
    radius = sample_log_uniform(rng, 3.5, 30)
    sample_outline = shapes.sample_blob if rng.random() < _BLOB_PROBABILITY else shapes.sample_ellipse
    vertices = sample_outline(rng, radius=radius) + center
    strain = rng.uniform(0, 0.06) * rng.integers(2)
    homography = sample_homography(rng, center, translation, radius=radius, strain=strain)
    return factory.make_polygon(vertices, homography)


def _make_rod(factory: LayerFactory, center: np.ndarray, translation: np.ndarray) -> list[Layer]:
    rng = factory.rng
    translation = _clip_norm(translation, max_norm=_MAX_ROD_SPEED)
    length = sample_log_uniform(rng, 20, 260)
    half_axis = sample_direction(rng, max_angle=np.pi) * length / 2
    vertices = shapes.make_rectangle(center, half_axis, width=sample_log_uniform(rng, 1.2, 9))
    strain = float(np.linalg.norm(translation) / length * rng.uniform(0, 0.7) * rng.integers(2))
    homography = sample_homography(rng, center, translation, radius=length, strain=min(strain, _MAX_ROD_STRAIN))
    return factory.make_polygon(vertices, homography)


def _make_pedestrian(factory: LayerFactory, center: np.ndarray, translation: np.ndarray) -> list[Layer]:
    """Makes a torso and a head, with left and right limbs that swing in opposite directions."""
    rng = factory.rng
    height = sample_log_uniform(rng, 18, 130)
    translation = _clip_norm(translation, max_norm=0.3 * height)
    body_homography = sample_homography(rng, center, translation, radius=height, strain=0.01)
    limb_angle = rng.uniform(0, 0.45)
    swing_std = rng.uniform(0.03, 0.25)
    swing_angle = rng.normal(0, swing_std)

    torso = shapes.make_rectangle(center, np.array([0, 0.2 * height]), width=0.22 * height)
    layers = factory.make_polygon(torso, body_homography)
    head = shapes.sample_ellipse(rng, radius=0.09 * height) + center - (0, 0.28 * height)
    layers += factory.make_polygon(head, body_homography)
    for limb_pair in (_LEGS, _ARMS):
        joint = center + np.array([0, limb_pair.joint_offset * height])
        contrast = factory.sample_contrast()
        for side in (-1, 1):
            half_axis = make_rotation_matrix(side * limb_angle)[:, 1] * limb_pair.length * height / 2
            limb = shapes.make_rectangle(joint + half_axis, half_axis, width=limb_pair.width * height)
            swing = make_similarity_matrix(joint, degrees=np.degrees(side * swing_angle))
            layers += factory.make_polygon(limb, body_homography @ swing, contrast=contrast)
    if layers and rng.random() < _PEDESTRIAN_SHARED_COLOR_PROBABILITY:
        for layer in layers[1:]:
            _match_mean_color(layer, layers[0])
    return layers


def _make_bush(factory: LayerFactory, center: np.ndarray, translation: np.ndarray) -> list[Layer]:
    rng = factory.rng
    radius = sample_log_uniform(rng, 30, 110)
    translation = _clip_norm(translation, max_norm=_MAX_BUSH_SPEED)
    homography = sample_homography(rng, center, translation, radius=radius, strain=0.015)
    squares = factory.make_polygon(shapes.make_square(center, radius=radius), homography)
    bushes = [factory.cut_layer(square, shapes.cut_bush) for square in squares]
    return [dataclasses.replace(bush, deformation_std=rng.uniform(0, 1)) for bush in bushes]


_SMALL_OBJECT_PROBABILITIES = {_make_compact_object: 0.56, _make_rod: 0.26, _make_pedestrian: 0.16, _make_bush: 0.02}


def make_small_objects(factory: LayerFactory, background: Layer, *, max_count: int) -> list[Layer]:
    """Makes small and thin objects that move independently: specks, balls, rods, pedestrians and bushes.

    Args:
        factory: The scene's layer factory.
        background: The layer whose motion is added to each object's.
        max_count: Maximum number of objects in an image of the reference size. It scales with the image area.

    Returns:
        A layer for each part that is in view.
    """
    rng = factory.rng
    typical_speed = sample_log_uniform(rng, 1.5, 35)
    reference_count = sample_log_uniform(rng, max_count / 8, max_count)
    object_count = 1 + int(reference_count * factory.extent.prod() / (_REFERENCE_WIDTH * _REFERENCE_HEIGHT))
    functions = list(_SMALL_OBJECT_PROBABILITIES)
    probabilities = list(_SMALL_OBJECT_PROBABILITIES.values())
    layers = []
    for _ in range(object_count):
        make_object = functions[rng.choice(len(functions), p=probabilities)]
        brightness_offset = rng.uniform(0, 0.4) * rng.integers(2)
        center = factory.sample_position()
        translation = sample_isotropic_translation(rng, length=typical_speed * sample_log_uniform(rng, 0.25, 3))
        for layer in make_object(factory, center, translation):
            layers.append(attach_to_background(layer, background, brightness_offset=brightness_offset))
    return layers


def _apply_camouflage(rng: np.random.Generator, layer: Layer, background: Layer) -> None:
    """Colors `layer` with a crop of `background`, flipped vertically so that it matches nothing there."""
    height, width = layer.size
    top = rng.integers(max(background.size[0] - height, 0) + 1)
    left = rng.integers(max(background.size[1] - width, 0) + 1)
    crop = background.rgb[::-1][top : top + height, left : left + width]
    layer.rgb[: crop.shape[0], : crop.shape[1]] = crop


def _make_fast_object(
    factory: LayerFactory,
    background: Layer,
    center: np.ndarray,
    translation: np.ndarray,
    *,
    radius: float,
    camouflage_probability: float,
) -> list[Layer]:
    rng = factory.rng
    rectangle = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * radius * rng.uniform(0.5, 0.9, 2)
    vertices = rectangle if rng.random() < _RECTANGLE_PROBABILITY else shapes.sample_blob(rng, radius=radius)
    homography = sample_homography(rng, center, translation, radius=radius, strain=rng.uniform(0, 0.07))
    layers = factory.make_polygon(vertices + center, homography, contrast=sample_log_uniform(rng, 0.04, 0.22))
    if layers and rng.random() < camouflage_probability:
        _apply_camouflage(rng, layers[0], background)
    return layers


def make_fast_objects(factory: LayerFactory, background: Layer) -> list[Layer]:
    """Makes many small objects, often camouflaged, that each move several times their size in their own direction."""
    rng = factory.rng
    camouflage_probability = float(rng.choice([0.0, 0.5, 1.0]))
    layers = []
    for _ in range(int(sample_log_uniform(rng, 8, 40))):
        center = factory.sample_position()
        target = factory.sample_position()
        radius = rng.uniform(13, 40)
        translation = (target - center) * rng.uniform(0.15, 0.9)
        layers += _make_fast_object(
            factory, background, center, translation, radius=radius, camouflage_probability=camouflage_probability
        )
    return layers


def make_sparse_fast_objects(factory: LayerFactory, background: Layer) -> list[Layer]:
    """Makes fast objects that are few enough to be distinguished, and as small as a distant ball."""
    rng = factory.rng
    camouflage_probability = float(rng.choice([0.0, 0.0, 0.5, 1.0]))
    typical_radius = sample_log_uniform(rng, 8, 45)
    layers = []
    for _ in range(1 + int(rng.uniform(40, 240) / typical_radius)):
        center = factory.sample_position()
        target = factory.sample_position()
        translation = (target - center) * sample_log_uniform(rng, 0.15, 1)
        radius = typical_radius * sample_log_uniform(rng, 0.7, 1.3)
        layers += _make_fast_object(
            factory, background, center, translation, radius=radius, camouflage_probability=camouflage_probability
        )
    return layers


def make_trees(factory: LayerFactory, *, speed: float) -> list[Layer]:
    """Makes leafless trees at several depths, which move in one direction by different fractions of `speed`."""
    rng = factory.rng
    translation = sample_isotropic_translation(rng, length=speed)
    tree_count = rng.integers(1, 6)
    layers = []
    for inverse_depth in np.sort(rng.uniform(0.3, 1, tree_count)):
        radius = sample_log_uniform(rng, 0.2, 0.7) * min(factory.size)
        center = rng.uniform((0, 0.3), 1) * factory.extent
        homography = sample_homography(rng, center, translation * inverse_depth, radius=radius, strain=0.004)
        for square in factory.make_polygon(shapes.make_square(center, radius=radius), homography):
            layers.append(factory.cut_layer(square, shapes.cut_tree))
    return layers


def make_rods(factory: LayerFactory, *, speed: float) -> list[Layer]:
    """Makes rods that each move in their own direction by about `speed`."""
    rng = factory.rng
    rod_count = rng.integers(5, 24)
    rod_speeds = speed * rng.uniform(0.5, 1.5, rod_count)
    translations = [sample_isotropic_translation(rng, length=rod_speed) for rod_speed in rod_speeds]
    layers = []
    for translation in translations:
        layers += _make_rod(factory, factory.sample_position(), translation)
    return layers
