"""Writes the next version of a SavedModel for TF Serving (DIR/1, DIR/2, ...), or one LiteRT or ONNX file."""

import re

from absl import flags as absl_flags

from tfflow.cli import messages, options, process
from tfflow.core.errors import InputError
from tfflow.export import portable
from tfflow.io.files import check_outputs, write_bytes
from tfflow.io.limits import check_image_size
from tfflow.io.paths import to_tensorflow_location

USAGE = (
    "tfflow export --output=DIR  or  tfflow export --format=litert|onnx --size=WIDTHxHEIGHT --output=FILE [--streaming]"
)
_SAVED_MODEL = "saved_model"
_SIZE_PATTERN = r"\s*([1-9]\d{0,8})\s*[xX\u00d7]\s*([1-9]\d{0,8})\s*"


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow export`."""
    options.define_string(flags, "output", "A SavedModel's base directory, or the file to write.")
    formats = (_SAVED_MODEL, *portable.FORMATS)
    options.define_enum(flags, "format", "The export format.", choices=formats, default=_SAVED_MODEL)
    options.define_string(flags, "size", "For litert and onnx: the frame size in px, such as 640x360.")
    streaming_help = "For litert and onnx: take one video frame and a state in each call, rather than two images."
    absl_flags.DEFINE_bool("streaming", False, streaming_help, flag_values=flags)
    options.define_model_flag(flags)
    options.define_preset_flags(flags)


def _export_saved_model(flags: options.Flags, preset: str) -> None:
    if flags.size:
        raise InputError("--size requires --format=litert or onnx; a SavedModel accepts any size")
    if flags.streaming:
        raise InputError("--streaming requires --format=litert or onnx")
    base_directory = to_tensorflow_location(flags.output)
    process.disable_garbage_collection()
    from tfflow.export.saved_model import export_saved_model
    from tfflow.models.registry import compute_fingerprint, load_model

    model = load_model(flags.model, preset)
    provenance = {"preset": preset, "weights": compute_fingerprint(options.get_model_location(flags))}
    version_directory = export_saved_model(base_directory, model, provenance)
    messages.print_written_outputs(version_directory)


def _parse_size(text: str) -> tuple[int, int]:
    """Parses the value of --size into (width, height)."""
    match = re.fullmatch(_SIZE_PATTERN, text)
    if match is None:
        raise InputError(f"--size={text}: expected WIDTHxHEIGHT, such as 640x360")
    width, height = map(int, match.groups())
    check_image_size("--size", width=width, height=height)
    return width, height


def _export_portable_model(flags: options.Flags, preset: str) -> None:
    options.require_flags(flags, "size")
    width, height = _parse_size(flags.size)
    check_outputs([flags.output], options.list_model_paths(flags))
    portable.check_converter_installed(flags.format)
    process.disable_garbage_collection()
    from tfflow.models.registry import load_model

    model = load_model(flags.model, preset)
    content = portable.convert_model(model, flags.format, width=width, height=height, is_streaming=flags.streaming)
    write_bytes(flags.output, content)
    messages.print_written_outputs(flags.output)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Exports the model in the selected format."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_flags(flags, "output")
    preset = options.get_preset_name(flags)
    if flags.format == _SAVED_MODEL:
        _export_saved_model(flags, preset)
    else:
        _export_portable_model(flags, preset)
