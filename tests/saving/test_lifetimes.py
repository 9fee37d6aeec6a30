"""Saving and loading keep none of a call's tensors, not even until the next collection."""

import gc
import weakref

import pytest
import torch

import tripguard

PROGRAMS = {
    "a module that trains": "target = nn.Linear(4, 4)",
    "a graph break": """
        def target(x):
            y = x.sin()
            torch._dynamo.graph_break()
            return x + y
    """,
    "untraced code": """
        @torch.compiler.allow_in_graph
        def scaled(x):
            return x * 2
        def target(x):
            return scaled(x)
    """,
    "code that cannot be saved": """
        def target(x, token=object()):
            return x * (id(token) % 2 + 1)
    """,
    "a frame that Dynamo gives up on": """
        def target(x):
            for _ in range(2):
                torch._dynamo.graph_break()
            return x + 1
    """,
}


def outlives_its_call(module, backend):
    compiled = torch.compile(module.target, backend=backend)
    gc.collect()
    gc.disable()
    try:
        x = torch.ones(4)
        reference, result = weakref.ref(x), compiled(x)
        if result.requires_grad:
            result.sum().backward()
        del x, result
        return reference() is not None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_first_argument_is_freed_as_promptly_as_on_stock(job, name, backend):
    module = job.start(PROGRAMS[name])
    tripguard.disable()
    on_stock = outlives_its_call(module, backend)
    cold, warm = (outlives_its_call(job.start(PROGRAMS[name]), backend) for _ in range(2))
    assert on_stock or not (cold or warm)
