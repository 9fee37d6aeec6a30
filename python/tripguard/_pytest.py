"""The pytest plug-in. Without its option it does nothing, and imports nothing."""

from collections.abc import Generator
from typing import Any

import pytest

import tripguard
from tripguard import _switch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tripguard").addoption(
        "--no-recompiles",
        action="store_true",
        help="enable Tripguard, and fail each test in which torch.compile compiles a function again",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "allow_recompiles: exempt this test from --no-recompiles")
    if config.getoption("--no-recompiles"):
        try:
            tripguard.enable()
        except ImportError as error:
            raise pytest.UsageError(f"--no-recompiles: {error}") from None
        config.add_cleanup(tripguard.disable)
        config.pluginmanager.register(_NoRecompiles())


class _NoRecompiles:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Fixtures stay outside the ban, so that they can warm up."""
        if item.get_closest_marker("allow_recompiles"):
            return (yield)
        if not _switch.is_wanted():  # an earlier test has disabled it
            tripguard.enable()
        with tripguard.no_recompiles():
            return (yield)
