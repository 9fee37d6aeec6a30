"""Inputs."""

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from ..models import Holder, call, item_setter, sample, setter, update_then_add
from ..registry import case


@case
def inputs_become_same_tensor():
    """One tensor is passed for two arguments, and the first is updated."""
    same = []

    def run(f):
        a = sample()
        return f(a, a if same else sample())

    return update_then_add, run, lambda: same.append(True)


@case
def inputs_become_overlapping_views():
    """Two distinct arguments start sharing storage, and the first is updated."""
    shared = []

    def run(f):
        base = torch.arange(8.0)
        return f(base[:4], (base if shared else base.clone())[2:6])

    return update_then_add, run, lambda: shared.append(True)


@case
def input_storage_offset():
    """The argument becomes a later slice, and the code reads its offset."""
    base = torch.arange(8.0)
    args = [base[:4]]

    def fn(x):
        return x + x.storage_offset()

    return fn, lambda f: f(*args), item_setter(args, 0, base[2:6])


@case
def dynamic_shape_branch():
    """A batch size that has already varied crosses a threshold in the code."""
    sizes = [2, 3, 4]

    def fn(x):
        return x * 2 if x.shape[0] < 6 else x - 1

    return fn, lambda f: [f(sample(n)) for n in sizes], item_setter(sizes, 2, 7)


@case
def dynamic_shape_relation():
    """Two varying sizes that were always equal stop being equal."""
    pairs = [(2, 2), (3, 3), (5, 5)]

    def fn(a, b):
        return a + b if a.shape[0] == b.shape[0] else a - b.sum()

    def run(f):
        return [f(sample(i), sample(j)) for i, j in pairs]

    return fn, run, item_setter(pairs, 2, (5, 6))


def second_view_moves(fn, before, after, mode=torch.enable_grad):
    """Passes base[:4], and a slice of the same base or (for None) of a copy."""
    starts = [before]

    def run(f):
        with mode():
            base = torch.arange(12.0)
            start = starts[0]
            return f(base[:4], base.clone()[2:6] if start is None else base[start : start + 4]), base

    return fn, run, item_setter(starts, 0, after)


@case
def inputs_stop_overlapping():
    """Two arguments that overlapped get separate storage."""
    return second_view_moves(update_then_add, 2, None)


@case
def inputs_overlap_differently():
    """Two arguments overlap by another amount."""
    return second_view_moves(update_then_add, 2, 1)


@case
def inputs_of_one_storage_start_overlapping():
    """Two disjoint views of one tensor come to overlap."""
    return second_view_moves(update_then_add, 6, 2)


@case
def inputs_overlap_under_inference_mode():
    """Two arguments start to overlap, under inference mode."""
    return second_view_moves(lambda a, b: F.relu(a.sub_(3), True) + b, None, 2, torch.inference_mode)


@case
def inputs_overlap_with_item_assignment():
    """Two arguments start to overlap, and the first is written by indexing."""

    def fn(a, b):
        a[2:] = 0
        return a + b

    return second_view_moves(fn, None, 2)


@case
def inputs_overlap_with_out_argument():
    """Two arguments start to overlap, and the first receives a result."""
    return second_view_moves(lambda a, b: torch.neg(torch.ones(4), out=a) + b, None, 2)


@case
def input_becomes_view_of_buffer():
    """The argument becomes a view of a buffer that the code updates."""
    m = Holder(torch.ones(4), lambda x, s: s.mul_(1.5) + x)
    args = [torch.ones(4)]
    return m, lambda f: f(*args), lambda: args.__setitem__(0, m.state[:])


def property_changes(read, before, after):
    m = Holder(before, lambda x, s: x * (1 + read(s)))
    return m, call, setter(m, "state", after)


@case
def tensor_stops_being_a_leaf():
    """A tensor is exchanged for a computed one, and the code reads is_leaf."""
    leaf = torch.ones(4, requires_grad=True)
    return property_changes(lambda s: s.is_leaf, leaf, leaf * 1)


@case
def tensor_gains_a_grad_fn():
    """The same, where the code tests grad_fn."""
    leaf = torch.ones(4, requires_grad=True)
    return property_changes(lambda s: s.grad_fn is None, leaf, leaf * 1)


@case
def tensor_becomes_a_view():
    """A tensor is exchanged for a view with the same metadata, and the code tests _base."""
    return property_changes(lambda s: s._base is None, torch.ones(4), torch.ones(8)[:4])


@case
def tensor_gets_a_larger_storage():
    """The same, where the code reads the size of the storage."""
    return property_changes(lambda s: s.untyped_storage().size(), torch.ones(4), torch.ones(8)[:4])


@case
def tensor_becomes_a_buffer():
    """A tensor is exchanged for one that differs only by the flag that isinstance reads."""
    held = [torch.ones(4)]
    m = Holder(held, lambda x, s: x * (1 + isinstance(s[0], torch.nn.Buffer)))
    return m, call, item_setter(held, 0, torch.nn.Buffer(torch.ones(4)))
