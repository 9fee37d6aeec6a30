"""What `explain()` returns, and the error that shows one."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from tripguard._reports import wording
from tripguard._reports.records import Recompile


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

    def _rows(self) -> Iterator[wording.Row]:
        return wording.explanation(self, self.earlier, self.cache_notes)

    def __repr__(self) -> str:
        return wording.plain(self._rows())

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from tripguard._reports import terminal  # it imports Rich, which is slow

        yield from terminal.styled(self._rows())

    def _repr_html_(self) -> str:
        from tripguard._reports import pages  # it imports Jinja, which is slow

        return pages.notebook_cell(self._rows())


class RecompileError(RuntimeError):
    """A compiled function would have been compiled again inside `no_recompiles()`."""

    def __init__(self, recompile: Recompile) -> None:
        super().__init__(recompile)
        self.recompile = recompile

    def __str__(self) -> str:
        return f"a recompile is not allowed here\n{Explanation([self.recompile])}"


for _public in (Explanation, RecompileError):
    _public.__module__ = "tripguard"
