"""Symbols that stand for sizes, and guards over them."""

import ast
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, final

from tripguard._engine import relations
from tripguard._engine.expressions import Lowering, Program, UnknownExpression
from tripguard._engine.kinds import Described
from tripguard._library import keys, parser
from tripguard._library.changes import Difference, Note
from tripguard._library.checks import checked
from tripguard._library.parts import Part
from tripguard._library.requirements import Requirements
from tripguard._library.sources import NO_VALUE, Source, as_source
from tripguard._library.values import require_type

Number = int | float

_FUNCTIONS = {it.__name__: it for it in (min, max, abs, int, float, round)} | {"math": math}


def _symbols_in(node: ast.AST) -> list[str]:
    names = (it.id for it in ast.walk(node) if isinstance(it, ast.Name))
    return list(dict.fromkeys(name for name in names if name not in _FUNCTIONS))


def _lower(node: ast.expr, symbols: list[str]) -> Program:
    def operand(part: ast.expr) -> int | None:
        return symbols.index(part.id) if isinstance(part, ast.Name) and part.id in symbols else None

    try:
        return Lowering(operand, _FUNCTIONS)(node)
    except UnknownExpression:
        raise ValueError(f"{ast.unparse(node)} is not arithmetic over symbols") from None


def _constant(value: Number) -> ast.expr:
    # A negative `ast.Constant` would be unparsed without brackets: `-2 ** s0` for `(-2) ** s0`.
    return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if value < 0 else ast.Constant(value)


def _binary(op: ast.operator | ast.cmpop, function: Any, *, reflected: bool = False) -> Any:
    def method(self: "Symbolic", other: object) -> Any:
        if type(other) in (int, float, bool):
            other = Symbolic._make(self._env, _constant(other), other)  # type: ignore[arg-type]
        if not isinstance(other, Symbolic):
            if isinstance(op, ast.Eq | ast.NotEq) and hasattr(other, "__index__"):
                return method(self, operator.index(other))
            return NotImplemented
        if other._env is not self._env:
            raise ValueError(f"{self} and {other} belong to different shape environments")
        left, right = (other, self) if reflected else (self, other)
        node = (
            ast.Compare(left._node, [op], [right._node])
            if isinstance(op, ast.cmpop)
            else ast.BinOp(left._node, op, right._node)
        )
        known = left.example is not None and right.example is not None
        return Symbolic._make(self._env, node, function(left.example, right.example) if known else None)

    return method


def _both(op: ast.operator, function: Any) -> "tuple[_Operator, _Operator]":
    return _binary(op, function), _binary(op, function, reflected=True)


def _function(name: str, function: Callable[[Any], Any]) -> Callable[["Symbolic"], "Symbolic"]:
    return lambda self: self._unary(ast.Call(parser.syntax_tree(name), [self._node], []), function)


_Operator = Callable[["Symbolic", "Symbolic | Number"], "Symbolic"]


@final
class Symbolic:
    """A symbol, or arithmetic over symbols. `bool()` and `int()` answer for the example, and add a guard."""

    __slots__ = ("_env", "_node", "example")

    _env: "ShapeEnv"
    _node: ast.expr
    example: Number | None
    """The value for the example inputs, if each symbol has one. Reading it adds no guard."""

    def __init__(self) -> None:
        raise TypeError("make a symbol with ShapeEnv.symbol()")

    @staticmethod
    def _make(env: "ShapeEnv", node: ast.expr, example: Number | None) -> "Symbolic":
        made = object.__new__(Symbolic)
        made._env, made._node, made.example = env, node, example
        return made

    def __repr__(self) -> str:
        return ast.unparse(self._node)

    def __hash__(self) -> int:
        return id(self)

    __add__, __radd__ = _both(ast.Add(), operator.add)
    __sub__, __rsub__ = _both(ast.Sub(), operator.sub)
    __mul__, __rmul__ = _both(ast.Mult(), operator.mul)
    __floordiv__, __rfloordiv__ = _both(ast.FloorDiv(), operator.floordiv)
    __truediv__, __rtruediv__ = _both(ast.Div(), operator.truediv)
    __mod__, __rmod__ = _both(ast.Mod(), operator.mod)
    __pow__, __rpow__ = _both(ast.Pow(), operator.pow)
    __and__, __rand__ = _both(ast.BitAnd(), operator.and_)
    __or__, __ror__ = _both(ast.BitOr(), operator.or_)
    __xor__, __rxor__ = _both(ast.BitXor(), operator.xor)
    __lshift__, __rlshift__ = _both(ast.LShift(), operator.lshift)
    __rshift__, __rrshift__ = _both(ast.RShift(), operator.rshift)
    __lt__: _Operator = _binary(ast.Lt(), operator.lt)
    __le__: _Operator = _binary(ast.LtE(), operator.le)
    __gt__: _Operator = _binary(ast.Gt(), operator.gt)
    __ge__: _Operator = _binary(ast.GtE(), operator.ge)
    __eq__: Any = _binary(ast.Eq(), operator.eq)
    __ne__: Any = _binary(ast.NotEq(), operator.ne)
    __abs__ = _function("abs", abs)
    __floor__ = _function("math.floor", math.floor)
    __ceil__ = _function("math.ceil", math.ceil)
    __trunc__ = _function("math.trunc", math.trunc)
    __round__ = _function("round", round)

    def _unary(self, node: ast.expr, function: Callable[[Any], Any]) -> "Symbolic":
        return Symbolic._make(self._env, node, None if self.example is None else function(self.example))

    def __neg__(self) -> "Symbolic":
        return self._unary(ast.UnaryOp(ast.USub(), self._node), operator.neg)

    def __pos__(self) -> "Symbolic":
        return self

    def __divmod__(self, other: "Symbolic | Number") -> tuple["Symbolic", "Symbolic"]:
        return self // other, self % other

    def _known(self) -> Number:
        if self.example is None:
            unknown = (it for it in _symbols_in(self._node) if self._env._symbols[it].example is None)
            raise ValueError(f"{self} has no value to decide on, since {', '.join(unknown)} has no example")
        return self.example

    def _fixed(self) -> Number:
        value = self._known()
        self._env.require(self == value)
        return value

    def __bool__(self) -> bool:
        truth = bool(self._known())
        self._env.require(self if truth else self._unary(ast.UnaryOp(ast.Not(), self._node), operator.not_))
        return truth

    def __index__(self) -> int:
        value = operator.index(self._known())  # type: ignore[arg-type]
        self._fixed()
        return int(value)

    def __int__(self) -> int:
        return int((_function("int", int)(self) if type(self.example) is float else self)._fixed())

    def __float__(self) -> float:
        return float(self._fixed())


