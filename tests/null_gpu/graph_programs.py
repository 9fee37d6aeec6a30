"""Generates programs that capture CUDA graphs and change things, and judges replays by the null GPU's log.

The log has the pointers of copies, of products with a bias and of Triton's kernels, and the allocator's
history has what was freed. Neither comes from Tripguard. For a longer run:

cd tests && python -m null_gpu -m null_gpu.graph_programs [PROGRAMS]
"""

import collections
import gc
import random
import re
import sys

import torch
from torch import nn

import tripguard

from .graph_cases import alias, new, raises, triton_add
from .stand_in import take_text

NAMES = "abcdef"
compiled_product = torch.compile(lambda a, b: a * b + 1, dynamic=False)


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tensors = {name: new() for name in NAMES}
        self.layers = {name: nn.Linear(8, 8, device="cuda") for name in NAMES}
        self.kept, self.graphs = [], []
        self.pools = [torch.cuda.graph_pool_handle() for _ in range(2)]

    def use(self, kind, name, x):
        tensor = self.tensors[name]
        if kind == "layer":
            return self.layers[name](x)
        if kind == "write":
            tensor.copy_(x)
            return x
        reads = {
            "copy": lambda: tensor.clone(),
            "view": lambda: torch.empty_like(x)[1:].copy_(tensor[1:])._base,
            "alias": lambda: alias(tensor).clone(),
            "triton": lambda: triton_add(x, tensor),
            "compiled": lambda: compiled_product(x, tensor),
            "template": lambda: torch.empty_like(tensor),
        }
        return reads[kind]()

    def capture(self):
        kinds = ("layer", "write", "copy", "view", "alias", "triton", "compiled", "template")
        uses = [
            (self.random.choice(kinds), self.random.choice(NAMES)) for _ in range(self.random.randint(1, 4))
        ]

        def run():
            x = torch.empty(4, 8, device="cuda")
            for kind, name in uses:
                x = self.use(kind, name, x)
            return x

        run()
        graph, began = torch.cuda.CUDAGraph(), len(history())
        with torch.cuda.graph(graph, pool=self.random.choice(self.pools)):
            output = run()
        self.graphs.append((graph, began, {name for kind, name in uses if kind == "layer"}))
        if self.random.random() < 0.5:  # a later graph may read it
            self.tensors[self.random.choice(NAMES)] = output

    def change(self):
        """Returns the name of a layer that has been given another tensor, if there is one."""
        name, other = self.random.choices(NAMES, k=2)
        tensor, layer = self.tensors[name], self.layers[name]
        match self.random.randrange(11):
            case 0:
                self.tensors[name] = new()
            case 1:
                self.kept.append(
                    self.random.choice([tensor[1:], tensor.untyped_storage(), layer.weight.data])
                )
            case 2:
                self.kept.clear()
            case 3:
                tensor.resize_(2 * tensor.untyped_storage().nbytes()).resize_(4, 8)
            case 4:
                tensor.data = new()
            case 5:
                self.tensors[name] = self.tensors[other].detach()
            case 6:
                tensor.copy_(new())
                layer.load_state_dict(layer.state_dict(), assign=self.random.random() < 0.5)
            case 7:
                torch.utils.swap_tensors(layer.weight, nn.Parameter(new(8, 8)))
                return name
            case 8:
                layer.weight.data = new(8, 8)
                return name
            case 9:
                self.kept += [new() for _ in range(3)]
            case 10:
                torch.cuda.empty_cache()
        return None


def history():
    return torch.cuda.memory._snapshot()["device_traces"][0]


def touches_freed_memory(graph, events):
    take_text()
    torch._C._CUDAGraph.replay(graph)
    pointers = {int(it, 16) for it in re.findall(r"@([0-9a-f]+)", take_text())}
    own = [(it["address"], it["total_size"]) for it in torch.cuda.memory_snapshot(graph.pool())]
    freed = [(it["addr"], it["size"]) for it in events if it["action"] == "free_requested"]

    def lies_in(pointer, ranges):
        return any(start <= pointer < start + size for start, size in ranges)

    return any(lies_in(it, freed) and not lies_in(it, own) for it in pointers)


@torch.no_grad()
def play(seed):
    """Counts replays by whether they touch freed memory, a layer of theirs has changed, and they raise."""
    program, counts, changed = Program(seed), collections.Counter(), collections.defaultdict(set)
    torch.cuda.memory._record_memory_history(context=None)
    try:
        for step in range(14):
            if step == 0 or program.random.random() < 0.3:
                program.capture()
            elif name := program.change():
                for graph, _, _ in program.graphs:
                    changed[graph].add(name)
            events = history()
            for graph, began, layers in program.graphs:
                is_freed = touches_freed_memory(graph, events[began:])
                counts[is_freed, bool(layers & changed[graph]), raises(graph)] += 1
    finally:
        torch.cuda.memory._record_memory_history(None)
    return counts


def wrong(counts):
    return {key: it for key, it in counts.items() if key[2] != (key[0] or key[1])}


def main(programs):
    tripguard.enable(cuda_graphs=True)
    gc.freeze()
    total = collections.Counter()
    for seed in range(programs):
        total += (counts := play(seed))
        if wrong(counts):
            print(f"seed {seed}: {wrong(counts)}")
    for (is_freed, has_changed, has_raised), count in sorted(total.items()):
        print(f"{count:7} replays: freed memory {is_freed}, changed layer {has_changed}, raised {has_raised}")
    return 1 if wrong(total) else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 300))
