"""Edits source code at random, with no knowledge of what Tripguard can see."""

import ast
import copy
from typing import NamedTuple

VARIABLE = "BLIND_EDIT"
_OPERATORS = [
    (ast.Add, ast.Sub, ast.Mult, ast.Div),
    (ast.Eq, ast.NotEq, ast.Lt, ast.GtE),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.And, ast.Or),
    (ast.USub, ast.UAdd),
]
_DECORATORS = ["no_grad()", "enable_grad()", "inference_mode()", "autocast('cpu')", "compiler.disable"]
_DECORATORS += ["compiler.allow_in_graph"]


class Edit(NamedTuple):
    kind: str
    index: int
    """Of the edited node, in the order of `ast.walk`."""
    line: int
    new: ast.AST

    def __str__(self):
        return f"{self.kind}, line {self.line}: {ast.unparse(self.new).splitlines()[0][:100]}"


def _with(node, **fields):
    vars(made := copy.copy(node)).update(fields)
    return made


def _other_constant(value, texts, random):
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, int | float):
        return random.choice([value + 1, value * 2 + 1, -value - 1])
    return random.choice(texts) if isinstance(value, str) else value


def _other_operator(operator, random):
    alike = next((it for it in _OPERATORS if type(operator) in it), ())
    return random.choice([it() for it in alike if it is not type(operator)] or [operator])


def _choices(node, tree, random):
    """Each kind of edit that suits the node, with the node's replacement."""
    everything = list(ast.walk(tree))
    if isinstance(node, ast.Constant):
        texts = [it.value for it in everything if isinstance(it, ast.Constant) and type(it.value) is str]
        yield (
            "constant",
            ast.Constant(_other_constant(node.value, [it for it in texts if len(it) < 20], random)),
        )
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.UnaryOp | ast.AugAssign):
        yield "operator", _with(node, op=_other_operator(node.op, random))
    if isinstance(node, ast.Compare):
        yield "operator", _with(node, ops=[_other_operator(it, random) for it in node.ops])
    if isinstance(node, ast.FunctionDef):
        added = ast.parse(f"torch.{random.choice(_DECORATORS)}", mode="eval").body
        yield "decorator", _with(node, decorator_list=[*node.decorator_list[: random.randrange(2)], added])
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.decorator_list:
        yield "decorator", _with(node, decorator_list=node.decorator_list[1:])
    if isinstance(node, ast.FunctionDef | ast.Lambda) and node.args.defaults:
        defaults = [*node.args.defaults[:-1], ast.Constant(random.choice([0, 3, 0.5, True, None]))]
        yield "default", _with(node, args=_with(node.args, defaults=defaults))
    if isinstance(node, ast.ClassDef):
        earlier = [it.name for it in tree.body if isinstance(it, ast.ClassDef) and it.lineno < node.lineno]
        if earlier:
            yield "base", _with(node, bases=[ast.Name(random.choice(earlier[-3:])), *node.bases[1:]])
        yield "base", _with(node, bases=node.bases[::-1] if len(node.bases) > 1 else [])
    if isinstance(node, ast.stmt) and not isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef):
        yield "deletion", ast.Pass()


def edits(source, lines, count, random):
    """Different edits to those of the source's lines that are in `lines`."""
    tree, found = ast.parse(source), {}
    nodes = [(index, it) for index, it in enumerate(ast.walk(tree)) if getattr(it, "lineno", 0) in lines]
    kinds = (ast.Constant, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Lambda, ast.stmt)
    nodes = [it for it in nodes if isinstance(it[1], kinds)]
    for index, node in random.choices(nodes, k=count * 5):
        if len(found) < count and (choices := list(_choices(node, tree, random))):
            kind, new = random.choice(choices)
            if ast.dump(new) != ast.dump(node) and _compiles(
                edit := Edit(kind, index, node.lineno, new), tree
            ):
                found[index, ast.dump(new)] = edit
    return list(found.values())


def _replaced(root, old, new):
    """A copy of `root` with `new` in the place of `old`."""
    return copy.deepcopy(root, {id(old): new})


def _compiles(edit, tree):
    old = list(ast.walk(tree))[edit.index]
    try:
        compile(
            ast.unparse(ast.fix_missing_locations(_replaced(_statement(tree, old), old, edit.new))),
            "",
            "exec",
        )
    except (SyntaxError, ValueError):
        return False
    return True


def _statement(scope, node):
    """The statement around the node that runs on import: one of the module's, or of a class's."""
    outer = next(it for it in scope.body if any(each is node for each in ast.walk(it)))
    is_inside = isinstance(outer, ast.ClassDef) and any(
        each is node for it in outer.body for each in ast.walk(it)
    )
    return _statement(outer, node) if is_inside else outer


def edited(source, edit):
    tree = ast.parse(source)
    return ast.unparse(ast.fix_missing_locations(_replaced(tree, list(ast.walk(tree))[edit.index], edit.new)))


def switchable(source, chosen):
    """One source for all these edits. On import it makes the one whose number is in the environment."""
    tree = ast.parse(source)
    nodes, branches = list(ast.walk(tree)), {}
    for number, edit in enumerate(chosen):
        statement = _statement(tree, nodes[edit.index])
        test = ast.parse(f"__import__('os').environ.get('{VARIABLE}') == '{number}'", mode="eval").body
        branches.setdefault(statement, []).append((test, _replaced(statement, nodes[edit.index], edit.new)))

    class Switch(ast.NodeTransformer):
        def visit(self, node):
            made = self.generic_visit(node)
            for test, other in branches.get(node, ()):
                made = ast.If(test, [other], [made])
            return made

    return ast.unparse(ast.fix_missing_locations(Switch().visit(tree)))
