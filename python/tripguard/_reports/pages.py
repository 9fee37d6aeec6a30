"""Reports as HTML. Jinja escapes all of users' text, and none of it goes into a script."""

import dataclasses
from collections.abc import Iterable

import jinja2

from tripguard._reports import profile_wording, profiles, trimming, wording
from tripguard._reports.records import Data, Line, change_from

_DEEPEST = 16
_MOST_BYTES_OF_DATA = 6_000_000


@dataclasses.dataclass
class Branch:
    """One value in the guard tree."""

    source: str = ""
    guards: list[Data] = dataclasses.field(default_factory=list)
    children: dict[str, "Branch"] = dataclasses.field(default_factory=dict)
    total: int = 0


def _tree(guards: list[Data]) -> Branch:
    root = Branch()
    for guard in guards:
        path, branch = guard["path"] or ["(whole call)"], root
        if len(path) > _DEEPEST:
            path = [*path[:_DEEPEST], "".join(path[_DEEPEST:])]
        for part in path:
            branch = branch.children.setdefault(part, Branch(branch.source + part))
            branch.total += 1
        branch.guards.append(guard)
    root.children = dict(sorted(root.children.items(), key=lambda item: -item[1].total))
    return root


def _dearest(modules: list[Data], count: int) -> list[Data]:
    return sorted(modules, key=lambda it: (-it["seconds"], -it["guards"]))[:count]


def _marks(function: Data) -> list[Data]:
    """A function's marks on the timeline. `compile` numbers a recompile from 1, and is otherwise 0."""
    marks = []
    for number, it in enumerate(function["compiles"], 1):
        kind = "eager" if it["outcome"] != "compiled" else "recompile" if it["changes"] else "first"
        causes = "".join(f"; {change['source']}" for change in it["changes"][:3])
        marks.append(it | {"kind": kind, "causes": causes, "compile": number if it["changes"] else 0})
    for kind, name in (("backward", "backward_compiles"), ("load", "loads")):
        marks += [it | {"kind": kind, "causes": "", "compile": 0} for it in function[name]]
    return marks


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: wording.printable(value) if type(value) is str else value,
)
_templates.filters.update(
    duration=wording.duration,
    counted=wording.counted,
    number="{:,}".format,
    place=lambda line: wording.place(Line(**line)),
    tree=_tree,
    marks=_marks,
    at_stake=profile_wording.at_stake,
    findings=profile_wording.findings,
    never_compiled=profile_wording.never_compiled,
    dearest=_dearest,
    change_rows=lambda it: wording.changes(map(change_from, it["changes"]), it["omitted"]),
)


def notebook_cell(rows: Iterable[wording.Row]) -> str:
    return _templates.get_template("cell.html").render(rows=rows)


def profile_page(report: Data) -> str:
    return _templates.get_template("profile.html").render(
        report=trimming.trimmed(report, _MOST_BYTES_OF_DATA),
        headline=profile_wording.headline(report),
        nothing_to_change=profile_wording.NOTHING_TO_CHANGE,
        phases=[(key, wording.PHASES[key], it) for key, it in profiles.phases(report).items() if it],
    )
