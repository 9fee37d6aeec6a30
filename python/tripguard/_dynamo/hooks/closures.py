"""Recognises PyTorch's nested functions, and reads what they have closed over."""

import types
from typing import Any

from tripguard._dynamo.hooks.patches import target_of
from tripguard._dynamo.hooks.rows import Hook


def runs(function: object, row: Hook) -> bool:
    """Whether this is a function made from the nested definition that the row names."""
    return isinstance(function, types.FunctionType) and function.__code__ is target_of(row)


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # against an empty cell, this does not compare contents


def variables(function: object) -> dict[str, Any]:
    if not isinstance(function, types.FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if not _is_empty(cell)}


def replacing(function: Any, name: str, value: object) -> types.FunctionType:
    """A copy of the function, in which one variable has another value."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    cells[name] = types.CellType(value)
    return types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))
