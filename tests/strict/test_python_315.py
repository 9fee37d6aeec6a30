"""What CPython 3.15 adds: lazy imports, `frozendict`, and loops that keep a bare index on the stack."""

import builtins
import sys
import types

import pytest

import tripguard
from engine.support import Subject
from tripguard._engine import guards, steps

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs CPython 3.15")

X = torch.ones(2)
frozendict = getattr(builtins, "frozendict", None)


@pytest.fixture
def module(tmp_path, monkeypatch, request):
    """Makes a module from text, in which PACKAGE names a package whose `settings` are not yet imported."""
    name = "package_" + "".join(filter(str.isalnum, request.node.name))
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "settings.py").write_text("gain = 2\nnothing = None\ngains = [2]")
    monkeypatch.syspath_prepend(tmp_path)

    def make(text):
        made = types.ModuleType("made")
        made.package = __import__(name)
        exec(text.replace("PACKAGE", name), vars(made))
        return made

    return make


def follows(function, change):
    """Untraced code is compiled once, and again after the change."""
    inner = torch.compiler.allow_in_graph(function)
    compiled = torch.compile(lambda x: inner(x), backend="aot_eager")
    before = compiled(X)
    with tripguard.no_recompiles():
        assert torch.equal(compiled(X), function(X))
    change()
    assert torch.equal(compiled(X), function(X))
    assert not torch.equal(before, function(X))


@pytest.mark.parametrize(
    "text",
    [
        "lazy from PACKAGE.settings import gains\ndef f(x): return x * gains[0]",
        "lazy import PACKAGE.settings as settings\ndef f(x): return x * settings.gains[0]",
        "lazy import PACKAGE.settings\ndef f(x): return x * package.settings.gains[0]",
        "exec('lazy from PACKAGE.settings import gains', vars(package))\n"
        "def f(x): return x * package.gains[0]",
    ],
    ids=["global", "module", "submodule", "attribute"],
)
def test_untraced_code_is_guarded_on_what_a_lazy_import_gives(enabled, module, text):
    made = module(text)
    follows(made.f, lambda: made.package.settings.gains.__setitem__(0, 3))


def test_untraced_code_sees_a_submodule_that_is_lazily_imported_later(enabled, module):
    made = module("def f(x): return x * (2 + hasattr(package, 'settings'))")
    follows(made.f, lambda: exec(f"lazy import {made.package.__name__}.settings", {}))


def test_untraced_code_is_guarded_on_a_value_that_replaces_a_lazy_import(enabled, module):
    made = module("lazy from PACKAGE.settings import gain\ndef f(x): return x * gain")
    follows(made.f, lambda: setattr(made, "gain", 3))


@pytest.mark.parametrize(
    "read",
    [
        lambda table: table["gains"][0],
        lambda table: table.get("gains")[0],
        lambda table: sum(it[0] for it in table.values()),
        lambda table: sum(it[0] for _, it in table.items()),
        lambda table: {**table}["gains"][0],
        lambda table: (lambda gains: gains[0])(**table),
        lambda table: types.MappingProxyType(table)["gains"][0],
    ],
)
@pytest.mark.parametrize("is_replaced", [False, True])
def test_untraced_code_is_guarded_on_what_is_in_a_frozendict(enabled, read, is_replaced):
    holder = types.SimpleNamespace(table=frozendict(gains=[2]))

    def change():
        if is_replaced:
            holder.table = frozendict(gains=[3])
        else:
            holder.table["gains"][0] = 3

    follows(lambda x: x * read(holder.table), change)


@pytest.mark.parametrize(
    "read",
    ["sum(it for it in gains)", "list(it for it in gains)[0]", "max(set(it for it in gains))", "sum(each())"],
)
def test_untraced_code_is_guarded_on_what_a_generator_walks(enabled, module, read):
    made = module(f"gains = [2]\ndef each(): yield from gains\ndef f(x): return x * {read}")
    follows(made.f, lambda: made.gains.__setitem__(0, 3))


def test_a_pin_sees_the_keys_and_the_values_of_a_frozendict():
    holder = types.SimpleNamespace(table=frozendict(gains=[2]))
    pin = tripguard.pin(holder)
    for table, is_same in ({"gains": [2]}, True), ({"others": [2]}, False), ({"gains": [3]}, False):
        holder.table = frozendict(table)
        assert (not pin.changes()) == is_same


def test_the_prover_takes_no_placeholder_for_the_value(module):
    made = module(
        "lazy from PACKAGE.settings import nothing\n"
        "placeholder, nothing = globals()['nothing'], 1\n"
        "class Holder: is_set = property(lambda self: nothing is not None)"
    )
    through_code, through_module = Subject(), Subject()
    through_code.x.at(steps.Attribute("is_set")).require(None, guards.Is(id(True)))
    through_module.x.at(steps.Attribute("nothing")).require(None, guards.IsNot(id(None)))
    for subject, value in (through_code, made.Holder()), (through_module, made):
        made.nothing = 1
        subject.arm(value)
        for _ in range(4):
            made.nothing = vars(made)["placeholder"]
            assert not subject.entry.check({"x": value})


def test_a_module_gains_a_submodule_that_is_imported_lazily(module):
    package, subject = module("").package, Subject()
    subject.x.require(None, guards.LacksAttribute("settings"))
    subject.arm(package)
    module("lazy import PACKAGE.settings")
    assert not subject.entry.check({"x": package})
