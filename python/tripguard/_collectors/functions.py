"""What a compiled frame is called in reports."""

import inspect
import re
import types
from typing import Any, NamedTuple, cast

import torch
from torch._dynamo import external_utils

from tripguard import _core
from tripguard._collectors import lines
from tripguard._dynamo.strict.framework.assembly import written_code
from tripguard._phrases.spelling import Speller
from tripguard._phrases.values import class_name
from tripguard._reports.records import Line
from tripguard._reports.wording import AFTER_LINE, value_of_line

_STACK = "___stack"


class Function(NamedTuple):
    name: str
    defined_at: Line
    namespace: int
    """The address of its globals."""
    wrapped: int = 0
    """For a wrapper's frame, the address of the function or module that it wraps. Otherwise 0."""
    aliases: tuple[tuple[tuple[object, ...], str], ...] = ()
    """What the user calls a wrapper's variables: `self`, and the parameters that are packed in `*args`."""
    frame: tuple[str, int, str, int] = ("", 0, "", 0)
    """The file, line, name and hash of the frame's own code, which tell apart frames that share a name."""

    def speller(self, tree: _core.Tree) -> Speller:
        return Speller(tree, self.namespace, dict(self.aliases))

    def respell(self, source: str) -> str:
        """A source that starts at one of the frame's variables, with the user's name for that."""
        for (variable, *indices), alias in self.aliases:
            start = f"{variable}{''.join(f'[{it}]' for it in indices)}"
            if re.match(rf"{re.escape(start)}(?!\w)", source):
                return alias + source.removeprefix(start)
        return source

    def is_like(self, other: "Function") -> bool:
        """False for two functions that only share a wrapper's code, and so do not recompile each other."""
        return self.name == other.name or self.wrapped == other.wrapped


def _wrapped(code: types.CodeType, variables: dict[str, Any]) -> tuple[str, Any] | None:
    """If the frame looks like a `*args` wrapper, the name and value of the callable in its closure."""
    if not code.co_flags & inspect.CO_VARARGS:
        return None
    kinds = (types.FunctionType, types.MethodType, torch.nn.Module)
    found = [(name, it) for name in code.co_freevars if issubclass(type(it := variables.get(name)), kinds)]
    return found[0] if len(found) == 1 else None


def wrapped_variable(code: types.CodeType, variables: dict[str, Any]) -> str | None:
    return (wrapped := _wrapped(code, variables)) and wrapped[0]


def _innermost_code(function: Any) -> types.CodeType | None:
    function = function.__func__ if type(function) is types.MethodType else function
    if type(function) is not types.FunctionType:
        return None
    try:
        inner = inspect.unwrap(
            function, stop=lambda it: type(vars(it)["__wrapped__"]) is not types.FunctionType
        )
    except ValueError:  # it wraps itself
        return function.__code__
    return cast(types.CodeType, inner.__code__)


def of_frame(code: types.CodeType, variables: dict[str, Any], namespace: dict[str, Any]) -> Function:
    written = written_code(code)
    name, address = written.co_qualname, 0
    aliases: list[tuple[tuple[object, ...], str]] = []
    if wrapped := _wrapped(code, variables):
        variable, target = wrapped
        address, is_bound = id(target), type(target) is not types.FunctionType
        if issubclass(type(target), torch.nn.Module):
            name, target = f"{class_name(type(target))}.forward", getattr(type(target), "forward", None)
            aliases += [((variable,), "self")] * (namespace is vars(external_utils))
        else:
            address, name = id(getattr(target, "__func__", target)), getattr(target, "__qualname__", name)
        if (inner := _innermost_code(target)) is not None:
            written, packed = inner, code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            parameters = inner.co_varnames[is_bound + code.co_argcount : inner.co_argcount]
            aliases += [((packed, index), it) for index, it in enumerate(parameters)]
    name, first = name.rpartition("<locals>.")[2], written.co_firstlineno
    if code is not written_code(code):
        broken_at = code.co_name.rpartition("_at_")[2]
        name, first = f"{name}{AFTER_LINE}{broken_at}", int(broken_at) if broken_at.isdigit() else first
        # Name the temporaries that cross the graph break, such as the result of the call that caused it.
        stack = (it for it in code.co_varnames if it.startswith(_STACK))
        aliases += [((it,), value_of_line(it.removeprefix(_STACK), first)) for it in stack]
    place = lines.line(written.co_filename, first, written.co_name)
    frame = code.co_filename, code.co_firstlineno, code.co_name, hash(code.co_code)
    return Function(name, place, id(namespace), address, tuple(aliases), frame)
