"""Generates one image pair: selects a scene type, composes and renders its layers, and applies camera effects."""

import dataclasses

import numpy as np

from data_prep.synthetic import camera_effects, objects, textures
from data_prep.synthetic.layers import Layer, LayerFactory, add_shadows, fade_layer
from data_prep.synthetic.random_utils import Size, sample_log_uniform
from data_prep.synthetic.renderer import RenderConfig, render_previous_flow, render_scene
from data_prep.synthetic.scene_types import SCENE_TYPES, SceneMode, SceneType
from tfflow.datasets.pair import FlowPair

_BASIC_MODES = (SceneMode.DEFAULT, SceneMode.HARD)  # no previous flow, and no effects but those of `_capture_pair`
_VIDEO_MODES = (SceneMode.FOOTAGE, SceneMode.EXTENDED)
_BASE_MODES = {SceneMode.FOOTAGE: SceneMode.VARIED, SceneMode.EXTENDED: SceneMode.FOOTAGE}  # each is partly the other
_BASIC_RANDOM_STREAM = 1
_VARIED_RANDOM_STREAM = 2

_MAX_EXTRA_OBJECT_COUNT = 20
_MAX_SEVERITY_DISPLACEMENT = 40  # px of median flow at which the images differ most in appearance

# Probabilities that are the same for every scene type.
_SPECULAR_PROBABILITY = 0.5
_CONTINUED_MOTION_PROBABILITY = 0.88  # per layer
_TONE_CURVE_PROBABILITY = 0.2
_OVERLAY_PROBABILITY = 0.1
_EXPOSURE_CHANGE_PROBABILITY = 0.5  # given video compression
_JPEG_PROBABILITY = 0.2  # given no video compression
_EXTENDED_EFFECT_PROBABILITIES = {
    camera_effects.apply_local_lighting_change: 0.1,
    camera_effects.add_flicker: 0.04,
    camera_effects.add_fixed_pattern_noise: 0.025,
}


def _make_scene_rng(seed: int, index: int, mode: SceneMode) -> np.random.Generator:
    stream = _BASIC_RANDOM_STREAM if mode in _BASIC_MODES else _VARIED_RANDOM_STREAM
    return np.random.default_rng([seed, index, stream])


def _compute_type_probabilities(mode: SceneMode) -> list[float]:
    """Returns the probability of each row of `SCENE_TYPES` in `mode`."""
    probabilities = [scene_type.mode_probabilities.get(mode, 0.0) for scene_type in SCENE_TYPES]
    if mode not in _BASE_MODES:
        return probabilities
    base_fraction = 1 - sum(probabilities)
    base_probabilities = _compute_type_probabilities(_BASE_MODES[mode])
    return [
        probability + base_fraction * base_probability
        for probability, base_probability in zip(probabilities, base_probabilities, strict=True)
    ]


def _sample_scene_type(rng: np.random.Generator, mode: SceneMode) -> SceneType:
    # HARD reads the table from the bottom up. The distribution is the same, but the scene of a seed depends on it.
    step = -1 if mode is SceneMode.HARD else 1
    scene_types = SCENE_TYPES[::step]
    probabilities = _compute_type_probabilities(mode)[::step]
    return scene_types[rng.choice(len(scene_types), p=probabilities)]


def _sample_render_config(factory: LayerFactory, *, motion_blur_probability: float) -> RenderConfig:
    rng = factory.rng
    has_motion_blur = rng.random() < motion_blur_probability
    zoom = sample_log_uniform(rng, 1, 5)
    pattern = textures.sample_pattern(rng, factory.size, texture_seed=factory.texture_seed, zoom=zoom)
    specular_log_gain = pattern[..., 0] * sample_log_uniform(rng, 0.02, 0.2)
    shutter_fraction = rng.uniform(0.05, 0.45)
    relighting_std = rng.uniform(0, 0.35)
    has_specular = rng.random() < _SPECULAR_PROBABILITY
    return RenderConfig(
        shutter_fraction=shutter_fraction if has_motion_blur else 0.0,
        relighting_std=relighting_std,
        specular_log_gain=specular_log_gain if has_specular else None,
    )


def _capture_pair(factory: LayerFactory, layers: list[Layer], scene_type: SceneType) -> FlowPair:
    """Renders `layers` and passes the images through the atmosphere, the lens and the sensor, which gives uint8."""
    rng = factory.rng
    config = _sample_render_config(factory, motion_blur_probability=scene_type.motion_blur_probability)
    pair = render_scene(rng, layers, factory.size, config)
    median_displacement = float(np.median(np.linalg.norm(pair.ground_truth.flow[::8, ::8], axis=-1)))
    severity = min(1.0, median_displacement / _MAX_SEVERITY_DISPLACEMENT)
    images = [pair.image1, pair.image2]
    if scene_type.smoke_probability > 0 and rng.random() < scene_type.smoke_probability:
        images = camera_effects.add_smoke(rng, images)
    elif rng.random() < scene_type.haze_probability:
        images = camera_effects.add_haze(rng, images, severity=severity)
    if rng.random() < scene_type.glare_probability:
        images = camera_effects.add_glare(rng, images, texture_seed=factory.texture_seed)
    image1, image2 = camera_effects.simulate_sensor(rng, images, severity=severity)
    return dataclasses.replace(pair, image1=image1, image2=image2)


