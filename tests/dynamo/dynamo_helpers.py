import dataclasses
import os
import subprocess
import sys
import textwrap

import torch
from torch import nn

import tripguard


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
        self.gain = 2

    def forward(self, x):
        return self.second(self.act(self.first(x))) * self.gain


def sample(rows=2):
    return torch.linspace(-1, 2, rows * 4).reshape(rows, 4)


def warm(function, *arguments, **keywords):
    """Call until the witnesses are armed and the call path has settled."""
    for _ in range(6):
        result = function(*arguments, **keywords)
    return result


class Since:
    """The growth of each counter in `stats()` since this was made."""

    def __init__(self):
        self._start = self._read()

    @staticmethod
    def _read():
        engine = tripguard._core.counters()
        return {
            **dataclasses.asdict(tripguard.stats()),
            **{name: count for name, count in engine.items() if type(count) is int},
        }

    def __getattr__(self, name):
        start, now = self._start[name], self._read()[name]
        if isinstance(now, dict):
            return {
                key: count - start.get(key, 0) for key, count in now.items() if count != start.get(key, 0)
            }
        return now - start


def run_python(source, **environment):
    """Run a program that must succeed, and return all that it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
