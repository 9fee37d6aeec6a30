"""Generators that the compiled code makes for itself."""

import random

import torch


def draws(function):
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    return {compiled(torch.zeros(1, dtype=torch.float64)).item() for _ in range(4)}


def test_an_unseeded_generator_draws_anew_on_each_call(enabled):
    assert len(draws(lambda x: x + random.Random().random())) > 1


def test_a_generator_that_is_seeded_later_repeats(enabled):
    def function(x):
        source = random.Random()
        source.seed(3)
        return x + source.randint(0, 1000)

    assert draws(function) == {random.Random(3).randint(0, 1000)}
