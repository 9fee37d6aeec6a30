"""A profile as plain data, and its totals."""

from tripguard._reports import remedies
from tripguard._reports.records import Data
from tripguard._reports.wording import PHASES


def assemble(functions: list[Data], without_work: list[Data], job_seconds: float) -> Data:
    """`without_work` has the frames in which Dynamo found nothing to compile."""
    functions = sorted(
        functions, key=lambda it: -it["compile_seconds"] - it["guard_seconds"] - it["eager_seconds"]
    )
    for it in functions:
        it["guard_seconds_per_call"], it["left_out"] = _per_call(it), {}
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
    """Guard time per call, with slow checks and misses. The first call has no guards to check."""
    return function["guard_seconds"] / max(function["calls"] - 1, 1) if function["guard_seconds"] else None


def without_work(report: Data) -> list[Data]:
    return [it for it in report["never_compiled"] if it["eager_calls"] is None]


def compile_seconds(report: Data) -> float:
    return float(sum(it["compile_seconds"] for it in (*report["functions"], *without_work(report))))


def phases(report: Data) -> dict[str, float]:
    """The whole job's compile time, by phase."""
    totals = {name: sum(it["compile_phases"].get(name, 0.0) for it in report["functions"]) for name in PHASES}
    totals["tracing"] += sum(it["compile_seconds"] for it in without_work(report))
    return totals
