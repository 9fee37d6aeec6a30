"""User code that runs in the middle of a check, and other threads."""

import concurrent.futures
import contextlib
import gc
import sys
import threading

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch import nn

import tripguard
from tripguard import _core


class Trap:
    """Does its deed the next time that it is sprung from inside a check."""

    deed = None

    def spring(self):
        if self.deed is not None and _core.is_checking():
            deed, self.deed = self.deed, None
            deed()


TRAP = Trap()


class Key:
    def __hash__(self):
        TRAP.spring()
        return 1

    def __eq__(self, other):
        TRAP.spring()
        return self is other


class Dying:
    def __del__(self):
        TRAP.spring()


class Sprung:
    @property
    def value(self):
        TRAP.spring()


def trap_guards(kind):
    """Guards, as stock's builder adds them, that run user code of this kind."""
    key, sprung = Key(), Sprung()

    def add(root):
        def child(manager, accessor, *arguments):
            return getattr(manager, accessor)(*arguments, "trap", None, GuardManagerType.GUARD_MANAGER)

        if kind == "property":
            child(child(root, "lambda_manager", lambda _: sprung), "getattr_manager", "value")
        elif kind == "__del__":
            child(root, "lambda_manager", lambda _: Dying())
        elif kind == "__hash__":
            child(root, "lambda_manager", lambda _: {}).add_dict_contains_guard(False, key, ["trap"], None)
        else:
            table = {Key(): 1}
            child(root, "lambda_manager", lambda _: table).add_dict_contains_guard(False, key, ["trap"], None)

    return add


GuardManagerType = torch._dynamo.guards.GuardManagerType
KINDS = ["property", "__del__", "__hash__", "__eq__"]


@pytest.fixture(params=["direct", "through stock's lookup"])
def route(request):
    return lambda: torch.compiler.set_stance(
        "default", force_backend=None if request.param == "direct" else "eager"
    )


@pytest.fixture(params=KINDS)
def trapped(request, stock, monkeypatch, route):
    builder = torch._dynamo.guards.GuardBuilder
    original, add = builder.GLOBAL_STATE, trap_guards(request.param)
    monkeypatch.setattr(
        builder, "GLOBAL_STATE", lambda self, it: (add(self.guard_manager.root), original(self, it))
    )
    tripguard.enable()
    model, since = Net(), Since()
    compiled = torch.compile(model, backend="eager")
    with route():
        warm(compiled, sample())
        assert since.fallback_entries == 0
        yield model, compiled
    assert TRAP.deed is None, "the trap was never sprung"


def test_mutating_the_model(trapped):
    model, compiled = trapped

    def replace_everything():
        model.first, model.second, model.gain = nn.Linear(4, 4), nn.Linear(4, 4), 3
        gc.collect()

    before = model(sample())
    TRAP.deed = replace_everything
    result = compiled(sample())
    assert torch.equal(result, before) or torch.equal(result, model(sample()))
    torch.testing.assert_close(compiled(sample()), model(sample()))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_raising(trapped):
    model, compiled = trapped
    TRAP.deed = lambda: 1 / 0
    torch.testing.assert_close(compiled(sample()), model(sample()))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_keyboard_interrupt_reaches_the_caller(trapped, request):
    model, compiled = trapped

    def interrupt():
        raise KeyboardInterrupt

    since, TRAP.deed = Since(), interrupt
    swallowed_by_python = "__del__" in request.node.name
    with contextlib.nullcontext() if swallowed_by_python else pytest.raises(KeyboardInterrupt):
        compiled(sample())
    torch.testing.assert_close(compiled(sample()), model(sample()))
    assert since.entries == 0


def test_calling_the_compiled_function(trapped):
    model, compiled = trapped
    inner = []
    TRAP.deed = lambda: inner.append(compiled(sample(3)))
    torch.testing.assert_close(compiled(sample()), model(sample()))
    torch.testing.assert_close(inner, [model(sample(3))])


def test_resetting_the_compiler(trapped):
    model, compiled = trapped
    since, TRAP.deed = Since(), torch.compiler.reset
    torch.testing.assert_close(compiled(sample()), model(sample()))
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Net.forward)
    torch.testing.assert_close(compiled(sample()), model(sample()))
    assert since.entries == 1


def test_disabling_tripguard(trapped):
    model, compiled = trapped
    TRAP.deed = tripguard.disable
    torch.testing.assert_close(warm(compiled, sample()), model(sample()))


def test_eight_threads_call_while_a_ninth_mutates(stock, backend):
    class Shifted(Net):
        def forward(self, x):
            return x * self.gain + self.first.bias

    tripguard.enable()
    model, x, done = Shifted(), torch.ones(4), threading.Event()
    model.first.bias = nn.Parameter(torch.zeros(4))
    compiled = torch.compile(model, backend=backend, dynamic=False)
    modes = [torch.enable_grad, torch.no_grad, torch.inference_mode]
    for mode in modes:
        for model.gain in (2, 3):
            with mode():
                warm(compiled, x)
    generation = [0]

    def mutate():
        while not done.is_set():
            # The bias only grows, so a result with an older one than the call began with is stale.
            model.first.bias = nn.Parameter(torch.full((4,), 10.0 * (generation[0] + 1)))
            generation[0] += 1
            model.gain = 2 + generation[0] // 7 % 2

    def call(mode):
        with mode():
            for _ in range(300):
                oldest = generation[0]
                result = compiled(x)
                bias, gain = divmod(int(result[0].item()), 10)
                assert bias >= oldest and gain in (2, 3)
                assert result.requires_grad == (mode is torch.enable_grad)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(9) as pool:
            mutator = pool.submit(mutate)
            try:
                list(pool.map(call, (modes * 3)[:8]))
            finally:
                done.set()
            mutator.result()
    finally:
        sys.setswitchinterval(interval)
    assert generation[0] > 0 and len(backend.ran) > 2000
