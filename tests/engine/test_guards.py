"""Each kind of guard and relation, on its own and inside a witness."""

import collections
import itertools
import math
import types

import pytest

from tripguard._core import Entry, Guard, Node, Relation, Tree
from tripguard._engine import guards, steps

from .support import Box, Plain, Subject, guard_of
from .test_steps import advanced, kind_of

MARK = Plain()
NAN = math.nan


class Raising:
    def __getattr__(self, name):
        raise RuntimeError

    def __len__(self):
        raise RuntimeError


class Shorter(list):
    def __len__(self):
        return 1


def moved(**items):
    made = collections.OrderedDict(items)
    made.move_to_end(next(iter(made)))
    return made


# The guard, values that pass, and values that fail.
CASES = [
    (("type", id(int)), [1], [True, 1.0]),
    (("type", id(Plain)), [MARK], [Box(), Plain]),
    (("unwrapped_type", id(int), Box, "value"), [1, Box(1)], [1.0, Box(1.0)]),
    (("is", id(MARK)), [MARK], [Plain(), None]),
    (("is_not", id(None)), [0, MARK], [None]),
    (("equals", 1), [1], [2, 1.0, True]),
    (("equals", 0.0), [0.0, -0.0], [0, NAN]),
    (("equals", [1, (2, [3])]), [[1, (2, [3])], [1.0, (2, [3])]], [[1, (2, [4])], (1, (2, [3])), [1]]),
    (("exact", 0.0), [0.0], [-0.0, 0]),
    (("exact", NAN), [NAN, -NAN], [math.inf]),
    (("exact", 0j), [0j], [complex(0, -0.0)]),
    (("exact", [1, (2,)]), [[1, (2,)]], [[1.0, (2,)], [1, (2.0,)], [1, [2]], [1]]),
    (("exact", {"a": 1, "b": 2}), [{"a": 1, "b": 2}], [{"b": 2, "a": 1}, {"a": True, "b": 2}]),
    (("exact", collections.OrderedDict(a=1, b=2)), [moved(b=2, a=1)], [moved(a=1, b=2)]),
    (("exact", frozenset({1, 2})), [frozenset({2, 1})], [frozenset({1.0, 2}), {1, 2}]),
    (("exact", slice(1, None)), [slice(1, None)], [slice(1.0, None), slice(1)]),
    (("exact", range(0)), [range(0)], [range(1, 1), range(0, 0, 2)]),
    (("same_bits", 0.0), [0.0], [-0.0, 0]),
    (("same_bits", NAN), [float("nan")], [-NAN, math.inf]),
    (("same_bits", 0j), [0j], [complex(0, -0.0), 0.0]),
    (("dict_item_is_empty", "a"), [{}, {"a": {}}, {"a": None}], [{"a": {1: 1}}, 1]),
    (("versioned", itertools.count().__next__, len), [[0]], [[], 1]),
    (("float_nan",), [NAN], [0.0, complex(NAN, 0), "nan"]),
    (("complex_nan",), [complex(NAN, 0), complex(0, NAN)], [0j, NAN]),
    (("lacks_attribute", "a"), [MARK, Box(), 1, Plain], [Plain(a=None), Raising()]),
    (("type_lacks", "append"), [Plain, tuple], [list, Shorter, MARK]),
    (("predicate", len), [[0]], [[], 1]),
    (("length", 1), [[0], (0,), {0}, "a", Shorter(), collections.deque([0])], [[], (0, 1), 1, Raising()]),
    (("dict_length", 1), [{0: 0}, moved(a=1)], [{}, [0]]),
    (("dict_has", True, "a"), [{"a": None}], [{}, {"a"}]),
    (("dict_has", False, "a"), [{"b": 1}, {1: 1}], [{"a": 1}]),
    (("dict_has", False, []), [], [{}]),
    (("set_has", True, 1), [{1}, frozenset({1})], [set(), [1]]),
    (("set_has", False, 1), [{2}, frozenset()], [{1}, frozenset({1})]),
    (("mapping_keys", ("a", "b")), [types.MappingProxyType(moved(b=1, a=2))], [moved(a=1, b=2), {}, 1]),
    (("dict_is", (id(None), id(MARK))), [{None: MARK}], [{None: Plain()}, {None: MARK, 1: 1}, {}, [None]]),
    (("empty", False), [[], {}, (), "", set(), collections.deque()], [None, [0], Shorter(), 0]),
    (("empty", True), [None, []], [[0]]),
    (("dict_keys", ("a", "b"), None), [{"a": 0, "b": 1}, moved(b=0, a=1)], [{"b": 0, "a": 1}, {"a": 0}, 1]),
    (("dict_keys", ("a",), (1,)), [{"a": 1}], [{"a": 1.0}, moved(a=1)]),
    (("keys_within", frozenset("ab")), [{}, {"b": 0}], [{"c": 0}, {1: 0}, ["a"]]),
    (("members", frozenset({1})), [{1}, frozenset({1})], [{1.0}, {1, 2}, set(), [1]]),
    (("dict_stamp", len, 1), [{0: 0}], [{}, [0]]),
    (("ordered", (1, 0)), [moved(a=1, b=2)], [collections.OrderedDict(a=1, b=2), moved(a=1), {0: 0, 1: 1}]),
    (("tuple_iterator_length", 1), [advanced((0, 1))], [iter((0, 1)), iter([0])]),
    (("range_iterator", range(2, 6, 2)), [advanced(range(0, 6, 2))], [iter(range(0, 6, 2)), range(2, 6, 2)]),
    (("unflagged", "flag", None), [MARK], [Plain(flag=True)]),
    (("unflagged", "flag", lambda it: it.flag), [MARK, Plain(flag=True)], [Plain(flag=False)]),
    (("dispatch_keys", 0), [], [MARK, Plain(raw_repr=lambda: "text")]),
    (("check", lambda: True), [None], []),
    (("check", lambda: 1 / 0), [], [None]),
    (("members_in_order", (0, 8)), [{0, 8}, frozenset([0, 8])], [set([8, 0]), {0}, {0.0, 8}, (0, 8)]),  # noqa: C405
    (("no_own_attribute", "t"), [1], []),
    (("frame_globals", 8, 20, 16), [None], []),
    (("no_saved_hooks_or", bool), [None], []),
    (("function_modes", bool, ()), [None], []),
    (("function_modes", bool, (id(Plain),)), [], [None]),
]


