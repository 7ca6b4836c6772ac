import itertools
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfflow
from data_prep.synthetic.generator import generate_scene
from tests import samples
from tfflow.inference.estimator import Estimator, load_estimator, make_estimate_fn
from tfflow.io import frames as frames_io
from tfflow.models import registry
from tfflow.runtime.execution import ExecutionMode

RESULT_FIELDS = ("flow", "confidence", "occlusion", "backward", "cut")


def make_moving_square(shift, *, size, side, top, left):
    """Makes two frames in which a textured square moves by `shift` (dx, dy) over a static background."""
    frames = []
    for dx, dy in ((0, 0), shift):
        frame = samples.make_texture(*size)
        frame[top + dy : top + dy + side, left + dx : left + dx + side] = samples.make_texture(side, side, seed=1)
        frames.append(frame)
    return frames


def make_radar_frames(*, fill_value):
    """Makes two frames of a moving field, with `fill_value` outside a static disc. Returns them and the disc's mask."""
    y, x = np.indices((96, 160))
    disc_mask = np.hypot(y - 48, x - 70) < 45
    frames = [np.where(disc_mask, frame[..., 0] / 4, fill_value) for frame in samples.make_shifted_pair(96, 160)]
    return frames, disc_mask


@pytest.fixture
def encoded_batch_sizes(estimator, monkeypatch):
    """The batch size of each call of the estimator's image encoder."""
    batch_sizes = []
    encode_image = estimator._matcher.encode_image

    def record_batch_size(image):
        batch_sizes.append(len(image))
        return encode_image(image)

    monkeypatch.setattr(estimator._matcher, "encode_image", record_batch_size)
    return batch_sizes


def test_estimator_follows_flow_convention_of_warp(estimator):
    image1, image2 = samples.make_shifted_pair(96, 160, shift=(7, -3))
    flow = estimator(image1, image2).flow
    epe = samples.compute_epe(flow, (7, -3))
    assert flow.dtype == np.float32
    assert epe.mean() < 0.1
    assert epe.max() < 1
    assert np.abs(tfflow.warp(image2, flow) - image1.astype(int))[4:, :-8].mean() < 1.5


@pytest.mark.parametrize("size", [(37, 53), (131, 67)])
def test_estimator_returns_flow_at_input_size(estimator, size):
    flow = estimator(*samples.make_shifted_pair(*size)).flow
    assert flow.shape == (*size, 2)
    assert np.median(samples.compute_epe(flow)) < 0.2


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (9, 200), (64, 96)])
def test_estimator_returns_finite_flow_for_constant_and_unrelated_frames(estimator, size):
    constant_frames = (np.zeros(size), np.ones(size))
    unrelated_frames = (samples.make_texture(*size), samples.make_texture(*size, seed=1))
    for frames in (constant_frames, unrelated_frames):
        result = estimator(*frames)
        assert result.flow.shape == (*size, 2)
        assert np.isfinite([result.flow, result.backward]).all()
        assert result.confidence.min() >= 0
        assert result.confidence.max() <= 1


def test_estimator_returns_zero_flow_for_identical_frames(estimator):
    frame = samples.make_texture(100, 230)
    frame[:45] = 255
    frame[70:, 100:] = 0
    flow = estimator(frame, frame).flow
    np.testing.assert_array_less(np.abs(flow), 0.05)
    assert tfflow.colorize(flow).min() > 245


def test_estimator_is_invariant_to_dtype_range_and_alpha(estimator):
    frames = [frame[..., 0] for frame in samples.make_shifted_pair()]
    expected = estimator(*frames).flow
    for convert_frame in (
        lambda gray: gray / 255,
        lambda gray: gray.astype(np.float32)[..., None],
        lambda gray: gray.astype(np.uint16) + 1000,
        lambda gray: np.dstack([gray, gray, gray, gray[::-1]]),
    ):
        flow = estimator(*map(convert_frame, frames)).flow
        assert np.percentile(samples.compute_epe(flow, expected), 99.5) < 0.05


def test_estimator_is_deterministic(estimator):
    pair = generate_scene(5, 0, (96, 160))
    np.testing.assert_array_equal(estimator(pair.image1, pair.image2).flow, estimator(pair.image1, pair.image2).flow)


