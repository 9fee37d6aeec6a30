"""`tripguard profile`: what each compiled function of a program costs, and why it recompiles."""

import argparse
from typing import Any

from tripguard._cli import collection, program
from tripguard._cli.job import Job


def register(commands: Any) -> None:
    parser = program.add_parser(commands, "profile", "report a program's recompiles and what its guards cost")
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    program.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    words = program.command(options)
    collection.check_paths(words, options.json, options.html)
    from tripguard._reports import pages, terminal

    job = Job("profile", not options.no_strict, options.trace_changes)
    code, reports = collection.collect(words, job, {"functions": []})
    has_json = collection.write(options.json, reports, collection.as_json)
    has_page = collection.write(options.html, reports, pages.profile_page)
    for report in reports:
        terminal.show_profile(report)
    return code or int(not (has_json and has_page))
