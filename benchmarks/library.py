"""Times the library: a pin, a cache hit and single guards, each beside what it replaces.

The rivals take turns, and are timed on the thread's own clock, so a busy machine slows all alike. Each figure
is the median over the rounds, in microseconds, and includes the call from Python.
"""

import argparse
import operator
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.guards import RootGuardManager
from torch._dynamo.guards import GuardManagerType

import tripguard
from engines import ReplayBackend
from workloads import qwen3_model

Check = Callable[[], object]
ROUNDS = 15
ROUND_SECONDS = 0.02
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def race(title: str, rivals: dict[str, Check]) -> None:
    """Print each rival's time, and its ratio to the last one's."""
    timers = {name: timeit.Timer(check, timer=time.thread_time) for name, check in rivals.items()}
    counts = {}
    for name, timer in timers.items():
        assert all(rivals[name]() is not False for _ in range(32)), f"{name} fails"
        counts[name] = max(1, int(ROUND_SECONDS / (timer.timeit(8) / 8)))
    rounds = [
        {name: it.timeit(counts[name]) / counts[name] for name, it in timers.items()} for _ in range(ROUNDS)
    ]
    last = list(rivals)[-1]
    print(f"\n{title}")
    for name in rivals:
        ratio = statistics.median(it[name] / it[last] for it in rounds)
        print(f"  {name:<44}{statistics.median(it[name] for it in rounds) * 1e6:>10.2f} us{ratio:>9.1f}x")


def pin() -> None:
    model = qwen3_model()

    def facts(parameter: Any) -> tuple[Any, ...]:
        return parameter.data_ptr(), parameter.shape, parameter.dtype, parameter.requires_grad

    parameters = [(it, *facts(it)) for it in model.parameters()]
    modules = [(it, *(len(getattr(it, name)) for name in HOOKS)) for it in model.modules()]

    def over_lists() -> bool:
        for it, address, shape, dtype, flag in parameters:
            if it.data_ptr() != address or it.shape != shape or it.dtype != dtype or it.requires_grad != flag:
                return False
        for it, first, second, third, fourth in modules:
            if len(it._forward_pre_hooks) != first or len(it._forward_hooks) != second:
                return False
            if len(it._backward_pre_hooks) != third or len(it._backward_hooks) != fourth:
                return False
        return True

    def snapshot() -> list[Any]:
        counts = [
            (
                len(m._forward_pre_hooks),
                len(m._forward_hooks),
                len(m._backward_pre_hooks),
                len(m._backward_hooks),
            )
            for m in model.modules()
        ]
        return [[facts(it) for it in model.parameters()], counts]

    expected, start = snapshot(), time.thread_time()
    pinned = tripguard.pin(model)
    built = time.thread_time() - start
    race(
        f"Qwen3: {len(parameters)} parameters, {len(modules)} modules (pin() took {built:.2f} s)",
        {
            "Python, over parameters() and modules()": lambda: snapshot() == expected,
            "Python, over lists made beforehand": over_lists,
            "pin(model).holds()": pinned.holds,
        },
    )


def hit() -> None:
    """As in overhead.py, the compiled graph does no work, and nor does the specialised function."""
    x = torch.ones(4)
    compiled = torch.compile(lambda x: x + 1, backend=ReplayBackend())

    @tripguard.specialize
    def specialised(guards: tripguard.Guards, x: torch.Tensor) -> Callable[..., object]:
        guards.tensor("x")
        return lambda x: x

    @tripguard.specialize
    def with_thread_state(guards: tripguard.Guards, x: torch.Tensor) -> Callable[..., object]:
        guards.tensor("x").thread_state()
        return lambda x: x

    cache: tripguard.Cache[bool] = tripguard.Cache()
    cache.add(tripguard.Guards({"x": x}).tensor("x"), True)
    race(
        "A hit on one tensor argument",
        {
            "torch.compile, stock": lambda: compiled(x),
            "Cache.get": lambda: cache.get({"x": x}, False),
            "specialize, with thread_state()": lambda: with_thread_state(x),
            "specialize": lambda: specialised(x),
        },
    )


