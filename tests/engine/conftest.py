import pytest

from tripguard import _core


@pytest.fixture(autouse=True)
def default_switches():
    yield
    _core.set_stress(False)
    _core.set_portable(False)
    _core.set_verify(False)
