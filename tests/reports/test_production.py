"""The counters of `stats()`, `on_recompile`, and `no_recompiles(eager=False)`."""

import contextlib
import ctypes
import functools
import gc
import os
import pathlib
import re
import sys
import threading
import types
import warnings
from unittest import mock

import pytest

import tripguard
from tripguard._stats import tally

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("enabled")

X = torch.ones(2)
eager = functools.partial(torch.compile, backend="eager", dynamic=False)


@pytest.fixture
def grown():
    """Gives how much the counters have grown since the test began."""
    before = tripguard.stats()
    return lambda name: getattr(tripguard.stats(), name) - getattr(before, name)


@pytest.fixture
def past_limit():
    """A function that has entries for the sizes 2 and 3, and has run the size 4 eagerly."""
    with torch._dynamo.config.patch(recompile_limit=2):
        step = eager(lambda x: x + torch.compiler.is_compiling())
        assert [step(torch.zeros(size))[0] for size in (2, 3, 4)] == [1, 1, 0]
        yield step


def looping(x):
    for _ in range(2):
        x = x + 1
        torch._dynamo.graph_break()
    return x


def test_calls_past_the_limit_are_counted_and_hits_are_not(grown, past_limit):
    assert [past_limit(torch.zeros(size))[0] for size in (5, 2, 4, 3, 6)] == [0, 1, 0, 1, 0]
    assert (grown("recompiles"), grown("eager_calls")) == (1, 4)
    seconds = grown("compile_seconds")
    past_limit(X), past_limit(torch.zeros(9))
    assert grown("compile_seconds") == seconds > 0


def test_calls_of_a_skipped_frame_are_counted_only_under_the_compiler(grown):
    step = eager(looping)
    for _ in range(5):
        assert step(X).equal(X + 2)
        looping(X)
    assert (grown("recompiles"), grown("eager_calls")) == (0, 5)


def test_counting_eager_calls_runs_no_python(past_limit, monkeypatch):
    from tripguard._collectors import misses

    step = eager(looping)
    step(X)
    with tripguard.no_recompiles(eager=False):
        pass
    past_limit(torch.zeros(5))
    monkeypatch.setattr(misses, "_run_eagerly", None)
    before = tripguard.stats().eager_calls
    for _ in range(3):
        step(X), past_limit(torch.zeros(5)), past_limit(X)
    assert tripguard.stats().eager_calls == before + 6


def test_eager_calls_are_told_from_hits_on_pytorchs_own_guards(grown):
    tripguard.disable()
    step = eager(lambda x: x + 1)
    step(X)
    tripguard.enable()
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            step(X.int()), step(X), step(X)
    assert grown("eager_calls") == 3


def test_frames_with_nothing_to_compile_are_no_eager_calls(grown):
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x

    for _ in range(3):
        eager(function)(X)
    assert grown("eager_calls") == 0


def test_calls_of_a_variant_that_runs_eagerly_are_counted(grown):
    layer = torch.nn.Linear(2, 2)
    step = eager(lambda x: layer(x), fullgraph=True)
    step(X)
    layer.register_forward_hook(torch.compiler.disable(lambda *_: X))
    with warnings.catch_warnings(action="ignore"):
        assert all(step(X) is X for _ in range(4))
    assert grown("eager_calls") == 4


def test_a_skipped_function_no_longer_runs_its_entries():
    def function(x, loops):
        for _ in range(loops):
            torch._dynamo.graph_break()
        return x + torch.compiler.is_compiling()

    step = eager(function)
    assert [step(X, loops)[0] for loops in (0, 0, 2, 0)] == [2, 2, 1, 1]  # as on stock


@pytest.mark.parametrize("stance", [{"stance": "fail_on_recompile"}, {"skip_guard_eval_unsafe": True}])
def test_a_skipped_frame_is_no_miss_under_a_stance_that_forbids_misses(grown, stance):
    step = eager(looping)
    step(X)
    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance(**stance):
        assert step(X).equal(X + 2)
    step(X)
    assert grown("eager_calls") == 3


