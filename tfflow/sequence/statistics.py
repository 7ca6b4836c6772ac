"""Per-pair statistics of a sequence, and their CSV tables.

The statistics are appended to a log beside the flow files, so that a resumed run has those of every pair.
"""

import collections
import contextlib
import csv
import io
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2

from tfflow.inference.result import Result
from tfflow.io import files
from tfflow.io.frames import Frame

# One JSON list per line. The directory's metadata file holds the format version.
STATISTICS_FILE = ".tfflow.rows"
_DECIMAL_COUNT = 4


class PairStatistics(NamedTuple):
    """The statistics of one pair. The field names are the CSV columns.

    Attributes:
        frame: The index of the first frame.
        seconds: Its timestamp in a video, or None.
        cut: Whether the pair is a scene cut.
        motion: The mean flow magnitude, in px.
        confidence: The mean confidence.
    """

    frame: int
    seconds: float | None
    cut: bool
    motion: float
    confidence: float


def compute_statistics(index: int, frame1: Frame, result: Result) -> PairStatistics:
    """Computes the statistics of pair `index`. The means are over the valid pixels of `frame1`."""
    valid_mask = None if frame1.valid_mask is None else frame1.valid_mask.view("uint8")
    magnitudes = cv2.magnitude(result.flow[..., 0], result.flow[..., 1])
    return PairStatistics(
        frame=index,
        seconds=None if frame1.timestamp_seconds is None else round(frame1.timestamp_seconds, _DECIMAL_COUNT),
        cut=result.cut,
        motion=round(cv2.mean(magnitudes, valid_mask)[0], _DECIMAL_COUNT),
        confidence=round(cv2.mean(result.confidence, valid_mask)[0], _DECIMAL_COUNT),
    )


def append_statistics(directory: Path, rows: Iterable[PairStatistics]) -> None:
    """Appends `rows` to the log. Each starts with a newline, because a killed run may have left a partial line."""
    with files.translate_os_errors(directory, "written"):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / STATISTICS_FILE).open("a") as file:
            file.writelines(f"\n{json.dumps(row)}" for row in rows)


def read_statistics_log(directory: Path) -> dict[int, PairStatistics]:
    """Reads the log in `directory`, keyed by pair index. Skips partial lines. A missing log is empty."""
    path = directory / STATISTICS_FILE
    if not path.exists():
        return {}
    rows_by_index = {}
    for line in files.read_bytes(path).splitlines():
        with contextlib.suppress(ValueError, TypeError):
            row = PairStatistics(*json.loads(line))
            rows_by_index[row.frame] = row
    return rows_by_index


def read_statistics(directory: Path, pair_indices: Iterable[int]) -> list[PairStatistics]:
    """Reads the statistics of those `pair_indices` that are in the log in `directory`."""
    rows_by_index = read_statistics_log(directory)
    return [rows_by_index[index] for index in pair_indices if index in rows_by_index]


def _to_csv_values(row: Sequence[object]) -> list[object]:
    return [int(value) if isinstance(value, bool) else value for value in row]


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with files.write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            writer.writerow(_to_csv_values(row))


def _read_csv(path: Path, columns: Sequence[str]) -> list[list[str]]:
    """Reads the rows of an existing table. A missing file, or one with other `columns`, has none."""
    try:
        header, *rows = csv.reader(io.StringIO(files.read_text(path), newline=""))
    except ValueError, csv.Error:
        return []
    if header != list(columns):
        return []
    return [row for row in rows if len(row) == len(columns)]


def write_table(path: Path, rows: Iterable[PairStatistics]) -> None:
    """Writes the CSV table of one sequence."""
    _write_csv(path, PairStatistics._fields, rows)


def append_table_row(path: Path, row: PairStatistics) -> None:
    """Appends `row` to the CSV table of one sequence in a single write, and creates the table if it is missing."""
    if not path.exists():
        write_table(path, [row])
        return
    with files.translate_os_errors(path, "written"), path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(_to_csv_values(row))


def has_other_frames(path: Path, rows: Iterable[PairStatistics]) -> bool:
    """Checks whether the table at `path` has a row for a frame that is not among `rows`."""
    stored_frames = {row[0] for row in _read_csv(path, PairStatistics._fields)}
    return not stored_frames <= {str(row.frame) for row in rows}


def write_tree_table(
    path: Path, videos: Iterable[tuple[Path, Iterable[PairStatistics]]], *, failed_subdirectories: Collection[Path]
) -> None:
    """Writes the CSV table of a directory tree.

    Args:
        path: The CSV file.
        videos: Each video's output subdirectory and rows.
        failed_subdirectories: Those of the videos that failed. Their rows in the existing file are kept, except where
            `videos` has a row for the same frame.
    """
    columns = ("video", *PairStatistics._fields)
    previous_rows: dict[str, dict[int, Sequence[object]]] = collections.defaultdict(dict)
    if failed_subdirectories:
        for video_name, frame, *values in _read_csv(path, columns):
            if frame.isdecimal():
                previous_rows[video_name][int(frame)] = (frame, *values)

    def merge_rows() -> Iterator[Sequence[object]]:
        for subdirectory, rows in videos:
            # The leading ./ prevents a spreadsheet from interpreting the name as a formula.
            video_name = f"./{subdirectory.as_posix()}".encode(errors="backslashreplace").decode()
            rows_by_frame = previous_rows[video_name] if subdirectory in failed_subdirectories else {}
            rows_by_frame.update((row.frame, row) for row in rows)
            for frame_index in sorted(rows_by_frame):
                yield (video_name, *rows_by_frame[frame_index])

    _write_csv(path, columns, merge_rows())
