"""Tells the engine what to record, and proves on host tensors that it reads PyTorch's objects right."""

import ctypes
import functools
import types

import torch

from tripguard import _core
from tripguard._dynamo.hooks import captures, survey
from tripguard._dynamo.hooks.patches import first_line, target_of
from tripguard._graphs import modules
from tripguard._graphs.memories import OWNED
from tripguard._torch import layout, probes

# These read only their arguments' metadata, or leave all else to operators that are seen in their turn.
_IDLE_OPERATORS = """
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new_empty new_empty_strided new_zeros new_ones new_full
    to type_as contiguous reshape reshape_as flatten unflatten view view_as _unsafe_view _reshape_alias
    expand expand_as broadcast_to broadcast_tensors as_strided alias detach detach_ lift_fresh set_
    select slice narrow split split_with_sizes chunk unbind unfold diagonal squeeze unsqueeze
    t transpose permute movedim swapaxes numpy_T mT view_as_real view_as_complex resolve_conj resolve_neg
    is_same_size is_set_to is_pinned is_floating_point is_complex result_type record_stream
    _has_compatible_shallow_copy_type _assert_tensor_metadata
"""


def _knows_storages() -> bool:
    """The offsets are those in `src/capture/storages.h`."""
    tensor = probes.zeros(3)
    storage = tensor.untyped_storage()
    weak_count = ctypes.c_uint32.from_address(storage._cdata + 12)
    context = ctypes.c_uint64.from_address(storage._cdata + 32).value
    before, weak = weak_count.value, storage._weak_ref()
    is_counted_there = weak_count.value == before + 1
    torch.UntypedStorage._free_weak_ref(weak)
    lent = _core.memory_of(torch.frombuffer(bytearray(8), dtype=torch.uint8))
    return (
        is_counted_there
        and context == tensor.data_ptr()
        and _core.memory_of(tensor) == (storage._cdata, tensor.data_ptr(), 12, OWNED)
        and lent is not None
        and lent[3] != OWNED
    )


def _records_right() -> bool:
    tensors = [probes.zeros(size) for size in (1, 2, 3, 4, 5)]
    if not _core.knows_operator_records(lambda: (torch.empty(1, device="cpu"), torch.neg(tensors[0]))):
        return False
    recording = _core.Recording(True, False)
    try:
        torch.neg(torch.cat(tensors[:2]) + tensors[2])
        torch.empty_like(tensors[3])
    finally:
        recording.stop()
    rows = recording.used_outside([])
    expected = [(it.data_ptr(), it.nbytes) for it in tensors[:3]]
    storages = _core.Storages([it[:3] for it in rows if not it[5]])
    held = storages.holds()
    tensors.clear()
    return (
        [it[1:3] for it in rows if not it[5]] == expected
        and [it[5:7] for it in rows if it[5]] == [(True, False)] * 2
        and (held, storages.holds(), storages.now(0)[:2]) == (True, False, (False, 0))
    )


def _custom_kernel() -> types.CodeType | None:
    """The code that calls the function of each `custom_op`. Which method it is nested in varies."""
    methods = vars(target_of(captures.CUSTOM_OPERATOR)).values()
    codes = [it.__code__ for it in methods if type(it) is types.FunctionType]
    for code in codes:
        codes += (it for it in code.co_consts if type(it) is types.CodeType)
    return next((it for it in codes if it.co_name == "backend_impl"), None)


def _obstacle() -> str | None:
    if survey.ported_release(survey.version()) is None:
        return "that works only on the releases that it has been tested on"
    problems = (it.problem(survey.release(), trusting=True) for it in captures.rows())
    if problem := layout.connect().problem or "; ".join(filter(None, problems)):
        return problem
    if (kernel := _custom_kernel()) is None:
        return "custom operators run in another way"
    idle = [f"aten::{it}" for it in _IDLE_OPERATORS.split()]
    if missing := _core.connect_captures(torch.nn.Module, idle, modules.USE_OF_METHOD, kernel):
        return f"it does not export {missing}"
    if layout.connect().layout is None or not _knows_storages() or not _records_right():
        return "its tensors or its records of operators have an unknown layout"
    return None


@functools.cache
def obstacle() -> str | None:
    """Why graphs cannot be guarded on this PyTorch, or None."""
    try:
        return probes.run(_obstacle)
    except Exception as error:
        return first_line(error)
