"""Point tracking by fusing the flow over several frame gaps.

The flow of consecutive frames is chained. Every `_KEYFRAME_INTERVAL`-th frame is a keyframe, which also gets direct
flows from two earlier keyframes and from frame 0. Each flow proposes a position for each point, and the proposals that
agree are averaged. A direct flow thus removes the drift of the chain, and finds a point again after an occlusion. The
frames since the previous keyframe are then corrected backward from the fused positions.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tfflow.applications.inputs import load_default_estimator
from tfflow.core.errors import InputError
from tfflow.inference.estimator import Estimator
from tfflow.inference.result import Result
from tfflow.inference.warm_start import EstimateFn, WarmStartTracker
from tfflow.io.frames import Frame, SelectionConfig, check_image_iterable, to_frame
from tfflow.io.images import ImageLike, is_path
from tfflow.io.paths import PathLike
from tfflow.io.sources import iterate_intact_frames, open_source

PAIRS_PER_FRAME = 2  # an upper bound on the mean number of flows

_MAX_POINT_COUNT = 2_500_000  # Every pixel of 1920x1080 fits.
_KEYFRAME_INTERVAL = 4
_KEYFRAME_HISTORY_LENGTH = 3  # direct flows start at the newest and the oldest; more gaps gain nothing

# The confidences between which a flow's factor on the visibility rises from 0 to 1. A direct flow needs more, because
# it fails more often, and the chain can replace it.
_CONSECUTIVE_CONFIDENCE_RANGE = (0.0, 0.4)
_DIRECT_CONFIDENCE_RANGE = (0.15, 0.65)
# The mean absolute patch differences, in standard deviations of the frame, between which it falls from 1 to 0.
_PATCH_DIFFERENCE_RANGE = (0.35, 0.7)
_OCCLUSION_PENALTY = 0.9  # below 1, because the occlusion mask also covers visible pixels at motion boundaries
_MIN_VISIBILITY = 0.15
_MIN_CONFIDENCE = 0.01  # bounds the variance of a flow
_EPSILON = 1e-6

_INLIER_RADIUS = 3  # px, within which two proposals agree
_PATCH_OFFSETS = np.array(list(itertools.product((-2, 0, 2), repeat=2)))  # px
_CONTRAST_SAMPLE_STRIDE = 8  # px
_INVERSION_ITERATION_COUNT = 4
_MAX_INVERSION_RESIDUAL = 1.5  # px
_BORDER_TOLERANCE = 1  # px beyond the centers of the outermost pixels


@dataclasses.dataclass(frozen=True)
class Tracks:
    """The tracks of N points through T frames.

    Attributes:
        positions: Float32 [T, N, 2], (x, y) in px. Always finite, but only a guess where `visible` is False.
        visible: Bool [T, N], False where a point is occluded, outside the frame, in another shot or lost.
    """

    positions: np.ndarray
    visible: np.ndarray


class TrackedFrame(NamedTuple):
    """A frame with its row of `Tracks`: `positions` is float32 [N, 2] in px, and `visible` is bool [N]."""

    frame: Frame
    positions: np.ndarray
    visible: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class _TrackState:
    """An estimate of the N points in one frame.

    Attributes:
        frame: The frame.
        positions: Float [N, 2], (x, y) in px.
        variance: Float [N], summed over the flows from frame 0. Its unit is the variance of one flow of confidence 1.
        visibility: Float [N] in 0..1, multiplied over the same flows.
    """

    frame: Frame
    positions: np.ndarray
    variance: np.ndarray
    visibility: np.ndarray

    def to_tracked_frame(self) -> TrackedFrame:
        is_visible = (self.visibility > _MIN_VISIBILITY) & _is_in_frame(self.positions, self.frame)
        return TrackedFrame(self.frame, self.positions.astype(np.float32), is_visible)


class _Keyframe(NamedTuple):
    state: _TrackState
    shot_index: int


def sample_at_points(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Samples `field` [H, W, ...] bilinearly at `points` [N, 2], (x, y) in px, clamped to it. Returns [N, ...]."""
    height, width = field.shape[:2]
    clamped_points = points.clip(0, (width - 1, height - 1))
    left, top = np.floor(clamped_points).astype(np.intp).T
    right, bottom = np.ceil(clamped_points).astype(np.intp).T
    dx, dy = (clamped_points % 1).T
    top_values = field[top, left].T * (1 - dx) + field[top, right].T * dx
    bottom_values = field[bottom, left].T * (1 - dx) + field[bottom, right].T * dx
    values: np.ndarray = (top_values * (1 - dy) + bottom_values * dy).T
    return values


