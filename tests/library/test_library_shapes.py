"""The shape environment."""

import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tripguard import Cache, Guards, ShapeEnv, Source


def two_symbols(a=4, b=6):
    env = ShapeEnv()
    return env, env.symbol("a", example=a), env.symbol(Source.local("b"), example=b)


def test_guards_are_python_arithmetic():
    env, s0, _ = two_symbols()
    env.require(s0 % 2 == 0)
    env.require("2 <= s0 < s1 and max(s0, s1) < 100")
    guards = Guards({"a": 4, "b": 6}).shapes(env)
    scopes = [(8, 9), (3, 9), (8, 8), (8, 100), (8.0, 9)]
    assert [guards.holds({"a": a, "b": b}) for a, b in scopes] == [True, False, False, False, False]
    assert str(guards.changes({"a": 3, "b": 9})[0]) == "s0 % 2 == 0: True -> <False, where s0 = L['a'] = 3>"


def test_a_decision_on_a_symbol_is_a_guard():
    env, s0, s1 = two_symbols()
    assert not s0 > 10
    assert list(range(s1 // 2)) == [0, 1, 2]
    assert math.ceil(s0 / 3).example == 2
    assert env.guards == ("not s0 > 10", "s1 // 2 == 3")
    guards = Guards({"a": 4, "b": 6}).shapes(env)
    assert [guards.holds({"a": a, "b": b}) for a, b in [(10, 7), (11, 7), (10, 8)]] == [True, False, False]


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv]
integers = st.integers(-9, 9) | st.integers(-(2**70), 2**70)


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(OPERATORS), integers), max_size=3), integers, integers)
def test_verdicts_are_those_of_python(steps, a, b):
    def compute(x, y):
        for index, (function, constant) in enumerate(steps):
            x = function(constant, x) if index % 2 else function(x, y + constant)
        return x >= y

    try:
        example = compute(3, 11)
    except ZeroDivisionError:
        return
    env, s0, s1 = two_symbols(3, 11)
    assert bool(compute(s0, s1)) == example
    try:
        expected = compute(a, b) == example
    except ZeroDivisionError:
        expected = False
    assert Guards({"a": 3, "b": 11}).shapes(env).holds({"a": a, "b": b}) == expected


def test_the_sources_of_one_symbol_are_equal():
    torch = pytest.importorskip("torch")
    env = ShapeEnv()
    env.require(env.symbol(Source.local("x").size(1), "y.size()[0]") > 1)
    guards = Guards({"x": torch.zeros(2, 3), "y": torch.zeros(3)}).shapes(env)
    verdicts = [
        guards.holds({"x": torch.zeros(2, i), "y": torch.zeros(j)}) for i, j in [(5, 5), (5, 4), (1, 1)]
    ]
    assert verdicts == [True, False, False]


def test_one_environment_serves_forward_and_backward():
    env, s0, s1 = two_symbols()
    assert s0 < s1
    cache = Cache()
    cache.add(Guards({"a": 4, "b": 6}).shapes(env), "forward")
    assert cache.get({"a": 3, "b": 6}) == "forward"

    assert s0 % 2 == 0  # found while the backward pass is traced
    backward = Guards({"m": 4, "n": 6}).shapes(env, {s0: "m", s1: "n"})
    assert [cache.get({"a": a, "b": 6}) for a in (3, 2)] == [None, "forward"]
    assert [backward.holds({"m": m, "n": 6}) for m in (2, 3, 8)] == [True, False, False]
    assert len(cache) == 1


def test_integer_inputs():
    env, s0, s1 = two_symbols()
    s2 = env.symbol()

    def names(*arguments, **keywords):
        return [str(it) for it in env.integer_inputs(*arguments, **keywords)]

    assert names([[s0 + s1]]) == ["s0", "s1"]
    assert names([[s0 + s1, 3], [s0]]) == ["s1"]
    assert names([[s0, s1], [s0 * s1]]) == []
    assert names([[s0]], uses=[s0 * s2]) == ["s2"]
    assert env.guards == ()


def test_a_symbol_that_nothing_binds_is_refused_by_name():
    env, s0, _ = two_symbols()
    guards = Guards({"a": 4, "b": 6}).shapes(env)
    loose = env.symbol(name="loose")
    with pytest.raises(ValueError, match="nothing binds the symbol loose"):
        env.require(s0 < loose)
    with pytest.raises(ValueError, match="nothing binds the symbol s9"):
        env.require("s0 < s9")
    assert guards.holds({"a": 4, "b": 6})

    env, s0, s1 = two_symbols()
    env.require(s0 < s1)
    with pytest.raises(ValueError, match="nothing binds the symbol s1"):
        Guards({"m": 4}).shapes(env, {s0: "m"})


@pytest.mark.parametrize(
    "misuse",
    [
        lambda env, s0: env.require(s0 > 4),
        lambda env, s0: env.require("open('x')"),
        lambda env, s0: env.require("s0.real > 0"),
        lambda env, s0: env.require(5),
        lambda env, s0: s0 + ShapeEnv().symbol(),
        lambda env, s0: bool(env.symbol() > 1),
        lambda env, s0: env.symbol(name="s0"),
        lambda env, s0: env.symbol(example="4"),
        lambda env, s0: Guards({"a": "4", "b": 1}).shapes(env),
        lambda env, s0: Guards({"a": 4}).shapes(env, {s0 + 1: "a"}),
        lambda env, s0: (env.require(s0 > 3), Guards({"a": 1, "b": 1}).shapes(env)),
    ],
)
def test_misuse_is_refused(misuse):
    env, s0, _ = two_symbols()
    with pytest.raises((TypeError, ValueError)):
        misuse(env, s0)
