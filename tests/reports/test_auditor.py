import gc
import inspect
import os
import pathlib
import random
import subprocess
import sys
import types
import warnings

import pytest

import tripguard

torch = pytest.importorskip("torch")
nn = torch.nn

from tripguard._dynamo.hooks import survey

X = torch.ones(2, 2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        self.mode = "a"

    def forward(self, x):
        return self.proj(x) * len(self.mode)


def warmed():
    model = Net()
    step = torch.compile(model, backend="eager", dynamic=False)
    step(X)
    step(X)
    return model, step


def stale(auditor):
    return auditor.report()["stale_calls"]


def test_changes_that_stock_sees_are_not_flagged(auditor):
    model, step = warmed()
    model.mode = "bb"
    for x in (X, torch.ones(3, 2), X):
        step(x)
    assert auditor.report() == {"calls": 5, "stale_calls": 0, "findings": [], "unaudited": {}}


def test_a_change_counts_on_each_call_until_it_is_undone(auditor):
    model, step = warmed()
    handle = model.proj.register_forward_hook(lambda module, inputs, output: output * 0)
    for _ in range(3):
        assert not step(X).any()
    handle.remove()
    step(X)
    (finding,) = auditor.report()["findings"]
    assert [finding[key] for key in ("calls", "first_call", "last_call")] == [3, 3, 5]
    assert finding["called_at"]["text"] == "assert not step(X).any()"
    assert [change["source"] for change in finding["changes"]] == ["self.proj._forward_hooks"]


def test_stock_is_stale_only_on_the_entries_that_it_compiled_before_the_change(auditor):
    model, step = warmed()
    model.proj.register_forward_hook(lambda module, inputs, output: output * 0)
    step(torch.ones(3, 2))  # stock recompiles for the size, and so sees the hook
    step(torch.ones(3, 2))
    assert stale(auditor) == 0
    step(X)
    assert stale(auditor) == 1


def test_a_reset_empties_stocks_cache_too(auditor):
    model, step = warmed()
    model.proj.register_forward_hook(lambda module, inputs, output: output * 0)
    torch.compiler.reset()
    step(X)
    step(X)
    assert stale(auditor) == 0


def test_stock_keeps_an_entry_that_died_of_a_strict_guard(auditor):
    class Scaler:
        __init__ = eval("lambda self: setattr(self, 'gain', 2)")

    step = torch.compile(lambda x: x * Scaler().gain, backend="eager")
    step(X)
    Scaler.__init__ = eval("lambda self: setattr(self, 'gain', 3)")
    gc.collect()
    for _ in range(2):
        assert step(X).equal(X * 3)
    assert stale(auditor) == 2


def test_a_generator_is_stale_once_its_state_is_another(auditor):
    generator = random.Random()
    step = torch.compile(lambda x: x * generator.random(), backend="eager")
    for _ in range(3):
        generator.seed(1)
        step(X)
    assert stale(auditor) == 0
    step(X)
    (finding,) = auditor.report()["findings"]
    assert [change["source"] for change in finding["changes"]] == ["generator.getstate()"]


def test_an_unseeded_generator_is_stale_from_the_second_call(auditor):
    step = torch.compile(lambda x: x * random.Random().random(), backend="eager")
    for _ in range(3):
        step(X)
    assert stale(auditor) == 2


def test_a_variable_that_is_read_through_getenv_is_flagged(auditor, monkeypatch):
    monkeypatch.setenv("AUDITED_GAIN", "2")
    step = torch.compile(lambda x: x * int(os.getenv("AUDITED_GAIN")), backend="eager")
    step(X)
    monkeypatch.setenv("AUDITED_OTHER", "3")
    step(X)
    assert stale(auditor) == 0
    monkeypatch.setenv("AUDITED_GAIN", "3")
    step(X)
    assert stale(auditor) == 1


@pytest.mark.skipif(survey.release() < 13, reason="stock guards the parts of a signature")
def test_of_a_stored_signature_only_what_stock_skips_is_flagged(auditor):
    held = types.SimpleNamespace(sig=inspect.signature(lambda a: 0), sigma="a")
    step = torch.compile(lambda x: x * len(held.sig.parameters) * len(held.sigma), backend="eager")
    step(X)
    held.sigma = "bb"
    step(X)
    held.sig, kept = types.SimpleNamespace(parameters="abc"), held.sig
    step(X)
    held.sig = kept
    step(X)
    assert stale(auditor) == 0
    held.sig = inspect.signature(lambda a, b: 0)
    step(X)
    assert stale(auditor) == 1


@pytest.mark.parametrize("uses", [1, 2])
def test_a_nested_region_is_named_if_stock_reuses_its_trace(auditor, uses):
    if survey.release() < 14:
        pytest.skip("stock may trace each use")
    region = torch.compiler.nested_compile_region(lambda x: x.sin())

    def layers(x):
        for _ in range(uses):
            x = region(x)
        return x

    torch.compile(layers, backend="eager")(X)
    assert list(auditor.report()["unaudited"]) == ["layers"] * (uses - 1)


def test_a_numpy_array_can_be_audited(auditor):
    array = pytest.importorskip("numpy").ones(2)
    torch.compile(lambda x: x * torch.from_numpy(array), backend="eager")(X)
    assert auditor.report() == {"calls": 1, "stale_calls": 0, "findings": [], "unaudited": {}}


def test_what_cannot_be_audited_is_said(auditor):
    tripguard.enable(strict=False)
    warmed()
    assert auditor.report()["unaudited"] == {"Net.forward": "it was compiled under enable(strict=False)"}


@pytest.mark.slow
def test_every_mutation_on_which_stock_is_stale_is_flagged():
    command = [sys.executable, "-m", "reports.audit_cases"]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[1], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if ": FAILED" in line] == []
    assert done.returncode == 0, done.stderr
    assert ": flagged" in done.stdout


