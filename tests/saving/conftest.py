import gc
import sys
import textwrap
import types

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters

import tripguard
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.saving import context, events

PRELUDE = (
    "import collections, dataclasses, enum, functools, os, torch; from torch import nn; F = nn.functional\n"
)


class Job:
    """A program that can be started again, with every object made anew, as in a new process."""

    def __init__(self, folder):
        self.folder = folder
        self.said = []
        self._earlier = []  # so that no new object gets the address of an old one

    def start(self, source, file="program.py", **settings):
        torch._dynamo.reset()
        tripguard.enable(**{"cache": self.folder, **settings})
        context.used.__init__()
        self._earlier.append(sys.modules.get("program"))
        self.module = sys.modules["program"] = types.ModuleType("program")
        exec(compile(PRELUDE + textwrap.dedent(source), file, "exec"), vars(self.module))
        self.said.clear()
        self._stats, self._graphs = tripguard.stats(), counters["stats"]["unique_graphs"]
        return self.module

    def run(self, source, backend="aot_eager", options=(), **settings):
        """Start it, and have `run(target)` give the same compiled as it does eagerly."""
        module = self.start(source, **settings)
        run = getattr(module, "run", lambda it: it(torch.linspace(-1, 1, 4)))
        compiled = torch.compile(module.target, backend=backend, **dict(options))
        for _ in range(4):
            torch.manual_seed(0)
            result = run(compiled)
            torch.manual_seed(0)
            torch.testing.assert_close(result, run(module.target))
        return self

    @property
    def traced(self):
        return counters["stats"]["unique_graphs"] - self._graphs

    def __getattr__(self, name):
        """A counter of `stats()`, since the start."""
        return getattr(tripguard.stats(), name) - getattr(self._stats, name)

    def files(self):
        return sorted(self.folder.rglob("*.tripguard"))


@pytest.fixture
def job(stock, tmp_path):
    if survey.release() < 14:
        pytest.skip("the cache on disk needs PyTorch 2.14")
    made = Job(tmp_path / "cache")
    events.listeners.append(listener := lambda _, it: made.said.extend(it.reasons))
    yield made
    events.listeners.remove(listener)
    sys.modules.pop("program", None)
    gc.collect()
