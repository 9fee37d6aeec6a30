"""Watches one call, for code that only a dispatcher leads to: Python kernels, a subclass's handlers."""

import contextlib
import dataclasses
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from tripguard._dynamo.strict.rules.reach.reads import Chain, reads_of
from tripguard._objects import owners
from tripguard._objects.lookups import lookup


@dataclasses.dataclass
class Ran:
    codes: dict[types.CodeType, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Of the users' functions that ran, with their globals."""
    rules: list[Any] = dataclasses.field(default_factory=list)
    """What `torch.library` holds for an operator: its backward pass, or the dtype of its autocast rule."""
    functions: dict[type, None] = dataclasses.field(default_factory=dict)
    """The autograd functions that were applied. Their backward passes have yet to run."""
    updates: list[tuple[object, Chain, bool]] = dataclasses.field(default_factory=list)
    """Stores through a local variable: its value, the chain, and whether that is one of `Reads.changed`."""
    is_complete: bool = True

    def _hear(self, frame: types.FrameType, event: str, _argument: object) -> None:
        if event == "return" and frame.f_code in self.codes:
            self._note_updates(frame)
        if event != "call":
            return
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module in ("torch._library.autograd", "torch.library"):
            self.rules += [frame.f_locals[it] for it in ("info", "cast_inputs") if it in code.co_freevars]
        elif not str(module).startswith("torch.") and (code in self.codes or owners.is_users(module)):
            self.codes[code] = frame.f_globals
            if code.co_name in ("forward", "setup_context") and code.co_argcount:
                context = type(frame.f_locals.get(code.co_varnames[0]))
                if issubclass(context, torch.autograd.function.BackwardCFunction):
                    self.functions[vars(context)["_forward_cls"]] = None

    def _note_updates(self, frame: types.FrameType) -> None:
        reads = reads_of(frame.f_code)
        for chain in reads.updated | reads.changed:
            if chain.start == "other" and chain.name in frame.f_locals:
                self.updates.append((frame.f_locals[chain.name], chain, chain not in reads.updated))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() is not None:  # there is room for only one profiler
            self.is_complete = False
            yield
            return
        sys.setprofile(self._hear)
        try:
            yield
        finally:
            sys.setprofile(None)

    def functions_with(self, codes: list[types.CodeType]) -> list[types.FunctionType]:
        named = {code: _by_name(code, self.codes[code]) for code in codes}
        # This searches the whole heap, less what `gc.freeze` has set aside, so it is the last resort.
        rest = [code for code, function in named.items() if function is None]
        found = [it for it in (gc.get_referrers(*rest) if rest else ()) if type(it) is types.FunctionType]
        return [
            *filter(None, named.values()),
            *(it for it in found if any(it.__code__ is code for code in rest)),
        ]


def _by_name(code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType | None:
    """The function or method that a module defines with this code."""
    first, *names = code.co_qualname.split(".")
    found = namespace.get(first)
    for name in names:
        found = lookup(found, name) if issubclass(type(found), type) else None  # type: ignore[arg-type]
    if isinstance(found, staticmethod | classmethod):
        found = found.__func__
    return found if type(found) is types.FunctionType and found.__code__ is code else None
