"""Each kind of advice is given where it applies, and its remedy takes the cost away."""

import functools
import logging
import os
import sys
import sysconfig
import time
import types
import warnings
from unittest import mock

import pytest

import tripguard
from tripguard._reports import remedies

torch = pytest.importorskip("torch")
nn = torch.nn

X = torch.ones(2, 2)
CASES = {}
eager = functools.partial(torch.compile, backend="eager")


@pytest.fixture(autouse=True)
def every_recompile_counts(monkeypatch):
    """These programs are so small that a recompile which shares its graph would be too quick to mention."""
    monkeypatch.setattr(remedies, "LEAST_EASED_SECONDS", 0.0)


def case(kind, remedy):
    """The program's line that ends in `# here` is the one to name. `mended` applies the remedy."""
    return lambda program: CASES.setdefault(program.__name__, (program, kind, remedy))


@case("recompiles", "mark_dynamic")
def sizes(mended):
    step = eager(lambda x: x + 1)
    for size in (2, 3, 4):
        x = torch.ones(size)
        if mended:
            torch._dynamo.mark_dynamic(x, 0)
        step(x)  # here


@case("recompiles", "dynamic=True")
def all_sizes(mended):
    step = eager(lambda x: x + 1, dynamic=mended or None)
    for size in (2, 3, 4):
        step(torch.ones(size))  # here


@case("recompiles", "pad")
def branch_on_a_size(mended):
    step = eager(lambda x: x + 1 if len(x) > 4 else x, dynamic=True)  # here
    for size in (3, 6):
        step(torch.ones(8 if mended else size))


@case("recompiles", "use_duck_shape = False")
def sizes_that_were_equal(mended):
    with torch.fx.experimental._config.patch(use_duck_shape=not mended):
        step = eager(lambda x: x + 1, dynamic=True)
        for columns in (4, 5):
            step(torch.ones(4, columns))  # here


@case("recompiles", "keyword arguments")
def another_keyword(mended):
    step = eager(lambda x, **options: x + sum(len(it) for it, _ in options.items()))  # here
    step(X, keep=1, **({"mask": None} if mended else {}))
    step(X, keep=1, mask=None)


@case("recompiles", "pad it to 2")
def size_of_one(mended):
    step = eager(lambda x: x + 1, dynamic=True)
    for size in (31, 1):
        step(torch.ones(max(size, 2) if mended else size))  # here


@case("recompiles", "assume_static_by_default = False")
def sizes_under_a_library(mended):
    with torch._dynamo.config.patch(assume_static_by_default=not mended):
        step = eager(lambda x: x + 1)
        for size in (2, 3, 4):
            step(torch.ones(size))  # here


@case("recompiles", "a Python number with it")
def size_with_a_copy(mended):
    step = eager(lambda x, batch: x.reshape(batch, 1), dynamic=mended or None)
    for size in (2, 3, 4):
        step(torch.ones(size), size)  # here


@case("recompiles", "use tensor operators")
def loop_over_a_size(mended):
    def function(x):
        x = x + 1
        return x.sum() if mended else sum(x[index] for index in range(len(x)))  # here

    step = eager(function, dynamic=mended or None)
    for size in (2, 3, 4, 5):
        step(torch.ones(size))


@case("recompiles", "force_parameter_static_shapes = False")
def sizes_of_parameters(mended):
    step = eager(lambda weight: weight + 1, dynamic=True)  # here
    with torch._dynamo.config.patch(force_parameter_static_shapes=not mended):
        for size in (2, 3):
            step(nn.Parameter(torch.ones(size)))


@case("recompiles", ".clone()")
def views(mended):
    step = eager(lambda x: x + 1, dynamic=True)
    for x in (torch.ones(5, 4)[:3], torch.ones(3, 4), torch.ones(6, 4)[3:]):
        step(x.clone() if mended else x)  # here


@case("recompiles", "the same ones")
def keys_that_come_and_go(mended):
    step = eager(lambda x, batch: x * 2 if "mask" in batch else x + 1)  # here
    for batch in ({"mask": 1}, {"mask": 1} if mended else {}):
        step(X, batch)


