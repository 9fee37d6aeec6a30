"""Writes programs that give the run-time wrappers work: writes to inputs, views as outputs, and gradients."""

import random
import textwrap
from typing import NamedTuple

# `x` and `given` are the caller's, and may require gradients. `weight` is a parameter, and `state` a buffer.
STATEMENTS = [
    "y = (y @ weight).tanh()",
    "y = y * state",
    "y = probe(y.sin(), 'first') * y",
    "y = probe(y, 'second').cos()",
    "y = y.t().exp().t() * y.t().t()",
    "y = checkpoint(lambda it: (it @ weight).sigmoid(), y, use_reentrant=False)",
    "y = y + torch.rand_like(y).detach() * 0",
    "y = y * given",
    "state.add_(1)",
    "given.mul_(2)",
    "given[0].zero_()",
    "given.unsqueeze_(0).squeeze_(0)",
    "with torch.no_grad():\n    weight.mul_(0.5)",
    "torch._dynamo.graph_break()",
]
LAST_STATEMENTS = [
    "",
    "",
    "",
    "",
    "given.t_()",
    "torch.set_grad_enabled(False)",
    "torch.set_grad_enabled(True)",
]
OUTPUTS = [
    "y.sum()",
    "y * 2",
    "y.detach() + 1",
    "y.t()",
    "y[0], y[1]",
    "y, y.view(-1)",
    "*y.unbind(1)",
    "x[1:]",
    "x.view(-1).detach()",
    "given",
    "given.t()",
    "weight.t()",
    "state[:2]",
    "y.argmax()",
    "y.shape[0] * 2",
    "None",
]
SURROUNDINGS = [
    *("plain", "plain", "no_grad", "inference_mode", "autocast", "saved_hooks", "anomaly"),
    *("checkpoint", "reentrant_checkpoint", "dispatch_mode", "function_mode", "device", "profiler"),
]
BACKWARDS = [
    *("sum", "sum", "strided", "first_only", "twice", "twice_unretained", "double", "none"),
    *("after_a_write", "deterministic", "in_a_thread", "failing"),
]


class Scene(NamedTuple):
    """How the program is called, several times over."""

    surroundings: str
    backward: str
    requires_grad: bool
    shares_storage: bool = False
    """Whether `given` is a view of the same tensor as `x`."""


class Program(NamedTuple):
    source: str
    dynamic: bool
    scenes: list[Scene]


def generate(seed: int, scenes: int) -> Program:
    generator = random.Random(seed)
    lines = ["y = x + 1", *generator.choices(STATEMENTS, k=generator.randint(2, 5))]
    outputs = ", ".join(generator.sample(OUTPUTS, generator.randint(1, 3)))
    lines += [f"outputs = [y.mean(), {outputs}]", generator.choice(LAST_STATEMENTS), "return outputs"]
    source = "def target(x, given, weight, state):\n" + textwrap.indent("\n".join(lines), "    ")

    def scene() -> Scene:
        chances = generator.random() < 0.7, generator.random() < 0.1
        return Scene(generator.choice(SURROUNDINGS), generator.choice(BACKWARDS), *chances)

    return Program(source, generator.random() < 0.3, [scene() for _ in range(scenes)])
