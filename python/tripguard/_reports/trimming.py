"""Keeps the profile of a large job to a size that can be opened. Totals and advice are never cut."""

import json
from typing import Any

from tripguard._reports.records import Data

# The lists of a function that may be cut. Each gets at most this share of the room that is left.
_SHARES = {
    "graph_breaks": 0.15,
    "compiles": 0.35,
    "backward_compiles": 0.1,
    "loads": 0.1,
    "cache_notes": 0.1,
    "invalidations": 0.1,
    "live_guards": 0.2,
    "modules": 0.2,
    "guards": 1.0,
}
_LATEST_LAST = ("compiles", "backward_compiles", "loads")
_FEWER_CHANGES = 3


def _size(row: object) -> int:
    """The bytes that a row takes in the JSON file, with its indentation."""
    text = json.dumps(row, indent=1)
    return len(text) + 4 * text.count("\n") + 6


def _brief(row: Data) -> Data:
    """A compile's row with only its first changes, and only one source for each."""
    changes = [it | {"sources": it["sources"][:1]} for it in row["changes"][:_FEWER_CHANGES]]
    return row | {"changes": changes, "omitted": row["omitted"] + len(row["changes"]) - len(changes)}


def _taken(rows: list[Any], room: float) -> tuple[list[Any], int]:
    """The first rows that fit, and their size."""
    used = 0
    for count, row in enumerate(rows):
        if used + (size := _size(row)) > room:
            return rows[:count], used
        used += size
    return rows, used


def _fits(functions: list[Data], room: float) -> bool:
    rows = [row for it in functions for name in _SHARES for row in it[name]]
    return len(_taken(rows, room)[0]) == len(rows)


def trimmed(report: Data, most_bytes: int) -> Data:
    """Where rows have been cut, a function's `left_out` says how many, by the name of the list."""
    functions = [it | {"left_out": dict(it["left_out"])} for it in report["functions"]]
    bare = [
        it | {name: [] for name in _SHARES} | {"left_out": dict.fromkeys(_SHARES, 1000)} for it in functions
    ]
    room = most_bytes - len(json.dumps(report | {"functions": bare}, indent=1))
    if _fits(functions, room):
        return report
    for name, share in _SHARES.items():
        left, order = room * share, -1 if name in _LATEST_LAST else 1
        for rank, function in enumerate(functions):
            # The most costly functions come first, and may take more than an even share.
            allowed = left * max(1 / (len(functions) - rank), 0.2 / (rank + 1))
            rows = function[name][::order]
            kept, used = _taken(rows, allowed)
            if name == "compiles" and len(kept) < len(rows):
                kept, used = _taken([_brief(it) for it in rows], allowed)
            if len(kept) < len(rows):
                function["left_out"][name] = function["left_out"].get(name, 0) + len(rows) - len(kept)
            function[name], left, room = kept[::order], left - used, room - used
    return report | {"functions": functions}
