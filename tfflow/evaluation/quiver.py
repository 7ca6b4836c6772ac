"""Quiver plots: a grid's vectors as arrows over the first frame."""

import math

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tfflow.io.images import to_uint8
from tfflow.io.vector_files import VectorGrid

_PLOT_INCHES = 8.0  # the longer side of the image
_MARGIN_INCHES = (0.9, 0.6, 0.25, 0.45)  # left, bottom, right and top; they are fixed, so all plots of a sequence align
_DOTS_PER_INCH = 120
_MAX_ARROWS_PER_SIDE = 80
_REFERENCE_PERCENTILE = 99  # of the speeds
_REFERENCE_LENGTH = 1.5  # of an arrow of that speed, in distances between arrows
_SHAFT_WIDTH = 0.1  # in distances between arrows
_MAX_SHAFT_INCHES = 0.025
_BACKGROUND_WHITE = 400  # the gray level that is drawn white; above 255, so that arrows stand out from a bright image
_INLIER_COLOR = "yellow"
_OUTLIER_COLOR = "red"


def _compute_reference_speed(grid: VectorGrid) -> float:
    """Computes a high speed among the inliers, rounded to two digits."""
    speeds = np.hypot(grid.u, grid.v)
    inlier_speeds = speeds[(speeds > 0) & ~grid.outlier]
    if not inlier_speeds.size:
        return float(np.nanmax(speeds, initial=0)) or 1.0
    return float(f"{np.percentile(inlier_speeds, _REFERENCE_PERCENTILE):.2g}")


def render_quiver(grid: VectorGrid, image: np.ndarray, *, pixel_size: float) -> np.ndarray:
    """Draws a grid's vectors over an image, with outliers in red, and with axes and a key in the grid's units.

    Args:
        grid: The vectors. A grid of over 80 points on a side is subsampled.
        image: The first frame: RGB [H, W, 3] of uint8, uint16 or float32.
        pixel_size: The side length of its pixels, in the grid's unit of length.

    Returns:
        Uint8 RGB [h, w, 3].
    """
    height, width = image.shape[:2]
    inches_per_pixel = _PLOT_INCHES / max(height, width)
    left, bottom, right, top = _MARGIN_INCHES
    figure_width = left + width * inches_per_pixel + right
    figure_height = bottom + height * inches_per_pixel + top
    figure = Figure(figsize=(figure_width, figure_height), dpi=_DOTS_PER_INCH)
    figure.subplots_adjust(
        left=left / figure_width,
        bottom=bottom / figure_height,
        right=1 - right / figure_width,
        top=1 - top / figure_height,
    )
    axes = figure.add_subplot(xlabel="x", ylabel="y")
    extent = (-pixel_size / 2, (width - 0.5) * pixel_size, (height - 0.5) * pixel_size, -pixel_size / 2)
    axes.imshow(to_uint8(image).mean(axis=-1), cmap="gray", vmin=0, vmax=_BACKGROUND_WHITE, extent=extent)

    stride = math.ceil(max(grid.x.shape) / _MAX_ARROWS_PER_SIDE)
    x, y, u, v, is_outlier = (array[::stride, ::stride] for array in (grid.x, grid.y, grid.u, grid.v, grid.outlier))
    arrow_spacing = min(grid.spacing * stride, max(height, width) * pixel_size / 8)
    reference_speed = _compute_reference_speed(grid)
    arrows = axes.quiver(
        x,
        y,
        u,
        v,
        color=np.where(is_outlier.ravel(), _OUTLIER_COLOR, _INLIER_COLOR),
        angles="xy",
        scale_units="xy",
        scale=reference_speed / (_REFERENCE_LENGTH * arrow_spacing),
        units="inches",
        width=min(_SHAFT_WIDTH * arrow_spacing / pixel_size * inches_per_pixel, _MAX_SHAFT_INCHES),
    )
    key_height = figure_height - top / 2
    key_label = f"{reference_speed:g}"
    axes.quiverkey(arrows, left, key_height, reference_speed, key_label, coordinates="inches", labelpos="W", color="k")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
