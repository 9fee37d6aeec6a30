"""Attaches Tripguard to Dynamo, feature by feature, and detaches it."""

import contextlib
import dataclasses
import importlib
import sys
from typing import Any

from torch._dynamo import convert_frame

from tripguard import _core
from tripguard._collectors import observers, writers
from tripguard._dynamo import saving
from tripguard._dynamo import strict as strictness
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.features import FEATURES
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import trampolines
from tripguard._dynamo.saving.options import Options
from tripguard._stats import tally
from tripguard._torch import layout
from tripguard._warnings import warn_once

_WRAPPERS = ("compile_wrapper", "disable_wrapper", "module_call", "wrapper_module_call", "resuming", "plans")


@dataclasses.dataclass
class _Enabled:
    strict: bool
    attachment: Attachment


_enabled: _Enabled | None = None


def attachment() -> Attachment | None:
    return _enabled.attachment if _enabled else None


def _has_weaker_entries(strict: bool) -> bool:
    from tripguard._dynamo.runtime import entries

    codes = [code for reference in list(convert_frame.input_codes.seen) if (code := reference())]
    managers = (entry.guard_manager for code in codes for entry in entries.live_entries(code))
    marks = (vars(manager).get("_tripguard_strict") for manager in managers)
    return any(mark is None or (strict and not mark) for mark in marks)


def _examine_process(attached: Attachment) -> None:
    """Turn off the features that cannot work for a reason that the manifest does not cover."""
    connection = layout.connect()
    if connection.problem:
        attached.turn_off("recording", f"this build of PyTorch is unknown: {connection.problem}")
    if connection.layout is None:
        attached.turn_off("tensor_layout", "this build of PyTorch has an unknown tensor layout")
    if sys.version_info >= (3, 12) and not _core.can_watch_dicts():
        attached.turn_off("dict_watchers", "this Python has no dict watcher to spare, or is 3.13.0")
    if not survey.is_official(survey.version()) and attached.is_on("engine"):
        _examine_build(attached)


def _examine_build(attached: Attachment) -> None:
    """A nightly or a vendor's build gets the engine only if the two agree in a trial."""
    if not attached.survey.is_ported and (problems := list(attached.survey.problems.values())):
        more = f", and {len(problems) - 1} more" if problems[1:] else ""
        attached.turn_off("engine", f"this build differs from 2.{survey.release()}: {problems[0]}{more}")
        return
    attached.verdict = importlib.import_module("tripguard._dynamo.hooks.verdicts").of_this_build()
    if attached.verdict.problem:
        attached.turn_off("engine", attached.verdict.problem)


def _attach(attached: Attachment, strict: bool) -> None:
    def attach(feature: str, *parts: tuple[Any, ...]) -> None:
        """Each part is a module, and the further arguments of its `install`."""

        def install(patches: Patches) -> None:
            for name, *arguments in parts:  # on an unknown PyTorch, the import itself may fail
                importlib.import_module(f"tripguard.{name}").install(patches, *arguments)

        attached.attach(feature, install)

    attached.attach("hiding", trampolines.hide_from_dynamo)
    _examine_process(attached)
    if strict:
        strictness.install(attached)
    attach("fresh_tensors", ("_dynamo.lowering.fresh_tensors",))
    is_strict = strictness.is_strict if strict else None
    attach("misses", ("_compiles", attached, is_strict), ("_collectors.misses",))
    attach("recording", ("_dynamo.lowering.recording", attached), ("_dynamo.runtime.entries",))
    attach("phases", ("_collectors.phases",))
    attach("graph_breaks", ("_collectors.breaks",))
    attach("eager_calls", ("_dynamo.runtime.eager_frames",))
    attach("dropped_guards", ("_collectors.dropped_guards", strict))
    if strict:  # before the variants, which take their own entries out of the counts that it sees
        attach("recompiles", ("_dynamo.recompiles.limits",), ("_dynamo.recompiles.traces",))
    attach("variants", ("_dynamo.variants.budget",), ("_dynamo.variants.traces",))
    attach("engine", ("_dynamo.runtime.calls", attached), ("_dynamo.runtime.lookup_patches",))
    attach("checkpoints", ("_dynamo.runtime.checkpoints",))
    attach("feed", ("_dynamo.runtime.feeding",))
    attach("resuming", ("_dynamo.runtime.resuming",))
    attach("epilogues", ("_dynamo.runtime.epilogues",))
    attach("plans", ("_dynamo.plans.planner",))
    attach("graph_trees", ("_dynamo.plans.graph_trees", attached))
    attach("build_speedups", ("_dynamo.lowering.build_speedups",))
    observers.attach(attached)
    tally.unknown_wrappers.update(it for it in _WRAPPERS if attached.cause(it) == it)


