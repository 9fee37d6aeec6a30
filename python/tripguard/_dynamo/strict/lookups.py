"""The attributes that Dynamo looks up on the classes of objects and modules."""

import functools
import types
from typing import Any

import torch
from torch._dynamo.variables import lists
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable, UserDefinedObjectVariable

from ..patches import Patches
from . import compat, notes
from .classes import ABSENT, Use, is_mutable, lookup, rely_on


def install(patches: Patches) -> None:
    objects, classes, modules = (
        UserDefinedObjectVariable,
        UserDefinedClassVariable,
        UnspecializedNNModuleVariable,
    )
    notes.before(patches, objects, compat.getattr_method(objects), _attribute_read)
    notes.before(patches, objects, "call_method", _method_called)
    notes.before(patches, objects, "call_function", _object_called)
    notes.before(patches, modules, "call_method", _method_called)
    notes.before(patches, OptimizerVariable, "call_method", _optimizer_method_called)
    notes.before(patches, modules, "call_function", _module_called)
    notes.before(patches, classes, compat.getattr_method(classes), _class_attribute_read)
    notes.after(patches, classes, compat.getattr_method(classes), _class_attribute_found)
    notes.before(patches, classes, "call_method", _class_attribute_read)
    notes.before(patches, classes, "call_function", _class_called)
    for name in compat.all_of(
        objects, "lookup_class_mro_attr", "_maybe_get_baseclass_method", "_getattr_static"
    ):
        notes.before(patches, objects, name, object_relies_on)
    for name in compat.all_of(objects, "_check_for_getattr"):
        notes.before(patches, objects, name, lambda variable: object_relies_on(variable, "__getattr__"))
    for name in compat.all_of(objects, "method_setattr_standard"):
        notes.before(patches, objects, name, _attribute_written)
    for name in compat.all_of(classes, "lookup_metaclass_attr"):
        notes.before(patches, classes, name, _metaclass_relies_on)
    for owner in (objects, classes):
        for name in compat.all_of(owner, "get_source_by_walking_mro"):
            patches.wrap(owner, name, _with_sources_by_owner)
    # In PyTorch 2.10, a named tuple is no user-defined object.
    if (tuples := getattr(lists, "NamedTupleVariable", None)) and not issubclass(tuples, objects):
        for name in ("var_getattr", "call_obj_hasattr"):
            notes.before(patches, tuples, name, _tuple_attribute_read)


def object_relies_on(variable: Any, *names: str) -> None:
    existing = variable.source is not None or getattr(variable, "cls_source", None) is not None
    rely_on(type(variable.value), *names, existing=existing, use=Use.TRACED if existing else Use.FOLDED)


def _attribute_read(variable: Any, tx: Any, name: str) -> None:
    object_relies_on(variable, name, "__getattribute__")
    _descriptor_relies_on(type(variable.value), name)


def _attribute_written(variable: Any, tx: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    if name.is_python_constant() and isinstance(text := name.as_python_constant(), str):
        object_relies_on(variable, text)
        _descriptor_relies_on(type(variable.value), text)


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
    if not isinstance(variable.value, type) or tx.output.side_effects.has_pending_mutation_of_attr(
        variable, name
    ):
        return
    # The metaclass answers for `__name__`, `__dict__` and their like.
    if isinstance(
        lookup(type(variable.value), name), types.GetSetDescriptorType | types.MemberDescriptorType
    ):
        name = "__class__"
    existing = variable.source is not None
    rely_on(variable.value, name, existing=existing, use=Use.TRACED if existing else Use.FOLDED)
    _descriptor_relies_on(variable.value, name)


def _class_attribute_found(found: Any, variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """PyTorch 2.10 gives a class's literals and enum members no source."""
    if type(found).__name__ not in ("ConstantVariable", "EnumVariable") or found.source is not None:
        return
    cls = variable.value
    written = tx.output.side_effects.has_pending_mutation_of_attr(variable, name)
    if isinstance(cls, type) and not written and lookup(cls, name) is found.value:
        rely_on(cls, name, existing=variable.source is not None, use=Use.FOLDED)


def _tuple_attribute_read(variable: Any, tx: Any, name: str) -> None:
    rely_on(variable.tuple_cls, name, existing=variable.source is not None, use=Use.FOLDED)


def _class_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    _metaclass_relies_on(variable, "__call__")
    if isinstance(variable.value, type):
        rely_on(variable.value, "__new__", "__init__", existing=variable.source is not None)


def _metaclass_relies_on(variable: Any, *names: str) -> None:
    rely_on(type(variable.value), *names, existing=variable.source is not None)


def _with_sources_by_owner(original: Any) -> Any:
    """Stock gives equal attributes of unrelated classes one source, and so guards only the first."""

    @functools.wraps(original)
    def get_source(variable: Any, *arguments: Any) -> Any:
        if len(arguments) == 1:  # PyTorch 2.10 passes no translator, and shares no sources
            return original(variable, *arguments)
        tx, name = arguments
        shared = getattr(tx.output, "mro_source_cache", None)
        if shared is None:
            return original(variable, tx, name)
        cls = variable.value if isinstance(variable, UserDefinedClassVariable) else type(variable.value)
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        tx.output.mro_source_cache = notes.page("sources by owner").setdefault(id(owner), {})
        try:
            return original(variable, tx, name)
        finally:
            tx.output.mro_source_cache = shared

    return get_source
