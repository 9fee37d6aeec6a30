"""Expression programs mean what Python's own evaluation of their text means."""

import ast
import itertools
import math
import random

import pytest

from tripguard._core import Relation
from tripguard._engine import steps
from tripguard._engine.expressions import Lowering, UnknownExpression

from .support import LONG_STEPS, SEED, Box, Subject

NAMES = {"math": math, **{it.__name__: it for it in (min, max, abs, int, float, round, bool)}}
EDGES = [sign * (base + step) for base in (2**31, 2**53, 2**63) for step in (-1, 0, 1) for sign in (1, -1)]
SMALL = [0, 1, -1, 2, 3, -3, 7, -7, 64, True, False]
REALS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 3.0, 2.0**53, 2.0**63, 1e308, 5e-324]
NUMBERS = [*SMALL, *EDGES, 10**400, *REALS, math.inf, -math.inf, math.nan]
# Right operands of the last three are bounded, or Python itself would never finish.
BINARY = [
    *(f"({{}} {it} {{}})" for it in "+ - * // % / & | ^ < <= == != > >= and or".split()),  # noqa: SIM905
    *("min({}, {})", "max({}, {})"),
    *(f"({{}} {it} max(min({{}}, 70), -70))" for it in ("**", "<<", ">>")),
]
UNARY = [
    *(f"({it}{{}})" for it in ("-", "+", "~", "not ")),
    *(f"{it}({{}})" for it in ("abs", "int", "float", "round", "bool")),
    *(f"math.{it}({{}})" for it in ("floor", "ceil", "trunc", "isnan", "sqrt")),
]
TERNARY = ["({} if {} else {})", "({} <= {} < {})", "min({}, {}, {})", "({} and {} or {})"]


def lower(text):
    def operand(node):
        return "abc".index(node.id) if isinstance(node, ast.Name) and node.id in ("a", "b", "c") else None

    return Lowering(operand, NAMES)(ast.parse(text, mode="eval").body)


def subject_for(text):
    """`a` and `b` are witnessed, and `c` is live."""
    subject, program = Subject(), lower(text)
    operands = [
        subject.value,
        subject.x.at(steps.Attribute("other")),
        subject.builder.root.at(steps.Local("c", 1)),
    ]
    subject.builder.relate(None, operands, lambda positions: Relation.expression(positions, program))
    return subject


class Comparison:
    """A verdict is only a truth, so the value is pinned down by comparing it with Python's."""

    def __init__(self, text):
        self.text, self.code = text, compile(text, "<expression>", "eval")
        self.truth, self.equal = subject_for(text), subject_for(f"({text}) == c")
        self.box = Box()

    def run(self, a, b):
        self.box.value, self.box.other = a, b
        try:
            expected = eval(self.code, NAMES, {"a": a, "b": b})
        except (ArithmeticError, TypeError, ValueError):
            expected = None  # a guard that raises fails
        assert self.truth.check(self.box, c=None) == bool(expected), (self.text, a, b)
        is_comparable = expected is not None and expected == expected
        assert self.equal.check(self.box, c=expected) == is_comparable, (self.text, a, b)
        if type(expected) is int:
            assert not self.equal.check(self.box, c=expected + 1), (self.text, a, b)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ~True
@pytest.mark.parametrize("form", BINARY + UNARY)
def test_each_operator_on_every_pair_of_edge_cases(form):
    comparison = Comparison(form.format("a", "b"))
    for a, b in itertools.product(NUMBERS, NUMBERS if form in BINARY else [0]):
        comparison.run(a, b)


def random_text(chooser, depth):
    if depth == 0 or chooser.random() < 0.15:
        return chooser.choice(("a", "b", f"({chooser.choice(SMALL + EDGES + REALS)!r})"))
    form = chooser.choice(chooser.choice((BINARY, BINARY, BINARY, UNARY, TERNARY)))
    return form.format(*(random_text(chooser, depth - 1) for _ in range(form.count("{}"))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ~True
def test_random_expressions():
    chooser = random.Random(SEED)
    for _ in range(max(500, LONG_STEPS // 50)):
        comparison = Comparison(random_text(chooser, 3))
        for _ in range(12):
            comparison.run(*chooser.choices(chooser.choice((SMALL, SMALL + REALS, NUMBERS)), k=2))


def test_an_expression_over_witnessed_numbers_is_settled_and_reopened():
    subject, box = Subject(), Box(6, 4.0)
    program = lower("a // 4 + b == 5")
    operands = [subject.value, subject.x.at(steps.Attribute("other"))]
    subject.builder.relate(None, operands, lambda positions: Relation.expression(positions, program))
    subject.arm(box)
    box.value = 8
    assert not subject.check(box)


def test_other_types_use_their_own_operators_on_every_check():
    class Shifty(int):
        def __lt__(self, other):
            return self.answer

    subject, box = subject_for("a < 0"), Box(Shifty(5))
    box.value.answer = True
    subject.arm(box, c=0)
    box.value.answer = False
    assert not subject.check(box, c=0)


@pytest.mark.parametrize("text", ["a is b", "a[0]", "a.real", "unknown(a)", "round(a, ndigits=1)", "min(*a)"])
def test_unknown_syntax_is_not_lowered(text):
    with pytest.raises(UnknownExpression):
        lower(text)


@pytest.mark.parametrize(
    "program", [(), ("operand", 1), ("add", abs, ("operand", 0)), ("cube", abs), ("and",), ("call", 1)]
)
def test_a_bad_program_is_refused(program):
    with pytest.raises((TypeError, ValueError)):
        Relation.expression([1], program)


def test_a_program_past_the_limit_is_refused():
    program = ("operand", 0)
    for _ in range(600):
        program = ("absolute", abs, program)
    with pytest.raises(OverflowError, match="nested"):
        Relation.expression([1], program)
