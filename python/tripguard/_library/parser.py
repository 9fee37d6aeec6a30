"""Reads a source's name back. Python's own parser gives the syntax tree, and nothing in it is run."""

import ast
import enum
import re
import sys
import warnings
from collections.abc import Callable, Container
from typing import Any, NoReturn

from tripguard._engine import steps
from tripguard._library import keys
from tripguard._library.checks import checked

Source = Any
"""`sources` imports this module, so `Source` cannot be imported here. It is passed in as `kind`."""
Hop = Callable[[Source], Source]

# Python's parser would reject these characters without a position, or ignore them.
_UNREADABLE = re.compile("[\0\n\r\f\ud800-\udfff]")
_KEY_MAKERS = ("float", "complex", "slice", "__load_module", "___class")
_RANDOM_VALUE = re.compile(r"random_value_(0|[1-9][0-9]{0,17})")
_GENERATOR_STATE = re.compile(r"generator_state_([a-z]+)(?:_(0|[1-9][0-9]{0,17}))?")
_DEEPEST = 10_000


def _error(text: str, column: int, problem: str) -> SyntaxError:
    column = max(1, min(column, len(text) + 1))
    return SyntaxError(f"{problem} at column {column}", ("<source>", 1, column, text))


def syntax_tree(text: str) -> ast.expr:
    """One line of Python. Raises SyntaxError, with a column."""
    if unreadable := _UNREADABLE.search(text):
        raise _error(text, unreadable.end(), f"unexpected {unreadable.group()!r}")
    try:
        if "\\" not in text and not re.search(r"[\d.][a-z]", text):
            return ast.parse(text, mode="eval").body
        with warnings.catch_warnings():  # a bad escape, or `1if`, becomes an error
            warnings.simplefilter("error")
            return ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise _error(text, error.offset or len(text) + 1, error.msg) from None
    except (RecursionError, MemoryError):
        raise _error(text, 1, "too deeply nested") from None


def parse(kind: Any, name: str, local_names: Container[str] = ()) -> Source:
    """A bare name in `local_names` stands for that local."""
    if not checked(name, str, "a source's name"):
        return kind.shape_env()
    try:
        return _Reader(kind, name, local_names).source(syntax_tree(name))
    except RecursionError:
        raise _error(name, 1, "too deeply nested") from None


