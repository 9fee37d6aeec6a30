"""Writes a function that Dynamo does not trace, with dead branches and state of its own."""

import random
import textwrap
from typing import NamedTuple

PRELUDE = """
import dataclasses, functools, logging, numpy

class Knobs:
    shared = 2
    def __init__(self):
        self.inner, self._half, self.name, self.lazy = types.SimpleNamespace(gain=2), 1, "knobs", None
    @property
    def doubled(self): return 2 * self._half
    def error(self, gain): return gain

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 2

class Aliased:
    def __getattr__(self, name): return ALIASES[name]

@functools.cache
def cached_settings(): return types.SimpleNamespace(gain=2)
def defaulted(*, gain=2): return gain
def make_counter(calls=0, gain=2):
    def counted():
        nonlocal calls
        calls += 1
        return gain
    return counted
def made_on_first_use():
    if knobs.lazy is None:
        knobs.lazy = types.SimpleNamespace(gain=2)
    return knobs.lazy

LEVEL, VOLUME, CALLS, NEVER, LOG, SEEN, MEMO = 2, 2, 0, False, [], set(), {}
knobs, slotted, aliased, counted, logger = Knobs(), Slotted(), Aliased(), make_counter(), logging.getLogger()
TABLE, PARTS = {it: Slotted() for it in range(100)}, [Slotted(), Slotted()]
ROW, WEIGHTS, ARRAY, NAMES = [1] * 500, [1, 1, 1], numpy.ones(50), {str(it) for it in range(500)}
MIXED, ALIASES, SPARSE = {"gain": 2, "calls": 0}, {"gain": 2}, {}
bound = functools.partial(defaulted, gain=2)

@contextlib.contextmanager
def assigned(target, value):
    old = eval(target)
    exec(f"{target} = {value}", globals())
    yield
    exec(f"{target} = {old}", globals())

@contextlib.contextmanager
def with_member(members, member):
    added = {member} - members
    members |= added
    yield
    members -= added
"""

# Each gives a number, and has the place where a program can set that. No two share a place.
_ASSIGNABLE = {
    "LEVEL": "LEVEL",
    "knobs.error(VOLUME)": "VOLUME",
    "knobs.inner.gain": "knobs.inner.gain",
    "knobs.shared": "Knobs.shared",
    "knobs.doubled": "knobs._half",
    "getattr(slotted, 'gain')": "slotted.gain",
    "aliased.gain": "ALIASES['gain']",
    "TABLE[70].gain": "TABLE[70].gain",
    "sum(it.gain for it in PARTS)": "PARTS[1].gain",
    "ROW[-1]": "ROW[499]",
    "max(WEIGHTS)": "WEIGHTS[1]",
    "float(ARRAY[7])": "ARRAY[7]",
    "MIXED['gain']": "MIXED['gain']",
    "cached_settings().gain": "cached_settings().gain",
    "made_on_first_use().gain": "made_on_first_use().gain",
    "counted()": "counted.__closure__[1].cell_contents",
    "defaulted()": "defaulted.__kwdefaults__['gain']",
    "bound()": "bound.keywords['gain']",
}
# Each gives a number, and has a change to it and a harmless statement.
_OTHERS = {
    "(3 if 'on' in NAMES else 1)": ("with_member(NAMES, 'on')", "NAMES.add('nameN')"),
    "SPARSE.get('gain', 1)": ("with_item(SPARSE, 'gain', N)", "SPARSE['noteN'] = N"),
    "getattr(knobs, 'bias', 1)": ("mock.patch.object(knobs, 'bias', N, create=True)", "knobs.noteN = N"),
    "int(os.environ.get('TRIPGUARD_GAIN', 1))": (
        "mock.patch.dict(os.environ, TRIPGUARD_GAIN='N')",
        "os.environ['TRIPGUARD_NOTE'] = 'N'",
    ),
}
_NEIGHBOURS = ["TABLE[N].gain = N", "ROW[N] = N", "ARRAY[20 + N] = N", "knobs.name = 'knobsN'", "LOG.clear()"]
_OWN_STATE = [
    "CALLS += 1",
    "MIXED['calls'] += 1",
    "MIXED.update(rank=x.ndim)",
    "LOG.append(x.ndim)",
    "SEEN.add(x.dtype)",
    "knobs.last_rank = x.ndim",
    "x = x * MEMO.setdefault('one', 1)",
    "logger.debug('%s has been called', knobs.name)",
]
_LIVE = [
    "x = x * {} / 3",
    "gain = {}\nx = x + gain / 7",
    "if x.ndim < 9:\n    x = x - {} / 5",
    "try:\n    x = x * {} / 3\nexcept KeyError:\n    x = -x",
    "x = (lambda it: it + {} / 7)(x)",
    "for gain in [{}]:\n    x = x * gain / 3",
]
_DEAD = [
    "if x.ndim > 9:\n    x = x * {}",
    "x = x * {} if NEVER else x",
    "for _ in ():\n    x = x * {}",
    "try:\n    x = x + 0\nexcept KeyError:\n    x = x * {}",
    "unused = lambda: {}",
]


class UntracedCode(NamedTuple):
    source: str
    """It defines `hidden`. A lone `N` in the other two is a random number."""
    changes: list[str]
    harmless: list[str]


def write(generator: random.Random) -> UntracedCode:
    statements = generator.sample(_OWN_STATE, generator.randint(0, 3))
    changes, harmless = [], list(_NEIGHBOURS)
    for index, read in enumerate(generator.sample([*_ASSIGNABLE, *_OTHERS], generator.randint(3, 7))):
        is_live = index == 0 or generator.random() < 0.6
        statements.append(generator.choice(_LIVE if is_live else _DEAD).format(read))
        if read in _OTHERS:
            changes += [_OTHERS[read][0]] * is_live
            harmless += [_OTHERS[read][1]] * 2
        elif is_live:
            changes.append(f"assigned({_ASSIGNABLE[read]!r}, N + 2)")
        else:
            harmless += [f"{_ASSIGNABLE[read]} = N"] * 2
    generator.shuffle(statements)
    body = textwrap.indent("\n".join(["global CALLS", *statements, "return x"]), "    ")
    return UntracedCode(f"@torch.compiler.allow_in_graph\ndef hidden(x):\n{body}\n", changes, harmless)
