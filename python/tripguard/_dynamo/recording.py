"""Listens to Dynamo's guard builder, and builds the engine's tree beside the stock one."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._dynamo import guards as stock
from torch._dynamo import guards as dynamo_guards
from torch._guards import Guard

from tripguard._dynamo import accessors, leaves, relations, support
from tripguard._dynamo.draft import Draft, Note
from tripguard._dynamo.patches import Patches

Method = Callable[..., Any]

_TAKES_A_STACK = support.guards_take_a_stack()


@dataclasses.dataclass
class Recording:
    """One construction of a CheckFunctionManager. A guard filter makes it build more than one tree."""

    is_strict: Callable[[Guard], bool]
    draft: Draft | None = None


class _Current(threading.local):
    recording: Recording | None = None


_current = _Current()


@contextlib.contextmanager
def record(is_strict: Callable[[Guard], bool]) -> Iterator[Recording]:
    outer, _current.recording = _current.recording, Recording(is_strict)
    try:
        yield _current.recording
    finally:
        _current.recording = outer


def _draft() -> Draft | None:
    """The draft to write to: none outside a recording, or once the draft has been given up."""
    recording = _current.recording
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
                    draft.problem = (
                        f"unknown guard kind or arguments: {name} ({type(error).__name__}: {error})"
                    )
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
    length = 2 if _TAKES_A_STACK else 1
    start = len(arguments) - length if start is None else start
    note = draft.note(arguments[start], arguments[start + 1] if _TAKES_A_STACK else None)
    return note, (*arguments[:start], *arguments[start + length :])


def _on_leaf(name: str) -> Callable[..., None]:
    lower: Method = leaves.LEAVES.get(name, _unknown)

    def listener(draft: Draft, _: None, manager: Any, *arguments: Any) -> None:
        note, values = _split_note(draft, arguments, 4 if name == "add_tensor_match_guard" else None)
        if not draft.stock_dropped(manager, name):
            lower(leaves.Leaf(draft, draft.place(manager), note), *values)

    return listener


def _on_relation(name: str) -> Callable[..., None]:
    lower: Method = relations.RELATIONS.get(name, _unknown)

    def listener(draft: Draft, _: None, *arguments: Any) -> None:
        note, values = _split_note(draft, arguments, None)
        lower(draft, note, *values)

    return listener


def _start_draft(original: Method) -> Method:
    @functools.wraps(original)
    def initialise(builder: Any, *arguments: Any, **keywords: Any) -> None:
        original(builder, *arguments, **keywords)
        if recording := _current.recording:
            recording.draft = Draft(builder)

    return initialise


def _track_guard(original: Method) -> Method:
    @functools.wraps(original)
    def create(guard: Guard, builder: Any) -> Any:
        recording, draft = _current.recording, _draft()
        if recording is None or draft is None or draft.guard is not None:
            return original(guard, builder)
        draft.guard, draft.strict = guard, recording.is_strict(guard)
        try:
            return original(guard, builder)
        finally:
            draft.guard, draft.strict = None, False

    return create


def _track_source_text(original: Method) -> Method:
    @functools.wraps(original)
    def add(
        builder: Any, code_parts: list[str], verbose: list[str], closure_vars: Any = None, **rest: Any
    ) -> None:
        if draft := _draft():
            draft.source_text = code_parts, closure_vars or dynamo_guards._get_closure_vars()
        try:
            original(builder, code_parts, verbose, closure_vars, **rest)
        finally:
            if draft:
                draft.source_text = None

    return add


def install(patches: Patches) -> None:
    for owner in (stock.GuardManager, stock.RootGuardManager, stock.DictGuardManager):
        for name in list(vars(owner)):
            if name == "add_epilogue_lambda_guard":
                patches.wrap(owner, name, _listen(name, _on_relation(name)))
            elif name.startswith("add_"):
                patches.wrap(owner, name, _listen(name, _on_leaf(name)))
            elif name.endswith("_manager") and name != "clone_manager":
                patches.wrap(owner, name, _listen(name, _on_accessor(name)))
    for name in vars(stock).keys() & vars(dynamo_guards).keys():
        if name.startswith("install_"):
            patches.wrap(dynamo_guards, name, _listen(name, _on_relation(name)))
    patches.wrap(dynamo_guards.GuardBuilder, "__init__", _start_draft)
    patches.wrap(dynamo_guards.GuardBuilder, "add_python_lambda_leaf_guard_to_root", _track_source_text)
    patches.wrap(Guard, "create", _track_guard)
