"""The flow that the model estimates for known motions."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from data_prep.synthetic.generator import generate_scene
from data_prep.synthetic.scene_types import SceneMode
from tests.samples import (
    compute_epe,
    is_same_flow,
    make_constant_flow,
    make_shifted_pair,
    make_texture,
    make_translating_frames,
)
from tfflow.evaluation import metrics
from tfflow.inference.estimator import Estimator
from tfflow.models import sizes
from tfflow.models.pyramid.config import PRESETS
from tfflow.models.pyramid.decoder import FlowDecoder
from tfflow.models.pyramid.feature_encoder import FeaturePyramid
from tfflow.models.pyramid.model import PyramidFlowModel
from tfflow.runtime.execution import ExecutionMode

MEASURED_METRICS = {
    "realtime": {"epe": 4.33, "outliers": 25.6},
    "fast": {"epe": 3.00, "outliers": 20.1},
    "balanced": {"epe": 2.75, "outliers": 17.4},
    "accurate": {"epe": 2.59, "outliers": 15.0},
}


@pytest.fixture(scope="module")
def synthetic_pairs():
    modes = [SceneMode.DEFAULT] * 4 + [SceneMode.HARD] * 2
    return [generate_scene(9, index, (256, 512), mode=mode) for index, mode in enumerate(modes)]


def _replace_preset(model, preset, *, mode=ExecutionMode.EAGER):
    return PyramidFlowModel(model.feature_pyramid, model.decoder, PRESETS[preset], mode)


def _estimate_flow(model, *inputs):
    return model([np.float32(array[None]) for array in inputs])["flow"][0].numpy()


def _encode_pair(model, images):
    return [model.encode_image(tf.cast(image[None], tf.float32)) for image in images]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_accuracy_is_within_ten_percent_of_its_measurement(get_estimator, synthetic_pairs, preset):
    estimator = get_estimator(preset)
    scores = [
        metrics.score_pair("", estimator(pair.image1, pair.image2).flow, pair.ground_truth) for pair in synthetic_pairs
    ]
    actual = metrics.compute_generic_metrics(scores)
    for name, expected in MEASURED_METRICS[preset].items():
        assert actual[name] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_recovers_a_translation_and_marks_out_of_bounds_pixels(eager_model, preset):
    outputs = _replace_preset(eager_model, preset)([image[None] for image in make_shifted_pair(70, 130)])
    assert outputs["flow"].shape == (1, 70, 130, 2)
    assert np.median(compute_epe(outputs["flow"])) < 0.1
    np.testing.assert_array_equal(outputs["occlusion"][0, :, -5:], True)
    assert np.mean(outputs["occlusion"][0, 8:, :-12]) < 0.02
    assert np.median(outputs["confidence"]) > 0.9


@pytest.mark.parametrize(
    ("rows", "columns", "motion"),
    [
        ((40, 63), (70, 81), (2, -1)),
        pytest.param(
            (15, 85), (70, 74), (-8, 1), marks=pytest.mark.xfail(reason="the weights miss this rod", strict=True)
        ),
    ],
)
def test_model_recovers_a_small_object_on_a_static_background(eager_model, rows, columns, motion):
    top, bottom = rows
    left, right = columns
    dx, dy = motion
    region = np.s_[top:bottom, left:right]
    object_texture = 128 + make_texture(96, 160, seed=1)[region] // 2
    image1 = make_texture(96, 160) // 2
    image2 = image1.copy()
    image1[region] = object_texture
    image2[top + dy : bottom + dy, left + dx : right + dx] = object_texture
    flow = _estimate_flow(eager_model, image1, image2)
    assert compute_epe(flow[region], motion).mean() < 0.25 * np.hypot(dx, dy)
    assert np.median(compute_epe(flow, (0, 0))) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_model_keeps_a_textureless_background_static_around_a_moving_object(eager_model, seed):
    images = np.full((2, 160, 256, 3), 70.0)
    for y, x in ((12, 20), (140, 36), (18, 225), (135, 230)):
        images[:, y : y + 3, x : x + 6] = 200
    object_texture = 100 + make_texture(80, 60, seed=seed) // 2
    images[0, 50:130, 100:160] = object_texture
    images[1, 36:116, 105:165] = object_texture
    block_noise = np.random.default_rng(seed).normal(0, 1, (2, 10, 16, 1))  # Imitates the artifacts of a video codec.
    images += block_noise.repeat(16, axis=1).repeat(16, axis=2)
    flow = _estimate_flow(eager_model, *images)
    assert np.median(compute_epe(flow[50:130, 100:160], (5, -14))) < 0.5
    flow[50:130, 100:160] = 0
    assert (compute_epe(flow, (0, 0)) > 3).mean() < 0.1


def test_model_gives_zero_flow_for_identical_images_with_random_weights():
    model = PyramidFlowModel(FeaturePyramid(seed=1), FlowDecoder(seed=1), PRESETS["fast"], ExecutionMode.EAGER)
    rng = np.random.default_rng(0)
    head_variables = [variable for variable in model.decoder.weights if "_head/" in variable.path]
    assert head_variables
    for variable in head_variables:
        variable.assign(rng.normal(0, 0.05, variable.shape))
    image = make_texture(50, 90)
    image[:20, 30:] = 200
    assert np.abs(_estimate_flow(model, image, image)).max() < 0.05
    assert np.abs(_estimate_flow(model, image, np.roll(image, 1, axis=1))).mean() > 0.05


def test_initial_flow_disambiguates_a_periodic_pattern(eager_model):
    image1 = np.tile(make_texture(64, 32), (1, 6, 1))
    image2 = np.roll(image1, 2, axis=1)
    initial_flow = make_constant_flow((33, 0), 64, 192)
    assert np.median(compute_epe(_estimate_flow(eager_model, image1, image2), (2, 0))) < 0.3
    assert np.median(compute_epe(_estimate_flow(eager_model, image1, image2, initial_flow), (34, 0))) < 0.3


def test_initial_flow_is_ignored_if_it_is_wrong(eager_model):
    flow = _estimate_flow(eager_model, *make_shifted_pair(64, 192), make_constant_flow((33, 0), 64, 192))
    assert np.median(compute_epe(flow)) < 0.3


def test_warm_start_recovers_from_a_motion_reversal(eager_model):
    frames = make_translating_frames(3)
    estimator = Estimator(eager_model)
    _, continued, reversed_motion = estimator.stream([*frames, frames[1]])
    assert np.median(compute_epe(continued.flow)) < 0.1
    assert np.median(compute_epe(-reversed_motion.flow)) < 0.3
    assert not np.array_equal(continued.flow, estimator(*frames[1:]).flow)


def test_warm_start_equals_a_separate_call_if_it_is_invalid(eager_model):
    encoded1, encoded2 = _encode_pair(eager_model, make_shifted_pair(64, 96, shift=(3, -1)))
    matches = eager_model.match_features(encoded1, encoded2)
    previous_flow = tf.constant(make_constant_flow((-30, 14), 64, 96)[None])
    actual = eager_model.estimate_with_warm_start(encoded1, encoded2, lambda: matches, previous_flow)
    np.testing.assert_array_equal(actual.flow, eager_model.estimate_flow(encoded1, encoded2, matches).flow)


def test_warm_start_gives_zero_flow_for_a_repeated_frame(eager_model):
    encoded = eager_model.encode_image(tf.constant(make_texture(64, 96)[None]))
    previous_flow = tf.constant(make_constant_flow((3, -1), 64, 96)[None])
    output = eager_model.estimate_with_warm_start(encoded, encoded, None, previous_flow)
    np.testing.assert_allclose(output.flow, 0, atol=1e-3)


@pytest.mark.parametrize(("previous_motion", "expected_call_count"), [((3, -1), 0), ((-30, 14), 1)])
def test_warm_start_matches_globally_only_if_it_is_invalid(eager_model, previous_motion, expected_call_count):
    encoded1, encoded2 = _encode_pair(eager_model, make_shifted_pair(96, 160, shift=(3, -1)))
    match_fn = mock.Mock(side_effect=lambda: eager_model.match_features(encoded1, encoded2))
    previous_flow = tf.constant(make_constant_flow(previous_motion, 96, 160)[None])
    flow = eager_model.estimate_with_warm_start(encoded1, encoded2, match_fn, previous_flow).flow
    assert match_fn.call_count == expected_call_count
    assert np.median(compute_epe(flow, (3, -1))) < 0.1


@pytest.mark.parametrize(("shift", "expected_update_counts"), [((0, 0), [1, 1]), ((3, -1), [2, 1])])
def test_warm_start_skips_an_update_for_a_static_camera_and_finds_new_motion(
    eager_model, shift, expected_update_counts
):
    image1, image2 = make_shifted_pair(160, 288, shift=shift)
    object_texture = make_texture(30, 30, seed=1)
    image1[30:60, 40:70] = object_texture
    image2[36:66, 52:82] = object_texture
    encoded1, encoded2 = _encode_pair(eager_model, (image1, image2))
    previous_flow = tf.constant(make_constant_flow(shift, 160, 288)[None])
    with mock.patch.object(eager_model, "_run_stage", wraps=eager_model._run_stage) as run_stage:
        flow = eager_model.estimate_with_warm_start(encoded1, encoded2, None, previous_flow).flow[0]
    assert [len(call.args[0].updates) for call in run_stage.call_args_list] == expected_update_counts
    assert np.median(compute_epe(flow[30:60, 40:70], (12, 6))) < 1
    assert np.median(compute_epe(flow, shift)) < 0.1


def test_model_is_stable_under_rounding_noise(eager_model):
    pair = generate_scene(9, 0, (128, 256), mode=SceneMode.VARIED)
    noisy_image1 = pair.image1 + np.random.default_rng(0).normal(0, 2e-4, pair.image1.shape)
    expected = _estimate_flow(eager_model, pair.image1, pair.image2)
    assert is_same_flow(_estimate_flow(eager_model, noisy_image1, pair.image2), expected)


def test_graph_mode_matches_eager_mode_for_any_batch_and_size(eager_model):
    graph_model = _replace_preset(eager_model, "fast", mode=ExecutionMode.GRAPH)
    reference_model = _replace_preset(eager_model, "fast")
    for size in ((45, 100), (8, 8)):
        pairs = [make_shifted_pair(*size, shift=shift, seed=seed) for seed, shift in enumerate([(7, -3), (-1, 2)])]
        flows = graph_model([np.float32(images) for images in zip(*pairs, strict=True)])["flow"]
        for flow, pair in zip(flows, pairs, strict=True):
            assert is_same_flow(flow, _estimate_flow(reference_model, *pair))


def test_model_returns_input_pixels_when_levels_are_downscaled(eager_model, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_PIXELS_BY_STRIDE", {16: 96 * 160, 8: 160 * 288, 4: 160 * 288, 2: 10**6})
    flow = _estimate_flow(eager_model, *make_shifted_pair(200, 330, shift=(80, -21)))
    assert np.median(compute_epe(flow, (80, -21))) < 0.2


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_model_passes_gradients_to_the_images_and_every_weight(eager_model, is_pretrained):
    model = eager_model
    if not is_pretrained:
        model = PyramidFlowModel(FeaturePyramid(), FlowDecoder(), PRESETS["balanced"], ExecutionMode.EAGER)
    images = [tf.constant(image[None], tf.float32) for image in make_shifted_pair(32, 64, shift=(3, -1))]
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = model(images)
        loss = tf.reduce_mean(tf.square(outputs["flow"])) + tf.reduce_mean(outputs["confidence"])
    for gradient in tape.gradient(loss, [*images, *model.trainable_weights]):
        assert 0 < np.abs(tf.convert_to_tensor(gradient)).max() < np.inf
