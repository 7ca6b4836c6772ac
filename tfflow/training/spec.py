"""Parses the value of `--spec`, and checks it against `--stage` and `--init`."""

import dataclasses
import json
import typing
from typing import Any, NamedTuple

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.models import registry
from tfflow.training.config import TrainConfig

FEATURE_PYRAMID = "feature_pyramid"
DECODER = "decoder"
_COMPONENTS = (FEATURE_PYRAMID, DECODER)
_TRAINED_COMPONENTS = {"descriptors": {FEATURE_PYRAMID}, "refiner": {DECODER}, "joint": {FEATURE_PYRAMID, DECODER}}
_MODEL_KEYS = {"name", "trainable", "architecture", "preset"}  # the other keys of `model.get_config()`
_MAX_INTEGER = 4096
_MIN_INTEGERS = {  # by field name; 1 for the others
    "depth": 0,
    "depths": 0,
    "bottleneck_depth": 0,
    "context_depth": 0,
    "affine_fit_count": 0,
    "neighbor_offsets": -_MAX_INTEGER,
}
_OPTIONALLY_EMPTY_FIELDS = {"fit_log_costs", "context_widths"}
_STRIDES = (2, 4, 8, 16, 32)


class NetworkSpec(NamedTuple):
    """A validated `--spec`."""

    architecture: str  # a key of `registry.ARCHITECTURES`
    configs: dict[str, dict[str, Any]]  # by component, in the form that a weight file stores


def _parse_object(content: Any, config_class: Any, path: str) -> Any:
    if not isinstance(content, dict):
        raise InputError(f"{path} must be an object, got {json.dumps(content)}")
    annotations = typing.get_type_hints(config_class)
    unknown_keys = content.keys() - annotations.keys()
    if unknown_keys:
        raise InputError(f"{path} has the unknown key {min(unknown_keys)!r}; expected {', '.join(annotations)}")
    for field in dataclasses.fields(config_class):
        if field.name not in content and field.default is dataclasses.MISSING:
            raise InputError(f"{path} lacks the key {field.name!r}")
    values = {key: _parse_value(value, annotations[key], f"{path}.{key}", key) for key, value in content.items()}
    return config_class(**values)


def _parse_array(content: Any, item_types: tuple[Any, ...], path: str, field_name: str) -> tuple[Any, ...]:
    if not isinstance(content, list | tuple):
        raise InputError(f"{path} must be an array, got {json.dumps(content)}")
    if not content and field_name not in _OPTIONALLY_EMPTY_FIELDS:
        raise InputError(f"{path} must not be empty")
    has_fixed_length = item_types[-1] is not ...
    if has_fixed_length and len(content) != len(item_types):
        raise InputError(f"{path} must have {len(item_types)} items, got {len(content)}")
    return tuple(
        _parse_value(item, item_types[0], f"{path}[{index}]", field_name) for index, item in enumerate(content)
    )


def _parse_value(content: Any, annotation: Any, path: str, field_name: str) -> Any:
    """Converts JSON `content` to the type `annotation`. Errors name its `path` in the file."""
    if isinstance(annotation, typing.TypeAliasType):
        annotation = annotation.__value__
    if dataclasses.is_dataclass(annotation):
        return _parse_object(content, annotation, path)
    if typing.get_origin(annotation) is tuple:
        return _parse_array(content, typing.get_args(annotation), path, field_name)
    valid_types = (int, float) if annotation is float else (annotation,)
    if type(content) not in valid_types:
        raise InputError(f"{path} must be of type {annotation.__name__}, got {json.dumps(content)}")
    minimum = _MIN_INTEGERS.get(field_name, 1)
    if annotation is int and not minimum <= content <= _MAX_INTEGER:
        raise InputError(f"{path} must be from {minimum} to {_MAX_INTEGER}, got {content}")
    if field_name in ("stride", "strides") and content not in _STRIDES:
        raise InputError(f"{path} must be one of {_STRIDES}, got {content}")
    return content


