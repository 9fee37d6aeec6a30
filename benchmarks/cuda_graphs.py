"""What it costs to guard the CUDA graphs that a program captures itself, on a Qwen3 with 36 layers.

    python benchmarks/cuda_graphs.py                             # on a GPU
    cd tests && python -m null_gpu ../benchmarks/cuda_graphs.py  # on the stand-in for one

The layers are narrow, since no figure depends on the size of a tensor. Stock and Tripguard take turns, and
times are the process's processor time.
"""

import argparse
import ctypes
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tripguard
from tripguard import _core


def qwen3(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 256}
    config = transformers.Qwen3Config(
        num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    with torch.device("cuda"):
        return transformers.Qwen3ForCausalLM(config).eval()


def seconds(work: Callable[[], object], times: int = 1) -> float:
    began = time.process_time()
    for _ in range(times):
        work()
    return (time.process_time() - began) / times


def bytes_in_use() -> int:
    """What C and C++ have allocated, by glibc's count, and what Python has."""

    class Usage(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Usage
    gc.collect()
    counts = ask().counts
    return counts[4] + counts[7] + tracemalloc.get_traced_memory()[0] - tracemalloc.get_tracemalloc_memory()


class Server:
    """It captures one decoding step for each batch size, into one pool."""

    def __init__(self, layers: int) -> None:
        self.model = qwen3(layers)
        self.tokens = torch.zeros(128, 1, dtype=torch.long, device="cuda")
        self.positions = torch.zeros(128, 1, dtype=torch.long, device="cuda")
        self.mask = torch.zeros(128, 1, 1, 1, device="cuda")
        self.pool = torch.cuda.graph_pool_handle()
        self.first = self.capture(1, warm_up=3)  # it keeps the pool

    def step(self, size: int) -> Any:
        masks = {"full_attention": self.mask[:size]}
        return self.model(self.tokens[:size], masks, self.positions[:size], use_cache=False)

    def capture(self, size: int, warm_up: int = 0) -> torch.cuda.CUDAGraph:
        for _ in range(warm_up):
            self.step(size)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool):
            self.step(size)
        return graph


def captures(server: Server, rounds: int) -> None:
    """Turning the guards off forgets all graphs, so that the next capture is a model's first."""
    times: dict[str, list[float]] = {"stock": [], "first": [], "second": [], "third": [], "later": []}
    for _ in range(rounds):
        kept: list[torch.cuda.CUDAGraph] = []
        tripguard.disable()
        gc.collect()
        times["stock"].append(seconds(lambda kept=kept: kept.append(server.capture(2))))
        tripguard.enable(cuda_graphs=True)
        gc.collect()
        for name, size in (("first", 2), ("second", 3), ("third", 4), ("later", 5)):
            times[name].append(seconds(lambda kept=kept, size=size: kept.append(server.capture(size))))
    print(f"capture on stock: {statistics.median(times['stock']) * 1e3:.1f} ms")
    for name in list(times)[1:]:
        ratios = [ours / stock for ours, stock in zip(times[name], times["stock"], strict=True)]
        median = statistics.median(ratios)
        print(f"a model's {name} capture: {median:.2f} times that, and {ratios[0]:.2f} in the first round")


def replays(server: Server, rounds: int) -> None:
    """The noise of a long launch would hide the check, so a graph of one kernel gets the model's guards."""
    tripguard.disable()
    bare, stock_replay = server.capture(2), torch.cuda.CUDAGraph.replay
    tripguard.enable(cuda_graphs=True)
    guarded = server.capture(2)
    first = [seconds(lambda: tripguard.graph_changes(guarded)) for _ in range(2)]
    empty = torch.cuda.CUDAGraph()
    with torch.cuda.graph(empty):
        server.tokens.add_(0)
    vars(empty).update((name, it) for name, it in vars(guarded).items() if name not in vars(bare))
    tensors = [*server.model.parameters(), *server.model.buffers()]
    addresses = [it.data_ptr() for it in tensors]
    rivals: dict[str, Callable[[], object]] = {
        "over parameters()": lambda: all(
            it.data_ptr() == old for it, old in zip(server.model.parameters(), addresses, strict=False)
        ),
        "over a list made beforehand": lambda: all(
            it.data_ptr() == old for it, old in zip(tensors, addresses, strict=True)
        ),
        "as one list comprehension": lambda: [it.data_ptr() for it in tensors] == addresses,
    }
    added, loops = [], {name: [] for name in rivals}
    for _ in range(rounds):
        added.append(seconds(lambda: empty.replay(), 2000) - seconds(lambda: stock_replay(empty), 2000))
        for name, rival in rivals.items():
            loops[name].append(seconds(rival, 50))
        torch.cuda.synchronize()
    print(f"added to a replay: {statistics.median(added) * 1e6:.2f} us, for {len(tensors)} tensors")
    print(f"  to a model's first two: {first[0] * 1e3:.1f} ms and {first[1] * 1e3:.1f} ms")
    for name, times in loops.items():
        ratio = statistics.median(loop / ours for loop, ours in zip(times, added, strict=True))
        print(
            f"a loop of data_ptr() {name}: {statistics.median(times) * 1e6:.0f} us, {ratio:.1f} times as much"
        )


def memory(server: Server, count: int) -> None:
    """What is given back when the guards are dropped from graphs that stay."""
    tripguard.disable()
    tripguard.enable(cuda_graphs=True)
    witnesses = _core.counters()["alive"]["witnesses"]
    tracemalloc.start()
    graphs = [server.capture(size) for size in range(1, count + 1)]
    for graph in graphs * 3:
        assert not tripguard.graph_changes(graph)
    witnesses = _core.counters()["alive"]["witnesses"] - witnesses
    guarded = bytes_in_use()
    tripguard.enable(cuda_graphs=False)
    print(f"{count} graphs: {(guarded - bytes_in_use()) / 1e6:.1f} MB, and {witnesses} witness(es)")
    tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--graphs", type=int, default=100)
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # the stand-in for a GPU has no cuDNN
    with torch.no_grad():
        server = Server(options.layers)
        captures(server, options.rounds)
        replays(server, options.rounds)
        memory(server, options.graphs)


if __name__ == "__main__":
    main()
