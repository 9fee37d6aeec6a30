"""Text for an object that is the same in another process only if the object can take this one's place.

Once Dynamo knows an object's identity, it may compile in anything that the object holds, with no guard. So
the description covers all of that, at any depth. It is made only for the types that are listed here.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import os
import pathlib
import random
import re
import struct
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._dynamo.variables.functions import PolyfilledFunctionVariable

from tripguard._dynamo import inductor, names, operators
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._objects import fingerprints, owners
from tripguard._objects.lookups import ABSENT, instance_dict, is_mutable, members, mro
from tripguard._phrases.values import class_name

_POINTER = struct.calcsize("P")
_CONTAINERS = (
    dict,
    list,
    set,
    collections.deque,
    types.MappingProxyType,
    types.CellType,
    types.SimpleNamespace,
)

Parts = Callable[[Any], object]


def _nothing(_value: object) -> None:
    """For an object with no state, or whose state Dynamo reads only through sources, which have guards."""


def _cell(cell: Any) -> object:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _process_group(group: Any) -> object:
    """Less this process's own rank, which `ranks` looks after."""
    return group.name(), group.group_name, torch.distributed.get_process_group_ranks(group)


def _device_mesh(mesh: Any) -> object:
    groups, is_a_member = getattr(mesh, "_dim_group_names", None), mesh._is_current_rank_part_of_mesh()
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names, groups, is_a_member


def _placement(placement: Any) -> object:
    in_c = [getattr(placement, it, None) for it in ("dim", "split_factor", "reduce_op")]
    return in_c, dict(instance_dict(placement))


def _getter(*attributes: str) -> Parts:
    return operator.attrgetter(*attributes)


def _reduced(value: Any) -> object:
    return value.__reduce__()[1]


# These stand for all of an object's state, that of its subclasses included.
_WHOLE: dict[Any, Parts] = {
    **dict.fromkeys((torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.Generator), _nothing),
    **dict.fromkeys((type(os.environ), random.Random, threading.local, torch._C._ImperativeEngine), _nothing),
    **dict.fromkeys((logging.Logger, contextvars.ContextVar), _getter("name")),
    **dict.fromkeys((typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple), _getter("__name__")),
    **dict.fromkeys((torch.finfo, torch.iinfo, pathlib.PurePath), str),
    typing.ForwardRef: _getter("__forward_arg__"),
    torch.library.CustomOpDef: _getter("_qualname"),  # its rules have guards
}
# For each class in C: the state that is not in an instance's attributes.
_NATIVE: dict[Any, Parts] = {
    **dict.fromkeys(
        (object, type(threading.Lock()), type(threading.RLock()), type(NotImplemented)), _nothing
    ),
    **{it: it.__repr__ for it in (int, float, complex, str, bytes, bytearray)},
    **{it: lambda value, it=it: list(it.__iter__(value)) for it in (tuple, list, collections.deque)},
    **dict.fromkeys((operator.attrgetter, operator.itemgetter, operator.methodcaller, slice), _reduced),
    **dict.fromkeys((staticmethod, classmethod), _getter("__func__")),
    **dict.fromkeys((types.GenericAlias,), _getter("__origin__", "__args__")),
    dict: lambda it: list(dict.items(it)),
    collections.OrderedDict: lambda it: list(collections.OrderedDict.items(it)),
    collections.defaultdict: lambda it: (it.default_factory, list(dict.items(it))),
    types.MappingProxyType: lambda it: list(it.items()),
    types.SimpleNamespace: _nothing,
    types.CellType: _cell,
    types.MethodType: _getter("__func__", "__self__"),
    types.BuiltinMethodType: _getter("__name__", "__self__"),
    types.MethodWrapperType: _getter("__name__", "__self__"),
    types.UnionType: _getter("__args__"),
    property: _getter("fget", "fset", "fdel"),
    functools.partial: _getter("func", "args", "keywords"),
    type(functools.cache(len)): _nothing,  # its function is an attribute, and Dynamo passes over the cache
    type(collections.namedtuple("Pair", "first").first): _reduced,  # type: ignore[attr-defined]
    re.Pattern: _getter("pattern", "flags"),
    weakref.ref: weakref.ref.__call__,
    torch.DispatchKeySet: torch.DispatchKeySet.raw_repr,
}
# Classes of modules that may not be imported, by module and name.
_WHOLE_BY_NAME: dict[tuple[str, str], Parts] = {
    ("torch.distributed", "ProcessGroup"): _process_group,
    ("torch.distributed.device_mesh", "DeviceMesh"): _device_mesh,
    ("torch.distributed.tensor.placement_types", "Placement"): _placement,
    ("triton.runtime.jit", "JITFunction"): inductor.triton_source,
    ("triton.runtime.autotuner", "Autotuner"): _getter(  # the rest is what it has measured
        *("fn", "configs", "keys", "reset_to_zero", "restore_value"),
        *(
            "early_config_prune",
            "perf_model",
            "configs_top_k",
            "user_defined_pre_hook",
            "user_defined_post_hook",
        ),
    ),
    ("numpy", "dtype"): _getter("descr"),
    ("numpy", "ufunc"): _getter("__name__"),
    ("numpy", "generic"): lambda it: it.tobytes(),
    ("numpy._core._multiarray_umath", "_ArrayFunctionDispatcher"): _getter("__module__", "__name__"),
}
# What a class statement, or its decorator, settles once and for all.
_LAYOUT = (
    "_fields",
    "_field_defaults",
    "__slots__",
    "__match_args__",
    "__dataclass_params__",
    "__abstractmethods__",
)
# Class attributes that Python or a library fills in later, or that describe the source file.
_INCIDENTAL = """
    __doc__ __repr__ __str__ __firstlineno__ __static_attributes__ __slotnames__ __annotations__ __annotate__
    __annotate_func__ __annotations_cache__ __protocol_attrs__ __signature__ ___needs_generation_tag_patch
    ___needs_mutation_patch
""".split()  # noqa: SIM905
# The attributes by which PyTorch's decorators tell Dynamo how to treat a function or a class.
_MARKS = """
    _dynamo_forbidden _dynamo_marked_constant _dynamo_marked_static _torchdynamo_disable
    _torchdynamo_disable_recursive _torchdynamo_inline _torchdynamo_leaf_mutates_args
    __script_if_tracing_wrapper
""".split()  # noqa: SIM905


