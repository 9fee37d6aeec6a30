"""Hands the strict guards to Dynamo when it builds an entry's guards.

They join no earlier, because tracing reads its own guards (to reuse nested regions, for one) and
rejects kinds that it does not know. They never join code that is saved or exported.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo.resume_execution import ContinueExecutionCache

from tripguard._dynamo import assumptions, operators
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.features import RULES
from tripguard._dynamo.hooks.patches import Patches, report_failure
from tripguard._dynamo.lowering.draft import MARK
from tripguard._dynamo.strict import waivers
from tripguard._dynamo.strict.framework import skipped_guards
from tripguard._dynamo.strict.framework.cursor import strict_guard
from tripguard._dynamo.strict.framework.trace import UNREACHABLE, GuardMaker, Trace


def install(patches: Patches, makers: dict[str, GuardMaker]) -> None:
    patches.around(manifest.GUARDS_BUILT, functools.partial(_with_strict_guards, makers))
    patches.around(manifest.GUARDS_SORTED, _strict_guards_last)
    patches.after(manifest.BACKEND_CALLED, _compiled)


def _compiled(compiled: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    assumptions.of(output).scratch.runs_live |= operators.runs_live(compiled, module)


def _with_strict_guards(makers: dict[str, GuardMaker], original: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    f_code, output_graph = list(given.values())[1:3]
    relaxed, saving = is_relaxed(f_code), given.get("save_guards", False)
    build = functools.partial(original, *args, **kwargs)
    with skipped_guards.in_this_thread(strict=not relaxed):
        if relaxed or saving or output_graph.export:
            assumptions.take(output_graph)
            build()
        else:
            _build_strictly(build, output_graph, makers, written_code(f_code))


def _strict_guards_last(original: Any, manager: Any, guards: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Build strict guards last: guards run in the order of building, and ours need stock's type checks."""
    guards = sorted(guards, key=lambda it: hasattr(it.create_fn, "strict_label"))
    return original(manager, guards, *args, **kwargs)


def is_relaxed(f_code: CodeType) -> bool:
    """Whether the user has waived all strictness for the function that is being compiled."""
    code = written_code(f_code)
    return any(waiver.covers(code, None) for waiver in waivers.in_force())


def traces_strictly(tx: Any) -> bool:
    """Whether strictness may change how this translator traces."""
    saved = tx.output.export or getattr(tx.output, "package", None) is not None
    return not saved and not is_relaxed(tx.output.root_tx.f_code)


def _build_strictly(
    build: Callable[[], None], output: Any, makers: dict[str, GuardMaker], code: CodeType
) -> None:
    try:
        stock, added = _strengthened(output, makers, code)
    except Exception as error:
        report_failure("assembly", error)
        stock, added = list(output.guards), []
    while True:
        try:
            with guards_replaced(output.guards, stock + added):
                build()
            return
        except AssertionError as error:
            # Dynamo tries the guards on the frame that they were made for. One of ours may be what failed.
            failed = [it for it in added if f"{MARK} {it.create_fn.strict_label}" in str(error)]
            if not failed:
                raise
            report_failure(failed[0].create_fn.strict_rule, AssertionError(failed[0].create_fn.strict_label))
            stock, added = unbuilt(stock), unbuilt(it for it in added if it not in failed)


def _strengthened(output: Any, makers: dict[str, GuardMaker], code: CodeType) -> tuple[list[Any], list[Any]]:
    """The guards of stock's that stay, and the strict ones."""
    added, waived = [], waivers.in_force()
    with torch._C.DisableTorchFunction():
        trace = Trace(output)
        for rule, make in (("assembly", _checks), *reversed(makers.items())):  # see `RULES` for the order
            try:
                for guard in make(trace):
                    kind = guard.create_fn.strict_label.kind
                    assert kind in waivers.KINDS, f"no rule in RULES lists the guard {kind}"
                    vars(guard.create_fn).setdefault("strict_rule", rule)
                    added.append(guard)
            except Exception as error:
                report_failure(rule, error)
    kept = [it for it in added if not any(w.covers(code, it.create_fn.strict_label) for w in waived)]
    return trace.guards, kept


def _checks(trace: Trace) -> Iterator[Any]:
    """The guards that rules have asked for through `assume`."""
    for (source, check), stack in trace.assumed.checks.items():
        value = None if source is None else trace.value(source)
        if value is not UNREACHABLE and issubclass(type(value), check.of):
            guard = strict_guard(check.label, source, stack, check.build, *check.arguments)
            if (rule := check.build.__module__.rpartition(".")[2]) in RULES:
                guard.create_fn.strict_rule = rule
            yield guard


def unbuilt(guards: Iterable[Any]) -> list[Any]:
    """Copies of guards, less what building leaves on them, which a second build would trip over."""
    blank = dict.fromkeys(("guard_types", "code_list", "obj_weakref", "guarded_class_weakref"))
    return [dataclasses.replace(guard, **blank) for guard in guards]


@contextlib.contextmanager
def guards_replaced(guard_set: Any, guards: list[Any]) -> Iterator[None]:
    stock, guard_set.inner = guard_set.inner, type(guard_set.inner)(guards)
    try:
        yield
    finally:
        guard_set.inner = stock


def written_code(code: CodeType) -> CodeType:
    """The function as the user wrote it, of which `code` may be the rest after a graph break."""
    resumed = ContinueExecutionCache.generated_code_metadata
    while code in resumed:
        code = resumed[code].code
    return code
