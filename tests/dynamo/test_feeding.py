"""Graph inputs come from the check."""

import marshal
import random
import weakref

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch import nn
from torch._dynamo import convert_frame

from tripguard._dynamo.runtime import entries


def test_parameters_reach_the_graph_and_a_replaced_one_is_picked_up(enabled, backend):
    model = Net()
    compiled, since = torch.compile(model, backend=backend), Since()
    warm(compiled, sample())
    assert since.fed_graphs == 5
    for _ in range(8):
        model.second.weight = nn.Parameter(torch.randn(4, 4))
        torch.testing.assert_close(compiled(sample()), model(sample()))
    assert (backend.graphs, since.fed_graphs) == (1, 13)


def test_frames_after_a_graph_break_are_fed(enabled):
    model = Net()

    def function(x):
        x = model.first(x)
        torch._dynamo.graph_break()
        return model.second(x)

    compiled = torch.compile(function, backend="eager")
    warm(compiled, sample())
    since = Since()
    torch.testing.assert_close(compiled(sample()), model.second(model.first(sample())))
    assert (since.fed_graphs, since.fast_checks) == (2, 2)


def test_inputs_that_no_guard_fetches_are_mixed_in(enabled):
    model = Net()

    def function(x):
        return model.first(x) * random.uniform(1, 2) + model.second(x)

    compiled, since = torch.compile(function, backend="eager"), Since()
    warm(compiled, sample())
    random.seed(1)
    result = compiled(sample())
    random.seed(1)
    torch.testing.assert_close(result, function(sample()))
    assert since.fed_graphs == 6


def scaled_by_a_float(use):
    """A warm model whose graph shows `use` the tensor that stands for its float."""

    def backend(graph, _inputs):
        def run(*inputs):
            results = graph(*inputs)
            use(next(it for it in inputs if isinstance(it, torch.Tensor) and it.dim() == 0))
            return results

        return run

    model = Net().requires_grad_(False)
    model.gain = 0.5
    compiled = torch.compile(model, backend=backend, dynamic=True)
    warm(compiled, sample())
    return model, compiled


def test_the_tensor_of_an_unchanged_float_is_reused(enabled, monkeypatch):
    made, seen, convert = [], [], torch._as_tensor_fullprec
    counting = torch.compiler.disable(lambda it: (made.append(it), convert(it))[1])
    monkeypatch.setattr(torch, "_as_tensor_fullprec", counting)
    model, compiled = scaled_by_a_float(lambda it: seen.append(str(it.item())))
    made.clear()
    warm(compiled, sample())
    assert made == []
    for gain in (0.25, -0.0, 0.0, 3.0, 4.0, 5.0):
        model.gain = gain
        torch.testing.assert_close(compiled(sample()), model(sample()))
        assert seen[-1] == str(gain)


@pytest.mark.parametrize(
    "hold", [lambda it: it, torch.Tensor.detach, lambda it: it.view(1), torch.Tensor.numpy]
)
def test_the_tensor_of_a_float_is_not_reused_once_someone_else_has_it(enabled, hold):
    held, is_holding = [], []
    model, compiled = scaled_by_a_float(lambda it: held.extend(hold(it) for _ in is_holding))
    is_holding.append(True)
    for _ in range(4):
        torch.testing.assert_close(compiled(sample()), model(sample()))
        held[-1] *= 2
    assert [it.item() for it in held] == [1.0] * 4


@pytest.mark.parametrize(
    "spoil",
    [
        lambda it: it.mul_(2),
        lambda it: it.numpy().fill(9),
        lambda it: it.unsqueeze_(0),
        lambda it: it.requires_grad_(),
        lambda it: setattr(it, "tag", 1),
    ],
)
def test_the_tensor_of_a_float_is_not_reused_once_it_has_changed(enabled, spoil):
    seen, is_spoiling = [], []

    def use(tensor):
        seen.append((tensor.item(), tensor.requires_grad, dict(vars(tensor))))
        for _ in is_spoiling:
            spoil(tensor)

    _, compiled = scaled_by_a_float(use)
    is_spoiling.append(True)
    warm(compiled, sample())
    assert seen[-6:] == [(0.5, False, {})] * 6


def test_the_tensor_of_a_float_dies_when_it_would_on_stock(enabled):
    references = []
    _, compiled = scaled_by_a_float(lambda it: references.append(weakref.ref(it)))
    compiled(sample())
    assert not any(it() for it in references)


def test_a_backward_pass_that_sees_only_a_sum_of_sizes(enabled):
    def function(a, b):
        return torch.cat([a, b]).sin().cumsum(0).sum()

    compiled, since = torch.compile(function, backend="aot_eager", dynamic=True), Since()
    for first, second in [(2, 3), (3, 2), (300, 7), *((n, 40 - n) for n in range(2, 39, 3))]:
        inputs = [torch.linspace(0, 1, size, requires_grad=True) for size in (first, second)]
        gradients = [torch.autograd.grad(it(*inputs), inputs) for it in (compiled, function)]
        torch.testing.assert_close(*gradients)
    assert since.fed_graphs > 10


def test_a_bytecode_hook_gets_stock_bytecode(enabled):
    codes = []
    handle = convert_frame.register_bytecode_hook(lambda _old, new: codes.append(new))
    try:
        model = Net()
        result = warm(torch.compile(model, backend="eager"), sample())
    finally:
        handle.remove()
    torch.testing.assert_close(result, model(sample()))
    assert marshal.loads(marshal.dumps(codes[0])) == codes[0]


def test_compiled_code_is_right_when_it_runs_unchecked(enabled):
    model, other = Net(), Net()
    warm(torch.compile(model, backend="eager"), sample())
    (entry,) = entries.live_entries(Net.forward.__code__)
    unchecked = type(Net.forward)(entry.code, Net.forward.__globals__)
    torch.testing.assert_close(unchecked(other, sample()), other(sample()))
