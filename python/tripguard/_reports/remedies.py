"""Picks from a profile the few changes that are worth making.

No second counts for two of them. A recompile counts whole for its main cause, so a graph break has only its
cost in first compiles and in guards, and an eager call leaves out the eager calls that it makes.
"""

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
_SET_BY_THE_CALLER = (
    "size",
    "size_0_or_1",
    "rank",
    "stride",
    "view",
    "dtype",
    "aliasing",
    "order",
    "backend",
)
_BELOW_A_BREAK = "in a package, below a graph break"
_KEPT_BY_PACKAGES = ("counter", "length")
# Recompiles that shared a graph, or that ended when their cause was generalised, matter only from here on.
LEAST_EASED_SECONDS = 2.0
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
    slow_guards = list(_guards(functions, in_guards))
    breaks = dict(_breaks(functions, [function for function, _ in slow_guards]))
    found = [
        *_recompiles(functions, breaks),
        *breaks.values(),
        *_skips(functions),
        *(it for _, it in slow_guards),
    ]
    found.sort(key=lambda it: (-it["seconds"], -it["calls"]))
    return [it for it in found if it["seconds"] >= least or it["calls"] >= _LEAST_CALLS][:MOST]


def _advice(
    kind: str, function: Data, at: Data | None, seconds: float, calls: int, problem: str, remedy: str
) -> Data:
    place = {"kind": kind, "function": function["name"], "at": at or function["defined_at"]}
    return place | {"seconds": seconds, "calls": calls, "problem": problem, "remedy": remedy}


def _is_own(line: Data | None) -> bool:
    return line is not None and owners.of_file(line["file"]) is owners.Owner.PROGRAM


def _first_own(lines: Iterable[Data | None]) -> Data | None:
    given = [it for it in lines if it]
    return next(filter(_is_own, given), given[0] if given else None)


def _place(line: Data | None) -> tuple[str, int] | None:
    return (line["file"], line["number"]) if line else None


def _names(functions: Iterable[Data]) -> str:
    first, *others = dict.fromkeys(it["name"].partition(IN_WRAPPER)[0] for it in functions)
    return str(first) + (f" and {counted(len(others), 'other function')}" if others else "")


def _cause(change: Data) -> tuple[str, str]:
    return change["kind"], grouping.pattern(change["source"])


def _is_set_by_the_caller(change: Data) -> bool:
    return change["kind"] in _SET_BY_THE_CALLER and not change["source"].startswith("self.")


def _line_to_change(row: Data, change: Data) -> Data | None:
    """`own_line` comes last: under a framework it is only the line that started it, as `trainer.fit()`."""
    call, use = [row["called_at"]], [change["reached_from"], change["relied_on_at"]]
    lines = call + use if _is_set_by_the_caller(change) else use + call
    return _first_own([change["changed_at"], *lines, row["own_line"]])


def _is_generalised(function: Data, change: Data) -> bool:
    names = (name for row in function["compiles"] for name in row["generalised"])
    return grouping.is_about(change["sources"], names)


def _is_limited(function: Data) -> bool:
    return bool(function["why_eager"]) and function["why_eager"]["cause"] == "limit"


def _blamed(function: Data) -> Iterator[tuple[Data, Data]]:
    """Each recompile with its main cause: one that would remain if sizes were dynamic, if there is any."""
    rows = [it for it in function["compiles"] if it["changes"]]
    if not _is_limited(function):  # one trace for each layer is the price of compiling layers one by one
        rows = [it for it in rows if not (it["shared"] and it["new_module"])]
    changes = [change for row in rows for change in row["changes"]]
    often = collections.Counter(map(_cause, changes))
    # Only a trace with symbolic sizes shows that the code fixes one. That holds for the earlier traces too.
    fixed = {it["source"]: it for it in changes if it["kind"] == "fixed_size"}

    def weight(change: Data) -> tuple[object, ...]:
        kind, times = change["kind"], often[_cause(change)]
        is_setting = kind in _SETTINGS and times <= _USUAL_RECOMPILES
        is_a_key = (
            kind == "attribute" and change["advice"] == advice.FOR_OTHER_KEYS
        )  # it says more than len()
        return is_setting, kind != "size", times, kind in advice.SIZES, kind in advice.ADVICE, is_a_key

    for row in rows:
        causes = (
            it for it in row["changes"] if it["kind"] == "size" or it["advice"] != advice.FOR_A_COPIED_SIZE
        )
        change = max(causes, key=weight)
        yield row, fixed.get(change["source"], change) if change["kind"] == "size" else change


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


