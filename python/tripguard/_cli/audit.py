"""`tripguard audit`: the calls at which stock PyTorch would have run stale code."""

import argparse
import sys
from typing import Any

from tripguard._cli import collection, program
from tripguard._cli.job import Job


def register(commands: Any) -> None:
    parser = program.add_parser(commands, "audit", "find the calls at which stock PyTorch runs stale code")
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    words = program.command(options)
    collection.check_paths(words, options.json)
    from tripguard._reports import merging, terminal

    empty = {"calls": 0, "stale_calls": 0, "findings": [], "unaudited": {}}
    code, reports = collection.collect(words, Job("audit", trace_changes=True), empty, merging.audits)
    written = collection.write(options.json, reports, collection.as_json)
    for report in reports:
        terminal.show_audit(report)
    if not any(report["calls"] or report["unaudited"] for report in reports):
        print("tripguard audit: Tripguard saw no compiled call, so nothing was audited", file=sys.stderr)
    return code or int(not written or any(report["stale_calls"] for report in reports))
