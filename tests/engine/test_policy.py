"""When witnesses are made, shared and given up, told by the engine's counters."""

import collections
import gc
import sys
import weakref

import pytest

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import TreeBuilder

from .support import Box, Counting, Plain, Subject, pad


def heavy(subject):
    """Add so much that is stable that arming again costs more than any one live guard."""
    for index in range(50):
        subject.x.at(steps.Constant(index)).require(None, guards.Equals(index))
    return subject


def steady_state(subject, x, disturb):
    """The counters over 200 checks, each after a disturbance, once the site has had time to adapt."""
    for count in range(230):
        if count == 30:
            counted = Counting()
        disturb(count)
        assert subject.check(x)
    return counted


def test_a_witness_is_armed_on_the_second_hit_and_answers_the_third():
    subject, holder = Subject(), Plain(a=1)
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    seen = []
    for _ in range(4):
        counted = Counting()
        assert subject.check(holder)
        seen.append((counted.armings, counted.fast_checks))
    assert seen == [(0, 0), (1, 0), (0, 1), (0, 1)]


def test_a_light_subtree_is_walked_live():
    builder = TreeBuilder()
    builder.root.at(steps.Local("x", 0)).at(steps.Attribute("a")).require(None, guards.Equals(1))
    entry, scope, counted = _core.Entry(builder.build().tree), {"x": Plain(a=1)}, Counting()
    assert all(entry.check(scope) for _ in range(5))
    assert (counted.armings, counted.fast_checks) == (0, 5)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="a version tag changes with every key")
def test_an_unrelated_key_invalidates_nothing():
    subject, holder = Subject(), Plain(a={"k": 1})
    subject.x.at(steps.Attribute("a")).at(steps.DictItem("k")).require(None, guards.Equals(1))
    subject.arm(holder)
    counted = Counting()
    for count in range(20):
        holder.b = holder.a["other"] = holder.a[count] = count
        del holder.a["other"]
        assert subject.check(holder)
    assert (counted.invalidations, counted.armings, counted.fast_checks) == ({}, 0, 20)


@pytest.mark.parametrize(
    ("cause", "disturb"),
    [
        ("dict", lambda box: setattr(box.value, "a", Plain())),
        ("type", lambda box: setattr(type(box.value), "unrelated", 1)),
        ("object", lambda box: setattr(box, "other", Plain())),
    ],
)
def test_an_invalidation_is_counted_by_cause_and_costs_one_slow_check(cause, disturb):
    subject, box = Subject(), Box(type("Own", (Plain,), {})(a=1))
    subject.value.at(steps.Attribute("a"))
    subject.x.at(steps.Attribute("other"))
    subject.arm(box)
    counted = Counting()
    disturb(box)
    assert all(subject.check(box) for _ in range(3))
    assert (counted.invalidations, counted.armings, counted.fast_checks) == ({cause: 1}, 1, 2)


def test_a_busy_dict_ends_up_on_the_fast_path():
    subject, table = heavy(Subject()), {"k": Plain(a=1)}
    subject.value.require(None, guards.DictLength(1))
    subject.value.at(steps.DictItem("k")).at(steps.Attribute("a")).require(None, guards.Equals(1))
    box = Box(table)
    counted = steady_state(subject, box, lambda _: table.update(k=table.pop("k")))
    assert (counted.armings, counted.fast_checks) == (0, 200)
    table["k"] = Plain(a=2)
    assert not subject.check(box)


def test_a_busy_class_ends_up_on_the_fast_path():
    base = type("Base", (), {"a": 1})
    subject, holder = heavy(Subject()), type("Busy", (base,), {})()
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    counted = steady_state(subject, holder, lambda count: setattr(base, "count", count))
    assert (counted.armings, counted.fast_checks) == (0, 200)
    type(holder).a = 2
    assert not subject.check(holder)


