"""What `tripguard profile` adds to a call: one process times each workload with and without it, in turns.

python benchmarks/profiling.py [WORKLOAD ...]
"""

import argparse
import functools
import time
import timeit

import torch

import tripguard
from engines import ReplayBackend
from tripguard import _core
from tripguard._collectors import observers, profiling
from workloads import WORKLOADS

ROUNDS = 100
CALLS = 500


def skipped(x: torch.Tensor) -> torch.Tensor:
    for _ in range(1):
        torch._dynamo.graph_break()
    return x + 1


def eager_calls(profiler: profiling.Profiler) -> None:
    """Tripguard counts the calls of code that Dynamo has given up on. Stock does not even see them."""
    x, small = torch.ones(99), [torch.ones(size) for size in range(2, 12)]
    print(f"\n{'us per call':16}{'stock':>8}{'enabled':>8}{'profile':>8}")
    for name, function in (("skipped frame", skipped), ("past the limit", lambda x: x + 1)):
        totals = dict.fromkeys(("stock", "enabled", "profile"), 0.0)
        for engine in [*totals] * 3:
            torch.compiler.reset()
            (tripguard.disable if engine == "stock" else tripguard.enable)()
            observers.observers[:] = [profiler] * (engine == "profile")
            _core.set_profile(engine == "profile")
            step = torch.compile(function, backend="eager", dynamic=False)
            for it in small:
                step(it)
            rounds = timeit.repeat(
                functools.partial(step, x), timer=time.thread_time, number=CALLS, repeat=30
            )
            totals[engine] += min(rounds) * 1e6 / (3 * CALLS)
        print(f"{name:16}" + "".join(f"{it:8.2f}" for it in totals.values()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "list1000", "convmixer"], metavar="WORKLOAD")
    names = parser.parse_args().workloads
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    tripguard.enable()
    observers.add(profiler := profiling.Profiler(time.time(), lambda: None))
    print(f"{'us per call':16}{'off':>8}{'on':>8}{'added':>8}")
    for name in names:
        _core.set_profile(True)
        step = WORKLOADS[name](functools.partial(torch.compile, backend=ReplayBackend()))
        timeit.timeit(step, number=CALLS)
        # Sums of processor time, since the cost of sampling falls on a few calls.
        totals = [0.0, 0.0]
        for is_on in (False, True) * ROUNDS:
            _core.set_profile(is_on)
            totals[is_on] += timeit.timeit(step, timer=time.thread_time, number=CALLS)
        off, on = (total * 1e6 / (ROUNDS * CALLS) for total in totals)
        print(f"{name:16}{off:8.2f}{on:8.2f}{on - off:8.2f}", flush=True)
        torch.compiler.reset()
    eager_calls(profiler)


if __name__ == "__main__":
    main()
