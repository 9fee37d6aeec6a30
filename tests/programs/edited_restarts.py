"""Changes a program blindly between two starts, and compares the second with eager code and with stock.

    cd tests && python -m programs.edited_restarts [--seed N] [--programs N] [--changes N] [MODEL ...]

Half of the changes are edits to the file. The others are chosen by an environment variable as the file is
imported, so that no file differs. A MODEL, such as `llama`, is a copy of that file of `transformers`.
"""

import argparse
import collections
import importlib.util
import logging
import os
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch._dynamo import convert_frame, exc

import tripguard
from mutations import check

from . import blind_edits, libraries


def _decline(*_, **__):
    raise exc.Unsupported("it would be traced")


def start(library, file, engine, cache=None, variable="", may_trace=True):
    """Without `may_trace`, what no saved entry serves runs eagerly, which is far quicker than a trace."""
    os.environ[blind_edits.VARIABLE] = variable
    if engine == "tripguard":
        tripguard.enable(cache=cache)
    elif engine == "stock":
        tripguard.disable()
    if not may_trace:
        convert_frame._compile = _decline
    torch.manual_seed(0)
    spec = importlib.util.spec_from_file_location(library.module, file)
    spec.loader.exec_module(sys.modules.setdefault(library.module, importlib.util.module_from_spec(spec)))
    function, run = sys.modules[library.module].build()
    if engine != "eager":
        function = torch.compile(function, backend="aot_eager")
    return [check.attempt(run, function) for _ in range(2)], tripguard.stats().loaded_entries


def lines_that_run(library, file):
    lines = set()

    def trace(frame, _event, _value):
        if frame.f_code.co_filename == str(file):
            lines.update((frame.f_lineno, frame.f_code.co_firstlineno))
            return trace
        return None

    sys.settrace(trace)
    start(library, file, "eager")
    return lines


def outcome(library, folder, before, variable, may_trace):
    """What came of one change, in a few words. One that begins with WRONG is a fault."""
    file, cache = folder / "library.py", folder / "copy"
    eager = check.forked(start, library, file, "eager", variable=variable)
    if isinstance(eager, str):
        return "the program no longer starts"
    shutil.rmtree(cache, ignore_errors=True)
    shutil.copytree(folder / "cache", cache)
    got = check.forked(start, library, file, "tripguard", cache, variable, may_trace)
    if not may_trace and (isinstance(got, str) or check.RAISED in got[0] != eager[0]):  # as `torch.cond` does
        return outcome(library, folder, before, variable, may_trace=True)
    if isinstance(got, str) or not check.same(got[0], eager[0]):
        stock = check.forked(start, library, file, "stock", variable=variable)
        has_run = not isinstance(got, str) and not isinstance(stock, str)
        if check.same(got[0], stock[0]) if has_run else got == stock:
            return "stock differs from eager too"
        return f"WRONG: {got!s:.150}, not {eager[0][0]}"
    effect = "the same result" if check.same(eager[0], before) else "another result"
    return f"{effect}, {'with' if got[1] else 'without'} saved entries"


def play(library, count, seed, trace_every=20):
    """Gives each change, and its `outcome`."""
    with tempfile.TemporaryDirectory() as path:
        (file := (folder := Path(path)) / "library.py").write_text(library.source)
        lines = check.forked(lines_that_run, library, file)
        edits = blind_edits.edits(library.source, lines, count, random.Random(seed))
        by_variable, by_edit = edits[::2], edits[1::2]
        for source, chosen in (
            (blind_edits.switchable(library.source, by_variable), by_variable),
            (library.source, by_edit),
        ):
            file.write_text(source)
            shutil.rmtree(folder / "cache", ignore_errors=True)
            first = check.forked(start, library, file, "tripguard", folder / "cache")
            assert not isinstance(first, str), first
            yield "no change", outcome(library, folder, first[0], "", may_trace=False)
            for number, edit in enumerate(chosen):
                if chosen is by_edit:
                    file.write_text(blind_edits.edited(source, edit))
                how, variable = ("an edit", "") if chosen is by_edit else ("a variable", str(number))
                yield (
                    f"by {how}, {edit}",
                    outcome(library, folder, first[0], variable, number % trace_every == 0),
                )


def prepare(models):
    """Do once what each start would otherwise do."""
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Tripguard (failed|leaves|cannot)", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    for name in models:
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    with tempfile.TemporaryDirectory() as folder:
        tripguard.enable(cache=folder)
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    check.pay_for_lazy_imports("aot_eager")
    with tempfile.TemporaryDirectory() as folder:
        tripguard.enable(cache=folder)
    tripguard.enable()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(libraries.MODELS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--programs", type=int, default=10, help="how many to generate")
    parser.add_argument("--changes", type=int, default=30, help="for each program or model")
    options = parser.parse_args()
    if unknown := set(options.models) - set(libraries.MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    prepare(options.models)
    seeds = range(options.seed, options.seed + options.programs)
    jobs = [(f"seed {it}", libraries.generated(it), it) for it in seeds]
    jobs += [(it, libraries.model_file(it), options.seed) for it in options.models]
    counts = collections.Counter()
    for name, library, seed in jobs:
        for change, what in play(library, options.changes, seed):
            counts[("no change: " if change == "no change" else "") + what.partition(":")[0]] += 1
            if what.startswith("WRONG") or (change == "no change" and "without" in what):
                print(f"{name}, {change}: {what[:300]}", flush=True)
    for what, count in sorted(counts.items()):
        print(f"{count:6}  {what}")
    return 1 if any("WRONG" in it for it in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
