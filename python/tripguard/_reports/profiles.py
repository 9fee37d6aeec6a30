"""A profile as plain data: its totals, and the fields that an older one lacks."""

from typing import Any

from tripguard._reports import remedies
from tripguard._reports.wording import PHASES

Data = dict[str, Any]


def assemble(functions: list[Data], without_work: list[Data], job_seconds: float) -> Data:
    """`without_work` has the frames in which Dynamo found nothing to compile."""
    functions = sorted(
        functions, key=lambda it: -it["compile_seconds"] - it["guard_seconds"] - it["eager_seconds"]
    )
    for it in functions:
        it["guard_seconds_per_call"] = _per_call(it)
    given_up = [
        {name: it[name] for name in ("name", "defined_at", "eager_calls", "compile_seconds")}
        | {name: it["why_eager"][name] for name in ("reason", "at")}
        for it in functions
        if it["why_eager"] and not it["entries"]
    ]
    return {
        "advice": remedies.advise(functions, job_seconds),
        "functions": functions,
        "never_compiled": given_up + without_work,
    }


def _per_call(function: Data) -> float | None:
    """The slow checks and the misses too. A function's first call has no guards to check."""
    return function["guard_seconds"] / max(function["calls"] - 1, 1) if function["guard_seconds"] else None


def complete(report: Data) -> Data:
    """With blanks for the fields that have been added since version 1 came out."""
    lists = ("graph_breaks", "backward_compiles", "loads", "cache_notes")
    blank: Data = {
        "eager_calls": 0,
        "eager_seconds": 0.0,
        "why_eager": None,
        "compile_phases": {},
        "left_out": {},
    }
    blank |= {name: [] for name in lists}
    functions = [blank | {"guard_seconds_per_call": _per_call(it)} | it for it in report["functions"]]
    for it in functions:
        it["compiles"] = [{"own_line": None, "backward_seconds": 0.0} | row for row in it["compiles"]]
        abandoned = (row for row in it["compiles"] if row["changes"] and row["outcome"] != "compiled")
        it.setdefault("abandoned_recompiles", len(list(abandoned)))
    advice = report["advice"] if "advice" in report else remedies.advise(functions, report["seconds"])
    return {"never_compiled": []} | report | {"functions": functions, "advice": advice}


def without_work(report: Data) -> list[Data]:
    return [it for it in report["never_compiled"] if it["eager_calls"] is None]


def compile_seconds(report: Data) -> float:
    return float(sum(it["compile_seconds"] for it in (*report["functions"], *without_work(report))))


def phases(report: Data) -> dict[str, float]:
    """Of the whole job."""
    totals = {name: sum(it["compile_phases"].get(name, 0.0) for it in report["functions"]) for name in PHASES}
    totals["tracing"] += sum(it["compile_seconds"] for it in without_work(report))
    return totals