def _to_model_config(content: Any, default_architecture: registry.Architecture) -> dict[str, Any]:
    """Converts the config of a single network to an object with that config under its component's name."""
    if isinstance(content, dict):
        if content.keys() & set(_COMPONENTS):
            return content
        for component, config_class in default_architecture.config_classes.items():
            if any(field.name in content for field in dataclasses.fields(config_class)):
                return {component: content}
    raise InputError(f"expected a JSON object with the key 'encoders', 'levels', {FEATURE_PYRAMID!r} or {DECODER!r}")


def _check_preset_is_unmodified(preset: Any) -> None:
    known_presets: list[Any] = []
    for architecture in registry.ARCHITECTURES.values():
        known_presets += map(dataclasses.asdict, architecture.presets.values())
    # The round trips through JSON turn tuples into lists.
    if json.loads(json.dumps(preset)) not in json.loads(json.dumps(known_presets)):
        raise InputError("has a modified preset, which training does not use; remove the key 'preset'")


def _check_strides_are_distinct(pyramid_config: dict[str, Any]) -> None:
    strides = pyramid_config.get("strides") or [encoder["stride"] for encoder in pyramid_config["encoders"]]
    if len(set(strides)) < len(strides):
        raise InputError(f"the strides of {FEATURE_PYRAMID} must be distinct, got {list(strides)}")


def _parse_model_config(model_config: dict[str, Any], default_architecture: registry.Architecture) -> NetworkSpec:
    unknown_keys = model_config.keys() - set(_COMPONENTS) - _MODEL_KEYS
    if unknown_keys:
        raise InputError(f"has the unknown key {min(unknown_keys)!r}; expected {', '.join(_COMPONENTS)}")
    if "preset" in model_config:
        _check_preset_is_unmodified(model_config["preset"])
    architecture_name = model_config.get("architecture", default_architecture.name)
    valid_names = [name for name, architecture in registry.ARCHITECTURES.items() if architecture.config_classes]
    if architecture_name not in valid_names:
        raise InputError(f"architecture must be one of {', '.join(valid_names)}, got {json.dumps(architecture_name)}")
    configs = {}
    for component, config_class in registry.ARCHITECTURES[architecture_name].config_classes.items():
        if component in model_config:
            configs[component] = _parse_object(model_config[component], config_class, component).to_dict()
    if FEATURE_PYRAMID in configs:
        _check_strides_are_distinct(configs[FEATURE_PYRAMID])
    return NetworkSpec(architecture_name, configs)


def parse_spec(content: Any, config: TrainConfig, *, has_init: bool) -> NetworkSpec:
    """Validates the value of `--spec` and fills in its defaults.

    Args:
        content: The decoded JSON: the config of one network, or an object like a flow model's `get_config()`.
        config: The run's options, which select the networks that are trained.
        has_init: Whether `--init` is given.

    Returns:
        The architecture's name, and the config of each network that `content` describes.

    Raises:
        InputError: If `content` is malformed, or any part of it would have no effect.
    """
    default_architecture = registry.NETWORKS[config.network]
    if not default_architecture.config_classes:
        raise InputError(f"--spec: --network={config.network} has a fixed architecture")
    try:
        model_config = _to_model_config(migrations.migrate_spec(content), default_architecture)
        spec = _parse_model_config(model_config, default_architecture)
    except InputError as error:
        raise InputError(f"--spec: {error}") from None
    untrained_components = spec.configs.keys() - _TRAINED_COMPONENTS[config.stage]
    if untrained_components:
        raise InputError(
            f"--spec: describes a {min(untrained_components)}, which --stage={config.stage} does not train"
        )
    if has_init and config.stage != "refiner" and spec.architecture != default_architecture.name:
        raise InputError(f"--spec: a {spec.architecture} network cannot grow from --init; omit one of the two")
    return spec
