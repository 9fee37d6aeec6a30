"""Programs that stock gets right, and that the call path must not get wrong."""

import functools
import inspect
import random
import signal
import threading
import types
import typing
import weakref

import pytest
import torch
from dynamo_helpers import Since
from torch._C._dynamo import eval_frame as frame_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tripguard
from integration.harness import python
from tripguard._dynamo.runtime import feeding

pytestmark = pytest.mark.filterwarnings("error:Tripguard failed")

X = torch.ones(2)


def as_on_stock(program):
    """Make a test of a program that takes `enable`, and returns plain data."""

    def test(stock):
        expected = program(lambda: None)
        torch._dynamo.reset()
        since = Since()
        assert program(tripguard.enable) == expected
        assert since.checks > 0

    test.__name__ = program.__name__
    return test


def numbering(log):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        number = len(graphs)
        return lambda *inputs: (log.append(number), graph(*inputs))[1]

    return backend


class Logging(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **(kwargs or {}))


class Unobtrusive(Logging):
    ignore_compile_internals = classmethod(lambda cls: True)


def with_other_globals():
    scope = {"W": X * 2, "__name__": __name__}
    exec("def f(x): return x * W", scope)
    first = torch.compile(scope["f"], backend="eager")
    for _ in range(4):
        first(X)
    return torch.compile(types.FunctionType(scope["f"].__code__, scope | {"W": X * 5}), backend="eager")


@as_on_stock
def test_a_global_input_comes_from_the_running_frame(enable):
    enable()
    return with_other_globals()(X).tolist()


def test_verify_compares_the_inputs_of_the_graph(enabled, monkeypatch):
    places = feeding.Order.places
    monkeypatch.setattr(feeding.Order, "places", lambda order, draft: places(order, draft)[::-1])
    step = torch.compile(lambda x, y: x - y, backend="eager")
    with pytest.raises(tripguard.VerificationError, match="than PyTorch would have fetched"):
        for _ in range(3):
            step(X, X * 2)


@as_on_stock
def test_a_mode_sees_a_float_become_a_tensor(enable):
    enable()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    step = torch.compile(lambda x: model(x) * model.gain, backend="aot_eager")
    for model.gain in (2.0, 2.5):
        step(X)
    with Unobtrusive() as mode:
        for _ in range(4):
            step(X)
    # Before 2.13, stock's guard on the float makes a tensor of it too, and reads that back.
    return " ".join(mode.seen).replace("aten.lift_fresh.default aten._local_scalar_dense.default ", "")


@as_on_stock
def test_a_graph_can_free_what_it_takes_from_a_list(enable):
    enable()
    held, alive = [], []

    def backend(graph, _inputs):
        def run(*inputs):
            held.clear()
            alive.append(reference() is not None)
            return graph(*inputs)

        return run

    holder = types.SimpleNamespace(tensors=held, **dict.fromkeys("abcdefgh", 1))

    def function(x, it):
        return x * it.tensors[0].size(0) * (it.a + it.b + it.c + it.d + it.e + it.f + it.g + it.h)

    step = torch.compile(function, backend=backend)
    for _ in range(30):
        held.append(torch.ones(3))
        reference = weakref.ref(held[0])
        step(X, holder)
    return alive[1:]


@as_on_stock
def test_the_order_of_entries_was_fixed_before_enable(enable):
    frame_hooks._set_lru_cache(False)
    try:
        enable()
        step = torch.compile(lambda x: x.sin(), backend=numbering(log := []))
        for size in (4, 4, 8, 8, 4, 4, 8, 4):
            step(torch.ones(size))
        return log
    finally:
        frame_hooks._set_lru_cache(True)


@as_on_stock
def test_the_order_of_entries_is_fixed_through_an_early_import(enable):
    set_lru_cache = frame_hooks._set_lru_cache
    enable()
    set_lru_cache(False)
    try:
        step = torch.compile(lambda x: x.sin(), backend=numbering(log := []))
        for size in (4, 4, 8, 8, 4, 4, 8, 4):
            step(torch.ones(size))
        return log
    finally:
        set_lru_cache(True)


@as_on_stock
def test_another_thread_entered_a_mode_before_enable(enable):
    def work():
        with Logging():
            entered.set()
            warm.wait()
            step(X)

    entered, warm, thread = threading.Event(), threading.Event(), threading.Thread(target=work)
    thread.start()
    entered.wait()
    enable()
    step = torch.compile(lambda x: x.sin(), backend=numbering(log := []))
    for _ in range(3):
        step(X)
    warm.set()
    thread.join()
    return log


@pytest.mark.skipif(not hasattr(frame_hooks, "set_bytecode_debugger_callback"), reason="it came with 2.12")
@as_on_stock
def test_a_debugger_is_attached_after_warm_up(enable):
    enable()
    step, calls = torch.compile(lambda x: x + 1, backend="eager"), []
    for _ in range(4):
        step(X)
    frame_hooks.set_bytecode_debugger_callback(lambda code: calls.append(code.co_name))
    try:
        step(X)
    finally:
        frame_hooks.set_bytecode_debugger_callback(None)
    return calls


