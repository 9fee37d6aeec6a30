"""Makes compiled bytecode take its graph's inputs from the check (`src/dynamo/feed.h`).

The bytecode has the form below. The second branch is stock's own, untouched. It also gets a prologue that
nothing needs (`stream_prologue.py`).

    inputs = feed()
    result = inputs(graph, *unfed) if inputs is not None else graph(*fetched_from_sources)
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.source import ChainedSource

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.lowering import names
from tripguard._dynamo.lowering.draft import Draft, Spot
from tripguard._dynamo.runtime.stream_prologue import take_unused_prologue
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._engine import guards
from tripguard._engine.objects import is_same

_JUMP_IF_NONE = "POP_JUMP_IF_NONE" if sys.version_info >= (3, 12) else "POP_JUMP_FORWARD_IF_NONE"

# Sources whose bytecode fetches just the value that a guard on them sees.
_FEEDABLE = {
    *("LocalSource", "GlobalSource", "AttrSource", "GenericAttrSource", "UnspecializedParamBufferSource"),
    *("GetItemSource", "ListGetItemSource", "DictGetItemSource", "ConstDictKeySource"),
    *("GradSource", "TensorPropertySource", "ClosureSource", "CellContentsSource", "DefaultsSource"),
    *("TypeSource", "TypeDictSource", "TypeMROSource", "OptimizerSource", "NNModuleSource"),
    *("UnspecializedNNModuleSource", "UnspecializedBuiltinNNModuleSource", "FSDPNNModuleSource"),
}


@dataclasses.dataclass
class Order:
    """What one piece of bytecode expects of its feed."""

    feed: Callable[[], object]
    source_names: list[str]
    as_tensor: list[int]
    positions: list[int]
    """Where each fed input stands among all of the graph's."""
    unfed: list[int]
    notes: dict[str, Any]
    """What the feed passes on to `plans.planner.make_plan`."""
    last_instruction: Any
    """The last of the instructions that call the graph."""
    entry: _core.Entry | None = None

    def places(self, draft: Draft) -> list[Spot] | None:
        """The place of each fed input. None if one cannot be found: the bytecode then fetches them all."""
        paths = [names.resolve(draft, name) for name in self.source_names]
        return [path.place() for path in paths if path] if all(paths) else None

    def attach(self, entry: _core.Entry, draft: Draft, places: list[Spot]) -> None:
        # A tensor that is matched by identity, as an optimizer's are, has its layout guarded at just one
        # source.
        by_address = {address: _layout(it) for it in draft.tensors if (address := _address(it))}
        layouts = [_layout(it) or by_address.get(_address(it)) for it in places]
        for index in self.as_tensor:
            layouts[index] = (), ()
        self.notes.update(
            layouts=dict(zip(self.positions, layouts, strict=True)), layouts_by_address=by_address
        )
        self.connect(entry)

    def connect(self, entry: _core.Entry) -> None:
        _core.set_feed(entry, self.feed, torch._as_tensor_fullprec, self.as_tensor)
        self.entry = entry

    @never_compile
    def verify(self, inputs: Callable[[], list[Any]], *fetched: object) -> None:
        """Under `verify`, compare the fed inputs with those that stock's bytecode has `fetched`."""
        for index, (fed, expected) in enumerate(zip(inputs(), fetched, strict=True)):
            if is_same(fed.item() if index in self.as_tensor else fed, expected):
                continue
            # A getter may make a new value each time, and another thread may have changed this one.
            again = self.entry and self.entry.outputs(dict(sys._getframe(1).f_locals))
            if again and is_same(again[index], fed.item() if index in self.as_tensor else fed):
                name = self.source_names[index]
                raise _core.VerificationError(f"the graph got another {name} than PyTorch would have fetched")


def _layout(place: Spot) -> tuple[Any, ...] | None:
    """The sizes and strides that the guards require of a value. Any of those is None if it may vary."""
    found = (guards.Tensor.of(it) for it in place.guards if it.kind == guards.Tensor.name)
    return next(((it.sizes, it.strides) for it in found), None)


