"""A region's trace is lent to the layers that it fits, and each of those is guarded."""

import functools
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.variables import higher_order_ops
from torch.utils.checkpoint import checkpoint

import tripguard
from tripguard._dynamo.hooks import survey

pytestmark = pytest.mark.skipif(survey.release() < 12, reason="PyTorch traces every layer")
region = torch.compiler.nested_compile_region
X = torch.ones(2, requires_grad=True)


@pytest.fixture
def traces(enabled, monkeypatch):
    """One item for each time that a region is traced."""
    name, noted = "speculate_subgraph_with_auto_output_flattening", []
    original = getattr(higher_order_ops, name)

    def counting(*args, **kwargs):
        noted.extend(it for it in args[4:5] if "invoke_subgraph" in it)
        return original(*args, **kwargs)

    monkeypatch.setattr(higher_order_ops, name, counting)
    return noted


def scaling(factor):
    return lambda x: x * factor


class Options:
    pass


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.gain, self.zero, self.linear = number, 2, 0.0, nn.Linear(2, 2)
        self.scale, self.table, self.options = scaling(1), {"a": 1, "b": 2}, Options()

    def forward(self, x):
        try:
            x = x + self.table["extra"]
        except KeyError:
            x = x + getattr(self.options, "extra", 0)
        for item in self.table.values():
            x = x / 2 + item * self.table.get("a")
        return self.scale(self.linear(x)) * self.gain + x.copysign(self.zero)


def stack(forward=Layer.forward, depth=4, **options):
    kind = type("Region", (Layer,), {"forward": region(forward, **options)})
    return nn.Sequential(*map(kind, range(depth)))


def compiled(function):
    return torch.compile(lambda x: function(x), backend="eager", fullgraph=True)


def agree(step, function):
    for _ in range(3):
        torch.testing.assert_close(step(X), function(X))


