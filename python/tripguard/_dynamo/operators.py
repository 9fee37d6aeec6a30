"""Names for PyTorch's operators, and a count of the kernels that have been registered for each."""

from typing import Any

import torch

KINDS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)

registrations: dict[str, Any] = {"__name__": "registrations"}
"""By operator, from when a trace first relies on it. Reports call the table by its `__name__`."""


def name_of(operator: Any) -> str:
    """As in `namespace::name`, without the overload."""
    is_definition = isinstance(operator, torch.library.CustomOpDef)
    packet = operator._overloadpacket if isinstance(operator, torch._ops.OpOverload) else operator
    return str(operator._qualname if is_definition else packet._qualified_op_name)


def is_builtin(operator: Any) -> bool:
    return name_of(operator).startswith(("aten::", "prim::", "prims::"))
