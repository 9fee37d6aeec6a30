"""Text for an object that is the same in another process only if the object can take this one's place.

It covers what a trace takes for granted once it knows an object's identity. All that can be assigned, such
as a class's methods or a function's defaults, has guards of its own.
"""

import collections
import contextvars
import enum
import functools
import logging
import random
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch

from tripguard._dynamo import operators
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._objects import fingerprints, owners
from tripguard._objects.lookups import instance_dict, is_mutable, members, mro
from tripguard._phrases.values import class_name

# Classes whose descriptions leave out their state: it changes, and is guarded where it is read.
_STATEFUL = (
    *(dict, list, set, collections.deque, types.MappingProxyType, types.CellType, types.SimpleNamespace),
    *(torch.Tensor, torch.Generator, torch.optim.Optimizer, random.Random, threading.local, weakref.ref),
)
_NAMED = (logging.Logger, contextvars.ContextVar)
_LAYOUT = ("_fields", "_field_defaults", "__slots__", "__match_args__", "__dataclass_params__")
# Class attributes to ignore: Python or a library fills them in later, or they describe the source file.
_INCIDENTAL = re.compile(
    r"__(doc|repr|str|firstlineno|static_attributes|slotnames|annotat\w+|protocol_attrs|signature)__|___.*"
)


def describe(value: Any) -> str:
    """The description of an object. Raises NotSaveable if its contents cannot be read."""
    kind = type(value)
    if issubclass(kind, type):
        return _class(value)
    if issubclass(kind, enum.Enum):
        return f"{_class(kind)} {value._name_} {contents(value._value_)}"
    if name := fingerprints.name_of(value):
        return name
    if kind is dict and (module := sys.modules.get(str(value.get("__name__")))) and vars(module) is value:
        return f"the globals of {module.__name__}"
    if kind is types.FunctionType:
        return f"function {value.__module__}:{value.__qualname__} {fingerprints.code_digest(value.__code__)}"
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        function = describe(value.__func__) if kind is types.MethodType else value.__name__
        return f"{function} of {_class(type(value.__self__))}"
    if issubclass(kind, operators.KINDS):
        return f"operator {operators.name_of(value)} {vars(value).get('_overloadname')}"
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return f"operator {value.name()}"
    if kind.__module__.startswith("triton"):
        raise NotSaveable("it has a Triton kernel of your own")
    return f"{_class(kind)} {_state(value)}"


def contents(value: Any) -> str:
    """Like `describe`, but with the items of a dict, list or set."""
    if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
        return str([(contents(key), contents(it)) for key, it in value.items()])
    if type(value) in (list, tuple, set, frozenset):
        items = [contents(it) for it in value]
        return f"{type(value).__name__} {items if type(value) in (list, tuple) else sorted(items)}"
    return describe(value)


def _state(value: Any) -> object:
    kind = type(value)
    if issubclass(kind, _STATEFUL):
        return ""
    if issubclass(kind, _NAMED):
        return value.name
    if issubclass(kind, tuple | frozenset):
        items = [_part(it) for it in value]
        return items if issubclass(kind, tuple) else sorted(items)
    if kind is re.Pattern:
        return value.pattern, value.flags
    if kind is functools.partial:
        return [_part(it) for it in (value.func, value.args, tuple(value.keywords.items()))]
    if kind is property:
        return _part((value.fget, value.fset))
    if kind in (staticmethod, classmethod) or kind.__name__ == "_lru_cache_wrapper":
        return describe(value.__wrapped__)
    if kind.__name__ == "ProcessGroup":
        return value.name(), value.group_name, torch.distributed.get_process_group_ranks(value), value.rank()
    if all(it is object or _is_python_class(it) for it in mro(kind)):
        return sorted((name, _part(it)) for name, it in _fields(value) if not name.startswith("___"))
    if " at 0x" in (text := repr(value)) or "..." in text:
        raise NotSaveable(f"it relies on the identity of a {class_name(kind)}, which has no description")
    return text


def _is_python_class(cls: type) -> bool:
    return (is_mutable(cls) and "pybind11" not in type(cls).__name__) or cls.__module__ == "typing"


def _fields(value: object) -> list[tuple[str, object]]:
    found = list(dict(instance_dict(value)).items())
    for base in mro(type(value)):
        slots = [name for name, it in members(base).items() if type(it) is types.MemberDescriptorType]
        found += [(name, getattr(value, name, None)) for name in slots]
    return found


def _part(value: object) -> str:
    """Describe something that an object holds: only by its class, unless it is as good as a constant."""
    kind = type(value)
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    is_fixed = issubclass(kind, tuple | frozenset | enum.Enum | types.FunctionType | functools.partial)
    if is_frozen or is_fixed or kind.__module__ in ("typing", "re") or fingerprints.name_of(value):
        return describe(value)
    return class_name(kind)


def _name(cls: type) -> str:
    return f"{cls.__module__}:{vars(type)['__qualname__'].__get__(cls)}"


def _class(cls: type) -> str:
    if not is_mutable(cls) or not owners.is_users(cls.__module__):
        return f"class {_name(cls)} {is_mutable(cls)}"
    parts: list[object] = [_name(type(cls))]
    for base in mro(cls):
        parts.append(_name(base))
        if is_mutable(base) and owners.is_users(base.__module__):
            parts.append(_structure(members(base)))
    return f"class {_name(cls)} {fingerprints.digest(parts)}"


def _structure(members: Any) -> list[object]:
    """What a class statement, or its decorator, settles once and for all."""
    special = [it for it in members if str(it).startswith("__") and not _INCIDENTAL.fullmatch(it)]
    parts: list[object] = [sorted(special)]
    parts += [_plain(members[it]) for it in _LAYOUT if it in members]
    for field in members.get("__dataclass_fields__", {}).values():
        flags = field.init, field.compare, field.kw_only is True, repr(field._field_type)
        parts.append((field.name, flags, _plain(field.default)))
    parts += [(name, _plain(it._value_)) for name, it in members.get("_member_map_", {}).items()]
    return parts


def _plain(value: Any) -> str:
    """Describe a value in a class body. A class gets only its name, as it may be the one being described."""
    if type(value) in (dict, list, tuple):
        return str([_plain(it) for it in (value.items() if type(value) is dict else value)])
    if type(value).__name__ == "_DataclassParams":
        return repr(value)
    return fingerprints.name_of(value) or class_name(type(value))


def title(value: Any) -> str:
    """Name an object in a few words for the user. It never shows a value, which may be a secret."""
    kind = type(value)
    if issubclass(kind, type):
        return f"class {class_name(value)}"
    if issubclass(kind, enum.Enum):
        return f"{class_name(kind)}.{value._name_}"
    if kind is types.CodeType:
        return f"function {value.co_qualname.rpartition('<locals>.')[2]}"
    if kind in (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType):
        return f"function {value.__name__}"
    if issubclass(kind, types.ModuleType):
        return f"module {vars(value).get('__name__')}"
    return "None" if value is None else f"a {class_name(kind)}"
