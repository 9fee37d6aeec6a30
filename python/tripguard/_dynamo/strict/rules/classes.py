"""Guards on what a class's attributes resolve to, and on its bases.

Stock pins the class of each object by address, so these guards hang on the class itself, once for
all of its instances. Other modules say which lookups the trace made, through `rely_on`.
"""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from tripguard._engine import guards, steps
from tripguard._objects import lookups, owners
from tripguard._objects.lookups import ABSENT, instance_dict, is_importable, is_mutable, lookup, members, mro

from ..framework import GuardCursor, Label, Trace, assumed, strict_guard
from . import values

_C_CALLABLES = (types.BuiltinFunctionType, *lookups.C_DESCRIPTORS)
_BOUND = {types.MethodType: ("__func__", "__self__"), functools.partial: ("func", "args", "keywords")}


class Use(enum.IntEnum):
    """How the trace used what it found, and so how much of it must be guarded here."""

    TRACED = 0  # Read through a source, so stock guards plain values, defaults and closures.
    OPAQUE = 1  # Run while the graph was made; its state may well change as it runs.
    FOLDED = 2  # Read with no source, so stock guards nothing.
    CONSTANT = 3  # Part of a constant, so even the attributes of objects in it are compiled in.


def rely_on(cls: type, *names: str, existing: bool, use: Use = Use.TRACED) -> None:
    """Note lookups on `cls`. `existing` says that the class is known to be older than the trace."""
    record = assumed()
    requests, request = record.scratch.class_requests, (id(cls), names, existing, use)
    if request in requests or not is_mutable(cls):  # each layer repeats those of the first
        return
    requests.add(request)
    record.classes.add(id(cls))
    record.scratch.noted_classes[id(cls)] = cls
    if existing:
        record.scratch.existing_classes.add(id(cls))
    uses = record.scratch.class_uses
    for name in names:
        key = id(cls), name
        if uses.get(key, -1) < use:
            uses[key] = use
            record.class_lookups.add(key)
            if use >= Use.FOLDED:
                record.folded_members.add(key)


def lasting_classes(trace: Trace) -> dict[int, type]:
    """The noted classes, by id, less those that the traced code makes anew on each call."""
    scratch = trace.assumed.scratch
    noted = scratch.noted_classes.values()
    existing = [cls for cls in noted if id(cls) in scratch.existing_classes or is_importable(cls)]
    lasting = {id(kin) for cls in existing for kin in (*mro(cls), *mro(type(cls)))}
    # Dynamo's own classes are stand-ins that eager code never runs.
    own = [cls for cls in noted if not str(getattr(cls, "__module__", "")).startswith("torch._dynamo.")]
    return {id(cls): cls for cls in own if id(cls) in lasting}


def pinned_functions(trace: Trace) -> set[int]:
    """The ids of the functions whose code these guards cover."""
    classes = lasting_classes(trace)
    found = (lookup(classes[key], name) for key, name in trace.assumed.class_lookups if key in classes)
    return {id(getattr(value, part) if part else value) for value in found for part in _parts(value)}


def make_guards(trace: Trace) -> Iterator[Any]:
    classes = lasting_classes(trace)
    for key, stack in trace.assumed.classes.items():
        if (cls := classes.get(key)) is not None:
            yield strict_guard(Label("CLASS_BASES", cls.__name__, cls), None, stack, _require_bases, cls)
    folded = trace.assumed.scratch.folded_functions
    for (key, name), stack in trace.assumed.class_lookups.items():
        if key in classes:
            cls, use = classes[key], trace.assumed.scratch.class_uses[key, name]
            label = Label("CLASS_LOOKUP", f"{cls.__name__}.{name}", cls)
            yield strict_guard(label, None, stack, _require_lookup, cls, name, use, folded)


def _require_bases(root: GuardCursor, cls: type) -> None:
    cursor = root.held(cls, cls.__name__)
    if is_mutable(type(cls)):
        cursor.require_type()
    order = cursor.step("type_mro", f"{cursor.text}.__mro__", mro(cls))
    order.require_length()
    for index, base in enumerate(mro(cls)):
        if base is not cls and base is not object:
            order.item(index).require_same()


def class_attribute(cursor: GuardCursor, name: str) -> GuardCursor:
    """What the class at `cursor` has under this name, with no descriptor run."""
    step = steps.TypeLookup(name).native()
    return cursor.step("lambda", f"{cursor.text}.{name}", lookup(cursor.value, name), step)


