"""What code reads when it gets an attribute or an item, or hands an object to code that we cannot watch."""

import collections
import functools
import gc
import os
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from tripguard import _core
from tripguard._dynamo import operators
from tripguard._dynamo.untraced import steps
from tripguard._dynamo.untraced.facts import ENVIRONMENT, claim_of, is_held_by_guards, title
from tripguard._dynamo.untraced.reads import Reads
from tripguard._objects import owners
from tripguard._objects.lookups import (
    ABSENT,
    finish_import,
    instance_dict,
    is_importable,
    is_mutable,
    lookup,
    members,
    mro,
)

_DICTS: tuple[dict[Any, Any], ...] = ({}, collections.OrderedDict())
_VIEWS: set[type] = {type(view) for it in _DICTS for view in (it.keys(), it.values(), it.items())}
_VIEWS |= {types.MappingProxyType}
_OPERATOR_SPACES = (torch._ops._Ops, torch._ops._OpNamespace, *operators.KINDS)
# C calls these with no instruction of ours to show what it takes from them.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    torch._library.utils.Kernel: ("func",),
}
# The guard on a tensor's layout covers these. Any other use of a tensor may compile in its values.
_LAYOUT = """
    shape size ndim dim numel stride dtype device layout requires_grad is_cuda is_cpu is_meta is_sparse
    element_size is_contiguous is_floating_point is_complex new_empty new_zeros new_ones new_full __class__
"""
LAYOUT = frozenset(_LAYOUT.split())


