"""Measures the PSNR of `interpolate_frame`, and of OpenCV's DIS with two remaps, on triplets of real frames.

    python -m benchmarks.interpolation DIRECTORY...

Each directory has Middlebury's layout: a subdirectory for each scene, with frame10.png, frame11.png and the frame
between them, frame10i11.png.
"""

from pathlib import Path

import cv2
import numpy as np
from absl import app

import tfflow
from benchmarks import harness
from tfflow.io.images import read_image


def interpolate_with_dis(image1: np.ndarray, image2: np.ndarray) -> np.ndarray:
    """Averages both uint8 RGB images, each remapped by half of the mean of DIS's forward and negated backward flow."""
    estimate_flow = harness.make_flow_fn("dis")
    half_flow = (estimate_flow(image1, image2) - estimate_flow(image2, image1)) / 4
    rows, columns = np.indices(image1.shape[:2], np.float32)
    grid = np.dstack([columns, rows])
    samples = [
        cv2.remap(image.astype(np.float32), positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for image, positions in ((image1, grid - half_flow), (image2, grid + half_flow))
    ]
    mean: np.ndarray = np.rint(np.mean(samples, axis=0))
    return mean.astype(np.uint8)


def main(arguments: list[str]) -> None:
    """Prints the mean PSNR in dB of each method for each directory."""
    if len(arguments) < 2:
        raise app.UsageError("specify at least one directory of scenes")
    rows: list[harness.TableRow] = []
    for directory in map(Path, arguments[1:]):
        scores = []
        for path in sorted(directory.glob("*/frame10i11.png")):
            image1 = read_image(path.with_name("frame10.png"))
            image2 = read_image(path.with_name("frame11.png"))
            predictions = (tfflow.interpolate_frame(image1, image2), interpolate_with_dis(image1, image2))
            scores.append([cv2.PSNR(prediction, read_image(path)) for prediction in predictions])
        tfflow_psnr, dis_psnr = np.mean(scores, axis=0)
        rows.append({"set": directory.name, "tfflow": f"{tfflow_psnr:.2f}", "DIS": f"{dis_psnr:.2f}"})
    harness.print_table(rows)


if __name__ == "__main__":
    app.run(main)