class _Reader:
    def __init__(self, kind: Any, text: str, local_names: Container[str]) -> None:
        self._kind = kind
        self._text = text
        self._local_names = local_names

    def _fail(self, offset: int | None, problem: str) -> NoReturn:
        column = len(self._text.encode()[:offset].decode(errors="ignore")) + 1
        raise _error(self._text, column, problem) from None

    def _attempt(self, node: ast.expr, make: Callable[..., Any], *arguments: object) -> Any:
        try:
            return make(*arguments)
        except (TypeError, ValueError, OverflowError) as error:
            self._fail(node.col_offset, str(error))

    def source(self, node: ast.expr) -> Source:
        hops: list[tuple[ast.expr, Hop]] = []
        while (source := self._root(node)) is None:
            node, blamed, hop = self._last_hop(node)
            hops.append((blamed, hop))
            if len(hops) > _DEEPEST:  # before 3.14, Python's own parser gives up sooner
                self._fail(0, "too deeply nested")
        for blamed, hop in reversed(hops):
            source = self._attempt(blamed, hop, source)
        assert source is not None
        return source

    def _root(self, node: ast.expr) -> Source | None:
        match node:
            case ast.Subscript(ast.Name("L" | "G" as scope), key) if (
                scope not in self._local_names or isinstance(getattr(key, "value", None), str)
            ):
                make = self._kind.local if scope == "L" else self._kind.global_
                return self._attempt(key, make, self._key(key))
            case ast.Call(ast.Name("___are_deterministic_algorithms_enabled"), [], []):
                return self._kind.deterministic_algorithms()
            case ast.Name(name) if match := _RANDOM_VALUE.fullmatch(name):
                return self._kind.random_value(int(match[1]))
            case ast.Name(name) if name in self._local_names:
                return self._kind.local(name)
            case ast.Name(name) if match := _GENERATOR_STATE.fullmatch(name):
                return self._attempt(node, self._kind.generator_state, ":".join(filter(None, match.groups())))
            case ast.Name(name):
                return self._attempt(node, self._kind.constant, name)
        return None

    def _last_hop(self, node: ast.expr) -> tuple[ast.expr, ast.expr, Hop]:
        """The base, the part to blame if the step is refused, and the step."""
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(base, "size" | "stride" as kind), [], []), key):
                return base, key, lambda it: (it.size if kind == "size" else it.stride)(self._key(key))
            case ast.Subscript(base, key):
                return base, key, lambda it: it[self._key_or_source(key)]
            case ast.Attribute(base, name):
                return base, node, lambda it: it.attr(name)
            case ast.UnaryOp(ast.USub(), base) | ast.Call(ast.Attribute(base, "__neg__"), [], []):
                return base, node, self._kind.__neg__
            case ast.Call(ast.Attribute(base, "storage_offset"), [], []):
                return base, node, self._kind.storage_offset
            case ast.Call(ast.Subscript(ast.Name("G")) as base, [], []):
                return base, node, lambda it: it._then(f"{it}()", steps.Referent())
            case ast.Call(ast.Name("type"), [base], []):
                return base, node, self._kind.type
            case ast.Call(ast.Name("super"), [after, base], []):
                return base, after, lambda it: it.super(self.source(after))
            case ast.Call(ast.Name("getattr"), [base, key], []):
                return base, key, lambda it: it.attr(self._key(key))
            case ast.Call(ast.Name("___odict_getitem"), [base, key], []):
                return base, key, lambda it: it.ordered_item(self._key_or_source(key))
            case ast.Call(ast.Name("___tuple_iterator_getitem"), [base, key], []):
                return base, key, lambda it: it.tuple_iterator_item(self._key(key))
            case ast.Call(function):
                self._fail(function.end_col_offset, "this call is no step of a source")
            case ast.BinOp(left) | ast.Compare(left) | ast.BoolOp(_, [left, *_]):
                rest = self._text.encode()[left.end_col_offset :]
                self._fail(len(self._text.encode()) - len(rest.lstrip(b" )")), "a source has no operators")
        self._fail(node.col_offset, "expected a source, such as L['x']")

    def _key_or_source(self, node: ast.expr) -> object:
        head = node
        while isinstance(head, ast.Attribute | ast.Subscript | ast.UnaryOp) or (
            isinstance(head, ast.Call) and not isinstance(head.func, ast.Name)
        ):
            head = next(it for it in ast.iter_child_nodes(head) if isinstance(it, ast.expr))
        match head:
            case ast.Name(name) if name != "Ellipsis":
                return self.source(node)
            case ast.Call(ast.Name(name)) if name not in _KEY_MAKERS:
                return self.source(node)
        return self._key(node)

    def _key(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("Ellipsis"):
                return ...
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Tuple(parts):
                return tuple(map(self._key, parts))
            case ast.Slice(lower, upper, step):
                return slice(*(it and self._key(it) for it in (lower, upper, step)))
            case ast.Call(ast.Name("float" | "complex" | "slice" as name), parts, []):
                make = {"float": float, "complex": complex, "slice": slice}[name]
                return self._attempt(node, make, *map(self._key, parts))
        return self._loaded(node)

    def _loaded(self, node: ast.expr) -> object:
        """A class or an enum member, or a module on the way to one."""
        try:
            match node:
                case ast.Call(ast.Name("__load_module"), [ast.Constant(str(name))], []):
                    return sys.modules[name]
                case ast.Call(ast.Name("___class"), [ast.Constant(str(name)), ast.Constant(int(serial))], []):
                    return keys.numbered_class(name, serial)
                case ast.Attribute(base, name):
                    return keys.loaded_member(self._loaded(base), name)
                case ast.Call(base, [value], []) if isinstance(kind := self._loaded(base), enum.EnumType):
                    return self._attempt(value, kind, self._key(value))
        except KeyError:
            self._fail(node.col_offset, f"{ast.unparse(node)} is not loaded")
        self._fail(node.col_offset, "expected a constant, a slice, an enum member or a class")
