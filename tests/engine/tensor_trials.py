"""The random trials, with tensors in the graphs."""

from typing import ClassVar

import torch

from tripguard._core import Step
from tripguard._torch import layout, tensors

from .changes import CHANGES, assign, change
from .descriptions import STEPS, Description
from .graphs import Graphs
from .trials import Trial

assert layout.connect().problem is None

TENSOR_CHANGES = {}
SHAPES = ((2, 2), (2, 2), (2, 3), (4,), (), (1, 1, 2, 1, 2), (1, 2, 1, 1, 1, 2))


class Subclass(torch.Tensor):
    pass


def guard_for(tensor, sizes=(), strides=()):
    return tensors.tensor_guard(tensor, type(tensor), tensors.raw_keys(tensor), sizes, strides).native()


class TensorGraphs(Graphs):
    def tensor(self):
        made = torch.empty(self.random.choice(SHAPES))
        match self.random.randrange(5):
            case 0:
                made = torch.nn.Parameter(made)
                made.grad = torch.empty_like(made)
            case 1:
                made.requires_grad_()
            case 2:
                made = made[...]  # a view takes requires_grad from its base
        return made

    def leaf(self):
        return self.tensor() if self.random.random() < 0.6 else super().leaf()

    def blueprint(self, old):
        return self.tensor if isinstance(old, torch.Tensor) else super().blueprint(old)


class TensorDescription(Description):
    steps: ClassVar = {
        **STEPS,
        "tensor": [
            *(Step(kind, index) for kind in ("size", "stride") for index in (0, -1)),
            *map(Step, ("grad", "grad", "storage", "storage_offset")),
        ],
    }

    def kind_of(self, value):
        return "tensor" if issubclass(type(value), torch.Tensor) else super().kind_of(value)

    def guards(self, kind, value):
        if kind != "tensor":
            yield from super().guards(kind, value)
            return
        loose = [
            [self.random.choice((it, it, None)) for it in extents]
            for extents in (value.size(), value.stride())
        ]
        yield "tensor", *guard_for(value, *loose).arguments
        yield "unflagged", "flag", None


tensor_change = change("tensor", table=TENSOR_CHANGES)


@tensor_change
def requires_grad(trial, target):
    return assign(target, "requires_grad", not target.requires_grad)


@tensor_change
def base_requires_grad(trial, target):
    return requires_grad(trial, target._base)


@tensor_change
def data_swapped(trial, target):
    target.data = trial.random.choice((target.detach().double(), trial.graphs.tensor()))


@tensor_change
def restrided(trial, target):
    with torch.no_grad():
        trial.random.choice((target.t_, target.squeeze_, lambda: target.unsqueeze_(0)))()


@tensor_change
def resized_by_a_kernel(trial, target):
    torch.zeros(trial.random.choice(SHAPES), out=target.resize_(0))


@tensor_change
def storage_set(trial, target):
    target.set_(torch.empty(32).untyped_storage(), trial.random.randrange(2), target.size(), target.stride())


@tensor_change
def gradient(trial, target):
    if target.is_leaf:
        return assign(target, "grad", trial.random.choice((None, torch.empty_like(target))))
    return None


@tensor_change
def joined_to_a_graph(trial, target):
    target.add_(torch.ones((), requires_grad=True))


@tensor_change
def swapped(trial, target):
    torch.utils.swap_tensors(target, trial.graphs.tensor())


@tensor_change
def dispatch_key_set(trial, target):
    torch._C._set_neg(target, not target.is_neg())


@tensor_change
def tensor_class(trial, target):
    return assign(target, "__class__", Subclass)


@tensor_change
def tensor_attribute(trial, target):
    target.flag = True
    return lambda: delattr(target, "flag")


@tensor_change
def thread_state(trial, _target):
    with trial.random.choice((torch.inference_mode(), torch.autocast("cpu"))):
        trial.compare()


class TensorTrial(Trial):
    graphs_class, description_class = TensorGraphs, TensorDescription
    changes: ClassVar = {
        **TENSOR_CHANGES,
        **{name: CHANGES[name] for name in ("attribute", "dict_item", "sequence_item", "root_replaced")},
    }
