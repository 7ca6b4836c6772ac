"""Frames as the estimator takes them, with masked pixels inpainted, and the selection of pairs from a sequence."""

import dataclasses
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.limits import MAX_SIDE

MAX_FRAME_COUNT = 2**31 - 1

_MAX_CHANNEL_COUNT = 4
_PERCENTILE_SAMPLE_COUNT = 10_000
_CLIP_PERCENTILES = (1, 99)
_MAX_INPAINTED_MAGNITUDE = 1e30
_MIN_WEIGHT = 1e-20
_WEIGHT_GAIN = 4  # A pixel whose weight is at least the reciprocal of this takes nothing from the coarser level.


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """A validated input image.

    Attributes:
        name: The frame's name in error messages.
        pixels: RGB [H, W, 3] of uint8, uint16 or float32. It is a copy, so callers may reuse their buffers.
        valid_mask: Bool [H, W], true for valid pixels, or None if all pixels are valid.
        timestamp_seconds: The time since the first frame of its video, or None if it is not from a video.
    """

    name: str
    pixels: np.ndarray
    valid_mask: np.ndarray | None
    timestamp_seconds: float | None = None


FrameOrError = tuple[int, Frame] | InputError  # A frame with its index, or the error for a corrupt range of a video.


def to_mask(mask: images.ImageLike) -> np.ndarray:
    """Converts an image path or a numeric array [H, W] to a bool mask [H, W] that is true where it is nonzero."""
    if images.is_path(mask):
        return images.read_mask(mask)
    values = np.ma.filled(np.asanyarray(mask), fill_value=0)
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise InputError(f"mask: expected bool [H, W], got {values.dtype} {list(values.shape)}")
    return values.astype(bool)


