"""The `compiles.Reporter`: takes each miss to the history, to `no_recompiles()`, and to the observers."""

import collections
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from torch._dynamo import config, convert_frame, eval_frame
from torch.utils import _python_dispatch

from tripguard._diagnostics import functions, recompiles, writers
from tripguard._diagnostics.observers import Miss, notify
from tripguard._dynamo import compiles
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._dynamo.variants.budget import Attempt
from tripguard._reports import history
from tripguard._warnings import warn_once


def _is_passed_over() -> bool:
    """Whether Dynamo will run this one call eagerly, whatever its guards say."""
    if getattr(config, "inline_torch_dispatch_torch_compile", False):
        return bool(config.disable or convert_frame.any_torch_dispatch_mode_on_stack())
    return bool(config.disable or _python_dispatch.is_in_any_mode_without_ignore_compile_internals())


def pass_over(frame: Any, backend: object) -> None:
    notify(lambda observer: observer.missed(Miss(frame.f_code, frame.f_locals, frame.f_globals, backend)))


def begin(frame: Any, backend: object) -> Callable[[Any, bool], None] | None:
    """Raises RecompileError where recompiles are banned."""
    if _is_passed_over():
        return None
    miss = Miss(frame.f_code, frame.f_locals, frame.f_globals, backend)
    miss.recompile = recompiles.explain(miss)
    notify(lambda observer: observer.missed(miss))
    if miss.recompile is not None:
        history.refuse_if_banned(miss.recompile)
        history.add(miss.recompile)
    miss.began = time.perf_counter()
    return functools.partial(_end, miss)


def _end(miss: Miss, manager: Any, runs_eagerly: bool) -> None:
    seconds = time.perf_counter() - miss.began
    if manager is not None:
        manager._tripguard_function = miss.function
    if (begun := miss.recompile) is not None:
        outcome = "eager" if runs_eagerly or manager is None else "compiled"
        miss.recompile = dataclasses.replace(begun, outcome=outcome, seconds=seconds)
        history.amend(begun, miss.recompile)
    notify(lambda observer: observer.served(miss, manager, manager and managed_entry(manager), seconds))


def guarded(managed: ManagedEntry, output_graph: Any, as_stock: Callable[[Any], None]) -> None:
    managed.journal_time = writers.follow(managed.built.tree, output_graph.local_scope)
    managed.on_drop.append(lambda: notify(lambda observer: observer.dropped(managed)))
    notify(lambda observer: observer.guarded(managed, output_graph, as_stock))


def advice(labels: set[str | None], function: str) -> str:
    """The calls of `relax` that waive all these guards."""
    if None in labels or not labels:
        return f"tripguard.relax() on {function}"
    kinds = collections.defaultdict(list)
    for label in sorted(filter(None, labels)):
        kinds[label.partition("(")[0]].append(label)
    # Hooks move on to modules of other classes.
    names = [alike[0] if len(alike) == 1 and "HOOKS" not in kind else kind for kind, alike in kinds.items()]
    return "; ".join(f"tripguard.relax(guard={name!r})" for name in names)


def warn(attempt: Attempt) -> None:
    frame, miss, why = attempt.frame, attempt.cause, attempt.warning
    attempt.warning = None
    if not (why and miss and attempt.group):
        return
    function = functions.of_frame(frame.f_code, frame.f_locals, frame.f_globals)
    subject = f"what {', '.join(filter(None, miss.labels)) or 'a strict guard'} watches"
    with contextlib.suppress(Exception):  # an explanation must never cost the program its call
        changes = recompiles.changes_of(miss.original, miss.failures, function, frame.f_locals)
        subject = next((it.source for it in changes if it.before != "True"), subject)
    warn_once(
        f"Tripguard runs {function.name} eagerly while {subject} differs from what was first compiled, "
        f"because {why}. Stock PyTorch would ignore the change, and run the old code. If that is what you "
        f"want, call {advice(attempt.group.labels, function.name)} before compiling.",
        cause=f"eager variant of {function.name} at {function.defined_at}",
    )


def _forgetting(original: Callable[[], None]) -> Callable[[], None]:
    def reset_code_caches() -> None:
        original()
        history.clear()
        notify(lambda observer: observer.reset())

    eval_frame.skip_code(reset_code_caches.__code__)
    return reset_code_caches


def install(patches: Patches, attachment: Attachment, is_strict: Callable[[Any], bool] | None) -> None:
    compiles.install(patches, attachment, sys.modules[__name__], is_strict)
    history.clear()  # there may have been a reset while Tripguard was disabled
    patches.wrap(manifest.CACHES_RESET, _forgetting)
