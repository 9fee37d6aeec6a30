"""Comparisons and hashes that are written in C, whose answers Dynamo compiles in."""

import collections
import datetime
import decimal
import enum
import types
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tripguard._dynamo.hooks import survey
from tripguard._dynamo.strict.rules import folded_slots

pytestmark = pytest.mark.skipif(survey.release() < 13, reason="Dynamo does not run them")

X = torch.ones(1)


class Bytes(bytes):
    pass


MAKERS = {
    "date": lambda number: datetime.date(2000 + number, 1, 1),
    "Decimal": decimal.Decimal,
    "bytearray": lambda number: bytearray([number]),
    "memoryview": lambda number: memoryview(bytes([number])),
    "subclass of bytes": lambda number: Bytes([number]),
}


def compiled_with(test, **values):
    held, counter = types.SimpleNamespace(**values), CompileCounter()
    return torch.compile(lambda x: x * (2 if test(held) else 3), backend=counter), held, counter


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("changed", ["left", "right"])
def test_a_comparison_follows_each_operand(enabled, kind, changed):
    make = MAKERS[kind]
    compiled, held, counter = compiled_with(lambda it: it.left == it.right, left=make(1), right=make(1))
    assert compiled(X).item() == 2
    setattr(held, changed, make(1))
    assert (compiled(X).item(), counter.frame_count) == (2, 1)
    setattr(held, changed, make(2))
    assert compiled(X).item() == 3


def test_a_date_recompiles_only_when_it_passes_the_deadline(enabled):
    year = MAKERS["date"]
    compiled, held, counter = compiled_with(lambda it: it.today < it.deadline, today=None, deadline=year(3))
    seen = []
    for number in range(5):
        held.today = year(number)
        seen.append((compiled(X).item(), counter.frame_count))
    assert seen == [(2, 1), (2, 1), (2, 1), (3, 2), (3, 2)]


@pytest.mark.parametrize(
    "test",
    [lambda it: it.value == 1, lambda it: 1 == it.value, lambda it: hash(it.value) == 1],  # noqa: SIM300
)
def test_a_comparison_with_a_literal_and_a_hash_follow_the_value(enabled, test):
    compiled, held, counter = compiled_with(test, value=decimal.Decimal(1))
    assert compiled(X).item() == 2
    held.value = decimal.Decimal(1)
    assert (compiled(X).item(), counter.frame_count) == (2, 1)
    held.value = decimal.Decimal(2)
    assert compiled(X).item() == 3


def test_a_write_in_place_is_seen(enabled):
    compiled, held, _ = compiled_with(lambda it: it.data == b"a", data=memoryview(bytearray(b"a")))
    assert compiled(X).item() == 2
    held.data[0] = 0
    assert compiled(X).item() == 3


def test_a_tuple_that_holds_a_tensor_is_left_to_dynamo(enabled):
    pair = collections.namedtuple("pair", "name tensor")
    compiled, held, counter = compiled_with(lambda it: it.pair == ("other", None), pair=None)
    for _ in range(2):
        held.pair = pair("name", torch.ones(2))
        assert (compiled(X).item(), counter.frame_count) == (3, 1)


def test_a_write_is_seen_where_stock_matches_the_object_by_identity(enabled):
    data = memoryview(bytearray(b"a"))
    compiled, _, counter = compiled_with(lambda it: id(it.data) and it.data == b"a", data=data)
    assert [compiled(X).item() for _ in range(2)] == [2, 2] and counter.frame_count == 1
    data[0] = 0
    assert compiled(X).item() == 3


@pytest.mark.parametrize("base", [enum.IntEnum, enum.StrEnum])
def test_a_comparison_of_an_enums_members_needs_no_guard_of_its_own(enabled, base):
    mode = base("Mode", "first second")
    with mock.patch.object(folded_slots, "_ask", wraps=folded_slots._ask) as ask:
        compiled, held, _ = compiled_with(lambda it: it.left == it.right, left=mode.first, right=mode.first)
        assert [compiled(X).item() for _ in range(2)] == [2, 2] and not ask.called
    held.right = mode.second
    assert compiled(X).item() == 3
