"""Times a job's first two steps in a new process, once every cache on disk is warm, and the first run too.

The figure is processor time from the first `torch.compile`, and includes `import tripguard` and `enable()`.
It leaves out the import of Inductor and its probe of the processor, which every engine pays. The engines take
turns. `cold` is the run that fills the caches, with the time of the C++ compiler.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

import inductor
from workloads import qwen3_model

ENGINES = ("stock", "tripguard")


def deep_decoder(compile: inductor.Compile) -> inductor.Step:
    """Two entries, the second with symbolic sizes."""
    model = compile(qwen3_model(layers=36))
    return lambda: [model(input_ids=torch.ones(1, it, dtype=torch.long), use_cache=False) for it in (8, 5)]


JOBS = inductor.JOBS | {"deep_decoder": deep_decoder}


def _processor_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def start(job: str, engine: str, folder: str) -> None:
    from torch._dynamo.utils import counters
    from torch._inductor import codecache, compile_fx, cpu_vec_isa  # noqa: F401

    codecache.torch_key(), cpu_vec_isa.pick_vec_isa()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    began: list[float] = []

    def compile(function: Any) -> Any:
        if not began:
            began.append(_processor_seconds())
            if engine == "tripguard":
                importlib.import_module("tripguard").enable(cache=f"{folder}/tripguard")
        return torch.compile(function)

    step = JOBS[job](compile)
    step(), step()
    print(json.dumps([_processor_seconds() - began[0], counters["stats"]["unique_graphs"]]))


def run(job: str, engine: str, folder: str) -> tuple[float, int]:
    settings = {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/{engine}-inductor",
    }
    command = [sys.executable, __file__, job, "--start", engine, folder]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True)
    seconds, traced = json.loads(done.stdout.splitlines()[-1])
    return seconds, traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = ["policy", "train", "decoder", "deep_decoder"]
    parser.add_argument("jobs", nargs="*", default=default, help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.start:
        start(options.jobs[0], *options.start)
        return
    for job in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            cold, *rounds = ([run(job, it, folder) for it in ENGINES] for _ in range(1 + options.rounds))
        stock, ours = (statistics.median(it[index][0] for it in rounds) for index in range(2))
        speedup = statistics.median(it[0][0] / it[1][0] for it in rounds)
        print(
            f"{job:13} warm: stock {stock:6.2f} s, tripguard {ours:5.2f} s, {speedup:4.1f}x, "
            f"{max(it[1][1] for it in rounds)} traced   cold: stock {cold[0][0]:6.1f} s, "
            f"tripguard {cold[1][0] / cold[0][0]:.2f}x that",
            flush=True,
        )


if __name__ == "__main__":
    main()
