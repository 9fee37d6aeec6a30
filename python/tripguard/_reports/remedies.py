"""Picks from a profile the few changes that are worth making."""

import collections
import re
from collections.abc import Iterable, Iterator

from tripguard._objects import owners
from tripguard._reports import advice, grouping
from tripguard._reports.records import Data
from tripguard._reports.wording import AFTER_LINE, IN_WRAPPER, counted, duration, is_value_of_line, short_path

MOST = 5
# These need one compile for each value, as in a job that trains and evaluates, so a few are expected.
_SETTINGS = ("training", "state", "requires_grad")
_USUAL_RECOMPILES = 3
_SET_BY_THE_CALLER = ("size", "rank", "stride", "dtype", "aliasing", "backend")
_LEAST_SHARE_OF_COMPILING = 0.01
_LEAST_GUARD_SECONDS = 0.1
_LEAST_GUARD_SECONDS_PER_CALL = 50e-6
_LEAST_SHARE_IN_GUARDS = 0.02
_LEAST_CALLS = 20


def advise(functions: list[Data], job_seconds: float) -> list[Data]:
    """The most costly problems first, each with its remedy."""
    compiling = sum(it["compile_seconds"] for it in functions)
    least = _LEAST_SHARE_OF_COMPILING * compiling
    in_guards = max(_LEAST_GUARD_SECONDS, _LEAST_SHARE_IN_GUARDS * (job_seconds - compiling))
    breaks = dict(_breaks(functions))
    found = [
        *_recompiles(functions, breaks),
        *breaks.values(),
        *_skips(functions),
        *_guards(functions, in_guards),
    ]
    found.sort(key=lambda it: (-it["seconds"], -it["calls"]))
    return [it for it in found if it["seconds"] >= least or it["calls"] >= _LEAST_CALLS][:MOST]


def _advice(
    kind: str, function: Data, at: Data | None, seconds: float, calls: int, problem: str, remedy: str
) -> Data:
    place = {"kind": kind, "function": function["name"], "at": at or function["defined_at"]}
    return place | {"seconds": seconds, "calls": calls, "problem": problem, "remedy": remedy}


def _first_own(lines: Iterable[Data | None]) -> Data | None:
    given = [it for it in lines if it]
    own = [it for it in given if owners.of_file(it["file"]) is owners.Owner.PROGRAM]
    return next(iter(own or given), None)


def _place(line: Data | None) -> tuple[str, int] | None:
    return (line["file"], line["number"]) if line else None


def _names(functions: Iterable[Data]) -> str:
    first, *others = dict.fromkeys(it["name"].partition(IN_WRAPPER)[0] for it in functions)
    return str(first) + (f" and {counted(len(others), 'other function')}" if others else "")


def _cause(change: Data) -> tuple[str, str]:
    return change["kind"], grouping.pattern(change["source"])


def _line_to_change(row: Data, change: Data) -> Data | None:
    call = [row["called_at"], row["own_line"]]
    use = [change["relied_on_at"]]
    return _first_own(
        [change["changed_at"], *(call + use if change["kind"] in _SET_BY_THE_CALLER else use + call)]
    )


def _not_remedied(rows: list[Data]) -> list[Data]:
    """Leave out the recompiles that shared a graph, and those whose causes have since been generalised."""
    solved = {_cause(change) for row in rows if row.get("generalised") for change in row["changes"]}
    return [it for it in rows if not it.get("shared") and not solved.issuperset(map(_cause, it["changes"]))]


def _blamed(function: Data) -> Iterator[tuple[Data, Data]]:
    """Each recompile with its main cause: a changed setting if any, or else the most frequent change."""
    rows = [it for it in function["compiles"] if it["changes"]]
    if not (function["why_eager"] and function["why_eager"]["cause"] == "limit"):
        rows = _not_remedied(rows)
    often = collections.Counter(_cause(change) for row in rows for change in row["changes"])

    def weight(change: Data) -> tuple[bool, int, bool]:
        times = often[_cause(change)]
        return (
            change["kind"] in _SETTINGS and times <= _USUAL_RECOMPILES,
            times,
            change["kind"] in advice.ADVICE,
        )

    return ((row, max(row["changes"], key=weight)) for row in rows)


def _has_lost_its_limit(function: Data) -> bool:
    return function["why_eager"]["used_up_by"] not in (None, function["name"].partition(IN_WRAPPER)[0])


