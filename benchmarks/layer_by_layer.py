"""A model from the hub that is compiled layer by layer, and decodes with a static KV cache, beside stock.

`first` is the time of the first `generate`, with empty caches: all compiling is in it. The rate is that of
the later ones, for which the engines take turns. Both are processor time, with that of the C++ compiler.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
from torch._dynamo.utils import counters

from engines import Worker, select_engine

ENGINES, TURNS, TOKENS = ("eager", "stock", "tripguard"), 5, 32
PROMPT = "The quickest way to make a program faster is"


class Subject:
    def __init__(self, engine: str, name: str, folder: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, engine)
        torch._inductor.config.compile_threads = 1  # so that the compiler's time is counted when it ends
        select_engine(engine)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.inputs = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        for layer in self.model.model.layers if engine != "eager" else ():
            layer.compile()

    def generate(self) -> tuple[float, list[int]]:
        began = time.process_time() + sum(os.times()[2:4])
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
        tokens = self.model.generate(
            **self.inputs, **options, cache_implementation="static", disable_compile=True
        )
        return time.process_time() + sum(os.times()[2:4]) - began, tokens[0].tolist()

    def counts(self) -> str:
        return f"{counters['aot_autograd']['total']} backend compiles, {counters['frames']['total']} traces"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        workers = [Worker(Subject, it, name, folder) for it in ENGINES]
        first, *later = ([worker.ask("generate") for worker in workers] for _ in range(1 + TURNS))
        for number, (engine, worker) in enumerate(zip(ENGINES, workers, strict=True)):
            rate = statistics.median(TOKENS / it[number][0] for it in later)
            same = "eager's tokens" if later[-1][number][1] == first[0][1] else "OTHER TOKENS"
            counts = worker.ask("counts")
            print(f"{engine:10} first {first[number][0]:.1f} s   {rate:.1f} tokens/s   {counts}, {same}")
            worker.close()


if __name__ == "__main__":
    main()