def _require_lookup(root: GuardCursor, cls: type, name: str, use: Use, folded: set[int]) -> None:
    cursor, value = root.held(cls, cls.__name__), lookup(cls, name)
    if value is ABSENT:
        cursor.require(guards.TypeLacks(name), f"no class in {cursor.text}.__mro__ has {name!r}")
        return
    found = class_attribute(cursor, name)
    if isinstance(value, _C_CALLABLES):
        found.require_same()
        return
    found.require_type()
    functions = [found.attribute(part) if part else found for part in _parts(value)]
    for function in functions:
        _require_function(function, Use.FOLDED if id(function.value) in folded else use, set())
    if not functions and use is Use.FOLDED:
        require_contents(found, use, set())
    if not functions or any(_has_state(function.value) for function in functions):
        _require_owner(root, cls, name)


def _parts(value: object) -> list[str]:
    """The attributes under which a class attribute keeps Python functions; "" for itself."""
    if type(value) is types.FunctionType:
        return [""]
    names: tuple[str, ...] = ()
    if issubclass(type(value), staticmethod | classmethod):
        names = ("__func__",)
    elif issubclass(type(value), property):
        names = ("fget", "fset", "fdel")
    return [name for name in names if type(getattr(value, name)) is types.FunctionType]


def _has_state(function: types.FunctionType) -> bool:
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)


def _require_owner(root: GuardCursor, cls: type, name: str) -> None:
    """Require that no earlier class in the MRO gains the name, since stock reads the class that held it."""
    for base in mro(cls):
        if name in members(base):
            return
        if is_mutable(base):
            cursor = root.held(base, base.__name__)
            cursor.step("type_dict", f"{cursor.text}.__dict__", dict(members(base))).require_absent(name)


def _require_function(cursor: GuardCursor, use: Use, seen: set[int]) -> None:
    cursor.require_code()
    function = cursor.value
    if use is Use.TRACED or id(function) in seen:
        return
    seen.add(id(function))
    if function.__closure__:
        cells = cursor.step("closure", f"{cursor.text}.__closure__", function.__closure__)
        for index, cell in enumerate(function.__closure__):
            if cell != types.CellType():
                require_contents(cells.item(index).attribute("cell_contents"), use, seen)
    if defaults := function.__defaults__:
        place = cursor.step("func_defaults", f"{cursor.text}.__defaults__", defaults)
        for default in _inside(place, use):
            require_contents(default, use, seen)
    if keywords := function.__kwdefaults__:
        place = cursor.step("func_kwdefaults", f"{cursor.text}.__kwdefaults__", keywords)
        for key in keywords:
            require_contents(place.item(key), use, seen)


def require_contents(cursor: GuardCursor, use: Use, seen: set[int]) -> None:
    kind = type(cursor.value)
    if kind is types.FunctionType:
        _require_function(cursor, use, seen)
    elif issubclass(kind, (type, enum.Enum, types.ModuleType, *_C_CALLABLES)):
        cursor.require_same()
    elif use >= Use.FOLDED and values.is_plain(cursor.value):
        values.require_exact(cursor)
    else:
        cursor.require_type()
        if use >= Use.FOLDED and id(cursor.value) not in seen:
            seen.add(id(cursor.value))
            for part in _inside(cursor, use):
                require_contents(part, use, seen)


def _inside(cursor: GuardCursor, use: Use) -> Iterator[GuardCursor]:
    """Cursors on the parts of a container, bound function or plain object. It guards against new items."""
    value, kind = cursor.value, type(cursor.value)
    if issubclass(kind, list | tuple):
        cursor.require_length()
        accessor = "list_getitem" if issubclass(kind, list) else "tuple_getitem"
        yield from (cursor.step(accessor, f"{cursor.text}[{at}]", it, at) for at, it in enumerate(value))
    elif issubclass(kind, dict):
        cursor.add("mapping_keys", f"list({cursor.text}) is unchanged", value)
        for key, item in dict.items(value):
            yield cursor.step("dict_getitem", f"{cursor.text}[{key!r}]", item, key)
    elif kind in (set, frozenset):
        cursor.add("equals_match", f"{cursor.text} is unchanged", kind(value))
    elif kind in _BOUND:
        yield from map(cursor.attribute, _BOUND[kind])
    elif use is Use.CONSTANT and _is_record(kind) and type(attributes := instance_dict(value)) is dict:
        table = cursor.instance_dict(attributes)
        yield from (table.item(name, f"{cursor.text}.{name}") for name in attributes)


def _is_record(kind: type) -> bool:
    is_users = kind is types.SimpleNamespace or owners.is_users(kind.__module__)
    return is_users and not issubclass(kind, torch.nn.Module | torch.Tensor)
