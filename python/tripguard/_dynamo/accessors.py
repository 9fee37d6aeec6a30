"""The engine's step for each of stock's accessors."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.guards import DictGuardManager

from tripguard import _core
from tripguard._dynamo.draft import Draft, Spot

Accessor = Callable[..., Spot]

_COMMON = ("source", "example_value", "guard_manager_enum")


def _step(kind: str, parameter: str | None = None) -> Accessor:
    def lower(parent: Spot, _common: dict[str, Any], *arguments: object, **keywords: object) -> Spot:
        if len(arguments) + len(keywords) != (parameter is not None) or keywords.keys() - {parameter}:
            raise TypeError(f"expected {parameter or 'no argument'}")
        return parent.at(kind, *arguments, *keywords.values())

    return lower


def _local(parent: Spot, _common: dict[str, Any], key: tuple[str, int]) -> Spot:
    return parent.at("local", *key)


def _weak_global(parent: Spot, _common: dict[str, Any], global_name: str) -> Spot:
    return parent.at("dict_item", global_name).at("referent")


def _storage_offset(parent: Spot, _common: dict[str, Any], idx: object) -> Spot:
    return parent.at("storage_offset")


def _indexed(parent: Spot, _common: dict[str, Any], idx: int) -> Spot:
    """Stock tags a value with its place in a compiled shape guard. A relation knows its operands' order."""
    return parent


def _lambda(parent: Spot, common: dict[str, Any], python_lambda: Callable[[Any], object]) -> Spot:
    if isinstance(python_lambda, _core.Step):
        return parent.follow(python_lambda)
    if common["at_root"]:
        if common["source"].startswith("__import__(") and python_lambda.__defaults__:
            return parent.at("constant", python_lambda(None))  # it holds the module as its default
        parent = parent.at("locals")
    return parent.at("apply", python_lambda)


ACCESSORS: dict[str, Accessor] = {
    "framelocals_manager": _local,
    "globals_dict_manager": _step("constant", "f_globals"),
    "global_weakref_manager": _weak_global,
    "getattr_manager": _step("attribute", "attr"),
    "generic_getattr_manager": _step("generic_attribute", "attr"),
    "get_generic_dict_manager": _step("instance_dict"),
    "getitem_manager": _step("item", "key"),
    "dict_getitem_manager": _step("dict_item", "key"),
    "get_key_manager": _step("dict_key_at", "index"),
    "get_value_manager": _step("dict_value_at", "index"),
    "list_getitem_manager": _step("list_item", "key"),
    "tuple_getitem_manager": _step("tuple_item", "key"),
    "set_getitem_manager": _step("set_item", "index"),
    "tuple_iterator_getitem_manager": _step("tuple_iterator_item", "index"),
    "type_manager": _step("type"),
    "type_dict_manager": _step("type_dict"),
    "type_mro_manager": _step("type_mro"),
    "code_manager": _step("code"),
    "closure_manager": _step("closure"),
    "func_defaults_manager": _step("defaults"),
    "func_kwdefaults_manager": _step("kwdefaults"),
    "weakref_call_manager": _step("referent"),
    "call_function_no_args_manager": _step("call"),
    "grad_manager": _step("grad"),
    "tensor_property_size_manager": _step("size", "idx"),
    "tensor_property_stride_manager": _step("stride", "idx"),
    "tensor_property_storage_offset_manager": _storage_offset,
    "indexed_manager": _indexed,
    "lambda_manager": _lambda,
}


def adopt(draft: Draft, child: Any, lower: Accessor, parent: Spot, *arguments: Any, **keywords: Any) -> None:
    """Give a new stock manager its place. Every accessor ends with the same three parameters."""
    common = {name: keywords.pop(name) for name in _COMMON if name in keywords} if keywords else {}
    own = len(arguments) - (len(_COMMON) - len(common))
    common.update(zip(_COMMON, arguments[own:], strict=False), at_root=parent is draft.tree.root)
    place = lower(parent, common, *arguments[:own], **keywords)
    draft.bind(child, place)
    if isinstance(child, DictGuardManager):  # it has these two guards built in
        example, source = common["example_value"], common["source"]
        size = dict.__len__(example)
        place.require(
            draft.note([f"type({source}) is {type(example).__name__}"], None), "type", id(type(example))
        )
        place.require(draft.note([f"len({source}) == {size}"], None), "dict_length", size)
