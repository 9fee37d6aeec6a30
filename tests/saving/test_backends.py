"""What is saved of the backend's work: its result where guards cover that, and otherwise Dynamo's graph."""

import functools
import gc
import importlib
import shutil
import subprocess
import sys
import uuid
import weakref
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.nn import functional as F

import tripguard
from integration.harness import python
from tripguard._dynamo import extensions, operators
from tripguard._dynamo.saving import backend_calls, fakes

from .test_loading import PROGRAMS

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

SYMBOLIC = {
    "sizes that the code compares": """
        target = lambda x, y, n: x[1:] * n + y.sum(0) if x.shape[0] > 2 and x.shape[1] == y.shape[1] else x
        run = lambda f: [f(torch.ones(n, n + 1), torch.ones(9, 2 * n)[:, : n + 1], n) for n in (3, 4, 5)]
    """,
    "sizes that come from data": """
        def target(x):
            count = (x > 0).sum().item()
            torch._check(count > 0)
            return torch.ones(count).sum() + x[x > 0].sum() + x.nonzero().sum()
    """,
    "a float that changes": """
        target = lambda x, gain: x * gain
        run = lambda f: [f(torch.ones(2), it) for it in (0.5, 1.5, 2.5)]
    """,
    "inputs that share memory": """
        target = lambda x, y: x.add_(1) * y

        def run(f):
            whole = torch.arange(6.0)
            return f(whole[:3], whole[1:4]), whole
    """,
    "branches and regions": """
        region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
        target = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (region(region(x)),))
    """,
    "inference mode": "target = torch.sin\nrun = torch.inference_mode()(lambda f: f(torch.ones(2)))",
    "an array": "import numpy\ntarget = lambda a: torch.as_tensor(a) + 1\nrun = lambda f: f(numpy.ones(2))",
}


@pytest.fixture
def replays(monkeypatch):
    """Counts the saved graphs that are given to a backend."""
    ran, run = [], fakes.Fakes.run
    monkeypatch.setattr(fakes.Fakes, "run", lambda *given: (ran.append(None), run(*given))[1])
    return ran


@pytest.mark.parametrize("name", PROGRAMS | SYMBOLIC)
def test_any_graph_can_be_given_to_the_backend_again(job, monkeypatch, replays, name):
    monkeypatch.setattr(backend_calls, "_is_plain", lambda *_: False)
    source, options = (PROGRAMS | SYMBOLIC)[name], {"fullgraph": name in SYMBOLIC}
    job.run(source, options=options)
    assert job.said == [] and not replays
    job.run(source, options=options)
    assert (job.said, job.traced) == ([], 0) and replays


