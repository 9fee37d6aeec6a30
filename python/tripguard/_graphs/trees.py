"""Turns what is assumed of modules into one of the engine's trees, whose witness then stands for all of it.

The tree may fail where nothing that matters has changed. `differences` has the last word.
"""

import functools
from collections.abc import Iterable

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._graphs.modules import Assumed, Slot
from tripguard._torch.adapter import GLOBAL_HOOKS, GLOBAL_HOOKS_HOME, MODULE_HOOKS

Edge = tuple[_core.Step, _core.Node]
Hooks = tuple[tuple[object, ...], ...]


def _node(required: Iterable[_core.Guard] = (), edges: Iterable[Edge] = ()) -> _core.Node:
    return _core.Node(list(required), list(edges), False)


class _Builder:
    """It makes each node itself, and repeats none: `TreeBuilder` would take longer than the capture."""

    def __init__(self) -> None:
        self.item = functools.cache(lambda key: steps.DictItem(key).native())
        self.same = functools.cache(lambda value: _node([guards.Is(id(value)).native()]))
        self._has = functools.cache(lambda key: guards.DictHas(True, key).native())
        self._fields = steps.InstanceDict().native()
        self._hooks: dict[tuple[tuple[str, ...], Hooks], list[Edge]] = {}

    def hooks(self, keys: tuple[str, ...], hooks: Hooks) -> list[Edge]:
        if (keys, hooks) not in self._hooks:
            required = (guards.DictKeys(it, None) if it else guards.DictLength(0) for it in hooks)
            nodes = (_node([it.native()]) for it in required)
            self._hooks[keys, hooks] = list(zip(map(self.item, keys), nodes, strict=True))
        return self._hooks[keys, hooks]

    def _tensor(self, slot: Slot) -> Edge:
        node = _core.Node([_core.Guard(guards.TensorPlace.name, *slot.place)], [], False)
        for name in reversed(slot.inside):
            node = _node((), [(steps.Attribute(name).native(), node)])
        return self.item(slot.name), node

    def module(self, assumed: Assumed) -> _core.Node:
        item, required = self.item, []
        registries: dict[str, list[Edge]] = {}
        for slot in assumed.slots:
            registries.setdefault(slot.registry, []).append(self._tensor(slot))
        if assumed.children:
            registries["_modules"] = [(item(name), self.module(it)) for name, it in assumed.children.items()]
        for registry, name in assumed.unset:
            if registry:
                registries.setdefault(registry, []).append((item(name), self.same(None)))
            else:  # a module that is given a parameter or a submodule takes the name out of its `__dict__`
                required.append(self._has(name))
        for registry, name, is_there in assumed.strayed:
            if is_there:
                registries.setdefault(registry, []).append((item(name), self.same(None)))
        edges = registries.pop("", [])  # what has become a plain attribute
        for registry, name, is_there in assumed.strayed:
            lacks = guards.DictHas(False, name).native()
            if registry and not is_there:
                edges.append((item(registry), _node([lacks])))
            elif not is_there:
                required.append(lacks)
        edges += [(item(name), _core.Node([], it, False)) for name, it in registries.items()]
        if assumed.members is not None:
            keys = guards.DictKeys(assumed.members, None).native()
            edges.append((item(assumed.members_in), _node([keys])))
        if assumed.training is not None:
            edges.append((item("training"), self.same(assumed.training)))
        if assumed.hooks is not None:
            edges += self.hooks(MODULE_HOOKS, assumed.hooks)
        identity = _core.Guard(guards.Is.name, id(assumed.module()))
        return _core.Node([identity], [(self._fields, _core.Node(required, edges, False))], False)


def entry(roots: Iterable[Assumed], global_hooks: Hooks | None) -> _core.Entry:
    """It knows modules by address, so it must be retired when one of them is freed."""
    builder, referent = _Builder(), steps.Referent().native()
    edges = [
        (steps.Constant(it.module).native(), _node((), [(referent, builder.module(it))])) for it in roots
    ]
    if global_hooks is not None:
        home = steps.Constant(vars(GLOBAL_HOOKS_HOME)).native()
        edges.append((home, _node((), builder.hooks(GLOBAL_HOOKS, global_hooks))))
    whole = _node(
        (), [(steps.Constant(Assumed).native(), _node((), edges))]
    )  # any object will do as the root
    return _core.Entry(_core.Tree(whole, [], []))
