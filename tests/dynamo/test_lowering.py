"""Each accessor and guard that Dynamo's builder offers is lowered, and tells what stock's tells."""

import collections
import contextlib
import dataclasses
import itertools
import math
import sys
import types
import weakref

import numpy
import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch._C._dynamo import guards as stock_guards
from torch._dynamo import guards as dynamo_guards

import tripguard
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.lowering import accessors, leaves, relations
from tripguard._dynamo.runtime import entries

NAN = math.nan
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Settings:
    gain: int


def test_the_tables_cover_the_builder():
    owners = (stock_guards.GuardManager, stock_guards.RootGuardManager, stock_guards.DictGuardManager)
    offered = {
        it for owner in owners for it in vars(owner) if it.startswith("add_") or it.endswith("_manager")
    }
    offered |= {it for it in vars(stock_guards).keys() & vars(dynamo_guards) if it.startswith("install_")}
    assert offered - {"clone_manager"} <= {*accessors.ACCESSORS, *leaves.LEAVES, *relations.RELATIONS}


def advanced(iterable, steps):
    iterator = iter(iterable)
    collections.deque(itertools.islice(iterator, steps), 0)
    return iterator


def fold(x, values):
    for value in values:
        x = x * 2 + value
    return x


def with_grad(gradient):
    tensor = torch.ones(4, requires_grad=True)
    tensor.grad = gradient
    return tensor


def marked(dimension):
    tensor = sample(3)
    torch._dynamo.mark_dynamic(tensor, dimension)
    return tensor


def keyword_default(gain):
    return lambda x, *, by=gain: x * by


ONE, OTHER, BASE = sample(), sample(), torch.arange(8.0)
HELD = Settings(2), Settings(3)

# For each case: the function, and makers of its second argument.
CASES = {
    "tuple_iterator": (fold, [lambda: iter((1, 2)), lambda: advanced((0, 1, 2), 1), lambda: iter((1, 3))]),
    "range_iterator": (
        fold,
        [lambda: iter(range(3)), lambda: advanced(range(3), 1), lambda: iter(range(1, 3))],
    ),
    "deque": (fold, [lambda: collections.deque([1, 2]), lambda: collections.deque([2, 1])]),
    "set_members": (lambda x, s: x + sum(s), [lambda: {1, 2}, lambda: {1, 3}, lambda: {1}]),
    "set_contains": (lambda x, s: x + (1 in s), [lambda: {1}, lambda: {2}, lambda: frozenset({1})]),
    "dict_order": (lambda x, d: fold(x, d.values()), [lambda: {1: 1, 2: 2}, lambda: {2: 2, 1: 1}, dict]),
    "dict_contains": (lambda x, d: x + ("a" in d), [lambda: {"a": 1}, lambda: {"b": 1}]),
    "mapping_proxy": (
        lambda x, d: x + len(d) + d["a"],
        [lambda: types.MappingProxyType({"a": 1}), lambda: types.MappingProxyType({"a": 1, "b": 2})],
    ),
    "float_nan": (lambda x, v: x + math.isnan(v), [lambda: NAN, lambda: 1.0, lambda: float("nan")]),
    "complex_nan": (lambda x, v: x * v, [lambda: complex(NAN, 1), lambda: 1j]),
    "singletons": (
        lambda x, v: x + (v is None) + 2 * (v is True),
        [lambda: None, lambda: True, lambda: False],
    ),
    "hasattr": (
        lambda x, v: x + hasattr(v, "a"),
        [types.SimpleNamespace, lambda: types.SimpleNamespace(a=1)],
    ),
    "named_tuple": (lambda x, v: x * v.second, [lambda: Pair(1, 2), lambda: Pair(1, 3)]),
    "dataclass": (
        lambda x, v: x * len(dataclasses.fields(v)) * v.gain,
        [lambda: Settings(2), lambda: Settings(3)],
    ),
    "weakref": (lambda x, v: x * v().gain, [lambda: weakref.ref(HELD[0]), lambda: weakref.ref(HELD[1])]),
    "keyword_default": (lambda x, v: v(x), [lambda: keyword_default(2), lambda: keyword_default(3)]),
    "numpy": (lambda x, v: x + torch.from_numpy(v), [lambda: numpy.ones(4), lambda: numpy.ones(4, "f")]),
    "grad": (
        lambda x, v: x + 1 if v.grad is None else x + v.grad,
        [lambda: with_grad(None), lambda: with_grad(torch.ones(4))],
    ),
    "aliasing": (lambda x, v: x + (v[0] is v[1]) + v[1], [lambda: (ONE, ONE), lambda: (ONE, OTHER)]),
    "layouts": (
        lambda x, v: x.sum() + v.is_contiguous() + v.sum(),
        [sample, lambda: sample().t(), lambda: sample().double(), lambda: torch.ones(1, 2, 1, 2, 1, 2, 2)],
    ),
    "views": (lambda x, v: x + v, [lambda: BASE[:4], lambda: torch.ones(8, requires_grad=True)[:4]]),
    "markings": (lambda x, v: x.sum() + v, [lambda: marked(0), lambda: sample(3), lambda: marked(1)]),
    "module": (lambda x, v: x * v.gain + v.first.in_features, [Net, lambda: Net().eval()]),
}


