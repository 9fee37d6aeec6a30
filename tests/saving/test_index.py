"""A miss opens only the entry that fits, however many its function has."""

import pytest

torch = pytest.importorskip("torch")

from tripguard._dynamo.saving import loader

COUNT = 12
# Each has a function, and `call(compiled, n)` needs an entry for each n.
VARIED = {
    "an int": "target = lambda x, n: x + n\ncall = lambda f, n: f(X, n)",
    "a text": "target = lambda x, text: x + len(text)\ncall = lambda f, n: f(X, 'a' * n)",
    "a size": "target = lambda x: x + 1\ncall = lambda f, n: f(torch.ones(2, n))",
    "a length": "target = lambda xs: xs[0] + len(xs)\ncall = lambda f, n: f([X] * n)",
    "a global": "target = lambda x: x + N\ncall = lambda f, n: globals().update(N=n) or f(X)",
    "a global of another module": """
import sys, types
sys.modules["program"].other = sys.modules["program.other"] = types.ModuleType("program.other")
exec("add = lambda x: x + NUMBER", vars(other))
target = lambda x: other.add(x) * len(x.shape)
call = lambda f, n: setattr(other, 'NUMBER', n) or f(X)
""",
    "a cell": "N = (lambda n: lambda x: x + n)\ntarget = lambda x, g: g(x)\ncall = lambda f, n: f(X, N(n))",
    "a key of the code's": "target = lambda d: d['x'] + d['n']\ncall = lambda f, n: f({'x': X, 'n': n})",
    "a symbol that is fixed": """
target = lambda x, n: x + len(range(int(n)))
call = lambda f, n: f(X, n)
DYNAMIC = True
""",
    "a layer's number": """
class Layer(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.inner = nn.Identity()
        self.inner.number = n
target = lambda layer, x: x + layer.inner.number
call = lambda f, n: f(Layer(n), X)
""",
}


@pytest.fixture
def opened(monkeypatch):
    names, load = [], loader.Loader._load
    monkeypatch.setattr(loader.Loader, "_load", lambda self, name: (names.append(name), load(self, name))[1])
    with torch._dynamo.config.patch(recompile_limit=100):
        yield names


def play(job, source, numbers):
    module = job.start(f"X = torch.ones(2)\n{source}")
    compiled = torch.compile(module.target, backend="eager", dynamic=hasattr(module, "DYNAMIC"))
    for number in numbers:
        torch.testing.assert_close(module.call(compiled, number), module.call(module.target, number))


@pytest.mark.parametrize("name", VARIED)
def test_only_the_entry_that_fits_is_opened(job, opened, name):
    play(job, VARIED[name], range(2, 2 + COUNT))
    assert job.saved_entries == COUNT and len(list(job.folder.rglob("index-*"))) == 1
    opened.clear()
    play(job, VARIED[name], [9, 4])
    assert job.traced == 0 and len(opened) <= 3  # two answers may collide


def test_an_entry_with_symbolic_sizes_is_found_for_any_size(job, opened):
    source = f"{VARIED['a size']}\nDYNAMIC = True"
    play(job, source, [3])
    play(job, source, [50])
    assert job.traced == 0


def test_an_address_is_no_part_of_the_index(job, opened, monkeypatch):
    source = "TABLE = {id(X): 2}\ntarget = lambda x: x * TABLE[id(x)]\ncall = lambda f, n: f(X)"
    play(job, source, [0])
    monkeypatch.setattr(loader.Loader, "_look_at_others", lambda _: None)
    play(job, source, [0])
    assert job.traced == 0


def test_each_rank_finds_its_own_entry(job, opened):
    source = "target = lambda x: x + torch.distributed.get_rank()\ncall = lambda f, n: f(X)"
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def as_rank(rank):
        torch.distributed.init_process_group("fake", rank=rank, world_size=300, store=FakeStore())
        try:
            play(job, source, [0])
        finally:
            torch.distributed.destroy_process_group()
        return job.traced

    assert [as_rank(it) for it in range(COUNT)] == [1] * COUNT
    opened.clear()
    assert as_rank(3) == 0 and len(opened) <= 2
