"""Changes that are hard to see: reused addresses, finalisers, and Python in the middle of a check."""

import collections
import gc
import operator
import sys
import types
import warnings

import pytest

from tripguard._core import Entry, Relation
from tripguard._engine import guards, steps
from tripguard._engine.expressions import apply

from .graphs import Collider
from .support import Box, Counting, Plain, Subject, guard_of, pad, reborn, step_of, widen


@pytest.mark.parametrize(
    ("make", "guard"),
    [
        (lambda number: number + 0.5, ("equals", 1.5)),
        (lambda number: [number], ("equals", [1])),
        (lambda number: ([], number), ("equals", ([], 1))),
        (lambda number: {number: 0}, ("dict_has", True, 1)),
        (lambda number: set(range(number)), ("length", 1)),
    ],
)
def test_a_value_is_replaced_by_another_at_its_address(make, guard):
    subject, box = Subject(), Box(make(1))
    subject.value.require(None, guard_of(*guard))
    subject.arm(box)
    address, box.value = id(box.value), None
    candidates = [make(2) for _ in range(100)]  # none gets the address if the witness owns the old value
    box.value = min(candidates, key=lambda it: id(it) != address)
    assert not subject.check(box)


def test_the_root_is_replaced_by_an_instance_of_another_class():
    class Twin:
        __slots__ = Box.__slots__

    subject, box = Subject(), Box()
    subject.x.require(None, guards.Type(id(Box)))
    subject.arm(box)
    address = id(box)
    del box
    twin = reborn(address, Twin)
    assert not subject.check(twin)


def test_a_class_is_replaced_by_another_at_its_address():
    subject, box = Subject(), Box(type("Old", (), {}))
    subject.value.require(None, guards.TypeLacks("a"))
    subject.arm(box)
    gc.collect()
    address, box.value = id(box.value), None
    gc.collect()
    box.value = reborn(address, lambda: type("New", (), {"a": 1}))
    assert not subject.check(box)


def test_a_number_at_the_root_of_a_witness_is_replaced_at_its_address():
    subject, number = Subject(), float("1.5")
    program = apply(operator.lt, ("operand", 0), ("constant", 2))
    subject.builder.relate(None, [subject.x], lambda positions: Relation.expression(positions, program))
    subject.arm(number)
    address = id(number)
    del number
    candidates = [count + 2.5 for count in range(1000)]
    assert not subject.check(min(candidates, key=lambda it: id(it) != address))


def test_an_int_subclass_in_a_relation_is_replaced_at_its_address():
    class Number(int):
        pass

    subject, box = Subject(), Box(Number(1), 2)
    operands = [subject.value, subject.x.at(steps.Attribute("other"))]
    subject.builder.relate(None, operands, lambda positions: Relation.apart(positions, [0, 1], True))
    subject.arm(box)
    address, box.value = id(box.value), None
    box.value = reborn(address, lambda: Number(2))
    assert not subject.check(box)


def test_two_temporaries_in_one_check_share_an_address():
    subject = Subject()
    for step in (("apply", lambda box: Box(box.value)), ("apply", lambda box: Box(box.other))):
        pad(subject.x.at(step_of(*step)), unique=False).at(steps.Attribute("value")).require(
            None, guards.Equals(1)
        )
    box = Box(1, 1)
    scope, entry = {"x": box}, subject.entry
    for count in range(40):
        box.other = 1 if count < 20 else 2
        assert entry.check(scope) == (count < 20)


def test_an_expected_list_that_was_empty_grows():
    subject, expected, box = Subject(), [], Box([])
    subject.value.require(None, guards.Equals(expected))
    subject.arm(box)
    expected.append(1)
    assert not subject.check(box)


def test_a_part_of_an_expected_list_is_freed():
    subject, expected, box = Subject(), [[1] * 20_000], Box([[1] * 20_000])
    subject.value.require(None, guards.Equals(expected))
    subject.arm(box)
    expected[0] = None
    assert not subject.check(box)


@pytest.mark.parametrize("wanted", ["a", Collider("a", False)])
def test_a_key_with_the_same_hash_changes_its_mind(wanted):
    class Fickle(Collider):
        __hash__ = Collider.__hash__

        def __eq__(self, other):
            return self.equal

    fickle = Fickle("a", False)
    subject, box = Subject(), Box({fickle: 1, wanted: 2})
    subject.value.at(steps.DictItem(wanted)).require(None, guards.Equals(2))
    subject.arm(box)
    fickle.equal = True
    assert not subject.check(box)


@pytest.mark.parametrize("keeps_method", [True, False])
def test_a_class_in_a_custom_mro_gains_an_attribute(keeps_method):
    class Stranger:
        pass

    class Adopting(type):
        def mro(cls):
            return [cls, Stranger, object]

    subject, box = Subject(), Box(Adopting("Adopted", (), {}))
    if not keeps_method:
        del Adopting.mro
    subject.value.require(None, guards.TypeLacks("a"))
    subject.arm(box)
    Stranger.a = 1
    # CPython's own method cache can miss this change, so the plain evaluator is no judge here.
    counted = Counting()
    subject.entry.check({"x": box})
    assert counted.invalidations == {"type": 1}


