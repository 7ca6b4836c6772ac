"""Trains each of the paper's strategies with the same budget and several seeds, and compares them. It is resumable."""

from absl import flags as absl_flags

from tfflow.cli import messages, options, process
from tfflow.cli.train import DATA_HELP, parse_data_flag
from tfflow.datasets.catalog import list_evaluation_pairs
from tfflow.evaluation.distractors import DistractorConfig
from tfflow.io.files import lock_directory
from tfflow.io.paths import to_tensorflow_location
from tfflow.training.ablation import plan
from tfflow.training.config import TrainConfig

USAGE = "tfflow ablate --data=DIR[,DIR] --workdir=DIR --score=DATASET=ROOT"


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow ablate`, which include the training flags that no variant sets."""
    options.define_string(flags, "data", DATA_HELP)
    options.define_string(flags, "workdir", "The directory for the runs, ablation.md, ablation.json and ablation.png.")
    absl_flags.DEFINE_multi_string("score", [], "A DATASET=ROOT to evaluate on. It can be repeated.", flag_values=flags)
    absl_flags.DEFINE_list("variants", ",".join(plan.DEFAULT_VARIANTS), "The rows of the table.", flag_values=flags)
    absl_flags.DEFINE_integer("seeds", 3, "Runs per variant.", lower_bound=1, upper_bound=100, flag_values=flags)
    absl_flags.DEFINE_bool(
        "flow",
        default=True,
        help="Also score the flow of the paper's pipeline. A patchbatch network takes minutes per pair on a CPU.",
        flag_values=flags,
    )
    options.define_config_flags(flags, DistractorConfig)
    options.define_config_flags(flags, TrainConfig, excluded_flags=plan.VARIED_FLAGS)
    for name, value in plan.DEFAULT_FLAGS.items():
        flags.set_default(name, value)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Completes the runs that are unfinished, then prints and writes the comparison."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_flags(flags, "data", "workdir", "score")
    overrides = options.get_overrides(flags, TrainConfig)
    runs = plan.plan_runs(flags.variants, seed_count=flags.seeds, overrides=overrides)
    distractor_config = options.read_config(flags, DistractorConfig)
    listings = list_evaluation_pairs(flags.score)
    messages.print_skipped_pairs([reason for listing in listings.values() for reason in listing.skipped])

    process.configure_training()
    from tfflow.training.ablation.report import format_tables
    from tfflow.training.ablation.runner import Ablation, select_held_out_pairs

    work_directory = to_tensorflow_location(flags.workdir)
    records_directories, scene_fn = parse_data_flag(flags.data)
    datasets = select_held_out_pairs({name: listing.pairs for name, listing in listings.items()}, records_directories)
    messages.print_notice(f"pairs to score, without those of the training records: {sum(map(len, datasets.values()))}")
    ablation = Ablation(
        records_directories=records_directories,
        scene_fn=scene_fn,
        work_directory=work_directory,
        datasets=datasets,
        count_config=distractor_config,
        score_flow=flags.flow,
    )
    with lock_directory(work_directory):
        ablation.check_work_directory()
        results = ablation.execute_runs(runs, log=messages.print_notice)
        print(format_tables(results))
        messages.print_written_outputs(*ablation.write_results(results))
