import time

import pytest

import tripguard
from tripguard import _core


@pytest.fixture
def observe(stock):
    """Adds an observer for the length of a test, and enables Tripguard."""
    from tripguard._collectors import observers

    def add(observer):
        observers.add(observer)
        tripguard.enable()
        return observer

    yield add
    observers.observers.clear()
    _core.set_profile(False)


@pytest.fixture
def profiler(observe):
    from tripguard._collectors.profiling import Profiler

    return observe(Profiler(time.time(), lambda: None))


@pytest.fixture
def auditor(observe):
    from tripguard._collectors.auditing import Auditor

    return observe(Auditor(lambda: None))