def test_a_class_that_has_run_out_of_tags_is_still_witnessed():
    kind = type("Worn", (), {"a": property(lambda self: 1)})
    for count in range(2000):
        kind.count = count
        assert kind.count == count
    subject, holder = Subject(), kind()
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    assert subject.arm(holder).python_calls(holder) == []
    kind.a = 2
    assert not subject.check(holder)


@pytest.mark.parametrize("holder", [Plain(), Box()], ids=["dict", "slot"])
def test_a_changing_value_ends_up_on_the_fast_path(holder):
    subject = heavy(Subject())
    subject.value.require(None, guards.Type(id(int)))
    counted = steady_state(subject, holder, lambda count: setattr(holder, "value", count))
    assert (counted.armings, counted.fast_checks) == (0, 200)
    holder.value = 1.0
    assert not subject.check(holder)


def test_a_value_that_has_settled_is_witnessed_again():
    class Counted:
        a = property(lambda self: self.value)

    subject, holder = heavy(Subject()), Counted()
    subject.x.at(steps.Attribute("a")).require(None, guards.Type(id(int)))
    steady_state(subject, holder, lambda count: setattr(holder, "value", count))
    assert subject.python_calls(holder) == ["<lambda>"]
    assert all(subject.entry.check({"x": holder}) for _ in range(10_000))
    assert subject.python_calls(holder) == []


def test_each_layer_has_its_own_witness():
    subject, layers = Subject(), [Plain(a=1) for _ in range(36)]
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    counted = Counting()
    assert all(subject.check(layer) for layer in layers * 5)
    assert (counted.armings, counted.fast_checks) == (36, 3 * 36)
    layers[7].a = 2
    assert [index for index, layer in enumerate(layers) if not subject.check(layer)] == [7]
    assert counted.armings == 36


def test_entries_share_a_witness_and_one_lookup_scans_it_once():
    def entry_for(number):
        builder = TreeBuilder()
        pad(builder.root.at(steps.Local("x", 0)), unique=False).at(steps.Attribute("shared")).require(
            None, guards.Equals(1)
        )
        y = builder.root.at(steps.Local("y", 1))
        builder.relate(None, [y], lambda places: _core.Relation.predicate(places, number.__eq__))
        return _core.Entry(builder.build().tree)

    cache, model, entries = _core.Cache(), Plain(shared=1), [entry_for(number) for number in range(8)]
    for entry in entries:
        cache.add(entry)
    counted = Counting()
    assert [cache.find({"x": model, "y": number}) for number in range(8)] == entries
    assert counted.armings == 1
    counted = Counting()
    assert cache.find({"x": model, "y": 0}) == entries[0]  # the last that is tried
    assert counted.scans == 1


