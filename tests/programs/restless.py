"""Plays generated programs whose values keep changing: counters, constants for each layer, names and logs.

Their graphs are equal or nearly so. Each call must give eager's results, and leave eager's state.

cd tests && python -m programs.restless [--seed FIRST] [--programs COUNT] [--length STEPS] [--backend NAME]
"""

import argparse
import contextlib
import itertools
import logging
import random
import re
import sys
import tempfile
import textwrap
import types
import warnings
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

import tripguard
from integration.harness import fresh_compiler

from . import generator

PRELUDE = """
class Layer(nn.Module):
    def __init__(self, index, k, width):
        super().__init__()
        self.index, self.name, self.k, self.steps, self.rate = index, f"layer{index}", k, index % 2, 0.5
        self.weight, self.notes = nn.Parameter(torch.randn(width, 3)), []

    def forward(self, x, request, log, table):
        global turns
        seen = None
BODY
        return x.tanh(), seen

turns, slots = 0, [torch.full((3,), it / 7) for it in range(16)]
recent, blocked, met = collections.deque(maxlen=5), ["health", "r7"], set()
def counter():
    count = 0
    def advance():
        nonlocal count
        count += 2
        return count
    return advance
advance = counter()
"""
# A lone `N` is a random number.
STATEMENTS = [
    *["self.steps += 1"] * 3,
    "self.steps = (self.steps * 5 + N) % 1009",
    "self.rate = self.rate * 0.9",
    "turns += 1",
    "seen = advance()",
    "seen = self.steps // N - turns",
    "x = x + self.steps / 64",
    "x = x * ((self.steps - 9) % N)",
    "x = x + (turns - 30) // N / 16",
    "x = x * self.rate",
    "x = x * (1 / (self.steps - 14) if self.steps != 14 else 0.5**N)",
    "self.notes += [turns]",
    "x = x.sin() if self.steps % N == 0 else x.cos()",
    "x = x + 1 if turns > 20 + N else x",
    "x = x + slots[self.steps % 16]",
    "x = x + torch.arange(3)[: 1 + self.steps % 3].sum()",
    *["x = x + slots[self.index]"] * 2,
    "x = x + self.index / 8",
    "x = x + (x > 0) * self.k",
    "x = x + (1 / (x.detach().abs() * self.k)).sign()",
    "seen = (x > 0) * self.k",
    "x = x + (x @ self.weight.T).mean()",
    "x = x * 2 if request['id'] != 'health' else x + 1",
    "x = x.cos() if request['id'] in blocked else x",
    "x = x + 2 if request['id'].startswith('he') or not request['id'] else x",
    "x = x + ('1' in self.name)",
    "x = x * len(request['id'])",
    "seen = request['id']",
    *["log.append(x.detach().sum())"] * 2,
    "self.notes.append((self.steps, request['id']))",
    "recent.append(turns)",
    "met.add(request['id'])",
    "met.add(turns); x = x + (12 in met)",
    "x = x + len(log) % 2",
    "table[self.name] = x.detach().mean()",
    "table[request['id']] = self.index",
    "table[turns % 7] = turns",
    "x = x + table.get('bias', 0)",
    "x = x * 2 if 'layer1' in table else x",
    "request['seen'] = x.detach().sum()",
    "torch._dynamo.graph_break()",
    "x = checkpoint(lambda x: x.sin() * self.steps, x, use_reentrant=False)",
]
CONSTANTS = [[2], [1, 1.0, True], [0.0, -0.0, 0], [2, 3], list(range(12))]
CHANGES = [
    "with_item(table, 'bias', N)",
    "with_item(globals(), 'log', model[0].notes)",
    "with_item(globals(), 'blocked', ['', 'rN'])",
    "mock.patch.object(model[N % len(model)], 'k', N)",
    "torch.no_grad()",
    "torch.autocast('cpu')",
]
NUMBERS = itertools.count()


class Program(NamedTuple):
    source: str
    options: dict
    steps: list[tuple]
    """Each is a change to make, None to undo the latest, or a call: the layer, the rows and the request."""


