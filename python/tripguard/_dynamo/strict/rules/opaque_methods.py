"""What the methods of an opaque object have answered, where they are registered as `USE_REAL`.

Dynamo compiles in the answer, and guards only what the class's `guard_fn` gives, if it has one.
"""

import copy
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from torch._library import opaque_object
from torch._library.fake_class_registry import FakeScriptObject

from tripguard._dynamo import process_groups
from tripguard._objects.fingerprints import digest

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from . import values

_SALT = os.urandom(16)


@dataclasses.dataclass(eq=False)
class _Call:
    method: str
    keywords: tuple[str, ...]
    arguments: list[object]
    salt: bytes
    answer: str
    """As a digest, since it may be a secret and the guard may be saved."""

    def __call__(self, owner: Any) -> bool:
        """Whether this object gives the same answer."""
        owner = owner.real_obj if type(owner) is FakeScriptObject else owner
        try:
            found = process_groups.ask(None, self.method, self.keywords, owner, *self.arguments)
        except Exception:  # the trace that follows raises it from the user's own line
            return False
        return values.is_plain(found) and digest(self.salt, repr(found)) == self.answer


def install(patches: Patches) -> None:
    patches.after(manifest.OPAQUE_METHOD, _method_called)


def _method_called(result: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
    owner = variable.as_python_constant()
    if process_groups.is_group(owner) or process_groups.is_mesh(owner):  # `groups.py` has those
        return
    is_real = opaque_object.get_member_type(type(owner), name) is opaque_object.MemberType.USE_REAL
    is_symbolic = opaque_object.is_opaque_symbolic_type(type(owner))  # the others are guarded by value
    if not (is_real and is_symbolic and variable.source) or name == "__setattr__":
        return
    parts = result, *args, *kwargs.values()
    if all(it.is_python_constant() and values.is_plain(it.as_python_constant()) for it in parts):
        answer, *given = (copy.deepcopy(it.as_python_constant()) for it in parts)
        call = _Call(name, tuple(kwargs), given, _SALT, digest(_SALT, repr(answer)))
        assumed().opaque_calls.add((variable.source, call))
    else:
        assumed().unseen.add(f"{type(owner).__name__}.{name} takes or gives more than constants")


def make_guards(trace: Trace) -> Iterator[Any]:
    calls = {(source, repr(it)): (it, stack) for (source, it), stack in trace.assumed.opaque_calls.items()}
    for (source, _), (call, stack) in calls.items():
        if (owner := trace.value(source)) is not UNREACHABLE and call(owner):
            yield strict_guard(Label("EXACT_VALUE", source.name, type(owner)), source, stack, _require, call)
        else:  # a guard would fail on the very call that has been traced
            trace.assumed.unseen.add(f"an opaque object's {call.method} does not give the same answer twice")


def _require(cursor: GuardCursor, call: _Call) -> None:
    cursor.require(call, f"{cursor.text}.{call.method}(...) gives what it gave")
