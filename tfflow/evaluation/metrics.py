"""Flow metrics, as each benchmark defines them.

Endpoint errors (EPE) are in px and rates are in percent. A metric is None if no pair has the ground truth for it.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from tfflow.datasets.pair import GroundTruth

OUTLIER_THRESHOLD = 3.0  # px
OUTLIER_RELATIVE_THRESHOLD = 0.05  # of the ground truth's magnitude
SINTEL_PASSES = ("clean", "final")

type Metrics = dict[str, float | None]
# Spring counts errors over 1 px and KITTI 2012 those over 3 px. KITTI 2015's outliers exceed both thresholds above.
type PixelMetric = Literal["epe", "percent_over_1px", "percent_over_3px", "percent_outliers"]


@dataclasses.dataclass(frozen=True)
class RegionSums:
    """The sums over one region of one pair."""

    pixel_count: int
    sums: dict[PixelMetric, float]  # in px for "epe", and a number of pixels for the rates


@dataclasses.dataclass(frozen=True)
class PairScore:
    """The sums of one pair, for each region in which it has ground truth."""

    name: str
    regions: dict[str, RegionSums]


def compute_magnitudes(vectors: np.ndarray) -> np.ndarray:
    """Computes the Euclidean norm [...] of `vectors` [..., 2], in their dtype and unit."""
    magnitudes: np.ndarray = np.sqrt(np.square(vectors[..., 0]) + np.square(vectors[..., 1]))
    return magnitudes


def compute_errors(flow: np.ndarray, ground_truth: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
    """Computes the endpoint error and the magnitude of the ground truth.

    Args:
        flow: Float32 [H, W, 2], in px.
        ground_truth: If it has several vectors per pixel, the minimum error and the maximum magnitude are returned.

    Returns:
        The error and the magnitude, both float32 [H, W] in px.
    """
    if ground_truth.subpixel_flow is None:
        return compute_magnitudes(flow - ground_truth.flow), compute_magnitudes(ground_truth.flow)
    subpixel_flows = np.moveaxis(ground_truth.subpixel_flow, 2, 0)
    epe = np.minimum.reduce([compute_magnitudes(flow - vectors) for vectors in subpixel_flows])
    magnitudes = np.maximum.reduce([compute_magnitudes(vectors) for vectors in subpixel_flows])
    return epe, magnitudes


def _make_region_masks(ground_truth: GroundTruth, magnitudes: np.ndarray) -> dict[str, np.ndarray]:
    """Makes a bool [H, W] mask for each region that the ground truth defines.

    "valid" is every pixel with ground truth. "all" is the same mask, but exists only if it includes occluded pixels.
    """
    valid = ground_truth.valid
    masks = {"valid": valid}
    if ground_truth.covers_occluded:
        masks["all"] = valid
        masks["s0_10"] = valid & (magnitudes <= 10)
        masks["s10_40"] = valid & (magnitudes > 10) & (magnitudes <= 40)
        masks["s40_plus"] = valid & (magnitudes > 40)
    if ground_truth.occluded is not None:
        masks["noc"] = valid & ~ground_truth.occluded
        masks["occluded"] = valid & ground_truth.occluded
    if ground_truth.foreground is not None:
        for region in masks.keys() & {"all", "noc"}:
            masks[f"{region}_fg"] = masks[region] & ground_truth.foreground
            masks[f"{region}_bg"] = masks[region] & ~ground_truth.foreground
    return masks


def score_pair(name: str, flow: np.ndarray, ground_truth: GroundTruth) -> PairScore:
    """Sums the errors of one pair over each region.

    Args:
        name: The pair's name. For Sintel, it starts with the render pass.
        flow: Dense float32 [H, W, 2], in px.
        ground_truth: The ground truth, of the same size.

    Returns:
        The sums of the regions that are not empty.
    """
    epe, magnitudes = compute_errors(flow, ground_truth)
    over_3px_mask = epe > OUTLIER_THRESHOLD
    error_masks: dict[PixelMetric, np.ndarray] = {
        "percent_over_1px": epe > 1,
        "percent_over_3px": over_3px_mask,
        "percent_outliers": over_3px_mask & (epe > OUTLIER_RELATIVE_THRESHOLD * magnitudes),
    }
    regions = {}
    for region, region_mask in _make_region_masks(ground_truth, magnitudes).items():
        pixel_count = int(np.count_nonzero(region_mask))
        if not pixel_count:
            continue
        sums: dict[PixelMetric, float] = {"epe": float(epe.sum(dtype=np.float64, where=region_mask))}
        for metric, error_mask in error_masks.items():
            sums[metric] = int(np.count_nonzero(error_mask & region_mask))
        regions[region] = RegionSums(pixel_count, sums)
    return PairScore(name, regions)


def _select_region(scores: Iterable[PairScore], region: str) -> list[RegionSums]:
    return [score.regions[region] for score in scores if region in score.regions]


def _get_unit_factor(metric: PixelMetric) -> float:
    return 1.0 if metric == "epe" else 100.0


def average_per_image(scores: Iterable[PairScore], region: str, metric: PixelMetric) -> float | None:
    """Averages `metric` over `region` in each pair, and then over the pairs. Returns None if no pair has `region`."""
    means = [pair.sums[metric] / pair.pixel_count for pair in _select_region(scores, region)]
    return _get_unit_factor(metric) * float(np.mean(means)) if means else None


def average_per_pixel(scores: Iterable[PairScore], region: str, metric: PixelMetric) -> float | None:
    """Averages `metric` over the pixels of `region` in all pairs together. Returns None if no pair has `region`."""
    pairs = _select_region(scores, region)
    if not pairs:
        return None
    total = sum(pair.sums[metric] for pair in pairs)
    pixel_count = sum(pair.pixel_count for pair in pairs)
    return _get_unit_factor(metric) * total / pixel_count


def _compute_kitti2012_metrics(scores: list[PairScore]) -> Metrics:
    return {
        "out_noc": average_per_image(scores, "noc", "percent_over_3px"),
        "out_all": average_per_image(scores, "all", "percent_over_3px"),
        "avg_noc": average_per_image(scores, "noc", "epe"),
        "avg_all": average_per_image(scores, "all", "epe"),
        "epe": average_per_image(scores, "valid", "epe"),
    }


def _compute_kitti2015_metrics(scores: list[PairScore]) -> Metrics:
    return {
        "fl_all": average_per_pixel(scores, "all", "percent_outliers"),
        "fl_bg": average_per_pixel(scores, "all_bg", "percent_outliers"),
        "fl_fg": average_per_pixel(scores, "all_fg", "percent_outliers"),
        "fl_all_noc": average_per_pixel(scores, "noc", "percent_outliers"),
        "fl_bg_noc": average_per_pixel(scores, "noc_bg", "percent_outliers"),
        "fl_fg_noc": average_per_pixel(scores, "noc_fg", "percent_outliers"),
        "epe": average_per_image(scores, "valid", "epe"),
    }


def _compute_sintel_pass_metrics(scores: list[PairScore], *, prefix: str) -> Metrics:
    return {
        f"{prefix}epe": average_per_pixel(scores, "all", "epe"),
        f"{prefix}epe_matched": average_per_pixel(scores, "noc", "epe"),
        f"{prefix}epe_unmatched": average_per_pixel(scores, "occluded", "epe"),
        f"{prefix}s0_10": average_per_pixel(scores, "s0_10", "epe"),
        f"{prefix}s10_40": average_per_pixel(scores, "s10_40", "epe"),
        f"{prefix}s40_plus": average_per_pixel(scores, "s40_plus", "epe"),
    }


def _compute_sintel_metrics(scores: list[PairScore]) -> Metrics:
    metrics = _compute_sintel_pass_metrics(scores, prefix="")
    for render_pass in SINTEL_PASSES:
        pass_scores = [score for score in scores if score.name.startswith(render_pass)]
        metrics |= _compute_sintel_pass_metrics(pass_scores, prefix=f"{render_pass}_")
    return metrics


def _compute_spring_metrics(scores: list[PairScore]) -> Metrics:
    return {
        "epe": average_per_pixel(scores, "valid", "epe"),
        "outliers": average_per_pixel(scores, "valid", "percent_outliers"),
        "outliers_1px": average_per_pixel(scores, "valid", "percent_over_1px"),
    }


def compute_generic_metrics(scores: list[PairScore]) -> Metrics:
    """Computes "epe" in px and "outliers" in percent, both averaged per image over all pixels with ground truth."""
    return {
        "epe": average_per_image(scores, "valid", "epe"),
        "outliers": average_per_image(scores, "valid", "percent_outliers"),
    }


_METRIC_FNS: dict[str, Callable[[list[PairScore]], Metrics]] = {
    "kitti2012": _compute_kitti2012_metrics,
    "kitti2015": _compute_kitti2015_metrics,
    "sintel": _compute_sintel_metrics,
    "spring": _compute_spring_metrics,
}


def compute_benchmark_metrics(dataset: str, scores: list[PairScore]) -> Metrics:
    """Computes the official metrics of `dataset`, or the generic ones if it defines none."""
    metric_fn = _METRIC_FNS.get(dataset, compute_generic_metrics)
    return metric_fn(scores)


def compute_pair_metrics(dataset: str, score: PairScore) -> Metrics:
    """Computes the generic metrics of one pair, and the benchmark's metrics for which it has ground truth."""
    metrics = compute_generic_metrics([score])
    for name, value in compute_benchmark_metrics(dataset, [score]).items():
        if value is not None and not name.startswith(SINTEL_PASSES):
            metrics[name] = value
    return metrics


def count_scored_pairs(scores: list[PairScore]) -> Metrics:
    """Counts the pairs with each type of ground truth, because a partial copy of a dataset may lack some types."""
    return {
        "pairs": len(scores),
        "pairs_with_full_truth": len(_select_region(scores, "all")),
        "pairs_with_occlusion_truth": len(_select_region(scores, "noc")),
    }


def format_metric(value: float | None) -> str:
    """Formats a count as an integer, and any other metric with three decimals."""
    if value is None:
        return "no ground truth"
    return str(value) if isinstance(value, int) else f"{value:.3f}"