def describe(value: Any) -> str:
    """Describe an object that is known by its identity. Raises NotSaveable unless that can be done whole."""
    kind = type(value)
    if kind is types.FunctionType:  # its cells and defaults have sources of their own
        return _function(value)
    if kind in (types.MethodType, types.BuiltinMethodType) and not fingerprints.name_of(value):
        if not issubclass(type(value.__self__), (*_CONTAINERS, torch.nn.Module)):
            return contents(value)
        return f"{describe(getattr(value, '__func__', value.__name__))} of {outline(value.__self__)}"
    return outline(value) if issubclass(kind, _CONTAINERS) else contents(value)


def outline(value: Any) -> str:
    """Describe an object whose state has a guard wherever it is read: only which one it is, or its class."""
    return _identity(value) or _class(type(value))


def contents(value: Any) -> str:
    """Like `describe`, but with the items of a container, and the cells and defaults of a function."""
    try:
        return _Walk().text(value)
    except RecursionError:
        raise NotSaveable(f"it relies on {title(value)}, which is nested too deeply to describe") from None


def _identity(value: Any) -> str | None:
    """For a constant, or an object that has a name of its own."""
    kind = type(value)
    if issubclass(kind, type):
        return _class(value)
    if kind is dict and (module := sys.modules.get(str(value.get("__name__")))) and vars(module) is value:
        return f"the globals of {module.__name__}"
    if issubclass(kind, operators.KINDS):
        return f"operator {operators.name_of(value)} {vars(value).get('_overloadname')}"
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return f"operator {value.name()}"
    if kind is types.FunctionType:
        return _function(value)
    return None if issubclass(kind, enum.Enum) else fingerprints.name_of(value)


def _function(function: types.FunctionType) -> str:
    code = fingerprints.code_digest(function.__code__)
    home = function.__globals__.get("__name__")
    return f"function {function.__module__}:{function.__qualname__} in {home} {code}"


class _Walk:
    def __init__(self) -> None:
        self._open: list[int] = []

    def text(self, value: Any) -> str:
        kind = type(value)
        is_a_closure = kind is types.FunctionType and (
            owners.of_namespace(value.__globals__) in owners.USERS or not names.name_of(value)
        )
        if not is_a_closure and (name := _identity(value)):
            return name
        if id(value) in self._open:
            return f"what holds it, {self._open[::-1].index(id(value))} levels up"
        self._open.append(id(value))
        try:
            if is_a_closure:
                held = value.__closure__, value.__defaults__, value.__kwdefaults__
                return f"{_function(value)} {treatment(value)} {self.text(held)}"
            if kind in (tuple, list):
                return f"{kind.__name__}({', '.join(map(self.text, value))})"
            return f"{_class(kind)} {fingerprints.digest(*self._state(value))}"
        finally:
            self._open.pop()

    def _state(self, value: Any) -> Iterator[object]:
        kind = type(value)
        listed = {id(names.member(*it)): parts for it, parts in _WHOLE_BY_NAME.items() if _is_there(*it)}
        listed |= {id(it): parts for it, parts in _WHOLE.items()}  # a metaclass may redefine `hash`
        if parts := next((listed[id(it)] for it in mro(kind) if id(it) in listed), None):
            yield self.text(parts(value))
            return
        native = _native_base(kind)
        if native in (set, frozenset):
            yield sorted(map(self.text, native.__iter__(value)))
        elif native in _NATIVE:
            yield self.text(_NATIVE[native](value))
        elif "__entries" in members(kind):  # an enum of pybind11's
            yield int(value)
        else:
            raise NotSaveable(f"it relies on {title(value)}, whose state Tripguard cannot read")
        yield sorted((name, self.text(it)) for name, it in _fields(value, native))


