"""The one record of what a compile assumed. Rules write it while Dynamo traces.

Strict guards, the backend's key, the audit and the cache on disk all read it. The type of each field says how
its assumptions are checked, in this process and after a restart. It holds sources, names and classes, but few
of the user's other objects: a failed compile may linger until the next garbage collection.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch._dynamo import symbolic_convert
from torch._guards import TracingContext

Key = TypeVar("Key")
Source = Any
Address = int


class Guarded(dict[Key, Any]):
    """Assumptions that become strict guards, also in a saved entry. Each maps to the user's stack."""

    def add(self, key: Key) -> None:
        if key not in self:
            self[key] = TracingContext.extract_stack()


class Question(NamedTuple):
    """A call whose result was compiled in. `function` must be reachable by name from a module."""

    words: str
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class AskedOnLoading(dict[object, Question]):
    """Calls whose result is fixed within a process, so they need no guard. Loading repeats each call."""


class Reasons(dict[str, Any]):
    """Why the entry cannot be saved: what nothing can check on loading. Each maps to the user's stack."""

    def add(self, reason: str) -> None:
        self.setdefault(reason, TracingContext.extract_stack())


@dataclasses.dataclass
class BackendKey:
    """Additions to AOTAutograd's cache key, for what the graph's text omits. See `backend_key.py`."""

    texts: set[str] = dataclasses.field(default_factory=set)
    """Facts that change the backend's code, each worded the same in every process where it is true."""
    of_inputs: set[str] = dataclasses.field(default_factory=set)
    """Those of the texts that only a trace can work out. The cache on disk saves them with Dynamo's graph."""
    is_required: bool = False
    """Force a key: the cache on disk needs AOTAutograd's record, which only a graph with a key gets."""
    may_be_shared: bool = True
    awaits_record: list[bool] = dataclasses.field(default_factory=list)
    """For each graph that has been looked up: whether it has been neither found nor put in the cache."""


@dataclasses.dataclass
class Departures:
    """Where a rule has made the trace differ from stock's. An audit needs it to tell what stock would do."""

    guards: set[int] = dataclasses.field(default_factory=set)
    """The addresses of those of Dynamo's guards that stock would not have."""
    unknown: str = ""
    """Why the audit cannot tell which guards stock would have, if it cannot."""


class Scratch:
    """The rules' working notes during one compile. None of them is an assumption."""

    def __init__(self) -> None:
        self.class_requests: set[object] = set()
        self.noted_classes: dict[Address, type] = {}
        self.existing_classes: set[Address] = set()
        """The noted classes that are known to have existed before the trace began."""
        self.class_uses: dict[tuple[Address, str], Any] = {}
        self.folded_functions: set[Address] = set()
        """The functions that Dynamo inlined with no source."""
        self.tensor_classes: dict[Address, type] = {}
        self.tensor_lookups: list[tuple[type, str]] = []
        """The methods of tensors that the backend may call. They are saved with Dynamo's graph."""
        self.checked_classes: dict[Address, type] = {}
        self.namespaces: dict[Address, dict[str, Any]] = {}
        self.slot_tables: dict[tuple[object, Address], tuple[type, object]] = {}
        self.first_sources: dict[Any, Any] = {}
        self.tracked_objects: dict[Source, tuple[type, bool]] = {}
        """For each object that Dynamo tracks: its class, and whether it is written or its identity seen."""
        self.tensor_inputs: dict[Address, tuple[Source, Address, int]] = {}
        """For each input tensor: its source, its fake storage, and its version before the graph."""
        self.seeded_generators: set[Source] = set()
        self.unseeded_generators: dict[Address, object] = {}
        self.watched_items: dict[Address, Any] = {}
        self.blind_builtins: dict[Address, int] = {}
        """For each translator: how many calls it is inside, such as `len`, that cannot show a set's order."""
        self.told_apart: set[Address] = set()
        """The fake tensors whose identity the traced code can see."""
        self.open_regions: list[Any] = []
        self.region_traces: dict[Address, Any] = {}
        self.refusals = 0
        """How often we refused to reuse a nested region's trace where stock would have reused it."""
        self.runs_live = False
        """Whether the backend has returned the graph as it is, so that its Python runs on every call."""
        self.watch: Any = None
        """The object that watches this compile's untraced code."""


