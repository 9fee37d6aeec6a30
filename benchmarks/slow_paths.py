"""Calls that no shortcut serves, beside stock. None should take more than 1.1 times stock's time.

python benchmarks/slow_paths.py
python benchmarks/slow_paths.py after_disable short_lived_models_6
"""

import argparse
import functools
import gc
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from engines import ReplayBackend, select_engine, take_turns

TURNS = 15
X = torch.ones(4)

# A case sets itself up, and gives a function that prepares one turn. That gives the work to time, and how
# many calls it stands for.
Turn = tuple[Callable[[], object], int]
Case = Callable[[], Callable[[], Turn]]


def repeated(call: Callable[[], object], times: int) -> Callable[[], Turn]:
    def work() -> None:
        for _ in range(times):
            call()

    work()
    return lambda: (work, times)


def network(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(layers))).eval()


def skipped_helper() -> Callable[[], Turn]:
    """100 calls of a helper that Dynamo gave up on."""

    def helper(x: torch.Tensor) -> torch.Tensor:
        for _ in range(1):
            try:
                torch._dynamo.graph_break()
            finally:
                pass
        return x

    def step(x: torch.Tensor) -> torch.Tensor:
        for _ in range(100):
            x = helper(x)
        return x

    return repeated(functools.partial(torch.compile(step, backend="eager"), X), 500)


def past_the_limit() -> Callable[[], Turn]:
    """A call that fits none of eight entries, and runs eagerly."""
    step = torch.compile(lambda x, name: x + len(name), backend="eager")
    for length in range(12):
        step(X, "a" * length)
    return repeated(functools.partial(step, X, "b"), 2000)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def dispatch_mode() -> Callable[[], Turn]:
    """Under a dispatch mode, Dynamo is asked about each frame, and passes over it."""
    model = torch.compile(network(10), backend="eager")
    model(X)

    def call() -> None:
        with Passing():
            model(X)

    return repeated(call, 30)


def short_lived_models(uses: int, *, are_freed: bool = False) -> Callable[[], Turn]:
    """One compiled function is given new models, and each is used a few times."""
    step = torch.compile(lambda model, x: model(x), backend=ReplayBackend())
    used: list[object] = []

    def prepare() -> Turn:
        models = [network(8) for _ in range(max(8, 300 // uses))]
        used[:] = [models] if are_freed else [*used, models]
        return lambda: [step(it, X) for it in models for _ in range(uses)], len(models) * uses

    step(network(8), X)
    return prepare


def compile_on_every_call(uses: int) -> Callable[[], Turn]:
    def add(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def call() -> None:
        step = torch.compile(add, backend="eager")
        for _ in range(uses):
            step(X)

    return repeated(call, 200)


def after_disable(layers: int) -> Callable[[], Turn]:
    import tripguard

    model = torch.compile(network(layers), backend=ReplayBackend())
    for _ in range(4):
        model(X)
    tripguard.disable()
    return repeated(functools.partial(model, X), 1000)


def disabled_function() -> Callable[[], Turn]:
    """A function under `torch.compiler.disable`, called outside compiled code."""
    return repeated(torch.compiler.disable(lambda: None), 20_000)


def assignment_to_a_global(functions: int) -> Callable[[], Turn]:
    """Each compiled function reads other globals of the same module."""
    lines = [f"k{i} = {i}\ndef f{i}(x): return torch.add(x, k{i}) * scale(x)" for i in range(functions)]
    lines += ["def scale(x): return 2", "def count():\n global steps\n for i in range(1000): steps = i"]
    exec("\n".join(lines), module := {"torch": torch})
    for i in range(functions):
        step = torch.compile(module[f"f{i}"], backend="eager")
        for _ in range(4):
            step(X)
    return lambda: (lambda: [module["count"]() for _ in range(100)], 100_000)


CASES: dict[str, Case] = {
    "skipped_helper": skipped_helper,
    "past_the_limit": past_the_limit,
    "dispatch_mode": dispatch_mode,
    **{f"short_lived_models_{it}": functools.partial(short_lived_models, it) for it in (1, 2, 6, 12, 30)},
    "short_lived_models_freed": functools.partial(short_lived_models, 6, are_freed=True),
    **{f"compile_on_every_call_{it}": functools.partial(compile_on_every_call, it) for it in (1, 2, 5)},
    **{f"after_disable_{it}": functools.partial(after_disable, it) for it in (0, 30)},
    "disabled_function": disabled_function,
    **{f"assignment_to_a_global_{it}": functools.partial(assignment_to_a_global, it) for it in (3, 300)},
}


class Subject:
    def __init__(self, engine: str, case: str) -> None:
        select_engine(engine)
        torch.set_grad_enabled(False)
        self._prepare = CASES[case]()

    def turn(self) -> float:
        """Microseconds a call."""
        work, calls = self._prepare()
        gc.collect()
        start = time.process_time()
        work()
        return (time.process_time() - start) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="the beginnings of their names; all by default")
    wanted = tuple(parser.parse_args().cases) or ""
    # The cores of a virtual machine can differ in speed by more than the effect that is measured.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{'case':30}{'stock us':>10}{'ours us':>10}{'ratio':>8}{'first turn':>12}")
    for case in (it for it in CASES if it.startswith(wanted)):
        stock, ours, ratio, first = take_turns(Subject, [case], TURNS)
        print(f"{case:30}{stock:10.3f}{ours:10.3f}{ratio:8.2f}{first:12.2f}")


if __name__ == "__main__":
    main()
