"""`tripguard profile`: what each compiled function of a program costs, and what to change."""

import argparse
from typing import Any

from tripguard._cli import collection, program
from tripguard._cli.job import Job

_MOST_BYTES = 9_500_000


def register(commands: Any) -> None:
    parser = program.add_parser(commands, "profile", "say why a compiled program is slow, and what to change")
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    program.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    words = program.command(options)
    collection.check_paths(words, options.json, options.html)
    from tripguard._reports import merging, pages, profiles, terminal, trimming

    job = Job("profile", not options.no_strict, options.trace_changes, cache=options.cache)
    code, reports = collection.collect(words, job, profiles.assemble([], [], 0.0), merging.profiles_of)
    has_json = collection.write(
        options.json,
        reports,
        lambda it: collection.as_json(trimming.trimmed(it, _MOST_BYTES)),
    )
    has_page = collection.write(options.html, reports, pages.profile_page)
    for report in reports:
        terminal.show_profile(report)
    return code or int(not (has_json and has_page))
