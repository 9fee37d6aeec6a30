"""Times whole steps with Inductor, beside the least that their kernels could cost.

`bare` notes which generated functions one step calls. It then calls just those, with the same arguments and
without Inductor's own checks of sizes: no guard, no wrapper, no autograd engine. What another engine takes
beyond `bare` is its overhead. The engines take turns, so a noisy machine slows all alike. The job `minilm`
downloads a model from Hugging Face.

With `--mode reduce-overhead`, `bare` only replays the step's CUDA graphs, and `eager` is left out. For
`train`, `floor` is `bare` and a pass of autograd through one node that does nothing, which no engine avoids.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.utils import counters

from engines import Worker, select_engine
from workloads import qwen3_model

ENGINES = ("bare", "eager", "stock", "tripguard")
WARM_UP_STEPS, STEPS_PER_ROUND, ROUNDS = 64, 100, 31
Compile = Callable[[Any], Any]
Step = Callable[[], object]


def _layers(depth: int) -> nn.Module:
    return nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(depth)])


def add(compile: Compile) -> Step:
    step, x = compile(lambda x: x + 1), torch.ones(4)
    return lambda: step(x)


def policy(compile: Compile) -> Step:
    model, x = compile(_layers(3)), torch.ones(1, 16)
    return lambda: model(x)


def breaks(compile: Compile) -> Step:
    def function(x: torch.Tensor) -> torch.Tensor:
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    step, x = compile(function), torch.ones(4)
    return lambda: step(x)


def decoder(compile: Compile) -> Step:
    model, ids = compile(qwen3_model(layers=12)), torch.ones(1, 1, dtype=torch.long)
    return lambda: model(input_ids=ids, use_cache=False)


def regional(compile: Compile) -> Step:
    model, x = qwen3_model(layers=36).model, torch.ones(1, 1, 16)
    rotary = model.rotary_emb(x, torch.arange(1)[None])
    layers = [compile(layer) for layer in model.layers]

    def step() -> None:
        for layer in layers:
            layer(x, position_embeddings=rotary)

    return step


def train(compile: Compile) -> Step:
    torch.set_grad_enabled(True)
    model, x = _layers(8), torch.ones(4, 16)
    loss, parameters = compile(lambda x: model(x).square().mean()), list(model.parameters())
    return lambda: torch.autograd.grad(loss(x), parameters)


def adam(compile: Compile) -> Step:
    model = _layers(16)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    optimizer.step()
    return compile(lambda: optimizer.step())


def minilm(compile: Compile) -> Step:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = compile(AutoModel.from_pretrained(name).eval())
    query = dict(AutoTokenizer.from_pretrained(name)("guard", return_tensors="pt"))
    return lambda: model(**query)


JOBS = {it.__name__: it for it in (add, policy, breaks, decoder, regional, train, adam, minilm)}


def _generated_calls_of(step: Step) -> Step:
    from torch._inductor.output_code import CompiledFxGraph

    calls, original = [], CompiledFxGraph.__call__

    def recording(graph: Any, inputs: list[Any]) -> Any:
        calls.append((graph.current_callable, list(inputs)))
        return original(graph, inputs)

    with mock.patch.object(CompiledFxGraph, "__call__", recording):
        step()
    assert calls, "no generated code was called"
    torch.set_grad_enabled(False)

    def replay() -> None:
        for function, inputs in calls:
            function(inputs.copy())

    return replay


def _replays_of(step: Step) -> Step | None:
    """None if the step replays no CUDA graph, as on the CPU."""
    graphs, original = [], torch.cuda.CUDAGraph.replay

    def recording(graph: Any) -> None:
        graphs.append(graph)
        original(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", recording):
        step()

    def replay() -> None:
        for graph in graphs:
            graph.replay()

    return replay if graphs else None


def _idle_pass() -> Step:
    """What autograd does for `train`, around a node whose results are ready."""
    parameters, x, loss = tuple(_layers(8).parameters()), torch.ones(4, 16), torch.ones(())
    gradients = (None, *map(torch.ones_like, parameters))

    class Idle(torch.autograd.Function):
        forward = staticmethod(lambda *_: loss)
        backward = staticmethod(lambda *_: gradients)

    apply = super(torch.autograd.Function, Idle).apply  # without the Python in front of it
    return lambda: torch.autograd.grad(apply(x, *parameters), parameters)


def _marked(step: Step) -> Step:
    def marked() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        step()

    return marked


class Subject:
    def __init__(self, engine: str, device: str, mode: str | None) -> None:
        self.engine, self.device, self.mode = engine, device, mode
        self.compile = functools.partial(torch.compile, mode=mode, **select_engine(engine))
        if engine == "eager":
            self.compile = lambda function: function
        elif engine == "bare":
            torch._inductor.config.size_asserts = torch._inductor.config.alignment_asserts = False

    def prepare(self, job: str) -> None:
        torch.compiler.reset()
        torch.set_grad_enabled(False)
        with torch.device(self.device):
            step = JOBS[job](self.compile)
            self.idle_pass = _idle_pass()
        self.step = self.whole_step = _marked(step) if self.mode else step  # it keeps its CUDA graphs alive
        for _ in range(WARM_UP_STEPS):
            self.step()
        if self.engine == "bare":
            self.step = _replays_of(self.step) or _generated_calls_of(self.step)

    def round(self) -> float:
        return self._time(self.step)

    def floor_round(self) -> float:
        def step() -> None:
            self.step()
            torch._C._set_grad_enabled(True)
            self.idle_pass()
            torch._C._set_grad_enabled(False)

        return self._time(step)

    def _time(self, step: Step) -> float:
        """The median microseconds of a step. On a GPU that is the host's time, which is all that differs."""
        graphs, times = counters["stats"]["unique_graphs"], []
        for _ in range(STEPS_PER_ROUND):
            start = time.perf_counter_ns()
            step()
            times.append(time.perf_counter_ns() - start)
        if self.device != "cpu":
            torch.accelerator.synchronize()
        assert counters["stats"]["unique_graphs"] == graphs, "recompiled in the steady state"
        return statistics.median(times) / 1000


