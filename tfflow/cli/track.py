"""Tracks points of the first frame through a video, a multi-page TIFF, a directory of frames or a live source."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from absl import flags as absl_flags

from tfflow.cli import messages, options, process, video_io
from tfflow.core.errors import InputError
from tfflow.core.iterators import duplicate_iterator
from tfflow.core.progress import track_progress
from tfflow.evaluation.vectors import compute_grid_positions
from tfflow.io.files import check_outputs
from tfflow.io.frames import MAX_FRAME_COUNT
from tfflow.io.point_files import read_points
from tfflow.io.track_files import TRACK_SUFFIXES, open_track_writer

if TYPE_CHECKING:
    from tfflow.applications.tracking import TrackedFrame
    from tfflow.io.video.writer import TimedFrame

USAGE = "tfflow track VIDEO --output=tracks.csv [--points=FILE.csv | --grid_spacing=16] [--picture=tracks.mp4]"

_TRAIL_FRAME_COUNT = 8
_SUBPIXEL_BITS = 4  # of OpenCV's drawing coordinates
_MARKER_RADIUS_FRACTION = 1 / 300  # of the frame's longer side
_MIN_MARKER_RADIUS = 1.5  # px
_MAX_HUE = 150  # magenta, in OpenCV's units of 2 degrees


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow track`."""
    video_io.define_flags(
        flags,
        output_help="A .csv file with frame, point, x, y and visible, or an .npz file with positions and visible.",
    )
    options.define_string(flags, "points", "A .csv file with the x and y of each point in the first frame, in px.")
    absl_flags.DEFINE_integer(
        "grid_spacing",
        default=16,
        help="Without --points: the distance between the points of a grid, in px.",
        lower_bound=1,
        flag_values=flags,
    )
    options.define_string(flags, "picture", "A video such as tracks.mp4 that shows the visible points.")


def make_grid_points(*, height: int, width: int, spacing: int) -> np.ndarray:
    """Makes float32 [N, 2], (x, y) in px, row by row. The grid starts half a `spacing` from the frame's corner."""
    x, y = (compute_grid_positions(length, spacing=spacing) for length in (width, height))
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2).astype(np.float32)


def make_point_colors(points: np.ndarray) -> list[list[int]]:
    """Assigns an RGB color to each point, with a hue that follows its initial row."""
    hues = np.interp(points[:, 1], (points[:, 1].min(), points[:, 1].max() + 1), (0, _MAX_HUE))
    hsv_colors = np.stack(np.broadcast_arrays(hues, 255, 255), axis=-1).astype(np.uint8)
    colors: list[list[int]] = cv2.cvtColor(hsv_colors[None], cv2.COLOR_HSV2RGB)[0].tolist()
    return colors


def draw_trails(image: np.ndarray, history: Sequence[TrackedFrame], colors: list[list[int]]) -> np.ndarray:
    """Draws a marker and a trail for each point that is visible in the last frame of `history`.

    Args:
        image: The last frame of `history` as uint8 RGB [H, W, 3].
        history: Consecutive frames. A trail covers those since its point was last not visible.
        colors: The RGB color of each point.

    Returns:
        A copy of `image` with the drawing.
    """
    image = image.copy()
    subpixel_scale = 2**_SUBPIXEL_BITS
    radius = round(subpixel_scale * max(_MARKER_RADIUS_FRACTION * max(image.shape), _MIN_MARKER_RADIUS))
    trails = np.stack([past.positions for past in reversed(history)], axis=1)
    trail_lengths = np.cumprod([past.visible for past in reversed(history)], axis=0).sum(axis=0)
    for index in np.flatnonzero(trail_lengths):
        trail = np.rint(subpixel_scale * trails[index, : trail_lengths[index]]).astype(np.int32)
        cv2.polylines(image, [trail], isClosed=False, color=colors[index], lineType=cv2.LINE_AA, shift=_SUBPIXEL_BITS)
        cv2.circle(image, trail[0].tolist(), radius, colors[index], cv2.FILLED, cv2.LINE_AA, shift=_SUBPIXEL_BITS)
    return image


