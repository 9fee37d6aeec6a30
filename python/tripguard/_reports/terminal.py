"""Reports for a terminal. Users' text goes in as `Text`, so it is never read as markup."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tripguard._reports import wording
from tripguard._reports.records import Line, change_from
from tripguard._reports.wording import Row, counted, duration, printable

_STYLES = {
    "title": "bold",
    "source": "cyan",
    "before": "red",
    "after": "green",
    "note": "dim",
    "advice": "yellow",
}
_MOST_FUNCTIONS = 10
_MOST_ROWS = 5
_WIDTH_OF_A_FILE = 120


def styled(rows: Iterable[Row]) -> Iterator[Text]:
    for row in rows:
        yield Text.assemble(*((printable(text), _STYLES.get(role, "")) for role, text in row))


def _console() -> Console:
    """Reports go to stderr, so that the program's own output stays as it is."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    return console


def _show(console: Console, rows: Iterable[Row]) -> None:
    for text in styled(rows):
        console.print(text, soft_wrap=True)


def _process(report: dict[str, Any]) -> str:
    return "" if report["rank"] is None else f", rank {report['rank']}"


def _overview(functions: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Function", overflow="fold")
    for title in ("Calls", "Entries", "Recompiles", "Compiling", "In guards", "Per call", "Fast"):
        table.add_column(title, justify="right", no_wrap=True)
    for it in functions:
        table.add_row(
            Text(printable(it["name"])),
            *(f"{it[name]:,}" for name in ("calls", "entries", "recompiles")),
            duration(it["compile_seconds"]),
            duration(it["guard_seconds"]),
            "-" if it["fast_check_seconds"] is None else duration(it["fast_check_seconds"]),
            "-" if it["fast_share"] is None else f"{it['fast_share']:.0%}",
        )
    return table


def _details(function: dict[str, Any]) -> Iterator[Row]:
    yield [("title", function["name"]), ("", f" ({wording.place(Line(**function['defined_at']))})")]
    if function["fallback_entries"]:
        entries = counted(function["fallback_entries"], "entry", "entries")
        yield [("advice", f" {entries} stayed on PyTorch's guards: those calls are not counted")]
    recompiles = [it for it in function["compiles"] if it["changes"]]
    if (earlier := function["recompiles"] - len(recompiles[-_MOST_ROWS:])) > 0:
        yield [("note", f" After {counted(earlier, 'earlier recompile')}:")]
    for it in recompiles[-_MOST_ROWS:]:
        yield [("", f" Recompile at {it['at']:.1f} s ({it['outcome']}, {duration(it['seconds'])}):")]
        yield from wording.changes(map(change_from, it["changes"]), it["omitted"])
    if function["live_guards"]:
        yield [("", " Dearest live guards, per check:")]
    for it in function["live_guards"][:_MOST_ROWS]:
        times = f" ({it['count']} places)" if it["count"] > 1 else ""
        cost = f"  {duration(it['seconds']):>8}  "
        yield [("", cost), ("source", it["source"]), ("note", f"  {it['check']}{times}")]
    if function["invalidations"]:
        yield [("", " Witnesses ended by a change to:")]
    for it in function["invalidations"][:_MOST_ROWS]:
        yield [("", f"  {it['count']:>7,}x  "), ("source", it["source"]), ("note", f"  {it['cause']}")]
    yield []


def show_profile(report: dict[str, Any]) -> None:
    console, functions = _console(), report["functions"]
    summary = f"{_process(report)}: {counted(len(functions), 'compiled function')}"
    _show(console, [[], [("title", "Tripguard profile"), ("", summary)]])
    if functions:
        console.print(_overview(functions))
    for function in functions[:_MOST_FUNCTIONS]:
        _show(console, _details(function))
    if (rest := len(functions) - _MOST_FUNCTIONS) > 0:
        _show(
            console, [[("note", f"--json and --html have the details of {counted(rest, 'more function')}.")]]
        )


def _findings(report: dict[str, Any]) -> Iterator[Row]:
    if report["findings"]:
        summary = f"stock PyTorch would have run stale code on {counted(report['stale_calls'], 'call')}"
        yield [("title", "Tripguard audit"), ("", f"{_process(report)}: "), ("before", summary)]
    for it in report["findings"]:
        rest = f" ({wording.place(Line(**it['defined_at']))}): {counted(it['calls'], 'stale call')}"
        if it["calls"] > 1:
            rest += f", from call {it['first_call']:,} to call {it['last_call']:,}"
        else:
            rest += f", call {it['first_call']:,}"
        yield []
        yield [("title", it["function"]), ("", rest)]
        if it["called_at"]:
            yield [("note", f"  called at {wording.quoted(Line(**it['called_at']))}")]
        yield from wording.changes(map(change_from, it["changes"]), it["omitted"], advise=False)
    for name, reason in report["unaudited"].items():
        yield [("advice", f"Tripguard audit{_process(report)}: could not audit {name}: {reason}")]


def show_audit(report: dict[str, Any]) -> None:
    _show(_console(), _findings(report))
