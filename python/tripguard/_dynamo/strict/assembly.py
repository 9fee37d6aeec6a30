"""Hands the strict guards to Dynamo when it builds an entry's guards.

They join no earlier, because tracing reads its own guards (to reuse nested regions, for one) and
rejects kinds that it does not know. They never join code that is saved or exported.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.resume_execution import ContinueExecutionCache

from ..patches import Patches
from . import notes, settings, waivers
from .trace import Maker, Trace


def install(patches: Patches, makers: list[Maker]) -> None:
    def with_strict_guards(original: Any) -> Any:
        # Dynamo's own signature, whoever else has wrapped the method.
        names = list(inspect.signature(original).parameters)[3:]

        @functools.wraps(original)
        def init(manager: Any, f_code: CodeType, output_graph: Any, *args: Any, **kwargs: Any) -> None:
            relaxed = is_relaxed(f_code)
            saving = (dict(zip(names, args, strict=False)) | kwargs).get("save_guards", False)
            with contextlib.ExitStack() as stack:
                stack.enter_context(settings.in_this_thread(strict=not relaxed))
                if relaxed or saving or output_graph.export:
                    notes.take(output_graph)
                else:
                    guards = _strengthened(output_graph, makers, _written_code(f_code), waivers.in_force())
                    stack.enter_context(_replaced(output_graph.guards, guards))
                original(manager, f_code, output_graph, *args, **kwargs)
                _name_distinct_objects(manager)

        return init

    def strict_guards_last(original: Any) -> Any:
        # Leaves run in the order that they are added, and ours count on stock's type checks.
        @functools.wraps(original)
        def build_guards(manager: Any, sorted_guards: list[Any], *args: Any, **kwargs: Any) -> Any:
            ordered = sorted(sorted_guards, key=lambda guard: hasattr(guard.create_fn, "strict_label"))
            return original(manager, ordered, *args, **kwargs)

        return build_guards

    patches.wrap(CheckFunctionManager, "__init__", with_strict_guards)
    patches.wrap(CheckFunctionManager, "build_guards", strict_guards_last)


def is_relaxed(f_code: CodeType) -> bool:
    """Whether the user has waived all strictness for the function that is being compiled."""
    code = _written_code(f_code)
    return any(waiver.covers(code, None) for waiver in waivers.in_force())


def traces_strictly(tx: Any) -> bool:
    """Whether strictness may change how this translator traces."""
    saved = tx.output.export or getattr(tx.output, "package", None) is not None
    return not saved and not is_relaxed(tx.output.root_tx.f_code)


def _strengthened(
    output: Any, makers: list[Maker], code: CodeType, waived: list[waivers.Waiver]
) -> list[Any]:
    with torch._C.DisableTorchFunction():
        trace = Trace(output)
        # Class guards come last, since other makers may ask for more of them.
        added = [guard for make in reversed(makers) for guard in make(trace)]
    kept = [g for g in added if not any(w.covers(code, g.create_fn.strict_label) for w in waived)]
    return trace.guards + kept


@contextlib.contextmanager
def _replaced(guard_set: Any, guards: list[Any]) -> Iterator[None]:
    stock, guard_set.inner = guard_set.inner, type(guard_set.inner)(guards)
    try:
        yield
    finally:
        guard_set.inner = stock


def _written_code(code: CodeType) -> CodeType:
    """The function as the user wrote it, of which `code` may be the rest after a graph break."""
    resumed = ContinueExecutionCache.generated_code_metadata
    while code in resumed:
        code = resumed[code].code
    return code


def _name_distinct_objects(manager: Any) -> None:
    """Dynamo explains a failed no-aliasing guard by searching this list for duplicates."""
    names = vars(manager).pop("_tripguard_distinct", None)
    if names and hasattr(manager.guard_manager, "no_tensor_aliasing_sources"):
        manager.guard_manager.no_tensor_aliasing_sources = [
            *manager.guard_manager.no_tensor_aliasing_sources,
            *names,
        ]