def _render_frames(
    source: video_io.Source, tracked_frames: Iterable[TrackedFrame], points: np.ndarray
) -> Iterator[TimedFrame]:
    colors = make_point_colors(points)
    history: collections.deque[TrackedFrame] = collections.deque(maxlen=_TRAIL_FRAME_COUNT)
    tracked_frames, duplicate_frames = duplicate_iterator(tracked_frames)
    timed_frames = video_io.to_timed_frames(source, (tracked_frame.frame for tracked_frame in duplicate_frames))
    for tracked_frame, timed_frame in zip(tracked_frames, timed_frames, strict=True):
        history.append(tracked_frame)
        yield timed_frame._replace(image=draw_trails(timed_frame.image, history, colors))


def _write_outputs(
    flags: options.Flags, source: video_io.Source, tracked_frames: Iterable[TrackedFrame], points: np.ndarray
) -> None:
    """Writes --output and --picture in one pass over `tracked_frames`."""
    frame_count = 0
    visible_count = 0

    def record_frame(tracked_frame: TrackedFrame) -> TrackedFrame:
        nonlocal frame_count, visible_count
        frame_count += 1
        visible_count = tracked_frame.visible.sum()
        if append_frame_fn:
            append_frame_fn(tracked_frame.positions, tracked_frame.visible)
        return tracked_frame

    with (
        open_track_writer(Path(flags.output), point_count=len(points))
        if flags.output
        else contextlib.nullcontext() as append_frame_fn,
        track_progress(tracked_frames, label="track", total=source.frame_count or None, unit="frame") as progress,
    ):
        recorded_frames = map(record_frame, progress)
        if flags.picture:
            frames = _render_frames(source, recorded_frames, points)
            video_io.write_frames(flags.picture, source, frames, frame_rate=source.frame_rate, keeps_audio=False)
        else:
            collections.deque(recorded_frames, maxlen=0)
    if flags.output:
        counts = f"{messages.format_count(len(points), 'point')} in {messages.format_count(frame_count, 'frame')}"
        messages.print_written_outputs(f"{flags.output}: {counts}, {visible_count:,} visible in the last")
    messages.print_written_outputs(flags.picture)


def _check_flags(flags: options.Flags, source: video_io.Source) -> None:
    from tfflow.io.video.writer import check_video_output

    input_paths = source.list_paths()
    if flags.points is not None:
        options.require_flags(flags, "points")
        options.reject_flags(flags, ["grid_spacing"], reason="and --points exclude each other")
        input_paths.append(Path(flags.points))
    if flags.picture:
        check_video_output(flags.picture)
    else:
        options.require_flags(flags, "output")
    check_outputs([flags.output, flags.picture], input_paths)
    if flags.output and Path(flags.output).suffix.lower() not in TRACK_SUFFIXES:
        raise InputError(f"{flags.output}: --output must end in {' or '.join(TRACK_SUFFIXES)}")


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Tracks the points, and writes the tracks and their visualization in constant memory."""
    source = video_io.open_source_argument(flags, arguments, usage=USAGE)
    _check_flags(flags, source)
    preset = options.get_preset_name(flags)
    points = read_points(flags.points) if flags.points else None

    process.configure_inference()
    from tfflow.applications import tracking
    from tfflow.inference.estimator import make_estimate_fn

    pair_count = tracking.PAIRS_PER_FRAME * source.frame_count or MAX_FRAME_COUNT
    estimate_fn = make_estimate_fn(options.get_model_location(flags), preset, pair_count=pair_count)
    with video_io.open_frames(source) as (first_frame, frames):
        if points is None:
            height, width = first_frame.pixels.shape[:2]
            points = make_grid_points(height=height, width=width, spacing=flags.grid_spacing)
        tracking.check_points(points, first_frame, name=flags.points or f"--grid_spacing={flags.grid_spacing}")
        tracked_frames = tracking.iterate_tracked_frames(frames, points.astype(np.float32), estimate_fn)
        _write_outputs(flags, source, tracked_frames, points)