@pytest.mark.parametrize(("guard", "passing", "failing"), CASES, ids=kind_of)
def test_guard(guard, passing, failing):
    assert all(map(Guard(*guard), passing))
    assert not any(map(Guard(*guard), failing))
    for good in passing:
        for bad in failing or [good]:
            subject, box = Subject(), Box(good)
            subject.value.require(None, guard_of(*guard))
            subject.arm(box)
            box.value = bad
            assert subject.check(box) == (bad is good)


@pytest.mark.parametrize("guard", [guard for guard, _, _ in CASES], ids=kind_of)
def test_guard_is_safe_on_any_object(guard):
    subject = Subject()
    subject.value.require(None, guard_of(*guard))
    tree = subject.entry.tree
    for value in (None, 1, "a", (), [], {}, set(), int, Plain, MARK, Raising(), len, math, iter(())):
        scope = {"x": Box(value)}
        assert {Entry(tree).check(scope) for _ in range(3)} == {not tree.failures(scope, False)}


def test_a_versioned_guard_asks_again_only_at_a_new_version():
    version, answers = [0], [False, True, False]
    guard = Guard("versioned", lambda: version[0], lambda _: answers.pop(0))
    assert [guard(None) for _ in range(4)] == [False, True, True, True]
    version[0] += 1
    assert not guard(None)


def test_a_scope_predicate_sees_the_locals():
    subject = Subject()
    subject.builder.root.require(None, guards.ScopePredicate(lambda scope: scope["y"]))
    subject.arm(MARK, y=True)
    assert not subject.check(MARK, y=False)
    assert not subject.check(MARK)


def related(make):
    """A relation between two witnessed values and the live local `y`."""
    subject = Subject()
    operands = [
        subject.value,
        subject.x.at(steps.Attribute("other")),
        subject.builder.root.at(steps.Local("y", 1)),
    ]
    subject.builder.relate(None, operands, make)
    return subject


def test_same():
    box = Box(MARK, MARK)
    subject = related(Relation.same).arm(box, y=MARK)
    assert not subject.check(box, y=Plain())
    box.other = Plain()
    assert not subject.check(box, y=MARK)


def test_apart():
    box = Box(MARK, Plain())
    subject = related(lambda positions: Relation.apart(positions, [0, 1, 0], False)).arm(box, y=None)
    assert subject.check(box, y=MARK)
    assert not subject.check(box, y=box.other)
    box.other = MARK
    assert not subject.check(box, y=None)


def test_apart_by_value_lets_zero_repeat():
    box = Box(1000, 0)
    subject = related(lambda positions: Relation.apart(positions, [0, 1, 2], True)).arm(box, y=0)
    assert subject.check(box, y=1001)
    assert not subject.check(box, y=int("1000"))


def test_a_predicate_over_witnessed_values_still_runs_on_each_check():
    box = Box([1], [2])
    subject = related(lambda positions: Relation.predicate(positions, lambda a, b, y: a + b == y))
    subject.arm(box, y=[1, 2])
    assert not subject.check(box, y=[2, 1])
    box.value.clear()
    assert not subject.check(box, y=[1, 2])


def test_failures_name_the_place_and_the_value():
    subject = Subject()
    subject.value.require(None, guards.Equals(1))
    absent = subject.x.at(steps.Attribute("absent"))
    tree = subject.entry.tree
    assert tree.failures({"x": Box(2)}, True) == [
        ("step", absent.position, 0, []),
        ("guard", subject.value.position, 0, [2]),
    ]
    assert len(tree.failures({"x": Box(2)}, False)) == 1


def test_bad_trees_are_refused():
    root = Node([], [], False)
    with pytest.raises(ValueError, match="not kept"):
        Tree(root, [], [0])
    with pytest.raises(IndexError):
        Tree(root, [Relation.same([1, 2])], [])
    with pytest.raises(ValueError, match="label"):
        Relation.apart([1, 2], [0], False)
