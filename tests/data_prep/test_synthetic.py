import dataclasses

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less

import tfflow
from data_prep.synthetic import camera_effects, objects, scene_types, street, subjects
from data_prep.synthetic.generator import generate_scene, get_scene_type
from data_prep.synthetic.layers import LayerFactory, add_shadows, fade_layer
from data_prep.synthetic.renderer import RenderConfig, render_previous_flow, render_scene
from data_prep.synthetic.scene_types import SCENE_TYPES, SceneMode
from tests import samples
from tfflow.datasets.pair import FlowPair, GroundTruth

SIZE = (96, 160)
MIN_SIZE = (32, 48)


def make_factory(*, seed=0, size=SIZE):
    return LayerFactory(np.random.default_rng(seed), size, texture_seed=0)


def make_translation(*, dx, dy):
    return np.array([[1, 0, dx], [0, 1, dy], [0, 0, 1.0]])


def make_square_scene(factory, homography, *, left, top, side):
    """Returns a static background and a square that moves by `homography`."""
    vertices = np.array([(0, 0), (side, 0), (side, side), (0, side)], float) + (left, top)
    background = factory.make_plane(np.eye(3), contrast=0.1)
    return [background, *factory.make_polygon(vertices, homography, contrast=0.1)]


def make_pair(image1, image2, *, translation=(0, 0)):
    size = image1.shape[:2]
    flow = np.full((*size, 2), translation, np.float32)
    return FlowPair(image1, image2, GroundTruth(flow=flow, valid=np.ones(size, bool)))


def render_layers(factory, layers):
    return render_scene(factory.rng, layers, factory.size, RenderConfig())


def render_layer_coordinates(factory, layers):
    """Renders each layer with the color (x, y, layer index), so that a photometric error is a flow error in px."""
    coordinate_layers = []
    for index, layer in enumerate(layers):
        y, x = np.indices(layer.size, np.float32)
        rgba = np.dstack([x, y, np.full_like(x, index), layer.alpha])
        coordinate_layers.append(dataclasses.replace(layer, rgba=rgba, relighting_std=0.0))
    return render_layers(factory, coordinate_layers)


def measure_flow_error(pair):
    """Returns the flow error [H, W] in px of a result of `render_layer_coordinates`."""
    return np.abs(tfflow.warp(pair.image2, pair.ground_truth.flow) - pair.image1)[..., :2].max(axis=-1)


def compute_unblended_mask(pair):
    """Returns the visible pixels [H, W] that show a single layer in both images. Soft edges blend several."""
    indices1 = pair.image1[..., 2]
    indices2 = tfflow.warp(pair.image2, pair.ground_truth.flow)[..., 2]
    is_unblended = (np.abs(indices1 - indices1.round()) < 1e-4) & (np.abs(indices2 - indices2.round()) < 1e-4)
    return is_unblended & ~pair.ground_truth.occluded


def compute_half_thickness(layer):
    """Returns the largest distance in px from an opaque pixel to a transparent one."""
    return cv2.distanceTransform(np.uint8(layer.alpha > 0.5), cv2.DIST_L2, maskSize=3).max()


def compute_mean_error(image, reference):
    return np.abs(image - np.float32(reference)).mean()


def compute_median_gradient(layer):
    return np.median(np.abs(np.diff(layer.rgb, axis=0)))


def test_render_scene_gives_exact_flow_and_occlusion_for_translating_square():
    factory = make_factory()
    layers = make_square_scene(factory, make_translation(dx=12, dy=-5), left=40, top=30, side=30)
    ground_truth = render_layers(factory, layers).ground_truth
    assert_allclose(ground_truth.flow[32:58, 42:68], np.broadcast_to((12, -5), (26, 26, 2)), atol=1e-4)
    assert_array_equal(ground_truth.flow[:, 73:], 0)
    assert_array_equal(ground_truth.occluded[27:53, 73:81], True)
    assert_array_equal(ground_truth.occluded[32:58, 42:68], False)
    assert_array_equal(ground_truth.occluded[:, 85:], False)


