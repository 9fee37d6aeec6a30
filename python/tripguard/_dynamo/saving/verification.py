"""Under `verify=True` a load also traces, and the two graphs are compared by their digests."""

from typing import Any

import torch
from torch import fx

from tripguard import _core
from tripguard._dynamo import operators
from tripguard._dynamo.saving import descriptions
from tripguard._objects.fingerprints import digest

Outline = list[str]
"""Digests of a graph: first of which sizes of its inputs are symbolic, and then of each node."""


def outline(module: Any, salt: bytes) -> Outline:
    """The names of nodes are left out, since they may hold addresses."""
    nodes = {node: index for index, node in enumerate(operators.nodes_in(module))}

    def operand(value: object) -> object:
        return nodes[value] if isinstance(value, fx.Node) else descriptions.outline(value)

    def of_node(node: Any) -> str:
        target = node.target if node.op in ("call_function", "call_method") else None
        operands = fx.node.map_aggregate((node.args, node.kwargs), operand)
        return digest(salt, node.op, descriptions.outline(target), operands)[:8]

    values = [it.meta.get("example_value") for it in nodes if it.op == "placeholder"]
    sizes = [it for value in values for it in (value.shape if isinstance(value, torch.Tensor) else [value])]
    symbols = [str(it) for it in sizes if isinstance(it, torch.SymInt | torch.SymFloat)]
    return [digest(salt, list(map(symbols.index, symbols))), *map(of_node, nodes)]


def compare(saved: Outline, traced: Outline, function: str, file: object) -> None:
    """Raises VerificationError. A graph for other symbolic sizes may rightly differ, and is not compared."""
    if saved == traced or (saved and traced and saved[0] != traced[0]):
        return
    same = next(
        (index for index, pair in enumerate(zip(saved, traced, strict=False)) if len(set(pair)) > 1), 1
    )
    raise _core.VerificationError(
        f"the saved entry of {function} fits this call, but a trace gives another graph: they differ from "
        f"node {same - 1} on. This is a bug in Tripguard; please report it. The entry is {file}"
    )