@pytest.mark.parametrize(("side", "shift"), [(80, (150, -9)), (40, (150, -9)), (40, (121, 89))])
def test_estimator_finds_large_object_displacement(estimator, side, shift):
    flow = estimator(*make_moving_square(shift, size=(192, 352), side=side, top=44, left=50)).flow
    assert np.median(samples.compute_epe(flow[44 : 44 + side, 50 : 50 + side], shift)) < 1
    assert np.median(samples.compute_epe(flow, (0, 0))) < 0.1


def test_result_occlusion_marks_background_covered_by_object(estimator):
    occlusion = estimator(*make_moving_square((16, 0), size=(128, 288), side=56, top=36, left=100)).occlusion
    assert occlusion.dtype == bool
    assert occlusion[40:88, 158:170].mean() > 0.6
    assert occlusion.mean() < 0.06


def test_result_confidence_is_higher_where_error_is_lower(estimator):
    epe_ratios = []
    for index in range(4):
        pair = generate_scene(5, index, (128, 192))
        result = estimator(pair.image1, pair.image2)
        epe = samples.compute_epe(result.flow, pair.ground_truth.flow)
        is_confident = result.confidence > np.median(result.confidence)
        epe_ratios.append(epe[is_confident].mean() / epe[~is_confident].mean())
    assert max(epe_ratios) < 1
    assert np.mean(epe_ratios) < 0.5


def test_result_backward_matches_swapped_pair_after_inputs_are_overwritten(estimator):
    image1, image2 = samples.make_shifted_pair()
    immediate_backward = estimator(image1, image2).backward
    deferred_result = estimator(image1, image2)
    swapped_flow = estimator(image2, image1).flow
    image1[:] = 0
    image2[:] = 0
    np.testing.assert_array_equal(deferred_result.backward, immediate_backward)
    assert np.percentile(samples.compute_epe(immediate_backward, swapped_flow), 95) < 0.05
    assert np.median(samples.compute_epe(-immediate_backward)) < 0.1


def test_result_pickle_contains_every_field(estimator):
    result = estimator(*samples.make_shifted_pair())
    restored = pickle.loads(pickle.dumps(result))
    for field in RESULT_FIELDS:
        np.testing.assert_array_equal(getattr(restored, field), getattr(result, field))


