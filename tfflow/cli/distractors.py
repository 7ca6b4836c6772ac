"""Counts the pixels near each true match whose descriptors are closer to the anchor's than that of the match is."""

from tfflow.cli import messages, options, process
from tfflow.core.progress import track_progress
from tfflow.evaluation.distractors import DISC_RADIUS, DistractorConfig, DistractorTable, sum_distractors
from tfflow.evaluation.tables import format_markdown_table
from tfflow.io.files import write_json

USAGE = "tfflow distractors --dataset=NAME --root=DIR [--model=PATH] [--json=FILE]"
_ROW_LABELS = {
    "match": f"within {DISC_RADIUS} px of the match",
    "start": f"within {DISC_RADIUS} px of the anchor",
    "frame": "in the entire image",
    "anchors": "anchors sampled",
}


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow distractors`."""
    options.define_evaluation_set_flags(flags)
    options.define_model_flag(flags)
    options.define_string(flags, "json", "Also write the table to this file.")
    options.define_config_flags(flags, DistractorConfig)


def _format_cell(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _format_table(table: DistractorTable) -> str:
    rows = []
    for key, label in _ROW_LABELS.items():
        cells = {range_name: _format_cell(value) for range_name, value in table[key].items()}
        rows.append({"displacement, px": label} | cells)
    return format_markdown_table(rows)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Prints the mean distractor counts for each displacement range."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_dataset_flags(flags)
    config = options.read_config(flags, DistractorConfig)
    evaluation_set = options.find_evaluation_set(flags, output_paths=[flags.json])
    listed_count = len(evaluation_set.sources) + len(evaluation_set.skipped)

    process.configure_inference()
    from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber
    from tfflow.models.registry import load_descriptor_network

    describer = PixelDescriber(load_descriptor_network(options.get_model_location(flags)))
    pairs = (pair for _, pair in evaluation_set.load_pairs())
    tracked_pairs = track_progress(pairs, label="distractors", total=len(evaluation_set.sources))
    table = sum_distractors(describer, tracked_pairs, config).to_table()

    messages.print_skipped_pairs(evaluation_set.skipped)
    if flags.json:
        pair_count = listed_count - len(evaluation_set.skipped)
        write_json(flags.json, table | {"pairs": pair_count, "model": flags.model or options.PRETRAINED_MODEL_NAME})
    print(_format_table(table))
    messages.print_written_outputs(flags.json)
