"""The scene types: a function that composes the layers of each, and the table `SCENE_TYPES` of their probabilities.

To add a scene type, write a function from a `LayerFactory` to layers, the first of them unbounded and opaque, and add a
row to the table.
"""

import dataclasses
import enum
import string
from collections.abc import Callable, Mapping

import cv2
import numpy as np

from data_prep.synthetic import objects, shapes, street, subjects
from data_prep.synthetic.layers import Layer, LayerFactory, sample_homography
from data_prep.synthetic.random_utils import Size, make_rotation_matrix, sample_direction, sample_log_uniform

_MAX_CAMERA_STRAIN = 0.1
_SLOW_MOTION_PROBABILITY = 0.2
_STATIC_CAMERA_PROBABILITY = 0.12
_TEXTURELESS_STATIC_CAMERA_PROBABILITY = 0.6
_TEXTURELESS_CLUTTER_PROBABILITY = 0.3
_TREE_PROBABILITY = 0.3  # otherwise thin structures are rods
_TURBULENCE_PROBABILITY = 0.7
_PARTICLE_PROBABILITY = 0.65  # otherwise the texture is speckle
_STREET_BACKGROUND_PROBABILITY = 0.45  # in a tracking shot
_TRACKED_SUBJECT_PROBABILITY = 0.8
_MAX_PAN_SPEED = 150.0  # px per frame
_MAX_JOINT_STD = 0.5  # radians
_VERTICAL_SCROLL_PROBABILITY = 0.8
_ALPHABETS = (
    string.ascii_lowercase,
    string.ascii_lowercase,
    string.ascii_letters + string.digits + ".,(=)_",
    string.digits,
)

# Where a textureless rod crosses a strong edge, the junction slides along the rod. Photographs are full of such edges.
_STRONG_EDGE_PROBABILITY = 0.7
_HIGH_CONTRAST_RANGE = (0.1, 0.3)
_LOW_CONTRAST_RANGE = (0.004, 0.06)


def _sample_background_homography(factory: LayerFactory, translation: np.ndarray, *, strain: float) -> np.ndarray:
    center = factory.extent / 2
    return sample_homography(factory.rng, center, translation, radius=max(factory.size) / 2, strain=strain)


def _sample_camera_speed(rng: np.random.Generator, *, object_speed: float, static_probability: float) -> float:
    if rng.random() < static_probability:
        return 0.0
    return object_speed * rng.uniform(0.05, 0.8)


def _sample_camera_strain(factory: LayerFactory, *, camera_speed: float) -> float:
    return min(_MAX_CAMERA_STRAIN, camera_speed * factory.rng.uniform(0, 0.8) / max(factory.size))


def _make_slow_background(factory: LayerFactory) -> Layer:
    """Makes a well-textured plane that is static or drifts by a few px."""
    rng = factory.rng
    speed = rng.choice([0, sample_log_uniform(rng, 0.5, 20)])
    translation = rng.normal(0, speed, 2)
    homography = _sample_background_homography(factory, translation, strain=speed / max(factory.size))
    return factory.make_plane(homography, contrast=sample_log_uniform(rng, 0.04, 0.22))


def _make_clutter(
    factory: LayerFactory, background: Layer, camera_translation: np.ndarray, *, camera_strain: float
) -> list[Layer]:
    """Makes large blobs that move with `background` or nearly so: image edges with little or no motion boundary."""
    rng = factory.rng
    layers = []
    for _ in range(rng.integers(0, 4)):
        center = factory.sample_position()
        radius = rng.uniform(0.15, 0.5) * max(factory.size)
        parallax = rng.choice([0, rng.uniform(0, 0.6)])
        relative_homography = sample_homography(
            rng, center, camera_translation * parallax, radius=radius, strain=camera_strain * parallax
        )
        vertices = shapes.sample_blob(rng, radius=radius) + center
        layers += factory.make_polygon(vertices, relative_homography @ background.homography)
    return layers


def _compose_cluttered_background(factory: LayerFactory) -> list[Layer]:
    background = _make_slow_background(factory)
    return [background, *_make_clutter(factory, background, np.zeros(2), camera_strain=0.0)]


