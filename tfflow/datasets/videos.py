"""Videos without ground truth: their discovery under a root, and their frame pairs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from tfflow.core.errors import InputError
from tfflow.io import files, images
from tfflow.io.frame_sequence import FrameSequence, list_image_files, list_image_sources, open_frame_sequence
from tfflow.io.frames import Frame, FrameOrError, SelectionConfig, check_frame_pair
from tfflow.io.video.discovery import find_videos


class FlowEstimate(Protocol):
    """The attributes of `tfflow.Result`, which this layer cannot import."""

    flow: np.ndarray
    confidence: np.ndarray
    occlusion: np.ndarray

    @property
    def backward(self) -> np.ndarray:
        """The flow from frame 2 to frame 1."""

    @property
    def cut(self) -> bool:
        """Whether the frames show different shots."""


type EstimatePairFn = Callable[[Frame, Frame], FlowEstimate]


@dataclasses.dataclass(frozen=True, eq=False)
class Video:
    """A video file or a directory of frames, named by its path relative to the root."""

    name: str
    sequence: FrameSequence

    def format_pair_name(self, index1: int, index2: int) -> str:
        """Formats the name of the pair from frame `index1` to frame `index2`."""
        return f"{self.name}/{index1:07d}-{index2:07d}"

    def _read_selected_frames(self, selection: SelectionConfig) -> Iterator[FrameOrError]:
        """Reads the frames of the selected pairs, and continues after an unreadable image file."""
        start_indices = selection.get_start_indices()
        last_index = start_indices[-1] + selection.gap

        def is_selected(index: int) -> bool:
            return index in start_indices or index - selection.gap in start_indices or index > last_index

        next_index = selection.start
        while next_index <= last_index:
            try:
                for item in self.sequence.read_frames(next_index, is_selected=is_selected):
                    if isinstance(item, InputError):
                        yield item
                        continue
                    index, frame = item
                    next_index = index + 1
                    if index <= last_index:
                        yield index, selection.downscale_frame(frame)
                    if index >= last_index:
                        return
            except InputError as error:
                yield error
                if self.sequence.image_sources:
                    while not is_selected(next_index):
                        next_index += 1
                    next_index += 1
                    continue
            return

    def read_pairs(self, selection: SelectionConfig, skipped: list[str]) -> Iterator[tuple[int, Frame, Frame]]:
        """Yields (index of frame1, frame1, frame2) for each intact pair of `selection`, in constant memory.

        A message is appended to `skipped` for each corrupt range, unreadable image and change of the frame size.
        """
        for item in selection.iterate_pairs(self._read_selected_frames(selection)):
            if isinstance(item, InputError):
                skipped.append(str(item))
                continue
            _, frame1, frame2 = item
            try:
                check_frame_pair(frame1, frame2)
            except InputError as error:
                skipped.append(str(error))
            else:
                yield item


def _is_frame_directory(directory: Path, excluded_paths: Sequence[Path]) -> bool:
    """Checks for two frames or more. Images beside a video are its thumbnails, or `find_videos` rejects them."""
    image_paths = list_image_files(directory)
    frame_count = len(list_image_sources(image_paths[0])) if len(image_paths) == 1 else len(image_paths)
    return frame_count > 1 and not find_videos(directory, excluded_paths)


def _find_frame_directories(directory: Path, excluded_paths: Sequence[Path], visited: set[Path]) -> Iterator[Path]:
    """Yields the directories of frames at and below `directory`. `visited` holds resolved paths, and grows."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    if _is_frame_directory(directory, excluded_paths):
        yield directory
    for name in files.list_visible_names(directory):
        if (directory / name).is_dir():
            yield from _find_frame_directories(directory / name, excluded_paths, visited)


def list_videos(root: Path, *, excluded_paths: Sequence[Path] = ()) -> tuple[list[Video], list[str]]:
    """Opens the videos under `root`, without decoding them.

    Args:
        root: Any source that `open_frame_sequence` accepts, or a directory tree of videos and directories of frames.
        excluded_paths: Directories to skip, such as the command's output.

    Returns:
        At least one video, and one message for each video that cannot be opened.
    """
    if not root.is_dir():
        return [Video(root.name, open_frame_sequence(root))], []
    visited = {path.resolve() for path in excluded_paths} - {root.resolve()}
    paths = [*find_videos(root, excluded_paths).values(), *_find_frame_directories(root, excluded_paths, visited)]
    videos = []
    skipped = []
    for path in sorted(paths):
        name = root.resolve().name if path == root else path.relative_to(root).as_posix()
        try:
            videos.append(Video(name, open_frame_sequence(path)))
        except InputError as error:
            skipped.append(str(error))
    if not videos:
        suffixes = ", ".join(images.FRAME_SUFFIXES)
        raise InputError(
            skipped[0] if skipped else f"{root}: contains no video and no directory of frames ({suffixes})"
        )
    return videos, skipped
