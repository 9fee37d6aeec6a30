"""What a hit costs in a function with 256 entries that share a graph, beside the same function with one.

Layers differ in an index, a name or a class, and are called in turn. In the baseline, one layer is called as
often. The figures are processor time.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import nn

import tripguard
from engines import Worker, select_engine

ENTRIES, TURNS = 256, 31


class Layer(nn.Module):
    def forward(self, x: torch.Tensor, slots: list[torch.Tensor], table: dict[str, Any]) -> torch.Tensor:
        return x + slots[self.index] + table[self.name]


class Subject:
    def __init__(self, cause: str, count: int, backend: str) -> None:
        select_engine("tripguard")
        layers = [type("Sharded", (Layer,), {})() if cause == "class" else Layer() for _ in range(count)]
        for number, layer in enumerate(layers):
            layer.index, layer.name = number * (cause == "index"), f"layer{number * (cause == 'name')}"
        slots = [torch.ones(4) for _ in range(ENTRIES)]
        self.arguments = torch.ones(4), slots, {f"layer{it}": torch.ones(4) for it in range(ENTRIES)}
        self.steps = [torch.compile(it, backend=backend) for it in layers] * (ENTRIES // count)
        self.first = self.turn(rounds=1) * ENTRIES / 1e6
        self.turn()
        assert (tripguard.stats().entries, tripguard.stats().eager_calls) == (count, 0)

    def turn(self, rounds: int = 20) -> float:
        (x, slots, table), began = self.arguments, time.process_time()
        for _ in range(rounds):
            for step in self.steps:
                step(x, slots, table)
        return (time.process_time() - began) / rounds / ENTRIES * 1e6

    def first_round(self) -> float:
        return self.first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("causes", nargs="*", default=["index", "name", "class"])
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    for cause in options.causes:
        workers = [Worker(Subject, cause, count, options.backend) for count in (1, ENTRIES)]
        turns = [[worker.ask("turn") for worker in workers] for _ in range(TURNS)]
        one, many = map(statistics.median, zip(*turns, strict=True))
        ratio, first = statistics.median(it[1] / it[0] for it in turns), workers[1].ask("first_round")
        print(
            f"{cause:6} one {one:.1f} us   {ENTRIES}: {many:.1f} us, {ratio:.2f}x   first round {first:.0f} s"
        )
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    main()
