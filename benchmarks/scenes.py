"""Flow errors on synthetic scenes of each type, and on their small and thin objects. Designs are selected by this.

python -m benchmarks.scenes METHOD... [--pairs=240] [--height=256 --width=512] [--footage | --extended]

A method is an OpenCV baseline, a preset, or PRESET@DIRECTORY for the weights of a work directory.
"""

import collections
import functools
import math

import numpy as np
import tensorflow as tf
from absl import app, flags

from benchmarks import harness
from data_prep.synthetic.generator import generate_scene, get_scene_type
from data_prep.synthetic.scene_types import SceneMode
from tfflow.datasets.pair import GroundTruth
from tfflow.models.base import OUTLIER_THRESHOLD
from tfflow.models.pyramid.losses import make_loss_target

_PAIR_COUNT = flags.DEFINE_integer("pairs", 240, "Number of scenes to evaluate.", lower_bound=1)
_HEIGHT = flags.DEFINE_integer("height", 256, "Image height in px.", lower_bound=32)
_WIDTH = flags.DEFINE_integer("width", 512, "Image width in px.", lower_bound=32)
_FOOTAGE = flags.DEFINE_bool("footage", False, "Use the scenes of `tfflow convert --footage` instead of `--varied`.")
_EXTENDED = flags.DEFINE_bool("extended", False, "Use the scenes of `tfflow convert --extended` instead of `--varied`.")
_LOG_EPSILON = 0.05  # px, added to endpoint errors before taking their logarithm

_generate_cached_scene = functools.cache(generate_scene)


def _compute_small_object_weights(ground_truth: GroundTruth) -> np.ndarray:
    """Returns the weights [H, W] with which the training loss marks the pixels of small and thin objects."""
    valid = ground_truth.valid[None]
    target = make_loss_target(tf.constant(ground_truth.flow[None]), occluded=~valid, valid=valid)
    weights: np.ndarray = target.small_object_mask[0].numpy()
    return weights


def _evaluate_method(method_name: str, *, pair_count: int) -> harness.TableRow:
    """Returns a table row of endpoint errors (EPE) and outlier percentages (EPE over 3 px).

    The percentages are averaged over the pairs of each scene type, except that of small objects, which is pooled over
    their pixels. A few failed scenes affect the geometric mean far less than the mean.
    """
    estimate_flow = harness.make_flow_fn(method_name, use_xla=False)
    mode = SceneMode.from_flags(varied=True, footage=_FOOTAGE.value, extended=_EXTENDED.value)
    mean_epes = []
    mean_log_epes = []
    outlier_percentages = collections.defaultdict(list)
    small_outlier_weight = 0.0
    small_total_weight = 0.0
    for index in range(pair_count):
        pair = _generate_cached_scene(harness.SCENE_SEED, index, (_HEIGHT.value, _WIDTH.value), mode=mode)
        type_name = get_scene_type(harness.SCENE_SEED, index, mode=mode).name
        epe = np.linalg.norm(estimate_flow(pair.image1, pair.image2) - pair.ground_truth.flow, axis=-1)
        is_outlier = epe > OUTLIER_THRESHOLD
        mean_epes.append(epe.mean())
        mean_log_epes.append(np.log(epe + _LOG_EPSILON).mean())
        for group in ("all", type_name):
            outlier_percentages[group].append(100 * float(is_outlier.mean()))
        if type_name == "small_objects":
            weights = _compute_small_object_weights(pair.ground_truth)
            small_outlier_weight += float(np.sum(weights * is_outlier))
            small_total_weight += float(weights.sum())
    row: harness.TableRow = {
        "method": method_name,
        "EPE": float(np.mean(mean_epes)),
        "geometric mean": math.exp(np.mean(mean_log_epes)) - _LOG_EPSILON,
        "small %": 100 * small_outlier_weight / max(small_total_weight, 1),
    }
    for group, percentages in sorted(outlier_percentages.items()):
        row[f"{group} %"] = float(np.mean(percentages))
    return row


def main(arguments: list[str]) -> None:
    """Prints a table with a row for each method that `arguments` name."""
    method_names = arguments[1:]
    if not method_names:
        raise app.UsageError("specify at least one method")
    harness.print_table(_evaluate_method(name, pair_count=_PAIR_COUNT.value) for name in method_names)


if __name__ == "__main__":
    app.run(main)
