"""The plans that take the place of PyTorch's run-time wrappers. `tests/programs` compares them with stock."""

import gc
import sys
import traceback
import weakref
from unittest import mock

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch._dynamo.mutation_guard import GenerationTracker
from torch._inductor.output_code import CompiledFxGraph
from torch.testing._internal.two_tensor import TwoTensor

import tripguard
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.plans.size_checks import without_proven_checks

pytestmark = pytest.mark.skipif(survey.release() < 13, reason="there are no plans for this release")


@pytest.fixture(autouse=True)
def plainly_enabled(stock):
    tripguard.enable()


def calls_made_by(function, *arguments):
    """The names of the Python and C functions that Python code calls."""
    names = []

    def note(frame, event, callee):
        if event in ("call", "c_call"):
            names.append(frame.f_code.co_name if event == "call" else callee.__name__)

    torch._dynamo.eval_frame.skip_code(note.__code__)
    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return [it for it in names if it not in ("setprofile", "compile_wrapper")]


def double(x):
    return x * 2


def test_only_generated_code_runs_and_it_repeats_no_check():
    compiled = torch.compile(double)
    assert torch.equal(warm(compiled, sample()), sample() * 2)
    since, generation = Since(), GenerationTracker.generation
    assert calls_made_by(compiled, sample()) == ["double", "call", "clear", "_empty_strided_cpu", "kernel"]
    assert (since.planned_graphs, since.stepped_aside) == (1, {})
    assert GenerationTracker.generation == generation + 1  # CUDA graphs tell steps apart by it


def test_a_check_that_no_guard_has_made_stays():
    compiled = torch.compile(double, options={"guard_filter_fn": lambda all: [False] * len(all)})
    warm(compiled, sample())
    with pytest.raises(AssertionError, match="expected size"):
        compiled(sample(3))


def test_a_call_that_skips_the_guards_keeps_the_checks():
    compiled = torch.compile(double)
    warm(compiled, sample())
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert "assert_size_stride" in calls_made_by(compiled, sample())
    tripguard.disable()
    assert "assert_size_stride" in calls_made_by(compiled, sample())


GENERATED = """
def call(args):
    a, b, n = args
    assert_size_stride(a, (1, 4), (4, 1), 'input')
    assert_size_stride_grouped((a, b), ((1, 4), (3, )), ((4, 1), (1, )), 'input')
    assert_size_stride(b, (n, ), (1, ))
    c = a
    assert_size_stride(c, (1, 4), (4, 1), 'torch.ops.aten.mm.default')
"""


@pytest.mark.parametrize(
    ("layouts", "lines"),
    [
        ({0: ((1, 4), (4, 1)), 1: ((3,), (1,))}, [6, 8]),
        ({0: ((1, 4), (9, 1)), 1: ((3,), (2,))}, [5, 6, 8]),
        ({0: ((1, 4), (4, None)), 1: ((3,), (1,))}, [4, 5, 6, 8]),
        ({0: ((1, 4), (4, 1)), 1: ((None,), (1,))}, [5, 6, 8]),
        ({1: ((1, 4), (4, 1))}, [4, 5, 6, 8]),
    ],
)
def test_just_the_checks_that_the_layouts_imply_are_left_out(layouts, lines):
    ran = []
    scope = dict.fromkeys(
        ["assert_size_stride", "assert_size_stride_grouped"], lambda *_: ran.append(sys._getframe(1).f_lineno)
    )
    exec(GENERATED, scope)
    without_proven_checks(scope["call"], GENERATED, layouts)([1, 2, 3])
    assert ran == lines


def test_training_runs_from_plans():
    model = Net()
    compiled = torch.compile(model, backend="aot_eager")
    expected = torch.autograd.grad(model(sample()).sum(), list(model.parameters()))
    step = lambda: torch.autograd.grad(compiled(sample()).sum(), list(model.parameters()))  # noqa: E731
    warm(step)
    since = Since()
    torch.testing.assert_close(step(), expected)
    assert (since.planned_graphs, since.planned_backwards, since.stepped_aside) == (1, 1, {})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_wrappers_that_stay_are_counted(requires_grad):
    compiled = torch.compile(double, backend="aot_eager")
    pair = TwoTensor(sample(), sample() + 1).requires_grad_(requires_grad)
    warm(compiled, pair)
    since = Since()
    assert torch.equal(compiled(pair).b, pair.b * 2)
    assert since.stepped_aside == {"wrappers": 1}


def test_a_backend_with_no_wrappers_is_not_counted(backend):
    warm(compiled := torch.compile(double, backend=backend), sample())
    since = Since()
    compiled(sample())
    assert (since.planned_graphs, since.stepped_aside) == (0, {})


def test_a_tool_that_patches_inductor_later_sees_each_call():
    warm(compiled := torch.compile(double), sample())
    with mock.patch.object(
        CompiledFxGraph, "__call__", autospec=True, side_effect=CompiledFxGraph.__call__
    ) as spy:
        assert torch.equal(compiled(sample()), sample() * 2)
    graph = spy.call_args.args[0]
    with mock.patch.object(graph, "current_callable", lambda inputs: [inputs[0] * 5]):
        assert torch.equal(compiled(sample()), sample() * 5)


def test_an_error_names_the_function():
    def pick(x, index):
        return x[index]

    warm(compiled := torch.compile(pick, backend="aot_eager"), sample(), torch.tensor([0]))
    with pytest.raises(IndexError) as caught:
        compiled(sample(), torch.tensor([7]))
    assert (__file__, "pick") in [(it.filename, it.name) for it in traceback.extract_tb(caught.tb)]


def test_a_reset_frees_the_plan_and_the_graph():
    graphs = []

    def compiler(graph, _inputs):
        def run(inputs):
            return graph(*inputs)

        run._boxed_call = True
        graphs.append(weakref.ref(run))
        return run

    compiled = torch.compile(double, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler))
    since = Since()
    warm(lambda: compiled(sample().requires_grad_()).sum().backward())
    assert since.planned_backwards > 0
    torch._dynamo.reset()
    for _ in range(3):
        gc.collect()
    assert [it() for it in graphs] == [None, None]


def test_code_that_reads_a_setting_of_the_compile_sees_it_patched():
    def function(x):
        return x + torch._dynamo.config.assume_static_by_default

    static, dynamic = (torch.compile(function, backend="eager", dynamic=it) for it in (None, True))
    for _ in range(2):
        assert [warm(it, torch.zeros(())).item() for it in (static, dynamic)] == [1, 0]


def test_the_autograd_function_keeps_the_names_of_its_methods():
    compiled = torch.compile(double, backend="aot_eager")
    function = warm(compiled, sample().requires_grad_()).grad_fn._forward_cls
    assert (function.forward.__name__, function.backward.__name__) == ("forward", "backward")


def test_a_hook_that_unpacks_inside_a_compiled_step_stays_compiled():
    layer = torch.compile(torch.sin, backend="aot_eager")

    @torch.compiler.disable
    def forward(x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: it, lambda it: it + torch.compiler.is_compiling()
        ):
            return layer(x).sum()

    step = torch.compile(lambda x: torch.autograd.grad(forward(x), x)[0], backend="eager")
    gradients = [step(sample().requires_grad_()) for _ in range(8)]
    assert all(torch.equal(it, gradients[0]) for it in gradients)