def _calls_into_packages(functions: list[Data]) -> dict[object, object]:
    """By each compiled line of the program that leads to a graph break in a package, that break's place."""
    return {
        _place(found["at"]): _place_of_break(found)
        for it in functions
        if _is_own(it["defined_at"])
        for found in it["graph_breaks"]
        if found["inside"] and _is_own(found["at"])
        if owners.of_file(found["inside"]["file"]) is not owners.Owner.PYTORCH
    }


def _for_change(change: Data) -> str:
    remedy: str = change["advice"] or advice.ADVICE.get(change["kind"], advice.FOR_ANY_CHANGE)
    if change["kind"] in _KEPT_BY_PACKAGES and change["reached_from"]:
        where = _where(change["relied_on_at"])
        return f"It is read in {where}. If that package keeps it, {advice.MOVE_THE_CALL} Otherwise: {remedy}"
    return remedy


def _where(line: Data) -> str:
    return f"{short_path(line['file'])}:{line['number']}"


def _recompiles(functions: list[Data], breaks: dict[object, Data]) -> Iterator[Data]:
    """Advice for each cause of recompiles, across functions, with the eager calls past their limit.

    Recompiles that only follow from a graph break are added to that break's advice, in `breaks`.
    """
    groups: dict[tuple[str, object], list[tuple[Data, Data, Data]]] = {}
    limited: dict[tuple[str, object], list[Data]] = {}
    into_packages = _calls_into_packages(functions)
    for function in functions:
        keys: list[tuple[str, object]] = []
        for row, change in _blamed(function):
            place = into_packages.get(_place(row["own_line"]))
            if place in breaks and not _is_own(function["defined_at"]):
                keys.append((_BELOW_A_BREAK, place))
            else:
                # Group by line, not by source: each frame has its own name for the same tensor.
                is_of_call = _is_set_by_the_caller(change)
                at = row["own_line"] if is_of_call else _line_to_change(row, change)
                keys.append((change["kind"], _place(at)))
            groups.setdefault(keys[-1], []).append((function, row, change))
        if keys and _is_limited(function):
            limited.setdefault(collections.Counter(keys).most_common(1)[0][0], []).append(function)
    for key, group in groups.items():
        # The first is in the outermost function, where values have the names that the user gave them.
        function, row, change = min(group, key=lambda it: it[1]["at"])
        stopped = limited.get(key, [])
        seconds = sum(it["seconds"] + it["backward_seconds"] for _, it, _ in group)
        if not stopped and key[0] != _BELOW_A_BREAK and _is_bearable(group, seconds):
            continue
        done = sum(it["outcome"] == "compiled" for _, it, _ in group)
        problem = counted(done, "recompile") if done else counted(len(group), "abandoned recompile")
        problem += f" of {_names(it for it, _, _ in group)}"
        place = key[1] if key[0] == _BELOW_A_BREAK else _break_behind(function, change, functions)
        if not (follows := breaks.get(place) if place else None):
            problem += f", for a change such as {change['source']}: {change['before']} -> {change['after']}"
        if shared := sum(it["shared"] for _, it, _ in group):
            problem += f". {shared:,} took the code of an equal graph, and cost only a trace"
        if not stopped and not follows and _is_generalised(function, change):
            problem += ". After those, the value was no longer guarded"
        remedy, calls = _for_change(change), done or len(group)
        if stopped:
            calls = sum(it["eager_calls"] for it in stopped)
            problem += f". Past the recompile limit, {counted(calls, 'call')} ran eagerly"
            seconds += sum(it["own_eager_seconds"] for it in stopped)
            remedy += " If each version is needed, raise torch._dynamo.config.recompile_limit."
            if sharing := next((it for it in stopped if _has_lost_its_limit(it)), None):
                problem += f". As for {sharing['name']}, {sharing['why_eager']['reason']}"
                remedy += f" {advice.FOR_A_SHARED_LIMIT}"
        if follows:
            link = (
                "It has the package's code compiled apart"
                if key[0] == _BELOW_A_BREAK
                else "Its result varies"
            )
            follows["seconds"] += seconds
            follows["problem"] = f"{follows['problem'].rstrip('.')}. {link}, which made {problem}"
            continue
        at = _line_to_change(row, change)
        yield _advice("limit" if stopped else "recompiles", function, at, seconds, calls, problem, remedy)


