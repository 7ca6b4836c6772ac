"""Writes the files of one pair, whether it stands alone or belongs to a sequence."""

from pathlib import Path

from tfflow.evaluation.vectors import GridConfig, sample_vectors
from tfflow.inference.result import Result
from tfflow.io.frames import Frame
from tfflow.io.images import write_image
from tfflow.io.result_files import write_results
from tfflow.io.vector_files import has_vector_suffix, write_vectors

QUIVER_FIELD = "quiver"


def write_pair_outputs(
    paths_by_field: dict[str, Path], frame1: Frame, result: Result, grid_config: GridConfig, *, frame_gap: int = 1
) -> None:
    """Writes each field in the format of its path's suffix.

    Args:
        paths_by_field: The file for each attribute of `Result` that is written, and for `QUIVER_FIELD`.
        frame1: The pair's first frame.
        result: The pair's result.
        grid_config: The grid and the units of a vector file and of the quiver plot.
        frame_gap: The number of time steps between the two frames.
    """
    grid = None
    for field, path in paths_by_field.items():
        if field != QUIVER_FIELD and not has_vector_suffix(path):
            write_results({path: getattr(result, field)})
            continue
        if grid is None:
            grid = sample_vectors(result.flow, result.confidence, frame1.valid_mask, grid_config, frame_gap=frame_gap)
        if field == QUIVER_FIELD:
            from tfflow.evaluation.quiver import render_quiver  # loads Matplotlib, which no other output needs

            write_image(path, render_quiver(grid, frame1.pixels, pixel_size=grid_config.pixel_size))
        else:
            write_vectors(path, grid)
