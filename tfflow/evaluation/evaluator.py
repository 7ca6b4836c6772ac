"""Evaluates a flow method on the pairs of a dataset."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.datasets.pair import FlowPair, PairSource
from tfflow.evaluation import metrics
from tfflow.runtime.threads import prefetch_items

if TYPE_CHECKING:
    from tfflow.evaluation.report import HtmlReport

# Maps a pair's name and the pair to dense float32 flow [H, W, 2] in px, and to the bool [H, W] mask of the pixels that
# the method estimated, or None if it estimated all of them.
type PredictFn = Callable[[str, FlowPair], tuple[np.ndarray, np.ndarray | None]]


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    """The pairs to evaluate on.

    Attributes:
        sources: The pairs whose files all exist.
        skipped: One message for each incomplete pair. `load_pairs` appends one for each corrupt pair.
    """

    sources: list[PairSource]
    skipped: list[str]

    def _load_intact_pairs(self) -> Iterator[tuple[str, FlowPair]]:
        error_messages = []
        for source in self.sources:
            try:
                yield source.name, source.load_pair()
            except InputError as error:
                error_messages.append(f"{source.name}: {error}")
        if len(error_messages) == len(self.sources):
            raise InputError(f"no pair can be read; {error_messages[0]}")
        self.skipped.extend(error_messages)

    def load_pairs(self) -> Iterator[tuple[str, FlowPair]]:
        """Loads the pairs in a background thread, and yields each intact one with its name."""
        return prefetch_items(self._load_intact_pairs())


@dataclasses.dataclass(frozen=True)
class PairResult:
    """The evaluation of one pair.

    Attributes:
        score: The sums of its errors.
        density: The percentage of the pixels with ground truth that the method estimated.
        is_training_pair: Whether the method was trained on this pair, or None if that is unknown.
    """

    score: metrics.PairScore
    density: float
    is_training_pair: bool | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The evaluation of one method on one dataset."""

    dataset: str
    results: list[PairResult]

    def compute_metrics(self) -> metrics.Metrics:
        """Computes the benchmark's metrics, the mean density and the pair counts."""
        scores = [result.score for result in self.results]
        density = float(np.mean([result.density for result in self.results]))
        benchmark_metrics = metrics.compute_benchmark_metrics(self.dataset, scores)
        return benchmark_metrics | {"density": density} | metrics.count_scored_pairs(scores)

    def compute_held_out_metrics(self) -> metrics.Metrics | None:
        """Computes the metrics without the training pairs. Returns None if no pair is known to be one."""
        scores = [result.score for result in self.results if not result.is_training_pair]
        if len(scores) == len(self.results):
            return None
        return metrics.compute_benchmark_metrics(self.dataset, scores) | metrics.count_scored_pairs(scores)

    def count_training_pairs(self) -> int | None:
        """Counts the pairs that the method was trained on. Returns None if they are unknown."""
        if any(result.is_training_pair is None for result in self.results):
            return None
        return sum(1 for result in self.results if result.is_training_pair)

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns a JSON object for each pair."""
        return [
            {
                "name": result.score.name,
                **metrics.compute_pair_metrics(self.dataset, result.score),
                "density": result.density,
                "trained_on": result.is_training_pair,
            }
            for result in self.results
        ]


def _compute_density(estimated_mask: np.ndarray | None, valid_mask: np.ndarray) -> float:
    if estimated_mask is None or not valid_mask.any():
        return 100.0
    return 100 * float(estimated_mask[valid_mask].mean())


def evaluate_method(
    predict_fn: PredictFn,
    evaluation_set: EvaluationSet,
    *,
    dataset: str,
    training_digests: set[str] | None = None,
    report: HtmlReport | None = None,
) -> Evaluation:
    """Scores the flow of `predict_fn` on each intact pair of `evaluation_set`.

    Args:
        predict_fn: The method to evaluate.
        evaluation_set: The pairs.
        dataset: The name of the dataset, which selects the metrics.
        training_digests: The digests of the pairs that the method was trained on, or None if they are unknown.
        report: A report to which each pair is added.

    Returns:
        The result of each pair.
    """
    results = []
    for name, pair in track_progress(evaluation_set.load_pairs(), label="evaluate", total=len(evaluation_set.sources)):
        flow, estimated_mask = predict_fn(name, pair)
        score = metrics.score_pair(name, flow, pair.ground_truth)
        density = _compute_density(estimated_mask, pair.ground_truth.valid)
        is_training_pair = None if training_digests is None else pair.compute_digest() in training_digests
        results.append(PairResult(score=score, density=density, is_training_pair=is_training_pair))
        if report is not None:
            report.add_pair(score, flow, pair)
    return Evaluation(dataset, results)
