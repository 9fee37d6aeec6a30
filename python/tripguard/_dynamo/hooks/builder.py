"""The manifest's rows for the methods through which Dynamo builds its guard tree.

If a method is missing here or has changed, only the entries that use it fall back to PyTorch's own guards.
"""

import importlib
from collections.abc import Iterator

from tripguard._dynamo.hooks.rows import Hook, Name

_STOCK = "torch._C._dynamo.guards"
_PLAIN, _ROOT, _DICT = (f"{_STOCK}:{name}GuardManager" for name in ("", "Root", "Dict"))
_KINDS, _STRICT = "guard_kinds", "guard_kinds assembly"  # the second if strict guards call the method too

GUARDS_TAKE_A_STACK_SINCE = 11


def _leaf(owner: str, name: str, arguments: dict[int, int | str | None], needed_by: str = _KINDS) -> Hook:
    """`arguments` maps a release to the number of arguments before the guard's text, or to a signature."""
    forms: dict[int, str | None] = {}
    count = None
    for release in sorted({*arguments, GUARDS_TAKE_A_STACK_SINCE}):
        count = listed = arguments.get(release, count)
        if isinstance(count, int):
            own = ["self"] if ":" in owner else []
            listed = ", ".join(own + ["_"] * (count + 1 + (release >= GUARDS_TAKE_A_STACK_SINCE)))
        forms[release] = None if listed is None else f"{name}({listed})"
    return Hook(owner, forms, needed_by)


def _accessor(name: str, key: str = "", needed_by: str = _KINDS, owner: str = _PLAIN) -> Hook:
    listed = filter(None, ("self", key, "source", "example_value", "guard_manager_enum"))
    return Hook(owner, f"{name}_manager({', '.join(listed)})", needed_by)


_TENSOR_MATCH = (
    "self, value, sizes, strides, tensor_name, verbose_code_parts, user_stack, pytype, dispatch_keys, "
    "device_index_is_current"
)

