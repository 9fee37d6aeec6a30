"""What only the backend sees: caches, reports and lifetimes. The cases are in `mutations`."""

import collections
import gc
import logging
import random
import types
import weakref
from unittest import mock

import pytest

import tripguard

torch = pytest.importorskip("torch")

import numpy as np
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel

from tripguard._collectors import observers
from tripguard._collectors.auditing import Auditor
from tripguard._dynamo.untraced.frames import Recorder

X = torch.linspace(-1, 1, 4)


def rectified(x):
    return F.relu(x)


def changes():
    return [(it.source, it.before, it.after) for it in tripguard.explain()[-1].changes]


def test_the_guards_and_the_result_hold_when_the_backends_cache_hits(enabled):
    with fresh_cache():
        for expected_hits in (0, 2):
            torch._dynamo.reset()
            hits, compiled = counters["aot_autograd"]["autograd_cache_hit"], torch.compile(rectified)
            assert torch.equal(compiled(X), X.relu())
            with mock.patch.object(torch, "relu", lambda x: x * 2):
                assert torch.equal(compiled(X), X * 2)
            assert counters["aot_autograd"]["autograd_cache_hit"] - hits == expected_hits


def test_a_graph_that_runs_live_needs_no_guard_on_what_it_calls(enabled):
    compiled = torch.compile(rectified, backend="eager")
    compiled(X)
    with mock.patch.object(torch, "relu", torch.sin), tripguard.no_recompiles():
        assert torch.equal(compiled(X), X.sin())


def test_explain_names_the_patched_function_and_the_setting(enabled):
    def attend(x):
        return F.scaled_dot_product_attention(*[F.relu(x).view(1, 1, 2, 2)] * 3)

    compiled = torch.compile(attend, backend="aot_eager")
    compiled(X)
    with mock.patch.object(torch, "relu", torch.sin):
        compiled(X)
    assert [source for source, *_ in changes()] == ["torch.relu"]
    with sdpa_kernel(SDPBackend.MATH):
        compiled(X)
    assert changes() == [("torch.backends.cuda.flash_sdp_enabled()", "True", "False")]


def test_the_guards_can_be_waived(enabled):
    with tripguard.relax(guard="UNTRACED_CODE"):
        (compiled := torch.compile(rectified, backend="aot_eager"))(X)
    with mock.patch.object(torch, "relu", torch.sin):
        assert torch.equal(compiled(X), X.relu())


def test_the_guards_keep_nothing_of_the_functions_alive(enabled):
    class Settings:
        gain = 2

    holder = types.SimpleNamespace(settings=Settings())
    scaled = torch.compiler.allow_in_graph(lambda x: x * holder.settings.gain)
    compiled = torch.compile(lambda x: scaled(x), backend="aot_eager")
    compiled(X)
    old, holder.settings = weakref.ref(holder.settings), Settings()
    gc.collect()
    assert old() is None
    with tripguard.no_recompiles():
        assert torch.equal(compiled(X), X * 2)


def test_the_backends_cache_tells_two_closures_of_one_function_apart(enabled):
    def rule(settings):
        return lambda x: x * settings.gain

    first, second = types.SimpleNamespace(gain=2), types.SimpleNamespace(gain=3)
    with torch.library._scoped_library("two_closures", "FRAGMENT") as library, fresh_cache():
        for name, settings in (("first", first), ("second", second)):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, rule(settings), "CompositeImplicitAutograd")
        operators = torch.ops.two_closures
        compiled = torch.compile(lambda x: operators.first(x) - operators.second(x))
        torch.testing.assert_close(compiled(X), -X)
        first.gain, second.gain = 3, 2
        torch.testing.assert_close(compiled(X), X)


def test_the_backends_cache_tells_inputs_that_overlap_from_those_that_do_not(enabled):
    def update(a, b):
        return a.mul_(2) + b

    def call(function, start):
        base = torch.arange(8.0)
        return function(base[:4], base.clone()[2:6] if start is None else base[start : start + 4])

    with fresh_cache():
        for expected_hits in (0, 3):
            torch._dynamo.reset()
            hits, compiled = counters["aot_autograd"]["autograd_cache_hit"], torch.compile(update)
            for start in (None, 2, 1):
                assert torch.equal(call(compiled, start), call(update, start))
            assert counters["aot_autograd"]["autograd_cache_hit"] - hits == expected_hits


def test_a_compile_logs_no_warning(enabled, caplog):
    settings, logger = types.SimpleNamespace(gain=2), logging.getLogger("torch._library")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        torch.compile(lambda x: x * settings.gain, backend="eager")(X)
    assert [it.message for it in caplog.records if it.levelno >= logging.WARNING] == []


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo cannot trace a shuffle")
def test_an_audit_names_a_shuffle_by_an_unseeded_generator(stock):
    def shuffled(x):
        random.Random().shuffle(order := [0, 1, 2, 3])
        return x[order]

    observers.add(auditor := Auditor(lambda: None))
    try:
        tripguard.enable()
        torch.compile(shuffled, backend="eager")(X)
    finally:
        observers.observers.clear()
    assert "unseeded" in auditor.report()["unaudited"]["shuffled"]


@pytest.mark.filterwarnings("error::tripguard.TripguardWarning")
@pytest.mark.parametrize(
    ("table", "key", "value"),
    [
        (np.zeros((2, 2)), (0, 1), 3),
        (np.zeros(2), 1, 3),
        (collections.deque([0, 0]), 1, 3),
        ([0, 0, 0], slice(0, 2), [3, 3]),
    ],
)
def test_code_may_fill_in_any_container_on_first_use(enabled, table, key, value):
    state = {"gain": None}

    @torch.compiler.allow_in_graph
    def scaled(x):
        if state["gain"] is None:
            state["gain"], table[key] = 2, value
        return x * state["gain"]

    compiled = torch.compile(lambda x: scaled(x), backend="aot_eager")
    compiled(X)
    with tripguard.no_recompiles():
        assert torch.equal(compiled(X), X * 2)
    state["gain"] = 5
    assert torch.equal(compiled(X), X * 5)


def test_a_helper_of_pytorchs_is_passed_over_only_until_the_code_is_known_to_call_it(enabled):
    recorder = Recorder()
    with recorder.watching(is_in_a_node=True):
        F._Reduction.get_enum("sum")
    assert id(F._Reduction.get_enum) in recorder._helpers and not recorder.facts_so_far()
    recorder.start_at(F._Reduction.get_enum)
    with recorder.watching(is_in_a_node=True):
        F._Reduction.get_enum("sum")
    assert id(F._Reduction.get_enum) in recorder.ran
