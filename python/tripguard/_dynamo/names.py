"""Finds the objects that a module gives a name to, such as `torch.relu`, in this process and in the next."""

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from tripguard._dynamo import inductor, operators
from tripguard._objects import bytecode

Name = tuple[Any, ...]
"""How to find an object: a function of this module, followed by the arguments to call it with."""


def module(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)


def namespace(name: str) -> Any:
    return vars(module(name))


def member(module_name: str, path: str) -> Any:
    found = module(module_name)
    for name in path.split("."):
        found = getattr(found, name)
    return found


def nested_code(module_name: str, qualified_name: str, line: int) -> types.CodeType | None:
    outer = inspect.unwrap(member(module_name, qualified_name.partition(".<locals>.")[0]))
    codes = bytecode.nested_codes(outer.__code__)
    return next((it for it in codes if (it.co_qualname, it.co_firstlineno) == (qualified_name, line)), None)


def definition(operator: str) -> Any:
    return custom_ops.OPDEFS[operator]


def rules(operator: str, field: str) -> Any:
    return getattr(simple_registry.singleton.find(operator), field)


tables: dict[str, dict[str, Any]] = {it["__name__"]: it for it in (operators.registrations, inductor.texts)}
"""The dicts of Tripguard's that guards read, each by its `__name__`."""


def table(name: str) -> dict[str, Any]:
    return tables[name]


def _guesses(value: Any) -> Iterator[Name]:
    kind = type(value)
    if kind is dict:
        yield namespace, value.get("__name__")
        yield member, "sys", "modules"
        yield table, value.get("__name__")
    elif issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        yield member, "torch", f"ops.{value}"
    elif issubclass(kind, torch._ops.HigherOrderOperator):
        yield member, "torch", f"ops.{value.namespace}.{value.name()}"
    elif issubclass(kind, types.ModuleType):
        yield module, vars(value).get("__name__")
        yield member, "torch", str(vars(value).get("__name__")).removeprefix("torch.")
    elif kind is torch.library.CustomOpDef:
        yield definition, value._qualname
    elif kind.__module__.startswith("torch._library.") and "qualname" in vars(value):
        yield from ((rules, value.qualname, it) for it in ("fake_impl", "torch_dispatch_rules"))
    elif inspect.isroutine(value) or issubclass(kind, type | types.GetSetDescriptorType):
        owner = getattr(getattr(value, "__objclass__", value), "__module__", None)
        for home in (owner, "types", "torch", "torch._C", "torch._C._nn", "torch._C._VariableFunctions"):
            yield from ((member, home, getattr(value, it, "")) for it in ("__qualname__", "__name__"))
        yield from _searched(value, owner)
        yield from _searched(value, "types")
    else:
        yield from _searched(value, kind.__module__)


def _searched(value: object, module_name: Any) -> Iterator[Name]:
    members = list(vars(sys.modules[module_name]).items()) if module_name in sys.modules else []
    return ((member, module_name, name) for name, it in members if it is value)


def find(function: Any, *arguments: Any) -> Any:
    """The object that a `Name` leads to. Raises LookupError instead of importing a module."""
    if function in (module, namespace, member) and arguments[0] not in sys.modules:
        raise LookupError(arguments[0])
    return function(*arguments)


def name_of(value: object) -> Name | None:
    for name in _guesses(value):
        with contextlib.suppress(AttributeError, LookupError):
            if find(*name) is value:
                return name
    return None