def _of_shapes(text: str, bound: list[tuple[str, str]], *values: object) -> list[Difference]:
    where = ", ".join(f"{name} = {path} = {it!r}" for (name, path), it in zip(bound, values, strict=True))
    return [Difference(text, True, Described(f"False, where {where}") if where else False)]


def relate(needs: Requirements, node: ast.expr, bound: Mapping[str, Part]) -> None:
    symbols = _symbols_in(node)
    note = Note(ast.unparse(node), [(name, bound[name].path) for name in symbols], _of_shapes)
    relation = relations.Expression(_lower(node, symbols))
    needs.builder.relate(note, [bound[name].place for name in symbols], relation)


@final
class ShapeEnv:
    """Symbols, the sources that bind them, and the guards over them."""

    def __init__(self) -> None:
        self._symbols: dict[str, Symbolic] = {}
        self._sources: dict[str, list[Source | str]] = {}
        self._guards: dict[str, ast.expr] = {}
        self._users: weakref.WeakKeyDictionary[Requirements, list[Use]] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"<ShapeEnv of {list(self._symbols)}: {list(self._guards)}>"

    @property
    def guards(self) -> tuple[str, ...]:
        """The guards so far, as Python."""
        return tuple(self._guards)

    def symbol(
        self, *sources: Source | str, example: Number | None = None, name: str | None = None
    ) -> Symbolic:
        """A new symbol, which is `s0`, `s1` and so on unless it is named. All its sources must be equal."""
        if example is not None and type(example) not in (int, float):
            raise TypeError(f"an example must be int or float, not {type(example).__qualname__}")
        for source in sources:
            if not as_source(source).name:
                raise ValueError(NO_VALUE)
        if name is None:
            count = len(self._symbols)
            name = next(it for i in range(count, 2 * count + 1) if (it := f"s{i}") not in self._symbols)
        elif (
            not keys.is_plain_name(checked(name, str, "a symbol's name"))
            or name in _FUNCTIONS
            or name in self._symbols
        ):
            raise ValueError(f"{name!r} is taken, or cannot be the name of a symbol")
        self._sources[name] = list(sources)
        made = self._symbols[name] = Symbolic._make(self, ast.Name(name), example)
        for needs, uses in list(self._users.items()):
            for use in uses:
                use.update(self, needs)
        return made

    def require(self, condition: Symbolic | str | bool) -> None:
        """Add a guard. It also reaches each `Guards` that has taken this environment, cached or not."""
        if condition is True:
            return
        if condition is False:
            raise ValueError("the guard is always false")
        node = self._node(condition)
        text, symbols = ast.unparse(node), _symbols_in(node)
        if text in self._guards:
            return
        _check_bound(node, self._symbols)
        _lower(node, symbols)  # raises for anything but arithmetic
        examples = {name: self._symbols[name].example for name in symbols}
        if None not in examples.values() and not holds(node, examples):
            raise ValueError(f"the guard {text} is false for the examples")
        uses = [(needs, use) for needs, its in self._users.items() for use in its]
        for _, use in uses:
            _check_bound(node, use.sources())
        self._guards[text] = node
        for needs, use in uses:
            use.update(self, needs)

    def integer_inputs(
        self, shapes: Iterable[Iterable[Symbolic | int]], *, uses: Iterable[Symbolic | str] = ()
    ) -> list[Symbolic]:
        """The symbols that a function with inputs of these shapes must be passed as plain integers.

        They are those in the shapes, and in the expressions that it `uses`, that are no input's size.
        """
        sizes = [self._node(it) for shape in shapes for it in shape if not isinstance(it, int)]
        nodes = [*sizes, *map(self._node, uses)]
        wanted = {name for node in nodes for name in _symbols_in(node)}
        if unknown := sorted(wanted - self._symbols.keys()):
            raise ValueError(f"this environment has no symbol {', '.join(unknown)}")
        wanted -= {node.id for node in sizes if isinstance(node, ast.Name)}
        return [symbol for name, symbol in self._symbols.items() if name in wanted]

    def _node(self, expression: object) -> ast.expr:
        if type(expression) is str:
            return parser.syntax_tree(expression.strip())
        if not isinstance(expression, Symbolic):
            raise TypeError(f"expected arithmetic over symbols, not {type(expression).__qualname__}")
        if expression._env is not self:
            raise ValueError(f"{expression} belongs to another shape environment")
        return expression._node


