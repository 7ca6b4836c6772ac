"""The estimator, which computes flow for image pairs, batches of pairs and frame streams."""

import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.inference.result import Result
from tfflow.inference.scene_cuts import prepare_cut_detection
from tfflow.inference.warm_start import EstimateFn, WarmStartTracker
from tfflow.io import frames as frames_io
from tfflow.io.frames import Frame, FrameOrError, SelectionConfig
from tfflow.io.images import ImageLike, is_path
from tfflow.io.paths import PathLike
from tfflow.io.sources import LiveSource, open_source
from tfflow.models import registry
from tfflow.models.base import MAX_BATCH_PIXELS, Matcher, compute_batch_size
from tfflow.models.pyramid.config import DEFAULT_PRESET
from tfflow.runtime.execution import MAX_RECORDED_SIZE_COUNT, ExecutionMode, ExecutionModeSelector
from tfflow.runtime.threads import map_concurrently, prefetch_items

type _FrameBatch = tuple[Frame, ...]

_MAX_PREPARED_PIXELS = 1280 * 720  # One pair of larger frames takes longer than building a graph for it.


class _EncodedBatch:
    """Frames of one size and their encoding, which the first thread that needs it computes."""

    def __init__(self, matcher: Matcher, frames: _FrameBatch) -> None:
        self.frames = frames
        self._matcher = matcher
        self._encoding: Any = None
        self._lock = threading.Lock()

    def get_encoding(self) -> Any:
        """Returns the result of `Matcher.encode_image`."""
        with self._lock:
            if self._encoding is None:
                pixels = [frame.pixels for frame in self.frames]
                images = pixels[0][None] if len(pixels) == 1 else np.stack(pixels)
                self._encoding = self._matcher.encode_image(tf.cast(images, tf.float32))
            return self._encoding


