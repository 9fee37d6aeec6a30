"""Plays generated programs that are started again between their steps, with the cache on disk.

cd tests && python -m programs.restarts [--seed FIRST] [--programs COUNT] [--length STEPS]
"""

import argparse
import contextlib
import logging
import random
import sys
import tempfile
import types
import warnings

import torch

import tripguard
from integration.harness import fresh_compiler
from tripguard._dynamo.saving import context

from .generator import PRELUDE, generate
from .player import call, cond, same


def play_run(program, history, steps, backend):
    """One run of the program. It makes the changes of `history` first, as if its source had been edited."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    context.used.__init__()  # a new process has used no file yet
    scope = vars(sys.modules.setdefault("restarted", types.ModuleType("restarted")))
    scope.update(watched=lambda it: it, cond=torch.cond if backend else cond)
    exec(compile(PRELUDE + program.source, "restarted.py", "exec"), scope)
    function, in_force = scope["target"], []
    if backend:
        function = torch.compile(function, backend=backend, fullgraph=program.fullgraph)
    try:
        for step in (*(it for it in history if it.action != "call"), *steps):
            if step.action == "harmless":
                exec(step.text, scope)
            elif step.action == "change":
                in_force.append(contextlib.ExitStack())
                in_force[-1].enter_context(eval(step.text, scope))
            elif step.action == "undo":
                in_force.pop().close()
            else:
                try:
                    x = torch.linspace(-1, 2, step.rows * 3).reshape(-1, 3).clone()
                    yield call(function, step.text, x).detach().clone()
                except Exception as error:
                    yield type(error)
    finally:
        while in_force:
            in_force.pop().close()
        del sys.modules["restarted"]


def play(program, seed, backend):
    """It restarts after about half of the changes, and after half of their undoings."""
    generator, steps = random.Random(seed), program.steps
    cuts = [
        i + 1 for i, it in enumerate(steps) if it.action in ("change", "undo") and generator.random() < 0.5
    ]
    runs = zip([0, *cuts], [*cuts, len(steps)], strict=True)
    return [it for start, end in runs for it in play_run(program, steps[:start], steps[start:end], backend)]


def faults(program, seed):
    backend = "aot_eager" if program.is_traced_again or seed % 2 else "eager"
    with fresh_compiler("eager"):
        expected = play(program, seed, None)
    with fresh_compiler("verified"), tempfile.TemporaryDirectory() as folder:
        tripguard.enable(verify=True)
        traced = play(program, seed, backend)
        tripguard.enable(verify=seed % 3 == 0, cache=folder)
        results = play(program, seed, backend)
    for index, (right, afresh, mine) in enumerate(zip(expected, traced, results, strict=True)):
        fails_without_the_cache = not torch.is_tensor(mine) and not torch.is_tensor(afresh)
        if not same(right, mine) and not fails_without_the_cache:
            yield f"call {index}: {mine}, but eager gives {right}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=50)
    parser.add_argument("--length", type=int, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Tripguard (failed|leaves|cannot)", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    failed = 0
    for seed in range(options.seed, options.seed + options.programs):
        if fault := next(faults(program := generate(seed, options.length), seed), None):
            failed += 1
            print(f"seed {seed}: {fault}\n{program.source}", flush=True)
    stats = tripguard.stats()
    counts = (
        f"{stats.loaded_entries} entries loaded, {stats.saved_entries} saved, {stats.unsaveable_entries} not"
    )
    print(f"{options.programs} programs, of which {failed} failed; {counts}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