class Use:
    """The use of one `ShapeEnv` by one `Guards`. It picks up symbols and guards that are added later."""

    def __init__(self, env: ShapeEnv, given: Mapping[Any, Source | str] | None, names: Iterable[str]) -> None:
        """A bare name in a source is the local of that name, if it is among `names`."""
        self._names = frozenset(names)
        self._given: dict[str, list[Source | str]] = env._sources if given is None else {}
        """The environment's own table, which may still grow, unless other bindings were given."""
        self._bound: dict[str, Part] = {}
        self._guards_taken = 0
        for symbol, source in (given or {}).items():
            node = env._node(symbol)
            if not isinstance(node, ast.Name) or node.id not in env._symbols:
                raise ValueError(f"{symbol} is not a symbol of this environment")
            self._given.setdefault(node.id, []).append(source)

    def sources(self) -> dict[str, list[Source]]:
        return {name: [as_source(it, self._names) for it in its] for name, its in self._given.items() if its}

    def start(self, env: ShapeEnv, needs: Requirements, fetch: Callable[[Source], object]) -> None:
        """Add the guards so far. Raises ValueError if one has an unbound symbol, or fails on the example."""
        examples: dict[str, Any] = {}
        for name, sources in self.sources().items():
            for source in sources:
                value = fetch(source)
                if type(value) not in (int, float):
                    raise TypeError(f"{source} binds {name}, but is {type(value).__qualname__}, not a number")
                if examples.setdefault(name, value) != value:
                    raise ValueError(f"{name} is bound to both {examples[name]} and {source} = {value}")
        for text, node in env._guards.items():
            if not holds(node, examples):
                raise ValueError(f"the guard {text} is false for the example")
        env._users.setdefault(needs, []).append(self)
        self.update(env, needs, examples)

    def update(self, env: ShapeEnv, needs: Requirements, examples: Mapping[str, object] = {}) -> None:
        for name, sources in self.sources().items():
            if name not in self._bound:
                self._bind(needs, name, sources, examples.get(name, env._symbols[name].example))
        for node in list(env._guards.values())[self._guards_taken :]:
            relate(needs, node, self._bound)
        self._guards_taken = len(env._guards)
        needs.announce()

    def _bind(self, needs: Requirements, name: str, sources: list[Source], example: object) -> None:
        first, *others = bound = [needs.find(source) for source in sources]
        self._bound[name] = first
        for part in bound:
            require_type(needs, part._replace(value=0 if example is None else example))
        for index, other in enumerate(others, 2):
            twin = f"{name}_{index}"
            relate(needs, parser.syntax_tree(f"{name} == {twin}"), {name: first, twin: other})


def _check_bound(node: ast.expr, bound: Mapping[str, object]) -> None:
    if unbound := [name for name in _symbols_in(node) if name not in bound]:
        names = f"symbol{'s' * (len(unbound) > 1)} {', '.join(unbound)}"
        raise ValueError(f"nothing binds the {names}, which the guard {ast.unparse(node)} needs")


def holds(node: ast.expr, values: Mapping[str, object]) -> bool:
    """Evaluates a guard in the engine. Raises ValueError if `values` lacks one of its symbols."""
    _check_bound(node, values)
    needs = Requirements({}, {})
    relate(needs, node, {name: needs.find(Source.local(name)) for name in _symbols_in(node)})
    return not needs.builder.build().tree.failures(dict(values), False)
