"""Whole jobs with Inductor on the CPU, beside stock. The first run downloads distilgpt2 from Hugging Face."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from engines import Worker, select_engine
from workloads import qwen3_model

ROUNDS = 9
NEW_TOKENS = 32
Job = tuple[Callable[[], object], int]  # one run, and how many units it does


def _generation(model: torch.nn.Module, prompt: torch.Tensor) -> Job:
    model.forward = torch.compile(model.forward)
    options = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }
    mask = torch.ones_like(prompt)
    return lambda: model.generate(
        prompt, attention_mask=mask, cache_implementation="static", **options
    ), NEW_TOKENS


def distilgpt2() -> Job:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    prompt = AutoTokenizer.from_pretrained(name)("The guard at the gate", return_tensors="pt").input_ids
    return _generation(AutoModelForCausalLM.from_pretrained(name).eval(), prompt)


def narrow_qwen3() -> Job:
    return _generation(qwen3_model(layers=12), torch.ones(1, 5, dtype=torch.long))


def training() -> Job:
    model, ids, steps = qwen3_model(layers=4).train(), torch.ones(4, 16, dtype=torch.long), 20
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled = torch.compile(model)

    def run() -> None:
        for _ in range(steps):
            compiled(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return run, steps


JOBS = {
    "distilgpt2": (distilgpt2, "tokens"),
    "narrow_qwen3": (narrow_qwen3, "tokens"),
    "training": (training, "steps"),
}


class Subject:
    def __init__(self, job: str, engine: str) -> None:
        select_engine(engine)
        torch.manual_seed(0)
        self.run, self.units = JOBS[job][0]()
        for _ in range(3):
            self.run()

    def rate(self) -> float:
        start = time.perf_counter()
        self.run()
        return self.units / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    jobs = parser.parse_args().jobs
    if unknown := set(jobs) - set(JOBS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    for job in jobs:
        workers = [Worker(Subject, job, engine) for engine in ("stock", "tripguard")]
        rounds = [[worker.ask("rate") for worker in workers] for _ in range(ROUNDS)]
        stock, ours = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        print(
            f"{job:14}{JOBS[job][1]} a second: stock {stock:7.1f}   tripguard {ours:7.1f}   {ratio:.2f}x",
            flush=True,
        )
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    main()