def _is_in_frame(positions: np.ndarray, frame: Frame) -> np.ndarray:
    height, width = frame.pixels.shape[:2]
    max_position = np.array([width - 1, height - 1]) + _BORDER_TOLERANCE
    return np.asarray(((positions >= -_BORDER_TOLERANCE) & (positions <= max_position)).all(axis=-1))


def _sample_patches(state: _TrackState) -> np.ndarray:
    patch_points = (state.positions[:, None] + _PATCH_OFFSETS).reshape(-1, 2)
    return sample_at_points(state.frame.pixels, patch_points).reshape(-1, len(_PATCH_OFFSETS), 3)


def _verify_appearance(source: _TrackState, proposal: _TrackState) -> _TrackState:
    """Lowers the visibility of the points in `proposal` whose patch differs from that in `source`."""
    contrast = source.frame.pixels[::_CONTRAST_SAMPLE_STRIDE, ::_CONTRAST_SAMPLE_STRIDE].std(dtype=np.float64)
    difference = np.abs(_sample_patches(source) - _sample_patches(proposal)).mean(axis=(1, 2))
    similarity = np.interp(difference / (contrast or 1), _PATCH_DIFFERENCE_RANGE, (1, 0))
    return dataclasses.replace(proposal, visibility=proposal.visibility * similarity)


def _accumulate_uncertainty(
    state: _TrackState, result: Result, flow_positions: np.ndarray, *, confidence_range: tuple[float, float]
) -> _TrackState:
    """Adds the uncertainty of `result` at `flow_positions` [N, 2] to a `state` that its flow has moved."""
    confidence = sample_at_points(result.confidence, flow_positions)
    occlusion = sample_at_points(result.occlusion, flow_positions)
    reliability = np.interp(confidence, confidence_range, (0, 1)) * (1 - _OCCLUSION_PENALTY * occlusion)
    return dataclasses.replace(
        state,
        variance=state.variance + np.maximum(confidence, _MIN_CONFIDENCE) ** -2,
        visibility=state.visibility * reliability * _is_in_frame(state.positions, state.frame),
    )


def _hide_points(state: _TrackState, frame: Frame) -> _TrackState:
    """Carries `state` across a scene cut to `frame`, where no point is visible."""
    return _TrackState(frame, state.positions, state.variance + _MIN_CONFIDENCE**-2, np.zeros_like(state.visibility))


def _propagate_forward(
    state: _TrackState, frame: Frame, result: Result, *, confidence_range: tuple[float, float]
) -> _TrackState:
    """Moves the points of `state` to `frame`, along the flow of `result` from `state.frame` to `frame`."""
    positions = state.positions + sample_at_points(result.flow, state.positions)
    moved_state = dataclasses.replace(state, frame=frame, positions=positions)
    return _accumulate_uncertainty(moved_state, result, state.positions, confidence_range=confidence_range)


def _propagate_backward(state: _TrackState, frame: Frame, result: Result) -> _TrackState:
    """Moves the points of `state` to the preceding `frame`, by inverting the flow from `frame` to `state.frame`.

    The inversion is a fixed-point iteration, which costs far less than `result.backward`. It does not converge for a
    point that `frame` hides.
    """
    if result.cut:
        return _hide_points(state, frame)
    positions = state.positions
    for _ in range(_INVERSION_ITERATION_COUNT):
        positions = state.positions - sample_at_points(result.flow, positions)
    residual = np.linalg.norm(positions + sample_at_points(result.flow, positions) - state.positions, axis=-1)
    moved_state = _TrackState(frame, positions, state.variance, state.visibility * (residual < _MAX_INVERSION_RESIDUAL))
    proposal = _accumulate_uncertainty(moved_state, result, positions, confidence_range=_CONSECUTIVE_CONFIDENCE_RANGE)
    return _verify_appearance(state, proposal)