def _address(place: Spot) -> int:
    """The address of the one object that the guards allow at this place, or else 0."""
    return next((guards.Is.of(it).address for it in place.guards if it.kind == guards.Is.name), 0)


def order_of(output_graph: object) -> Order | None:
    return getattr(output_graph, "_tripguard_order", None)


def _is_feedable(source: Any) -> bool:
    while type(source).__name__ in _FEEDABLE and not getattr(source, "index_is_slice", False):
        if not isinstance(source, ChainedSource):
            return True
        source = source.base
    return False


def _keeps_stock_bytecode(output: Any) -> bool:
    """Whether to leave the feed out. PyTorch cannot save one, so it is only for code compiled on a miss.

    A bytecode hook may decompile the code, or run it on its own.
    """
    return bool(
        output.export
        or output.package is not None
        or convert_frame._bytecode_hooks
        or getattr(config, "generate_pycode", False)
        or order_of(output) is not None
        or not _core.is_serving_miss()
    )


def _emit_input(codegen: Any, argument: Any) -> None:
    if not argument.pass_arg_as_tensor:
        codegen.call_reconstruct(argument)
        return
    codegen.add_push_null(lambda: codegen.load_import_from("torch", "_as_tensor_fullprec"))
    codegen.call_reconstruct(argument)
    codegen.extend_output(create_call_function(1, False))


def _emit_verification(codegen: Any, order: Order, variable: str, fed: list[Any]) -> None:
    verify = functools.partial(Order.verify, order)
    codegen.add_push_null(lambda: codegen.append_output(codegen.create_load_const_unchecked(verify)))
    codegen.append_output(codegen.create_load(variable))
    for argument in fed:
        codegen.call_reconstruct(argument)
    codegen.extend_output([*create_call_function(1 + len(fed), False), create_instruction("POP_TOP")])


def _with_feed(original: Any, codegen: Any, graph_name: str) -> None:
    output = codegen.tx.output
    if _keeps_stock_bytecode(output):
        original(codegen, graph_name)
        return
    inputs = output.graphargs
    fed = [it for it in inputs if _is_feedable(it.source)]
    unfed = {index: it for index, it in enumerate(inputs) if not _is_feedable(it.source)}
    as_tensor = [index for index, it in enumerate(fed) if it.pass_arg_as_tensor]
    notes = {"has_wrappers": hasattr(output.tracing_context, "_tripguard_has_wrappers")}
    feed = _core.feed(list(unfed), output.global_scope, notes)
    positions = [index for index in range(len(inputs)) if index not in unfed]
    stock_branch, end = create_instruction("NOP"), create_instruction("NOP")
    source_names = [it.source.name for it in fed]
    order = Order(feed, source_names, as_tensor, positions, list(unfed), notes, end)
    output._tripguard_order = order

    prologue = take_unused_prologue(codegen)
    variable, temporaries = codegen.new_var("tripguard_inputs"), dict(codegen.tempvars)
    if prologue:
        codegen.tempvars = {}  # what it stores is not set in the first branch
    codegen.add_push_null(lambda: codegen.append_output(codegen.create_load_const_unchecked(order.feed)))
    codegen.extend_output([*create_call_function(0, False), codegen.create_store(variable)])
    codegen.append_output(codegen.create_load(variable))
    codegen.append_output(create_instruction(_JUMP_IF_NONE, target=stock_branch))
    if _core.is_verifying():
        _emit_verification(codegen, order, variable, fed)
    codegen.add_push_null(lambda: codegen.append_output(codegen.create_load(variable)))
    codegen.extend_output(codegen.load_function_name(graph_name, False))
    for argument in unfed.values():
        _emit_input(codegen, argument)
    codegen.extend_output(create_call_function(1 + len(unfed), False))
    codegen.extend_output([create_instruction("JUMP_FORWARD", target=end), stock_branch, *prologue])

    codegen.tempvars = dict(temporaries)  # what the first branch stored is not set in the second
    original(codegen, graph_name)
    codegen.append_output(end)
    codegen.tempvars = temporaries


def install(patches: Patches) -> None:
    patches.around(manifest.GRAPH_CALL_EMITTED, _with_feed)
