"""Waiving strict guards, and the warning that says how."""

import random
import re
import warnings

import pytest
import torch

import tripguard

X = torch.ones(1)


def double(self, x):
    return x * 2


def triple(self, x):
    return x * 3


@pytest.fixture
def classes():
    return type("Noisy", (), {"apply": double}), type("Quiet", (), {"apply": double})


def noticed(compiled, classes):
    """Which classes' new method a compiled `first.apply(x), second.apply(x)` notices."""
    names = []
    for index, cls in enumerate(classes):
        compiled(X)
        cls.apply = triple
        if compiled(X)[index].item() == 3:
            names.append(cls.__name__)
        cls.apply = double
    return names


def both_applied(classes):
    first, second = (cls() for cls in classes)
    return lambda x: (first.apply(x), second.apply(x))


@pytest.mark.parametrize(
    ("waiver", "expected"),
    [
        (lambda function, noisy: tripguard.relax(function), []),
        (lambda function, noisy: tripguard.relax(torch.compile(function)), []),
        (lambda function, noisy: tripguard.relax(noisy), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(guard="CLASS_LOOKUP"), []),
        (lambda function, noisy: tripguard.relax(guard="CLASS_LOOKUP(Noisy.apply)"), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(function, guard="CLASS_LOOKUP(Noisy.apply)"), ["Quiet"]),
        (lambda function, noisy: tripguard.relax(function, guard="EXACT_VALUE"), ["Noisy", "Quiet"]),
        (lambda function, noisy: tripguard.relax(double), ["Noisy", "Quiet"]),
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
    [({}, TypeError), ({"target": 3}, TypeError), ({"target": len}, TypeError), ({"guard": "X"}, ValueError)],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        tripguard.relax(**arguments)


def warnings_from(call, times):
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(recompile_limit=3):
        warnings.simplefilter("always")
        for index in range(times):
            call(index)
    return [str(warning.message) for warning in caught if "recompile limit" in str(warning.message)]


@pytest.mark.parametrize("old_methods_live", [True, False])
def test_the_limit_warns_once_with_advice_that_works(enabled, classes, old_methods_live):
    compiled, methods = torch.compile(both_applied(classes), backend="eager"), []

    def call(index):
        classes[0].apply = eval(f"lambda self, x: x * {index}")
        if old_methods_live:
            methods.append(classes[0].apply)
        compiled(X)

    with torch._dynamo.config.patch(accumulated_recompile_limit=4):
        [message] = warnings_from(call, 7)
        guard = re.search(r"relax\(guard='(.*?)'\)", message)[1]
        assert guard == "CLASS_LOOKUP(Noisy.apply)"
        torch._dynamo.reset()
        with tripguard.relax(guard=guard):
            assert warnings_from(call, 7) == []


def test_the_limit_is_not_blamed_on_strictness_for_stock_reasons(enabled):
    compiled = torch.compile(lambda x, name: x + len(name), backend="eager")
    assert warnings_from(lambda index: compiled(X, "a" * index), 6) == []


def test_a_relaxed_function_may_fix_its_random_state(enabled):
    source = random.Random(1)

    def function(x):
        return x + source.getstate()[1][-1]

    with pytest.raises(torch._dynamo.exc.Unsupported, match="getstate"):
        torch.compile(function, backend="eager", fullgraph=True)(X)
    torch._dynamo.reset()
    with tripguard.relax(function):
        assert torch.compile(function, backend="eager", fullgraph=True)(X) == function(X)
