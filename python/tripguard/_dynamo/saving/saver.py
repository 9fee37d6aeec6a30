"""Saves what Dynamo has made of a miss: an entry, or the decision to give up on the frame."""

import contextlib
import functools
import json
import pickle
import time
import zlib
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo.hooks.patches import first_line
from tripguard._dynamo.recompiles import history
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._dynamo.saving import archives, binaries, bytecode, entries, index, ranks
from tripguard._dynamo.saving.attempts import GaveUp
from tripguard._dynamo.saving.context import Context
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.events import Event, log
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.strict.framework.assembly import written_code
from tripguard._objects.fingerprints import digest
from tripguard._stats import tally
from tripguard._warnings import warn_once


def obstacle_of(error: Exception) -> NotSaveable:
    """A copy without the traceback, which would hold the frame."""
    if isinstance(error, NotSaveable):
        return NotSaveable(str(error), error.remedy, error.stack)
    if isinstance(error, OSError):
        return NotSaveable(str(error), "Make room in the folder, or make it writable")
    return NotSaveable(f"saving it raised {first_line(error)}", "Please report it")


def _dump(context: Context, seen: Observations, guarded: Any, managed: ManagedEntry | None) -> entries.Parts:
    speller, is_direct = context.cache.wording.speller, context.cache.resumes_directly
    dump = functools.partial(entries.dump, context.frame, guarded, managed, seen, speller, is_direct)
    parts = seen.call.dumped(dump) if guarded and seen.call else dump()
    # An entry that this process rejects is no use to the next.
    try:
        with context.reader(parts, seen.salt) as reader:
            context.check(reader)
    except Rejected as error:
        raise NotSaveable(f"its saved guards would not hold ({'; '.join(error.args)})") from error
    return parts


def dump_attempt(context: Context, seen: Observations, managed: ManagedEntry | None) -> entries.Parts:
    return _dump(context, seen, None, managed)


def _write(context: Context, seen: Observations, parts: entries.Parts, number: int, **fields: object) -> str:
    code, cache = context.frame.f_code, context.cache
    parts["attempts"] = pickle.dumps(seen.failed_attempts)
    parts["settings"] = zlib.compress(json.dumps(context.salted_settings(seen.salt)).encode(), 1)
    manifest = {
        "function": context.name,
        "resumes_at": None if written_code(code) is code else code.co_firstlineno,
        "backend": seen.backend,
        "torch": str(torch.__version__),
        "key": context.key,
        "salt": seen.salt.hex(),
        "fills_in": any(it.was_empty for it in seen.assumed.untraced),
        "graph": seen.graph,
        "rank": ranks.own() if seen.reads.rank else None,
        "tracer": seen.carried.tracer,
        "compiles_backward": seen.carried.compiles_backward,
        **dict.fromkeys(("ends_the_call", "verifies", "gave_up", "at_the_limit"), False),
        **fields,
    }
    identity = digest([parts[it] for it in ("texts", "guards", "requirements", "results", "attempts")])
    probe = [*seen.probes.get(parts["guards"], ()), *[index.RANK] * seen.reads.rank]
    name = context.index.write(probe, number, identity, archives.Archive(manifest, parts))
    context.note_use(cache.folder.path / name)
    log.info("%s: saved as %s", context.name, name)
    return name


def save_giving_up(context: Context, seen: Observations, outcome: Any) -> None:
    if outcome.apply_to_code and seen.was_traced and not seen.last_attempt and context.has_a_key:
        context.remarks.add("given-up")
    elif outcome.apply_to_code and seen.last_attempt:
        with contextlib.suppress(OSError):  # saving an entry will warn of it
            at_the_limit = bool((miss := history.current.get()) and miss.gives_up)
            gave_up = GaveUp.of(outcome, seen.failure)
            _write(context, seen, seen.last_attempt, 0, gave_up=gave_up, at_the_limit=at_the_limit)


def _save(context: Context, seen: Observations, guarded: Any) -> None:
    managed = managed_entry(guarded.guard_manager)
    ends_the_call = managed is not None and managed.ends_the_call
    if managed and not managed.is_original and not ends_the_call:
        raise NotSaveable(
            "it serves only while a change lasts that breaks the graph", "Mend that graph break"
        )
    new_globals = context.frame.f_globals.keys() - seen.globals_before
    seen.generated |= new_globals & bytecode.globals_loaded(guarded.code)
    parts, number = _dump(context, seen, guarded, managed), guarded.compile_id.frame_compile_id
    call, own_parts = seen.call, frozenset({*parts, "attempts", "settings"})
    if call:
        seen.reads.rank |= call.stored.reads_the_rank
        parts |= call.stored.parts_so_far()
    if call and call.holds_the_graph:
        parts |= seen.carried.take()
    seen.carried.records.clear()
    if call and seen.backend == "inductor":
        parts |= binaries.of_triton()
    name = _write(context, seen, parts, number, ends_the_call=ends_the_call, verifies=_core.is_verifying())
    if call is None:
        return
    if not (stored := call.stored).adders:
        stored.first, stored.own_parts = (context.cache.folder, name), own_parts
        stored.reads_the_rank = seen.reads.rank
        keeper = call.recording if call.recording and call.is_vouched_for else seen.carried
        keeper.add_parts = stored.add_parts
    stored.adders.append(context.adder(name))


def save_entry(context: Context, seen: Observations, guarded: Any) -> None:
    began = time.perf_counter()
    try:
        _save(context, seen, guarded)
    except Exception as error:
        if isinstance(error, OSError):
            warn_once(
                f"Tripguard cannot save to {context.cache.folder.path}, so the next run will compile this "
                f"code again: {error}.",
                cause="an entry that cannot be written",
            )
        tally.unsaveable_entries += 1
        obstacle = obstacle_of(error)
        line = context.cache.wording.line(context.frame, obstacle.stack)
        reason = f"{obstacle}, at {line}. {obstacle.remedy}."
        if context.has_a_key and not isinstance(error, OSError):
            context.remarks.add("unsaved", f"{line}. {obstacle.remedy}")  # the reason may spell out a key
        log.info("%s: not saved: %s", context.name, reason)
        context.report(Event("unsaveable", (reason,), time.perf_counter() - began))
    else:
        context.remarks.withdraw()
        tally.saved_entries += 1
        context.report(Event("saved", (), time.perf_counter() - began))
