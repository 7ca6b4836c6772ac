"""Trains on converted records or generated scenes. Running the same command again resumes the training."""

import os
import shlex
from typing import TYPE_CHECKING

from tfflow.cli import options, process
from tfflow.core.errors import InputError
from tfflow.io.files import read_json
from tfflow.io.paths import to_tensorflow_location
from tfflow.training.config import FINE_TUNING_DEFAULTS, SYNTHETIC_DATA, ExecutionConfig, TrainConfig

if TYPE_CHECKING:
    from tfflow.training.scenes import SceneFunction

USAGE = "tfflow train --data=DIR[,DIR] --workdir=DIR"
DATA_HELP = "Directories that `tfflow convert` wrote, or `synthetic` for generated scenes, separated by commas."
_INIT_HELP = (
    "The weights to fine-tune: a work directory, a .keras file, or `shipped` for the pretrained model. Unless --stage"
    " selects a single network, the defaults become"
    f" {' '.join(f'--{name}={value}' for name, value in FINE_TUNING_DEFAULTS.items())}."
)


def define_flags(flags: options.Flags) -> None:
    """Defines the flags of `tfflow train`."""
    options.define_string(flags, "data", DATA_HELP)
    options.define_string(flags, "workdir", "The directory for the weights, the checkpoint and the TensorBoard logs.")
    options.define_string(flags, "init", _INIT_HELP)
    options.define_string(
        flags, "spec", "A JSON file with the architecture of the stage's networks. It may enlarge those of --init."
    )
    options.define_config_flags(flags, TrainConfig)
    options.define_config_flags(flags, ExecutionConfig)


def _read_spec(path: str) -> dict[str, object]:
    spec = read_json(path) if path else None
    if not isinstance(spec, dict):
        raise InputError(f"--spec={path}: expected a file that contains a JSON object")
    return spec


def parse_data_flag(value: str) -> tuple[list[str], SceneFunction | None]:
    """Splits `--data` into records directories and a scene generator. Records named `synthetic` take precedence."""
    from tfflow.datasets import manifest

    entries = value.split(",")
    if SYNTHETIC_DATA not in entries or os.path.exists(os.path.join(SYNTHETIC_DATA, manifest.FILE_NAME)):
        return entries, None
    from data_prep.training_scenes import generate_training_scene

    return [entry for entry in entries if entry != SYNTHETIC_DATA], generate_training_scene


def run_command(flags: options.Flags, arguments: list[str]) -> None:
    """Trains, then prints the location of the best weights and their validation result."""
    options.check_argument_count(arguments, usage=USAGE)
    options.require_flags(flags, "data", "workdir")
    overrides = options.get_overrides(flags, TrainConfig)
    config = TrainConfig.from_overrides(overrides, has_init=bool(flags.init))
    execution = options.read_config(flags, ExecutionConfig)
    spec = None if flags.spec is None else _read_spec(flags.spec)

    process.configure_training()
    from tfflow.training.run import run_training
    from tfflow.training.work_directory import BEST_DIRECTORY, read_resumed_flags

    if flags.init and (resumed_flags := read_resumed_flags(to_tensorflow_location(flags.workdir))):
        config = TrainConfig.from_overrides(resumed_flags | overrides)
    records_directories, scene_fn = parse_data_flag(flags.data)
    report = run_training(
        records_directories, flags.workdir, config, scene_fn=scene_fn, init=flags.init, execution=execution, spec=spec
    )
    model_directory = flags.workdir
    if report and not report.latest_is_best:
        model_directory = os.path.join(flags.workdir, BEST_DIRECTORY)
    print(
        f"finished; use the weights with --model={shlex.quote(model_directory)}, and see the logs with:"
        f" tensorboard --logdir={shlex.quote(flags.workdir)}"
    )
    if report:
        print(report.format_line())
