"""Finds the place in a draft that a source's name, in Dynamo's spelling, leads to."""

import ast
from typing import NamedTuple

from torch._dynamo.guards import get_framelocals_idx

from tripguard._dynamo.lowering.draft import Draft, Spot
from tripguard._engine import steps
from tripguard._engine.kinds import StepKind


class Path(NamedTuple):
    """Steps from a place that exists. They join the tree, to be fetched on each check, only if used."""

    start: Spot
    steps: tuple[StepKind, ...] = ()

    def then(self, *more: StepKind) -> "Path":
        return Path(self.start, (*self.steps, *more))

    def place(self) -> Spot:
        return self.start.at(*self.steps)


class Names:
    """Resolves the parts of one line of Python."""

    def __init__(self, draft: Draft, line: str) -> None:
        self._draft = draft
        self._line = line.strip().encode()
        self.syntax = ast.parse(self._line, mode="eval").body

    def path(self, node: ast.expr) -> Path | None:
        """The path to the source that a syntax node spells, or None if it spells none."""
        if not isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            return None
        if place := self._draft.named(self._line[node.col_offset : node.end_col_offset].decode()):
            return Path(place)
        root, builder = Path(self._draft.tree.root), self._draft.builder
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return root.then(steps.Local(name, get_framelocals_idx(builder.f_code, name)))
            case ast.Subscript(ast.Name("G"), ast.Constant(str(name))):
                return root.then(steps.Constant(builder.runtime_global_scope), steps.DictItem(name))
            case ast.Subscript(
                ast.Call(ast.Attribute(base, "size" | "stride" as kind), []), ast.Constant(int(i))
            ):
                return self._below(base, steps.Size(i) if kind == "size" else steps.Stride(i))
            case ast.Call(ast.Attribute(base, "storage_offset"), []):
                return self._below(base, steps.StorageOffset())
            case ast.Call(ast.Attribute(ast.Call(ast.Name("___as_tensor"), [base]), "item"), []):
                return self.path(base)  # a number that goes into a tensor at full precision, and out again
            case ast.Subscript(base, ast.Constant(key)):
                return self._below(base, steps.Item(key))
            case ast.Attribute(base, name):
                return self._below(base, steps.Attribute(name))
        return None

    def _below(self, base: ast.expr, step: StepKind) -> Path | None:
        path = self.path(base)
        return path and path.then(step)


def resolve(draft: Draft, name: str) -> Path | None:
    if place := draft.named(name):
        return Path(place)
    try:
        names = Names(draft, name)
    except SyntaxError:
        return None
    return names.path(names.syntax)