def compose_articulated_scene(
    factory: LayerFactory, *, min_object_count: int = 2, max_object_count: int = 7, speed: float | None = None
) -> list[Layer]:
    """Composes articulated, deforming objects in front of a moving background.

    Args:
        factory: The scene's layer factory.
        min_object_count: Minimum number of objects.
        max_object_count: Maximum number of objects, inclusive.
        speed: Typical speed of the objects in px per frame, before `objects.scale_speed`; sampled if None.

    Returns:
        Layers from back to front.
    """
    rng = factory.rng
    if speed is None:
        is_slow = rng.random() < _SLOW_MOTION_PROBABILITY
        speed = sample_log_uniform(rng, 0.5, 10) if is_slow else sample_log_uniform(rng, 14, 190)
    speed = objects.scale_speed(speed, factory.size)
    camera_speed = _sample_camera_speed(rng, object_speed=speed, static_probability=_STATIC_CAMERA_PROBABILITY)
    camera_translation = objects.sample_anisotropic_translation(rng, length=camera_speed)
    camera_strain = _sample_camera_strain(factory, camera_speed=camera_speed)
    background = factory.make_plane(_sample_background_homography(factory, camera_translation, strain=camera_strain))
    background = dataclasses.replace(background, deformation_std=camera_speed * rng.uniform(0, 0.05))
    layers = [background, *_make_clutter(factory, background, camera_translation, camera_strain=camera_strain)]
    for _ in range(rng.integers(min_object_count, max_object_count + 1)):
        center = factory.sample_position()
        radius = sample_log_uniform(rng, 0.07, 0.75) * min(factory.size)
        layers += objects.make_articulated_object(factory, center, camera_translation, radius=radius, speed=speed)
    return layers


def compose_slow_articulated_scene(factory: LayerFactory) -> list[Layer]:
    """Composes articulated objects at the low speeds of ordinary video."""
    return compose_articulated_scene(factory, speed=sample_log_uniform(factory.rng, 0.4, 14))


def compose_close_up_scene(factory: LayerFactory) -> list[Layer]:
    """Composes large, dark, blurred objects close to the lens, in front of a few articulated ones."""
    layers = compose_articulated_scene(factory, min_object_count=0, max_object_count=2)
    return layers + objects.make_close_up_objects(factory)


def compose_fast_objects_scene(factory: LayerFactory) -> list[Layer]:
    """Composes many fast small objects in front of a slow background, a street or articulated objects."""
    match factory.rng.integers(4):
        case 0 | 1:
            layers = [_make_slow_background(factory)]
        case 2:
            layers = street.compose_driving_scene(factory)
        case _:
            layers = compose_articulated_scene(factory)
    return layers + objects.make_fast_objects(factory, layers[0])


def compose_sparse_fast_objects_scene(factory: LayerFactory) -> list[Layer]:
    """Composes a few fast small objects in front of a slow background."""
    layers = _compose_cluttered_background(factory)
    return layers + objects.make_sparse_fast_objects(factory, layers[0])


def compose_small_objects_scene(factory: LayerFactory) -> list[Layer]:
    """Composes many small and thin objects in front of a slow background."""
    layers = _compose_cluttered_background(factory)
    return layers + objects.make_small_objects(factory, layers[0], max_count=60)


def compose_thin_structures_scene(factory: LayerFactory) -> list[Layer]:
    """Composes leafless trees or rods in front of a background, to teach the model where an object's motion ends."""
    rng = factory.rng
    has_strong_edges = rng.random() < _STRONG_EDGE_PROBABILITY
    background_factory = dataclasses.replace(factory, contrast_range=_HIGH_CONTRAST_RANGE if has_strong_edges else None)
    foreground_factory = dataclasses.replace(factory, contrast_range=_LOW_CONTRAST_RANGE if has_strong_edges else None)
    layers = compose_articulated_scene(
        background_factory, min_object_count=0, max_object_count=1, speed=sample_log_uniform(rng, 0.5, 30)
    )
    make_structures = objects.make_trees if rng.random() < _TREE_PROBABILITY else objects.make_rods
    for layer in make_structures(foreground_factory, speed=sample_log_uniform(rng, 3, 18)):
        layers.append(objects.attach_to_background(layer, layers[0], brightness_offset=rng.uniform(0.1, 0.45)))
    return layers


