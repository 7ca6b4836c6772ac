"""Finds and reads the flow files of another method, which are named and laid out like their ground truth."""

import collections
from pathlib import Path

import numpy as np

from tfflow.core.errors import InputError
from tfflow.datasets.pair_files import PairFiles, find_existing_file
from tfflow.evaluation.metrics import SINTEL_PASSES
from tfflow.io.flow_files import FLOW_SUFFIXES, read_flow
from tfflow.io.images import check_same_size


def _list_candidate_paths(pair: PairFiles) -> list[Path]:
    """Lists the relative paths that the prediction for `pair` may have, the most specific one first.

    They are the pair's name, each trailing part of the path of its ground truth, and KITTI's submission path.
    """
    ground_truth_paths = [path for path in (pair.flow_path, pair.visible_flow_path) if path]
    candidates = []
    if not Path(pair.name).is_absolute() and ".." not in pair.name:
        candidates.append(Path(pair.name + ground_truth_paths[0].suffix))
    trailing_paths = [Path(*path.parts[start:]) for path in ground_truth_paths for start in range(1, len(path.parts))]
    trailing_paths.sort(key=lambda path: -len(path.parts))
    candidates += [path for path in trailing_paths if ".." not in path.parts]
    candidates.append(Path("flow", ground_truth_paths[0].name))
    return candidates


def _find_prediction_file(directory: Path, pair: PairFiles) -> Path | None:
    for candidate in _list_candidate_paths(pair):
        suffixes = (candidate.suffix, *FLOW_SUFFIXES)
        if path := find_existing_file(*(directory / candidate.with_suffix(suffix) for suffix in suffixes)):
            return path
    return None


def _list_omitted_passes(paths_by_name: dict[str, Path]) -> tuple[str, ...]:
    """Lists the name prefixes of the Sintel passes that have no prediction, provided that any pair has one."""
    if not paths_by_name:
        return ()
    prefixes = [f"{render_pass}/" for render_pass in SINTEL_PASSES]
    return tuple(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in paths_by_name))


def find_prediction_files(directory: Path, pairs: list[PairFiles]) -> dict[str, Path]:
    """Finds the prediction for each of `pairs` in `directory`.

    Returns:
        The paths by pair name.

    Raises:
        InputError: If a file is ambiguous or missing. An entire Sintel pass may be omitted.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory of predictions")
    paths_by_name: dict[str, Path] = {}
    ground_truths_by_path = collections.defaultdict(set)
    for pair in pairs:
        path = _find_prediction_file(directory, pair)
        if path is None:
            continue
        paths_by_name[pair.name] = path
        ground_truths_by_path[path].add(pair.flow_path or pair.visible_flow_path)
        if len(ground_truths_by_path[path]) > 1:
            unique_path = directory / _list_candidate_paths(pair)[0]
            raise InputError(f"{path}: could be the prediction for several pairs; rename it to {unique_path}")

    omitted_passes = _list_omitted_passes(paths_by_name)
    missing = [pair for pair in pairs if pair.name not in paths_by_name and not pair.name.startswith(omitted_passes)]
    if missing:
        example = _list_candidate_paths(missing[0])[0]
        raise InputError(f"{directory}: has no prediction for {len(missing)} of {len(pairs)} pairs, such as {example}")
    return paths_by_name


def _find_nearest_valid_columns(valid_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the column [H, W] of the nearest valid pixel on the left (or -1) and on the right (or W), inclusively."""
    width = valid_mask.shape[1]
    columns = np.arange(width)
    left = np.maximum.accumulate(np.where(valid_mask, columns, -1), axis=1)
    flipped_right = np.minimum.accumulate(np.where(valid_mask, columns, width)[:, ::-1], axis=1)
    return left, flipped_right[:, ::-1]


def fill_gaps(flow: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Densifies sparse flow as KITTI's evaluation code does.

    A gap within a row gets the minimum of the vectors at its two ends, for u and v separately, and a gap at the end of
    a row gets the nearest vector. Empty rows at the top and the bottom then copy the nearest row. Others remain zero.

    Args:
        flow: Float32 [H, W, 2], in px, zero where it is invalid.
        valid_mask: Bool [H, W], with at least one True.

    Returns:
        Float32 [H, W, 2], in px.
    """
    height, width = valid_mask.shape
    left, right = _find_nearest_valid_columns(valid_mask)
    left_columns = np.clip(np.where(left < 0, right, left), 0, width - 1)
    right_columns = np.clip(np.where(right == width, left, right), 0, width - 1)
    rows = np.arange(height)
    filled: np.ndarray = np.minimum(flow[rows[:, None], left_columns], flow[rows[:, None], right_columns])
    nonempty_rows = np.flatnonzero(valid_mask.any(axis=1))
    return filled[np.clip(rows, nonempty_rows[0], nonempty_rows[-1])]


def read_prediction(path: Path, image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Reads a flow file and fills its gaps.

    Args:
        path: The flow file.
        image: [H, W, 3], the first image of the pair, whose size the flow must have.

    Returns:
        Dense float32 flow [H, W, 2] in px, and the bool [H, W] mask of the file's valid pixels, or None if all are.
    """
    flow, valid_mask = read_flow(path)
    check_same_size({str(path): flow, "its frame": image})
    if not valid_mask.any():
        raise InputError(f"{path}: every vector is marked invalid, so there is nothing to score")
    if valid_mask.all():
        return flow, None
    return fill_gaps(flow, valid_mask), valid_mask
