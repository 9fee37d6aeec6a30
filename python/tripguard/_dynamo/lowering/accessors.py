"""The engine's step for each of stock's accessors."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.guards import DictGuardManager

from tripguard import _core
from tripguard._dynamo.lowering.draft import Draft, Spot
from tripguard._engine import guards, steps
from tripguard._engine.kinds import StepKind

Accessor = Callable[..., Spot]

_REFERENT = steps.Referent()
_COMMON = ("source", "example_value", "guard_manager_enum")


def _step(kind: type[StepKind], parameter: str | None = None) -> Accessor:
    def lower(parent: Spot, _common: dict[str, Any], *arguments: object, **keywords: object) -> Spot:
        if len(arguments) + len(keywords) != (parameter is not None) or keywords.keys() - {parameter}:
            raise TypeError(f"expected {parameter or 'no argument'}")
        return parent.at(kind(*arguments, *keywords.values()))

    return lower


def _lambda(parent: Spot, common: dict[str, Any], python_lambda: Callable[[Any], object]) -> Spot:
    if isinstance(python_lambda, _core.Step):
        return parent.follow(python_lambda)
    if common["at_root"]:
        if common["source"].startswith("__import__(") and python_lambda.__defaults__:
            return parent.at(steps.Constant(python_lambda(None)))  # it holds the module as its default
        parent = parent.at(steps.Locals())
    return parent.at(steps.Apply(python_lambda))


ACCESSORS: dict[str, Accessor] = {
    "framelocals_manager": lambda parent, _, key: parent.at(steps.Local(*key)),
    "globals_dict_manager": _step(steps.Constant, "f_globals"),
    "global_weakref_manager": lambda parent, _, global_name: parent.at(
        steps.DictItem(global_name), _REFERENT
    ),
    "getattr_manager": _step(steps.Attribute, "attr"),
    "generic_getattr_manager": _step(steps.GenericAttribute, "attr"),
    "get_generic_dict_manager": _step(steps.InstanceDict),
    "getitem_manager": _step(steps.Item, "key"),
    "dict_getitem_manager": _step(steps.DictItem, "key"),
    "get_key_manager": _step(steps.DictKeyAt, "index"),
    "get_value_manager": _step(steps.DictValueAt, "index"),
    "list_getitem_manager": _step(steps.ListItem, "key"),
    "tuple_getitem_manager": _step(steps.TupleItem, "key"),
    "set_getitem_manager": _step(steps.SetItem, "index"),
    "tuple_iterator_getitem_manager": _step(steps.TupleIteratorItem, "index"),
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
    "tensor_property_size_manager": _step(steps.Size, "idx"),
    "tensor_property_stride_manager": _step(steps.Stride, "idx"),
    "tensor_property_storage_offset_manager": lambda parent, _, idx: parent.at(steps.StorageOffset()),
    # Stock tags a value with its place in a compiled shape guard. A relation knows its operands' order.
    "indexed_manager": lambda parent, _, idx: parent,
    "lambda_manager": _lambda,
}


def adopt(draft: Draft, child: Any, lower: Accessor, parent: Spot, *arguments: Any, **keywords: Any) -> None:
    """Find the place in the draft for a new stock manager. Every accessor's last parameters are `_COMMON`."""
    common = {name: keywords.pop(name) for name in _COMMON if name in keywords} if keywords else {}
    own = len(arguments) - (len(_COMMON) - len(common))
    common.update(zip(_COMMON, arguments[own:], strict=False), at_root=parent is draft.tree.root)
    place = lower(parent, common, *arguments[:own], **keywords)
    draft.bind(child, place)
    if isinstance(child, DictGuardManager):  # it has these two guards built in
        example, source = common["example_value"], common["source"]
        size = dict.__len__(example)
        is_type = draft.note([f"type({source}) is {type(example).__name__}"], None)
        place.require(is_type, guards.Type(id(type(example))))
        place.require(draft.note([f"len({source}) == {size}"], None), guards.DictLength(size))
