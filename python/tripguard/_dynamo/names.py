"""Finds the place in a draft that a source's name, in Dynamo's spelling, leads to."""

import ast

from torch._dynamo.guards import get_framelocals_idx

from tripguard._dynamo.draft import Draft, Spot


class Path:
    """Steps from a place that exists. They join the tree, to be fetched on each check, only if used."""

    def __init__(self, start: Spot, *steps: tuple[object, ...]) -> None:
        self.start = start
        self.steps = steps

    def then(self, *step: object) -> "Path":
        return Path(self.start, *self.steps, step)

    def place(self) -> Spot:
        place = self.start
        for kind, *arguments in self.steps:
            place = place.at(str(kind), *arguments)
        return place


class Names:
    """Resolves the parts of one line of Python."""

    def __init__(self, draft: Draft, line: str) -> None:
        self._draft = draft
        self._line = line.strip().encode()
        self.syntax = ast.parse(self._line, mode="eval").body

    def path(self, node: ast.expr) -> Path | None:
        """None if the node names no source."""
        if not isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            return None
        if place := self._draft.named(self._line[node.col_offset : node.end_col_offset].decode()):
            return Path(place)
        root, builder = Path(self._draft.tree.root), self._draft.builder
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return root.then("local", name, get_framelocals_idx(builder.f_code, name))
            case ast.Subscript(ast.Name("G"), ast.Constant(str(name))):
                return root.then("constant", builder.runtime_global_scope).then("dict_item", name)
            case ast.Subscript(
                ast.Call(ast.Attribute(base, "size" | "stride" as kind), []), ast.Constant(int(i))
            ):
                return self._below(base, kind, i)
            case ast.Call(ast.Attribute(base, "storage_offset"), []):
                return self._below(base, "storage_offset")
            case ast.Call(ast.Attribute(ast.Call(ast.Name("___as_tensor"), [base]), "item"), []):
                return self.path(base)  # a number that goes into a tensor at full precision, and out again
            case ast.Subscript(base, ast.Constant(key)):
                return self._below(base, "item", key)
            case ast.Attribute(base, name):
                return self._below(base, "attribute", name)
        return None

    def _below(self, base: ast.expr, *step: object) -> Path | None:
        path = self.path(base)
        return path and path.then(*step)


def resolve(draft: Draft, name: str) -> Path | None:
    if place := draft.named(name):
        return Path(place)
    try:
        names = Names(draft, name)
    except SyntaxError:
        return None
    return names.path(names.syntax)