def test_an_instance_gains_an_attribute_that_its_siblings_have():
    """3.12 tells a watcher that this key was modified, not added."""
    kind = type("Own", (Plain,), {})
    kind(a=1, b=2)
    subject, holder = Subject(), kind(a=1)
    subject.x.at(steps.InstanceDict()).require(None, guards.DictLength(1))
    subject.arm(holder)
    holder.b = 2
    assert not subject.check(holder)


def _store(target, value):
    target.a = value


def specialised_store():
    """An attribute store that has been specialised for an instance with a dict of its own."""
    store, holder = types.FunctionType(_store.__code__.replace(), {}), Plain()
    holder.__dict__ = {"a": None}
    for _ in range(200):
        store(holder, None)
    return store, holder


class Finalised:
    def __init__(self, action=None):
        self.action = action

    def __del__(self):
        self.action()


@pytest.mark.parametrize("route", ["instance", "dict", "dict at the root", "dict by index", "whole dict"])
def test_the_finaliser_of_a_replaced_attribute_checks(route):
    """On 3.11 the dict's tag has not changed yet when this finaliser runs."""
    store, holder = specialised_store()
    subject, verdicts = Subject(), []
    root = {"instance": holder, "dict at the root": vars(holder)}.get(route, Box(vars(holder)))
    holder.a = Finalised(lambda: verdicts.append(subject.entry.check({"x": root})))
    match route:
        case "instance":
            subject.x.at(steps.Attribute("a")).require(None, guards.Type(id(Finalised)))
        case "dict":
            subject.value.at(steps.DictItem("a")).require(None, guards.Type(id(Finalised)))
        case "dict at the root":
            widen(subject.x).at(steps.DictItem("a")).require(None, guards.Type(id(Finalised)))
        case "dict by index":
            subject.value.at(steps.DictValueAt(0)).require(None, guards.Type(id(Finalised)))
        case "whole dict":
            subject.value.require(None, guards.DictIs((id("a"), id(holder.a))))
    subject.arm(root)
    store(holder, None)
    assert verdicts == [False]


def test_a_witness_that_a_finaliser_arms_sees_later_changes():
    store, holder = specialised_store()
    subject = Subject()
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    holder.a = Finalised(lambda: subject.arm(holder))
    store(holder, 1)
    assert subject.check(holder)
    store(holder, 2)
    assert not subject.check(holder)


def test_the_finaliser_of_a_replaced_class_attribute_checks():
    subject, box = Subject(), Box(type("Owner", (), {})())
    seen = []

    def check():
        counted = Counting()
        subject.entry.check({"x": box})
        seen.append(counted.invalidations)

    type(box.value).a = Finalised(check)
    subject.value.at(steps.Attribute("a")).require(None, guards.IsNot(id(None)))
    subject.arm(box)
    type(box.value).a = None
    # CPython's own method cache may still give the old value to the finaliser, so its verdict is open.
    assert seen == [{"type": 1}]
    assert not subject.check(box)


def test_a_live_guard_frees_what_later_holes_and_outputs_use():
    subject, box, sabotage = Subject(), Box(Plain(items=[1, 2])), []
    subject.x.require(None, guards.Predicate(lambda _: not sabotage or vars(box.value).clear() or True))
    items = subject.value.at(steps.Attribute("items"))
    items.require(None, guards.Predicate(lambda found: found == [1, 2]))
    subject.outputs = [items]
    subject.arm(box)
    sabotage.append(True)
    assert subject.entry.outputs({"x": box}) == [[1, 2]]
    assert not subject.check(box)


def test_a_live_guard_checks_again_and_replaces_the_witness():
    subject, box, pending, verdicts = Subject(), Box(Plain(a=1)), [], []

    def reenter(_):
        while pending:
            box.value = pending.pop()
            verdicts.append(Entry(subject.entry.tree).check({"x": box}))
        return True

    subject.x.require(None, guards.Predicate(reenter))
    subject.value.at(steps.Attribute("a")).require(None, guards.Equals(1))
    subject.arm(box)
    pending += [Plain(a=2), Plain(a=1)]
    assert subject.entry.check({"x": box})
    assert sorted(verdicts) == [False, True]
    assert not subject.check(box)


def test_a_live_guard_retires_the_entry():
    subject, retiring = Subject(), []
    subject.x.require(None, guards.Predicate(lambda _: not retiring or subject.entry.retire() or True))
    subject.value.require(None, guards.Predicate(bool))
    subject.arm(box := Box(1))
    retiring.append(True)
    assert not subject.entry.check({"x": box})


def test_an_ordered_dict_is_replaced_by_one_with_an_equal_counter():
    def moved(key):
        made = collections.OrderedDict(a=1, b=2, c=3)
        made.move_to_end(key)
        return made

    subject, box = Subject(), Box(moved("a"))
    subject.value.require(None, guards.Ordered((1, 2, 0)))
    subject.arm(box)
    address, box.value = id(box.value), None
    box.value = reborn(address, lambda: moved("b"))
    assert not subject.check(box)


@pytest.mark.skipif(not hasattr(types.CodeType, "co_lnotab"), reason="this Python has no such field")
def test_a_getter_that_warns_stays_live():
    subject, box = Subject(), Box(_store.__code__)
    subject.value.at(steps.Attribute("co_lnotab"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        subject.arm(box)
        warnings.simplefilter("error")
        assert subject.check(box) == (sys.version_info < (3, 12))
