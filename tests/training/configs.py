"""Small architectures that are quick to trace."""

import dataclasses

from tfflow.models import registry
from tfflow.models.pyramid.config import (
    DEFAULT_DECODER_CONFIG,
    DEFAULT_PRESET,
    TRAINING_PRESET,
    WARP_FEATURES,
    EncoderLevelConfig,
    FeaturePyramidConfig,
    Stage,
)

SMALL_PYRAMID = FeaturePyramidConfig(
    encoders=(
        EncoderLevelConfig(stride=8, widths=(8, 8), depths=(0, 1), output_channels=16),
        EncoderLevelConfig(stride=16, widths=(8, 8), depths=(0, 0), output_channels=16),
    )
).to_dict()
SMALL_DECODER = dataclasses.replace(DEFAULT_DECODER_CONFIG, levels=DEFAULT_DECODER_CONFIG.levels[-1:]).to_dict()


def use_single_update_presets(monkeypatch):
    """Makes training and validation run one update, at the only stride of `SMALL_DECODER`."""
    stage = Stage(stride=4, scale=1, updates=(WARP_FEATURES,), warm_start_updates=())
    preset = dataclasses.replace(TRAINING_PRESET, stages=(stage,), solver_iteration_count=1)
    architecture = dataclasses.replace(
        registry.ARCHITECTURES["pyramid"], training_preset=preset, presets={DEFAULT_PRESET: preset}
    )
    monkeypatch.setitem(registry.ARCHITECTURES, "pyramid", architecture)
