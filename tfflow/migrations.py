"""Everything that tfflow knows about the keys and names in files of earlier releases.

Each function converts decoded content to the current format, so no other module mentions an old name. The literals
here describe files that exist, and must not follow later changes of names or defaults.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfflow.core.errors import InputError

# Configs and presets. A table maps an old key to its new key, or to that and the table of the nested object(s).

type _KeyTable = Mapping[str, str | tuple[str, _KeyTable]]

_PYRAMID = "pyramid"
_PYRAMID_V1 = "pyramid_v1"
_COMPONENT_KEYS = {"pyramid": "feature_pyramid", "refiner": "decoder"}
_LEVEL_KEYS = {
    "radius": "cost_volume_radius",
    "reach": "search_radius",
    "neighbours": "neighbor_offsets",
    "fits": "affine_fit_count",
    "widths": "unet_widths",
    "depth": "bottleneck_depth",
    "scored_channels": "scoring_channels",
    "recurrent": "is_recurrent",
    "pooled_fits": "use_pooled_fits",
    "rematches": "use_sparse_matching",
    "consensus": "use_sparse_attention",
}
_V1_LEVEL_KEYS = {
    "radius": "cost_volume_radius",
    "neighbours": "neighbor_offsets",
    "searched": "use_global_matching",
    "features": "feature_names",
    "widths": "unet_widths",
    "direct_width": "bypass_width",
}
_CONFIG_KEYS: dict[str, dict[str, _KeyTable]] = {
    _PYRAMID: {
        "feature_pyramid": {"describers": ("encoders", {"channels": "output_channels"})},
        "decoder": {"levels": ("levels", _LEVEL_KEYS), "polish": "variational"},
        "preset": {
            "steps": ("stages", {"factor": "scale", "redescribe": "updates", "steady": "warm_start_updates"}),
            "polish_factor": "variational_scale",
            "polishes": "variational_update_count",
            "sweeps": "solver_iteration_count",
        },
    },
    _PYRAMID_V1: {
        "feature_pyramid": {},
        "decoder": {
            "levels": ("levels", _V1_LEVEL_KEYS),
            "gains": ("gains", {"sharpness": "inverse_temperature", "inertia": "current_flow_bias"}),
        },
        "preset": {
            "scales": (
                "stages",
                {"factor": "scale", "updates": "update_count", "merged_updates": "merged_update_count"},
            ),
            "fine_updates": "fine_update_count",
            "detail_factor": "detail_scale",
            "warps": "variational_warp_count",
            "sweeps": "solver_iteration_count",
            "small_objects": "recover_small_objects",
        },
    },
}
_REMOVED_KEYS = {"compile_from"}  # of a preset
_PRESET_DEFAULTS = {"min_pixels": 170_000}  # of the architecture "pyramid"

# The top-level keys that identify a config that names neither its architecture nor its component.
_IDENTIFYING_KEYS = {
    (_PYRAMID, "feature_pyramid"): {"describers"},
    (_PYRAMID, "decoder"): {"polish"},
    (_PYRAMID_V1, "feature_pyramid"): {"widths", "strides", "channels"},
    (_PYRAMID_V1, "decoder"): {"gains"},
}


def _rename_keys(content: Any, table: _KeyTable) -> Any:
    """Renames the keys of a JSON object, or of each object in an array. Other values are returned unchanged."""
    if isinstance(content, list | tuple):
        return [_rename_keys(item, table) for item in content]
    if not isinstance(content, dict):
        return content
    renamed = {}
    for key, value in content.items():
        entry = table.get(key, key)
        new_key, nested_table = (entry, {}) if isinstance(entry, str) else entry
        if new_key != key and new_key in content:
            raise InputError(f"has both the key {new_key!r} and its former name {key!r}")
        renamed[new_key] = _rename_keys(value, nested_table) if nested_table else value
    return renamed


def _identify_config(config: Any) -> tuple[str, str] | None:
    """Returns the architecture and the component of a network config of 0.4.0, or None for any other value."""
    if isinstance(config, dict):
        for identity, keys in _IDENTIFYING_KEYS.items():
            if keys & config.keys():
                return identity
    return None


def migrate_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Converts a flow model's `get_config()`, or a part of it, to the current keys.

    Returns:
        The config with "architecture" added if its old keys identify one. Malformed values are left for the caller's
        validation.

    Raises:
        InputError: If its networks have different architectures.
    """
    if "architecture" in config:
        return config
    migrated: dict[str, Any] = _rename_keys(config, _COMPONENT_KEYS)
    identities = [_identify_config(migrated.get(component)) for component in _COMPONENT_KEYS.values()]
    architectures = {identity[0] for identity in identities if identity}
    if len(architectures) > 1:
        raise InputError(f"mixes networks of the architectures {' and '.join(sorted(architectures))}")
    if architectures:
        migrated["architecture"] = architectures.pop()
    if isinstance(migrated.get("preset"), dict):
        migrated["preset"] = {key: value for key, value in migrated["preset"].items() if key not in _REMOVED_KEYS}
    for key, table in _CONFIG_KEYS[migrated.get("architecture", _PYRAMID)].items():
        if key in migrated:
            migrated[key] = _rename_keys(migrated[key], table)
    if migrated.get("architecture", _PYRAMID) == _PYRAMID and isinstance(migrated.get("preset"), dict):
        migrated["preset"] = _PRESET_DEFAULTS | migrated["preset"]
    return migrated


