"""Draws the README's figure: a video frame, the default preset's flow and DIS's flow, on one color scale.

python -m benchmarks.visualization VIDEO --frame=N [--model=DIRECTORY] [--output=docs/example.jpg]
"""

from pathlib import Path

import cv2
import numpy as np
from absl import app, flags

import tfflow
from benchmarks import harness
from tfflow.io.images import write_image

_FRAME_INDEX = flags.DEFINE_integer("frame", 0, "Index of the pair's first frame.", lower_bound=0)
_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_OUTPUT = flags.DEFINE_string("output", "docs/example.jpg", "The image file to write.")
_PANEL_WIDTH = 400  # px
_PANEL_PADDING = ((24, 2), (2, 2), (0, 0))  # px; the title is in the top margin
_MARGIN_GRAY_LEVEL = 40
_COLOR_SCALE_PERCENTILE = 99
_JPEG_QUALITY = 85


def _draw_panel(image: np.ndarray, *, title: str) -> np.ndarray:
    height, width = image.shape[:2]
    thumbnail = cv2.resize(image, (_PANEL_WIDTH, _PANEL_WIDTH * height // width), interpolation=cv2.INTER_AREA)
    panel = np.pad(thumbnail, _PANEL_PADDING, constant_values=_MARGIN_GRAY_LEVEL)
    font = cv2.FONT_HERSHEY_SIMPLEX
    return cv2.putText(panel, title, (6, 17), font, fontScale=0.5, color=(255, 255, 255), lineType=cv2.LINE_AA)


def main(arguments: list[str]) -> None:
    """Writes the figure for the video that `arguments` name."""
    if len(arguments) != 2:
        raise app.UsageError("specify one video")
    image1, image2 = harness.read_video_frames(Path(arguments[1]), max_count=2, start_index=_FRAME_INDEX.value)
    flows_by_title = {
        "tfflow": tfflow.load(_MODEL.value)(image1, image2).flow,
        "OpenCV DIS, medium": harness.make_flow_fn("dis")(image1, image2),
    }
    magnitudes = np.linalg.norm(list(flows_by_title.values()), axis=-1)
    scale = float(np.percentile(magnitudes, _COLOR_SCALE_PERCENTILE))
    panels = [_draw_panel(image1, title="frame")]
    panels += [_draw_panel(tfflow.colorize(flow, scale), title=title) for title, flow in flows_by_title.items()]
    write_image(_OUTPUT.value, np.hstack(panels), options=[cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])


if __name__ == "__main__":
    app.run(main)
