"""Object lifetime."""

import gc
import types

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import Holder, Probe, call, times_gain
from ..registry import case


def reallocate(make, address):
    """Return make(), preferring an object that lands on a freed address."""
    made = [make()]
    while id(made[-1]) != address and len(made) < 5000:
        made.append(make())
    return made[-1]


@case
def address_reused_by_object():
    """A settings object is freed and another is allocated in its place."""
    m = Holder(types.SimpleNamespace(gain=2), times_gain)

    def mutate():
        address, m.state = id(m.state), None
        m.state = reallocate(lambda: types.SimpleNamespace(gain=3), address)

    return m, call, mutate


@case
def address_reused_by_parameter():
    """A parameter is freed and one of another shape is allocated in its place."""
    m = Probe()

    def mutate():
        address, m.weight = id(m.weight), None
        gc.collect()
        m.weight = reallocate(lambda: nn.Parameter(torch.ones(3, 4), False), address)

    return m, call, mutate
