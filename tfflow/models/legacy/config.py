"""The configs and presets of the architecture "pyramid_v1". Importing this module needs no TensorFlow."""

import dataclasses
import itertools
from typing import Any, Self

from tfflow.core.errors import InputError
from tfflow.models.config import SIZE_MULTIPLE, Offsets, convert_lists_to_tuples, make_ring_offsets

ARCHITECTURE = "pyramid_v1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StoredConfig:
    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return cls(**convert_lists_to_tuples(content))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeaturePyramidConfig(_StoredConfig):
    """The encoder, which all strides share."""

    widths: tuple[int, ...]  # of the convolutions at strides 2, 4, 8, 16 and 32
    strides: tuple[int, ...]  # of the output feature maps
    channels: tuple[int, ...]  # of the output feature maps


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderLevelConfig(_StoredConfig):
    """The update block of one stride."""

    name: str  # the prefix of its layer names
    stride: int
    cost_volume_radius: int  # feature-map pixels
    neighbor_offsets: Offsets  # of the pixels whose vectors are candidates, besides the pixel's own
    use_global_matching: bool  # the global match is a candidate too
    feature_names: tuple[str, ...]  # the inputs of the U-Net; `compute_motion_features` defines them
    fit_log_costs: tuple[float, ...]  # for each affine fit, the log of the edge cost at a zero prediction
    unet_widths: tuple[int, ...]  # from the finest scale to the coarsest
    bypass_width: int  # of the 1x1 convolution that bypasses the U-Net
    context_widths: tuple[int, ...]  # of the convolutions that downsample image 1 from stride 2 to `stride`

    def __post_init__(self) -> None:
        context_stride = 2 << len(self.context_widths)
        if context_stride != self.stride or self.stride << len(self.unet_widths) > 2 * SIZE_MULTIPLE:
            raise InputError(
                f"level {self.name}: needs a context width for each halving from stride 2 to {self.stride}, and a U-Net"
                f" that ends by stride {SIZE_MULTIPLE}"
            )

    @property
    def candidate_count(self) -> int:
        return 1 + len(self.neighbor_offsets) + int(self.use_global_matching)

    @property
    def descriptor_strides(self) -> tuple[int, int]:
        return self.stride, self.stride // 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateGains(_StoredConfig):
    """The constants of an update, to which the update block's predictions are added."""

    inverse_temperature: float  # converts differences of cosine similarity to logits
    score: float  # the weight of those logits in the selection of a candidate
    current_flow_bias: float  # added to the logit of the current vector
    peak: float  # the fraction of the offset to the cost volume's peak that is applied
    newton: float  # the fraction of the Gauss-Newton step that is applied
    residual: float  # feature-map pixels per unit of the predicted residual


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(_StoredConfig):
    """The update blocks of all strides."""

    levels: tuple[DecoderLevelConfig, ...]  # from coarse to fine
    gains: UpdateGains

    def __post_init__(self) -> None:
        has_valid_finer_levels = all(
            coarser.stride == 2 * finer.stride and not finer.use_global_matching
            for coarser, finer in itertools.pairwise(self.levels)
        )
        if len(self.levels) < 2 or not self.levels[0].use_global_matching or not has_valid_finer_levels:
            raise InputError("a decoder needs a level with global matching, then others that each halve the stride")

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        levels = tuple(DecoderLevelConfig.from_dict(level) for level in content["levels"])
        return cls(levels=levels, gains=UpdateGains.from_dict(content["gains"]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(_StoredConfig):
    """Global matching at one image scale, and the coarse updates after the one that smooths its matches."""

    scale: float  # relative to the input size
    update_count: int
    merged_update_count: int = 0  # further updates, after merging with the previous stage's estimate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset(_StoredConfig):
    """The scales and iteration counts of a forward pass."""

    stages: tuple[Stage, ...]  # from the smallest scale to the largest
    fine_update_count: int  # of each finer level in the last stage, and again at `detail_scale` if that is larger
    detail_scale: float
    variational_warp_count: int
    solver_iteration_count: int  # per warp
    recover_small_objects: bool = True

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        stages = tuple(Stage.from_dict(stage) for stage in content["stages"])
        fields: dict[str, Any] = content | {"stages": stages}
        return cls(**fields)


# Weight files of format version 1 hold no config and imply these two, which therefore must not change.
_LOCAL_FEATURES = ("correlation", "similarities", "peak", "gauss_newton", "candidates", "position", "logits", "flags")
DEFAULT_FEATURE_PYRAMID_CONFIG = FeaturePyramidConfig(
    widths=(16, 32, 64, 96, 96), strides=(2, 4, 8), channels=(16, 32, 64)
)
DEFAULT_DECODER_CONFIG = DecoderConfig(
    levels=(
        DecoderLevelConfig(
            name="coarse",
            stride=8,
            cost_volume_radius=3,
            neighbor_offsets=make_ring_offsets(axial=1, diagonal=2) + make_ring_offsets(axial=5),
            use_global_matching=True,
            feature_names=(*_LOCAL_FEATURES, "search"),
            fit_log_costs=(-0.5, -2.0),
            unet_widths=(64, 80, 96),
            bypass_width=24,
            context_widths=(16, 32),
        ),
        DecoderLevelConfig(
            name="fine",
            stride=4,
            cost_volume_radius=2,
            neighbor_offsets=make_ring_offsets(axial=3, diagonal=1),
            use_global_matching=False,
            feature_names=_LOCAL_FEATURES,
            fit_log_costs=(),
            unet_widths=(40, 56),
            bypass_width=24,
            context_widths=(16,),
        ),
    ),
    gains=UpdateGains(inverse_temperature=10.0, score=0.5, current_flow_bias=2.0, peak=0.3, newton=0.5, residual=0.25),
)

_FASTEST_PRESET = Preset(
    stages=(Stage(scale=0.58, update_count=1),),
    fine_update_count=1,
    detail_scale=0.58,
    variational_warp_count=0,
    solver_iteration_count=0,
)
PRESETS = {
    "realtime": _FASTEST_PRESET,
    "fast": _FASTEST_PRESET,
    "fast_0.4": _FASTEST_PRESET,
    "balanced": Preset(
        stages=(Stage(scale=0.4, update_count=2), Stage(scale=1, update_count=1, merged_update_count=2)),
        fine_update_count=1,
        detail_scale=1,
        variational_warp_count=1,
        solver_iteration_count=20,
    ),
    "accurate": Preset(
        stages=(
            Stage(scale=0.45, update_count=10),
            Stage(scale=0.75, update_count=2, merged_update_count=3),
            Stage(scale=1.2, update_count=1, merged_update_count=2),
        ),
        fine_update_count=3,
        detail_scale=1.2,
        variational_warp_count=2,
        solver_iteration_count=20,
    ),
}
TRAINING_PRESET = Preset(
    stages=(Stage(scale=1, update_count=2),),
    fine_update_count=1,
    detail_scale=1,
    variational_warp_count=0,
    solver_iteration_count=0,
    recover_small_objects=False,
)
