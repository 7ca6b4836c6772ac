"""Validation of the losses and strategies that users register. Importing this module does not import TensorFlow."""

import re
from collections.abc import Collection
from typing import Any

from tfflow.core.errors import InputError
from tfflow.core.lazy import tf

# A name appears in case-insensitive flags, comma-separated lists and directory names.
_NAME_PATTERN = re.compile(r"[a-z0-9_]+")


def check_registration(name: str, *functions: object, builtin_names: Collection[str]) -> None:
    """Raises InputError unless `name` is a valid name other than `builtin_names` and all `functions` are callable."""
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise InputError(f"name={name!r}: must consist of lowercase ASCII letters, digits and underscores")
    if name in builtin_names:
        raise InputError(f"name={name!r}: is built in and cannot be replaced; choose another name")
    for function in functions:
        if not callable(function):
            raise InputError(f"name={name!r}: expected a function, got {function!r}")


def check_result(result: Any, *, origin: str, dtype: tf.DType, shapes: list[list[int | None]]) -> None:
    """Raises InputError unless the `result` of a registered function is a tensor of `dtype` and one of the `shapes`."""
    is_tensor = isinstance(result, tf.Tensor)
    if is_tensor and result.dtype == dtype and any(map(result.shape.is_compatible_with, shapes)):
        return
    actual = f"{result.dtype.name} {list(result.shape)}" if is_tensor else type(result).__name__
    raise InputError(f"{origin} must return a {dtype.name} tensor {' or '.join(map(str, shapes))}, got {actual}")
