"""The order of a set that the code walks. Two equal sets can give their members in different orders."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from tripguard import _core
from tripguard._dynamo.assumptions import Question
from tripguard._engine import guards

from ..framework import GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard, tracer

_BLIND_BUILTINS = (len, bool, sorted, min, max, isinstance, type)
_BLIND_INSTRUCTIONS = re.compile("CONTAINS_OP|COMPARE_OP|TO_BOOL|UNARY_NOT|JUMP|LOAD_|STORE_|RETURN_")
_WALKING_INSTRUCTIONS = re.compile("_ITER|UNPACK_|LIST_EXTEND")
_WALKING_BUILTINS = (list, tuple, iter, enumerate, zip, map, filter)


def install(patches: Patches) -> None:
    for row in manifest.SET_ITEMS:
        patches.set(row, property(_read_items, lambda variable, items: vars(variable).update(items=items)))
    patches.around(manifest.BUILTIN_CALL, _calling_builtin)


def _calling_builtin(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn in _WALKING_BUILTINS:
        for argument in args:
            _note_if_literal(argument, tx)
    if kwargs or builtin.fn not in _BLIND_BUILTINS:
        return original(builtin, tx, args, kwargs)
    blind = assumed().scratch.blind_builtins
    blind[id(tx)] = blind.get(id(tx), 0) + 1
    try:
        return original(builtin, tx, args, kwargs)
    finally:
        blind[id(tx)] -= 1


def _read_items(variable: Any) -> Any:
    """The getter of a set variable's `items`."""
    if "items" not in vars(variable):
        raise AttributeError("items")
    # Dynamo's own test for a member shows no order, whichever instruction has led to it.
    member_test = getattr(type(variable), "__contains__", None)
    if sys._getframe(1).f_code is not getattr(member_test, "__code__", None):
        note_read(variable)
    return vars(variable)["items"]


def note_read(variable: Any) -> None:
    """A read of a set's members counts as a walk, unless it cannot show their order."""
    tx = (root := tracer()) and root.output.current_tx
    if tx and vars(variable).get("source") is not None:
        is_blind = assumed().scratch.blind_builtins.get(id(tx)) or "original_items" not in vars(variable)
        if not is_blind and not _BLIND_INSTRUCTIONS.search(tx.current_instruction.opname):
            assumed().walked_sets.add(variable.source)
    elif tx and _WALKING_INSTRUCTIONS.search(tx.current_instruction.opname):
        _note_if_literal(variable, tx)


def _note_if_literal(variable: Any, tx: Any) -> None:
    """Note a walk over a set literal with strings. It needs no guard, but its order differs by process."""
    if not type(variable).__name__.lower().endswith("setvariable"):
        return
    members = [vars(getattr(it, "vt", it)).get("value") for it in vars(variable).get("items", ())]
    if len(members) > 1 and any(isinstance(it, str | bytes) for it in members):
        literals = (it for it in tx.f_code.co_consts if type(it) is frozenset)
        if any(len(it) == len(members) and all(map(list(it).__contains__, members)) for it in literals):
            _rely_on_the_hash_of_strings()


def _rely_on_the_hash_of_strings() -> None:
    if os.environ.get("PYTHONHASHSEED", "").isdecimal():
        assumed().questions[hash] = Question("the order of a set", _hash_of_a_string, ())
    else:
        assumed().of_this_process.add(
            "it walks a set of strings, whose order differs in each process; sort the set"
        )


def _hash_of_a_string() -> int:
    return hash("tripguard")


def make_guards(trace: Trace) -> Iterator[Any]:
    for source, stack in (dict.fromkeys(trace.output.guard_on_key_order) | trace.assumed.walked_sets).items():
        members = trace.value(source)
        # Stock guards any other member by its place.
        if type(members) in (set, frozenset) and len(members) > 1 and _core.is_constant(tuple(members)):
            yield strict_guard(Label("SET_ORDER", source.name), source, stack, _require_order)


def _require_order(cursor: GuardCursor) -> None:
    members = tuple(cursor.value)
    cursor.require(guards.MembersInOrder(members), f"tuple({cursor.text}) == {members!r:.200}")
