"""Guards all that is reachable from an object."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, final

from tripguard import _core
from tripguard._engine.kinds import Described
from tripguard._explain.spelling import join
from tripguard._library import changes
from tripguard._library.changes import Difference
from tripguard._library.object_guards import ObjectGuards
from tripguard._library.walk import Walk

_GONE = Described("freed")


def _on_death(
    entries: list[_core.Entry], lost: list[Difference], change: Difference, _reference: object
) -> None:
    if not lost:
        lost.append(change)
        for entry in entries:
            entry.retire()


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

    __slots__ = ("__weakref__", "_entries", "_held", "_lost", "_paths", "_roots", "_stages")

    def __init__(self, value: object, /, *, ignore: Iterable[str] = ()) -> None:
        names = frozenset([ignore] if isinstance(ignore, str) else ignore)
        if not all(type(name) is str and "." not in name for name in names):
            raise ValueError("ignore takes the names of attributes, such as 'grad', and no dotted paths")
        self._entries: list[_core.Entry] = []
        self._lost: list[Difference] = []
        roots = _roots(value)
        walk = Walk(functools.partial(_on_death, self._entries, self._lost))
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
        scope = self._scope()
        for entry in self._entries[:-1]:
            if (outputs := entry.outputs(scope)) is None:
                return False
            scope = {str(index): it for index, it in enumerate(outputs)}
        return self._entries[-1].check(scope) and not self._lost

    def changes(self) -> list[Difference]:
        """What differs, each by its dotted path with the old and the new value. Empty if the pin holds."""
        scope = self._scope()
        freed = [name for name, it in scope.items() if it is None and type(self._roots[name]) is weakref.ref]
        scope.update(dict.fromkeys(freed, _GONE))
        found: list[Difference] = []
        for stage in self._stages:
            found = changes.distinct(changes.explain(stage.built, stage.subjects, scope))
            outputs = None if found else _core.Entry(stage.built.tree).outputs(scope)
            if outputs is None:
                break
            scope = {str(index): it for index, it in enumerate(outputs)}
        return [it._replace(path=self._paths.spell_out(it.path)) for it in found or self._lost]


def _itself(value: object) -> object:
    return value


def pin(value: object, /, *, ignore: Iterable[str] = ()) -> Pin:
    """Guard all that is reachable from a module or any other object, apart from the contents of tensors.

    Attributes with a name in `ignore` may come, go and change, wherever they are.
    """
    return Pin(value, ignore=ignore)
