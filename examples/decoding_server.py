"""A small decoding server that captures a CUDA graph for each batch size, and reloads its weights.

    python examples/decoding_server.py [--compare]

It needs a GPU. A reload in place leaves the graphs good. One that replaces the tensors makes them stale, and
stock PyTorch would replay them on freed memory. `--compare` checks each replay against an eager step.
"""

import sys

import torch
from torch import nn

import tripguard

VOCABULARY, WIDTH, BATCH_SIZES = 128, 64, (8, 4, 1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu()
        return self.head(hidden)


class Server:
    def __init__(self) -> None:
        self.model = Decoder().cuda().eval()
        self.tokens = torch.zeros(max(BATCH_SIZES), dtype=torch.long, device="cuda")
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.logits: dict[int, torch.Tensor] = {}
        for size in BATCH_SIZES:
            self.capture(size)

    def capture(self, size: int) -> None:
        self.model(self.tokens[:size])  # to warm up
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool):
            self.logits[size] = self.model(self.tokens[:size])
        self.graphs[size] = graph

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        size = min(it for it in BATCH_SIZES if it >= len(tokens))
        self.tokens[: len(tokens)].copy_(tokens)
        self.graphs[size].replay()
        return self.logits[size][: len(tokens)]

    def decode(self, batch: int, steps: int = 4) -> None:
        tokens = torch.arange(batch, device="cuda")
        for _ in range(steps):
            logits = self.step(tokens)
            if "--compare" in sys.argv:
                torch.testing.assert_close(logits, self.model(tokens), atol=1e-3, rtol=1e-3)
            tokens = logits.argmax(-1)

    def capture_stale_graphs(self) -> int:
        stale = [size for size, graph in self.graphs.items() if tripguard.graph_changes(graph)]
        for size in stale:
            self.capture(size)
        return len(stale)


@torch.no_grad()
def main() -> None:
    tripguard.enable(cuda_graphs=True, trace_changes=sys.version_info >= (3, 12))
    server = Server()
    server.decode(batch=3)

    server.model.load_state_dict(Decoder().state_dict())
    print(f"After a reload in place, {server.capture_stale_graphs()} graphs were captured again.")
    server.decode(batch=8)

    server.model.head.load_state_dict(Decoder().cuda().head.state_dict(), assign=True)
    try:
        server.decode(batch=1)
    except tripguard.StaleGraphError as error:
        print(f"\n{error}\n")
    print(f"After a reload with assign=True, {server.capture_stale_graphs()} graphs were captured again.")
    server.decode(batch=1)


if __name__ == "__main__":
    main()
