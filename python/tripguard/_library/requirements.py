"""The guard tree behind a `Guards` object, without the example that it was made from.

The garbage collector cannot see references that the engine owns. So the engine gets only weak references, and
all that has to stay alive is held here.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tripguard import _core
from tripguard._engine import steps
from tripguard._engine.builder import Built, TreeBuilder
from tripguard._engine.kinds import PRESENT, Described, StepKind
from tripguard._library import changes, routes
from tripguard._library.changes import Difference, Note
from tripguard._library.checks import Scope
from tripguard._library.parts import Part
from tripguard._library.sources import Source
from tripguard._phrases.values import describe


class Listener(Protocol):
    def refresh(self) -> None:
        """Called when guards have been added, or when the guards can never hold again."""


class _Box:
    __slots__ = ("__weakref__", "value")

    def __init__(self, value: object) -> None:
        self.value = value


def _on_death(owner: "weakref.ref[Requirements]", path: str, old: object, _reference: object) -> None:
    if (requirements := owner()) is not None:
        requirements.lose(Difference(path, old, Described("that object has been freed")))


class Requirements(routes.Starts):
    def __init__(self, globals: Scope, slots: Mapping[str, int]) -> None:
        """`slots` maps each local to its index in the frame, which the native call path reads."""
        super().__init__({}, globals)
        self.builder: TreeBuilder[Note] = TreeBuilder()
        self.root = Part(self.builder.root)
        self.lost: list[Difference] = []
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.own_entry: _core.Entry | None = None
        """The entry that `Guards.holds` checks. Each cache has an entry of its own."""
        self._slots = slots
        self._boxes: dict[int, _Box] = {}
        self._held: list[object] = []
        self._built: Built[Note] | None = None

    def local(self, name: str) -> list[StepKind]:
        return [steps.Local(name, self._slots.get(name, 2**31))]

    def held(self, value: object) -> list[StepKind]:
        if _core.is_constant(value):
            return [steps.Constant(value)]
        box = self._boxes.setdefault(id(value), _Box(value))
        return [steps.Constant(weakref.ref(box)), steps.Referent(), steps.Attribute("value")]

    def callable(self, function: Callable[..., object], *arguments: object) -> Any:
        bound = functools.partial(function, *arguments)
        self._held.append(bound)
        return weakref.proxy(bound)

    def rely_on(self, path: str, value: object) -> None:
        """For an object guarded by address: fail for good when it is freed, or else keep it alive."""
        callback = functools.partial(_on_death, weakref.ref(self), path, describe(value))
        self._held.append(changes.weakly(value, callback) or (value,))

    def follow(self, part: Part, route: routes.Route, path: str, example: object = PRESENT) -> Part:
        *first, last = self.lower(route)
        for step in first:
            part = part.step(step, path=path)
        return part.step(last, example, path)

    def find(self, source: Source, example: object = PRESENT) -> Part:
        part = self.root
        for name, route in source._hops:
            part = self.follow(part, route, name, example if name == source.name else PRESENT)
        return part

    def lose(self, change: Difference) -> None:
        """Mark the guards as failed for good, with `change` as the reason."""
        self.lost.append(change)
        self.announce()

    def announce(self) -> None:
        self._built = None
        stale, self.own_entry = self.own_entry, None
        if stale is not None:
            stale.retire()
        for listener in list(self.listeners):
            listener.refresh()

    def _build(self) -> Built[Note]:
        built = self._built = self._built or self.builder.build()
        return built

    def entry(self) -> _core.Entry | None:
        """A new entry for the guards, or None if they can never hold again."""
        entry = _core.Entry(self._build().tree)
        return None if self.lost else entry

    def renew_own_entry(self) -> _core.Entry | None:
        self.own_entry = self.entry()
        return self.own_entry

    def changes(self, locals: Scope) -> list[Difference]:
        return changes.explain(self._build(), locals, *self.lost)
