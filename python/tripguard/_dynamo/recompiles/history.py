"""What the earlier traces of a function have seen, and the miss that is being served."""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch._dynamo import distributed, exc
from torch._functorch import config as aot_config

from tripguard._dynamo import configs
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.strict.framework.assembly import is_relaxed
from tripguard._stats import tally

if TYPE_CHECKING:  # this module is imported on every release, and that one only where it applies
    from tripguard._dynamo.recompiles.sharing import Graph

_MOST_VALUES = 16
_KEEPS_CHANGING = 3
"""A source with fewer values may be a switch, which is worth a kernel for each."""


def is_open(number: Any) -> bool:
    """Whether the trace has left this number symbolic."""
    return type(number) in (torch.SymInt, torch.SymFloat) and bool(number.node.expr.free_symbols)


@dataclasses.dataclass
class History:
    """This lies in Dynamo's state for the function's code, and goes with its entries."""

    values: dict[str, set[Hashable]] = dataclasses.field(default_factory=dict)
    """By the name of a source: its values, sizes or keys, up to a limit."""
    generalised: set[str] = dataclasses.field(default_factory=set)
    refused: set[str] = dataclasses.field(default_factory=set)
    """The sources that a trace has specialised on anyway, or has failed with."""
    breaks: set[int | None] = dataclasses.field(default_factory=set)
    """The offsets of the graph breaks at which traces have ended. None stands for the function's end."""
    free_ids: set[Any] = dataclasses.field(default_factory=set)
    """The compile ids of the entries that took no call of the backend."""
    general_ids: set[Any] = dataclasses.field(default_factory=set)
    """Those of the other entries that have a generalised source."""
    recent: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """The free entries since the backend was last called: the engine's entry, and the module it is for."""
    modules: weakref.WeakValueDictionary[int, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    """The modules that have been among the arguments of a miss, by address."""


@dataclasses.dataclass
class Attempt:
    """One of Dynamo's attempts to trace the frame."""

    translator: Any = None
    chosen: dict[str, Any] = dataclasses.field(default_factory=dict)
    """By name, each source that is being generalised, with a function that says whether that has worked."""
    symbols: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """The nodes that stand for numbers that keep changing, each with its source."""
    unlisted: dict[Any, list[str]] = dataclasses.field(default_factory=dict)
    """The nodes that use those numbers in a way that is not known to be safe, with the sources' names."""
    written: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The containers that are only written to, by the address of their variable."""
    writes: Any = None
    read_strings: set[str] = dataclasses.field(default_factory=set)
    """The names of the strings whose value Dynamo has looked at, and so guards."""
    is_spoiled: bool = False


@dataclasses.dataclass
class Miss:
    """It holds the frame, so it must not be kept."""

    frame: Any
    frame_state: dict[str, Any]
    backend: Any
    history: History
    held: "list[Graph | None]"
    """The graphs of the function's entries. A collection during the trace must not free one that would do."""
    is_past_limit: bool = False
    """Whether stock would give up on the function."""
    may_compile: bool = True
    may_compile_general: bool = True
    gives_up: bool = False
    back_offs: int = 0
    met: dict[str, Hashable] = dataclasses.field(default_factory=dict)
    attempt: Attempt = dataclasses.field(default_factory=Attempt)
    generalised: list[str] = dataclasses.field(default_factory=list)
    graph: "Graph | None" = None
    is_shared: bool = False

    @property
    def generalises(self) -> bool:
        return self.is_past_limit or bool(self.history.generalised)

    def choose_number(self, name: str, number: Any) -> None:
        self.attempt.chosen[name] = lambda: is_open(number)

    def may_call_the_backend(self) -> bool:
        return self.may_compile_general if self.generalised else self.may_compile

    def keeps_changing(self, name: str, value: Hashable) -> bool:
        """Note a source's value, and say whether to generalise it."""
        self.met[name], history = value, self.history
        if not self.generalises or name in history.refused:
            return False
        seen = history.values.get(name, set())
        is_new = bool(seen) and value not in seen
        is_the_last_chance = is_new and not self.may_compile and not history.generalised
        is_restless = len(seen | {value}) >= _KEEPS_CHANGING or is_the_last_chance
        return name in history.generalised or (self.is_past_limit and is_restless)

    def _remember_values(self) -> None:
        for name, value in self.met.items():
            if len(seen := self.history.values.setdefault(name, set())) < _MOST_VALUES:
                seen.add(value)

    def back_off(self, names: list[str]) -> NoReturn:
        """Have Dynamo trace the frame again, with these sources as on stock."""
        self.history.refused.update(names)
        self.attempt.is_spoiled = True  # in case something swallows the error
        self.attempt.translator.speculation_log.clear()
        raise exc.RestartAnalysis(restart_reason="Tripguard could not generalise a value")

    def end(self, outcome: Any, *, is_variant: bool) -> list[str]:
        """Count the entry that has been compiled or loaded. Returns what it is the first to generalise."""
        # The attempt refers back to this, and would keep the call's values until a collection.
        self.attempt = Attempt()
        if not (guarded := outcome and getattr(outcome, "guarded_code", None)):
            return []
        history, manager = self.history, guarded.guard_manager
        manager._tripguard_graph = self.graph
        if managed := entries.managed_entry(manager):
            managed.on_drop.append(functools.partial(vars(manager).pop, "_tripguard_graph"))
        tally.shared_graphs += self.is_shared
        if is_variant:  # those have a budget of their own
            return []
        self._remember_values()
        module = self._new_module()
        if self.graph is None or self.is_shared:
            history.free_ids.add(guarded.compile_id)
            history.recent.append((managed and managed.entry, module))
        else:
            history.recent.clear()
            history.general_ids |= {guarded.compile_id} if self.generalised else set()
        new = [it for it in self.generalised if it not in history.generalised]
        history.generalised.update(new)
        tally.generalised_sources += len(new)
        return new

    def _new_module(self) -> Any:
        """A weak reference to an argument that is a module, if no earlier miss had it."""
        modules = [it for it in self.frame.f_locals.values() if issubclass(type(it), torch.nn.Module)]
        new = [it for it in modules if id(it) not in self.history.modules]
        self.history.modules.update({id(it): it for it in new})
        return weakref.ref(new[0]) if new else None


current = contextvars.ContextVar[Miss | None]("miss", default=None)


def tracing(tx: Any) -> Miss | None:
    """The miss that this translator is tracing for. A backend may start a trace of its own meanwhile."""
    miss = current.get()
    return miss if miss and (root := miss.attempt.translator) and root.output is tx.output else None


def ranks_are_in_step() -> bool:
    """Whether the ranks compile together, and so must not decide apart."""
    syncs_caches = getattr(aot_config, "_sync_cache_decision_cross_ranks", False)
    return bool(distributed.get_compile_pg() or syncs_caches)


def begin(frame: Any, frame_state: dict[str, Any], backend: object) -> Miss | None:
    """None if this miss is to go just as on stock."""
    if ranks_are_in_step() or not configs.backend_name(backend) or is_relaxed(frame.f_code):
        return None
    held = [vars(it.guard_manager).get("_tripguard_graph") for it in entries.live_entries(frame.f_code)]
    history = frame_state.get("_tripguard_history") or frame_state.setdefault("_tripguard_history", History())
    return Miss(frame, frame_state, backend, history, held)


@contextlib.contextmanager
def serving(miss: Miss | None) -> Iterator[None]:
    token = current.set(miss)
    try:
        yield
    finally:
        current.reset(token)
