import pytest

from tfflow.models import registry
from tfflow.runtime.execution import ExecutionMode


@pytest.fixture(scope="package")
def eager_model():
    """The pretrained model with the balanced preset, which runs without tracing."""
    return registry.load_flow_model(None, preset="balanced", mode=ExecutionMode.EAGER)
