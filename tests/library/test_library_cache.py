"""The cache, and the decorator on it."""

import concurrent.futures
import gc
import inspect
import sys
import weakref

import pytest

from tripguard import Cache, Difference, Guards, Source, _core, specialize


class Thing:
    pass


def by_value(x):
    return Guards({"x": x}).value("x")


def test_the_entry_unused_for_longest_is_dropped():
    cache = Cache(limit=2)
    for x in (1, 2):
        assert cache.add(by_value(x), -x) == -x
    assert cache.get({"x": 1}) == -1
    cache.add(by_value(3), None)
    assert [cache.get({"x": x}, "miss") for x in (1, 2, 3)] == [-1, "miss", None]
    assert len(cache) == cache.limit == 2
    assert cache.why_miss({"x": 7}) == [[Difference("L['x']", 3, 7)], [Difference("L['x']", 1, 7)]]
    cache.clear()
    assert (len(cache), cache.get({"x": 1}), cache.why_miss({})) == (0, None, [])


def test_an_entry_keeps_no_example_alive_and_goes_with_its_object():
    cache, thing, other, value = Cache(), Thing(), Thing(), Thing()
    cache.add(Guards({"x": thing, "y": other}).identity("x").type("y"), value)
    references = [weakref.ref(it) for it in (thing, other, value)]
    del other, value
    assert cache.get({"x": thing, "y": Thing()}) is references[2]()
    del thing
    assert len(cache) == 0
    assert [it() for it in references] == [None] * 3


def test_a_cache_in_a_cycle_is_collected():
    def build():
        class Key:
            def method(self):
                return cache

        cache = Cache()
        scope = {"x": {Key: 1}, "y": [cache], "z": Key()}
        guards = Guards(scope, {"cache": cache}).type(Source.global_("cache")).value(Source.local("x")[Key])
        cache.add(guards.identity("y").type("z").predicate(lambda: cache is not None), [cache])
        assert all(cache.get(scope) for _ in range(4))

        @specialize
        def function(guards, x):
            guards.predicate(lambda: function is not None)
            return lambda x: function

        function(1)
        return weakref.ref(cache), weakref.ref(function)

    gc.collect()
    before = _core.counters()["alive"]
    references = build()
    gc.collect()
    assert [it() for it in references] == [None, None]
    assert _core.counters()["alive"] == before


def test_one_specialisation_for_each_set_of_guards():
    built = []

    @specialize(limit=2)
    def power(guards, x, exponent=2):
        """Raises x."""
        guards.type("x").value("exponent")
        built.append(exponent)
        return lambda x, _, fixed=exponent: x**fixed

    assert [power(2), power(3), power(x=4, exponent=2), power(2, 3), power(5)] == [4, 9, 16, 8, 25]
    assert built == [2, 3]
    assert power.why_miss(2, exponent=4) == [[Difference("L['exponent']", it, 4)] for it in (2, 3)]
    assert (power(2, 4), power(2, 3), built, len(power.cache)) == (16, 8, [2, 3, 4, 3], 2)
    assert (power.__name__, power.__doc__) == ("power", "Raises x.")
    assert str(inspect.signature(power)) == "(x, exponent=2)"
    with pytest.raises(TypeError, match=r"power\(\): missing a required argument: 'x'"):
        power()


def test_a_hit_and_a_miss_pass_the_same_arguments():
    @specialize
    def echo(guards, a, /, b=2, *rest, c=3, **more):
        guards.value("a").value("b").value("rest").value("c").value("more")
        return lambda *arguments, **keywords: (arguments, keywords)

    for _ in range(3):
        assert echo(1) == ((1, 2), {"c": 3})
        assert echo(1, 5, 6, c=7, a=8) == ((1, 5, 6), {"c": 7, "a": 8})
        assert echo(1, b=4) == ((1, 4), {"c": 3})
    assert len(echo.cache) == 3


def test_a_hit_runs_no_python():
    torch = pytest.importorskip("torch")

    @specialize
    def rank(guards, x):
        guards.tensor("x").thread_state()
        return torch.Tensor.dim

    frames, x = [], torch.zeros(2, 2)
    rank(x)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        result = rank(x)
    finally:
        sys.setprofile(None)
    assert (result, frames) == (2, [])


GAIN = 2


def test_methods_and_globals(monkeypatch):
    class Scaler:
        offset = 1

        @specialize
        def scale(guards, self, x):
            guards.value("self.offset").value("G['GAIN']")
            gain, offset = GAIN, self.offset
            return lambda self, x: x * gain + offset

    scaler = Scaler()
    assert [scaler.scale(5) for _ in range(3)] == [11] * 3
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert scaler.scale(5) == 16
    scaler.offset = 0
    assert (scaler.scale(5), len(scaler.scale.cache)) == (15, 3)


def test_recursion_and_threads():
    @specialize(limit=3)
    def total(guards, n):
        guards.value("n")
        rest = total(n - 1) if n else 0
        return lambda _: n + rest

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = list(pool.map(total, [i % 6 for i in range(300)]))
    finally:
        sys.setswitchinterval(interval)
    assert results == [sum(range(i % 6 + 1)) for i in range(300)]
    assert len(total.cache) == 3


def test_a_builder_that_raises_caches_nothing():
    @specialize
    def broken(guards, x):
        return {1: 5}[x]

    with pytest.raises(KeyError):
        broken(0)
    with pytest.raises(TypeError, match="must return the specialised function"):
        broken(1)
    assert len(broken.cache) == 0


@pytest.mark.parametrize(
    "misuse",
    [
        *(lambda: Cache(0), lambda: Cache("1"), lambda: Cache().add({}, 1), lambda: Cache().get([])),
        *(lambda: specialize(len), lambda: specialize(lambda: None), lambda: specialize(limit=0)),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse()