def _is_bearable(group: list[tuple[Data, Data, Data]], seconds: float) -> bool:
    """Whether these recompiles are the few that a setting needs, or ones that Tripguard has made cheap."""
    most = max(collections.Counter(id(function) for function, _, _ in group).values())
    if group[0][2]["kind"] in _SETTINGS and most <= _USUAL_RECOMPILES:
        return True
    is_eased = all(row["shared"] or _is_generalised(function, change) for function, row, change in group)
    return is_eased and seconds < LEAST_EASED_SECONDS


def for_break(found: Data, *, is_called_by_compiled_line: bool = False) -> str:
    """The remedy for one of a function's `graph_breaks`."""
    known = (text for pattern, text in advice.FOR_BREAKS if re.search(pattern, found["reason"]))
    hint = f" Dynamo's hint: {found['hint']}" if found["hint"] else ""
    remedy = next(known, advice.FOR_ANY_BREAK + hint)
    if not (inside := found["inside"]):
        return remedy
    where = _where(inside) + (f", at `{inside['text']}`" if inside["text"] else "")
    if is_called_by_compiled_line:
        return f"The break is in {where}: {advice.MOVE_THE_CALL} If you can change that code: {remedy}"
    return f"The break is in {where}: avoid the option or call that leads there, or change it. {remedy}"


def _place_of_break(found: Data) -> object:
    return _place(found["inside"] or found["at"])


def _breaks(functions: list[Data], with_slow_guards: list[Data]) -> Iterator[tuple[object, Data]]:
    """Pairs of a place and its advice. One break may show up in each function that was being traced."""
    groups: dict[object, list[tuple[Data, Data]]] = {}
    for function in functions:
        for found in function["graph_breaks"]:
            groups.setdefault(_place_of_break(found), []).append((function, found))
    into_packages = _calls_into_packages(functions)
    for place, group in groups.items():
        function, found = max(
            group, key=lambda it: (it[1]["calls"], not _is_wrapper(it[0]), -len(it[1]["reason"]))
        )
        skipped = [it for it, cause in group if _was_skipped_for(it, cause)]
        # A decorator that runs eagerly loses little, since the function inside it is still compiled.
        skipped = [it for it in skipped if not (found["calls"] and _is_wrapper(it))]
        seconds, calls = sum(it["seconds"] - it["recompile_seconds"] for _, it in group), found["calls"]
        seconds -= sum(cost["guard_seconds"] for it, cost in group if any(it is f for f in with_slow_guards))
        names = _names([function, *(it for it, _ in group)])
        problem = f"A graph break in {counted(calls, 'call')} of {names}"
        if skipped:
            function = max(skipped, key=lambda it: it["eager_seconds"])
            seconds, calls = seconds + sum(it["own_eager_seconds"] for it in skipped), function["eager_calls"]
            problem = f"{counted(calls, 'call')} of {function['name']} ran eagerly, for a graph break that "
            problem += "Dynamo cannot resume from, as in a loop or a try block"
        elif not calls:  # this break only followed from another
            continue
        kind = "skipped" if skipped else "graph_break"
        problem += f". {found['reason']}"
        others = {_where(it["at"]) for _, it in group if _place(it["at"]) != _place(found["at"]) and it["at"]}
        if others:
            problem = f"{problem.rstrip('.')}. It is also reached from {', '.join(sorted(others)[:MOST])}"
        remedy = for_break(found, is_called_by_compiled_line=_place(found["at"]) in into_packages)
        yield place, _advice(kind, function, found["at"], seconds, calls, problem, remedy)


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
        seconds = it["own_eager_seconds"] + (0.0 if it["entries"] else it["compile_seconds"])
        kind = "limit" if why["cause"] == "limit" else "skipped"
        yield _advice(kind, it, _first_own([why["at"], it["defined_at"]]), seconds, calls, problem, remedy)


def _guards(functions: list[Data], least_seconds: float) -> Iterator[tuple[Data, Data]]:
    """Pairs of a function whose guards are slow, and the advice."""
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
        remedy = advice.FOR_GUARDS[cause]
        yield it, _advice("guards", it, at and {"text": ""} | at, seconds, calls, problem, remedy)