@pytest.mark.parametrize("kept", [0, 5000], ids=["addresses reused", "new addresses"])
@pytest.mark.parametrize("hits", [1, 3, 12])
def test_fresh_objects_take_bounded_memory(kept, hits):
    subject, recent = Subject(), collections.deque(maxlen=kept)
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    entry, counted, most = subject.entry, Counting(), 0
    for count in range(60_000 // hits):
        recent.append(scope := {"x": Plain(a=1)})
        assert all(entry.check(scope) for _ in range(hits))
        if count % 100 == 0:
            most = max(most, counted.alive.get("witnesses", 0), counted.watched_dicts)
    assert most <= 200
    if hits == 1:
        assert counted.armings < 100
        assert counted.fast_checks > 0.99 * counted.checks


@pytest.mark.parametrize("uses", [2, 6, 12])
def test_objects_that_are_used_a_few_times_stop_getting_witnesses(uses):
    subject, objects = Subject(), [Plain(a=1) for _ in range(201)]
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    counted = Counting()
    assert all(subject.check(it) for it in objects[:200] for _ in range(uses))
    assert counted.armings < 30
    assert all(subject.check(objects[200]) for _ in range(100))
    counted = Counting()
    assert subject.check(objects[200])
    assert counted.fast_checks == 1  # one that stays still gets its witness


def test_objects_that_are_used_many_times_go_on_getting_witnesses():
    subject, objects = Subject(), [Plain(a=1) for _ in range(50)]
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    counted = Counting()
    assert all(subject.check(it) for it in objects for _ in range(40))
    assert counted.fast_checks == 50 * 38


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there are no dict watchers")
def test_a_dict_that_is_mostly_written_to_is_no_longer_watched():
    subject, table = heavy(Subject()), {"k": 1, "count": 0}
    subject.value.at(steps.DictItem("k")).require(None, guards.Equals(1))
    subject.arm(box := Box(table))
    counted = Counting()
    for table["count"] in range(10_000):
        pass
    assert all(subject.check(box) for _ in range(3))
    assert (counted.armings, counted.fast_checks, counted.watched_dicts) == (1, 2, -1)
    table["k"] = 2
    assert not subject.check(box)


def test_a_later_witness_hears_of_a_key_that_was_written_before():
    holder, subjects = Plain(a=1, b=1), [Subject() for _ in range(3)]
    for subject, name in zip(subjects, "abb", strict=True):
        subject.x.at(steps.Attribute(name)).require(None, guards.Equals(1))
        subject.arm(holder)
        holder.b = 2
        assert subject.check(holder) == (name == "a")
        holder.b = 1


def test_stable_parts_of_fresh_objects_are_witnessed():
    subject, model, wrappers = Subject(), Plain(a=1), []
    pad(subject.value).at(steps.Attribute("a")).require(None, guards.Equals(1))
    for count in range(200):
        if count == 100:
            counted = Counting()
        wrappers.append(Box(model))
        assert subject.check(wrappers[-1])
    assert (counted.armings, counted.scans, counted.fast_checks) == (0, 100, 100)


def test_no_user_object_is_kept_alive():
    def make():
        class Key:
            pass

        class Owner:
            shared = Plain()
            getter = property(lambda self: captured)

        def function(default=Plain()):  # noqa: B008
            pass

        captured, owner = Plain(), Owner()
        vars(owner).update(parts=(Plain(), [Plain()], {Key(): Plain()}), function=function)
        return owner

    subject, owner = Subject(), make()
    parts, function = subject.x.at(steps.Attribute("parts")), subject.x.at(steps.Attribute("function"))
    subject.outputs = [
        *(
            subject.x,
            subject.x.at(steps.Type()),
            function,
            function.at(steps.Defaults()).at(steps.TupleItem(0)),
        ),
        *(subject.x.at(steps.Attribute(name)) for name in ("shared", "getter")),
        *(parts.at(steps.TupleItem(0)), parts.at(steps.TupleItem(1)).at(steps.ListItem(0))),
        *(parts.at(steps.TupleItem(2)).at(kind(0)) for kind in (steps.DictKeyAt, steps.DictValueAt)),
    ]
    function.require(None, guards.Predicate(callable))
    subject.builder.relate(None, subject.outputs[:2], lambda it: _core.Relation.predicate(it, isinstance))
    subject.arm(owner)
    references = [weakref.ref(it) for it in subject.entry.outputs({"x": owner})]
    del owner
    assert references[0]() is None
    gc.collect()
    assert [reference() for reference in references] == [None] * 10


def test_dropping_an_entry_frees_all_that_the_engine_made():
    gc.collect()
    counted, subject, holder = Counting(), Subject(), Plain(unusual={"k": 1})
    subject.x.at(steps.Attribute("unusual")).at(steps.DictItem("k")).require(None, guards.Equals(1))
    subject.arm(holder)
    assert counted.alive["witnesses"] == 1
    del subject
    assert (counted.alive, counted.watched_dicts) == ({}, 0)


def test_dropping_one_witness_does_not_blind_another_on_the_same_dict():
    holder, subjects = Plain(a=1), [Subject() for _ in range(3)]
    for subject in subjects:
        subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
        subject.arm(holder)
    del subject, subjects[2], subjects[0]
    holder.a = 2
    assert not subjects[0].check(holder)
