import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tfflow.training.config import TrainConfig
from tfflow.training.negative_sampling import (
    HardeningSchedule,
    ScheduleState,
    compute_anchor_mask,
    constrain_negatives,
    sample_negative_noise,
    sample_negatives,
    sample_rescaled_log_normal,
)
from tfflow.training.samples import NegativeNoise, TrainingSample
from tfflow.training.strategies import SamplingContext, compute_interleaved_centers

CONFIG = TrainConfig(anchor_count=500)


def make_bucket_of_one_triplet(*, anchor, match):
    """Returns a bucket with only the fields that negative sampling reads. Its stored negative is 3 px from `match`."""
    triplet = tf.constant([[anchor, match, np.add(match, (3, 0))]], tf.float32)
    triplets = tf.tile(triplet[None], (1, CONFIG.anchor_count, 1, 1))
    noise = sample_negative_noise(tf.constant([0, 1], tf.int64), CONFIG)
    empty_sample = TrainingSample(**dict.fromkeys(TrainingSample._fields))
    return empty_sample._replace(
        negative_noise=NegativeNoise(*(values[None] for values in noise)),
        image2=tf.zeros((1, 200, 400, 3)),
        triplets=triplets,
        zero_motion_coords=triplets[:, :, 0],
    )


def measure_negative_distances(strategy, *, anchor=(140, 0), match=(300, 120), hardening=0.0, progress=0.0):
    """Returns the distances [N, K] from the negatives to the match, in px."""
    config = dataclasses.replace(CONFIG, strategy=strategy)
    bucket = make_bucket_of_one_triplet(anchor=anchor, match=match)
    negatives = sample_negatives(bucket, config, ScheduleState(progress=progress, hardening=hardening), stride=2)
    return np.linalg.norm(negatives[0] - match, axis=-1)


def measure_median_distance(strategy, *, displacement, progress=0.0):
    anchor = (200 - displacement, 100)
    return np.median(measure_negative_distances(strategy, anchor=anchor, match=(200, 100), progress=progress))


@pytest.mark.parametrize(
    ("hardening", "expected"), [(0.0, [(10, 20), (30, 35), (82, 74)]), (0.25, [(30, 35), (50, 50), (90, 80)])]
)
def test_interleaved_centers_match_formula(hardening, expected):
    context = SamplingContext(
        anchor_coords=tf.constant([[[10.0, 20]]]),
        match_coords=tf.constant([[[90.0, 80]]]),
        log_normal=tf.constant([[[0], [0.25], [0.9]]]),
        directions=None,
        far_distance=60,
        progress=0.0,
        hardening=hardening,
    )
    np.testing.assert_allclose(compute_interleaved_centers(context)[0], expected, atol=1e-4)


def test_rescaled_log_normal_has_expected_range_and_percentiles():
    values = sample_rescaled_log_normal(tf.constant([0, 0]), count=256 * 400, group_size=256).numpy()
    assert values.min() == 0
    assert values.max() == 1
    np.testing.assert_allclose(np.percentile(values, [50, 90]), [0.055, 0.22], rtol=0.1)


def test_negative_noise_is_rescaled_over_all_samples_of_a_step():
    config = TrainConfig(pairs_per_step=3, anchor_count=10, negative_count=1, rescale_group_size=30)
    sample_values = [sample_negative_noise(tf.constant([0, index], tf.int64), config).log_normal for index in range(6)]
    step_values = np.reshape(sample_values, (2, 30))
    np.testing.assert_array_equal((step_values == 0).sum(axis=1), [1, 1])
    np.testing.assert_array_equal((step_values == 1).sum(axis=1), [1, 1])
    assert (step_values[0] != step_values[1]).any()


def test_negatives_at_stride_1_never_round_to_the_match():
    bucket = make_bucket_of_one_triplet(anchor=(300, 120), match=(300.49, 120.49))
    negatives = sample_negatives(bucket, CONFIG, ScheduleState(progress=0.0, hardening=0.0), stride=1)
    assert (np.rint(negatives) != (300, 120)).any(axis=-1).all()


