"""Steps and guards of any kind, made from the types of their fields in the table of kinds."""

import collections
import contextlib
import functools
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import torch

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import TreeBuilder
from tripguard._engine.kinds import Address, Function, GuardKind, Query
from tripguard._torch import adapter, tensors

from .changes import CHANGES
from .graphs import KEYS, NAMES
from .support import Box
from .tensor_trials import TENSOR_CHANGES, TensorDescription, TensorGraphs
from .trials import Trial


def _items(value):
    return list(dict.items(value)) if isinstance(value, dict) else []


def _size(value):
    return len(value) if type(value) in (list, tuple, dict, set, collections.OrderedDict, str) else 0


# For each type of field, the arguments that are worth trying on a value.
CANDIDATES = {
    bool: lambda _: [False, True],
    int: lambda value: [0, 1, _size(value)],
    str: lambda _: [*NAMES, "x"],
    type: lambda _: [Box],
    range: lambda _: [range(2)],
    object: lambda value: [*KEYS, *[value] * 5 * _core.is_constant(value)],
    type(None): lambda _: [None],
    Address: lambda value: [id(value), id(type(value))],
    Function: lambda _: [len, bool, callable, {}.get],
    Query: lambda _: [functools.partial(int, 1)],
    Callable[[Any, Any], object]: lambda _: [operator.is_],
    frozenset[str]: lambda _: [frozenset(NAMES)],
    frozenset[object]: lambda value: [frozenset(value if type(value) in (set, frozenset) else ())],
    tuple[int, ...]: lambda value: [tuple(range(_size(value)))],
    tuple[object, ...]: lambda value: [*zip(*_items(value), strict=True)] or [()],
    tuple[Address, ...]: lambda value: [tuple(map(id, itertools.chain(*_items(value))))],
    steps.Combine.types["route"]: lambda _: [(), (("local", ("x", 0)), ("attribute", ("a",)))],
    steps.TensorField.types["offset"]: lambda _: [adapter.hooks_step("_backward_hooks").offset],
}

# Kinds whose arguments would never fit a value by chance.
EXAMPLES = {
    guards.Tensor: adapter.metadata_guard,
    guards.MembersInOrder: lambda members: guards.MembersInOrder(tuple(members)),
    guards.DataPointer: tensors.pointer_guard,
    guards.TensorPlace: lambda tensor: guards.TensorPlace(*_core.place_of(tensor)),
    guards.DispatchKeys: lambda keys: guards.DispatchKeys(_core.effective_keys(keys.raw_repr(), False)),
}


def candidates(field, value):
    if typing.get_origin(field) in (types.UnionType, typing.Union):
        return [it for part in typing.get_args(field) for it in candidates(part, value)]
    assert field in CANDIDATES, f"add the type {field} to CANDIDATES"
    return CANDIDATES[field](value)


def fitting(kind, value, random):
    """A guard of this kind that holds of the value, or a step that leads somewhere from it. Else None."""
    choices = [] if kind in EXAMPLES else [candidates(it, value) for it in kind.types.values()]
    assert kind.name in _core.Guard.kinds() + _core.Step.kinds(), f"the engine has no {kind.name}: rebuild it"
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        made = EXAMPLES[kind](value) if kind in EXAMPLES else kind(*map(random.choice, choices))
        builder = TreeBuilder()
        add(builder.root.at(steps.Local("x", 0)), made)
        return None if builder.build().tree.failures({"x": value}, False) else made
    return None


def add(place, made):
    """A step gets a guard on its result, so that a witness has to follow it."""
    if isinstance(made, GuardKind):
        place.require(None, made)
    else:
        place.at(made).require(None, guards.IsNot(id(True)))


_KEYS = torch._C._dispatch_keys(torch.zeros(1))


class RicherGraphs(TensorGraphs):
    def leaf(self):
        rare = (math.nan, complex(0, math.nan), iter((0,)), iter(range(2)), [], _KEYS)
        return self.random.choice(rare) if self.random.random() < 0.3 else super().leaf()


def trial_of(kind, uses):
    """Trials whose trees have this kind wherever it fits. `uses` counts how often that is."""

    class WithKind(TensorDescription):
        def add_more(self, place, value):
            if made := fitting(kind, value, self.random):
                uses[kind] += 1
                self.named.append((value, type(value), _items(value)))
                add(place, made)

    class TrialOfKind(Trial):
        graphs_class, description_class, changes = RicherGraphs, WithKind, CHANGES | TENSOR_CHANGES

    return TrialOfKind
