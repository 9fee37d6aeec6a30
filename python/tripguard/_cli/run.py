"""`tripguard run`: a program under Tripguard, with no edit to it."""

import argparse
from typing import Any

from tripguard._cli import program
from tripguard._cli.job import Job


def register(commands: Any) -> None:
    parser = program.add_parser(commands, "run", "run a program, and its workers, with Tripguard enabled")
    program.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    job = Job("run", not options.no_strict, options.trace_changes, cache=options.cache)
    return program.become(program.command(options), job)
