"""A float that is compiled into a graph must not get another value's graph from AOTAutograd's cache."""

import types

import pytest

import tripguard

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters
from torch._functorch import config as aot_config
from torch.testing import assert_close

from tripguard._collectors import auditing, observers
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.saving import context

F = torch.nn.functional
X = torch.linspace(-3, 3, 12).reshape(3, 4)
WIDTHS = (0.25, 0.5, 0.75, 0.1 + 0.2)
GLOBAL = 0.0


@pytest.fixture(autouse=True)
def backend(stock, tmp_path, monkeypatch):
    """An empty cache of AOTAutograd's, and the quickest backend that uses it."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    monkeypatch.setattr(AOTAutogradCache, "_get_tmp_dir", staticmethod(lambda: str(tmp_path / "records")))
    counters.clear()
    if survey.release() < 14:
        yield "inductor"
    else:
        with aot_config.patch(force_autograd_cache=True, bundled_autograd_cache=True):
            yield "aot_eager"


def huber(x, width):
    return F.huber_loss(x * width, torch.zeros_like(x), delta=width + 0.125)


def scaled(x, width):
    return x * width


def branching(x, width):
    return x * width if width > 0.4 else x + width


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def play(function, backend, widths=WIDTHS, **options):
    """As in a new process, which shares the backend's cache. Gives the number of graphs."""
    torch._dynamo.reset()
    context.used.__init__()
    counters.clear()
    step = torch.compile(function, backend=backend, **options)
    for width in widths:
        assert_close(step(X, width), function(X, width))
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "function",
    [
        huber,
        lambda x, w: F.smooth_l1_loss(x * w, torch.zeros_like(x), beta=w * 2),
        lambda x, w: F.softplus(x * w, beta=1 / w),
        lambda x, w: F.layer_norm(x * w, (4,), eps=w * w),
        lambda x, w: F.pad(x * w, (1, 1), value=w * x.shape[0]),
        lambda x, w: torch.add(x * w, x, alpha=w),
    ],
    ids=["huber_loss", "smooth_l1_loss", "softplus", "layer_norm", "pad", "alpha"],
)
@pytest.mark.parametrize("dynamic", [None, True])
def test_each_value_gets_its_own_graph(enabled, backend, function, dynamic):
    cold = play(function, backend, dynamic=dynamic)
    assert play(function, backend, dynamic=dynamic) == cold == hits()
    play(function, backend, WIDTHS[::-1], dynamic=dynamic)


def test_with_inductor(enabled):
    with aot_config.patch(bundled_autograd_cache=False):
        for _ in range(2):
            play(huber, "inductor", WIDTHS[:2], dynamic=True)
        assert hits() == 2
        with aot_config.patch(enable_autograd_cache=False):  # so that Inductor's cache answers
            play(huber, "inductor", WIDTHS[1::-1], dynamic=True)
        assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize("place", ["attribute", "item", "global", "closure"])
def test_wherever_the_float_is_kept(enabled, backend, monkeypatch, place):
    settings, table, cell = types.SimpleNamespace(), {}, 0.0
    function = {
        "attribute": lambda x: huber(x, settings.width),
        "item": lambda x: huber(x, table["width"]),
        "global": lambda x: huber(x, GLOBAL),
        "closure": lambda x: huber(x, cell),
    }[place]
    step = torch.compile(function, backend=backend)
    for cell in WIDTHS:
        settings.width = table["width"] = cell
        monkeypatch.setitem(globals(), "GLOBAL", cell)
        assert_close(step(X), function(X))


def test_only_the_float_that_is_compiled_in_recompiles(enabled, backend):
    def function(x, floats):
        return huber(x * floats[0], floats[1])

    for _ in range(2):
        assert play(function, backend, [[1.5, 0.5], [2.5, 0.5], [0.5, 1.5], [3.5, 1.5]], dynamic=True) == 2
    assert hits() == 2


def test_the_number_in_a_tensor(enabled, backend):
    widths = [torch.tensor(it, dtype=torch.float64) for it in WIDTHS[:2]]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        play(lambda x, width: huber(x, width.item()), backend, widths)