class Accesses(Reads):
    def __init__(self) -> None:
        super().__init__()
        self.named: dict[object, Any] = {}
        """The roots that have no name in a module, by what they are and the order in which they came."""
        self.names_roots = True
        """True until the backend starts. Another process has come as far when it looks for the graph."""
        self.operators: set[str] = set()
        """The custom operators that have been called."""
        self.functions: set[str] = set()
        """The names of the C functions, tensor methods and operators that have been called."""
        self.texts: set[object] = {"__getattr__"}
        """Those that are part of the program, and so no secret."""
        self.takers: dict[types.CodeType, Callable[[Any], object]] = {}
        """For the functions and generators that C has been given: what becomes of what they give back."""
        self.handled: set[int] = set()
        """The addresses of the operands of the instruction that is running."""
        self.called: set[int] = set()
        """The functions that watched code is known to call, perhaps through an iterator in C."""
        self._copies: dict[int, tuple[object, object]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self.add_root(ENVIRONMENT, ("environment",), is_namespace=True)
        self.named[("environment",)] = ENVIRONMENT

    def call(self, called: Any, given: Sequence[Any], keywords: dict[str, Any]) -> object:
        raise NotImplementedError

    def _call_hook(self, hook: Any, *given: Any) -> None:
        """One in C runs no instruction, as in `__getattr__ = dict.get`."""
        if callable(hook) and type(hook) is not types.FunctionType:
            self.call(hook, given, {})

    def start_at(self, value: Any) -> None:
        """For an object that no read has led to, such as a function that the dispatcher holds."""
        name = None
        if self.names_roots and id(value) not in self.known:
            self._counts[title(value)] += 1
            self.named[name := ("met", title(value), self._counts[title(value)])] = value
        self.add_root(value, name)
        self.open_wrapper(value)

    def open_wrapper(self, value: Any) -> None:
        """So that the function inside is known when C, or the compiler, calls it."""
        if id(value) not in self.known:
            return
        for name in _PARTS.get(type(value), ()):
            self.open_wrapper(part := self.read(value, "attribute", name))
            if name in ("args", "keywords"):
                self.take_whole(part, is_deep=False)
        if type(value) is types.FunctionType and not owners.is_users(value.__globals__.get("__name__")):
            for cell in self.cells_of(value):
                inner = steps.take("attribute", "cell_contents", cell)
                if callable(inner) and id(inner) not in self.known:
                    self.open_wrapper(self.read(cell, "attribute", "cell_contents", is_used=False))

    def cells_of(self, function: types.FunctionType) -> list[types.CellType]:
        closure = self.read(function, "attribute", "__closure__", is_used=False) or ()
        return [self.read(closure, "index", it, is_used=False) for it in range(len(closure))]

    def use_operator(self, used: Any) -> None:
        name = operators.name_of(used)
        self.functions.add(name.partition("::")[2])
        if name in self.operators or operators.is_builtin(used):
            return
        self.operators.add(name)
        if definition := custom_ops.OPDEFS.get(name):
            casts = (it for it in vars(definition) if it.startswith("_autocast"))
            self.use_rules(definition, "_abstract_fn", "_vmap_fn", "_torch_dispatch_fns", *casts)
        entry = simple_registry.singleton.find(name)
        self.use_rules(entry.torch_dispatch_rules, "_data")
        self.use_rules(entry.fake_impl, "kernels")

    def use_rules(self, holder: object, *fields: str) -> None:
        """PyTorch keeps an operator's rules in these fields, and calls them from code that is not watched."""
        self.start_at(holder)
        for field in fields:
            self.take_whole(rules := self.read(holder, "attribute", field))
            self.open_wrapper(rules)

    # Attributes.

    def class_of(self, value: object) -> type:
        kind = type(value)
        if id(value) in self.known:
            self.read(value, "type", is_used=False)
        elif id(kind) not in self.known and is_mutable(kind) and id(kind) not in self.made:
            if issubclass(kind, torch.Tensor) and not owners.is_users(kind.__module__):
                self.start_at(kind := torch.Tensor)  # a fake tensor stands for a plain one
            elif owners.is_users(kind.__module__) and (issubclass(kind, torch.Tensor) or is_importable(kind)):
                self.start_at(kind)
        return kind

    def look_up(self, cls: type, name: str) -> Any:
        if not is_mutable(cls):
            return lookup(cls, name)
        self.open_wrapper(found := self.read(cls, "lookup", name))
        return found

    def special(self, value: object, *names: str) -> bool:
        """Notes the special methods that an operation looks for. True if one is Python, which we will see."""
        cls = self.class_of(value)
        if id(value) in self.known and owners.of_class(cls) is owners.Owner.COMPILER_PART:
            self.take_whole(value, opens_objects=True)  # its Python is not watched
        return any([type(self.look_up(cls, it)) is types.FunctionType for it in names])  # noqa: C419

    def attribute(self, owner: Any, name: str, *, is_hooked: bool = True) -> None:
        if issubclass(type(owner), _OPERATOR_SPACES):
            return
        self.texts.add(name)
        owner = self.viewed(owner) if type(owner) is os.stat_result else owner
        cls = self.class_of(owner)
        if issubclass(cls, torch.Tensor):
            self.functions.add(name)
        elif issubclass(cls, types.ModuleType):
            finish_import(instance_dict(owner), name, owner)
        if cls is super:
            self.inherited(owner.__thisclass__, owner.__self__, name)
        elif is_hooked and type(lookup(cls, "__getattribute__")) is types.FunctionType:
            self.look_up(cls, "__getattribute__")
        elif not self._found_attribute(owner, cls, name) and is_hooked:
            self._call_hook(self.look_up(cls, "__getattr__"), owner, name)
            if issubclass(cls, types.ModuleType):
                self.read(self.own_dict(owner), "key", "__getattr__")
                if hasattr(sys, "lazy_modules") and id(owner) in self.known:
                    self.start_at(sys)  # from 3.15, a `lazy import` gives a package an attribute at once
                    waiting = self.read(self.own_dict(sys), "key", "lazy_modules")
                    self.texts.add(submodule := f"{instance_dict(owner).get('__name__')}.{name}")
                    self.read(waiting, "contains", submodule)

    def _found_attribute(self, owner: Any, cls: type, name: str) -> bool:
        found = self.look_up(cls, name)
        is_data = found is not ABSENT and lookup(type(found), "__set__") is not ABSENT
        if id(owner) not in self.known or name == "__class__":
            return found is not ABSENT
        if issubclass(cls, torch.Tensor) and found is not ABSENT:
            if name == "grad" and owner.is_leaf:
                self.read(owner, "attribute", name)
            elif name not in LAYOUT:
                self.take_whole(owner)
            return True
        if is_data and name == "__dict__":
            self.own_dict(owner)
        elif is_data and type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return self._asked_of_c(owner, name)
        elif is_data:  # a property or the like, whose Python we will see
            if issubclass(type(found), property):
                self._call_hook(found.fget, owner)
            if not self.special(found, "__get__") and not issubclass(type(found), property):
                self._asked_of_c(owner, name)
        elif issubclass(cls, type):
            return self.look_up(owner, name) is not ABSENT or found is not ABSENT
        elif issubclass(cls, types.ModuleType) or _has_plain_attributes(cls):
            return self.read(self.own_dict(owner), "key", name) is not ABSENT or found is not ABSENT
        elif found is ABSENT:  # a threading.local, say
            return self._asked_of_c(owner, name)
        return True

    def _asked_of_c(self, owner: object, name: str) -> bool:
        value, again = (steps.take("attribute", name, owner) for _ in range(2))
        if steps.is_same("attribute", value, again):
            self.open_wrapper(kept := self.read(owner, "attribute", name, value=value))
            self.take_whole(*[kept] * (value is not again))  # the code gets a copy, as of an array's shape
        else:  # it is made anew each time, as an array's `T` is
            self.take_whole(owner, opens_objects=True)
        return value is not ABSENT

    def own_dict(self, owner: Any) -> Any:
        if issubclass(type(owner), type):
            return self.read(owner, "viewed", is_used=False) if is_mutable(owner) else {}
        if not issubclass(type(attributes := instance_dict(owner)), dict) or id(owner) not in self.known:
            return {}
        if issubclass(type(owner), types.ModuleType):
            self.add_root(attributes, is_namespace=True)
        return self.read(owner, "dict", is_used=False)

    def inherited(self, after: type, owner: object, name: str) -> None:
        cls = owner if issubclass(type(owner), type) and after in mro(owner) else self.class_of(owner)  # type: ignore[arg-type]
        order = self.read(cls, "attribute", "__mro__")
        for index in range(order.index(after) + 1, len(order)):
            self.look_up(base := self.read(order, "index", index), name)
            if name in vars(base):
                break

    def store_attribute(self, owner: Any, name: str, value: object) -> None:
        found = lookup(type(owner), name)
        if issubclass(type(owner), type):
            self.write(owner, "lookup", name, value)
        elif type(found) is types.MemberDescriptorType or not _has_plain_attributes(type(owner)):
            self.write(owner, "attribute", name, value)
        if id(owner) in self.known and not issubclass(type(owner), type):
            self.write(self.own_dict(owner), "key", name, value)

    # Items.

    def key(self, key: Any) -> Any:
        """What a guard can hold in its place, or ABSENT."""
        if steps.is_named(key) or type(key) is weakref.ref:
            self.take_whole(*[key] * (type(key) is tuple))
            return key
        if not _inherits_from_object(key, "__hash__") and not issubclass(type(key), torch.Tensor):
            self.take_whole(key, opens_objects=True, compares=True)
            return key if steps.take("call", ((key,), ()), hash) is not ABSENT else ABSENT
        if (
            id(key) not in self.known
            or issubclass(type(key), torch.Tensor)
            or not type(key).__weakrefoffset__
        ):
            return ABSENT
        self.pin(key)
        return steps.WeakKey(key)

    def note_copy(self, copy: object, namespace: object) -> None:
        """`typing.get_type_hints` copies a module's globals to look up one name. Only that name counts."""
        self._copies[id(copy)] = copy, self.viewed(namespace)

    def viewed(self, value: Any) -> Any:
        """The dict, if this is its `keys()`, `values()`, `items()`, a proxy of it, or a noted copy."""
        if type(value) in _VIEWS and issubclass(type(steps.take("viewed", None, value)), dict):
            value = self.read(value, "viewed", is_used=False)
        return self._copies[id(value)][1] if id(value) in self._copies else value

    def item(self, owner: Any, key: Any) -> None:
        """As a builtin container finds it."""
        base = steps.builtin_base(owner := self.viewed(owner))
        if id(owner) not in self.known:
            (self.compare if base else self.take_whole)(key)
        elif base is list and type(key) is int and key < 0:  # the last item of a log, whatever its length
            self.open_wrapper(self.read(owner, "index", key))
        elif base in (list, tuple) and type(key) in (int, bool, slice) and _core.is_constant(key):
            ends = (key.start or 0, key.stop, key.step or 1) if type(key) is slice else (key,)
            needs_length = any(it is None or it < 0 for it in ends)
            chosen = range(self.read(owner, "length", is_used=needs_length))
            for index in chosen[key] if type(key) is slice else [key + len(chosen) * (key < 0)]:
                self.read(owner, "index", index)
            if type(key) is slice and not needs_length and key.stop > len(chosen):
                self.read(owner, "length")
        elif (held := self.key(key)) is ABSENT:
            self.search(owner, key)
        elif issubclass(type(owner), dict):
            self.texts.update([key] * (owner is ENVIRONMENT))
            if (value := self.read(owner, "key", held)) is ABSENT:
                self.special(owner, "__missing__")
            self.open_wrapper(value)
        elif base or type(owner) in (types.MappingProxyType, *weakref.ProxyTypes):
            self.read(owner, "item", held)
        elif steps.is_array(owner) and _core.is_constant(key):
            self.take_whole(self.read(owner, "item", held))
        else:
            self.take_whole(owner, opens_objects=True)
            self.take_whole(key)

    def contains(self, owner: Any, key: Any) -> None:
        """A test for a member assumes only its answer."""
        if issubclass(type(owner), type({}.keys()) | types.MappingProxyType | dict):
            owner = self.viewed(owner)
        is_plain = steps.builtin_base(owner) or type(owner) is types.MappingProxyType
        if is_plain and id(owner) in self.known and (held := self.key(key)) is not ABSENT:
            self.texts.update([key] * (owner is ENVIRONMENT))
            self.read(owner, "contains", held)
        else:
            self.search(owner, key)

    def search(self, owner: Any, key: Any) -> None:
        """For a key that no guard can hold, or a container that the code has made."""
        base = steps.builtin_base(owner)
        is_hashed = base in (dict, collections.OrderedDict, set, frozenset)
        if is_hashed and id(owner) not in self.known:  # its members were hashed on their way in
            self.compare(key)
            return
        self.take_whole(owner, is_deep=False)
        keys = list(base.__iter__(owner)) if is_hashed else [owner]
        if is_hashed and any(it is key for it in keys):
            self.found.add(id(key))
        elif not is_hashed or id(key) in self.known or not issubclass(type(key), torch.Tensor):
            self.compare(key, *keys)

    def measure(self, owner: Any, *, is_for_truth: bool = False) -> None:
        """For `len`, and a test of truth. A log that grows stays true."""
        owner = self.viewed(owner)
        is_array = steps.is_array(owner) and owner.size > 1
        if (
            is_for_truth
            and steps.builtin_base(owner) not in (None, tuple)
            and steps.take("truth", None, owner)
        ):
            self.read(owner, "truth")
        elif steps.builtin_base(owner) or type(owner) is types.MappingProxyType or is_array:
            self.read(owner, "names" if steps.is_namespace(owner) else "length")
        elif steps.is_data(owner) or issubclass(type(owner), torch.Tensor):
            self.take_whole(owner)

    def compare(self, *values: Any) -> None:
        self.take_whole(*values, compares=True)

    def take_whole(
        self,
        *values: Any,
        is_deep: bool = True,
        is_ordered: bool = True,
        opens_objects: bool = False,
        compares: bool = False,
        names: Sequence[str] = (),
    ) -> list[Any]:
        """What goes into C code is assumed whole. Gives the values and their parts.

        Args:
            is_deep: False if the parts only come back to the code that we watch, as in a loop.
            opens_objects: False if the callee reaches objects only through their special methods.
            compares: True if the callee hashes them, or tests them for equality.
            names: The attributes that the callee gets by name.
        """
        pending, met, seen = list(values), list(values), set()
        for value in map(self.viewed, pending):
            if id(value) in seen or (claim := claim_of(value)) == "exact":
                continue
            seen.add(id(value))
            by_identity = claim == "layout" or (claim == "type" and is_equal_only_to_itself(value))
            if compares and by_identity and id(value) in self.known:
                self.pin(value)
                continue
            parts = [] if is_held_by_guards(value) else self._parts(value, is_ordered, opens_objects)
            for name in names:
                start = len(self.recent)
                self.attribute(value, name)
                parts += [it.value for it in self.recent[start:]]
            met += parts
            pending += parts if is_deep else ()
            if is_deep and type(value) in (types.FunctionType, types.GeneratorType):
                code = value.__code__ if type(value) is types.FunctionType else value.gi_code
                self.takers[code] = functools.partial(
                    self.take_whole, opens_objects=opens_objects, compares=compares, names=names
                )
        return met

    def _parts(self, value: Any, is_ordered: bool, opens_objects: bool) -> list[Any]:
        kind, base = type(value), steps.builtin_base(value)
        if kind in _PARTS or (kind is types.BuiltinMethodType and claim_of(value) == "type"):
            self.open_wrapper(value)
            names = _PARTS.get(kind, ("__self__", "__name__"))
            parts = [self.read(value, "attribute", it) for it in names]
            return parts[:1] if kind is types.MethodType else parts
        if id(value) not in self.known:
            if base is None:  # an iterator in C holds what it will give
                return (
                    gc.get_referents(value) if is_iterator(value) and kind is not types.GeneratorType else []
                )
            copy = steps.take("copy", None, value)
            return [*copy, *copy.values()] if type(copy) is dict else list(copy)
        if base or kind is types.MappingProxyType:
            return self._items(value, base, is_ordered)
        if issubclass(kind, torch.Tensor):
            self.pin(value, "version")
        elif steps.is_data(value):
            self.read(value, "bytes")
        elif kind is types.FunctionType:
            self.open_wrapper(value)
        elif issubclass(kind, BaseException):
            return [self.own_dict(value), self.read(value, "attribute", "args")]
        elif opens_objects and (slots := _slots_of(kind)):
            return [self.own_dict(value), *(self.read(value, "attribute", it) for it in slots)]
        elif type(instance_dict(value)) is dict and owners.of_class(kind) is not owners.Owner.PYTORCH:
            for name in _constants_of(kind) if opens_objects else ():
                self.look_up(self.class_of(value), name)
            return [self.own_dict(value)] if opens_objects or not is_mutable(kind) else []
        elif not issubclass(kind, torch.nn.Module) and (
            opens_objects or not owners.is_users(kind.__module__)
        ):
            self.pin(value)  # nothing shows what is read of it
        return []

    def _items(self, value: Any, base: Any, is_ordered: bool) -> list[Any]:
        if steps.is_namespace(value):
            return self._each(value, "key", self.read(value, "names"))
        copy = steps.take("copy", None, value)
        is_dict, is_plain = type(copy) is dict, type(value) in (dict, list, tuple, set, frozenset)
        if (
            is_plain
            and value is not ENVIRONMENT
            and _core.is_constant(tuple(copy.items()) if is_dict else copy)
        ):
            self.read(value, "members" if base in (set, frozenset) and not is_ordered else "contents")
            return []
        if base not in (dict, collections.OrderedDict, list, tuple):
            return self._items(self.read(value, "copy"), type(copy), is_ordered)
        if is_dict and not _core.is_constant(tuple(copy)):
            return self._items(self.read(value, "entries"), tuple, is_ordered)
        self.read(value, "keys" if is_dict else "length")
        self.texts.update(copy if value is ENVIRONMENT else ())
        return self._each(value, "key", copy) if is_dict else self._each(value, "index", range(len(copy)))

    def _each(self, owner: Any, step: steps.Step, keys: Any) -> list[Any]:
        parts = [self.read(owner, step, it) for it in keys]
        for part in parts:
            self.open_wrapper(part)
        return parts


def _inherits_from_object(value: object, method: str) -> bool:
    return lookup(type(value), method) is vars(object)[method]


def is_equal_only_to_itself(value: object) -> bool:
    return _inherits_from_object(value, "__eq__")


def is_iterator(value: object) -> bool:
    return type(lookup(type(value), "__next__")) is types.WrapperDescriptorType


def _has_plain_attributes(cls: type) -> bool:
    """Whether C finds its instances' attributes in the usual way."""
    methods = (vars(it).get("__getattribute__") for it in mro(cls))
    return _core.is_generic_getattr(next(it for it in methods if type(it) is types.WrapperDescriptorType))


def _slots_of(cls: type) -> list[str]:
    """Empty if a base in C has state of its own."""
    bases = [members(it) for it in mro(cls)[:-1]] if all(map(is_mutable, mro(cls)[:-1])) else []
    return [name for it in bases for name in it if type(it[name]) is types.MemberDescriptorType]


def _constants_of(cls: type) -> list[str]:
    """The plain values that instances get from the user's classes."""
    bases = [members(it) for it in mro(cls) if is_mutable(it) and owners.of_class(it) in owners.USERS]
    return [name for it in bases for name, value in it.items() if claim_of(value) == "exact"]
