"""What reports are made of. Every field is text or a number, so that no user object is kept alive."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, overload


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


@dataclasses.dataclass(frozen=True, slots=True)
class Recompile:
    """A call that no compiled version of a function could serve."""

    function: str
    defined_at: Line
    called_at: Line | None
    entries: int
    """The compiled versions that there were. The changes are against the nearest."""
    changes: tuple[Change, ...]
    omitted: int = 0
    """Further changes, past the limit of one record."""
    outcome: str = "failed"
    """`compiled`; `eager` if Dynamo gave up; `refused` by `no_recompiles()`; or `failed` with an error."""
    seconds: float = 0.0


class Explanation(Sequence[Recompile]):
    """Recompiles, the oldest first. It prints as a report, in a terminal or a notebook."""

    def __init__(
        self, recompiles: Sequence[Recompile], earlier: int = 0, cache_notes: Sequence[str] = ()
    ) -> None:
        self._recompiles = tuple(recompiles)
        self.earlier = earlier
        """How many recompiles came before these."""
        self.cache_notes = tuple(cache_notes)
        """Why saved entries did not fit, and why new ones could not be saved, in the cache on disk."""

    @overload
    def __getitem__(self, index: int) -> Recompile: ...
    @overload
    def __getitem__(self, index: slice) -> "Explanation": ...
    def __getitem__(self, index: int | slice) -> "Recompile | Explanation":
        return Explanation(self._recompiles[index]) if isinstance(index, slice) else self._recompiles[index]

    def __len__(self) -> int:
        return len(self._recompiles)

    def __repr__(self) -> str:
        from tripguard._reports import wording

        return wording.plain(wording.explanation(self))

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from tripguard._reports import terminal, wording

        yield from terminal.styled(wording.explanation(self))

    def _repr_html_(self) -> str:
        from tripguard._reports import pages, wording

        return pages.notebook_cell(wording.explanation(self))


class RecompileError(RuntimeError):
    """A compiled function would have been compiled again inside `no_recompiles()`."""

    def __init__(self, recompile: Recompile) -> None:
        super().__init__(recompile)
        self.recompile = recompile

    def __str__(self) -> str:
        return f"a recompile is not allowed here\n{Explanation([self.recompile])}"


def line_from(data: dict[str, Any] | None) -> Line | None:
    return None if data is None else Line(**data)


def change_from(data: dict[str, Any]) -> Change:
    """The reverse of `dataclasses.asdict`."""
    lines: dict[str, Any] = {name: line_from(data[name]) for name in ("relied_on_at", "changed_at")}
    lines["sources"] = tuple(data["sources"])
    return Change(**(data | lines))


for _public in (Line, Change, Recompile, Explanation, RecompileError):
    _public.__module__ = "tripguard"
