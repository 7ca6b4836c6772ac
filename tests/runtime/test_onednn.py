import types

import pytest

from tfflow.runtime import onednn

_VARIABLE_NAME = "TF_ENABLE_ONEDNN_OPTS"


@pytest.mark.parametrize(
    ("initial_environment", "has_avx2", "imported_modules", "expected_value"),
    [
        pytest.param({}, True, [], "1", id="default"),
        pytest.param({_VARIABLE_NAME: "0"}, True, [], "0", id="disabled_by_user"),
        pytest.param({}, False, [], None, id="no_avx2"),
        pytest.param({}, True, ["tensorflow"], None, id="after_import"),
    ],
)
def test_enable_onednn_sets_only_an_effective_default(
    monkeypatch, initial_environment, has_avx2, imported_modules, expected_value
):
    environment = dict(initial_environment)
    monkeypatch.setattr(onednn, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setattr(onednn, "sys", types.SimpleNamespace(modules=imported_modules))
    monkeypatch.setattr(onednn, "has_avx2", lambda: has_avx2)
    onednn.enable_onednn()
    assert environment.get(_VARIABLE_NAME) == expected_value
