"""Source files for `edited_restarts`. Each defines `build()`, which gives a function and a way to call it."""

import importlib.util
import random
import textwrap
from pathlib import Path
from typing import NamedTuple

from . import generator


class Library(NamedTuple):
    module: str
    source: str


_IMPORTS = """
import abc, collections, contextlib, dataclasses, enum, functools, inspect, operator, re, types, typing
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils import _pytree
"""
# What a program settles as it is imported. The last line of each is an expression in `x`.
_PARTS = """
class Act(enum.Enum):
    SOFT, HARD = "silu", "relu"
    def __str__(self): return ALIASES.get(self.value, self.value)
ALIASES = {"relu": "tanh", "gelu": "sigmoid"}
getattr(F, f"{Act.HARD}")(x) + getattr(F, Act.SOFT.value)(x)

class Level(enum.IntFlag):
    LOW = 1
    HIGH = 4
    @property
    def gain(self): return int(self) * 2
x * (Level.LOW | Level.HIGH).gain + (Level.LOW in Level(3))

class Planet(enum.Enum):
    EARTH = (2, 3.5)
    def __init__(self, moons, mass): self.weight = moons * mass
x * Planet.EARTH.weight

@dataclasses.dataclass(frozen=True, order=True)
class Options:
    gain: int = 2
    taps: tuple = dataclasses.field(default_factory=lambda: (1, 3))
    def __post_init__(self): object.__setattr__(self, "twice", self.gain * 2)
first_default = lambda: dataclasses.fields(Options)[0].default
x * Options().twice + dataclasses.replace(Options(5), taps=(7,)).taps[0] + first_default()

class Pair(typing.NamedTuple):
    low: int = 1
    high: int = 4
Point = collections.namedtuple("Point", ["a", "b"], defaults=[6])
x * Pair(low=2).high + Pair()[0] - Point(2).b + Pair._field_defaults["low"]

def with_defaults(function, extra=1):
    signature = inspect.signature(function)
    @functools.wraps(function)
    def inner(*args):
        bound = signature.bind(*args)
        bound.apply_defaults()
        return function(*bound.args) + extra
    return inner
@with_defaults
def stretched(x, by=2): return x * by
stretched(x)

@torch.no_grad()
def frozen(x): return x * x
@torch.set_grad_enabled(True)
def thawed(x): return x * 3
frozen(x) + thawed(x)

@contextlib.contextmanager
def doubled(state, by=2):
    state["gain"] *= by
    yield
    state["gain"] /= by
def within(x):
    state = {"gain": 3}
    with doubled(state): return x * state["gain"]
within(x)

@functools.lru_cache
def width(layers=3): return layers * 2 + 1
shrunk = functools.partial(F.leaky_relu, negative_slope=0.25)
pick = operator.itemgetter(1)
shrunk(x - 1) * width() + pick((2, 5, 7))

@functools.singledispatch
def weigh(value): return 1
@weigh.register
def _(value: int): return value + 2
x * weigh(3)

class Base:
    gain = 2
    def apply(self, x): return x * self.gain
class Shifted(Base):
    def apply(self, x): return super().apply(x) + 1
class Negated(Base):
    gain = 3
    def apply(self, x): return -super().apply(x)
class Both(Shifted, Negated): pass
both = Both()
both.apply(x) + isinstance(both, Negated)

class Gain:
    def __init__(self, value): self.value = value
    def __get__(self, owner, kind): return self.value + 1
class Meta(type):
    depth = 2
    def __len__(cls): return 3
class Described(metaclass=Meta):
    __slots__ = ("bias",)
    gain = Gain(2)
    twice = property(lambda self: self.bias * 2)
    made = classmethod(lambda cls, by=2: cls.depth * by)
    halved = staticmethod(lambda x: x / 2)
described = Described()
described.bias = 0.5
described.halved(x) * described.gain + described.twice + Described.made() + len(Described)

class Cube(torch.autograd.Function):
    power = 3
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**Cube.power
    @staticmethod
    def backward(ctx, gradient): return gradient * ctx.saved_tensors[0] * 3
Cube.apply(x)

@torch.library.custom_op("blind::scale", mutates_args=())
def scale(x: torch.Tensor, by: float = 2.0) -> torch.Tensor: return x * by
scale.register_fake(lambda x, by=2.0: torch.empty_like(x))
SLOPE = 5
scale.register_autograd(lambda ctx, gradient: (gradient * SLOPE + 1, None))
scale(x, 1.5)

TEMPERATURES = {"cold": 0.5, "hot": 4}
@torch.compiler.allow_in_graph
def tempered(x, how="hot"): return x / TEMPERATURES[how] + 1
tempered(x)

LIMITS = [2, 3]
@torch.compiler.assume_constant_result
def limit(power=2): return max(LIMITS) ** power
x.clamp(max=limit() / 10)

PATTERN, TEMPLATE = re.compile("a+b", re.IGNORECASE), "{0}_{1:02}"
x * (2 if PATTERN.match("Aab") else 3) + len(TEMPLATE.format("ab", 3))

Vector = typing.Annotated[typing.Literal[2, 3], 5]
class Shape(abc.ABC): pass
class Circle: pass
Shape.register(Circle)
x * len(typing.get_args(Vector)) + (2 if isinstance(Circle(), Shape) else 3)

class Box:
    def __init__(self, item, gain=2): self.item, self.gain = item, gain
def unpack(box): return [box.item * 2], box.gain
_pytree.register_pytree_node(Box, unpack, lambda items, gain: Box(items[0], gain + 1))
_pytree.tree_map(torch.sin, Box(x)).item * _pytree.tree_map(torch.sin, Box(x)).gain

TABLE, KIND, DTYPE = np.array([1.0, 2.0, 3.0], dtype="float32"), np.float32(1.5), torch.float64
(x.to(DTYPE) * torch.from_numpy(TABLE) * float(KIND) + torch.finfo(DTYPE).bits).float()

class Block(nn.Module):
    shift = 0.5
    def __init__(self, gain=2):
        super().__init__()
        self.inner, self.gain = nn.Sequential(nn.Linear(3, 3, bias=True), nn.LeakyReLU(0.1)), gain
        self.register_buffer("scale", torch.full((3,), 1.5))
        self.inner.register_forward_hook(lambda module, args, output: output + 1)
    def forward(self, x, power=2): return self.inner(x) ** power * self.gain * self.scale + self.shift
block = Block()
block(x)

REGISTRY = {}
def register(name): return lambda function: REGISTRY.setdefault(name, function)
@register("first")
def rising(x): return x + 1
@register("second")
def falling(x): return x * -2
functools.reduce(lambda x, name: REGISTRY[name](x), REGISTRY, x)

class Lazy:
    def __getattr__(self, name): return {"gain": 2, "bias": 3}[name]
    def __hash__(self): return 7
    def __eq__(self, other): return other == 2
    def __format__(self, how): return "relu"
lazy, frozen_table = Lazy(), types.MappingProxyType({"gain": 4})
x * lazy.gain + (lazy == 2) + frozen_table["gain"]

LOUD = True
def chatty(x):
    if LOUD: torch._dynamo.graph_break()
    return x * 2
def looping(x):
    for turn in range(2): x = chatty(x + turn)
    return x
looping(x) / 8
"""
_BUILD = """
def build():
    def run(function):
        x = torch.linspace(-1, 2, 6).reshape(2, 3).requires_grad_()
        y = function(x)
        return y.detach(), y.requires_grad and torch.autograd.grad(y.sum(), x, allow_unused=True)
    return target, run
"""


