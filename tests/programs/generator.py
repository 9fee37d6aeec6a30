"""Writes a program, and a script of calls and changes to play on it."""

import random
import re
import textwrap
from typing import NamedTuple

from . import untraced_code

PRELUDE = """
import collections, contextlib, os, sys, types, typing
from unittest import mock
import torch, torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

class Settings:
    gain = 2
    def apply(self, x): return x * self.gain

class Scaler:
    def __init__(self): self.gain = 3

@typing.runtime_checkable
class Closable(typing.Protocol):
    def close(self): ...

def make_closure(shift=1):
    def shifted(x, scale=1): return x * scale + shift
    return shifted

def named(x, a, b): return x * a - b
def first_of(x, **given): return x * next(iter(given.values()))
def matched(x, table):
    match table:
        case {"a": value}: return x + value
def halving(module, args, output): return output / 2
def halving_layers(module, args, output): return output / 2 if type(module) is nn.Linear else None
def breaking(module, args, output): return output * round(output.sum().item() * 0 + 3)
def failing(module, args, output): raise KeyError("a bug in a hook")

@torch.compiler.allow_in_graph
def softened(x): return (x / tuning.temperature).softmax(-1)
def walked(x): return sum(x * it / (index + 1) for index, it in enumerate(tuning.taps)) / 8
def attended(x): return F.scaled_dot_product_attention(*[x.bfloat16()[None, None] * 3] * 3)[0, 0].float()
def imported(x):
    import kernels_of_a_program
    return x * kernels_of_a_program.GAIN
def module_with(**variables):
    vars(module := types.ModuleType("kernels_of_a_program")).update(variables)
    return module

sys.modules["kernels_of_a_program"] = module_with(GAIN=2)
tuning, SQUARE = types.SimpleNamespace(temperature=1, taps={0, 8}), torch.eye(3)
layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
settings, shifted, WEIGHT = Settings(), make_closure(), torch.full((3,), 2.0)
options, keywords, sizes = {"a": 2, "b": 3}, {"a": 2, "b": 5}, [1, 2]
queue = collections.OrderedDict(a=2, b=3)

@contextlib.contextmanager
def reordered(table):
    def rotate(): table.update({(key := next(iter(table))): table.pop(key)})
    rotate()
    yield
    for _ in range(len(table) - 1): rotate()

@contextlib.contextmanager
def in_cell(cell, value):
    old, cell.cell_contents = cell.cell_contents, value
    yield
    cell.cell_contents = old

@contextlib.contextmanager
def with_defaults(function, defaults):
    old, function.__defaults__ = function.__defaults__, defaults
    yield
    function.__defaults__ = old

@contextlib.contextmanager
def with_item(table, key, value):
    had, old = key in table, table.get(key)
    table[key] = value
    yield
    table.update({key: old}) if had else table.pop(key)
"""
PRELUDE += untraced_code.PRELUDE

