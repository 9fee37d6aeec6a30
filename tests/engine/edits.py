"""Values, and edits in place, which a witness has to notice from its evidence alone."""

import collections
import contextlib
import itertools
import math

import torch

from .support import Box, Plain


class Other(Plain):
    pass


VALUES = [
    list,
    lambda: [1, 2],
    dict,
    lambda: {"a": 1, "x": 2},
    lambda: collections.OrderedDict(a=1, x=2),
    lambda: {1, "a"},
    lambda: collections.deque([1, 2]),
    lambda: Plain(),
    lambda: Plain(a=1, x=2),
    lambda: type("Changing", (Plain,), {})(),
    lambda: type("Changing", (), {}),
    lambda: iter((0, 1)),
    lambda: iter(range(2)),
    lambda: torch.zeros(2, 3),
    lambda: math.nan,
]
EDITS = [
    "it.clear()",
    "it.append(3)",
    "it.add(3)",
    "it.pop()",
    "it.reverse()",
    "it[0] = 7",
    "it[-1] = 7",
    "it['a'] = 7",
    "it['x'] = 7",
    "it['new'] = 7",
    "del it['a']",
    "it['a'] = it.pop('a')",
    "it.move_to_end('a')",
    "it.a = it.x = 7",
    "del it.a, it.x",
    "it.__class__ = Other",
    "it.__dict__ = {'a': 7, 'x': 7}",
    "type(it).a = type(it).x = 7 if type(it).__name__ == 'Changing' else 1 / 0",
    "next(it)",
    "it.t_()",
    "it.requires_grad_()",
    "it.data = torch.ones(2, 3).double()",
]


def missed_edits(make_subject):
    """`make_subject(value)` gives a Subject that guards the value in a Box, or None if no guard fits."""
    for make, edit in itertools.product(VALUES, EDITS):
        box = Box(make())
        if (subject := make_subject(box.value)) is None:
            continue
        scope = {"x": box}
        for _ in range(3):
            subject.entry.check(scope)
        with contextlib.suppress(
            ArithmeticError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError
        ):
            exec(edit, {"it": box.value, "Other": Other, "torch": torch})
        if subject.entry.check(scope) == bool(subject.entry.tree.failures(scope, False)):
            yield f"`{edit}` on {make()!r}"
