"""Writes a dataset as sharded triplet TFRecords with a manifest."""

import dataclasses

from data_prep.config import DEFAULT_VIDEO_PAIR_COUNT, VIDEO, ConvertConfig, SceneConfig, VideoConfig
from tfflow.cli import messages, options, process
from tfflow.datasets.manifest import Manifest

USAGE = "tfflow convert --dataset=NAME --root=DIR --output=DIR"
_VIDEO_FLAGS = ("model", "preset", "ranges", *VideoConfig().to_flags())


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow convert`."""
    options.define_dataset_flags(flags, accepts_video=True)
    options.define_string(flags, "output", "A new or empty directory for the records.")
    options.define_config_flags(flags, ConvertConfig)
    options.define_config_flags(flags, VideoConfig)
    options.define_model_flag(flags)
    options.define_preset_flags(flags)
    options.define_beam_flag(flags)


def _convert_videos(flags: options.Flags, config: ConvertConfig) -> Manifest:
    scene_flags = [name for name in SceneConfig().to_flags() if name not in ("seed", "pairs")]
    options.reject_flags(flags, ("beam_options", *scene_flags), reason=f"does not apply to --dataset={VIDEO}")
    if not flags["pairs"].present:
        config = dataclasses.replace(config, pair_count=DEFAULT_VIDEO_PAIR_COUNT)
    video_config = options.read_config(flags, VideoConfig)
    model = options.get_model_location(flags)
    preset = options.get_preset_name(flags)
    process.configure_inference()
    from data_prep.video import Labeler, convert_videos
    from tfflow.inference.estimator import make_estimate_fn

    labeler = Labeler(
        make_estimate_fn=lambda pair_count: make_estimate_fn(model, preset, pair_count=pair_count),
        metadata=options.read_model_metadata(flags),
    )
    return convert_videos(flags.root, flags.output, labeler, config, video_config)


def _convert_dataset(flags: options.Flags, config: ConvertConfig) -> Manifest:
    options.reject_flags(flags, _VIDEO_FLAGS, reason=f"requires --dataset={VIDEO}")
    from data_prep.convert import convert_dataset

    return convert_dataset(flags.dataset, flags.root, flags.output, config, beam_options=flags.beam_options)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Converts the dataset, and prints the size of each split."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_dataset_flags(flags)
    options.require_flags(flags, "output")
    config = options.read_config(flags, ConvertConfig)
    manifest = _convert_videos(flags, config) if flags.dataset == VIDEO else _convert_dataset(flags, config)
    messages.print_skipped_pairs(manifest.skipped)
    pair_noun = "model-labelled pair" if manifest.label_metadata else "pair"
    split_summaries = []
    for split, counts in manifest.count_by_split().items():
        pairs = messages.format_count(counts["pairs"], pair_noun)
        triplets = messages.format_count(counts["triplets"], "triplet")
        split_summaries.append(f"{split}: {pairs}, {triplets}")
    print(f"wrote {flags.output} ({'; '.join(split_summaries)}; split by {manifest.split_by})")
