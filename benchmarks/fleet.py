"""What a fleet gains from one cache. Each figure is of whole processes, and each round is printed.

machine  The first token of a language model, from the start of the process. The machine with only the cache
         has no compiler on its PATH and an empty Inductor folder.
ranks    The processor time of one training step under torchrun, with DDP on gloo, from empty caches.
         Compiling is what that takes beyond the same ranks in eager mode.
lookup   The first call of a function that has many saved entries, one for each value of an int.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    processor: float
    """With that of all child processes."""
    printed: list[str]

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s, {self.processor:6.1f} s of processor time"


def _children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def run(*arguments: object, inductor: str, cache: str = "", ranks: int = 0, **variables: str) -> Cost:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    command = [sys.executable, *(launcher if ranks else ()), __file__, "--play", *arguments]
    variables |= {"TORCHINDUCTOR_CACHE_DIR": inductor, "TRIPGUARD_CACHE": cache, "OMP_NUM_THREADS": "1"}
    variables |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    began, used = time.perf_counter(), _children()
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return Cost(time.perf_counter() - began, _children() - used, done.stdout.splitlines())


def _compiler(engine: str) -> Callable[..., object]:
    import torch

    if engine == "tripguard":
        import tripguard

        tripguard.enable()
    return (lambda it, **_: it) if engine == "eager" else torch.compile


def first_token(engine: str, name: str) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    model.forward = _compiler(engine)(model.forward)
    tokens = model.generate(
        torch.tensor([[464, 3290, 318, 257]]), max_new_tokens=1, do_sample=False, pad_token_id=0
    )
    print(tokens[0, -1].item(), flush=True)
    os._exit(0)  # what follows the token does not count


def machine(options: argparse.Namespace, folder: str) -> None:
    def start(engine: str, inductor: str, **settings: str) -> Cost:
        return run("first_token", engine, options.model, inductor=f"{folder}/{inductor}", **settings)

    token, cache = start("eager", "eager").printed, f"{folder}/cache"  # this fetches the model
    print(f"stock, cold      {start('stock', 'stock', HF_HUB_OFFLINE='1')}")
    print(f"tripguard, cold  {start('tripguard', 'baked', cache=cache, HF_HUB_OFFLINE='1')}")
    for number in range(options.rounds):
        bare = {"cache": cache, "PATH": f"{folder}/none", "TRIPGUARD_CACHE_FROZEN": "1"}
        eager = start("eager", "eager", HF_HUB_OFFLINE="1")
        stock = start("stock", "stock", HF_HUB_OFFLINE="1")
        ours = start("tripguard", f"new{number}", HF_HUB_OFFLINE="1", **bare)
        assert ours.printed == token
        print(f"eager            {eager}")
        for name, it in (("stock, warm", stock), ("only the cache", ours)):
            ratios = f"{it.seconds / eager.seconds:.2f}x and {it.processor / eager.processor:.2f}x eager's"
            print(f"{name:16} {it}: {ratios}")


def training_step(engine: str) -> None:
    import torch

    from workloads import qwen3_model

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(qwen3_model(layers=2).train())
    tokens = torch.randint(8, (2, 8))
    _compiler(engine)(model)(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def ranks(_options: argparse.Namespace, folder: str) -> None:
    def start(engine: str, count: int) -> float:
        place = f"{folder}/{engine}{count}"
        return run("training_step", engine, inductor=place, cache=f"{place}-cache", ranks=count).processor

    eager = {count: start("eager", count) for count in (1, 4)}
    for engine in ("stock", "tripguard"):
        one, four, warm = (start(engine, count) - eager[count] for count in (1, 4, 4))
        print(
            f"{engine:10} compiling: one rank {one:5.1f} s, four {four:5.1f} s, {four / one:.2f}x; "
            f"four warm {warm:5.1f} s"
        )


def scaled(x: object, number: int) -> object:
    return x * number


def calls(engine: str, *numbers: str) -> None:
    """Prints the processor time of the first call, and of the last."""
    import torch

    compiled, x, times = _compiler(engine)(scaled, backend="eager", dynamic=False), torch.ones(2), []
    for count, number in enumerate(map(int, numbers)):
        if count % 8 == 0:  # the recompile limit
            torch.compiler.reset()
        began = time.process_time()
        compiled(x, number)
        times.append(time.process_time() - began)
    print(json.dumps([times[0], times[-1]]))


def lookup(options: argparse.Namespace, folder: str) -> None:
    def start(count: int, *numbers: int, engine: str = "tripguard", **variables: str) -> list[float]:
        done = run("calls", engine, *numbers, inductor=folder, cache=f"{folder}/{count}", **variables)
        return json.loads(done.printed[-1])

    start(8, *range(8))
    start(options.entries, *range(options.entries))
    for _ in range(options.rounds):
        few, many = (start(it, it - 1, it // 2, TRIPGUARD_CACHE_FROZEN="1") for it in (8, options.entries))
        stock = start(0, 7, 4, engine="stock")
        for index, name in enumerate(("first", "second")):
            print(
                f"the {name} call: among 8 {few[index] * 1e3:5.1f} ms, among {options.entries:,} "
                f"{many[index] * 1e3:5.1f} ms, {many[index] / few[index]:.2f}x; "
                f"stock traces in {stock[index] * 1e3:5.1f} ms"
            )


def main() -> None:
    figures = {it.__name__: it for it in (machine, ranks, lookup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", nargs="*", default=list(figures), help=", ".join(figures))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--entries", type=int, default=2560)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--play", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.figures) - set(figures):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.play:
        globals()[options.play[0]](*options.play[1:])
        return
    for name in options.figures:
        with tempfile.TemporaryDirectory() as folder:
            figures[name](options, folder)


if __name__ == "__main__":
    main()