def migrate_spec(spec: Any) -> Any:
    """Converts the decoded JSON of `--spec` like `migrate_model_config`. It may also be the config of one network."""
    if not isinstance(spec, dict):
        return spec
    identity = _identify_config(spec)
    has_component_key = bool(spec.keys() & {*_COMPONENT_KEYS, *_COMPONENT_KEYS.values()})
    if identity and not has_component_key:
        _, component = identity
        return migrate_model_config({component: spec})
    return migrate_model_config(spec)


# Layer names, which only the architecture "pyramid" has changed. The first pattern that matches a whole name applies.

_LAYER_NAMES = (
    (r"d(\d+)", r"encoder\1_projection"),
    (r"d(\d+)_s(\d+)", r"encoder\1_down\2"),
    (r"d(\d+)_s(\d+)_(\d+)", r"encoder\1_down\2_conv\3"),
    (r"d(\d+)_up(\d+)", r"encoder\1_up\2"),
    (r"d(\d+)_up(\d+)_0", r"encoder\1_up\2_conv"),
    (r"s(\d+)_context(\d+)", r"update\1_context_down\2"),
    (r"s(\d+)_likeness", r"update\1_color_affinity_encoder"),
    (r"s(\d+)_in", r"update\1_motion_encoder"),
    (r"s(\d+)_out", r"update\1_head"),
    (r"s(\d+)_again", r"update\1_recurrent_projection"),
    (r"s(\d+)_inherit", r"update\1_state_upsampler"),
    (r"s2_a(\d+)", r"update2_conv\1"),
    (r"s(\d+)_context_unet_out", r"update\1_context_unet_output"),
    (r"s(\d+)(?:(_context)_unet)?_(stem|down|up)(\d+)", r"update\1\2_unet_\3\4"),
    (r"s(\d+)(?:(_context)_unet)?_a(\d+\w*)", r"update\1\2_unet_encoder\3"),
    (r"s(\d+)(?:(_context)_unet)?_bottom(\d+\w*)", r"update\1\2_unet_bottleneck\3"),
    (r"s(\d+)(?:(_context)_unet)?_b(\d+\w*)", r"update\1\2_unet_decoder\3"),
)


def migrate_variable_name(name: str, *, architecture: str) -> str:
    """Converts a "layer/variable" name of 0.4.0 or earlier. Other names, such as "optimizer/3", are unchanged."""
    if architecture == _PYRAMID:
        layer_name, _, variable_name = name.partition("/")
        for pattern, replacement in _LAYER_NAMES:
            match = re.fullmatch(pattern, layer_name)
            if match:
                return f"{match.expand(replacement)}/{variable_name}"
    return name


# Weight files and checkpoints (.npz).

OLD_METADATA_KEY = "spec"  # the array with the JSON metadata in format version 2; version 1 has none
_LAST_IMPLICIT_VERSION = 2  # the last format version that does not name its architecture


def _infer_architecture(variable_names: list[str]) -> str:
    """Identifies the architecture of a file without a config: a checkpoint, or any file of format version 1."""
    for name in variable_names:
        match = re.match(r"(patchbatch\d+)_conv", name)
        if match:
            return match[1]
        if re.match(r"s2a/|.*_direct/", name):
            return _PYRAMID_V1
    return _PYRAMID


