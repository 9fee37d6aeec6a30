import pytest

import tripguard


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="needs --slow"))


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
