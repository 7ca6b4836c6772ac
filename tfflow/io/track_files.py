"""CSV and NPZ files of point tracks. They are written frame by frame, in constant memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfflow.io.files import write_atomically

type AppendFrameFn = Callable[[np.ndarray, np.ndarray], None]  # Takes float32 positions [N, 2] and bool visible [N].


@contextlib.contextmanager
def _open_csv_writer(path: Path, _point_count: int) -> Iterator[AppendFrameFn]:
    frame_indices = itertools.count()

    def append_frame(positions: np.ndarray, visible: np.ndarray) -> None:
        frame_index = next(frame_indices)
        points = enumerate(zip(positions.tolist(), visible.tolist(), strict=True))
        file.writelines(f"{frame_index},{index},{x:.3f},{y:.3f},{flag:d}\n" for index, ((x, y), flag) in points)

    with path.open("w", encoding="ascii", newline="") as file:
        file.write("frame,point,x,y,visible\n")
        yield append_frame


@contextlib.contextmanager
def _open_npz_writer(path: Path, point_count: int) -> Iterator[AppendFrameFn]:
    """Collects the arrays on disk, because their headers need the number of frames."""

    def append_frame(positions: np.ndarray, visible: np.ndarray) -> None:
        positions_file.write(positions.tobytes())
        visible_file.write(visible.tobytes())

    with (
        tempfile.TemporaryFile(dir=path.parent) as positions_file,
        tempfile.TemporaryFile(dir=path.parent) as visible_file,
        path.open("wb") as file,  # given a path that ends in .NPZ, NumPy would append .npz
    ):
        yield append_frame
        positions_file.flush()
        visible_file.flush()
        np.savez(
            file,
            positions=np.memmap(positions_file, np.float32, mode="r").reshape(-1, point_count, 2),
            visible=np.memmap(visible_file, bool, mode="r").reshape(-1, point_count),
        )


_OPEN_FNS = {".csv": _open_csv_writer, ".npz": _open_npz_writer}
TRACK_SUFFIXES = tuple(_OPEN_FNS)


@contextlib.contextmanager
def open_track_writer(path: Path, *, point_count: int) -> Iterator[AppendFrameFn]:
    """Yields a function to call for each of at least one frame. `path` appears only if the block succeeds."""
    with write_atomically(path) as temporary_path, _OPEN_FNS[path.suffix.lower()](temporary_path, point_count) as fn:
        yield fn
