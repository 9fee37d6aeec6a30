"""Custom autograd functions."""

import torch
import torch.utils.checkpoint

from ..models import Holder, setter, with_grads
from ..registry import case


def doubling(with_setup_context):
    class Double(torch.autograd.Function):
        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    if with_setup_context:
        Double.forward = staticmethod(lambda x: x * 2)
        Double.setup_context = staticmethod(lambda ctx, inputs, output: None)
    else:
        Double.forward = staticmethod(lambda ctx, x: x * 2)
    return Double


def triple_backward(ctx, grad):
    return grad * 3


def backward_replaced(function, target):
    m = Holder(function, lambda x, s: s.apply(x))
    return m, with_grads(m), setter(target, "backward", staticmethod(triple_backward))


@case
def autograd_backward_replaced():
    """The backward of an autograd function is replaced."""
    function = doubling(with_setup_context=False)
    return backward_replaced(function, function)


@case
def autograd_backward_replaced_with_setup_context():
    """The backward of an autograd function that has a setup_context is replaced."""
    function = doubling(with_setup_context=True)
    return backward_replaced(function, function)


@case
def autograd_apply_overridden():
    """An autograd function gains a forward that it used to inherit."""
    child = type("Child", (doubling(with_setup_context=True),), {})
    m = Holder(child, lambda x, s: s.apply(x))
    return m, with_grads(m), setter(child, "forward", staticmethod(lambda x: x * 5))


@case
def autograd_backward_closure_rebound():
    """A closure variable of a backward changes."""
    function, gain = doubling(with_setup_context=True), 2
    function.backward = staticmethod(lambda ctx, grad: grad * gain)

    def mutate():
        nonlocal gain
        gain = 3

    m = Holder(function, lambda x, s: s.apply(x))
    return m, with_grads(m), mutate


@case
def autograd_stored_apply_exchanged():
    """A stored apply is exchanged for that of a function with another backward."""
    first, second = doubling(with_setup_context=True), doubling(with_setup_context=True)
    second.backward = staticmethod(triple_backward)
    m = Holder(first.apply, lambda x, s: s(x))
    return m, with_grads(m), setter(m, "state", second.apply)
