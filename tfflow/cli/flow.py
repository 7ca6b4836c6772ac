"""Computes the flow of two images, of a video, a multi-page TIFF or a directory of frames, or of a tree of videos.

The video may be a live source: `-` for standard input, a FIFO, or a URL.
"""

from pathlib import Path

from absl import flags as absl_flags

from tfflow.cli import messages, options, process, video_io
from tfflow.core.errors import InputError
from tfflow.evaluation.vectors import GridConfig
from tfflow.io.files import check_outputs
from tfflow.io.flow_files import FLOW_SUFFIXES, get_flow_suffix
from tfflow.io.frames import SelectionConfig, to_frame_pair
from tfflow.io.images import get_image_suffix, write_image
from tfflow.io.paths import redact_url, to_local_path
from tfflow.io.result_files import StorageConfig
from tfflow.io.vector_files import VECTOR_SUFFIXES, has_vector_suffix

USAGE = "tfflow flow A B --output=out.flo  or  tfflow flow VIDEO_OR_DIRECTORY --output=DIR"
# The flag that names the output path of each attribute of `Result`, and of the quiver plot.
_OUTPUT_FLAGS = {
    "flow": "output",
    "backward": "backward",
    "confidence": "confidence",
    "occlusion": "occlusion",
    "quiver": "quiver",
}


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow flow`."""
    options.define_string(
        flags,
        "output",
        "A .flo, .png (KITTI), .pfm, .npy or .flo5 file, or vectors on a grid as .csv, .vtk or .mat; for a sequence,"
        " a directory.",
    )
    options.define_string(flags, "backward", "Like --output, for the flow from the second frame to the first.")
    options.define_string(
        flags, "confidence", "A grayscale image, white where the flow is reliable; for a sequence, a directory."
    )
    options.define_string(flags, "occlusion", "An image, white at occluded pixels; for a sequence, a directory.")
    options.define_string(
        flags, "picture", "A color visualization of the flow; for a sequence, a directory or a video such as flow.mp4."
    )
    absl_flags.DEFINE_float(
        "picture_scale",
        default=None,
        help="The magnitude in px that gets full saturation. The default is derived from the pair or the sequence.",
        lower_bound=1e-3,
        flag_values=flags,
    )
    options.define_string(
        flags, "quiver", "An image of the grid's vectors as arrows, with outliers in red; for a sequence, a directory."
    )
    options.define_string(
        flags, "mask", "An image of the frame size. Its black pixels do not affect the flow, and get confidence 0."
    )
    options.define_string(
        flags, "table", "For a sequence: a .csv file with each pair's frame, seconds, cut, motion and confidence."
    )
    video_io.define_timeout_flag(flags)
    options.define_config_flags(flags, SelectionConfig)
    options.define_config_flags(flags, StorageConfig)
    options.define_config_flags(flags, GridConfig)
    options.define_model_flag(flags)
    options.define_preset_flags(flags)
    options.define_beam_flag(flags)


def _reject_sequence_flags(flags: options.Flags) -> None:
    config_flags = options.get_overrides(flags, SelectionConfig) | options.get_overrides(flags, StorageConfig)
    for name in ("beam_options", "table", "timeout_seconds", *config_flags):
        if flags[name].present and name != "short_side":
            raise InputError(f"--{name} is for a video or a directory of frames, not for one pair")


def _check_grid_flags(flags: options.Flags, *, writes_vectors: bool) -> None:
    """Rejects grid flags that would have no effect, and flags that would make the units wrong."""
    if writes_vectors or flags.quiver:
        if flags["short_side"].present:
            raise InputError("--short_side would change the pixel size of the vectors; raise --grid_spacing instead")
        return
    for name in options.get_overrides(flags, GridConfig):
        raise InputError(f"--{name} applies only to --quiver and to vector files: {', '.join(VECTOR_SUFFIXES)}")


def _check_pair_outputs(flags: options.Flags, image_paths: list[str], output_paths: dict[str, Path]) -> None:
    """Checks that each output has a supported suffix and overwrites no input."""
    for attribute, path in output_paths.items():
        if attribute == "flow":
            suffixes = FLOW_SUFFIXES + VECTOR_SUFFIXES
            if path.suffix.lower() not in suffixes:
                raise InputError(f"{path}: a flow file's name must end in one of {', '.join(suffixes)}")
        elif attribute == "backward":
            get_flow_suffix(path)
        else:
            get_image_suffix(path)
    if flags.picture:
        get_image_suffix(flags.picture)
    input_paths = [*image_paths, flags.mask] if flags.mask else image_paths
    check_outputs([*output_paths.values(), flags.picture], input_paths)


def _process_pair(flags: options.Flags, image_paths: list[str], output_paths: dict[str, Path]) -> None:
    _reject_sequence_flags(flags)
    _check_pair_outputs(flags, image_paths, output_paths)
    _check_grid_flags(flags, writes_vectors=any(map(has_vector_suffix, output_paths.values())))
    grid_config = options.read_config(flags, GridConfig)
    preset = options.get_preset_name(flags)
    selection = options.read_config(flags, SelectionConfig)
    frames = to_frame_pair(image_paths[0], image_paths[1], mask=options.read_valid_mask(flags))
    frame1, frame2 = map(selection.downscale_frame, frames)

    process.configure_single_pair_inference()
    from tfflow.evaluation.flow_colors import colorize
    from tfflow.inference.estimator import make_estimate_fn
    from tfflow.sequence.pair_outputs import write_pair_outputs

    estimate_fn = make_estimate_fn(options.get_model_location(flags), preset, pair_count=1)
    result = estimate_fn(frame1, frame2)
    write_pair_outputs(output_paths, frame1, result, grid_config)
    if flags.picture:
        write_image(flags.picture, colorize(result.flow, scale=flags.picture_scale))
    messages.print_written_outputs(*output_paths.values(), flags.picture)
    if result.cut:
        messages.print_notice("the two frames appear to be from different shots, so their flow is meaningless")


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Processes a pair if there are two arguments, and a sequence or a tree of videos if there is one."""
    options.check_argument_count([redact_url(argument) for argument in arguments], valid_counts=(1, 2), usage=USAGE)
    if not (flags.picture or flags.table or flags.quiver):
        options.require_flags(flags, "output")
    flag_values = {attribute: getattr(flags, name) for attribute, name in _OUTPUT_FLAGS.items()}
    output_paths = {attribute: to_local_path(value) for attribute, value in flag_values.items() if value}
    if len(arguments) == 2:
        _process_pair(flags, arguments, output_paths)
    else:
        from tfflow.cli.flow_sequence import process_sequences  # loads FFmpeg, which a pair does not need

        _check_grid_flags(flags, writes_vectors=options.read_config(flags, StorageConfig).is_vector_format)
        process_sequences(flags, arguments[0], output_paths)
