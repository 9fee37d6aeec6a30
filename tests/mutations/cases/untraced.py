"""Python that runs when the backend traces, and not when Dynamo does."""

import contextvars
import functools
import os
import threading
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import allow_in_graph, nonstrict_trace
from torch.utils._pytree import tree_map_only

from ..models import call, item_setter, sample, setter
from ..registry import case, harmless

TEMPERATURE = 1
CALLS = 0
KEPT = []


def attention():
    layer = nn.MultiheadAttention(4, 2)
    return lambda x: layer(x, x, x, need_weights=False)[0]


def gradient(f):
    x = sample().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)


def opaque(function):
    function = allow_in_graph(function)
    return lambda x: function(x) + 1


@case
def attention_kernel_replaced_under_a_layer():
    original = F.scaled_dot_product_attention
    sharper = lambda q, k, v, *_, **__: original(q, k, v, scale=9.0)  # noqa: E731
    return attention(), call, setter(F, "scaled_dot_product_attention", sharper)


@case
def setting_of_a_replaced_attention_kernel():
    original, settings = F.scaled_dot_product_attention, types.SimpleNamespace(scale=1.0)
    F.scaled_dot_product_attention = lambda q, k, v, *_, **__: original(q, k, v, scale=settings.scale)
    return attention(), call, setter(settings, "scale", 9.0)


@case
def relu_replaced_under_a_layer():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU()), call, setter(torch, "relu", torch.tanh)


@case
def tensor_method_replaced_under_a_functional():
    return lambda x: F.softmax(x, -1), call, setter(torch.Tensor, "softmax", lambda x, dim: x.tanh())


@case
def private_kernel_replaced_under_a_functional():
    return lambda x: F.silu(x), call, setter(torch._C._nn, "silu", torch.tanh)


@case
def kernel_replaced_behind_a_module_getattr():
    return lambda x: F.dropout(x, 0.0), call, setter(torch._VF, "dropout", lambda x, *_: x * 2)


@case
def kernel_replaced_behind_a_boolean_dispatch():
    return lambda x: F.max_pool1d(x, 2), call, setter(torch, "max_pool1d", lambda x, *_: x[:, :2])


@case
def kernel_replaced_under_a_tensor_method():
    return lambda x: x.norm(), call, setter(torch, "norm", lambda x, *_, **__: x.sum())


@case
def defaults_of_a_functional():
    return lambda x: F.leaky_relu(x), call, setter(F.leaky_relu, "__defaults__", (0.5, False))


@case
def untraced_keyword_default():
    def scaled(x, *, gain=2):
        return x * gain

    return opaque(scaled), call, item_setter(scaled.__kwdefaults__, "gain", 3)


@case
def untraced_global():
    return opaque(lambda x: x / TEMPERATURE), call, item_setter(globals(), "TEMPERATURE", 4)


@case
def untraced_cell():
    gain = 2

    def change():
        nonlocal gain
        gain = 3

    return opaque(lambda x: x * gain), call, change


@case
def untraced_helper_replaced():
    helpers = types.SimpleNamespace(act=lambda x: x.relu())
    return opaque(lambda x: helpers.act(x)), call, setter(helpers, "act", lambda x: x.tanh())


@case
def untraced_setting_behind_a_getter():
    class Settings:
        def __init__(self):
            self.table = {"gain": 2}

        @property
        def gain(self):
            return self.table["gain"]

    settings = Settings()

    def current():
        return settings

    def scaled(x):
        found = current()
        return x * found.gain

    return opaque(scaled), call, item_setter(settings.table, "gain", 3)


@case
def untraced_class_attribute_hidden():
    settings = type("Settings", (), {"gain": 2})()
    return opaque(lambda x: x * settings.gain), call, setter(settings, "gain", 3)


@case
def untraced_key_added():
    options = {}
    return opaque(lambda x: x * options.get("gain", 2)), call, item_setter(options, "gain", 3)


