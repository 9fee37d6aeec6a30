import copy

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters

import tripguard
from tripguard._dynamo.hooks import survey


class Tally:
    """What has happened since the test began. Any other attribute is a counter of `stats()`."""

    def __init__(self):
        counters.clear()
        self._stats = tripguard.stats()

    @property
    def compiles(self):
        return counters["aot_autograd"]["total"]

    def __getattr__(self, name):
        return getattr(tripguard.stats(), name) - getattr(self._stats, name)


@pytest.fixture
def tally(enabled):
    if survey.release() < 14:
        pytest.skip("sharing and generalising need PyTorch 2.14")
    return Tally()


@pytest.fixture
def play(tally):
    """Plays `job(compile)` eagerly and compiled, and compares all that it yields."""

    def play(job, backend="aot_eager", **options):
        def results(compile):
            torch.manual_seed(0)
            return [copy.deepcopy(it) for it in job(compile)]

        expected = results(lambda it: it)
        actual = results(lambda it: torch.compile(it, backend=backend, **options))
        assert len(actual) == len(expected) > 0
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert same(*pair), f"result {number}: {pair}"
        return tally

    return play


def same(left, right):
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        is_alike = (left.dtype, left.shape) == (right.dtype, right.shape)
        return is_alike and torch.allclose(left, right, atol=1e-5, equal_nan=True)
    if isinstance(left, dict):
        return list(left) == list(right) and all(same(it, right[key]) for key, it in left.items())
    if hasattr(left, "__iter__") and not isinstance(left, str):
        return len(left) == len(right) and all(map(same, left, right))
    return left == right
