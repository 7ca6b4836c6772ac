import dataclasses
import json

import pytest

from tfflow.models.legacy import config as legacy_config
from tfflow.models.pyramid import config as pyramid_config
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.run import build_trainer
from tfflow.training.spec import parse_spec

JOINT_CONFIG = TrainConfig(stage="joint")
ENCODER = {"stride": 4, "widths": [8], "depths": [0], "output_channels": 8}
PYRAMID_SPEC = {"encoders": [ENCODER | {"stride": stride, "widths": [8, 8], "depths": [0, 0]} for stride in (4, 8, 16)]}
DECODER_SPEC = pyramid_config.DEFAULT_DECODER_CONFIG.to_dict() | {"variational": {"width": 4, "depth": 0}}


def modify_encoder(**changes):
    return {"encoders": [ENCODER | changes]}


def modify_level(**changes):
    return DECODER_SPEC | {"levels": [DECODER_SPEC["levels"][-1] | changes]}


@pytest.mark.parametrize(
    ("spec", "flags", "expected_text"),
    [
        *((spec, "--stage=joint", "JSON object") for spec in (None, [], [PYRAMID_SPEC], 3, "pyramid", {}, {"a": 1})),
        ({"feature_pyramid": {}}, "--stage=joint", "feature_pyramid lacks the key 'encoders'"),
        ({"decoder": None}, "--stage=joint", "decoder must be an object"),
        ({"feature_pyramid": PYRAMID_SPEC, "decodr": {}}, "--stage=joint", "unknown key 'decodr'"),
        ({"feature_pyramid": PYRAMID_SPEC, "preset": {}}, "--stage=joint", "modified preset"),
        ({"feature_pyramid": PYRAMID_SPEC, "architecture": "raft"}, "", "architecture must be one of pyramid"),
        ({"feature_pyramid": PYRAMID_SPEC, "architecture": []}, "", "architecture must be one of pyramid"),
        (PYRAMID_SPEC | DECODER_SPEC, "--stage=joint", "unknown key 'levels'"),
        ({"encoders": []}, "", "encoders must not be empty"),
        ({"encoders": [ENCODER] * 2}, "", "must be distinct"),
        (modify_encoder(stride=3), "", "stride must be one of"),
        (modify_encoder(output_channels=0), "", "output_channels must be from 1"),
        (modify_encoder(output_channels=True), "", "output_channels must be of type int"),
        (modify_encoder(depths=[-1]), "", "depths[0] must be from 0"),
        (modify_encoder(depths=[0, 0]), "", "builds no network"),
        (modify_encoder(widths=8), "", "widths must be an array"),
        (modify_level(is_recurrent="no"), "--stage=joint", "is_recurrent must be of type bool"),
        (modify_level(neighbor_offsets=[[1]]), "--stage=joint", "neighbor_offsets[0] must have 2 items"),
        (modify_level(), "--stage=joint", "the preset has strides"),
        (modify_encoder(), "--stage=joint", "but the feature pyramid has strides"),
        (DECODER_SPEC, "", "decoder, which --stage=descriptors does not train"),
        (PYRAMID_SPEC, "--stage=refiner --init=shipped", "feature_pyramid, which --stage=refiner does not train"),
        (PYRAMID_SPEC, "--init=shipped", "flow of --init"),
        (DECODER_SPEC, "--stage=joint --init=shipped", "flow of --init"),
        (PYRAMID_SPEC, "--network=patchbatch51", "fixed architecture"),
    ],
)
def test_train_rejects_invalid_or_ineffective_spec(
    records_directory, tmp_path, run_cli_expecting_error, spec, flags, expected_text
):
    spec_path = tmp_path / "spec.json"
    spec_path.write_text(json.dumps(spec))
    arguments = ("train", f"--data={records_directory}", f"--workdir={tmp_path / 'run'}", f"--spec={spec_path}")
    assert expected_text in run_cli_expecting_error(*arguments, *flags.split())
    assert not (tmp_path / "run").exists()


def test_train_rejects_empty_spec_path(tmp_path, run_cli_expecting_error):
    message = run_cli_expecting_error("train", "--data=records", f"--workdir={tmp_path}", "--spec=")
    assert "--spec=: expected a file" in message


@pytest.mark.parametrize(
    ("content", "descriptor_size", "variational_width"),
    [
        (PYRAMID_SPEC, 24, 16),
        (DECODER_SPEC, 144, 4),
        ({"feature_pyramid": PYRAMID_SPEC, "decoder": DECODER_SPEC}, 24, 4),
    ],
)
def test_joint_stage_builds_each_network_in_the_spec(content, descriptor_size, variational_width):
    spec = parse_spec(content, JOINT_CONFIG, has_init=False)
    _, networks = build_trainer(JOINT_CONFIG, start_replicas("off"), spec=spec)
    assert networks[DESCRIPTORS_FILE].descriptor_size == descriptor_size
    assert networks[DECODER_FILE].config.variational.width == variational_width


@pytest.mark.parametrize("config_module", [pyramid_config, legacy_config])
def test_parse_spec_returns_stored_form_of_model_config(config_module):
    expected_configs = {
        "feature_pyramid": config_module.DEFAULT_FEATURE_PYRAMID_CONFIG.to_dict(),
        "decoder": config_module.DEFAULT_DECODER_CONFIG.to_dict(),
    }
    model_config = expected_configs | {
        "name": "tfflow",
        "trainable": True,
        "architecture": config_module.ARCHITECTURE,
        "preset": dataclasses.asdict(config_module.PRESETS["fast"]),
    }
    spec = parse_spec(json.loads(json.dumps(model_config)), JOINT_CONFIG, has_init=False)
    assert spec.architecture == config_module.ARCHITECTURE
    assert spec.configs == expected_configs


def test_parse_spec_accepts_keys_of_release_0_4_0():
    content = {"describers": [{"stride": 4, "widths": [8], "depths": [0], "channels": 8}]}
    expected = parse_spec({"encoders": [ENCODER]}, JOINT_CONFIG, has_init=False)
    assert parse_spec(content, JOINT_CONFIG, has_init=False) == expected
