"""Values that each check turns into a tensor anew, under `inference_mode`."""

import contextlib
import types

import pytest

import tripguard
from tripguard._dynamo.saving import context

torch = pytest.importorskip("torch")
numpy = pytest.importorskip("numpy")

from torch._dynamo.utils import counters
from torch.testing import assert_close

from tripguard._dynamo.hooks import survey

X = torch.linspace(-1, 1, 4)
MODES = (torch.inference_mode, torch.no_grad, contextlib.nullcontext)
GLOBAL = None
holder = types.SimpleNamespace(value=None, items=None)


def read_only(number):
    array = numpy.full(4, float(number))
    array.flags.writeable = False
    return array


VALUES = {
    "array": lambda number: numpy.full(4, number, dtype=numpy.float32),
    "strided": lambda number: numpy.full((4, 2), number)[:, 0],
    "read-only": read_only,
    "0-d": lambda number: numpy.array(float(number)),
    "float64": numpy.float64,
    "float32": numpy.float32,
    "int64": numpy.int64,
    "bool": numpy.bool_,
}
READERS = {
    "argument": lambda x, value: x * torch.as_tensor(value),
    "attribute": lambda x, _: x * torch.as_tensor(holder.value),
    "item": lambda x, _: x * torch.as_tensor(holder.items["values"][0]),
    "global": lambda x, _: x * torch.as_tensor(GLOBAL),
}


def graphs():
    return counters["stats"]["unique_graphs"]


def play(function, make, modes=MODES, backend="aot_eager"):
    """Gives the number of graphs. Once each mode has had a call, the engine must serve every other."""
    global GLOBAL
    step, start = torch.compile(function, backend=backend, fullgraph=True), graphs()
    for number in range(3):
        before = tripguard.stats()
        for mode in modes:
            GLOBAL = holder.value = value = make(number)
            holder.items = {"values": [value]}
            with mode():
                assert_close(step(X, value), function(X, value))
        after = tripguard.stats()
        if number:
            assert after.entries == before.entries and after.checks >= before.checks + len(modes)
    assert not tripguard.stats().fallback_causes
    return graphs() - start


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_entering_and_leaving_inference_mode(enabled, make):
    assert play(READERS["argument"], make) == len(MODES)


@pytest.mark.parametrize("kind", ["array", "float64"])
@pytest.mark.parametrize("place", ["attribute", "item", "global"])
def test_wherever_the_value_is_kept(enabled, place, kind):
    assert play(READERS[place], VALUES[kind]) == len(MODES)


def test_with_inductor(enabled):
    assert play(READERS["argument"], VALUES["array"], MODES[:1] * 3, "inductor") == 1


@pytest.mark.parametrize("settings", [{}, {"strict": False}, {"strict": False, "verify": True}], ids=str)
def test_with_other_settings(stock, settings):
    tripguard.enable(**settings)
    assert play(READERS["argument"], VALUES["array"], MODES[::-1]) == len(MODES)


def test_the_array_is_still_guarded(enabled):
    def function(array):
        return array.sum(0) * len(array) + array.itemsize

    step, start = torch.compile(function, backend="aot_eager", dynamic=False), graphs()
    arrays = [numpy.ones((2, 3)), numpy.ones((3, 3)), numpy.ones((2, 3), "f"), numpy.ones((3, 2)).T]
    with torch.inference_mode():
        for array in arrays * 2:
            assert_close(step(array), function(array), check_dtype=False)
    assert graphs() - start == len(arrays)


def test_an_array_that_is_written_to_and_crosses_a_graph_break(enabled):
    def function(array):
        array += 1
        doubled = array * 2
        torch._dynamo.graph_break()
        return doubled + array

    step, ours, theirs, start = torch.compile(function, backend="aot_eager"), *numpy.zeros((2, 3)), graphs()
    with torch.inference_mode():
        for _ in range(6):
            assert_close((step(ours), ours), (function(theirs), theirs))
    assert graphs() - start == 2


@pytest.mark.parametrize("kind", ["array", "float64"])
def test_an_entry_on_disk(stock, tmp_path, kind):
    if survey.release() < 14:
        pytest.skip("the cache on disk needs PyTorch 2.14")
    tripguard.enable(cache=tmp_path)
    assert play(READERS["argument"], VALUES[kind]) == len(MODES)
    torch._dynamo.reset()
    context.used.__init__()  # as in a new process
    assert play(READERS["argument"], VALUES[kind], MODES[::-1]) == 0