def test_the_sign_of_a_zero_in_an_expression(enabled, backend):
    def function(x, width):
        return (1 / F.pad(x + width, (1, 1), value=width * 2)).sign()

    for _ in range(2):
        assert play(function, backend, [0.0, -0.0, 0.0], dynamic=True) == 2


def test_gradients(enabled, backend):
    x = X.clone().requires_grad_()
    for _ in range(2):
        torch._dynamo.reset()
        step = torch.compile(huber, backend=backend)
        for width in WIDTHS[:3]:
            assert_close(*(torch.autograd.grad(it(x, width), x) for it in (step, huber)))
    assert hits() == 3


def test_records_that_stock_has_left_are_not_taken(backend):
    play(huber, backend, [0.5], dynamic=True)
    with pytest.raises(AssertionError, match="not close"):
        play(huber, backend, [0.75], dynamic=True)
    tripguard.enable()
    play(huber, backend, [0.75], dynamic=True)
    with tripguard.relax(huber):  # so that no other rule adds to the key
        play(huber, backend, [1.5], dynamic=True)


def test_a_graph_with_no_floats_shares_stocks_records(backend):
    play(scaled, backend, [2])
    tripguard.enable()
    with tripguard.relax(scaled):
        assert play(scaled, backend, [2]) == hits() == 1


@pytest.mark.parametrize("function", [scaled, branching])
def test_a_float_that_is_only_a_tensor_compiles_as_on_stock(backend, function):
    on_stock = play(function, backend)
    tripguard.enable()
    assert play(function, backend) == on_stock < len(WIDTHS)
    assert play(function, backend, (0.25, 0.625, 1.5, 0.125)) == on_stock == hits()


def test_an_entry_on_disk_keeps_the_guard_that_came_from_a_record(tmp_path):
    if survey.release() < 14:
        pytest.skip("the cache on disk needs PyTorch 2.14")

    def function(x, w):  # here it is the backend that needs the number, and not Dynamo
        return torch.add(x * w, x, alpha=w + 1)

    for target in (huber, function):
        for folder in ("first", "second"):  # the second is filled from AOTAutograd's cache
            tripguard.enable(cache=tmp_path / folder, verify=True)
            play(target, "inductor", [0.5], dynamic=True)
        assert hits() == 1
        loaded = tripguard.stats().loaded_entries
        assert play(target, "inductor", [0.5, 0.75], dynamic=True) == 2
        assert tripguard.stats().loaded_entries == loaded + 1


@pytest.fixture
def auditor():
    observers.add(auditor := auditing.Auditor(lambda: None))
    tripguard.enable()
    yield auditor
    observers.observers.clear()


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_audit_counts_the_calls_that_stock_gets_wrong(auditor, backend, is_warm):
    if is_warm:
        play(huber, backend, [0.25, 0.5])
    play(huber, backend, [0.25, 0.5, 0.75, 0.75, 0.5])
    report = auditor.report()
    (finding,) = report["findings"]
    (change,) = finding["changes"]
    assert (change["source"], change["before"], change["after"]) == ("width", "0.5", "0.75")
    assert report["stale_calls"] == finding["calls"] == 2


def test_the_audit_cannot_know_what_an_earlier_run_has_cached(auditor, backend):
    play(huber, backend, [0.25, 0.5])
    assert auditor.report()["stale_calls"] == 0
    assert "AOTAutograd's cache" in auditor.report()["unaudited"]["huber"]


def test_the_audit_knows_that_a_training_graph_is_cached_only_with_its_backward(auditor):
    with aot_config.patch(bundled_autograd_cache=False):
        step, x = torch.compile(huber), X.clone().requires_grad_()
        step(x, 0.25)
        step(x, 0.5)
        step(x, 0.75).backward()
        assert auditor.report()["stale_calls"] == 0
        step(x, 1.5)
        assert auditor.report()["stale_calls"] == 1


def test_the_audit_is_silent_where_stock_is_right(auditor, backend):
    play(scaled, backend)
    play(branching, backend)
    with aot_config.patch(enable_autograd_cache=False):
        play(huber, backend)
    assert (auditor.report()["stale_calls"], auditor.report()["unaudited"]) == (0, {})
