"""Testing for a member of a set by a call of `__contains__`, as `inspect.signature` does."""

import types

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tripguard._dynamo.hooks import survey

pytestmark = pytest.mark.skipif(survey.release() < 14, reason="only the cache on disk meets another order")


@pytest.mark.parametrize("kind", [set, frozenset])
def test_it_relies_on_the_answer_and_not_on_the_order(enabled, kind):
    first, reordered = kind([0, 8]), kind([8, 0])
    assert list(first) != list(reordered)
    held, counter = types.SimpleNamespace(members=first), CompileCounter()
    compiled = torch.compile(lambda x: x * (2 if held.members.__contains__(8) else 3), backend=counter)
    seen = []
    for held.members in (first, reordered, kind([0, 9])):
        seen.append((compiled(torch.ones(1)).item(), counter.frame_count))
    assert seen == [(2, 1), (2, 1), (3, 2)]
