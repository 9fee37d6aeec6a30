import pytest

import tripguard


@pytest.fixture
def stock():
    """PyTorch with empty caches, before and after the test."""
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    yield
    tripguard.disable()
    torch._dynamo.reset()


@pytest.fixture
def enabled(stock):
    """Tripguard in charge, with each check verified."""
    tripguard.enable(verify=True)