def _interpolate_push_pull(weighted_pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Computes weighted means, and fills pixels of low weight from coarser levels of a Gaussian pyramid.

    Args:
        weighted_pixels: Float32 [H, W, 3], already multiplied by `weights`.
        weights: Float32 [H, W], from 0 to 1.

    Returns:
        Float32 [H, W, 3].
    """
    means: np.ndarray = weighted_pixels / np.maximum(weights, _MIN_WEIGHT)[..., None]
    if weights.size > 1:
        coarse_means = _interpolate_push_pull(cv2.pyrDown(weighted_pixels), cv2.pyrDown(weights))
        upsampled_means = cv2.resize(coarse_means, weights.shape[::-1])
        coarse_fraction = np.maximum(1 - _WEIGHT_GAIN * weights, 0)
        means += coarse_fraction[..., None] * (upsampled_means - means)
    return means


def _inpaint_masked_pixels(pixels: np.ndarray, valid_mask: np.ndarray, name: str) -> np.ndarray:
    """Fills invalid pixels smoothly, because a constant fill would add an edge that appears static.

    Args:
        pixels: RGB [H, W, 3] of any numeric dtype. Invalid pixels may be NaN.
        valid_mask: Bool [H, W].
        name: The image's name in error messages.

    Returns:
        Float32 [H, W, 3].
    """
    image = np.zeros(pixels.shape, np.float32)
    valid_pixels = pixels[valid_mask]
    if not valid_pixels.size:
        return image
    images.check_finite(valid_pixels, name)
    valid_pixels = images.narrow_dtype(valid_pixels)
    image[valid_mask] = valid_pixels
    sample_stride = len(valid_pixels) // _PERCENTILE_SAMPLE_COUNT + 1
    percentiles = np.percentile(valid_pixels[::sample_stride], _CLIP_PERCENTILES, method="nearest")
    min_value, max_value = np.clip(percentiles, -_MAX_INPAINTED_MAGNITUDE, _MAX_INPAINTED_MAGNITUDE)
    weights = valid_mask.astype(np.float32)
    interpolated = _interpolate_push_pull(image.clip(min_value, max_value) * weights[..., None], weights)
    return np.where(valid_mask[..., None], image, interpolated).astype(np.float32)


def to_frame(image: images.ImageLike, default_name: str, mask: np.ndarray | None = None) -> Frame:
    """Converts an image to a `Frame`.

    Args:
        image: A path, or an array [H, W] or [H, W, C]. The masked pixels of a masked array are invalid.
        default_name: The frame's name if `image` is an array.
        mask: Bool [H, W] from `to_mask`, true for valid pixels.

    Returns:
        The frame, with invalid pixels inpainted.
    """
    name = images.get_image_name(image, default_name)
    pixels = images.to_rgb(image, name)
    if mask is not None:
        images.check_same_size({name: pixels, "the mask": mask})
    valid_mask = mask
    if np.ma.is_masked(pixels):
        array_valid_mask = np.asarray(~np.ma.getmaskarray(pixels).any(axis=-1))
        valid_mask = array_valid_mask if mask is None else array_valid_mask & mask
    if valid_mask is None or valid_mask.all():
        return Frame(name, images.to_image(pixels, name).copy(), valid_mask=None)
    return Frame(name, _inpaint_masked_pixels(np.asarray(pixels), valid_mask, name), valid_mask.copy())


def check_image_iterable(frames: object) -> None:
    """Raises an InputError unless `frames` can be iterated for images. A single image would yield its rows."""
    if images.is_path(frames) or not isinstance(frames, Iterable):
        raise InputError(f"frames: expected an iterable of images, got {frames!r}")
    if (
        isinstance(frames, np.ndarray)
        and frames.ndim in (2, 3)
        and np.atleast_3d(frames).shape[2] <= _MAX_CHANNEL_COUNT
    ):
        raise InputError(f"frames: expected an iterable of images, got one image of shape {list(frames.shape)}")


def check_frame_pair(frame1: Frame, frame2: Frame) -> None:
    """Raises an InputError if the frames differ in size."""
    images.check_same_size({frame1.name: frame1.pixels, frame2.name: frame2.pixels})


def to_frame_pair(
    image1: images.ImageLike, image2: images.ImageLike, mask: images.ImageLike | None = None
) -> tuple[Frame, Frame]:
    """Converts two images of one size to frames. `mask` applies to both, and is nonzero for valid pixels."""
    valid_mask = None if mask is None else to_mask(mask)
    frame1 = to_frame(image1, "first", valid_mask)
    frame2 = to_frame(image2, "second", valid_mask)
    check_frame_pair(frame1, frame2)
    return frame1, frame2


@dataclasses.dataclass(frozen=True)
class SelectionConfig(Config):
    """The frame pairs to take from a sequence, and their resolution."""

    gap: int = define_field(1, "Sequences: pair each frame with the one this many later.", minimum=1, maximum=100)
    step: int = define_field(
        1, "Sequences: the number of frames between the starts of two pairs.", minimum=1, maximum=MAX_FRAME_COUNT
    )
    start: int = define_field(
        0, "Sequences: the index of the first frame to use, from 0.", minimum=0, maximum=MAX_FRAME_COUNT
    )
    stop: int = define_field(
        MAX_FRAME_COUNT, "Sequences: the index of the first frame not to use.", minimum=0, maximum=MAX_FRAME_COUNT
    )
    short_side: int = define_field(
        MAX_SIDE,
        "Downscale larger frames to this many pixels on their short side. Flow is in downscaled pixels.",
        minimum=8,
        maximum=MAX_SIDE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.get_start_indices():
            raise InputError(f"--stop={self.stop} leaves no pair after --start={self.start} with --gap={self.gap}")

    def get_start_indices(self, frame_count: int = MAX_FRAME_COUNT) -> range:
        """Returns the index of each pair's first frame in a sequence of `frame_count` frames."""
        return range(self.start, min(self.stop, frame_count) - self.gap, self.step)

    def make_no_pair_error(self, source_name: object) -> InputError:
        """Makes the error for a source that ends before the first selected pair."""
        last_index = self.start + self.gap
        return InputError(f"{source_name}: has no frame {last_index} for --start={self.start} and --gap={self.gap}")

    def downscale_frame(self, frame: Frame) -> Frame:
        """Resizes `frame` and its mask to `short_side`. A frame that is no larger is returned unchanged."""
        height, width = frame.pixels.shape[:2]
        scale = self.short_side / min(height, width)
        if scale >= 1:
            return frame
        size = (int(width * scale + 0.5), int(height * scale + 0.5))
        pixels = cv2.resize(frame.pixels, size, interpolation=cv2.INTER_AREA)
        if frame.valid_mask is None:
            return dataclasses.replace(frame, pixels=pixels)
        valid_fraction = cv2.resize(frame.valid_mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        return dataclasses.replace(frame, pixels=pixels, valid_mask=valid_fraction > 0.5)

    def iterate_pairs(self, items: Iterable[FrameOrError]) -> Iterator[tuple[int, Frame, Frame] | InputError]:
        """Yields (index of frame1, frame1, frame2) for each selected pair in `items`, and passes errors through."""
        start_indices = self.get_start_indices()
        pending_frames: dict[int, Frame] = {}
        for item in items:
            if isinstance(item, InputError):
                yield item
                continue
            index, frame = item
            start_index = index - self.gap
            if start_index in pending_frames:
                yield start_index, pending_frames[start_index], frame
            if index in start_indices:
                pending_frames[index] = frame
            pending_frames = {key: pending for key, pending in pending_frames.items() if key > start_index}
