import numpy as np
import pytest

from tests import samples
from tests.training.records import generate_samples, serialize_translation
from tfflow.ops.sampling import sample_points_unbatched
from tfflow.training.config import TrainConfig
from tfflow.training.samples import stack_samples

SHIFT = (9, -2)


def correlate_anchor_and_match_colors(sample):
    anchor_colors = np.ravel(sample_points_unbatched(sample.image1, sample.anchor_coords))
    match_colors = np.ravel(sample_points_unbatched(sample.image2, sample.match_coords))
    return np.corrcoef(anchor_colors, match_colors)[0, 1]


@pytest.fixture(scope="module")
def joint_samples():
    """Samples of a pair whose previous flow is half of its own."""
    record = serialize_translation(SHIFT, previous_shift=np.divide(SHIFT, 2))
    return list(generate_samples(record, TrainConfig(stage="joint", anchor_count=4), count=60, simulate_padding=True))


def compute_relative_initial_flow(sample):
    """Computes the initial flow [h, w, 2] as a multiple of the sample's constant true flow."""
    return (stack_samples([sample]).to_example().initial_flow[0] / sample.flow[0, 0]).numpy()


def is_constant(values):
    return np.ptp(values) < 1e-4


@pytest.mark.parametrize("shift", [(7, -3), (-300, 11), (90, 50)])
def test_make_sample_preserves_matches_under_crops_and_flips(shift):
    record = serialize_translation(shift, height=130, width=500, triplet_count=500)
    config = TrainConfig(crop_height=64, crop_width=128, anchor_count=50)
    horizontal_signs = set()
    for sample in generate_samples(record, config, count=12):
        assert sample.image1.shape == (64, 128, 3)
        assert correlate_anchor_and_match_colors(sample) > 0.999
        anchor_flow = sample_points_unbatched(sample.flow, sample.anchor_coords)
        np.testing.assert_allclose(sample.anchor_coords + anchor_flow, sample.match_coords)
        motion = sample.match_coords - sample.zero_motion_coords
        np.testing.assert_allclose(np.abs(motion), np.broadcast_to(np.abs(shift), (50, 2)))
        if abs(shift[0]) < config.crop_width:
            coords = sample.zero_motion_coords.numpy()
            assert ((coords >= 0) & (coords < (128, 64))).all(axis=-1).any()
        horizontal_signs.add(np.sign(motion[0, 0]))
    assert horizontal_signs == {-1, 1}


def test_initial_flow_is_zero_previous_true_or_wrong(joint_samples):
    relative_flows = [compute_relative_initial_flow(sample) for sample in joint_samples]
    # Only a previous flow has noise, and so is not constant.
    factors = [round(float(flow[0, 0, 0]), 3) for flow in relative_flows if is_constant(flow)]
    previous_flow_count = len(relative_flows) - len(factors)
    assert factors.count(0) > previous_flow_count > factors.count(1) > 0
    assert set(factors) - {0, 1}


def test_previous_flow_has_heavy_tailed_noise(joint_samples):
    errors = []
    for sample in joint_samples:
        relative_flow = compute_relative_initial_flow(sample)
        if not is_constant(relative_flow):
            errors.append(np.linalg.norm((relative_flow - 0.5) * sample.flow[0, 0].numpy(), axis=-1))
    assert 0.05 < np.median(errors) < 1
    assert np.max(errors) > 3


def test_coarsest_level_is_skipped_only_for_some_valid_warm_starts(joint_samples):
    previous_flow_count = sum(not is_constant(compute_relative_initial_flow(sample)) for sample in joint_samples)
    skipping_samples = [sample for sample in joint_samples if sample.update_fraction == 0]
    assert 2 < len(skipping_samples) < previous_flow_count
    assert min(np.median(compute_relative_initial_flow(sample)) for sample in skipping_samples) > 0.2


def test_simulated_padding_repeats_last_row_and_sets_unpadded_fraction(joint_samples):
    padded_count = 0
    for sample in joint_samples:
        height = int(np.sum(sample.valid[:, 0]))
        width = int(np.sum(sample.valid[0]))
        np.testing.assert_allclose(sample.unpadded_fraction, (width / 96, height / 64), rtol=1e-6)
        if height < 64:
            padded_count += 1
            padding = sample.image2[height:]
            np.testing.assert_array_equal(padding, np.broadcast_to(sample.image2[height - 1], padding.shape))
    assert 5 < padded_count < 30


def test_initial_flow_includes_crop_offset():
    record = serialize_translation((90, 0), width=300, previous_shift=(90, 0))
    config = TrainConfig(stage="joint", anchor_count=4, crop_width=96, skip_coarsest_probability=1.0)
    offset_samples = [
        sample
        for sample in generate_samples(record, config, count=24)
        if sample.update_fraction == 0 and abs(sample.flow[0, 0, 0]) < 70
    ]
    assert offset_samples
    for sample in offset_samples:
        assert np.median(np.linalg.norm(sample.initial_flow - sample.flow, axis=-1)) < 5


def test_rotations_cover_eight_orientations_and_preserve_ground_truth():
    config = TrainConfig(anchor_count=20, use_rotations=True)
    flow_vectors = set()
    for sample in generate_samples(serialize_translation(SHIFT), config, count=40):
        assert correlate_anchor_and_match_colors(sample) > 0.999
        assert sample.valid.shape == sample.image1.shape[:2]
        anchor_flow = sample_points_unbatched(sample.flow, sample.anchor_coords)
        np.testing.assert_allclose(sample.zero_motion_coords + anchor_flow, sample.match_coords)
        flow_vectors.add(tuple(sample.flow.numpy()[0, 0]))
    assert len(flow_vectors) == 8


def test_color_mixing_permutes_channels_or_converts_to_grayscale():
    image1, _ = samples.make_shifted_pair(shift=SHIFT)
    source_channels = np.float32([*image1.transpose(2, 0, 1), image1.mean(axis=-1)])  # red, green, blue and gray
    grayscale_order = (3, 3, 3)
    channel_orders = set()
    for sample in generate_samples(serialize_translation(SHIFT), TrainConfig(anchor_count=4), count=20):
        x_step, y_step = np.sign(sample.flow[0, 0].numpy() * SHIFT).astype(int)
        unflipped_channels = sample.image1.numpy()[::y_step, ::x_step].transpose(2, 0, 1)
        correlations = np.corrcoef(unflipped_channels.reshape(3, -1), source_channels.reshape(4, -1))[:3, 3:]
        assert correlations.max(axis=1).min() > 0.99999
        channel_orders.add(tuple(correlations.argmax(axis=1)))
    assert grayscale_order in channel_orders
    assert len(channel_orders) > 3
    assert all(len(set(order)) == 3 for order in channel_orders - {grayscale_order})