def _break_behind(function: Data, change: Data, functions: list[Data]) -> object:
    """If the changed value is the result of a graph break, the place of that break."""
    if not is_value_of_line(change["source"]) or change["kind"] in (*_SETTINGS, *_SET_BY_THE_CALLER):
        return None
    name, line = function["name"].partition(AFTER_LINE)[0], function["defined_at"]
    before = [
        (it["defined_at"]["number"], _place(found["at"]) == _place(line), _place_of_break(found))
        for it in functions
        if it["name"].partition(AFTER_LINE)[0] == name and it["defined_at"]["file"] == line["file"]
        for found in it["graph_breaks"]
        if it is not function and it["defined_at"]["number"] <= line["number"]
    ]
    return max(before, key=lambda it: (it[1], it[0]))[2] if before else None


def _recompiles(functions: list[Data], breaks: dict[object, Data]) -> Iterator[Data]:
    """Advice for each cause of recompiles, across functions, with the eager calls past their limit.

    Recompiles that only follow from a graph break are added to that break's advice, in `breaks`.
    """
    groups: dict[object, list[tuple[Data, Data, Data]]] = {}
    limited: dict[object, list[Data]] = {}
    for function in functions:
        keys = []
        for row, change in _blamed(function):
            # Group by line, not by source: each frame has its own name for the same tensor.
            at = _line_to_change(row, change)
            keys.append((change["kind"], _place(at)))
            groups.setdefault(keys[-1], []).append((function, row, change))
        if keys and function["why_eager"] and function["why_eager"]["cause"] == "limit":
            limited.setdefault(collections.Counter(keys).most_common(1)[0][0], []).append(function)
    for key, group in groups.items():
        # The first is in the outermost function, where values have the names that the user gave them.
        function, row, change = min(group, key=lambda it: it[1]["at"])
        stopped = limited.get(key, [])
        most = max(collections.Counter(id(it) for it, _, _ in group).values())
        if change["kind"] in _SETTINGS and most <= _USUAL_RECOMPILES and not stopped:
            continue
        done = sum(it["outcome"] == "compiled" for _, it, _ in group)
        problem = counted(done, "recompile") if done else counted(len(group), "abandoned recompile")
        problem += f" of {_names(it for it, _, _ in group)}"
        example = f", for a change such as {change['source']}: {change['before']} -> {change['after']}"
        follows = breaks.get(place) if (place := _break_behind(function, change, functions)) else None
        problem += "" if follows else example
        seconds = sum(it["seconds"] + it["backward_seconds"] for _, it, _ in group)
        remedy, calls = advice.ADVICE.get(change["kind"], advice.FOR_ANY_CHANGE), done or len(group)
        if stopped:
            calls = sum(it["eager_calls"] for it in stopped)
            eager_seconds = sum(it["eager_seconds"] for it in stopped)
            problem += f". Past the recompile limit, {counted(calls, 'call')} ran eagerly"
            seconds += eager_seconds
            remedy += " If each version is needed, raise torch._dynamo.config.recompile_limit."
            if sharing := next((it for it in stopped if _has_lost_its_limit(it)), None):
                problem += f". As for {sharing['name']}, {sharing['why_eager']['reason']}"
                remedy += f" {advice.FOR_A_SHARED_LIMIT}"
        if follows:
            follows["seconds"] += seconds
            follows["problem"] = f"{follows['problem'].rstrip('.')}. Its result varies, which made {problem}"
            continue
        at = _line_to_change(row, change)
        yield _advice("limit" if stopped else "recompiles", function, at, seconds, calls, problem, remedy)


def for_break(found: Data) -> str:
    """The remedy for one of a function's `graph_breaks`."""
    known = (text for pattern, text in advice.FOR_BREAKS if re.search(pattern, found["reason"]))
    hint = f" Dynamo's hint: {found['hint']}" if found["hint"] else ""
    remedy = next(known, advice.FOR_ANY_BREAK + hint)
    if inside := found["inside"]:
        where = f"{short_path(inside['file'])}:{inside['number']}"
        where += f", at `{inside['text']}`" if inside["text"] else ""
        return f"The break is in {where}: avoid the option or call that leads there, or change it. {remedy}"
    return remedy


def _place_of_break(found: Data) -> object:
    return _place(found["inside"] or found["at"])


