"""Gathers a report from each process of a program, and writes the files that were asked for."""

import collections
import dataclasses
import json
import os
import pathlib
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tripguard
from tripguard._cli import program
from tripguard._cli.job import Job, rank_from_environment

VERSION = 1

Report = dict[str, Any]
Merge = Callable[[Report, Report], Report]


def check_paths(words: list[str], *paths: str | None) -> None:
    """Raise UsageError if a report cannot be written. Changes no file, and leaves none behind."""
    taken = {os.path.realpath(words[0]): "the script"}
    for path in paths:
        if path is None:
            continue
        if (real := os.path.realpath(path)) in taken:
            raise program.UsageError(f"cannot write {path!r}: it is {taken[real]}")
        taken[real], existed = "the other report", os.path.exists(path)
        try:
            open(path, "a").close()
        except OSError as error:
            raise program.UsageError(f"cannot write {path!r}: {error.strerror}") from None
        if not existed:
            os.remove(real)


def _with_their_workers(found: list[Report], merge: Merge) -> list[Report]:
    """Merge the reports of `DataLoader` workers, which are new in each epoch, into their parents'."""
    by_process: dict[int, Report] = {}
    for report in sorted(found, key=lambda it: (it["works_for"] is not None, it["began"])):
        owner = report.pop("works_for") or report["pid"]
        known = by_process.get(owner)
        by_process[owner] = merge(known, report) if known else report | {"pid": owner}
    reports = sorted(by_process.values(), key=lambda it: (it["rank"] or 0, it["began"]))
    return [{name: it for name, it in report.items() if name != "began"} for report in reports]


def collect(words: list[str], job: Job, empty: Report, merge: Merge) -> tuple[int, list[Report]]:
    """Run the program. Return its exit code, and a report for each process that compiled, or else `empty`."""
    with tempfile.TemporaryDirectory(prefix="tripguard-", ignore_cleanup_errors=True) as folder:
        code = program.supervise(words, dataclasses.replace(job, folder=folder))
        found = [json.loads(path.read_text()) for path in pathlib.Path(folder).glob("*.json")]
    header = {
        "version": VERSION,
        "report": job.task,
        "tripguard": tripguard.__version__,
        "python": platform.python_version(),
        "command": words,
        "exit_code": code,
        "seconds": time.time() - job.began,
    }
    found = _with_their_workers([header | it for it in found], merge)
    busy = [report for report in found if report["rank"] is not None or report | empty != report]
    nobody = {"torch": None, "rank": rank_from_environment(), "pid": None, **empty}
    return code, busy or found[:1] or [header | nobody]


def write(path: str | None, reports: list[Report], render: Callable[[Report], str]) -> bool:
    """Write each report, and return False if a write failed.

    For a rank, `out.json` becomes `out.rank0.json`. If several processes share a name, the first gets it, and
    each also gets a file such as `out.pid123.json`.
    """
    if path is None:
        return True
    stem, extension = os.path.splitext(path)
    ranks, written = collections.Counter(report["rank"] for report in reports), True
    files: dict[str, Report] = {}
    for report in reports:
        rank = "" if report["rank"] is None else f".rank{report['rank']}"
        files.setdefault(f"{stem}{rank}{extension}", report)
        if ranks[report["rank"]] > 1:
            files[f"{stem}{rank}.pid{report['pid']}{extension}"] = report
    for name, report in files.items():
        try:
            pathlib.Path(name).write_text(render(report), encoding="utf-8")
        except OSError as error:
            print(f"tripguard: cannot write {name!r}: {error.strerror}", file=sys.stderr)
            written = False
    return written


def as_json(report: Report) -> str:
    return json.dumps(report, indent=1) + "\n"
