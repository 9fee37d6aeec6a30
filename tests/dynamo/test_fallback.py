"""What Tripguard does not know, it leaves to PyTorch, with one warning."""

import warnings

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch._dynamo.guards import GuardBuilder, GuardManager

import tripguard
from tripguard import _core
from tripguard._dynamo.hooks import manifest, survey, verdicts
from tripguard._dynamo.lowering import accessors, leaves
from tripguard._dynamo.runtime import entries
from tripguard._engine import guards, steps
from tripguard._torch import layout as tensors


def agrees_before_and_after_changes(backend):
    model = Net()
    compiled = torch.compile(model, backend=backend)
    for change in (lambda: None, lambda: setattr(model, "gain", 3), lambda: model.requires_grad_(False)):
        change()
        result, expected = warm(compiled, sample()), model(sample())
        torch.testing.assert_close(result, expected)
        assert result.requires_grad == expected.requires_grad
    assert backend.graphs == 3


def falls_back(backend, cause):
    since = Since()
    with warnings.catch_warnings(action="ignore"):  # of a method that the manifest lacks
        tripguard.enable(verify=True)
    with pytest.warns(tripguard.TripguardWarning, match=cause) as caught:
        agrees_before_and_after_changes(backend)
    assert [it.category for it in caught].count(tripguard.TripguardWarning) == 1
    assert (since.entries, since.fallback_entries, since.checks) == (3, 3, 0)


def test_a_guard_kind_from_the_future(stock, backend, monkeypatch):
    add_lambda_guard, original = GuardManager.add_lambda_guard, GuardBuilder.GLOBAL_STATE

    def add_future_guard(manager, parts, stack):
        add_lambda_guard(manager, lambda _: True, parts, stack)

    def guard_more(builder, guard):
        builder.guard_manager.root.add_future_guard(["future"], None)
        original(builder, guard)

    monkeypatch.setattr(GuardManager, "add_future_guard", add_future_guard, raising=False)
    monkeypatch.setattr(GuardBuilder, "GLOBAL_STATE", guard_more)
    try:
        falls_back(backend, "add_future_guard")
    finally:
        tripguard.disable()  # before monkeypatch takes the method away


def test_an_unknown_argument_list(stock, backend, monkeypatch):
    monkeypatch.setitem(leaves.LEAVES, "add_type_match_guard", lambda leaf: None)
    falls_back(backend, "add_type_match_guard")


def test_an_unknown_accessor(stock, backend, monkeypatch):
    monkeypatch.delitem(accessors.ACCESSORS, "get_generic_dict_manager")
    falls_back(backend, "get_generic_dict_manager")


def test_a_guard_that_is_lowered_wrongly(stock, backend, monkeypatch):
    monkeypatch.setitem(leaves.LEAVES, "add_type_match_guard", lambda leaf, _: leaf.require(guards.Is(0)))
    falls_back(backend, "fails on the frame that it was made for")


def test_a_tree_past_the_limits(stock, backend, monkeypatch):
    def too_deep(leaf, _address):
        place = leaf.place
        for _ in range(2001):
            place = place.at(steps.Type())

    monkeypatch.setitem(leaves.LEAVES, "add_type_match_guard", too_deep)
    falls_back(backend, "past the engine's limits")


def test_an_unknown_version(stock, backend, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    monkeypatch.setattr(verdicts, "of_this_build", lambda: verdicts.Verdict("it has failed its trial"))
    since = Since()
    with pytest.warns(tripguard.TripguardWarning, match=r"PyTorch 9\.0\.0") as caught:
        tripguard.enable()
        tripguard.enable()
    assert [it.category for it in caught].count(tripguard.TripguardWarning) == 1  # PyTorch's imports warn too
    agrees_before_and_after_changes(backend)
    assert since.checks == 0


@pytest.mark.parametrize("field", ["impl", "autograd", "rank", "keys", "traits", "autograd_flags", "grad"])
def test_a_wrong_tensor_layout_is_refused(field):
    layout = tensors.connect().layout
    try:
        assert not tensors._prove({**layout, field: layout[field] - 8})
    finally:
        assert tensors._prove(layout)


def test_an_unknown_tensor_layout_uses_the_public_api(stock, backend, monkeypatch):
    since = Since()
    try:
        with monkeypatch.context() as patched:
            patched.setattr(tensors, "_prove", lambda _layout: False)
            tensors.connect.cache_clear()
            with pytest.warns(tripguard.TripguardWarning, match="tensor layout"):
                tripguard.enable(verify=True)
            assert _core.inspect_tensor(sample()) is None
            agrees_before_and_after_changes(backend)
            dynamic = torch.compile(lambda x: x + (x.shape[0] > 4), backend="eager", dynamic=True)
            for rows in (2, 3, 4, 5, 6, 3):
                torch.testing.assert_close(dynamic(sample(rows)), sample(rows) + (rows > 4))
    finally:
        tensors.connect.cache_clear()
        tensors.connect()
    assert since.fallback_entries == 0 < since.checks


@pytest.mark.parametrize(
    "row", ["COMPILE_WRAPPER", "DISABLE_WRAPPER", "MODULE_CALL_IMPL", "COMPILED_MODULE_CALL"]
)
def test_an_unknown_wrapper_steps_aside(stock, backend, monkeypatch, row):
    hook = getattr(manifest, row)
    monkeypatch.setattr(hook.form(survey.release()), "expected", "another")
    since = Since()
    with pytest.warns(tripguard.TripguardWarning, match="has other source"):
        tripguard.enable(verify=True)
    agrees_before_and_after_changes(backend)
    assert since.stepped_aside["unknown_wrapper"] == 1
    assert since.fallback_entries == 0 < since.fast_checks


@pytest.mark.parametrize("stance", ["default", "eager_on_recompile"])
def test_a_disagreement_with_stock_reaches_the_caller(enabled, backend, stance):
    model = Net()
    compiled = torch.compile(model, backend=backend)
    warm(compiled, sample())
    (entry,) = entries.live_entries(Net.forward.__code__)
    entries.managed_entry(entry.guard_manager).entry.set_oracle(lambda _locals: False)
    with torch.compiler.set_stance(stance), pytest.raises(tripguard.VerificationError, match="own guards"):
        compiled(sample())
    assert backend.graphs == 1


def test_a_blind_witness_is_caught(enabled):
    model = Net()
    compiled = torch.compile(model, backend="eager")
    _core.set_blind(["tensor"])
    try:
        warm(compiled, sample())
    finally:
        _core.set_blind([])
    model.requires_grad_(False)
    with pytest.raises(tripguard.VerificationError, match="a witness passed"):
        compiled(sample())
