"""Trains and scores the runs of an ablation study. Both steps resume where an earlier call stopped."""

import dataclasses
import functools
import hashlib
import statistics
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.manifest import read_manifest
from tfflow.datasets.pair import FlowPair
from tfflow.datasets.pair_files import PairFiles
from tfflow.evaluation import metrics
from tfflow.evaluation.distractors import DistractorConfig, sum_distractors
from tfflow.io import files
from tfflow.io.paths import Location
from tfflow.models import registry
from tfflow.models.patchbatch.config import PAPER_PRESETS
from tfflow.models.patchbatch.matcher import PaperMatcher
from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber
from tfflow.runtime.threads import prefetch_items
from tfflow.training.ablation import report
from tfflow.training.ablation.plan import AblationRun
from tfflow.training.ablation.report import Results, Scores
from tfflow.training.config import ExecutionConfig, TrainConfig
from tfflow.training.run import run_training, use_precision
from tfflow.training.scenes import SceneFunction

FORMAT_VERSION = 1
PIPELINE_STAGES = ("matching", "interpolation")
_SCORES_FILE = "scores.json"
_TABLES_FILE = "ablation.md"
_RESULTS_FILE = "ablation.json"
_PLOT_FILE = "ablation.png"

type Datasets = dict[str, list[PairFiles]]  # by name


def select_held_out_pairs(datasets: Datasets, records_directories: list[str]) -> Datasets:
    """Removes the pairs that the records train on. Records of release 0.3.0 do not list theirs."""
    training_digests: set[str] = set()
    for directory in records_directories:
        training_digests.update(read_manifest(directory).train_digests or ())
    held_out = {
        name: [pair_files for pair_files in pairs if pair_files.load_pair().compute_digest() not in training_digests]
        for name, pairs in datasets.items()
    }
    if not any(held_out.values()):
        raise InputError("every pair of --score is among the training pairs of --data")
    return held_out


def _compute_outlier_rates(matcher: PaperMatcher, pair: FlowPair) -> dict[str, float | None]:
    """Computes the percentage of visible pixels with an error above 3 px, for each of the `PIPELINE_STAGES`."""
    encoded1 = matcher.encode_image(tf.cast(pair.image1[None], tf.float32))
    encoded2 = matcher.encode_image(tf.cast(pair.image2[None], tf.float32))
    matches = matcher.match_features(encoded1, encoded2)
    matched_flow, _ = matches[0]
    interpolated_flow = matcher.estimate_flow(encoded1, encoded2, matches).flow[0]
    ground_truth = dataclasses.replace(pair.ground_truth, valid=pair.ground_truth.compute_visible_mask())
    rates = {}
    for stage, flow in zip(PIPELINE_STAGES, (matched_flow, interpolated_flow), strict=True):
        pair_score = metrics.score_pair("", np.asarray(flow), ground_truth)
        rates[stage] = metrics.average_per_image([pair_score], "valid", "percent_over_3px")
    return rates


def extend_scores(
    scores: Scores,
    describer_fn: Callable[[], PixelDescriber],
    datasets: Datasets,
    *,
    count_config: DistractorConfig,
    score_flow: bool,
) -> Iterator[Scores]:
    """Measures what `scores` lacks: first the distractors, then each pair's outlier rates.

    Args:
        scores: The partial scores of a network, or an empty dict.
        describer_fn: Loads the network. It is called at most once, and only if something is left to measure.
        datasets: The pairs to score.
        count_config: The sample sizes of the distractor count.
        score_flow: Whether to measure the outlier rates.

    Yields:
        The scores so far, after each measurement.
    """
    get_describer = functools.cache(describer_fn)
    named_pairs = [(name, pair_files) for name, pairs in datasets.items() for pair_files in pairs]
    if not scores:
        loaded_pairs = prefetch_items(pair_files.load_pair() for _, pair_files in named_pairs)
        tracked_pairs = track_progress(loaded_pairs, label="distractors", total=len(named_pairs), transient=True)
        sums = sum_distractors(get_describer(), tracked_pairs, count_config)
        scores = {"distractors": sums.to_table(), "distractors_by_pair": sums.get_pair_totals("match"), "pairs": []}
        yield scores
    if not score_flow:
        return
    remaining_pairs = named_pairs[len(scores["pairs"]) :]
    for name, pair_files in track_progress(remaining_pairs, label="flow", total=len(remaining_pairs), transient=True):
        preset = PAPER_PRESETS["paper" if name.startswith("kitti") else "paper_sintel"]
        rates = _compute_outlier_rates(PaperMatcher(get_describer(), preset), pair_files.load_pair())
        row = {"dataset": name, "name": pair_files.name} | rates
        scores = scores | {"pairs": [*scores["pairs"], row]}
        yield scores