def migrate_weight_file[Array](
    arrays: dict[str, Array], metadata: dict[str, Any], *, format_version: int
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Converts the content of a weight file or a checkpoint.

    Returns:
        The arrays by their current names, and metadata with the keys "architecture", "config" and "decoder_revision".
    """
    if format_version > _LAST_IMPLICIT_VERSION:
        return arrays, metadata
    config = metadata.get("spec", {})
    identity = _identify_config(config)
    if identity:
        architecture, component = identity
        config = _rename_keys(config, _CONFIG_KEYS[architecture][component])
    elif metadata.get("network", "pyramid") in _COMPONENT_KEYS:
        architecture = _infer_architecture(list(arrays))
    else:
        architecture = metadata["network"]
    renamed_arrays = {migrate_variable_name(name, architecture=architecture): array for name, array in arrays.items()}
    return renamed_arrays, {"architecture": architecture, "config": config, "decoder_revision": 0}


# .keras files of 0.4.0. Keras addressed each layer by class names and positions, and noted its name in an attribute.

_KERAS_CLASS_NAMES = ("tfflow>FlowModel", "tfflow>FlowModelV1")
OLD_KERAS_GROUPS = {"feature_pyramid": "layers/pyramid", "decoder": "layers/refiner"}  # below the model's HDF5 group
_KERAS_VARIABLE_NAMES = {"0": "kernel", "1": "bias"}


def migrate_keras_variable_name(layer_name: str, dataset_name: str, *, architecture: str) -> str:
    """Returns the current "layer/variable" name of an HDF5 dataset in the group of the layer `layer_name`."""
    return migrate_variable_name(f"{layer_name}/{_KERAS_VARIABLE_NAMES[dataset_name]}", architecture=architecture)


def find_keras_model_configs(content: Any) -> Iterator[dict[str, Any]]:
    """Yields the migrated config of each flow model in a decoded config.json, the only place where 0.4.0 stored it."""
    if isinstance(content, dict) and content.get("registered_name") in _KERAS_CLASS_NAMES:
        yield migrate_model_config(content["config"])
    elif isinstance(content, dict | list):
        for child in content.values() if isinstance(content, dict) else content:
            yield from find_keras_model_configs(child)


# The output directory of a frame sequence.

_SEQUENCE_DEFAULTS = {
    "gap": 1,
    "step": 1,
    "start": 0,
    "stop": 2**31 - 1,
    "short_side": 65_535,
    "format": "flo",
    "bound": 20.0,
}


def migrate_sequence_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Adds the options that an earlier release lacked to a decoded .tfflow.json, and renames a redefined preset."""
    is_from_0_4 = "gap" in metadata and "preset_revision" not in metadata  # 0.3.0's weights keep their presets.
    if is_from_0_4 and metadata.get("preset") == "fast":
        metadata = metadata | {"preset": "fast_0.4"}
    return _SEQUENCE_DEFAULTS | metadata


def migrate_denseflow_name(name: str, *, gap: int) -> str:
    """Adds the frame `gap` to a denseflow file name of 0.4.0 or earlier. Any other name is returned unchanged."""
    match = re.fullmatch(r"flow_([xy])_([0-9]{5,})\.jpg", name)
    if not match or gap == 1:
        return name
    return f"flow_{match[1]}_p{gap}_{int(match[2]):05d}.jpg"


# Texts whose hashes are stored. They were the `repr` of classes that have since been renamed.


def format_manifest_key(seed: int, shards: Iterable[tuple[str, str, int, int, int]]) -> str:
    """Formats the text whose hash identifies a records directory in run.json.

    Args:
        seed: The manifest's seed.
        shards: The file name, split, pair count, triplet count and byte count of each shard.
    """
    shard_texts = [
        f"Shard(file={name!r}, split={split!r}, pairs={pair_count}, triplets={triplet_count}, size={byte_count})"
        for name, split, pair_count, triplet_count, byte_count in shards
    ]
    return f"({seed}, [{', '.join(shard_texts)}])"


def format_scoring_key(
    input_files: list[tuple[str, str, int]],
    *,
    sample_count: int,
    candidate_count: int,
    mixed_precision: bool,
    fingerprint: str,
) -> str:
    """Formats the text whose hash identifies the inputs, options and weights behind an ablation's scores.json."""
    count_config = f"CountSettings(samples={sample_count}, candidates={candidate_count})"
    return f"({input_files!a}, {count_config}, {mixed_precision}, {fingerprint!a})"
