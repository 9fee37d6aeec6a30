"""Calls under `assume_constant_result`. Loading makes each call that the trace made, and compares the result.

Such a call may draw a random number or count, so a miss makes it only once. If the entry is then rejected,
the next entry gets the same result, and so does the trace. Loading rewinds the random generators after each
entry, so whoever takes a result moves them on as the call did.
"""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tripguard import _core
from tripguard._dynamo.assumptions import assumed
from tripguard._dynamo.recompiles.graph_keys import Unequal, thread_state
from tripguard._dynamo.saving import descriptions
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.untraced.frames import Recorder
from tripguard._objects.fingerprints import digest


class Made(NamedTuple):
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: object
    reads: Recorder | None = None
    draws: tuple[Callable[[], object], ...] = ()
    """Each leaves a generator as the call did."""

    @property
    def key(self) -> object:
        """The same for calls of one function with the same objects and equal constants."""
        parts = getattr(self.function, "__func__", self.function), getattr(self.function, "__self__", None)
        values = (*self.args, *self.kwargs.values())
        return *map(id, parts), *self.kwargs, *(repr(it) if _is_plain(it) else id(it) for it in values)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return _core.is_constant(value)


def _generators() -> list[tuple[Any, Callable[[Any], object]]]:
    """The state of each generator that a compile rewinds, and its setter."""
    modules = [torch, *[torch.cuda] * torch.cuda.is_initialized()]
    of_pytorch = [(it.get_rng_state().tolist(), functools.partial(_set_state, it)) for it in modules]
    return [(random.getstate(), random.setstate), *of_pytorch]


def _set_state(module: Any, state: list[int]) -> None:
    module.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _state() -> object:
    with contextlib.suppress(Unequal):
        return thread_state()
    return object()


class Calls:
    """Takes the results of one reader's, or one trace's, calls from those that the miss has made so far."""

    def __init__(self, earlier: dict[object, list[Made]], *, is_for_a_trace: bool = False) -> None:
        self._earlier = earlier
        self._counts: collections.Counter[object] = collections.Counter()
        self.traced: list[Made] = []
        self._state = _state() if is_for_a_trace else None
        """As the miss has found it. Loading makes its calls in this state."""

    def _take(self, wanted: Made) -> Made | None:
        alike, number = self._earlier.setdefault(wanted.key, []), self._counts[wanted.key]
        self._counts[wanted.key] += 1
        if number >= len(alike):
            return None
        for draw in alike[number].draws:
            draw()
        return alike[number]

    def on_loading(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> object:
        wanted = Made(function, args, kwargs, None, reads := Recorder())
        if made := self._take(wanted):
            return made.result
        reads.start_at(getattr(function, "__func__", function))
        before = [state for state, _ in _generators()]
        # A trace that takes this result must guard what it has read.
        with torch.compiler._compile_session_context(), reads.watching(is_in_a_node=True):
            result = function(*args, **kwargs)
        draws = (functools.partial(put, state) for state, put in _generators() if state not in before)
        self._earlier[wanted.key].append(wanted._replace(result=result, draws=tuple(draws)))
        return result

    def on_tracing(self, original: Any, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if _state() != self._state:
            reason = f"it changes grad mode, autocast or the like before it calls {name}"
            assumed().of_this_process.add(f"{reason}, which is under assume_constant_result")
            return original(tx, function, name, args, kwargs)
        try:
            wanted = Made(
                function, list(map(_value, args)), {key: _value(it) for key, it in kwargs.items()}, None
            )
        except NotImplementedError:
            _decline(name)
            return original(tx, function, name, args, kwargs)
        made = self._take(wanted)
        for fact in made.reads.facts_so_far() if made and made.reads else ():
            assumed().untraced.add(fact._replace(stack=None))
        result = original(tx, (lambda *_, **__: made.result) if made else function, name, args, kwargs)
        try:
            self.traced.append(wanted._replace(result=result.as_python_constant()))
        except NotImplementedError:
            _decline(name)
        return result

    def checks(self, writer: Writer) -> Iterator[Call]:
        for function, args, kwargs, result, *_ in self.traced:
            writer.texts.require_known([it for it in (*args, *kwargs.values()) if _is_plain(it)])
            yield Call(
                _same_result,
                READER,
                function,
                args,
                kwargs,
                digest(writer.salt, descriptions.contents(result)),
            )


def _value(variable: Any) -> object:
    is_an_object = "value" in vars(variable := variable.realize()) and variable.source is not None
    return variable.value if is_an_object else variable.as_python_constant()


def _decline(name: str) -> None:
    assumed().of_this_process.add(f"{name} takes or gives more than constants under assume_constant_result")


def _same_result(reader: Any, function: Any, args: list[Any], kwargs: dict[str, Any], expected: str) -> None:
    try:
        result = descriptions.contents(reader.calls.on_loading(function, args, kwargs))
    except Exception as error:  # if the program is at fault, the trace raises it with the user's own lines
        raise Rejected(f"{function.__name__}() no longer gives a constant") from error
    if digest(reader.salt, result) != expected:
        raise Rejected(f"{function.__name__}() gives another result, which is assumed to be constant")