def _breaks(functions: list[Data]) -> Iterator[tuple[object, Data]]:
    """Pairs of a place and its advice. One break may show up in each function that was being traced."""
    groups: dict[object, list[tuple[Data, Data]]] = {}
    for function in functions:
        for found in function["graph_breaks"]:
            groups.setdefault(_place_of_break(found), []).append((function, found))
    for place, group in groups.items():
        function, found = max(
            group, key=lambda it: (it[1]["calls"], not _is_wrapper(it[0]), -len(it[1]["reason"]))
        )
        skipped = [it for it, cause in group if _was_skipped_for(it, cause)]
        # A decorator that runs eagerly loses little, since the function inside it is still compiled.
        skipped = [it for it in skipped if not (found["calls"] and _is_wrapper(it))]
        seconds, calls = sum(it["seconds"] for _, it in group), found["calls"]
        names = _names([function, *(it for it, _ in group)])
        problem = f"A graph break in {counted(calls, 'call')} of {names}"
        if skipped:
            function = max(skipped, key=lambda it: it["eager_seconds"])
            seconds, calls = seconds + function["eager_seconds"], function["eager_calls"]
            problem = f"{counted(calls, 'call')} of {function['name']} ran eagerly, for a graph break that "
            problem += "Dynamo cannot resume from, as in a loop or a try block"
        elif not calls:  # this break only followed from another
            continue
        kind = "skipped" if skipped else "graph_break"
        problem += f". {found['reason']}"
        yield place, _advice(kind, function, found["at"], seconds, calls, problem, for_break(found))


def _is_wrapper(function: Data) -> bool:
    return IN_WRAPPER in function["name"]


def _was_skipped_for(function: Data, found: Data) -> bool:
    why = function["why_eager"]
    return bool(why) and (why["cause"], why["reason"], why["at"]) == ("failed", found["reason"], found["at"])


def _for_limit(used_up_by: str | None, functions: list[Data]) -> str:
    if used_up_by is None:
        return advice.ADVICE["limit"]
    remedy = f"{advice.FOR_A_SHARED_LIMIT} Or raise torch._dynamo.config.recompile_limit"
    users = (it for it in functions if it["name"].partition(IN_WRAPPER)[0] == used_up_by)
    if any(it["recompiles"] and it["entries"] > 1 for it in users):
        return f"{remedy}, or remove the cause of the recompiles of {used_up_by}."
    return f"{remedy}."


def _skips(functions: list[Data]) -> Iterator[Data]:
    """The eager calls that no graph break or recompile above accounts for."""
    for it in functions:
        why, calls = it["why_eager"], it["eager_calls"]
        if not why or not calls or any(_was_skipped_for(it, found) for found in it["graph_breaks"]):
            continue
        if why["cause"] == "limit" and any(row["changes"] for row in it["compiles"]):
            continue
        problem = f"{counted(calls, 'call')} of {it['name']} ran eagerly: {why['reason']}"
        remedy = {
            "limit": _for_limit(why["used_up_by"], functions),
            "failed": "Mend that error: torch.compile(fullgraph=True) raises it in full.",
            "skipped": "Remove that cause or, if the function has no tensor work, compile its caller.",
        }[why["cause"]]
        seconds = it["eager_seconds"] + (0.0 if it["entries"] else it["compile_seconds"])
        kind = "limit" if why["cause"] == "limit" else "skipped"
        yield _advice(kind, it, _first_own([why["at"], it["defined_at"]]), seconds, calls, problem, remedy)


def _guards(functions: list[Data], least_seconds: float) -> Iterator[Data]:
    for it in functions:
        seconds, calls = it["guard_seconds"], it["calls"]
        is_dear = seconds >= max(least_seconds, calls * _LEAST_GUARD_SECONDS_PER_CALL)
        if not is_dear or calls < _LEAST_CALLS:
            continue
        ended, live = next(iter(it["invalidations"]), None), next(iter(it["live_guards"]), None)
        if ended and (it["fast_check_seconds"] or 0.0) * calls < seconds / 2:
            source, cause = ended["source"], "replaced"
            why = f"{source} changed {counted(ended['count'], 'time')}, which makes a check slow"
        elif live:
            source, cause, why = live["source"], "live", f"the dearest is on {live['source']}"
        else:
            continue
        # Cut the source at its first grouped index, such as `[*]`, `[0..35]` or `[3,17]`.
        stem = re.split(r"\[(?:\*|\d+(?:\.\.|,))", source)[0]
        users = [row["relied_on_at"] for row in it["guards"] if "".join(row["path"]).startswith(stem)]
        at = _first_own([*users, *(row["own_line"] for row in it["compiles"]), it["defined_at"]])
        problem = f"The guards of {it['name']} took {duration(seconds / calls)} a call: {why}"
        yield _advice(
            "guards", it, at and {"text": ""} | at, seconds, calls, problem, advice.FOR_GUARDS[cause]
        )