# Each is an expression in `x`, with the real changes that bear on it. A lone `N` is a random number.
_HOOKS = [
    f"layers[N % 3].register_forward_hook({it})" for it in ("halving", "halving", "breaking", "failing")
]
_PATCH = "mock.patch.object({}, create=True)".format
EXPRESSIONS = {
    "layers[0](x)": [*_HOOKS, "nn.modules.module.register_module_forward_hook(halving_layers)"],
    "layers[2](layers[1](x).tanh())": [*_HOOKS, _PATCH("layers[1], 'forward', torch.sin")],
    "settings.apply(x)": [
        _PATCH("Settings, 'apply', lambda self, x: x - N"),
        _PATCH("settings, 'gain', N"),
    ],
    "x * Scaler().gain": [_PATCH("Scaler, '__init__', eval('lambda self: setattr(self, \"gain\", N)')")],
    "x * (2 if settings else 3)": [_PATCH("Settings, '__bool__', lambda self: False")],
    "x + isinstance(settings, Closable)": [_PATCH("settings, 'close', print")],
    "shifted(x)": ["in_cell(shifted.__closure__[0], N + 2)", "with_defaults(shifted, (N + 1,))"],
    "x * WEIGHT": ["with_item(globals(), 'WEIGHT', watched(torch.full((3,), N.0)))"],
    "x * options['a']": ["with_item(options, 'a', N)"],
    "x * typing.cast(dict, options).get('c', 1)": ["with_item(options, 'c', N)"],
    "matched(x, options)": ["with_item(options, 'a', N)"],
    "x + collections.ChainMap({}, options)['b']": ["with_item(options, 'b', N)"],
    "named(x, **keywords)": ["with_item(keywords, 'b', N)"],
    "first_of(x, **queue)": ["reordered(queue)"],
    "x * len([*queue])": ["with_item(queue, 'keyN', 1)"],
    "x * sum(sizes)": [],
    "x * len(os.getenv('TRIPGUARD_LABEL', 'x'))": ["mock.patch.dict(os.environ, TRIPGUARD_LABEL='x' * N)"],
    "x + abs(-2)": ["with_item(globals(), 'abs', lambda it: N)"],
    "F.relu(x)": [_PATCH("torch, 'relu', lambda x: x.clamp(0, N / 10)")],
    "F.leaky_relu(x)": ["with_defaults(F.leaky_relu, (N / 20, False))"],
    "softened(x)": [_PATCH("tuning, 'temperature', N + 1")],
    "attended(x)": ["sdpa_kernel(SDPBackend.MATH)"],
    "imported(x)": ["with_item(sys.modules, 'kernels_of_a_program', module_with(GAIN=N))"],
    "walked(x)": [_PATCH("tuning, 'taps', set([8, 0])")],
    "x @ SQUARE.t()": ["with_item(vars(SQUARE), 't', lambda: SQUARE * N)"],
}
HARMLESS = [
    "options['noteN'] = N",
    "keywords.update(a=keywords.pop('a'))",
    "keywords.update(b=keywords.pop('b'))",
    "settings.unreadN = Settings.unread = N",
    "layers[N % 3].register_forward_hook(halving).remove()",
    "layers[N % 3].weight = watched(nn.Parameter(torch.full((3, 3), N / 20)))",
    "layers[N % 3].bias.data.add_(1)",
    "WEIGHT = watched(torch.full((3,), N / 10))",
    "sizes = list(sizes)",
    "tuning.unreadN = SQUARE.unread = N",
    "typing.Sized.register(type('Unrelated', (), {}))",
]
STATEMENTS = [
    *["x = {}"] * 4,
    "x = checkpoint(lambda x: {}, x, use_reentrant=False)",
    "x = torch.vmap(lambda x: {})(x)",
    "x = cond(x.sum() > 0, lambda x: {} + 0, lambda x: x.cos(), (x,))",
    "x = {}\ntorch._dynamo.graph_break()",
    "for _ in range(2):\n    x = ({}).tanh()",
    "with torch.no_grad():\n    x = {}",
]
CALLS = ["plain", "without_grad", "in_a_thread", "under_a_mode"]


class Step(NamedTuple):
    action: str
    """`call`, `change`, `undo` (of the latest change), or `harmless`."""
    text: str = ""
    rows: int = 2


class Program(NamedTuple):
    source: str
    fullgraph: bool
    steps: list[Step]
    overlaps: bool
    """Whether a change can be in force while another, or a new kind of call, makes stock compile."""

    @property
    def is_traced_again(self) -> bool:
        return any(it in self.source for it in ("F.", "softened", "attended", "hidden"))


def generate(seed: int, length: int) -> Program:
    generator = random.Random(seed)
    chosen = generator.sample(list(EXPRESSIONS), generator.randint(2, 4))
    changes, harmless = [change for it in chosen for change in EXPRESSIONS[it]], HARMLESS
    if hidden := untraced_code.write(generator) if generator.random() < 0.5 else None:
        changes = [change for it in chosen[1:] for change in EXPRESSIONS[it]] + hidden.changes * 2
        chosen[0], harmless = "hidden(x)", harmless + hidden.harmless
    if any("ChainMap" in it for it in chosen):  # stock guards the length of each dict in one
        harmless = [it for it in harmless if not it.startswith("options[")]
    body = "\n".join(generator.choice(STATEMENTS).format(it) for it in chosen) + "\nreturn x.tanh()"
    if generator.random() < 0.5:
        source = f"def target(x):\n{textwrap.indent(body, '    ')}"
    else:
        source = f"class Model(nn.Module):\n  def forward(self, x):\n{textwrap.indent(body, '    ')}"
        source += "\ntarget = Model()"
    fullgraph = "graph_break" not in body and generator.random() < 0.3
    overlaps = generator.random() < 0.3
    calls = [Step("call", it) for it in ("plain", generator.choice(CALLS[: 3 if fullgraph else 4]))]
    calls += [Step("call", "plain", 3)] * generator.randrange(2)

    def numbered(texts: list[str]) -> str:
        return re.sub(r"(?<![A-Z])N(?![A-Za-z])", str(generator.randint(1, largest)), generator.choice(texts))

    largest = generator.choice((2, 3, 12))
    steps, depth = [] if overlaps else calls * 2, 0
    while len(steps) < length:
        luck = generator.random()
        if luck < 0.15 and depth < (3 if overlaps else 1):
            steps.append(Step("change", numbered(changes)))
            depth += 1
        elif luck < 0.3 and depth:
            steps.append(Step("undo"))
            depth -= 1
        elif luck < 0.45 and not depth:
            steps.append(Step("harmless", numbered(harmless)))
        else:
            steps.append(generator.choice(calls))
    steps += [*[Step("undo")] * depth, *calls, *[Step("call", "plain", 7)] * 2]
    return Program((hidden.source if hidden else "") + source, fullgraph, steps, overlaps)
