"""The order of a set that the code walks. Two equal sets can give their members in different orders."""

import re
from collections.abc import Iterator
from typing import Any

from tripguard import _core
from tripguard._engine import guards

from ..framework import GuardCursor, Label, Patches, Trace, manifest, notes, strict_guard

_BLIND_BUILTINS = (len, bool, sorted, min, max, isinstance, type)
_BLIND_INSTRUCTIONS = re.compile("CONTAINS_OP|COMPARE_OP|TO_BOOL|UNARY_NOT|JUMP|LOAD_|STORE_|RETURN_")
_WALKING_INSTRUCTIONS = re.compile("_ITER|UNPACK_|LIST_EXTEND")
_WALKING_BUILTINS = (list, tuple, iter, enumerate, zip, map, filter)


def install(patches: Patches) -> None:
    for row in manifest.SET_ITEMS:
        patches.set(row, property(_read_items, lambda variable, items: vars(variable).update(items=items)))
    patches.around(manifest.BUILTIN_CALL, _calling_builtin)


def _calling_builtin(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if any(builtin.fn is it for it in _WALKING_BUILTINS):
        for argument in args:
            _note_if_literal(argument, tx)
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
    elif (root := notes.tracer()) and _WALKING_INSTRUCTIONS.search(
        (tx := root.output.current_tx).current_instruction.opname
    ):
        _note_if_literal(variable, tx)
    return vars(variable)["items"]


def _note_if_literal(variable: Any, tx: Any) -> None:
    """A set that the code spells out needs no guard, but its strings have another order in each process."""
    if not type(variable).__name__.lower().endswith("setvariable"):
        return
    members = [vars(getattr(it, "vt", it)).get("value") for it in vars(variable).get("items", ())]
    if len(members) > 1 and any(isinstance(it, str | bytes) for it in members):
        literals = (it for it in tx.f_code.co_consts if type(it) is frozenset)
        if any(len(it) == len(members) and all(map(list(it).__contains__, members)) for it in literals):
            notes.topic("walked literals")[id(tx.f_code)] = None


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
