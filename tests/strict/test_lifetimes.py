"""Strict guards keep nothing alive, and put no weak reference on a tensor."""

import gc
import weakref

import pytest
import torch

import tripguard


def survivors(build):
    references = [weakref.ref(value) for value in build()]
    gc.collect()
    return [type(reference()).__name__ for reference in references if reference() is not None]


def step(model, settings, x, out):
    out.add_(settings.apply(model(x)))
    return out


def test_a_model_and_its_arguments_are_freed(enabled):
    class Settings:
        def apply(self, x):
            return x * 2

    def build():
        values = torch.nn.Sequential(torch.nn.Linear(2, 2)), Settings(), torch.ones(2), torch.ones(2)
        with torch.no_grad():
            for _ in range(4):
                torch.compile(step, backend="eager")(*values)
        return *values, values[0][0].weight

    assert survivors(build) == []


def test_a_replaced_method_and_its_closure_are_freed(enabled):
    cls = type("Settings", (), {})
    compiled = torch.compile(lambda x, settings: settings.apply(x), backend="eager")

    def build():
        gain = torch.ones(2)
        method = cls.apply = lambda self, x: x * gain
        for _ in range(4):
            compiled(torch.ones(2), cls())
        del cls.apply
        return method, gain

    assert survivors(build) == []


@pytest.mark.parametrize("writes", [False, True])
def test_tensors_have_no_more_weak_references_than_on_stock(stock, writes):
    def count():
        layer, out = torch.nn.Linear(2, 2), torch.ones(2)
        compiled = torch.compile(lambda x: out.add_(layer(x)) if writes else layer(x), backend="eager")
        with torch.no_grad():
            for _ in range(4):
                compiled(torch.ones(2))
        gc.collect()
        return [weakref.getweakrefcount(tensor) for tensor in (layer.weight, layer.bias, out)]

    expected = count()
    torch._dynamo.reset()
    tripguard.enable(verify=True)
    assert count() == expected
