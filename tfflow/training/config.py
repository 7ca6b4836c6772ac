"""The options of a training run. Importing this module does not import TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError
from tfflow.models.config import SIZE_MULTIPLE
from tfflow.models.registry import NETWORKS, PAPER_TRAINING_DEFAULTS
from tfflow.training.losses import LOSSES
from tfflow.training.strategies import STRATEGIES

_PAPER_FLAGS = " ".join(f"--{name}={value}" for name, value in PAPER_TRAINING_DEFAULTS.items())
_ADADELTA_LEARNING_RATE = 1.0

# Training the descriptors alone hardly changes a trained model's flow, and the rate for a new model destroys it.
FINE_TUNING_DEFAULTS = {"stage": "joint", "learning_rate": 3e-4, "pairs_per_step": 2, "epochs": 4}

SYNTHETIC_DATA = "synthetic"  # the entry of --data that selects generated scenes


@dataclasses.dataclass(frozen=True)
class TrainConfig(Config):
    """The options that determine the trained weights. run.json stores them under their flag names."""

    stage: str = define_field(
        "descriptors",
        "What to train: the descriptor network, the decoder (refiner) on the descriptors of --init, or both jointly.",
        choices=("descriptors", "refiner", "joint"),
    )
    network: str = define_field(
        "pyramid",
        f"The descriptor network. The patchbatch networks have other defaults: {_PAPER_FLAGS}.",
        choices=tuple(NETWORKS),
    )
    loss: str = define_field("softmax", "The triplet loss. tfflow.register_loss adds others.", choices=LOSSES)
    margin: float = define_field(
        0.5, "The margin m of the loss, in units of descriptor distance.", minimum=1e-6, maximum=1e6
    )
    sd_lambda: float = define_field(
        0.8, "hinge_sd, cent_sd: the weight of the mean loss against the standard deviations.", minimum=0, maximum=1
    )
    strategy: str = define_field(
        "spci",
        "How negatives are sampled and anchors are selected. tfflow.register_strategy adds others.",
        choices=STRATEGIES,
    )
    epoch_count: int = define_field(
        20,
        "The number of epochs; each ends with validation and a checkpoint. A larger number continues a run.",
        minimum=1,
        maximum=1_000_000,
        flag="epochs",
    )
    steps_per_epoch: int = define_field(200, "The number of steps in an epoch.", minimum=1, maximum=1_000_000)
    pairs_per_step: int = define_field(
        1, "Image pairs in a step, over all devices; rounded up to a multiple of their number.", minimum=1, maximum=256
    )
    zoomed_pair_count: int = define_field(
        0,
        "joint: how many of a step's pairs are upscaled 2x and train only the coarsest level.",
        minimum=0,
        maximum=255,
        flag="zoomed_pairs",
    )
    skip_coarsest_probability: float = define_field(
        0.4,
        "The fraction of the warm-started pairs that skip the coarsest level.",
        minimum=0,
        maximum=1,
        flag="steady_starts",
    )
    synthetic_fraction: float = define_field(
        0.5,
        "With both synthetic and records in --data: the fraction of the steps and validation pairs that are generated.",
        minimum=0,
        maximum=1,
        flag="synthetic_share",
    )
    seed: int = define_field(
        0, "Seeds the initial weights, the data order and all random sampling.", minimum=0, maximum=2**31 - 1
    )
    optimizer: str = define_field("muon", "The optimizer.", choices=("muon", "adadelta"))
    learning_rate: float = define_field(
        1.2e-3,
        "muon: the peak, between a warm-up and a cosine decay. adadelta: constant, and 1 by default.",
        minimum=1e-9,
        maximum=10,
    )
    mixed_precision: bool = define_field(False, "Run the networks in bfloat16. Weights and losses stay float32.")
    use_rotations: bool = define_field(
        False, "Rotate crops by multiples of 90 degrees and flip both axes equally often.", flag="turns"
    )
    crop_height: int = define_field(
        256, "The maximum height of a training crop, in px.", minimum=32, maximum=2176, flag="view_height"
    )
    crop_width: int = define_field(
        512, "The maximum width of a training crop, in px.", minimum=32, maximum=3840, flag="view_width"
    )
    anchor_count: int = define_field(1024, "Anchors per pair.", minimum=2, maximum=65_536, flag="anchors")
    negative_count: int = define_field(8, "Sampled negatives per anchor.", minimum=1, maximum=256, flag="negatives")
    use_dense_negatives: bool = define_field(
        True,
        "pyramid with softmax: every pixel of the coarsest feature map away from the match is a negative too.",
        flag="all_cells",
    )
    rescale_group_size: int = define_field(
        16,
        "The number of log-normal samples that are rescaled to [0, 1] together to give X.",
        minimum=2,
        maximum=1_000_000,
        flag="rescale_group",
    )
    reference_epoch: int = define_field(
        5, "spci: the epoch whose validation loss is l_init.", minimum=1, maximum=1_000_000
    )
    far_distance: float = define_field(
        60.0,
        "far, curriculum, anti_interleaving: the maximum distance from the match to the negatives' center, in px.",
        minimum=0,
        maximum=10_000,
    )
    min_displacement: float = define_field(
        0.0, "Train only on anchors that move at least this many px.", minimum=0, maximum=1e6
    )
    max_displacement: float = define_field(
        1e6, "Train only on anchors that move less than this many px.", minimum=0, maximum=1e6
    )
    max_validation_pairs: int = define_field(
        32,
        "The maximum number of validation pairs, which are scored before training and after each epoch.",
        minimum=1,
        maximum=100_000,
        flag="validation_pairs",
    )

    def __post_init__(self) -> None:
        check_registered(loss=self.loss, strategy=self.strategy)
        super().__post_init__()
        if self.min_displacement >= self.max_displacement:
            raise InputError(
                f"--min_displacement={self.min_displacement} must be less than"
                f" --max_displacement={self.max_displacement}"
            )
        if self.zoomed_pair_count and (self.stage != "joint" or self.zoomed_pair_count >= self.pairs_per_step):
            raise InputError(
                f"--zoomed_pairs={self.zoomed_pair_count} needs --stage=joint and a larger --pairs_per_step"
            )
        if self.trains_decoder and not NETWORKS[self.network].is_dense:
            raise InputError(
                f"--stage={self.stage} needs the feature maps of --network=pyramid, which {self.network} does not"
                " compute"
            )

    @property
    def trains_decoder(self) -> bool:
        """Whether the flow decoder is trained, which needs dense ground truth."""
        return self.stage != "descriptors"

    @property
    def max_crop_size(self) -> tuple[int, int]:
        """The (height, width) in px of a crop of a large image."""
        return self.crop_height // SIZE_MULTIPLE * SIZE_MULTIPLE, self.crop_width // SIZE_MULTIPLE * SIZE_MULTIPLE

    @property
    def step_count(self) -> int:
        """The number of steps in the whole run."""
        return self.epoch_count * self.steps_per_epoch

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, Any], *, has_init: bool = False) -> TrainConfig:
        """Builds a config from `overrides`, keyed by flag name, and the defaults of their network and optimizer.

        With `has_init`, a flow model gets the `FINE_TUNING_DEFAULTS`, unless `overrides` selects another stage.
        """
        network = NETWORKS[cls(network=overrides.get("network", cls.network)).network]  # rejects an unknown name
        flags = {**network.training_defaults, **overrides}
        if flags.get("optimizer") == "adadelta":
            flags.setdefault("learning_rate", _ADADELTA_LEARNING_RATE)
        if has_init and network.is_dense and flags.get("stage") in (None, FINE_TUNING_DEFAULTS["stage"]):
            flags = FINE_TUNING_DEFAULTS | flags
        return cls.from_flags(flags)


def check_registered(*, loss: str, strategy: str) -> None:
    """Raises InputError unless `loss` and `strategy` are built in or registered in this process."""
    for flag, name, choices in (("loss", loss, LOSSES), ("strategy", strategy, STRATEGIES)):
        if name not in choices:
            raise InputError(
                f"--{flag}={name}: choose one of {', '.join(choices)}, or call tfflow.register_{flag}({name!r}, ...)"
                " in a script before tfflow.main()"
            )


@dataclasses.dataclass(frozen=True)
class ExecutionConfig(Config):
    """The options that change the weights by rounding at most, and so may differ when a run is resumed."""

    distribution: str = define_field(
        "off",
        "Split each step among this machine's GPUs (devices), or among the processes of TF_CONFIG (workers).",
        choices=("off", "devices", "workers"),
        flag="distribute",
    )
    use_xla: bool = define_field(
        False, "Compile the step with XLA, once for each crop size. Meant for one GPU.", flag="compile"
    )
    write_detailed_summaries: bool = define_field(
        True, "Log flow images, distance histograms and distractor counts after each epoch.", flag="panels"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_xla and self.distribution != "off":
            raise InputError(f"--compile is for one device, and cannot be used with --distribute={self.distribution}")
