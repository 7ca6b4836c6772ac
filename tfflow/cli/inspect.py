"""Renders a sheet of the triplets in converted records."""

from tfflow.cli import messages, options
from tfflow.io.files import check_outputs
from tfflow.io.images import get_image_suffix, write_image

USAGE = "tfflow inspect RECORDS_DIR --output=sheet.png"


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow inspect`."""
    options.define_string(flags, "output", "The image to write.")


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Writes the sheet for the records directory in `arguments`."""
    options.check_argument_count(arguments, valid_counts=(1,), usage=USAGE)
    options.require_flags(flags, "output")
    get_image_suffix(flags.output)  # rejects an unsupported suffix before TensorFlow is imported
    check_outputs([flags.output])
    from tfflow.evaluation.triplet_sheet import render_triplet_sheet

    write_image(flags.output, render_triplet_sheet(arguments[0]))
    messages.print_written_outputs(flags.output)
