"""Reports as HTML. Jinja escapes all of users' text, and none of it goes into a script."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jinja2

from tripguard._reports import wording
from tripguard._reports.records import Line, change_from

_DEEPEST = 16


@dataclasses.dataclass
class Branch:
    """One value in the guard tree."""

    source: str = ""
    guards: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    children: dict[str, "Branch"] = dataclasses.field(default_factory=dict)
    total: int = 0


def _tree(guards: list[dict[str, Any]]) -> Branch:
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


def _dearest(modules: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Half of them for their time, and the rest for their number of guards, by which they are sorted."""
    by_time = sorted(modules, key=lambda it: -it["seconds"])[: count // 2]
    return by_time + [it for it in modules if it not in by_time][: count - len(by_time)]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        duration=wording.duration,
        counted=wording.counted,
        number="{:,}".format,
        place=lambda line: wording.place(Line(**line)),
        tree=_tree,
        dearest=_dearest,
        change_rows=lambda it: wording.changes(map(change_from, it["changes"]), it["omitted"]),
    )
    return environment


def notebook_cell(rows: Iterable[wording.Row]) -> str:
    return _environment().get_template("cell.html").render(rows=rows)


def profile_page(report: dict[str, Any]) -> str:
    return _environment().get_template("profile.html").render(report=report)
