"""Module structure."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from ..models import Holder, Net, call, double_output, item_setter, setter, with_grads
from ..registry import case


@case
def module_list_appended():
    """A ModuleList grows."""
    layers = nn.ModuleList([nn.Linear(4, 4)])

    def rule(x, state):
        for layer in state:
            x = layer(x)
        return x

    return Holder(layers, rule), call, lambda: layers.append(nn.Tanh())


@case
def module_dict_entry_replaced():
    """A ModuleDict entry is replaced by a layer with another setting."""
    acts = nn.ModuleDict({"main": nn.LeakyReLU(0.1)})
    m = Holder(acts, lambda x, s: s["main"](x))
    return m, call, item_setter(acts, "main", nn.LeakyReLU(0.5))


@case
def sequential_layer_deleted():
    """A layer is deleted from the middle of a Sequential."""
    m = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return m, call, lambda: m.pop(1)


@case
def adapter_disabled():
    """A low-rank adapter is switched off through a property."""

    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.adapters = nn.ModuleDict({"a": nn.Linear(4, 4)})
            self.names = ["a"]

        @property
        def active(self):
            return self.names

        def forward(self, x):
            return super().forward(x) + sum(self.adapters[n](x) for n in self.active)

    m = nn.Sequential(Adapted())
    return m, call, m[0].names.clear


@case
def parametrization_registered():
    """A weight gets a parametrization."""
    m = Net()
    return m, call, lambda: parametrize.register_parametrization(m.fc1, "weight", nn.Tanh())


@case
def weight_norm_applied():
    """Weight normalisation is applied, which changes the gradients."""
    m = Net()
    return m, with_grads(m), lambda: parametrizations.weight_norm(m.fc1)


@case
def pruned_then_updated():
    """A layer is pruned and its underlying weight is then updated."""
    m = Net()

    def mutate():
        prune.l1_unstructured(m.fc1, "weight", amount=0.5)
        m.fc1.weight_orig.data.mul_(2)

    return m, call, mutate


@case
def train_to_eval():
    """One nested BatchNorm switches to eval mode."""
    m = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4)))
    return m, call, m[1][0].eval


def nested_regions():
    class Region(Net):
        forward = torch.compiler.nested_compile_region(Net.forward)

    return nn.Sequential(Region(), Region(), Region())


@case
def nested_region_attribute():
    """An attribute changes on a later one of some layers that share a nested region."""
    m = nested_regions()
    return m, call, setter(m[2], "gain", 3)


@case
def nested_region_hook():
    """A part of such a layer gains a hook."""
    m = nested_regions()
    return m, call, lambda: m[2].act.register_forward_hook(double_output)
