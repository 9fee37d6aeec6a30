"""The native wrappers do all that PyTorch's do."""

import copy
import inspect
import pickle
import traceback

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch._dynamo import eval_frame
from torch._dynamo.mutation_guard import GenerationTracker

import tripguard


def documented(x: torch.Tensor, gain: int = 2) -> torch.Tensor:
    """Scales."""
    return x * gain


def test_the_wrapper_is_a_function_that_looks_like_the_original(stock):
    documented.extra = 1
    expected = vars(torch.compile(documented, backend="eager")).keys()
    tripguard.enable()
    compiled = torch.compile(documented, backend="eager")
    assert inspect.isfunction(compiled) and vars(compiled).keys() == expected
    assert (compiled.__name__, compiled.__doc__, compiled.__module__) == ("documented", "Scales.", __name__)
    assert inspect.signature(compiled) == inspect.signature(documented)
    assert compiled.__wrapped__ is eval_frame.innermost_fn(compiled) is documented
    assert torch.compile(compiled, backend="eager").__wrapped__ is documented


def test_pickling(enabled, monkeypatch):
    compiled = torch.compile(documented, backend="eager")
    monkeypatch.setitem(globals(), "documented", compiled)
    assert pickle.loads(pickle.dumps(compiled)) is compiled is copy.deepcopy(compiled)

    model = torch.compile(Net(), backend="eager")
    expected = warm(model, sample())
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(warm(twin, sample()), expected)


def test_methods_of_every_kind(enabled):
    class Scaler:
        gain = 3

        @torch.compile(backend="eager")
        def bound(self, x):
            return x * self.gain

        @classmethod
        @torch.compile(backend="eager")
        def of_class(cls, x):
            return x * cls.gain

        @staticmethod
        @torch.compile(backend="eager")
        def static(x):
            return x * 3

    since = Since()
    for method in (Scaler().bound, Scaler.of_class, Scaler().static):
        torch.testing.assert_close(warm(method, sample()), sample() * 3)
    assert since.direct_calls == 12


def everything(a, b=2, /, c=3, *rest, d, e=5, **more):
    return a * b + c + sum(rest) + d * e + sum(more.values())


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((), {"d": 4}),
        ((6, 7, 8, 9), {"e": 1, "d": 2}),
        ((), {"d": 4, "b": 10, "rest": 20, "more": 30}),
        ((6,), {"".join(["c"]): 1, "d": 2, "".join(["sur", "plus"]): 3}),
    ],
)
def test_arguments_bind_as_in_python(enabled, arguments, keywords):
    compiled, since = torch.compile(everything, backend="eager"), Since()
    expected = everything(sample(), *arguments, **keywords)
    torch.testing.assert_close(warm(compiled, sample(), *arguments, **keywords), expected)
    assert since.direct_calls == 4


@pytest.mark.parametrize(("count", "keywords"), [(0, {}), (3, {}), (1, {"x": 1}), (1, {"unknown": 1})])
def test_a_bad_call_gets_python_s_own_error(enabled, count, keywords):
    compiled, messages = torch.compile(documented, backend="eager"), []
    warm(compiled, sample())
    for function in (documented, compiled):
        with pytest.raises(TypeError) as caught:
            function(*[sample()] * count, **keywords)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_new_defaults_and_cells_are_seen(enabled):
    offset = 1

    def function(x, gain=2, *, shift=0):
        return (lambda: x * gain + shift + offset)()

    compiled = torch.compile(function, backend="eager")
    warm(compiled, sample())
    function.__defaults__, function.__kwdefaults__, offset = (3,), {"shift": 4}, 5
    torch.testing.assert_close(compiled(sample()), sample() * 3 + 9)


