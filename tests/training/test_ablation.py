import json

import numpy as np
import pytest

from tests import samples
from tfflow import InputError
from tfflow.datasets.catalog import list_evaluation_pairs
from tfflow.evaluation.distractors import DISPLACEMENT_RANGES, REGIONS, DistractorSums
from tfflow.io.images import read_image
from tfflow.training.ablation import plan, report, runner


def test_plan_runs_gives_every_variant_the_same_budget():
    runs = plan.plan_runs(list(plan.DEFAULT_VARIANTS), seed_count=3, overrides={"anchors": 7})
    assert len({run.name for run in runs}) == 30
    assert len({run.config for run in runs}) == 30
    assert {(run.config.step_count, run.config.anchor_count, run.config.loss) for run in runs} == {
        (2500, 7, "hinge_sd")
    }


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 2], "lower"), ([6, 9], "higher"), ([1, 3.5], "inconclusive"), ([1], "inconclusive")]
)
def test_compare_seeds_requires_disjoint_ranges(values, expected):
    assert report.compare_seeds(values, [3, 5]) == expected


def test_bootstrap_interval_cancels_the_difficulty_of_the_pairs():
    reference_values = np.random.default_rng(0).lognormal(sigma=2, size=30)
    assert report.compute_bootstrap_interval(0.6 * reference_values, reference_values) == pytest.approx((-0.4, -0.4))


def test_bootstrap_interval_matches_the_standard_error():
    values = np.tile([0.7, 1.1], 200)  # a mean of 0.9 with a standard error of 0.01
    assert report.compute_bootstrap_interval(values, np.ones(400)) == pytest.approx((-0.1196, -0.0804), abs=0.002)


def test_tables_show_that_a_gain_in_one_pair_is_uncertain():
    def make_scores(rates):
        distractors = DistractorSums(np.ones((1, len(DISPLACEMENT_RANGES), 2 + len(REGIONS)))).to_table()
        pairs = [{"matching": 2 * rate, "interpolation": rate} for rate in rates]
        return runner.add_mean_outlier_rates({"distractors": distractors, "pairs": pairs})

    text = report.format_tables({"baseline": [make_scores([10, 10, 80])], "spci": [make_scores([11, 11, 40])]})
    assert text.count("-38.0% (-50.0% to +10.0%)") == len(runner.PIPELINE_STAGES)


def test_select_held_out_pairs_removes_the_training_pairs(tmp_path, run_cli):
    root = samples.write_kitti(tmp_path / "kitti", pair_count=3)
    records_directory = tmp_path / "records"
    run_cli("convert", "--dataset=kitti2015", f"--root={root}", f"--output={records_directory}")
    (held_out_scene,) = json.loads((records_directory / "manifest.json").read_text())["held_out"]
    pairs = list_evaluation_pairs([f"kitti2015={root}"])["kitti2015"].pairs
    (selected_pair,) = runner.select_held_out_pairs({"kitti2015": pairs}, [records_directory])["kitti2015"]
    assert selected_pair.name == f"{held_out_scene}_10"
    pairs.remove(selected_pair)
    with pytest.raises(InputError, match="among the training pairs"):
        runner.select_held_out_pairs({"kitti2015": pairs}, [records_directory])


def test_ablate_scores_each_run_once_and_resumes(records_directory, tmp_path, run_cli):
    flags = {
        "data": records_directory,
        "workdir": tmp_path,
        "score": f"kitti2015={samples.write_kitti(tmp_path / 'kitti', pair_count=1)}",
        "epochs": 1,
        "steps_per_epoch": 2,
        "anchors": 8,
        "validation_pairs": 1,
        "seeds": 1,
        "samples": 50,
        "optimizer": "adadelta",  # traces faster than Muon
    }
    arguments = ["ablate", *samples.format_flags(flags)]
    scores_path = tmp_path / "baseline_seed0/scores.json"
    run_cli(*arguments, "--variants=baseline")
    modification_time = scores_path.stat().st_mtime_ns
    output = run_cli(*arguments, "--variants=baseline,expert_over_30").out
    assert scores_path.stat().st_mtime_ns == modification_time
    assert json.loads((tmp_path / "expert_over_30_seed0/run.json").read_text())["min_displacement"] == 30

    (scores,) = json.loads((tmp_path / "ablation.json").read_text())["variants"]["baseline"]
    assert scores["outliers"]["interpolation"] <= scores["outliers"]["matching"] < 40
    baseline_row = next(line for line in output.splitlines() if line.startswith("| baseline"))
    printed_count = float(baseline_row.split("|")[2])
    assert printed_count == pytest.approx(scores["distractors"]["match"]["all"], rel=0.01, abs=0.01)
    assert "inconclusive" in output
    assert (tmp_path / "ablation.md").read_text("utf-8") in output
    assert read_image(tmp_path / "ablation.png").std() > 0

    assert "after matching" not in run_cli(*arguments, "--variants=baseline", "--noflow").out
    assert scores_path.stat().st_mtime_ns == modification_time


def test_extend_scores_resumes_after_last_scored_pair(tmp_path, monkeypatch):
    pair_rates = iter([(30.0, 10.0), (20.0, 4.0), (None, None)])
    sums = DistractorSums(np.ones((3, len(DISPLACEMENT_RANGES), 2 + len(REGIONS))))
    distractor_sums = iter([sums])  # a second count would exhaust it

    def get_next_rates(matcher, pair):
        return dict(zip(runner.PIPELINE_STAGES, next(pair_rates), strict=True))

    monkeypatch.setattr(runner, "_compute_outlier_rates", get_next_rates)
    monkeypatch.setattr(runner, "sum_distractors", lambda *_: next(distractor_sums))
    pairs = list_evaluation_pairs([f"kitti2015={samples.write_kitti(tmp_path, pair_count=3)}"])["kitti2015"].pairs

    def extend_scores(scores, *, describer_fn=object, score_flow=True):
        return runner.extend_scores(
            scores, describer_fn, {"kitti2015": pairs}, count_config=None, score_flow=score_flow
        )

    (distractor_scores,) = extend_scores({}, score_flow=False)
    partial_scores = next(extend_scores(distractor_scores))
    *_, complete_scores = map(runner.add_mean_outlier_rates, extend_scores(partial_scores))
    assert not list(extend_scores(complete_scores, describer_fn=pytest.fail))
    assert [row["name"] for row in complete_scores["pairs"]] == [pair.name for pair in pairs]
    assert complete_scores["distractors"] == sums.to_table()
    assert complete_scores["distractors_by_pair"] == [len(DISPLACEMENT_RANGES)] * 3
    assert complete_scores["outliers"] == {"matching": 25.0, "interpolation": 7.0}


@pytest.mark.parametrize(
    ("flag", "expected_text"), [("--variants=best", "neg_mining"), ("--score=here", "DATASET=ROOT")]
)
def test_ablate_rejects_invalid_flag_before_training(tmp_path, run_cli_expecting_error, flag, expected_text):
    message = run_cli_expecting_error("ablate", "--data=x", f"--workdir={tmp_path}", flag, "--score=sintel=missing")
    assert expected_text in message
