"""What `track`, `interpolate` and `stabilize` share: their flags, their source and their video output."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from tfflow.cli import messages, options, process
from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.io.frames import Frame
from tfflow.io.limits import DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS
from tfflow.io.paths import redact_url

if TYPE_CHECKING:  # These load FFmpeg or TensorFlow, which `--help` does not need.
    from tfflow.inference.estimator import Estimator
    from tfflow.io.frame_sequence import FrameSequence
    from tfflow.io.sources import LiveSource
    from tfflow.io.video.writer import TimedFrame

type Source = FrameSequence | LiveSource


def define_timeout_flag(flags: options.Flags) -> None:
    """Defines --timeout_seconds."""
    absl_flags.DEFINE_float(
        "timeout_seconds",
        default=DEFAULT_TIMEOUT_SECONDS,
        help="Live sources: the maximum wait for the next frame.",
        lower_bound=1e-3,
        upper_bound=MAX_TIMEOUT_SECONDS,
        flag_values=flags,
    )


def define_flags(flags: options.Flags, *, output_help: str = "A .mp4, .mov, .mkv, .webm or .avi file.") -> None:
    """Defines --output, --timeout_seconds, --model and --preset."""
    options.define_string(flags, "output", output_help)
    define_timeout_flag(flags)
    options.define_model_flag(flags)
    options.define_preset_flags(flags)


def open_source_argument(flags: options.Flags, arguments: list[str], *, usage: str) -> Source:
    """Opens the source that is the only positional argument."""
    from tfflow.io.sources import open_source

    options.check_argument_count([redact_url(argument) for argument in arguments], valid_counts=(1,), usage=usage)
    return open_source(arguments[0], timeout_seconds=flags.timeout_seconds, requires_pair=False)


def check_output_flag(flags: options.Flags, source: Source) -> None:
    """Checks that --output is a video that overwrites no input."""
    from tfflow.io.video.writer import check_video_output

    options.require_flags(flags, "output")
    check_video_output(flags.output, [*source.list_paths(), *options.list_model_paths(flags)])


def load_estimator(flags: options.Flags) -> Estimator:
    """Configures the process for inference, and loads the estimator of --model and --preset."""
    preset = options.get_preset_name(flags)
    process.configure_inference()
    from tfflow.inference.estimator import load

    return load(options.get_model_location(flags), preset)


@contextlib.contextmanager
def _defer_interrupt(stop_fn: Callable[[], None]) -> Iterator[None]:
    """Makes the first interrupting signal call `stop_fn`, and raises its exception after the block instead."""
    interrupt = None
    previous_handlers: dict[int, Any] = {}

    def handle_signal(signal_number: int, stack_frame: object) -> None:
        nonlocal interrupt
        try:
            previous_handlers[signal_number](signal_number, stack_frame)
        except KeyboardInterrupt as error:
            if interrupt:
                raise
            interrupt = error
            stop_fn()

    is_main_thread = threading.current_thread() is threading.main_thread()  # No other thread receives signals.
    with contextlib.ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            handler = signal.getsignal(signal_number)
            if is_main_thread and callable(handler):
                previous_handlers[signal_number] = handler
                stack.callback(signal.signal, signal_number, handler)
                signal.signal(signal_number, handle_signal)
        yield
    if interrupt:
        raise interrupt


@contextlib.contextmanager
def open_frames(source: Source, *, reads_audio: bool = False) -> Iterator[tuple[Frame, Iterator[Frame]]]:
    """Yields the first frame of `source`, and an iterator over all of its frames.

    A live source cannot be read again, and may never end. So Ctrl-C, a timeout or corruption only ends its iterator,
    the block completes its outputs, and the exception is raised afterward. A stored source raises it at once.
    """
    from tfflow.io.sources import LiveSource, iterate_intact_frames

    if not isinstance(source, LiveSource):
        stored_frames = iterate_intact_frames(source.read_frames())
        first_frame = next(stored_frames)
        yield first_frame, itertools.chain([first_frame], stored_frames)
        return

    failure = None

    def iterate_until_failure(frames: Iterator[Frame]) -> Iterator[Frame]:
        nonlocal failure
        try:
            yield from frames
        except InputError as error:
            failure = error

    if reads_audio:
        source.enable_audio()
    with contextlib.closing(source.read_frames()) as items:
        live_frames = iterate_intact_frames(items)
        first_frame = next(live_frames)
        with _defer_interrupt(source.request_stop):
            yield first_frame, itertools.chain([first_frame], iterate_until_failure(live_frames))
    if failure:
        raise failure


def to_timed_frames(source: Source, frames: Iterable[Frame]) -> Iterator[TimedFrame]:
    """Converts the frames of `source`, from its first one, to uint8 images with their times."""
    from tfflow.io.value_range import make_uint8_converter
    from tfflow.io.video.writer import TimedFrame

    convert_fn = make_uint8_converter(source)
    for index, frame in enumerate(frames):
        seconds = index / source.frame_rate if frame.timestamp_seconds is None else frame.timestamp_seconds
        yield TimedFrame(convert_fn(frame.pixels), seconds)


def write_frames(
    path: str, source: Source, frames: Iterable[TimedFrame], *, frame_rate: float, keeps_audio: bool
) -> None:
    """Writes a video with the pixel aspect ratio, the color encoding and optionally the audio of `source`."""
    from tfflow.io.video.writer import write_video

    write_video(
        path,
        frames,
        frame_rate,
        pixel_aspect_ratio=source.read_pixel_aspect_ratio(),
        audio_source=source.audio_source if keeps_audio else None,
        color_encoding=source.read_color_encoding(),
    )


def write_output(
    flags: options.Flags,
    source: Source,
    frames: Iterable[TimedFrame],
    *,
    label: str,
    frame_count: int,
    frame_rate: float,
    keeps_audio: bool = True,
) -> None:
    """Writes `frames` to --output with a progress bar."""
    with track_progress(frames, label=label, total=frame_count or None, unit="frame") as progress:
        write_frames(flags.output, source, progress, frame_rate=frame_rate, keeps_audio=keeps_audio)
    messages.print_written_outputs(flags.output)
