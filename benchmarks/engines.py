"""What the benchmarks share: the engines, a backend that costs nothing, and processes that take turns."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

ENGINES = ("stock", "strict", "unguarded", "tripguard")
UNSOUND_SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "skip_no_tensor_aliasing_guards_on_parameters",
    "assume_dunder_attributes_remain_unchanged",
)


def select_engine(engine: str) -> dict[str, Any]:
    """Set this process up for `engine`, and return the extra arguments for torch.compile."""
    import torch
    from torch._dynamo import config

    torch.set_num_threads(1)
    if engine == "strict":
        for flag in UNSOUND_SHORTCUTS:
            setattr(config, flag, False)
    elif engine == "unguarded":
        return {"options": {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}}
    elif engine == "tripguard":
        import tripguard

        tripguard.enable()
    return {}


class ReplayBackend:
    """Runs each graph once, replays its outputs, and counts compiles and runs."""

    def __init__(self) -> None:
        self.compiles = self.runs = 0

    def __call__(self, graph: Any, _example_inputs: Any, **_: Any) -> Callable[..., Any]:
        self.compiles += 1
        outputs: list[Any] = []

        def run(*inputs: Any) -> Any:
            self.runs += 1
            if not outputs:  # as leaves, so that each step can run a backward pass from them
                results = graph(*inputs)
                outputs.append([it.detach().requires_grad_() if _has_history(it) else it for it in results])
            return outputs[0]

        return run


def _has_history(value: object) -> bool:
    return getattr(value, "grad_fn", None) is not None


def _serve(make: Callable[..., object], arguments: Sequence[object], pipe: Any) -> None:
    subject = make(*arguments)
    pipe.send(None)
    while request := pipe.recv():
        pipe.send(getattr(subject, request[0])(*request[1:]))


class Worker:
    """An object in a process of its own, so that no engine sees another's patches."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, arguments, far_end))
        self._process.start()
        far_end.close()
        self._pipe.recv()

    def ask(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, *arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()


class Comparison(NamedTuple):
    """The medians over all turns, and the ratio in the first."""

    stock: float
    ours: float
    ratio: float
    first_ratio: float


def take_turns(make: Callable[..., object], arguments: Sequence[object], turns: int) -> Comparison:
    """Stock and Tripguard take turns. Each has a `make(engine, *arguments)`, whose `turn()` gives a time."""
    workers = [Worker(make, engine, *arguments) for engine in ("stock", "tripguard")]
    times = [[worker.ask("turn") for worker in workers] for _ in range(turns)]
    for worker in workers:
        worker.close()
    stock, ours = map(statistics.median, zip(*times, strict=True))
    ratios = [second / first for first, second in times]
    return Comparison(stock, ours, statistics.median(ratios), ratios[0])
