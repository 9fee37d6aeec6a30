"""Plays scenes in a process that is on the null GPU, and writes down what happened. `compare.py` starts it.

python -m null_gpu.player ENGINE CACHE_FOLDER OUTPUT_FILE SCENE ...
"""

import gc
import json
import sys
import traceback
from pathlib import Path

import torch
from torch._dynamo.utils import counters

import tripguard

from .scenes import SCENES
from .stand_in import take_log

WARM_UP = 6  # to compile, to capture CUDA graphs, to arm witnesses and to make plans
STEADY = 6


def engine_counts():
    counts = {name: it for name, it in tripguard._core.counters().items() if type(it) is int}
    return counts | {"fallback_entries": tripguard.stats().fallback_entries}


def watched(step):
    """A line on the step as a whole, and what it asked of the GPU."""
    take_log()
    devices = range(torch.cuda.device_count())
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    before = [torch.cuda.memory_allocated(it) for it in devices]
    result = step()
    peaks = [torch.cuda.max_memory_allocated(it) - before[it] for it in devices]
    offsets = [it.get_offset() for it in torch.cuda.default_generators]
    described = (result.device, result.shape) if torch.is_tensor(result) else result
    return {"summary": f"{described}, peak bytes {peaks}, random offsets {offsets}", "log": take_log()}


def play(scene, **options):
    torch._dynamo.reset()
    counters.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    start = engine_counts()
    step = scene(**options)
    for _ in range(WARM_UP):
        step()
    warm = engine_counts()
    steps = [watched(step) for _ in range(STEADY)]
    end = engine_counts()
    return {
        "steps": steps,
        "graphs": counters["stats"]["unique_graphs"],
        "fallback_entries": end["fallback_entries"] - start["fallback_entries"],
        "steady_counts": {name: end[name] - warm[name] for name in end},
    }


def main(engine, cache, output, *names):
    torch.backends.cudnn.enabled = False  # the null GPU has none
    torch.backends.cuda.enable_cudnn_sdp(False)
    if engine != "stock":
        tripguard.enable(cache=cache if engine in ("cold", "warm") else None)
    records = {}
    for name in names:
        options = {"device": 0} if (engine, name) == ("cold", "current_device") else {}
        try:
            records[name] = play(SCENES[name], **options)
        except Exception:
            records[name] = {"error": traceback.format_exc()}
    Path(output).write_text(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