def _is_there(module: str, name: str) -> bool:
    return name in instance_dict(sys.modules.get(module))


def _slots(cls: type) -> dict[str, Any]:
    found = members(cls).items()
    return {
        name: it for name, it in found if type(it) is types.MemberDescriptorType and it.__objclass__ is cls
    }


def _native_base(cls: Any) -> Any:
    """The nearest class that keeps more in an instance than the attributes that Python can read."""
    while cls not in _NATIVE and is_mutable(cls):
        base = cls.__base__
        offsets = (cls.__dictoffset__, base.__dictoffset__), (cls.__weakrefoffset__, base.__weakrefoffset__)
        pointers = len(_slots(cls)) + sum(own != inherited for own, inherited in offsets)
        if cls.__basicsize__ > base.__basicsize__ + pointers * _POINTER:
            break
        cls = base
    return cls


def _fields(value: Any, native: type) -> Iterator[tuple[str, object]]:
    # Dynamo adds attributes of its own, and an enum fills in the last one on first use.
    ignored = ("___needs_mutation_patch", "_inverted_")
    yield from (it for it in dict(instance_dict(value)).items() if it[0] not in ignored)
    for base in (it for it in mro(type(value)) if not issubclass(native, it)):
        for name, slot in _slots(base).items():
            try:
                yield name, slot.__get__(value)
            except AttributeError:
                continue


def _name(cls: type) -> str:
    return f"{cls.__module__}:{vars(type)['__qualname__'].__get__(cls)}"


def _class(cls: type) -> str:
    """Its methods and other attributes can be assigned, so they have guards wherever they are looked up."""
    if not is_mutable(cls) or owners.of_class(cls) not in owners.USERS:
        return f"class {_name(cls)} {is_mutable(cls)}"
    parts: list[object] = [_name(type(cls))]
    for base in mro(cls):
        parts.append(_name(base))
        if is_mutable(base) and owners.of_class(base) in owners.USERS:
            parts.append(_structure(members(base)))
    return f"class {_name(cls)} {fingerprints.digest(parts)}"


def _structure(members: Any) -> list[object]:
    parts: list[object] = [sorted(it for it in members if str(it).startswith("__") and it not in _INCIDENTAL)]
    parts += [_plain(members[it]) for it in _LAYOUT if it in members]
    for field in members.get("__dataclass_fields__", {}).values():
        flags = (
            field.init,
            field.compare,
            field.hash,
            field.kw_only is True,
            field.default is dataclasses.MISSING,
        )
        parts.append((field.name, flags, repr(field._field_type)))
    parts += [(name, _plain(it._value_)) for name, it in members.get("_member_map_", {}).items()]
    return parts


def _plain(value: Any) -> str:
    """Describe a value in a class body. A class gets only its name, as it may be the one being described."""
    if type(value) in (dict, list, tuple):
        return str([_plain(it) for it in (value.items() if type(value) is dict else value)])
    if type(value) is dataclasses._DataclassParams:  # type: ignore[attr-defined]
        return repr(value)
    return fingerprints.name_of(value) or class_name(type(value))


def treatment(value: Any) -> str:
    """Whether Dynamo inlines, skips, replaces or folds a function or a class, or puts it into the graph."""
    value = value.__func__ if type(value) is types.MethodType else value
    own = members(value) if issubclass(type(value), type) else dict(instance_dict(value))
    marks = [it is not ABSENT and _plain(it) for it in (own.get(name, ABSENT) for name in _MARKS)]
    tests = (trace_rules.is_nonstrict_trace_callable, trace_rules.is_leaf_function)
    rules = [it and it.__name__ for it in (trace_rules.lookup_callable(value), trace_rules.lookup(value))]
    if trace_rules.is_polyfilled_callable(value):
        handler = PolyfilledFunctionVariable._get_polyfill_handlers().get(value)
        if owners.is_users(
            getattr(polyfill := getattr(handler, "__torch_dynamo_polyfill__", None), "__module__", "sys")
        ):
            rules.append(contents(polyfill))
    return str((marks, rules, [it(value) for it in tests]))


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
