"""Plays generated programs, and compares Tripguard with eager code and with stock PyTorch.

cd tests && python -m programs.player [--seed FIRST] [--programs COUNT] [--length STEPS]
"""

import argparse
import concurrent.futures
import contextlib
import gc
import itertools
import logging
import sys
import types
import warnings
import weakref
from typing import NamedTuple

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._python_dispatch import TorchDispatchMode

import tripguard
from integration.harness import fresh_compiler

from .generator import PRELUDE, generate

NUMBERS = itertools.count()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class Call(NamedTuple):
    step: int
    is_changed: bool
    result: object
    """A tensor, or the class of an error."""
    compiled: int
    ran: list[str]
    """The operations and the number of inputs of each graph that ran."""


def cond(condition, if_true, if_false, operands):
    """`torch.cond` compiles its branches even in eager code, and so can be stale."""
    return (if_true if condition else if_false)(*operands)


def call(function, kind, x):
    if kind == "in_a_thread":
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result()
    with {"plain": contextlib.nullcontext, "without_grad": torch.no_grad, "under_a_mode": Passing}[kind]():
        return function(x)


def play(program, mode):
    """Gives the calls, and the steps whose tensors are still alive at the end."""
    calls, references, graphs, ran, in_force = [], [], [], [], []

    def backend(graph, inputs):
        operations = [
            getattr(it.target, "__name__", it.target) for it in graph.graph.nodes if it.op.startswith("call_")
        ]
        graphs.append(summary := f"{operations} of {len(inputs)}")
        # A backend that traces the graph again, so that what its nodes call is compiled in.
        traced = aot_eager(graph, inputs) if program.is_traced_again else graph
        return lambda *given: (ran.append(summary), traced(*given))[1]

    def watched(tensor):
        references.append((index, weakref.ref(tensor)))
        return tensor

    torch.manual_seed(0)
    name = f"program{next(NUMBERS)}"  # older releases import a function's module, and remember it
    scope = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    scope.update(watched=watched, cond=cond if mode == "eager" else torch.cond)
    exec(compile(PRELUDE + program.source, f"{name}.py", "exec"), scope)
    with fresh_compiler(mode):
        function = scope["target"]
        if mode != "eager":
            function = torch.compile(function, backend=backend, fullgraph=program.fullgraph)
        for index, step in enumerate(program.steps):
            if step.action == "harmless":
                exec(step.text, scope)
            elif step.action == "change":
                in_force.append(contextlib.ExitStack())
                in_force[-1].enter_context(eval(step.text, scope))
            elif step.action == "undo":
                in_force.pop().close()
            else:
                before, x = len(graphs), torch.linspace(-1, 2, step.rows * 3).reshape(-1, 3).clone()
                try:
                    result = call(function, step.text, watched(x)).detach().clone()
                except Exception as error:
                    result = type(error)
                calls.append(Call(index, bool(in_force), result, len(graphs) - before, ran.copy()))
                ran.clear()
        del x
        gc.collect()
        del sys.modules[name]
        return calls, {index for index, reference in references if reference() is not None}


def same(first, second):
    if torch.is_tensor(first) and torch.is_tensor(second):
        return torch.allclose(first, second, atol=1e-5)
    return first is second


def faults(program, mode="verified"):
    (eager, _), (stock, stock_keeps), (ours, we_keep) = (play(program, it) for it in ("eager", "stock", mode))
    spared_a_compile = False
    for right, theirs, mine in zip(eager, stock, ours, strict=True):
        fails_as_stock_does = not torch.is_tensor(mine.result) and not torch.is_tensor(theirs.result)
        if not same(right.result, mine.result) and not fails_as_stock_does:
            yield f"step {mine.step}: {mine.result}, but eager gives {right.result}"
        if program.overlaps or mine.is_changed or not same(right.result, theirs.result):
            continue
        # Harmless steps can use up stock's limit and not ours, as new keys in a dict under `cast` do.
        stock_graphs = sum(it.compiled for it in stock if it.step <= theirs.step)
        if not theirs.ran and stock_graphs >= torch._dynamo.config.recompile_limit:
            continue
        if mine.compiled > theirs.compiled:
            yield f"step {mine.step}: compiled {mine.compiled} graphs, stock {theirs.compiled}"
        # A recompile that only stock makes may give it symbolic sizes, where our entry has fixed ones.
        spared_a_compile |= mine.compiled < theirs.compiled
        if mine.ran != theirs.ran and not (spared_a_compile and len(mine.ran) == len(theirs.ran)):
            yield f"step {mine.step}: ran {mine.ran}, stock {theirs.ran}"
    if we_keep - stock_keeps:
        yield f"keeps alive the tensors of steps {sorted(we_keep - stock_keeps)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--length", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Tripguard (failed|leaves)", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    steps = failed = 0
    for seed in range(options.seed, options.seed + options.programs):
        program = generate(seed, options.length)
        steps += len(program.steps)
        if fault := next(faults(program, ("verified", "plain")[seed % 2]), None):
            failed += 1
            print(f"seed {seed}, fullgraph={program.fullgraph}: {fault}\n{program.source}", flush=True)
    print(f"{steps} steps of {options.programs} programs, of which {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
