"""Calls that Dynamo answers while it traces, with no guard, because a process keeps giving one answer.

The next process may give another, so loading makes each call again.
"""

import abc
import enum
import importlib.machinery
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import descriptions
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.writing import Call, Writer
from tripguard._dynamo.strict.framework import notes
from tripguard._dynamo.strict.rules import protocols
from tripguard._engine.digests import digest
from tripguard._engine.objects import is_mutable

Question = tuple[str, Callable[..., object], tuple[Any, ...]]
"""Its words for the user, a function and the arguments."""


def _called(variable: Any, _tx: Any, args: Any, kwargs: Any) -> None:
    function, values = variable.value, [*args, *kwargs.values()]
    is_an_enum = isinstance(function, enum.EnumType)  # its `_missing_` may do anything
    is_folded = is_an_enum or any(
        function is it for it in (importlib.util.find_spec, importlib.metadata.version)
    )
    if is_folded and all(it.is_python_constant() for it in values):
        constants = tuple(it.as_python_constant() for it in values)
        notes.topic("folded calls")[id(function), repr(constants)] = function, constants


def _is_subclass(cls: type, target: Any) -> bool:
    """A protocol with data members would refuse `issubclass`."""
    return abc.ABCMeta.__subclasscheck__(target, cls)


def _hash_of_a_string() -> int:
    return hash("tripguard")


def questions(noted: notes.Notes) -> Iterator[Question]:
    for function, constants in noted["folded calls"].values():
        yield f"{function.__name__}(...)", function, constants
    classes = noted["checked classes"]
    for cls, target in (map(classes.__getitem__, pair) for pair in noted["checked pairs"]):
        if isinstance(target, abc.ABCMeta) and is_mutable(cls):
            yield f"issubclass({cls.__name__}, {target.__name__})", _is_subclass, (cls, target)
        if protocols.is_protocol(target):
            yield f"the protocol {target.__name__}", protocols.members_of, (target,)
    if noted["walked literals"]:
        yield "the order of a set", _hash_of_a_string, ()


def _answer(function: Callable[..., object], arguments: tuple[Any, ...]) -> str:
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error).__name__
    is_a_spec = isinstance(result, importlib.machinery.ModuleSpec)  # an import goes on filling it in
    return digest(descriptions.contents(vars(result)["origin"] if is_a_spec else result))


def _same_answer(words: str, function: Any, arguments: tuple[Any, ...], expected: str) -> None:
    if _answer(function, arguments) != expected:
        raise Rejected(f"{words} has changed")


def checks(asked: list[Question], writer: Writer) -> Iterator[Call]:
    for words, function, arguments in asked:
        if function is _hash_of_a_string and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            raise NotSaveable("it walks a set of strings, whose order differs in each process; sort the set")
        # A class that no way leads to was made by the traced code, which is guarded.
        if all(writer.locations.find(it) for it in (function, *arguments) if isinstance(it, type)):
            yield Call(_same_answer, words, function, arguments, _answer(function, arguments))


def install(patches: Patches) -> None:
    patches.before([manifest.SKIPPED_FUNCTION_CALL, manifest.CLASS_CALL], _called)
