"""`tripguard demo`: the overhead of a call, and a hook that stock PyTorch misses."""

import argparse
import importlib.util
import multiprocessing
import os
import shutil
import statistics
import sys
from typing import Any

ENGINES = ("stock", "tripguard")
_ROUNDS = 9


def register(commands: Any) -> None:
    parser = commands.add_parser("demo", help="compare Tripguard with stock PyTorch on a small transformer")
    parser.add_argument("--layers", type=int, default=12, help="the model's depth (default: 12)")
    parser.add_argument("--backend", help="default: inductor, or aot_eager if there is no C++ compiler")
    parser.set_defaults(run=_run)


def _serve(engine: str, layers: int, backend: str, pipe: Any) -> None:
    """Each engine has a process of its own, and answers each request with a method of its Session."""
    try:
        from tripguard._cli.demo_model import Session

        session = Session(engine, layers, backend)
        pipe.send(None)
        while request := pipe.recv():
            pipe.send(getattr(session, request)())
    except (EOFError, KeyboardInterrupt):
        return
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"))


def _answer(pipe: Any, request: str | None = None) -> Any:
    if request is not None:
        pipe.send(request)
    if isinstance(answer := pipe.recv(), RuntimeError):
        raise answer
    return answer


def _compare(layers: int, backend: str) -> None:
    print(f"Compiling a {layers}-layer transformer with {backend}, once for each engine...", flush=True)
    context, pipes = multiprocessing.get_context("spawn"), {}
    for engine in ENGINES:
        pipes[engine], far_end = context.Pipe()
        context.Process(target=_serve, args=(engine, layers, backend, far_end), daemon=True).start()
        far_end.close()
    for pipe in pipes.values():
        _answer(pipe)

    # The engines take turns, so that a noisy machine slows both alike.
    rounds = [[_answer(pipe, "time_calls") for pipe in pipes.values()] for _ in range(_ROUNDS)]
    print(f"\n{'':34}{'stock':>12}{'tripguard':>12}")
    for column, title in enumerate(("Overhead per call, outside graph", "Whole call")):
        stock, ours = (statistics.median(times[engine][column] for times in rounds) for engine in (0, 1))
        print(f"{title:34}{stock:9.1f} us{ours:9.1f} us   {stock / ours:.1f}x")

    print("\nNow a forward hook silences one layer's attention.", flush=True)
    for engine, pipe in pipes.items():
        error = _answer(pipe, "add_hook")
        verdict = "notices the hook and recompiles" if error < 1e-4 else "misses the hook and runs stale code"
        print(f"  {engine + ':':11}{verdict} (largest difference from eager: {error:.1g})")
        pipe.send(None)
    for worker in multiprocessing.active_children():
        worker.join(timeout=20)  # a worker that is killed leaves its semaphores behind


def _run(options: argparse.Namespace) -> int:
    problem = None
    if importlib.util.find_spec("torch") is None:
        problem = "it needs PyTorch: install it with `pip install torch`"
    elif options.layers < 1:
        problem = "--layers must be 1 or more"
    else:
        has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
        try:
            _compare(options.layers, options.backend or ("inductor" if has_compiler else "aot_eager"))
        except (RuntimeError, EOFError) as error:
            problem = str(error) or "a worker process died"
    if problem is not None:
        print(f"tripguard demo: {problem}", file=sys.stderr)
    return 0 if problem is None else 1
