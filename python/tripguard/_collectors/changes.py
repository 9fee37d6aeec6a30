"""Turns each failing guard of an entry into a `Change`: text, a cause, and the line that relied on it."""

import contextlib
import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tripguard._collectors import lines
from tripguard._collectors.functions import Function
from tripguard._dynamo.lowering.draft import Note
from tripguard._engine import guards, relations
from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import UNKNOWN, GuardKind, Mismatch, ObjectAt, StepKind
from tripguard._phrases import failures
from tripguard._phrases.spelling import SourceText
from tripguard._phrases.values import ObjectNames, class_name, clipped, summary
from tripguard._reports.records import Change, Line
from tripguard._reports.wording import counted

_CALLABLES = (types.CodeType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_FUNCTION_PARTS = {".__code__", ".__closure__", ".__defaults__", ".__kwdefaults__"}
_HOOK_TABLE = re.compile(r"\._(?:global_)?(?:forward|backward)(?:_pre)?_hooks")
_GONE = object()
_FLAGS: dict[str, Callable[[], bool]] = {
    "grad_mode": torch.is_grad_enabled,
    "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
}
_TEXT_RULES: dict[str, Any] = {
    r"\bG\['__import_(\w+)'\]": lambda found: found[1].replace("_dot_", "."),
    r"\b[LG]\['(\w+)'\]": r"\1",
    r"\._(?:modules|parameters|buffers)\['(\d+)'\]": r"[\1]",
    r"\._(?:modules|parameters|buffers)\['(\w+)'\]": r".\1",
    r"\.(size|stride)\(\)\[(\d+)\]": r".\1(\2)",
    r"___as_tensor\(([^()]*)\)\.item\(\)": r"\1",
    r"\b__main__\.": "",
}


def condition(text: str = "", *_more: str) -> str:
    """Rewrites Dynamo's text for a guard with the user's names: `L['x'].size()[0]` is `x.size(0)`."""
    text = re.split(r"\s+# ", text, maxsplit=1)[0][:2000]
    for pattern, replacement in _TEXT_RULES.items():
        text = re.sub(pattern, replacement, text)
    return clipped(text.strip(), 200)


def _cause_of(source: SourceText, value: object) -> str:
    if source.parts[-1:] == (".training",):
        return "training"
    if _HOOK_TABLE.search(str(source)):
        return "hook"
    if issubclass(type(value), _CALLABLES) or _FUNCTION_PARTS.intersection(source.parts):
        return "function"
    if type(value) is int and (len(source.parts) > 1 and source.parts[-1].startswith(".")):
        return "counter"
    return "number" if type(value) in (int, float) else "value"


def _dispatch_keys(bits: int) -> set[str]:
    return set(re.findall(r"\w+", str(torch._C.DispatchKeySet.from_raw_repr(bits)))[1:])


def _change(source: SourceText, name: str, mismatch: Mismatch, value: object, names: ObjectNames) -> Change:
    old, new, part, cause = mismatch
    before = names.name(old.address, str(UNKNOWN)) if type(old) is ObjectAt else summary(old)
    after = summary(new)
    if source.role == "secret" and value is not _GONE:
        return Change(str(source), str(UNKNOWN), "changed", "environment")
    if (source.then(part) if isinstance(part, StepKind) else source).role == "secret":
        return Change(name, before, after, "environment")
    match cause:
        case "type":
            after = f"another class called {after}" if before == after else after
            return Change(name, before, after, "function" if type(value) in _CALLABLES else "type")
        case "length" if type(new) is int and _HOOK_TABLE.search(name):
            return Change(str(source), counted(old, "hook"), counted(new, "hook"), "hook")
        case "shape" | "stride()":
            cause = "stride" if cause != "shape" else "size" if len(old) == len(new) else "rank"
            return Change(name, guards.extents(old), guards.extents(new), cause)
        case "device" | "layout":
            return Change(name, str(old), str(new), "dtype")
        case "dispatch_keys":
            was, now = _dispatch_keys(old), _dispatch_keys(new)
            before, after = (", ".join(sorted(it)) or "none of those" for it in (was - now, now - was))
            return Change(f"dispatch keys of {source}", before, after, "state")
    if type(old) is ObjectAt:
        name = name.removesuffix(".__code__")
    elif before == after:
        after = f"{after} (not the same)"
    cause = cause or _cause_of(source, value)
    return Change(name, before, after, "attribute" if value is _GONE and cause == "value" else cause)


def _thread_state(guard: GuardKind, names: ObjectNames) -> Iterator[Change]:
    """These guards call PyTorch, so only PyTorch can say what has changed."""
    if isinstance(guard, guards.Check):
        for flag in guard.check.__self__.reason().split():  # type: ignore[attr-defined]
            now = _FLAGS[flag]() if flag in _FLAGS else None
            before, after = (str(UNKNOWN), "changed") if now is None else (str(not now), str(now))
            yield Change(f"torch's {flag}", before, after, "state")
    elif isinstance(guard, guards.FunctionModes):
        modes = [class_name(type(it)) for it in torch.overrides._get_current_function_mode_stack()]
        before = ", ".join(names.name(address, str(UNKNOWN)) for address in guard.addresses)
        yield Change("torch function modes", f"[{before}]", f"[{', '.join(modes)}]", "state")


class Describer:
    """Describes the failures of one tree on one call."""

    def __init__(self, built: Built[Note], function: Function) -> None:
        self._built = built
        self.speller = function.speller(built.tree)
        self._names = ObjectNames()

    def changes(self, failure: Failure, changed_at: Line | None = None) -> list[Change]:
        notes, position = self._built.notes_of(failure), failure.position
        try:
            # Keep user overrides from running. Not for the root's guards, which check this very setting.
            with torch._C.DisableTorchFunction() if failure.values else contextlib.nullcontext():
                found = list(self._relation(failure) if failure.what == "relation" else self._value(failure))
        except Exception:  # any operation on a user's value may raise
            found = []
        if not found:
            text = (notes and condition(*notes[0].verbose_parts)) or str(self.speller.at(position))
            found = [Change(text, "True", "False", "other")]
        strict = bool(notes) and all(note.strict for note in notes)
        nearby = self._built.notes_below(position) if position else []
        relied_on_at = next(filter(None, map(lines.relied_on, notes + nearby)), None)
        placed = functools.partial(dataclasses.replace, relied_on_at=relied_on_at, changed_at=changed_at)
        return [placed(it, strict=it.strict or strict) for it in found]

    def _value(self, failure: Failure) -> Iterator[Change]:
        if failure.position == 0:
            yield from _thread_state(GuardKind.of(self._built.tree.root.guards[failure.number]), self._names)
        source, value = self.speller.at(failure.position), next(iter(failure.values), _GONE)
        found = failures.mismatches(self._built, failure, str(source), source.then)
        explains_strides = any(it.cause in ("shape", "layout") for _, it in found)
        for name, mismatch in found:
            if mismatch.cause != "stride()" or not explains_strides:
                yield _change(source, name, mismatch, value, self._names)

    def _relation(self, failure: Failure) -> Iterator[Change]:
        index, values = failure.number, failure.values
        operands, note = self._built.tree.relations[index].operands, self._built.relation_notes[index]
        relation = self._built.relation_kinds[index]

        def name(operand: int) -> str:
            return str(self.speller.at(operands[operand])).removesuffix(".untyped_storage()")

        if isinstance(relation, relations.Apart):
            first: dict[int, int] = {}
            for operand, value in enumerate(values):
                other = first.setdefault(value if relation.by_value else id(value), operand)
                if relation.labels[other] != relation.labels[operand]:
                    verb = "shares storage with" if relation.by_value else "is"
                    yield Change(
                        f"{name(other)} {verb} {name(operand)}", "False", "True", "aliasing", note.strict
                    )
        elif values and all(type(value) in (int, float, bool) for value in values):
            now = ", ".join(dict.fromkeys(f"{name(i)} = {summary(it)}" for i, it in enumerate(values[:6])))
            cause = "shape" if re.search(r"\.(size|stride|storage_offset)\(", now) else "number"
            yield Change(condition(*note.verbose_parts), "True", f"False, as {now}", cause)
        elif isinstance(relation, relations.Same):
            yield Change(f"{name(0)} is {name(1)}", "True", "False", "aliasing")
