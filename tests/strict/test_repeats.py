"""Objects that are only read may repeat in any pattern. Those whose identity matters may not."""

import pytest
import torch
from torch import nn

import tripguard

X = torch.ones(1, 2)


def chained(x, layers):
    for layer in layers:
        x = layer(x)
    return x


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(2, 2), lambda: nn.TransformerEncoderLayer(2, 1, 2, dropout=0)]
)
def test_layers_repeat_with_the_right_gradients(enabled, make):
    a, b = make(), make()
    step = torch.compile(chained, backend="aot_eager")
    step(X, [a, b])
    with tripguard.no_recompiles():
        found, wanted = (torch.autograd.grad(it(X, [a, a])[0, 0], a.parameters()) for it in (step, chained))
    torch.testing.assert_close(found, wanted)


def test_only_the_written_layer_is_kept_apart(enabled):
    def counting(x, counter, layers):
        counter.gain = 3
        return chained(x, layers) * layers[0].gain

    a, b, c = (nn.Linear(2, 2) for _ in range(3))
    a.gain = b.gain = 2
    step = torch.compile(counting, backend="eager")
    step(X, c, [a, b])
    with tripguard.no_recompiles():
        step(X, c, [b, b])
    torch.testing.assert_close(step(X, a, [a, b]), b(a(X)) * 3)


same = torch.compiler.allow_in_graph(lambda a, b: a * (2 if a is b else 3))


def written(a, b):
    with torch.no_grad():
        a.add_(1)
    return b * 2


def given_a_gradient(a, b):
    a.grad = torch.ones(2)
    return b * (2 if b.grad is None else 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * (2 if a is b else 3),
        lambda a, b: a * (2 if a.contiguous() is b else 3),
        lambda a, b: a * len({a, b}),
        lambda a, b: a * {a: 2}.get(b, 3),
        lambda a, b: same(a, b),
        lambda a, b: torch.autograd.grad((a * b).sum(), a)[0],
        written,
        given_a_gradient,
    ],
)
def test_a_tie_that_matters_is_seen(enabled, function):
    step = torch.compile(function, backend="aot_eager")
    a, b, c, d = (nn.Parameter(torch.full((2,), 5.0)) for _ in range(4))
    with torch._dynamo.config.patch(
        {it: True for it in ["trace_autograd_ops"] if hasattr(torch._dynamo.config, it)}
    ):
        step(a, b)
        torch.testing.assert_close(step(c, c), function(d, d))
