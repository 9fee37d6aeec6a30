"""Each kind of step, on its own and inside a witness."""

import collections
import sys
import types
import weakref

import pytest

import tripguard._engine  # noqa: F401
from tripguard._core import Entry, Step
from tripguard._engine import guards, steps

from .support import Box, Plain, Subject, step_of

MARK = Plain()


class Parent:
    inherited = MARK
    descriptor = property(lambda self: 1)


class Child(Parent):
    def __getattr__(self, name):
        return MARK


class Lying:
    def __getitem__(self, key):
        return None

    def __iter__(self):
        return iter(())

    def __missing__(self, key):
        return MARK


LyingList, LyingTuple, LyingDict, LyingSet = (type("Sub", (Lying, it), {}) for it in (list, tuple, dict, set))


def function(a=1, *, b=2):
    pass


def closure(captured=MARK):
    return lambda: captured


def with_gap():
    made = {"gone": 0, "a": 1, "b": MARK}
    del made["gone"]
    return made


def advanced(items):
    iterator = iter(items)
    next(iterator)
    return iterator


INSTANCE, CLOSURE = Plain(a=MARK), closure()
WITNESSED = [
    (("constant", MARK), None, MARK),
    (("attribute", "a"), INSTANCE, MARK),
    (("attribute", "inherited"), Child(), MARK),
    (("attribute", "inherited"), Child, MARK),
    (("attribute", "value"), Box(MARK), MARK),
    (("attribute", "modules"), sys, sys.modules),
    (("generic_attribute", "a"), INSTANCE, MARK),
    (("instance_dict",), INSTANCE, vars(INSTANCE)),
    (("type",), INSTANCE, Plain),
    (("type_mro",), Child, Child.__mro__),
    (("type_mro",), bool, bool.__mro__),
    (("type_lookup", "descriptor"), Child, vars(Parent)["descriptor"]),
    (("code",), function, function.__code__),
    (("code",), types.MethodType(function, MARK), function.__code__),
    (("closure",), CLOSURE, CLOSURE.__closure__),
    (("defaults",), function, function.__defaults__),
    (("kwdefaults",), function, function.__kwdefaults__),
    (("referent",), weakref.ref(MARK), MARK),
    (("referent",), weakref.ref(Plain()), None),
    (("item", "a"), {"a": MARK}, MARK),
    (("item", -1), [0, MARK], MARK),
    (("dict_item", "a"), LyingDict(a=MARK), MARK),
    (("dict_item", MARK), {MARK: INSTANCE}, INSTANCE),
    (("dict_key_at", 1), {"a": 0, MARK: 1}, MARK),
    (("dict_value_at", 1), with_gap(), MARK),
    (("dict_value_at", 0), vars(INSTANCE), MARK),
    (("list_item", 1), LyingList([0, MARK]), MARK),
    (("tuple_item", 1), LyingTuple((0, MARK)), MARK),
]
LIVE = [
    (("item", "a"), collections.defaultdict(lambda: MARK), MARK),
    (("item", 0), LyingList([MARK]), None),
    (("set_item", 0), LyingSet([MARK]), MARK),
    (("set_item", 1), {0: 0, MARK: 1}.keys(), MARK),
    (("tuple_iterator_item", 1), advanced((0, 1, MARK)), MARK),
    (("call",), CLOSURE, MARK),
    (("apply", lambda box: box.value), Box(MARK), MARK),
]
NOWHERE = [
    (("attribute", "b"), INSTANCE),
    (("generic_attribute", "b"), Child()),
    (("instance_dict",), Box()),
    (("type_dict",), INSTANCE),
    (("type_mro",), INSTANCE),
    (("type_lookup", "absent"), Child),
    (("type_lookup", "a"), INSTANCE),
    (("code",), len),
    (("closure",), function),
    (("defaults",), CLOSURE),
    (("kwdefaults",), CLOSURE),
    (("referent",), CLOSURE),
    (("item", 2), [0, 1]),
    (("item", []), {}),
    (("dict_item", "a"), LyingDict()),
    (("dict_item", 0), [0]),
    (("dict_key_at", 2), with_gap()),
    (("dict_value_at", -1), with_gap()),
    (("list_item", 0), (0,)),
    (("list_item", -1), [0]),
    (("tuple_item", 1), (0,)),
    (("set_item", 1), {0}),
    (("tuple_iterator_item", 2), advanced((0, 1, 2))),
    (("tuple_iterator_item", 0), iter([0])),
    (("call",), MARK),
    (("apply", len), MARK),
    *(((kind,), MARK) for kind in ("grad", "storage", "storage_offset")),
    *(((kind, 0), [0]) for kind in ("size", "stride")),
]


def kind_of(value):
    return value[0] if type(value) is tuple and type(value[0]) is str else ""


@pytest.mark.parametrize(("step", "parent", "expected"), WITNESSED + LIVE, ids=kind_of)
def test_step_gives(step, parent, expected):
    assert Step(*step)(parent) is expected
    subject, box = Subject(), Box(parent)
    subject.outputs = [subject.value.at(step_of(*step))]
    subject.arm(box)
    assert subject.entry.outputs({"x": box})[0] is expected


@pytest.mark.parametrize(("step", "parent"), NOWHERE, ids=kind_of)
def test_step_leads_nowhere(step, parent):
    with pytest.raises(LookupError):
        Step(*step)(parent)
    subject, box = Subject(), Box(parent)
    subject.value.at(step_of(*step))
    tree = subject.entry.tree
    assert not any(Entry(tree).check({"x": box}) for _ in range(3))


@pytest.mark.parametrize("step", [step for step, *_ in WITNESSED + LIVE + NOWHERE], ids=kind_of)
def test_step_is_safe_on_any_object(step):
    subject = Subject()
    subject.value.at(step_of(*step))
    tree = subject.entry.tree
    for parent in (None, 1, "a", (), [], {}, set(), int, Child, Child(), Box(), function, sys, iter(())):
        scope = {"x": Box(parent)}
        assert {Entry(tree).check(scope) for _ in range(3)} == {not tree.failures(scope, False)}


@pytest.mark.parametrize("kind", ["type_dict", "instance_dict"])
@pytest.mark.parametrize("owner", [Parent, float])
def test_the_dict_of_a_class_is_its_real_one(kind, owner):
    assert Step(kind)(owner) == dict(vars(owner))
    subject = Subject()
    subject.value.at(step_of(kind)).require(None, guards.DictLength(len(vars(owner))))
    subject.arm(Box(owner))


def test_steps_out_of_the_scope():
    subject = Subject()
    subject.outputs = [subject.builder.root.at(steps.Local("y", 1)), subject.builder.root.at(steps.Locals())]
    scope = {"x": 0, "y": MARK}
    assert subject.entry.outputs(scope) == [MARK, scope]
    assert not subject.check(0)


def test_an_interrupt_is_not_a_miss():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Step("apply", interrupt)(None)


def test_equal_steps_are_one_object():
    assert Step("item", ("a", 1000)) == Step("item", ("a", int("1000")))
    assert len({Step("item", key) for key in (1, 1.0, True, 0.0, -0.0, (1,), (1.0,))}) == 7
    assert Step("constant", []) != Step("constant", [])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("sideways",), ValueError),
        (("attribute",), TypeError),
        (("attribute", 1), TypeError),
        (("list_item", 2**70), OverflowError),
        (("apply", 1), TypeError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        Step(*arguments)
