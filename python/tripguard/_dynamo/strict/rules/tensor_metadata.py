"""The dtype, sizes and strides of tensors that stock matches by identity alone, as an optimizer's are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards

from ..framework import GuardCursor, Label, Trace, strict_guard


def make_guards(trace: Trace) -> Iterator[Any]:
    by_identity = dynamo_guards.match_on_id_for_tensor
    matched = {guard.name for guard in trace.of_kind("TENSOR_MATCH") if not by_identity(guard)}
    others = (
        *filter(by_identity, trace.of_kind("TENSOR_MATCH")),
        *trace.of_kind("ID_MATCH", "NOT_NONE_MATCH"),
    )
    weak = {guard.name: guard for guard in others}
    seen = {id(trace.value(g.originating_source)) for g in weak.values() if g.name in matched}
    for name, guard in weak.items():
        tensor = trace.value(guard.originating_source)
        if not issubclass(type(tensor), torch.Tensor) or name in matched or not _has_strides(tensor):
            continue
        # Identity makes one guard serve every source of a tensor.
        if guard.create_fn_name() != "NOT_NONE_MATCH":
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
        label = Label("TENSOR_METADATA", name)
        yield strict_guard(label, guard.originating_source, guard.user_stack, require_layout)


def _has_strides(tensor: Any) -> bool:
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return tensor.layout is torch.strided and not tensor.is_nested and not is_fake


def require_layout(cursor: GuardCursor) -> None:
    tensor, output = cursor.value, cursor.builder.check_fn_manager.output_graph
    concrete = {"size": tensor.size(), "stride": tensor.stride()}
    traced = output.input_source_to_sizes_strides.get(cursor.guard.originating_source, concrete)
    sizes, strides = (dynamo_guards.convert_to_concrete_values(traced[part]) for part in concrete)
    kind, keys = type(tensor), torch._C._dispatch_keys(tensor)
    condition = dynamo_guards.get_tensor_guard_code_part(tensor, cursor.text, sizes, strides, kind, keys)
    cursor.manager.add_tensor_match_guard(
        tensor, sizes, strides, cursor.text, *cursor.explain(condition), kind, keys
    )
