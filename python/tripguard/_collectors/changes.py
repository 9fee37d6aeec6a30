"""Turns each failing guard of an entry into a `Change`: text, a cause, and the line that relied on it."""

import contextlib
import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tripguard._collectors import dict_keys, lines, sizes, writers
from tripguard._collectors.functions import Function
from tripguard._dynamo.lowering.draft import Note
from tripguard._engine import guards, relations, steps
from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import UNKNOWN, GuardKind, Mismatch, ObjectAt, StepKind
from tripguard._phrases import failures
from tripguard._phrases.spelling import SourceText, naming_a_hook
from tripguard._phrases.values import ObjectNames, class_name, clipped, summary
from tripguard._reports.advice import FOR_EQUAL_SIZES, FOR_OTHER_KEYS
from tripguard._reports.records import Change, Line
from tripguard._reports.wording import counted

_CALLABLES = (types.CodeType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_FUNCTION_PARTS = {".__code__", ".__closure__", ".__defaults__", ".__kwdefaults__"}
_HOOK_TABLE = re.compile(r"\._(?:global_)?(?:forward|backward)(?:_pre)?_hooks")
_VIEWED = re.compile(r"\._base\b")
_BY_POSITION = (steps.ListItem.name, steps.TupleItem.name, steps.DictValueAt.name)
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
            cause = "size" if cause == "shape" else "stride"
            return Change(name, guards.extents(old), guards.extents(new), cause)
        case "order":
            return Change(name, before, after, "hook" if _HOOK_TABLE.search(name) else cause)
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
    cause = "hook" if _HOOK_TABLE.search(name) else cause or _cause_of(source, value)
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


def _cause_of_arithmetic(operands: dict[str, object]) -> str:
    """The kind of a guard with arithmetic, from the names and the values of its operands."""
    if any(_VIEWED.search(name) or name.endswith(".storage_offset()") for name in operands):
        return "view"
    extents = [value for name, value in operands.items() if re.search(r"\.size\(\d+\)$", name)]
    if 0 in extents or 1 in extents:  # a symbolic size stands for 2 or more
        return "size_0_or_1"
    if any(re.search(r"\.stride\(\d+\)$", name) for name in operands):
        return "stride"
    return "shape" if extents else "number"


class Describer:
    """Describes the failures of one tree on one call."""

    def __init__(
        self,
        built: Built[Note],
        failures: list[Failure],
        function: Function,
        variables: dict[str, Any],
        fixed_sizes: sizes.Fixed | None = None,
    ) -> None:
        if any(dict_keys.is_of_a_key(built, it) for it in failures):
            built = dict_keys.by_key(built)
            failures = built.failures(variables)
        self._built, self._failures, self._variables = built, failures, variables
        self._fixed_sizes = fixed_sizes or {}
        self._speller = function.speller(built.tree)
        self._parameters = {name for way, name in function.aliases if len(way) > 1}
        """Those that a wrapper has in its `*args`."""
        self._names = ObjectNames()
        self._key_changes: dict[int, list[Change]] = {}

    def changes(self, since: int | None = None) -> list[Change]:
        """With `since`, a time in the journal of writes, each has the line that made it."""
        found: list[Change] = []
        for failure in self._failures:
            if self._is_past_the_end(failure) or self._is_under_another_key(failure):
                continue
            line = writers.writer(self._built, self._speller, failure, self._variables, since)
            found += self._of(failure, line)
        kinds = {it.kind for it in found}
        if "fixed_size" in kinds and kinds & {"size", "size_0_or_1", "number"}:
            # The size may have been fixed only by having to match that one, which was not yet symbolic.
            self._fixed_sizes, self._key_changes = {}, {}
            return self.changes(since)
        return found

    def _is_past_the_end(self, failure: Failure) -> bool:
        """Whether an item is missing only because its container is shorter, which has its own failure."""
        if failure.what != "step" or self._built.tree.path(failure.position)[-1][0].kind not in _BY_POSITION:
            return False
        is_named = str(self._speller.at(failure.position)) in self._parameters
        return not is_named and self._parent(failure.position) in self._resized_containers

    @functools.cached_property
    def _resized_containers(self) -> set[int]:
        return {
            it.position
            for it in self._failures
            if it.what == "guard"
            and isinstance(GuardKind.of(self._built.node(it.position).guards[it.number]), guards.Length)
        }

    def _is_under_another_key(self, failure: Failure) -> bool:
        """Where a key is known only by its address, the value in its place may now be a neighbour's."""
        if not self._changed_keys:
            return False
        is_relation = failure.what == "relation"
        positions = self._built.tree.relations[failure.number].operands if is_relation else [failure.position]
        slots = (slot for it in positions for slot in self._slots(it, steps.DictValueAt))
        return not self._changed_keys.isdisjoint(slots)

    @functools.cached_property
    def _changed_keys(self) -> set[tuple[int, object]]:
        positions = (it.position for it in self._failures if dict_keys.is_of_a_key(self._built, it))
        return {slot for it in positions for slot in self._slots(it, steps.DictKeyAt)}

    def _slots(self, position: int, kind: type[StepKind]) -> Iterator[tuple[int, object]]:
        """For each step of this kind on the way to a position, the dict's position and the index in it."""
        for step, _ in reversed(self._built.tree.path(position)):
            position = self._parent(position)
            if step.kind == kind.name:
                yield position, step.arguments[0]

    def _of(self, failure: Failure, changed_at: Line | None) -> Iterator[Change]:
        notes, position = self._built.notes_of(failure), failure.position
        try:
            # Keep user overrides from running. Not for the root's guards, which check this very setting.
            with torch._C.DisableTorchFunction() if failure.values or position else contextlib.nullcontext():
                found = list(self._relation(failure) if failure.what == "relation" else self._value(failure))
        except Exception:  # any operation on a user's value may raise
            found = []
        if not found:
            text = (notes and condition(*notes[0].verbose_parts)) or str(self._speller.at(position))
            found = [Change(text, "True", "False", "other")]
        strict = bool(notes) and all(note.strict for note in notes)
        nearby = self._built.notes_below(position) if position else []
        note = next(filter(lines.relied_on, notes + nearby), None)
        for it in found:
            yield dataclasses.replace(
                it,
                source=naming_a_hook(it.source),
                strict=it.strict or strict,
                relied_on_at=it.relied_on_at or (note and lines.relied_on(note)),
                reached_from=lines.reached_from(note) if note and not it.relied_on_at else None,
                changed_at=changed_at,
            )

    def _parent(self, position: int) -> int:
        """The position of the value that this one is a part of."""
        node, at = self._built.tree.root, 0
        while True:
            below = at + 1
            for _, child in node.edges:
                if position < below + child.size:
                    break
                below += child.size
            if below == position:
                return at
            node, at = child, below

    def _value(self, failure: Failure) -> Iterator[Change]:
        position = failure.position
        if position == 0:
            yield from _thread_state(GuardKind.of(self._built.tree.root.guards[failure.number]), self._names)
        for table, _ in self._slots(position, steps.DictKeyAt) if self._changed_keys else ():
            if keys := self._keys(table):
                yield from keys
                return
        if failure.what == "step" and (missing := self._missing(position)):
            yield missing
            return
        source, value = self._speller.at(position), next(iter(failure.values), _GONE)
        found = failures.mismatches(self._built, failure, str(source), source.then)
        explains_strides = any(it.cause in ("shape", "layout") for _, it in found)
        for name, mismatch in found:
            if mismatch.cause == "stride()" and explains_strides:
                continue
            change = _change(source, name, mismatch, value, self._names)
            if change.kind == "length" and issubclass(type(value), dict):
                yield dataclasses.replace(change, advice="" if source.role == "members" else FOR_OTHER_KEYS)
                yield from self._keys(position)
            else:
                yield self._resized(failure, mismatch, change) if change.kind == "size" else change

    def _keys(self, position: int) -> list[Change]:
        """What has become of the keys of the dict at this position. Each key's guard may ask."""
        if position not in self._key_changes:
            source, node = self._speller.at(position), self._built.node(position)
            value = writers.value_at(self._built.tree, position, self._variables)
            self._key_changes[position] = found = []
            for it in dict_keys.mismatches(node, value):
                name = it.part.format(source) if isinstance(it.part, str) else str(source.then(it.part))
                found.append(_change(source, name, it, value, self._names))
            return found
        return self._key_changes[position][:1]  # enough to say that the key is accounted for

    def _missing(self, position: int) -> Change | None:
        """Why a value is not there, where "absent" would mislead."""
        name, parent = str(self._speller.at(position)), self._parent(position)
        if name in self._parameters and len(self._built.tree.path(position)) == 2:
            return Change(name, "passed by position", "not passed by position", "attribute")
        if not parent:
            return None
        owner = str(self._speller.at(parent))
        value = writers.value_at(self._built.tree, parent, self._variables)
        step = StepKind.of(self._built.tree.path(position)[-1][0])
        if value is None and owner.endswith("._base"):
            return Change(f"{owner.removesuffix('._base')} is a view", "True", "False", "view")
        if value is None and not self._built.node(parent).guards:
            return Change(owner, "not None", "None", "value")
        if isinstance(step, steps.Size | steps.Stride) and issubclass(type(value), torch.Tensor):
            cause = "view" if _VIEWED.search(owner) else "rank"
            return Change(f"{owner}.dim()", f"more than {value.dim()}", str(value.dim()), cause)
        return None

    def _resized(self, failure: Failure, mismatch: Mismatch, change: Change) -> Change:
        holder = [step.arguments for step, _ in self._built.tree.path(failure.position)[-2:-1]]
        is_weight = type(failure.values[0]) is torch.nn.Parameter or holder == [("_buffers",)]
        note = self._built.note(failure.position, failure.number)
        cause, line = sizes.cause(mismatch.old, mismatch.new, is_weight, note, self._fixed_sizes)
        return dataclasses.replace(change, kind=cause, relied_on_at=line)

    def _relation(self, failure: Failure) -> Iterator[Change]:
        index, values = failure.number, failure.values
        operands, note = self._built.tree.relations[index].operands, self._built.relation_notes[index]
        relation = self._built.relation_kinds[index]

        def name(operand: int) -> str:
            return str(self._speller.at(operands[operand])).removesuffix(".untyped_storage()")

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
            cause = _cause_of_arithmetic({name(index): it for index, it in enumerate(values)})
            change = Change(condition(*note.verbose_parts), "True", f"False, as {now}", cause)
            if cause in ("shape", "number") and any("# duck sizing" in it for it in note.verbose_parts):
                change = dataclasses.replace(change, advice=FOR_EQUAL_SIZES)
            yield change
        elif isinstance(relation, relations.Same):
            yield Change(f"{name(0)} is {name(1)}", "True", "False", "aliasing")
