"""What a graph assumes of the modules that it was captured with, and how they differ from that now."""

import dataclasses
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tripguard import _core
from tripguard._graphs import names
from tripguard._torch.adapter import MODULE_HOOKS

# What was done with a module, as bits. `src/capture/capture.h` has the first three.
READ, RAN, ITERATED, CALLED_OUTSIDE = 1, 2, 4, 8
USE_OF_METHOD = {
    **dict.fromkeys(("_call_impl", "forward"), RAN),
    **dict.fromkeys(("__iter__", "children", "items", "values"), ITERATED),
}

Place = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]
"""A tensor's storage, its offset there, the code of its dtype, its sizes and its strides."""

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_PLAIN = (nn.Parameter, torch.Tensor, type(None))
_NO_HOOKS = ((),) * len(MODULE_HOOKS)
_NOTHING: dict[str, Any] = {}
_OWN_FIELDS = frozenset(vars(nn.Module()))


class Slot(NamedTuple):
    """A parameter or buffer that the graph uses."""

    registry: str
    name: str
    inside: tuple[str, ...]
    """For a subclass such as DTensor, the attributes that lead to the tensor with the memory."""
    place: Place
    address: int
    """Of its storage's memory."""
    dtype: Any
    identity: int
    """The tensor's `id`. It only chooses between the words "moved" and "replaced"."""


@dataclasses.dataclass(eq=False, slots=True)
class Assumed:
    """One module that ran, holds a tensor that was used, or leads to such a module."""

    module: "weakref.ref[nn.Module]"
    slots: list[Slot]
    children: dict[str, "Assumed"]
    training: bool | None = None
    hooks: tuple[tuple[object, ...], ...] | None = None
    """The keys of each dict of hooks."""
    unset: tuple[tuple[str, str], ...] = ()
    """What was None, each with its registry, or with "" for a plain attribute."""
    strayed: tuple[tuple[str, str, bool], ...] = ()
    """For a None that has left its place: each place where it could be set again, and whether it is there."""
    members: tuple[str, ...] | None = None
    """All the names in the registry `members_in`, if it went through them."""
    members_in: str = "_modules"


def registry(module: object, name: str) -> dict[str, Any]:
    """TorchScript keeps these in C++, where no guard can follow."""
    found = module.__dict__.get(name)
    return found if isinstance(found, dict) else _NOTHING


def hooks_in(namespace: dict[str, Any], keys: Iterable[str]) -> tuple[tuple[object, ...], ...]:
    return tuple([tuple(namespace.get(it, ())) for it in keys])


