"""Listens to Dynamo's guard builder, and builds the engine's tree beside the stock one."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import guards as dynamo_guards
from torch._guards import Guard

from tripguard._dynamo.hooks import builder, manifest, survey
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches, first_line, name_of
from tripguard._dynamo.lowering import accessors, leaves, relations
from tripguard._dynamo.lowering.draft import Draft, Note

Method = Callable[..., Any]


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


def _draft() -> Draft | None:
    """The draft to write to: none outside a recording, or once the draft has been given up."""
    recording = _current.get()
    draft = recording and recording.draft
    return draft if draft and draft.problem is None else None


def _listen(name: str, listener: Callable[..., object]) -> Callable[[Method], Method]:
    """Wrap a function so that `listener(draft, result, *arguments)` hears of each call."""

    def wrap(original: Method) -> Method:
        def listening(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            if draft := _draft():
                try:
                    listener(draft, result, *arguments, **keywords)
                except Exception as error:  # an argument list that we do not know, most likely
                    draft.problem = f"unknown guard kind or arguments: {name} ({first_line(error)})"
            return result

        return listening

    return wrap


def _unknown(*_: object, **__: object) -> Any:
    raise NotImplementedError("it is new to Tripguard")


def _on_accessor(name: str) -> Callable[..., None]:
    lower = accessors.ACCESSORS.get(name, _unknown)

    def listener(draft: Draft, child: Any, manager: Any, *arguments: Any, **keywords: Any) -> None:
        # Stock merges children, and then the first accessor is the one that counts.
        if not draft.knows(child):
            accessors.adopt(draft, child, lower, draft.place(manager), *arguments, **keywords)

    return listener


def _split_note(draft: Draft, arguments: tuple[Any, ...], start: int | None) -> tuple[Note, tuple[Any, ...]]:
    """Take a guard's text and stack out of its arguments. They come last, unless `start` says where."""
    length = 1 + survey.guards_take_a_stack()
    start = len(arguments) - length if start is None else start
    note = draft.note(arguments[start], arguments[start + 1] if length == 2 else None)
    return note, (*arguments[:start], *arguments[start + length :])


def _on_leaf(name: str) -> Callable[..., None]:
    lower: Method = leaves.LEAVES.get(name, _unknown)

    def listener(draft: Draft, _: None, manager: Any, *arguments: Any, **keywords: Any) -> None:
        note, values = _split_note(draft, arguments, 4 if name == "add_tensor_match_guard" else None)
        if not draft.stock_dropped(manager, name):
            lower(leaves.Leaf(draft, manager, draft.place(manager), note), *values, **keywords)

    return listener


def _on_relation(name: str) -> Callable[..., None]:
    lower: Method = relations.RELATIONS.get(name, _unknown)

    def listener(draft: Draft, _: None, *arguments: Any) -> None:
        note, values = _split_note(draft, arguments, None)
        lower(draft, note, *values)

    return listener


def _start_draft(is_on: Callable[[str], bool], _: None, builder: Any, *__: Any, **___: Any) -> None:
    if recording := _current.get():
        recording.draft = Draft(builder, is_on)


def _track_guard(original: Method) -> Method:
    def create(guard: Guard, builder: Any) -> Any:
        recording, draft = _current.get(), _draft()
        if recording is None or draft is None or draft.guard is not None:
            return original(guard, builder)
        draft.guard, draft.strict = guard, recording.is_strict(guard)
        try:
            return original(guard, builder)
        finally:
            draft.guard, draft.strict = None, False

    return create


def _track_source_text(original: Any, builder: Any, code_parts: list[str], *rest: Any, **named: Any) -> None:
    if draft := _draft():
        closure_vars = named.get("closure_vars") or next(iter(rest[1:]), None)
        draft.source_text = code_parts, closure_vars or dynamo_guards._get_closure_vars()
    try:
        original(builder, code_parts, *rest, **named)
    finally:
        if draft:
            draft.source_text = None


def _listener_for(name: str) -> Callable[..., None]:
    if name.endswith("_manager"):
        return _on_accessor(name)
    is_relation = name == "add_epilogue_lambda_guard" or name.startswith("install_")
    return _on_relation(name) if is_relation else _on_leaf(name)


def install(patches: Patches, attachment: Attachment) -> None:
    # A method that differs is listened to as well, so that an entry which uses it can be left to PyTorch.
    methods = Patches("guard_kinds")
    patches.on_undo(methods.undo)
    for hook in (*builder.BUILDER_METHODS, *builder.unlisted_methods(survey.release())):
        if (name := name_of(hook)) and hasattr(hook.owner(), name):
            is_known = hook in builder.BUILDER_METHODS and hook not in attachment.survey.problems
            methods.wrap(hook, _listen(name, _listener_for(name) if is_known else _unknown))
    patches.after(manifest.BUILDER_MADE, functools.partial(_start_draft, attachment.is_on))
    patches.around(manifest.GUARD_FROM_TEXT, _track_source_text)
    patches.wrap(manifest.GUARD_CREATED, _track_guard)
