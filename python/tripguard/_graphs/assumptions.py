"""All that one captured graph assumes. Graphs that assume the same of their modules share that part."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from tripguard import _core
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._graphs import differences, memories, modules, names, pools, trees
from tripguard._graphs.differences import Difference
from tripguard._graphs.memories import Memory
from tripguard._reports.records import Change, Line
from tripguard._torch.adapter import GLOBAL_HOOKS, GLOBAL_HOOKS_HOME

NO_LOCALS: dict[str, Any] = {}


def _on_death(owner: "weakref.ref[Modules]", _reference: object) -> None:
    if (this := owner()) is not None:
        this.deaths += 1
        this.entry.retire()


class Modules:
    """What is assumed of modules, with the entry that checks it."""

    def __init__(self, survey: modules.Survey) -> None:
        self.deaths = 0
        self.entry = trees.entry((), None)
        """It fails until `holds` has built the real one, which is left to the first replay."""
        self.entry.retire()
        self._is_built = False
        on_death = functools.partial(_on_death, weakref.ref(self))
        self.roots = dict.fromkeys(survey.roots(lambda module: weakref.ref(module, on_death)), "")
        """Each with its name."""
        self.storages = survey.storages()
        self._global_hooks = (
            modules.hooks_in(vars(GLOBAL_HOOKS_HOME), GLOBAL_HOOKS) if survey.has_run() else None
        )
        self._kept: list[_core.Storages] = []

    def holds(self) -> bool:
        """If it does not, there may still be no differences."""
        if not self._is_built:
            self._build(self.roots, 0)
        return self.entry.check(NO_LOCALS)

    def _build(self, roots: Iterable[modules.Assumed], deaths: int) -> None:
        self.entry, self._is_built = trees.entry(roots, self._global_hooks), True
        if self.deaths != deaths:
            self.entry.retire()

    def all(self) -> Iterator[tuple[modules.Assumed, str, str]]:
        for root, name in self.roots.items():
            yield from modules.paths(root, name)

    def differences(self, since: int | None) -> list[Difference]:
        found = [
            it for root, name in self.roots.items() for it in differences.of_module(root, name, "", since)
        ]
        if self._global_hooks is not None:
            found += differences.of_global_hooks(self._global_hooks, since)
        return found

    def accept(self) -> None:
        """The entry fails though there is no difference, so build one for things as they are now."""
        deaths, self._kept = self.deaths, []
        self._build([it for root in self.roots for it in self._renewed(root)], deaths)

    def _renewed(self, assumed: modules.Assumed) -> list[modules.Assumed]:
        """What a tree can check of it. If the module has been freed, that is left to those below it."""
        module, children = (
            assumed.module(),
            {name: self._renewed(it) for name, it in assumed.children.items()},
        )
        if module is None:
            return [it for below in children.values() for it in below]
        slots = []
        for slot in assumed.slots:
            registry = next((it for it in names.REGISTRIES if slot.name in modules.registry(module, it)), "")
            tensor = functools.reduce(getattr, slot.inside, differences.current(module, slot.name))
            if (place := _core.place_of(tensor)) and (memory := _core.memory_of(tensor)):
                self._kept.append(_core.Storages([memory[:3]]))  # so that no other storage gets its address
                slots.append(slot._replace(registry=registry, place=place))
        homes = {"": vars(module)} | {it: modules.registry(module, it) for it in names.REGISTRIES}
        unset = tuple((home, name) for home, name in assumed.unset if name in homes[home])
        strayed = tuple(
            (home, name, name in entries)
            for old_home, name in assumed.unset
            if name not in homes[old_home]
            for home, entries in homes.items()
        )
        kept = {name: below[0] for name, below in children.items()}
        return [dataclasses.replace(assumed, slots=slots, children=kept, unset=unset, strayed=strayed)]


@dataclasses.dataclass(eq=False, slots=True)
class Assumptions:
    captured_at: Line | None
    memories: list[Memory]
    storages: _core.Storages
    modules: Modules
    own_pools: list[pools.Pool]
    since: int | None
    """The journal's time at the capture, under `trace_changes`."""

    @never_compile
    def changes(self) -> dict[Change, str]:
        """Each with its key in `state_dict`, or "" if it has none."""
        with torch._C.DisableTorchFunction():
            lost = (
                {}
                if self.storages.holds()
                else {it.key[0]: new for it in self.memories if (new := it.change())}
            )
            found = []
            if not self.modules.holds():
                found = self.modules.differences(self.since)
                if not found and not lost:
                    self.modules.accept()
        changes = {_joined(it.change, lost.get(it.storage)): it.dotted for it in found}
        for it in found:
            lost.pop(it.storage, None)
        for module, path, dotted in self.modules.all() if lost else ():
            for slot in module.slots:
                if change := lost.pop(slot.place[0], None):
                    changes[dataclasses.replace(change, source=names.attribute(path, slot.name))] = (
                        dotted + slot.name
                    )
        changes |= dict.fromkeys(lost.values(), "")
        return {dataclasses.replace(it, relied_on_at=self.captured_at): key for it, key in changes.items()}


