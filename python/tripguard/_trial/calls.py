"""Plays whole compiled calls on stock and on the engine: the lookup, the wrappers and the graph's inputs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tripguard

Compile = Callable[..., Any]


def _arguments(compiled: Compile) -> Iterator[Any]:
    """Several entries of one function, on either side of a graph break, in a changing order."""

    def function(x: Any, y: Any, options: dict[str, Any]) -> Any:
        z = x * options["gain"] + y
        torch._dynamo.graph_break()
        return z - 1 if x.shape[0] > 3 else z

    step, x = compiled(function), torch.arange(4.0)
    calls = [(x, x + 1, 2), (x, x, 2), (x[:3], x[1:], 2), (x[2:], x[:2], 2), (x, x + 1, 0.5)]
    for first, second, gain in (*calls, *calls[::-1], *calls[1::2]):
        yield step(first, second, {"gain": gain})


def _module(compiled: Compile) -> Iterator[Any]:
    """A module that changes after its guards have settled."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LeakyReLU(0.5))
    step, x = compiled(model), torch.tensor([[1.0, -2.0], [-3.0, 4.0]])
    changes: list[Callable[[], object]] = [
        lambda: model[0].load_state_dict({"weight": x, "bias": x[0]}),
        lambda: model[0].register_parameter("weight", torch.nn.Parameter(x * 2)),
        lambda: model[0].register_parameter("bias", None),
        torch._dynamo.reset,
    ]
    for change in changes:
        change()
        yield from (step(x) for _ in range(4))
    for context in (
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.compiler.set_stance("force_eager"),
    ):
        with context():
            result = step(x)
        yield from (result, step(x))


def _training(compiled: Compile) -> Iterator[Any]:
    """AOTAutograd's wrappers: an input that is written, an output that is a view, and a backward pass."""

    def function(weight: Any, total: Any) -> Any:
        return (weight * total.add_(1).sin()).sum(), total[1:]

    step, weight, total = compiled(function, "aot_eager"), torch.ones(3, requires_grad=True), torch.zeros(3)
    for _ in range(6):
        loss, view = step(weight, total)
        loss.backward()
        yield from (loss, view, weight.grad, total)


def _play(program: Callable[[Compile], Iterator[Any]]) -> list[tuple[object, list[int]]]:
    """Each result, with the numbers of the graphs that ran for it."""
    numbers, ran, log = itertools.count(), [], []

    def numbering(graph: Any, _inputs: object) -> Any:
        number = next(numbers)

        def run(*inputs: Any) -> Any:
            ran.append(number)
            return graph(*inputs)

        return run

    for it in program(lambda function, backend=numbering: torch.compile(function, backend=backend)):
        result: object = it.tolist(), it.dtype, it.stride(), it.requires_grad, it._version, it._is_view()
        log.append((result, ran.copy()))
        ran.clear()
    torch._dynamo.reset()
    return log


def disagreements() -> Iterator[str]:
    for program in (_arguments, _module, _training):
        name = program.__name__.lstrip("_")
        tripguard.disable()
        expected = _play(program)
        # Without strict guards, the very same graphs must run. Under `verify`, each check is compared too.
        for strict in (False, True):
            tripguard.enable(strict=strict, verify=strict)
            checks = tripguard.stats().checks
            try:
                found = _play(program)
            except tripguard.VerificationError as error:
                yield f"in the program {name!r}, {str(error).splitlines()[0]}"
                continue
            if tripguard.stats().checks == checks:
                raise RuntimeError(f"the engine checked no call of the program {name!r}")
            for index, (stocks, ours) in enumerate(zip(expected, found, strict=True)):
                if stocks[0] != ours[0] or (not strict and stocks[1] != ours[1]):
                    yield f"in the program {name!r}, step {index} gives {ours}, and on stock {stocks}"
