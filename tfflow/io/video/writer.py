"""Atomic writing of video files that browsers can play."""

import contextlib
import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from tfflow.core.errors import InputError
from tfflow.io import images
from tfflow.io.files import check_outputs, write_atomically
from tfflow.io.frames import check_image_iterable
from tfflow.io.paths import PathLike, to_local_path
from tfflow.io.video.audio import AudioCopier, AudioFormat, AudioSource, open_audio_source
from tfflow.io.video.log import capture_ffmpeg_log
from tfflow.io.video.pixels import SRGB, ColorEncoding


@dataclasses.dataclass(frozen=True)
class _EncoderConfig:
    codec: str
    options: dict[str, str]
    color_space: Colorspace = Colorspace.ITU709
    color_range: ColorRange = ColorRange.MPEG


class _VideoFormat(NamedTuple):
    encoder_config: _EncoderConfig
    container_options: dict[str, str]  # They move the index to the start of the file.
    audio_format: AudioFormat
    has_timestamps: bool = True


class TimedFrame(NamedTuple):
    """A frame of a video whose frame rate may vary, with its time since the first frame."""

    image: np.ndarray
    timestamp_seconds: float


_H264 = _EncoderConfig(codec="libx264", options={"preset": "veryfast", "crf": "18", "colorspace": "bt709"})
_VP9 = _EncoderConfig(
    codec="libvpx-vp9", options={"deadline": "realtime", "cpu-used": "8", "crf": "20", "colorspace": "bt709"}
)
_MJPEG = _EncoderConfig(
    codec="mjpeg",
    options={"qmin": "2", "qmax": "2", "colorspace": "bt470bg"},
    color_space=Colorspace.ITU601,
    color_range=ColorRange.JPEG,
)
_COMMON_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3", "alac")
_PCM_CODECS = ("pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_f32le")
_MP4_AUDIO = AudioFormat(copied_codecs=(*_COMMON_AUDIO_CODECS, "opus", "flac"), encoder="aac")
_MOV_AUDIO = AudioFormat(copied_codecs=_COMMON_AUDIO_CODECS + _PCM_CODECS, encoder="aac")
_MATROSKA_AUDIO = AudioFormat(
    copied_codecs=(*_COMMON_AUDIO_CODECS, *_PCM_CODECS, "opus", "vorbis", "flac", "mp2", "dts"), encoder="aac"
)
_WEBM_AUDIO = AudioFormat(copied_codecs=("opus", "vorbis"), encoder="libopus")
_AVI_AUDIO = AudioFormat(copied_codecs=(), encoder="pcm_s16le")  # Without timestamps, copied packets would lose sync.
_FORMATS = {
    ".mp4": _VideoFormat(_H264, container_options={"movflags": "+faststart"}, audio_format=_MP4_AUDIO),
    ".mov": _VideoFormat(_H264, container_options={"movflags": "+faststart"}, audio_format=_MOV_AUDIO),
    ".mkv": _VideoFormat(_H264, container_options={"cues_to_front": "1"}, audio_format=_MATROSKA_AUDIO),
    ".webm": _VideoFormat(_VP9, container_options={"cues_to_front": "1"}, audio_format=_WEBM_AUDIO),
    ".avi": _VideoFormat(_MJPEG, container_options={}, audio_format=_AVI_AUDIO, has_timestamps=False),
}
VIDEO_SUFFIXES = tuple(_FORMATS)

_PIXEL_FORMAT = "yuv420p"
_MIN_FRAME_RATE = 0.001
MAX_FRAME_RATE = 1000.0  # Matroska's timestamps are in milliseconds.
_MAX_FRAME_RATE_DENOMINATOR = 1001  # As in NTSC's 30000/1001.
_MAX_TICK_RATE = 480  # Per second. Ticks of over 2 ms restore a constant rate from timestamps rounded to milliseconds.


def has_video_suffix(path: Path) -> bool:
    """Checks whether `write_video` supports the suffix of `path`."""
    return path.suffix.lower() in _FORMATS


