"""Plays mutation cases eagerly and compiled, each in a forked child, and compares the results.

    cd tests && python -m mutations.check [--engine stock] [--backend inductor] [--thorough] [PATTERN ...]

Compiled code must also have settled before the mutation, so that it cannot pass by recompiling on
every call. `--thorough` adds two controls: eager without the mutation must give another result, and
stock PyTorch must warm up with the same number of graphs.
"""

import argparse
import concurrent.futures
import fnmatch
import functools
import gc
import json
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import warnings

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A forked child cannot use its parent's compile pool.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Nor can it use CUDA if its parent has looked for a GPU.

import numpy
import torch
from torch._dynamo.utils import counters

import tripguard

from .cases import CASES

WARM_UP_CALLS = 6
RAISED = "raised"
SKIPPED = "skipped, since"


def freeze(value):
    """Copy a result into plain data that can leave the process."""
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            kind = (type(value).__name__, str(value.dtype), value.requires_grad, tuple(value.shape))
            return kind, numpy.array(value.detach().double().tolist())
    return [freeze(item) for item in value] if isinstance(value, list | tuple) else value


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, tuple):
        return a[0] == b[0] and numpy.allclose(a[1], b[1], rtol=1e-5, atol=1e-6, equal_nan=True)
    return a == b


def attempt(run, function):
    try:
        return freeze(run(function))
    except Exception as error:
        # A compiler that crashes has not matched an error of the program's.
        ours = type(error).__module__.startswith("tripguard") or "InternalTorchDynamo" in type(error).__name__
        return repr(error) if ours else RAISED


def play(build, engine, backend, mutated=True, calls_after=3, device=None, afresh=False):
    if device:  # `set_default_device` would push a torch function mode, which guards take another way
        torch.set_default_tensor_type({"cpu": torch.FloatTensor, "cuda": torch.cuda.FloatTensor}[device])
    if engine == "tripguard":
        tripguard.enable(verify=True)
    os.environ["MUTATION_BACKEND"] = backend or ""  # for a case that compiles a second function
    torch.manual_seed(0)
    function, run, mutate = build()
    if engine != "eager":
        function = torch.compile(function, backend=backend)
    before = [freeze(run(function)) for _ in range(WARM_UP_CALLS - 1)]
    settled = counters["frames"]["total"]
    before.append(freeze(run(function)))
    graphs, frames = counters["stats"]["unique_graphs"], counters["frames"]["total"]
    if mutated:
        mutate()
    if afresh:
        torch._dynamo.reset()
    after = [attempt(run, function) for _ in range(calls_after)]
    return {
        "before": before,
        "settled": frames == settled,
        "graphs": graphs,
        "after": after,
        "recompiles": counters["frames"]["total"] - frames,
    }


def forked(function, *arguments, **options):
    """Return `function(...)` as a forked child runs it, or a string that says how the child failed."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(180)
            torch.set_num_threads(1)  # after a fork, two threads that both make the pool anew can abort
            try:
                result = function(*arguments, **options)
            except Exception as error:
                result = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        data = pipe.read()
    status = os.waitpid(pid, 0)[1]
    return pickle.loads(data) if data else f"died with wait status {status}"


def in_child(*arguments, **options):
    return forked(play, *arguments, **options)


def fault(name, engine, backend, thorough, device=None):
    """Say what is wrong with `engine` on one case, or return None."""
    problem = difference(name, engine, backend, thorough, device)
    may_be_mistraced = engine == "tripguard" and torch.__version__ < "2.13"
    if problem and may_be_mistraced and not problem.startswith((SKIPPED, "invalid")):
        child = functools.partial(in_child, CASES[name].build, device=device)
        eager, stock = child("eager", None), child("stock", backend, afresh=True)
        is_right = not isinstance(stock, str) and all(
            same(eager[it], stock[it]) for it in ("before", "after")
        )
        if not is_right or not stock["graphs"] or not stock["settled"]:
            return f"{SKIPPED} stock PyTorch fails it even if it compiles afresh: {problem}"
    return problem


def difference(name, engine, backend, thorough, device):
    build, changes_result = CASES[name]
    child = functools.partial(in_child, build, device=device)
    eager = child("eager", None)
    if device == "cuda" and isinstance(eager, str):
        return f"{SKIPPED} eager code cannot play it on this device: {eager}"
    got = child(engine, backend)
    control = child("eager", None, mutated=False) if thorough and changes_result else None
    stock = child("stock", backend, mutated=False, calls_after=0) if thorough else None
    if error := next((result for result in (eager, got, control, stock) if isinstance(result, str)), None):
        return error
    if changes_result and same(eager["after"], control["after"] if control else eager["before"][-3:]):
        return f"{SKIPPED if device == 'cuda' else 'invalid case:'} the mutation has no effect"
    if not same(eager["before"], got["before"]):
        return "wrong before the mutation"
    if not same(eager["after"], got["after"]):
        errors = [result for result in got["after"] if isinstance(result, str)]
        return f"after the mutation: {errors[0][:400]}" if errors else "stale"
    if not got["graphs"] or not got["settled"]:
        return "never settled on compiled code"
    if stock and got["graphs"] != stock["graphs"]:
        return f"warmed up with {got['graphs']} graphs, stock with {stock['graphs']}"
    if not changes_result and got["recompiles"] and got["recompiles"] > child("stock", backend)["recompiles"]:
        return "recompiled for nothing"
    return None


def pay_for_lazy_imports(backend):
    """Do once what every child would otherwise do on its first compile."""
    layer = torch.nn.Linear(2, 2)
    tripguard.enable()
    with torch.no_grad():  # a CUDA build cannot fork once autograd has started its threads
        torch.compile(lambda x: layer(x).sin(), backend=backend, dynamic=True)(torch.ones(2, 2))
    torch._dynamo.reset()
    tripguard.disable()
    counters.clear()
    gc.collect()
    gc.freeze()


def selected(patterns):
    files = {name: case.build.__module__.rpartition(".")[2] for name, case in CASES.items()}
    return [it for it in CASES if any(fnmatch.filter([it, f"{files[it]}/{it}"], each) for each in patterns)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run, by name or as FILE/NAME")
    parser.add_argument("--engine", choices=("stock", "tripguard"), default="tripguard")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--thorough", action="store_true", help="also play the controls")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="make every tensor there")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to play at once")
    parser.add_argument("--serve", action="store_true", help="answer each name on stdin with a line of JSON")
    arguments = parser.parse_args()
    names = selected(arguments.patterns)
    if not names:
        parser.error("no case matches")

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    if arguments.device is None:  # on a GPU machine any compile starts CUDA, which no child could then use
        pay_for_lazy_imports(arguments.backend)
    options = {it: getattr(arguments, it) for it in ("engine", "backend", "thorough", "device")}
    judge = functools.partial(fault, **options)
    if arguments.serve:
        for line in sys.stdin:
            print(json.dumps(judge(line.strip())), flush=True)
        return 0
    tally = {"passed": 0, "failed": 0, "skipped": 0}
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        for name, problem in zip(names, pool.map(judge, names), strict=True):
            tally["passed" if not problem else "skipped" if problem.startswith(SKIPPED) else "failed"] += 1
            if problem:
                print(f"{name}: {problem}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return 1 if tally["failed"] or not tally["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
