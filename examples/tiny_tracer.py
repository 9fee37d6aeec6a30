"""A small tracer for NumPy vectors, whose forward and backward pass share one shape environment.

The backward pass is traced only when it is first needed. What it then assumes of the sizes also guards the
forward pass, which is in the cache by that time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy

import tripguard

Array = numpy.ndarray[Any, Any]
Size = tripguard.Symbolic
Values = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Vector:
    """A node of the graph. `pull` traces the gradients of its inputs from its own."""

    size: Size
    compute: Callable[[Values], Array]
    pull: Callable[["Vector"], list[tuple["Vector", "Vector"]]] = lambda gradient: []

    def __mul__(self, factor: float) -> "Vector":
        return Vector(self.size, lambda at: self.compute(at) * factor, lambda grad: [(self, grad * factor)])

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(
            self.size,
            lambda at: self.compute(at) + other.compute(at),
            lambda grad: [(self, grad), (other, grad)],
        )


def concatenate(first: Vector, second: Vector) -> Vector:
    def pull(gradient: Vector) -> list[tuple[Vector, Vector]]:
        def halves(at: Values) -> list[Array]:
            whole = gradient.compute(at)
            return numpy.split(whole, 2 if is_even_split else [at[str(first.size)]])

        is_even_split = bool(first.size == second.size)  # a guard that only the backward pass needs
        return [
            (first, Vector(first.size, lambda at: halves(at)[0])),
            (second, Vector(second.size, lambda at: halves(at)[1])),
        ]

    return Vector(
        first.size + second.size, lambda at: numpy.concatenate([first.compute(at), second.compute(at)]), pull
    )


class Trace:
    def __init__(self, function: Callable[..., Vector], arrays: Values) -> None:
        self.env = tripguard.ShapeEnv()
        self.inputs = {name: self._input(name, array) for name, array in arrays.items()}
        self.output = function(**self.inputs)
        # The backward pass sees only a gradient of size s0 + s1, which gives it neither symbol.
        self.integers = self.env.integer_inputs([[self.output.size]])
        self._gradients: dict[str, Vector] | None = None
        self._backward_guards: tripguard.Guards | None = None

    def _input(self, name: str, array: Array) -> Vector:
        return Vector(self.env.symbol(f"{name}.shape[0]", example=len(array)), lambda at: at[name])

    def backward(self, gradient: Array, sizes: dict[str, int]) -> Values:
        scope = {"gradient": gradient, **sizes}
        if self._gradients is None or self._backward_guards is None:
            self._gradients = self._trace_backward()
            bindings = {symbol: str(symbol) for symbol in self.integers}
            self._backward_guards = tripguard.Guards(scope).shapes(self.env, bindings)
        if not self._backward_guards.holds(scope):
            raise RuntimeError(f"the backward pass does not fit: {self._backward_guards.changes(scope)[0]}")
        return {name: node.compute(scope) for name, node in self._gradients.items()}

    def _trace_backward(self) -> dict[str, Vector]:
        totals: dict[Vector, Vector] = {}
        pending = [(self.output, Vector(self.output.size, lambda at: at["gradient"]))]
        for node, gradient in pending:
            totals[node] = totals[node] + gradient if node in totals else gradient
            pending += node.pull(gradient)
        return {name: totals[node] for name, node in self.inputs.items()}


class Traced:
    def __init__(self, function: Callable[..., Vector]) -> None:
        self.function = function
        self.traces: tripguard.Cache[Trace] = tripguard.Cache()

    def __call__(self, **arrays: Array) -> tuple[Array, Callable[[Array], Values]]:
        """The result, and the function from its gradient to those of the inputs."""
        trace = self.traces.get(arrays)
        if trace is None:
            for changes in self.traces.why_miss(arrays):
                print("  miss:", changes[0])
            trace, guards = Trace(self.function, arrays), tripguard.Guards(arrays)
            for name in arrays:
                guards.tensor(name, dynamic=[0])
            self.traces.add(guards.shapes(trace.env), trace)
        known = {str(node.size): len(arrays[name]) for name, node in trace.inputs.items()}
        sizes = {str(symbol): known[str(symbol)] for symbol in trace.integers}
        return trace.output.compute(arrays), lambda gradient: trace.backward(gradient, sizes)


@Traced
def model(a: Vector, b: Vector) -> Vector:
    joined = concatenate(a * 2, b)
    return joined * 0.5 if joined.size > 16 else joined


def main() -> None:
    for first, second in [(3, 3), (5, 5), (2, 4), (6, 1), (12, 9)]:
        a, b = numpy.ones(first), numpy.ones(second)
        result, backward = model(a=a, b=b)
        gradients = backward(numpy.ones_like(result))
        scale = 0.5 if first + second > 16 else 1
        assert numpy.array_equal(result, numpy.concatenate([a * 2, b]) * scale)
        assert numpy.array_equal(gradients["a"], a * 2 * scale)
        assert numpy.array_equal(gradients["b"], b * scale)
        print(f"sizes {first} and {second}: {len(model.traces)} traces")


if __name__ == "__main__":
    main()
