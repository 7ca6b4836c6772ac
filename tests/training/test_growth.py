import copy

import numpy as np
import pytest

import tfflow
from tests import samples
from tfflow.models import registry
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE, PRETRAINED_DIRECTORY
from tfflow.runtime.execution import ExecutionMode
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.growth import grow_network
from tfflow.training.run import build_trainer
from tfflow.training.spec import parse_spec


@pytest.fixture(scope="module")
def pretrained_model():
    return registry.load_flow_model(None, preset="fast", mode=ExecutionMode.EAGER)


def test_grown_model_has_more_weights_and_the_same_flow(pretrained_model):
    content = pretrained_model.get_config()
    coarsest_level, middle_level, _ = content["decoder"]["levels"]
    coarsest_level["unet_widths"] = [width + 8 for width in coarsest_level["unet_widths"]]
    middle_level["bottleneck_depth"] += 1
    middle_level["context_widths"] = [width + 8 for width in middle_level.get("context_widths", (8, 8))]
    content["decoder"]["variational"]["width"] += 4
    content["decoder"]["variational"]["depth"] += 1
    for encoder in content["feature_pyramid"]["encoders"]:
        stem_width, *widths = encoder["widths"]
        encoder["widths"] = [stem_width] + [width + 8 for width in widths]
    config = TrainConfig(stage="joint")
    spec = parse_spec(content, config, has_init=True)
    _, networks = build_trainer(config, start_replicas("off"), source=PRETRAINED_DIRECTORY, spec=spec)
    model = registry.assemble_flow_model(
        networks[DESCRIPTORS_FILE], networks[DECODER_FILE], preset="fast", mode=ExecutionMode.EAGER
    )
    assert model.feature_pyramid.count_params() > pretrained_model.feature_pyramid.count_params()
    assert model.decoder.count_params() > pretrained_model.decoder.count_params()
    images = [image[None] for image in samples.make_shifted_pair(64, 96)]
    np.testing.assert_allclose(model(images)["flow"], pretrained_model(images)["flow"], atol=1e-3)


@pytest.mark.parametrize(
    ("key", "value"),
    [("widths", (64, 8)), ("widths", (8, 4)), ("depths", (1, 1)), ("output_channels", 32)],
)
def test_grow_network_rejects_change_that_alters_the_features(key, value):
    config = {"encoders": [{"stride": 8, "widths": (8, 8), "depths": (0, 1), "output_channels": 16}]}
    new_config = copy.deepcopy(config)
    new_config["encoders"][0][key] = value
    networks = [registry.build_descriptor_network("pyramid", content, seed=None) for content in (config, new_config)]
    with pytest.raises(tfflow.InputError, match=rf"feature_pyramid\.encoders\[0\]\.{key}.* cannot change"):
        grow_network(*networks, component="feature_pyramid")