def test_result_pickle_of_release_0_4_0_loads():
    # The output of 0.4.0 at protocol 0, with small integers in place of the arrays.
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(ctfflow.api.results\nResult\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n(dp5\n"
        b"Vflow\np6\nI1\nsVconfidence\np7\nI2\nsVocclusion\np8\nI3\nsVbackward\np9\nI4\nsVcut\np10\nI01\nsb."
    )
    result = pickle.loads(stored)
    assert isinstance(result, tfflow.Result)
    assert [getattr(result, field) for field in RESULT_FIELDS] == [1, 2, 3, 4, True]


def test_stream_encodes_each_frame_once_without_losing_accuracy(estimator, encoded_batch_sizes):
    frames = samples.make_translating_frames(4)
    streamed_flows = np.array([result.flow for result in estimator.stream(iter(frames))])
    assert encoded_batch_sizes == [1] * 4
    separate_flows = np.array([estimator(*pair).flow for pair in itertools.pairwise(frames)])
    np.testing.assert_array_equal(streamed_flows[0], separate_flows[0])
    assert samples.compute_epe(streamed_flows).mean() < samples.compute_epe(separate_flows).mean() + 0.005


def test_stream_releases_processed_frames(estimator, monkeypatch):
    live_frames = weakref.WeakSet()
    load_frame = frames_io.to_frame

    def track_frame(*args, **kwargs):
        frame = load_frame(*args, **kwargs)
        live_frames.add(frame)
        return frame

    monkeypatch.setattr(frames_io, "to_frame", track_frame)
    live_counts = [
        len(live_frames) for _ in estimator.stream(samples.make_translating_frames(12, 32, 32, shift=(1, 0)))
    ]
    assert max(live_counts) in (2, 3)


def test_batch_groups_pairs_by_size_and_preserves_order(estimator, encoded_batch_sizes):
    pairs = [
        samples.make_shifted_pair(),
        samples.make_shifted_pair(40, 70, shift=(-2, 5)),
        samples.make_shifted_pair(shift=(1, 4), seed=1),
        [frame / 255 for frame in samples.make_shifted_pair(seed=2)],
    ]
    results = estimator.batch(*zip(*pairs, strict=True))
    assert sorted(encoded_batch_sizes) == [1, 1, 3, 3]
    for result, pair in zip(results, pairs, strict=True):
        expected = estimator(*pair)
        assert samples.is_same_flow(result.flow, expected.flow)
        assert samples.is_same_flow(result.backward, expected.backward)


def test_batch_accepts_empty_lists(estimator):
    assert estimator.batch([], []) == []


def test_estimator_is_thread_safe(estimator):
    shifts = [(dx, -2) for dx in range(6)]
    pairs = [samples.make_shifted_pair(shift=shift, seed=seed) for seed, shift in enumerate(shifts)]
    with ThreadPoolExecutor(3) as executor:
        flows = list(executor.map(lambda pair: estimator(*pair).flow, pairs))
    np.testing.assert_array_equal(np.median(flows, (1, 2)).round(), shifts)


@pytest.mark.parametrize(
    ("dtype", "sentinel"),
    [("f4", 1e20), ("f4", 9.97e36), ("f4", -3.4e38), ("f8", -1e308), ("i4", -(2**31)), ("u2", 65535)],
)
def test_estimator_tolerates_single_sentinel_pixel(estimator, dtype, sentinel):
    frames = [frame[..., 0].astype(dtype) for frame in samples.make_shifted_pair()]
    for frame in frames:
        frame[20, 30] = sentinel
    epe = samples.compute_epe(estimator(*frames).flow)
    assert np.median(epe) < 0.1
    assert (epe < 1).mean() > 0.95


@pytest.mark.parametrize(("offset", "scale"), [(1e12, 1.0), (101325, 1e-4), (0, 1e-200), (0, 1e200), (0, 1e-25)])
def test_estimator_handles_values_beyond_float32_precision(estimator, offset, scale):
    frames = [offset + scale * frame for frame in samples.make_shifted_pair()]
    assert np.median(samples.compute_epe(estimator(*frames).flow)) < 0.1


def test_estimator_ignores_masked_pixels(estimator):
    frames, disc_mask = make_radar_frames(fill_value=-9999)
    expected = estimator(*(np.ma.masked_equal(frame, -9999) for frame in frames))
    epe = samples.compute_epe(expected.flow)[disc_mask]
    assert np.median(epe) < 0.1
    assert (epe < 1).mean() > 0.9
    np.testing.assert_array_equal(expected.confidence[~disc_mask], 0)
    assert expected.confidence[disc_mask].mean() > 0.7

    for fill_value in (np.nan, 1e300, samples.make_texture(96, 160, seed=5)[..., 0]):
        frames, _ = make_radar_frames(fill_value=fill_value)
        for result in (
            estimator(*frames, mask=disc_mask),
            *estimator.stream(frames, disc_mask),
            *estimator.batch(frames[:1], frames[1:], disc_mask),
        ):
            np.testing.assert_array_equal(result.flow, expected.flow)
            np.testing.assert_array_equal(result.confidence, expected.confidence)


def test_estimator_tolerates_unmasked_fill_value(estimator):
    frames, disc_mask = make_radar_frames(fill_value=-9999)
    assert np.median(samples.compute_epe(estimator(*frames).flow)[disc_mask]) < 0.3


def test_estimator_returns_zeros_for_fully_masked_frames(estimator):
    result = estimator(*samples.make_shifted_pair(), mask=np.zeros((64, 96), bool))
    np.testing.assert_array_less(np.abs(result.flow), 1e-6)
    np.testing.assert_array_equal(result.confidence, 0)


def test_estimator_rejects_mask_of_other_size(estimator):
    with pytest.raises(tfflow.InputError, match="the mask is 64x96"):
        estimator(*samples.make_shifted_pair(), mask=np.ones((96, 64), bool))


def get_tensorflow_settings():
    return (
        tf.config.optimizer.get_experimental_options(),
        tf.config.functions_run_eagerly(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
    )


def test_make_estimate_fn_preserves_global_tensorflow_settings(monkeypatch):
    monkeypatch.delattr(tf.config.optimizer, "set_experimental_options")
    monkeypatch.delattr(tf.config, "run_functions_eagerly")
    expected = get_tensorflow_settings()
    estimate_fn = make_estimate_fn(None, "fast", pair_count=1)
    estimate_fn(*frames_io.to_frame_pair(*samples.make_shifted_pair(32, 32)))
    assert get_tensorflow_settings() == expected


@pytest.fixture
def loaded_modes(monkeypatch):
    """The execution mode of each loaded estimator. The estimators are fakes that return their mode."""
    modes = []

    def load_fake_estimator(model, preset, mode):
        modes.append(mode)
        return types.SimpleNamespace(estimate_frames=lambda *_: mode)

    monkeypatch.setattr("tfflow.inference.estimator.load_estimator", load_fake_estimator)
    return modes


@pytest.mark.parametrize(
    ("pair_count", "size", "expected_modes"),
    [
        (1, (2160, 3840), [ExecutionMode.EAGER, ExecutionMode.RECORDED]),
        (2, (234, 416), [ExecutionMode.EAGER] * 3 + [ExecutionMode.RECORDED] * 2),  # a header understates the length
        (8, (1080, 1920), [ExecutionMode.RECORDED]),
        (40, (234, 416), [ExecutionMode.RECORDED]),
        (1000, (1080, 1920), [ExecutionMode.RECORDED]),
    ],
)
def test_make_estimate_fn_traces_long_jobs_without_xla_on_cpu(
    monkeypatch, loaded_modes, pair_count, size, expected_modes
):
    monkeypatch.setattr("tfflow.runtime.execution.has_gpu", lambda: False)
    estimate_fn = make_estimate_fn(None, "balanced", pair_count=pair_count, sequence_pair_count=pair_count)
    frame = frames_io.to_frame(np.zeros(size, np.uint8), "frame")
    assert [estimate_fn(frame, frame) for _ in expected_modes] == expected_modes
    assert loaded_modes == list(dict.fromkeys(expected_modes))


@pytest.mark.parametrize(("sequence_pair_count", "expects_xla"), [(900, True), (100, False)])
@pytest.mark.parametrize("pair_count", [1, 100])
def test_make_estimate_fn_selects_xla_on_gpu_by_sequence_length(
    monkeypatch, loaded_modes, sequence_pair_count, pair_count, expects_xla
):
    monkeypatch.setattr("tfflow.runtime.execution.has_gpu", lambda: True)
    estimate_fn = make_estimate_fn(None, "balanced", pair_count=pair_count, sequence_pair_count=sequence_pair_count)
    frame = frames_io.to_frame(np.zeros((1080, 1920), np.uint8), "frame")
    assert estimate_fn(frame, frame).uses_xla == expects_xla


def test_stream_is_identical_in_eager_and_graph_modes(get_estimator):
    frames = samples.make_translating_frames(3)
    eager_results = load_estimator(None, "fast", ExecutionMode.EAGER).stream(frames)
    graph_results = get_estimator("fast").stream(frames)
    for eager_result, graph_result in zip(eager_results, graph_results, strict=True):
        np.testing.assert_array_equal(eager_result.flow, graph_result.flow)


def test_recorded_stream_equals_traced_stream_and_builds_no_graph_after_its_first_pair(get_estimator, monkeypatch):
    moving_frames = samples.make_translating_frames(3, 64, 96, shift=(3, -1))
    # A moving camera, a static one, and a jump that invalidates the warm start.
    frames = [*moving_frames, moving_frames[-1], samples.make_texture(64, 96, seed=5)]
    results = Estimator(registry.load_flow_model(None, preset="fast", mode=ExecutionMode.RECORDED)).stream(frames)
    _, *expected_results = get_estimator("fast").stream(frames)
    next(results)
    monkeypatch.delattr("tfflow.runtime.recording._record_call")
    monkeypatch.delattr("tfflow.runtime.tracing._trace_signature")
    for actual, expected in zip(results, expected_results, strict=True):
        assert samples.is_same_flow(actual.flow, expected.flow)


@pytest.mark.parametrize(("kwargs", "message"), [({"preset": "best"}, "balanced"), ({"model": "nowhere"}, "nowhere")])
def test_load_rejects_unknown_preset_and_missing_model(kwargs, message):
    with pytest.raises(tfflow.InputError, match=message):
        tfflow.load(**kwargs)