@as_on_stock
def test_a_frame_shows_its_arguments(enable):
    enable()
    seen = []

    @torch.compiler.disable
    def look():
        frames = (it.frame for it in inspect.stack(0) if it.function == "function")
        arguments = inspect.getargvalues(next(frames))
        seen.append((arguments.args, arguments.varargs, arguments.keywords))

    def function(x, scale=2, *rest, shift=1, **options):
        x = x * scale + shift + len(rest) + len(options)
        look()
        return x

    step = torch.compile(function, backend="eager")
    return [step(X, extra=1).tolist() for _ in range(4)], seen


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock fails on a NaN key")
@as_on_stock
def test_a_nan_key_and_an_odd_metaclass_compile(enable):
    class Odd(type):
        __mro__ = property(lambda cls: ("a", "b"))
        __dict__ = property(lambda cls: {"gain": 3})

    class Settings(metaclass=Odd):
        pass

    enable()
    table = {float("nan"): 1, "a": 2}
    first = torch.compile(lambda x: x * len([*table]), backend="eager")
    second = torch.compile(lambda x: x * Settings.__dict__["gain"] + len(Settings.__mro__), backend="eager")
    return [step(X).tolist() for step in (first, second) * 3]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="stock fails on a NaN key")
def test_a_dict_with_a_nan_key_is_guarded(enabled):
    table = {float("nan"): 1, float("inf"): 2}
    step = torch.compile(lambda x: x * len([*table]), backend="eager")
    assert step(X)[0] == 2
    table["a"] = 3
    assert step(X)[0] == 3


@pytest.mark.parametrize(
    "operator",
    [
        functools.partial(checkpoint, use_reentrant=False),
        lambda body, x: torch.cond(x.sum() < 0, body, torch.sin, (x,)),
        lambda body, x: torch.while_loop(lambda it: it.sum() < 5, lambda it: (it + body(it),), (x.detach(),))[
            0
        ],
    ],
)
def test_a_draw_is_not_moved_out_of_a_higher_order_operator(stock, operator):
    def outcome():
        torch._dynamo.reset()
        generator = random.Random(0)
        step = torch.compile(lambda x: operator(lambda it: it * generator.random(), x), backend="aot_eager")
        try:
            return [step(torch.ones(2, requires_grad=True)).tolist() for _ in range(3)], generator.random()
        except torch._dynamo.exc.TorchDynamoException as error:
            return type(error)

    expected = outcome()
    tripguard.enable()
    assert outcome() == expected


@pytest.mark.parametrize("fullgraph", [False, True])
def test_what_a_signal_handler_raises_in_a_guard_reaches_the_caller(stock, fullgraph):
    armed = []

    class Ringing(type):
        def __instancecheck__(cls, instance):
            if armed:
                signal.raise_signal(armed.pop())
            return False

    def expire(*_):
        raise TimeoutError

    tripguard.enable()
    kind, subject = Ringing("Kind", (), {}), types.SimpleNamespace()
    step = torch.compile(lambda x: x + isinstance(subject, kind), backend="eager", fullgraph=fullgraph)
    for _ in range(3):
        step(X)
    since, before = Since(), signal.signal(signal.SIGUSR1, expire)
    try:
        armed.append(signal.SIGUSR1)
        with pytest.raises(TimeoutError):
            step(X)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert torch.equal(step(X), X) and since.entries == 0


@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_after_a_dense_one(enabled):
    step = torch.compile(lambda x: x * 2, backend="eager")
    for _ in range(3):
        step(torch.ones(2, 3))
    nested = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)])
    assert [it.tolist() for it in step(nested).unbind()] == [[2] * 3, [2] * 2]
    assert torch._C._is_torch_function_enabled()
    assert step(torch.ones(2, 3)).sum() == 12


def test_a_compiled_call_at_shutdown():
    script = """if True:
        import os, torch, tripguard
        os.dup2(1, 2)
        tripguard.enable()

        class Closing:
            def __init__(self):
                self.x, self.step = torch.ones(2), torch.compile(lambda x: x + 1, backend="eager")
                self.write = os.write
                for _ in range(3):
                    self.step(self.x)

            def __del__(self):
                self.write(1, f"{self.step(self.x).tolist()}".encode())

        closing = Closing()
    """
    assert python("-c", script) in ("[2.0, 2.0]", "")  # PyTorch's cache may keep the globals to the end


def test_a_protocol_check_runs_no_python_and_sees_its_changes(stock):
    @typing.runtime_checkable
    class Closable(typing.Protocol):
        def close(self): ...

    class File:
        def close(self): ...

    tripguard.enable()
    items = [torch.nn.Identity(), torch.nn.Identity(), types.SimpleNamespace(close=print), File()]
    function = lambda x: x + sum(2**i * isinstance(it, Closable) for i, it in enumerate(items))  # noqa: E731
    step = torch.compile(function, backend=numbering(log := []))
    for change, graph in (
        (lambda: None, 1),
        (lambda: setattr(items[0], "other", 1), 1),
        (lambda: typing.Sized.register(type("Unrelated", (), {})), 1),
        (lambda: setattr(items[2], "close", len), 1),
        (lambda: setattr(items[1], "close", print), 2),
        (lambda: setattr(items[2], "close", None), 3),
        (lambda: items.__setitem__(0, type("Layer", (), {})()), 4),
        (lambda: Closable.register(type(items[0])), 5),
    ):
        change()
        for _ in range(3):
            assert torch.equal(step(X), function(X))
        assert log[-1] == graph
