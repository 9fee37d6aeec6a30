"""Random generators, whose state Dynamo copies while tracing and then replays on every call.

A guard on that state would fail on every call. Instead, numbers are drawn from the real generator
just before the graph runs, and what cannot be drawn that way breaks the graph.
"""

import copy
import functools
import random
import threading
from typing import Any

from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.decorators import disable
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.user_defined import call_random_fn

from ..framework import PASS, Patches, assumed, manifest, tracer, traces_strictly

_READS_STATE = ("getstate", "shuffle", "sample")

_this_call = threading.local()


class _Draw:
    """One draw, from whichever generator is at `source` when the compiled code runs."""

    def __init__(self, source: Any, method: str, example: random.Random) -> None:
        self.source = source
        self.method = method
        self.example: random.Random | None = example

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generator = self.example or _this_call.generators.pop()
        return getattr(generator, self.method)(*args, **kwargs)


def _draw_afresh(method: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a generator that the compiled code makes without a seed."""
    return getattr(random.Random(), method)(*args, **kwargs)


def _hand_over(*generators: random.Random) -> None:
    _this_call.generators = list(reversed(generators))


def install(patches: Patches) -> None:
    patches.instead(manifest.RANDOM_METHOD, _draw_live)
    patches.after(manifest.RANDOM_MADE, _constructed)
    patches.before(manifest.RANDOM_DRAWS, _load_generators)


def _draw_live(original: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    seeded, unseeded = assumed().scratch.seeded_generators, assumed().scratch.unseeded_generators
    is_draw = name in RandomVariable._supported_fn_names
    if not traces_strictly(tx):
        return PASS
    if name == "seed" and is_unseeded(args, kwargs):
        _break_graph("seed() without a seed")
    if name in ("seed", "setstate"):
        seeded.add(variable.source)
        unseeded.pop(id(variable.random), None)
    elif id(variable.random) in unseeded and is_draw:
        _refuse_to_hoist(tx, variable, name)
        return call_random_fn(tx, functools.partial(_draw_afresh, name), args, kwargs)
    elif id(variable.random) in unseeded and name in _READS_STATE:
        # A graph break would not help: Dynamo rebuilds the generator there with the state that it traced.
        assumed().unseen.add(
            f"it calls {name}() on an unseeded generator, whose state Dynamo has compiled in"
        )
    elif variable.source is not None and variable.source not in seeded:
        if name in _READS_STATE:
            _break_graph(f"{name}() on a generator from outside the compiled code")
        if is_draw:
            _refuse_to_hoist(tx, variable, name)
            draw = _Draw(variable.source, name, copy.copy(variable.random))
            result = call_random_fn(tx, draw, args, kwargs)
            draw.example = None
            return result
    return PASS


def _refuse_to_hoist(tx: Any, generator: Any, method: str) -> None:
    """Break the graph inside `checkpoint` or `cond`, whose body may run twice or never. We draw just once."""
    if not tx.output.is_root_tracer():
        tx.output.side_effects.check_allowed_side_effect(generator)  # stock's own refusal, where it has one
        _break_graph(f"{method}() inside a higher-order operator")


def is_unseeded(args: Any, kwargs: Any) -> bool:
    given = [*args, *kwargs.values()]
    return not given or (given[0].is_python_constant() and given[0].as_python_constant() is None)


def _constructed(made: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if is_unseeded(args, kwargs):
        assumed().scratch.unseeded_generators[id(made.random)] = made.random


def _break_graph(what: str) -> None:
    unimplemented(
        gb_type="Tripguard: random state read while tracing",
        context=what,
        explanation=f"The outcome of {what} would be fixed at compile time, and repeated on every call.",
        hints=["Move the call out of the compiled code, or pass the compiled function to tripguard.relax()."],
    )


def _load_generators(calls: list[tuple[Any, Any, Any]]) -> None:
    """Emit code that fetches the generators. Dynamo is about to emit the code that draws."""
    sources = [draw.source for draw, _, _ in calls if isinstance(draw, _Draw)]
    if not sources:
        return
    output = tracer().output
    code = PyCodegen(output.root_tx)
    name = output.install_global("__hand_over_generators", disable(_hand_over))
    code.extend_output(code.load_function_name(name, True))
    for source in sources:
        code(source)
    code.call_function(len(sources), False)
    code.append_output(create_instruction("POP_TOP"))
    output.add_output_instructions(code.get_instructions())
