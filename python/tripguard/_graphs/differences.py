"""Says how modules differ from what a graph assumes of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tripguard import _core
from tripguard._collectors import lines
from tripguard._graphs import modules, names
from tripguard._graphs.modules import Assumed, Slot
from tripguard._reports.records import Change, Line
from tripguard._torch.adapter import GLOBAL_HOOKS, GLOBAL_HOOKS_HOME, MODULE_HOOKS

_AGAIN = "capture the graph again."
_IN_PLACE = "Copy new values into the captured tensor (copy_, or load_state_dict without assign=True)"
_ADVICE = {
    **dict.fromkeys(("replaced", "moved"), f"{_IN_PLACE}, or {_AGAIN}"),
    "resized": f"A graph has shapes, strides and dtypes built in: keep them, or {_AGAIN}",
    "module": f"A replay runs the modules that were there at the capture: put them back, or {_AGAIN}",
    "hook": f"A replay runs no hook, and repeats what the captured ones did: undo the change, or {_AGAIN}",
    "training": f"A replay stays in the mode of the capture: switch back, or {_AGAIN}",
}


class Difference(NamedTuple):
    change: Change
    storage: int = 0
    """For a tensor, the storage that it had."""
    dotted: str = ""
    """Its key in `state_dict`."""


def followed(assumed: Assumed) -> Iterator[dict[str, Any]]:
    """The dicts whose writes can make it stale."""
    if (module := assumed.module()) is not None:
        yield vars(module)
        yield from (modules.registry(module, it) for it in (*names.REGISTRIES, *MODULE_HOOKS))


def current(module: object, name: str) -> Any:
    """A tensor may go from one registry to another, or become a plain attribute."""
    homes = (*(modules.registry(module, it) for it in names.REGISTRIES), vars(module))
    return next((it[name] for it in homes if name in it), None)


def _writer(since: int | None, *slots: tuple[Any, ...]) -> Line | None:
    """The line that last wrote to any of these, each a dict with or without a key."""
    writes = [it for slot in slots if since is not None and (it := _core.last_write(*slot)) and it[0] > since]
    return lines.line(*max(writes)[1:]) if writes else None


def _change(source: str, before: str, after: str, kind: str, line: Line | None) -> Change:
    return Change(source, before, after, kind, changed_at=line, advice=_ADVICE[kind])


def _layout(dtype: object, sizes: tuple[int, ...], strides: tuple[int, ...] | None) -> str:
    return f"{str(dtype).removeprefix('torch.')} {sizes}" + f" with strides {strides}" * (strides is not None)


def _kind_of(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _tensor(slot: Slot, tensor: Any) -> tuple[str, str, str] | None:
    """What it was, what it is, and the kind of change. None if the graph would still read it right."""
    _, offset, dtype, sizes, strides = slot.place
    if (place := _core.place_of(tensor)) == slot.place:
        return None
    old = slot.address + offset * slot.dtype.itemsize
    was = f"{_layout(slot.dtype, sizes, None)} at {old:#x}"
    if place is None or (memory := _core.memory_of(tensor)) is None:
        return was, "removed" if tensor is None else f"replaced by {_kind_of(tensor)}", "replaced"
    new = memory[1] + place[1] * tensor.dtype.itemsize
    if new != old and place[0] != slot.place[0]:
        now = f"replaced by {_layout(tensor.dtype, place[3], None)} at {new:#x} on {tensor.device}"
        is_same = id(tensor) == slot.identity
        return (was, f"moved: its data was {now}", "moved") if is_same else (was, now, "replaced")
    # The stride of a dimension of size 1 is never used.
    is_alike = all(size == 1 or a == b for size, a, b in zip(sizes, strides, place[4], strict=False))
    if place[2:4] != (dtype, sizes) or not is_alike:
        return (
            _layout(slot.dtype, sizes, strides),
            f"resized to {_layout(tensor.dtype, *place[3:])}",
            "resized",
        )
    return None if new == old else (was, f"replaced by another part of its storage, at {new:#x}", "replaced")


def _hooks(
    path: str, namespace: dict[str, Any], keys: tuple[str, ...], before: Any, since: int | None
) -> Iterator[Difference]:
    for key, old, new in zip(keys, before, modules.hooks_in(namespace, keys), strict=True):
        if old != new:
            line = _writer(since, (namespace, key), (namespace.get(key, {}),))
            what = "added" if {*new} > {*old} else "removed" if {*new} < {*old} else "replaced"
            counts = (f"{len(it)} hook{'s' * (len(it) != 1)}" for it in (old, new))
            yield Difference(
                _change(f"{path}.{key}", next(counts), f"{next(counts)}: one was {what}", "hook", line)
            )


def of_global_hooks(before: Any, since: int | None) -> Iterator[Difference]:
    return _hooks(GLOBAL_HOOKS_HOME.__name__, vars(GLOBAL_HOOKS_HOME), GLOBAL_HOOKS, before, since)


def of_module(assumed: Assumed, path: str, dotted: str, since: int | None) -> Iterator[Difference]:
    """`since` is the journal's time at the capture. Of a freed module, only those below it can differ."""
    if (module := assumed.module()) is None:
        for name, child in assumed.children.items():
            yield from of_module(child, names.attribute(path, name), f"{dotted}{name}.", since)
        return
    fields = vars(module)

    def differs(name: str, before: str, after: str, kind: str) -> Change:
        homes = (fields, *(modules.registry(module, it) for it in names.REGISTRIES))
        line = _writer(since, *((it, name) for it in homes), *((fields, it) for it in names.REGISTRIES))
        return _change(names.attribute(path, name), before, after, kind, line)

    for slot in assumed.slots:
        tensor = current(module, slot.name)
        for name in slot.inside:
            tensor = getattr(tensor, name, None)
        if found := _tensor(slot, tensor):
            yield Difference(differs(slot.name, *found), slot.place[0], dotted + slot.name)
    for registry, name in assumed.unset:
        value = current(module, name)
        if value is not None and (registry or name not in fields):
            kind = "replaced" if isinstance(value, torch.Tensor) else "module"
            yield Difference(differs(name, "None", f"replaced by {_kind_of(value)}", kind), 0, dotted + name)
    if assumed.training is not None and fields.get("training") != assumed.training:
        yield Difference(differs("training", str(assumed.training), str(fields.get("training")), "training"))
    if assumed.hooks is not None:
        yield from _hooks(path, fields, MODULE_HOOKS, assumed.hooks, since)
    members = modules.registry(module, assumed.members_in)
    if assumed.members is not None and tuple(members) != assumed.members:
        line = _writer(since, (members,), (fields, assumed.members_in))
        what = "submodules" if assumed.members_in == "_modules" else "parameters"
        now = f"{len(members)} {what}" + ", reordered or renamed" * (len(members) == len(assumed.members))
        yield Difference(_change(path, f"{len(assumed.members)} {what}", now, "module", line))
    for name, child in assumed.children.items():
        value = current(module, name)
        if value is not None and value is child.module():
            yield from of_module(child, names.attribute(path, name), f"{dotted}{name}.", since)
        else:
            after = "removed" if value is None else f"replaced by {_kind_of(value)}"
            yield Difference(differs(name, "the module that was captured", after, "module"), 0, dotted + name)
