"""Evaluation on video without ground truth."""

import json
import types

import numpy as np
import pytest

from tests import samples
from tfflow.evaluation.video_metrics import score_video_pair
from tfflow.inference import estimator as estimator_module
from tfflow.io.images import write_image

HEIGHT = 40
WIDTH = 60
SHIFT = (3, -2)
IN_FRAME_PERCENTAGE = 100 * (WIDTH - 3) * (HEIGHT - 2) / (WIDTH * HEIGHT)
IMAGES = samples.make_shifted_pair(HEIGHT, WIDTH, shift=SHIFT)


def make_flow(vector):
    return samples.make_constant_flow(vector, HEIGHT, WIDTH)


def score_vectors(vector, backward_vector, images=IMAGES):
    return score_video_pair(*images, flow=make_flow(vector), backward_flow=make_flow(backward_vector))


def write_frames(directory, frames):
    for index, frame in enumerate(frames):
        write_image(directory / f"{index}.png", frame)
    return directory


def test_score_video_pair_charges_true_flow_only_for_pixels_that_leave():
    difference = 100 * np.abs(np.float32(IMAGES[0]) - IMAGES[1]) / np.ptp(IMAGES)
    score = score_vectors(SHIFT, (-3, 2))
    assert score.no_motion_error == pytest.approx(difference.mean(), rel=1e-4)
    difference[2:, :-3] = 0
    assert score.warp_error == pytest.approx(difference.mean(), rel=1e-4)
    assert score.consistent == pytest.approx(IN_FRAME_PERCENTAGE)
    assert score.in_frame == pytest.approx(IN_FRAME_PERCENTAGE)
    assert score.mean_motion == pytest.approx(13**0.5)


@pytest.mark.parametrize(("vector", "expected_consistent"), [((0, 0), 100), ((500, 0), 0)])
def test_score_video_pair_gives_degenerate_flow_the_no_motion_error(vector, expected_consistent):
    score = score_vectors(vector, np.negative(vector))
    assert score.warp_error == pytest.approx(score.no_motion_error)
    assert score.consistent == expected_consistent


def test_score_video_pair_samples_the_backward_flow_at_the_match():
    backward_flow = make_flow((-3, 2))
    backward_flow[:, :13, 1] += 1.5  # the matches of 10 columns
    score = score_video_pair(*IMAGES, flow=make_flow(SHIFT), backward_flow=backward_flow)
    assert score.consistent == pytest.approx(IN_FRAME_PERCENTAGE * 47 / 57)


def test_score_video_pair_ignores_the_value_range():
    scaled_images = [np.uint16(image) * 16 + 1000 for image in IMAGES]
    expected = score_vectors((1, 0), (-1, 0)).warp_error
    assert score_vectors((1, 0), (-1, 0), scaled_images).warp_error == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("shared_estimator")
def test_evaluate_command_scores_a_video_and_skips_its_cut(run_cli, tmp_path):
    root = write_frames(tmp_path / "shots", samples.make_two_shots(2))
    output = run_cli("evaluate", "--dataset=video", f"--root={root}", f"--json={tmp_path / 'scores.json'}")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["cut_pairs"] == ["shots/0000001-0000002"]
    assert [row["name"] for row in scores["per_pair"]] == ["shots/0000000-0000001", "shots/0000002-0000003"]
    assert scores["warp_error_ratio"] < 0.25
    assert scores["consistent"] > 85
    assert "warp_error_ratio" in output.out
    assert not output.err


def test_evaluate_command_reports_zero_flow_and_unreadable_frames(run_cli, tmp_path, monkeypatch):
    estimate = types.SimpleNamespace(flow=make_flow((0, 0)), backward=make_flow((0, 0)), cut=False)
    monkeypatch.setattr(estimator_module, "make_estimate_fn", lambda *_, **__: lambda *_: estimate)
    root = write_frames(tmp_path / "frames", samples.make_translating_frames(12, HEIGHT, WIDTH))
    (root / "4.png").write_bytes(b"corrupt")
    selection = samples.format_flags({"gap": 2, "step": 3, "start": 1, "stop": 11})
    output = run_cli("evaluate", "--dataset=video", f"--root={root}", f"--json={tmp_path / 'scores.json'}", *selection)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [row["name"] for row in scores["per_pair"]] == ["frames/0000001-0000003", "frames/0000007-0000009"]
    assert ["4.png" in message for message in scores["skipped"]] == [True]
    assert scores["warp_error_ratio"] == pytest.approx(1)
    assert "hardly better than zero flow" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset=video --gap=2", "no video is long enough"),
        ("--dataset=video --json=0.png", "would overwrite an input"),
        ("--dataset=video --report=report.html", "--report does not apply"),
        ("--dataset=images --gap=2", "--gap requires --dataset=video"),
    ],
)
def test_evaluate_command_rejects_invalid_video_input(
    run_cli_expecting_error, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(write_frames(tmp_path, IMAGES))
    assert message in run_cli_expecting_error("evaluate", "--root=.", *arguments.split())
