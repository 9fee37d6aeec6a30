"""Very deep and very wide trees, and a process with no dict watcher to spare."""

import concurrent.futures
import sys

import pytest

from tripguard._core import Node, Relation, Step
from tripguard._engine import guards, steps

from .support import Box, Counting, Plain, Subject, run_python, step_of


def chain(kind, depth):
    """The first link, the last, and guards on each."""
    subject, first = Subject(), kind()
    last, place = first, subject.x
    for _ in range(depth):
        last.value = kind()
        last, place = last.value, place.at(steps.Attribute("value"))
        place.require(None, guards.Type(id(kind)))
    last.value = 1
    place.at(steps.Attribute("value")).require(None, guards.Equals(1))
    return subject, first, last


@pytest.mark.parametrize("kind", [Box, Plain])
@pytest.mark.parametrize("depth", [1000, 1998])
def test_a_deep_source_works_on_a_thread(kind, depth):
    def run():
        subject, first, last = chain(kind, depth)
        subject.arm(first)
        last.value = 2
        assert not subject.check(first)
        last.value = 1
        subject.arm(first)
        first.value = None  # frees all that the witness points into
        assert not subject.check(first)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def test_a_deep_source_of_live_steps_works():
    subject, box = Subject(), Box(1)
    place = subject.x
    for _ in range(1000):
        place = place.at(steps.Apply(lambda it: it))
    place.at(steps.Attribute("value")).require(None, guards.Equals(1))
    assert all(subject.check(box) for _ in range(4))
    box.value = 2
    assert not subject.check(box)


def test_a_source_past_the_limit_is_refused():
    subject, _, _ = chain(Box, 1999)
    with pytest.raises(OverflowError, match="2000 steps deep"):
        subject.builder.build()


def test_a_tree_past_the_limit_is_refused():
    node = Node([], [], False)
    with pytest.raises(OverflowError, match="16777216"):
        for _ in range(24):
            node = Node([], [(Step("item", index), node) for index in range(2)], False)


@pytest.mark.parametrize(("container", "step"), [(list, "list_item"), (dict, "dict_item")])
def test_100_000_guards(container, step):
    size = 25_000
    keys = range(size) if container is list else [f"key{index}" for index in range(size)]
    items = [Box(index) for index in range(size)]
    subject, box = Subject(), Box(items if container is list else dict(zip(keys, items, strict=True)))
    places = [subject.value.at(step_of(step, key)) for key in keys]
    for index, place in enumerate(places):
        place.require(None, guards.Type(id(Box)))
        place.require(None, guards.LacksAttribute("absent"))
        place.at(steps.Attribute("value")).require(None, guards.Equals(index))
        place.require(None, guards.IsNot(id(None)))
    subject.builder.relate(None, places, lambda positions: Relation.apart(positions, range(size), False))
    counted = Counting()
    subject.arm(box)
    assert counted.armings == 1
    items[-1].value = 0
    assert not subject.check(box)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there are no dict watchers")
def test_witnesses_work_when_no_watcher_id_is_left():
    result = run_python(
        """
import contextlib, ctypes
callback = ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: 0)
with contextlib.suppress(RuntimeError):
    while True:
        ctypes.pythonapi.PyDict_AddWatcher(callback)
from engine.trials import Trial, _core, run_steps
assert not _core.can_watch_dicts()
run_steps(Trial, 3000)
counters = _core.counters()
assert counters["scans"] > 1000 and counters["invalidations"]["dict"] and not counters["watched_dicts"]
"""
    )
    assert result.returncode == 0, result.stderr
