import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples
from tfflow.io.images import write_image
from tfflow.models.patchbatch.densification import compute_consistency_mask, interpolate_matches, remove_small_regions


def test_compute_consistency_mask_tolerates_one_pixel():
    forward_flow = samples.make_constant_flow((3, 1), 4, 12)
    backward_flow = samples.make_constant_flow((-3, -1), 4, 12)
    backward_flow[1, 3:6] += [(1, 0), (1, 1), (0, -2)]
    mask = compute_consistency_mask(tf.constant(forward_flow), tf.constant(backward_flow))
    np.testing.assert_array_equal(mask[0, :4], [True, False, False, True])


@pytest.mark.parametrize(("min_area", "expected_area"), [(6, 36), (7, 30), (10_000, 30)])
def test_remove_small_regions_always_keeps_largest(min_area, expected_area):
    mask = np.zeros((50, 80), bool)
    mask[:5, :6] = True
    mask[20:22, 30:33] = True
    assert remove_small_regions(mask, min_area=min_area).sum() == expected_area


def test_remove_small_regions_accepts_empty_mask():
    assert not remove_small_regions(np.zeros((5, 8), bool), min_area=3).any()


def test_interpolate_matches_fills_hole_without_crossing_edge():
    y, x = np.indices((62, 98), np.float32)
    is_left = (x < 48)[..., None]
    image = np.where(is_left, -2, 2) * np.ones(3, np.float32)
    ground_truth = np.where(is_left, np.dstack([0.1 * x + 5, -0.05 * y]), (-9, 4)).astype(np.float32)
    match_mask = ((x < 28) | (x >= 48))[..., None].astype(np.float32)
    flow = interpolate_matches(image, np.where(match_mask, ground_truth, 50), match_mask)
    epe = samples.compute_epe(flow, ground_truth)
    np.testing.assert_array_less(epe[4:-4, 28:44], 0.5)
    np.testing.assert_array_less(epe[:, 52:], 0.1)


@pytest.mark.parametrize("preset", ["paper", "paper_sintel"])
def test_paper_preset_recovers_shift_in_both_directions(preset):
    result = tfflow.load(preset=preset)(*samples.make_shifted_pair(45, 70))
    assert np.median(samples.compute_epe(result.flow)) < 0.1
    assert np.median(samples.compute_epe(-result.backward)) < 0.1
    assert result.occlusion[:, -5:].mean() > 0.9
    assert result.confidence[8:, :55].mean() > 0.9


def test_paper_preset_rejects_oversized_image():
    with pytest.raises(tfflow.InputError, match="not 2049x2"):
        tfflow.load(preset="paper")(*np.zeros((2, 2, 2049)))


def test_flow_command_runs_patchbatch_network(patchbatch_work_directory, tmp_path, run_cli):
    image_paths = [tmp_path / "image1.png", tmp_path / "image2.png"]
    for path, image in zip(image_paths, samples.make_shifted_pair(36, 56, shift=(2, -1)), strict=True):
        write_image(path, image)
    flow_path = tmp_path / "flow.flo"
    model_flags = [f"--model={patchbatch_work_directory}", "--preset=paper", "--ranges=sintel"]
    run_cli("flow", *image_paths, f"--output={flow_path}", *model_flags)
    flow, _ = tfflow.read_flow(flow_path)
    assert np.median(samples.compute_epe(flow, (2, -1))) < 0.5


def test_export_command_rejects_paper_pipeline(patchbatch_work_directory, tmp_path, run_cli_expecting_error):
    command = ("export", f"--output={tmp_path}")
    assert "cannot be exported: its PatchMatch needs XLA" in run_cli_expecting_error(*command, "--preset=paper")
    assert "patchbatch51" in run_cli_expecting_error(*command, f"--model={patchbatch_work_directory}")
    assert not list(tmp_path.iterdir())


def test_evaluate_command_rejects_paper_options_without_preset(patchbatch_work_directory, run_cli_expecting_error):
    command = ("evaluate", "--dataset=synthetic")
    assert "only with --preset=paper" in run_cli_expecting_error(*command, f"--model={patchbatch_work_directory}")
    assert "--ranges requires --preset=paper" in run_cli_expecting_error(*command, "--ranges=sintel")
