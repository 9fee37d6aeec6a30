import gc
import random
import sys

import pytest

import tripguard
from tripguard import _stats, _warnings
from tripguard._dynamo.hooks import patches
from tripguard._reports import callbacks, history


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--shuffle")) is not None:
        random.Random(seed).shuffle(items)
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True)
def fresh_state():
    """No test meets what an earlier one has left in Tripguard, or its garbage."""
    gc.collect()
    gc.freeze()  # what is left cannot die during the test, and later collections need not look at it
    vars(_stats.tally).update(vars(_stats.Tally()))
    _warnings._given.clear()
    patches.failed_features.clear()
    history.clear()
    callbacks._handles.clear()
    if waivers := sys.modules.get("tripguard._dynamo.strict.waivers"):
        waivers._in_force.clear()


@pytest.fixture
def stock():
    """PyTorch with empty caches, before and after the test."""
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    yield
    tripguard.disable()
    torch._dynamo.reset()
    # PyTorch saves and restores this global around each call, so calls that overlap can leave it set.
    torch._dynamo.eval_frame._in_optimized_module = False


@pytest.fixture
def enabled(stock):
    """Tripguard in charge, with each check verified."""
    tripguard.enable(verify=True)
