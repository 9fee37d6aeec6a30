"""Dicts that the code takes whole."""

import collections
import copy

from torch.utils import _pytree

from ..models import Config, Holder, call, item_setter, setter
from ..registry import case, harmless


def key_appears(read):
    options = {"a": 1, "b": 2}
    return Holder(options, lambda x, s: x * read(s)), call, item_setter(options, "z", 3)


def key_moves(read):
    options = {"a": 1, "b": 2}
    return Holder(options, lambda x, s: x * read(s)), call, lambda: options.update(a=options.pop("a"))


def extended(sequence, more):
    sequence.extend(more)
    return sequence


@case
def starred_dict_gains_a_key():
    """The code makes a list of the keys with a star."""
    return key_appears(lambda s: len([*s]))


@case
def dict_in_a_deque_gains_a_key():
    """The code extends a deque by the keys."""
    return key_appears(lambda s: len(extended(collections.deque(), s)))


@case
def dict_made_a_set_gains_a_key():
    """The code makes a set of the keys."""
    return key_appears(lambda s: len(set(s)))


@case
def dict_subtracted_gains_a_key():
    """The code takes the keys from a set."""
    return key_appears(lambda s: 1 + len({"z"}.difference(s)))


@case
def dict_given_to_fromkeys_gains_a_key():
    """The code makes another dict with the keys."""
    return key_appears(lambda s: len(dict.fromkeys(s)))


@case
def printed_dict_gains_a_key():
    """The code formats the dict."""
    return key_appears(lambda s: len(f"{s}"))


@case
def dict_searched_for_gains_a_key():
    """The code looks for the dict in a list."""
    return key_appears(lambda s: 1 + (s in [{"a": 1, "b": 2}]))


@case
def listed_dict_reordered():
    """The code makes a list of the keys."""
    return key_moves(lambda s: ord(extended([], s)[0]))


@case
def mapped_dict_reordered():
    """The code maps a function over the dict as a tree."""
    return key_moves(lambda s: ord(next(iter(_pytree.tree_map(lambda value: value, s)))))


@case
def dict_of_tuples_reordered():
    """The same with a star, where the keys are tuples."""
    table = {(1,): 1, (2,): 2}
    return Holder(table, lambda x, s: x * [*s].pop()[0]), call, lambda: table.update({(1,): table.pop((1,))})


def attribute_appears(read):
    config = Config()
    return Holder(config, lambda x, s: x * read(s)), call, setter(config, "extra", 3)


@case
def unpacked_vars_gain_an_entry():
    """An object gains an attribute, and the code unpacks its __dict__."""
    return attribute_appears(lambda s: len({**s.__dict__}))


@case
def copied_object_gains_an_attribute():
    """An object gains an attribute, and the code copies it."""
    return attribute_appears(lambda s: 1 + hasattr(copy.copy(s), "extra"))


@case
def vars_lose_an_entry():
    """An attribute is deleted that the code looks for in __dict__."""
    config = Config()
    return (
        Holder(config, lambda x, s: x * (1 + ("gain" in s.__dict__))),
        call,
        lambda: delattr(config, "gain"),
    )


@case
def printed_object_changes():
    """An attribute changes that only __repr__ reads."""

    class Named(Config):
        def __repr__(self):
            return "x" * self.gain

    named = Named()
    return Holder(named, lambda x, s: x * len(str(s))), call, setter(named, "gain", 3)


@harmless
def vars_read_by_key_gain_another():
    """The code only asks the __dict__ for keys by name."""
    return attribute_appears(lambda s: s.__dict__["gain"] + s.__dict__.get("other", 1))


@harmless
def dict_read_by_key_gains_another():
    """The code only asks for keys by name."""
    return key_appears(lambda s: s["a"] + s.get("b") + ("c" in s) + isinstance(s, dict))
