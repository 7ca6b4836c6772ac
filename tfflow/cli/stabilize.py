"""Removes camera shake from a video, and keeps its pans and its audio. It is zoomed so that no border shows."""

import dataclasses

from tfflow.cli import options, video_io
from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError
from tfflow.core.iterators import duplicate_iterator

USAGE = "tfflow stabilize VIDEO --output=out.mp4 [--smoothing_seconds=1]"

_BYTES_PER_GIGABYTE = 1e9
_MAX_BUFFER_GIGABYTES = 4


@dataclasses.dataclass(frozen=True)
class _StabilizationConfig(Config):
    smoothing_seconds: float = define_field(
        1.0, "The radius of the smoothing window. A larger one is steadier, and crops more.", minimum=0.01, maximum=60
    )


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow stabilize`."""
    options.define_config_flags(flags, _StabilizationConfig)
    video_io.define_flags(flags)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Stabilizes the video. The camera path needs later frames, so a stored source gets a second reader."""
    config = options.read_config(flags, _StabilizationConfig)
    source = video_io.open_source_argument(flags, arguments, usage=USAGE)
    video_io.check_output_flag(flags, source)
    estimator = video_io.load_estimator(flags)
    from tfflow.applications import stabilization
    from tfflow.io.sources import LiveSource, iterate_intact_frames

    with video_io.open_frames(source, reads_audio=True) as (first_frame, input_frames):
        smoothing_frames = max(round(config.smoothing_seconds * source.frame_rate), 1)
        timed_frames = video_io.to_timed_frames(source, input_frames)
        if isinstance(source, LiveSource):
            buffer_size = first_frame.pixels.size * stabilization.count_lookahead_frames(smoothing_frames)
            if buffer_size > _MAX_BUFFER_GIGABYTES * _BYTES_PER_GIGABYTE:
                raise InputError(
                    f"--smoothing_seconds={config.smoothing_seconds:g}: buffers {buffer_size / _BYTES_PER_GIGABYTE:.1f}"
                    f" GB of a live source, and the limit is {_MAX_BUFFER_GIGABYTES}; lower it, or save the video first"
                )
            leading_frames, timed_frames = duplicate_iterator(timed_frames)
        else:
            leading_frames = video_io.to_timed_frames(source, iterate_intact_frames(source.read_frames()))
        matrices = stabilization.compute_stabilizing_transforms(
            (frame.image for frame in leading_frames),
            estimator,
            smoothing_frames=smoothing_frames,
            pixel_aspect_ratio=float(source.read_pixel_aspect_ratio()),
        )
        frames = (
            frame._replace(image=stabilization.transform_image(frame.image, matrix))
            for matrix, frame in zip(matrices, timed_frames, strict=True)
        )
        video_io.write_output(
            flags, source, frames, label="stabilize", frame_count=source.frame_count, frame_rate=source.frame_rate
        )
