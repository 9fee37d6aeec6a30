"""How the time to arm, the time of a call and the engine's memory grow with a model's depth.

Memory is what the process gets back when the engine lets go of the entry and the stock tree stays, as glibc's
allocator counts it. So it is the cost over the same guards on stock.
"""

import argparse
import ctypes
import gc
import os
import statistics
import time

import torch

from engines import ReplayBackend, Worker, select_engine
from tripguard._dynamo.runtime import entries
from workloads import qwen3_model


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def allocated_bytes() -> int:
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return int(info.field4 + info.field7)  # mapped blocks, and those in use on the heap


class Subject:
    def __init__(self, layers: int) -> None:
        select_engine("tripguard")
        torch.set_grad_enabled(False)
        self.model = torch.compile(qwen3_model(layers), backend=ReplayBackend())
        self.ids = torch.ones(1, 8, dtype=torch.long)
        self.timed_call()  # compiles

    def timed_call(self) -> float:
        start = time.perf_counter()
        self.model(input_ids=self.ids, use_cache=False)
        return time.perf_counter() - start

    def measure(self) -> tuple[float, float, float]:
        first_hits = [self.timed_call() for _ in range(3)]
        steady = statistics.median(self.timed_call() for _ in range(500))
        before = allocated_bytes()
        for reference in torch._dynamo.convert_frame.input_codes.seen:
            for entry in entries.live_entries(reference()) if reference() else ():
                managed = entries.managed_entry(entry.guard_manager)
                managed.entry.retire()
                del managed.built
        return max(first_hits) * 1e3, steady * 1e6, (before - allocated_bytes()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[6, 36, 60])
    os.environ["PYTHONMALLOC"] = "malloc"  # so that the workers' Python objects are counted too
    for layers in parser.parse_args().layers:
        worker = Worker(Subject, layers)
        arming, call, memory = worker.ask("measure")
        worker.close()
        print(
            f"{layers:4} layers   arm {arming:7.1f} ms   call {call:7.1f} us   memory {memory:6.2f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
