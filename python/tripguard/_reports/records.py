"""What reports are made of. Every field is text or a number, so that no user object is kept alive."""

import dataclasses
from typing import Any

Data = dict[str, Any]
"""A report, or one of its rows, as it is written to JSON."""


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    """A line of the program."""

    file: str
    number: int
    function: str
    text: str = ""


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    """One failing guard, or the same one in several layers."""

    source: str
    """The value as the program spells it. Indices that vary read `[3,17]`, `[0..35]` or `[*]`."""
    before: str
    after: str
    kind: str
    """The cause, such as `size`, `counter` or `hook`."""
    strict: bool = False
    """Only Tripguard's strict guards noticed it."""
    relied_on_at: Line | None = None
    changed_at: Line | None = None
    """Known only under `enable(trace_changes=True)`, and only for a write to an attribute or a dict."""
    advice: str = ""
    count: int = 1
    sources: tuple[str, ...] = ()
    """Each of the values that `source` stands for, up to a limit."""
    reached_from: Line | None = None
    """If `relied_on_at` is in an installed package, the compiled line of the program that led there."""


@dataclasses.dataclass(frozen=True, slots=True)
class Recompile:
    """A call that no compiled version of a function could serve."""

    function: str
    defined_at: Line
    called_at: Line | None
    entries: int
    """How many compiled versions the function had. The changes are against the nearest one."""
    changes: tuple[Change, ...]
    omitted: int = 0
    """Further changes, past the limit of one record."""
    outcome: str = "failed"
    """`compiled`; `eager` if Dynamo gave up; `refused` by `no_recompiles()`; or `failed` with an error."""
    seconds: float = 0.0
    shared: bool = False
    """The new entry took the code of an equal graph, so the backend was not called."""
    generalised: tuple[str, ...] = ()
    """The values that kept changing, and that entries have stopped guarding from this one on."""


def change_from(data: Data) -> Change:
    """The reverse of `dataclasses.asdict`."""
    names = ("relied_on_at", "changed_at", "reached_from")
    lines: Data = {name: Line(**data[name]) if data.get(name) else None for name in names}
    fields: Data = data | lines | {"sources": tuple(data["sources"])}
    return Change(**fields)


for _public in (Line, Change, Recompile):
    _public.__module__ = "tripguard"