def test_pytorch_has_its_marks_back_after_disable(past_limit):
    step = eager(looping)
    step(X)
    tripguard.disable()
    frames = torch._dynamo.utils.counters["frames"]["total"]
    assert (step(X)[0], past_limit(torch.zeros(7))[0], past_limit(torch.zeros(2))[0]) == (3, 0, 1)
    assert torch._dynamo.utils.counters["frames"]["total"] == frames


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_counting_and_the_ban_go_on_after_a_new_enable(grown, past_limit, strict, is_held):
    skipped = eager(looping)
    skipped(X)
    if is_held:
        with tripguard.no_recompiles(eager=False):
            pass
    tripguard.disable()
    skipped(X), past_limit(torch.zeros(5))
    with warnings.catch_warnings(action="ignore"):
        tripguard.enable(strict=strict)
    with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles(eager=False):
        past_limit(torch.zeros(5))
    for _ in range(5):
        skipped(X), past_limit(torch.zeros(5)), past_limit(X)
    with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles(eager=False):
        past_limit(torch.zeros(5))
    assert grown("eager_calls") == 2 + 10


def test_code_that_the_program_skips_is_no_longer_past_the_limit(past_limit):
    torch._dynamo.eval_frame.skip_code(past_limit.__wrapped__.__code__)
    with tripguard.no_recompiles(eager=False):
        assert past_limit(torch.zeros(2))[0] == 0


@pytest.mark.parametrize("stance", ["eager_on_recompile", "fail_on_recompile"])
def test_calls_past_the_limit_are_counted_under_a_stance(grown, past_limit, stance):
    with tripguard.no_recompiles(eager=False):
        pass
    with torch.compiler.set_stance(stance):
        for _ in range(10):
            past_limit(torch.zeros(5)), past_limit(X)
    past_limit(torch.zeros(5))
    assert grown("eager_calls") == 12


def test_a_skipped_frame_is_counted_after_a_change_of_stance(grown):
    step = eager(looping)
    step(X)
    for stance in ("fail_on_recompile", "eager_on_recompile", "default"):
        with torch.compiler.set_stance(stance):
            step(X), step(X)
    assert grown("eager_calls") == 7


def test_a_reset_keeps_only_the_number_of_eager_calls(grown, past_limit):
    past_limit(torch.zeros(5)), past_limit(torch.zeros(5))
    assert tally.eager_counts
    torch.compiler.reset()
    gc.collect()
    assert (grown("eager_calls"), tally.eager_counts) == (3, set())


def test_a_plain_call_is_not_counted_while_another_thread_has_dynamo_on(grown):
    began, may_end = threading.Event(), threading.Event()

    def wait(x):
        for _ in range(1):
            torch._dynamo.graph_break()
        began.set(), may_end.wait()

    eager(looping)(X)
    (thread := threading.Thread(target=eager(wait), args=(X,))).start()
    began.wait()
    before = grown("eager_calls")
    looping(X)
    plain = grown("eager_calls")
    eager(looping)(X)
    may_end.set(), thread.join()
    assert (plain - before, grown("eager_calls") - before) == (0, 1)


@pytest.mark.parametrize("is_native", [True, False])
def test_every_call_of_a_helper_is_counted_around_graphs_and_disabled_code(grown, is_native):
    uncounted = torch.compiler.disable(looping)

    def outer(x):
        for _ in range(3):
            x = halve(looping(uncounted(x)))
        return x

    if not is_native:
        tripguard.disable()
    step = eager(outer)
    tripguard.enable()
    for calls in (1, 2, 3):
        assert step(X).equal(outer(X))
        assert grown("eager_calls") == calls * (1 + 3)


def test_cpython_has_its_own_evaluator_back_outside_compiled_calls():
    api = ctypes.PyDLL(None)
    api.PyInterpreterState_Get.restype = api._PyInterpreterState_GetEvalFrameFunc.restype = ctypes.c_void_p

    def evaluator():
        return api._PyInterpreterState_GetEvalFrameFunc(ctypes.c_void_p(api.PyInterpreterState_Get()))

    def outer(x):
        return looping(x), torch.compiler.disable(evaluator)()

    before, step = evaluator(), eager(outer)
    assert [step(X)[1] for _ in range(3)] + [evaluator()] == [before] * 4


def test_waiting_for_another_threads_compile_is_no_compile_time(grown, monkeypatch):
    from tripguard._collectors import phases

    now = [0.0]
    clocks = types.SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: 0.0)
    monkeypatch.setattr(phases, "time", clocks)

    class BusyLock(contextlib.nullcontext):
        def __enter__(self):
            now[0] += 100

    def backend(graph, _):
        now[0] += 1
        return graph

    step = torch.compile(lambda x: x + 1, backend=backend)
    with mock.patch.object(torch._dynamo.convert_frame, "compile_lock", BusyLock()):
        step(X), step(X.int())
    assert now[0] > 200
    assert (grown("compile_seconds"), tripguard.explain()[-1].seconds) == pytest.approx((2, 1))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="regions came with 2.13")