CHANGES = {
    "attribute": lambda it: setattr(it, "gain", 3),
    "sign of zero": lambda it: setattr(it, "zero", -0.0),
    "hook": lambda it: it.linear.register_forward_hook(lambda module, args, output: output * 2),
    "class": lambda it: setattr(
        it.linear, "__class__", type("Other", (nn.Linear,), {"forward": lambda _, x: x})
    ),
    "own forward": lambda it: setattr(it.linear, "forward", torch.sin),
    "hidden submodule": lambda it: vars(it).update(linear=torch.sin),
    "new attribute": lambda it: setattr(it.options, "extra", 1),
    "new key": lambda it: it.table.update(extra=1),
    "order of keys": lambda it: it.table.update(a=it.table.pop("a")),
    "closure": lambda it: setattr(it, "scale", scaling(3)),
    "no bias": lambda it: setattr(it.linear, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_layer_that_differs(traces, change, when):
    step = compiled(model := stack())
    if when == "after":
        agree(step, model)
        assert len(traces) == 1
        traces.clear()
    CHANGES[change](model[2])
    agree(step, model)
    assert len(traces) == 2


@pytest.mark.parametrize("change", ["attribute", "hook", "new attribute"])
def test_a_hash_function_hides_no_change(traces, change):
    step = compiled(model := stack(reuse_hash_fn=lambda layer, x: layer.number // 10 + layer.gain // 10))
    agree(step, model)
    assert len(traces) == 1
    for layer in (model[3], model[0]):
        CHANGES[change](layer)
        agree(step, model)


def test_what_the_region_does_not_read_costs_nothing(traces):
    model = stack()

    def run(x):
        for layer in model:
            layer.note = "written"
            x = x + layer.number
            x = layer(x)
        return x

    model[1].unrelated = 1
    agree(step := compiled(run), run)
    model[2].unrelated, model[3].linear.weight = 1, nn.Parameter(torch.ones(2, 2))
    with tripguard.no_recompiles():
        agree(step, run)
    assert len(traces) == 1


def test_a_method_that_is_given_each_layer(traces):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.layers = 2, nn.ModuleList(map(Layer, range(3)))

        @region
        def block(self, layer, x, *, shift):
            return layer(x) * self.gain + shift

        def forward(self, x):
            for layer in self.layers:
                x = self.block(layer, x, shift=1)
            return x

    agree(compiled(model := Model()), model)
    # Before CPython 3.13 the trace has a loop over the arguments, which looks like another way to the layer.
    assert len(traces) == (1 if sys.version_info >= (3, 13) else 3)


def test_refusals_do_not_use_up_the_limit(traces):
    model = stack(
        lambda self, x: checkpoint(lambda x: x * self.number, x, use_reentrant=False), max_reuse_entries=1
    )
    agree(compiled(model), model)


def inside_a_checkpoint():
    model = stack(lambda self, x: checkpoint(lambda x: x * self.gain, x, use_reentrant=False))
    model[2].gain = 3
    return model


def own_untraced_closures():
    model = stack(lambda self, x: self.scale(x))
    for layer in model:
        layer.scale = torch.compiler.allow_in_graph(scaling(layer.number + 1))
    return model


def constant_result_of_the_layer():
    number = torch.compiler.assume_constant_result(lambda layer: layer.number)
    return stack(lambda self, x: x + number(self))


def first_layer_by_another_path():
    layers = []
    layers += (model := stack(lambda self, x: self.linear(x) + layers[0].linear(x)))
    return lambda x: functools.reduce(lambda x, layer: layer(x), layers, x) + len(model)


def argument_that_is_captured_too():
    weight, other = torch.full((2,), 2.0), torch.full((2,), 5.0)
    add = region(lambda x: x + weight)
    return lambda x: add(weight) + add(other) + x


def repeated_argument():
    subtract = region(lambda a, b: a - 2 * b)
    return lambda x: subtract(y := x + 1, y) + subtract(y, x * 5)


def argument_inside_another():
    first, second, third = map(Layer, range(3))
    both = region(lambda layer, part, x: part(x) * layer.gain)
    return lambda x: both(first, first.linear, x) + both(second, third.linear, x)


def closures_of_one_code():
    first, second = region(scaling(2)), region(scaling(3))
    third, fourth = region(scaling(X.data * 2)), region(scaling(X.data * 3))
    return lambda x: first(x) + second(x) + third(x) * fourth(x)


def written_through_another_name():
    model = stack(depth=2)
    options = model[1].options
    model[0].options.extra = options.extra = 1

    def run(x):
        options.extra = 5
        x = model(x)
        options.extra = 1
        return x

    return run


def list_written_in_between():
    gains = [2]
    scale = region(lambda x: x * gains[0])

    def run(x):
        gains[0] = 2
        x = scale(x + len(gains))
        gains[0] = 3
        return scale(x)

    return run


def grad_mode_in_between():
    scale = region(lambda x: x * (2 if torch.is_grad_enabled() else 3))

    def run(x):
        x = scale(x)
        with torch.no_grad():
            return scale(x)

    return run


def tied_in_one_layer():
    model = stack(lambda self, x: x * (2 if self.linear.bias is self.other else 3))
    for layer in model:
        layer.other = layer.linear.bias if layer.number == 2 else nn.Parameter(X.clone())
    return model


@pytest.mark.parametrize(
    "build",
    [
        inside_a_checkpoint,
        own_untraced_closures,
        constant_result_of_the_layer,
        first_layer_by_another_path,
        argument_that_is_captured_too,
        repeated_argument,
        argument_inside_another,
        closures_of_one_code,
        written_through_another_name,
        list_written_in_between,
        grad_mode_in_between,
        tied_in_one_layer,
    ],
)
def test_calls_that_only_look_alike(traces, build):
    agree(compiled(function := build()), function)
    assert len(traces) > 1


@pytest.mark.parametrize("kind", [int, float])
def test_an_attribute_that_has_become_dynamic(traces, kind):
    step = torch.compile(model := stack(), backend="aot_eager", fullgraph=True)
    for gains in ([2, 2, 2, 2], [3, 3, 3, 3], [4, 4, 4, 4], [4, 4, 5, 4]):
        for layer, gain in zip(model, gains, strict=True):
            layer.options.extra = kind(gain)
        agree(step, model)
