"""Attributes that an object lacked: a new one hides a submodule, or ends an AttributeError."""

import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables.misc import PythonModuleVariable

from tripguard._objects.lookups import ABSENT, instance_dict, lookup

from ..framework import (
    UNREACHABLE,
    GuardCursor,
    Label,
    Patches,
    Trace,
    assumed,
    manifest,
    strict_guard,
    tracer,
)


def install(patches: Patches) -> None:
    patches.before([manifest.OBJECT_GENERIC_GETATTR, manifest.OBJECT_HAS_KEY], _object_read)
    patches.before([manifest.OBJECT_HAS_KEY, manifest.PYTHON_MODULE_HASATTR], _presence_tested)
    patches.before(manifest.MODULE_CALL, _module_called)
    patches.before([manifest.PYTHON_MODULE_GETATTR, manifest.PYTHON_MODULE_HASATTR], _namespace_read)
    patches.before([manifest.FUNCTION_GETATTR, manifest.FUNCTION_HASATTR], _namespace_read)
    patches.before(manifest.WRAPPER_READS, _wrapper_read)
    patches.before(manifest.TENSOR_DYNAMIC_GETATTR, _tensor_read)
    patches.before(manifest.ATTRIBUTES_BY_KEY, _dict_read)


def _is_unwritten(variable: Any, tx: Any, name: str) -> bool:
    written = tx.output.side_effects.has_pending_mutation_of_attr
    return variable.source is not None and not written(variable, name) and not written(variable, "__dict__")


def _note_if_absent(value: object, variable: Any, tx: Any, name: str) -> None:
    if name not in instance_dict(value) and _is_unwritten(variable, tx, name):
        assumed().absent_attributes.add((variable.source, name))


def _object_read(variable: Any, tx: Any, name: str) -> None:
    _note_if_absent(variable.value, variable, tx, name)


def _tensor_read(variable: Any, tx: Any, name: str) -> None:
    if lookup(variable.python_type(), name) is ABSENT and _is_unwritten(variable, tx, name):
        assumed().absent_attributes.add((variable.source, name))


def _module_called(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> None:
    _object_read(variable, tx, "_call_impl")


def _namespace_read(variable: Any, tx: Any, name: str) -> None:
    value = variable.value if isinstance(variable, PythonModuleVariable) else variable.fn
    _note_if_absent(value, variable, tx, name)


def _wrapper_read(variable: Any, tx: Any, name: str) -> None:
    _note_if_absent(variable.wrapper_obj, variable, tx, name)


def _presence_tested(variable: Any, tx: Any, name: str) -> None:
    if _is_unwritten(variable, tx, name):
        assumed().present_attributes.add((variable.source, name))


def _dict_read(attributes: Any, key: Any) -> None:
    name, owner, tx = attributes._maybe_unwrap_key(key), attributes.item, tracer()
    if isinstance(name, str) and _is_unwritten(owner, tx, name):
        assumed().dict_attributes.add((owner.source, name))


def make_guards(trace: Trace) -> Iterator[Any]:
    for (source, name), stack in trace.assumed.absent_attributes.items():
        guarded = trace.stock_guards(source, "NOT_PRESENT_IN_GENERIC_DICT", "HASATTR")
        if any(_covers(guard, name, trace) for guard in guarded):
            continue
        value = trace.value(source)
        if value is not UNREACHABLE and (build := _guard_for(value, name)):
            yield strict_guard(_label(value, name), source, stack, build, name)
    for (source, name), stack in trace.assumed.present_attributes.items():
        if name in instance_dict(value := trace.value(source)):
            yield strict_guard(_label(value, name), source, stack, GuardCursor.attribute, name)
    for (source, name), stack in trace.assumed.dict_attributes.items():
        if type(instance_dict(value := trace.value(source))) is dict and type(value).__dictoffset__:
            yield strict_guard(_label(value, name), source, stack, _require_same_presence, name)


def _label(value: object, name: str) -> Label:
    return Label("ABSENT_ATTRIBUTE", f"{type(value).__name__}.{name}", type(value))


def _covers(guard: Any, name: str, trace: Trace) -> bool:
    if getattr(guard.create_fn, "keywords", {}).get("attr") != name:
        return False
    return guard.create_fn_name() != "HASATTR" or not hasattr(trace.value(guard.originating_source), name)


def _guard_for(value: object, name: str) -> Any:
    cls = type(value)
    found = lookup(cls, name)
    if isinstance(found, types.MemberDescriptorType):
        return None if hasattr(value, name) else _require_missing
    if found is not ABSENT and (hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")):
        return None
    if name in instance_dict(value) or cls is types.MethodType:
        return None
    if issubclass(cls, threading.local | torch.Tensor):
        return None if hasattr(value, name) else _require_missing
    return _require_not_in_dict if cls.__dictoffset__ else None


def _require_not_in_dict(cursor: GuardCursor, name: str) -> None:
    cursor.instance_dict(instance_dict(cursor.value)).require_absent(name)


def _require_same_presence(cursor: GuardCursor, name: str) -> None:
    attributes = cursor.instance_dict(instance_dict(cursor.value))
    attributes.require_key(name, present=name in attributes.value)


def _require_missing(cursor: GuardCursor, name: str) -> None:
    cursor.add("no_hasattr", f"not hasattr({cursor.text}, {name!r})", name)
