"""Guards all that is reachable from an object."""

import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any, final

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.kinds import Described
from tripguard._library import changes
from tripguard._library.changes import Difference
from tripguard._library.object_guards import ObjectGuards
from tripguard._library.parts import Part
from tripguard._library.requirements import Requirements
from tripguard._library.walk import Walk
from tripguard._phrases.spelling import join

_GONE = Described("freed")


def _on_death(owner: "weakref.ref[Pin]", change: Difference, _reference: object) -> None:
    if (pinned := owner()) is not None and not pinned._lost:
        pinned._lost.append(change)
        for entry in pinned._entries:
            entry.retire()
        for needs in list(pinned._users):
            needs.lose(change)


def _roots(value: object, path: str = "") -> dict[str, object]:
    """The objects to pin, by path. A tuple or bound method is usually a temporary, so its parts are used."""
    if type(value) is types.MethodType:
        return {join(path, name): getattr(value, name) for name in ("__self__", "__func__")}
    if type(value) is tuple and value and not path:
        return {at: root for index, it in enumerate(value) for at, root in _roots(it, f"[{index}]").items()}
    return {path: value}


def _numbered(values: Iterable[object]) -> dict[str, Any]:
    """The locals of one of the walk's trees."""
    return {str(index): it for index, it in enumerate(values)}


@final
class Pin:
    """The guards on all that is reachable from an object. Made by `pin`."""

    __slots__ = ("__weakref__", "_entries", "_held", "_lost", "_paths", "_roots", "_trees", "_users")

    def __init__(self, value: object, /, *, ignore: Iterable[str] = ()) -> None:
        names = frozenset([ignore] if isinstance(ignore, str) else ignore)
        if not all(type(name) is str and "." not in name for name in names):
            raise ValueError("ignore takes the names of attributes, such as 'grad', and no dotted paths")
        self._entries: list[_core.Entry] = []
        self._lost: list[Difference] = []
        self._users: weakref.WeakSet[Requirements] = weakref.WeakSet()
        roots = _roots(value)
        walk = Walk(functools.partial(_on_death, weakref.ref(self)))
        self._trees = walk.run(roots.items(), ObjectGuards(walk, names))
        self._held, self._paths = walk.held, walk.paths
        self._entries.extend(_core.Entry(built.tree) for built in self._trees)
        self._roots = [changes.weakly(root) or (lambda root=root: root) for root in roots.values()]

    def holds(self) -> bool:
        """Whether all is as it was."""
        return self._holds_in(root() for root in self._roots)

    def _holds_in(self, roots: Iterable[object]) -> bool:
        scope = _numbered(roots)
        for entry in self._entries[:-1]:
            if (outputs := entry.outputs(scope)) is None:
                return False
            scope = _numbered(outputs)
        return self._entries[-1].check(scope) and not self._lost

    def changes(self) -> list[Difference]:
        """What differs, each by its dotted path with the old and the new value. Empty if the pin holds."""
        pairs = ((root(), type(root) is weakref.ref) for root in self._roots)
        return self._changes_in(_GONE if it is None and is_weak else it for it, is_weak in pairs)

    def _changes_in(self, roots: Iterable[object]) -> list[Difference]:
        scope = _numbered(roots)
        found: list[Difference] = []
        for built in self._trees:
            found = changes.explain(built, scope)
            outputs = None if found else _core.Entry(built.tree).outputs(scope)
            if outputs is None:
                break
            scope = _numbered(outputs)
        return [it._replace(path=self._paths.spell_out(it.path)) for it in found or self._lost]


def _fits(pinned: Pin, outline: list[str], value: object) -> bool:
    roots = _roots(value)
    return list(roots) == outline and pinned._holds_in(roots.values())


def _differences(pinned: Pin, outline: list[str], path: str, old: object, value: object) -> list[Difference]:
    if list(roots := _roots(value)) != outline:
        return [Difference(path, old, value)]
    return [
        it._replace(path=path + it.path if it.path[:1] in ("", "[") else join(path, it.path))
        for it in pinned._changes_in(roots.values())
    ]


def require_pin(needs: Requirements, pinned: Pin) -> None:
    """Require that a pin which the user has made still holds."""
    if not pinned.holds():
        raise ValueError(f"the pin no longer holds: {next(iter(pinned.changes()), 'it has changed')}")
    pinned._users.add(needs)
    part = needs.follow(needs.root, [steps.Constant(pinned)], "the pin")
    part.require(guards.Predicate(Pin.holds), differ=lambda _path, _old, it: it.changes())


def require_unchanged(needs: Requirements, part: Part, ignore: Iterable[str]) -> None:
    """Require that the value at this place passes the guards of a pin of the example."""
    pinned, outline = Pin(part.value, ignore=ignore), list(_roots(part.value))
    pinned._roots.clear()  # each check passes its own roots; a cache must not keep the example alive
    pinned._users.add(needs)
    guard = guards.Predicate(needs.callable(_fits, pinned, outline))
    part.require(guard, changes.WeakValue(part.value), functools.partial(_differences, pinned, outline))


def pin(value: object, /, *, ignore: Iterable[str] = ()) -> Pin:
    """Guard all that is reachable from a module or any other object, apart from the contents of tensors.

    Attributes with a name in `ignore` may come, go and change, wherever they are.
    """
    return Pin(value, ignore=ignore)
