"""Guards all that is reachable from an object."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, final

from tripguard import _core
from tripguard._engine import guards
from tripguard._engine.kinds import Described
from tripguard._library import changes
from tripguard._library.changes import Difference, Note, Spot
from tripguard._library.object_guards import ObjectGuards
from tripguard._library.requirements import Requirements
from tripguard._library.walk import Walk
from tripguard._phrases.spelling import join

_GONE = Described("freed")


def _on_death(
    entries: list[_core.Entry],
    lost: list[Difference],
    users: "weakref.WeakSet[Requirements]",
    change: Difference,
    _reference: object,
) -> None:
    if not lost:
        lost.append(change)
        for entry in entries:
            entry.retire()
        for needs in list(users):
            needs.lose(change)


def _roots(value: object, path: str = "") -> list[tuple[str, object]]:
    """A tuple or a bound method is made for the occasion and cannot change, so its parts stand for it."""
    if type(value) is types.MethodType:
        return [(join(path, name), getattr(value, name)) for name in ("__self__", "__func__")]
    if type(value) is tuple and value and not path:
        return [root for index, it in enumerate(value) for root in _roots(it, f"[{index}]")]
    return [(path, value)]


@final
class Pin:
    """What `pin` gives."""

    __slots__ = ("__weakref__", "_entries", "_held", "_lost", "_paths", "_roots", "_stages", "_users")

    def __init__(self, value: object, /, *, ignore: Iterable[str] = ()) -> None:
        names = frozenset([ignore] if isinstance(ignore, str) else ignore)
        if not all(type(name) is str and "." not in name for name in names):
            raise ValueError("ignore takes the names of attributes, such as 'grad', and no dotted paths")
        self._entries: list[_core.Entry] = []
        self._lost: list[Difference] = []
        self._users: weakref.WeakSet[Requirements] = weakref.WeakSet()
        roots = _roots(value)
        walk = Walk(functools.partial(_on_death, self._entries, self._lost, self._users))
        self._stages = walk.run(roots, ObjectGuards(walk, names))
        self._held, self._paths = walk.held, walk.paths
        self._entries.extend(_core.Entry(stage.built.tree) for stage in self._stages)
        self._roots: dict[str, Callable[[], object]] = {
            str(index): changes.weakly(root) or functools.partial(_itself, root)
            for index, (_, root) in enumerate(roots)
        }

    def _scope(self) -> dict[str, Any]:
        return {name: root() for name, root in self._roots.items()}

    def holds(self) -> bool:
        """Whether all is as it was."""
        return self._holds_in(self._scope())

    def _holds_in(self, scope: dict[str, Any]) -> bool:
        for entry in self._entries[:-1]:
            if (outputs := entry.outputs(scope)) is None:
                return False
            scope = {str(index): it for index, it in enumerate(outputs)}
        return self._entries[-1].check(scope) and not self._lost

    def changes(self) -> list[Difference]:
        """What differs, each by its dotted path with the old and the new value. Empty if the pin holds."""
        scope = self._scope()
        freed = [name for name, it in scope.items() if it is None and type(self._roots[name]) is weakref.ref]
        return self._changes_in(scope | dict.fromkeys(freed, _GONE))

    def _changes_in(self, scope: dict[str, Any]) -> list[Difference]:
        found: list[Difference] = []
        for stage in self._stages:
            found = changes.distinct(changes.explain(stage.built, stage.subjects, scope))
            outputs = None if found else _core.Entry(stage.built.tree).outputs(scope)
            if outputs is None:
                break
            scope = {str(index): it for index, it in enumerate(outputs)}
        return [it._replace(path=self._paths.spell_out(it.path)) for it in found or self._lost]


def _outline(value: object) -> list[str]:
    return [path for path, _ in _roots(value)]


def _scope_of(value: object) -> dict[str, Any]:
    return {str(index): root for index, (_, root) in enumerate(_roots(value))}


def _fits(pinned: Pin, outline: list[str], value: object) -> bool:
    return _outline(value) == outline and pinned._holds_in(_scope_of(value))


def _differences(pinned: Pin, outline: list[str], path: str, old: object, value: object) -> list[Difference]:
    if _outline(value) != outline:
        return [Difference(path, old, value)]
    return [
        it._replace(path=path + it.path if it.path[:1] in ("", "[") else join(path, it.path))
        for it in pinned._changes_in(_scope_of(value))
    ]


def require_pin(needs: Requirements, pinned: Pin) -> None:
    """The guards need a pin that the user has made."""
    if not pinned.holds():
        raise ValueError(f"the pin no longer holds: {next(iter(pinned.changes()), 'it has changed')}")
    pinned._users.add(needs)
    place = needs.follow(needs.builder.root, needs.held(pinned), "the pin")
    note = Note("the pin", differ=lambda _path, _old, it: it.changes())
    place.require(note, guards.Predicate(Pin.holds))


def require_unchanged(
    needs: Requirements, place: Spot, path: str, example: object, ignore: Iterable[str]
) -> None:
    """The guards need whatever is at this place to pass for a pin of the example."""
    pinned, outline = Pin(example, ignore=ignore), _outline(example)
    pinned._roots.clear()  # each check brings its own, and a cache must not keep the example alive
    pinned._users.add(needs)
    note = Note(path, changes.WeakValue(example), functools.partial(_differences, pinned, outline))
    place.require(note, guards.Predicate(needs.callable(_fits, pinned, outline)))


def _itself(value: object) -> object:
    return value


def pin(value: object, /, *, ignore: Iterable[str] = ()) -> Pin:
    """Guard all that is reachable from a module or any other object, apart from the contents of tensors.

    Attributes with a name in `ignore` may come, go and change, wherever they are.
    """
    return Pin(value, ignore=ignore)