OPERATOR = """
    library = torch.library.Library("restarted", "FRAGMENT")
    library.define("f(Tensor x) -> Tensor")
    target = lambda x: torch.ops.restarted.f(x)

    def run(function):
        x = torch.ones(4, requires_grad=True)
        return torch.autograd.grad(function(x).sum(), x)
"""
LIVE = """
    library.impl("f", lambda x: x * 2, "CPU")
    torch.library.register_fake("restarted::f", lambda x: torch.empty_like(x), lib=library)
"""
RULES = {
    "register_autograd": f"""{LIVE}
    def backward(ctx, gradient):
        return gradient * GAIN

    torch.library.register_autograd("restarted::f", backward, lib=library)
    """,
    "an Autograd kernel": f"""{LIVE}
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                return torch.ops.restarted.f(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    class Three(Two):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    library.impl("f", (Two if GAIN == 2 else Three).apply, "Autograd")
    """,
    "a composite kernel": """
    def two(x):
        return x * 2

    def three(x):
        return x * 3

    library.impl("f", two if GAIN == 2 else three, "CompositeImplicitAutograd")
    """,
    "an autocast rule": f"""{LIVE}
    dtype = torch.half if GAIN == 2 else torch.double
    torch.library.register_autocast("restarted::f", "cpu", dtype, lib=library)
    run = torch.autocast("cpu")(lambda function: function(torch.ones(4)))
    """,
    "a fake rule": """
    make = (lambda x: x.new_ones(2)) if GAIN == 2 else (lambda x: x.new_ones(3))
    library.impl("f", make, "CompositeExplicitAutograd")
    target = lambda x: x * len(torch.ops.restarted.f(x))
    """,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", RULES)
def test_an_operator_starts_warm_until_its_rule_changes(job, monkeypatch, name, backend):
    """No source differs, as when a variable chooses the rule."""
    source = f"    GAIN = int(os.environ['GAIN'])\n{OPERATOR}{RULES[name]}"
    for gain, is_warm in ((2, False), (2, True), (3, None)):
        monkeypatch.setenv("GAIN", str(gain))
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        try:
            job.run(source, backend)
        finally:
            job.module.library._destroy()
            operators.registrations.pop("restarted::f", None)  # a new process has never seen it
        if is_warm is not None:
            assert job.said == [] and bool(job.traced) is not is_warm
        if is_warm and backend == "inductor":
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


# Inductor.

DONATING = """
    target = lambda x: (x @ x).sin().sum()

    def gradients(function, *retains):
        loss = function(x := torch.linspace(-1, 1, 16).view(4, 4).requires_grad_())
        return [torch.autograd.grad(loss, x, retain_graph=it) for it in retains]
"""


@pytest.fixture
def new_key():
    """Nothing that an earlier run has left in PyTorch's caches of graphs may hit."""
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield


def train(job, *retains):
    """Check the gradients of one start. Returns whether its backward graph overwrites a saved tensor."""
    from torch._inductor.graph import GraphLowering

    module, sources = job.start(DONATING), []
    with mock.patch.object(GraphLowering, "save_output_code", sources.append):
        compiled = torch.compile(module.target)
        for _ in range(5):  # until it has a plan
            torch.testing.assert_close(*(module.gradients(it, *retains) for it in (compiled, module.target)))
    return any("del mm  # reuse" in it for it in sources)


def test_buffers_are_donated_as_on_stock_and_a_later_start_may_retain_its_graph(job, new_key, replays):
    assert train(job, False) and job.traced
    assert train(job, False) and not job.traced
    train(job, True, True, False)
    assert not job.traced and not replays

    # A first start that retains its graph must not get the donating code from Inductor's cache.
    shutil.rmtree(job.folder)
    with mock.patch.object(AOTAutogradCache, "_lookup", return_value=None):
        assert not train(job, True, False) and job.traced
    assert not train(job, True, False) and not job.traced and not replays


def test_a_backward_graph_that_never_ran_is_compiled_by_a_later_start(job, new_key, replays):
    source = "target = nn.Linear(4, 4, bias=False)\nrun = lambda it: it(torch.ones(2, 4))"
    job.run(source, "inductor")
    job.run(
        f"{source}\nrun = lambda it, run=run: torch.autograd.grad(run(it).sum(), target.weight)",
        "inductor",
        verify=False,
    )
    assert not job.traced and replays


def test_a_load_builds_no_kernel_and_runs_no_compiler(job, monkeypatch):
    from torch._inductor import codecache

    source = "target = lambda x: x.sin() + 41"
    job.run(source, "inductor")
    codecache.PyCodeCache.cache_clear(), codecache.CppPythonBindingsCodeCache.cache_clear()
    monkeypatch.setattr(codecache.CppCodeCache, "load_async", None)
    assert not job.run(source, "inductor").traced


@pytest.mark.parametrize(
    ("config", "name"),
    [(torch._inductor.config, "fx_graph_cache"), (torch._functorch.config, "enable_autograd_cache")],
    ids=["Inductor's", "AOTAutograd's"],
)
def test_a_graph_starts_warm_without_one_of_pytorchs_caches(job, replays, config, name):
    with config.patch({name: False}):
        assert job.run("target = lambda x: x @ x", "inductor").traced and job.said == []
        assert not job.run("target = lambda x: x @ x", "inductor").traced
    assert replays  # a change to the compiler must take effect, as on stock


CUSTOM = """
    @torch.library.custom_op("restarted::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: torch.empty_like(x))
    twice.register_autograd(lambda _, gradient: twice(gradient))
    layer = nn.Linear(3, 3, bias=False)

    def run(function):
        inputs = [torch.ones(rows, 3, requires_grad=True) for rows in (2, 4)]
        return [torch.autograd.grad(function(it).sum(), it) for it in inputs]
"""


@pytest.mark.parametrize(
    "target",
    ["twice(layer(x))", "region(region(x))"],
    ids=["a layer", "a region"],
)
def test_a_saved_graph_hits_the_backends_cache(job, new_key, target):
    source = f"{CUSTOM}    region = torch.compiler.nested_compile_region(lambda x: twice(x))\n"
    for is_warm in (False, True):
        counters["aot_autograd"].clear()
        job.run(f"{source}    target = lambda x: {target}", "inductor")
        assert (job.said, job.traced) == ([], 0 if is_warm else 2)
        assert counters["aot_autograd"]["autograd_cache_hit"] == 2 * is_warm


def test_a_new_shape_guard_of_the_backends_rejects_the_entry(job, monkeypatch):
    from torch._dynamo.backends import debugging

    def picky(graph, inputs, original=debugging.boxed_nop):
        bool(next(it for it in inputs if isinstance(it, torch.SymInt)) > 3)
        return original(graph, inputs)

    monkeypatch.setattr(backend_calls, "_is_plain", lambda *_: False)
    source, options = "target = lambda x: x * 2", {"dynamic": True}
    job.run(source, options=options)
    monkeypatch.setattr(debugging, "boxed_nop", picky)
    assert job.run(source, options=options).traced and "assumes more of its sizes" in job.said[0]
    assert not job.run(source, options=options).traced


# Libraries.

NONSTRICT = """
    class Gain(nn.Module):
        value = int(os.environ["GAIN"])

    @torch._dynamo.nonstrict_trace
    def scaled(gain, x, extra):
        return {"y": x * gain.value + extra["shift"][0]}

    gain = Gain()
    target = lambda x: scaled(gain, x, {"shift": [1]})["y"]
"""
SUBCLASS = """
    from torch.testing._internal.two_tensor import TwoTensor

    target = lambda x: x.sin() * int(os.environ["GAIN"])
    run = lambda function: function(TwoTensor(torch.ones(2), torch.zeros(2))).a
"""
OVERRIDES = """
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result + GAIN if function is torch.sin else result

    GAIN = int(os.environ["GAIN"])
    target = lambda x: torch.sin(x) * 2
    run = lambda function: function(torch.ones(2).as_subclass(Loud)).tolist()
"""
QUANTIZED = """
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    layer = nn.Linear(4, 4 * int(os.environ["GAIN"]), bias=False).requires_grad_(False)
    quantize_(layer, Int8WeightOnlyConfig())
    target = lambda x: layer(x[None])
"""
SHARDED = """
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    layers = parallelize_module(layers, mesh, plan if os.environ["GAIN"] == "2" else {"0": ColwiseParallel()})
    target = lambda x: layers(x)

    def run(function):
        gradient = torch.autograd.grad(function(torch.ones(2, 4)).sum(), layers[0].weight)[0]
        return gradient.to_local()
"""
LIBRARIES = {
    "nonstrict": NONSTRICT,
    "subclass": SUBCLASS,
    "overrides": OVERRIDES,
    "torchao": QUANTIZED,
    "DTensor": SHARDED,
}


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    # DTensor's own caches outlast a start, and would mix up two equal meshes.
    monkeypatch.setattr(
        torch.distributed, "init_device_mesh", functools.cache(torch.distributed.init_device_mesh)
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_starts_warm_until_it_changes(job, request, monkeypatch, name, backend):
    if name == "torchao":
        pytest.importorskip("torchao")
    if (name, backend) == ("overrides", "aot_eager") and torch.__version__ < "2.15":
        pytest.skip("stock fails on it")
    if name == "DTensor":
        request.getfixturevalue("one_rank")
    for gain, is_warm in ((2, False), (2, True), (3, False)):
        monkeypatch.setenv("GAIN", str(gain))
        job.run(LIBRARIES[name], backend)
        assert bool(job.traced) is not is_warm and job.unsaveable_entries == 0, job.said


def test_another_build_of_an_extension_misses_in_both_caches(job, monkeypatch, new_key):
    source = f"{OPERATOR}    library.impl('f', torch.t, 'CompositeImplicitAutograd')"
    for build, is_warm in (("one", False), ("one", True), ("two", False)):
        monkeypatch.setattr(extensions, "behind", {"restarted::f": build}.get)
        counters["aot_autograd"].clear()
        try:
            job.run(source.replace("restarted.f(x)", "restarted.f(x).dot(x)"), "inductor")
        finally:
            job.module.library._destroy()
        assert (not job.traced, counters["aot_autograd"]["autograd_cache_hit"]) == (is_warm, is_warm)


def test_a_formula_that_is_given_to_pytorchs_operator_before_enable_misses(job):
    source = """
        target = lambda x: torch.cosh(x)
        run = lambda function: torch.autograd.grad(function(x := torch.ones(2, requires_grad=True)).sum(), x)
    """
    job.run(source)
    tripguard.disable()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cosh", torch.neg, "AutogradCPU")
        torch.ops.aten.cosh.default._dispatch_cache.clear()  # a new process has chosen no kernel yet
        assert job.run(source).traced
    torch.ops.aten.cosh.default._dispatch_cache.clear()
    assert not job.run(source).traced


def test_a_rule_that_is_given_to_pytorchs_operator_in_python_misses(job):
    operator, source = torch.ops.aten.hardswish.default, "target = lambda x: F.hardswish(x)"
    job.run(source)
    with mock.patch.dict(operator.py_kernels):
        operator.py_impl(torch._C.DispatchKey.Autograd)(lambda x: x * 5)
        torch.compile(job.start(source).target, backend="aot_eager")(torch.ones(4))
        assert job.traced
    operator._dispatch_cache.clear()
    assert not job.run(source).traced


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


SORTS_OF_RULE = {
    "a partial": lambda factor: functools.partial(torch.mul, other=factor),
    "a callable object": Scaler,
    "a method": lambda factor: Scaler(factor).__call__,
    "a decorated function": lambda factor: torch.no_grad()(lambda x: x * factor),
}


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *((it, "aot_eager") for it in SORTS_OF_RULE),
        pytest.param("a partial", "inductor", marks=pytest.mark.slow),
    ],
)
def test_so_does_any_other_sort_of_rule(job, kind, backend):
    operator, source = torch.ops.aten.hardswish.default, "target = lambda x: F.hardswish(x)"
    job.run(source, backend)
    try:
        for factor in (5, 6):
            with mock.patch.dict(operator.py_kernels):
                operator.py_impl(torch._C.DispatchKey.Autograd)(SORTS_OF_RULE[kind](factor))
                assert torch.compile(job.start(source).target, backend=backend)(torch.ones(4))[0] == factor
    finally:
        operator._dispatch_cache.clear()
    assert not job.run(source, backend).traced


