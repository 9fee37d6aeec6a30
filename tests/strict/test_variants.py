"""Misses that only strict guards cause: they have a budget of their own, and do no lasting harm."""

import collections
import os
import re
import warnings

import pytest
import torch
from torch import nn

import tripguard

X = torch.ones(2, 4)


class Backend:
    """Counts graphs, and notes which of them run."""

    def __init__(self):
        self.graphs, self.ran = [], []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        number = len(self.graphs)
        return lambda *given: (self.ran.append(number), graph(*given))[1]

    def running(self, step, *arguments):
        self.ran.clear()
        step(*arguments)
        return list(self.ran)


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def breaking(module, args, output):
    return output * output.sum().item()


def halving(module, args, output):
    return output / 2


@pytest.fixture
def backend(enabled):
    return Backend()


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(it.message) for it in caught if it.category is tripguard.TripguardWarning]


def agree(step, model, x=X):
    for _ in range(3):
        torch.testing.assert_close(step(x), model(x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_hook_that_breaks_the_graph_leaves_no_mark(backend, said, fullgraph):
    model = Stack()
    step = torch.compile(model, backend=backend, fullgraph=fullgraph)
    agree(step, model)
    with model.layers[1].register_forward_hook(lambda m, a, out: (print(end=""), out * 2)[1]):
        agree(step, model)
        entries = tripguard.stats().entries
        agree(step, model)
        assert tripguard.stats().entries == entries
    assert backend.running(step, X) == [1]
    assert len(backend.running(torch.compile(Stack(4), backend=backend, fullgraph=fullgraph), X)) == 1
    assert len(said()) == fullgraph
    assert "eager" in [it.outcome for it in tripguard.explain()]


class Outer(nn.Module):
    """With no loop, a graph break inside `inner` ends the trace at the call."""

    def __init__(self):
        super().__init__()
        self.inner, self.name = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "a"

    def forward(self, x):
        return self.inner(x.sin()) + len(self.name)


def caller_of(model):
    return lambda x: model(x.cos()) * 2


def test_pieces_serve_only_while_the_change_lasts(backend):
    model = Outer()
    step = torch.compile(caller := caller_of(model), backend=backend)
    agree(step, caller)
    with model.inner[1].register_forward_hook(halving):  # this one stays
        with model.inner[0].register_forward_hook(breaking):
            agree(step, caller)
            assert len(backend.running(step, X)) > 1
        assert len(backend.running(step, X)) == 1
    with model.inner[0].register_forward_hook(breaking):
        agree(step, caller)
    model.name = "stock sees this"
    assert len(backend.running(step, X)) == 1
    model.name = "a"
    assert backend.running(step, X) == [1]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_pieces_do_not_serve_another_model(backend, fullgraph):
    model, other = Outer(), Outer()
    step = torch.compile(caller := caller_of(model), backend=backend)
    agree(step, caller)
    with model.inner[0].register_forward_hook(breaking):
        agree(step, caller)
    with tripguard.no_recompiles():
        assert len(backend.running(torch.compile(other, backend=backend, fullgraph=fullgraph), X)) == 1


def in_pieces(x, text):
    x = x.sin()
    torch._dynamo.graph_break()
    x = x * len(text)
    torch._dynamo.graph_break()
    return x.cos()


@pytest.mark.parametrize("function", [lambda x, text: x * len(text), in_pieces])
def test_a_helper_that_is_first_reached_below_a_variant_compiles_once(backend, function):
    model, helper, texts = Stack(), torch.compile(function, backend=backend), []
    outside = torch.compiler.disable(lambda x: [helper(x, it) for it in texts])
    step = torch.compile(lambda x: outside(model(x)), backend=backend)
    step(X)
    with model.layers[0].register_forward_hook(halving):
        texts += "ab"
        step(X)
    graphs = len(backend.graphs)
    step(X)
    assert len(backend.graphs) == graphs


def test_a_helper_that_a_hook_calls_compiles_once_and_keeps_its_limit(backend):
    def hook(*_):
        helper(X), helper(X[:1])

    model, helper = Stack(), torch.compile(lambda x: x * 2, backend=backend)
    step = torch.compile(model, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        step(X)
        with model.layers[0].register_forward_hook(torch.compiler.disable(hook, recursive=False)):
            step(X)
        graphs = len(backend.graphs)
        assert backend.running(helper, X) and backend.running(helper, X[:1])
        assert len(backend.graphs) == graphs
        assert backend.running(helper, X.double())


def test_a_hook_that_compiles_is_not_shut_out_by_one_that_did_not(backend):
    model = Stack()
    step = torch.compile(model, backend=backend)
    agree(step, model)
    with model.layers[1].register_forward_hook(breaking):
        agree(step, model)
    with model.layers[1].register_forward_hook(halving):
        agree(step, model)
        assert len(backend.running(step, X)) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_sweep_leaves_dynamo_its_limits(backend, said, fullgraph):
    model = Stack(7)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        step = torch.compile(model, backend=backend, fullgraph=fullgraph)
        agree(step, model)
        for layer in model.layers:
            with layer.register_forward_hook(halving):
                agree(step, model)
        assert len(backend.graphs) == 3
        assert backend.running(step, X) == [1]
        assert backend.running(step, torch.ones(5, 4)) == [4]
        if not fullgraph:
            assert backend.running(step, X[0]) == []  # the limit still holds for stock's own misses
    (warning,) = said()
    assert "layers[2]._forward_hooks" in warning


def test_variants_leave_automatic_dynamic_shapes_alone(backend, monkeypatch):
    def function(x):
        x = x.repeat(int(os.getenv("COPIES", "1")), 1)
        torch._dynamo.graph_break()
        return x + 1

    step = torch.compile(function, backend=backend)
    step(X)
    for copies in "234":
        monkeypatch.setenv("COPIES", copies)
        assert step(X).shape == (2 * int(copies), 4)
    monkeypatch.delenv("COPIES")
    compiled = len(backend.graphs)
    step(X.double())
    inputs = [it for graph in backend.graphs[compiled:] for it in graph.graph.nodes if it.op == "placeholder"]
    assert len(inputs) == 2, "a size became an input"


@pytest.mark.parametrize("verify", [False, True])
def test_an_original_that_a_strict_guard_took_with_it_still_counts_as_one(backend, said, verify):
    tripguard.enable(verify=verify)

    class Scaler:
        pass

    with torch._dynamo.config.patch(recompile_limit=2):
        step = torch.compile(lambda x: x * abs(Scaler().gain), backend=backend)
        for gain in range(6):
            Scaler.__init__ = eval(f"lambda self: setattr(self, 'gain', {gain})")
            assert torch.equal(step(X), X * gain)
        assert len(backend.running(step, X.double())) == 1
    assert len(said()) == 1


def test_a_change_that_stays_is_compiled_in_the_end_and_the_oldest_makes_way(backend, said, monkeypatch):
    with torch._dynamo.config.patch(recompile_limit=2):
        step = torch.compile(lambda x: x * len(os.getenv("LABEL", "")), backend=backend)

        def running(length):
            monkeypatch.setenv("LABEL", "x" * length) if length else monkeypatch.delenv("LABEL", False)
            assert torch.equal(step(X), X * length)
            return backend.running(step, X)

        assert [running(it) for it in (0, 1, 2, 1, 3, 4)] == [[1], [2], [3], [2], [], []]
        assert [running(5) for _ in range(6)][-1] == [4]
        assert [running(it) for it in (0, 1, 2)] == [[1], [2], []]


def test_endless_churn_compiles_a_bounded_number_of_graphs(backend, said, monkeypatch):
    step = torch.compile(lambda x: x * len(os.getenv("LABEL", "")), backend=backend)
    step(X)
    for length in range(1, 200):
        monkeypatch.setenv("LABEL", "x" * length)
        assert torch.equal(step(X), X * length)
    assert len(backend.graphs) <= 1 + torch._dynamo.config.recompile_limit + 4
    assert len(said()) == 1


def test_a_backend_that_fails_on_a_variant_costs_a_warning(backend, said):
    def picky(graph, inputs):
        assert not backend.graphs, "one graph is enough"
        return backend(graph, inputs)

    model = Stack()
    step = torch.compile(model, backend=picky)
    agree(step, model)
    with model.layers[0].register_forward_hook(halving):
        agree(step, model)
    assert backend.running(step, X) == [1]
    assert ["one graph is enough" in it for it in said()] == [True]


def test_an_error_in_a_hook_is_the_hooks_own(backend):
    model = Stack()
    step = torch.compile(model, backend=backend)
    agree(step, model)
    with model.layers[0].register_forward_hook(lambda m, a, out: out[7]), pytest.raises(IndexError):
        step(X)
    assert backend.running(step, X) == [1]


def reordered(walk, kind=dict):
    table = kind.fromkeys("abcdef", 0) | {key: index for index, key in enumerate("abcdef")}

    def change(_):
        key = next(iter(table))
        table.move_to_end(key) if kind is collections.OrderedDict else table.update({key: table.pop(key)})

    return lambda x: x * walk(table), change


def hooked():
    model, handles = Stack(6), []

    def change(index):
        for handle in handles:
            handle.remove()
        handles.append(model.layers[index].register_forward_hook(halving))

    return lambda x: model(x), change


def with_new_keys():
    table = {"a": 1}
    return lambda x: x * len({"k0", "k1", "k2"}.difference(table)), lambda it: table.update({f"k{it}": 1})


def with_new_methods():
    class Scaler:
        def __init__(self):
            self.gain = 0

    def change(gain):
        Scaler.__init__ = eval(f"lambda self: setattr(self, 'gain', {gain})")

    return lambda x: x * Scaler().gain, change


@pytest.mark.parametrize(
    "build",
    [
        hooked,
        with_new_keys,
        with_new_methods,
        lambda: reordered(lambda table: [*table.copy().values()].pop()),
        lambda: reordered(lambda table: ord([*table].pop())),
        lambda: reordered(lambda table: next(iter(table.values())), collections.OrderedDict),
    ],
)
def test_the_advice_of_the_warning_works(backend, said, build):
    def graphs_for_churn():
        torch._dynamo.reset()
        backend.graphs.clear()
        function, change = build()
        step = torch.compile(function, backend=backend)
        step(X)
        for index in range(5):
            change(index)
            step(X)
        return len(backend.graphs)

    with torch._dynamo.config.patch(recompile_limit=3):
        graphs_for_churn()
        if not said():
            tripguard.disable()
            assert graphs_for_churn() > 1, "neither stock nor Tripguard noticed"
            pytest.skip("this PyTorch notices the change itself")
        (warning,) = said()
        waivers = [eval(it) for it in re.search(r"call (.*) before compiling", warning)[1].split("; ")]
        try:
            assert graphs_for_churn() == 1
        finally:
            for waiver in waivers:
                waiver.remove()