def measure(job: str, workers: dict[str, Worker]) -> dict[str, float]:
    """Microseconds for each engine. The ratios are medians of those within a round."""
    for worker in workers.values():
        worker.ask("prepare", job)
    rounds = []
    for _ in range(ROUNDS):
        rounds.append(times := {name: it.ask("round") for name, it in workers.items()})
        if job == "train":
            times["floor"] = workers["bare"].ask("floor_round")

    def left(engine: str, base: str) -> float:
        shares = ((it[engine] - it[base]) / (it["stock"] - it[base]) for it in rounds)
        return float(statistics.median(shares))

    result = {engine: statistics.median(it[engine] for it in rounds) for engine in rounds[0]}
    result["speedup"] = statistics.median(it["stock"] / it["tripguard"] for it in rounds)
    result["overhead_left"] = left("tripguard", "bare")
    if job == "train":
        result |= {"left_at_floor": left("floor", "bare"), "left_above_floor": left("tripguard", "floor")}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--json", action="store_true", help="one JSON object for each job")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode", help="as for torch.compile, such as reduce-overhead for CUDA graphs")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    engines = [it for it in ENGINES if it != "eager" or not options.mode]
    workers = {engine: Worker(Subject, engine, options.device, options.mode) for engine in engines}
    for job in options.jobs:
        result = measure(job, workers)
        times = "   ".join(f"{engine} {result[engine]:8.1f}" for engine in engines)
        text = f"{job:10}{times} us   {result['speedup']:.2f}x, overhead left {result['overhead_left']:.0%}"
        if "floor" in result:
            text += f"; floor {result['floor']:.1f} us, which leaves {result['left_at_floor']:.0%}"
        print(json.dumps({"job": job, **result}) if options.json else text, flush=True)
    for worker in workers.values():
        worker.close()


if __name__ == "__main__":
    main()