def test_none_of_pytorchs_own_rules_is_in_the_key(job):
    importlib.import_module("torch._inductor.decomposition")
    assert not extensions.rules_in_python()


@pytest.mark.parametrize("key", ["Autograd", "Meta"])
@pytest.mark.parametrize(
    "rule", [F.relu, torch._refs.stft, torch._refs.neg, torch.no_grad()(torch.ops.aten.relu)]
)
def test_a_function_of_pytorchs_that_is_given_to_another_operator_is_in_the_key(job, rule, key):
    with mock.patch.dict((operator := torch.ops.aten.hardswish.default).py_kernels, clear=True):
        operator.py_impl(getattr(torch._C.DispatchKey, key))(rule)
        assert list(extensions.rules_in_python().values()) == [rule]
    operator._dispatch_cache.clear()


def test_such_a_rule_misses(job):
    operator, source = torch.ops.aten.hardswish.default, "target = lambda x: F.hardswish(x)"
    job.run(source, "aot_eager")
    try:
        for rule in (F.softsign, F.tanh):
            with mock.patch.dict(operator.py_kernels):
                operator.py_impl(torch._C.DispatchKey.Autograd)(rule)
                compiled = torch.compile(job.start(source).target, backend="aot_eager")
                torch.testing.assert_close(compiled(torch.ones(4)), rule(torch.ones(4)))
    finally:
        operator._dispatch_cache.clear()