@case("recompiles", "in one order")
def order_of_keywords(mended):
    step = eager(lambda **given: torch.cat(list(given.values())))
    for names in ("ab", "ab" if mended else "ba"):
        step(**{name: X.clone() for name in names})  # here


@case("recompiles", "reshape")
def ranks(mended):
    step = eager(lambda x: x + 1)
    for x in (X, X.flatten()):
        step(x.reshape(2, 2) if mended else x)  # here


@case("recompiles", "contiguous")
def strides(mended):
    step = eager(lambda x: x + 1)
    for x in (X, X.t()):
        step(x.contiguous() if mended else x)  # here


@case("recompiles", "one dtype")
def dtypes(mended):
    step = eager(lambda x: x + 1)
    for x in (X, X.double()):
        step(x.float() if mended else x)  # here


@case("recompiles", "same way")
def aliases(mended):
    step = eager(lambda x, y: x + y)
    for y in (X.clone(), X):
        step(X, y.clone() if mended else y)  # here


@case("recompiles", "torch.compile once")
def backends(mended):
    def function(x):
        return x + 1

    once = eager(function)
    for _ in range(2):
        (once if mended else torch.compile(function, backend=lambda graph, _: graph))(X)  # here


class Counting(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        self.steps += 1  # here
        return x * self.steps


@case("recompiles", "register_buffer")
def counter(mended):
    step = eager(Counting(torch.zeros(()) if mended else 0))
    for _ in range(3):
        step(X)


@case("limit", "recompile_limit")
def counter_past_the_limit(mended):
    with torch._dynamo.config.patch(recompile_limit=2):
        step = eager(Counting(torch.zeros(()) if mended else 0))
        for _ in range(6):
            step(X)


@case("recompiles", "in a tensor")
def numbers(mended):
    step = eager(lambda x, n: x * n, dynamic=False)  # here
    for n in range(3):
        step(X, torch.tensor(n) if mended else n)


@case("recompiles", "define it once")
def functions(mended):
    step, kept = eager(lambda x, f: f(x)), [eval(f"lambda x: x + {n}") for n in range(3)]  # here
    for function in kept:
        step(X, kept[0] if mended else function)


@case("recompiles", "before compiling")
def hooks(mended):
    layer = nn.Linear(2, 2)
    step = eager(lambda x: layer(x))  # here
    for is_time in (mended, not mended):
        if is_time:
            layer.register_forward_hook(lambda *given: given[2] * 2)
        step(X)


@case("recompiles", "length fixed")
def lengths(mended):
    step = eager(lambda xs: sum(xs))  # here
    for length in (1, 2, 3):
        step([X.clone() for _ in range(3 if mended else length)])


@case("recompiles", "environment variable once")
def environment(mended):
    step = eager(lambda x: x * (1 if mended else len(os.environ["TRIPGUARD_TEST"])))  # here
    for value in ("a", "bb"):
        with mock.patch.dict(os.environ, TRIPGUARD_TEST=value):
            step(X)


@case("recompiles", "outside the compiled code")
def other_values(mended):
    step = eager(lambda x, name: x * len(name))  # here
    for name in ("a", "bb"):
        step(X, "a" if mended else name)


def twice(function, *arguments):
    step = eager(function)
    step(X, *arguments), step(X, *arguments)


@case("graph_break", "reorderable_logging_functions")
def printing(mended):
    def function(x):
        print("step")  # here
        return x + 1

    with torch._dynamo.config.patch(reorderable_logging_functions={print} if mended else set()):
        twice(function)


@case("graph_break", "is_compiling")
def printing_with_keywords(mended):
    def function(x):
        if not (mended and torch.compiler.is_compiling()):
            print("step", flush=True)  # here
        return x + 1

    twice(function)


LOG = logging.getLogger(__name__)


@case("graph_break", "is_compiling")
def logger(mended):
    def function(x):
        if not (mended and torch.compiler.is_compiling()):
            LOG.warning("step")  # here
        return x + 1

    twice(function)


def in_try_block(function):
    @functools.wraps(function)
    def wrapper(*args):
        try:
            return function(*args)
        finally:
            args = None

    return wrapper


@case("graph_break", "Remove that call")
def break_below_a_decorator_that_is_skipped(mended):
    @in_try_block
    def function(x):
        if not mended:
            torch._dynamo.graph_break()  # here
        return x + 1

    twice(function)


@case("graph_break", "capture_scalar_outputs")
def scalars(mended):
    def function(x):
        return x * x.sum().item()  # here

    with torch._dynamo.config.patch(capture_scalar_outputs=mended):
        twice(function)


@case("graph_break", "capture_scalar_outputs")
def scalars_that_vary(mended):
    def function(x):
        value = x.sum().item()  # here
        return x + value

    step = eager(function)
    with torch._dynamo.config.patch(capture_scalar_outputs=mended):
        for number in range(3):
            step(X * number)


@case("limit", "lambda x: model(x)")
def limit_of_a_shared_wrapper(mended):
    first, model = nn.Tanh(), nn.Sigmoid()
    with torch._dynamo.config.patch(recompile_limit=1):
        eager(first)(X)
        eager((lambda x: model(x)) if mended else model)(X)  # here


@case("graph_break", "capture_dynamic_output_shape_ops")
def sizes_from_data(mended):
    def function(x):
        return x.nonzero() + 1  # here

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=mended):
        twice(function)


