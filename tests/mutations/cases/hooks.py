"""Hooks."""

import collections

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import (
    Holder,
    Net,
    call,
    double_output,
    negate_input,
    sample,
    setter,
    shift_output,
    triple_grad_input,
    with_grads,
)
from ..registry import case


@case
def hook_forward_added():
    """A submodule gets its first forward hook."""
    m = Net()
    return m, call, lambda: m.fc1.register_forward_hook(double_output)


@case
def hook_forward_added_on_root():
    """A compiled Sequential itself gets a forward hook."""
    m = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    return m, call, lambda: m.register_forward_hook(double_output)


@case
def hook_forward_removed():
    """A submodule's only forward hook is removed."""
    m = Net()
    return m, call, m.fc1.register_forward_hook(double_output).remove


@case
def hook_records_activation():
    """A hook that only records an activation is added."""
    m, seen = Net(), []

    def record(module, args, output):
        seen.append(output.detach())

    def run(f):
        seen.clear()
        return call(f), list(seen)

    return m, run, lambda: m.act.register_forward_hook(record)


@case
def hook_pre_added():
    """A submodule gets a forward pre-hook."""
    m = Net()
    return m, call, lambda: m.fc2.register_forward_pre_hook(negate_input)


@case
def hook_backward_added():
    """A submodule gets a full backward hook."""
    m = Net()
    return m, with_grads(m), lambda: m.act.register_full_backward_hook(triple_grad_input)


@case
def hook_backward_removed():
    """A submodule's full backward hook is removed."""
    m = Net()
    return m, with_grads(m), m.act.register_full_backward_hook(triple_grad_input).remove


@case
def hook_global_forward_added():
    """A forward hook is registered for all modules."""

    def hook(module, args, output):
        return output * 2 if isinstance(module, nn.Linear) else None

    return Net(), call, lambda: nn.modules.module.register_module_forward_hook(hook)


@case
def hook_on_parameter_added():
    """A parameter gets a gradient hook."""
    m = Net()
    return m, with_grads(m), lambda: m.fc1.weight.register_hook(lambda g: g * 3)


@case
def hook_saved_tensors_entered():
    """Hooks that rewrite tensors saved for backward become active."""
    x = sample().requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda t: t)

    def run(f):
        return torch.autograd.grad(f(x).sum(), x)

    return lambda t: t.sin(), run, hooks.__enter__


@case
def hook_backward_pre_added():
    """A submodule gets a full backward pre-hook."""
    m = Net()
    return m, with_grads(m), lambda: m.act.register_full_backward_pre_hook(lambda _, g: (g[0] * 3,))


@case
def hook_with_kwargs_added():
    """A submodule's first hook takes keyword arguments."""
    m = Net()
    return m, call, lambda: m.fc1.register_forward_hook(lambda m, a, k, y: y * 2, with_kwargs=True)


@case
def hook_global_pre_added():
    """A forward pre-hook is registered for all modules."""

    def hook(module, args):
        return (-args[0],) if isinstance(module, nn.Tanh) else None

    return Net(), call, lambda: nn.modules.module.register_module_forward_pre_hook(hook)


@case
def hook_global_backward_added():
    """A backward hook is registered for all modules."""

    def hook(module, grad_input, grad_output):
        return (grad_input[0] * 3,) if isinstance(module, nn.Tanh) else None

    m = Net()
    return m, with_grads(m), lambda: nn.modules.module.register_module_full_backward_hook(hook)


@case
def hooks_reordered():
    """A module's hooks run in another order."""
    m = Net()
    first = m.fc1.register_forward_hook(double_output)
    m.fc1.register_forward_hook(shift_output)
    return m, call, lambda: m.fc1._forward_hooks.move_to_end(first.id)


@case
def hook_added_to_module_with_own_call():
    """A module that overrides __call__ gets a hook."""

    class Logged(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x)

    m = nn.Sequential(Logged())
    return m, call, lambda: m[0].register_forward_hook(double_output)


@case
def hook_dict_replaced():
    """A submodule's empty dict of hooks is exchanged for one that has a hook."""
    m = Net()
    return m, call, setter(m.act, "_forward_hooks", collections.OrderedDict({0: double_output}))


@case
def hook_comes_with_a_new_instance_dict():
    """A submodule's whole __dict__ is exchanged for one that has a hook."""
    m = Net()
    attributes = {**vars(m.act), "_forward_hooks": collections.OrderedDict({0: double_output})}
    return m, call, setter(m.act, "__dict__", attributes)


@case
def hook_added_where_attributes_are_walked():
    """A submodule gets its first hook, and the code walks that module's __dict__."""
    net = Net()
    m = Holder(net, lambda x, s: s(x) * len(list(vars(s.act))))
    return m, call, lambda: net.act.register_forward_hook(double_output)
