"""Threads that miss together, and pins among guards."""

import concurrent.futures
import gc
import threading
import time
import weakref

import pytest

import tripguard
from tripguard import Cache, Guards, specialize
from tripguard._library import builds

LONG = 60


def together(function, arguments):
    start = threading.Barrier(len(arguments))

    def call(argument):
        start.wait(LONG)
        return function(argument)

    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        return [pool.submit(call, it) for it in arguments]


@pytest.mark.parametrize("guards_first", [True, False])
@pytest.mark.parametrize("lengths", [[3] * 8, [1, 2] * 4])
def test_threads_that_miss_together_share_a_build(guards_first, lengths):
    built = []

    @specialize
    def size(guards, items):
        if guards_first:
            guards.length("items")
        time.sleep(0.1)
        guards.length("items")
        built.append(length := len(items))
        return lambda _: length

    assert [it.result() for it in together(size, [[0] * it for it in lengths])] == lengths
    assert sorted(built) == sorted(set(lengths))


def test_builds_for_different_guards_run_side_by_side(monkeypatch):
    monkeypatch.setattr(builds, "IDLE_PATIENCE_SECONDS", 2 * LONG)
    meeting = threading.Barrier(3)

    @specialize
    def double(guards, n):
        guards.value("n")
        meeting.wait(LONG)
        return lambda _: 2 * n

    assert [it.result() for it in together(double, [1, 2, 3])] == [2, 4, 6]


def test_a_build_that_fails_fails_only_its_own_call():
    tries = []

    @specialize
    def flaky(guards, n):
        tries.append(n)
        time.sleep(0.05)
        if len(tries) == 1:
            raise OSError("the compiler crashed")
        return abs

    done = together(flaky, [-1] * 8)
    assert [type(it.exception()) for it in done if it.exception()] == [OSError]
    assert len(tries) == 2


def test_builders_that_call_each_other_do_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(builds, "IDLE_PATIENCE_SECONDS", 2 * LONG)
    meeting = threading.Barrier(2)

    def make():
        def builder(guards, other):
            if other:
                meeting.wait(LONG)
                other(None)
            guards.identity("other")
            return lambda _: "done"

        return specialize(builder)

    first, second = make(), make()
    done = together(lambda pair: pair[0](pair[1]), [(first, second), (second, first)])
    assert [it.result() for it in done] == ["done", "done"]


def test_a_builder_may_wait_for_a_thread_that_needs_a_build(monkeypatch):
    monkeypatch.setattr(builds, "IDLE_PATIENCE_SECONDS", 0.05)

    @specialize
    def total(guards, n):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            rest = pool.submit(total, n - 1).result(LONG) if n else 0
        guards.value("n")
        return lambda _: n + rest

    assert total(2) == 3


class Model:
    def __init__(self):
        self.sizes, self.steps = [1, 2], 0

    def run(self):
        return sum(self.sizes)


def test_guards_take_a_pin():
    model = Model()
    guards = Guards({"x": 1}).value("x").pin(tripguard.pin(model))
    gc.collect()
    assert guards.holds({"x": 1}) and not guards.holds({"x": 2})
    model.steps = 1
    assert not guards.holds({"x": 1})
    assert [str(it) for it in guards.changes({"x": 1})] == ["steps: 0 -> 1"]
    model.steps = 0
    assert guards.holds({"x": 1})


def test_guards_pin_what_is_at_a_source():
    @specialize
    def run(guards, model):
        guards.pin("model", ignore=["steps"])
        result = model.run()
        return lambda _: result

    model, other = Model(), Model()
    run(model)
    model.steps = 5
    assert (run(model), len(run.cache)) == (3, 1)
    assert [it.path for it in run.why_miss(other)[0]] == ["L['model']"]
    model.sizes[1] = 10
    assert [str(it) for it in run.why_miss(model)[0]] == ["L['model'].sizes[1]: 2 -> 10"]
    assert (run(model), run(other), len(run.cache)) == (11, 3, 3)


def test_a_pinned_source_may_be_a_tuple_or_a_method():
    model = Model()
    guards = Guards({"pair": (model, 1), "run": model.run}).pin("pair").pin("run")
    assert guards.holds({"pair": (model, 1), "run": model.run})
    for pair in [(model, 1, 2), (model,), [model, 1], (model, 2)]:
        scope = {"pair": pair, "run": model.run}
        assert not guards.holds(scope)
        assert guards.changes(scope)[0].path.startswith("L['pair']")
    assert not guards.holds({"pair": (model, 1), "run": Model().run})


@pytest.mark.parametrize("by_source", [True, False])
def test_an_entry_goes_with_the_object_that_it_pins(by_source):
    model, cache = Model(), Cache()
    cache.add(Guards({"models": [model]}).pin("models" if by_source else tripguard.pin(model)), "graph")
    assert cache.get({"models": [model]}) == "graph"
    model = weakref.ref(model)
    gc.collect()
    assert (model(), len(cache)) == (None, 0)


def test_a_pin_that_cannot_serve_is_refused():
    pinned = tripguard.pin(model := Model())
    with pytest.raises(TypeError, match="ignore is for a source"):
        Guards({}).pin(pinned, ignore=["steps"])
    with pytest.raises(TypeError, match="Source"):
        Guards({}).pin(model)
    model.steps = 1
    with pytest.raises(ValueError, match="no longer holds: steps: 0 -> 1"):
        Guards({}).pin(pinned)
