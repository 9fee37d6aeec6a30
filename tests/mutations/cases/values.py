"""Values that compare equal, or never do."""

import math

import torch
import torch.utils.checkpoint

from ..models import Holder, call, horner, item_setter, sample, setter
from ..registry import case


def scalar_case(before, after, rule):
    m = Holder(before, rule)
    return m, call, setter(m, "state", after)


@case
def scalar_int_to_float():
    """1 becomes 1.0, which changes type promotion."""
    return scalar_case(1, 1.0, lambda x, s: x.long() * s)


@case
def scalar_int_to_float_in_tuple():
    """(1, 2) becomes (1.0, 2), which changes type promotion."""
    return scalar_case((1, 2), (1.0, 2), lambda x, s: x.long() * s[0])


@case
def scalar_zero_changes_sign():
    """0.0 becomes -0.0."""
    return scalar_case(0.0, -0.0, lambda x, s: x * math.copysign(1, s))


@case
def scalar_nan_to_number():
    """NaN becomes a number."""
    return scalar_case(math.nan, 2.0, lambda x, s: x + 1 if math.isnan(s) else x * s)


@case
def scalar_complex_nan_other_part():
    """A complex number keeps its NaN part while the other part changes."""

    def rule(x, state):
        return x * torch.full((4,), state).imag

    return scalar_case(complex(math.nan, 2), complex(math.nan, 3), rule)


@case
def scalar_zero_changes_sign_in_tuple():
    """(0.0,) becomes (-0.0,)."""
    return scalar_case((0.0,), (-0.0,), lambda x, s: x * math.copysign(1, s[0]))


@case
def scalar_int_to_bool_in_nested_tuple():
    """((1,),) becomes ((True,),)."""
    return scalar_case(((1,),), ((True,),), lambda x, s: torch.full((4,), s[0][0]))


@case
def scalar_complex_zero_changes_sign():
    """The zero part of a complex number changes its sign."""
    return scalar_case(complex(1, 0.0), complex(1, -0.0), lambda x, s: x * math.copysign(1, s.imag))


@case
def scalar_varying_float_zero_changes_sign():
    """An argument that has already varied goes from 0.0 to -0.0."""
    values = [1.0, 2.0, 0.0]

    def run(f):
        return [f(sample(), value) for value in values]

    return lambda x, s: x * math.copysign(1, s), run, item_setter(values, 2, -0.0)


@case
def list_inside_tuple_changed():
    """A list inside a module's tuple of constants changes."""
    leaf = [1, 2]
    return Holder((0, leaf), lambda x, s: horner(x, s[1])), call, item_setter(leaf, 0, 7)


@case
def dict_key_int_to_float():
    """A dict's key 1 becomes 1.0."""
    return scalar_case({1: None}, {1.0: None}, lambda x, s: x.long() * next(iter(s)))


@case
def frozenset_member_int_to_float():
    """A frozenset's member 1 becomes 1.0."""
    return scalar_case(frozenset({1}), frozenset({1.0}), lambda x, s: x.long() * max(s))


@case
def float_subclass_zero_changes_sign():
    """0.0 becomes -0.0 in a subclass of float."""
    rate = type("Rate", (float,), {})
    return scalar_case(rate(0.0), rate(-0.0), lambda x, s: x * math.copysign(1, float(s)))