def add_mean_outlier_rates(scores: Scores) -> Scores:
    """Returns `scores` with "outliers": each stage's mean rate over the pairs that have visible ground truth."""
    mean_rates = {}
    for stage in PIPELINE_STAGES:
        rates = [row[stage] for row in scores["pairs"] if row[stage] is not None]
        mean_rates[stage] = statistics.fmean(rates) if rates else None
    return scores | {"outliers": mean_rates}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ablation:
    """An ablation study in one work directory, with a subdirectory for each run.

    Attributes:
        records_directories: The records to train on.
        work_directory: The directory of the runs and the result files.
        datasets: The pairs to score on.
        count_config: The sample sizes of the distractor count.
        score_flow: Whether to score the flow of the paper's pipeline too.
        scene_fn: The generator of scenes to train on, if any.
    """

    records_directories: list[str]
    work_directory: Location
    datasets: Datasets
    count_config: DistractorConfig
    score_flow: bool
    scene_fn: SceneFunction | None = None

    def check_work_directory(self) -> None:
        """Raises InputError if `write_results` would replace files that no ablation study wrote."""
        existing_names = set(files.list_directory(self.work_directory)) & {_TABLES_FILE, _RESULTS_FILE, _PLOT_FILE}
        if _RESULTS_FILE in existing_names:
            # This raises for a file that another program wrote.
            files.read_document(self.work_directory / _RESULTS_FILE, max_version=FORMAT_VERSION)
        elif existing_names:
            raise InputError(
                f"{self.work_directory}: holds another {min(existing_names)}; move it or choose another --workdir"
            )

    def execute_runs(self, runs: list[AblationRun], *, log: Callable[[str], None]) -> Results:
        """Trains and scores each of the `runs`, passing its name to `log` first, and returns all scores."""
        results: Results = {}
        execution = ExecutionConfig(write_detailed_summaries=False)
        for run_number, run in enumerate(runs, start=1):
            log(f"run {run_number}/{len(runs)}: {run.name}")
            run_directory = self.work_directory / run.name
            run_training(
                self.records_directories,
                run_directory,
                run.config,
                scene_fn=self.scene_fn,
                execution=execution,
                validate_flow=False,
            )
            results.setdefault(run.variant, []).append(self._score_run(run_directory, run.config))
            keras.backend.clear_session()
        return results

    def write_results(self, results: Results) -> list[Location]:
        """Writes the tables, every run's scores and the plot, and returns their paths."""
        tables_path = self.work_directory / _TABLES_FILE
        results_path = self.work_directory / _RESULTS_FILE
        plot_path = self.work_directory / _PLOT_FILE
        files.write_document(results_path, {"variants": results}, version=FORMAT_VERSION)
        files.write_bytes(tables_path, report.format_tables(results).encode())
        files.write_bytes(plot_path, report.render_plot(results))
        return [tables_path, results_path, plot_path]

    def _hash_scoring_inputs(self, run_directory: Location, *, mixed_precision: bool) -> str:
        input_files = []
        for name, pairs in self.datasets.items():
            for pair_files in pairs:
                input_files += [(name, path.name, path.stat().st_size) for path in pair_files.paths]
        key = migrations.format_scoring_key(
            input_files,
            sample_count=self.count_config.max_anchors,
            candidate_count=self.count_config.max_candidates,
            mixed_precision=mixed_precision,
            fingerprint=registry.compute_fingerprint(run_directory),
        )
        return hashlib.sha256(key.encode()).hexdigest()

    def _score_run(self, run_directory: Location, config: TrainConfig) -> Scores:
        """Scores a run and saves after each pair. Reuses stored scores of the same inputs, options and weights."""
        # bfloat16 halves the hours that scoring a patch network takes.
        mixed_precision = config.mixed_precision and not registry.NETWORKS[config.network].is_dense
        inputs_hash = self._hash_scoring_inputs(run_directory, mixed_precision=mixed_precision)
        path = run_directory / _SCORES_FILE
        scores = files.read_document(path, max_version=FORMAT_VERSION) if path.exists() else {}
        stored_hash = scores.pop("method", None)
        if stored_hash != inputs_hash:
            scores = {}

        def load_describer() -> PixelDescriber:
            with use_precision(mixed=mixed_precision):
                return PixelDescriber(registry.load_descriptor_network(run_directory))

        updates = extend_scores(
            scores, load_describer, self.datasets, count_config=self.count_config, score_flow=self.score_flow
        )
        for scores in updates:
            files.write_document(path, scores | {"method": inputs_hash}, version=FORMAT_VERSION)
        return add_mean_outlier_rates(scores if self.score_flow else scores | {"pairs": []})
