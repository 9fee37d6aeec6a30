"""The engine's guard for each of stock's leaf guards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import dict_version

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.lowering.draft import Draft, Note, Spot
from tripguard._engine import guards, steps
from tripguard._engine.kinds import GuardKind
from tripguard._torch import tensors


class Leaf(NamedTuple):
    draft: Draft
    manager: Any
    place: Spot
    note: Note

    def require(self, guard: GuardKind) -> None:
        self.place.require(self.note, guard)

    def module_variable(self, module: object, name: str) -> "Leaf":
        place = self.draft.tree.root.at(steps.Constant(vars(module))).at(steps.DictItem(name))
        return self._replace(place=place)


def _lambda(leaf: Leaf, function: Callable[[Any], object]) -> None:
    name = getattr(function, "__qualname__", "")
    if isinstance(function, _core.Guard):
        leaf.place.guards.setdefault(function, leaf.note)
    elif leaf.place is not leaf.draft.tree.root:
        leaf.require(guards.Predicate(function))
    elif ".AUTOGRAD_SAVED_TENSORS_HOOKS." in name and "hooks ids == None" in leaf.note.verbose_parts[0]:
        leaf.require(guards.NoSavedHooksOr(function))
    elif ".FX_ANNOTATION." in name and leaf.draft.is_on("annotations"):
        _annotation(leaf, leaf.draft.builder.check_fn_manager.output_graph.fx_annotation)
    else:
        leaf.require(guards.ScopePredicate(function))


def _annotation(leaf: Leaf, expected: dict[str, object] | None) -> None:
    """Guard the annotation that `torch.fx.traceback.annotate` has set around the call."""
    current = leaf.module_variable(torch.fx.traceback, "current_meta")
    if expected is None:
        current.require(guards.DictItemIsEmpty("custom"))
    else:
        current.place.at(steps.DictItem("custom")).require(leaf.note, guards.Equals(expected))


def _saved_tensors_hooks(leaf: Leaf, _graph_module: type) -> None:
    """Guard the saved tensor hooks by calling stock's native guard, which knows which ones were inlined."""
    check, has_none = leaf.manager.get_leaf_guards()[-1], not _core.has_saved_tensor_hooks()
    leaf.require(guards.NoSavedHooksOr(check) if has_none else guards.Predicate(check))


def _equals(value: object) -> GuardKind:
    by_bits = type(value) in (float, complex) and survey.release() >= 15
    return guards.SameBits(value) if by_bits else guards.Equals(value)


def _dispatch_keys(keys: Any) -> GuardKind:
    return guards.DispatchKeys(_core.effective_keys(keys.raw_repr(), False))


def _tensor(leaf: Leaf, value: Any, sizes: Any, strides: Any, _name: str, *rest: Any) -> None:
    kind, keys, *device_index_is_current = rest
    if any(device_index_is_current):
        # Stock allows any device that is the current one. A process keeps to one, so pin it and the tensor's.
        current = leaf.draft.tree.root.at(steps.Constant(torch._C._accelerator_getDeviceIndex), steps.Call())
        current.require(leaf.note, guards.Equals(value.device.index))
    leaf.require(tensors.tensor_guard(value, kind, keys.raw_repr(), sizes, strides))
    leaf.draft.tensors.append(leaf.place)


def _markings_fit(
    expected: dict[str, set[int]], absent: list[str], dependent: dict[str, tuple[object, str]], tensor: Any
) -> bool:
    """Whether a tensor's marks, as by `mark_dynamic`, ask for no more than the entry was compiled with."""
    return (
        all(getattr(tensor, name, set()).issubset(marked) for name, marked in expected.items())
        and not any(hasattr(tensor, name) for name in absent)
        and all(
            getattr(tensor, name, None) == value or not hasattr(tensor, gate)
            for name, (value, gate) in dependent.items()
        )
    )


def _dimension_markings(expected: Any, absent: Any, dependent: Any) -> GuardKind:
    fit = functools.partial(_markings_fit, expected, absent, dependent) if expected or dependent else None
    return guards.Unflagged("_has_dynamo_dim_marking", fit)