def test_an_exception_keeps_its_traceback_and_state_is_restored(enabled):
    def failing(x, index):
        with torch.no_grad():
            return x[index]

    compiled = torch.compile(failing, backend="eager", dynamic=False)
    warm(compiled, sample(), torch.tensor([0]))
    with pytest.raises(IndexError) as caught:
        compiled(sample(), torch.tensor([9]))
    assert "failing" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert torch._C._dynamo.eval_frame.get_eval_frame_callback() is None
    assert torch._dynamo.config.automatic_dynamic_shapes
    torch.set_grad_enabled(True)  # the graph was cut short, as on stock


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock does it from 2.13")
def test_dispatch_keys_that_a_graph_leaves_behind_are_undone(enabled):
    def backend(graph, _inputs):
        def run(*inputs):
            torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView, True)
            return graph(*inputs)

        return run

    before = torch._C._dispatch_tls_local_exclude_set().raw_repr()
    warm(torch.compile(lambda x: x + 1, backend=backend), sample())
    assert torch._C._dispatch_tls_local_exclude_set().raw_repr() == before


def test_compiler_errors_come_without_the_compiler_s_frames(stock):
    def broken(_graph, _inputs):
        raise ValueError("no")

    def frames():
        torch._dynamo.reset()
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
            torch.compile(lambda x: x + 1, backend=broken)(sample())
        return {it.name for it in traceback.extract_tb(caught.tb) if "tripguard" not in it.filename}

    expected = frames()
    tripguard.enable()
    assert frames() <= expected


def test_fullgraph(enabled, backend):
    def function(x, split):
        if split:
            torch._dynamo.graph_break()
        return x + 1

    compiled, since = torch.compile(function, backend=backend, fullgraph=True), Since()
    warm(compiled, sample(), False)
    assert since.direct_calls == 4
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(sample(), True)
    warm(compiled, sample(), False)
    assert (backend.graphs, since.direct_calls) == (1, 9)
    assert getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", int)(-1) == -1


@pytest.mark.parametrize(("stance", "runs"), [("force_eager", 0), ("eager_on_recompile", 1), ("default", 2)])
def test_stances(enabled, backend, stance, runs):
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    warm(compiled, sample())
    with torch.compiler.set_stance(stance):
        compiled(sample())
        compiled(sample(3))
    assert len(backend.ran) == 6 + runs


@pytest.mark.parametrize("owner", ["wrapper", "original", "global"])
def test_hooks_around_the_compiled_forward(enabled, owner):
    model, calls = Net(), []
    compiled = torch.compile(model, backend="eager")
    warm(compiled, sample())
    register = {
        "wrapper": compiled.register_forward_pre_hook,
        "original": model.register_forward_pre_hook,
        "global": torch.nn.modules.module.register_module_forward_pre_hook,
    }[owner]
    with register(lambda module, _inputs: calls.append(type(module).__name__)):
        if owner == "global":
            with pytest.warns(UserWarning, match="global hooks"):
                compiled(sample())
        else:
            compiled(sample())
    assert calls[0] == ("Net" if owner == "original" else "OptimizedModule")
    since = Since()
    warm(compiled, sample())
    assert since.direct_calls >= 5


def test_a_replaced_forward_and_module_compile(enabled):
    model = Net()
    compiled = torch.compile(model, backend="eager")
    warm(compiled, sample())
    model.forward = lambda x: -x
    torch.testing.assert_close(compiled(sample()), -sample())

    model, since = Net(), Since()
    model.compile(backend="eager")
    torch.testing.assert_close(warm(model, sample()), model.forward(sample()))
    assert since.direct_calls >= 4


def compiled_class(**options):
    @torch.compile(**options)
    class Compiled(Net):
        def forward(self, x, shift=0):
            return Net.forward(self, x) + shift

    return Compiled


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"dynamic": True}])
def test_a_compiled_class_gets_the_direct_lookup(stock, backend, options):
    def generations_of(call):
        before = GenerationTracker.generation
        call()
        return GenerationTracker.generation - before

    model = compiled_class(backend="eager", **options)()
    expected = generations_of(lambda: warm(model, sample()))
    torch.compiler.reset()
    tripguard.enable()
    models = [kind() for kind in [compiled_class(backend=backend, **options)] * 2]
    assert generations_of(lambda: warm(models[0], sample(), shift=1)) == expected
    since = Since()
    for model in models:
        assert generations_of(lambda: warm(model, sample(), shift=1)) == expected  # noqa: B023
        torch.testing.assert_close(model(x=sample(), shift=1), Net.forward(model, sample()) + 1)
    assert (since.direct_calls, since.stepped_aside, backend.graphs) == (14, {}, 1)


