"""What Inductor compiles in: its config, frozen parameters, and kernels for PyTorch's operators."""

import threading

import pytest

import tripguard

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters
from torch._inductor import config
from torch.testing import assert_close

from tripguard._dynamo import inductor
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.saving import context

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")
X = torch.linspace(-1, 1, 4).reshape(2, 2)


@pytest.fixture(autouse=True)
def counted(enabled):
    counters.clear()


def graphs():
    return counters["stats"]["unique_graphs"]


def product(x):
    return x @ x  # no kernel has to be built


def swapping(graph):
    """A pass that turns a product with `x` into one with its transpose."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(torch.ops.aten.permute.default, (node.args[1], [1, 0])))


def test_a_new_pass_takes_effect_until_it_is_removed():
    compiled = torch.compile(product)
    for _ in range(3):
        assert_close(compiled(X), X @ X)
        with config.patch(post_grad_custom_post_pass=swapping):
            assert_close(compiled(X), X @ X.T)
    assert graphs() == 2


def test_an_assignment_recompiles_once():
    compiled = torch.compile(product)
    compiled(X)
    config.cpp.use_decompose_tanh = True
    try:
        compiled(X), compiled(X)
    finally:
        config.cpp.use_decompose_tanh = False
    compiled(X)
    assert graphs() == 2


@pytest.mark.parametrize(
    "change", [{"compile_threads": 3}, {"fx_graph_cache": False}, {"triton.max_tiles": 1}, {"dce": True}]
)
def test_a_setting_that_had_no_say_does_not_recompile(change):
    compiled = torch.compile(product, options={"dce": False})
    compiled(X)
    with config.patch(change):
        compiled(X)
    assert graphs() == 1


def test_other_backends_ignore_the_config():
    compiled = torch.compile(product, backend="aot_eager")
    compiled(X)
    with config.patch(fallback_random=True):
        compiled(X)
    assert graphs() == 1


def test_a_thread_that_assigns_nothing_shares_the_entry():
    compiled = torch.compile(product)
    with config.patch(fallback_random=True):
        compiled(X)
        (thread := threading.Thread(target=compiled, args=(X,))).start()
        thread.join()
    assert graphs() == 1


def test_a_loaded_entry_has_the_guard(tmp_path):
    if survey.release() < 14:
        pytest.skip("there is no cache on disk")
    tripguard.enable(cache=tmp_path, verify=True)
    torch.compile(product)(X)
    torch._dynamo.reset()
    context.used.__init__()
    for ignored in inductor.texts.keys() - {"__name__"}:  # as in a new process
        del inductor.texts[ignored]
    compiled, loaded = torch.compile(product), tripguard.stats().loaded_entries
    assert_close(compiled(X), X @ X)
    assert tripguard.stats().loaded_entries == loaded + 1
    with config.patch(post_grad_custom_post_pass=swapping):
        assert_close(compiled(X), X @ X.T)


class Folded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(X + 3)
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        return x @ (self.weight * 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.load_state_dict({"weight": X}, strict=False),
        lambda it: setattr(it.weight, "data", X + 1),
        lambda it: setattr(it, "weight", torch.nn.Parameter(X + 1)),
    ],
)
def test_frozen_parameters_are_guarded_and_written_buffers_are_not(change):
    model = Folded()
    with config.patch(freezing=True), torch.no_grad():
        compiled = torch.compile(model)
        for _ in range(3):
            compiled(X)
        assert graphs() == 1
        change(model)
        assert_close(compiled(X), model(X))


def test_each_override_of_an_operator_gets_its_own_code():
    def function(x):
        return torch.matmul(x, x)

    compiled = torch.compile(function)
    compiled(X)
    for kernel in (lambda a, b: a.mm(b.t()), lambda a, b: a.t().mm(b)):
        library = torch.library.Library("aten", "IMPL")
        try:
            library.impl("matmul", kernel, "AutogradCPU")
            assert_close(compiled(X), kernel(X, X))
        finally:
            library._destroy()
    assert_close(compiled(X), X @ X)
    assert graphs() == 3
