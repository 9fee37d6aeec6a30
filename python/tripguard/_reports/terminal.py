"""Reports for a terminal. Users' text goes in as `Text`, so it is never read as markup."""

from collections.abc import Callable, Iterable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tripguard._reports import profile_wording, profiles, wording
from tripguard._reports.records import Data, Line, change_from
from tripguard._reports.wording import Row, counted, duration, printable

_STYLES = {
    "title": "bold",
    "source": "cyan",
    "before": "red",
    "after": "green",
    "note": "dim",
    "advice": "yellow",
}
_MOST_LISTED = 15
_MOST_FUNCTIONS = 5
_MOST_ROWS = 5
_WIDTH_OF_A_FILE = 120
_WIDTH_FOR_ALL_COLUMNS = 110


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


def _process(report: Data) -> str:
    return "" if report["rank"] is None else f", rank {report['rank']}"


def _overview(functions: list[Data], width: int) -> Table:
    columns: dict[str, Callable[[Data], str]] = {
        "Calls": lambda it: f"{it['calls']:,}",
        "Entries": lambda it: f"{it['entries']:,}",
        "Recompiles": lambda it: f"{it['recompiles'] - it['abandoned_recompiles']:,}",
        "Breaks": lambda it: f"{len(it['graph_breaks']):,}",
        "Eager": lambda it: f"{it['eager_calls']:,}",
        "Compiling": lambda it: duration(it["compile_seconds"]),
        "In guards": lambda it: duration(it["guard_seconds"]),
        "Per call": lambda it: (
            duration(it["guard_seconds_per_call"]) if it["guard_seconds_per_call"] else "-"
        ),
        "Fast": lambda it: "-" if it["fast_share"] is None else f"{it['fast_share']:.0%}",
    }
    for title in ("Entries", "Per call", "Fast") if width < _WIDTH_FOR_ALL_COLUMNS else ():
        del columns[title]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Function", overflow="fold")
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for it in functions:
        table.add_row(Text(printable(it["name"])), *(cell(it) for cell in columns.values()))
    return table


def _latest_of_each_cause(compiles: list[Data]) -> list[Data]:
    latest = {tuple(change["source"] for change in it["changes"]): it for it in compiles if it["changes"]}
    return sorted(latest.values(), key=lambda it: it["at"])[-_MOST_ROWS:]


def _details(function: Data) -> Iterator[Row]:
    yield [("title", function["name"]), ("", f" ({wording.place(Line(**function['defined_at']))})")]
    yield from profile_wording.findings(function)
    recompiles = _latest_of_each_cause(function["compiles"])
    if function["recompiles"] > len(recompiles):
        attempts = counted(function["recompiles"], "attempt")
        yield [("note", f" Of {attempts} to recompile, the latest for each cause:")]
    for it in recompiles:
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


def _advice(report: Data) -> Iterator[Row]:
    yield [("title", "What to change") if report["advice"] else ("after", profile_wording.NOTHING_TO_CHANGE)]
    for number, it in enumerate(report["advice"], 1):
        line = Line(**it["at"])
        place, cost = wording.place(line), profile_wording.at_stake(it)
        yield [("", f" {number}. "), ("source", place), ("before", f"  {cost}"), ("note", f"  {line.text}")]
        yield [("", f"    {it['problem']}")]
        yield [("advice", f"    {it['remedy']}")]


def _never_compiled(frames: list[Data]) -> Iterator[Row]:
    if frames:
        yield [("title", "Never compiled")]
        yield from map(profile_wording.never_compiled, frames[:_MOST_ROWS])
        yield from _rest(len(frames) - _MOST_ROWS, "list {}", "more frame")
        yield []


def _rest(number: int, text: str, noun: str) -> Iterator[Row]:
    if number > 0:
        yield [("note", f"--json and --html {text.format(counted(number, noun))}.")]


def _summary(report: Data) -> Iterator[Row]:
    yield []
    yield [("title", "Tripguard profile"), ("", f"{_process(report)}: {profile_wording.headline(report)}")]
    if phases := profile_wording.phases(profiles.phases(report)):
        yield [("note", f"Compiling: {phases}")]
    if report["functions"]:
        yield []
        yield from _advice(report)


def show_profile(report: Data) -> None:
    """The advice comes first in a file, and last in a terminal, where the end stays in view."""
    console, functions = _console(), report["functions"]
    _show(console, [] if console.is_terminal else _summary(report))
    if functions:
        console.print(_overview(functions[:_MOST_LISTED], console.width))
    _show(console, _never_compiled(report["never_compiled"]))
    for function in functions[:_MOST_FUNCTIONS]:
        _show(console, _details(function))
    _show(console, _rest(len(functions) - _MOST_FUNCTIONS, "have the details of {}", "more function"))
    _show(console, _summary(report) if console.is_terminal else [])


def _findings(report: Data) -> Iterator[Row]:
    if report["findings"]:
        replays = sum(it["calls"] for it in report["findings"] if it["function"] == wording.GRAPH)
        calls = report["stale_calls"] - replays
        parts = [f"stock PyTorch would have run stale code on {counted(calls, 'call')}"] * bool(calls)
        summary = ", and ".join(
            parts + [counted(replays, "stale replay") + " of CUDA graphs"] * bool(replays)
        )
        yield [("title", "Tripguard audit"), ("", f"{_process(report)}: "), ("before", summary)]
    for it in report["findings"]:
        call = "replay" if it["function"] == wording.GRAPH else "call"
        rest = f" ({wording.place(Line(**it['defined_at']))}): {counted(it['calls'], f'stale {call}')}"
        if it["calls"] > 1:
            rest += f", from {call} {it['first_call']:,} to {call} {it['last_call']:,}"
        else:
            rest += f", {call} {it['first_call']:,}"
        yield []
        yield [("title", it["function"]), ("", rest)]
        if it["called_at"]:
            yield [("note", f"  called at {wording.quoted(Line(**it['called_at']))}")]
        yield from wording.changes(map(change_from, it["changes"]), it["omitted"], advise=False)
    for name, reason in report["unaudited"].items():
        yield [("advice", f"Tripguard audit{_process(report)}: could not audit {name}: {reason}")]


def show_audit(report: Data) -> None:
    _show(_console(), _findings(report))