@case("graph_break", "torch.where")
def branch_on_data(mended):
    def function(x):
        if x.sum() > 0:  # here
            return x + 1
        return x - 1

    twice((lambda x: torch.where(x.sum() > 0, x + 1, x - 1)) if mended else function)


@case("graph_break", "outside the compiled code")
def disabled(mended):
    helper = torch.compiler.disable(lambda x: x * 2)
    twice((lambda x: x + 1) if mended else (lambda x: helper(x + 1)))  # here


@case("graph_break", "move it out")
def untraceable(mended):
    twice(lambda x, pid: x + (pid or os.getpid()), mended and os.getpid())  # here


@case("skipped", "Remove that call")
def break_in_a_loop(mended):
    def function(x):
        for _ in range(2):
            x = x + 1
            if not mended:
                torch._dynamo.graph_break()  # here
        return x

    twice(function)


@case("skipped", "Mend that error")
def suppressed_error(mended):
    def backend(graph, inputs):
        return graph if mended else 1 / 0

    with torch._dynamo.config.patch(suppress_errors=True):
        torch.compile(lambda x: x + 1, backend=backend)(X)  # here


@case("skipped", "compile its caller")
def no_tensor_work(mended):
    measure = lambda text: len(text)  # noqa: E731  # here
    eager(lambda x: x * measure("abc"))(X) if mended else eager(measure)("abc")


def costs(report):
    return sum(it["recompiles"] + it["eager_calls"] + len(it["graph_breaks"]) for it in report["functions"])


@pytest.mark.parametrize("name", CASES)
def test_a_remedy_takes_the_cost_away(profiler, name):
    program, kind, remedy = CASES[name]
    program(False)
    (advice,) = profiler.report()["advice"]
    assert (advice["kind"], advice["at"]["file"]) == (kind, __file__)
    assert advice["at"]["text"].endswith("# here")
    assert remedy in advice["remedy"]
    assert advice["seconds"] > 0 and advice["calls"] > 0

    torch.compiler.reset()
    profiler.forked()
    program(True)
    report = profiler.report()
    assert report["functions"]
    assert (report["advice"], costs(report)) == ([], 0)


@pytest.mark.parametrize("call", ["print('', flush=True)", "print(LOG)", "warnings.warn('', UserWarning)"])
def test_reordering_is_not_offered_where_dynamo_refuses_it(profiler, call):
    with warnings.catch_warnings(action="ignore"):
        twice(eval(f"lambda x: ({call}, x + 1)"))
    (advice,) = profiler.report()["advice"]
    assert "is_compiling" in advice["remedy"] and "reorderable" not in advice["remedy"]


