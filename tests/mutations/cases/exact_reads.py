"""Untraced code depends on what it has really read: no more, and no less."""

import functools
import os
import pathlib
import tempfile
import types

import numpy
import torch
from torch import nn

from ..models import call, item_setter, sample, setter
from ..registry import case, harmless
from .reach import Options, scaled_by
from .untraced import gradient, opaque


def both_ways(build):
    """`build` gives the function, a change that it must see, and one that it must not."""

    def seen():
        function, change, _ = build()
        return function, call, change

    def unseen():
        function, _, change = build()
        return function, call, change

    seen.__name__, unseen.__name__ = f"untraced_{build.__name__}", f"untraced_beside_{build.__name__}"
    case(seen), harmless(unseen)


@both_ways
def item_of_a_large_dict():
    table = {it: Options() for it in range(1000)}
    return scaled_by(lambda: table[700].gain), setter(table[700], "gain", 3), setter(table[1], "gain", 3)


@both_ways
def item_of_a_long_list():
    gains = [2.0] * 100_000
    return scaled_by(lambda: gains[5]), item_setter(gains, 5, 3.0), lambda: gains.append(4.0)


@both_ways
def element_of_an_array():
    gains = numpy.ones((50, 2))
    return scaled_by(lambda: float(gains[7, 1])), item_setter(gains, 7, 3), item_setter(gains, 8, 3)


@both_ways
def member_of_a_large_set():
    names = {str(it) for it in range(100_000)}
    return scaled_by(lambda: 2 + ("on" in names)), lambda: names.add("on"), lambda: names.remove("5")


@both_ways
def object_behind_lru_cache():
    settings = functools.cache(lambda name: Options())
    change = setter(settings("used"), "gain", 3)
    return scaled_by(lambda: settings("used").gain), change, setter(settings("spare"), "gain", 3)


@both_ways
def argument_of_a_method_called_error():
    class Noise:
        def error(self, y, gain):
            y.mul_(gain)

    def noisy(x):
        Noise().error(y := x.clone(), options.gain)
        return y

    options = Options()
    return opaque(noisy), setter(options, "gain", 3), setter(options, "other", 3)


@both_ways
def item_beside_an_update():
    def scaled(x):
        table.update(last=x.ndim)
        return x * table["gain"]

    table = {"gain": 2}
    return opaque(scaled), item_setter(table, "gain", 3), item_setter(table, "last", 9)


@both_ways
def branch_that_is_taken():
    flags = types.SimpleNamespace(is_on=True, on=2, off=3)
    read = lambda: flags.on if flags.is_on else flags.off  # noqa: E731
    return scaled_by(read), setter(flags, "on", 5), setter(flags, "off", 5)


@both_ways
def file_that_is_read():
    folder = tempfile.TemporaryDirectory()
    (path := pathlib.Path(folder.name, "gain")).write_text("2")
    function = scaled_by(lambda: folder and int(path.read_text()))
    return function, lambda: path.write_text("3"), lambda: path.write_text("2")


@both_ways
def file_that_is_looked_for():
    folder = tempfile.TemporaryDirectory()
    function = scaled_by(lambda: 2 + os.path.exists(os.path.join(folder.name, "flag")))
    return function, pathlib.Path(folder.name, "flag").touch, pathlib.Path(folder.name, "other").touch


@both_ways
def shape_of_a_weight():
    layer = nn.Linear(2, 3)
    wider, reloaded = (nn.Parameter(torch.ones(it, 2)) for it in (4, 3))
    function = scaled_by(lambda: layer.weight.shape[0])
    return function, setter(layer, "weight", wider), setter(layer, "weight", reloaded)


@both_ways
def value_of_a_tensor():
    def gain():
        with torch.utils._python_dispatch._disable_current_modes():
            return float(weights["used"])

    weights = {"used": torch.tensor(2.0), "spare": torch.tensor(2.0)}
    return scaled_by(gain), lambda: weights["used"].add_(1), lambda: weights["spare"].add_(1)


@both_ways
def method_in_c_past_one_in_python():
    class Defaults(dict):
        def get(self, key):
            return super().get(key, 1)

    table = Defaults(gain=2)
    return scaled_by(lambda: table.get("gain")), item_setter(table, "gain", 3), item_setter(table, "b", 3)


def backward_rule_reading(read):
    @torch.library.custom_op("tripguard_cases::inner", mutates_args=())
    def inner(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @torch.library.custom_op("tripguard_cases::outer", mutates_args=())
    def outer(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    inner.register_fake(torch.empty_like)
    outer.register_fake(torch.empty_like)
    outer.register_autograd(lambda _, grad: inner(grad) * read())
    return lambda x: outer(x)


@case
def untraced_backward_rule_calls_a_custom_operator():
    options = Options()
    return backward_rule_reading(lambda: options.gain), gradient, setter(options, "gain", 3)


@case
def untraced_backward_rule_reads_a_submodule():
    model = nn.ModuleDict({"norm": nn.LayerNorm(2, eps=2)})
    function = backward_rule_reading(lambda: model.norm.eps)
    return function, gradient, item_setter(model, "norm", nn.LayerNorm(2, eps=3))


@harmless
def untraced_lazy_object_on_a_dead_branch():
    class Lazy:
        def __getattribute__(self, name):
            raise SystemExit("a lazy object has been loaded")

    holder = types.SimpleNamespace(lazy=Lazy())
    return opaque(lambda x: x * (holder.lazy.gain if x.ndim > 9 else 2)), call, setter(holder, "lazy", None)


def constant_result():
    class Model(nn.Module):
        @torch.compiler.assume_constant_result
        def gain(self):
            return self.options.gain

        def forward(self, x):
            return x * self.gain()

    model = Model()
    model.options = Options()
    return model


@case
def untraced_constant_result_of_a_method():
    model = constant_result()
    return model, call, setter(model.options, "gain", 3)


@harmless
def untraced_constant_result_of_an_equal_model():
    models = [constant_result()]
    models.append(type(models[0])())
    models[1].options = Options()
    return lambda model, x: model(x), lambda f: f(models[0], sample()), models.reverse


def layers_with_closures():
    class Layer(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.scaled = torch.compiler.allow_in_graph(lambda x: x * gain)

    return [Layer(2), Layer(2), Layer(3)]


@case
def untraced_closure_of_another_layer():
    layers = layers_with_closures()
    return lambda layer, x: layer.scaled(x), lambda f: f(layers[0], sample()), layers.reverse
