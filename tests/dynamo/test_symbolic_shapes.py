"""Dynamo's shape guards run natively, and pick the entries that they pick on stock."""

import math
import sys

import pytest
import torch
from dynamo_helpers import Since, warm
from torch import nn

import tripguard
from tripguard._engine import expressions

FUNCTIONS = {
    "threshold": lambda x: x * 2 if x.shape[0] < 6 else x - 1,
    "modulo": lambda x: x * 2 if (3 - x.shape[0]) % 4 == 1 else x - 1,
    "floor_division": lambda x: x * 2 if (5 - x.shape[0]) // 3 == -1 else x - 1,
    "big_integers": lambda x: x * 2 if x.shape[0] ** 30 > 7**30 else x - 1,
    "true_division": lambda x: x * 2 if math.ceil(x.shape[0] / 4) == 2 else x - 1,
    "square_root": lambda x: x * 2 if math.sqrt(x.shape[0]) > 2.5 else x - 1,
    "extremes": lambda x: x * 2 if max(x.shape[0], 5) + min(x.shape[0], 8) > 12 else x - 1,
}


def graphs_run(function, backend):
    torch._dynamo.reset()
    compiled, first = torch.compile(function, backend=backend, dynamic=True), backend.graphs
    backend.ran.clear()
    for size in [*range(2, 13), *range(12, 1, -1)]:
        torch.testing.assert_close(compiled(torch.ones(size)), function(torch.ones(size)))
    return [number - first for number in backend.ran]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_entries_are_picked_as_on_stock(stock, backend, name):
    expected = graphs_run(FUNCTIONS[name], backend)
    tripguard.enable(verify=True)
    since = Since()
    assert graphs_run(FUNCTIONS[name], backend) == expected
    assert len(set(expected)) > 1 and since.fallback_entries == 0


def test_an_unknown_expression_stays_a_live_call(stock, backend, monkeypatch):
    expected = graphs_run(FUNCTIONS["modulo"], backend)
    monkeypatch.setattr(expressions, "_SYNTAX", {})
    tripguard.enable(verify=True)
    since = Since()
    assert graphs_run(FUNCTIONS["modulo"], backend) == expected
    assert since.fallback_entries == 0


@pytest.mark.slow
def test_shape_guards_that_pytorch_compiles(stock, backend):
    with torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=True):
        expected = graphs_run(FUNCTIONS["threshold"], backend)
        tripguard.enable(verify=True)
        since = Since()
        assert graphs_run(FUNCTIONS["threshold"], backend) == expected
    assert since.fallback_entries == 0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(4, 4), 0.5

    def forward(self, x):
        return self.inner(x) * self.scale if self.scale < 1 and x.shape[0] % 2 == 0 else -x


def test_a_steady_call_runs_no_python_for_its_guards(stock):
    tripguard.enable()
    compiled = torch.compile(Scaled(), backend="eager", dynamic=True)
    warm(compiled, torch.ones(6, 4))
    files, x = [], torch.ones(8, 4)
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert any(it.startswith("<eval_with_key>") for it in files)  # the graph
    assert not [it for it in files if it == "<string>" or it.endswith(("/guards.py", "/module.py"))]


def test_a_settled_expression_sees_a_new_float(enabled, backend):
    model = Scaled()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for scale in (0.5, 0.25, 1.5, 0.75):
        model.scale = scale
        torch.testing.assert_close(warm(compiled, torch.ones(6, 4)), model(torch.ones(6, 4)))