class Stock:
    """PyTorch's C++ guards on the items of a list."""

    def __init__(self, items: list[Any], add: Callable[[Any, Any], object]) -> None:
        self._root, self._items = RootGuardManager(), items
        for index, item in enumerate(items):
            add(self._root.list_getitem_manager(index, "", item, GuardManagerType.GUARD_MANAGER), item)

    def check(self) -> bool:
        return bool(self._root.check(self._items))


def ours(items: list[Any], add: Callable[[tripguard.Guards, tripguard.Source], object]) -> Check:
    scope = {"items": items}
    guards = tripguard.Guards(scope)
    for index in range(len(items)):
        add(guards, tripguard.Source.local("items")[index])
    return lambda: guards.holds(scope)


def single_guards() -> None:
    from transformers import MT5Config, MT5ForConditionalGeneration

    model = MT5ForConditionalGeneration(MT5Config(vocab_size=64, d_model=8, d_kv=2, d_ff=8))
    parameters = list(model.parameters())
    originals, pointers = list(parameters), [it.data_ptr() for it in parameters]
    race(
        f"Identity of MT5's {len(parameters)} parameters",
        {
            "Python": lambda: all(map(operator.is_, parameters, originals)),
            "PyTorch's ID_MATCH": Stock(
                parameters, lambda at, it: at.add_id_match_guard(id(it), [], None)
            ).check,
            "Guards.identity": ours(parameters, tripguard.Guards.identity),
        },
    )

    def same_pointer(manager: Any, parameter: Any) -> None:  # PyTorch has no guard for this in C++
        method = manager.getattr_manager("data_ptr", "", parameter.data_ptr, GuardManagerType.GUARD_MANAGER)
        address = parameter.data_ptr()
        result = method.call_function_no_args_manager("", address, GuardManagerType.GUARD_MANAGER)
        result.add_equals_match_guard(address, [], None)

    race(
        f"Data pointers of MT5's {len(parameters)} parameters",
        {
            "Python": lambda: [it.data_ptr() for it in parameters] == pointers,
            "PyTorch's EQUALS_MATCH on data_ptr()": Stock(parameters, same_pointer).check,
            "Guards.data_ptr": ours(parameters, tripguard.Guards.data_ptr),
        },
    )

    def no_hooks(manager: Any, module: Any) -> None:
        inside = manager.get_generic_dict_manager("", vars(module), GuardManagerType.GUARD_MANAGER)
        for name in HOOKS:
            hooks = inside.dict_getitem_manager(name, "", vars(module)[name], GuardManagerType.GUARD_MANAGER)
            hooks.add_dict_length_check_guard(0, [], None)

    modules = [torch.nn.ReLU() for _ in range(651)]
    race(
        "The four hook dicts of 651 modules",
        {
            "Python": lambda: (
                not any(
                    m._forward_pre_hooks or m._forward_hooks or m._backward_pre_hooks or m._backward_hooks
                    for m in modules
                )
            ),
            "PyTorch's DICT_LENGTH": Stock(modules, no_hooks).check,
            "Guards.hooks": ours(modules, tripguard.Guards.hooks),
        },
    )

    numbers, expected = list(range(1000)), list(range(1000))
    scope = {"numbers": numbers}
    guards, whole = tripguard.Guards(scope).value("numbers"), RootGuardManager()
    whole.add_equals_match_guard(expected, [], None)
    race(
        "A list of 1,000 ints",
        {
            "Python, which takes 1.0 for 1": lambda: numbers == expected,
            "PyTorch's EQUALS_MATCH on each": Stock(
                numbers, lambda at, it: at.add_equals_match_guard(it, [], None)
            ).check,
            "PyTorch's EQUALS_MATCH on the list": lambda: whole.check(numbers),
            "Guards.value": lambda: guards.holds(scope),
        },
    )


BENCHMARKS = {"pin": pin, "hit": hit, "guards": single_guards}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"any of {', '.join(BENCHMARKS)}; all by default"
    )
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