def check_video_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raises an InputError if `path` has no video suffix, cannot be created, or would overwrite one of `inputs`."""
    if not has_video_suffix(Path(path)):
        raise InputError(f"{path}: a video's name must end in one of {', '.join(VIDEO_SUFFIXES)}")
    check_outputs([path], inputs)


def pad_to_even_size(image: np.ndarray) -> np.ndarray:
    """Repeats the last row or column of an image [H, W, 3] where its size is odd, as 4:2:0 codecs require."""
    height, width = image.shape[:2]
    return np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")


def _to_fraction(value: float | Fraction, name: str) -> Fraction:
    """Converts a frame rate or an aspect ratio to a fraction that every container can store."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name}: expected a positive, finite number, got {value!r}")
    clamped_value = min(max(float(value), _MIN_FRAME_RATE), MAX_FRAME_RATE)
    return Fraction(clamped_value).limit_denominator(_MAX_FRAME_RATE_DENOMINATOR)


def _to_rgb24(image: images.ImageLike, name: str) -> np.ndarray:
    """Converts an image to uint8 RGB [H, W, 3] by its dtype's range, so that all frames get the same brightness."""
    pixels = np.ma.filled(images.to_rgb(image, name), fill_value=0)
    if pixels.dtype == np.uint8:
        return pixels
    max_value = 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.type == np.uint16:
        max_value = 65535
    if not 0 <= pixels.min() <= pixels.max() <= max_value:
        actual_range = f"{pixels.min():g} to {pixels.max():g}"
        raise InputError(f"{name}: expected {pixels.dtype} pixels from 0 to {max_value}, got {actual_range}")
    rounded: np.ndarray = np.rint(pixels * np.float32(255 / max_value))
    return rounded.astype(np.uint8)


