"""Scores tfflow, or the flow files of another method, with each benchmark's official metrics."""

from typing import Any, NamedTuple

import numpy as np

from data_prep.config import VIDEO, SceneConfig
from tfflow.cli import messages, options, process
from tfflow.core.errors import InputError
from tfflow.datasets.catalog import DATASETS, list_pairs
from tfflow.datasets.pair import FlowPair
from tfflow.datasets.videos import list_videos
from tfflow.evaluation.evaluator import EvaluationSet, PredictFn, evaluate_method
from tfflow.evaluation.metrics import Metrics, format_metric
from tfflow.evaluation.predictions import find_prediction_files, read_prediction
from tfflow.io.files import check_outputs, write_bytes, write_json
from tfflow.io.frames import SelectionConfig, to_frame_pair
from tfflow.io.paths import Location, to_local_path

USAGE = "tfflow evaluate --dataset=NAME --root=DIR [--model=PATH | --predictions=DIR]"
_MAX_USEFUL_WARP_ERROR_RATIO = 0.95


class _EvaluationJob(NamedTuple):
    evaluation_set: EvaluationSet
    predict_fn: PredictFn
    method_metadata: dict[str, str]  # identifies the method in the table and in the JSON file


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow evaluate`."""
    options.define_evaluation_set_flags(flags, accepts_video=True)
    options.define_config_flags(flags, SelectionConfig)
    options.define_model_flag(flags)
    options.define_preset_flags(flags)
    options.define_string(flags, "predictions", "Score this directory's flow files, named like their ground truth.")
    options.define_string(flags, "json", "Also write the metrics to this file, with a row for each pair.")
    options.define_string(flags, "report", "Also write an HTML page with visualizations of each pair.")


def _prepare_model_job(flags: options.Flags) -> _EvaluationJob:
    preset = options.get_preset_name(flags)
    evaluation_set = options.find_evaluation_set(flags, output_paths=[flags.json, flags.report])
    process.configure_inference()
    from tfflow.inference.estimator import make_estimate_fn

    model = options.get_model_location(flags)
    metadata = options.read_model_metadata(flags)
    estimate_fn = make_estimate_fn(model, preset, pair_count=len(evaluation_set.sources))

    def predict_flow(_name: str, pair: FlowPair) -> tuple[np.ndarray, None]:
        frame1, frame2 = to_frame_pair(pair.image1, pair.image2)
        return estimate_fn(frame1, frame2).flow, None

    return _EvaluationJob(evaluation_set, predict_flow, metadata)


def _prepare_predictions_job(flags: options.Flags) -> _EvaluationJob:
    if flags.model or flags.dataset not in DATASETS:
        raise InputError("--predictions cannot be combined with --model or with a generated dataset")
    listing = list_pairs(flags.dataset, to_local_path(flags.root), for_evaluation=True)
    prediction_paths = find_prediction_files(to_local_path(flags.predictions), listing.pairs)
    dataset_paths = [path for pair in listing.pairs for path in pair.paths]
    check_outputs([flags.json, flags.report], [flags.root, *prediction_paths.values(), *dataset_paths])
    sources = [pair.to_source() for pair in listing.pairs if pair.name in prediction_paths]

    def read_pair_prediction(name: str, pair: FlowPair) -> tuple[np.ndarray, np.ndarray | None]:
        return read_prediction(prediction_paths[name], pair.image1)

    evaluation_set = EvaluationSet(sources, listing.skipped)
    return _EvaluationJob(evaluation_set, read_pair_prediction, {"predictions": flags.predictions})


def _read_training_digests(model: Location | None) -> set[str] | None:
    """Reads which pairs `model` was trained on. Only a work directory records them; a .keras file does not."""
    from tfflow.models.weight_files import is_keras_file
    from tfflow.training.work_directory import read_training_pairs

    if model is None or is_keras_file(model):
        return None
    return read_training_pairs(model)


def _make_metric_rows(all_metrics: Metrics, held_out_metrics: Metrics | None) -> list[list[str]]:
    """Makes a table row for each metric, with a second column if `held_out_metrics` is set."""
    rows = [["", "all pairs", "held out"]] if held_out_metrics else []
    for name, value in all_metrics.items():
        row = [name, format_metric(value)]
        if held_out_metrics and name in held_out_metrics:
            row.append(format_metric(held_out_metrics[name]))
        rows.append(row)
    return rows


def _print_table(rows: list[list[str]]) -> None:
    for name, *values in rows:
        cells = "".join(f" {value:>15}" for value in values)
        print(f"{name:28}{cells}")


def _evaluate_videos(flags: options.Flags) -> None:
    """Scores the model on video without ground truth, prints the metrics, and writes --json."""
    options.reject_flags(
        flags, ("predictions", "report", *SceneConfig().to_flags()), reason=f"does not apply to --dataset={VIDEO}"
    )
    preset = options.get_preset_name(flags)
    selection = options.read_config(flags, SelectionConfig)
    videos, skipped = list_videos(to_local_path(flags.root))
    video_paths = [path for video in videos for path in video.sequence.list_paths()]
    check_outputs([flags.json], [flags.root, *video_paths, *options.list_model_paths(flags)])
    process.configure_inference()
    from tfflow.evaluation.video_metrics import estimate_pair_count, evaluate_videos
    from tfflow.inference.estimator import make_estimate_fn

    metadata = options.read_model_metadata(flags)
    flow_count = 2 * estimate_pair_count(videos, selection)  # forward and backward
    estimate_fn = make_estimate_fn(options.get_model_location(flags), preset, pair_count=flow_count)
    evaluation = evaluate_videos(estimate_fn, videos, selection)
    skipped += evaluation.skipped
    messages.print_skipped_pairs(skipped)

    metrics = evaluation.compute_metrics()
    if flags.json:
        details = {"cut_pairs": evaluation.cuts, "skipped": skipped, "per_pair": evaluation.to_rows()}
        write_json(flags.json, {"dataset": VIDEO, **metadata, "selection": selection.to_flags(), **metrics, **details})
    rows = [[name, value] for name, value in metadata.items()]
    rows += [[name, "no change" if value is None else format_metric(value)] for name, value in metrics.items()]
    _print_table(rows)
    if (metrics["warp_error_ratio"] or 0) > _MAX_USEFUL_WARP_ERROR_RATIO:
        messages.print_notice("the flow warps hardly better than zero flow: the video is static, or the flow is wrong")
    messages.print_written_outputs(flags.json)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Evaluates the model or the predictions, prints the metrics, and writes --json and --report."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_dataset_flags(flags)
    if flags.dataset == VIDEO:
        _evaluate_videos(flags)
        return
    options.reject_flags(flags, SelectionConfig().to_flags(), reason=f"requires --dataset={VIDEO}")
    job = _prepare_predictions_job(flags) if flags.predictions else _prepare_model_job(flags)
    model = options.get_model_location(flags)
    report = None
    if flags.report:
        from tfflow.evaluation.report import HtmlReport  # imports TensorFlow

        report = HtmlReport()

    evaluation = evaluate_method(
        job.predict_fn,
        job.evaluation_set,
        dataset=flags.dataset,
        training_digests=_read_training_digests(model),
        report=report,
    )
    messages.print_skipped_pairs(job.evaluation_set.skipped)

    all_metrics = evaluation.compute_metrics()
    held_out_metrics = evaluation.compute_held_out_metrics()
    document: dict[str, Any] = {"dataset": flags.dataset, **job.method_metadata, **all_metrics}
    rows = [[name, value] for name, value in job.method_metadata.items()]
    rows += _make_metric_rows(all_metrics, held_out_metrics)
    if model is not None:
        training_pair_count = evaluation.count_training_pairs()
        document |= {"pairs_trained_on": training_pair_count, "held_out": held_out_metrics}
        rows.append(["pairs_trained_on", "not recorded" if training_pair_count is None else str(training_pair_count)])

    if flags.json:
        write_json(flags.json, document | {"skipped": job.evaluation_set.skipped, "per_pair": evaluation.to_rows()})
    if report is not None:
        method_name = flags.predictions or f"tfflow {flags.preset}"
        write_bytes(flags.report, report.render_page(f"{flags.dataset}: {method_name}", rows))
    _print_table(rows)
    messages.print_written_outputs(flags.json, flags.report)
