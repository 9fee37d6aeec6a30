"""Says why a call missed: it finds the nearest entry, and describes each of its guards that fails."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard._collectors import lines
from tripguard._collectors.changes import Describer, condition
from tripguard._collectors.functions import Function
from tripguard._collectors.observers import Miss
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._engine import guards
from tripguard._engine.builder import Failure
from tripguard._phrases.values import summary
from tripguard._reports.grouping import essential, grouped, is_about
from tripguard._reports.records import Change, Recompile

_MOST_COMPARED = 8
_FREED = re.compile(r"because (.*?)(?: \(strict guard .*)? got deallocated", re.DOTALL)


class Candidate(NamedTuple):
    """One of PyTorch's entries for the code that missed."""

    manager: Any
    managed: ManagedEntry | None
    backend: object
    is_alive: bool


def _candidates(miss: Miss) -> list[Candidate]:
    """The code's entries, invalidated ones included, but no variant whose conditions no longer hold."""
    listed = [
        Candidate(it.guard_manager, managed_entry(it.guard_manager), it.backend, it.code is not None)
        for it in frame_hooks._debug_get_cache_entry_list(miss.code)
    ]
    return [
        it
        for it in _by_last_use(listed)
        if not it.managed or all(test(miss.variables) for test in it.managed.conditions)
    ]


def _by_last_use(listed: list[Candidate]) -> list[Candidate]:
    """The most recently used first. Direct calls reorder the engine's caches, and not PyTorch's list."""
    ordered = list(listed)
    for cache in {it.managed.cache for it in listed if it.managed and it.managed.cache}:
        ranks = {entry: rank for rank, entry in enumerate(cache.entries)}
        members = {
            index: ranks[it.managed.entry]
            for index, it in enumerate(listed)
            if it.managed and it.managed.entry in ranks
        }
        for index, source in zip(members, sorted(members, key=members.__getitem__), strict=True):
            ordered[index] = listed[source]
    return ordered


def _hidden(managed: ManagedEntry, failure: Failure) -> int:
    """A penalty for a missing or retyped value, which may hide more changes. It grows with its subtree."""
    what, position, index, _ = failure
    if what == "relation" or not position:
        return 0
    node = managed.built.node(position)
    hides = what == "step" or node.guards[index].kind == guards.Type.name
    return max(node.size.bit_length() - 2, 0) if hides else 0


def _nearest(
    miss: Miss, failing: list[tuple[ManagedEntry, list[Failure]]]
) -> tuple[ManagedEntry, list[Failure]]:
    """The entry with the fewest changes after grouping. A tie goes to the most recently used."""

    def distance(pair: tuple[ManagedEntry, list[Failure]]) -> int:
        managed, failures = pair
        describer = Describer(managed.built, failures, miss.function, miss.variables)
        changes, omitted = grouped(essential(describer.changes()))
        return len(changes) + omitted + max(_hidden(managed, it) for it in failures)

    if len(failing) == 1:
        return failing[0]
    # Describing failures is slow, so older entries with many of them are not compared.
    likely = sorted(range(1, len(failing)), key=lambda index: len(failing[index][1]))[: _MOST_COMPARED - 1]
    return min((failing[index] for index in (0, *sorted(likely))), key=distance)


def changes_of(
    managed: ManagedEntry, failures: list[Failure], function: Function, variables: dict[str, Any]
) -> Iterator[Change]:
    fixed_sizes = getattr(managed.manager(), "_tripguard_fixed_sizes", None)
    describer = Describer(managed.built, failures, function, variables, fixed_sizes)
    yield from describer.changes(managed.journal_time)


def _by_stock(manager: Any, variables: dict[str, Any]) -> Iterator[Change]:
    """An entry on PyTorch's own guards tells only its first failure."""
    verdict = manager.check_verbose(variables)
    for text in [] if verdict.result else verdict.verbose_code_parts[:1]:
        note = Note([text], None, False)
        yield Change(condition(text), "True", "False", "other", False, lines.relied_on(note))


def _freed(reason: str) -> Change:
    found = _FREED.search(reason)
    name = condition(found[1] if found else reason)
    name = name + ")" * (name.count("(") - name.count(")"))
    return Change(name.removesuffix(".__code__"), "(as compiled)", "freed", "freed", "strict guard" in reason)


def _backend_name(backend: Any) -> str:
    name = getattr(backend, "compiler_name", None)
    return name if isinstance(name, str) else summary(backend)


def _against_nearest(miss: Miss, entries: list[Candidate]) -> list[Change]:
    sibling_entries = [it for it in entries if it.backend is miss.backend or it.backend == miss.backend]
    changes = []
    if entries and not sibling_entries:
        before, after = _backend_name(entries[0].backend), _backend_name(miss.backend)
        after = f"{after}, with other options" if before == after else after
        changes.append(Change("the backend", before, after, "backend"))
    managed_entries = [entry.managed for entry in sibling_entries or entries if entry.managed]
    tried = [(it, it.built.failures(miss.variables)) for it in managed_entries]
    # An entry that passes belongs to another isolated region, or another thread has just made it.
    if failing := [pair for pair in tried if pair[1]]:
        changes += essential(changes_of(*_nearest(miss, failing), miss.function, miss.variables))
    elif stock := next((it.manager for it in sibling_entries or entries if not it.managed), None):
        changes += _by_stock(stock, miss.variables)
    return changes


def refusal(miss: Miss, change: Change) -> Recompile:
    """The record of a call that `no_recompiles(eager=False)` refuses, although it is no recompile."""
    record = Recompile(miss.function.name, miss.function.defined_at, lines.caller(), 0, ())
    with contextlib.suppress(Exception):  # the ban must hold even if the explanation fails
        record = explain(miss) or record
    return dataclasses.replace(record, changes=(*record.changes, *grouped([change])[0]))


def remedied(record: Recompile, function: Function, is_shared: bool, generalised: Sequence[str]) -> Recompile:
    """The record of a recompile whose cost Tripguard has removed. What that covers needs no advice."""
    names = tuple(function.respell(condition(it)) for it in generalised)
    changes = tuple(
        dataclasses.replace(it, advice="") if is_shared or is_about(it.sources, names) else it
        for it in record.changes
    )
    return dataclasses.replace(record, changes=changes, shared=is_shared, generalised=names)


def explain(miss: Miss) -> Recompile | None:
    """None for a function's first compile."""
    entries = _candidates(miss)
    dead = [it.manager for it in entries if not it.is_alive]
    alive = [(it, vars(it.manager).get("_tripguard_function")) for it in entries if it.is_alive]
    alike = [it for it, function in alive if miss.function.is_like(function or miss.function)]
    # An entry invalidated by a freed object explains the next miss, and later ones if nothing else does.
    unexplained = [it for it in dead if not vars(it).get("_tripguard_explained")]
    try:
        changes = _against_nearest(miss, alike)
    except Exception as error:  # a failing explanation must not break the call
        after = f"failed, and describing that raised {summary(error)}"
        changes = [Change("the guards", "passed", after, "other")]
    for manager in unexplained or ([] if changes or alike else dead[-1:]):
        manager._tripguard_explained = True
        changes.append(_freed(getattr(manager, "invalidation_reason", "a guarded object")))
    if not changes:
        return None
    function = miss.function
    return Recompile(function.name, function.defined_at, lines.caller(), len(alike), *grouped(changes))