class Assumptions:
    def __init__(self) -> None:
        self.checks = Guarded[tuple[Source, Any]]()
        """Each `Check` that needs nothing more of the finished trace, after its source if it has one."""
        # Classes and functions.
        self.classes = Guarded[Address]()  # a metaclass may redefine `==` and `hash`
        self.class_lookups = Guarded[tuple[Address, str]]()
        self.folded_members = Guarded[tuple[Address, str]]()
        """Those of the lookups whose result has no source."""
        self.callables = Guarded[Source]()
        self.inlined_functions = Guarded[tuple[Source, Address]]()
        self.instance_checks = Guarded[tuple[Source, Address]]()
        self.subclass_checks = Guarded[tuple[Address, Address]]()
        # Objects.
        self.absent_attributes = Guarded[tuple[Source, str]]()
        self.present_attributes = Guarded[tuple[Source, str]]()
        self.dict_attributes = Guarded[tuple[Source, str]]()
        self.comparisons = Guarded[tuple[Source, Source, bool]]()
        """Two sources that the code compared, and whether it compared them with `is`."""
        self.folded_slots = Guarded[tuple[Any, ...]]()
        """A comparison or hash in C, then its operands. It is listed after the source of each of those."""
        self.opaque_objects = Guarded[tuple[Source, Address]]()
        """The opaque objects that a method has been given, where Dynamo has run that method itself."""
        self.twins = Guarded[tuple[Source, Source]]()
        self.searched_for = Guarded[tuple[Source, type]]()
        self.module_calls = Guarded[None]()
        # Containers.
        self.absent_keys = Guarded[tuple[Source, object]]()
        self.found_keys = Guarded[tuple[Source, object, Source]]()
        """Keys that `get` has found: the dict's source, the key, and the item's source."""
        self.key_views = Guarded[Source]()
        self.key_sets = Guarded[Source]()
        self.walked_dicts = Guarded[Source]()
        self.walked_keys = Guarded[frozenset[object]]()
        self.walked_sets = Guarded[Source]()
        self.cast_dicts = Guarded[str]()
        # Tensors.
        self.tensor_methods = Guarded[tuple[Source, str]]()
        self.written_storages = Guarded[Address]()
        # The process.
        self.builtins = Guarded[tuple[Address, str]]()
        self.unskipped = Guarded[str]()
        """The sources under which stock would have dropped every guard."""
        self.environment = Guarded[Any]()
        """The environment variables that were read, with their names encoded as `os.environ` stores them."""
        self.torch_state = Guarded[tuple[Any, tuple[Any, ...]]]()
        self.operator_rules = Guarded[str]()
        self.backend_settings = Guarded[Any]()
        self.graph_functions = Guarded[tuple[Source, Address]]()
        """The user's functions that have become nodes of the graph."""
        self.untraced = Guarded[Any]()
        """The facts that untraced code has read."""

        self.questions = AskedOnLoading()
        self.unseen = Reasons()
        """What the compile relied on that no guard can see. An audit reports the function as unaudited."""
        self.of_this_process = Reasons()
        """What has a guard that would mean nothing in another process."""
        self.backend_key = BackendKey()
        self.departures = Departures()
        self.scratch = Scratch()

    def obstacles_to_saving(self) -> Iterator[tuple[str, Any]]:
        """Why the entry cannot be saved, and where. A field of a type that is not listed is a reason too."""
        for name, field in vars(self).items():
            if isinstance(field, Reasons):
                yield from field.items()
            elif field and not isinstance(
                field, Guarded | AskedOnLoading | BackendKey | Departures | Scratch
            ):
                yield f"a restart could not check its {name}", None


def tracer() -> Any:
    """The translator of the frame that this thread is compiling, if any."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def of(output: Any) -> Assumptions:
    """The assumptions of the trace that has this OutputGraph."""
    if (known := vars(output).get("_tripguard_assumed")) is None:
        known = vars(output)["_tripguard_assumed"] = Assumptions()
    return known  # type: ignore[no-any-return]


def assumed() -> Assumptions:
    """The assumptions of the compile that is under way. Outside a compile, a record that nobody reads."""
    try:
        return symbolic_convert.tls.current_tx.output._tripguard_assumed  # type: ignore[no-any-return]
    except AttributeError:
        return of(tx.output) if (tx := tracer()) else Assumptions()


def take(output: Any) -> Assumptions:
    """Take the assumptions off an OutputGraph, which Dynamo keeps for long. What audits need stays."""
    taken = of(output)
    vars(output)["_tripguard_assumed"] = left = Assumptions()
    left.unseen, left.departures = taken.unseen, taken.departures
    return taken