def test_it_counts_the_calls_under_a_patch_that_only_the_backend_sees(auditor, monkeypatch):
    step = torch.compile(lambda x: torch.nn.functional.relu(x), backend="aot_eager")
    step(X)
    monkeypatch.setattr(torch, "relu", torch.sin)
    step(X), step(X)
    assert stale(auditor) == 2


def test_it_names_a_function_that_relies_on_what_no_guard_can_see(auditor):
    def versioned(x):
        return x + x._version

    def plain(x):
        return x + 1

    inner = torch.compile(Net(), backend="eager")
    inner.register_forward_hook(lambda *_: None)

    def outer(x):
        return inner(x)

    for function in (versioned, plain, outer):
        torch.compile(function, backend="eager")(X)
    unaudited = auditor.report()["unaudited"]
    assert sorted(unaudited) == ["outer", "versioned"]
    assert "_version" in unaudited["versioned"] and "hooks" in unaudited["outer"]


def logging_hook(module, inputs, output):
    print(output.sum().item())


@pytest.mark.parametrize("hook", [logging_hook, torch.compiler.disable(logging_hook)])
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.filterwarnings("ignore::tripguard.TripguardWarning")
def test_a_hook_that_breaks_the_graph_counts_on_each_call(auditor, hook, fullgraph):
    model = Net()
    step = torch.compile(model, backend="eager", fullgraph=fullgraph)
    step(X)
    model.proj.register_forward_hook(hook)
    for _ in range(500):
        step(X)
    assert (auditor.report()["calls"], stale(auditor)) == (501, 500)


def test_calls_are_audited_past_the_recompile_limit(auditor):
    with torch._dynamo.config.patch(recompile_limit=1):
        model, step = warmed()
        step(X.expand(3, 2, 2))
        model.proj.register_forward_hook(logging_hook)
        for x in (X, X.expand(3, 2, 2)) * 3:
            step(x)
    assert (auditor.report()["calls"], stale(auditor)) == (9, 3)


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_filter_that_drops_guards_is_warned_of_once(auditor, keeps_all):
    def keep(entries):
        return [keeps_all or it.guard_type != "TENSOR_MATCH" for it in entries]

    with warnings.catch_warnings(record=True, action="always") as given:
        for function in (Net(), lambda x: x + 1):
            torch.compile(function, backend="eager", options={"guard_filter_fn": keep})(X)
    told = [str(it.message) for it in given if it.category is tripguard.TripguardWarning]
    assert ["Net.forward" in it and "TENSOR_MATCH" in it for it in told] == [True] * (not keeps_all)
    assert list(auditor.report()["unaudited"]) == ["Net.forward", "<lambda>"] * (not keeps_all)


def test_a_stance_that_skips_guards_is_warned_of(auditor):
    with (
        pytest.warns(tripguard.TripguardWarning, match="skip most"),
        torch.compiler.set_stance(skip_guard_eval_unsafe=True),
    ):
        assert auditor.report()["unaudited"]
