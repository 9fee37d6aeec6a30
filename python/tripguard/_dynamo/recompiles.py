"""Says why a call missed: it finds the nearest entry, and describes each of its guards that fails."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tripguard._dynamo import lines, spelling, writers
from tripguard._dynamo.changes import Describer, Failure
from tripguard._dynamo.draft import Note
from tripguard._dynamo.functions import Function
from tripguard._dynamo.observers import Candidate, Miss
from tripguard._dynamo.summaries import summary
from tripguard._reports.grouping import grouped
from tripguard._reports.records import Change, Recompile

if TYPE_CHECKING:
    from tripguard._dynamo.entries import Takeover

_FREED = re.compile(r"because (.*?)(?: \(strict guard .*)? got deallocated", re.DOTALL)


def _distance(takeover: "Takeover", failures: list[Failure]) -> int:
    """A failure that hides a large subtree counts for more than one."""
    tree, total = takeover.built.tree, 0
    for what, position, index, _ in failures:
        node = tree.path(position)[-1][1] if position else None
        hides = node is not None and (what == "step" or node.guards[index].kind == "type")
        total += node.size.bit_length() if node is not None and hides else 1
    return total


def changes_of(
    takeover: "Takeover", failures: list[Failure], function: Function, variables: dict[str, Any]
) -> Iterator[Change]:
    describer, since = Describer(takeover.built, function), takeover.journal_time
    for failure in failures:
        tree = takeover.built.tree
        line = None if since is None else writers.writer(tree, describer.speller, failure, variables, since)
        yield from describer.changes(failure, line)


def _by_stock(manager: Any, variables: dict[str, Any]) -> Iterator[Change]:
    """An entry on PyTorch's own guards tells only its first failure."""
    verdict = manager.check_verbose(variables)
    for text in [] if verdict.result else verdict.verbose_code_parts[:1]:
        note = Note([text], None, False)
        yield Change(spelling.condition(note), "True", "False", "other", False, lines.relied_on(note))


def _freed(reason: str) -> Change:
    found = _FREED.search(reason)
    name = spelling.condition(Note([found[1] if found else reason], None, False))
    name = name + ")" * (name.count("(") - name.count(")"))
    return Change(name.removesuffix(".__code__"), "(as compiled)", "freed", "freed", "strict guard" in reason)


def _backend_name(backend: Any) -> str:
    name = getattr(backend, "compiler_name", None)
    return name if isinstance(name, str) else summary(backend)


def _against_nearest(miss: Miss, entries: list[Candidate]) -> list[Change]:
    rivals = [it for it in entries if it.backend is miss.backend or it.backend == miss.backend]
    changes = []
    if entries and not rivals:
        before, after = _backend_name(entries[0].backend), _backend_name(miss.backend)
        after = f"{after}, with other options" if before == after else after
        changes.append(Change("the backend", before, after, "backend"))
    takeovers = [entry.takeover for entry in rivals or entries if entry.takeover]
    tried = [(it, it.built.tree.failures(miss.variables, True)) for it in takeovers]
    # An entry that passes belongs to another isolated region, or another thread has just made it.
    if failing := [pair for pair in tried if pair[1]]:
        changes += changes_of(*min(failing, key=lambda pair: _distance(*pair)), miss.function, miss.variables)
    elif stock := next((it.manager for it in rivals or entries if not it.takeover), None):
        changes += _by_stock(stock, miss.variables)
    return changes


def explain(miss: Miss, entries: list[Candidate]) -> Recompile | None:
    """None for a function's first compile. `entries` are all of PyTorch's, the dead ones included."""
    dead = [it.manager for it in entries if not it.is_alive]
    alike = [
        it
        for it in entries
        if it.is_alive and miss.function.is_like(vars(it.manager).get("_tripguard_function", miss.function))
    ]
    # A death explains the next miss, and later ones only if nothing else does.
    untold = [it for it in dead if not vars(it).get("_tripguard_told")]
    try:
        changes = _against_nearest(miss, alike)
    except Exception as error:  # an explanation must never cost the program its call
        changes = [
            Change("the guards", "passed", f"failed, and describing that raised {summary(error)}", "other")
        ]
    for manager in untold or ([] if changes or alike else dead[-1:]):
        manager._tripguard_told = True
        changes.append(_freed(getattr(manager, "invalidation_reason", "a guarded object")))
    if not changes:
        return None
    function = miss.function
    return Recompile(function.name, function.defined_at, lines.caller(), len(alike), *grouped(changes))
