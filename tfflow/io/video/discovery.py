"""Discovery of the videos in a directory tree."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import av

from tfflow.core.errors import InputError
from tfflow.io import files, images
from tfflow.io.frame_sequence import list_image_files, list_image_sources
from tfflow.io.video.demuxing import open_video

# These count as videos without probing, so that a corrupt one is reported.
_VIDEO_SUFFIX = re.compile(
    r"\.(3g[p2]|apng|asf|avi|cine|dv|f4v|flv|h?26[456]|hevc|ivf|m[124]v|m2ts|mj2|mjpe?g|mkv|mov|mp4|mpe?g|mts|mxf|nut"
    r"|ogv|rmvb|ts|vob|webm|wmv|y4m)"
)
# These are skipped without probing, because a dataset can have millions of them.
_SIDECAR_SUFFIX = re.compile(r"\.(csv|flo5?|json|mat|np[yz]|pfm|srt|txt|vtk|vtt|xml)")
_ANIMATION_SUFFIXES = (".gif", ".png", ".webp")
_TEXT_ART_CODECS = ("bintext", "idf", "xbin")  # FFmpeg renders some binary files as text screens.
_THUMBNAIL_QUALIFIER = re.compile(r"[-_. ][a-z]+$|\.[a-z]\w*$")


def _has_animation_suffix(path: Path) -> bool:
    return path.suffix.lower() in _ANIMATION_SUFFIXES


def _can_decode_two_frames(path: Path) -> bool:
    try:
        with open_video(path) as (container, stream, _):
            if stream.codec_context.name in _TEXT_ART_CODECS:
                return False
            frames = list(itertools.islice(container.decode(stream), 2))
            return len(frames) == 2
    except av.FFmpegError, OSError, ValueError:
        return False


def _is_video_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    if _VIDEO_SUFFIX.fullmatch(suffix):
        return True
    if suffix in _ANIMATION_SUFFIXES:
        return path.is_file() and images.is_animation(path)
    if suffix in images.FRAME_SUFFIXES or _SIDECAR_SUFFIX.fullmatch(suffix):
        return False
    return path.is_file() and _can_decode_two_frames(path)


def _iterate_videos(directory: Path, excluded_paths: frozenset[Path], *, skip_unreadable: bool) -> Iterator[Path]:
    """Yields the videos below `directory`. Follows symbolic links to directories, except those that form a cycle."""
    excluded_paths |= {directory.resolve()}
    for name in files.list_visible_names(directory):
        path = directory / name
        if not path.is_dir():
            if _is_video_file(path) and path.resolve() not in excluded_paths:
                yield path
        elif path.resolve() not in excluded_paths and (not skip_unreadable or os.access(path, os.R_OK | os.X_OK)):
            yield from _iterate_videos(path, excluded_paths, skip_unreadable=skip_unreadable)


def _is_thumbnail(image_path: Path, video_stems: set[str]) -> bool:
    """Accepts a.jpg, a.mp4.jpg and a-poster.jpg for the video stem "a", but not the frame a_0001.jpg."""
    stem = image_path.stem.casefold()
    return stem in video_stems or _THUMBNAIL_QUALIFIER.sub("", stem) in video_stems


def _check_no_frame_sequence(root: Path, image_paths: list[Path], video_paths: list[Path]) -> None:
    """Rejects a `root` whose images could be a frame sequence, rather than thumbnails and at most one cover image."""
    video_stems = {path.stem.casefold() for path in video_paths}
    still_paths = sorted(set(image_paths).difference(video_paths))
    frame_paths = [path for path in still_paths if not _is_thumbnail(path, video_stems)]
    if not frame_paths:
        return
    frame_path = frame_paths[0]
    is_numbered = len(still_paths) > 1 and frame_path.stem.isdecimal()
    if len(frame_paths) > 1 or is_numbered or len(list_image_sources(frame_path)) > 1:
        raise InputError(
            f"{root}: contains both frames ({frame_path.name}) and videos ({video_paths[0].relative_to(root)}); move"
            f" either elsewhere, or select the frames with a pattern such as {root / '%04d'}{frame_path.suffix}"
        )


def find_videos(root: Path, excluded_paths: Iterable[Path]) -> dict[Path, Path]:
    """Finds every file below `root` that FFmpeg reads as a video.

    Args:
        root: The directory to search.
        excluded_paths: Directories and files to skip, such as the run's own outputs.

    Returns:
        Each video's path by its output subdirectory, which is its path relative to `root` without the suffix. An
        animation keeps its suffix if another video has the same stem.

    Raises:
        InputError: If `root` also contains a frame sequence, or two videos would share an output subdirectory.
    """
    image_paths = list_image_files(root)
    resolved_exclusions = frozenset(path.resolve() for path in excluded_paths)
    video_paths = list(_iterate_videos(root, resolved_exclusions, skip_unreadable=len(image_paths) > 1))
    if video_paths:
        _check_no_frame_sequence(root, image_paths, video_paths)
    paths_by_subdirectory: dict[Path, Path] = {}
    for path in sorted(video_paths, key=_has_animation_suffix):
        subdirectory = path.relative_to(root).with_suffix("")
        if subdirectory in paths_by_subdirectory and _has_animation_suffix(path):
            subdirectory = path.relative_to(root)
        if subdirectory in paths_by_subdirectory:
            duplicate = paths_by_subdirectory[subdirectory]
            raise InputError(f"{path}: would get the same directory as {duplicate.name}; rename one of them")
        paths_by_subdirectory[subdirectory] = path
    return dict(sorted(paths_by_subdirectory.items(), key=lambda item: item[1]))
