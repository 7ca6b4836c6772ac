from unittest import mock

import pytest

from tfflow.training.losses import LOSSES
from tfflow.training.strategies import STRATEGIES


@pytest.fixture(scope="module", autouse=True)
def restore_registries():
    """Removes the losses and strategies that a test module has registered."""
    with mock.patch.dict(LOSSES), mock.patch.dict(STRATEGIES):
        yield
