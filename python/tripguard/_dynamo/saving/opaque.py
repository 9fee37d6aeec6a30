"""What a trace has asked of an opaque object, such as the size of a process group.

Dynamo compiles in the answer, and guards little but the object's class. Another rank, or another job, has
another object in that place, so loading asks that one the same.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch._library import opaque_object

from tripguard._dynamo import process_groups
from tripguard._dynamo.assumptions import Question, assumed
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import reading
from tripguard._dynamo.saving.writing import Call, Writer


def is_opaque(value: object) -> bool:
    """Those that compare by value have a guard on that."""
    return bool(opaque_object.is_opaque_symbolic_type(type(value)))


def _note(module: str | None, name: str, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
    values = tuple(it.as_python_constant() for it in (*args, *kwargs.values()))
    key = name, *kwargs, *(id(it) if is_opaque(it) else repr(it) for it in values)
    words = f"{name}(...)" if module else f"{type(values[0]).__name__}.{name}(...)"
    assumed().questions[key] = Question(
        words, functools.partial(process_groups.ask, module, name, tuple(kwargs)), values
    )


def _method_called(result: Any, variable: Any, _tx: Any, name: str, args: Any, kwargs: Any) -> None:
    if is_opaque(value := variable.as_python_constant()) and name != "__setattr__":
        is_real = opaque_object.get_member_type(type(value), name) is opaque_object.MemberType.USE_REAL
        if is_real and result.is_python_constant():  # and not a symbol, which each rank works out
            _note(None, name, (variable, *args), kwargs)


def _compared(_result: Any, variable: Any, _tx: Any, other: Any, op: str) -> None:
    if all(it.is_python_constant() for it in (variable, other)) and is_opaque(variable.as_python_constant()):
        _note(None, op, (variable, other), {})


def _function_called(_result: Any, variable: Any, _tx: Any, args: Any, kwargs: Any) -> None:
    if (args or kwargs) and process_groups.is_query(variable):
        _note(variable.value.__module__, variable.value.__name__, args, kwargs)


def _group_named(name: str) -> object:
    return process_groups.by_name().get(name)


def as_written(arguments: tuple[Any, ...], writer: Writer) -> tuple[object, ...] | None:
    """A question's arguments, with a way in place of each opaque object.

    None if the trace has made one itself, as by slicing a mesh. What it was made from has guards.
    """
    written: list[object] = []
    for value in arguments:
        if not is_opaque(value):
            written.append(value)
        elif location := writer.locations.by_address.get(id(value)):
            written.append(Call(reading.attribute, writer.way(location), "value"))
        elif process_groups.is_group(value):  # the graph takes it from a mesh
            written.append(Call(_group_named, value.group_name))
        else:
            return None
    return tuple(written)


def install(patches: Patches) -> None:
    patches.after(manifest.OPAQUE_METHOD, _method_called)
    patches.after(manifest.OPAQUE_COMPARED, _compared)
    patches.after(manifest.TORCH_FUNCTION_CALL, _function_called)
