"""The switches that allow TF32, in their older and their newer spelling."""

import operator
import re

import pytest
import torch
import torch.nn.functional as F

import tripguard
from tripguard._dynamo.saving import context

from ..scenes import empty
from ..stand_in import take_log


def switch(settings):
    """Make each assignment, such as "cudnn.conv=ieee" or "cudnn.allow_tf32=False"."""
    for path, value in (it.split("=") for it in settings.split()):
        if value in ("True", "False"):
            path, value = f"backends.{path}", value == "True"
        else:
            path = f"backends.{path}.fp32_precision".replace(".all", "")
        owner, _, name = path.rpartition(".")
        setattr(operator.attrgetter(owner)(torch), name, value)


@pytest.fixture(autouse=True)
def default_switches():
    yield
    switch("all=none cudnn=none cudnn.allow_tf32=True cuda.matmul.allow_tf32=False cuda.matmul=none")
    switch("mkldnn.matmul=none mkldnn.conv=none mkldnn.rnn=none")


def convolution(device="cuda"):
    return lambda x, w: F.conv2d(x, w), empty(2, 16, 8, 8, device=device), empty(16, 16, 3, 3, device=device)


def recurrence():
    def function(x, state, *weights):
        return torch.rnn_tanh(x, state, weights, False, 1, 0.0, False, False, False)

    return function, empty(2, 1, 4), empty(1, 1, 4), empty(4, 4), empty(4, 4)


def product(device="cuda"):
    return lambda x, y: x @ y, empty(8, 8, device=device), empty(8, 8, device=device)


def convolution_on_the_cpu():
    return convolution("cpu")


def product_on_the_cpu():
    return product("cpu")


def recompiles(program, before, change, **options):
    function, *arguments = program()
    compiled = torch.compile(function, **(options or {"backend": "aot_eager"}))
    switch(before)
    start = tripguard.stats()
    for _ in range(4):
        compiled(*arguments)
    settled = tripguard.stats()
    assert settled.entries == start.entries + 1 and settled.fallback_entries == start.fallback_entries
    switch(change)
    for _ in range(2):
        compiled(*arguments)
    return tripguard.stats().entries - settled.entries


@pytest.mark.parametrize(
    ("program", "before", "change"),
    [
        (convolution, "", "cudnn.allow_tf32=False"),
        (convolution, "", "cudnn.conv=ieee"),
        (convolution, "cudnn.conv=ieee", "cudnn.conv=tf32"),
        (convolution, "cudnn.conv=ieee", "cudnn.allow_tf32=True"),
        (convolution, "cudnn.rnn=ieee", "cudnn.conv=ieee"),
        (convolution, "cuda.matmul=ieee cudnn.conv=none", "cudnn=tf32"),
        (convolution, "cuda.matmul=ieee cudnn.conv=none", "all=tf32"),
        (recurrence, "", "cudnn.allow_tf32=False"),
        (recurrence, "cudnn.rnn=ieee", "cudnn.rnn=tf32"),
        (product, "", "cuda.matmul.allow_tf32=True"),
        (product, "cuda.matmul=ieee", "cuda.matmul=tf32"),
    ],
)
def test_a_change_is_seen(program, before, change):
    assert recompiles(program, before, change) == 1


@pytest.mark.parametrize(
    ("program", "before", "change"),
    [
        (convolution, "", "cudnn.rnn=ieee"),
        (convolution, "", "cudnn.conv=tf32"),
        (convolution, "", "mkldnn.conv=bf16"),
        (convolution, "cudnn.allow_tf32=False", "cudnn.conv=ieee"),
        (convolution, "cudnn.conv=ieee", "cudnn.allow_tf32=False"),
        (recurrence, "", "cudnn.conv=ieee"),
        (product, "", "cudnn.allow_tf32=False"),
        (convolution_on_the_cpu, "", "cudnn.conv=ieee"),
        (convolution_on_the_cpu, "", "mkldnn.conv=bf16"),
        (product_on_the_cpu, "", "mkldnn.matmul=bf16"),
    ],
)
def test_a_harmless_change_does_not_recompile(program, before, change):
    assert recompiles(program, before, change) == 0


def test_freezing_reads_the_precision_of_products_on_the_cpu():
    with torch.no_grad():
        assert recompiles(product_on_the_cpu, "", "mkldnn.matmul=bf16", options={"freezing": True}) == 1


def test_inductors_own_convolution_gets_other_machine_code(monkeypatch):
    """The precision is compiled into the kernel, so neither of PyTorch's caches may give the old one back."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)  # or 2.16 never uses TF32; cuDNN is not called
    options = {"max_autotune": True, "max_autotune_conv_backends": "TRITON", "test_configs.max_mm_configs": 1}
    function, *arguments = convolution()
    compiled = torch.compile(function, options=options)

    def code_with(settings):
        switch(settings)
        compiled(*arguments)
        take_log()
        compiled(*arguments)
        (code,) = re.findall(r"triton_tem\w+ code=(\w+)", "\n".join(take_log()))
        return code

    reduced = code_with("cuda.matmul=ieee cudnn=tf32 cudnn.conv=tf32")
    assert code_with("cudnn=ieee cudnn.conv=ieee") != reduced
    assert code_with("cudnn=tf32 cudnn.conv=tf32") == reduced


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs the cache on disk")
def test_a_loaded_entry_keeps_the_guard(tmp_path):
    function, *arguments = convolution()
    tripguard.disable()
    tripguard.enable(cache=tmp_path / "cache")
    switch("cudnn.conv=ieee")
    torch.compile(function, backend="aot_eager")(*arguments)
    torch._dynamo.reset()
    context.used.__init__()  # as in a new process
    start, compiled = tripguard.stats(), torch.compile(function, backend="aot_eager")
    compiled(*arguments)
    assert (tripguard.stats().loaded_entries, tripguard.stats().entries) == (
        start.loaded_entries + 1,
        start.entries,
    )
    switch("cudnn.conv=tf32")
    compiled(*arguments)
    assert tripguard.stats().entries == start.entries + 1
