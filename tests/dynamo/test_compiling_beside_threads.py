"""Dynamo's frame evaluator is taken away during a compile, but never from a thread that needs it."""

import concurrent.futures
import ctypes
import queue

import pytest
import torch
from torch._dynamo.comptime import comptime

import tripguard

X = torch.ones(2)
PENDING = []


def run_pending(_context):
    """`comptime` calls this in the middle of a trace. It takes no closure."""
    while PENDING:
        PENDING.pop()()


def has_cpythons_evaluator():
    api, pointer = ctypes.PyDLL(None), ctypes.c_void_p
    api.PyInterpreterState_Get.restype = api._PyInterpreterState_GetEvalFrameFunc.restype = pointer
    installed = api._PyInterpreterState_GetEvalFrameFunc(pointer(api.PyInterpreterState_Get()))
    return installed == ctypes.cast(api._PyEval_EvalFrameDefault, pointer).value


def test_it_is_away_only_during_the_trace(enabled):
    seen = []
    PENDING.append(lambda: seen.append(has_cpythons_evaluator()))

    def function(x):
        comptime(run_pending)
        x = x * 1
        torch._dynamo.graph_break()
        return x + torch.compiler.is_compiling()

    assert torch.equal(torch.compile(function, backend="eager")(X), X + 1)
    assert seen == [True]


@pytest.mark.parametrize("starts", ["before", "meanwhile"])
@pytest.mark.parametrize("is_wrapped_by_stock", [False, True])
def test_another_thread_stays_compiled(stock, starts, is_wrapped_by_stock):
    arrived, permits = queue.SimpleQueue(), queue.SimpleQueue()

    def function(x):
        arrived.put(None)  # these are in C, so Dynamo stays on while they run
        permits.get()
        return x + torch.compiler.is_compiling()

    if not is_wrapped_by_stock:
        tripguard.enable()
    compiled = torch.compile(function, backend="eager")
    tripguard.enable()
    permits.put(None)
    compiled(X)
    arrived.get()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        calls = [pool.submit(compiled, X)] if starts == "before" else []
        if calls:
            arrived.get(timeout=60)

        def let_it_finish():
            permits.put(None)
            calls.append(calls[0] if calls else pool.submit(compiled, X))
            concurrent.futures.wait(calls, 60)

        PENDING.append(let_it_finish)
        torch.compile(lambda x: comptime(run_pending) or x + 1, backend="eager")(X)
        assert torch.equal(calls[0].result(), X + 1)
