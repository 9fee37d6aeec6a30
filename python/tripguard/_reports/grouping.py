"""Folds the same change in many layers into one."""

import dataclasses
import re
from collections.abc import Iterable

from tripguard._reports.advice import ADVICE, FOR_A_COPIED_SIZE, FOR_EQUAL_SIZES, FOR_OTHER_KEYS, SIZES
from tripguard._reports.records import Change

MOST_CHANGES = 100
MOST_SOURCES = 64

# Matches an index such as `[3]`. Quoted keys are matched too, so that brackets inside them are skipped.
_INDEX = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\[(\d{1,18})\]""")


_ENUM_PARTS = ("_name_", "_value_", "_sort_order_", "__objclass__")


def pattern(source: str) -> str:
    return _INDEX.sub(lambda found: "[*]" if found[1] else found[0], source)


def _indices(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"[{numbers[0]}..{numbers[-1]}]"
    return f"[{','.join(map(str, numbers))}]" if len(numbers) <= 4 else "[*]"


def common_source(sources: list[str]) -> str:
    """One spelling for sources that have the same pattern."""
    rows = [[int(index) for index in _INDEX.findall(source) if index] for source in sources]
    columns = iter([_indices(sorted(set(column))) for column in zip(*rows, strict=True)])
    return _INDEX.sub(lambda found: next(columns) if found[1] else found[0], sources[0])


def _subject(change: Change) -> str:
    """The tensor that a change of metadata is about."""
    return change.source.removeprefix("dispatch keys of ").rpartition(".")[0] or change.source


def _measured(change: Change) -> set[str]:
    """The tensors whose sizes or strides a guard with arithmetic has read."""
    return set(re.findall(r"(\S+)\.(?:size|stride)\(\d+\) = ", change.after))


def is_about(sources: Iterable[str], names: Iterable[str]) -> bool:
    """Whether each source is about one of the named values, as `len(self.log)` is about `self.log`."""
    named = re.compile("|".join(rf"(?<![\w.]){re.escape(it)}(?!\w)" for it in names) or "(?!)")
    return all(map(named.search, sources))


def essential(changes: Iterable[Change]) -> list[Change]:
    """Drops the changes that only follow from others in the list."""
    listed = list(changes)
    reshaped = {_subject(it) for it in listed if it.kind in (*SIZES, "rank") and it.source.endswith(".shape")}
    moved = {_subject(it) for it in listed if it.kind == "dtype"}
    retyped = [it.source[5:-1] for it in listed if it.source.startswith("type(")]
    parts_of_retyped = tuple(name + mark for name in retyped for mark in ".[")
    unusable = retyped + [it.source for it in listed if it.after == "absent"]
    replaced = {it.source for it in listed if it.before != "True"}
    named = (it for it in listed if it.source.endswith("._name_") and it.after != "absent")
    parted = {name for it in listed if it.advice == FOR_EQUAL_SIZES for name in _measured(it)}
    names = {it.source.removesuffix("._name_"): it for it in named}

    def follows(change: Change) -> bool:
        if change.source.startswith("dispatch keys of "):
            return change.source.removeprefix("dispatch keys of ") in moved
        if change.after == "absent" and change.source.startswith(parts_of_retyped):
            return True
        # A condition on a value that is gone, or of another type, may have failed only by raising.
        is_condition = change.kind == "other" or change.after.startswith("False, as ")
        if is_condition and is_about([change.source], unusable):
            return True
        if change.kind == "stride" and is_condition and parted & _measured(change):
            return True  # the stride was computed from the size that stood for both
        if change.before == "(as compiled)" and change.source.startswith("list("):
            return f"len({change.source[5:-1]})" in replaced
        if (table := change.source.removesuffix(" keeps its order")) != change.source:
            return not replaced.isdisjoint((f"len({table})", f"order of insertion into {table}"))
        owner, _, part = change.source.rpartition(".")
        if part in _ENUM_PARTS and owner in replaced:
            return True
        if change.kind == "aliasing" and change.before == "True":
            return not replaced.isdisjoint(change.source.split(" is "))
        if change.before == "True" and change.after.startswith("False, as "):  # a guard with arithmetic
            operands = re.findall(r"(?:as|,) (\S+) = ", change.after)
            return bool(operands) and all(
                it in replaced or it.rpartition(".")[0] in reshaped for it in operands
            )
        return part == "dim()" and owner in reshaped

    def by_name(change: Change) -> Change:
        """The guard on an enum's member knows only its address, but the one on its name knows more."""
        if not (name := names.get(change.source)) or change.before != "(as compiled)":
            return change
        return dataclasses.replace(change, before=name.before.strip("'"), after=name.after.strip("'"))

    return [by_name(it) for it in listed if not follows(it)]


def _with_copied_sizes(changes: list[Change]) -> list[Change]:
    """A number that has become one of the new sizes is most likely a copy of it, as a batch size is."""
    sizes = {size for it in changes if it.kind == "size" for size in re.findall(r"\d+", it.after)}
    copies = [it for it in changes if it.kind == "number" and it.after in sizes]
    return [
        dataclasses.replace(it, advice=FOR_A_COPIED_SIZE)
        if copies and (it.kind == "size" or it in copies)
        else it
        for it in changes
    ]


def _with_other_keys(changes: list[Change]) -> list[Change]:
    """A dict's length and the keys that have come or gone are one cause, with one remedy."""
    keys = [it for it in changes if it.kind == "attribute" and "absent" in (it.before, it.after)]
    dicts = tuple(f"{it.source[4:-1]}[" for it in changes if it.advice == FOR_OTHER_KEYS)
    alike = [it for it in keys if it.source.startswith(dicts)]
    return [dataclasses.replace(it, advice=FOR_OTHER_KEYS) if it in alike else it for it in changes]


def grouped(changes: Iterable[Change]) -> tuple[tuple[Change, ...], int]:
    """Merges changes that differ only in indices, and adds advice. Also returns how many were cut."""
    groups: dict[tuple[str, str, str], dict[str, Change]] = {}
    for change in changes:
        members = groups.setdefault((pattern(change.source), change.before, change.after), {})
        # Several guards can fail for one change. It is strict only if all of them are.
        known = members.setdefault(change.source, change)
        if known.strict and not change.strict:
            members[change.source] = change
    folded = []
    for members in list(groups.values())[:MOST_CHANGES]:
        first, sources = next(iter(members.values())), list(members)
        strict, advice = all(it.strict for it in members.values()), first.advice or ADVICE.get(first.kind, "")
        whole = dataclasses.replace(first, source=common_source(sources), strict=strict, advice=advice)
        folded.append(dataclasses.replace(whole, count=len(sources), sources=tuple(sources[:MOST_SOURCES])))
    return tuple(_with_other_keys(_with_copied_sizes(folded))), len(groups) - len(folded)