def generate(seed, length):
    luck = random.Random(seed)

    def numbered(text):
        return re.sub(r"(?<![A-Z])N(?![A-Za-z])", str(luck.randint(2, 5)), text)

    lines, changes = luck.sample(STATEMENTS, luck.randint(1, 5)), CHANGES * luck.randrange(2)
    if luck.random() < 0.4:  # code that only the backend runs, and the settings that it reads
        chosen = luck.choice(["softened(x)", "F.leaky_relu(x)", "F.relu(x)", "attended(x)", "shifted(x)"])
        lines.insert(luck.randrange(len(lines)), f"x = {chosen}")
        changes += generator.EXPRESSIONS[chosen] * 4
    count, constants, widths = luck.choice((1, 1, 3, 12)), luck.choice(CONSTANTS), luck.choice((1, 1, 14))
    shapes = [(it, luck.choice(constants), 2 + luck.randrange(widths)) for it in range(count)]
    body = textwrap.indent(numbered("\n".join(lines)), " " * 8)
    source = (
        PRELUDE.replace("BODY", body) + f"model, log, table = [Layer(*it) for it in {shapes}], [], {{}}\n"
    )
    options = luck.choice([{}, {}, {}, {"dynamic": False}, {"dynamic": True}])
    steps, depth, rows = [], 0, luck.choice(([2], [2], [2, 2, 2, 5, 3]))
    for number in range(length):
        if changes and (draw := luck.random()) < 0.08:
            steps.append(None if depth and draw < 0.05 else numbered(luck.choice(changes)))
            depth += 1 if steps[-1] else -1
        else:
            request = luck.choice(["health", "", "r7"]) if luck.random() < 0.1 else f"r{number}"
            steps.append((number % count, luck.choice(rows), request))
    return Program(source, options, steps + [None] * depth)


def play(program, compile):
    """What each call gives and leaves."""
    torch.manual_seed(0)
    name = f"restless{next(NUMBERS)}" if compile is None else "restless"
    scope = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    exec(compile_source(generator.PRELUDE + program.source), scope)
    layers = [compile(it, **program.options) if compile else it for it in scope["model"]]
    results, in_force = [], []
    for step in program.steps:
        if step is None:
            in_force.pop().close()
        elif isinstance(step, str):
            in_force.append(contextlib.ExitStack())
            in_force[-1].enter_context(eval(step, scope))
        else:
            layer, x = (
                scope["model"][step[0]],
                torch.linspace(-1, 2, step[1] * 3).reshape(-1, 3).requires_grad_(),
            )
            y, seen = layers[step[0]](x, request := {"id": step[2]}, scope["log"], scope["table"])
            gradient = torch.autograd.grad(y.sum(), x) if y.requires_grad else None
            lists = [(len(it), list(it)[-2:]) for it in (scope["log"], scope["recent"], layer.notes)]
            table = list(scope["table"].items()), sorted(map(str, scope["met"]))
            results.append(
                [y, seen, gradient, request, lists, table, layer.steps, layer.rate, scope["turns"]]
            )
    del sys.modules[name]
    return results


def compile_source(source):
    return compile(source, "restless.py", "exec")


def same(first, second):
    (left, shape), (right, other_shape) = map(pytree.tree_flatten, (first, second))

    def is_same(one, other):
        if not torch.is_tensor(one) or not torch.is_tensor(other):
            return type(one) is type(other) and one == other
        tolerance = 0.05 if torch.bfloat16 in (one.dtype, other.dtype) else 1e-4
        return one.dtype == other.dtype and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)

    return shape == other_shape and all(map(is_same, left, right))


def faults(program, backend="aot_eager", mode="verified", starts=1):
    """With more than one start, they share a cache on disk, and the later ones must trace no more."""
    expected, traces = play(program, None), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(starts):
            with fresh_compiler(mode):
                if starts > 1:
                    tripguard.enable(cache=folder)
                    sys.modules["tripguard._dynamo.saving.context"].used.__init__()
                counters.clear()
                before = tripguard.stats()
                results = play(program, lambda it, **options: torch.compile(it, backend=backend, **options))
                traces.append(tripguard.stats().entries - before.entries)
            for number, pair in enumerate(zip(results, expected, strict=True)):
                if not same(*pair):
                    yield f"call {number} of start {len(traces)}: {pair[0]}, but eager gives {pair[1]}"
    if max(traces) > traces[0]:
        yield f"the starts traced {traces} entries"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--length", type=int, default=80)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--starts", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Tripguard (failed|leaves)", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    steps = failed = 0
    for seed in range(options.seed, options.seed + options.programs):
        program = generate(seed, options.length)
        steps += len(program.steps)
        try:
            fault = next(
                faults(program, options.backend, ("verified", "plain")[seed % 2], options.starts), None
            )
        except Exception as error:
            fault = f"{error!r:.2000}"
        if fault:
            failed += 1
            body = program.source.partition("seen = None")[2].partition("        return")[0]
            print(f"seed {seed}, {program.options}: {fault}{body}", flush=True)
    totals = tripguard.stats()
    print(f"{totals.shared_graphs} graphs shared, {totals.generalised_sources} sources generalised")
    print(f"{steps} steps of {options.programs} programs, of which {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
