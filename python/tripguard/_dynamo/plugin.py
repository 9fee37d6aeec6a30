"""Attaches the engine to Dynamo, and detaches it."""

import dataclasses

from torch._dynamo import convert_frame

from tripguard import _core
from tripguard._dynamo import calls, entries, feeding, interference, recording, savings, tensors, writers
from tripguard._dynamo import strict as strictness
from tripguard._dynamo.patches import Patches
from tripguard._warnings import warn_once


@dataclasses.dataclass
class _Attachment:
    strict: bool
    patches: Patches = dataclasses.field(default_factory=Patches)


_attachment: _Attachment | None = None


def _has_weaker_entries(strict: bool) -> bool:
    codes = [code for reference in list(convert_frame.input_codes.seen) if (code := reference())]
    marks = (
        vars(entry.guard_manager).get("_tripguard_strict")
        for code in codes
        for entry in entries.live_entries(code)
    )
    return any(mark is None or (strict and not mark) for mark in marks)


def _attach(attachment: _Attachment) -> None:
    patches = attachment.patches
    tensors.connect()
    if attachment.strict and (missing := strictness.install(patches)):
        warn_once(f"With this PyTorch, Tripguard cannot guard: {', '.join(missing)}.", stacklevel=4)
    calls.install(patches)  # first, since it must see PyTorch's own functions
    recording.install(patches)
    entries.install(patches, strictness.is_strict if attachment.strict else None)
    feeding.install(patches)
    interference.install(patches)
    savings.install(patches)


def enable(*, strict: bool, verify: bool, trace_changes: bool = False) -> None:
    global _attachment
    # No compile may see half of the patches.
    with convert_frame.compile_lock:
        if _attachment is None or _attachment.strict != strict:
            disable()
            if _has_weaker_entries(strict):
                warn_once(
                    "Some code was compiled before tripguard.enable(), and keeps the guards that it has. "
                    "Enable Tripguard first, or call torch.compiler.reset() now.",
                    stacklevel=3,
                )
            _attachment = _Attachment(strict)
            try:
                _attach(_attachment)
            except BaseException:
                disable()
                raise
        if trace_changes and not _core.can_watch_dicts():
            warn_once("trace_changes needs dict watchers, which came with Python 3.12.", stacklevel=3)
        writers.set_wanted("enable", trace_changes)
        _core.set_verify(verify)
        _core.set_active(True)
        _core.new_epoch()


def disable() -> None:
    global _attachment
    with convert_frame.compile_lock:
        attachment, _attachment = _attachment, None
        _core.set_active(False)
        _core.set_verify(False)
        writers.set_wanted("enable", False)
        if attachment is not None:
            attachment.patches.undo()
