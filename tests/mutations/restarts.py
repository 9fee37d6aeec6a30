"""Plays mutation cases across a restart: one interpreter compiles and saves, and another one loads.

    cd tests && python -m mutations.restarts [--backend inductor] [--every N] [PATTERN ...]

The second plays each case twice. Unchanged, it should trace nothing. Changed before its first compiled call,
it must agree with eager code. The two interpreters differ in their addresses and in their hash seed.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch._dynamo.utils import counters

import tripguard
from tripguard._dynamo.saving import events

from . import check
from .cases import CASES


def play(name, backend, folder, is_mutated):
    """Without a backend, it plays the case eagerly."""
    said = []
    events.listeners.append(lambda _, event: said.extend(f"{event.kind}: {it}" for it in event.reasons))
    if backend:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        tripguard.enable(cache=folder / name)
    os.environ["MUTATION_BACKEND"] = backend or ""
    torch.manual_seed(0)
    function, run, mutate = CASES[name].build()
    if is_mutated:
        for _ in range(check.WARM_UP_CALLS):
            run(function)
        mutate()
    function = torch.compile(function, backend=backend) if backend else function
    results = [check.attempt(run, function) for _ in range(3)]
    return {"results": results, "graphs": counters["stats"]["unique_graphs"], "said": said}


def verdict(name, backend, folder):
    """What is wrong, and why the unchanged case was traced again. Either may be None."""
    traced = None
    for is_mutated in (False, True)[: 1 + CASES[name].changes_result]:
        eager, got = (check.forked(play, name, it, folder, is_mutated) for it in (None, backend))
        phase = "changed" if is_mutated else "unchanged"
        if error := next((it for it in (eager, got) if isinstance(it, str)), None):
            return f"{phase}: {error}", traced
        if not check.same(eager["results"], got["results"]):
            errors = [it for it in got["results"] if isinstance(it, str)]
            return f"{phase}: {errors[0][:300] if errors else 'differs from eager'}", traced
        if got["graphs"] and not is_mutated:
            traced = next(iter(got["said"]), "nothing was saved")
    return None, traced


def interpreter(options):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    check.pay_for_lazy_imports(options.backend)
    for name in check.selected(options.patterns)[:: options.every]:
        if options.stage == 1:
            check.forked(play, name, options.backend, options.folder, False)
        else:
            print(json.dumps([name, *verdict(name, options.backend, options.folder)]), flush=True)


def verdicts(*arguments):
    """Gives each case's name and its `verdict`."""
    with tempfile.TemporaryDirectory() as folder:
        for stage in "12":
            command = [sys.executable, "-m", "mutations.restarts", *arguments, "--stage", stage]
            with subprocess.Popen(
                [*command, "--folder", folder],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"PYTHONHASHSEED": stage},
                stdout=subprocess.PIPE,
                text=True,
            ) as process:
                yield from (json.loads(it) for it in process.stdout if it.startswith('["'))
            assert process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run, by name or as FILE/NAME")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--every", type=int, default=1, help="play only every Nth case")
    parser.add_argument("--stage", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).stage:
        return interpreter(options)
    played = wrong = traced = 0
    for name, problem, reason in verdicts(*sys.argv[1:]):
        played, wrong, traced = played + 1, wrong + bool(problem), traced + bool(reason)
        if problem or reason:
            print(f"{name}: {'WRONG ' + problem if problem else f'traced again ({reason})'}", flush=True)
    print(f"of {played} cases, {wrong} went wrong and {played - traced} started without tracing")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