@pytest.mark.parametrize("calls", ["0a 0b 0c 0c 0c 1a 1a 1b 0c", "0a 1b 1c 1d 1a 1a 0e 1e 1e 1d 0f 1a 0f"])
def test_a_region_may_hit_the_entries_outside_all_regions(grown, calls):
    def function(x, name):
        return x * ord(name) * torch.compiler.is_compiling()

    steps, eager_calls = [eager(function, isolate_recompiles=it) for it in (False, True)], 0
    with torch._dynamo.config.patch(recompile_limit=2):
        for region, name in calls.split():
            eager_calls += not steps[int(region)](X, name)[0]
            assert grown("eager_calls") == eager_calls
    assert eager_calls


def test_counting_adds_no_entry(past_limit):
    frame_hooks = torch._C._dynamo.eval_frame
    assert not frame_hooks._debug_get_precompile_entries(past_limit.__wrapped__.__code__)


def test_a_reset_lifts_the_limit(past_limit):
    torch.compiler.reset()
    assert past_limit(torch.zeros(7))[0] == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="regions came with 2.13")
def test_a_region_has_a_limit_of_its_own(grown):
    def function(x):
        return x + torch.compiler.is_compiling()

    first, second = (eager(function, isolate_recompiles=True, recompile_limit=1) for _ in range(2))
    assert [
        step(torch.zeros(size))[0] for step, size in [(first, 2), (first, 3), (second, 3), (first, 4)]
    ] == [1, 0, 1, 0]
    assert grown("eager_calls") == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="regions came with 2.13")
def test_eager_calls_in_a_region_need_no_miss_and_can_be_forbidden(grown, monkeypatch):
    from tripguard._collectors import misses

    step = eager(lambda x: x + 1, isolate_recompiles=True, recompile_limit=1)
    skipped = eager(looping, isolate_recompiles=True)
    step(X), step(X.int()), skipped(X)
    monkeypatch.setattr(misses, "begin", None)
    with torch.compiler.set_stance("fail_on_recompile"), tripguard.no_recompiles(eager=False):
        step(X), skipped(X)
    with (
        pytest.raises(tripguard.RecompileError, match="recompile limit"),
        tripguard.no_recompiles(eager=False),
    ):
        step(X.int())
    assert grown("eager_calls") == 3


@pytest.mark.skipif(torch.__version__ < "2.13", reason="regions came with 2.13")
@pytest.mark.parametrize("order", ["0s 0c 1c 0c", "1c 0s 1c 2c", "1s 1c 0c 2c 1c", "0c 0s 0c 1s 1c"])
def test_a_skipped_function_runs_in_each_region_as_on_stock(order):
    def function(x, loops):
        for _ in range(loops):
            torch._dynamo.graph_break()
        return x + torch.compiler.is_compiling()

    def play():
        """Each step is a region, and whether Dynamo can compile the call or has to skip it."""
        torch.compiler.reset()
        steps = [eager(function, isolate_recompiles=bool(it)) for it in range(3)]
        return [steps[int(region)](X, 2 * (how == "s"))[0] for region, how in order.split() * 2]

    ours = play()
    tripguard.disable()
    assert ours == play()


def test_counting_runs_no_bytecode_in_a_guard(grown):
    """PyTorch would swallow a KeyboardInterrupt that came there."""
    step, files = eager(looping), set()
    step(X), step(X)
    sys.setprofile(lambda frame, *_: files.add(os.path.basename(frame.f_code.co_filename)))
    try:
        step(X)
    finally:
        sys.setprofile(None)
    assert grown("eager_calls") == 3
    assert not files & {"eager_frames.py", "entries.py", "misses.py"}


def test_a_backward_graph_that_compiles_later_is_counted(grown):
    loss = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.ones(2, requires_grad=True))
    forward = grown("compile_seconds")
    loss.backward()
    assert grown("compile_seconds") > forward


