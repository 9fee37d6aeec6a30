"""The engine's relation for each of stock's guards over several values."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.guards import compute_overlapping_tensors

from tripguard._dynamo.lowering import shapes
from tripguard._dynamo.lowering.draft import Draft, Note
from tripguard._engine import relations, steps
from tripguard._engine.kinds import RelationKind, StepKind


@dataclasses.dataclass
class Related:
    """A guard of ours for `add_epilogue_lambda_guard`. Stock calls `test`, and the engine uses `relation`."""

    test: Callable[[dict[str, Any]], bool]
    relation: RelationKind
    managers: list[Any]
    steps: tuple[StepKind, ...]
    """The steps that lead from each manager's value to the relation's operand."""

    def __call__(self, variables: dict[str, Any]) -> bool:
        return self.test(variables)


def _aliased(draft: Draft, note: Note, first: Any, second: Any) -> None:
    draft.tree.relate(note, (draft.places[first], draft.places[second]), relations.Same())


def _not_aliased(draft: Draft, note: Note, managers: list[Any], _names: list[str]) -> None:
    places = [draft.places[manager] for manager in managers]
    draft.tree.relate(note, places, relations.Apart(list(range(len(places))), False))


def _overlapping(draft: Draft, note: Note, overlapping: list[Any], others: list[Any]) -> None:
    expected = set(range(len(overlapping)))

    def overlap_as_before(*tensors: Any) -> bool:
        return bool(compute_overlapping_tensors(list(tensors), symbolic=False) == expected)

    places = [draft.places[it] for it in (*overlapping, *others)]
    draft.tree.relate(note, places, relations.ByLayout(overlap_as_before, False))


def _call_compiled(function: Any, _library: object, integers: int, *values: Any) -> bool:
    whole, real = values[:integers], values[integers:]
    if not all(isinstance(it, int) for it in whole) or not all(isinstance(it, float) for it in real):
        return False
    return bool(function((ctypes.c_int64 * len(whole))(*whole), (ctypes.c_double * len(real))(*real)))


def _compiled_shapes(
    draft: Draft, note: Note, managers: list[Any], integers: int, _floats: int, address: int, library: object
) -> None:
    """Lower the C function that `enable_cpp_symbolic_shape_guards` makes. It lives as long as `library`."""
    function = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p, ctypes.c_void_p)(address)
    call = functools.partial(_call_compiled, function, library, integers)
    draft.tree.relate(note, [draft.places[it] for it in managers], relations.Predicate(call))


def _epilogue(draft: Draft, note: Note, _root: Any, function: Callable[[Any], object]) -> None:
    if isinstance(function, Related):
        operands = [draft.places[manager].at(*function.steps) for manager in function.managers]
        draft.tree.relate(note, operands, function.relation)
    elif draft.source_text is not None:
        shapes.lower(draft, note, *draft.source_text)
    else:
        draft.tree.relate(note, [draft.tree.root.at(steps.Locals())], relations.Predicate(function))


RELATIONS: dict[str, Callable[..., None]] = {
    "install_object_aliasing_guard": _aliased,
    "install_no_tensor_aliasing_guard": _not_aliased,
    "install_storage_overlapping_guard": _overlapping,
    "install_symbolic_shape_guard": _compiled_shapes,
    "add_epilogue_lambda_guard": _epilogue,
}
