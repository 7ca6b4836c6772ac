"""The options of scene generation and conversion. This module does not import TensorFlow."""

import dataclasses

from tfflow.core.config import Config, define_field
from tfflow.io.limits import MAX_SIDE

# The --dataset names of generated pairs.
SYNTHETIC = "synthetic"  # with procedural textures
IMAGES = "images"  # with the user's images as textures

VIDEO = "video"  # the --dataset name of video without ground truth
DEFAULT_VIDEO_PAIR_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class SceneConfig(Config):
    """The options of the generated datasets. Each scene mode flag overrides those before it."""

    seed: int = define_field(0, "Seed of the generated scenes and of all sampling.", minimum=0, maximum=2**31 - 1)
    pair_count: int = define_field(
        200,
        "synthetic and images: number of pairs to generate. Converting video: the maximum number of pairs, by default"
        f" {DEFAULT_VIDEO_PAIR_COUNT:,}.",
        minimum=1,
        maximum=10_000_000,
        flag="pairs",
    )
    height: int = define_field(256, "synthetic and images: image height in px.", minimum=32, maximum=2160)
    width: int = define_field(512, "synthetic and images: image width in px.", minimum=32, maximum=3840)
    hard: bool = define_field(False, "synthetic and images: scenes of fast small objects, dark close-ups and smoke.")
    varied: bool = define_field(
        False,
        "synthetic and images: the default and --hard scenes, plus small and thin objects, camera roll, periodic"
        " textures and letterboxing.",
    )
    footage: bool = define_field(
        False, "synthetic and images: as --varied, plus camera flights, thin structures, shadows and video compression."
    )
    extended: bool = define_field(
        False,
        "synthetic and images: as --footage, plus tracking shots of articulated subjects, scrolling text, flicker,"
        " fixed-pattern noise and local lighting changes.",
    )


@dataclasses.dataclass(frozen=True)
class ConvertConfig(SceneConfig):
    """The options of `tfflow convert`."""

    triplets_per_pair: int = define_field(4096, "Triplets to store for each pair.", minimum=1, maximum=1_000_000)
    validation_fraction: float = define_field(
        0.2, "Fraction of the scenes to hold out for validation.", minimum=0.001, maximum=0.9, flag="validation_share"
    )


@dataclasses.dataclass(frozen=True)
class VideoConfig(Config):
    """The additional options of `tfflow convert --dataset=video`."""

    max_gap: int = define_field(
        6, "video: the maximum number of frames from one image of a pair to the other.", minimum=1, maximum=32
    )
    short_side: int = define_field(
        MAX_SIDE, "video: downscale larger frames to this many px on their short side.", minimum=32, maximum=MAX_SIDE
    )