def _sample_previous_homographies(rng: np.random.Generator, layers: list[Layer]) -> list[np.ndarray]:
    """Samples each layer's homography [3, 3] from the previous frame to image 1.

    It resembles the layer's next motion or, for a layer that only now starts to move, the background's.
    """
    speed_ratio_mean = rng.normal(1, 0.12)
    speed_ratio_std = rng.uniform(0, 0.25)
    source_layers = [layer if rng.random() < _CONTINUED_MOTION_PROBABILITY else layers[0] for layer in layers]
    identity = np.eye(3)
    previous_homographies = []
    for layer in source_layers:
        normalized = layer.homography / layer.homography[2, 2]
        speed_ratio = rng.normal(speed_ratio_mean, speed_ratio_std)
        previous_homographies.append(identity + (normalized - identity) * speed_ratio)
    return previous_homographies


def _augment_layers(factory: LayerFactory, layers: list[Layer], scene_type: SceneType, mode: SceneMode) -> list[Layer]:
    """Randomly adds small objects and, in the video modes, fades the background and adds shadows."""
    rng = factory.rng
    if scene_type.extra_objects_probability > 0 and rng.random() < scene_type.extra_objects_probability:
        layers = layers + objects.make_small_objects(factory, layers[0], max_count=_MAX_EXTRA_OBJECT_COUNT)
    if mode in _VIDEO_MODES:
        if rng.random() < scene_type.fade_probability:
            fade_layer(rng, layers[0])
        if rng.random() < scene_type.shadow_probability:
            layers = add_shadows(rng, layers)
    return layers


def _postprocess_pair(factory: LayerFactory, pair: FlowPair, scene_type: SceneType, mode: SceneMode) -> FlowPair:
    """Randomly applies the effects on uint8 images: reflection, tone curve, lighting, noise, overlay, compression."""
    rng = factory.rng
    if rng.random() < scene_type.reflection_probability:
        pair = camera_effects.add_reflection(rng, pair, texture_seed=factory.texture_seed)
    if rng.random() < _TONE_CURVE_PROBABILITY:
        pair = camera_effects.apply_tone_curve(rng, pair)
    if mode is SceneMode.EXTENDED:
        for apply_effect, probability in _EXTENDED_EFFECT_PROBABILITIES.items():
            if rng.random() < probability:
                pair = apply_effect(rng, pair)
    if rng.random() < _OVERLAY_PROBABILITY:
        pair = camera_effects.add_overlay(rng, pair)
    if mode in _VIDEO_MODES and rng.random() < scene_type.video_compression_probability:
        if rng.random() < _EXPOSURE_CHANGE_PROBABILITY:
            pair = camera_effects.apply_exposure_change(rng, pair)
        pair = camera_effects.apply_video_compression(rng, pair)
    elif rng.random() < _JPEG_PROBABILITY:
        pair = camera_effects.apply_jpeg_compression(rng, pair)
    return pair


def get_scene_type(seed: int, index: int, *, mode: SceneMode = SceneMode.DEFAULT) -> SceneType:
    """Returns the type of the scene that `generate_scene` generates for the same arguments, without rendering it."""
    return _sample_scene_type(_make_scene_rng(seed, index, mode), mode)


def generate_scene(
    seed: int, index: int, size: Size, *, mode: SceneMode = SceneMode.DEFAULT, photograph: np.ndarray | None = None
) -> FlowPair:
    """Generates an image pair with exact ground truth. The result depends on the arguments alone.

    Args:
        seed: Selects the sequence of scenes and their bank of base textures.
        index: Index of the scene in that sequence.
        size: (H, W) of the images in px.
        mode: Distribution of scene types and effects.
        photograph: float32 RGB [h, w, 3] in 0..1. If given, surfaces are crops of it instead of procedural textures.

    Returns:
        Two uint8 RGB images [H, W, 3], float32 flow [H, W, 2] in px and bool occlusion [H, W]. In the VARIED,
        FOOTAGE and EXTENDED modes, the pair ends a sequence of three frames and also has the previous flow, float32
        [H/4, W/4, 2] in px.
    """
    rng = _make_scene_rng(seed, index, mode)
    scene_type = _sample_scene_type(rng, mode)
    factory = LayerFactory(rng, size, texture_seed=seed, photograph=photograph)
    layers = scene_type.compose_layers(factory)
    if mode in _BASIC_MODES:
        return _capture_pair(factory, layers, scene_type)

    layers = _augment_layers(factory, layers, scene_type, mode)
    if rng.random() < scene_type.camera_roll_probability:
        layers = camera_effects.apply_camera_roll(rng, layers, size)
        scene_type = dataclasses.replace(scene_type, motion_blur_probability=0.0)  # the renderer blurs along lines only
    pair = _capture_pair(factory, layers, scene_type)
    previous_flow = render_previous_flow(layers, _sample_previous_homographies(rng, layers), size)
    pair = dataclasses.replace(pair, previous_flow=previous_flow)
    return _postprocess_pair(factory, pair, scene_type, mode)
