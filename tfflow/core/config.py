"""Frozen configs whose fields carry their help text and valid range. This module does not import TensorFlow."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

from tfflow.core.errors import InputError


def define_field[T](
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[str] = (),
    flag: str | None = None,
) -> T:
    """Defines a field of a `Config`.

    Args:
        default: The default value. Its type is the type of the command-line flag.
        help: One line of help text.
        minimum: The inclusive lower bound. It requires `maximum`.
        maximum: The inclusive upper bound. It requires `minimum`.
        choices: The valid values. The collection is not copied, so values that are registered later are valid too.
        flag: The name on the command line, in error messages and in stored JSON, if it is not the field's name.

    Returns:
        A dataclass field whose metadata holds the arguments other than `default`.
    """
    if (minimum is None) != (maximum is None):
        raise ValueError(f"expected both bounds or neither, got minimum={minimum} and maximum={maximum}")
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "choices": choices, "flag": flag}
    return dataclasses.field(default=default, metadata=metadata)


def get_flag_name(field: dataclasses.Field[Any]) -> str:
    """Returns the name of `field` on the command line, in error messages and in stored JSON."""
    return field.metadata["flag"] or field.name


def _validate_field(field: dataclasses.Field[Any], value: Any) -> None:
    choices = field.metadata["choices"]
    if choices and value not in choices:
        raise InputError(f"--{get_flag_name(field)}={value}: choose one of {', '.join(choices)}")
    minimum = field.metadata["minimum"]
    maximum = field.metadata["maximum"]
    if minimum is not None and not minimum <= value <= maximum:
        raise InputError(f"--{get_flag_name(field)}={value}: must be from {minimum:,} to {maximum:,}")


@dataclasses.dataclass(frozen=True)
class Config:
    """Base class of dataclasses whose fields come from `define_field`. Construction validates each field."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _validate_field(field, getattr(self, field.name))

    def to_flags(self) -> dict[str, Any]:
        """Returns the field values by flag name."""
        return {get_flag_name(field): getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_flags(cls, flag_values: Mapping[str, Any]) -> Self:
        """Builds a config from values by flag name. A missing flag gets its default, and an unknown one is rejected."""
        field_names = {get_flag_name(field): field.name for field in dataclasses.fields(cls)}
        for flag_name, value in flag_values.items():
            if flag_name not in field_names:
                raise InputError(f"--{flag_name}={value}: unknown option")
        return cls(**{field_names[flag_name]: value for flag_name, value in flag_values.items()})