def test_a_result_that_varies_is_told_with_its_graph_break(profiler):
    CASES["scalars_that_vary"][0](False)
    report = profiler.report()
    assert "Its result varies, which made 1 recompile" in report["advice"][0]["problem"]
    changes = (
        it for function in report["functions"] for row in function["compiles"] for it in row["changes"]
    )
    assert [it["source"].rpartition(" ")[0] for it in changes] == ["<value 0 of line"]


def test_a_shared_limit_is_traced_to_the_function_that_used_it_up(profiler):
    with torch._dynamo.config.patch(recompile_limit=2):
        for layer, x in [(tanh := nn.Tanh(), X), (tanh, X.int()), (tanh, X.double())] + [(nn.ReLU(), X)] * 20:
            eager(layer)(x)
    (advice,) = (it for it in profiler.report()["advice"] if it["function"] == "ReLU.forward")
    assert "external_utils.py" in advice["problem"] and "Tanh.forward has 2 of the 2" in advice["problem"]
    assert "recompiles of Tanh.forward" in advice["remedy"]


def test_training_and_evaluating_is_nothing_to_change(profiler):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    step = eager(lambda x: model(x))
    step(X)
    model.eval()
    with torch.no_grad():
        step(torch.ones(3, 2))
    assert (profiler.report()["advice"], costs(profiler.report())) == ([], 1)


FRAMEWORK = """
import torch

class Metric(torch.nn.Module):
    updates = 0

    def forward(self, x):
        self.updates += 1
        return x.mean()

def log(name, value):
    value = value.detach() * len(name)
    torch._dynamo.graph_break()

def fit(step, sizes):
    for size in sizes:
        step(torch.ones(size))
"""


@pytest.fixture
def framework(monkeypatch):
    """A module that reports take for an installed package. It has a metric and a loop, as Lightning does."""
    module = types.ModuleType("framework")
    monkeypatch.setitem(sys.modules, "framework", module)
    exec(compile(FRAMEWORK, f"{sysconfig.get_path('purelib')}/framework.py", "exec"), vars(module))
    return module


def advised_seconds_fit(report):
    spent = sum(it["compile_seconds"] + it["guard_seconds"] for it in report["functions"])
    return sum(it["seconds"] for it in report["advice"]) <= spent


@pytest.mark.parametrize("mended", [False, True])
def test_a_metric_under_a_framework_is_traced_to_the_line_that_calls_it(profiler, framework, mended):
    metric = framework.Metric()
    metric.updates = 0
    measure = torch.compiler.disable(lambda x: metric(x)) if mended else metric

    def step(x):
        measure(x + 1)
        framework.log("loss", x)
        framework.log("accuracy", x)

    framework.fit(eager(step), [2] * 6)
    report = profiler.report()
    by_line = {it["at"]["text"]: it for it in report["advice"]}
    assert by_line.keys() <= {"measure(x + 1)", 'framework.log("loss", x)', 'framework.log("accuracy", x)'}
    assert advised_seconds_fit(report)
    (logging,) = (it for text, it in by_line.items() if "framework.log" in text)
    assert logging["kind"] == "graph_break" and "1 recompile of log" in logging["problem"]
    assert "also reached from" in logging["problem"] and "move this line's call" in logging["remedy"]
    (function,) = (it for it in report["functions"] if it["name"].endswith("step"))
    assert function["recompiles"] == (0 if mended else 5)
    if not mended:
        assert "torch.compiler.disable" in by_line["measure(x + 1)"]["remedy"]
        assert "reached from" in str(tripguard.explain())