@case
def untraced_attribute_added():
    settings = types.SimpleNamespace()
    return opaque(lambda x: x * getattr(settings, "gain", 2)), call, setter(settings, "gain", 3)


@case
def untraced_list_extended():
    gains = [2]
    return opaque(lambda x: x * sum(gains)), call, lambda: gains.append(1)


@case
def untraced_module_setting():
    inner = nn.Sequential(nn.Tanh(), nn.LeakyReLU(0.1))
    return opaque(lambda x: inner(x)), call, setter(inner[1], "negative_slope", 0.7)


@case
def untraced_partial_keyword():
    act = functools.partial(F.leaky_relu, negative_slope=0.1)
    return opaque(lambda x: act(x)), call, item_setter(act.keywords, "negative_slope", 0.7)


@case
def untraced_environment_variable():
    return opaque(lambda x: x * int(os.getenv("GAIN", "2"))), call, item_setter(os.environ, "GAIN", "3")


@case
def untraced_thread_local():
    local = threading.local()
    local.gain = 2
    return opaque(lambda x: x * local.gain), call, setter(local, "gain", 3)


@case
def untraced_context_variable():
    gain = contextvars.ContextVar("gain", default=2)
    return opaque(lambda x: x * gain.get()), call, lambda: gain.set(3)


@case
def untraced_backward_setting():
    settings = types.SimpleNamespace(gain=1)

    @allow_in_graph
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, incoming):
            return -settings.gain * incoming

    return lambda x: Reverse.apply(x) * 2, gradient, setter(settings, "gain", 3)


@case
def nonstrict_function_setting():
    settings = types.SimpleNamespace(gain=2)
    scaled = nonstrict_trace(lambda x: x * settings.gain)
    return lambda x: scaled(x) + 1, call, setter(settings, "gain", 3)


@case
def constant_result_setting():
    settings = types.SimpleNamespace(gain=2)

    @torch.compiler.assume_constant_result
    def gain():
        return settings.gain

    return lambda x: x * gain(), call, setter(settings, "gain", 3)


def rounding():
    @torch.library.custom_op("cases::rounded", mutates_args=())
    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    rounded.register_fake(torch.empty_like)
    rounded.register_autograd(lambda _, incoming: incoming)
    return rounded


def defined(kernel, key):
    KEPT.append(library := torch.library.Library("cases", "FRAGMENT"))
    library.define("defined(Tensor x) -> Tensor")
    library.impl("defined", kernel, key)
    return lambda x: torch.ops.cases.defined(x) * 2


@case
def custom_operator_backward_replaced():
    rounded = rounding()
    return lambda x: rounded(x) * 2, gradient, lambda: rounded.register_autograd(lambda _, it: it / 2)


@case
def custom_operator_backward_setting():
    rounded, settings = rounding(), types.SimpleNamespace(gain=1)
    rounded.register_autograd(lambda _, incoming: incoming * settings.gain)
    return lambda x: torch.ops.cases.rounded(x) * 2, gradient, setter(settings, "gain", 3)


@case
def custom_operator_fake_replaced():
    rounded = rounding()

    def widen():
        rounded.register_kernel("cpu")(lambda x: x.round().repeat(1, 2))
        rounded.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[1] * 2))

    def function(x):
        return (y := rounded(x)) * y.shape[1]

    return function, call, widen


@case
def custom_operator_gains_an_autocast_rule():
    rounded = rounding()

    def run(f):
        with torch.autocast("cpu"):
            return call(f)

    return lambda x: rounded(x) * 2, run, lambda: rounded.register_autocast("cpu", torch.bfloat16)


@case
def composite_kernel_setting():
    settings = types.SimpleNamespace(gain=2)
    return (
        defined(lambda x: x * settings.gain, "CompositeImplicitAutograd"),
        call,
        setter(settings, "gain", 3),
    )


@case
def composite_kernel_replaced():
    def replace():
        KEPT[-1].impl("defined", lambda x: x.cos(), "CompositeImplicitAutograd", allow_override=True)

    return defined(lambda x: x.sin(), "CompositeImplicitAutograd"), call, replace


