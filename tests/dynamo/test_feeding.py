"""Graph inputs come from the check."""

import marshal
import random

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


def test_the_tensor_of_an_unchanged_float_is_reused(enabled):
    seen = []

    def backend(graph, _inputs):
        def run(*inputs):
            seen.append(next(it for it in inputs if isinstance(it, torch.Tensor) and it.dim() == 0))
            return graph(*inputs)

        return run

    model = Net()
    model.gain = 0.5
    compiled = torch.compile(model, backend=backend, dynamic=True)
    warm(compiled, sample())
    assert seen[-1] is seen[-2]
    for gain in (0.25, -0.0, 0.0, 3.0, 4.0, 5.0):
        model.gain = gain
        torch.testing.assert_close(compiled(sample()), model(sample()))
        assert str(seen[-1].item()) == str(gain)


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
