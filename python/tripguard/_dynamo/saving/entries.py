"""Turns one of Dynamo's cache entries into the parts of a file, and back."""

import copy
import functools
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import CheckFunctionManager, GuardManagerWrapper
from torch._dynamo.types import GuardedCode
from torch._dynamo.utils import CleanupManager, orig_code_map

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime import feeding
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._dynamo.saving import (
    backend_calls,
    bytecode,
    fx_graphs,
    graphs,
    index,
    notes,
    requirements,
    shapes,
    shared_graphs,
    trees,
)
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.locations import Locations
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.saving.reading import Reader, attribute
from tripguard._dynamo.saving.texts import Texts
from tripguard._dynamo.saving.writing import Call, Writer
from tripguard._engine.builder import Built
from tripguard._objects.lookups import is_mutable

Parts = dict[str, bytes]
Speller = Callable[[Any, Built[Note]], Callable[[int], str]]


class Code(NamedTuple):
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
    fields["source_names"] = ["input"] * len(order.source_names)  # they spell out keys
    made = Call(_new_order, fields, scope)
    feed = Call(attribute, made, "feed")
    return lambda _, it: made if it is order else feed if it is order.feed else None


def _new_order(fields: dict[str, Any], scope: dict[str, Any]) -> feeding.Order:
    feed = _core.feed(fields["unfed"], scope, fields["notes"])
    return feeding.Order(feed=feed, last_instruction=None, **fields)


def _writer_for(
    frame: Any, built: Built[Note], seen: Observations, spell: Callable[[int], str], generated: dict[str, Any]
) -> Writer:
    locations = Locations(built, frame, generated, spell, seen.call and seen.call.guess_at)
    met = (
        *(it.value for it in locations.by_address.values()),
        *seen.inlined.values(),
        *seen.ran.known.values(),
    )
    functions = (it.__code__ for it in met if type(it) is types.FunctionType)
    codes = (*functions, *(it for it in met if type(it) is types.CodeType))
    variables = (spelling(it) for it in seen.assumed.environment for spelling in (os.fsdecode, os.fsencode))
    paths = (it.path for it in seen.assumed.untraced if it.was_empty)
    filled_in = [it for path in paths for it in (path.key, path.value) if _core.is_constant(it)]
    texts = Texts(locations, codes, (*generated, *variables, *seen.assumed.operator_rules), filled_in)
    specials = [it.special for it in (trees, bytecode, seen.call, fx_graphs) if it]
    specials.append(graphs.wrappers)
    specials.append(_order_special(seen.order, frame.f_globals))
    return Writer(locations, generated, texts, seen.salt, seen.addresses, seen.wrapped, specials)


def dump(
    frame: Any,
    guarded: Any,
    managed: ManagedEntry | None,
    seen: Observations,
    speller: Speller,
    resumes_directly: bool,
) -> Parts:
    """Pickle an entry into the parts of its file. Raises NotSaveable.

    Without `guarded`, these are the guards of an attempt that failed, and there is no code.
    """
    for obstacle in seen.obstacles:
        raise copy.copy(obstacle)  # a traceback on the original would keep the frame alive
    for reason, stack in seen.assumed.obstacles_to_saving():
        raise NotSaveable(reason, stack=stack)
    if managed is None:
        raise NotSaveable("it is left on PyTorch's own guards", "Tripguard's warning says why")
    built = trees.without(managed.built, managed.conditions) if managed.conditions else managed.built
    generated = {name: frame.f_globals[name] for name in seen.generated if name in frame.f_globals}
    with torch._C.DisableTorchFunction():
        writer = _writer_for(frame, built, seen, speller(frame, built), generated)
        writer.guards_code = guarded is not None
        for name in generated.keys() & seen.resumes.keys():
            generated[name] = bytecode.resume_function(writer, *seen.resumes[name], resumes_directly)
        parts = {"texts": writer.write_texts()}
        if seen.call and seen.call.has_attention:
            parts["texts"] += writer.write(Call(backend_calls.settle_attention))
        tree, checks = trees.saved(built, writer)
        parts["guards"] = writer.write(tree)
        loaded = bytecode.globals_loaded(guarded.code) - generated.keys() if guarded else set()
        parts["requirements"] = writer.write([*checks, *requirements.of_trace(seen, writer, loaded)])
        parts["results"] = writer.write(list(seen.constant_calls.checks(writer)))
        parts["notes"] = notes.saved(built, writer.texts)
        # What untraced code fills in on first use is absent when a new process looks.
        if not any(it.was_empty for it in seen.assumed.untraced):
            seen.probes[parts["guards"]] = index.probe_of(
                built, frame, generated, seen.addresses, writer.texts.is_public
            )
        if guarded:
            matched = {
                name: it for name, it in guarded.guard_manager.id_matched_objs.items() if it() is not None
            }
            parts["code"] = writer.write(
                Code(bytecode.saved(guarded.code, frame.f_code), seen.order, matched)
            )
            parts["shapes"] = shapes.saved(frame.f_code, seen.guarded, writer.texts)
            parts["changes"] = shared_graphs.changes_so_far(writer.texts)
    return parts | writer.blobs


def load_guards(reader: Reader) -> tuple[trees.SavedTree, Built[Note]]:
    """Build a saved entry's guard tree, without checking it. Raises Rejected if an object has no match."""
    parts = reader.parts
    with torch._C.DisableTorchFunction():
        reader.read(parts["texts"])
        saved: trees.SavedTree = reader.read(parts["guards"])
    return saved, saved.build(parts["notes"], reader, [])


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
    for value, title in reader.by_address.values():
        is_immortal = value is reader.frame.f_code or (isinstance(value, type) and not is_mutable(value))
        if type(value).__weakrefoffset__ and not is_immortal:
            owner.id_ref(value, title)
        elif value is not reader.frame.f_code:
            kept_alive.append(value)
    return owner


def read_code(reader: Reader) -> Code:
    with torch._C.DisableTorchFunction():
        return reader.read(reader.parts["code"])  # type: ignore[no-any-return]


def load_code(
    reader: Reader, saved: Code, tree: trees.SavedTree, built: Built[Note], frame_state: dict[str, Any]
) -> tuple[GuardedCode, ManagedEntry, Any]:
    """Load an entry that fits. The caller must keep the last result, which owns the guards."""
    frame = reader.frame
    kept_alive: list[object] = []
    if tree.has_whole_dicts:  # loading the code may have written to them, as compiling it does
        built = tree.build(reader.parts["notes"], reader, kept_alive)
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
