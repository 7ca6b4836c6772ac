"""The part of `tfflow flow` that processes a frame sequence, a directory tree of videos or a live source."""

from pathlib import Path
from typing import TYPE_CHECKING

from tfflow.cli import messages, options, process
from tfflow.core.errors import InputError
from tfflow.evaluation.vectors import GridConfig
from tfflow.io.files import check_outputs, create_scratch_directory
from tfflow.io.flow_files import FLOW_SUFFIXES
from tfflow.io.frame_sequence import FrameSequence, open_frame_sequence
from tfflow.io.frames import SelectionConfig
from tfflow.io.images import WRITABLE_SUFFIXES
from tfflow.io.paths import to_local_path
from tfflow.io.result_files import StorageConfig
from tfflow.io.sources import LiveSource, find_live_source, resolve_file_url
from tfflow.io.vector_files import VECTOR_SUFFIXES
from tfflow.io.video.discovery import find_videos
from tfflow.io.video.writer import VIDEO_SUFFIXES, has_video_suffix
from tfflow.models.pyramid.config import is_pipelined_preset
from tfflow.sequence.config import SequenceConfig

if TYPE_CHECKING:
    from tfflow.sequence.statistics import PairStatistics

_MAX_LISTED_CORRUPTIONS = 5
_MAX_LISTED_CUTS = 20


def _to_optional_path(flag_value: str | None) -> Path | None:
    return to_local_path(flag_value) if flag_value else None


def _check_directory_name(path: Path) -> None:
    if path.suffix.lower() in FLOW_SUFFIXES + VECTOR_SUFFIXES + WRITABLE_SUFFIXES + VIDEO_SUFFIXES:
        raise InputError(f"{path}: a sequence produces one file per pair, so specify a directory")


def _check_sequence_outputs(flags: options.Flags, input_paths: list[Path], output_directories: dict[str, Path]) -> None:
    for directory in output_directories.values():
        _check_directory_name(directory)
    visualization_path = _to_optional_path(flags.picture)
    if visualization_path and has_video_suffix(visualization_path):
        check_outputs([visualization_path], input_paths)
    elif visualization_path:
        _check_directory_name(visualization_path)
    if flags.table and to_local_path(flags.table).suffix.lower() != ".csv":
        raise InputError(f"{flags.table}: --table writes a .csv file")
    check_outputs([flags.table])


def _prepare_run(
    flags: options.Flags, input_paths: list[Path], state_directory: Path, output_directories: dict[str, Path]
) -> SequenceConfig:
    """Validates the flags, configures the process for inference, and returns the config of the run."""
    storage = options.read_config(flags, StorageConfig)
    if flags["bound"].present and storage.format != "jpg":
        raise InputError(f"--bound applies only with --format=jpg, got --format={storage.format}")
    for name in ("backward", "picture"):
        if storage.is_vector_format and flags[name].value:
            raise InputError(f"--{name} needs dense flow files, which --format={storage.format} does not write")
    grid = options.read_config(flags, GridConfig)
    _check_sequence_outputs(flags, input_paths, output_directories)
    model = options.get_model_location(flags)
    preset = options.get_preset_name(flags)
    valid_mask = options.read_valid_mask(flags)
    selection = options.read_config(flags, SelectionConfig)

    if is_pipelined_preset(preset):
        process.request_serial_ops()
    process.configure_inference()
    from tfflow.models.registry import compute_fingerprint, supports_warm_start

    return SequenceConfig(
        state_directory=state_directory,
        output_directories=output_directories,
        model=model,
        weights_fingerprint=compute_fingerprint(model),
        preset=preset,
        uses_warm_start=supports_warm_start(model, preset=preset),
        mask=valid_mask,
        selection=selection,
        storage=storage,
        grid=grid,
        visualization_path=_to_optional_path(flags.picture),
        visualization_scale=flags.picture_scale,
        requires_statistics=bool(flags.table),
    )


def _print_summary(
    flags: options.Flags,
    config: SequenceConfig,
    *,
    pair_count: int,
    clipped_vector_count: int,
    cuts: list[str],
    written_table: str | None,
) -> None:
    if pair_count:
        flow_summary = None
        if flags.output:
            noun = "vector file" if config.storage.is_vector_format else "flow file"
            if config.storage.format == "jpg":
                noun = "pair"
            flow_summary = f"{messages.format_count(pair_count, noun)} in {config.output_directories['flow']}"
        other_directories = [path for attribute, path in config.output_directories.items() if attribute != "flow"]
        messages.print_written_outputs(flow_summary, *other_directories, config.visualization_path, written_table)
    if cuts:
        listed_cuts = messages.truncate_list(cuts, max_count=_MAX_LISTED_CUTS, hint=", which --table lists")
        print(f"{messages.format_count(len(cuts), 'cut')}: {', '.join(listed_cuts)}")
    if clipped_vector_count:
        vectors = messages.format_count(clipped_vector_count, "vector")
        messages.print_notice(f"clipped {vectors} at --bound={config.storage.bound:g}")


def _process_video_tree(flags: options.Flags, root: Path, videos: dict[Path, Path], config: SequenceConfig) -> None:
    from tfflow.sequence.tree_runner import run_video_tree

    table_path = _to_optional_path(flags.table)
    summaries = run_video_tree(videos, config, beam_options=flags.beam_options, table_path=table_path)
    cuts = []
    for video_path, summary in zip(videos.values(), summaries, strict=True):
        cuts += [f"frame {index} of {video_path}" for index in summary.cut_indices]
    _print_summary(
        flags,
        config,
        pair_count=sum(summary.pair_count for summary in summaries),
        clipped_vector_count=sum(summary.clipped_vector_count for summary in summaries),
        cuts=cuts,
        written_table=flags.table,
    )
    error_messages = [summary.error_message for summary in summaries if summary.error_message]
    if error_messages:
        messages.print_notice("\n".join(error_messages))
        all_videos = messages.format_count(len(videos), "video")
        raise InputError(f"{root}: {len(error_messages):,} of {all_videos} failed, as listed above")