def _schedule_frames(
    frames: Iterable[images.ImageLike | TimedFrame], *, path: Path, time_base: Fraction, ticks_per_frame: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Validates `frames`, and yields each one's timestamp in units of `time_base` with its uint8 RGB pixels."""
    first_shape = None
    next_pts = 0
    for index, frame in enumerate(frames):
        name = f"{path}: cannot be written: frame {index}"
        pixels = _to_rgb24(frame.image if isinstance(frame, TimedFrame) else frame, name)
        first_shape = first_shape or pixels.shape
        if pixels.shape != first_shape:
            sizes = f"{pixels.shape[1]}x{pixels.shape[0]}, and frame 0 is {first_shape[1]}x{first_shape[0]}"
            raise InputError(f"{name} is {sizes}")
        exact_pts = round(frame.timestamp_seconds / time_base) if isinstance(frame, TimedFrame) else index
        if next_pts - exact_pts > ticks_per_frame:
            continue  # The frames are denser than the ticks, and this one would lag by more than a frame.
        pts = max(exact_pts, next_pts)
        next_pts = pts + 1
        yield pts, pixels


def _add_stream(
    container: OutputContainer,
    config: _EncoderConfig,
    *,
    height: int,
    width: int,
    frame_rate: Fraction,
    color_encoding: ColorEncoding,
) -> av.VideoStream:
    stream = container.add_stream(config.codec, frame_rate, dict(config.options))
    assert isinstance(stream, av.VideoStream)
    encoder = stream.codec_context
    encoder.height = height + height % 2
    encoder.width = width + width % 2
    encoder.pix_fmt = _PIXEL_FORMAT
    encoder.color_range = config.color_range
    encoder.color_primaries = color_encoding.primaries
    encoder.color_trc = color_encoding.transfer
    encoder.thread_type = "AUTO"
    return stream


def _convert_to_yuv(image: np.ndarray, config: _EncoderConfig, reformatter: VideoReformatter) -> av.VideoFrame:
    frame = av.VideoFrame.from_ndarray(pad_to_even_size(image), format="rgb24")
    return reformatter.reformat(
        frame, format=_PIXEL_FORMAT, dst_colorspace=config.color_space, dst_color_range=config.color_range
    )


def write_video(
    path: PathLike,
    frames: Iterable[images.ImageLike | TimedFrame],
    frame_rate: float | Fraction,
    *,
    pixel_aspect_ratio: float | Fraction = 1,
    audio_source: PathLike | AudioSource | None = None,
    color_encoding: ColorEncoding = SRGB,
) -> None:
    """Encodes frames as an 8-bit video, one at a time. The file appears only when it is complete.

    Args:
        path: The output file. Its suffix selects the codec: H.264 for .mp4, .mov and .mkv, VP9 for .webm, and Motion
            JPEG for .avi.
        frames: RGB, RGBA or grayscale arrays [H, W, C] or [H, W] of one size. White is 65535 in uint16, 255 in other
            integer dtypes, and 1 in floats. An odd height or width is padded by one repeated row or column. For a
            variable frame rate, each is a `TimedFrame`.
        frame_rate: Frames per second, clamped to 0.001 to 1000.
        pixel_aspect_ratio: The displayed width of a pixel divided by its height.
        audio_source: A video file whose audio tracks are copied in full, in sync if `frames` start at its first frame.
            A track is transcoded only if the output's container cannot store it.
        color_encoding: The primaries and the transfer function that the file declares. No pixel is converted.

    Raises:
        InputError: If an argument or a frame is invalid, or the file cannot be written.
    """
    path = to_local_path(path)
    check_video_output(path, [audio_source] if images.is_path(audio_source) else [])
    video_format = _FORMATS[path.suffix.lower()]
    config = video_format.encoder_config
    rational_rate = _to_fraction(frame_rate, "frame_rate")
    rational_aspect_ratio = _to_fraction(pixel_aspect_ratio, "pixel_aspect_ratio")
    check_image_iterable(frames)

    remaining_frames = iter(frames)
    first_frames = list(itertools.islice(remaining_frames, 1))
    if not first_frames:
        raise InputError(f"{path}: cannot be written: there are no frames")
    ticks_per_frame = 1
    if isinstance(first_frames[0], TimedFrame) and video_format.has_timestamps:
        ticks_per_frame = max(_MAX_TICK_RATE // rational_rate, 1)
    time_base = 1 / (rational_rate * ticks_per_frame)
    scheduled_frames = _schedule_frames(
        itertools.chain(first_frames, remaining_frames), path=path, time_base=time_base, ticks_per_frame=ticks_per_frame
    )
    first_pts, first_pixels = next(scheduled_frames)
    height, width = first_pixels.shape[:2]

    reformatter = VideoReformatter()
    with write_atomically(path) as temporary_path:
        temporary_path.touch()  # Raises the operating system's error if the directory is not writable.
        try:
            with (
                av.open(f"file:{temporary_path}", "w", container_options=video_format.container_options) as container,
                contextlib.ExitStack() as audio_stack,
            ):
                stream = _add_stream(
                    container,
                    config,
                    height=height,
                    width=width,
                    frame_rate=rational_rate,
                    color_encoding=color_encoding,
                )
                if isinstance(first_frames[0], TimedFrame):
                    # MP4 derives a track's duration from its decode times, which B-frames delay by whole intervals.
                    stream.codec_context.max_b_frames = 0
                stream.codec_context.time_base = time_base
                if rational_aspect_ratio != 1:
                    stream.codec_context.sample_aspect_ratio = rational_aspect_ratio
                audio_copier = None
                if audio_source is not None:
                    if not isinstance(audio_source, AudioSource):
                        audio_source = audio_stack.enter_context(open_audio_source(to_local_path(audio_source)))
                    audio_copier = AudioCopier(audio_source, container, video_format.audio_format)
                for pts, pixels in itertools.chain([(first_pts, first_pixels)], scheduled_frames):
                    # The capture keeps a reader on another thread from disabling the log while the encoder runs.
                    with capture_ffmpeg_log():
                        frame = _convert_to_yuv(pixels, config, reformatter)
                        frame.pts = pts
                        container.mux(stream.encode(frame))
                        if audio_copier:
                            audio_copier.copy_until(float(pts * time_base))
                with capture_ffmpeg_log():
                    container.mux(stream.encode())
                    if audio_copier:
                        audio_copier.copy_remainder()
                    audio_stack.close()
                    container.close()
                    del stream, audio_copier  # The encoders log when they are freed.
        except av.error.ExternalError:
            raise InputError(f"{path}: cannot be written: {config.codec} rejects {width}x{height} frames") from None
        except av.FFmpegError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from None
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk only here.
