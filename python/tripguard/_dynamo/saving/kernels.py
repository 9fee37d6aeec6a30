"""What a saved entry requires of a custom operator, beyond the rules that have guards of their own."""

import re

import torch

from tripguard import _core
from tripguard._dynamo import extensions, operators
from tripguard._dynamo.saving.errors import Rejected
from tripguard._engine import guards
from tripguard._objects.fingerprints import digest


def digest_of(name: str) -> str:
    """A digest of an operator's schemas, the dispatch keys that have kernels, and the libraries of those."""
    space, _, short = name.partition("::")
    if (packet := getattr(getattr(torch.ops, space), short, None)) is None:
        return ""
    parts = []
    for overload in (getattr(packet, it) for it in packet.overloads()):
        keys = re.findall(r"^(\w+)(?:\[alias\])?: ", torch._C._dispatch_dump(overload.name()), re.MULTILINE)
        parts.append(
            (
                str(overload._schema),
                sorted(keys),
                list(map(str, overload.tags)),
                list(map(str, overload.py_kernels)),
            )
        )
    return digest(parts, extensions.behind(name))


def guard_for(name: str, expected: str) -> _core.Guard:
    """The guard on this process's count of the operator's registrations."""
    if digest_of(name) != expected:
        raise Rejected(f"the operator {name} has another schema, or other kernels")
    return guards.Equals(operators.registrations.setdefault(name, 0)).native()
