import dataclasses

import pytest

from tfflow.core.config import Config, define_field
from tfflow.core.errors import InputError

_LOSSES = {"hinge": None}


@dataclasses.dataclass(frozen=True)
class _ExampleConfig(Config):
    crop_height: int = define_field(64, "The crop height.", minimum=32, maximum=1024, flag="view_height")
    loss: str = define_field("hinge", "The loss.", choices=_LOSSES)


def test_config_round_trips_through_flag_names():
    config = _ExampleConfig(crop_height=96)
    assert config.to_flags() == {"view_height": 96, "loss": "hinge"}
    assert _ExampleConfig.from_flags({"view_height": 96}) == config


@pytest.mark.parametrize(
    ("flag_values", "expected_message"),
    [
        ({"view_height": 8}, "--view_height=8: must be from 32 to 1,024"),
        ({"loss": "other"}, "--loss=other: choose one of hinge"),
        ({"crop_height": 96}, "--crop_height=96: unknown option"),
    ],
)
def test_config_rejects_invalid_flag(flag_values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        _ExampleConfig.from_flags(flag_values)


def test_config_accepts_choice_registered_after_definition(monkeypatch):
    monkeypatch.setitem(_LOSSES, "custom", None)
    assert _ExampleConfig(loss="custom").loss == "custom"
