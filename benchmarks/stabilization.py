"""Measures the remaining jitter and the crop of `stabilize_frames` and of FFmpeg's vidstab.

    python -m benchmarks.stabilization VIDEO_OR_DIRECTORY...

Both are measured on the output frames with OpenCV's feature tracking, so they do not depend on tfflow's flow. The
`ffmpeg` command must have the vidstab filters.
"""

import itertools
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness

_SMOOTHING_FRAMES = flags.DEFINE_integer("smoothing_frames", 25, "The smoothing radius of both methods.")
_CROP_SAMPLE_STRIDE = 5  # in frames


def run_vidstab(frames: list[np.ndarray], *, smoothing_frames: int) -> list[np.ndarray]:
    """Stabilizes uint8 RGB frames with vidstab's defaults, which include the smallest constant zoom."""
    height, width = frames[0].shape[:2]
    raw_format = ["-f", "rawvideo", "-pix_fmt", "rgb24"]
    command = ["ffmpeg", "-v", "error", *raw_format, "-s", f"{width}x{height}", "-i", "-", "-vf"]
    data = np.stack(frames).tobytes()
    with tempfile.TemporaryDirectory() as directory:
        detection = ["format=yuv444p,vidstabdetect", "-f", "null", "-"]
        subprocess.run([*command, *detection], input=data, cwd=directory, check=True)
        transform = [f"format=yuv444p,vidstabtransform=smoothing={smoothing_frames}", *raw_format, "-"]
        process = subprocess.run([*command, *transform], input=data, cwd=directory, check=True, stdout=subprocess.PIPE)
    return list(np.frombuffer(process.stdout, np.uint8).reshape(-1, height, width, 3))


def measure_jitter(frames: list[np.ndarray]) -> float:
    """Measures the mean over frames of the median acceleration of tracked corners, in px per squared frame."""
    grayscales = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    accelerations = []
    for previous_image, image, next_image in zip(grayscales, grayscales[1:], grayscales[2:], strict=False):
        corners = cv2.goodFeaturesToTrack(image, maxCorners=400, qualityLevel=0.001, minDistance=min(image.shape) / 20)
        previous_corners, previous_status, _ = cv2.calcOpticalFlowPyrLK(image, previous_image, corners, corners.copy())
        next_corners, next_status, _ = cv2.calcOpticalFlowPyrLK(image, next_image, corners, corners.copy())
        is_tracked = np.logical_and(previous_status, next_status).ravel()
        second_differences = (previous_corners - 2 * corners + next_corners).reshape(-1, 2)[is_tracked]
        accelerations.append(np.linalg.norm(np.median(second_differences, axis=0)))
    return float(np.mean(accelerations))


def measure_retained_area(frames: list[np.ndarray], outputs: list[np.ndarray]) -> float:
    """Measures the mean fraction of a frame's area that its output shows, by matching SIFT features."""
    detector = cv2.SIFT.create(nfeatures=300)
    matcher = cv2.BFMatcher(crossCheck=True)
    areas = []
    for frame, output in itertools.islice(zip(frames, outputs, strict=True), 0, None, _CROP_SAMPLE_STRIDE):
        frame_keypoints, frame_descriptors = detector.detectAndCompute(frame, None)
        output_keypoints, output_descriptors = detector.detectAndCompute(output, None)
        matches = matcher.match(output_descriptors, frame_descriptors)
        output_points = np.array([output_keypoints[match.queryIdx].pt for match in matches])
        frame_points = np.array([frame_keypoints[match.trainIdx].pt for match in matches])
        matrix, _ = cv2.estimateAffinePartial2D(output_points, frame_points)
        areas.append(np.linalg.det(matrix[:, :2]))
    return float(np.mean(areas))


def main(arguments: list[str]) -> None:
    """Prints one row for each video."""
    if len(arguments) < 2:
        raise app.UsageError("specify at least one video or directory of frames")
    rows = []
    for path in map(Path, arguments[1:]):
        frames = list(tfflow.read_frames(path))
        outputs_by_method = {
            "tfflow": list(tfflow.stabilize_frames(frames, _SMOOTHING_FRAMES.value)),
            "vidstab": run_vidstab(frames, smoothing_frames=_SMOOTHING_FRAMES.value),
        }
        row: harness.TableRow = {"video": path.name, "input jitter": measure_jitter(frames)}
        for method, outputs in outputs_by_method.items():
            row[f"{method} jitter"] = measure_jitter(outputs)
            row[f"{method} area"] = f"{measure_retained_area(frames, outputs):.0%}"
        rows.append(row)
    harness.print_table(rows)


if __name__ == "__main__":
    app.run(main)
