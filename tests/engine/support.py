"""Small trees over one local, `x`, whose every check is compared with the plain evaluator."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import TreeBuilder
from tripguard._engine.kinds import GuardKind, StepKind

# How many mutations each property test makes in the long mode. Without it they are quick.
LONG_STEPS = int(os.environ.get("TRIPGUARD_LONG", "0"))
SEED = int(os.environ.get("TRIPGUARD_SEED", "0"))

_odd_numbers = itertools.count(101, 2)
_PADDING = [_core.Guard("is_not", address) for address in range(1, 19, 2)]


class Box:
    """Holds a value in a polled word, so the witness knows no more than its address."""

    __slots__ = ("__weakref__", "other", "value")

    def __init__(self, value=None, other=None):
        self.value = value
        self.other = other


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def pad(place, unique=True):
    """Make a place heavy enough to be a site. A `unique` one shares no history with other trees."""
    place.guards.update(dict.fromkeys(_PADDING))
    if unique:
        place.require(None, guards.IsNot(next(_odd_numbers)))  # no object has an odd address
    return place


def widen(place):
    """Make a site of a dict, list, tuple or tensor, which needs many parts to be one."""
    for number in range(9):
        place.at(steps.Constant(number))
    return pad(place)


def step_of(kind, *arguments):
    return StepKind.table[kind](*arguments)


def guard_of(kind, *arguments):
    return GuardKind.table[kind](*arguments)


class Counting:
    """How far the engine's counters have moved since this was made."""

    def __init__(self):
        self._start = _core.counters()

    def __getattr__(self, name):
        now, start = _core.counters()[name], self._start[name]
        if isinstance(now, dict):
            return {key: now[key] - start[key] for key in now if now[key] != start[key]}
        return now - start


class Subject:
    """Add guards below `x` or `value`, then check."""

    def __init__(self):
        self.builder = TreeBuilder()
        self.x = pad(self.builder.root.at(steps.Local("x", 0)))
        self.outputs = []
        self._entry = None

    @property
    def value(self):
        return self.x.at(steps.Attribute("value"))

    @property
    def entry(self):
        if self._entry is None:
            self._entry = _core.Entry(self.builder.build(self.outputs).tree)
        return self._entry

    def check(self, x, **others):
        scope = {"x": x, **others}
        verdict = self.entry.check(scope)
        assert verdict == (not self.entry.tree.failures(scope, False))
        return verdict

    def arm(self, x, **others):
        for _ in range(2):
            assert self.check(x, **others)
        counted = Counting()
        assert self.check(x, **others)
        assert (counted.fast_checks, counted.armings) == (1, 0)
        assert counted.scans > 0
        return self

    def python_calls(self, x):
        """The Python functions that a passing check runs."""
        calls, entry, scope = [], self.entry, {"x": x}
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        try:
            passed = entry.check(scope)
        finally:
            sys.setprofile(None)
        assert passed
        return calls


_misses = [None] * 2000  # made in advance, or it could take the address itself


def reborn(address, make):
    """A new object at the address of one that was just freed."""
    try:
        for index in range(len(_misses)):
            _misses[index] = made = make()
            if id(made) == address:
                return made
        pytest.skip("this allocator does not hand an address out again")
    finally:
        _misses[:] = [None] * len(_misses)


def run_python(source):
    """Run code in a process of its own, which can import this package as `engine`."""
    paths = [str(Path(__file__).parents[1]), str(Path(_core.__file__).parents[1])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def assert_noticed_when_blind(cause, module, trial_class):
    """A blind witness may read freed memory, so this runs apart, and a crash counts as being noticed."""
    result = run_python(
        f"from engine.{module} import {trial_class}\n"
        "from engine.trials import _core, run_steps\n"
        f"_core.set_blind([{cause!r}])\n"
        "print('started', flush=True)\n"
        f"run_steps({trial_class}, 20_000)"
    )
    assert result.stdout.startswith("started"), result.stderr
    crashed = result.returncode == -signal.SIGSEGV or "AddressSanitizer" in result.stderr
    assert crashed or "Disagreement: the witness" in result.stderr, result.stderr