class _EncodingCache:
    """The batches of each thread's latest call. Each thread can process a sequence, or several can share one."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._batches: weakref.WeakValueDictionary[_FrameBatch, _EncodedBatch] = weakref.WeakValueDictionary()
        self._thread_state = threading.local()
        self._lock = threading.Lock()

    def has_batch(self, frames: _FrameBatch) -> bool:
        return frames in self._batches

    def get_batch(self, frames: _FrameBatch) -> _EncodedBatch:
        """Returns the batch of `frames`, which is new unless it is retained or in use."""
        with self._lock:
            return self._batches.setdefault(frames, _EncodedBatch(self._matcher, frames))

    def retain_batches(self, *batches: _EncodedBatch) -> None:
        """Keeps `batches` until the current thread retains others."""
        self._thread_state.batches = batches


class _DeferredMatching:
    """The global matches and the backward flow of a batch of pairs, each computed at most once, on demand.

    An encoding is twenty times as large as its frames, so it is not kept, and is recomputed if it has been freed.
    """

    def __init__(self, matcher: Matcher, cache: _EncodingCache, frames1: _FrameBatch, frames2: _FrameBatch) -> None:
        self._matcher = matcher
        self._cache = cache
        self._frame_batches = (frames1, frames2)
        self._matches: Sequence[tuple[Any, Any]] | None = None
        self._backward_flows: np.ndarray | None = None

    def compute_matches(self, encoded1: Any, encoded2: Any) -> Sequence[tuple[Any, Any]]:
        if self._matches is None:
            self._matches = self._matcher.match_features(encoded1, encoded2)
        return self._matches

    def compute_backward_flow(self, index: int) -> np.ndarray:
        """Computes the backward flow of all pairs on the first call, and returns that of pair `index`."""
        if self._backward_flows is None:
            encoded1, encoded2 = (self._cache.get_batch(frames).get_encoding() for frames in self._frame_batches)
            swapped_matches = [(backward, forward) for forward, backward in self.compute_matches(encoded1, encoded2)]
            output = self._matcher.estimate_flow(encoded2, encoded1, tuple(swapped_matches))
            self._backward_flows = output.flow.numpy()
        flow: np.ndarray = self._backward_flows[index]
        return flow


def count_pixels(frame: Frame) -> int:
    """Returns the height times the width of `frame`."""
    return frame.pixels[..., 0].size


def _get_pair_shape(pair: tuple[Frame, Frame]) -> tuple[int, ...]:
    return pair[0].pixels.shape


class Estimator:
    """Computes optical flow. Create one with `tfflow.load`. Several threads may share it."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._cache = _EncodingCache(matcher)
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._prepared_shapes: set[tuple[int, ...]] = set()

    def __call__(self, first: ImageLike, second: ImageLike, mask: ImageLike | None = None) -> Result:
        """Estimates the flow from `first` to `second`.

        Args:
            first: An image file's path, or a grayscale, RGB or RGBA array [H, W] or [H, W, 1|3|4] of any numeric dtype
                and value range. The masked elements of a `numpy.ma` array are excluded, as by `mask`.
            second: An image of the same size and value range.
            mask: Optional bool [H, W] or an image file's path, True at valid pixels. The other pixels do not affect the
                flow, and get confidence 0.

        Returns:
            A `Result` at the size of the images.

        Raises:
            InputError: If an image or the mask cannot be read, or their sizes differ.
        """
        frame1, frame2 = frames_io.to_frame_pair(first, second, mask)
        return self.estimate_frames(frame1, frame2)

    def stream(self, frames: PathLike | Iterable[ImageLike], mask: ImageLike | None = None) -> Iterator[Result]:
        """Estimates the flow between each two consecutive frames, with warm starts.

        Each frame is encoded once, and memory use does not grow with the number of frames. A pair at a scene cut gets
        the result of a separate call. The "realtime" preset has no warm starts, so it estimates several pairs of a
        file or of a list at once. An iterator is never read ahead.

        Args:
            frames: The path of a video, a directory of images or a multi-page TIFF; a live source, which is "-" for
                standard input, a FIFO or a URL; or any iterable of images, in the formats that `__call__` accepts.
            mask: Optional bool [H, W] or an image file's path, True at the valid pixels of every frame.

        Returns:
            An iterator over N - 1 results for N frames.

        Raises:
            InputError: If a frame cannot be read or differs in size, on reaching a corrupt part of a video, or if a
                live source times out.
        """
        valid_mask = None if mask is None else frames_io.to_mask(mask)
        if is_path(frames):
            source = open_source(frames)
            source_items = source.read_frames(mask=valid_mask)
            if isinstance(source, LiveSource):  # It prefetches by itself.
                return self._estimate_sequence(source_items, can_read_ahead=False)
            return self._estimate_sequence(prefetch_items(source_items), can_read_ahead=True)
        frames_io.check_image_iterable(frames)
        indexed_images = enumerate(frames)  # type: ignore[arg-type]
        items = ((index, frames_io.to_frame(image, f"frame {index}", valid_mask)) for index, image in indexed_images)
        return self._estimate_sequence(items, can_read_ahead=isinstance(frames, Sequence | np.ndarray))

    def batch(
        self, firsts: Sequence[ImageLike], seconds: Sequence[ImageLike], mask: ImageLike | None = None
    ) -> list[Result]:
        """Estimates the flow of independent pairs. Pairs may differ in size, and those of one size run together.

        Args:
            firsts: The first image of each pair: a list of images that `__call__` accepts, or an array [B, H, W, C].
            seconds: The second image of each pair.
            mask: Optional bool [H, W] or an image file's path, True at the valid pixels of every image.

        Returns:
            A `Result` for each pair, in the order of the inputs.

        Raises:
            InputError: If `firsts` and `seconds` differ in length, or a pair is invalid.
        """
        if len(firsts) != len(seconds):
            raise InputError(f"firsts and seconds differ in length: got {len(firsts)} and {len(seconds)} images")
        valid_mask = None if mask is None else frames_io.to_mask(mask)
        pairs = [
            frames_io.to_frame_pair(image1, image2, valid_mask) for image1, image2 in zip(firsts, seconds, strict=True)
        ]
        results_by_frame1: dict[Frame, Result] = {}
        for shape, same_shape_pairs in itertools.groupby(sorted(pairs, key=_get_pair_shape), key=_get_pair_shape):
            for pair_batch in itertools.batched(same_shape_pairs, compute_batch_size(*shape[:2]), strict=False):
                frames1, frames2 = zip(*pair_batch, strict=True)
                results = self._estimate_batch(frames1, frames2)
                results_by_frame1.update(zip(frames1, results, strict=True))
        return [results_by_frame1[frame1] for frame1, _ in pairs]

    def estimate_frames(self, frame1: Frame, frame2: Frame, previous_flow: np.ndarray | None = None) -> Result:
        """Implements `EstimateFn`. A frame of this thread's previous pair is not encoded again."""
        frames_io.check_frame_pair(frame1, frame2)
        return self._estimate_batch((frame1,), (frame2,), previous_flow)[0]

    def _estimate_sequence(self, items: Iterator[FrameOrError], *, can_read_ahead: bool) -> Iterator[Result]:
        selection = SelectionConfig()
        tracker = WarmStartTracker(self.estimate_frames, selection, uses_warm_start=self._matcher.uses_warm_start)

        def estimate_pair(pair: tuple[int, Frame, Frame] | InputError) -> Result:
            if isinstance(pair, InputError):
                raise pair
            index, frame1, frame2 = pair
            result = tracker.estimate_pair(index, frame1, frame2)
            if index == 0:
                self._prepare_stream(frame1, frame2)
            return result

        def is_concurrent(pair: tuple[int, Frame, Frame] | InputError) -> bool:
            is_pipelined = can_read_ahead and self._matcher.is_pipelined
            return is_pipelined and not isinstance(pair, InputError) and pair[0] > 0

        return map_concurrently(estimate_pair, selection.iterate_pairs(items), is_concurrent_fn=is_concurrent)

    def _prepare_stream(self, frame1: Frame, frame2: Frame) -> None:
        """Builds the graphs that later pairs need."""
        shape = frame1.pixels.shape
        has_all_graphs = shape in self._prepared_shapes or len(self._prepared_shapes) > MAX_RECORDED_SIZE_COUNT
        if count_pixels(frame1) <= _MAX_PREPARED_PIXELS and not has_all_graphs:
            self._prepared_shapes.add(shape)
            self._matcher.prepare_stream(*self._encode_pair((frame1,), (frame2,)))

    def _encode_pair(self, frames1: _FrameBatch, frames2: _FrameBatch) -> tuple[Any, Any]:
        is_cached = self._cache.has_batch(frames1) or self._cache.has_batch(frames2)
        batch1 = self._cache.get_batch(frames1)
        batch2 = self._cache.get_batch(frames2)
        self._cache.retain_batches(batch1, batch2)
        if not is_cached and len(frames1) * count_pixels(frames1[0]) <= MAX_BATCH_PIXELS:
            # One small frame does not saturate two cores, so the two are encoded concurrently.
            encoding1_future = self._executor.submit(batch1.get_encoding)
            encoded2 = batch2.get_encoding()
            return encoding1_future.result(), encoded2
        encoded2 = batch2.get_encoding()  # First, because another thread may be encoding `frames1` for its own pair.
        return batch1.get_encoding(), encoded2

    def _estimate_batch(
        self, frames1: _FrameBatch, frames2: _FrameBatch, previous_flow: np.ndarray | None = None
    ) -> list[Result]:
        encoded1, encoded2 = self._encode_pair(frames1, frames2)
        deferred = _DeferredMatching(self._matcher, self._cache, frames1, frames2)
        match_fn = functools.partial(deferred.compute_matches, encoded1, encoded2)
        if previous_flow is None:
            output = self._matcher.estimate_flow(encoded1, encoded2, match_fn())
        else:
            previous_flows = tf.constant(previous_flow[None])
            output = self._matcher.estimate_with_warm_start(encoded1, encoded2, match_fn, previous_flows)

        flows, confidences, occlusions = (tensor.numpy() for tensor in output)
        results = []
        for index, (frame1, frame2) in enumerate(zip(frames1, frames2, strict=True)):
            confidence = confidences[index]
            result = Result(
                flow=flows[index],
                confidence=confidence if frame1.valid_mask is None else confidence * frame1.valid_mask,
                occlusion=occlusions[index],
                backward_fn=functools.partial(deferred.compute_backward_flow, index),
                cut_fn=prepare_cut_detection(frame1.pixels, frame2.pixels, flows[index], confidence),
            )
            results.append(result)
        return results


