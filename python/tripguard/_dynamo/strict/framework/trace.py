"""A finished trace, as the makers of strict guards see it."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import guards as dynamo_guards
from torch._dynamo import source as sources
from torch._guards import ChainedSource

from tripguard._dynamo import assumptions


class _Unreachable:
    """The class of UNREACHABLE. No test of a value's type can mistake it for one of the user's."""


UNREACHABLE: Any = _Unreachable()

# Values that exist only while tracing, or only inside the rewritten code.
_TRANSIENT = {"CONSTANT", "RANDOM_VALUE", "EPHEMERAL", "BACKWARD_STATE", "SHAPE_ENV"}
_TRANSIENT |= {"SYNTHETIC_LOCAL", "TEMP_LOCAL"}


class SourceValues:
    """Evaluates sources in the frame that Dynamo is compiling."""

    def __init__(self, output: Any) -> None:
        self._scope = {"L": output.local_scope, "G": output.global_scope}
        self._helpers = dict(dynamo_guards._get_closure_vars())
        self._values: dict[Any, Any] = {}
        self._found: dict[int, tuple[Any, Any]] = {}  # by the source's id, which the pair keeps in use

    def of(self, source: Any) -> Any:
        """What a guard would find at `source`, or UNREACHABLE if no guard can go there."""
        if (known := self._found.get(id(source))) is None:
            known = self._found[id(source)] = source, self._evaluate(source)
        return known[1]

    def _evaluate(self, source: Any) -> Any:
        if not takes_guards(source):
            return UNREACHABLE
        try:
            if hasattr(source, "get_value"):  # it is absent in PyTorch 2.10
                return source.get_value(self._scope, self._helpers, self._values)
            return eval(source.name, self._scope, self._helpers)
        except Exception:
            # Dynamo also gives sources to attributes that only the traced code itself will create.
            return UNREACHABLE


class Trace:
    def __init__(self, output: Any) -> None:
        self.output = output
        self.guards: list[Any] = list(output.guards)
        self.assumed = assumptions.take(output)
        self.value = SourceValues(output).of
        self._by_name: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
        self._by_kind: dict[str, list[Any]] = collections.defaultdict(list)
        for guard in self.guards:
            self._by_name[guard.name].setdefault(kind := guard.create_fn_name(), []).append(guard)
            self._by_kind[kind].append(guard)

    def of_kind(self, *kinds: str) -> list[Any]:
        """All of PyTorch's own guards of these kinds."""
        return [guard for kind in kinds for guard in self._by_kind[kind]]

    def stock_guards(self, source: Any, *kinds: str) -> list[Any]:
        """PyTorch's own guards of these kinds on a source."""
        try:
            by_kind = self._by_name.get(source.name, {})
        except NotImplementedError:  # it has no name
            return []
        return [guard for kind in kinds for guard in by_kind.get(kind, ())]

    def mark_strict(self, is_ours: Callable[[Any], bool]) -> None:
        """Mark as strict those of Dynamo's guards that exist only because a rule changed how it traces."""
        self.assumed.departures.guards.update(id(it) for it in self.output.guards if is_ours(it))
        for index, guard in enumerate(self.guards):
            if is_ours(guard):
                create: Any = functools.partial(guard.create_fn)
                create.is_strict = True
                self.guards[index] = dataclasses.replace(guard, create_fn=create)

    def is_guarded(self, source: Any) -> bool:
        return source.name in self._by_name


def names_along(source: Any) -> list[str]:
    """The names of a source and of those that lead to it."""
    names = []
    while source is not None:
        with contextlib.suppress(NotImplementedError):
            names.append(source.name)
        source = getattr(source, "base", None)
    return names


def takes_guards(source: Any) -> bool:
    while isinstance(source, ChainedSource):
        if isinstance(source, sources.SkipGuardSource):
            return False
        source = source.base
    try:
        return bool(source.name) and source.guard_source.name not in _TRANSIENT
    except (AttributeError, NotImplementedError):
        return False


GuardMaker = Callable[[Trace], Iterator[Any]]
