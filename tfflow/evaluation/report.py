"""A self-contained HTML report: the benchmark's metrics, then the visualizations of each pair, worst pair first."""

import base64
import heapq
import html
from typing import NamedTuple

import cv2
import numpy as np

from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.evaluation import metrics
from tfflow.evaluation.flow_colors import colorize, compute_color_scale
from tfflow.io.images import encode_image, to_uint8

_MAX_VISUALIZED_PAIRS = 200  # the other, better pairs are listed without images, which keeps the page small
_THUMBNAIL_WIDTH = 480  # px
_ERROR_OCTAVES = 4  # the color map covers this many factors of 2 on each side of the outlier threshold
_MIN_COLOR_INDEX = 24  # the colors below it are too close to the black of invalid pixels
_EPSILON = 1e-6
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 1.5em; color: #222 }
table { border-collapse: collapse } th, td { padding: .2em 1em .2em 0; text-align: left }
td { text-align: right; font-variant-numeric: tabular-nums }
h3 { margin: 1.2em 0 .3em; font-size: 1em; overflow-wrap: anywhere } h3 span { font-weight: normal; color: #555 }
.images { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 6px }
figure { margin: 0 } img { width: 100% } figcaption { font-size: .85em; color: #555 }
"""


class _SortKey(NamedTuple):
    """Orders pairs from the best to the worst."""

    percent_outliers: float
    epe: float


class _VisualizedPair(NamedTuple):
    sort_key: _SortKey
    pair_index: int
    html: str


def _render_error_map(flow: np.ndarray, ground_truth: GroundTruth) -> np.ndarray:
    """Renders the error as uint8 RGB on a log scale: blue below the outlier threshold, green at it and red above it."""
    epe, magnitudes = metrics.compute_errors(flow, ground_truth)
    threshold = np.maximum(metrics.OUTLIER_THRESHOLD, metrics.OUTLIER_RELATIVE_THRESHOLD * magnitudes)
    log_error = np.log2(epe / threshold + _EPSILON) / _ERROR_OCTAVES
    color_indices = np.clip(128 + 127 * log_error, _MIN_COLOR_INDEX, 255).astype(np.uint8)
    bgr = cv2.applyColorMap(color_indices, cv2.COLORMAP_TURBO)
    error_map: np.ndarray = bgr[..., ::-1] * ground_truth.valid[..., None]
    return error_map


def _format_thumbnail(caption: str, image: np.ndarray, valid_mask: np.ndarray | None = None) -> str:
    """Formats an HTML figure. Downscaling averages only valid pixels, so that sparse ground truth keeps its colors."""
    height, width = image.shape[:2]
    thumbnail_width = min(_THUMBNAIL_WIDTH, width)
    size = (thumbnail_width, max(1, height * thumbnail_width // width))
    thumbnail = cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    if valid_mask is not None:
        valid_fraction = cv2.resize(valid_mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        thumbnail = thumbnail / np.maximum(valid_fraction, _EPSILON)[..., None]
    jpeg = encode_image(np.clip(thumbnail, 0, 255).astype(np.uint8), ".jpg")
    uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return f'<figure><img alt="{caption}" src="{uri}"><figcaption>{caption}</figcaption></figure>'


def _format_visualizations(flow: np.ndarray, pair: FlowPair) -> str:
    ground_truth = pair.ground_truth
    valid_mask = ground_truth.valid
    scale = float(compute_color_scale(ground_truth.flow[valid_mask]))
    thumbnails = [
        _format_thumbnail("first frame", to_uint8(pair.image1)),
        _format_thumbnail(f"flow, full saturation at {scale:.0f} px", colorize(flow, scale=scale)),
        _format_thumbnail("ground truth", colorize(ground_truth.flow, scale=scale, valid=valid_mask), valid_mask),
        _format_thumbnail("error", _render_error_map(flow, ground_truth), valid_mask),
    ]
    return f'<div class="images">{"".join(thumbnails)}</div>'


def _format_table_row(row: list[str]) -> str:
    name, *values = row
    cells = "".join(f"<td>{html.escape(value)}</td>" for value in values)
    return f"<tr><th>{name}</th>{cells}</tr>"


class HtmlReport:
    """Collects a heading for every pair, and visualizations for the worst pairs."""

    def __init__(self) -> None:
        self._sort_keys: list[_SortKey] = []
        self._headings: list[str] = []
        self._worst_pairs: list[_VisualizedPair] = []  # a min-heap

    def add_pair(self, score: metrics.PairScore, flow: np.ndarray, pair: FlowPair) -> None:
        """Adds a pair with its estimated `flow`, float32 [H, W, 2] in px."""
        pair_metrics = metrics.compute_generic_metrics([score])
        sort_key = _SortKey(percent_outliers=pair_metrics["outliers"] or 0.0, epe=pair_metrics["epe"] or 0.0)
        has_capacity = len(self._worst_pairs) < _MAX_VISUALIZED_PAIRS
        if has_capacity or sort_key > self._worst_pairs[0].sort_key:
            entry = _VisualizedPair(sort_key, len(self._headings), _format_visualizations(flow, pair))
            if has_capacity:
                heapq.heappush(self._worst_pairs, entry)
            else:
                heapq.heapreplace(self._worst_pairs, entry)

        summary = f"{sort_key.percent_outliers:.2f}% outliers, mean error {sort_key.epe:.2f} px"
        if not score.regions:
            summary = "no ground truth"
        self._sort_keys.append(sort_key)
        self._headings.append(f"<h3>{html.escape(score.name)} <span>{summary}</span></h3>")

    def render_page(self, title: str, table_rows: list[list[str]]) -> bytes:
        """Renders the page as UTF-8. Each of `table_rows` is the name of a metric followed by its values."""
        visualizations = {entry.pair_index: entry.html for entry in self._worst_pairs}
        pair_indices = sorted(range(len(self._headings)), key=self._sort_keys.__getitem__, reverse=True)
        sections = "".join(self._headings[index] + visualizations.get(index, "") for index in pair_indices)
        table = "".join(_format_table_row(row) for row in table_rows)
        page = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
            f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
            f"<h1>{html.escape(title)}</h1><table>{table}</table><p>Rates are in percent and errors in pixels.</p>"
            "<h2>Pairs, worst first</h2><p>An outlier's error exceeds both 3 px and 5% of the true magnitude. "
            "Error colors range from blue through green, at that threshold, to dark red at 16 times the threshold. "
            f"Pixels without ground truth are black.</p>{sections}</html>\n"
        )
        return page.encode(errors="replace")