def load_estimator(model: PathLike | None, preset: str, mode: ExecutionMode) -> Estimator:
    """Loads an estimator that runs in the execution `mode`. See `load` for `model` and `preset`."""
    return Estimator(registry.load_matcher(registry.resolve_source(model), preset=preset, mode=mode))


def load(model: PathLike | None = None, preset: str = DEFAULT_PRESET, compile: bool = False) -> Estimator:
    """Loads a flow estimator. Reuse it, because its first calls build graphs, which takes seconds.

    Args:
        model: The work directory of a training run, a .keras file, or None for the pretrained weights.
        preset: "realtime", "fast", "balanced" or "accurate" for the flow model; "paper" or "paper_sintel" for the
            paper's pipeline, with its parameters for KITTI or for Sintel.
        compile: Whether to compile with XLA. That takes several seconds for each new image size (rounded up to 32 px),
            and gains little on a CPU. The paper's pipeline always uses XLA.

    Returns:
        An `Estimator`.

    Raises:
        InputError: If `preset` is unknown, or `model` has no weights that it can use.
    """
    return load_estimator(model, preset, ExecutionMode.from_jit_compile(compile))


def make_estimate_fn(
    model: PathLike | None, preset: str, *, pair_count: int, sequence_pair_count: int = 0
) -> EstimateFn:
    """Makes a thread-safe function that loads an estimator on its first call, in the fastest mode for the job.

    Args:
        model: As for `load`.
        preset: As for `load`.
        pair_count: The expected number of calls. If the job proves longer, the estimator may be reloaded as a graph.
        sequence_pair_count: The number of pairs including completed ones, or 0 if the frames may differ in size.

    Returns:
        A function that calls `Estimator.estimate_frames`.
    """
    get_estimator = functools.lru_cache(maxsize=1)(functools.partial(load_estimator, model, preset))
    mode_selector = ExecutionModeSelector(pair_count=pair_count, sequence_pair_count=sequence_pair_count)
    lock = threading.Lock()

    def estimate_frames(frame1: Frame, frame2: Frame, previous_flow: np.ndarray | None = None) -> Result:
        with lock:
            mode = mode_selector.select_next_mode(pixel_count=count_pixels(frame1))
            estimator = get_estimator(mode)
        return estimator.estimate_frames(frame1, frame2, previous_flow)

    return estimate_frames
