"""Changes that cannot alter the result, and so must not recompile."""

import collections
import copy
import gc
import inspect
import os

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import (
    Config,
    Holder,
    Net,
    applied,
    call,
    double_output,
    item_setter,
    sample,
    setter,
    stepper,
    triple_grad_input,
    two_params,
    update_then_add,
)
from ..registry import harmless


@harmless
def unrelated_attributes():
    """Modules and their classes gain attributes that nothing reads."""
    m = Net()

    def mutate():
        m.note = m.fc1.note = Net.remark = nn.Module.remark = torch.Tensor.remark = "unread"
        Net.helper = Net.__repr__ = lambda self: "Net"

    return m, call, mutate


@harmless
def hooks_added_and_removed():
    """Hooks come and go between two calls."""
    m = Net()

    def mutate():
        m.fc1.register_forward_hook(double_output).remove()
        m.act.register_full_backward_hook(triple_grad_input).remove()
        nn.modules.module.register_module_forward_hook(double_output).remove()

    return m, call, mutate


@harmless
def parameters_get_new_values():
    """Parameters are overwritten, and one is replaced by its like."""
    m = Net()

    def mutate():
        m.load_state_dict(Net().state_dict())
        m.fc2.weight = nn.Parameter(torch.ones(4, 4))

    return m, call, mutate


@harmless
def equal_values():
    """A class attribute and a tuple are replaced by equal objects."""
    Config.bound = int("1000")
    m = Holder((1000, 0.0), lambda x, s: x * s[0] + s[1] + Config().bound)

    def mutate():
        Config.bound, m.state = int("1000"), (int("1000"), float("0"))

    return m, call, mutate


@harmless
def methods_patched_and_restored():
    """Methods are patched and put back by assignment, which leaves them on a subclass."""

    def mutate():
        for cls, name in ((Net, "finish"), (Net, "__call__"), (torch.Tensor, "sigmoid")):
            original = getattr(cls, name)
            setattr(cls, name, lambda self, x: x)
            setattr(cls, name, original)

    net = Net()
    return lambda x: net(x).sigmoid(), call, mutate


@harmless
def method_replaced_by_its_like():
    """A method is replaced by a new function with the same code and an equal closure."""

    def method(gain):
        return lambda self, x: x * gain

    Config.apply = method(2)
    return Holder(Config(), applied), call, setter(Config, "apply", method(2))


@harmless
def fresh_instances():
    """Every call brings a new model and a new settings object."""
    return lambda x, m, s: s.apply(m(x)), lambda f: f(sample(), Net(), Config()).shape == (2, 4), gc.collect


@harmless
def class_made_by_the_code():
    """The code makes a class on each call, and the old ones are collected."""

    def fn(x):
        pair = collections.namedtuple("Pair", "left right")(x, x + 1)
        return pair.left * pair.right

    return fn, call, gc.collect


@harmless
def attribute_written_then_read():
    """The code reads back an attribute that it has just created."""

    def rule(x, state):
        state.last = x + 1
        return state.last * 2

    cfg = Config()
    return Holder(cfg, rule), call, lambda: delattr(cfg, "last")


@harmless
def unrelated_globals_and_variables():
    """A global, an environment variable and an abstract class's registry gain unrelated entries."""
    cfg = Config()

    def fn(x):
        return abs(x) * int(os.getenv("CASE_GAIN", "2")) + isinstance(cfg, collections.abc.Mapping)

    def mutate():
        globals()["unread"] = os.environ["CASE_OTHER"] = "1"
        collections.abc.Mapping.register(Net)

    return fn, call, mutate


@harmless
def read_only_inputs_start_sharing():
    """Two arguments that are only read become views of one tensor."""
    shared = []

    def run(f):
        base = torch.arange(8.0)
        return f(torch.zeros(4), base[:4], (base if shared else base.clone())[2:6])

    return lambda out, a, b: out.add_(a * b), run, lambda: shared.append(True)


@harmless
def disjoint_views_move():
    """Two disjoint views of one tensor, of which one is written, move and stay disjoint."""
    starts = [4]

    def run(f):
        base = torch.arange(12.0)
        return f(base[:4], base[starts[0] : starts[0] + 4])

    return update_then_add, run, item_setter(starts, 0, 8)


@harmless
def optimizer_gets_new_gradients():
    """Every gradient is replaced, and another optimizer is made."""
    params = two_params()
    step, run = stepper(params, torch.optim.Adam(params, foreach=True))

    def mutate():
        torch.optim.Adam(two_params())
        for p in params:
            p.grad = torch.ones(4)

    mutate()
    return step, run, mutate


@harmless
def model_copied_and_traced():
    """The model is copied, and traced by torch.fx, which patches Module for a while."""
    m = Net()
    return m, call, lambda: torch.fx.symbolic_trace(copy.deepcopy(m))


@harmless
def lazy_layer_initialised():
    """A lazy layer changes its class during the first call."""
    m = nn.Sequential(nn.LazyLinear(4))
    return m, lambda f: call(f).shape == (2, 4), gc.collect


@harmless
def sentinel_of_the_standard_library():
    """The code compares its own sentinel with one that no guard can reach."""
    sentinel = object()
    return lambda x: x + (inspect.getattr_static(Config, "gain", sentinel) is sentinel), call, gc.collect
