"""The tables and the plot of an ablation study."""

import io
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tfflow.evaluation.distractors import DISPLACEMENT_RANGES
from tfflow.evaluation.tables import format_markdown_table

type Scores = dict[str, Any]  # of one run: "distractors", "distractors_by_pair", "pairs" and "outliers"
type Results = dict[str, list[Scores]]  # by variant, then by seed
type _ValuesByVariant = dict[str, list[float]]  # one metric's value for each seed

_REFERENCE_VARIANT = "baseline"
_METRIC_GETTERS: dict[str, Callable[[Scores], float | None]] = {
    "distractors": lambda scores: scores["distractors"]["match"]["all"],
    "around the start": lambda scores: scores["distractors"]["start"]["all"],
    "in the frame": lambda scores: scores["distractors"]["frame"]["all"],
    "outliers % after matching": lambda scores: scores["outliers"]["matching"],
    "after interpolation": lambda scores: scores["outliers"]["interpolation"],
}
# Each value is proportional to its pair's contribution to the metric. Scores of release 0.4.0 lack the distractors'.
_PAIR_VALUE_GETTERS: dict[str, Callable[[Scores], list[float]]] = {
    "distractors": lambda scores: scores.get("distractors_by_pair", []),
    "outliers after matching": lambda scores: [row["matching"] or 0 for row in scores["pairs"]],
    "after interpolation": lambda scores: [row["interpolation"] or 0 for row in scores["pairs"]],
}
_RESAMPLE_COUNT = 10_000
_INTERVAL_PERCENTILES = (2.5, 97.5)


def compute_bootstrap_interval(values: np.ndarray, reference_values: np.ndarray) -> tuple[float, float]:
    """Computes a 95% interval of the relative change from the sum of `reference_values` [P] to that of `values` [P].

    Both are resampled with the same indices, so that the differences in difficulty among the P pairs cancel.
    """
    indices = np.random.default_rng(0).integers(len(values), size=(_RESAMPLE_COUNT, len(values)))
    sums = values[indices].sum(axis=1)
    reference_sums = reference_values[indices].sum(axis=1)
    is_defined = reference_sums > 0
    lower_bound, upper_bound = np.percentile(sums[is_defined] / reference_sums[is_defined] - 1, _INTERVAL_PERCENTILES)
    return float(lower_bound), float(upper_bound)


def compare_seeds(values: list[float], reference_values: list[float]) -> str:
    """Returns "lower" or "higher" if the ranges of the two lists do not overlap, and otherwise "inconclusive".

    A single seed gives no range, so its comparison is always inconclusive.
    """
    if len(values) > 1 and len(reference_values) > 1:
        if max(values) < min(reference_values):
            return "lower"
        if min(values) > max(reference_values):
            return "higher"
    return "inconclusive"


def _collect_metrics(results: Results) -> dict[str, _ValuesByVariant]:
    """Collects, by name, the metrics that were measured for every variant."""
    metrics = {}
    for name, get_metric in _METRIC_GETTERS.items():
        values_by_variant = {}
        for variant, seed_scores in results.items():
            values_by_variant[variant] = [value for value in map(get_metric, seed_scores) if value is not None]
        if all(values_by_variant.values()):
            metrics[name] = values_by_variant
    return metrics


def _format_number(value: float) -> str:
    if value < 10:
        return f"{value:,.2f}"
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def _format_metric(variant: str, values_by_variant: _ValuesByVariant) -> str:
    values = values_by_variant[variant]
    text = _format_number(statistics.mean(values))
    if len(values) > 1:
        text += f" ({_format_number(min(values))} to {_format_number(max(values))})"
    if variant != _REFERENCE_VARIANT and _REFERENCE_VARIANT in values_by_variant:
        text += f", {compare_seeds(values, values_by_variant[_REFERENCE_VARIANT])}"
    return text


def _format_distractor_count(seed_scores: list[Scores], range_name: str) -> str:
    counts = [scores["distractors"]["match"][range_name] for scores in seed_scores]
    if None in counts:
        return "none"
    text = _format_number(statistics.mean(counts))
    if len(counts) > 1:
        text += f" ±{_format_number((max(counts) - min(counts)) / 2)}"
    return text


def _format_change(seed_values: list[list[float]], reference_seed_values: list[list[float]]) -> str:
    """Formats the relative change of a metric, from its values by seed and pair."""
    if min(map(len, seed_values + reference_seed_values)) < 2 or not np.any(reference_seed_values):
        return "none"
    values = np.mean(seed_values, axis=0)
    reference_values = np.mean(reference_seed_values, axis=0)
    lower_bound, upper_bound = compute_bootstrap_interval(values, reference_values)
    return f"{values.sum() / reference_values.sum() - 1:+.1%} ({lower_bound:+.1%} to {upper_bound:+.1%})"


def _format_change_table(results: Results) -> str:
    """Formats each variant's change from the reference variant, or nothing if there are no two to compare."""
    if _REFERENCE_VARIANT not in results or len(results) == 1:
        return ""
    rows = {variant: {"variant": variant} for variant in results if variant != _REFERENCE_VARIANT}
    for name, get_pair_values in _PAIR_VALUE_GETTERS.items():
        seed_values = {variant: list(map(get_pair_values, seed_scores)) for variant, seed_scores in results.items()}
        if any(seed_values[_REFERENCE_VARIANT]):
            for variant, row in rows.items():
                row[name] = _format_change(seed_values[variant], seed_values[_REFERENCE_VARIANT])
    return (
        f"Change of the mean from {_REFERENCE_VARIANT} (95% bootstrap interval over the pairs):\n\n"
        f"{format_markdown_table(list(rows.values()))}\n\n"
    )


def format_tables(results: Results) -> str:
    """Formats Markdown tables with a row for each variant: the metrics, their changes, and distractors by range."""
    metrics = _collect_metrics(results)
    metric_rows = []
    range_rows = []
    for variant, seed_scores in results.items():
        metric_texts = {name: _format_metric(variant, values) for name, values in metrics.items()}
        metric_rows.append({"variant": variant} | metric_texts)
        count_texts = {name: _format_distractor_count(seed_scores, name) for name in DISPLACEMENT_RANGES}
        range_rows.append({"variant": variant} | count_texts)
    return (
        f"Means over the seeds (minimum to maximum), and how all seeds compare with all of {_REFERENCE_VARIANT}'s:\n\n"
        f"{format_markdown_table(metric_rows)}\n\n"
        f"{_format_change_table(results)}"
        "Distractors by px of displacement, ± half the range over the seeds:\n\n"
        f"{format_markdown_table(range_rows)}\n"
    )


def render_plot(results: Results) -> bytes:
    """Renders a PNG with a subplot for each main metric, a row for each variant and a dot for each seed."""
    metrics = _collect_metrics(results)
    width_inches = 1.5 + 2.3 * len(metrics)
    height_inches = 1.2 + 0.28 * len(results)
    figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
    subplots = figure.subplots(nrows=1, ncols=max(len(metrics), 1), sharey=True, squeeze=False)[0]
    for axes, (name, values_by_variant) in zip(subplots, metrics.items(), strict=False):
        reference_values = values_by_variant.get(_REFERENCE_VARIANT)
        if reference_values:
            axes.axvspan(min(reference_values), max(reference_values), color="0.85")
        for variant, values in values_by_variant.items():
            axes.plot(values, [variant] * len(values), "o-", color="C0", markersize=4)
        axes.set_title(name, size=10)
    subplots[0].invert_yaxis()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()
