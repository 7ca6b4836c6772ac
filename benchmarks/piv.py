"""Accuracy on particle images, and the fraction of grid vectors that the normalized median test flags.

python -m benchmarks.piv ROOT [--methods=accurate,dis]

ROOT has the layout of the PIV dataset of Cai et al. (2019): NAME_img1.tif, NAME_img2.tif and NAME_flow.flo.
"""

from pathlib import Path

import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness
from tfflow.evaluation.vectors import GridConfig, sample_vectors
from tfflow.io.images import read_image

_METHODS = flags.DEFINE_list("methods", "accurate,balanced,dis", "Presets and OpenCV methods.")
_FLOW_SUFFIX = "_flow.flo"
_GRID_SPACINGS = (16, 8, 4)  # px


def _evaluate_median_test(
    flows: list[np.ndarray], ground_truths: list[np.ndarray], *, spacing: int
) -> harness.TableRow:
    config = GridConfig(grid_spacing=spacing)
    outliers = []
    false_outliers = []
    epes = []
    for flow, ground_truth in zip(flows, ground_truths, strict=True):
        confidence = np.ones(flow.shape[:2])
        grid = sample_vectors(flow, confidence, None, config)
        true_grid = sample_vectors(ground_truth, confidence, None, config)
        outliers.append(grid.outlier.ravel())
        false_outliers.append(true_grid.outlier.ravel())
        epes.append(np.hypot(grid.u - true_grid.u, grid.v - true_grid.v).ravel())
    is_outlier = np.concatenate(outliers)
    epe = np.concatenate(epes)
    return {
        "Spacing": spacing,
        "Flagged %": 100 * float(is_outlier.mean()),
        "Flagged in ground truth %": 100 * float(np.concatenate(false_outliers).mean()),
        "EPE of flagged": float(epe[is_outlier].mean()),
        "EPE of others": float(epe[~is_outlier].mean()),
    }


def main(arguments: list[str]) -> None:
    """Prints each method's EPE in px for each pair, and the results of the median test at several spacings."""
    if len(arguments) != 2:
        raise app.UsageError("specify the dataset's directory")
    root = Path(arguments[1])
    names = sorted(path.name.removesuffix(_FLOW_SUFFIX) for path in root.glob(f"*{_FLOW_SUFFIX}"))
    if not names:
        raise app.UsageError(f"{root} has no file NAME{_FLOW_SUFFIX}")
    pairs = [(read_image(root / f"{name}_img1.tif"), read_image(root / f"{name}_img2.tif")) for name in names]
    ground_truths = [tfflow.read_flow(root / f"{name}{_FLOW_SUFFIX}")[0] for name in names]
    rows: list[harness.TableRow] = []
    median_test_rows: list[harness.TableRow] = []
    for method_name in _METHODS.value:
        flow_fn = harness.make_flow_fn(method_name, use_xla=False)
        flows = [flow_fn(image1, image2) for image1, image2 in pairs]
        epes = {
            name: float(np.linalg.norm(flow - ground_truth, axis=-1).mean())
            for name, flow, ground_truth in zip(names, flows, ground_truths, strict=True)
        }
        rows.append({"Method": method_name, **epes, "Mean": float(np.mean(list(epes.values())))})
        for spacing in _GRID_SPACINGS:
            median_test_rows.append(
                {"Method": method_name, **_evaluate_median_test(flows, ground_truths, spacing=spacing)}
            )
    harness.print_table(rows)
    harness.print_table(median_test_rows)


if __name__ == "__main__":
    app.run(main)
