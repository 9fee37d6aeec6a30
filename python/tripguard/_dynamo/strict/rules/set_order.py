"""The order of a set that the code walks. Two equal sets can give their members in different orders."""

import re
from collections.abc import Iterator
from typing import Any

from tripguard import _core
from tripguard._engine import guards

from ..framework import GuardCursor, Label, Patches, Trace, manifest, notes, strict_guard

_BLIND_BUILTINS = (len, bool, sorted, min, max, isinstance, type)
_BLIND_INSTRUCTIONS = re.compile("CONTAINS_OP|COMPARE_OP|TO_BOOL|UNARY_NOT|JUMP|LOAD_|STORE_|RETURN_")


def install(patches: Patches) -> None:
    for row in manifest.SET_ITEMS:
        patches.set(row, property(_read_items, lambda variable, items: vars(variable).update(items=items)))
    patches.around(manifest.BUILTIN_CALL, _calling_builtin)


def _calling_builtin(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or not any(builtin.fn is it for it in _BLIND_BUILTINS):
        return original(builtin, tx, args, kwargs)
    blind = notes.topic("in a blind builtin")
    blind[id(tx)] = blind.get(id(tx), 0) + 1
    try:
        return original(builtin, tx, args, kwargs)
    finally:
        blind[id(tx)] -= 1


def _read_items(variable: Any) -> Any:
    """Dynamo reads the members in many places. Each read counts, unless it cannot show their order."""
    if "items" not in vars(variable):
        raise AttributeError("items")
    if vars(variable).get("source") is not None and (root := notes.tracer()):
        tx = root.output.current_tx
        is_blind = notes.topic("in a blind builtin").get(id(tx)) or "original_items" not in vars(variable)
        if not is_blind and not _BLIND_INSTRUCTIONS.search(tx.current_instruction.opname):
            notes.note("walked sets", variable.source)
    return vars(variable)["items"]


def make_guards(trace: Trace) -> Iterator[Any]:
    for source, stack in (
        dict.fromkeys(trace.output.guard_on_key_order) | trace.topic("walked sets")
    ).items():
        members = trace.value(source)
        # Stock guards any other member by its place.
        if type(members) in (set, frozenset) and len(members) > 1 and _core.is_constant(tuple(members)):
            yield strict_guard(Label("SET_ORDER", source.name), source, stack, _require_order)


def _require_order(cursor: GuardCursor) -> None:
    members = tuple(cursor.value)
    cursor.require(guards.MembersInOrder(members), f"tuple({cursor.text}) == {members!r:.200}")
