"""A checkpoint recomputes with the entries that its forward pass ran, whatever has been compiled since."""

import functools
import warnings

import pytest
import torch
import torch._functorch.config
from dynamo_helpers import Since, sample
from torch import nn
from torch.utils import checkpoint as checkpoints

pytestmark = pytest.mark.usefixtures("enabled")
checkpoint = functools.partial(checkpoints.checkpoint, use_reentrant=False)
WEIGHT = torch.linspace(-1, 1, 16).reshape(4, 4).requires_grad_()


def expert(x, gain):
    return (x @ WEIGHT * gain).sin()


def broken(x, gain):
    x = x.cos()
    torch._dynamo.graph_break()
    return expert(x, gain)


def calling(x, gain):
    """Dynamo gives up on this, so only PyTorch's lookup finds the entries of `expert`."""
    for _ in range(1):
        torch._dynamo.graph_break()
    return expert(x, gain)


def one_each(step):
    return sum(checkpoint(step, sample(), gain).sum() for gain in (0.5, 0.25, 0.5))


def several_in_one(step):
    return checkpoint(lambda x: step(step(step(x, 0.5), 0.25), 0.5), sample()).sum()


def nested(step):
    def outer(x):
        return checkpoint(step, step(checkpoint(step, x, 0.5), 0.5), 0.25)

    return checkpoint(outer, sample()).sum()


def by_size(step):
    return sum(checkpoint(step, sample(rows), 2).sum() for rows in (2, 3, 2))


def after_a_warm_up(step):
    for _ in range(4):
        step(sample(), 0.5)
    return one_each(step)


@pytest.mark.parametrize("function", [expert, broken, calling])
@pytest.mark.parametrize("loss", [one_each, several_in_one, nested, by_size, after_a_warm_up])
@torch._functorch.config.patch(donated_buffer=False)  # so that the graph can be retained
def test_gradients_are_eagers(function, loss):
    (expected,) = torch.autograd.grad(loss(function), WEIGHT)
    total = loss(torch.compile(function, backend="aot_eager"))
    since = Since()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, WEIGHT, retain_graph=True)[0], expected)
    assert since.entries == 0


def test_other_calls_still_take_the_most_recent_entry(backend):
    step = torch.compile(expert, backend=backend)
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda x: (step(x, 0.5), 1 / 0), sample())
    step(sample(), 0.25), step(sample(), 0.5)
    assert backend.ran == [0, 1, 1]


def test_a_forward_pass_past_the_budget_for_variants_is_recomputed_eagerly():
    layer = nn.Linear(4, 4)
    step = torch.compile(lambda x: layer(x).sin().cos(), backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1), warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            step(sample())
            layer.register_forward_hook(lambda *_: None)
        since = Since()
        total = sum(checkpoint(step, sample()).sum() for _ in range(20))
        assert since.eager_calls and since.entries
        (gradient,) = torch.autograd.grad(total, layer.weight)
    (once,) = torch.autograd.grad(layer(sample()).sin().cos().sum(), layer.weight)
    torch.testing.assert_close(gradient, 20 * once)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("sizes", [(2, 3), (2, 2, 2, 2)])
def test_a_change_that_only_strict_guards_see_waits_for_the_next_forward_pass(sizes, fullgraph):
    layer = nn.Linear(4, 4)
    step = torch.compile(lambda x: layer(x).sin(), backend="aot_eager", fullgraph=fullgraph)
    expected = torch.autograd.grad(sum(layer(sample(it)).sin().sum() for it in sizes), layer.weight)
    total = sum(checkpoint(step, sample(it)).sum() for it in sizes)
    layer.register_forward_hook(lambda _module, _inputs, output: output * 2)
    torch.testing.assert_close(torch.autograd.grad(total, layer.weight), expected)
    torch.testing.assert_close(step(sample()), layer(sample()).sin())


def test_a_forward_pass_is_not_repeated_where_stocks_guards_fail(backend):
    gains = ["a"]
    step = torch.compile(lambda x: expert(x, len(gains[0])), backend=backend)
    total = checkpoint(step, sample()).sum()
    gains[0] = "bb"
    torch.autograd.grad(total, WEIGHT)
    assert backend.ran == [0, 1]
