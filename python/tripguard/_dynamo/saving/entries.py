"""Turns one of Dynamo's cache entries into the parts of a file, and back."""

import functools
import os
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, pgo
from torch._dynamo.guards import CheckFunctionManager, GuardManagerWrapper
from torch._dynamo.types import GuardedCode
from torch._dynamo.utils import CleanupManager, orig_code_map

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime import feeding
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._dynamo.saving import bytecode, fx_graphs, graphs, requirements, secrets, trees
from tripguard._dynamo.saving.locations import Locations
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.saving.reading import Reader, attribute
from tripguard._dynamo.saving.writing import Call, Writer
from tripguard._engine.builder import Built
from tripguard._objects.lookups import is_mutable

Parts = dict[str, bytes]


class _Code(NamedTuple):
    code: Any
    order: feeding.Order | None
    matched_by_identity: dict[str, Any]
    """The arguments that are guarded by identity. Dynamo's recompile limit counts each such set apart."""


def _order_special(order: feeding.Order | None, scope: dict[str, Any]) -> Any:
    """How to pickle the feed and (under `verify`) the order that the bytecode holds: once, and together."""
    if order is None:
        return lambda _writer, _value: None
    fields = {
        name: it for name, it in vars(order).items() if name not in ("feed", "last_instruction", "entry")
    }
    made = Call(_new_order, fields, scope)
    feed = Call(attribute, made, "feed")
    return lambda _, it: made if it is order else feed if it is order.feed else None


def _new_order(fields: dict[str, Any], scope: dict[str, Any]) -> feeding.Order:
    feed = _core.feed(fields["unfed"], scope, fields["notes"])
    return feeding.Order(feed=feed, last_instruction=None, **fields)


def dump(
    frame: Any,
    guarded: Any,
    managed: ManagedEntry,
    seen: Observations,
    spell: Callable[[int], str],
    resumes_directly: bool,
) -> Parts:
    """Pickle an entry into the parts of its file. Raises NotSaveable."""
    built = trees.without(managed.built, managed.conditions) if managed.conditions else managed.built
    scope = frame.f_globals
    generated = {name: scope[name] for name in seen.generated if name in scope}
    hidden = secrets.Secrets(map(os.fsdecode, seen.assumed.environment))
    with torch._C.DisableTorchFunction():
        locations = Locations(built.tree, frame, generated)
        specials = [it.special for it in (trees, bytecode, seen.call, fx_graphs) if it]
        specials.append(graphs.wrappers)
        specials.append(_order_special(seen.order, scope))
        writer = Writer(locations, generated, hidden, seen.addresses, spell, specials)
        for name in generated.keys() & seen.resumes.keys():
            generated[name] = bytecode.resume_function(writer, *seen.resumes[name], resumes_directly)
        loaded = bytecode.globals_loaded(guarded.code) - generated.keys()
        matched = {name: it for name, it in guarded.guard_manager.id_matched_objs.items() if it() is not None}
        code = _Code(bytecode.saved(guarded.code, frame.f_code), seen.order, matched)
        tree, checks = trees.saved(built, writer)
        return {
            "guards": writer.write(tree),
            "requirements": writer.write([*checks, *requirements.of_entry(seen, writer, loaded)]),
            "code": writer.write(code),
            "notes": trees.saved_notes(built, writer),
            "shapes": pickle.dumps(dict(_shapes_seen(frame.f_code))),
        }


def _shapes_seen(code: types.CodeType) -> Any:
    return pgo.get_code_state()[pgo.CodeId.make(code)].automatic_dynamic


def recall_shapes(code: types.CodeType, part: bytes) -> None:
    """Tell Dynamo of the sizes that a loaded entry was compiled for, as if it had traced them itself."""
    known = _shapes_seen(code)
    for name, sizes in pickle.loads(part).items():
        known[name] |= sizes


def load_guards(reader: Reader, parts: Parts) -> tuple[trees.SavedTree, Built[Note]]:
    """Build a saved entry's guard tree, without checking it. Raises Rejected if an object has no match."""
    with torch._C.DisableTorchFunction():
        saved: trees.SavedTree = reader.read(parts["guards"])
    return saved, saved.build(parts["notes"], [])


def _passes(tree: _core.Tree, variables: dict[str, Any]) -> bool:
    return not tree.failures(variables, False)


def _manager_for(built: Built[Note], scope: dict[str, Any]) -> Any:
    """A guard manager for a loaded entry. It runs the plain evaluator, as is needed after `disable()`."""
    manager = GuardManagerWrapper()
    text = survey.explanation(
        ["the guards of an entry from Tripguard's cache; see tripguard.explain()"], None
    )
    manager.root.add_lambda_guard(functools.partial(_passes, built.tree), *text)
    manager.diff_guard_root, manager.global_scope, manager.closure_vars = manager.root, {"G": scope}, {}
    return manager


def _owner_for(manager: Any, reader: Reader, kept_alive: list[object]) -> Any:
    """A CheckFunctionManager that drops the entry when an object dies that a guard knows by address.

    Objects that it cannot watch for that go into `kept_alive`.
    """
    owner = CheckFunctionManager.__new__(CheckFunctionManager)
    owner._weakrefs, owner.guard_manager = {}, manager
    for value, source in reader.by_address.values():
        is_immortal = value is reader.frame.f_code or (isinstance(value, type) and not is_mutable(value))
        if type(value).__weakrefoffset__ and not is_immortal:
            owner.id_ref(value, source)
        elif value is not reader.frame.f_code:
            kept_alive.append(value)
    return owner


def load_code(
    reader: Reader, parts: Parts, tree: trees.SavedTree, built: Built[Note], frame_state: dict[str, Any]
) -> tuple[GuardedCode, ManagedEntry, Any]:
    """Load an entry whose guards have passed. The caller must keep the last result, which owns the guards."""
    reader.read(parts["requirements"])
    reader.parts = parts
    with torch._C.DisableTorchFunction():
        saved: _Code = reader.read(parts["code"])
    frame = reader.frame
    kept_alive: list[object] = []
    if tree.has_whole_dicts:  # loading the code may have written to them, as compiling it does
        built = tree.build(parts["notes"], kept_alive)
    manager = _manager_for(built, frame.f_globals)
    manager.id_matched_objs = saved.matched_by_identity
    owner = _owner_for(manager, reader, kept_alive)
    entry = _core.frame_entry(built.tree)
    entry.set_oracle(manager.root.check)
    if saved.order:
        saved.order.connect(entry)
    managed = ManagedEntry(entry, built, kept_alive, manager.root, weakref.ref(manager), weakref.ref(owner))
    managed.is_loaded = True
    manager._tripguard, manager._tripguard_strict = managed, True

    # What Dynamo notes of code that it has compiled.
    convert_frame.input_codes.add(frame.f_code)
    convert_frame.output_codes.add(saved.code)
    orig_code_map[saved.code] = frame.f_code
    CleanupManager.instance[saved.code], reader.cleanups = reader.cleanups, []
    compile_id = convert_frame.get_compile_id(frame_state)
    guarded = GuardedCode(saved.code, manager, compile_id, f"Torch-Compiled Region: {compile_id}")
    return guarded, managed, owner