def _saved_entries() -> Any:
    return importlib.import_module("tripguard._collectors.saved_entries")


def _warning(attached: Attachment, strict: bool) -> str | None:
    """The warning that lists the features that are off, less the shortcuts that are off with the engine."""
    listed = [
        f"{feature.title} ({attached.why_off(key)})"
        for key, feature in FEATURES.items()
        if (cause := attached.cause(key))
        and (strict or feature.kind != "protection")
        and (cause == key or feature.kind != "shortcut" or key == "engine")
        and (cause == key or cause != "assembly")
    ]
    if not listed:
        return None
    start = f"On this build of PyTorch {survey.version()}, Tripguard has turned off"
    if not attached.survey.is_ported and not attached.is_on("engine"):
        start = (
            f"Tripguard does not know PyTorch {survey.version()}, so PyTorch's own evaluator checks the "
            "guards, which is slower. Tripguard has turned off"
        )
    return f"{start}: {'; '.join(listed)}. Run `tripguard doctor` to see what is on."


def _guard_graphs(attached: Attachment, trace_changes: bool) -> None:
    from tripguard._graphs import guarding

    if reason := attached.why_off("captured_graphs") or guarding.attach(traces_changes=trace_changes):
        attached.turn_off("captured_graphs", reason)
        warn_once(
            f"Tripguard cannot guard CUDA graphs on PyTorch {survey.version()}: {reason}.", stacklevel=4
        )


def _release_graphs(*, for_good: bool) -> None:
    if guarding := sys.modules.get("tripguard._graphs.guarding"):
        guarding.detach(for_good=for_good)


def enable(
    *,
    strict: bool,
    verify: bool,
    trace_changes: bool = False,
    cache: Options | None = None,
    cuda_graphs: bool = False,
) -> None:
    global _enabled
    # No compile may see half of the patches.
    with convert_frame.compile_lock:
        _release_graphs(for_good=not cuda_graphs)
        if _enabled is None or _enabled.strict != strict:
            disable(keeps_graphs=True)
            _enabled = _Enabled(strict, Attachment())
            try:
                _attach(_enabled.attachment, strict)
                if _enabled.attachment.is_on("misses") and _has_weaker_entries(strict):
                    warn_once(
                        "Some code was compiled before tripguard.enable(), and keeps the guards that it "
                        "has. Enable Tripguard first, or call torch.compiler.reset() now.",
                        stacklevel=3,
                    )
                if text := _warning(_enabled.attachment, strict):
                    warn_once(text, cause=str(_warning(_enabled.attachment, True)), stacklevel=3)
            except BaseException:
                disable()
                raise
        if trace_changes and not _core.can_watch_dicts():
            warn_once("trace_changes needs dict watchers, which came with Python 3.12.", stacklevel=3)
        writers.set_wanted("enable", trace_changes)
        _core.set_verify(verify)
        _core.set_active(_enabled.attachment.is_on("engine"))
        _core.new_epoch()
        if cuda_graphs:
            _guard_graphs(_enabled.attachment, trace_changes)
        saving.stop()
        if cache is not None:
            saving.start(cache, _enabled.attachment, strict, _saved_entries)


def disable(*, keeps_graphs: bool = False) -> None:
    global _enabled
    with convert_frame.compile_lock if _enabled else contextlib.nullcontext():
        enabled, _enabled = _enabled, None
        _release_graphs(for_good=not keeps_graphs)
        _core.set_active(False)
        _core.set_verify(False)
        writers.set_wanted("enable", False)
        if enabled is not None:
            saving.stop()
            observers.detach()
            enabled.attachment.detach()
