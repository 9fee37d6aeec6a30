"""What stock reads with no source, or with one whose guards it drops."""

import colorsys
import inspect
import math
import os
import types
import weakref

import torch
from torch.utils import _pytree

from ..models import Config, Net, call, double_output, item_setter, sample, setter
from ..registry import case, harmless


@case
def weak_key_added_where_get_found_none():
    key, table = Config(), weakref.WeakKeyDictionary()
    return lambda x: x * table.get(key, 2), call, item_setter(table, key, 3)


@harmless
def other_key_added_beside_get():
    table = {"gain": 2}
    return lambda x: x * table.get("gain", 1) + table.get("bias", 0), call, item_setter(table, "other", 3)


@case
def key_removed_whose_item_is_only_returned():
    table = {"gain": 2}
    return lambda x: (x + 1, table.get("gain", 0)), call, table.clear


@case
def key_exchanged_under_a_stored_view():
    table = {"a": 1}
    keys = table.keys()
    return lambda x: x + ("b" in keys), call, lambda: table.update(b=table.pop("a"))


@case
def attributes_reordered_under_vars():
    state = types.SimpleNamespace(a=1, b=2)
    return (
        lambda x: (x + 1, [*vars(state).values()]),
        call,
        lambda: vars(state).update(a=vars(state).pop("a")),
    )


@case
def class_renamed_under_percent():
    class Named:
        pass

    return lambda x: x + len("%s" % Named), call, setter(Named, "__qualname__", "N")  # noqa: UP031


@case
def nan_changes_its_sign():
    state = types.SimpleNamespace(value=math.nan)
    return lambda x: x * math.copysign(1, state.value), call, setter(state, "value", -math.nan)


@harmless
def nan_replaced_by_its_like():
    state = types.SimpleNamespace(value=math.nan)
    return lambda x: x * math.copysign(1, state.value), call, setter(state, "value", float("nan"))


@case
def match_args_reordered():
    class Point:
        __match_args__ = ("first", "second")
        first, second = 2, 3

    def function(x, point=Point()):  # noqa: B008
        match point:
            case Point(gain):
                return x * gain

    return function, call, setter(Point, "__match_args__", ("second", "first"))


def _shaded(x):
    return x * colorsys.hls_to_rgb(0.25, 0.5, 0.5)[0]


@case
def standard_library_global_changed():
    return _shaded, call, setter(colorsys, "_v", lambda *_: 0.1)


@harmless
def standard_library_global_that_is_not_read():
    return _shaded, call, setter(colorsys, "rgb_to_yiq", None)


def _counting_parameters(other):
    state = types.SimpleNamespace(signature=inspect.signature(lambda a, b: 0))
    return (
        lambda x: x * len(state.signature.parameters),
        call,
        setter(state, "signature", inspect.signature(other)),
    )


@case
def stored_signature_replaced():
    return _counting_parameters(lambda a: 0)


@harmless
def stored_signature_replaced_by_its_like():
    return _counting_parameters(lambda a, b: 1)


def _behind_a_new_object(change):
    steps = {"first": [torch.sin, 2]}

    class Scaler:
        def apply(self, x):
            return steps["first"][0](x) * steps["first"][1]

    return lambda x: Scaler().apply(x), call, lambda: change(steps)


@case
def container_behind_a_method_of_a_new_object():
    return _behind_a_new_object(lambda steps: steps["first"].__setitem__(0, torch.cos))


@harmless
def container_behind_a_method_replaced_by_its_like():
    return _behind_a_new_object(lambda steps: steps.update(first=[torch.sin, 2]))


def _inside_a_constant(change):
    class Options:
        def __init__(self):
            self.inner = Config()

        def __eq__(self, other):
            return self.inner.gain == other.inner.gain

        def __hash__(self):
            return 0

    _pytree.register_constant(Options)
    options, scaled = Options(), torch._dynamo.nonstrict_trace(lambda x, options: x * options.inner.gain)
    return lambda x: scaled(x, options), call, lambda: change(options)


@case
def object_inside_a_constant_changed():
    return _inside_a_constant(lambda options: setattr(options.inner, "gain", 3))


@harmless
def object_inside_a_constant_replaced_by_its_like():
    return _inside_a_constant(lambda options: setattr(options, "inner", Config()))


def _around_a_wrapper():
    backend = os.environ.get("MUTATION_BACKEND") or (lambda graph, inputs: graph)
    inner = torch.compile(Net(), backend=backend)
    return inner, lambda x: inner(x + 1) * 2


@case
def wrapper_gains_a_hook():
    inner, function = _around_a_wrapper()
    return function, call, lambda: inner.register_forward_hook(double_output)


@harmless
def wrapper_gains_a_hook_and_loses_it():
    inner, function = _around_a_wrapper()
    return function, call, lambda: inner.register_forward_hook(double_output).remove()


def _overriding(operator, kernel, key, then=lambda library: None):
    library = torch.library.Library("aten", "IMPL")

    def run(f):
        x = sample().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x)

    return lambda x: x.sin().square(), run, lambda: (library.impl(operator, kernel, key), then(library))


@case
def builtin_operator_gains_an_autograd_kernel():
    return _overriding("sin", lambda x: x * 3, "AutogradCPU")


@harmless
def builtin_operator_overridden_and_restored():
    return _overriding("sin", lambda x: x * 3, "AutogradCPU", lambda library: library._destroy())


@harmless
def builtin_operator_gains_a_kernel_for_a_device():
    return _overriding("tan", lambda x: x * 3, "CPU")
