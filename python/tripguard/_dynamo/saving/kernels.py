"""What a saved entry requires of a custom operator, and how it finds the rules that the dispatcher holds."""

import gc
import re
import sys
import types
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo import extensions, names, operators
from tripguard._dynamo.hooks import closures
from tripguard._dynamo.saving.errors import Rejected
from tripguard._engine import guards
from tripguard._objects.fingerprints import code_digest, digest

_RULES = torch._library.autograd


def digest_of(name: str) -> str:
    """A digest of an operator's schemas, the dispatch keys that have kernels, and the libraries of those."""
    space, _, short = name.partition("::")
    if (packet := getattr(getattr(torch.ops, space), short, None)) is None:
        return ""
    parts = []
    for overload in (getattr(packet, it) for it in packet.overloads()):
        keys = re.findall(r"^(\w+)(?:\[alias\])?: ", torch._C._dispatch_dump(overload.name()), re.MULTILINE)
        parts.append(
            (
                str(overload._schema),
                sorted(keys),
                list(map(str, overload.tags)),
                list(map(str, overload.py_kernels)),
            )
        )
    return digest(parts, extensions.behind(name))


def guard_for(name: str, expected: str) -> _core.Guard:
    """The guard on this process's count of the operator's registrations."""
    if digest_of(name) != expected:
        raise Rejected(f"the operator {name} has another schema, or other kernels")
    return guards.Equals(operators.registrations.setdefault(name, 0)).native()


def _function(module: str, name: str, code: str) -> types.FunctionType:
    """The module's one function that has this name and this code. A lambda has to be searched for."""
    scope = vars(sys.modules[module])
    for look in (lambda: [scope.get(name)], lambda: gc.get_referrers(scope)):
        functions = (it for it in look() if type(it) is types.FunctionType and it.__globals__ is scope)
        if (
            len(
                found := [
                    it for it in functions if (it.__qualname__, code_digest(it.__code__)) == (name, code)
                ]
            )
            == 1
        ):
            return found[0]
    raise LookupError(name)


def _autograd_rules() -> dict[str, Any]:
    """What `register_autograd` was last given for each operator. It makes a class of it."""
    found = {}
    for cls in torch.autograd.Function.__subclasses__():
        if type(backward := cls.backward) is types.FunctionType and backward.__module__ == _RULES.__name__:
            cells = closures.variables(closures.variables(backward).get("orig_backward", backward))
            found[str(cells.get("op"))] = cells.get("info")
    return found


def _autograd_rule(operator: str) -> Any:
    return _autograd_rules()[operator]


def guess_at(rule: Any) -> names.Name | None:
    """How another process may find a rule of an operator's. Only a run can show that it is the one in use."""
    if type(rule) is _RULES.Info:
        return next(((_autograd_rule, name) for name, it in _autograd_rules().items() if it is rule), None)
    if type(rule) is not types.FunctionType:
        return None
    name = rule.__globals__.get("__name__"), rule.__qualname__, code_digest(rule.__code__)
    try:
        return (_function, *name) if _function(*name) is rule else None  # type: ignore[arg-type]
    except LookupError:
        return None
