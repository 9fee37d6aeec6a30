"""The methods of an opaque object, whose answers Dynamo compiles in."""

import itertools
import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._library import opaque_object

import tripguard
from tripguard._collectors import observers
from tripguard._collectors.auditing import Auditor
from tripguard._dynamo.hooks import survey

pytestmark = pytest.mark.skipif(survey.release() < 14, reason="they are followed from PyTorch 2.14 on")

X = torch.ones(1)


@pytest.fixture(scope="session")
def kind():
    class Gain(opaque_object.CustomClassBase):
        def __init__(self, factors, note=""):
            self.factors, self.note, self.numbers = factors, note, itertools.count(1)
            self.lock = threading.Lock()

        def factor(self, index, *, times=1):
            with self.lock:
                return self.factors[index] * times

        def all(self):
            return self.factors

        def next(self):
            return next(self.numbers)

        def take(self):
            return self.factors.pop()

        def set(self, factor):
            self.factors[0] = factor

    members = dict.fromkeys(("factor", "all", "next", "take", "set"), opaque_object.MemberType.USE_REAL)
    opaque_object.register_custom_class(Gain, typ="symbolic", members=members)
    return Gain


def compiled(function):
    return torch.compile(function, backend=(counter := CompileCounter()), fullgraph=True), counter


def test_another_object_recompiles_only_if_what_the_method_reads_differs(enabled, kind):
    function, counter = compiled(lambda x, gain: x * gain.factor(0, times=5))
    gains = kind([2, 7]), kind([2, 8], "another"), kind([3, 7])
    assert [(function(X, it).item(), counter.frame_count) for it in gains] == [(10, 1), (10, 1), (15, 2)]


def test_a_list_that_it_has_given_may_change_in_place(enabled, kind):
    function, _ = compiled(lambda x, gain: x * sum(gain.all()))
    gain = kind([2])
    assert function(X, gain).item() == 2
    gain.factors.append(3)
    assert function(X, gain).item() == 5


def test_an_answer_that_is_equal_and_of_another_type_recompiles(enabled, kind):
    function, _ = compiled(lambda x, gain: x.long() * gain.factor(0))
    assert [function(X, kind([it])).dtype for it in (2, 2.0)] == [torch.long, torch.float]


def test_a_method_that_now_raises_does_not_run_the_old_code(enabled, kind):
    function, _ = compiled(lambda x, gain: x * gain.factor(0))
    function(X, kind([2]))
    with pytest.raises(IndexError), pytest.warns(tripguard.TripguardWarning, match="no longer compiles"):
        function(X, kind([]))


def test_a_method_that_never_repeats_itself_is_left_as_on_stock(enabled, kind):
    (function, counter), gain = compiled(lambda x, gain: x * gain.next()), kind([])
    assert [function(X, gain).item() for _ in range(3)] == [1, 1, 1] and counter.frame_count == 1


def test_no_guard_calls_a_method_that_changes_the_object(enabled, kind):
    (function, _), gain = compiled(lambda x, gain: x * gain.take()), kind([2] * 4)
    assert [function(X, gain).item() for _ in range(4)] == [2] * 4 and len(gain.factors) == 3


def test_an_object_is_not_changed_by_a_branch_that_it_does_not_take(enabled, kind):
    def reset(x, gain):
        if gain.factor(1):
            gain.set(2)
        return x * gain.factor(0)

    (function, _), other = compiled(reset), kind([3, 0])
    assert function(X, kind([2, 1])).item() == 2
    assert function(X, other).item() == 3 and other.factors == [3, 0]


def test_what_a_guard_fn_reads_is_left_to_it(enabled):
    class Schedule(opaque_object.CustomClassBase):
        def __init__(self):
            self.step, self.peak = 0, 2

        def rate(self):
            return self.peak if self.step >= 3 else 1

    members = {"rate": opaque_object.MemberType.USE_REAL}
    opaque_object.register_custom_class(
        Schedule, typ="symbolic", members=members, guard_fn=lambda it: [it.step >= 3]
    )
    (function, counter), schedule = compiled(lambda x, it: x * it.rate()), Schedule()
    for schedule.step in range(6):
        assert function(X, schedule).item() == schedule.rate()
    assert counter.frame_count == 2
    schedule.peak = 5
    assert function(X, schedule).item() == 5


def test_each_call_of_a_nested_region_follows_its_own_object(enabled, kind):
    region = torch.compiler.nested_compile_region(lambda x, gain: x * gain.factor(0))
    function, _ = compiled(lambda x, first, second: region(region(x, first), second))
    shared = kind([2])
    pairs = (shared, shared), (kind([2]), kind([3])), (kind([2]), kind([2])), (kind([4]), kind([3]))
    assert [function(X, *it).item() for it in pairs] == [4, 6, 4, 12]


def test_an_audit_names_it(stock, kind):
    def drawn(x, gain):
        return x * gain.take()

    observers.add(auditor := Auditor(lambda: None))
    try:
        tripguard.enable()
        compiled(drawn)[0](X, kind([2]))
    finally:
        observers.observers.clear()
    assert "keeps state of its own" in auditor.report()["unaudited"]["drawn"]
