"""Listens to Dynamo's guard builder, and builds the engine's tree beside the stock one."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._dynamo import guards as dynamo_guards
from torch._guards import Guard

from tripguard._dynamo.hooks import builder, manifest, survey
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches, first_line, name_of
from tripguard._dynamo.lowering import accessors, leaves, relations
from tripguard._dynamo.lowering.draft import Draft

Method = Callable[..., Any]
Listener = Callable[[Draft, Any, tuple[Any, ...]], None]
"""It hears the result of a call to one of stock's methods, and the arguments in order."""


@dataclasses.dataclass
class Recording:
    """One construction of a CheckFunctionManager. A guard filter makes it build more than one tree."""

    is_strict: Callable[[Guard], bool]
    draft: Draft | None = None


_current = contextvars.ContextVar[Recording | None]("recording", default=None)


@contextlib.contextmanager
def record(is_strict: Callable[[Guard], bool]) -> Iterator[Recording]:
    token = _current.set(recording := Recording(is_strict))
    try:
        yield recording
    finally:
        _current.reset(token)


def _listening(original: Method, *, name: str, parameters: Sequence[str], listener: Listener) -> Method:
    def listening(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if (recording := _current.get()) and (draft := recording.draft) and draft.problem is None:
            try:
                if keywords:
                    arguments += tuple(map(keywords.__getitem__, parameters[len(arguments) :]))
                listener(draft, result, arguments)
            except Exception as error:  # an argument list that we do not know, most likely
                draft.problem = f"unknown guard kind or arguments: {name} ({first_line(error)})"
        return result

    return listening


def _unknown(*_: object, **__: object) -> Any:
    raise NotImplementedError("it is new to Tripguard")


def _on_accessor(name: str) -> Listener:
    lower = accessors.ACCESSORS.get(name, _unknown)

    def listener(draft: Draft, child: Any, arguments: tuple[Any, ...]) -> None:
        if child not in draft.places:  # stock merges children, and then the first accessor counts
            accessors.adopt(draft, child, lower, draft.places[arguments[0]], arguments[1:])

    return listener


def _on_guard(name: str) -> Listener:
    lower: Method = leaves.LEAVES.get(name) or relations.RELATIONS.get(name, _unknown)
    # A guard's text and stack are its last arguments, except for a tensor's.
    has_stack, is_leaf = survey.guards_take_a_stack(), name in leaves.LEAVES
    position = 5 if name == "add_tensor_match_guard" else None

    def listener(draft: Draft, _: None, arguments: tuple[Any, ...]) -> None:
        start = position or len(arguments) - 1 - has_stack
        note = draft.note(arguments[start], arguments[start + 1] if has_stack else None)
        first, *values = arguments[:start] + arguments[start + 1 + has_stack :]
        if not is_leaf:
            lower(draft, note, first, *values)
        elif not draft.stock_dropped(first, name):
            lower(leaves.Leaf(draft, first, draft.places[first], note), *values)

    return listener


def _start_draft(is_on: Callable[[str], bool], _: None, builder: Any, *__: Any, **___: Any) -> None:
    if recording := _current.get():
        recording.draft = Draft(builder, is_on)


def _track_guard(original: Method) -> Method:
    def create(guard: Guard, builder: Any) -> Any:
        if not (recording := _current.get()) or not (draft := recording.draft) or draft.guard is not None:
            return original(guard, builder)
        draft.guard, draft.strict = guard, recording.is_strict(guard)
        try:
            return original(guard, builder)
        finally:
            draft.guard, draft.strict = None, False

    return create


def _track_source_text(original: Any, builder: Any, code_parts: list[str], *rest: Any, **named: Any) -> None:
    if draft := (recording := _current.get()) and recording.draft:
        closure_vars = named.get("closure_vars") or next(iter(rest[1:]), None)
        draft.source_text = code_parts, closure_vars or dynamo_guards._get_closure_vars()
    try:
        original(builder, code_parts, *rest, **named)
    finally:
        if draft:
            draft.source_text = None


def install(patches: Patches, attachment: Attachment) -> None:
    # A method that differs is listened to as well, so that an entry which uses it can be left to PyTorch.
    methods = Patches("guard_kinds")
    patches.on_undo(methods.undo)
    for hook in (*builder.BUILDER_METHODS, *builder.unlisted_methods(survey.release())):
        if (name := name_of(hook)) and hasattr(hook.owner(), name):
            is_known = hook in builder.BUILDER_METHODS and hook not in attachment.survey.problems
            listener = (
                (_on_accessor if name.endswith("_manager") else _on_guard)(name) if is_known else _unknown
            )
            parameters = getattr(hook.form(survey.release()), "expected", ())
            methods.wrap(
                hook, functools.partial(_listening, name=name, parameters=parameters, listener=listener)
            )
    patches.after(manifest.BUILDER_MADE, functools.partial(_start_draft, attachment.is_on))
    patches.around(manifest.GUARD_FROM_TEXT, _track_source_text)
    patches.wrap(manifest.GUARD_CREATED, _track_guard)
