"""Computes the flow of a benchmark's test set, and writes it in the layout that the benchmark's server accepts."""

import numpy as np

from tfflow.cli import messages, options, process
from tfflow.evaluation.submission import BENCHMARKS, plan_submission, write_submission
from tfflow.io.frames import Frame
from tfflow.io.paths import to_local_path

USAGE = "tfflow submit --dataset=NAME --root=DIR --output=PATH"


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow submit`."""
    options.define_enum(flags, "dataset", "The benchmark.", choices=BENCHMARKS)
    options.define_string(flags, "root", "The dataset's directory, which contains the test frames.")
    options.define_string(flags, "output", "A .zip file for KITTI; a new directory for Sintel.")
    options.define_model_flag(flags)
    options.define_preset_flags(flags)


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Checks that the test set is complete, then writes the submission."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_flags(flags, "dataset", "root", "output")
    output_path = to_local_path(flags.output)
    preset = options.get_preset_name(flags)
    pairs = plan_submission(flags.dataset, to_local_path(flags.root), output_path)

    process.configure_inference()
    from tfflow.inference.estimator import make_estimate_fn

    estimate_fn = make_estimate_fn(options.get_model_location(flags), preset, pair_count=len(pairs))

    def estimate_flow(frame1: Frame, frame2: Frame) -> np.ndarray:
        return estimate_fn(frame1, frame2).flow

    clipped_count = write_submission(flags.dataset, pairs, estimate_flow, output_path)
    if clipped_count:
        messages.print_notice(f"{clipped_count:,} vectors were clipped to 512 px, the limit of KITTI's format")
    messages.print_written_outputs(output_path)
    if flags.dataset == "sintel":
        print(f"pack it with Sintel's tool: bundler {output_path / 'clean'} {output_path / 'final'} sintel.lzma")
