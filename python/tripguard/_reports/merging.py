"""Adds the report of a data loader's worker to that of the process that it works for."""

from typing import Any

from tripguard._reports import profiles

Data = dict[str, Any]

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


def _joined(
    first: list[Data], second: list[Data], keys: tuple[str, ...], sums: tuple[str, ...]
) -> list[Data]:
    """Rows that agree in `keys` become one."""
    rows: dict[str, Data] = {}
    for row in (*first, *second):
        if (known := rows.get(key := repr([row[name] for name in keys]))) is None:
            rows[key] = dict(row)
        else:
            known.update({name: known[name] + row[name] for name in sums})
    return list(rows.values())


def audits(first: Data, second: Data) -> Data:
    """The numbers of a finding's first and last call stay those of one process."""
    keys = "function", "defined_at", "called_at", "changes"
    return first | {
        "calls": first["calls"] + second["calls"],
        "stale_calls": first["stale_calls"] + second["stale_calls"],
        "findings": _joined(first["findings"], second["findings"], keys, ("calls",)),
        "unaudited": second["unaudited"] | first["unaudited"],
    }


def _functions(first: Data, second: Data) -> Data:
    """What was sampled of single guards stays that of the busier one."""
    both = max(first, second, key=lambda it: it["calls"]) | {
        name: first[name] + second[name] for name in _SUMS
    }
    both["why_eager"] = first["why_eager"] or second["why_eager"]
    both["compile_phases"] = {
        name: it + second["compile_phases"][name] for name, it in first["compile_phases"].items()
    }
    keys, sums = ("reason", "at", "inside"), ("count", "calls", "seconds")
    both["graph_breaks"] = _joined(first["graph_breaks"], second["graph_breaks"], keys, sums)
    both["cache_notes"] = list(dict.fromkeys(first["cache_notes"] + second["cache_notes"]))
    for name in ("compiles", "backward_compiles", "loads"):
        both[name] = sorted(first[name] + second[name], key=lambda it: it["at"])
    return both


def profiles_of(first: Data, second: Data) -> Data:
    functions: dict[str, Data] = {}
    for it in (*first["functions"], *second["functions"]):
        key = repr((it["name"], it["defined_at"]))
        functions[key] = _functions(functions[key], it) if key in functions else dict(it)
    rest = _joined(
        profiles.without_work(first),
        profiles.without_work(second),
        ("name", "defined_at"),
        ("compile_seconds",),
    )
    return first | profiles.assemble(list(functions.values()), rest, first["seconds"])