def _inner_tensors(tensor: Any, inside: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield inside, tensor
    if hasattr(type(tensor), "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _inner_tensors(inner, (*inside, name))


class Survey:
    """The modules that a capture has met, and all below them. It keeps them alive, so it must not be kept."""

    def __init__(
        self, met: Iterable[tuple[nn.Module, int]], used: dict[int, int], recording: _core.Recording
    ) -> None:
        """`met` has each module with its bits, and `used` the address of each storage's memory."""
        self._used, self._is_unused = used, recording.has_passed_over
        self._uses: dict[int, int] = {}
        self._modules: dict[int, nn.Module] = {}
        for module, use in met:
            self._modules[key := id(module)] = module
            self._uses[key] = self._uses.get(key, 0) | use
        self._children: dict[int, dict[str, nn.Module]] = {}
        self._held: dict[tuple[int, str, str, tuple[str, ...], int], Any] = {}
        # This runs at each capture, for each module of the model.
        pending = list(self._modules.values())
        for module in pending:
            key, fields = id(module), module.__dict__
            for kind in ("_parameters", "_buffers"):
                if tensors := fields.get(kind):
                    self._note_tensors(key, kind, tensors)
            children = self._children[key] = (
                registry(module, "_modules") if fields.get("_modules") else _NOTHING
            )
            for child in children.values():
                if id(child) not in self._modules and child is not None:
                    self._modules[id(child)] = child
                    pending.append(child)

    def _note_tensors(self, key: int, kind: str, tensors: object) -> None:
        for name, tensor in tensors.items() if isinstance(tensors, dict) else ():
            for inside, it in (((), tensor),) if type(tensor) in _PLAIN else _inner_tensors(tensor):
                if (storage := _core.storage_of(it)) in self._used and not self._is_unused(it):
                    self._held[key, kind, name, inside, storage] = it

    def key(self) -> object:
        """Two captures with equal keys assume the same, unless a module has changed in between."""
        return frozenset(self._uses.items()), frozenset(self._held)

    def storages(self) -> frozenset[int]:
        return frozenset(it[-1] for it in self._held)

    def has_run(self) -> bool:
        return any(it & RAN for it in self._uses.values())

    def roots(self, refer: Callable[[nn.Module], "weakref.ref[nn.Module]"]) -> list[Assumed]:
        """The trees of what is assumed. A module or a tensor that is shared counts where it was used."""
        self._slots: dict[int, list[Slot]] = {}
        for (key, kind, name, inside, storage), it in self._held.items():
            if place := _core.place_of(it):
                self._slots.setdefault(key, []).append(
                    Slot(kind, name, inside, place, self._used[storage], it.dtype, id(it))
                )
        ran = [key for key in self._modules if self._uses.get(key, 0) & RAN]
        self._refer, self._made = refer, dict[int, Assumed | None]()
        self._claimed = {slot.place[:2] for key in ran for slot in self._slots.get(key, ())}
        self._active, self._adopted = set(ran), set[int]()
        for key in ran:
            for child in self._children[key].values():
                self._adopted.add(id(child))
                if isinstance(child, _CONTAINERS) and id(child) not in self._active:
                    self._active.add(id(child))
                    ran.append(id(child))
        made = [self._assume(key) for key in self._modules]
        below = {child for it in made if it for child in it.children.values()}
        return [it for it in made if it and it not in below]

    def _assume(self, key: int) -> Assumed | None:
        if key in self._made:
            return self._made[key]
        self._made[key] = None  # a module may be among its own descendants
        module, uses = self._modules[key], self._uses.get(key, 0)
        slots, children = self._slots.get(key, []), {}
        if slots and not uses & RAN:
            slots = [it for it in slots if it.place[:2] not in self._claimed]
        for name, child in self._children[key].items():
            is_its_own = child is not None and (key in self._active or id(child) not in self._adopted)
            if is_its_own and (assumed := self._assume(id(child))):
                children[name] = assumed
        if not (slots or children or uses & RAN):
            return None
        made = self._made[key] = Assumed(self._refer(module), slots, children)
        if self._children[key] and _goes_through_all(module, uses, children):
            made.members = tuple(self._children[key])
        elif _goes_through_parameters(module, uses, slots):
            made.members, made.members_in = tuple(module._parameters), "_parameters"
        if uses & RAN:
            _add_state(made, module.__dict__, uses)
        return made


def _goes_through_all(module: nn.Module, uses: int, used: Container[str]) -> bool:
    if uses & ITERATED or (uses & RAN and isinstance(module, nn.Sequential)):
        return True
    return isinstance(module, nn.ModuleList) and all(it in used for it in module._modules)


def _goes_through_parameters(module: nn.Module, uses: int, slots: list[Slot]) -> bool:
    if uses & ITERATED:
        return isinstance(module, nn.ParameterList | nn.ParameterDict)
    return isinstance(module, nn.ParameterList) and module._parameters.keys() <= {it.name for it in slots}


def _add_state(assumed: Assumed, fields: dict[str, Any], uses: int) -> None:
    unset = [("", name) for name in fields.keys() - _OWN_FIELDS if fields[name] is None]
    for kind in names.REGISTRIES:
        if (entries := fields.get(kind)) and isinstance(entries, dict):
            unset += [(kind, name) for name, it in entries.items() if it is None]
    assumed.unset = tuple(unset)
    if type(training := fields.get("training")) is bool:
        assumed.training = training
    if not uses & CALLED_OUTSIDE:
        has_hooks = any(map(fields.get, MODULE_HOOKS))
        assumed.hooks = hooks_in(fields, MODULE_HOOKS) if has_hooks else _NO_HOOKS


def paths(root: Assumed, path: str, dotted: str = "") -> Iterator[tuple[Assumed, str, str]]:
    """Each module from this one down, as the program spells it and as `state_dict` does."""
    yield root, path, dotted
    for name, child in root.children.items():
        yield from paths(child, names.attribute(path, name), f"{dotted}{name}.")