def test_baseline_negatives_stay_near_the_match():
    distances = measure_negative_distances("baseline")
    assert distances.min() >= 1.499
    assert distances.max() <= 8.001
    assert distances[:, 0] == pytest.approx(3)


def test_interleaved_negative_distance_grows_with_displacement():
    assert 150 < np.median(measure_negative_distances("interleaving")) < 200
    assert np.median(measure_negative_distances("interleaving", anchor=(298, 120))) < 8


def test_hardening_moves_negatives_toward_the_match():
    shifts = measure_negative_distances("spci") - measure_negative_distances("spci", hardening=0.3)
    assert np.median(shifts) == pytest.approx(0.3 * 200, abs=2)


def test_far_negatives_are_independent_of_displacement():
    distance = measure_median_distance("far", displacement=2)
    assert measure_median_distance("far", displacement=150) == distance
    assert 40 < distance < 60


def test_anti_interleaved_negative_distance_shrinks_with_displacement():
    assert measure_median_distance("anti_interleaving", displacement=2) > 40
    assert 20 < measure_median_distance("anti_interleaving", displacement=30) < 40
    assert measure_median_distance("anti_interleaving", displacement=150) < 8


@pytest.mark.parametrize(("progress", "expected"), [(0, 60), (0.5, 30), (1, 4)])
def test_curriculum_negative_distance_shrinks_with_progress(progress, expected):
    assert measure_median_distance("curriculum", displacement=2, progress=progress) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("strategy", ["neg_mining", "self_paced", "curriculum_displacement"])
def test_anchor_selection_strategy_keeps_negatives_near_the_match(strategy):
    assert measure_median_distance(strategy, displacement=150) < 8


@pytest.mark.parametrize("seed", range(3))
def test_constrain_negatives_enforces_image_bounds_and_min_distance(seed):
    rng = np.random.default_rng(seed)
    matches = np.clip(rng.uniform(-20, 70, (400, 2)), 0, (63, 31)).astype(np.float32)
    offset_scales = np.array([0, 1e-4, 1, 5, 30, 300])[:, None]
    negatives = (matches[:, None] + rng.normal(size=(400, 6, 2)) * offset_scales).astype(np.float32)
    constrained = constrain_negatives(
        negatives, tf.constant(matches), tf.constant([64.0, 32]), min_distance=6.0
    ).numpy()
    assert (constrained >= 0).all()
    assert (constrained <= (63, 31)).all()
    assert np.linalg.norm(constrained - matches[:, None], axis=-1).min() > 5.99


def test_hardening_schedule_follows_validation_loss_after_reference_epoch():
    schedule = HardeningSchedule(TrainConfig(epoch_count=10, reference_epoch=2))
    hardening_values = []
    for epoch, loss in enumerate((9.0, 4.0, 3.0, 5.0)):
        schedule.on_epoch_end(epoch, {"val_loss": loss})
        hardening_values.append(float(schedule.hardening.numpy()))
    assert hardening_values == pytest.approx([0, 0, 4 / 10 * (1 - 3 / 4), 0])


@pytest.mark.parametrize(
    ("options", "progress", "expected"),
    [
        ({}, 0, [1, 1, 1, 1]),
        ({"strategy": "neg_mining"}, 0, [1, 0, 0, 1]),
        ({"strategy": "self_paced"}, 0, [0, 1, 1, 0]),
        ({"strategy": "self_paced"}, 0.5, [0, 1, 1, 1]),
        ({"strategy": "self_paced"}, 1, [1, 1, 1, 1]),
        ({"strategy": "curriculum_displacement"}, 0, [1, 0, 0, 0]),
        ({"strategy": "curriculum_displacement"}, 0.5, [1, 1, 1, 0]),
        ({"max_displacement": 30}, 0, [1, 1, 0, 0]),
        ({"min_displacement": 30}, 0, [0, 0, 1, 1]),
    ],
)
def test_anchor_mask_follows_strategy_and_displacement_range(options, progress, expected):
    losses = tf.constant([9.0, 1, 2, 5])
    displacements = tf.constant([3.0, 29, 30, 250])
    mask = compute_anchor_mask(TrainConfig(**options), losses, displacements, progress)
    np.testing.assert_array_equal(mask, expected)
