"""Calls that share a thread and do not nest, as under gevent."""

import copy
import gc
import random
import types

import pytest
import torch
from dynamo_helpers import Since, warm
from torch import nn
from torch.fx import _symbolic_trace

import tripguard

greenlet = pytest.importorskip("greenlet")
pytestmark = pytest.mark.usefixtures("enabled")
X = torch.ones(1)


@torch.compiler.disable
def wait():
    if parent := greenlet.getcurrent().parent:
        parent.switch()


def interleave(request, steps):
    """Gives the results of the requests that have ended."""
    live, results, order = [], [], random.Random(0)
    for number in range(steps):
        if not live or (len(live) < 4 and order.random() < 0.5):
            live.append(greenlet.greenlet(lambda number=number: results.append((number, request(number)))))
        (chosen := order.choice(live)).switch()
        if chosen.dead:
            live.remove(chosen)
            gc.collect()
    for left in live:
        left.throw()
    return results


def test_requests_that_wait_in_a_graph_break_outlive_each_others_wrappers():
    class Model(nn.Module):
        def forward(self, x):
            y = x + 1
            wait()
            return y * 2

    model = torch.compile(Model(), backend="eager")
    warm(model, X)
    gc.freeze()
    results = interleave(lambda number: copy.copy(model)(X * number).item(), 600)
    assert len(results) > 200
    assert all(result == (number + 1) * 2 for number, result in results)
    since = Since()
    warm(model, X)
    assert since.direct_calls == 6


def test_requests_that_wait_inside_a_graph_keep_their_own_inputs():
    def backend(graph, _inputs):
        return lambda *inputs: (wait(), graph(*inputs))[1]

    step = torch.compile(lambda x: x + 1, backend=backend)
    warm(step, X)
    gc.freeze()
    assert all(result == number + 1 for number, result in interleave(lambda it: step(X * it).item(), 200))
    assert torch._C._dynamo.eval_frame.get_eval_frame_callback() is None


class Waiting(type):
    """The guard on an `isinstance` test runs this."""

    def __instancecheck__(cls, _value):
        if not torch.compiler.is_compiling():
            wait()
        return True


def test_requests_that_wait_inside_a_guard_leave_no_frame_behind():
    source = "def f(x): return x * gain if isinstance(token, Kind) else x"
    exec(source, first := {"gain": 2, "token": nn.Identity(), "Kind": Waiting("Kind", (), {})})
    other = types.FunctionType(first["f"].__code__, first | {"gain": 3})
    steps = [torch.compile(it, backend="eager") for it in (first["f"], other)]
    for step in steps:
        warm(step, X)
    gc.freeze()
    results = interleave(lambda number: steps[number % 2](X).item(), 300)
    assert len(results) > 20
    assert all(result == 2 + number % 2 for number, result in results)
    assert [step(X).item() for step in steps * 2] == [2, 3, 2, 3]


class GreenletLocal:
    """What gevent puts in the place of `threading.local`."""

    __slots__ = ()

    @property
    def __dict__(self):
        return vars(greenlet.getcurrent()).setdefault("variables", {})

    def __getattr__(self, name):
        return vars(self).get(name, False)

    def __setattr__(self, name, value):
        vars(self)[name] = value


@pytest.mark.skipif(not hasattr(_symbolic_trace, "_is_fx_tracing_tls"), reason="this flag is a global")
def test_a_tracer_is_noticed_where_each_request_has_its_own_flag(monkeypatch):
    tripguard.disable()
    monkeypatch.setattr(_symbolic_trace, "_is_fx_tracing_tls", GreenletLocal())
    tripguard.enable()
    step, since = torch.compile(lambda x: x + 1, backend="eager"), Since()
    warm(step, X)
    assert since.direct_calls
    with pytest.raises(RuntimeError, match="using FX to symbolically trace"):
        greenlet.greenlet(torch.fx.symbolic_trace).switch(lambda x: x + step(X))
