"""`tripguard run`, `profile` and `audit`: the commands that run a user's program, with no edit to it."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, Literal

from tripguard._cli import collection, program
from tripguard._cli.job import Job
from tripguard._dynamo.saving.options import Options

_MOST_JSON_BYTES = 9_500_000


def register(commands: Any) -> None:
    run = _add(commands, "run", _run, "run a program, and its workers, with Tripguard enabled")
    profile = _add(commands, "profile", _profile, "say why a compiled program is slow, and what to change")
    audit = _add(commands, "audit", _audit, "find the calls at which stock PyTorch runs stale code")
    for parser in (profile, audit):
        parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    profile.add_argument("--html", metavar="FILE", help="also write the report as one page")
    for parser in (run, profile):
        add = parser.add_argument
        add("--no-strict", action="store_true", help="keep exactly PyTorch's guards")
        add("--trace-changes", action="store_true", help="name the line that made each change")
        add("--cache", metavar="FOLDER_OR_URL", help="save compiled code there, and start from it")
        add("--read-only", action="store_true", help="add nothing to the cache")
        add("--frozen", action="store_true", help="fail as soon as anything would be traced or built")
        add("--cuda-graphs", action="store_true", help="guard the CUDA graphs that the program captures")
    audit.add_argument("--cuda-graphs", action="store_true", help="an audit always counts stale replays")


def _add(commands: Any, name: str, run: Callable[[argparse.Namespace], int], summary: str) -> Any:
    usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS ...]"
    parser = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="all that follows the script is the script's"
    )
    parser.set_defaults(run=run)
    return parser


def _job(task: Literal["run", "profile"], options: argparse.Namespace) -> Job:
    try:
        Options.of(options.cache or None, options.read_only, options.frozen)
    except ValueError as error:
        raise program.UsageError(str(error)) from error
    cache = {"cache": options.cache, "read_only": options.read_only, "frozen": options.frozen}
    return Job(task, not options.no_strict, options.trace_changes, cuda_graphs=options.cuda_graphs, **cache)


def _run(options: argparse.Namespace) -> int:
    return program.become(program.command(options), _job("run", options))


def _profile(options: argparse.Namespace) -> int:
    words = program.command(options)
    collection.check_paths(words, options.json, options.html)
    from tripguard._reports import merging, pages, profiles, terminal, trimming

    job = _job("profile", options)
    code, reports = collection.collect(words, job, profiles.assemble([], [], 0.0), merging.profiles_of)
    has_json = collection.write(
        options.json, reports, lambda it: collection.as_json(trimming.trimmed(it, _MOST_JSON_BYTES))
    )
    has_page = collection.write(options.html, reports, pages.profile_page)
    for report in reports:
        terminal.show_profile(report)
    return code or int(not (has_json and has_page))


def _audit(options: argparse.Namespace) -> int:
    words = program.command(options)
    collection.check_paths(words, options.json)
    from tripguard._reports import merging, terminal

    empty = {"calls": 0, "stale_calls": 0, "findings": [], "unaudited": {}}
    code, reports = collection.collect(
        words, Job("audit", trace_changes=True, cuda_graphs=True), empty, merging.audits
    )
    written = collection.write(options.json, reports, collection.as_json)
    for report in reports:
        terminal.show_audit(report)
    if not any(report["calls"] or report["unaudited"] for report in reports):
        print(
            "tripguard audit: Tripguard saw no compiled call and no replay, so nothing was audited",
            file=sys.stderr,
        )
    return code or int(not written or any(report["stale_calls"] for report in reports))
