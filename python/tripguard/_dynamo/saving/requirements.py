"""Checks that are made once, when an entry is loaded and its guards have passed. Each raises Rejected."""

import dataclasses
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from tripguard._dynamo import names
from tripguard._dynamo.saving import descriptions, files, folded, ranks, reading
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.locations import Location
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.untraced import steps
from tripguard._dynamo.untraced.facts import Claim, Fact, Path
from tripguard._engine.steps import TypeLookup
from tripguard._objects import owners
from tripguard._objects.fingerprints import digest
from tripguard._objects.lookups import ABSENT, lookup


def _has_global(reader: reading.Reader, name: str, module: str | None) -> None:
    scope = reader.frame.f_globals
    if name not in scope or (module and getattr(scope[name], "__name__", None) != module):
        raise Rejected(f"the global {name} is gone, or is another module")


def _of_globals(writer: Writer, loaded: set[str]) -> Iterator[Call]:
    """For the globals that the entry's bytecode loads."""
    scope = writer.locations.globals.value
    for name in sorted(loaded & scope.keys()):
        yield Call(_has_global, READER, name, scope[name].__name__ if inspect.ismodule(scope[name]) else None)


def _of_callables(seen: Observations, writer: Writer) -> Iterator[Call]:
    """A decorator such as `allow_in_graph` changes how Dynamo treats a function, and not its code."""
    for address, location in list(writer.locations.by_address.items()):
        value = location.value
        if address in seen.assumed.scratch.folded_functions:  # its cells and defaults had no sources
            yield Call(reading.require, *writer.check(location, descriptions.contents))
        is_met = address in seen.wrapped or address in seen.inlined
        if is_met and callable(value) and not issubclass(type(value), torch.nn.Module):
            yield Call(reading.require, *writer.check(location, descriptions.treatment))


def _of_folded_members(seen: Observations, writer: Writer) -> Iterator[Call]:
    """What Dynamo takes from a class with no source is a constant to it, with all that it holds."""
    members = list(seen.assumed.folded_members)
    if id(dataclasses.fields) in seen.wrapped:  # it gives no source for an object that the trace has made
        made = (address for address, name in seen.assumed.class_lookups if name == "__init__")
        members += [(it, "__dataclass_fields__") for it in made]
    for address, name in members:
        owner = writer.locations.by_address.get(address)
        if owner and not callable(value := lookup(owner.value, name)) and value is not ABSENT:
            location = Location(value, owner, TypeLookup(name).native(), owner.position)
            yield Call(reading.require, *writer.check(location, descriptions.contents))


def _fingerprint(fact: Fact, salt: bytes) -> str:
    """Raises NotSaveable."""
    if (text := fact.fingerprint()) is None and fact.claim != "same":
        raise NotSaveable(f"it relies on the values or the identity of {fact.path}", stack=fact.stack)
    return digest(salt, text or descriptions.contents(fact.path.value))


def _same_read(reader: reading.Reader, path: Path, claim: Claim, other: Path | None, expected: str) -> None:
    if _fingerprint(Fact(path, claim), reader.salt) != expected or (other and other.value is not path.value):
        raise Rejected(f"{path.way()} has changed")


def _read_again(parent: Path, step: steps.Step, key: object, is_held: bool) -> Path:
    return Path(steps.take(step, key, parent.value), parent, step, key, is_held=is_held)


def _root(way: reading.Way, is_held: bool) -> Path:
    return Path(way.value, is_held=is_held)


def _of_reads(seen: Observations, writer: Writer) -> Iterator[Call]:
    """For the user's code that Dynamo has run itself, as it does an enum's `__str__`."""
    if not seen.ran.is_complete:
        raise NotSaveable(
            "another tool kept Tripguard from watching the trace", "Run it once without that tool"
        )
    for name in seen.ran.unknown_calls:
        raise NotSaveable(f"Dynamo itself runs code that calls {name}, whose result no guard can check")
    paths: dict[Path, Call | None] = {}
    for fact in seen.ran.facts_so_far():
        path = fact.path
        found = paths[path] = _path(path, paths[path.parent] if path.parent else None, writer)
        if fact.was_empty and path.parent and path.parent.value is sys.modules and owners.is_users(path.key):
            raise NotSaveable(
                f"it imports {path.key}, and loading an entry imports nothing",
                "Import it before the first call",
                fact.stack,
            )
        if found and fact.claim != "nothing" and not fact.was_empty:
            other = fact.other and paths[fact.other]
            yield Call(_same_read, READER, found, fact.claim, other, _fingerprint(fact, writer.salt))


def _path(path: Path, parent: Call | None, writer: Writer) -> Call | None:
    """The call that follows a path on loading.

    None if no guard or name leads to where it starts. Such a function is part of an object that is described
    whole, cells and all, or else a patch to the compiler.
    """
    if path.parent and parent:
        is_a_name = path.step in ("attribute", "lookup") or path.parent.is_held or path.parent.step == "dict"
        is_a_name = is_a_name or path.parent.value is sys.modules
        if not is_a_name:
            writer.texts.require_known(path.key, writer.locations.find(path.parent.value))
        return Call(_read_again, parent, path.step, path.key, path.is_held)
    if path.parent and not path.is_held:
        return None
    name = names.name_of(path.value)
    location = writer.locations.find(path.value) or (name and Location(path.value, name=name))
    return Call(_root, writer.way(location), path.is_held) if location else None


def _is_a_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and owners.of_namespace(value.__globals__) in owners.USERS


def of_trace(seen: Observations, writer: Writer, globals_loaded: set[str]) -> Iterator[Call]:
    """Take these only once the tree has been written. None of them runs the program's functions."""
    yield from _of_globals(writer, globals_loaded)
    yield from _of_callables(seen, writer)
    yield from _of_folded_members(seen, writer)
    yield from _of_reads(seen, writer)
    yield from folded.checks([*seen.assumed.questions.values(), *folded.limits(seen.wrapped)], writer)
    met = (it.value for it in list(writer.locations.by_address.values()))
    values = (*met, *seen.inlined.values(), *seen.wrapped.values(), *seen.ran.known.values())
    codes = (it.__code__ for it in values if _is_a_users_function(it))
    ranks.note(seen.reads, values, (writer.locations.code.value, *codes))
    yield from ranks.checks(seen.reads)
    yield from files.checks(values, writer, seen.began)