def graphs_run(function, makers, backend):
    torch._dynamo.reset()
    compiled, first_graph, first_run = (
        torch.compile(function, backend=backend),
        backend.graphs,
        len(backend.ran),
    )
    for make in makers * 2:
        for _ in range(4):
            torch.testing.assert_close(compiled(sample(), make()), function(sample(), make()), equal_nan=True)
    return [number - first_graph for number in backend.ran[first_run:]]


@pytest.mark.parametrize("name", CASES)
def test_each_call_runs_the_graph_that_it_runs_on_stock(stock, backend, name):
    expected = graphs_run(*CASES[name], backend)
    tripguard.enable(strict=False, verify=True)
    since = Since()
    assert graphs_run(*CASES[name], backend) == expected
    assert since.fallback_entries == 0 < since.checks


AMBIENT = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default_device": lambda: torch.device("cpu"),
    "dual_level": torch.autograd.forward_ad.dual_level,
    "function_mode": torch.overrides.BaseTorchFunctionMode,
    "excluded_keys": torch._C._AutoDispatchBelowAutograd,
}


@pytest.mark.parametrize("name", AMBIENT)
def test_thread_state_picks_the_graph_that_it_picks_on_stock(stock, backend, name):
    def run():
        torch._dynamo.reset()
        compiled, x, first_graph = torch.compile(Net(), backend=backend), sample(), backend.graphs
        backend.ran.clear()
        for _ in range(4):
            compiled(x)
            with AMBIENT[name]():
                compiled(x)
        return [number - first_graph for number in backend.ran]

    expected = run()
    tripguard.enable(strict=False, verify=True)
    assert run() == expected


def test_overlapping_inputs_are_guarded_as_on_stock(stock):
    def update(a, b):
        a.mul_(2)
        return a + b

    tripguard.enable(strict=False, verify=True)
    compiled, since = torch.compile(update, backend="aot_eager", dynamic=True), Since()
    for start in (4, 4, 4, 4, 2, 2):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        result = compiled(ours[:4], ours[start : start + 4])
        torch.testing.assert_close(result, update(theirs[:4], theirs[start : start + 4]))
    assert (since.entries, since.fallback_entries) == (2, 0)


@pytest.mark.parametrize("strict", [True, False])
def test_guards_that_only_strictness_adds_are_marked(stock, strict):
    tripguard.enable(strict=strict)
    torch.compile(Net(), backend="eager")(sample())
    (entry,) = entries.live_entries(Net.forward.__code__)
    built = entries.managed_entry(entry.guard_manager).built
    marked_text = [note.verbose_parts[0] for note in built.guard_notes if note.strict]
    assert any("_forward_hooks" in text for text in marked_text) == strict
    assert not any("gain == 2" in text or "check_tensor" in text for text in marked_text)


def python_calls(function, *arguments):
    """The names of the Python functions that one check of the function's only entry calls."""
    (entry,) = entries.live_entries(function.__code__)
    check, calls = entries.managed_entry(entry.guard_manager).entry.check, []
    scope = dict(zip(function.__code__.co_varnames, arguments, strict=False))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        assert check(scope)
    finally:
        sys.setprofile(None)
    return calls


def test_a_plain_check_runs_no_python(stock, backend):
    def function(x):
        return x + 1

    tripguard.enable()
    warm(torch.compile(function, backend=backend), ONE)
    assert python_calls(function, ONE) == []


@pytest.mark.skipif(survey.release() < 16, reason="PyTorch guards annotations from 2.16")
def test_an_annotation_is_guarded(enabled, backend):
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for annotation, graphs in ((None, 1), ({"stage": 1}, 2), ({"stage": 1}, 2), ({"stage": 2}, 3), (None, 3)):
        with torch.fx.traceback.annotate(annotation) if annotation else contextlib.nullcontext():
            warm(compiled, ONE)
        assert backend.graphs == graphs
