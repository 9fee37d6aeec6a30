"""Compiled code agrees with eager while a model is changed at random, with every check verified."""

import collections

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import tripguard

from .support import LONG_STEPS, SEED

torch = pytest.importorskip("torch")


class Slotted:
    __slots__ = ("value",)


def add_one(x):
    return x + 1


def double(x):
    return x * 2


def make_model():
    """Fresh classes and functions, since they are changed too."""
    captured = 1

    def helper(x, shift=1, *, scale=1):
        return x * scale + shift + captured

    class Base(torch.nn.Module):
        inherited = 1

    class Config:
        value = 1

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(2, 2)
            self.number, self.config, self.slotted, self.helper = 1, Config(), Slotted(), helper
            self.items, self.table, self.members = [1], {"a": 1}, {1}
            self.steps = collections.OrderedDict(first=add_one, second=double)
            self.slotted.value = 1

        @property
        def derived(self):
            return self.config.value

        def forward(self, x):
            x = self.helper(self.linear(x)) * self.number + self.inherited
            for step in self.steps.values():
                x = step(x)
            x = x * self.derived + self.slotted.value + sum(self.items) + self.table.get("a", 0)
            return -x if 1 in self.members else x

    return Model()


def toggle_hook(model, number):
    if model.linear._forward_hooks:
        model.linear._forward_hooks.clear()
    else:
        model.linear.register_forward_hook(lambda _module, _inputs, output: output + number)


CHANGES = {
    "attribute": lambda model, n: setattr(model, "number", n),
    "unrelated attribute": lambda model, n: setattr(model, "note", n),
    "base attribute": lambda model, n: setattr(type(model).__base__, "inherited", n),
    "shadowing attribute": lambda model, n: setattr(model.config, "value", n),
    "property": lambda model, n: setattr(type(model), "derived", property(lambda _: n)),
    "class": lambda model, n: setattr(model.config, "__class__", type("Other", (), {"value": n})),
    "instance dict": lambda model, n: setattr(model.config, "__dict__", {"value": n}),
    "slot": lambda model, n: setattr(model.slotted, "value", n),
    "list item": lambda model, n: model.items.__setitem__(0, n),
    "list length": lambda model, n: model.items.append(n),
    "dict item": lambda model, n: model.table.update(a=n),
    "dict cleared": lambda model, n: model.table.clear(),
    "set": lambda model, n: (model.members.clear(), model.members.add(n)),
    "order": lambda model, n: model.steps.move_to_end(next(iter(model.steps))),
    "defaults": lambda model, n: setattr(model.helper, "__defaults__", (n,)),
    "keyword defaults": lambda model, n: model.helper.__kwdefaults__.update(scale=n),
    "cell": lambda model, n: setattr(model.helper.__closure__[0], "cell_contents", n),
    "hook": toggle_hook,
    "parameter": lambda model, n: setattr(model.linear, "bias", torch.nn.Parameter(torch.ones(2) * n)),
    "data": lambda model, n: setattr(model.linear.weight, "data", torch.ones(2, 2) * n),
    "frozen": lambda model, n: model.requires_grad_(n % 2 == 0),
    "submodule": lambda model, n: setattr(model, "linear", torch.nn.Linear(2, 2)),
}


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch._dynamo.reset()
        self.model = make_model()
        self.compiled = torch.compile(self.model, backend="eager", fullgraph=True)
        self.compare()

    def compare(self):
        x = torch.tensor([1.0, -2.0])
        expected = self.model(x)
        for _ in range(4):  # the last of these finds the witness armed
            actual = self.compiled(x)
            assert torch.equal(actual, expected)
            assert actual.requires_grad == expected.requires_grad

    @rule(name=st.sampled_from(sorted(CHANGES)), number=st.integers(1, 3))
    def change(self, name, number):
        CHANGES[name](self.model, number)
        self.compare()


@pytest.fixture
def many_entries(enabled):
    before = tripguard.stats()
    with torch._dynamo.config.patch(recompile_limit=64):
        yield
    after = tripguard.stats()
    assert after.fast_checks > before.fast_checks
    assert after.fallback_entries == before.fallback_entries


def test_each_change_in_turn(many_entries):
    machine = Machine()
    for number, name in enumerate(CHANGES):
        CHANGES[name](machine.model, number + 2)
        machine.compare()


def test_compiled_state_machine(many_entries):
    options = settings(
        max_examples=max(3, LONG_STEPS // 10_000),
        stateful_step_count=10,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(Machine), settings=options)
