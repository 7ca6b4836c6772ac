"""The benchmark metrics, the densification of sparse flow, and the color coding."""

import numpy as np
import pytest

import tfflow
from tfflow.datasets.pair import GroundTruth
from tfflow.evaluation.metrics import compute_benchmark_metrics, score_pair
from tfflow.evaluation.predictions import fill_gaps


def score_row(*, magnitudes, errors, name="clean/a", **mask_rows):
    """Scores one row of pixels that move right by `magnitudes`, with vertical errors of `errors`, in px."""
    true_flow = np.float32([[(magnitude, 0) for magnitude in magnitudes]])
    flow = true_flow + np.float32([[(0, error) for error in errors]])
    mask_rows.setdefault("valid", [True] * len(magnitudes))
    masks = {mask_name: np.array([row], bool) for mask_name, row in mask_rows.items()}
    return score_pair(name, flow, GroundTruth(true_flow, **masks))


def score_zero_flow(subpixel_vectors, *, width):
    """Scores zero flow on a row of pixels that each have the four `subpixel_vectors` as ground truth."""
    subpixel_flow = np.broadcast_to(np.float32(subpixel_vectors), (1, width, 4, 2))
    ground_truth = GroundTruth(subpixel_flow[:, :, 0], np.ones((1, width), bool), subpixel_flow=subpixel_flow)
    return score_pair("pair", np.zeros((1, width, 2), np.float32), ground_truth)


def test_kitti2015_averages_per_pixel_and_kitti2012_per_image():
    scores = [score_row(magnitudes=[0] * 10, errors=[9] * 10), score_row(magnitudes=[0] * 90, errors=[0] * 90)]
    assert compute_benchmark_metrics("kitti2015", scores)["fl_all"] == pytest.approx(10)
    assert compute_benchmark_metrics("kitti2012", scores)["out_all"] == pytest.approx(50)


def test_outlier_thresholds_are_strict_and_relative_only_for_kitti2015():
    scores = [score_row(magnitudes=[0, 0, 100, 100], errors=[3, 3.1, 4.9, 5.1])]
    assert compute_benchmark_metrics("kitti2012", scores)["out_all"] == 75
    assert compute_benchmark_metrics("kitti2015", scores)["fl_all"] == 50


def test_kitti_metrics_respect_the_valid_occlusion_and_foreground_masks():
    score = score_row(
        magnitudes=[0] * 5,
        errors=[4, 0, 0, 8, 99],
        valid=[1, 1, 1, 1, 0],
        occluded=[0, 0, 0, 1, 0],
        foreground=[1, 0, 0, 0, 0],
    )
    expected = {"out_noc": 100 / 3, "out_all": 50, "avg_noc": 4 / 3, "avg_all": 3, "epe": 3}
    assert compute_benchmark_metrics("kitti2012", [score]) == pytest.approx(expected)
    metrics = compute_benchmark_metrics("kitti2015", [score])
    assert metrics["fl_fg"] == pytest.approx(100)
    assert metrics["fl_bg"] == pytest.approx(100 / 3)
    assert metrics["fl_bg_noc"] == 0


def test_sintel_metrics_are_split_by_speed_and_by_pass():
    clean_score = score_row(magnitudes=[10, 11, 40, 41], errors=[1, 2, 4, 9], occluded=[0, 0, 0, 1])
    final_score = score_row(magnitudes=[0], errors=[6], name="final/a")
    metrics = compute_benchmark_metrics("sintel", [clean_score, final_score])
    assert [metrics[f"clean_{speed_range}"] for speed_range in ("s0_10", "s10_40", "s40_plus")] == [1, 3, 9]
    assert metrics["epe"] == pytest.approx(22 / 5)
    assert metrics["epe_matched"] == pytest.approx(7 / 3)
    assert metrics["epe_unmatched"] == pytest.approx(9)
    assert metrics["final_epe"] == 6
    assert metrics["final_epe_matched"] is None


def test_spring_metrics_use_the_nearest_of_four_vectors_and_average_per_pixel():
    scores = [
        score_zero_flow([(9, 0), (9, 0), (0, 1), (9, 0)], width=7),
        score_zero_flow([(4, 0), (4, 0), (4, 0), (100, 0)], width=2),  # within 5% of the longest vector
        score_zero_flow([(0, 5)] * 4, width=1),
    ]
    assert compute_benchmark_metrics("spring", scores) == pytest.approx({"epe": 2, "outliers": 10, "outliers_1px": 30})


def test_fill_gaps_matches_the_kitti_evaluation_code():
    flow = np.zeros((5, 5, 2), np.float32)
    flow[1, 1] = (5, -1)
    flow[1, 3] = (2, 4)
    flow[3, 0] = (8, 8)
    filled = fill_gaps(flow, valid_mask=flow.any(axis=-1))
    expected_row = [[5, -1], [5, -1], [2, -1], [2, 4], [2, 4]]
    np.testing.assert_array_equal(filled[:2], [expected_row, expected_row])
    np.testing.assert_array_equal(filled[2], 0)
    np.testing.assert_array_equal(filled[3:], 8)


def test_colorize_follows_the_color_wheel():
    flow = np.array([[(10, 0), (5, 0), (0, 0), (np.nan, 0), (1e10, 1e10), (-10, 0)]])
    expected = [(255, 0, 0), (255, 128, 128), (255, 255, 255), (0, 0, 0), (0, 0, 0), (0, 197, 255)]
    np.testing.assert_allclose(tfflow.colorize(flow)[0].astype(int), expected, atol=1)


def test_colorize_with_a_fixed_scale_is_independent_of_other_pixels():
    beside_short_vector = tfflow.colorize([[(10, 0), (5, 0)]], scale=20)
    beside_long_vector = tfflow.colorize([[(10, 0), (300, 0)]], scale=20)
    np.testing.assert_array_equal(beside_short_vector[0, 0], beside_long_vector[0, 0])
