"""`nested_compile_region`: stock lends one layer's trace to the next, and then guards only the first layer.

Here a trace is lent only if all that is assumed of the first layer holds of the next. Those guards and
assumptions are then *moved*: `layers[0].gain` is guarded at `layers[5].gain` too. Otherwise the layer
is traced.
"""

import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import CompileContext, Guard, Source
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_arg

from tripguard._dynamo import operators
from tripguard._dynamo.assumptions import Guarded
from tripguard._engine import guards
from tripguard._objects.lookups import instance_dict

from ..framework import PASS, Patches, assumed, manifest, traces_strictly
from ..framework.trace import names_along
from . import graph_nodes, graph_writes, values


def _attribute(value: Any, name: str) -> object:
    if isinstance(value, torch.Tensor):  # `vars` would give it a dict for good
        return guards.NoOwnAttribute(name).native()(value)
    is_slot = type(getattr(type(value), name, None)) is types.MemberDescriptorType
    return hasattr(value, name) if is_slot else name in instance_dict(value)


# What the assumptions in each field of the record read of a value. For any other field, the layers must have
# the very same object.
_READS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(
        ("absent_attributes", "present_attributes", "dict_attributes", "tensor_methods"), _attribute
    ),
    **dict.fromkeys(("key_sets", "walked_dicts", "walked_sets", "key order"), list),
    **dict.fromkeys(("absent_keys", "found_keys"), lambda table, key, *_: key in table),
    "callables": type,  # `_is_alike` compares them
    "inlined_functions": lambda function, _: (function.__code__, id(function.__globals__)),
    "instance_checks": lambda value, target: isinstance(value, assumed().scratch.checked_classes[target]),
}
_RELATIONS = ("comparisons", "twins", "DUPLICATE_INPUT")
# What holds of an argument that has no source, given an equal `_Call.signature`.
_IN_THE_SIGNATURE = (
    "TENSOR_MATCH",
    "TYPE_MATCH",
    "CONSTANT_MATCH",
    "EQUALS_MATCH",
    "tensor_methods",
    "built",
)


class _Differs(Exception):
    """A region's earlier trace does not fit this call."""


def _require(condition: object) -> None:
    if not condition:
        raise _Differs


@dataclasses.dataclass
class _Call:
    """One call of a region."""

    given: list[Any]
    """The variables of the function and its arguments. `describe` appends the arguments' pytree leaves."""
    arguments: tuple[Any, Any]
    names: set[str] = dataclasses.field(default_factory=set)
    """The names of the attributes that the region's trace has read, of any object."""
    loaded: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    """Each value that the region's trace has had on the stack, with the instruction that put it there."""
    may_be_lent: bool = True
    signature: object = None
    facts: list[tuple[str, tuple[Any, ...], Any]] = dataclasses.field(default_factory=list)
    """What is assumed of `given`: a kind of guard or a field, a key, and the guard or the user's stack."""

    @property
    def sources(self) -> list[Any]:
        return [it.source for it in self.given]

    def describe(self, tx: Any, fingerprint: Any) -> None:
        if self.signature is not None:
            return
        self.given = [it.realize() for it in self.given] + [it.realize() for _, it in fingerprint.flat_vts]
        self.may_be_lent &= not fingerprint.has_unknown
        tx.output.save_global_state(state := dict[str, Any]())
        modes = [id(it) for it in tx.symbolic_torch_function_state.mode_stack]
        addresses = [id(_fake(it) if isinstance(it, TensorVariable) else it) for it in self.given]
        repeats = [
            addresses.index(at) for at, it in zip(addresses, self.given, strict=True) if _is_object(it)
        ]
        function = self.given[0].source is None and addresses[0]
        leaves = [_describe(it) for it in self.given]
        settings = [value for _, value in state.values()]
        self.signature = function, leaves, repeats, str(fingerprint.treespec), modes, settings


