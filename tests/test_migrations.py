import pytest

from tfflow import migrations
from tfflow.core.errors import InputError

OLD_PYRAMID = {"describers": [{"stride": 4, "widths": [8], "depths": [1], "channels": 16}]}
NEW_PYRAMID = {"encoders": [{"stride": 4, "widths": [8], "depths": [1], "output_channels": 16}]}
OLD_DECODER = {"levels": [{"stride": 4, "reach": 3, "depth": 2}], "polish": {"width": 8, "depth": 1}}
NEW_DECODER = {
    "levels": [{"stride": 4, "search_radius": 3, "bottleneck_depth": 2}],
    "variational": {"width": 8, "depth": 1},
}
V1_PYRAMID = {"widths": [8] * 5, "strides": [4, 8], "channels": [8, 8]}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (OLD_PYRAMID, {"architecture": "pyramid", "feature_pyramid": NEW_PYRAMID}),
        (OLD_DECODER, {"architecture": "pyramid", "decoder": NEW_DECODER}),
        (V1_PYRAMID, {"architecture": "pyramid_v1", "feature_pyramid": V1_PYRAMID}),
        (
            {"pyramid": OLD_PYRAMID, "refiner": OLD_DECODER, "preset": {"sweeps": 4, "compile_from": 200}},
            {
                "architecture": "pyramid",
                "feature_pyramid": NEW_PYRAMID,
                "decoder": NEW_DECODER,
                "preset": {"solver_iteration_count": 4, "min_pixels": 170_000},
            },
        ),
    ],
)
def test_migrate_spec_renames_old_keys(spec, expected):
    assert migrations.migrate_spec(spec) == expected


@pytest.mark.parametrize("spec", [None, [1], {}, NEW_PYRAMID, {"decoder": NEW_DECODER}, {"decoder": None}])
def test_migrate_spec_keeps_current_and_malformed_values(spec):
    assert migrations.migrate_spec(spec) == spec


def test_migrate_spec_rejects_old_and_new_name_of_one_key():
    with pytest.raises(InputError, match="'encoders' and its former name 'describers'"):
        migrations.migrate_spec(OLD_PYRAMID | NEW_PYRAMID)


def test_migrate_spec_rejects_mixed_architectures():
    with pytest.raises(InputError, match="pyramid and pyramid_v1"):
        migrations.migrate_spec({"pyramid": V1_PYRAMID, "refiner": OLD_DECODER})


@pytest.mark.parametrize(
    ("names", "architecture", "expected_names"),
    [
        (["d4/bias", "s2_a0/bias"], "pyramid", ["encoder4_projection/bias", "update2_conv0/bias"]),
        (["s32_a0_projection/bias", "spci/R"], "pyramid", ["update32_unet_encoder0_projection/bias", "spci/R"]),
        (["s8_context_unet_b1/bias"], "pyramid", ["update8_context_unet_decoder1/bias"]),
        (["d4/bias", "s2a/bias"], "pyramid_v1", ["d4/bias", "s2a/bias"]),
        (["s8_in/bias", "s8_direct/bias"], "pyramid_v1", ["s8_in/bias", "s8_direct/bias"]),
        (["patchbatch71_conv1/kernel"], "patchbatch71", ["patchbatch71_conv1/kernel"]),
    ],
)
def test_migrate_weight_file_infers_architecture_of_checkpoint(names, architecture, expected_names):
    arrays, metadata = migrations.migrate_weight_file(dict.fromkeys(names), {}, format_version=2)
    assert metadata["architecture"] == architecture
    assert list(arrays) == expected_names
