"""Walks all that is reachable from some objects, and guards each part where it is first met."""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import Built, TreeBuilder
from tripguard._engine.kinds import Described
from tripguard._library import changes
from tripguard._library.changes import Difference, Note, WeakValue
from tripguard._library.parts import Part
from tripguard._library.paths import Abbreviations
from tripguard._objects.lookups import FROZEN_DICTS
from tripguard._phrases.spelling import join
from tripguard._phrases.values import describe
from tripguard._torch import pytorch

# The engine limits a tree's depth, so a longer chain of objects continues in another tree.
_DEEPEST = 400
# These are guarded by their contents, and by identity only if the walk reaches them twice.
_BY_CONTENTS = (
    *(list, tuple, dict, set, frozenset, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, types.MethodType, types.MappingProxyType, slice, *FROZEN_DICTS),
)


def _of_class(path: str, old: tuple[Note, WeakValue, int], value: object) -> list[Difference]:
    former, kind, address = old
    if id(value) == address and former.recall() is value:
        return [Difference(join(path, "__class__"), kind.recall(), type(value))]
    return [Difference(path, former.recall(), value)]


class Walk:
    def __init__(self, on_death: Callable[[Difference, object], None]) -> None:
        """`on_death` is called when an object that is guarded by its address is freed."""
        self.held: list[object] = []
        self.paths = Abbreviations()
        self._on_death = on_death
        self._pending: collections.deque[Part] = collections.deque()
        self._first: dict[int, Part] = {}
        self._relied_on: dict[int, object] = {}
        self._classes: dict[int, WeakValue] = {}
        self._done: set[object] = set()

    def run(self, roots: Iterable[tuple[str, object]], open_up: Callable[[Part], None]) -> list[Built[Note]]:
        """Build the trees. `open_up` is called to guard the contents of each object.

        The locals of each tree, named by number, are the roots or the outputs of the tree before.
        """
        trees: list[tuple[TreeBuilder[Note], list[Part]]] = []
        starts = list(roots)
        while starts:
            builder, postponed = TreeBuilder[Note](), list[Part]()
            begin = self._pending.append if trees else self.visit  # an output has been visited already
            for index, (path, value) in enumerate(starts):
                begin(Part(builder.root).step(steps.Local(str(index), 0), value, path))
            while self._pending:
                part = self._pending.popleft()
                if part.depth < _DEEPEST:
                    open_up(part.named(self.paths.shorten(part.path)))
                else:
                    postponed.append(part)
            trees.append((builder, postponed))
            starts = [(it.path, it.value) for it in postponed]
        # A later tree can add a guard to an earlier one, so nothing is built until now.
        return [builder.build([it.place for it in outputs]) for builder, outputs in trees]

    def once(self, task: object) -> bool:
        """True the first time that it is called with this `task`."""
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def visit(self, part: Part) -> None:
        """Guard the value, and queue it so that its contents are guarded too."""
        value, kind = part.value, type(part.value)
        if _core.is_constant(value):
            part.require_constant()
        elif (first := self._first.setdefault(id(value), part)) is part:
            if id(kind) not in self._classes:
                self._classes[id(kind)] = WeakValue(kind)
                self._rely_on(kind, join(part.path, "__class__"))
            old = (part.place.subject, self._classes[id(kind)], id(value))
            part.require(guards.Type(id(kind)), old, _of_class, covers=True)
            if kind not in _BY_CONTENTS:
                self.identify(part)
            self._pending.append(part)
        elif first.place is not part.place:
            self.identify(first)
            self.identify(part)

    def identify(self, part: Part) -> None:
        """Guard a constant's value or an object's identity, but not its contents."""
        if _core.is_constant(part.value):
            part.require_constant()
        else:
            self._rely_on(part.value, part.path)
            part.require_address()

    def _rely_on(self, value: object, path: str) -> None:
        """Make sure that a new object which reuses this one's address cannot pass its guards."""
        if id(value) in self._relied_on:
            return
        self._relied_on[id(value)] = value
        change = Difference(path, describe(value), Described("another object"))
        reference = changes.weakly(value, functools.partial(self._on_death, change))
        if reference is not None:
            self.held.append(reference)
        elif _is_leaf(value):
            self.held.append(value)
        # Anything else is also guarded by its contents, which the new object would have to match.


def _is_leaf(value: object) -> bool:
    """Whether holding it keeps no other object alive: `object()`, a date, a NumPy scalar."""
    if pytorch.is_tensor(value) or pytorch.is_array(value) or type(value) in weakref.ProxyTypes:
        return False
    return type(value) not in (*_BY_CONTENTS, bytearray) and not gc.get_referents(value)