BUILDER_METHODS = (
    _leaf(_PLAIN, "add_lambda_guard", {10: 1}, _STRICT),
    _leaf(_PLAIN, "add_type_match_guard", {10: 1}, _STRICT),
    _leaf(_PLAIN, "add_fake_script_type_match_guard", {13: 2}),
    _leaf(_PLAIN, "add_id_match_guard", {10: 1}, _STRICT),
    _leaf(_PLAIN, "add_none_match_guard", {10: 0}, "guard_kinds tensor_properties"),
    _leaf(_PLAIN, "add_true_match_guard", {10: 0}),
    _leaf(_PLAIN, "add_false_match_guard", {10: 0}),
    _leaf(_PLAIN, "add_not_none_guard", {10: 0}, "guard_kinds tensor_properties instance_checks"),
    _leaf(_PLAIN, "add_equals_match_guard", {10: 1}, _STRICT),
    _leaf(_PLAIN, "add_float_is_nan_guard", {10: 0, 15: 1}),
    _leaf(_PLAIN, "add_complex_is_nan_guard", {10: 0, 15: 1}),
    _leaf(_PLAIN, "add_no_hasattr_guard", {10: 1}, "guard_kinds absent_attributes"),
    _leaf(_PLAIN, "add_length_check_guard", {10: 1}, "guard_kinds classes"),
    _leaf(_PLAIN, "add_dict_length_check_guard", {10: 1}, "guard_kinds module_hooks absent_keys"),
    _leaf(_PLAIN, "add_dict_contains_guard", {10: 2}, _STRICT),
    _leaf(_PLAIN, "add_set_contains_guard", {10: 2}),
    _leaf(_PLAIN, "add_mapping_keys_guard", {10: 1}, "guard_kinds ordering"),
    _leaf(_PLAIN, "add_dict_version_guard", {10: 1}),
    _leaf(_PLAIN, "add_ordered_dict_order_guard", {16: 1}),
    _leaf(_PLAIN, "add_tuple_iterator_length_guard", {10: 2}),
    _leaf(_PLAIN, "add_range_iterator_match_guard", {10: 4}),
    _leaf(_PLAIN, "add_tensor_match_guard", {10: 6, 15: _TENSOR_MATCH}, "guard_kinds tensor_metadata"),
    _leaf(_PLAIN, "add_fake_tensor_match_guard", {16: 1}),
    _leaf(_PLAIN, "add_dynamic_indices_guard", {10: 1, 13: None}),
    _leaf(_PLAIN, "add_dimension_marking_guard", {13: 3}),
    _leaf(_PLAIN, "add_dispatch_key_set_guard", {10: 1}, "guard_kinds engine"),
    _leaf(_PLAIN, "add_global_state_guard", {10: 1}),
    _leaf(_PLAIN, "add_torch_function_mode_stack_guard", {10: 1}),
    _leaf(_PLAIN, "add_default_device_guard", {10: 0}),
    _leaf(_PLAIN, "add_dual_level_match_guard", {10: 1}),
    _leaf(_PLAIN, "add_autograd_saved_tensors_hooks_guard", {16: 1}),
    _leaf(_ROOT, "add_epilogue_lambda_guard", {10: 1}, _STRICT),
    _leaf(_DICT, "add_type_match_guard", {10: 1}),
    _leaf(_DICT, "add_dict_length_check_guard", {10: 1}),
    _leaf(_DICT, "add_dict_contains_guard", {10: 2}),
    _leaf(_DICT, "add_dict_version_guard", {10: 1}),
    _leaf(_DICT, "add_no_hasattr_guard", {10: 1}),
    _leaf(_DICT, "add_ordered_dict_order_guard", {16: 1}),
    _leaf(".guards", "install_object_aliasing_guard", {10: 2}, "guard_kinds identity"),
    _leaf(".guards", "install_no_tensor_aliasing_guard", {10: 2}, "guard_kinds"),
    _leaf(".guards", "install_storage_overlapping_guard", {10: 2}),
    _leaf(".guards", "install_symbolic_shape_guard", {10: 5}),
    _accessor("framelocals", "key"),
    _accessor("globals_dict", "f_globals", _STRICT),
    _accessor("global_weakref", "global_name"),
    _accessor("getattr", "attr", _STRICT),
    _accessor("generic_getattr", "attr"),
    _accessor("get_generic_dict", "", _STRICT),
    _accessor("getitem", "key"),
    _accessor("dict_getitem", "key", _STRICT),
    _accessor("list_getitem", "key"),
    _accessor("tuple_getitem", "key", "guard_kinds classes"),
    _accessor("set_getitem", "index"),
    _accessor("tuple_iterator_getitem", "index"),
    _accessor("type"),
    _accessor("type_dict", "", "guard_kinds classes"),
    _accessor("type_mro", "", "guard_kinds classes"),
    _accessor("code", "", _STRICT),
    _accessor("closure", "", "guard_kinds classes"),
    _accessor("func_defaults", "", "guard_kinds classes"),
    _accessor("func_kwdefaults", "", "guard_kinds classes"),
    _accessor("weakref_call", "", _STRICT),
    _accessor("call_function_no_args"),
    _accessor("grad"),
    _accessor("tensor_property_size", "idx"),
    _accessor("tensor_property_stride", "idx"),
    _accessor("tensor_property_storage_offset", "idx"),
    _accessor("indexed", "idx"),
    _accessor("lambda", "python_lambda", "guard_kinds classes"),
    _accessor("get_key", "index", owner=_DICT),
    _accessor("get_value", "index", owner=_DICT),
    _accessor("getattr", "attr", owner=_DICT),
)

# These need no row: `clone_manager` copies a tree, and a dict's manager defines the others only to raise.
_REFUSED = ("lambda", "getitem", "dict_getitem", "globals_dict", "tuple_iterator_getitem", "global_weakref")
_INERT = {(_ROOT, "clone_manager"), *((_DICT, f"{name}_manager") for name in _REFUSED)}


def unlisted_methods(release: int) -> Iterator[Hook]:
    """A row for each method that the installed PyTorch has, and the table lacks."""
    listed = {(hook.owner_path, form.name) for hook in BUILDER_METHODS if (form := hook.form(release))}
    stock, dynamo = importlib.import_module(_STOCK), importlib.import_module("torch._dynamo.guards")
    offered = [
        (owner, name)
        for owner in (_PLAIN, _ROOT, _DICT)
        for name in vars(getattr(stock, owner.partition(":")[2], object))
        if name.startswith("add_") or name.endswith("_manager")
    ]
    offered += [
        (dynamo.__name__, it) for it in vars(stock) if it.startswith("install_") and it in vars(dynamo)
    ]
    for owner, name in offered:
        if (owner, name) not in listed and (owner, name) not in _INERT:
            yield Hook(owner, Name(name), _KINDS)