def _draw_markings(rng: np.random.Generator, ground: Layer) -> None:
    """Draws specks, dashes and lines on `ground` in place, like litter and markings on a road."""
    mask = np.zeros(ground.size, np.uint8)
    max_half_length = sample_log_uniform(rng, 3, 200)
    for _ in range(int(sample_log_uniform(rng, 4, 40))):
        center = rng.uniform(0, 1, 2) * ground.size[::-1]
        half_axis = sample_direction(rng, max_angle=np.pi) * sample_log_uniform(rng, 0.5, max_half_length)
        opacity = sample_log_uniform(rng, 20, 255)
        thickness = int(sample_log_uniform(rng, 1, 7))
        shapes.draw_segments(mask, [(center - half_axis, center + half_axis)], color=opacity, thickness=thickness)
    gray_level = rng.choice([0.02, 0.95, 0.95])
    ground.rgb[:] += (gray_level - ground.rgb) * (mask[..., None] / np.float32(255))


def compose_textureless_ground_scene(factory: LayerFactory) -> list[Layer]:
    """Composes distinct articulated objects on nearly textureless ground, whose motion shows only in a few markings."""
    rng = factory.rng
    speed = objects.scale_speed(sample_log_uniform(rng, 3, 120), factory.size)
    camera_speed = _sample_camera_speed(
        rng, object_speed=speed, static_probability=_TEXTURELESS_STATIC_CAMERA_PROBABILITY
    )
    camera_translation = objects.sample_isotropic_translation(rng, length=camera_speed)
    camera_strain = _sample_camera_strain(factory, camera_speed=camera_speed)
    homography = _sample_background_homography(factory, camera_translation, strain=camera_strain)
    ground = factory.make_plane(homography, contrast=sample_log_uniform(rng, 0.005, 0.1))
    remaining_contrast = sample_log_uniform(rng, 0.02, 0.5)
    ground.rgb[:] += (ground.compute_mean_color() - ground.rgb) * (1 - remaining_contrast)
    _draw_markings(rng, ground)
    layers = [ground]
    if rng.random() < _TEXTURELESS_CLUTTER_PROBABILITY:
        layers += _make_clutter(factory, ground, camera_translation, camera_strain=camera_strain)
    for _ in range(rng.integers(1, 5)):
        radius = sample_log_uniform(rng, 0.12, 0.6) * min(factory.size)
        brightness_offset = rng.uniform(0, 0.4)
        center = factory.sample_position()
        for layer in objects.make_articulated_object(factory, center, np.zeros(2), radius=radius, speed=speed):
            layers.append(objects.attach_to_background(layer, ground, brightness_offset=brightness_offset))
    return layers


def _make_translating_plane(factory: LayerFactory, *, speed: float, strain: float) -> Layer:
    translation = sample_direction(factory.rng) * speed
    return factory.make_plane(_sample_background_homography(factory, translation, strain=strain))


def _sample_periodic_pattern(rng: np.random.Generator, size: Size, *, period: float) -> np.ndarray:
    """Samples a pattern [H, W] in -1..1 from two orthogonal gratings, the finer of which repeats every `period` px."""
    y, x = np.indices(size, np.float32)
    angle = rng.uniform(0, np.pi) * rng.integers(2)
    frequency_ratio = rng.uniform(0.6, 1)
    wave_vectors = make_rotation_matrix(angle) * [[1], [frequency_ratio]] * (2 * np.pi / period)
    gratings = []
    for frequency_x, frequency_y in wave_vectors.tolist():
        sharpness = sample_log_uniform(rng, 1, 6)
        bias = rng.uniform(0, 0.8) * rng.integers(2)
        gratings.append(np.tanh(sharpness * (np.sin(frequency_x * x + frequency_y * y) + bias)))
    grating1, grating2 = gratings
    variants = (grating1 * grating2, np.minimum(grating1, grating2), (grating1 + grating2) / 2)
    pattern: np.ndarray = variants[rng.integers(len(variants))]
    return pattern


def compose_periodic_scene(factory: LayerFactory) -> list[Layer]:
    """Composes one periodic plane that moves by under a third of its period, so the shortest match is the true one."""
    rng = factory.rng
    period = sample_log_uniform(rng, 7, 60)
    speed = period * rng.uniform(0, 0.25)
    strain = speed / max(factory.size) * rng.uniform(0, 0.2)
    layer = _make_translating_plane(factory, speed=speed, strain=strain)
    pattern = _sample_periodic_pattern(rng, layer.size, period=period)
    texture_weight = rng.uniform(0, 0.3) * rng.integers(2)
    gray_level = rng.uniform(0.35, 0.55)
    amplitude = rng.uniform(0.05, 0.3)
    layer.rgb[:] = texture_weight * layer.rgb + (1 - texture_weight) * gray_level + pattern[..., None] * amplitude
    return [layer]