def _dynamic_indices(indices: set[int]) -> GuardKind:
    """The guard on `mark_dynamic` that PyTorch had before 2.13, in place of `_dimension_markings`."""
    name = "_dynamo_dynamic_indices"
    return guards.Unflagged(name, functools.partial(_markings_fit, {name: indices}, [], {}))


def _dict_version(leaf: Leaf, value: dict[object, object]) -> None:
    # PyTorch's version misses some changes, so the items are compared too.
    parts = [part for item in dict.items(value) for part in item]
    leaf.draft.kept_alive.append(parts)
    leaf.require(guards.DictStamp(dict_version, dict_version(value)))
    leaf.require(guards.DictIs(tuple(map(id, parts))))


def _default_device(leaf: Leaf) -> None:
    module = torch.utils._device
    leaf.module_variable(module, "CURRENT_DEVICE").require(guards.Equals(module.CURRENT_DEVICE))


def _dual_level(leaf: Leaf, level: int) -> None:
    leaf.module_variable(torch.autograd.forward_ad, "_current_level").require(guards.Equals(level))


def _function_modes(modes: list[object]) -> GuardKind:
    return guards.FunctionModes(torch._C._get_function_stack_at, tuple(id(type(it)) for it in modes))


def _fake_tensor(leaf: Leaf, wanted: bool) -> None:
    leaf.place.at(steps.Apply(torch._C._is_fake_tensor)).require(leaf.note, guards.Is(id(wanted)))


def _just(make: Callable[..., GuardKind]) -> Callable[..., None]:
    """Make the lowering of a leaf that becomes one guard, `make(*arguments)`, on the same value."""
    return lambda leaf, *arguments: leaf.require(make(*arguments))


LEAVES: dict[str, Callable[..., None]] = {
    "add_lambda_guard": _lambda,
    "add_type_match_guard": _just(guards.Type),
    "add_fake_script_type_match_guard": _just(
        lambda fake, real: guards.UnwrappedType(real, fake, "real_obj")
    ),
    "add_id_match_guard": _just(guards.Is),
    "add_none_match_guard": _just(lambda: guards.Is(id(None))),
    "add_true_match_guard": _just(lambda: guards.Is(id(True))),
    "add_false_match_guard": _just(lambda: guards.Is(id(False))),
    "add_not_none_guard": _just(lambda: guards.IsNot(id(None))),
    "add_equals_match_guard": _just(_equals),
    # From PyTorch 2.15 these take the NaN, and tell it from other NaNs.
    "add_float_is_nan_guard": _just(lambda *nan: guards.SameBits(*nan) if nan else guards.FloatNan()),
    "add_complex_is_nan_guard": _just(lambda *nan: guards.SameBits(*nan) if nan else guards.ComplexNan()),
    "add_no_hasattr_guard": _just(guards.LacksAttribute),
    "add_length_check_guard": _just(guards.Length),
    "add_dict_length_check_guard": _just(guards.DictLength),
    "add_dict_contains_guard": _just(guards.DictHas),
    "add_set_contains_guard": _just(guards.SetHas),
    "add_mapping_keys_guard": _just(lambda mapping: guards.MappingKeys(tuple(mapping.keys()))),
    "add_dict_version_guard": _dict_version,
    "add_ordered_dict_order_guard": _just(lambda order: guards.Ordered(tuple(order))),
    "add_tuple_iterator_length_guard": _just(lambda length, _type: guards.TupleIteratorLength(length)),
    "add_range_iterator_match_guard": _just(lambda *bounds: guards.RangeIterator(range(*bounds[:3]))),
    "add_tensor_match_guard": _tensor,
    "add_fake_tensor_match_guard": _fake_tensor,
    "add_dimension_marking_guard": _just(_dimension_markings),
    "add_dynamic_indices_guard": _just(_dynamic_indices),
    "add_dispatch_key_set_guard": _just(_dispatch_keys),
    "add_global_state_guard": _just(lambda state: guards.Check(state.check)),
    "add_torch_function_mode_stack_guard": _just(_function_modes),
    "add_default_device_guard": _default_device,
    "add_dual_level_match_guard": _dual_level,
    "add_autograd_saved_tensors_hooks_guard": _saved_tensors_hooks,
}