def _fuse_proposals(proposals: Sequence[_TrackState]) -> _TrackState:
    """Averages, for each point, the group of agreeing `proposals` that has the largest weight."""
    positions = np.stack([proposal.positions for proposal in proposals], axis=1)  # [N, P, 2]
    variances = np.stack([proposal.variance for proposal in proposals], axis=1)
    visibilities = np.stack([proposal.visibility for proposal in proposals], axis=1)
    weights = (visibilities + _EPSILON) / variances

    agreement = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1) < _INLIER_RADIUS  # [N, P, P]
    best_indices = (agreement * weights[:, None]).sum(axis=-1).argmax(axis=-1)
    is_inlier = agreement[np.arange(len(best_indices)), best_indices]
    inlier_weights = weights * is_inlier
    inlier_weights /= inlier_weights.sum(axis=1, keepdims=True)
    return _TrackState(
        frame=proposals[0].frame,
        positions=(inlier_weights[..., None] * positions).sum(axis=1),
        variance=(inlier_weights * variances).sum(axis=1),  # the proposals share errors, so their mean is no better
        visibility=(visibilities * is_inlier).max(axis=1),
    )


def _fuse_direct_flows(keyframe: _Keyframe, sources: Iterable[_Keyframe], estimate_fn: EstimateFn) -> _TrackState:
    """Fuses the chained state of `keyframe` with a proposal from each of the earlier keyframes in `sources`."""
    frame = keyframe.state.frame
    proposals = [keyframe.state]
    for source in sources:
        if not (source.state.visibility > _MIN_VISIBILITY).any():
            continue
        result = estimate_fn(source.state.frame, frame)
        if source.shot_index != keyframe.shot_index and result.cut:  # a video may return to an earlier shot
            continue
        proposal = _propagate_forward(source.state, frame, result, confidence_range=_DIRECT_CONFIDENCE_RANGE)
        proposals.append(_verify_appearance(source.state, proposal))
    return _fuse_proposals(proposals)


def _correct_backward(
    keyframe_state: _TrackState, chained_states: Sequence[_TrackState], results: Sequence[Result]
) -> list[_TrackState]:
    """Fuses the `chained_states` before a keyframe with its state. `results` has the flow that starts at each."""
    corrected_states = []
    backward_state = keyframe_state
    for chained_state, result in zip(reversed(chained_states), reversed(results), strict=True):
        backward_state = _propagate_backward(backward_state, chained_state.frame, result)
        corrected_states.append(_fuse_proposals([chained_state, backward_state]))
    return corrected_states[::-1]


