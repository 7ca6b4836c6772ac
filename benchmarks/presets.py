"""Time and error of every preset, compared with OpenCV's DIS and DeepFlow, and a plot of error against time.

python -m benchmarks.presets kitti2015=ROOT [DATASET=ROOT ...] [--errors=FILE.json] [--plot=presets.png] [--xla]

A DATASET is one of `tfflow evaluate`, with that command's metrics, or `stereo` or `tapvid`, which the benchmarks'
modules of those names define. Times are warm medians on the first dataset, from arrays to forward flow.
"""

import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path

from absl import app, flags

from benchmarks import harness, stereo, tapvid
from benchmarks.cold_start import read_peak_megabytes
from benchmarks.harness import FlowFn
from tfflow.core.lazy import tf
from tfflow.datasets.pair import FlowPair
from tfflow.evaluation import metrics
from tfflow.models import registry
from tfflow.models.pyramid.config import PRESETS
from tfflow.runtime.execution import ExecutionMode

_METHODS = flags.DEFINE_list("methods", None, "Baselines, presets or PRESET@WORK_DIRECTORY. The default is all.")
_ERRORS = flags.DEFINE_string("errors", None, "A JSON file that stores the errors, so that a rerun only measures time.")
_PLOT = flags.DEFINE_string("plot", None, "An image file for the plot of error against time.")
_XLA = flags.DEFINE_bool("xla", False, "Also measure each preset with XLA, in total and by stage.")
_TIMED_PAIR_COUNT = 3
_METRIC_NAMES_BY_DATASET = {"kitti2012": ("out_noc", "avg_noc"), "kitti2015": ("fl_all", "epe")}
_DEFAULT_METRIC_NAMES = ("epe", "outliers")
_EVALUATE_FNS = {"stereo": stereo.evaluate_flow, "tapvid": tapvid.evaluate_flow}
_PLOT_TITLES = {
    "kitti2012": "KITTI 2012: Out-Noc, %",
    "kitti2015": "KITTI 2015: Fl-all, %",
    "stereo": "Stereo: over 1 px, %",
    "tapvid": "Real video: over 3 px, %",
}

type Errors = dict[str, dict[str, float]]  # by DATASET=ROOT, then by metric; the first is the one to rank by


def _measure_time(method_name: str, pairs: list[FlowPair], *, use_xla: bool) -> dict[str, float]:
    estimate_flow = harness.make_flow_fn(method_name, use_xla=use_xla)
    seconds = [harness.measure_warm_seconds(estimate_flow, pair.image1, pair.image2, run_count=3) for pair in pairs]
    return {"seconds": statistics.median(seconds), "peak MB": round(read_peak_megabytes())}


def _evaluate_dataset(method_name: str, entry: str) -> dict[str, float]:
    """Computes the metrics of a method on the dataset of `entry`, which is DATASET=ROOT."""
    estimate_flow: FlowFn = harness.make_flow_fn(method_name, use_xla=False)
    dataset, _, root = entry.partition("=")
    if dataset in _EVALUATE_FNS:
        return _EVALUATE_FNS[dataset](estimate_flow, Path(root))
    scores = []
    for pair_files in harness.parse_datasets([entry])[dataset]:
        pair = pair_files.load_pair()
        scores.append(metrics.score_pair(pair_files.name, estimate_flow(pair.image1, pair.image2), pair.ground_truth))
    values = metrics.compute_generic_metrics(scores) | metrics.compute_benchmark_metrics(dataset, scores)
    selected_values = {name: values[name] for name in _METRIC_NAMES_BY_DATASET.get(dataset, _DEFAULT_METRIC_NAMES)}
    return {name: math.nan if value is None else value for name, value in selected_values.items()}


def _evaluate_methods(method_names: list[str], entries: list[str], path: Path | None) -> dict[str, Errors]:
    """Computes the errors that the file `path` lacks, by method, and saves them after each dataset."""
    errors_by_method: dict[str, Errors] = json.loads(path.read_text()) if path and path.exists() else {}
    for method_name in method_names:
        errors = errors_by_method.setdefault(method_name, {})
        for entry in entries:
            if entry not in errors:
                errors[entry] = harness.run_in_subprocess(_evaluate_dataset, method_name, entry)
                if path:
                    path.write_text(json.dumps(errors_by_method))
    return {name: {entry: errors_by_method[name][entry] for entry in entries} for name in method_names}


