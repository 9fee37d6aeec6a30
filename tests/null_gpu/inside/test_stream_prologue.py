"""The current stream is looked up before a graph only if the graph uses it."""

import random
from unittest import mock

import pytest
import torch
from torch._dynamo import graph_bytecode_inputs

from ..scenes import empty
from ..stand_in import take_log

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="needs the direct lookup after a graph break"
)


def settled(function, *arguments, backend="eager"):
    compiled = torch.compile(function, backend=backend)
    for _ in range(4):
        compiled(*arguments)
    return compiled


def prologues_in(call):
    original = graph_bytecode_inputs.store_user_object_weakrefs
    with mock.patch.object(graph_bytecode_inputs, "store_user_object_weakrefs", wraps=original) as store:
        call()
    return store.call_count


def streams_of(call):
    """The stream of each request, when the call is made on the default stream and then on another."""
    take_log()
    call()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    return [it.split()[1] for it in take_log()]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_graph_with_no_streams_has_no_prologue(device):
    x = empty(8, device=device)
    compiled = settled(lambda x: x.sin(), x)
    assert prologues_in(lambda: compiled(x)) == 0


def test_no_frame_of_a_longer_call_has_the_prologue():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos(), y + 1

    x = empty(8)
    compiled = settled(function, x)
    assert prologues_in(lambda: compiled(x)) == 0
    assert streams_of(lambda: compiled(x)) == ["stream#0"] * 3 + ["stream#1"] * 3


def test_an_input_that_is_not_fed_needs_nothing_of_the_prologue():
    def function(x):
        return x * random.uniform(1, 2), torch.device("cpu")

    x = torch.ones(2)
    compiled = settled(function, x)
    assert prologues_in(lambda: compiled(x)) == 0
    random.seed(0)
    result = compiled(x)
    random.seed(0)
    assert result[0].tolist() == function(x)[0].tolist()


def entering_the_current_stream(x):
    with torch.cuda.current_stream():
        return x.sin()


def synchronizing_the_current_stream(x):
    torch.accelerator.current_stream().synchronize()
    return x.sin()


def recording_an_event(x):
    torch.Event("cuda").record()
    return x.sin()


def naming_the_stream_by_its_index(x):
    torch.ops.streams.synchronize_stream(0)
    return x.sin()


@pytest.mark.parametrize(
    "function", [entering_the_current_stream, synchronizing_the_current_stream, recording_an_event]
)
def test_a_graph_that_uses_the_stream_gets_the_current_one(function):
    x = empty(8)
    compiled = settled(function, x)
    assert prologues_in(lambda: compiled(x)) == 1
    assert streams_of(lambda: compiled(x)) == streams_of(lambda: function(x))


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="stock has no prologue here")
def test_an_operator_that_has_only_the_index_gets_the_stream():
    x = empty(8)
    compiled = settled(naming_the_stream_by_its_index, x)
    assert streams_of(lambda: compiled(x)) == ["stream#0"] * 2 + ["stream#1"] * 2


def test_a_backward_pass_keeps_its_streams_across_a_call_with_no_prologue():
    side = torch.cuda.Stream()

    def forward(x):
        with torch.cuda.stream(side):
            y = x.sin()
        torch.cuda.current_stream().wait_stream(side)
        return y.cos()

    x, other = empty(8, requires_grad=True), empty(8)
    compiled, plain = settled(forward, x, backend="aot_eager"), settled(lambda x: x.tan(), other)

    def backward_log(between):
        x.grad = None
        loss = compiled(x).sum()
        between()
        take_log()
        loss.backward()
        return take_log()

    alone = backward_log(lambda: None)
    assert any("stream#1" in it for it in alone)
    assert backward_log(lambda: plain(other)) == alone
