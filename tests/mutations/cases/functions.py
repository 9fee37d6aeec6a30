"""Functions, closures and namespaces."""

import builtins
import sys
import types

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from ..models import Config, Holder, Net, applied, call, item_setter, setter, times_gain
from ..registry import case, harmless

GAIN = 2


@case
def closure_cell_rebound():
    """A closure variable of a helper is rebound."""
    gain = 2

    def mutate():
        nonlocal gain
        gain = 3

    return Holder(None, lambda x, s: x * gain), call, mutate


@case
def function_code_replaced():
    """A helper's __code__ is replaced, as hot reloaders do."""

    def rule(x, state):
        return x * 2

    return Holder(None, rule), call, setter(rule, "__code__", (lambda x, s: x - 1).__code__)


@case
def method_code_replaced():
    """A method's __code__ is replaced, as hot reloaders do."""
    new = (lambda self, x: x - 1).__code__
    return Holder(Config(), applied), call, setter(Config.apply, "__code__", new)


@case
def function_defaults_replaced():
    """A helper's __defaults__ is replaced."""

    def rule(x, state, gain=2):
        return x * gain

    return Holder(None, rule), call, setter(rule, "__defaults__", (3,))


@case
def function_same_code_new_closure():
    """A helper is exchanged for one with the same code and another closure."""

    def make(gain):
        return lambda x, s: x * gain

    m = Holder(None, make(2))
    return m, call, setter(m, "rule", make(3))


@case
def function_same_code_new_defaults():
    """A helper is exchanged for one with the same code and other defaults."""
    first, second = (lambda x, s, gain=gain: x * gain for gain in (2, 3))
    m = Holder(None, first)
    return m, call, setter(m, "rule", second)


@case
def global_rebound():
    """A global read by a helper is rebound."""
    return Holder(None, lambda x, s: x * GAIN), call, item_setter(globals(), "GAIN", 3)


@case
def global_shadows_builtin():
    """A new global hides a builtin."""
    return lambda x: abs(x), call, item_setter(globals(), "abs", torch.sin)


@case
def builtin_rebound():
    """A function installed in the builtins module is rebound."""
    builtins.site_op = torch.sin

    def fn(x):
        return site_op(x)  # noqa: F821

    return fn, call, setter(builtins, "site_op", torch.cos)


@case
def python_module_attribute():
    """An attribute of a settings module is assigned."""
    settings = types.ModuleType("settings")
    settings.gain = 2
    return Holder(settings, times_gain), call, setter(settings, "gain", 3)


@case
def torch_functional_patched():
    """A torch.nn.functional function used by a stock layer is patched."""
    m = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    return m, call, setter(F, "gelu", lambda x, approximate: x.relu())


@case
def tensor_method_patched():
    """A method of torch.Tensor is patched."""
    return lambda x: x.sigmoid(), call, setter(torch.Tensor, "sigmoid", lambda t: t.tanh())


@case
def method_code_replaced_with_other_parameters():
    """A method's __code__ is replaced by one that names its parameters differently."""
    new = (lambda this, value: value - 1).__code__
    return Holder(Config(), applied), call, setter(Config.apply, "__code__", new)


@case
def forward_code_replaced():
    """The __code__ of a submodule's forward is replaced."""
    return nn.Sequential(Net()), call, setter(Net.forward, "__code__", (lambda self, x: x - 1).__code__)


@case
def function_same_code_new_globals():
    """A helper is exchanged for one with the same code and other globals."""
    code = (lambda x, s: x * GAIN).__code__
    m = Holder(None, types.FunctionType(code, {**globals(), "GAIN": 2}))
    return m, call, setter(m, "rule", types.FunctionType(code, {**globals(), "GAIN": 3}))


@case
def function_kwdefaults_changed():
    """A keyword-only default of a method changes."""

    def apply(self, x, *, gain=2):
        return x * gain

    Config.apply = apply
    return Holder(Config(), applied), call, item_setter(apply.__kwdefaults__, "gain", 3)


@case
def unbound_tensor_method_exchanged():
    """A variable that holds Tensor.sin is given Tensor.cos."""
    m = Holder(torch.Tensor.sin, lambda x, s: s(x))
    return m, call, setter(m, "state", torch.Tensor.cos)


@case
def checkpoint_function_exchanged():
    """A variable that holds torch's checkpoint is given another function."""
    m = Holder(torch.utils.checkpoint.checkpoint, lambda x, s: s(torch.sin, x, use_reentrant=False))
    return m, call, setter(m, "state", lambda f, x, use_reentrant: f(x) * 2)


@case
def global_shadows_builtin_of_helper():
    """A new global of another module hides a builtin that a helper uses."""
    helpers = sys.modules["helpers"] = types.ModuleType("helpers")  # PyTorch 2.13 imports it by name
    exec("def rule(x, state): return abs(x)", vars(helpers))
    return Holder(None, helpers.rule), call, setter(helpers, "abs", torch.sin)


@case
def tensor_operator_patched():
    """An operator of torch.Tensor is patched."""
    return lambda x: x @ x.t(), call, setter(torch.Tensor, "__matmul__", lambda a, b: a.mm(b) * 2)


@case
def tensor_python_method_patched():
    """A method that torch.Tensor implements in Python is patched."""
    return lambda x: x.norm(), call, setter(torch.Tensor, "norm", lambda t: t.sum())


@case
def tensor_method_added_by_user_replaced():
    """A method that the user added to torch.Tensor is replaced."""
    torch.Tensor.squash = lambda t: t.tanh()
    return lambda x: (x + 1).squash(), call, setter(torch.Tensor, "squash", lambda t: t.sin())


@case
def metaclass_constant_changed():
    """A constant that a class gets from its metaclass is assigned."""
    Meta = type("Meta", (type,), {"depth": 2})
    return Holder(Meta("Kind", (), {}), lambda x, s: x * s.depth), call, setter(Meta, "depth", 5)


@case
def no_grad_decorator_replaced():
    """A function is replaced by the same one, decorated with enable_grad in place of no_grad."""

    def square(x):
        return x * x

    def run(function):
        return function(torch.ones(3, requires_grad=True)).requires_grad

    m = Holder(torch.no_grad()(square), lambda x, s: s(x))
    return m, run, setter(m, "state", torch.enable_grad()(square))


@case
def constant_among_the_builtins_changed():
    """A constant that the program has put among the builtins is assigned."""
    builtins.GAIN_OF_A_CASE = 2
    return eval("lambda x: x * GAIN_OF_A_CASE"), call, setter(builtins, "GAIN_OF_A_CASE", 3)


@harmless
def globals_that_are_assigned_hold_one_object():
    """Two globals that the code assigns, one of them new, come to hold the same number."""
    scope = {"OLD": 0}
    exec("def f(x):\n    global OLD, NEW\n    OLD, NEW = 1, 2\n    return x + 1", scope)
    return scope["f"], call, lambda: scope.update(OLD=5, NEW=5)
