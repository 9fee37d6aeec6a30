"""The engine's step for each of stock's accessors."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.guards import DictGuardManager

from tripguard import _core
from tripguard._dynamo.lowering.draft import Draft, Spot
from tripguard._engine import guards, steps
from tripguard._engine.kinds import StepKind

Accessor = Callable[..., Spot]
"""It gets the parent's place, and the accessor's own argument if it has one."""


def _step(kind: type[StepKind]) -> Accessor:
    return lambda parent, *key: parent.follow(_core.Step(kind.name, *key))


def _lambda(parent: Spot, function: Callable[[Any], object]) -> Spot:
    return parent.follow(function) if isinstance(function, _core.Step) else parent.at(steps.Apply(function))


ACCESSORS: dict[str, Accessor] = {
    "framelocals_manager": lambda parent, key: parent.at(steps.Local(*key)),
    "globals_dict_manager": _step(steps.Constant),
    "global_weakref_manager": lambda parent, global_name: parent.at(
        steps.DictItem(global_name), steps.Referent()
    ),
    "getattr_manager": _step(steps.Attribute),
    "generic_getattr_manager": _step(steps.GenericAttribute),
    "get_generic_dict_manager": _step(steps.InstanceDict),
    "getitem_manager": _step(steps.Item),
    "dict_getitem_manager": _step(steps.DictItem),
    "get_key_manager": _step(steps.DictKeyAt),
    "get_value_manager": _step(steps.DictValueAt),
    "list_getitem_manager": _step(steps.ListItem),
    "tuple_getitem_manager": _step(steps.TupleItem),
    "set_getitem_manager": _step(steps.SetItem),
    "tuple_iterator_getitem_manager": _step(steps.TupleIteratorItem),
    "type_manager": _step(steps.Type),
    "type_dict_manager": _step(steps.TypeDict),
    "type_mro_manager": _step(steps.TypeMro),
    "code_manager": _step(steps.Code),
    "closure_manager": _step(steps.Closure),
    "func_defaults_manager": _step(steps.Defaults),
    "func_kwdefaults_manager": _step(steps.Kwdefaults),
    "weakref_call_manager": _step(steps.Referent),
    "call_function_no_args_manager": _step(steps.Call),
    "grad_manager": _step(steps.Grad),
    "tensor_property_size_manager": _step(steps.Size),
    "tensor_property_stride_manager": _step(steps.Stride),
    "tensor_property_storage_offset_manager": lambda parent, idx: parent.at(steps.StorageOffset()),
    # Stock tags a value with its place in a compiled shape guard. A relation knows its operands' order.
    "indexed_manager": lambda parent, idx: parent,
    "lambda_manager": _lambda,
}


def adopt(draft: Draft, child: Any, lower: Accessor, parent: Spot, arguments: tuple[Any, ...]) -> None:
    """Find the place in the draft for a new stock manager."""
    *own, source, example, _ = arguments
    if lower is _lambda and parent is draft.tree.root and not isinstance(own[0], _core.Step):
        if source.startswith("__import__(") and own[0].__defaults__:  # it holds the module as its default
            lower, own = _step(steps.Constant), [own[0](None)]
        else:
            parent = parent.at(steps.Locals())
    draft.places[child] = place = lower(parent, *own)
    if isinstance(child, DictGuardManager):  # it has these two guards built in
        size = dict.__len__(example)
        is_type = draft.note([f"type({source}) is {type(example).__name__}"], None)
        place.require(is_type, guards.Type(id(type(example))))
        place.require(draft.note([f"len({source}) == {size}"], None), guards.DictLength(size))
