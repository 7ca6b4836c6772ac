import dataclasses
import json

import numpy as np
import pytest

from tests.samples import make_shifted_pair
from tfflow.core.errors import InputError
from tfflow.models import registry
from tfflow.models.pyramid.config import (
    DEFAULT_DECODER_CONFIG,
    DEFAULT_FEATURE_PYRAMID_CONFIG,
    PRESETS,
    WARP_FEATURES,
    DecoderConfig,
    EncoderLevelConfig,
    FeaturePyramidConfig,
    Stage,
)
from tfflow.models.pyramid.decoder import FlowDecoder
from tfflow.models.pyramid.feature_encoder import FeaturePyramid
from tfflow.models.pyramid.model import PyramidFlowModel
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE
from tfflow.runtime.execution import ExecutionMode

COARSEST_LEVEL = DEFAULT_DECODER_CONFIG.levels[0]


@pytest.fixture(scope="module")
def stride_32_decoder():
    level = dataclasses.replace(
        COARSEST_LEVEL, stride=32, cost_volume_radius=1, search_radius=2, unet_widths=(8,), affine_fit_count=1
    )
    config = dataclasses.replace(DEFAULT_DECODER_CONFIG, levels=(level, *DEFAULT_DECODER_CONFIG.levels))
    return FlowDecoder(config, seed=1)


@pytest.fixture(scope="module")
def stride_32_pyramid():
    encoder = EncoderLevelConfig(stride=32, widths=(8, 8), depths=(0, 1), output_channels=24)
    return FeaturePyramid(FeaturePyramidConfig(encoders=(*DEFAULT_FEATURE_PYRAMID_CONFIG.encoders, encoder)), seed=1)


@pytest.fixture(scope="module")
def stride_32_preset():
    stage = Stage(stride=32, scale=1, updates=(WARP_FEATURES,), warm_start_updates=())
    return dataclasses.replace(PRESETS["fast"], stages=(stage, *PRESETS["fast"].stages))


def test_custom_config_round_trips_through_weight_files(
    stride_32_pyramid, stride_32_decoder, stride_32_preset, tmp_path
):
    registry.save_network(tmp_path / DESCRIPTORS_FILE, stride_32_pyramid)
    registry.save_network(tmp_path / DECODER_FILE, stride_32_decoder)
    loaded_pyramid = registry.load_feature_pyramid(tmp_path)
    loaded_decoder = registry.load_decoder(tmp_path)
    assert loaded_pyramid.config == stride_32_pyramid.config
    assert loaded_decoder.config == stride_32_decoder.config

    images = [np.float32(image[None]) for image in make_shifted_pair()]
    original = PyramidFlowModel(stride_32_pyramid, stride_32_decoder, stride_32_preset, ExecutionMode.EAGER)
    loaded = PyramidFlowModel(loaded_pyramid, loaded_decoder, stride_32_preset, ExecutionMode.EAGER)
    expected = original(images)["flow"]
    assert np.abs(expected).mean() > 1
    np.testing.assert_array_equal(loaded(images)["flow"], expected)


def test_model_rejects_a_pyramid_without_the_decoder_strides(eager_model, stride_32_decoder, stride_32_preset):
    with pytest.raises(InputError, match="stride 32"):
        PyramidFlowModel(eager_model.feature_pyramid, stride_32_decoder, stride_32_preset)


def test_model_rejects_a_preset_with_other_strides(stride_32_pyramid, stride_32_decoder):
    with pytest.raises(InputError, match=r"the preset has strides \(16, 8, 4\)"):
        PyramidFlowModel(stride_32_pyramid, stride_32_decoder, PRESETS["fast"])


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (COARSEST_LEVEL, {"unet_widths": (8, 8, 8)}, r"unet_widths=\(8, 8, 8\) ends at stride 64"),
        (COARSEST_LEVEL, {"context_widths": (8, 8, 8)}, r"context_widths=\(8, 8, 8\) ends at stride 64"),
        (COARSEST_LEVEL, {"cost_volume_radius": 0}, "cost_volume_radius=0 must be from 1"),
        (COARSEST_LEVEL, {"cost_volume_radius": 4}, "to search_radius=3"),
        (DEFAULT_FEATURE_PYRAMID_CONFIG.encoders[-1], {"widths": (8,)}, "ends at stride 8"),
        (DEFAULT_FEATURE_PYRAMID_CONFIG.encoders[-1], {"widths": (8,) * 4}, "ends at stride 64"),
        (DEFAULT_DECODER_CONFIG, {"levels": (COARSEST_LEVEL,)}, r"strides \(16,\)"),
    ],
)
def test_config_rejects_invalid_values(config, changes, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(config, **changes)


def test_decoder_config_stores_the_context_unet_only_if_it_is_enabled():
    level = dataclasses.replace(COARSEST_LEVEL, context_widths=(8, 12), context_depth=2)
    config = dataclasses.replace(DEFAULT_DECODER_CONFIG, levels=(level, *DEFAULT_DECODER_CONFIG.levels[1:]))
    stored = json.loads(json.dumps(config.to_dict()))
    assert ["context_widths" in stored_level for stored_level in stored["levels"]] == [True, False, False]
    assert DecoderConfig.from_dict(stored) == config
