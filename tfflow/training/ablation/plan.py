"""The runs of an ablation study. Importing this module does not import TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfflow.core.errors import InputError
from tfflow.training.config import TrainConfig
from tfflow.training.strategies import STRATEGIES

_EXPERT_THRESHOLD = 30.0  # px of displacement
_EXPERT_VARIANTS: dict[str, dict[str, Any]] = {
    "expert_under_30": {"strategy": "baseline", "max_displacement": _EXPERT_THRESHOLD},
    "expert_over_30": {"strategy": "baseline", "min_displacement": _EXPERT_THRESHOLD},
}
_POSTER_VARIANTS = ("baseline", "neg_mining", "curriculum", "self_paced", "interleaving", "spci")
DEFAULT_VARIANTS = (*_POSTER_VARIANTS, "anti_interleaving", "far", *_EXPERT_VARIANTS)
VARIED_FLAGS = ("stage", "strategy", "seed", "min_displacement", "max_displacement")  # `tfflow ablate` omits these
DEFAULT_FLAGS: dict[str, Any] = {  # the paper's loss and augmentation on any network, for 2,500 steps
    "loss": "hinge_sd",
    "turns": True,
    "rescale_group": 256,
    "epochs": 10,
    "steps_per_epoch": 250,
    "reference_epoch": 1,
}


@dataclasses.dataclass(frozen=True)
class AblationRun:
    """The training run of one variant and seed."""

    variant: str
    config: TrainConfig

    @property
    def name(self) -> str:
        """The name of the run's work directory."""
        return f"{self.variant}_seed{self.config.seed}"


def plan_runs(variants: list[str], *, seed_count: int, overrides: Mapping[str, Any]) -> list[AblationRun]:
    """Plans a run for each variant and seed.

    Args:
        variants: Names of built-in or registered strategies, or of the two experts.
        seed_count: The number of seeds.
        overrides: The options that all runs share, by flag name.

    Returns:
        The runs, ordered so that all variants of a seed precede those of the next.
    """
    flags_by_variant = {name: {"strategy": name} for name in STRATEGIES} | _EXPERT_VARIANTS
    if not variants or not set(variants) <= flags_by_variant.keys():
        raise InputError(
            f"--variants={','.join(variants)}: choose from {', '.join(flags_by_variant)}, or add a strategy with"
            " tfflow.register_strategy"
        )
    runs = []
    for seed in range(seed_count):
        for variant in dict.fromkeys(variants):
            flags = {**DEFAULT_FLAGS, **overrides, **flags_by_variant[variant], "seed": seed}
            runs.append(AblationRun(variant, TrainConfig.from_overrides(flags)))
    return runs
