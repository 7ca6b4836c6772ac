"""Inserts interpolated frames into a video, to raise its frame rate or to slow it down."""

import dataclasses

from tfflow.cli import options, video_io
from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError

USAGE = "tfflow interpolate VIDEO --output=out.mp4 [--factor=2] [--slow_motion]"


@dataclasses.dataclass(frozen=True)
class _InterpolationConfig(Config):
    factor: int = define_field(2, "The number of output frames for each input frame.", minimum=2, maximum=1000)
    slow_motion: bool = define_field(False, "Keep the frame rate and multiply the duration. The audio is omitted.")


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow interpolate`."""
    options.define_config_flags(flags, _InterpolationConfig)
    video_io.define_flags(flags)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Interpolates the video."""
    from tfflow.io.video.writer import MAX_FRAME_RATE

    config = options.read_config(flags, _InterpolationConfig)
    source = video_io.open_source_argument(flags, arguments, usage=USAGE)
    video_io.check_output_flag(flags, source)
    estimator = video_io.load_estimator(flags)
    from tfflow.applications.interpolation import interpolate_video

    with video_io.open_frames(source, reads_audio=not config.slow_motion) as (_, input_frames):
        time_scale = config.factor if config.slow_motion else 1
        frame_rate = source.frame_rate * config.factor / time_scale
        if frame_rate > MAX_FRAME_RATE and not config.slow_motion:
            raise InputError(
                f"--factor={config.factor}: gives {frame_rate:g} frames per second, and the limit is"
                f" {MAX_FRAME_RATE:g}; lower it or add --slow_motion"
            )
        timed_frames = video_io.to_timed_frames(source, input_frames)
        frames = interpolate_video(timed_frames, estimator, factor=config.factor, frame_rate=source.frame_rate)
        video_io.write_output(
            flags,
            source,
            (frame._replace(timestamp_seconds=time_scale * frame.timestamp_seconds) for frame in frames),
            label="interpolate",
            frame_count=config.factor * source.frame_count,
            frame_rate=frame_rate,
            keeps_audio=not config.slow_motion,
        )
