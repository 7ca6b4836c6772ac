"""Defines, validates and reads the flags that several commands share."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from absl import flags as absl_flags

from data_prep.config import IMAGES, SYNTHETIC, VIDEO, SceneConfig
from tfflow.core.config import Config, get_flag_name
from tfflow.core.errors import InputError
from tfflow.datasets.catalog import DATASETS
from tfflow.io.files import check_outputs
from tfflow.io.images import read_mask
from tfflow.io.paths import Location, to_location
from tfflow.models.pyramid.config import DEFAULT_PRESET, FLOW_MODEL_PRESETS

if TYPE_CHECKING:
    from tfflow.evaluation.evaluator import EvaluationSet

Flags = absl_flags.FlagValues

PRETRAINED_MODEL_NAME = "shipped"  # how JSON files name the model if there is no --model
_EVALUATION_SEED = 2  # `convert` defaults to 0, and the pretrained weights were trained on seeds from 11 up
_DEFINE_FNS: dict[type, Callable[..., object]] = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
}


class _ExactFirstEnumParser(absl_flags.EnumParser):
    """A parser that prefers an exact match, because a registered name may differ from a built-in one only in case."""

    def parse(self, argument: str) -> str:
        return argument if argument in self.enum_values else super().parse(argument)


def define_string(flags: Flags, name: str, help: str) -> None:
    """Defines a string flag whose default is None."""
    absl_flags.DEFINE_string(name, None, help, flag_values=flags)


def define_enum(flags: Flags, name: str, help: str, *, choices: Collection[str], default: str | None = None) -> None:
    """Defines a flag that accepts one of `choices`, ignoring case."""
    absl_flags.DEFINE_enum(name, default, list(choices), help, flag_values=flags, case_sensitive=False)
    flags[name].parser = _ExactFirstEnumParser(list(choices), case_sensitive=False)


def require_flags(flags: Flags, *names: str) -> None:
    """Raises an `InputError` if any of the named flags is unset or empty."""
    for name in names:
        if not flags[name].value:
            raise InputError(f"--{name} is required")


def check_argument_count(arguments: list[str], *, valid_counts: Collection[int] = (0,), usage: str) -> None:
    """Raises an `InputError` that shows `usage` unless the number of positional arguments is in `valid_counts`."""
    if len(arguments) not in valid_counts:
        cause = f"got {' '.join(arguments)}" if arguments else "arguments are missing"
        raise InputError(f"{cause}; usage: {usage}")


def define_config_flags(flags: Flags, config_class: type[Config], *, excluded_flags: Collection[str] = ()) -> None:
    """Defines a flag for each field of `config_class`."""
    for field in dataclasses.fields(config_class):
        name = get_flag_name(field)
        if name in excluded_flags:
            continue
        help_text = field.metadata["help"]
        if field.metadata["choices"]:
            define_enum(flags, name, help_text, choices=field.metadata["choices"], default=str(field.default))
        else:
            define_fn = _DEFINE_FNS[type(field.default)]
            define_fn(name, field.default, help_text, flag_values=flags)


def get_overrides(flags: Flags, config_class: type[Config]) -> dict[str, Any]:
    """Returns the values, by flag name, of the flags of `config_class` that are on the command line."""
    names = [get_flag_name(field) for field in dataclasses.fields(config_class)]
    return {name: flags[name].value for name in names if name in flags and flags[name].present}


def read_config[C: Config](flags: Flags, config_class: type[C]) -> C:
    """Builds a validated config from the values of its flags."""
    values = {field.name: flags[get_flag_name(field)].value for field in dataclasses.fields(config_class)}
    return config_class(**values)


def define_model_flag(flags: Flags) -> None:
    """Defines --model."""
    define_string(flags, "model", "A training work directory or a .keras file. The default is the pretrained model.")


def get_model_location(flags: Flags) -> Location | None:
    """Returns the location in --model, or None for the pretrained model."""
    return None if flags.model is None else to_location(flags.model)


def list_model_paths(flags: Flags) -> list[Path]:
    """Lists the path in --model if it is local. It is an input, so no output may overwrite it."""
    location = get_model_location(flags)
    return [location] if isinstance(location, Path) else []


def define_preset_flags(flags: Flags) -> None:
    """Defines --preset and --ranges."""
    preset_help = "The trade-off between speed and accuracy, or the paper's pipeline."
    define_enum(flags, "preset", preset_help, choices=(*FLOW_MODEL_PRESETS, "paper"), default=DEFAULT_PRESET)
    ranges_help = "With --preset=paper: the benchmark whose search ranges PatchMatch uses."
    define_enum(flags, "ranges", ranges_help, choices=("kitti", "sintel"), default="kitti")


def get_preset_name(flags: Flags) -> str:
    """Combines --preset and --ranges into the `preset` argument of `tfflow.load`."""
    if flags["ranges"].present and flags.preset != "paper":
        raise InputError(f"--ranges requires --preset=paper, got --preset={flags.preset}")
    return "paper_sintel" if flags.ranges == "sintel" else str(flags.preset)


def read_model_metadata(flags: Flags) -> dict[str, str]:
    """Returns the "model", the fingerprint of its "weights" and the "preset", for JSON files. Imports TensorFlow."""
    from tfflow.models.registry import compute_fingerprint

    return {
        "model": flags.model or PRETRAINED_MODEL_NAME,
        "weights": compute_fingerprint(get_model_location(flags)),
        "preset": get_preset_name(flags),
    }


def read_valid_mask(flags: Flags) -> np.ndarray | None:
    """Reads --mask as bool [H, W], True at valid pixels. Returns None if the flag is unset."""
    if not flags.mask:
        return None
    valid_mask = read_mask(flags.mask)
    if not valid_mask.any():
        raise InputError(f"{flags.mask}: is all black, so --mask leaves no valid pixel")
    return valid_mask


def define_beam_flag(flags: Flags) -> None:
    """Defines --beam_options."""
    define_string(flags, "beam_options", "Run on Apache Beam with these pipeline options, in one quoted string.")


def define_dataset_flags(flags: Flags, *, accepts_video: bool = False) -> None:
    """Defines --dataset and --root. `accepts_video` adds the dataset that has no ground truth."""
    choices = [*DATASETS, IMAGES, SYNTHETIC]
    root_help = "The dataset's directory; for pairs, the CSV file. synthetic needs none."
    if accepts_video:
        choices.append(VIDEO)
        root_help += " For video: a video, a directory of frames, or a tree of either."
    define_enum(flags, "dataset", "The dataset's layout.", choices=choices)
    define_string(flags, "root", root_help)


def reject_flags(flags: Flags, names: Collection[str], *, reason: str) -> None:
    """Raises the `InputError` "--NAME `reason`" if any of the named flags is on the command line."""
    for name in names:
        if flags[name].present:
            raise InputError(f"--{name} {reason}")


def require_dataset_flags(flags: Flags) -> None:
    """Requires --dataset, and --root unless the dataset is synthetic."""
    require_flags(flags, "dataset")
    if flags.dataset != SYNTHETIC:
        require_flags(flags, "root")


def define_evaluation_set_flags(flags: Flags, *, accepts_video: bool = False) -> None:
    """Defines the dataset and scene flags, with a default seed that generates no training pair."""
    define_dataset_flags(flags, accepts_video=accepts_video)
    define_config_flags(flags, SceneConfig)
    flags.set_default("seed", _EVALUATION_SEED)


def find_evaluation_set(flags: Flags, *, output_paths: list[str | None]) -> EvaluationSet:
    """Lists the pairs that the flags select, and checks that `output_paths` overwrite neither them nor the model."""
    from data_prep.sources import list_sources
    from tfflow.evaluation.evaluator import EvaluationSet

    scene_config = read_config(flags, SceneConfig)
    sources, skipped = list_sources(flags.dataset, flags.root, scene_config, for_evaluation=True)
    input_paths = [path for source in sources for path in source.paths]
    if flags.root:
        input_paths.append(flags.root)
    check_outputs(output_paths, [*input_paths, *list_model_paths(flags)])
    return EvaluationSet(sources, skipped)
