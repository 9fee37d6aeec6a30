"""Tensor subclasses."""

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import Holder, call, sample, setter
from ..registry import case


class Scaled(nn.Parameter):
    gain = 2


def scaled_product(x, w):
    return x * w * w.gain if isinstance(w, Scaled) else x * w


@case
def subclass_replaces_parameter():
    """A plain parameter is replaced by a subclass with equal metadata."""
    m = Holder(nn.Parameter(torch.ones(4)), scaled_product)
    return m, call, setter(m, "state", Scaled(torch.ones(4)))


@case
def subclass_class_attribute():
    """A class attribute of a parameter subclass changes."""
    m = Holder(Scaled(torch.ones(4)), scaled_product)
    return m, call, setter(Scaled, "gain", 3)


@case
def subclass_inner_tensor_changed():
    """A wrapper subclass's inner tensor is replaced by one of another shape."""

    class Packed(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, values, scale):
            return torch.Tensor._make_wrapper_subclass(cls, values.shape)

        def __init__(self, values, scale):
            self.payload, self.scale = values, scale

        def __repr__(self):
            return "Packed"

        def __tensor_flatten__(self):
            return ["payload", "scale"], None

        @staticmethod
        def __tensor_unflatten__(inner, meta, size, stride):
            return Packed(inner["payload"], inner["scale"])

        @classmethod
        def __torch_dispatch__(cls, func, kinds, args=(), kwargs=None):
            def unpack(t):
                return t.payload * t.scale / t.scale.numel() if isinstance(t, cls) else t

            return func(*map(unpack, args), **(kwargs or {}))

    m = Holder(Packed(torch.ones(4), torch.ones(1)), lambda x, s: x + s)
    return m, call, setter(m.state, "scale", torch.ones(4))


@case
def subclass_torch_function_replaced():
    """A tensor subclass gains a __torch_function__."""

    def doubling(cls, func, kinds, args=(), kwargs=None):
        if func is torch.sin:
            return torch.ones(2, 4)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    x = Scaled(sample())
    return lambda t: torch.sin(t), lambda f: f(x), setter(Scaled, "__torch_function__", classmethod(doubling))
