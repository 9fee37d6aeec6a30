"""Checks that are made once, when an entry is loaded and its guards have passed. Each raises Rejected."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

from tripguard._dynamo import names
from tripguard._dynamo.saving import descriptions, folded
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._objects import owners
from tripguard._objects.fingerprints import code_digest, digest


def _same_result(function: Any, args: list[Any], kwargs: dict[str, Any], expected: str) -> None:
    if digest(descriptions.contents(function(*args, **kwargs))) != expected:
        raise Rejected(f"{function.__name__}() gives another result, which is assumed to be constant")


def _codes_named(module: str, path: str) -> list[str]:
    """The code digests of the function that has this name, and of the function that it wraps."""
    try:
        function = names.member(module, path)
        codes = (getattr(it, "__code__", None) for it in (function, inspect.unwrap(function)))
    except Exception:
        return []
    return [code_digest(it) for it in codes if isinstance(it, types.CodeType)]


def _same_code(module: str, path: str, expected: list[str]) -> None:
    if _codes_named(module, path) != expected:
        raise Rejected(f"{module}.{path}, in which the graph broke, has changed")


def _has_global(reader: Any, name: str, module: str | None) -> None:
    scope = reader.frame.f_globals
    if name not in scope or (module and getattr(scope[name], "__name__", None) != module):
        raise Rejected(f"the global {name} is gone, or is another module")


def of_entry(seen: Observations, writer: Writer, globals_loaded: set[str]) -> Iterator[Call]:
    scope = writer.locations.globals.value
    for name in sorted(globals_loaded & scope.keys()):
        yield Call(_has_global, READER, name, scope[name].__name__ if inspect.ismodule(scope[name]) else None)
    # A graph break stays in the saved code, so the entry must not outlive the code that caused it.
    for function in seen.inlined.values():
        module, path = function.__module__, function.__qualname__.partition(".<locals>.")[0]
        is_guarded = id(function.__code__) in writer.locations.by_address
        if not is_guarded and owners.is_users(module) and (codes := _codes_named(module, path)):
            yield Call(_same_code, module, path, codes)
    yield from folded.checks(seen.assumed.questions.values(), writer)
    for function, args, kwargs, result in seen.constant_calls:
        yield Call(_same_result, function, args, kwargs, digest(descriptions.contents(result)))
