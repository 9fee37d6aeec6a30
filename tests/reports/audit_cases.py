"""Audits mutation cases, each in a forked child.

    cd tests && python -m reports.audit_cases [PATTERN ...]

The audit must be silent before the change, and after a harmless one. If it is silent after any other, then
stock must really agree with eager, on the same backend.
"""

import argparse
import fnmatch
import logging
import os
import sys
import warnings

import tripguard
from mutations import check
from mutations.cases import CASES

UNAUDITED = ("wrapper_gains_a_hook", "nested_region_attribute", "nested_region_hook")
"""The audit says of these that it cannot tell."""


def audited(build, backend):
    """The number of stale calls before the change, and after each of two runs that follow it."""
    import torch

    from tripguard._collectors import auditing, observers

    os.environ["MUTATION_BACKEND"] = backend
    auditor = auditing.Auditor(lambda: None)
    observers.add(auditor)
    tripguard.enable()
    torch.manual_seed(0)
    function, run, mutate = build()
    function = torch.compile(function, backend=backend)
    for _ in range(3):
        run(function)
    counts = [auditor.report()["stale_calls"]]
    mutate()
    for _ in range(2):
        check.attempt(run, function)
        counts.append(auditor.report()["stale_calls"])
    return counts, auditor.report()


def in_child(play, *arguments):
    played, check.play = check.play, play
    try:
        return check.in_child(*arguments)
    finally:
        check.play = played


def verdict(name):
    build, changes_result = CASES[name]
    outcome = in_child(audited, build, "aot_eager")
    if isinstance(outcome, str):
        return f"FAILED: {outcome}"
    (before, first, second), report = outcome
    if bool(report["unaudited"]) != (name in UNAUDITED):
        return f"FAILED: unaudited: {report['unaudited']}"
    if second and not all(finding["changes"] for finding in report["findings"]):
        return "FAILED: a finding names no change"
    # A generator that advances is a change of its own.
    kinds = {change["kind"] for finding in report["findings"] for change in finding["changes"]}
    if (before and kinds != {"random"}) or (second and not changes_result):
        return "FAILED: flagged with no change"
    if second:
        change = report["findings"][0]["changes"][0]
        return f"flagged {first}, {second}: {change['source']}: {change['before']} -> {change['after']}"
    if changes_result and name not in UNAUDITED:
        eager, stock = check.in_child(build, "eager", None), check.in_child(build, "stock", "aot_eager")
        if isinstance(stock, str) or not check.same(eager["after"], stock["after"]):
            return "FAILED: stock is stale, and the audit is silent"
    return "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    check.torch.set_num_threads(1)
    check.pay_for_lazy_imports("aot_eager")
    failed = False
    for name in CASES:
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            outcome = verdict(name)
            failed |= outcome.startswith("FAILED")
            print(f"{name}: {outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
