"""The entry point: selects the command, parses its flags, and reports an input error as one line."""

import contextlib
import gc
import importlib
import io
import os
import re
import signal
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import NoReturn

from absl import flags as absl_flags

from tfflow.cli import process
from tfflow.core.errors import InputError

_COMMAND_SUMMARIES = {
    "flow": "compute optical flow",
    "track": "track points through a video",
    "interpolate": "raise the frame rate of a video, or slow it down",
    "stabilize": "remove camera shake from a video",
    "convert": "write a dataset as triplet records",
    "inspect": "render a sheet of triplets from records",
    "train": "train on records, or resume",
    "evaluate": "score flow against ground truth, or on unlabeled video",
    "distractors": "count the pixels that a model's descriptors confuse with the true match",
    "ablate": "train and compare the paper's strategies",
    "submit": "write a benchmark submission",
    "export": "write a SavedModel, or a LiteRT or ONNX file",
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}
_HELP_WIDTH = 100
_HELP_INDENT = " " * 6
_SIGNAL_STATUS_OFFSET = 128  # as in shells, the exit status is this plus the signal number
_BROKEN_PIPE_STATUS = 141  # that of SIGPIPE
_PRESET_ARGUMENT = re.compile(r'\bpreset="(\w+)"')  # how error messages name a preset for Python callers


def _format_overview() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, summary in _COMMAND_SUMMARIES.items())
    return f"usage: tfflow COMMAND [FLAGS]\n\n{commands}\n\n`tfflow COMMAND --help` lists a command's flags."


def _format_flag_help(flags: absl_flags.FlagValues) -> str:
    lines = []
    for flag in dict.fromkeys(flags[name] for name in flags):
        negation = "[no]" if flag.boolean else ""
        default = "" if flag.default in (None, []) else f" (default: {flag.default_unparsed})"
        description = textwrap.fill(
            flag.help + default, width=_HELP_WIDTH, initial_indent=_HELP_INDENT, subsequent_indent=_HELP_INDENT
        )
        lines += [f"  --{negation}{flag.name}", description]
    lines += ["  --flagfile", f"{_HELP_INDENT}A file with more flags, one per line."]
    return "\n".join(lines)


def _read_flag_file(path: str) -> list[str]:
    from tfflow.io.files import read_text  # `tfflow --help` does not need it

    lines = [line.strip() for line in read_text(os.path.expanduser(path)).splitlines()]
    return [line for line in lines if line and not line.startswith(("#", "//"))]


def expand_flag_files(arguments: Iterable[str], parent_paths: tuple[str, ...] = ()) -> Iterator[str]:
    """Replaces each --flagfile argument with that file's lines, except blank ones and `#` or `//` comments.

    absl's reader is not used, because it treats a byte order mark as part of the first flag.

    Args:
        arguments: Command-line arguments, or the lines of a flag file.
        parent_paths: The flag files that are being expanded. A circular reference to one of them is ignored.
    """
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            yield argument
            yield from remaining
            return
        name, separator, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = value if separator else next(remaining, None)
        if path is None:
            raise InputError("--flagfile needs a file name")
        if path.strip() and path not in parent_paths:
            yield from expand_flag_files(_read_flag_file(path.strip()), (*parent_paths, path))


def _dispatch_command(name: str, arguments: list[str]) -> None:
    if name not in _COMMAND_SUMMARIES:
        raise InputError(f"unknown command {name!r}: choose one of {', '.join(_COMMAND_SUMMARIES)}")
    command = importlib.import_module(f"tfflow.cli.{name}")
    flags = absl_flags.FlagValues()
    command.define_flags(flags)  # on each call, so that the choices include every loss and strategy registered so far
    if not _HELP_FLAGS.isdisjoint(arguments):
        print(f"usage: {command.USAGE}\n\n{command.__doc__}\n\n{_format_flag_help(flags)}")
        return
    try:
        _, *positional_arguments = flags([name, *expand_flag_files(arguments)])
    except absl_flags.Error as error:
        raise InputError(f"{error} (see `tfflow {name} --help`)") from None
    command.run_command(flags, positional_arguments)


def run_command_line(arguments: list[str]) -> int:
    """Runs a command in this process.

    Args:
        arguments: The command line without the program name, such as `["train", "--data=records", "--workdir=run"]`.

    Returns:
        The exit status: 0 on success, 1 after an input error, which is printed to stderr, or 128 plus a signal number.
    """
    try:
        if not arguments or arguments[0] in (*_HELP_FLAGS, "help"):
            print(_format_overview())
        elif arguments[0] == "--version":
            from importlib import metadata  # importing it would add a tenth to the time of `--help`

            print(metadata.version("tfflow"))
        else:
            _dispatch_command(arguments[0], arguments[1:])
    except InputError as error:
        message = _PRESET_ARGUMENT.sub(r"--preset=\1", str(error))
        print("tfflow:", *message.splitlines(), file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `tfflow ... | head`
        return _BROKEN_PIPE_STATUS
    except KeyboardInterrupt as interrupt:
        with contextlib.suppress(OSError):  # the terminal is closed after SIGHUP
            print("tfflow: interrupted", file=sys.stderr)
        signal_number = interrupt.signal_number if isinstance(interrupt, process.TerminationSignal) else signal.SIGINT
        return _SIGNAL_STATUS_OFFSET + signal_number
    return 0


def main() -> NoReturn:
    """Runs the `tfflow` program: configures the process, runs the command in `sys.argv`, and exits with its status."""
    process.set_library_environment()
    process.silence_native_logs()
    process.install_signal_handlers()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not represent a file name
    exit_status = run_command_line(sys.argv[1:])
    if exit_status > _SIGNAL_STATUS_OFFSET:
        # A second Ctrl-C leaves threads running in native code, which would abort the interpreter's shutdown.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_status)
    gc.freeze()  # skips the garbage collections of the shutdown
    sys.exit(exit_status)
