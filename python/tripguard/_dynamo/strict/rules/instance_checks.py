"""Answers of `isinstance` and `issubclass` that hang on more than an object's class."""

import abc
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tripguard._dynamo.assumptions import Question
from tripguard._engine import guards
from tripguard._objects.lookups import is_importable, is_mutable

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from . import protocols
from .classes import lasting_classes, rely_on

_NOMINAL = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


def install(patches: Patches) -> None:
    # Not `call_isinstance`: Dynamo caches that method, beyond the reach of a patch.
    patches.after(manifest.BUILTIN_CALL, _called)


def _called(result: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if (builtin.fn is not isinstance and builtin.fn is not issubclass) or len(args) != 2:
        return
    subject, wanted = args
    try:
        cls = subject.python_type() if builtin.fn is isinstance else subject.as_python_constant()
        targets = list(_flattened(wanted.as_python_constant()))
    except NotImplementedError:
        return
    if not isinstance(cls, type):
        return
    rely_on(cls, existing=subject.source is not None)
    for target in targets:
        meta = type(target)
        if meta is type or (issubclass(target, torch.Tensor) and target is not torch.nn.Buffer):
            continue
        rely_on(target, existing=False)
        rely_on(meta, "__instancecheck__", "__subclasscheck__", existing=False)
        assumed().scratch.checked_classes.update({id(cls): cls, id(target): target})
        _ask_again_on_loading(cls, target)
        if builtin.fn is isinstance and meta.__instancecheck__ not in _NOMINAL and subject.source is not None:
            assumed().instance_checks.add((subject.source, id(target)))
        elif meta.__subclasscheck__ is not type.__subclasscheck__:
            assumed().subclass_checks.add((id(cls), id(target)))


def _ask_again_on_loading(cls: type, target: type) -> None:
    questions = assumed().questions
    if isinstance(target, abc.ABCMeta) and is_mutable(cls):
        words = f"issubclass({cls.__name__}, {target.__name__})"
        questions[id(cls), id(target)] = Question(words, _is_subclass, (cls, target))
    if protocols.is_protocol(target):
        questions[id(target)] = Question(f"the protocol {target.__name__}", protocols.members_of, (target,))


def _is_subclass(cls: type, target: Any) -> bool:
    """`issubclass` for an abstract class, even a protocol with data members, which would refuse that."""
    return abc.ABCMeta.__subclasscheck__(target, cls)


def _flattened(wanted: Any) -> Iterator[type]:
    if isinstance(wanted, types.UnionType) or typing.get_origin(wanted) is typing.Union:
        wanted = typing.get_args(wanted)
    if isinstance(wanted, tuple):
        for item in wanted:
            yield from _flattened(item)
    elif isinstance(cls := typing.get_origin(wanted) or wanted, type):
        yield cls


def make_guards(trace: Trace) -> Iterator[Any]:
    checked, lasting = trace.assumed.scratch.checked_classes, lasting_classes(trace)
    for (source, address), stack in trace.assumed.instance_checks.items():
        if address in lasting and (value := trace.value(source)) is not UNREACHABLE:
            target = checked[address]
            if (answer := _answer(isinstance, value, target)) is not None:
                label = Label("INSTANCE_CHECK", target.__name__, target)
                yield strict_guard(label, source, stack, _require_instance_answer, target, answer)
    for (subject, address), stack in trace.assumed.subclass_checks.items():
        cls, target = checked[subject], checked[address]
        if address not in lasting or (is_mutable(cls) and subject not in lasting):
            continue
        answer = _answer(issubclass, cls, target)
        if answer is not None and not _is_settled(cls, target, answer):
            label = Label("INSTANCE_CHECK", target.__name__, target)
            yield strict_guard(label, None, stack, _require_subclass_answer, cls, target, answer)


def _is_settled(cls: type, target: type, answer: bool) -> bool:
    if type(target).__subclasscheck__ is not abc.ABCMeta.__subclasscheck__:
        return False
    # `register` cannot be undone, and nobody files `int` under `Mapping`.
    standard = target.__module__ in ("collections.abc", "numbers") and is_importable(target)
    return answer or (standard and not is_mutable(cls))


def _answer(check: Any, value: object, target: type | None) -> bool | None:
    try:
        return bool(check(value, target))
    except Exception:
        return None


def _test(check: Any, target: type, answer: bool) -> Callable[[object], bool]:
    reference = weakref.ref(target)
    return lambda value: bool(check(value, reference())) is answer


def _until_registration(test: Callable[[object], bool]) -> Any:
    """A guard that reruns `test` only after an `ABCMeta.register`. Python caches its answers just as long."""
    return guards.Versioned(abc.get_cache_token, test)


def _require_instance_answer(cursor: GuardCursor, target: type, answer: bool) -> None:
    seen = vars(cursor.builder).setdefault("_tripguard_protocols", set())
    test = _test(isinstance, target, answer)
    condition = f"isinstance({cursor.text}, {target.__name__}) == {answer}"
    if not protocols.is_protocol(target) or not protocols.require_same_answer(cursor, target, answer, test):
        cursor.require(test, condition)
    elif not answer and (key := (id(type(cursor.value)), id(target))) not in seen:
        seen.add(key)  # one instance answers for its class
        cursor.require(_until_registration(test), condition)


def _require_subclass_answer(root: GuardCursor, cls: type, target: type, answer: bool) -> None:
    test = _test(issubclass, target, answer)
    is_cached = type(target).__subclasscheck__ is abc.ABCMeta.__subclasscheck__
    condition = f"issubclass({cls.__name__}, {target.__name__}) == {answer}"
    root.held(cls, cls.__name__).require(_until_registration(test) if is_cached else test, condition)