@pytest.mark.parametrize(
    "compose_layers",
    [
        scene_types.compose_articulated_scene,
        street.compose_driving_scene,
        street.compose_flight_scene,
        scene_types.compose_particle_scene,
        scene_types.compose_scrolling_text_scene,
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_render_scene_flow_maps_visible_surface_points_to_themselves(compose_layers, seed):
    factory = make_factory(seed=seed)
    pair = render_layer_coordinates(factory, compose_layers(factory))
    assert np.median(measure_flow_error(pair)[~pair.ground_truth.occluded]) < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_tracking_shot_flow_maps_visible_surface_points_to_themselves(seed):
    factory = make_factory(seed=seed)
    pair = render_layer_coordinates(factory, scene_types.compose_tracking_shot(factory))
    unblended_mask = compute_unblended_mask(pair)
    assert unblended_mask.sum() > 500
    assert np.quantile(measure_flow_error(pair)[unblended_mask], 0.9) < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_subject_flow_maps_visible_limb_points_to_themselves(seed):
    factory = make_factory(seed=seed)
    background = factory.make_plane(np.eye(3))
    parts = subjects.make_subject(factory, np.array([70.0, 45.0]), np.array([7.0, -3.0]), radius=35, joint_std=0.3)
    pair = render_layer_coordinates(factory, [background, *parts])
    subject_mask = compute_unblended_mask(pair) & (pair.image1[..., 2] > 0.5)
    assert pair.ground_truth.flow[subject_mask].std(axis=0).max() > 1
    assert np.quantile(measure_flow_error(pair)[subject_mask], 0.9) < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_scrolling_text_flow_warps_image2_onto_image1(seed):
    factory = make_factory(seed=seed)
    pair = render_layers(factory, scene_types.compose_scrolling_text_scene(factory))
    visible_mask = pair.ground_truth.compute_visible_mask()
    warped_image = tfflow.warp(pair.image2, pair.ground_truth.flow)
    warped_error = compute_mean_error(warped_image[visible_mask], pair.image1[visible_mask])
    assert warped_error < 0.05 * compute_mean_error(pair.image2, pair.image1)


def test_render_previous_flow_uses_grid_of_previous_frame():
    layers = make_square_scene(make_factory(), np.eye(3), left=40, top=32, side=32)
    flow = render_previous_flow(layers, [make_translation(dx=1, dy=0), make_translation(dx=12, dy=-8)], SIZE)
    assert_allclose(flow[10:18, 7:15] - (12, -8), 0, atol=1e-4)
    assert_allclose(flow[:, 16:] - (1, 0), 0, atol=1e-4)


@pytest.mark.parametrize("mode", SceneMode)
def test_generate_scene_is_deterministic(mode):
    expected = generate_scene(3, 1, SIZE, mode=mode)
    actual = generate_scene(3, 1, SIZE, mode=mode)
    np.testing.assert_equal(dataclasses.asdict(actual), dataclasses.asdict(expected))


@pytest.mark.parametrize(("seed", "index"), [(3, 2), (4, 1)])
def test_generate_scene_depends_on_seed_and_index(seed, index):
    assert not np.array_equal(generate_scene(seed, index, SIZE).image1, generate_scene(3, 1, SIZE).image1)


@pytest.mark.parametrize("index", range(6))
def test_generate_scene_supports_minimum_size_in_hard_mode(index):
    pair = generate_scene(0, index, (32, 40), mode=SceneMode.HARD)
    assert pair.image1.shape == (32, 40, 3)
    assert_array_equal(np.isfinite(pair.ground_truth.flow), True)
    assert not np.array_equal(pair.image1, generate_scene(0, index, (32, 40)).image1)


@pytest.mark.parametrize("mode", [SceneMode.VARIED, SceneMode.FOOTAGE, SceneMode.EXTENDED])
def test_generate_scene_gives_finite_flow_and_previous_flow_at_minimum_size(mode):
    for index in range(60):
        pair = generate_scene(0, index, MIN_SIZE, mode=mode)
        assert pair.image1.dtype == np.uint8
        assert pair.image2.dtype == np.uint8
        assert pair.previous_flow.shape == (8, 12, 2)
        assert_array_equal(np.isfinite(pair.ground_truth.flow), True)
        assert_array_equal(np.isfinite(pair.previous_flow), True)


@pytest.mark.parametrize("scene_type", SCENE_TYPES, ids=lambda scene_type: scene_type.name)
def test_generate_scene_generates_every_scene_type(scene_type):
    mode = next(iter(scene_type.mode_probabilities))
    index = next(index for index in range(1000) if get_scene_type(0, index, mode=mode) is scene_type)
    pair = generate_scene(0, index, MIN_SIZE, mode=mode)
    assert pair.image2.shape == (*MIN_SIZE, 3)
    assert pair.image2.std() > 0
    assert_array_equal(np.isfinite(pair.ground_truth.flow), True)


def test_generate_scene_spans_displacement_range_and_changes_appearance_with_displacement():
    displacements = []
    photometric_errors = []
    for index in range(60):
        pair = generate_scene(0, index, (128, 512))
        is_visible = ~pair.ground_truth.occluded
        warped = tfflow.warp(pair.image2, pair.ground_truth.flow)
        displacements.append(np.linalg.norm(pair.ground_truth.flow, axis=-1)[is_visible])
        photometric_errors.append(np.abs(warped - pair.image1.astype(float))[is_visible, 1])
    displacement = np.concatenate(displacements)
    photometric_error = np.concatenate(photometric_errors)
    is_subpixel = (displacement > 0) & (displacement < 1)
    assert is_subpixel.mean() > 0.02
    assert displacement.max() > 150
    assert np.median(photometric_error[displacement > 40]) > 1.5 * np.median(photometric_error[displacement < 5])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, SceneMode.DEFAULT),
        ({"hard": True}, SceneMode.HARD),
        ({"hard": True, "varied": True}, SceneMode.VARIED),
        ({"hard": True, "varied": True, "footage": True}, SceneMode.FOOTAGE),
        ({"footage": True, "extended": True}, SceneMode.EXTENDED),
    ],
)
def test_scene_mode_from_flags_selects_broadest_mode(flags, expected):
    assert SceneMode.from_flags(**flags) is expected