def _update_table(table: str | None, rows: list[PairStatistics], *, is_source_corrupt: bool) -> str | None:
    """Writes the --table file, unless that would lose rows of corrupt frames. Returns `table` if it was written."""
    from tfflow.sequence.statistics import has_other_frames, write_table

    if not table or not rows:
        return None
    if is_source_corrupt and has_other_frames(to_local_path(table), rows):
        messages.print_notice(f"{table}: was not replaced, because it has rows that this run could not compute")
        return None
    write_table(to_local_path(table), rows)
    return table


def _format_cut(row: PairStatistics) -> str:
    return f"frame {row.frame}" if row.seconds is None else f"frame {row.frame} ({row.seconds:.2f} s)"


def _format_corruptions(source: Path, corruption_messages: list[str]) -> str:
    """Joins the messages into one line that names `source` only once."""
    first_message, *other_messages = corruption_messages
    parts = [first_message, *(message.removeprefix(f"{source}: ") for message in other_messages)]
    return "; ".join(messages.truncate_list(parts, max_count=_MAX_LISTED_CORRUPTIONS))


def _process_sequence(flags: options.Flags, source: Path, sequence: FrameSequence, config: SequenceConfig) -> None:
    from tfflow.sequence.runner import SequenceRunner
    from tfflow.sequence.statistics import read_statistics

    outcome = SequenceRunner(sequence, config).run(beam_options=flags.beam_options)
    rows = read_statistics(config.state_directory, outcome.pair_indices)
    written_table = _update_table(flags.table, rows, is_source_corrupt=bool(outcome.corruption_messages))
    _print_summary(
        flags,
        config,
        pair_count=len(outcome.pair_indices),
        clipped_vector_count=outcome.clipped_vector_count,
        cuts=[_format_cut(row) for row in rows if row.cut],
        written_table=written_table,
    )
    if outcome.corruption_messages:
        raise InputError(_format_corruptions(source, outcome.corruption_messages))


def _process_source(
    flags: options.Flags, source: Path, state_directory: Path, output_directories: dict[str, Path]
) -> None:
    """Processes `source` as a tree of videos if it is a directory that contains any, and as one sequence otherwise."""
    visualization_path = _to_optional_path(flags.picture)
    output_paths = list(output_directories.values())
    if visualization_path:
        output_paths.append(visualization_path)
    videos = find_videos(source, output_paths) if source.is_dir() else {}
    if videos:
        if visualization_path and has_video_suffix(visualization_path):
            raise InputError(f"{flags.picture}: a tree of videos produces a tree of images, so specify a directory")
        config = _prepare_run(flags, [source], state_directory, output_directories)
        _process_video_tree(flags, source, videos, config)
    else:
        sequence = open_frame_sequence(source)
        config = _prepare_run(flags, [source], state_directory, output_directories)
        _process_sequence(flags, source, sequence, config)


def _process_live_source(flags: options.Flags, source: LiveSource, output_directories: dict[str, Path]) -> None:
    if flags.beam_options is not None:
        raise InputError(f"{source.name}: is a live source, which --beam_options cannot distribute")
    unused_state_directory = Path()  # A run that cannot resume stores no state.
    config = _prepare_run(flags, [], unused_state_directory, output_directories)
    from tfflow.sequence.live_runner import LiveRunner

    runner = LiveRunner(
        source,
        config,
        table_path=_to_optional_path(flags.table),
        report_cut_fn=lambda row: print(f"cut: {_format_cut(row)}", flush=True),
        report_corruption_fn=messages.print_notice,
    )
    try:
        runner.run()
    finally:  # Ctrl-C is the normal end of an endless source.
        _print_summary(
            flags,
            config,
            pair_count=runner.pair_count,
            clipped_vector_count=runner.clipped_vector_count,
            cuts=[],
            written_table=flags.table,
        )
    if runner.corruption_count:
        corrupt_ranges = messages.format_count(runner.corruption_count, "corrupt range")
        raise InputError(f"{source.name}: skipped {corrupt_ranges}, as listed above")


def process_sequences(flags: options.Flags, argument: str, output_directories: dict[str, Path]) -> None:
    """Computes and writes the flow of a frame sequence, of a live source, or of each video in a directory tree.

    Args:
        flags: The parsed flags of `tfflow flow`.
        argument: A video, a multi-page TIFF, a frame pattern, a directory of frames or of videos, or a live source.
        output_directories: The directory for each attribute of `Result` that the user requested, and for "quiver".
    """
    live_source = find_live_source(argument, timeout_seconds=flags.timeout_seconds)
    if live_source:
        _process_live_source(flags, live_source, output_directories)
        return
    source = to_local_path(resolve_file_url(argument))
    if flags.output:
        _process_source(flags, source, output_directories["flow"], output_directories)
        return
    # All visualizations share one color scale, so the flow must be stored until the last pair is done. It is stored
    # beside the output, because /tmp may be in memory.
    parent_directory = to_local_path(flags.picture or flags.table or flags.quiver).absolute().parent
    with create_scratch_directory(parent_directory) as scratch_directory:
        if flags.picture:
            output_directories = {"flow": scratch_directory} | output_directories
        _process_source(flags, source, scratch_directory, output_directories)
