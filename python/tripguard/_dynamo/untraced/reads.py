"""The reads of untraced code, as a graph of objects, and the facts that follow from it.

A read counts only if its owner is *known*: a root, or the value of an earlier read. So the objects that the
code makes, and the fake tensors that it is given, leave no trace.
"""

import collections
import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._guards import TracingContext

from tripguard import _core
from tripguard._dynamo.untraced import facts, steps
from tripguard._dynamo.untraced.facts import Claim, Fact, Path
from tripguard._dynamo.untraced.steps import ANSWERS, Step

# What a compile makes. Code may leave one in a cache of its own, where no later call can use it.
_STAND_INS = (torch._subclasses.FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, torch.fx.Proxy)
_KINDS_OF_FAKE = (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)


class Use(enum.Enum):
    """What code has done with a value before it stored another in its place."""

    FOUND_UNSET = enum.auto()  # `if not o.k`, or `if o.k == -1` where that is true
    BOUNDED = enum.auto()  # `if o.k < 2`, or `max(o.k, 2)`
    FOUND_OUTDATED = enum.auto()  # `if cache.rank != x.ndim` where that is true
    COMPUTED_WITH = enum.auto()  # `stats.calls += 1`


@dataclasses.dataclass(eq=False, slots=True)
class Read:
    """One place that code has touched. It runs once when Dynamo adds its node, and again in the backend."""

    owner: Any
    step: Step
    key: Any
    value: Any
    """From before the code first touched it."""
    stack: Any
    first_run: int = 0
    last_run: int = 0
    latest: Any = None
    """The value when it was last touched."""
    uses: int = 0
    """With none, it counts only as the way to other reads."""
    written_in: int | None = None
    """The last run that stored to it."""
    changed_in: int | None = None
    """The last run that changed it, by a store or in C."""
    is_read_first: bool = False
    used_as: frozenset[Use] = frozenset()

    def see(self, value: Any) -> None:
        if value is not self.latest and not steps.is_same(self.step, self.latest, value):
            self.latest, self.changed_in = value, self.last_run

    @property
    def is_outdated_memo(self) -> bool:
        return Use.FOUND_OUTDATED in self.used_as and self.used_as.isdisjoint((Use.FOUND_UNSET, Use.BOUNDED))

    @property
    def is_first_use(self) -> bool:
        """The code found it empty. If it has a value in the end, that is a setting made on first use."""
        return self.is_read_first and steps.is_empty(self.value) and not self.is_outdated_memo

    def has_settled(self, memo_runs: set[int | None]) -> bool:
        """Whether the code has given it a value that it then leaves alone, unlike a counter's.

        What a run stores beside a memo of its input is left out: each graph would undo another's guard.
        """
        is_kept = self.changed_in != self.last_run
        may_be_kept = is_kept or (self.first_run == self.last_run and Use.COMPUTED_WITH not in self.used_as)
        if Use.FOUND_UNSET in self.used_as:
            return may_be_kept
        if not self.is_read_first or not self.uses or self.changed_in in memo_runs:
            return False
        return may_be_kept


def _is_for_the_compile(read: Read) -> bool:
    """Whether it is of a stand-in, or of what the code has stored for the class of one."""
    is_by_class = (
        read.written_in is not None and isinstance(read.key, type) and issubclass(read.key, _KINDS_OF_FAKE)
    )
    return is_by_class or issubclass(type(read.latest), _STAND_INS)


