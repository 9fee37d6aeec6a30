"""Settings that only the backend reads, imports, a function's own globals, and small state."""

import contextlib
import os
import sys
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..models import Net, call, item_setter, sample, setter
from ..registry import case, harmless

ENTERED = contextlib.ExitStack()


def module_from(source, name="kernels_of_a_case"):
    exec(source, vars(module := types.ModuleType(name)))
    return module


def math_attention():
    ENTERED.enter_context(sdpa_kernel(SDPBackend.MATH))


def heads(f):
    return f((torch.linspace(-9, 9, 512).sin() * 3).reshape(2, 2, 16, 8).bfloat16())


@case
def attention_backend_chosen_around_the_call():
    return lambda q: F.scaled_dot_product_attention(q, q.flip(2), q), heads, math_attention


@case
def attention_backend_chosen_around_a_layer():
    layer = nn.MultiheadAttention(8, 2).bfloat16()
    return lambda q: layer(q[0], q[1], q[1], need_weights=False)[0], heads, math_attention


@harmless
def attention_backend_chosen_with_no_attention():
    return Net(), call, math_attention


@harmless
def attention_backend_of_another_device():
    attend = lambda q: F.scaled_dot_product_attention(q, q, q)  # noqa: E731
    return (
        attend,
        lambda f: f(torch.ones(1, 1, 4, 8, device="cpu")),
        lambda: torch.backends.cuda.enable_cudnn_sdp(False),
    )


def importing():
    sys.modules["kernels_of_a_case"] = module_from("GAIN = 2\ndef act(x): return x.relu() * GAIN")

    def step(x):
        from kernels_of_a_case import act

        return act(x)

    return step


@case
def imported_module_replaced():
    other = module_from("GAIN = 3\ndef act(x): return x.relu() * GAIN")
    return importing(), call, item_setter(sys.modules, "kernels_of_a_case", other)


@harmless
def another_module_imported():
    return importing(), call, item_setter(sys.modules, "unrelated_to_the_case", module_from(""))


def cloned(gain, call_clone):
    """Calls a function, and after the change a clone that has the same code and other globals."""
    first = module_from("GAIN = 2\ndef forward(x): return x * GAIN").forward
    clones = []

    def clone():
        namespace = first.__globals__ if gain is None else {**first.__globals__, "GAIN": gain}
        clones.append(types.FunctionType(first.__code__, namespace))

    def run(f):
        return call(call_clone(clones[0], f is not first) if clones else f)

    return first, run, clone


def compiled_alike(clone, is_compiled):
    return torch.compile(clone, backend=os.environ["MUTATION_BACKEND"]) if is_compiled else clone


@case
def same_code_with_other_globals():
    return cloned(5, compiled_alike)


@harmless
def same_code_with_the_same_globals():
    return cloned(None, compiled_alike)


@case
def same_code_with_other_globals_in_a_nested_frame():
    source = "GAIN = 2\ndef inner(x):\n x = x * GAIN\n graph_break()\n return x + GAIN"
    first = module_from(f"from torch._dynamo import graph_break\n{source}")
    chosen = [first.inner]

    def clone():
        chosen[0] = types.FunctionType(first.inner.__code__, {**vars(first), "GAIN": 5})

    return lambda x: chosen[0](x.sin()), call, clone


@case
def inlined_clone_with_other_globals():
    first = sys.modules["kernels_of_a_case"] = module_from("GAIN = 2\ndef inner(x): return x * GAIN")
    chosen, clone = [first.inner], types.FunctionType(first.inner.__code__, {**vars(first), "GAIN": 5})
    return lambda x: chosen[0](x), call, item_setter(chosen, 0, clone)


def reordering(function):
    state = types.SimpleNamespace(taps={0, 8})
    return lambda x: function(x, state.taps), call, setter(state, "taps", set([8, 0]))  # noqa: C405


@case
def walked_set_reordered():
    return reordering(lambda x, taps: torch.cat([x + it for it in taps]))


@case
def unpacked_set_reordered():
    return reordering(lambda x, taps: x + [*taps][0])  # noqa: RUF015


@case
def copied_set_reordered():
    return reordering(lambda x, taps: x + next(iter(taps | {3})) + (8 in taps))


@harmless
def searched_set_reordered():
    return reordering(lambda x, taps: x + (8 in taps) + len(taps))


def under(context):
    layer = nn.Linear(4, 4)

    def step(x):
        with context:
            return layer(x)

    return step


@case
def stored_autocast_dtype():
    return (
        under(context := torch.autocast("cpu", torch.bfloat16)),
        call,
        setter(context, "fast_dtype", torch.half),
    )


@case
def stored_autocast_disabled():
    return under(context := torch.autocast("cpu")), call, setter(context, "_enabled", False)


@harmless
def stored_autocast_used_elsewhere():
    context = torch.autocast("cpu")
    return under(context), call, lambda: context(torch.sin)(sample())


@case
def method_hidden_on_one_weight():
    layer = nn.Linear(4, 4)
    return lambda x: x @ layer.weight.t(), call, setter(layer.weight, "t", lambda: torch.eye(4))


@case
def method_hidden_on_an_argument():
    x = sample()
    return lambda x: x.relu(), lambda f: f(x), setter(x, "relu", lambda: torch.ones(1))


@harmless
def other_attribute_added_to_a_weight():
    layer = nn.Linear(4, 4)
    return lambda x: x @ layer.weight.t(), call, setter(layer.weight, "group_size", 128)
