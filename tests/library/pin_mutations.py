"""Plays each mutation case against a pin of its function, in a forked child, and prints the outcomes.

PYTHONPATH=tests python tests/library/pin_mutations.py
"""

import json
import multiprocessing
import warnings

import torch

import tripguard
from mutations.cases import CASES
from tripguard import _core


def play(name):
    torch.manual_seed(0)
    function, run, mutate = CASES[name].build()
    for _ in range(3):
        run(function)
    pinned = tripguard.pin(function)
    if not all(pinned.holds() for _ in range(4)) or pinned.changes():
        return f"broken at once: {pinned.changes()}"
    mutate()
    holds, changes = pinned.holds(), [str(change) for change in pinned.changes()]
    if holds != (not changes) or holds != pinned.holds():
        return f"holds() is {holds}, but the changes are {changes}"
    return "held" if holds else "seen"


def outcome(name):
    try:
        return play(name)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _core.set_verify(True)
    # Once here, so that no child pays for the lazy imports.
    tripguard.pin(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(CASES, pool.map(outcome, CASES, chunksize=1), strict=True))))