def _profile_stages(preset: str, pair: FlowPair) -> harness.TableRow:
    """Measures each stage of the model with XLA, and the estimator with and without backward flow, in ms."""
    from tfflow.inference.estimator import Estimator  # imports TensorFlow, which a baseline's process must not

    model = registry.load_flow_model(None, preset=preset, mode=ExecutionMode.XLA)
    estimator = Estimator(model)
    images = [tf.cast(image[None], tf.float32) for image in (pair.image1, pair.image2)]
    encoded1, encoded2 = map(model.encode_image, images)
    matches = model.match_features(encoded1, encoded2)
    stages: dict[str, Callable[[], object]] = {
        "encode": lambda: [model.encode_image(image).image.numpy() for image in images],
        "match": lambda: model.match_features(encoded1, encoded2)[-1][0].flow.numpy(),
        "decode": lambda: model.estimate_flow(encoded1, encoded2, matches).flow.numpy(),
        "total": lambda: estimator(pair.image1, pair.image2).flow,
        "with backward": lambda: estimator(pair.image1, pair.image2).backward,
    }
    row: harness.TableRow = {"ms": preset}
    for stage_name, run_stage in stages.items():
        row[stage_name] = round(1000 * harness.measure_warm_seconds(run_stage, run_count=7))
    return row


def _plot_error_against_time(path: str, errors_by_method: dict[str, Errors], seconds: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    entries = list(next(iter(errors_by_method.values())))
    figure = Figure(figsize=(2.6 * len(entries), 2.7), layout="constrained")
    (all_axes,) = figure.subplots(nrows=1, ncols=len(entries), squeeze=False)
    for axes, entry in zip(all_axes, entries, strict=True):
        dataset, _, _ = entry.partition("=")
        values = {name: next(iter(errors[entry].values())) for name, errors in errors_by_method.items()}
        preset_names = [name for name in values if name in PRESETS]
        other_names = [name for name in values if name not in PRESETS]
        for names, style in ((preset_names, "o-"), (other_names, "s")):
            axes.plot([seconds[name] for name in names], [values[name] for name in names], style)
        for index, (name, value) in enumerate(values.items()):
            offset = (8, 6) if index % 2 else (-3, -13)  # in points; neighboring labels would overlap
            axes.annotate(name, (seconds[name], value), xytext=offset, textcoords="offset points", ha="center", size=8)
        axes.set_xscale("log")
        axes.set_title(_PLOT_TITLES.get(dataset, f"{dataset}: EPE, px"), size=10)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.17)
        axes.set_ylim(0, 1.15 * max(values.values()))
    figure.supxlabel(f"seconds per {entries[0].partition('=')[0]} pair", size=10)
    figure.savefig(path, dpi=90)


def main(arguments: list[str]) -> None:
    """Prints a table of time and error for each method, and with --xla one of time per stage for each preset."""
    entries = arguments[1:]
    (timed_pair_files,) = harness.parse_datasets(entries[:1]).values()
    pairs = [pair_files.load_pair() for pair_files in timed_pair_files[:_TIMED_PAIR_COUNT]]
    method_names = _METHODS.value or [*harness.list_baselines(), *PRESETS]
    errors_by_method = _evaluate_methods(method_names, entries, Path(_ERRORS.value) if _ERRORS.value else None)

    rows: list[harness.TableRow] = []
    seconds = {}
    for name, errors in errors_by_method.items():
        columns = harness.run_in_subprocess(_measure_time, name, pairs, use_xla=False)
        seconds[name] = columns["seconds"]
        if _XLA.value:
            columns["with XLA"] = harness.run_in_subprocess(_measure_time, name, pairs, use_xla=True)["seconds"]
        for entry, values in errors.items():
            columns |= {f"{entry.partition('=')[0]} {metric_name}": value for metric_name, value in values.items()}
        rows.append({"method": name, **columns})
    harness.print_table(rows)
    if _XLA.value:
        harness.print_table(harness.run_in_subprocess(_profile_stages, preset, pairs[0]) for preset in PRESETS)
    if _PLOT.value:
        _plot_error_against_time(_PLOT.value, errors_by_method, seconds)


if __name__ == "__main__":
    app.run(main)
