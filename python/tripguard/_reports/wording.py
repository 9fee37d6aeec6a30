"""The lines of a report, each a list of spans with a role. Plain text, terminals and pages all show these."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

from tripguard._reports.grouping import is_about
from tripguard._reports.records import Change, Line, Recompile

Span = tuple[str, str]
"""A role (`title`, `source`, `before`, `after`, `note`, `advice`, or none) and text."""
Row = list[Span]

PHASES = {
    "tracing": "tracing",
    "guards": "building guards",
    "aot_autograd": "AOTAutograd",
    "codegen": "code generation",
    "loading": "loading from a cache",
}
"""The phases of a compile, by their keys in a report."""

IN_WRAPPER = ", in its wrapper at "
"""Part of the name of a decorator's frame, if the function that it wraps has a frame too."""

AFTER_LINE = ", after line "
"""Part of the name of the code after a graph break."""

GRAPH = "CUDA graph"
"""In an audit, the name of the function for the replays of a graph that the program has captured."""

_VERBS = {
    "compiled": "was recompiled",
    "eager": "fell back to eager mode",
    "refused": "would have been recompiled",
    "failed": "failed to recompile",
}


def printable(text: str) -> str:
    """Escapes control characters as in a string literal."""
    if text.isprintable():
        return text
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in text)


def plain(rows: Iterable[Row]) -> str:
    return "\n".join("".join(printable(text) for _, text in row) for row in rows)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def value_of_line(index: str, number: int) -> str:
    """A name for a temporary that crosses a graph break in the middle of a line."""
    return f"<value {index} of line {number}>"


def is_value_of_line(source: str) -> bool:
    return source.startswith("<value ")


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:,.{1 if seconds < 100 * scale else 0}f} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0"


def short_path(file: str) -> str:
    _, installed, inside = file.rpartition(f"-packages{os.sep}")
    if installed:
        return inside
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return file


def place(line: Line) -> str:
    return f"{short_path(line.file)}:{line.number}"


def quoted(line: Line) -> str:
    return f"{place(line)} in {line.function}" + (f": {line.text}" if line.text else "")


def changes(listed: Iterable[Change], omitted: int = 0, *, advise: bool = True) -> Iterator[Row]:
    given = set()
    for change in listed:
        row = [("", "  "), ("source", change.source), ("", ": ")]
        row += [("before", change.before), ("", " -> "), ("after", change.after)]
        if change.count > 1:
            row.append(("note", f"  ({change.count:,} places)"))
        if change.strict:
            row.append(("note", "  (strict guard)"))
        yield row
        if change.relied_on_at:
            yield [("note", f"      relied on at {quoted(change.relied_on_at)}")]
        if change.reached_from:
            yield [("note", f"      reached from {quoted(change.reached_from)}")]
        if change.changed_at:
            yield [("note", f"      changed at {quoted(change.changed_at)}")]
        if advise and change.advice and change.advice not in given:
            given.add(change.advice)
            yield [("advice", f"      {change.advice}")]
    if omitted:
        yield [("note", f"  and {counted(omitted, 'more change')}")]


def remedies_applied(is_shared: bool, generalised: Sequence[str]) -> Iterator[Row]:
    if is_shared:
        yield [("note", "  Its graph equals one that was compiled before, so the two share their code.")]
    if generalised:
        names = ", ".join(generalised[:3]) + (
            f" and {len(generalised) - 3} more" if len(generalised) > 3 else ""
        )
        yield [
            ("note", "  From now on it is not recompiled for each value of "),
            ("source", names),
            ("note", "."),
        ]


def _recompile(record: Recompile, later: Sequence[Recompile]) -> Iterator[Row]:
    """`later` has this record and those after it."""
    rest = f" ({place(record.defined_at)}) {'was traced again' if record.shared else _VERBS[record.outcome]}"
    if record.outcome == "compiled":
        rest += f" in {duration(record.seconds)}"
    if record.called_at:
        rest += f", called at {place(record.called_at)}"
    if record.entries > 1:
        rest += f"; against the nearest of {record.entries} entries"
    yield [("title", record.function), ("", rest)]
    solved = [name for it in later if it.defined_at == record.defined_at for name in it.generalised]
    listed = (
        dataclasses.replace(it, advice="") if is_about(it.sources or [it.source], solved) else it
        for it in record.changes
    )
    yield from changes(listed, record.omitted)
    yield from remedies_applied(record.shared, record.generalised)


def explanation(report: Sequence[Recompile], earlier: int, cache_notes: Sequence[str]) -> Iterator[Row]:
    if not report:
        yield [("", "No recompiles seen. Tripguard sees those that follow tripguard.enable().")]
    if earlier:
        yield [("note", f"After {counted(earlier, 'earlier recompile')}:")]
    for index, record in enumerate(report):
        if index:
            yield []
        yield from _recompile(record, report[index:])
    if cache_notes:
        yield from ([], [("title", "The cache on disk")])
        yield from ([("", f"  {it}")] for it in cache_notes)
