"""Times what torch.compile adds to each call, engine beside engine, from the outside.

The backend runs each graph once and then hands back the same outputs, so a step costs only the wrappers, the
guards and the bytecode around the graph. The engines take turns, so a noisy machine slows all alike. "Cold"
sweeps 64 MB through the caches before each step, as a real model's work does.
"""

import argparse
import functools
import json
import statistics
import time
from typing import Any

import numpy
import torch

import tripguard
from engines import ENGINES, ReplayBackend, Worker, select_engine
from workloads import WORKLOADS

WARM_UP_STEPS = 72
STEPS_PER_ROUND = {"hot": 64, "cold": 8}
ROUNDS = 9


class Subject:
    def __init__(self, workload: str, engine: str) -> None:
        torch.set_grad_enabled(False)
        self.backend = ReplayBackend()
        compile = functools.partial(torch.compile, backend=self.backend, **select_engine(engine))
        self.step = WORKLOADS[workload](compile)
        start = time.process_time()
        for _ in range(WARM_UP_STEPS):
            self.step()
        self.warm_up = time.process_time() - start
        for _ in range(WARM_UP_STEPS):  # the entries that were compiled last are armed only now
            self.step()
        self.sweep = numpy.zeros(64 * 2**20 // 8)
        self.settled = tripguard.stats()

    def round(self, temperature: str) -> float:
        """The median microseconds of a step."""
        self.step()
        compiles, runs, times = self.backend.compiles, self.backend.runs, []
        for _ in range(STEPS_PER_ROUND[temperature]):
            if temperature == "cold":
                self.sweep += 1
            start = time.perf_counter_ns()
            self.step()
            times.append(time.perf_counter_ns() - start)
        assert self.backend.compiles == compiles, "recompiled in the steady state"
        assert self.backend.runs - runs >= len(times), "a step skipped its compiled graph"
        return statistics.median(times) / 1000

    def summary(self) -> dict[str, float]:
        now, then = tripguard.stats(), self.settled
        summary = {"warm_up_s": self.warm_up, "graphs": self.backend.compiles}
        if now.checks:
            summary["fast_share"] = (now.fast_checks - then.fast_checks) / (now.checks - then.checks)
            summary["fallback_entries"] = now.fallback_entries
        return summary


def measure(workload: str, engines: list[str]) -> dict[str, dict[str, Any]]:
    """For each engine, the microseconds of a step and the speed-up over the first engine."""
    workers = {engine: Worker(Subject, workload, engine) for engine in engines}
    results: dict[str, dict[str, Any]] = {engine: {} for engine in engines}
    for temperature in STEPS_PER_ROUND:
        rounds = [{name: it.ask("round", temperature) for name, it in workers.items()} for _ in range(ROUNDS)]
        for engine, result in results.items():
            result[f"{temperature}_us"] = statistics.median(times[engine] for times in rounds)
            result[f"{temperature}_speedup"] = statistics.median(it[engines[0]] / it[engine] for it in rounds)
    for engine, worker in workers.items():
        results[engine].update(worker.ask("summary"))
        worker.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--engines", default="stock,unguarded,tripguard", help=",".join(ENGINES))
    parser.add_argument("--json", action="store_true", help="one JSON object for each workload")
    options = parser.parse_args()
    engines = options.engines.split(",")
    if unknown := (set(engines) - set(ENGINES)) | (set(options.workloads) - set(WORKLOADS)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    for name in options.workloads:
        results = measure(name, engines)
        if options.json:
            print(json.dumps({"workload": name, **results}), flush=True)
            continue
        for engine, it in results.items():
            checks = (
                f"fast {it['fast_share']:.1%}, {it['fallback_entries']} fallbacks"
                if "fast_share" in it
                else ""
            )
            print(
                f"{name:20}{engine:10} hot {it['hot_us']:8.1f} us {it['hot_speedup']:5.1f}x   "
                f"cold {it['cold_us']:8.1f} us {it['cold_speedup']:5.1f}x   "
                f"warm-up {it['warm_up_s']:5.1f} s   {checks}",
                flush=True,
            )


if __name__ == "__main__":
    main()
