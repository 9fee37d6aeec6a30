import pytest

torch = pytest.importorskip("torch")


class Counting:
    """A backend that runs graphs as they are, and notes which graph each call ran."""

    def __init__(self):
        self.graphs = 0
        self.ran = []

    def __call__(self, graph, _example_inputs):
        number = self.graphs
        self.graphs += 1

        def run(*inputs):
            self.ran.append(number)
            return graph(*inputs)

        return run


@pytest.fixture
def backend():
    return Counting()
