"""Waiving strict guards, and the warning that says how."""

import os
import random

import pytest
import torch

import tripguard

X = torch.ones(1)


@pytest.fixture
def classes():
    return type("Noisy", (), {}), type("Quiet", (), {})


def noticed(compiled, classes):
    """Which classes' new `__bool__` the compiled code notices. Stock notices none, in any release."""
    names = []
    for index, cls in enumerate(classes):
        compiled(X)
        cls.__bool__ = lambda self: False
        if compiled(X)[index].item() == 3:
            names.append(cls.__name__)
        del cls.__bool__
    return names


def both_applied(classes):
    first, second = (cls() for cls in classes)
    return lambda x: (x * (2 if first else 3), x * (2 if second else 3))


@pytest.mark.parametrize(
    ("waiver", "expected"),
    [
        (lambda function, noisy: tripguard.relax(function), []),
        (lambda function, noisy: tripguard.relax(torch.compile(function)), []),
        (lambda function, noisy: tripguard.relax(noisy), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(guard="CLASS_LOOKUP"), []),
        (lambda function, noisy: tripguard.relax(guard="CLASS_LOOKUP(Noisy.__bool__)"), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(function, guard="CLASS_LOOKUP(Noisy.__bool__)"), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(function, guard="EXACT_VALUE"), ["Noisy", "Quiet"]),
        (lambda function, noisy: tripguard.relax(noticed), ["Noisy", "Quiet"]),
    ],
)
def test_a_waiver_covers_what_it_names_and_no_more(enabled, classes, waiver, expected):
    function = both_applied(classes)
    with waiver(function, classes[0]):
        assert noticed(torch.compile(function, backend="eager"), classes) == expected


def test_a_removed_waiver_covers_nothing(enabled, classes):
    function = both_applied(classes)
    tripguard.relax(function).remove()
    assert noticed(torch.compile(function, backend="eager"), classes) == ["Noisy", "Quiet"]


def test_a_relaxed_module_has_stock_guards_after_a_graph_break_too(enabled):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.gain = torch.nn.ReLU(), 2

        def forward(self, x):
            x = x + 0
            torch._dynamo.graph_break()
            return self.act(x) * self.gain

    model = Model()
    compiled = torch.compile(model, backend="eager")
    with tripguard.relax(compiled):
        compiled(X)
        model.act.register_forward_hook(lambda module, args, output: output * 10)
        assert compiled(X).item() == 2
        model.gain = 3
        assert compiled(X).item() == 30


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        *((it, TypeError) for it in ({}, {"target": 3}, {"target": len}, {"target": "CLASS_LOOKUP"})),
        *(({"guard": it}, TypeError) for it in (3, b"DICT_ORDER", ["DICT_ORDER"], noticed)),
        *(({"guard": it}, ValueError) for it in ("X", "", "dict_order", "DICT_ORDER ", "DICT_ORDER()")),
        *(
            ({"guard": it}, ValueError)
            for it in ("CLASS_LOOKUP(A.b", "CLASS_LOOKUP(A.b) ", "CLASS_LOOKUP( A.b)")
        ),
        *(({"guard": it}, ValueError) for it in ("CLASS_LOOKUP(A.b))", "CLASS_LOOKUP(A.b), ENVIRONMENT(X)")),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        tripguard.relax(**arguments)


def test_a_relaxed_function_may_fix_its_random_state(enabled):
    source = random.Random(1)

    def function(x):
        return x + source.getstate()[1][-1]

    with pytest.raises(torch._dynamo.exc.Unsupported, match="getstate"):
        torch.compile(function, backend="eager", fullgraph=True)(X)
    torch._dynamo.reset()
    with tripguard.relax(function):
        assert torch.compile(function, backend="eager", fullgraph=True)(X) == function(X)


@pytest.mark.parametrize("before", ["hunter2", None], ids=["set", "unset"])
@pytest.mark.parametrize(
    ("waived", "is_seen"),
    [("ENVIRONMENT", False), ("ENVIRONMENT(GAIN)", False), ("ENVIRONMENT(OTHER)", True)],
)
def test_a_variable_that_is_read_through_getenv_can_be_waived(enabled, monkeypatch, before, waived, is_seen):
    def function(x):
        return x * len(os.getenv("GAIN") or "")

    monkeypatch.setenv("GAIN", before) if before else monkeypatch.delenv("GAIN", raising=False)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    with tripguard.relax(function, guard=waived):
        first = compiled(X).item()
        monkeypatch.setenv("GAIN", "ab")
        assert compiled(X).item() == (2 if is_seen else first)


def test_the_guard_on_a_variable_that_is_read_through_getenv_does_not_show_its_value(enabled, monkeypatch):
    def function(x):
        return x * len(os.getenv("TOKEN"))

    monkeypatch.setenv("TOKEN", "hunter2")
    reasons = []
    compiled = torch._dynamo.optimize("eager", guard_fail_fn=lambda it: reasons.append(it.reason))(function)
    compiled(X)
    monkeypatch.setenv("UNREAD", "1")
    compiled(X)
    assert reasons == []
    monkeypatch.setenv("TOKEN", "ab")
    assert compiled(X).item() == 2
    assert "TOKEN" in reasons[0] and "hunter2" not in reasons[0]
