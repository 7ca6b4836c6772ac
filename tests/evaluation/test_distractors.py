import itertools
import json

import numpy as np
import pytest

from tests import samples
from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.evaluation.distractors import DISPLACEMENT_RANGES, REGIONS, DistractorConfig, sum_distractors

EXHAUSTIVE_CONFIG = DistractorConfig(max_anchors=10**6)


def describe_by_color(image, point_sets):
    return (image[points[:, 1], points[:, 0]] for points in point_sets)


def make_random_pair(*, seed, size, valid_fraction):
    rng = np.random.default_rng(seed)
    image1, image2 = rng.integers(0, 12, (2, *size, 3)).astype(np.float32)  # distances are exact, and have ties
    flow = (rng.normal(size=(*size, 2)) * (40, 8)).astype(np.float32)
    valid_mask = rng.random(size) < valid_fraction
    occlusion_mask = rng.random(size) < 0.2
    return FlowPair(image1, image2, GroundTruth(flow, valid_mask, occlusion_mask))


def count_by_brute_force(pair):
    """Yields each visible pixel's displacement, followed by its distractor count in each region."""
    rows, columns = np.indices(pair.ground_truth.valid.shape)
    for y, x in np.argwhere(pair.ground_truth.compute_visible_mask()):
        vector = pair.ground_truth.flow[y, x]
        match_x, match_y = np.rint((x, y) + vector).astype(int)
        distances = np.linalg.norm(pair.image2 - pair.image1[y, x], axis=-1)
        distractor_mask = distances < distances[match_y, match_x]
        match_count = distractor_mask[np.hypot(columns - match_x, rows - match_y) <= 25].sum()
        start_count = distractor_mask[np.hypot(columns - x, rows - y) <= 25].sum()
        yield np.linalg.norm(vector), match_count, start_count, distractor_mask.sum()


def test_sum_distractors_matches_brute_force_in_every_range():
    pairs = [
        make_random_pair(seed=0, size=(28, 140), valid_fraction=0.2),
        make_random_pair(seed=1, size=(75, 50), valid_fraction=0.1),
    ]
    table = sum_distractors(describe_by_color, pairs, EXHAUSTIVE_CONFIG).to_table()

    rows = np.array([row for pair in pairs for row in count_by_brute_force(pair)])
    displacements = rows[:, 0]
    bounds = [*itertools.pairwise((0, 5, 10, 20, 30, 45, 60, 90, np.inf)), (0, np.inf)]
    for range_name, (low, high) in zip((*DISPLACEMENT_RANGES, "all"), bounds, strict=True):
        expected_counts = rows[(displacements >= low) & (displacements < high), 1:]
        assert len(expected_counts) > 0
        assert table["anchors"][range_name] == len(expected_counts)
        mean_counts = [table[region][range_name] for region in REGIONS]
        np.testing.assert_allclose(mean_counts, expected_counts.mean(0), rtol=1e-6)


def test_sum_distractors_extrapolates_from_sample():
    pairs = [make_random_pair(seed=2, size=(70, 120), valid_fraction=0.3)]
    expected = sum_distractors(describe_by_color, pairs, EXHAUSTIVE_CONFIG).to_table()
    sampled = sum_distractors(
        describe_by_color, pairs, DistractorConfig(max_anchors=600, max_candidates=1500)
    ).to_table()
    for region in REGIONS:
        assert sampled[region]["all"] == pytest.approx(expected[region]["all"], rel=0.08)


def test_sum_distractors_skips_pair_without_ground_truth():
    pair = make_random_pair(seed=0, size=(10, 20), valid_fraction=0)
    table = sum_distractors(describe_by_color, [pair], EXHAUSTIVE_CONFIG).to_table()
    assert table["match"]["all"] is None
    assert table["anchors"]["all"] == 0


@pytest.mark.parametrize(("network", "max_mean_count"), [("pyramid", 3), ("patchbatch51", 300)])
def test_distractors_command_supports_each_network(request, tmp_path, run_cli, network, max_mean_count):
    json_path = tmp_path / "distractors.json"
    flags = ["--dataset=kitti2015", f"--root={samples.write_kitti(tmp_path)}", f"--json={json_path}"]
    if network == "patchbatch51":
        work_directory = request.getfixturevalue("patchbatch_work_directory")
        flags += [f"--model={work_directory}", "--samples=20", "--candidates=100"]
    output = run_cli("distractors", *flags).out

    table = json.loads(json_path.read_text())
    mean_counts = table["match"]
    assert table["pairs"] == 3
    assert mean_counts["0-5"] is None
    assert mean_counts["5-10"] == mean_counts["all"]
    assert mean_counts["all"] < max_mean_count
    assert f"{mean_counts['all']:.2f}" in output
