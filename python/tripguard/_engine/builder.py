"""Collects sources, guards and relations in any order, and builds the engine's tree from them."""

import array
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from tripguard import _core
from tripguard._engine.kinds import GuardKind, RelationKind, StepKind

Note = TypeVar("Note")


class Place(Generic[Note]):
    """The value at the end of one source. Each guard on it has a note, which the engine does not read."""

    __slots__ = ("children", "guards", "kept", "node", "position", "subject")

    node: _core.Node
    position: int

    def __init__(self) -> None:
        self.children: dict[_core.Step, Place[Note]] = {}
        self.guards: dict[_core.Guard, Note] = {}
        self.kept = False
        self.subject: Note | None = None
        """A note on the value itself, for reports of a missing one."""

    def follow(self, step: _core.Step) -> "Place[Note]":
        child = self.children.get(step)
        if child is None:
            child = self.children[step] = Place()
        return child

    def at(self, *steps: StepKind) -> "Place[Note]":
        return functools.reduce(Place.follow, map(StepKind.native, steps), self)

    def require(self, note: Note, guard: GuardKind) -> None:
        self.guards.setdefault(guard.native(), note)


class Failure(NamedTuple):
    what: Literal["step", "guard", "relation"]
    position: int
    number: int
    """The index of the guard in its node, or of the relation in the tree."""
    values: list[Any]
    """The value that failed a guard, or a relation's operands."""


@dataclasses.dataclass(frozen=True)
class Built(Generic[Note]):
    """A finished tree, with tables that map each of its failures to the note of what failed."""

    tree: _core.Tree
    guard_notes: list[Note]
    first_note: Sequence[int]
    relation_notes: list[Note]
    relation_kinds: list[RelationKind]
    subjects: dict[int, Note] = dataclasses.field(default_factory=dict)
    """The `subject` of each place that has one, by position."""

    def failures(self, variables: dict[str, Any], *, exhaustive: bool = True) -> list[Failure]:
        return [Failure(*it) for it in self.tree.failures(variables, exhaustive)]

    def node(self, position: int) -> _core.Node:
        return self.tree.path(position)[-1][1] if position else self.tree.root

    def note(self, position: int, index: int) -> Note:
        return self.guard_notes[self.first_note[position] + index]

    def notes_below(self, position: int) -> list[Note]:
        """The notes of all guards on this value and on its parts."""
        end = position + self.node(position).size
        return self.guard_notes[self.first_note[position] : self.first_note[end]]

    def notes_of(self, failure: Failure) -> list[Note]:
        """The failing guard's note or, if a value is missing, the notes of all guards that needed it."""
        if failure.what == "step":
            return self.notes_below(failure.position)
        return [self.note(*failure[1:3]) if failure.what == "guard" else self.relation_notes[failure.number]]

    def part(self, failure: Failure) -> _core.Tree:
        """A tree of just the step, guard or relation that failed."""
        builder: TreeBuilder[None] = TreeBuilder()

        def place_at(position: int) -> Place[None]:
            path = (step for step, _ in self.tree.path(position))
            return functools.reduce(Place.follow, path, builder.root)

        what, position, index, _ = failure
        if what == "relation":
            operands = self.tree.relations[index].operands
            builder.relate(None, map(place_at, operands), self.relation_kinds[index])
        elif what == "guard":
            place_at(position).guards[self.node(position).guards[index]] = None
        else:
            place_at(position)
        return builder.build().tree


def _is_surroundings(step: _core.Step, child: Place[Any]) -> bool:
    """A light subtree under a constant. At the front of the root, all such share one witness.

    See `src/guard/tree.h`.
    """
    return step.kind == "constant" and child.node.weight <= _core.light_weight


class TreeBuilder(Generic[Note]):
    def __init__(self) -> None:
        self.root: Place[Note] = Place()
        self._relations: list[tuple[Note, list[Place[Note]], RelationKind]] = []

    def relate(self, note: Note, operands: Iterable[Place[Note]], relation: RelationKind) -> None:
        self._relations.append((note, list(operands), relation))

    def build(self, outputs: Sequence[Place[Note]] = ()) -> Built[Note]:
        """Raises OverflowError if the tree is too deep or too large."""
        for place in (*outputs, *(operand for _, operands, _ in self._relations for operand in operands)):
            place.kept = True

        # No recursion here: sources can be deeper than Python's stack.
        places = [self.root]
        for place in places:
            places.extend(place.children.values())
        for place in reversed(places):
            if len(place.children) > 1:  # the light parts first: they are the arguments, and fail soonest
                place.children = dict(sorted(place.children.items(), key=lambda item: item[1].node.weight))
            if place is self.root:
                ambient_first = sorted(place.children.items(), key=lambda it: not _is_surroundings(*it))
                place.children = dict(ambient_first)
            edges = [(step, child.node) for step, child in place.children.items()]
            place.node = _core.Node(list(place.guards), edges, place.kept)

        notes: list[Note] = []
        first_note = array.array("I")
        pending = [self.root]
        while pending:
            place = pending.pop()
            place.position = len(first_note)
            first_note.append(len(notes))
            notes.extend(place.guards.values())
            pending.extend(reversed(place.children.values()))
        first_note.append(len(notes))

        relations = [make([it.position for it in operands]) for _, operands, make in self._relations]
        tree = _core.Tree(self.root.node, relations, [place.position for place in outputs])
        kinds = [kind for _, _, kind in self._relations]
        subjects = {it.position: it.subject for it in places if it.subject is not None}
        return Built(tree, notes, first_note, [note for note, _, _ in self._relations], kinds, subjects)
