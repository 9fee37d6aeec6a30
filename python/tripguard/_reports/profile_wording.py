"""The lines of a profile that the terminal and the page share."""

from collections.abc import Iterator

from tripguard._reports import profiles
from tripguard._reports.records import Data, Line
from tripguard._reports.wording import PHASES, Row, counted, duration, place, quoted, remedies_applied

NOTHING_TO_CHANGE = (
    "Nothing is worth changing: no avoidable recompile, graph break, eager call or slow guard."
)


def headline(report: Data) -> str:
    functions = report["functions"]
    text = counted(sum(bool(it["entries"] or not it["why_eager"]) for it in functions), "compiled function")
    if not functions:
        return text
    compiling, checking = profiles.compile_seconds(report), sum(it["guard_seconds"] for it in functions)
    text += f"; of {duration(report['seconds'])}, {duration(compiling)} went to compiling"
    text += f" and {duration(checking)} to checking guards"
    eager = sum(it["eager_calls"] for it in functions)
    return f"{text}; {counted(eager, 'call')} ran eagerly" if eager else text


def phases(seconds: dict[str, float]) -> str:
    return ", ".join(f"{title} {duration(seconds[key])}" for key, title in PHASES.items() if seconds.get(key))


def at_stake(advice: Data) -> str:
    return f"{duration(advice['seconds'])}, {counted(advice['calls'], 'call')}"


def findings(function: Data) -> Iterator[Row]:
    """The rows about one function, apart from those on its recompiles and guards."""
    if text := phases(function["compile_phases"]):
        later = sum(it["seconds"] for it in function["backward_compiles"])
        backward = f" ({duration(later)} of it for backward graphs)" if later else ""
        yield [("", f" Compiling: {text}"), ("note", backward)]
    # A report from an earlier release lacks these two fields.
    if shared := sum(it.get("shared", False) for it in function["compiles"]):
        yield [("", f" {counted(shared, 'recompile')} took the code of an equal graph")]
    if names := [name for it in function["compiles"] for name in it.get("generalised", ())]:
        yield from remedies_applied(False, names)
    if loads := function["loads"]:
        entries, seconds = counted(len(loads), "entry", "entries"), sum(it["seconds"] for it in loads)
        yield [("", f" {entries} loaded from Tripguard's cache, in {duration(seconds)}")]
    for note in function["cache_notes"]:
        yield [("note", f" {note}")]
    if function["fallback_entries"]:
        entries = counted(function["fallback_entries"], "entry", "entries")
        yield [("advice", f" {entries} stayed on PyTorch's guards, whose time is not counted")]
    if function["eager_calls"] and (why := function["why_eager"]):
        calls = counted(function["eager_calls"], "call")
        yield [("before", f" {calls} ran eagerly"), ("", f": {why['reason']}")]
    for it in function["graph_breaks"]:
        where = f" at {quoted(Line(**it['at']))}" if it["at"] else ""
        compiles = counted(it["count"], "compile")
        yield [("", " Graph break"), ("source", where), ("note", f"  (met in {compiles})")]
        if it["inside"]:
            yield [("note", f"      inside {quoted(Line(**it['inside']))}")]
        yield [("", f"      {it['reason']}")]


def never_compiled(frame: Data) -> Row:
    calls = "" if frame["eager_calls"] is None else f", {counted(frame['eager_calls'], 'call')}"
    where = f" ({place(Line(**frame['defined_at']))}{calls})"
    return [("", "  "), ("source", frame["name"]), ("note", where), ("", f": {frame['reason']}")]
