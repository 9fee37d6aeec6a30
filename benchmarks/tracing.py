"""The processor time of a first call, beside stock. The target is at most 1.15 times stock's time.

python benchmarks/tracing.py
python benchmarks/tracing.py --backend aot_eager layers
"""

import argparse
import gc
import time
from collections.abc import Callable

import torch
from torch import nn

from engines import select_engine, take_turns
from workloads import qwen3_model

Model = tuple[nn.Module, torch.Tensor]


def layers() -> Model:
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()) for _ in range(100))
    return nn.Sequential(*blocks), torch.ones(2, 4)


def decoder() -> Model:
    return qwen3_model(6), torch.ones(1, 4, dtype=torch.long)


MODELS: dict[str, Callable[[], Model]] = {"layers": layers, "decoder": decoder}


class Subject:
    def __init__(self, engine: str, model: str, backend: str) -> None:
        select_engine(engine)
        torch.set_grad_enabled(False)
        self._model, self._input = MODELS[model]()
        self._backend = backend

    def turn(self) -> float:
        torch.compiler.reset()
        gc.collect()
        start = time.process_time()
        torch.compile(self._model, backend=self._backend)(self._input)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    print(f"{'model':10}{'stock s':>10}{'ours s':>10}{'ratio':>8}{'first turn':>12}")
    for model in options.models:
        stock, ours, ratio, first = take_turns(Subject, [model, options.backend], options.turns)
        print(f"{model:10}{stock:10.2f}{ours:10.2f}{ratio:8.2f}{first:12.2f}")


if __name__ == "__main__":
    main()
