"""Random generators."""

import random

from ..models import Holder, call, horner, item_setter, sample
from ..registry import case


def seeded_case(source, fn):
    """Seeds ``source`` before every call; the mutation picks another seed."""
    seeds = [1]

    def run(f):
        source.seed(seeds[0])
        return call(f)

    return fn, run, item_setter(seeds, 0, 2)


@case
def random_instance_reseeded():
    """A random.Random that the code draws from is given another seed."""
    source = random.Random()
    return seeded_case(source, Holder(source, lambda x, s: x * s.uniform(1, 2)))


@case
def random_instance_advances():
    """Each call draws the next numbers from a random.Random."""
    source = random.Random(1)
    m = Holder(source, lambda x, s: x * s.random() + s.randint(0, 99))
    return m, call, lambda: source.seed(2)


@case
def random_instance_exchanged():
    """Each call brings its own random.Random."""
    seeds = [1]

    def run(f):
        source = random.Random(seeds[0])
        return f(sample(), source), source.random()

    return lambda x, s: x * s.uniform(1, 2), run, item_setter(seeds, 0, 2)


@case
def random_draws_around_a_seed():
    """The code draws, seeds the generator, and draws again."""
    source = random.Random()

    def rule(x, state):
        x = x * state.random()
        state.seed(7)
        return x + state.random()

    return seeded_case(source, Holder(source, rule))


@case
def random_global_shuffle():
    """The global generator, which shuffles a list, is given another seed."""

    def fn(x):
        order = list(range(8))
        random.shuffle(order)
        return horner(x, order)

    return seeded_case(random, fn)


@case
def random_instance_sample():
    """A random.Random that samples from a list is given another seed."""
    source = random.Random()
    return seeded_case(source, lambda x: horner(x, source.sample([1, 2, 3, 4, 5], 3)))
