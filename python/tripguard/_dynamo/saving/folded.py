"""Calls that Dynamo answers while it traces, with no guard, because a process keeps giving one answer.

The next process may give another, so loading makes each call again.
"""

import enum
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from tripguard._dynamo.assumptions import Question, assumed
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import descriptions, opaque
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.reading import Reader
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._objects.fingerprints import digest


def _called(variable: Any, _tx: Any, args: Any, kwargs: Any) -> None:
    function, values = variable.value, [*args, *kwargs.values()]
    is_an_enum = isinstance(function, enum.EnumType)  # its `_missing_` may do anything
    is_folded = is_an_enum or any(
        function is it for it in (importlib.util.find_spec, importlib.metadata.version)
    )
    if is_folded and all(it.is_python_constant() for it in values):
        constants = tuple(it.as_python_constant() for it in values)
        question = Question(f"{function.__name__}(...)", function, constants)
        assumed().questions[id(function), repr(constants)] = question


def limits(wrapped: Container[int]) -> Iterator[Question]:
    """For the limits of the interpreter's that the trace has met, among the objects at these addresses."""
    if id(sys.set_int_max_str_digits) in wrapped:
        raise NotSaveable("Dynamo calls sys.set_int_max_str_digits while it traces, and loading would not")
    getters = (sys.getrecursionlimit, sys.get_int_max_str_digits)
    return (Question(f"sys.{it.__name__}()", it, ()) for it in getters if id(it) in wrapped)


def _answer(function: Callable[..., object], arguments: tuple[Any, ...]) -> str:
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error).__name__
    is_a_spec = isinstance(result, importlib.machinery.ModuleSpec)  # an import goes on filling it in
    return str(vars(result)["origin"]) if is_a_spec else descriptions.contents(result)


def _same_answer(reader: Reader, question: Question, expected: str) -> None:
    if digest(reader.salt, _answer(question.function, question.arguments)) != expected:
        raise Rejected(f"{question.words} has changed")


def checks(asked: Iterable[Question], writer: Writer) -> Iterator[Call]:
    for question in asked:
        _, function, arguments = question
        # Skip a question about a class that cannot be found: the traced code, which is guarded, made it.
        if all(writer.locations.find(it) for it in (function, *arguments) if isinstance(it, type)):
            writer.texts.require_known(tuple(it for it in arguments if not opaque.is_opaque(it)))
            if (written := opaque.as_written(arguments, writer)) is not None:
                expected = digest(writer.salt, _answer(function, arguments))
                yield Call(_same_answer, READER, question._replace(arguments=written), expected)


def install(patches: Patches) -> None:
    patches.before([manifest.SKIPPED_FUNCTION_CALL, manifest.CLASS_CALL], _called)
    opaque.install(patches)
