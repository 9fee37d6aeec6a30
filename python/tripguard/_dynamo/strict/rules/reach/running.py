"""Watches one call, for code that only a dispatcher leads to: Python kernels, a subclass's handlers."""

import contextlib
import dataclasses
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from tripguard._dynamo.strict.rules.reach import owners


@dataclasses.dataclass
class Ran:
    codes: dict[types.CodeType, None] = dataclasses.field(default_factory=dict)
    """Of the users' functions that ran."""
    rules: list[Any] = dataclasses.field(default_factory=list)
    """What `torch.library` holds for an operator: its backward pass, or the dtype of its autocast rule."""
    is_complete: bool = True

    def _hear(self, frame: types.FrameType, event: str, _argument: object) -> None:
        if event != "call":
            return
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module in ("torch._library.autograd", "torch.library"):
            self.rules += [frame.f_locals[it] for it in ("info", "cast_inputs") if it in code.co_freevars]
        elif not str(module).startswith("torch.") and code not in self.codes and owners.is_users(module):
            self.codes[code] = None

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


def functions_with(codes: list[types.CodeType]) -> list[types.FunctionType]:
    """This searches the whole heap, so it is the last resort."""
    found = gc.get_referrers(*codes) if codes else []
    return [
        it for it in found if type(it) is types.FunctionType and any(it.__code__ is code for code in codes)
    ]