def test_a_compiled_class_follows_hooks_and_replaced_methods(enabled):
    model = compiled_class(backend="eager")()
    expected = warm(model, sample())
    with model.register_forward_hook(lambda _module, _inputs, output: -output):
        torch.testing.assert_close(warm(model, sample()), -expected)
    torch.testing.assert_close(warm(model, sample()), expected)
    for gain, name in enumerate(["forward", "_call_impl", "_compiled_call_impl"]):
        setattr(model, name, lambda x, gain=gain: x * gain)
        torch.testing.assert_close(warm(model, sample()), sample() * gain)
    with pytest.raises(TypeError, match="self"):
        type(model).__call__()


def test_a_forward_that_the_class_computes_is_asked_for(enabled):
    class Switching(Net):
        pass

    model = Switching()
    compiled = torch.compile(model, backend="eager")
    expected = warm(compiled, sample())
    vars(model)["forward"] = lambda x: x + 1
    Switching.forward = property(lambda _: lambda x: -x)
    torch.testing.assert_close(warm(compiled, sample()), -sample())
    del Switching.forward, model.forward
    torch.testing.assert_close(warm(compiled, sample()), expected)
    Switching.__getattribute__ = lambda it, name: abs if name == "forward" else Net.__getattribute__(it, name)
    torch.testing.assert_close(warm(compiled, sample()), abs(sample()))


def test_code_inside_knows_that_it_is_in_a_compiled_module(enabled):
    seen = []

    def backend(graph, _inputs):
        return lambda *inputs: seen.append(eval_frame._is_in_optimized_module()) or graph(*inputs)

    warm(torch.compile(Net(), backend=backend), sample())
    assert seen == [True] * 6 and not eval_frame._is_in_optimized_module()


def test_nested_compiles_are_inlined(enabled, backend):
    function, module = torch.compile(documented, backend=backend), torch.compile(Net(), backend=backend)
    outer = torch.compile(lambda x: module(function(x)), backend=backend, fullgraph=True)
    torch.testing.assert_close(warm(outer, sample()), module._orig_mod(sample() * 2))
    assert backend.graphs == 1


def test_recursion_through_graph_breaks(enabled):
    @torch.compiler.disable
    def again(x, depth):
        return compiled(x, depth - 1) if depth else x

    compiled = torch.compile(lambda x, depth: again(x + 1, depth) * 2, backend="eager")
    torch.testing.assert_close(warm(compiled, sample(), 2), (sample() + 3) * 8)


def test_profiler_events_are_those_of_stock(stock):
    def events():
        torch._dynamo.reset()
        compiled = torch.compile(Net(), backend="eager")
        warm(compiled, sample())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x)
        return sorted(event.name for event in profile.events())

    x = sample()
    expected = events()
    torch._dynamo.reset()
    tripguard.enable()
    assert events() == expected
    assert any(name.startswith("Torch-Compiled Region") for name in expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, lambda it: torch.jit.trace(it, sample())])
def test_other_tracers_are_refused(enabled, trace):
    if trace is not torch.fx.symbolic_trace and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    warm(compiled, sample())
    with pytest.raises(RuntimeError, match="dynamo-optimized function"):
        trace(lambda x: compiled(x))


def test_code_that_is_skipped_later_runs_eagerly(enabled):
    def reveals(x):
        return x + torch.compiler.is_compiling()

    compiled = torch.compile(reveals, backend="eager")
    assert warm(compiled, torch.zeros(1)).item() == 1
    eval_frame.skip_code(reveals.__code__)
    assert compiled(torch.zeros(1)).item() == 0