def test_a_rule_that_cannot_be_described_keeps_entries_from_being_saved(job):
    with mock.patch.dict((operator := torch.ops.aten.hardswish.default).py_kernels):
        operator.py_impl(torch._C.DispatchKey.Autograd)(Scaler(iter(())))
        assert job.run("target = lambda x: x * 2").unsaveable_entries == 1
    operator._dispatch_cache.clear()
    assert "the rule for aten.hardswish.default" in job.said[0]


EXTENSION = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
using namespace torch::autograd;

at::Tensor twice(const at::Tensor& x) { return x.mul(2); }

struct Twice : Function<Twice> {
  static at::Tensor forward(AutogradContext*, const at::Tensor& x) { return twice(x); }
  static variable_list backward(AutogradContext*, variable_list given) { return {given[0].mul(GAIN)}; }
};

TORCH_LIBRARY(rebuilt, library) {
  library.def("twice(Tensor x) -> Tensor");
  library.impl("twice", c10::DispatchKey::CompositeExplicitAutograd, twice);
  library.impl("twice", c10::DispatchKey::Autograd, [](const at::Tensor& x) { return Twice::apply(x); });
}
"""
USES_THE_EXTENSION = """
import sys, torch, tripguard
torch.ops.load_library(sys.argv[1])
tripguard.enable(cache=sys.argv[2])
x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: torch.ops.rebuilt.twice(x))(x).sum().backward()
counters = torch._dynamo.utils.counters
print(x.grad[0].item(), counters["stats"]["unique_graphs"], counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_a_rebuilt_extension_gives_its_new_gradients(job, tmp_path):
    from torch.utils import cpp_extension

    (source := tmp_path / "twice.cpp").write_text(EXTENSION)
    (program := tmp_path / "program.py").write_text(USES_THE_EXTENSION)
    options = ["-std=c++20", "-shared", "-fPIC", *(f"-I{it}" for it in cpp_extension.include_paths())]
    options += [
        f"-L{cpp_extension.library_paths()[0]}",
        "-ltorch_cpu",
        "-lc10",
        "-o",
        library := tmp_path / "twice.so",
    ]
    for gain in (2, 3):
        subprocess.run(["g++", source, f"-DGAIN={gain}", *options], check=True)
        starts = [python(program, library, job.folder).split() for _ in range(2)]
        assert starts[0][:2] == [f"{gain}.0", "1"] and starts[1] == [f"{gain}.0", "0", "1"]


def test_saving_a_step_keeps_no_optimizer_alive(job):
    def step():
        weight = torch.nn.Parameter(torch.ones(3))
        weight.grad, optimizer = torch.ones(3), torch.optim.AdamW([weight])
        torch.compile(lambda: optimizer.step(), backend="aot_eager")()
        return weakref.ref(optimizer)

    job.start("")
    optimizer = step()
    torch._dynamo.reset(), gc.collect()
    assert job.saved_entries and optimizer() is None