@case
def defined_operator_backward_setting():
    function, settings = defined(lambda x: x.round(), "CPU"), types.SimpleNamespace(gain=1)
    torch.library.register_fake("cases::defined", torch.empty_like)
    torch.library.register_autograd("cases::defined", lambda _, incoming: incoming * settings.gain)
    return function, gradient, setter(settings, "gain", 3)


def wrapped_tensors(handlers):
    class Wrapped(torch.Tensor):
        gain = 1

        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

        def __init__(self, inner):
            self.inner = inner

        def __tensor_flatten__(self):
            return ["inner"], None

        @staticmethod
        def __tensor_unflatten__(parts, *_):
            return Wrapped(parts["inner"])

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            result = handlers.get(operator, operator)(
                *tree_map_only(cls, lambda it: it.inner, args), **kwargs
            )
            return cls(result * cls.gain if operator is torch.ops.aten.sin.default else result)

    return Wrapped, lambda f: f(Wrapped(sample())).inner


@case
def dispatch_setting():
    wrapped, run = wrapped_tensors({})
    return lambda x: x.sin(), run, setter(wrapped, "gain", 3)


@case
def dispatch_handler_added():
    _, run = wrapped_tensors(handlers := {})
    return lambda x: x.sin(), run, item_setter(handlers, torch.ops.aten.sin.default, torch.cos)


@case
def dispatch_handler_replaced_in_a_large_table():
    handlers = dict.fromkeys(range(100), abs) | {torch.ops.aten.sin.default: lambda x: x.tanh()}
    _, run = wrapped_tensors(handlers)
    return lambda x: x.sin(), run, item_setter(handlers, torch.ops.aten.sin.default, torch.cos)


@harmless
def untraced_counters_and_caches():
    stats, table, seen = types.SimpleNamespace(calls=0), {"calls": 0}, {}

    class Meter:
        def __init__(self):
            self.calls, self.shapes = 0, []

        def note(self, x):
            self.calls = self.calls + 1
            self.shapes.append(x.ndim)

    meter = Meter()

    def counted(x):
        global CALLS
        CALLS += 1
        stats.calls += 1
        table["calls"] = table["calls"] + 1
        if (key := x.ndim) not in seen:
            seen[key] = 2
        meter.note(x)
        return x * seen[key]

    return opaque(counted), call, lambda: counted(torch.ones(3))


@harmless
def untraced_neighbours_changed():
    settings, options = types.SimpleNamespace(gain=2, step=0), {"shift": 1, "step": 0}

    def change():
        settings.step = options["step"] = settings.other = options["other"] = 1

    return opaque(lambda x: x * settings.gain + options["shift"]), call, change


@harmless
def untraced_helper_made_again():
    def make():
        return lambda x: x.relu()

    helpers = types.SimpleNamespace(act=make())
    return opaque(lambda x: helpers.act(x)), call, setter(helpers, "act", make())


@harmless
def unused_kernel_replaced():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU()), call, setter(torch, "sigmoid", torch.tanh)


@harmless
def custom_operator_gets_another_kernel_for_its_device():
    rounded = rounding()
    return lambda x: rounded(x) * 2, call, lambda: rounded.register_kernel("cpu")(lambda x: x.round())


@case
def untraced_setting_that_has_a_setter():
    class Settings:
        gain = 2

        def view(self, gain):
            self.gain = gain

    settings = Settings()
    settings.view(2)

    def scaled(x):
        found = settings
        return x.view(-1) * found.gain

    return opaque(scaled), call, lambda: settings.view(3)


@harmless
def untraced_cache_of_the_last_call():
    cache = types.SimpleNamespace(rank=None, gain=None)

    def scaled(x):
        if cache.rank != x.ndim:
            cache.rank = x.ndim
            cache.gain = x.ndim * 2
        return x * cache.gain

    return opaque(scaled), call, lambda: scaled(torch.ones(3))
