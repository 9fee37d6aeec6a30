"""Lowers Python arithmetic to the engine's expression programs (`src/shape/expression.h`)."""

import ast
import functools
import math
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

Program = tuple[object, ...]

# The function that each binary operator stands for, and the engine's name for it.
_OPERATORS: dict[type[ast.AST], tuple[Callable[..., object], str]] = {
    ast.Add: (operator.add, "add"),
    ast.Sub: (operator.sub, "subtract"),
    ast.Mult: (operator.mul, "multiply"),
    ast.FloorDiv: (operator.floordiv, "floor_divide"),
    ast.Mod: (operator.mod, "modulo"),
    ast.Div: (operator.truediv, "divide"),
    ast.Pow: (operator.pow, "power"),
    ast.BitAnd: (operator.and_, "bit_and"),
    ast.BitOr: (operator.or_, "bit_or"),
    ast.BitXor: (operator.xor, "bit_xor"),
    ast.LShift: (operator.lshift, "shift_left"),
    ast.RShift: (operator.rshift, "shift_right"),
    ast.Lt: (operator.lt, "less"),
    ast.LtE: (operator.le, "at_most"),
    ast.Eq: (operator.eq, "equal"),
    ast.NotEq: (operator.ne, "unequal"),
    ast.Gt: (operator.gt, "greater"),
    ast.GtE: (operator.ge, "at_least"),
}
_BINARY: dict[Any, str] = {**dict(_OPERATORS.values()), min: "minimum", max: "maximum"}
_UNARY: dict[object, str] = {
    operator.neg: "negative",
    operator.not_: "negate",
    abs: "absolute",
    float: "to_float",
    int: "truncate",
    math.trunc: "truncate",
    math.floor: "floor",
    math.ceil: "ceiling",
    round: "round",
    math.isnan: "is_nan",
}
_SYNTAX = {syntax: function for syntax, (function, _) in _OPERATORS.items()}
_SYNTAX |= {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.inv, ast.Not: operator.not_}


class UnknownExpression(Exception):
    """The expression has a part that cannot be lowered."""


def apply(function: Callable[..., object], *arguments: Program) -> Program:
    """The program for `function(*arguments)`."""
    if function in (min, max) and len(arguments) > 2:
        return functools.reduce(functools.partial(apply, function), arguments)
    table = {1: _UNARY, 2: _BINARY}.get(len(arguments), {})
    return (next((name for known, name in table.items() if known is function), "call"), function, *arguments)


class Lowering:
    """Lowers one syntax tree. `operand` gives the index of a node that names a source, or else None."""

    def __init__(self, operand: Callable[[ast.expr], int | None], names: Mapping[str, object]) -> None:
        self._operand = operand
        self._names = names

    def __call__(self, node: ast.expr) -> Program:
        if (index := self._operand(node)) is not None:
            return ("operand", index)
        match node:
            case ast.Constant(value):
                return ("constant", value)
            case ast.Name() | ast.Attribute():
                return ("constant", self._named(node))
            case ast.BinOp(left, op, right):
                return apply(self._function(op), self(left), self(right))
            case ast.UnaryOp(op, value):
                return apply(self._function(op), self(value))
            case ast.BoolOp(op, values):
                return self._join("and" if isinstance(op, ast.And) else "or", [self(it) for it in values])
            case ast.Compare(left, ops, others):
                terms = [self(it) for it in (left, *others)]
                links = [apply(self._function(op), *terms[i : i + 2]) for i, op in enumerate(ops)]
                return self._join("and", links)
            case ast.IfExp(test, body, otherwise):
                return ("if", self(test), self(body), self(otherwise))
            case ast.Call(callee, arguments, []) if callable(function := self._named(callee)):
                return apply(function, *map(self, arguments))
        raise UnknownExpression(ast.dump(node))

    @staticmethod
    def _join(name: str, terms: list[Program]) -> Program:
        return functools.reduce(lambda left, right: (name, left, right), terms)

    @staticmethod
    def _function(op: ast.AST) -> Callable[..., object]:
        if type(op) not in _SYNTAX:
            raise UnknownExpression(type(op).__name__)
        return _SYNTAX[type(op)]

    def _named(self, node: ast.expr) -> object:
        match node:
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.Attribute(base, name):
                module = self._named(base)
                if isinstance(module, types.ModuleType) and hasattr(module, name):
                    return getattr(module, name)
        raise UnknownExpression(ast.dump(node))
