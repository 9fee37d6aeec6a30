"""Says why a call missed: it finds the nearest entry, and describes each of its guards that fails."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard._diagnostics import lines, writers
from tripguard._diagnostics.changes import Describer, condition
from tripguard._diagnostics.functions import Function
from tripguard._diagnostics.observers import Miss
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._engine import guards
from tripguard._engine.builder import Failure
from tripguard._explain.values import summary
from tripguard._reports.grouping import grouped
from tripguard._reports.records import Change, Recompile

_FREED = re.compile(r"because (.*?)(?: \(strict guard .*)? got deallocated", re.DOTALL)


class Candidate(NamedTuple):
    """One of PyTorch's entries for the code that missed."""

    manager: Any
    managed: ManagedEntry | None
    backend: object
    is_alive: bool


def _candidates(miss: Miss) -> list[Candidate]:
    """The dead ones too, but no variant for a change that is over, which would explain nothing."""
    listed = [
        Candidate(it.guard_manager, managed_entry(it.guard_manager), it.backend, it.code is not None)
        for it in frame_hooks._debug_get_cache_entry_list(miss.code)
    ]
    return [
        it for it in listed if not it.managed or all(test(miss.variables) for test in it.managed.conditions)
    ]


def _distance(managed: ManagedEntry, failures: list[Failure]) -> int:
    """A failure that hides a large subtree counts for more than one."""
    total = 0
    for what, position, index, _ in failures:
        node = managed.built.node(position)
        hides = position and (what == "step" or node.guards[index].kind == guards.Type.name)
        total += node.size.bit_length() if hides else 1
    return total


def changes_of(
    managed: ManagedEntry, failures: list[Failure], function: Function, variables: dict[str, Any]
) -> Iterator[Change]:
    describer, since = Describer(managed.built, function), managed.journal_time
    for failure in failures:
        line = writers.writer(managed.built, describer.speller, failure, variables, since)
        yield from describer.changes(failure, line)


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
        changes += changes_of(*min(failing, key=lambda pair: _distance(*pair)), miss.function, miss.variables)
    elif stock := next((it.manager for it in sibling_entries or entries if not it.managed), None):
        changes += _by_stock(stock, miss.variables)
    return changes


def explain(miss: Miss) -> Recompile | None:
    """None for a function's first compile."""
    entries = _candidates(miss)
    dead = [it.manager for it in entries if not it.is_alive]
    alive = [(it, vars(it.manager).get("_tripguard_function")) for it in entries if it.is_alive]
    alike = [it for it, function in alive if miss.function.is_like(function or miss.function)]
    # An entry that died with a guarded object explains the next miss, and later ones if nothing else does.
    unexplained = [it for it in dead if not vars(it).get("_tripguard_explained")]
    try:
        changes = _against_nearest(miss, alike)
    except Exception as error:  # an explanation must never cost the program its call
        after = f"failed, and describing that raised {summary(error)}"
        changes = [Change("the guards", "passed", after, "other")]
    for manager in unexplained or ([] if changes or alike else dead[-1:]):
        manager._tripguard_explained = True
        changes.append(_freed(getattr(manager, "invalidation_reason", "a guarded object")))
    if not changes:
        return None
    function = miss.function
    return Recompile(function.name, function.defined_at, lines.caller(), len(alike), *grouped(changes))
