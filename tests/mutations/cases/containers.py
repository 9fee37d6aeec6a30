"""Containers."""

import collections
import enum

import numpy as np
import torch
import torch.utils.checkpoint

from ..models import Holder, call, horner, item_setter, sample, setter
from ..registry import case


@case
def list_item_assigned():
    """A list item is assigned."""
    values = [1, 2, 3]
    return Holder(values, horner), call, item_setter(values, 1, 5)


@case
def list_appended():
    """A list grows."""
    values = [1, 2, 3]
    return Holder(values, horner), call, lambda: values.append(4)


@case
def set_member_exchanged():
    """A set loses one member and gains another."""
    flags = {"double", "other"}
    m = Holder(flags, lambda x, s: x * 2 if "double" in s else x - 1)
    return m, call, lambda: flags.symmetric_difference_update({"double", "new"})


@case
def deque_rotated():
    """A deque is rotated."""
    values = collections.deque([1, 2, 3], maxlen=3)
    return Holder(values, horner), call, values.rotate


@case
def ordered_dict_move_to_end():
    """An OrderedDict is reordered without any item being written."""
    table = collections.OrderedDict(a=1, b=2, c=3)
    m = Holder(table, lambda x, s: horner(x, s.values()))
    return m, call, lambda: table.move_to_end("a")


@case
def dict_missing_key_appears():
    """A key read by get with a default comes into existence."""
    table = {"other": 1}
    m = Holder(table, lambda x, s: x * s.get("gain", 2))
    return m, call, item_setter(table, "gain", 3)


@case
def defaultdict_factory_replaced():
    """A defaultdict gets another factory."""
    table = collections.defaultdict(lambda: 2)

    def run(f):
        table.clear()
        return f(sample(), table)

    return lambda x, s: x * s["gain"], run, setter(table, "default_factory", lambda: 3)


@case
def nested_container_leaf():
    """A list inside a tuple inside a dict changes."""
    leaf = [1, 2]
    m = Holder({"stages": ("first", leaf)}, lambda x, s: horner(x, s["stages"][1]))
    return m, call, item_setter(leaf, 0, 7)


@case
def ndarray_written_in_place():
    """A NumPy array is written in place."""
    array = np.ones(4, dtype=np.float32)
    m = Holder(array, lambda x, s: x * torch.from_numpy(s))
    return m, call, lambda: array.fill(3)


def gain_item_or_one(x, table):
    try:
        return x * table["gain"]
    except KeyError:
        return x + 0


@case
def dict_key_ends_key_error():
    """A dict gains a key whose absence the code used to catch."""
    table = {"other": 1}
    return Holder(table, gain_item_or_one), call, item_setter(table, "gain", 3)


@case
def dict_object_key_ends_key_error():
    """The same, with an enum as the key."""
    mode, table = enum.Enum("Mode", "FAST SLOW"), {}

    def rule(x, state):
        try:
            return x * state[mode.FAST]
        except KeyError:
            return x + 0

    return Holder(table, rule), call, item_setter(table, mode.FAST, 3)


@case
def chain_map_key_appears():
    """The first map of a ChainMap gains a key."""
    table = collections.ChainMap({}, {"gain": 2})
    return Holder(table, lambda x, s: x * s["gain"]), call, item_setter(table, "gain", 3)


@case
def defaultdict_key_appears():
    """A defaultdict is given the key that its factory used to supply."""
    preset = {}

    def run(f):
        return f(sample(), collections.defaultdict(int, preset))

    return lambda x, s: x + s["gain"], run, item_setter(preset, "gain", 3)


@case
def dict_popped_key_appears():
    """A dict is given the key that pop() used to miss."""
    preset = {}
    return (
        lambda x, s: x * s.pop("gain", 2),
        lambda f: f(sample(), dict(preset)),
        item_setter(preset, "gain", 3),
    )


@case
def dict_stops_being_empty():
    """A dict that is only tested for truth gains an item."""
    table = {}
    return Holder(table, lambda x, s: x + 1 if s else x - 1), call, item_setter(table, "a", 1)


def reordered(table, rule):
    def mutate():
        if isinstance(table, collections.OrderedDict):
            table.move_to_end("a")
        else:
            table["a"] = table.pop("a")

    return Holder(table, rule), call, mutate


@case
def ordered_dict_first_key():
    """An OrderedDict of which only the first key is read is reordered."""
    return reordered(collections.OrderedDict(a=1, b=2), lambda x, s: x * s[next(iter(s))])


@case
def ordered_dict_subclass_reordered():
    """A subclass of OrderedDict is reordered."""
    table = type("Table", (collections.OrderedDict,), {})(a=1, b=2, c=3)
    return reordered(table, lambda x, s: horner(x, s.values()))


@case
def ordered_dict_nested_reordered():
    """An OrderedDict inside a dict that is iterated over is reordered."""
    inner = collections.OrderedDict(a=1, b=2)
    m = Holder({"inner": inner}, lambda x, s: horner(x, [v for t in s.values() for v in t.values()]))
    return m, call, lambda: inner.move_to_end("a")


@case
def ordered_dict_copy_reordered():
    """An OrderedDict that the code copies is reordered."""
    return reordered(collections.OrderedDict(a=1, b=2), lambda x, s: horner(x, s.copy().values()))


@case
def dict_unpacked_reordered():
    """A dict that the code unpacks into a call is reordered."""
    return reordered({"a": 1, "b": 2}, lambda x, s: horner(x, (lambda **named: named.values())(**s)))


@case
def dict_merged_reordered():
    """A dict that the code merges into another is reordered."""
    return reordered({"a": 1, "b": 2}, lambda x, s: horner(x, {**s, "c": 3}.values()))


@case
def dict_reversed_reordered():
    """A dict that the code walks backwards is reordered."""
    return reordered({"a": 1, "b": 2}, lambda x, s: horner(x, [s[key] for key in reversed(s)]))


@case
def set_gains_member():
    """A set that is searched gains the member."""
    flags = {"other"}
    return Holder(flags, lambda x, s: x + ("double" in s)), call, lambda: flags.add("double")
