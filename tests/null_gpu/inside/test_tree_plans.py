"""CUDA graphs that are already recorded are replayed by the engine, and all else is left to PyTorch."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config, cudagraph_trees
from torch.overrides import BaseTorchFunctionMode

import tripguard
from programs.tensor_player import Operators
from tripguard import _plugin
from tripguard._dynamo.hooks import features, manifest, survey

from .. import loops, paths
from ..scenes import empty, with_cuda_graphs
from ..stand_in import take_log

pytestmark = pytest.mark.skipif(
    not features.FEATURES["graph_trees"].is_written_for(survey.release()), reason="PyTorch replays them here"
)


def replays_in(call):
    """How many graphs the GPU replayed, and for how many of those the engine asked."""
    take_log()
    before = tripguard._core.counters()["planned_replays"]
    call()
    replays = sum(it.endswith("replay {") for it in take_log())
    return replays, tripguard._core.counters()["planned_replays"] - before


def settled(step):
    for _ in range(5):
        step()
    assert replays_in(step) == (1, 1)
    return step


@pytest.fixture
def weight():
    return nn.Parameter(empty(8, 8), requires_grad=False)


@pytest.fixture
def product(weight):
    compiled = with_cuda_graphs(lambda x, weight: x @ weight)
    return lambda x=None: compiled(empty(8, 8) if x is None else x, weight)


@pytest.mark.parametrize("seed", [1, 3, 5, 6])
def test_changing_paths_are_as_on_stock(seed):
    before = tripguard._core.counters()["planned_replays"]
    assert next(paths.faults(paths.generate(seed)), None) is None
    assert tripguard._core.counters()["planned_replays"] > before + 20


@pytest.mark.slow
def test_more_changing_paths_are_as_on_stock():
    assert [seed for seed in range(10, 50) if next(paths.faults(paths.generate(seed)), None)] == []


def test_a_graph_with_no_partitions(product):
    with config.patch(graph_partition=False):
        settled(product)


def test_a_moved_weight_is_recorded_again_and_new_values_are_not(product, weight):
    settled(product)
    weight.zero_()
    assert replays_in(product) == (1, 1)
    first, weight.data = weight.data, empty(9, 8)[1:]
    assert replays_in(product) == (1, 0)
    settled(product)
    weight.data = first
    assert replays_in(product) == (1, 1)


def test_a_weight_that_is_shared_until_written_is_left_to_pytorch(product, weight):
    settled(product)
    address = weight.data_ptr()
    _other = weight._lazy_clone()
    assert replays_in(product) == (1, 0)
    assert weight.data_ptr() != address


def test_a_misaligned_input_is_left_to_pytorch(product):
    settled(product)
    assert replays_in(lambda: product(empty(65)[1:].view(8, 8))) == (1, 0)
    assert replays_in(lambda: product(empty(68)[4:].view(8, 8))) == (1, 1)


def test_an_overwritten_input_is_refused(product):
    overwritten = product()
    view = overwritten.view(8, 8)
    settled(product)
    for it in (overwritten, view):
        with pytest.raises(RuntimeError, match="overwritten"):
            product(it)


def test_an_input_that_the_graph_overwrites_must_be_dead(weight):
    first = with_cuda_graphs(lambda x: (x @ weight).sin() @ weight)
    weight.requires_grad_()

    def step(**options):
        torch.compiler.cudagraph_mark_step_begin()
        weight.grad = None
        loss = first(empty(8, 8))
        kept = [it.detach() for it in loss.grad_fn.saved_tensors if options]
        loss.sum().backward()
        return kept

    for _ in range(5):
        step()
    assert replays_in(step) == (2, 2)
    before = tripguard._core.counters()["planned_replays"]
    with pytest.raises(RuntimeError, match="did not occur during replay"):
        step(keep=True)
    assert tripguard._core.counters()["planned_replays"] == before + 2


def test_a_graph_is_not_replayed_over_an_output_that_is_now_kept(weight):
    """If it were, the next checkpoint of the allocator would free that memory twice, and abort."""
    first = with_cuda_graphs(lambda x: (x @ weight, weight @ x))
    second = with_cuda_graphs(lambda x: (x @ weight, x @ x, weight @ x, x.t() @ weight))

    def overlaps(*, keeps):
        torch.compiler.cudagraph_mark_step_begin()
        used, spare = first(empty(8, 8))
        address = spare.data_ptr()
        if not keeps:
            del spare
        return address in [it.data_ptr() for it in second(used)]

    for keeps in [False] * 5 + [True] * 4 + [False]:
        found = overlaps(keeps=keeps)
        assert not (found and keeps)
    assert found
    for keeps in (True, False):
        assert replays_in(functools.partial(overlaps, keeps=keeps)) == (2, 2)


@pytest.mark.parametrize("loop", loops.QUICK)
def test_a_loop_that_is_disturbed_is_as_on_stock(loop):
    assert next(loops.faults(loop), None) is None


@pytest.mark.slow
@pytest.mark.parametrize("loop", loops.OTHERS)
def test_more_loops_that_are_disturbed_are_as_on_stock(loop):
    assert next(loops.faults(loop), None) is None


@contextlib.contextmanager
def replaced_method():
    original = cudagraph_trees.CUDAGraphNode.run_graph
    with mock.patch.object(cudagraph_trees.CUDAGraphNode, "run_graph", lambda node: original(node)):
        yield


@pytest.mark.parametrize(
    "context",
    [
        replaced_method,
        Operators,
        torch.autograd.profiler.profile,
        lambda: config.patch({"triton.force_cudagraph_sync": True}),
        lambda: config.patch({"triton.fast_path_cudagraph_asserts": True}),
    ],
)
def test_what_watches_a_replay_gets_pytorchs(product, context):
    tripguard.enable(strict=False)  # a strict guard would recompile for the setting
    settled(product)
    with context():
        assert replays_in(product)[1] == 0
    settled(product)


def test_a_function_mode_sees_what_it_does_on_stock(product):
    seen = []

    class Noting(BaseTorchFunctionMode):
        @torch.compiler.disable
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    settled(product)
    (entry,) = cudagraph_trees.get_manager(0).ids_to_funcs.values()
    (replay,) = entry.model.__globals__["runner"].partitions
    (node,) = cudagraph_trees.get_manager(0).get_roots()

    def functions_of(call):
        inputs = list(node.reconstructed_inputs)
        torch.compiler.cudagraph_mark_step_begin()
        seen.clear()
        with Noting():
            call(inputs)
        return seen.copy()

    assert functions_of(replay) == functions_of(replay.__wrapped__) != []
    assert copy.deepcopy(replay) is replay


def test_a_hook_on_replays_runs(product):
    settled(product)
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replay:
        assert replays_in(product) == (0, 1)
    assert replay.call_count == 1


def test_mismatches_are_logged_if_that_is_asked_for(product, weight):
    settled(product)
    _first, weight.data = weight.data, empty(8, 8)
    settled(product)
    log = cudagraph_trees.log
    with mock.patch.object(log, "_cache", {logging.DEBUG: True}), mock.patch.object(log, "debug") as debug:
        assert replays_in(product) == (1, 0)
    assert "Re-recording" in debug.call_args[0][0]


def test_after_disable_pytorch_replays(product):
    settled(product)
    tripguard.disable()
    assert replays_in(product) == (1, 0)


def test_a_reset_frees_the_graphs(product):
    settled(product)
    manager = weakref.ref(cudagraph_trees.get_manager(0))
    node = weakref.ref(manager().current_node)
    torch.compiler.reset()
    gc.collect()
    assert node() is None and manager() is None


@pytest.mark.skipif(torch.__version__ < "2.14", reason="before, only one thread can use CUDA graphs")
def test_a_threads_graphs_end_with_it(product):
    def work():
        settled(product)
        return weakref.ref(cudagraph_trees.get_manager(0).current_node)

    settled(product)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        node = pool.submit(work).result()
    gc.collect()
    assert node() is None
    assert replays_in(product) == (1, 1)


def test_other_source_leaves_the_trees_to_pytorch(product, monkeypatch):
    monkeypatch.setattr(manifest.TREES.form(survey.release()), "expected", "other")
    for _ in range(5):
        product()
    assert replays_in(product) == (1, 0)
    assert "has other source" in _plugin.attachment().why_off("graph_trees")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs the plans for the run-time wrappers")
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_reach_the_partition_natively(weight, dynamic):
    compiled = with_cuda_graphs(lambda x: x @ weight, dynamic=dynamic)
    with mock.patch.object(tripguard._core, "regrouping", wraps=tripguard._core.regrouping) as regrouping:
        settled(lambda: compiled(empty(4, 8)))
    assert regrouping.call_count == 1
