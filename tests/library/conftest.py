import pytest

from tripguard import _core


@pytest.fixture(autouse=True)
def verified():
    """Each verdict is compared with that of the plain evaluator."""
    _core.set_verify(True)
    yield
    _core.set_verify(False)
