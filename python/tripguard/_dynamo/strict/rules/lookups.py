"""The attributes that Dynamo looks up on the classes of objects and modules."""

import types
from typing import Any

import torch
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from tripguard._objects.lookups import ABSENT, is_mutable, lookup

from ..framework import Patches, manifest
from .classes import Use, rely_on


def install(patches: Patches) -> None:
    patches.before(manifest.OBJECT_GETATTR, _attribute_read)
    patches.before([manifest.OBJECT_METHOD, manifest.MODULE_METHOD], _method_called)
    patches.before(manifest.OBJECT_CALL, _object_called)
    patches.before(manifest.OPTIMIZER_METHOD, _optimizer_method_called)
    patches.before(manifest.MODULE_CALL, _module_called)
    patches.before([manifest.CLASS_GETATTR, manifest.CLASS_METHOD], _class_attribute_read)
    patches.after(manifest.CLASS_GETATTR, _class_attribute_found)
    patches.before(manifest.CLASS_CALL, _class_called)
    lookups = manifest.OBJECT_MRO_LOOKUP, manifest.OBJECT_BASE_METHOD, manifest.OBJECT_STATIC_LOOKUP
    patches.before(lookups, object_relies_on)
    patches.before(manifest.OBJECT_GETATTR_LOOKUP, lambda variable: object_relies_on(variable, "__getattr__"))
    patches.before(manifest.OBJECT_SETATTR, _attribute_written)
    patches.before(manifest.GENERIC_SETATTR, _named_attribute_written)
    patches.before(manifest.METACLASS_LOOKUP, _metaclass_relies_on)
    patches.before(manifest.NAMED_TUPLE_READS, _tuple_attribute_read)


def object_relies_on(variable: Any, *names: str) -> None:
    existing = variable.source is not None or getattr(variable, "cls_source", None) is not None
    rely_on(type(variable.value), *names, existing=existing, use=Use.TRACED if existing else Use.FOLDED)


def _attribute_read(variable: Any, tx: Any, name: str) -> None:
    object_relies_on(variable, name, "__getattribute__")
    _descriptor_relies_on(type(variable.value), name)


def _attribute_written(variable: Any, tx: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    if name.is_python_constant() and isinstance(text := name.as_python_constant(), str):
        _named_attribute_written(tx, variable, text)


def _named_attribute_written(tx: Any, variable: Any, name: str, *args: Any) -> None:
    if isinstance(variable, UserDefinedObjectVariable):
        object_relies_on(variable, name)
        _descriptor_relies_on(type(variable.value), name)


def _descriptor_relies_on(cls: type, name: str) -> None:
    found = lookup(cls, name)
    if found is not ABSENT and is_mutable(type(found)):
        rely_on(type(found), "__get__", "__set__", "__delete__", existing=True)


def _method_called(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    object_relies_on(variable, name)


def _optimizer_method_called(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    if name == "_init_group":  # Dynamo runs it, instead of tracing it.
        rely_on(type(variable.value), name, existing=variable.source is not None, use=Use.OPAQUE)


def _object_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    object_relies_on(variable, "__call__")


def _module_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    names = "__call__", "_call_impl", "forward", "__getattribute__"
    object_relies_on(variable, *names)
    # A lazy module changes its class during this very call.
    if isinstance(variable.value, torch.nn.modules.lazy.LazyModuleMixin) and variable.value.cls_to_become:
        rely_on(variable.value.cls_to_become, *names, existing=True)


def _class_attribute_read(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    _metaclass_relies_on(variable, name, "__getattribute__")
    cls, existing = variable.value, variable.source is not None
    if not isinstance(cls, type) or tx.output.side_effects.has_pending_mutation_of_attr(variable, name):
        return
    # The metaclass answers for `__name__`, `__dict__` and their like.
    if isinstance(lookup(type(cls), name), types.GetSetDescriptorType | types.MemberDescriptorType):
        name = "__class__"
    rely_on(cls, name, existing=existing, use=Use.TRACED if existing else Use.FOLDED)
    _descriptor_relies_on(cls, name)


def _class_attribute_found(found: Any, variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Note class attributes with no source: literals and enum members in 2.10, `__match_args__` in 2.11."""
    is_literal = type(found).__name__ in ("ConstantVariable", "EnumVariable", "TupleVariable")
    if not is_literal or found.source is not None:
        return
    cls = variable.value
    written = tx.output.side_effects.has_pending_mutation_of_attr(variable, name)
    if not isinstance(cls, type) or written:
        return
    if (value := lookup(cls, name)) is getattr(found, "value", found) or type(value) is tuple:
        rely_on(cls, name, existing=variable.source is not None, use=Use.FOLDED)


def _tuple_attribute_read(variable: Any, tx: Any, name: str) -> None:
    rely_on(variable.tuple_cls, name, existing=variable.source is not None, use=Use.FOLDED)


def _class_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    _metaclass_relies_on(variable, "__call__")
    if isinstance(variable.value, type):
        rely_on(variable.value, "__new__", "__init__", existing=variable.source is not None)


def _metaclass_relies_on(variable: Any, *names: str) -> None:
    # Dynamo reads a metaclass's attributes with no source.
    rely_on(type(variable.value), *names, existing=variable.source is not None, use=Use.FOLDED)
