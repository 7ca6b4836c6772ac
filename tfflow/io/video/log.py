"""Capture of FFmpeg's log, which is its only report of many kinds of corruption."""

import contextlib
import threading
from collections.abc import Iterator

import av
import av.logging

type LogRecords = list[tuple[int, str, str]]  # Each record is (level, source, message).

_capture_lock = threading.Lock()
_active_levels: list[int] = []  # One for each thread that is capturing.
_restore_stack = contextlib.ExitStack()


def _start_capture(level: int) -> None:
    with _capture_lock:
        if not _active_levels:
            if av.logging.get_level() is None:
                _restore_stack.enter_context(av.logging.Capture(local=False))  # Keeps the other threads silent.
            _restore_stack.callback(av.logging.set_level, av.logging.get_level())
            _restore_stack.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
            av.logging.set_skip_repeated(False)
        _active_levels.append(level)
        av.logging.set_level(max(_active_levels))


def _stop_capture(level: int) -> None:
    with _capture_lock:
        _active_levels.remove(level)
        if _active_levels:
            av.logging.set_level(max(_active_levels))
        else:
            _restore_stack.close()


@contextlib.contextmanager
def capture_ffmpeg_log(level: int = av.logging.INFO) -> Iterator[LogRecords]:
    """Yields a list that collects the records which FFmpeg logs on this thread, up to the verbosity `level`.

    FFmpeg's log settings are process-wide, so the last thread to stop capturing restores them.
    """
    _start_capture(level)
    records: LogRecords = []
    try:
        with av.logging.Capture() as records:
            yield records
    finally:
        _stop_capture(level)
        if records:
            # Consumes the last message, which PyAV would otherwise quote in its next, unrelated exception.
            with contextlib.suppress(av.FFmpegError):
                av.error.err_check(-1)
