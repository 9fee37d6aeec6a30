"""While untraced code is watched, other tools go on working, and other code is no part of the run."""

import cProfile
import functools
import gc
import pstats
import signal
import sys
import threading
import types
import warnings
import weakref

import pytest

import tripguard

torch = pytest.importorskip("torch")

import typing_extensions
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from tripguard._objects import owners

X = torch.ones(3)


def compiled_around(function, backend="aot_eager"):
    function = torch.compiler.allow_in_graph(function)
    return torch.compile(lambda x: function(x), backend=backend)


def collect_with_a_callback(read):
    gc.callbacks.append(lambda phase, info: read())
    gc.collect(0)
    gc.callbacks.pop()


def finalise(read):
    type("Finalised", (), {"__del__": lambda self: read()})()


def free_a_referent(read):
    referent = set()
    reference = weakref.ref(referent, lambda _: read())
    del referent
    assert reference() is None


def handle_a_signal(read):
    old = signal.signal(signal.SIGUSR1, lambda number, frame: read())
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, old)


def run_a_thread(read):
    (thread := threading.Thread(target=read)).start()
    thread.join()


@pytest.mark.parametrize(
    "interrupt", [collect_with_a_callback, finalise, free_a_referent, handle_a_signal, run_a_thread]
)
def test_what_interrupts_the_run_is_no_part_of_it(enabled, interrupt):
    settings, seen = types.SimpleNamespace(gain=2, other=0), []

    def read():
        seen.append(settings.other)

    def scaled(x):
        interrupt(read)
        return x * settings.gain

    (compiled := compiled_around(scaled))(X)
    assert seen
    settings.other = 1
    with tripguard.no_recompiles():
        compiled(X)
    settings.gain = 3
    assert torch.equal(compiled(X), X * 3)


def test_a_profiler_sees_the_untraced_code_and_so_do_we(enabled):
    def profiled(x):
        return x * settings.gain

    settings, compiled = types.SimpleNamespace(gain=2), compiled_around(profiled)
    with cProfile.Profile() as profile:
        compiled(X)
        len("after the compile")
    assert "profiled" in pstats.Stats(profile).get_stats_profile().func_profiles
    settings.gain = 3
    assert torch.equal(compiled(X), X * 3)


def test_a_debugger_sees_each_line_and_stays_in_place(enabled):
    def traced(x):
        gain = settings.gain
        return x * gain

    def tracer(frame, event, argument):
        if frame.f_code is traced.__code__:
            lines.update([frame.f_lineno - frame.f_code.co_firstlineno] * (event == "line"))
            return tracer

    settings, lines, compiled, old = (
        types.SimpleNamespace(gain=2),
        set(),
        compiled_around(traced),
        sys.gettrace(),
    )
    sys.settrace(tracer)
    try:
        compiled(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(old)
    assert lines == {1, 2}
    settings.gain = 3
    assert torch.equal(compiled(X), X * 3)


def test_an_argument_is_not_kept_alive_and_a_tensor_gets_no_weak_reference(enabled):
    class Holder:
        __slots__ = ("__weakref__", "weight")

    holders = [Holder()]
    holders[0].weight = weight = torch.ones(5)
    compiled = compiled_around(lambda x: x * len(holders[0].weight))
    assert torch.equal(compiled(X), X * 5)
    assert weakref.getweakrefcount(weight) == 0
    references = [weakref.ref(it) for it in (holders.pop(), weight)]
    del weight
    gc.collect()
    assert [it() for it in references] == [None, None]


def test_a_backward_rule_is_guarded_when_the_backends_cache_hits(enabled):
    settings = types.SimpleNamespace(gain=2)
    with torch.library._scoped_library("watched", "FRAGMENT") as library, fresh_cache():
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", torch.clone, "CompositeExplicitAutograd")
        torch.library.register_autograd("watched::copy", lambda _, grad: grad * settings.gain, lib=library)

        def hits_and_gradient():
            hits, x = counters["aot_autograd"]["autograd_cache_hit"], X.clone().requires_grad_()
            compiled(x).sum().backward()
            return counters["aot_autograd"]["autograd_cache_hit"] - hits, x.grad[0].item()

        compiled = torch.compile(lambda x: torch.ops.watched.copy(x))
        assert hits_and_gradient() == (0, 2)
        torch._dynamo.reset()
        assert hits_and_gradient() == (1, 2)
        settings.gain = 3
        assert hits_and_gradient() == (0, 3)
        torch._dynamo.reset()
        settings.gain = 4
        assert hits_and_gradient() == (0, 4)


def test_explain_names_a_tensor_that_was_written_to(enabled):
    def scaled(x):
        with torch.utils._python_dispatch._disable_current_modes():
            gain = float(settings.gain)
        return x * gain

    settings, compiled = types.SimpleNamespace(gain=torch.tensor(2.0)), compiled_around(scaled)
    compiled(X)
    settings.gain.add_(1)
    compiled(X)
    [change] = tripguard.explain()[-1].changes
    assert change.source.endswith(".gain._version")
    assert (change.before, change.after) == ("0", "1")


def test_a_variant_is_compiled_although_its_trace_fills_a_cache_again(enabled):
    class Settings:
        gain = 2
        doubled = functools.cached_property(lambda self: 2 * self.gain)

    settings = Settings()
    (compiled := compiled_around(lambda x: x * settings.doubled))(X)
    settings.gain = 3
    del settings.doubled
    graphs = counters["stats"]["unique_graphs"]
    with warnings.catch_warnings(action="error", category=tripguard.TripguardWarning):
        assert [compiled(X)[0].item() for _ in range(3)] == [6, 6, 6]
    assert counters["stats"]["unique_graphs"] == graphs + 1
    with tripguard.no_recompiles():
        compiled(X)


def test_a_backport_of_the_standard_library_is_not_the_users_code():
    assert owners.of_module(typing_extensions.__name__) is owners.Owner.STANDARD_LIBRARY
    assert owners.of_module(pytest.__name__) is owners.Owner.PACKAGE