@pytest.mark.parametrize("make_objects", [objects.make_fast_objects, objects.make_sparse_fast_objects])
def test_fast_objects_are_small_and_move_farther_than_their_size(make_objects):
    factory = make_factory(size=(256, 512))
    background = factory.make_plane(np.eye(3), contrast=0.1)
    flow = render_layers(factory, [background, *make_objects(factory, background)]).ground_truth.flow
    displacement = np.linalg.norm(flow, axis=-1)
    is_moving = displacement > 0
    assert 0.02 < is_moving.mean() < 0.4
    assert np.median(displacement[is_moving]) > 50


def test_small_objects_are_thin_and_inherit_background_motion():
    factory = make_factory(seed=3, size=(256, 512))
    background = factory.make_plane(make_translation(dx=200, dy=0), contrast=0.1)
    layers = objects.make_small_objects(factory, background, max_count=60)
    flow = render_layers(factory, [background, *layers]).ground_truth.flow
    relative_displacement = np.linalg.norm(flow - (200, 0), axis=-1)
    assert len(layers) > 10
    assert np.median([compute_half_thickness(layer) for layer in layers]) < 6
    assert 0.002 < (relative_displacement > 0.3).mean() < 0.3
    assert relative_displacement.max() < 100


@pytest.mark.parametrize("seed", range(6))
def test_thin_structures_are_thin_and_move_relative_to_background(seed):
    background, *_, structure = scene_types.compose_thin_structures_scene(make_factory(seed=seed, size=(128, 256)))
    center = np.float32([[structure.center]])
    structure_target = cv2.perspectiveTransform(center, structure.homography)
    background_target = cv2.perspectiveTransform(center, background.homography)
    assert 0 < compute_half_thickness(structure) < 12
    assert 0.5 < np.linalg.norm(structure_target - background_target) < 30


def test_textureless_ground_is_uniform_except_for_markings_and_often_static():
    factories = [make_factory(seed=seed, size=(128, 256)) for seed in range(12)]
    grounds = [scene_types.compose_textureless_ground_scene(factory)[0] for factory in factories]
    deviations = np.array([np.abs(ground.rgb - np.median(ground.rgb, axis=(0, 1))).max(axis=-1) for ground in grounds])
    static_count = sum(np.allclose(ground.homography, np.eye(3)) for ground in grounds)
    assert np.median(deviations) < 0.02
    assert_array_less(2 * np.median(deviations, axis=(1, 2)), deviations.max(axis=(1, 2)))
    assert 4 < static_count < 12


def test_fade_layer_removes_most_but_not_all_texture():
    remaining_fractions = []
    for seed in range(8):
        factory = make_factory(seed=seed)
        layer = factory.make_plane(np.eye(3), contrast=0.1)
        original_gradient = compute_median_gradient(layer)
        fade_layer(factory.rng, layer)
        remaining_fractions.append(compute_median_gradient(layer) / original_gradient)
    assert min(remaining_fractions) > 0.005
    assert np.median(remaining_fractions) < 0.5


def test_add_shadows_moves_shadow_with_object_and_preserves_ground_truth():
    factory = make_factory()
    layers = make_square_scene(factory, make_translation(dx=12, dy=-8), left=40, top=32, side=32)
    layers[0].rgb[:] = 0.5
    unshadowed = render_layers(factory, layers)
    shadowed = render_layers(factory, add_shadows(np.random.default_rng(1), layers))
    assert_array_equal(shadowed.ground_truth.flow, unshadowed.ground_truth.flow)
    assert_array_equal(shadowed.ground_truth.occluded, unshadowed.ground_truth.occluded)
    darkening1 = unshadowed.image1 - shadowed.image1
    darkening2 = unshadowed.image2 - shadowed.image2
    assert darkening1.max() > 0.05
    assert darkening1.min() > -1e-6
    assert_allclose(darkening2[:-8, 12:], darkening1[8:, :-12], atol=0.01)