def _joined(change: Change, lost: Change | None) -> Change:
    """One record for a tensor that has both left its module and lost its memory."""
    if lost is None:
        return change
    after = f"{change.after}, and its old memory was freed"
    return dataclasses.replace(change, after=after, changed_at=change.changed_at or lost.changed_at)


_shared: weakref.WeakValueDictionary[object, Modules] = weakref.WeakValueDictionary()


def _modules(met: list[tuple[nn.Module, int]], used: list[Memory], recording: _core.Recording) -> Modules:
    survey = modules.Survey(met, {it.key[0]: it.key[1] for it in used}, recording)
    known = _shared.get(key := survey.key())
    # The key has modules by address, and a new one may have got that of one that was freed.
    if known is None or known.deaths or not known.holds():
        _shared.pop(key, None)
        known = _shared[key] = Modules(survey)
    return known


def _name(assumed: Modules, used: list[Memory], stack: names.Stack) -> None:
    """Names the outermost modules, and the tensors that no module holds."""
    roots = {id(root.module()): root for root, name in assumed.roots.items() if not name}
    sought = {it.key[0]: it for it in used if it.name is None and it.key[0] not in assumed.storages}
    if not (roots or sought):
        return
    starts = [(type(it).__name__, it) for root in assumed.roots if (it := root.module()) is not None]
    # It is not worth a long walk to name a stray activation beside a model.
    awaited = {key for key, root in roots.items() if root.slots or root.children} or set(roots)
    for path, value in names.walk(stack, starts):
        if root := roots.pop(id(value), None):
            assumed.roots[root] = path
            awaited.discard(id(value))
        elif memory := sought.pop(_core.storage_of(value), None):
            memory.name = path
        if not (awaited or sought):
            break
    for root in roots.values():
        assumed.roots[root] = type(root.module()).__name__
    for memory in sought.values():
        memory.name = ""


def _follow(assumed: Modules, used: list[Memory]) -> int:
    for table in (it for module, _, _ in assumed.all() for it in differences.followed(module)):
        _core.follow_writes(table)
    for name in GLOBAL_HOOKS:
        _core.follow_writes(vars(GLOBAL_HOOKS_HOME)[name])
    for memory in used:
        memory.follow()
    return _core.write_serial()


def of_capture(
    graph: Any,
    recording: _core.Recording,
    placed: set[pools.Range],
    line: Line | None,
    graphed: object,
    traces: bool,
) -> Assumptions:
    """`graphed` is the module whose `forward` the graph is going to replace, if there is one."""
    with torch._C.DisableTorchFunction():
        stack = names.user_stack()
        rows, own_pools = pools.used_outside(graph, recording, placed)
        used = memories.used_by(rows, stack)
        met = recording.modules()
        # A capture inside a module's own method, as of one piece of a model, may use that module's tensors.
        firsts = (
            variables.get(frame.f_code.co_varnames[0])
            for frame, variables in stack
            if frame.f_code.co_argcount
        )
        met += [(it, modules.READ) for it in firsts if issubclass(type(it), nn.Module)]
        if isinstance(graphed, nn.Module):
            met.append((graphed, modules.CALLED_OUTSIDE))
        assumed = _modules(met, used, recording)
        _name(assumed, used, stack)
        storages = _core.Storages(sorted(it.key for it in used if it.is_checked))
        return Assumptions(
            line, used, storages, assumed, own_pools, _follow(assumed, used) if traces else None
        )