def iterate_tracked_frames(
    frames: Iterator[Frame], points: np.ndarray, estimate_fn: EstimateFn
) -> Iterator[TrackedFrame]:
    """Tracks points in memory that does not grow with the number of frames.

    Args:
        frames: At least one frame.
        points: Float32 [N, 2], (x, y) in px in the first frame.
        estimate_fn: Computes the flow of a pair.

    Returns:
        An iterator over every frame with its points. A frame is delayed until the next keyframe has been read.
    """
    state = _TrackState(next(frames), points, variance=np.zeros(len(points)), visibility=np.ones(len(points)))
    yield state.to_tracked_frame()

    warm_start_tracker = WarmStartTracker(estimate_fn, SelectionConfig())
    shot_index = 0
    first_keyframe = _Keyframe(state, shot_index)
    keyframes = collections.deque([first_keyframe], maxlen=_KEYFRAME_HISTORY_LENGTH)
    pending_states: list[_TrackState] = []
    pending_results: list[Result] = []
    for pair_index, frame in enumerate(frames):
        result = warm_start_tracker.estimate_pair(pair_index, state.frame, frame)
        if pending_states:
            pending_results.append(result)
        if result.cut:
            shot_index += 1
            state = _hide_points(state, frame)
        else:
            state = _propagate_forward(state, frame, result, confidence_range=_CONSECUTIVE_CONFIDENCE_RANGE)
        if (pair_index + 1) % _KEYFRAME_INTERVAL:
            pending_states.append(state)
            continue

        sources = dict.fromkeys([keyframes[-1], keyframes[0], first_keyframe])
        state = _fuse_direct_flows(_Keyframe(state, shot_index), sources, estimate_fn)
        keyframes.append(_Keyframe(state, shot_index))
        yield from map(_TrackState.to_tracked_frame, _correct_backward(state, pending_states, pending_results))
        yield state.to_tracked_frame()
        pending_states.clear()
        pending_results.clear()
    yield from map(_TrackState.to_tracked_frame, pending_states)


def check_points(points: np.ndarray, frame: Frame, *, name: str) -> None:
    """Raises an InputError that starts with `name` for too many `points` [N, 2], or for one outside `frame`."""
    if len(points) > _MAX_POINT_COUNT:
        raise InputError(f"{name}: {len(points):,} points exceed the limit of {_MAX_POINT_COUNT:,}")
    outside_indices = np.flatnonzero(~_is_in_frame(points, frame))
    if outside_indices.size:
        index = outside_indices[0]
        x, y = points[index]
        height, width = frame.pixels.shape[:2]
        raise InputError(
            f"{name}: point {index}, ({x:g}, {y:g}), is outside the first frame, which is {width}x{height}"
        )


def _to_points(points: npt.ArrayLike) -> np.ndarray:
    try:
        array = np.array(points, np.float32)
    except TypeError, ValueError:
        raise InputError(f"points: expected numbers of shape [N, 2], got a {type(points).__name__}") from None
    is_opencv_layout = array.shape[1:] == (1, 2)
    if array.size and array.shape[1:] != (2,) and not is_opencv_layout:
        raise InputError(f"points: expected [N, 2], with (x, y) in each row, got {list(array.shape)}")
    return array.reshape(-1, 2)


def track_points(
    frames: PathLike | Iterable[ImageLike], points: npt.ArrayLike, estimator: Estimator | None = None
) -> Tracks:
    """Tracks points of the first frame through a video, and finds them again after an occlusion.

    It computes 1.75 flows per frame, whatever the number of points. Only the tracks grow with the number of frames.

    Args:
        frames: Anything that `Estimator.stream` accepts: a path, a live source or an iterable of images.
        points: [N, 2] or OpenCV's [N, 1, 2], (x, y) in px in the first frame. (0, 0) is the top left pixel's center.
        estimator: The flow estimator. The default is `tfflow.load()`.

    Returns:
        The `Tracks`, with a row for each frame. The first row is `points`.

    Raises:
        InputError: If a point is outside the first frame, or a frame cannot be read or differs in size.
    """
    point_array = _to_points(points)
    if is_path(frames):
        remaining_frames = iterate_intact_frames(open_source(frames, requires_pair=False).read_frames())
    else:
        check_image_iterable(frames)
        indexed_images = enumerate(frames)  # type: ignore[arg-type]
        remaining_frames = (to_frame(image, f"frame {index}") for index, image in indexed_images)
    first_frame = next(remaining_frames, None)
    if first_frame is None:
        raise InputError("frames: is empty")
    check_points(point_array, first_frame, name="points")

    estimate_fn = (estimator or load_default_estimator()).estimate_frames
    positions = []
    visible = []
    all_frames = itertools.chain([first_frame], remaining_frames)
    for tracked_frame in iterate_tracked_frames(all_frames, point_array, estimate_fn):
        positions.append(tracked_frame.positions)
        visible.append(tracked_frame.visible)
    return Tracks(np.stack(positions), np.stack(visible))