def test_a_recompile_that_ends_at_a_graph_break_counts_once(profiler):
    def step(x, name):
        x = x * len(name)
        torch._dynamo.graph_break()

    compiled = eager(step)
    for name in ("a", "bb", "ccc", "dddd"):
        compiled(X, name)
    report = profiler.report()
    (function,) = (it for it in report["functions"] if it["graph_breaks"])
    seconds = {it["kind"]: it["seconds"] for it in report["advice"]}
    first, *later = (it["seconds"] for it in function["compiles"])
    assert seconds["recompiles"] == pytest.approx(sum(later))
    assert seconds.get("graph_break", 0) <= first + function["guard_seconds"]


def test_an_eager_call_within_another_counts_once(profiler):
    def inner(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            time.sleep(0.01)
        return x + 1

    def outer(x):
        for _ in range(2):
            print(end="")
            x = inner(x + 1)
        return x

    twice(outer)
    rows = {it["name"]: it for it in profiler.report()["functions"]}
    assert rows["inner"]["own_eager_seconds"] == rows["inner"]["eager_seconds"] > 0
    own = rows["outer"]["eager_seconds"] - rows["inner"]["eager_seconds"]
    assert rows["outer"]["own_eager_seconds"] == pytest.approx(own)


def test_a_slow_first_eager_call_does_not_stand_for_the_others(profiler):
    def step(x, pause):
        for _ in range(1):
            torch._dynamo.graph_break()
        time.sleep(pause) if pause else None
        return x + 1

    compiled = eager(step)
    for number in range(1000):
        compiled(X, 0.2 if number == 1 else 0)
    (row,) = (it for it in profiler.report()["functions"] if it["name"] == "step")
    laps, timed, _ = max(it.timed() for it in profiler._accounts.values())
    assert row["eager_calls"] == 1000
    assert 0.2 <= row["eager_seconds"] <= timed + (timed - 0.2) * 1000 / (laps - 8)


def test_guards_within_an_eager_call_count_once(profiler):
    def inner(x):
        return x + 1

    def outer(x):
        for _ in range(3):
            print(end="")
            x = inner(x)
        return x

    elsewhere = eager(lambda x: x * 2)
    for _ in range(3):
        elsewhere(X)
    twice(outer)
    rows = {it["name"]: it for it in profiler.report()["functions"]}
    inside = rows["outer"]["eager_seconds"] - rows["outer"]["own_eager_seconds"]
    assert inside == pytest.approx(rows["inner"]["guard_seconds"]) and inside > 0


def test_a_new_keyword_is_named_and_not_the_length(profiler):
    CASES["another_keyword"][0](False)
    assert "options['mask']: absent -> present" in profiler.report()["advice"][0]["problem"]


def test_the_dearest_few_come_first(profiler):
    for name in ("sizes", "dtypes", "printing", "counter", "lengths", "ranks", "strides"):
        CASES[name][0](False)
    functions = profiler.report()["functions"]
    (counting,) = (it for it in functions if it["name"] == "Counting.forward")
    counting["compiles"][-1]["backward_seconds"] = 1000.0
    advice = remedies.advise(functions, 2000.0)
    assert (len(advice), advice[0]["function"]) == (remedies.MOST, "Counting.forward")
    assert [it["seconds"] for it in advice] == sorted((it["seconds"] for it in advice), reverse=True)


@pytest.mark.parametrize("mended", [False, True])
def test_slow_guards_are_traced_to_what_is_replaced(profiler, mended):
    layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
    step = eager(lambda x: layer(x))  # here
    for number in range(100):
        if number % 10 == 9 and mended:
            layer.weight.copy_(X)
        elif number % 10 == 9:
            layer.weight = nn.Parameter(X.clone(), requires_grad=False)
        step(X)
    (function,) = profiler.report()["functions"]
    assert bool(function["invalidations"]) != mended
    # As on a model that is large enough for its guards to matter.
    assert remedies.advise([function | {"guard_seconds": 5.0}], 3600.0) == []
    (advice,) = remedies.advise([function | {"guard_seconds": 5.0}], 60.0)
    assert ("copy_" in advice["remedy"], "layer.weight changed" in advice["problem"]) == (not mended,) * 2
