"""The demo's model, a GPT-2 style decoder at a small width, and its measurements."""

import statistics
import time
import warnings
from typing import Any

import torch
from torch import nn

import tripguard

_WIDTH, _HEADS, _VOCABULARY, _TOKENS = 32, 4, 64, 8
_CALLS = 100


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(_WIDTH), Attention(), nn.LayerNorm(_WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_VOCABULARY, _WIDTH), nn.Embedding(_TOKENS, _WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions.weight)))


class Session:
    """The compiled model under one engine."""

    def __init__(self, engine: str, layers: int, backend: str) -> None:
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", tripguard.TripguardWarning)
        if engine == "tripguard":
            tripguard.enable()
        torch.manual_seed(0)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._backend = torch._dynamo.lookup_backend(backend)
        self._graph_time = 0
        self._model, self._ids = Decoder(layers).eval(), torch.arange(_TOKENS)[None]
        self._compiled = torch.compile(self._model, backend=self._timing_backend)
        self.time_calls()

    def _timing_backend(self, graph: Any, example_inputs: Any) -> Any:
        compiled = self._backend(graph, example_inputs)

        def run(*inputs: Any) -> Any:
            start = time.perf_counter_ns()
            outputs = compiled(*inputs)
            self._graph_time = time.perf_counter_ns() - start
            return outputs

        return run

    def time_calls(self) -> tuple[float, float]:
        """The median microseconds that a call spends outside its graph, and in all."""
        outside, whole = [], []
        for _ in range(_CALLS):
            start = time.perf_counter_ns()
            self._compiled(self._ids)
            whole.append(time.perf_counter_ns() - start)
            outside.append(whole[-1] - self._graph_time)
        return statistics.median(outside) / 1000, statistics.median(whole) / 1000

    def add_hook(self) -> float:
        """Return how far the compiled model is from the eager one afterwards."""
        self._model.blocks[-1].attention.register_forward_hook(lambda _module, _inputs, output: output * 0)
        return float((self._compiled(self._ids) - self._model(self._ids)).abs().max())
