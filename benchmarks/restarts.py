"""Times the first restart of a job: a new process, to the end of its second step, after one run has filled
the caches on disk. Nothing is warmed by hand.

The figures are processor time, with that of child processes such as the C++ compiler. `process` is all of it.
`compiling` leaves out building the model, and the imports of PyTorch and the model's library. That includes
Inductor, which `torch.compile` imports on any engine. `import tripguard` and `enable()` count. Each round
starts from empty caches, and `cold` is the run that fills them.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
import torch._inductor.compile_fx
from torch._dynamo.utils import counters

import inductor
from workloads import qwen3_model

ENGINES = ("stock", "tripguard")


class Start(NamedTuple):
    process: float
    compiling: float
    traced: int


def deep_decoder(compile: inductor.Compile) -> inductor.Step:
    """Two entries, the second with symbolic sizes."""
    model = compile(qwen3_model(layers=36))
    return lambda: [model(input_ids=torch.ones(1, it, dtype=torch.long), use_cache=False) for it in (8, 5)]


JOBS = inductor.JOBS | {"deep_decoder": deep_decoder}


def _processor_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def start(job: str, engine: str, folder: str) -> None:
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
    whole = _processor_seconds()
    print(json.dumps(Start(whole, whole - began[0], counters["stats"]["unique_graphs"])))


def run(job: str, engine: str, folder: str) -> Start:
    settings = {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/{engine}-inductor",
    }
    command = [sys.executable, __file__, job, "--start", engine, folder]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True)
    return Start(*json.loads(done.stdout.splitlines()[-1]))


def cold_and_warm(job: str) -> list[Start]:
    """Stock's and Tripguard's first start, and then the second of each."""
    with tempfile.TemporaryDirectory() as folder:
        return [run(job, engine, folder) for engine in ENGINES * 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = ["policy", "train", "decoder", "deep_decoder"]
    parser.add_argument("jobs", nargs="*", default=default, help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.start:
        start(options.jobs[0], *options.start)
        return
    for job in options.jobs:
        for _ in range(options.rounds):  # each is printed, since a median would hide a slow one
            stock_cold, cold, stock, ours = cold_and_warm(job)
            print(
                f"{job:13} process: stock {stock.process:5.1f} s, tripguard {ours.process:5.1f} s   "
                f"compiling: stock {stock.compiling:5.2f} s, tripguard {ours.compiling:5.2f} s, "
                f"{stock.compiling / ours.compiling:4.1f}x, {ours.traced} traced   "
                f"cold: stock {stock_cold.compiling:5.1f} s, "
                f"tripguard {cold.compiling / stock_cold.compiling:.2f}x that",
                flush=True,
            )


if __name__ == "__main__":
    main()
