"""Initializes a larger network from a trained one, so that both compute the same function."""

import re
from typing import Any

import keras
import numpy as np

from tfflow.core.errors import InputError
from tfflow.models.weight_files import get_named_variables

_GROWABLE_KEYS = {"widths", "unet_widths", "bottleneck_depth", "context_widths", "context_depth", "width", "depth"}
_CONTEXT_KEYS = {"context_widths", "context_depth"}  # a level without a context U-Net has neither
# Names of variables. A transposed kernel has its input channels last, and a residual output is added to a trained path.
_TRANSPOSED_LAYER = re.compile(r"_(up\d+|state_upsampler)/")
_RESIDUAL_OUTPUT_LAYER = re.compile(r"_(projection|unet_output|conv\d+)/")


def _check_config_growth(old: Any, new: Any, path: str, *, may_grow: bool = False) -> None:
    """Raises InputError unless `new` differs from `old` only by larger values of `_GROWABLE_KEYS`."""
    if isinstance(old, dict):
        for key in (old.keys() | new.keys()) - (_CONTEXT_KEYS - old.keys()):
            _check_config_growth(old.get(key), new.get(key), f"{path}.{key}", may_grow=key in _GROWABLE_KEYS)
    elif isinstance(old, tuple) and len(old) == len(new or ()):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            is_stem = path.endswith(".widths") and index == 0  # the gains of its filters depend on their number
            _check_config_growth(old_item, new_item, f"{path}[{index}]", may_grow=may_grow and not is_stem)
    elif old != new and not (may_grow and isinstance(new, int) and new > old):
        raise InputError(
            f"--spec: {path} cannot change from {old} to {new} without changing the flow of --init; omit --init to"
            " train from scratch"
        )


def grow_network(trained_network: keras.Model, new_network: keras.Model, *, component: str) -> None:
    """Copies the weights of `trained_network` into the leading slices of those of the untrained `new_network`.

    New units keep their random inputs, so that they can learn, and start with zero weights toward trained units.

    Raises:
        InputError: If the configs differ in a way that would change the result. The message names `component`.
    """
    _check_config_growth(trained_network.get_architecture_config(), new_network.get_architecture_config(), component)
    trained_variables = get_named_variables(trained_network)
    for name, variable in get_named_variables(new_network).items():
        values = variable.numpy()
        if name in trained_variables:
            trained_values = trained_variables[name].numpy()
            trained_slices = [slice(length) for length in trained_values.shape]
            if values.ndim > 1:
                input_axis = 3 if _TRANSPOSED_LAYER.search(name) else 2
                values[*trained_slices[:input_axis], :, *trained_slices[input_axis + 1 :]] = 0
            values[*trained_slices] = trained_values
        elif _RESIDUAL_OUTPUT_LAYER.search(name):
            values = np.zeros_like(values)
        variable.assign(values)