def test_a_callback_gets_each_record_until_it_is_removed():
    records = []
    handle = tripguard.on_recompile(records.append)
    with torch._dynamo.config.patch(recompile_limit=2):
        step = eager(lambda x: x + 1)
        step(X), step(X.int())
        with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles():
            step(X.double())
        step(X.double())
    handle.remove(), handle.remove()
    assert records == list(tripguard.explain())
    assert [it.outcome for it in records] == ["compiled", "refused", "eager"]
    assert records[0].seconds > 0
    other = eager(lambda x: x - 1)
    other(X), other(X.int())
    assert len(records) == 3


def test_the_manuals_callback_logs_a_recompile(caplog):
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    exec(re.search(r"```python\n(import logging.*?)```", manual, re.DOTALL)[1], scope := {})
    with scope["handle"]:
        step = eager(lambda x: x + 1)
        step(X), step(X.int())
    (message,) = (it.getMessage() for it in caplog.records if it.name == "compile")
    assert re.fullmatch(r"<lambda>: compiled after .* s, for x.dtype: torch.float32 -> torch.int32", message)


def test_a_callback_hears_of_a_recompile_that_fails():
    records = []
    step = torch.compile(
        lambda x: x + 1, backend=lambda graph, inputs: graph if inputs[0].is_floating_point() else 1 / 0
    )
    step(X)
    with tripguard.on_recompile(records.append), pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        step(X.int())
    assert [it.outcome for it in records] == ["failed"]


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_callback_that_raises_harms_nothing(grown, action):
    records, step = [], eager(lambda x: x + 1)
    with (
        tripguard.on_recompile(lambda _: 1 / 0),
        tripguard.on_recompile(records.append),
        warnings.catch_warnings(record=True) as given,
    ):
        warnings.simplefilter(action, tripguard.TripguardWarning)
        for x in (X, X.int(), X.double()) * 2:
            assert step(x).equal(x + 1)
    assert (len(records), grown("entries")) == (2, 3)
    assert sum("ZeroDivisionError" in str(it.message) for it in given) == (action == "always")


def test_a_callback_may_call_compiled_code_and_reset():
    results, step = [], eager(lambda x: x + 1)
    step(X)
    with tripguard.on_recompile(lambda _: (results.append(step(X.double())), torch.compiler.reset())):
        assert step(X.int()).equal(X.int() + 1)
    assert len(results) == 1


def test_bad_arguments_are_refused():
    async def awaited(record):
        pass

    for callback in (None, awaited):
        with pytest.raises(TypeError, match="the callback must be"):
            tripguard.on_recompile(callback)
    with pytest.raises(TypeError, match="True or False"), tripguard.no_recompiles(eager="no"):
        pass


def test_eager_calls_past_the_limit_can_be_forbidden(past_limit, grown):
    with tripguard.no_recompiles():
        past_limit(torch.zeros(5))
    with tripguard.no_recompiles(eager=False):
        past_limit(torch.zeros(3))
        with pytest.raises(tripguard.RecompileError, match=r"(?s)\(3\) -> \(5\).*recompile limit"):
            past_limit(torch.zeros(5))
        past_limit(torch.zeros(2))
    assert (past_limit(torch.zeros(5))[0], grown("eager_calls")) == (0, 2)


def test_eager_calls_past_the_budget_for_variants_can_be_forbidden():
    layer = torch.nn.Linear(2, 2)
    step = eager(lambda x: layer(x))
    with torch._dynamo.config.patch(recompile_limit=1), warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            step(X)
            layer.register_forward_hook(lambda *_: None)
        with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles(eager=False):
            step(X)


def halve(x):
    return x / 2


def branching(x):
    if x.sum() > 0:
        return x + 1
    return x - 1


def dispatching(x, steps):
    for step in steps:
        torch._dynamo.graph_break()
        x = step(x)
    return x


@pytest.mark.parametrize(
    ("function", "usual", "new"),
    [(branching, (X,), (-X,)), (dispatching, (X, [abs]), (X, [halve]))],
)
def test_a_new_frame_in_a_warm_function_can_be_forbidden(grown, function, usual, new):
    step = eager(function)
    with tripguard.no_recompiles(eager=False):
        step(*usual), step(*usual)  # the first call, with all its frames, is allowed
        entries = grown("entries")
        with pytest.raises(tripguard.RecompileError, match="not reached while warming up"):
            step(*new)
        assert grown("entries") == entries
        eager(lambda x: halve(x))(X)
    with tripguard.no_recompiles():
        assert step(*new).equal(function(*new))
