"""Quality of the predicted confidence and occlusion mask.

python -m benchmarks.confidence kitti2015=ROOT [sintel=ROOT ...] [--model=DIRECTORY]
"""

import dataclasses

import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness
from tfflow.datasets.pair_files import PairFiles
from tfflow.evaluation import metrics

_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_DROPPED_FRACTION = 0.2  # of each pair's valid pixels, those with the lowest confidence
_CONFIDENCE_THRESHOLD = 0.9
_INLIER_THRESHOLD = 3  # px


def _evaluate_dataset(estimator: tfflow.Estimator, dataset: str, pairs: list[PairFiles]) -> harness.TableRow:
    scores = []
    filtered_scores = []
    confident_epes = []
    true_positive_count = 0
    predicted_occluded_count = 0
    true_occluded_count = 0
    for pair_files in pairs:
        pair = pair_files.load_pair()
        ground_truth = pair.ground_truth
        valid = ground_truth.valid
        result = estimator(pair.image1, pair.image2)
        scores.append(metrics.score_pair(pair_files.name, result.flow, ground_truth))

        min_confidence = np.quantile(result.confidence[valid], _DROPPED_FRACTION)
        filtered_ground_truth = dataclasses.replace(ground_truth, valid=valid & (result.confidence >= min_confidence))
        filtered_scores.append(metrics.score_pair(pair_files.name, result.flow, filtered_ground_truth))

        epe = np.linalg.norm(result.flow - ground_truth.flow, axis=-1)
        confident_epes.append(epe[valid & (result.confidence > _CONFIDENCE_THRESHOLD)])

        if ground_truth.occluded is not None and ground_truth.covers_occluded:
            true_positive_count += int((valid & result.occlusion & ground_truth.occluded).sum())
            predicted_occluded_count += int((valid & result.occlusion).sum())
            true_occluded_count += int((valid & ground_truth.occluded).sum())

    filtered_outliers = metrics.compute_generic_metrics(filtered_scores)["outliers"]
    inlier_fraction = float((np.concatenate(confident_epes) < _INLIER_THRESHOLD).mean())
    f1_denominator = predicted_occluded_count + true_occluded_count
    return {
        "dataset": dataset,
        "outliers %": metrics.compute_generic_metrics(scores)["outliers"],
        f"without the least confident {_DROPPED_FRACTION:.0%}": filtered_outliers,
        f"% within {_INLIER_THRESHOLD} px above {_CONFIDENCE_THRESHOLD}": 100 * inlier_fraction,
        "occlusion F1, pooled": 2 * true_positive_count / f1_denominator if f1_denominator else "no ground truth",
    }


def main(arguments: list[str]) -> None:
    """Prints a table with a row for each dataset."""
    datasets = harness.parse_datasets(arguments[1:])
    estimator = tfflow.load(_MODEL.value)
    harness.print_table(_evaluate_dataset(estimator, dataset, pairs) for dataset, pairs in datasets.items())


if __name__ == "__main__":
    app.run(main)