class Reads:
    def __init__(self) -> None:
        self.known: dict[int, Any] = {}
        self.made: dict[int, Any] = {}
        """The functions and classes that the code has made."""
        self.ran: set[int] = set()
        """The known functions that have run. Of those, only the code and what that has read matter."""
        self.pinned: set[int] = set()
        """The known objects whose identity the code has relied on."""
        self.found: set[int] = set()
        """The known objects that the code has found in a container. Both ways to one must go on meeting."""
        self.run = 0
        self.stack: Any = None
        """The user's, for this run."""
        self.recent: list[Read] = []
        """Each use, since whoever cares last emptied this."""
        self.kept_facts: list[Fact] | None = None
        """The result of `facts`, until the code touches something again."""
        self._unwritten: dict[int, list[Read]] = {}
        """The reads that are new in this run, by the address of their value."""
        self._roots: dict[int, Any] = {}
        self._namespaces: set[int] = set()
        self._reads: dict[int, dict[object, Read]] = collections.defaultdict(dict)

    def start_run(self) -> None:
        self.run, self.stack, self._unwritten = self.run + 1, None, {}

    def note_use(self, use: Use, *values: object) -> None:
        for value in values:
            for read in self._unwritten.get(id(value), ()):
                if read.written_in is None:
                    read.used_as |= {use}

    def add_root(self, value: object, name: object = None, *, is_namespace: bool = False) -> None:
        """`name` is for another process. Without one, a way from another root is preferred."""
        self.known[id(value)] = value
        self._roots[id(value)] = self._roots.get(id(value)) or name
        if is_namespace:
            self._namespaces.add(id(value))

    def pin(self, value: object, step: Step = "identity") -> None:
        """With "version", a tensor must keep its values too."""
        if issubclass(type(value), torch.Tensor):  # a guard on its identity would hold a weak reference to it
            if id(value) in self.known:
                self.read(value, step, steps.storage_key(value))
        elif id(value) in self.known:
            self.pinned.add(id(value))
            self.kept_facts = None

    def learn(self, value: object) -> None:
        if facts.claim_of(value) != "exact" and not issubclass(type(value), _STAND_INS):
            self.known[id(value)] = value

    def read(
        self, owner: Any, step: Step, key: Any = None, *, is_used: bool = True, value: Any = None
    ) -> Any:
        """Gives the value. A read of what this run has itself written is no assumption."""
        now = steps.take(step, key, owner) if value is None else value
        if id(owner) not in self.known:
            return now
        read = self._at(owner, step, key, now)
        now = read.latest  # some steps make an equal object each time
        if is_used and (read.written_in != self.run or read.is_first_use):
            if not read.is_read_first and read.written_in is None:
                read.is_read_first = True
                self._unwritten.setdefault(id(now), []).append(read)
            read.uses += 1
            self.recent.append(read)
        if step not in ANSWERS:
            self.learn(now)
        return now

    def write(self, owner: Any, step: Step, key: Any, value: object) -> None:
        if id(owner) in self.known:
            self._at(owner, step, key, steps.take(step, key, owner)).written_in = self.run
            self.learn(value)

    def _at(self, owner: Any, step: Step, key: Any, value: Any) -> Read:
        place = step, type(key), None if step in ("version", "identity") else key
        if (read := self._reads[id(owner)].get(place)) is None:
            self.stack = self.stack or TracingContext.extract_stack()
            read = self._reads[id(owner)][place] = Read(owner, step, key, value, self.stack, self.run)
            read.latest = value
        read.see(value)
        read.last_run, self.kept_facts = self.run, None
        return read

    def has_own_state(self) -> bool:
        """Whether the code has changed a value that it had read, other than to fill it in."""
        reads = (it for by_place in self._reads.values() for it in by_place.values())
        changed = (
            it for it in reads if not steps.is_same(it.step, it.value, steps.take(it.step, it.key, it.owner))
        )
        return any(it.is_read_first and not it.is_first_use for it in changed)

    def _lasting(self) -> list[Read]:
        """Without the code's own state: what it has changed for good, as it does a counter.

        A setting that it has made stays, with its new value, and so does all else that the same run has
        stored. In `if not loaded: gain, loaded = load(), True`, both are settings from then on.
        """
        reads = [it for by_place in list(self._reads.values()) for it in by_place.values()]
        for it in reads:
            it.see(steps.take(it.step, it.key, it.owner))
        changed = dict.fromkeys(it for it in reads if not steps.is_same(it.step, it.value, it.latest))
        memo_runs = {it.written_in for it in changed if it.is_outdated_memo} - {None}
        settings = {it for it in changed if it.is_first_use or it.has_settled(memo_runs)}
        first_runs = {it.written_in for it in settings if it.is_first_use or Use.FOUND_UNSET in it.used_as}
        lasting = [it for it in reads if it not in changed]
        for it in changed:
            if it in settings or (it.written_in in first_runs - {None} and not it.is_read_first):
                lasting.append(dataclasses.replace(it, uses=1))
            elif it.step == "contents" and it.uses and type(it.value) is type(it.latest):
                # A setting may lie beside a counter.
                is_dict = type(it.value) is dict
                for key, value in it.value.items() if is_dict else enumerate(it.value):
                    item = dataclasses.replace(it, step="key" if is_dict else "index", key=key, value=value)
                    item.latest = steps.take(item.step, key, it.owner)
                    lasting += [item] * steps.is_same("key", value, item.latest)
        return [it for it in lasting if not _is_for_the_compile(it)]

    def facts(self) -> Iterator[Fact]:
        """Each comes after the fact about its parent."""
        below, above = collections.defaultdict(list), collections.defaultdict(list)
        for read in (lasting := self._lasting()):
            below[id(read.owner)].append(read)
            above[id(read.latest)].append(id(read.owner))
        pending, matter = [*self.ran, *self.found, *(id(it.owner) for it in lasting if it.uses)], set()
        while pending:
            if (address := pending.pop()) not in matter:
                matter.add(address)
                pending += above[address]
        first: dict[int, Path] = {}
        named = [it for it, name in self._roots.items() if name is not None]
        for roots in (named, *([it] for it in self._roots)):
            queue = [
                self._path(self.known[it], name=self._roots[it])
                for it in roots
                if it in matter and it not in first
            ]
            first |= {id(it.value): it for it in queue}
            yield from (Fact(it, self._claim_of_root(it)) for it in queue)
            for parent in queue:
                for read in below[id(parent.value)]:
                    leads_on = id(read.latest) in matter and read.step not in ANSWERS
                    if read.uses or leads_on:
                        path = self._path(read.latest, parent, read.step, read.key)
                        other = first.setdefault(id(read.latest), path) if leads_on else None
                        queue += [path] * (other is path)
                        was_empty = read.is_first_use and read.latest is not read.value
                        yield self._fact(path, other)._replace(was_empty=was_empty, stack=read.stack)

    def _path(self, value: Any, *way: Any, name: object = None) -> Path:
        is_held = facts.is_held_by_guards(value) or id(value) in self._namespaces
        return Path(value, *way, name=name, is_held=is_held)  # type: ignore[misc]

    def _claim_of_root(self, path: Path) -> Claim:
        is_an_instance = not path.is_held and facts.claim_of(path.value) == "type"
        return "code" if id(path.value) in self.ran else "type" if is_an_instance else "nothing"

    def _fact(self, path: Path, first: Path | None) -> Fact:
        value = path.value
        if path.step in ANSWERS:
            return Fact(path, "exact")
        if path.is_held or (id(value) in self.pinned and not _core.is_constant(value)):
            return Fact(path, "nothing" if path.step in ("type", "dict") else "same")
        if first is not None and first is not path:
            return Fact(path, "exact") if _core.is_constant(value) else Fact(path, "alias", first)
        if path.step in ("dict", "copy", "entries") or type(value) is types.CellType:
            return Fact(path, "nothing")
        is_whole = path.step == "call" and _core.is_constant(value)
        return Fact(path, "code" if id(value) in self.ran else "exact" if is_whole else facts.claim_of(value))