def generated(seed):
    """Every third is a program of `generator`'s. The others are made of what is settled on import."""
    if seed % 3 == 0:
        source = generator.PRELUDE + generator.generate(seed, 1).source
        return Library("library", f"{source}\ncond = torch.cond\n{_BUILD}")
    parts = [it.rpartition("\n") for it in random.Random(seed).sample(_PARTS.strip().split("\n\n"), 4)]
    body = "".join(f"    x = ({it[2]}).tanh() + x / 2\n" for it in parts)
    definitions = "\n".join(it[0] for it in parts)
    return Library("library", f"{_IMPORTS}{definitions}\ndef target(x):\n{body}    return x\n{_BUILD}")


_SIZES = "hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2"
_TOKENS = "input_ids=torch.tensor([[3, 4, 5, 6]])"
MODELS = {
    "llama": ("Llama", f"{_SIZES}, num_key_value_heads=1, vocab_size=32", _TOKENS),
    "gpt2": (
        "GPT2",
        "n_embd=16, n_layer=1, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0",
        _TOKENS,
    ),
    "bert": ("Bert", f"{_SIZES}, vocab_size=32", _TOKENS),
    "qwen3": ("Qwen3", f"{_SIZES}, num_key_value_heads=1, head_dim=8, vocab_size=32", _TOKENS),
    "vit": ("ViT", f"{_SIZES}, image_size=8, patch_size=4", "pixel_values=torch.ones(1, 3, 8, 8).cumsum(-1)"),
}


def model_file(name):
    """A copy of one of the installed `transformers`' files, to be imported beside the original."""
    prefix, sizes, inputs = MODELS[name]
    package = importlib.util.find_spec(f"transformers.models.{name}")
    build = f"""
        def build():
            model = {prefix}Model({prefix}Config({sizes}, attn_implementation="eager")).eval()
            return model, torch.no_grad()(lambda function: function({inputs}).last_hidden_state)
    """
    source = Path(package.origin).with_name(f"modeling_{name}.py").read_text()
    return Library(f"{package.name}.modeling_copy", source + textwrap.dedent(build))
