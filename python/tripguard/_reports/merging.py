"""Merges the report of a `DataLoader` worker into that of its parent process."""

from collections.abc import Callable, Sequence

from tripguard._reports import profiles
from tripguard._reports.records import Data
from tripguard._reports.wording import PHASES

_SUMS = (
    "calls",
    "entries",
    "fallback_entries",
    "recompiles",
    "abandoned_recompiles",
    "eager_calls",
    "eager_seconds",
    "compile_seconds",
    "guard_seconds",
)


def _joined(rows: list[Data], keys: Sequence[str], merge: Callable[[Data, Data], Data]) -> list[Data]:
    """Merge the rows that agree in `keys`."""
    joined: dict[str, Data] = {}
    for row in rows:
        key = repr([row[name] for name in keys])
        joined[key] = merge(joined[key], row) if key in joined else dict(row)
    return list(joined.values())


def _summing(*names: str) -> Callable[[Data, Data], Data]:
    return lambda first, second: first | {name: first[name] + second[name] for name in names}


def audits(first: Data, second: Data) -> Data:
    """A merged finding keeps the `first_call` and `last_call` of one process."""
    keys = "function", "defined_at", "called_at", "changes"
    return _summing("calls", "stale_calls")(first, second) | {
        "findings": _joined(first["findings"] + second["findings"], keys, _summing("calls")),
        "unaudited": second["unaudited"] | first["unaudited"],
    }


def _functions(first: Data, second: Data) -> Data:
    """The measurements of single guards are taken from the process with more calls."""
    busier, other = sorted((first, second), key=lambda it: -it["calls"])
    both = _summing(*_SUMS)(busier, other)
    both["why_eager"] = first["why_eager"] or second["why_eager"]
    both["compile_phases"] = _summing(*PHASES)(first["compile_phases"], second["compile_phases"])
    breaks = first["graph_breaks"] + second["graph_breaks"]
    both["graph_breaks"] = _joined(breaks, ("reason", "at", "inside"), _summing("count", "calls", "seconds"))
    both["cache_notes"] = list(dict.fromkeys(first["cache_notes"] + second["cache_notes"]))
    for name in ("compiles", "backward_compiles", "loads"):
        both[name] = sorted(first[name] + second[name], key=lambda it: it["at"])
    return both


def profiles_of(first: Data, second: Data) -> Data:
    keys = "name", "defined_at"
    functions = _joined(first["functions"] + second["functions"], keys, _functions)
    idle = profiles.without_work(first) + profiles.without_work(second)
    rest = _joined(idle, keys, _summing("compile_seconds"))
    return first | profiles.assemble(functions, rest, first["seconds"])