def _sample_particle_image(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Samples bright Gaussian spots on a dark background, float32 [H, W]."""
    has_particle = rng.random(size) < sample_log_uniform(rng, 0.015, 0.15)
    impulses = has_particle * rng.uniform(0.2, 1, size)
    spots = cv2.GaussianBlur(impulses.astype(np.float32), (0, 0), sigmaX=sample_log_uniform(rng, 0.4, 1.2))
    gain = rng.uniform(0.5, 1.2) / np.quantile(spots, 0.99)
    black_level = rng.uniform(0, 0.1)
    image: np.ndarray = spots * gain + black_level
    return image


def _sample_speckle_image(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Samples blurred white noise around mid-gray, float32 [H, W]."""
    noise = rng.standard_normal(size, np.float32)
    speckle = cv2.GaussianBlur(noise, (0, 0), sigmaX=sample_log_uniform(rng, 0.7, 3))
    gain = rng.uniform(0.06, 0.22) / speckle.std()
    image: np.ndarray = speckle * gain + 0.5
    return image


def compose_particle_scene(factory: LayerFactory) -> list[Layer]:
    """Composes one plane as in laboratory images: particles in eddies, or speckle on a barely deforming surface."""
    rng = factory.rng
    deformation_std = sample_log_uniform(rng, 0.2, 3.5) * (rng.random() < _TURBULENCE_PROBABILITY)
    speed = sample_log_uniform(rng, 0.05, 6)
    strain = speed / max(factory.size) * rng.uniform(0, 1) * rng.integers(2)
    layer = _make_translating_plane(factory, speed=speed, strain=strain)
    sample_image = _sample_particle_image if rng.random() < _PARTICLE_PROBABILITY else _sample_speckle_image
    layer.rgb[:] = sample_image(rng, layer.size)[..., None]
    persistence = rng.uniform(0.15, 0.6)
    return [dataclasses.replace(layer, deformation_std=deformation_std, deformation_persistence=persistence)]


def _compose_panned_background(factory: LayerFactory, pan: np.ndarray) -> list[Layer]:
    """Composes a street or a cluttered plane that the camera sweeps over by `pan` [2], in px."""
    rng = factory.rng
    strain = _sample_camera_strain(factory, camera_speed=float(np.linalg.norm(pan)) / 2)
    homography = _sample_background_homography(factory, pan, strain=strain)
    if rng.random() < _STREET_BACKGROUND_PROBABILITY:
        layers = street.compose_flight_scene(factory)
        return [dataclasses.replace(layer, homography=homography @ layer.homography) for layer in layers]
    background = factory.make_plane(homography)
    return [background, *_make_clutter(factory, background, pan, camera_strain=strain)]


def compose_tracking_shot(factory: LayerFactory) -> list[Layer]:
    """Composes articulated subjects that the camera tracks, so that the background and any poles move past them."""
    rng = factory.rng
    speed = objects.scale_speed(sample_log_uniform(rng, 5, _MAX_PAN_SPEED), factory.size)
    pan_angle = rng.choice([0, np.pi]) + rng.normal(0, rng.choice([0.15, 0.7]))
    pan = make_rotation_matrix(pan_angle)[:, 0] * speed * rng.choice([0, rng.random(), 1], p=[0.1, 0.2, 0.7])
    layers = _compose_panned_background(factory, pan)
    is_tracked = rng.random() < _TRACKED_SUBJECT_PROBABILITY
    for _ in range(rng.integers(2, 7)):
        center = rng.uniform(0.1, 0.9, 2) * factory.extent
        radius = sample_log_uniform(rng, 0.05, 0.35) * min(factory.size)
        translation = rng.normal(0, speed * rng.uniform(0.03, 0.45), 2) * (1, 0.6)
        if not is_tracked:
            translation += pan * rng.uniform(0, 1.5)
        joint_std = min(_MAX_JOINT_STD, (speed / _MAX_PAN_SPEED) ** 0.5 * rng.uniform(0.1, 0.8))
        layers += subjects.make_subject(factory, center, translation, radius=radius, joint_std=joint_std)
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        center = factory.sample_position()
        half_axis = make_rotation_matrix(rng.normal(0, 0.25))[:, 1] * min(factory.size) * rng.uniform(0.3, 1)
        vertices = shapes.make_rectangle(center, half_axis, width=sample_log_uniform(rng, 3, 40))
        homography = sample_homography(rng, center, pan * rng.uniform(1, 2), radius=100, strain=0.01)
        layers += factory.make_polygon(vertices, homography)
    return layers


def _draw_text_page(rng: np.random.Generator, layer: Layer) -> None:
    """Replaces the color of `layer` in place by evenly spaced lines of random words."""
    height, width = layer.size
    font_scale = sample_log_uniform(rng, 0.28, 1.0)
    line_spacing = int(font_scale * rng.uniform(28, 55))
    characters = list(_ALPHABETS[rng.integers(len(_ALPHABETS))])
    characters += [" "] * (len(characters) // 5)
    max_length = int(width / (10 * font_scale)) + 1
    min_length = int(max_length * rng.choice([0, 0.5, 1]))
    left = int(rng.uniform(0, 0.2) * width * rng.integers(2))
    mask = np.zeros(layer.size, np.uint8)
    for baseline in range(line_spacing, height + line_spacing, line_spacing):
        text = "".join(rng.choice(characters, size=rng.integers(min_length, max_length + 1)))
        cv2.putText(mask, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, font_scale, color=255, lineType=cv2.LINE_AA)
    page_color, text_color = rng.permutation([rng.uniform(0.6, 1), rng.uniform(0, 0.3)])
    layer.rgb[:] = page_color + (text_color - page_color) * (mask[..., None] / np.float32(255))


def compose_scrolling_text_scene(factory: LayerFactory) -> list[Layer]:
    """Composes a page of text that scrolls by up to many lines behind static panels, as in a screen recording."""
    rng = factory.rng
    scroll = np.zeros(2)
    axis = 1 if rng.random() < _VERTICAL_SCROLL_PROBABILITY else 0
    scroll[axis] = np.rint(rng.choice([-1, 1]) * sample_log_uniform(rng, 0.02, 0.4) * factory.extent[axis])
    layers = [factory.make_plane(_sample_background_homography(factory, scroll, strain=0.0))]
    for _ in range(rng.integers(3)):
        corner = rng.integers(2, size=2) * factory.extent
        half_extent = rng.permutation([2, rng.uniform(0.05, 0.3)]) * factory.extent
        vertices = shapes.make_square(np.zeros(2), radius=1) * half_extent + corner
        layers += factory.make_polygon(vertices, np.eye(3))
    for layer in layers:
        _draw_text_page(rng, layer)
    return layers


class SceneMode(enum.StrEnum):
    """A distribution over scene types and effects. Each but the default has a flag of the same name."""

    DEFAULT = "default"
    HARD = "hard"
    VARIED = "varied"
    FOOTAGE = "footage"
    EXTENDED = "extended"

    @classmethod
    def from_flags(
        cls, *, hard: bool = False, varied: bool = False, footage: bool = False, extended: bool = False
    ) -> SceneMode:
        """Returns the mode that the flags select. Each flag overrides those before it."""
        if extended:
            return cls.EXTENDED
        if footage:
            return cls.FOOTAGE
        if varied:
            return cls.VARIED
        return cls.HARD if hard else cls.DEFAULT


@dataclasses.dataclass(frozen=True, kw_only=True)
class SceneType:
    """A row of `SCENE_TYPES`: how to compose a scene, how often, and the probability of each effect on it.

    Attributes:
        name: Label in benchmark tables.
        compose_layers: Returns the scene's layers.
        mode_probabilities: Probability of this type in each mode; those of DEFAULT, HARD and VARIED each sum to 1 over
            the table. The types with a FOOTAGE entry replace that fraction of the VARIED distribution, and those with
            an EXTENDED entry that fraction of the FOOTAGE distribution.
    """

    name: str
    compose_layers: Callable[[LayerFactory], list[Layer]]
    mode_probabilities: Mapping[SceneMode, float]

    # Effects in every mode.
    motion_blur_probability: float = 0.0
    smoke_probability: float = 0.0
    haze_probability: float = 0.2  # given that there is no smoke
    glare_probability: float = 0.12

    # Effects in VARIED, FOOTAGE and EXTENDED.
    extra_objects_probability: float = 0.0
    camera_roll_probability: float = 0.0
    reflection_probability: float = 0.0

    # Effects in FOOTAGE and EXTENDED.
    fade_probability: float = 0.35
    shadow_probability: float = 0.0
    video_compression_probability: float = 0.25


# The order of the rows determines which type a seed selects.
SCENE_TYPES = (
    SceneType(
        name="street",
        compose_layers=street.compose_driving_scene,
        mode_probabilities={SceneMode.DEFAULT: 0.45, SceneMode.VARIED: 0.27, SceneMode.EXTENDED: 0.11},
        motion_blur_probability=0.1,
        extra_objects_probability=0.3,
        reflection_probability=0.25,
    ),
    SceneType(
        name="articulated",
        compose_layers=compose_articulated_scene,
        mode_probabilities={SceneMode.DEFAULT: 0.55, SceneMode.VARIED: 0.19},
        motion_blur_probability=0.45,
        extra_objects_probability=0.3,
        camera_roll_probability=0.06,
        reflection_probability=0.05,
        shadow_probability=0.4,
    ),
    SceneType(
        name="close_up",
        compose_layers=compose_close_up_scene,
        mode_probabilities={SceneMode.HARD: 0.5, SceneMode.VARIED: 0.08, SceneMode.EXTENDED: 0.035},
        motion_blur_probability=0.8,
        smoke_probability=0.7,
        extra_objects_probability=0.3,
        shadow_probability=0.4,
    ),
    SceneType(
        name="fast_objects",
        compose_layers=compose_fast_objects_scene,
        mode_probabilities={SceneMode.HARD: 0.5, SceneMode.VARIED: 0.03},
        motion_blur_probability=0.2,
        extra_objects_probability=0.3,
        shadow_probability=0.4,
    ),
    SceneType(
        name="small_objects",
        compose_layers=compose_small_objects_scene,
        mode_probabilities={SceneMode.VARIED: 0.22},
        motion_blur_probability=0.2,
        camera_roll_probability=0.15,
        shadow_probability=0.4,
    ),
    SceneType(
        name="slow_articulated",
        compose_layers=compose_slow_articulated_scene,
        mode_probabilities={SceneMode.VARIED: 0.1},
        motion_blur_probability=0.1,
        extra_objects_probability=0.3,
        camera_roll_probability=0.35,
        shadow_probability=0.4,
    ),
    SceneType(
        name="particles",
        compose_layers=compose_particle_scene,
        mode_probabilities={SceneMode.VARIED: 0.07, SceneMode.EXTENDED: 0.02},
        haze_probability=0.0,
        glare_probability=0.0,
        fade_probability=0.0,
        video_compression_probability=0.0,
    ),
    SceneType(
        name="periodic",
        compose_layers=compose_periodic_scene,
        mode_probabilities={SceneMode.VARIED: 0.04, SceneMode.EXTENDED: 0.01},
        haze_probability=0.0,
        glare_probability=0.0,
        extra_objects_probability=0.3,
        fade_probability=0.0,
    ),
    SceneType(
        name="flight",
        compose_layers=street.compose_flight_scene,
        mode_probabilities={SceneMode.FOOTAGE: 0.1, SceneMode.EXTENDED: 0.02},
        motion_blur_probability=0.2,
        extra_objects_probability=0.3,
    ),
    SceneType(
        name="sparse_fast_objects",
        compose_layers=compose_sparse_fast_objects_scene,
        mode_probabilities={SceneMode.FOOTAGE: 0.07},
        motion_blur_probability=0.15,
    ),
    SceneType(
        name="thin_structures",
        compose_layers=compose_thin_structures_scene,
        mode_probabilities={SceneMode.FOOTAGE: 0.14},
        motion_blur_probability=0.1,
        fade_probability=0.0,
    ),
    SceneType(
        name="textureless_ground",
        compose_layers=compose_textureless_ground_scene,
        mode_probabilities={SceneMode.FOOTAGE: 0.16},
        motion_blur_probability=0.3,
        fade_probability=0.0,
        shadow_probability=0.7,
        video_compression_probability=0.6,
    ),
    SceneType(
        name="tracking_shot",
        compose_layers=compose_tracking_shot,
        mode_probabilities={SceneMode.EXTENDED: 0.26},
        motion_blur_probability=0.55,
        haze_probability=0.08,
        glare_probability=0.04,
        fade_probability=0.2,
        shadow_probability=0.3,
    ),
    SceneType(
        name="scrolling_text",
        compose_layers=compose_scrolling_text_scene,
        mode_probabilities={SceneMode.EXTENDED: 0.03},
        haze_probability=0.0,
        glare_probability=0.0,
        fade_probability=0.0,
    ),
)
