"""A kernel cache for NumPy: one plan for each dtype, row width and window, whatever the batch size."""

from collections.abc import Callable
from typing import Any

import numpy

import tripguard

Array = numpy.ndarray[Any, Any]
plans: list[str] = []


@tripguard.specialize(limit=4)
def moving_average(guards: tripguard.Guards, rows: Array, window: int = 3) -> Callable[[Array, int], Array]:
    guards.tensor("rows", dynamic=[0]).value("window")

    width = rows.shape[1]
    lag = numpy.arange(width)[:, None] - numpy.arange(width - window + 1)
    weights = (((lag >= 0) & (lag < window)) / window).astype(rows.dtype)
    plans.append(f"{rows.dtype}, width {width}, window {window}")
    return lambda rows, window: rows @ weights


def main() -> None:
    for batch in (2, 5, 9):
        rows = numpy.arange(batch * 6.0).reshape(batch, 6)
        assert numpy.allclose(moving_average(rows), rows[:, 1:-1])

    single = rows.astype(numpy.float32)
    print("A miss, because:", moving_average.why_miss(single, window=2)[0][0])
    assert numpy.allclose(moving_average(single, window=2), single[:, :-1] + 0.5)
    print("Plans:", plans)


if __name__ == "__main__":
    main()
