"""A hook that is gone or has changed, a PyTorch that Tripguard has not met, and a hook of ours that fails."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.variables.misc import SuperVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

import tripguard
from tripguard import _plugin
from tripguard._cli import main
from tripguard._collectors import auditing, observers, profiling
from tripguard._dynamo.hooks import features, manifest, survey, verdicts
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import name_of, target_of
from tripguard._dynamo.hooks.rows import Signature
from tripguard._dynamo.strict.rules import classes, lookups, module_hooks, randomness

X = torch.ones(2)


@pytest.fixture
def altered(stock):
    """Like `monkeypatch`, but Tripguard lets go of what was altered before that is put back."""
    with pytest.MonkeyPatch.context() as patch:
        yield patch
        tripguard.disable()
        observers.observers.clear()
        tripguard._core.set_profile(False)
    survey._release_for.cache_clear()


@contextlib.contextmanager
def one_warning(*texts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (warning,) = (it for it in caught if it.category is tripguard.TripguardWarning)
    for text in texts:
        assert text in str(warning.message)


def call_it(patch, version):
    patch.setattr(torch, "__version__", type(torch.__version__)(version))
    patch.setattr(verdicts, "of_this_build", lambda: verdicts.Verdict("it has failed its trial"))


def hooked_model():
    model = nn.Sequential(nn.Tanh())
    compiled = torch.compile(model, backend="eager")
    for _ in range(3):
        compiled(X)
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    return model, compiled


def sees_a_hook():
    model, compiled = hooked_model()
    return torch.equal(compiled(X), model(X))


def sees_a_new_method():
    class Settings:
        def apply(self, x):
            return x * 2

    settings, original = Settings(), Settings.apply
    compiled = torch.compile(lambda x: settings.apply(x), backend="eager")
    assert torch.equal(compiled(X), X * 2)
    Settings.apply = lambda self, x: original(self, x) + 1
    return torch.equal(compiled(X), X * 2 + 1)


def off():
    return {it for it in features.FEATURES if _plugin.attachment().why_off(it)}


def test_a_hook_that_is_gone_costs_one_protection(altered):
    altered.delattr(SuperVariable, "_resolved_getattr_and_source")
    with one_warning("super()", "_resolved_getattr_and_source is gone"):
        tripguard.enable()
    assert off() - {"saving", "recompiles"} == {"inheritance"}  # those two need every protection
    assert sees_a_hook()


def test_each_method_that_takes_other_parameters_turns_off_what_needs_it(altered):
    early = [it for it in survey.all_rows() if not it.is_late]  # the others are compared on first use
    rows = [it for it in early if isinstance(it.form(survey.release()), Signature)]
    assert len(rows) > 100
    for hook in rows[::5]:
        with altered.context() as patch:
            patch.setattr(hook.owner(), name_of(hook), lambda renamed: None)
            attachment = Attachment()
        assert not any(map(attachment.is_on, hook.needed_by)), name_of(hook)


def test_a_base_class_does_not_stand_in_for_a_method_that_is_gone(altered):
    altered.delattr(UserDefinedObjectVariable, "call_method")
    with one_warning("UserDefinedObjectVariable.call_method is gone"):
        tripguard.enable()
    assert "lookups" in off()


def test_another_librarys_wrapper_is_no_mismatch(altered):
    original = SuperVariable._resolved_getattr_and_source
    altered.setattr(SuperVariable, "_resolved_getattr_and_source", lambda *a, **k: original(*a, **k))
    tripguard.enable()
    assert off() == set()


@pytest.mark.parametrize(
    "version", ["2.17.0a0+git1234567", "2.16.0.dev20270101", "2.9.1", "3.0.0", "unknown"]
)
def test_an_unmet_version_keeps_strict_guards_and_reports(altered, version):
    call_it(altered, version)
    before = tripguard.stats()
    with one_warning(f"does not know PyTorch {version}", "own evaluator", "the engine"):
        tripguard.enable()
        tripguard.enable(strict=False)
        tripguard.enable()
        assert sees_a_hook()
        assert sees_a_new_method()
    assert {features.FEATURES[it].kind for it in off()} == {"shortcut"}
    assert "_forward_hooks" in str(tripguard.explain())
    assert (tripguard.stats().checks, tripguard.stats().direct_calls) == (before.checks, before.direct_calls)


def test_an_unmet_version_loses_only_what_does_not_match(altered):
    original = target_of(manifest.OBJECT_HASH)
    altered.setattr(
        UserDefinedObjectVariable, name_of(manifest.OBJECT_HASH), lambda self, a, b: original(self)
    )
    altered.delattr(SuperVariable, "_resolved_getattr_and_source")
    call_it(altered, "2.17.0a0+git1234567")
    with one_warning("does not know PyTorch", "super()", "special methods", "objects that become one"):
        tripguard.enable()
        assert sees_a_hook()
    protections = {it for it in off() if features.FEATURES[it].kind == "protection"}
    assert protections == {"inheritance", "operators", "identity", "folded_slots"}


def test_an_unmet_version_whose_guards_cannot_be_recorded_still_explains(altered):
    create = torch._guards.Guard.create
    altered.setattr(torch._guards.Guard, "create", lambda self, maker: create(self, maker))
    call_it(altered, "2.17.0a0+git1234567")
    with one_warning("changes in your own names", "the audit"):
        tripguard.enable()
        assert sees_a_hook()
    assert "_forward_hooks" in str(tripguard.explain())


def test_an_unmet_version_is_audited_and_profiled(altered):
    call_it(altered, "2.17.0a0+git1234567")
    observers.add(auditor := auditing.Auditor(lambda: None))
    observers.add(profiler := profiling.Profiler(0.0, lambda: None))
    with one_warning("does not know PyTorch"):
        tripguard.enable()
        _, compiled = hooked_model()
        for _ in range(4):
            compiled(X)
    assert (auditor.report()["calls"], auditor.report()["stale_calls"]) == (7, 4)
    (function,) = profiler.report()["functions"]
    assert (function["calls"], function["recompiles"], function["fallback_entries"]) == (7, 1, 2)


def fail(*args, **kwargs):
    raise ZeroDivisionError("a bug")


def fail_on_its_own_frame(cursor, *args):
    cursor.require(lambda value: False, "False")


@pytest.mark.parametrize(
    ("module", "name", "bug", "protection"),
    [
        (lookups, "object_relies_on", fail, "class attributes"),  # before Dynamo's function
        (lookups, "_class_attribute_found", fail, "class attributes"),  # after it
        (randomness, "traces_strictly", fail, "random generators"),  # in its place
        (classes, "make_guards", fail, "changes to classes"),
        (classes, "_require_bases", fail, "changes to classes"),
        (classes, "_require_bases", fail_on_its_own_frame, "changes to classes"),
    ],
)
def test_a_protection_that_fails_steps_aside(altered, module, name, bug, protection):
    class Settings:
        gain = 2

    altered.setattr(module, name, bug)
    tripguard.enable(verify=True)
    generator, settings = randomness.random.Random(0), Settings()

    def function(x):
        return x * Settings.gain * settings.gain + (x * generator.random()).floor()

    with one_warning("stepped aside", protection):
        assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(X), X * 4)
        assert sees_a_hook()


def test_a_report_that_fails_steps_aside(altered):
    altered.setattr(auditing.Auditor, "missed", fail)
    observers.add(auditing.Auditor(lambda: None))
    tripguard.enable()
    with one_warning("stepped aside", "the audit"):
        assert sees_a_hook()


def test_stock_keeps_its_own_hook_guards_if_ours_fail(altered):
    altered.setattr(module_hooks, "make_guards", fail)
    tripguard.enable()
    with one_warning("module hooks"):
        assert sees_a_hook()


def test_doctor_finds_everything_on(stock, capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert torch.__version__ in said
    for feature in features.FEATURES.values():
        assert f"{'on ' if feature.is_written_for(survey.release()) else 'n/a'}  {feature.title}" in said


def test_doctor_says_what_is_off_and_why(altered, capsys):
    altered.delattr(SuperVariable, "_resolved_getattr_and_source")
    assert main(["doctor"]) == 1
    assert "off  super(): SuperVariable._resolved_getattr_and_source is gone" in capsys.readouterr().out


def test_doctor_says_that_tripguard_is_disabled(altered, capsys):
    altered.setenv("TRIPGUARD_DISABLE", "1")
    assert main(["doctor"]) == 1
    assert "Everything is off: TRIPGUARD_DISABLE" in capsys.readouterr().out