def test_apply_exposure_change_scales_only_image2():
    image = np.tile(np.uint8([50, 150])[:, None, None], (1, 4, 3))
    pair = camera_effects.apply_exposure_change(np.random.default_rng(3), make_pair(image, image))
    gains = pair.image2 / image
    assert_array_equal(pair.image1, image)
    assert 0.03 < abs(gains.mean() - 1) < 0.3
    assert_allclose(gains[0], gains[1], atol=0.015)


@pytest.mark.parametrize(
    "apply_effect",
    [camera_effects.add_flicker, camera_effects.add_fixed_pattern_noise, camera_effects.apply_local_lighting_change],
)
def test_extended_effects_change_image2_and_preserve_ground_truth(apply_effect):
    pair = generate_scene(0, 0, SIZE, mode=SceneMode.VARIED)
    expected = dataclasses.asdict(pair)  # a deep copy
    actual = apply_effect(np.random.default_rng(0), pair)
    assert actual.image2.dtype == np.uint8
    assert actual.image2.shape == (*SIZE, 3)
    assert compute_mean_error(actual.image2, expected["image2"]) > 0.5
    np.testing.assert_equal(dataclasses.asdict(actual.ground_truth), expected["ground_truth"])
    assert_array_equal(actual.previous_flow, expected["previous_flow"])


def test_add_flicker_adds_bands_that_differ_between_images():
    image = np.full((*SIZE, 3), 128, np.uint8)
    pair = camera_effects.add_flicker(np.random.default_rng(0), make_pair(image, image))
    assert_array_equal(np.ptp(pair.image1, axis=(1, 2)), 0)
    assert np.ptp(pair.image1) > 5
    assert compute_mean_error(pair.image1, pair.image2) > 1


def test_add_fixed_pattern_noise_adds_same_pattern_to_both_images():
    image1 = np.full((*SIZE, 3), 60, np.uint8)
    image1[:, SIZE[1] // 2 :] = 180
    image2 = np.full((*SIZE, 3), 60, np.uint8)
    pair = camera_effects.add_fixed_pattern_noise(np.random.default_rng(0), make_pair(image1, image2))
    assert pair.image2.std() > 0.5
    assert_array_equal(pair.image1[:, :50], pair.image2[:, :50])


def test_apply_local_lighting_change_scales_only_image2_by_smooth_gain():
    image = np.full((*SIZE, 3), 128, np.uint8)
    pair = camera_effects.apply_local_lighting_change(np.random.default_rng(0), make_pair(image, image))
    gain = pair.image2 / 128
    assert_array_equal(pair.image1, image)
    assert np.ptp(gain) > 0.05
    assert np.abs(np.diff(gain, axis=1)).max() < 0.2 * np.ptp(gain)


def test_apply_video_compression_is_deterministic():
    pair = make_pair(*samples.make_shifted_pair(45, 71))
    expected = camera_effects.apply_video_compression(np.random.default_rng(0), pair)
    actual = camera_effects.apply_video_compression(np.random.default_rng(0), pair)
    assert_array_equal(actual.image2, expected.image2)


def test_apply_video_compression_preserves_frame_order_channel_order_and_odd_size():
    image1, image2 = samples.make_shifted_pair(45, 71)
    pair = camera_effects.apply_video_compression(np.random.default_rng(0), make_pair(image1, image2))
    for decoded, original, other_image in ((pair.image1, image1, image2), (pair.image2, image2, image1)):
        error = compute_mean_error(decoded, original)
        assert error > 0
        assert error < 0.6 * compute_mean_error(decoded, other_image)
        assert error < 0.6 * compute_mean_error(decoded, original[..., ::-1])


def test_add_overlay_draws_static_bars_that_occlude_moving_pixels():
    image = np.full((*SIZE, 3), 200, np.uint8)
    pair = camera_effects.add_overlay(np.random.default_rng(2), make_pair(image, image, translation=(5, -3)))
    is_overlay = (pair.image1 != 200).any(axis=-1)
    assert 0.02 < is_overlay.mean() < 0.7
    assert_array_equal(pair.image1, pair.image2)
    assert_array_equal(pair.ground_truth.flow[is_overlay], 0)
    assert_array_equal(pair.ground_truth.flow[~is_overlay] - (5, -3), 0)
    assert_array_equal(pair.ground_truth.occluded[3:, :-5], ~is_overlay[3:, :-5] & is_overlay[:-3, 5:])