def _fake(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _is_object(variable: Any) -> bool:
    return isinstance(variable, TensorVariable | UserDefinedObjectVariable)


def _describe(variable: Any) -> object:
    if isinstance(variable, TensorVariable):
        it = _fake(variable)
        return variable.python_type(), str((it.shape, it.stride(), it.dtype, it.device, it.requires_grad))
    value = vars(variable).get("value", vars(variable).get("sym_num", ...))
    is_constant = values.is_plain(value) or isinstance(
        value, enum.Enum | torch.SymInt | torch.SymFloat | torch.SymBool
    )
    return type(value), is_constant and repr(value)


def install(patches: Patches) -> None:
    @functools.cache
    def follow_each_instruction() -> None:
        """These run so often that only a program with regions pays for them."""
        patches.before(manifest.VALUE_PUSHED, _pushed)
        patches.before(manifest.WRITE_SOUGHT, _attribute_read)

    patches.around(manifest.REGION_CALL, _calling)
    patches.before(manifest.REGION_CALL, lambda *_, **__: follow_each_instruction())
    patches.before(manifest.CONSTANT_RESULT, _run_by_dynamo)
    patches.before(manifest.REGION_REUSE, _traced)
    patches.around(manifest.REGION_SAVED, _saving)
    patches.instead(manifest.REGION_MATCHED, _matched)
    patches.around(manifest.REGION_FOUND_BY_HASH, _found_by_hash)
    patches.before(manifest.REGION_STAMPED, _stamping)
    patches.around(manifest.REGIONS_MERGED, _are_same)


def _are_same(original: Any, name: str, *graphs_and_mode: Any) -> bool:
    """Whether two graphs may be merged. Stock compares their constants by `==`, which takes 0.0 for -0.0."""
    nodes = (it.graph.nodes for it in graphs_and_mode[:2])
    first, second = (
        [repr(map_arg((it.args, it.kwargs), type)) for it in graph if it.op != "placeholder"]
        for graph in nodes
    )
    return first == second and bool(original(name, *graphs_and_mode))


def _open_calls() -> list[_Call]:
    return assumed().scratch.open_regions


def _calling(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not traces_strictly(tx):
        return original(variable, tx, args, kwargs)
    # Stock drops the guards on what a `reuse_hash_fn` reads, even if the region goes on to read the same.
    vars(tx.output.tracing_context.guards_context)["skip_guard_install"] = contextlib.nullcontext
    (calls := _open_calls()).append(call := _Call([*args, *kwargs.values()], (args[1:], kwargs)))
    try:
        return original(variable, tx, args, kwargs)
    finally:
        calls.pop()
        if calls:
            calls[-1].names |= call.names
            calls[-1].loaded += call.loaded
            calls[-1].may_be_lent &= call.may_be_lent


def _pushed(tx: Any, variable: Any) -> None:
    if (calls := _open_calls()) and variable is not None:
        how = tx.current_instruction.opname
        # A closure's variable is like a global: it stays the same whatever the region is given.
        cell = tx.symbolic_locals.get(tx.current_instruction.argval) if how == "LOAD_DEREF" else None
        is_captured = getattr(cell, "pre_existing_contents", None) is not None
        calls[-1].loaded.append((variable, "LOAD_GLOBAL" if is_captured else how))


def _attribute_read(side_effects: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Note an attribute that the region reads. Before each read, Dynamo asks whether it has been written."""
    if calls := _open_calls():
        calls[-1].names.add(name)


def _run_by_dynamo(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> None:
    """Lend no trace that gives arguments to an `assume_constant_result` function: it may read all of them."""
    if (calls := _open_calls()) and (args or kwargs):
        calls[-1].may_be_lent = False


def _traced(tx: Any, result: Any, fingerprint: Any, tracing_info: Any, *args: Any, **kwargs: Any) -> None:
    """Lend a trace only if it has no side effects, and returns plain tensors."""
    if calls := _open_calls():
        results = vars(result).get("items", [result])
        is_plain = all(isinstance(it, TensorVariable) and it.python_type() is torch.Tensor for it in results)
        calls[-1].may_be_lent &= is_plain and tracing_info.side_effect_stack is None


def _saving(original: Any, tx: Any, function: Any, fingerprint: Any, *args: Any, **kwargs: Any) -> None:
    if not (calls := _open_calls()):
        return original(tx, function, fingerprint, *args, **kwargs)  # type: ignore[no-any-return]
    *rest, limit = args
    # Past its limit stock raises an error. It would have lent the traces that were refused here, and it
    # might not have recompiled at all.
    is_recompile = getattr(CompileContext.current_compile_id(), "frame_compile_id", 0)
    limit = float("inf") if is_recompile else limit + assumed().scratch.refusals
    with contextlib.suppress(AssertionError):  # it cannot save a trace that reads a float as a symbol
        original(tx, function, fingerprint, *rest, limit, **kwargs)
    with contextlib.suppress(Exception):  # a trace that is not remembered is not lent
        _remember(tx, calls[-1], fingerprint, body=rest[1])


def _remember(tx: Any, call: _Call, fingerprint: Any, body: Any) -> None:
    record = assumed()
    call.describe(tx, fingerprint)
    _require(call.may_be_lent and all(map(graph_nodes.fits_any_layer, operators.nodes_in(body))))
    # A lent trace is not run on fake tensors, so `storage.py` would miss its writes to them.
    versions = {storage: first for _, storage, first in record.scratch.tensor_inputs.values()}
    inputs = [it.meta.get("example_value") for it in body.graph.find_nodes(op="placeholder")]
    _require(graph_writes.written_storages(body, versions).isdisjoint(graph_writes.storages(inputs)))

    places = {it.name for it in call.sources if it is not None}
    for kind, key, origin in _all_facts(tx.output):
        paths = [names_along(it) for it in _sources_in(key)]
        if not all(map(places.isdisjoint, paths)):
            # The loop around the layers may have read their numbers. That is nothing to the region.
            is_attribute = type(source := key[0]) is AttrSource and source.name not in places
            is_unread = is_attribute and source.base.name in places and source.member not in call.names
            if not (is_unread and values.is_plain(tx.output.resolve_source_value(source))):
                call.facts.append((kind, key, origin))
    fingerprint.arg_sources.extend(call.sources)  # stock moves the graph's inputs by this list
    record.scratch.region_traces[id(fingerprint.arg_sources)] = call, fingerprint


def _all_facts(output: Any) -> Iterator[tuple[str, tuple[Any, ...], Any]]:
    """Every guard and assumption so far, even from before the region: Dynamo guards a value only once."""
    for guard in output.guards:
        other = [it for it in getattr(guard.create_fn, "keywords", {}).values() if isinstance(it, Source)]
        yield guard.create_fn_name(), (guard.originating_source, *other), guard
    yield from (("key order", (it,), None) for it in output.guard_on_key_order)
    yield from (
        ("built", (at,), None) for at, it in output.variable_tracker_cache.items() if it.is_realized()
    )
    yield from (("symbol", (it.source,), None) for it in output.tracked_fakes if has_free_symbols(it.fake))
    for name, field in vars(assumed()).items():
        for key, stack in field.items() if isinstance(field, Guarded) else ():
            yield name, key if type(key) is tuple else (key,), stack


def _sources_in(key: Any) -> list[Any]:
    if isinstance(key, Source):
        return [key]
    if dataclasses.is_dataclass(type(key)):
        key = [getattr(key, it.name) for it in dataclasses.fields(key)]
    return [it for part in key for it in _sources_in(part)] if isinstance(key, tuple | list) else []


def _matched(original: Any, tx: Any, condition: Any, fingerprint: Any, entry: Any) -> Any:
    if not _open_calls():
        return PASS
    return original(tx, condition, fingerprint, entry) and _lend(tx, entry, fingerprint)


def _found_by_hash(original: Any, tx: Any, function: Any, key: int) -> Any:
    entry = original(tx, function, key)
    if calls := _open_calls():
        calls[-1].names, calls[-1].loaded = set(), []  # only the hash function has read those
        if entry is not None:
            from torch._dynamo.variables.invoke_subgraph import build_input_fingerprint

            return entry if _lend(tx, entry, build_input_fingerprint(tx, *calls[-1].arguments)) else None
    return entry


def _stamping(tx: Any, fingerprint: Any, entry: Any) -> None:
    if calls := _open_calls():
        fingerprint.arg_sources.extend(calls[-1].sources)


def _lend(tx: Any, entry: Any, fingerprint: Any) -> bool:
    """Whether a trace fits the call that is open. If so, its facts are moved."""
    call, scratch = _open_calls()[-1], assumed().scratch
    assumed().departures.unknown = (
        "stock reuses the trace of its nested region, and guards only the first use"
    )
    try:
        first, _ = scratch.region_traces[id(entry.arg_sources)]
        call.describe(tx, fingerprint)
        _require(call.may_be_lent and call.signature == first.signature)
        with torch._C.DisableTorchFunction():
            additions = list(_Move(tx, first, call).additions())
    except Exception:  # a source that leads nowhere in this layer raises an error of any kind
        scratch.refusals += 1
        return False
    for add in additions:
        add()
    call.names, call.loaded = first.names, first.loaded
    return True


class _Move:
    """Moves facts from the call that was traced to a later one. Each method raises if the calls differ."""

    def __init__(self, tx: Any, first: _Call, later: _Call) -> None:
        self.tx, self.first = tx, first
        self.moved: dict[str, Any] = {}
        """Each source's counterpart, by name. None for an argument that has no source this time."""
        for old, new in zip(first.given, later.given, strict=True):
            if old.source is None:  # nothing has been noted about it
                _require(new.source is None or not _is_object(new))
            else:
                _require(self.moved.setdefault(old.source.name, new.source) == new.source)
        self.places = dict(self.moved)
        self.by_stock = {
            old: new for old, new in zip(first.sources, later.sources, strict=True) if old and new
        }
        scope = {"L": tx.output.local_scope, "G": tx.output.global_scope}
        helpers, found = dict(dynamo_guards._get_closure_vars()), dict[Any, Any]()
        self.value: Callable[[Any], Any] = lambda it: it.get_value(scope, helpers, found)

    def to(self, source: Any) -> Any:
        if source.name not in self.moved:
            fields = {it.name: getattr(source, it.name) for it in dataclasses.fields(source)}
            parts = {name: self.to(it) for name, it in fields.items() if isinstance(it, Source)}
            _require(None not in parts.values())
            return dataclasses.replace(source, **parts) if parts else source
        return self.moved[source.name]

    def additions(self) -> Iterator[Callable[[], object]]:
        self._check_writes()
        self._check_other_paths()
        to, pairs = functools.cache(self.to), set()
        for kind, key, origin in self.first.facts:
            if all(to(it) is not None and to(it).name == it.name for it in _sources_in(key)):
                continue
            source, *rest = key
            if kind == "symbol" or (new := to(source)) is None:
                _require(source.name in self.places and kind in (*_IN_THE_SIGNATURE, "symbol"))
                continue
            before, now = self.value(source), self.value(new)
            _require(self._is_alike(before, now))
            if before in self.tx.output.side_effects:
                pairs.add((id(before), id(now)))
                yield functools.partial(assumed().scratch.tracked_objects.setdefault, new, (type(now), False))
            moved = [to(it) if isinstance(it, Source) else it for it in rest]
            if kind in _RELATIONS:  # both lead to one object in each layer, or to two
                is_same = now is self.value(moved[0])
                _require(values.is_plain(now) or (before is self.value(rest[0])) == is_same)
                _require(is_same or kind == "comparisons")
            yield from self._move(kind, source, new, moved, origin)
        _require(len(pairs) == len(dict(pairs)) == len({now for _, now in pairs}))

    def _move(
        self, kind: str, old: Any, new: Any, rest: list[Any], origin: Any
    ) -> Iterator[Callable[[], object]]:
        before, now, output = self.value(old), self.value(new), self.tx.output
        if kind == "TENSOR_MATCH":
            if old.name not in self.places:  # building its variable guards it
                graph_input = old.clone(lambda it: self.by_stock.get(it, it))
                _require(graph_input.name == new.name)
                traced, built = (VariableBuilder(self.tx, it)(self.value(it)) for it in (old, new))
                _require(_describe(traced) == _describe(built))
                _require(torch._C._dispatch_keys(before) == torch._C._dispatch_keys(now))
        elif isinstance(origin, Guard):
            if kind not in _RELATIONS:
                spec: Any = dynamo_guards.GUARD_VALUE_DISPATCH[kind]
                _require(spec.eval_fn(now, spec.get_metadata_fn(origin, before)))
            create = functools.partial(origin.create_fn, source_b=rest[0]) if rest else origin.create_fn
            guard = dataclasses.replace(origin, originating_source=new, create_fn=create, _hash=None)
            yield functools.partial(output.guards.add, guard)
        elif kind in _READS or kind in _RELATIONS:
            _require(kind not in _READS or _READS[kind](before, *rest) == _READS[kind](now, *rest))
            if kind == "key order":
                yield functools.partial(output.guard_on_key_order.add, new)
                return
            key = (new, id(now)) if kind == "inlined_functions" else (new, *rest) if rest else new
            yield functools.partial(getattr(assumed(), kind).setdefault, key, origin)
        elif kind != "built":
            _require(before is now and not _sources_in(rest))
            yield functools.partial(assumed().twins.setdefault, (old, new), origin)

    def _is_alike(self, before: Any, now: Any) -> bool:
        """Whether `now` can stand in for `before`. Stock takes 0.0 for -0.0, and one closure for another."""
        kind, tracked = type(before), self.tx.output.side_effects
        if before is now or kind is not type(now):
            return before is now
        if kind is types.FunctionType:
            # Dynamo reads a cell through the first closure in which it met it, which may not be the layer's.
            cells = zip(before.__closure__ or (), now.__closure__ or (), strict=True)
            origins = [tracked[old].source for old, new in cells if old is not new and old in tracked]
            is_inlined = any(address == id(before) for _, address in assumed().inlined_functions)
            return is_inlined and all(self.to(it).name != it.name for it in origins)
        if kind not in (list, dict, set) and values.is_plain(before):
            return repr(before) == repr(now)
        # Any other callable may be a node of the graph.
        is_looked_into = kind in (types.MethodType, functools.partial) or before in tracked
        return not isinstance(before, type) and (is_looked_into or not callable(before))

    def _check_writes(self) -> None:
        """Require that the region reads nothing that was written, since a source gives the old value."""
        effects = self.tx.output.side_effects
        for it in effects.id_to_variable.values():
            is_old = it.source is not None or (
                isinstance(it, TensorVariable) and it in effects.store_attr_mutations
            )
            if is_old and effects.is_modified(it):
                _require(isinstance(it, UserDefinedObjectVariable))
                _require(not getattr(it.mutation_type, "is_modified", 0))
                _require({*self.first.names, "__dict__"}.isdisjoint(effects.store_attr_mutations[it]))
                _require(not any(getattr(whole, "member", "") == "__dict__" for whole in assumed().key_sets))

    def _check_other_paths(self) -> None:
        """Refuse an argument that the region also reads another way, as a global: both have one source."""
        ways: dict[str, set[str]] = {}
        objects = set()
        for variable, how in self.first.loaded:
            if (source := (variable := variable.unwrap()).source) is not None:
                ways.setdefault(source.name, set()).add(how)
                objects |= {source.name} if variable.is_realized() and _is_object(variable) else set()
        for old in filter(None, self.first.sources):
            if getattr(self.places[old.name], "name", None) != old.name:
                above = {it for it in names_along(old) if it in ways and it != old.name}
                is_fetched = any(not how.startswith("LOAD_FAST") for how in ways.get(old.name, ()))
                _require("LOAD_GLOBAL" not in ways.get(old.name, ()))
                _require(above <= objects | self.places.keys())
                _require(not (is_fetched and above & objects))
