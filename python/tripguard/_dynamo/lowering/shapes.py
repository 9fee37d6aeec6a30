"""Lowers Dynamo's shape guards to the engine's expressions.

It starts from the Python that Dynamo prints for each SymPy guard, since that text is what stock runs.
"""

import ast
import builtins
import collections
from collections.abc import Mapping

from tripguard._dynamo.lowering.draft import Draft, Note, Spot
from tripguard._dynamo.lowering.names import Names, Path
from tripguard._engine import relations, steps
from tripguard._engine.expressions import Lowering, UnknownExpression
from tripguard._engine.kinds import RelationKind

Lowered = tuple[list[Spot], RelationKind]


def _native(draft: Draft, line: str, scope: Mapping[str, object]) -> Lowered:
    names = Names(draft, line)
    paths: list[Path] = []

    def operand(node: ast.expr) -> int | None:
        if (path := names.path(node)) is None:
            return None
        paths.append(path)
        return len(paths) - 1

    relation: RelationKind = relations.Same()
    match names.syntax:
        case ast.Compare(left, [ast.Is()], [right]):
            if operand(left) is None or operand(right) is None:
                raise UnknownExpression(line)
        case syntax:
            relation = relations.Expression(Lowering(operand, scope)(syntax))
            relation([0] * len(paths))  # refuses one that is nested too deeply
    return [path.place() for path in paths], relation


def _live(draft: Draft, line: str, scope: Mapping[str, object]) -> Lowered:
    function = eval(f"lambda L: ({line})", {**scope, "G": draft.builder.scope["G"]})
    return [draft.tree.root.at(steps.Locals())], relations.Predicate(function)


def lower(draft: Draft, note: Note, lines: list[str], names: Mapping[str, object]) -> None:
    scope = collections.ChainMap(dict(names), vars(builtins))
    verbose = note.verbose_parts if len(note.verbose_parts) == len(lines) else lines
    for line, text in dict(zip(lines, verbose, strict=True)).items():
        try:
            operands, relation = _native(draft, line, scope)
        except (UnknownExpression, RecursionError, OverflowError):
            operands, relation = _live(draft, line, names)
        draft.tree.relate(note._replace(verbose_parts=[text]), operands, relation)
