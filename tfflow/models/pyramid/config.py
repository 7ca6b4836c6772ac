"""The architecture and the presets as data. Importing this module does not import TensorFlow.

A config describes a network and is stored with its weights, so any stored network can be rebuilt. A preset describes
how much work the model does with those networks.
"""

import dataclasses
import itertools
from typing import Any

from tfflow.core.errors import InputError
from tfflow.models.config import SIZE_MULTIPLE, Offsets, convert_lists_to_tuples, make_ring_offsets

ARCHITECTURE = "pyramid"
VARIATIONAL_STRIDE = 2

# The two kinds of update. Warping image2 and encoding it again costs more than warping its features, but it
# compensates for rotation, zoom and shear.
WARP_FEATURES = False
WARP_IMAGE = True


def get_input_stride(stride: int) -> int:
    """Returns the stride of the downsampled image from which the features and the context of `stride` are computed."""
    return max(2, stride // 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderLevelConfig:
    """The feature encoder of one stride.

    Attributes:
        stride: The stride of the output.
        widths: The channels after each halving of the input image. Halvings beyond `stride` are upsampled again and
            added, which widens the receptive field.
        depths: The number of 3x3 convolutions after each halving.
        output_channels: The length of a descriptor.
    """

    stride: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    output_channels: int

    def __post_init__(self) -> None:
        deepest_stride = get_input_stride(self.stride) << len(self.widths)
        if not self.stride <= deepest_stride <= SIZE_MULTIPLE:
            raise InputError(
                f"encoder of stride {self.stride}: widths={self.widths} ends at stride {deepest_stride},"
                f" which must be from {self.stride} to {SIZE_MULTIPLE}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeaturePyramidConfig:
    """The feature pyramid, with one encoder for each stride."""

    encoders: tuple[EncoderLevelConfig, ...]

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> FeaturePyramidConfig:
        encoders = tuple(EncoderLevelConfig(**convert_lists_to_tuples(encoder)) for encoder in values["encoders"])
        return cls(encoders=encoders)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderLevelConfig:
    """The flow updates at one stride. Radii and offsets are in feature-map pixels.

    Attributes:
        stride: The stride of the features and of the flow.
        cost_volume_radius: The radius of the cost volume that the update block reads.
        search_radius: The radius of the cost volume whose peak is a candidate in the first update of a stage.
        neighbor_offsets: The neighbors whose flow vectors are candidates for a pixel.
        affine_fit_count: The number of edge-aware affine fits that are blended with the selected vectors.
        unet_widths: The channels of the U-Net, from its finest scale to its coarsest.
        bottleneck_depth: The number of residual blocks at the coarsest scale of the U-Net, where they cost least.
        scoring_channels: The number of leading feature channels that score a candidate. Each is read at four pixels.
        is_recurrent: Whether an update starts from the hidden state of the preceding update.
        use_pooled_fits: Whether the affine fits are computed at twice the stride, for a third of the cost.
        use_sparse_matching: Whether unmatched pixels are matched among themselves, for one more candidate.
        use_sparse_attention: Whether the vectors of each small or thin object are averaged by attention.
        context_widths: The channels of an additional U-Net in the context encoder. If empty, there is none.
        context_depth: The number of residual blocks at the coarsest scale of that U-Net.
    """

    stride: int
    cost_volume_radius: int
    search_radius: int
    neighbor_offsets: Offsets
    affine_fit_count: int
    unet_widths: tuple[int, ...]
    bottleneck_depth: int
    scoring_channels: int
    is_recurrent: bool = True
    use_pooled_fits: bool = False
    use_sparse_matching: bool = False
    use_sparse_attention: bool = False
    context_widths: tuple[int, ...] = ()
    context_depth: int = 1

    def __post_init__(self) -> None:
        for name, widths in (("unet_widths", self.unet_widths), ("context_widths", self.context_widths)):
            deepest_stride = (self.stride << len(widths)) // 2
            if deepest_stride > SIZE_MULTIPLE:
                raise InputError(
                    f"level of stride {self.stride}: {name}={widths} ends at stride {deepest_stride},"
                    f" which must be at most {SIZE_MULTIPLE}"
                )
        if not 1 <= self.cost_volume_radius <= self.search_radius:
            raise InputError(
                f"level of stride {self.stride}: cost_volume_radius={self.cost_volume_radius}"
                f" must be from 1 to search_radius={self.search_radius}"
            )

    @property
    def width(self) -> int:
        """The channels of the hidden state."""
        return self.unet_widths[0]

    def to_dict(self) -> dict[str, Any]:
        """Converts the config to a dict, which has the keys of the context U-Net only if there is one."""
        values = dataclasses.asdict(self)
        if not self.context_widths:
            del values["context_widths"]
            del values["context_depth"]
        return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class VariationalConfig:
    """The update block that predicts the weights of the variational refinement.

    Attributes:
        width: The channels of the hidden state.
        depth: The number of 3x3 convolutions.
    """

    width: int
    depth: int

    @property
    def stride(self) -> int:
        return VARIATIONAL_STRIDE


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The decoder.

    Attributes:
        levels: The levels from coarse to fine. The first one receives the result of global matching.
        variational: The variational refinement, which follows the last level.
    """

    levels: tuple[DecoderLevelConfig, ...]
    variational: VariationalConfig

    def __post_init__(self) -> None:
        strides = tuple(level.stride for level in self.levels)
        if any(coarse != 2 * fine for coarse, fine in itertools.pairwise((*strides, VARIATIONAL_STRIDE))):
            raise InputError(
                f"the decoder's levels have strides {strides}, but each must halve the stride,"
                f" down to {2 * VARIATIONAL_STRIDE}"
            )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> DecoderConfig:
        levels = tuple(DecoderLevelConfig(**convert_lists_to_tuples(level)) for level in values["levels"])
        return cls(levels=levels, variational=VariationalConfig(**values["variational"]))

    def to_dict(self) -> dict[str, Any]:
        levels = tuple(level.to_dict() for level in self.levels)
        return {"levels": levels, "variational": dataclasses.asdict(self.variational)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """A run of one decoder level at one working resolution.

    Attributes:
        stride: The stride of the level.
        scale: The working resolution, relative to the size of the input.
        updates: `WARP_FEATURES` or `WARP_IMAGE` for each update.
        warm_start_updates: The updates after a valid warm start. With a static camera only the last one runs.
    """

    stride: int
    scale: float
    updates: tuple[bool, ...]
    warm_start_updates: tuple[bool, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """A trade-off between speed and accuracy. All presets use the same weights.

    Attributes:
        stages: The stages, from coarse to fine. They may omit the finest levels.
        variational_scale: The working resolution of the variational refinement, relative to the size of the input.
        variational_update_count: The number of times that the refinement linearizes and solves.
        solver_iteration_count: The number of Jacobi iterations in each solve.
        min_pixels: The area below which no scale reduces an image.
    """

    stages: tuple[Stage, ...]
    variational_scale: float
    variational_update_count: int
    solver_iteration_count: int
    min_pixels: int = 170_000

    @property
    def uses_warm_start(self) -> bool:
        """Whether the flow of a video's pair depends on that of the preceding pair."""
        return any(stage.warm_start_updates for stage in self.stages)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Preset:
        stages = tuple(Stage(**convert_lists_to_tuples(stage)) for stage in values["stages"])
        return dataclasses.replace(cls(**values), stages=stages)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


DEFAULT_FEATURE_PYRAMID_CONFIG = FeaturePyramidConfig(
    encoders=(
        EncoderLevelConfig(stride=4, widths=(32,), depths=(2,), output_channels=32),
        EncoderLevelConfig(stride=8, widths=(32, 64), depths=(0, 1), output_channels=48),
        EncoderLevelConfig(stride=16, widths=(16, 64, 96), depths=(1, 2, 2), output_channels=64),
    )
)

DEFAULT_DECODER_CONFIG = DecoderConfig(
    levels=(
        DecoderLevelConfig(
            stride=16,
            cost_volume_radius=3,
            search_radius=3,
            neighbor_offsets=make_ring_offsets(axial=1, diagonal=2) + make_ring_offsets(axial=4),
            affine_fit_count=2,
            unet_widths=(96, 112),
            bottleneck_depth=2,
            scoring_channels=24,
        ),
        DecoderLevelConfig(
            stride=8,
            cost_volume_radius=2,
            search_radius=4,
            neighbor_offsets=make_ring_offsets(axial=1, diagonal=2) + make_ring_offsets(axial=5),
            affine_fit_count=2,
            unet_widths=(64, 80, 96),
            bottleneck_depth=2,
            scoring_channels=16,
            use_pooled_fits=True,
        ),
        DecoderLevelConfig(
            stride=4,
            cost_volume_radius=2,
            search_radius=3,
            neighbor_offsets=make_ring_offsets(axial=3, diagonal=1),
            affine_fit_count=0,
            unet_widths=(32, 64),
            bottleneck_depth=1,
            scoring_channels=12,
            is_recurrent=False,
            use_sparse_matching=True,
            use_sparse_attention=True,
        ),
    ),
    variational=VariationalConfig(width=16, depth=1),
)

_ONE_UPDATE = (WARP_IMAGE,)
_TWO_UPDATES = (WARP_FEATURES, WARP_IMAGE)
_THREE_UPDATES = (WARP_FEATURES, WARP_IMAGE, WARP_IMAGE)

PRESETS = {
    "realtime": Preset(
        stages=(
            Stage(stride=16, scale=0.75, updates=(WARP_FEATURES,), warm_start_updates=()),
            Stage(stride=8, scale=0.5, updates=(WARP_FEATURES,), warm_start_updates=()),
            Stage(stride=4, scale=0.4, updates=(WARP_FEATURES,), warm_start_updates=()),
        ),
        variational_scale=0.33,
        variational_update_count=1,
        solver_iteration_count=8,
        min_pixels=25_000,
    ),
    "fast": Preset(
        stages=(
            Stage(stride=16, scale=0.75, updates=(WARP_FEATURES, WARP_FEATURES), warm_start_updates=()),
            Stage(stride=8, scale=0.6, updates=(WARP_FEATURES,), warm_start_updates=(WARP_FEATURES,)),
            Stage(stride=4, scale=0.5, updates=_ONE_UPDATE, warm_start_updates=_ONE_UPDATE),
        ),
        variational_scale=0.5,
        variational_update_count=1,
        solver_iteration_count=16,
        min_pixels=80_000,
    ),
    "balanced": Preset(
        stages=(
            Stage(stride=16, scale=1, updates=_THREE_UPDATES, warm_start_updates=()),
            Stage(stride=8, scale=1, updates=_THREE_UPDATES, warm_start_updates=_TWO_UPDATES),
            Stage(stride=4, scale=1, updates=_ONE_UPDATE, warm_start_updates=_ONE_UPDATE),
        ),
        variational_scale=1,
        variational_update_count=1,
        solver_iteration_count=24,
    ),
    "accurate": Preset(
        stages=(
            Stage(stride=16, scale=1, updates=_THREE_UPDATES, warm_start_updates=()),
            Stage(stride=8, scale=1, updates=_TWO_UPDATES, warm_start_updates=()),
            Stage(stride=8, scale=1.5, updates=_THREE_UPDATES, warm_start_updates=_TWO_UPDATES),
            Stage(stride=4, scale=1.5, updates=_ONE_UPDATE, warm_start_updates=_ONE_UPDATE),
        ),
        variational_scale=1.5,
        variational_update_count=2,
        solver_iteration_count=24,
    ),
}
DEFAULT_PRESET = "balanced"

# Stored output directories name their preset, so one that is redefined stays available under another name.
FORMER_PRESETS = {
    "fast_0.4": Preset(
        stages=(
            Stage(stride=16, scale=0.6, updates=_THREE_UPDATES, warm_start_updates=()),
            Stage(stride=8, scale=0.6, updates=_TWO_UPDATES, warm_start_updates=_TWO_UPDATES),
            Stage(stride=4, scale=0.6, updates=_ONE_UPDATE, warm_start_updates=_ONE_UPDATE),
        ),
        variational_scale=0.6,
        variational_update_count=1,
        solver_iteration_count=24,
    )
}
FLOW_MODEL_PRESETS = PRESETS | FORMER_PRESETS


def is_pipelined_preset(name: str) -> bool:
    """Returns whether `name` is one of `PRESETS` without warm starts, whose pairs are estimated concurrently."""
    return name in PRESETS and not PRESETS[name].uses_warm_start


TRAINING_PRESET = Preset(
    stages=(
        Stage(stride=16, scale=1, updates=_THREE_UPDATES, warm_start_updates=()),
        Stage(stride=8, scale=1, updates=_TWO_UPDATES, warm_start_updates=_TWO_UPDATES),
        Stage(stride=4, scale=1, updates=_ONE_UPDATE, warm_start_updates=_ONE_UPDATE),
    ),
    variational_scale=1,
    variational_update_count=1,
    solver_iteration_count=8,
)
