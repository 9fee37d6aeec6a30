"""The guards on CUDA graphs that a program captures itself."""

import gc
import pickle
import re
import sys
import weakref

import pytest
import torch
from torch import nn

import tripguard
from tripguard import _core
from tripguard._dynamo.hooks import captures, survey

from .. import graph_cases, graph_programs
from ..graph_cases import World, captured, hook, net, new, raises
from ..stand_in import take_log

pytestmark = pytest.mark.usefixtures("guarded")
needs_watchers = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs dict watchers")


def error_of(graph):
    take_log()
    with pytest.raises(tripguard.StaleGraphError) as caught:
        graph.replay()
    assert take_log() == []
    return caught.value


def summary(graph):
    return [(it.source, it.kind) for it in tripguard.graph_changes(graph)]


@pytest.mark.parametrize("name", graph_cases.CASES)
def test_case(name):
    assert graph_cases.verdicts(name) == graph_cases.expected(name)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 400), marks=pytest.mark.slow)])
def test_a_generated_replay_raises_just_if_it_would_touch_freed_memory_or_a_layer_has_changed(seeds):
    counts = sum(map(graph_programs.play, seeds), start=graph_programs.collections.Counter())
    assert graph_programs.wrong(counts) == {}
    assert counts[True, False, True] > 20 and counts[False, False, False] > 20


def test_this_pytorch_matches_every_row():
    tripguard.disable()
    assert [it.problem(survey.release(), trusting=False) for it in captures.rows()] == [None] * len(
        captures.rows()
    )


def test_the_error_names_the_tensor_the_capture_and_the_remedy():
    model, x, graph = net(), new(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    model.layers[1].weight = nn.Parameter(new(8, 8))
    error = error_of(graph)
    assert re.search(
        r"model.layers\[1\].weight \(layers.1.weight\): float32 \(8, 8\) at 0x\w+ -> replaced .* freed",
        str(error),
    )
    assert re.search(
        r"test_cuda_graphs.py:\d+ in test_the_error\w+: with torch.cuda.graph\(graph\):", str(error)
    )
    assert "without assign=True), or capture the graph again" in str(error)
    assert error.changes == tripguard.graph_changes(graph)
    (change,) = pickle.loads(pickle.dumps(error)).changes
    assert type(change) is tripguard.Change and change.relied_on_at == error.captured_at
    assert change.changed_at is None


def test_tensors_that_no_module_holds_have_the_names_of_their_variables():
    world, tables, caches = World(), {"scale": new()}, [(new(), new())]
    graph = captured(lambda: world.x * tables["scale"] + caches[0][1] + world.table)
    tables.clear()
    world.table.untyped_storage().resize_(0)
    world.kept = caches[0][1].untyped_storage().resize_(0), new()
    caches[0][1].untyped_storage().resize_(128)
    assert summary(graph) == [
        ("tables['scale']", "freed"),
        ("caches[0][1]", "moved"),
        ("world.table", "resized"),
    ]


def test_a_tensor_without_a_name_is_described():
    hidden = iter([new()])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        next(hidden).neg()
    del hidden
    assert summary(graph) == [("<a tensor of 128 bytes that aten::neg used>", "freed")]


def test_a_tensor_that_the_capture_itself_frees_is_stale_at_once():
    world, graph = World(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        world.x = world.x + 1
    assert [it.kind for it in error_of(graph).changes] == ["freed"]


def test_a_long_list_of_changes_is_cut_short_only_in_the_message():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))).cuda(), new()
    graph = captured(lambda: model(x))
    model.half()
    error = error_of(graph)
    assert len(error.changes) == 20 and "and 12 more changes" in str(error)


@needs_watchers
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.model.load_state_dict(net().state_dict(), assign=True),
        lambda w: setattr(w.model.layers[0].bias, "data", new(8)),
        lambda w: setattr(w, "table", None),
        lambda w: (w.keep(), setattr(w.model, "scale", new(8))),
        lambda w: w.model.tail.register_forward_hook(hook),
        lambda w: w.model.tail.append(nn.ReLU()),
        lambda w: w.model.train(),
    ],
)
def test_trace_changes_names_the_line(change):
    tripguard.enable(cuda_graphs=True, trace_changes=True)
    graph = captured((world := World()).step)
    change(world)
    error = error_of(graph)
    assert {it.changed_at.number for it in error.changes} == {change.__code__.co_firstlineno}
    assert "changed at" in str(error)


def test_a_graph_is_good_again_once_the_change_is_undone():
    graph = captured((world := World()).step)
    weight = world.model.tail[2].weight
    for _ in range(30):
        world.model.tail[2].weight = nn.Parameter(new(8, 8))
        assert raises(graph)
        world.model.tail[2].weight = weight
        assert not raises(graph) and not raises(graph)


def test_a_change_is_still_seen_after_a_harmless_one():
    graph = captured((world := World()).step)
    for change in ("parameter_made_a_buffer", "parameter_over_an_alias"):
        world.keep()
        graph_cases.HARMLESS[change](world)
        assert not any(raises(graph) for _ in range(4))
    before = tripguard.stats()
    graph.replay()
    assert tripguard.stats().fast_checks == before.fast_checks + 1
    world.model.tail[2].weight = new(8, 8)
    assert summary(graph) == [("world.model.tail[2].weight", "replaced")]


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda it: torch.compile(it, backend="eager")])
def test_a_model_stays_guarded_once_its_wrapper_has_gone(wrap):
    model, x = net(), new()
    wrappers = [wrap(model)]
    graph, gone = captured(lambda: wrappers[0](x)), weakref.ref(wrappers[0])
    wrappers.clear()
    gc.collect()
    assert gone() is None and not any(raises(graph) for _ in range(4))
    model.tail[1].train()
    assert [kind for _, kind in summary(graph)] == ["training"]


def test_a_wrapper_at_the_address_of_a_freed_one_is_guarded_itself():
    model, x = net(), new()
    wrapper = nn.Sequential(model)
    first, address = captured(lambda: wrapper(x)), id(wrapper)
    wrapper = None
    others = [nn.Sequential.__new__(nn.Sequential) for _ in range(20_000)]
    if (wrapper := next((it for it in others if id(it) == address), None)) is None:
        pytest.skip("no module has got the address")
    wrapper.__init__(model)
    assert not raises(first)
    second = captured(lambda: wrapper(x))
    wrapper.append(nn.ReLU())
    assert raises(second) and not raises(first)


def test_a_subclass_of_the_graph_that_has_no_hash():
    class Graph(torch.cuda.CUDAGraph):
        def __eq__(self, other):
            return True

    x, graph = new(), Graph()
    with torch.cuda.graph(graph):
        x + 1
    assert not raises(graph)
    del x
    assert raises(graph)


def test_names_lead_through_inherited_slots_and_keys_that_are_tuples():
    class Base:
        __slots__ = ("inputs",)

    class Runner(Base):
        __slots__ = ("size",)

    runner = Runner()
    runner.inputs = {(4, "decode"): new()}
    graph = captured(lambda: runner.inputs[4, "decode"] + 1)
    runner.inputs.clear()
    assert summary(graph) == [("runner.inputs[(4, 'decode')]", "freed")]


@pytest.mark.parametrize("take_off", [lambda it, name: setattr(it, name, None), delattr])
def test_an_adapter_or_a_bias_is_seen_each_time_that_it_is_put_on(take_off):
    world = World()
    graph = captured(world.step)
    parts = [(world.model, "adapter", nn.ReLU()), (world.model.tail[2], "bias", nn.Parameter(new(8)))]
    for module, name, part in parts * 2:
        setattr(module, name, part)
        assert raises(graph)
        take_off(module, name)
        assert not any(raises(graph) for _ in range(4))
        assert graph._tripguard_assumptions.modules.holds()


def test_a_graph_may_be_captured_again():
    graph = captured((world := World()).step)
    world.drop_table()
    graph.reset()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        world.step()
        graph.capture_end()
    assert not raises(graph)
    world.drop_table()
    assert raises(graph)


def test_a_failed_capture_leaves_nothing_running():
    world, launch = World(), torch._inductor.runtime.triton_heuristics.CachingAutotuner.run
    with pytest.raises(ZeroDivisionError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        world.x.add_(1 / 0)
    assert torch._inductor.runtime.triton_heuristics.CachingAutotuner.run is launch
    step = torch.compile(lambda x: x + 1, backend="eager")
    for _ in range(3):
        step(world.x)
    before = tripguard.stats().direct_calls
    step(world.x)
    assert tripguard.stats().direct_calls == before + 1  # it would step aside for a callback on operators


def test_nothing_is_kept_alive():
    tripguard.enable(cuda_graphs=True, trace_changes=sys.version_info >= (3, 12))
    captured(World().step)  # cuBLAS keeps a workspace for each stream
    gc.collect()
    world, local = World(), new()
    world.model.register_forward_hook(lambda *_, cycle=world.model: None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        world.step() + local
    for _ in range(3):
        graph.replay()
    blocks = {it.data_ptr() for it in (local, world.table, *world.model.parameters())}
    model = weakref.ref(world.model)
    del world, local
    gc.collect()
    segments = torch.cuda.memory_snapshot()
    assert model() is None
    assert not blocks & {
        it["address"] for all in segments for it in all["blocks"] if it["state"] != "inactive"
    }
    witnesses, graph = _core.counters()["alive"]["witnesses"], weakref.ref(graph)
    assert graph() is None and _core.counters()["alive"]["witnesses"] <= witnesses


@pytest.mark.parametrize("compiles", [False, True])
def test_the_captured_kernels_are_those_of_stock(compiles):
    world = World()
    step = torch.compile(world.model.tail) if compiles else world.model
    logs = []
    for is_guarded in (False, False, True):
        tripguard.enable(cuda_graphs=is_guarded)
        graph = captured(lambda: graph_cases.triton_add(step(world.x), world.table))
        take_log()
        graph.replay()
        logs.append(take_log())
    assert logs[1] == logs[2] and len(logs[2]) > 3
    assert tripguard.stats().recompiles == 0


def test_graphs_of_one_model_share_a_witness_and_their_replays_run_no_walk():
    world, pool = World(), torch.cuda.graph_pool_handle()
    inputs = [new(size, 8) for size in range(1, 9)]
    before = _core.counters()["alive"]["witnesses"]
    graphs = [captured(lambda x=x: world.model(x), pool=pool) for x in inputs]
    for graph in graphs:
        graph.replay()
    assert _core.counters()["alive"]["witnesses"] == before + 1
    fast = tripguard.stats().fast_checks
    for graph in graphs:
        if sys.version_info >= (3, 12):  # 3.11 cannot tell which key of a dict has been written
            world.model.served = graph
        graph.replay()
    assert tripguard.stats().fast_checks == fast + len(graphs)
    del inputs[3]
    assert [raises(it) for it in graphs] == [index == 3 for index in range(8)]


def test_a_graph_captured_after_a_change_does_not_share_the_old_assumptions():
    world = World()
    old = captured(world.step)
    world.model.train()
    fresh = captured(world.step)
    assert (raises(old), raises(fresh)) == (True, False)
    world.model.eval()
    assert (raises(old), raises(fresh)) == (False, True)


def test_an_allocator_that_cannot_list_a_pool(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    monkeypatch.setattr(torch.cuda, "memory_snapshot", None)
    world, add = World(), graph_cases.compiled_add
    graph = captured(lambda: world.kept.append(add(world.step(), world.x) * 2))
    world.kept.clear()
    assert not raises(graph)
    world.drop_table()
    assert raises(graph)


def test_a_replay_inside_compiled_code():
    graph = captured((world := World()).step)
    step = torch.compile(lambda x: (graph.replay(), x + 1), backend="eager")
    for _ in range(3):
        step(world.x)
    world.drop_table()
    with pytest.raises(tripguard.StaleGraphError):
        step(world.x)


def test_memory_of_another_pool_counts():
    world = World()
    first = captured(lambda: setattr(world, "table", world.x + 1))
    same, other = captured(world.step, pool=first.pool()), captured(world.step)
    world.drop_table()
    assert [raises(it) for it in (first, same, other)] == [False, False, True]


@torch.enable_grad()
def test_graphed_callables():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).cuda()
    model, function = torch.cuda.make_graphed_callables(
        (model, lambda x: x * 2), ((new(),), (new().requires_grad_(),))
    )
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        function(model(new())).sum().backward()
        optimizer.step()

    model.register_forward_hook(hook)  # it runs outside the graph
    for mode in (True, False, True, True):
        model.train(mode)
        step()
    loss = model(new()).sum()
    model[2].weight.data = new(8, 8)
    for work in (loss.backward, step):
        with pytest.raises(tripguard.StaleGraphError, match=r"model\[2\].weight"):
            work()


def test_inductors_own_graphs_are_left_to_it(monkeypatch):
    monkeypatch.setattr(_core, "Recording", None)
    world = World()
    step = torch.compile(world.model.tail, mode="reduce-overhead")
    for _ in range(2):
        for _ in range(4):
            take_log()
            step(world.x)
        assert any("replay" in it for it in take_log())
        world.model.tail[2].weight.data = new(8, 8)


@pytest.mark.slow
def test_code_that_inductor_wraps_in_cpp():
    world, add = World(), torch.compile(lambda a, b: a + b, options={"cpp_wrapper": True})
    graph = captured(lambda: add(world.x, world.table))
    assert not raises(graph)
    world.drop_table()
    assert raises(graph)


def test_it_is_on_only_while_it_is_asked_for():
    replay = torch.cuda.CUDAGraph.replay.__wrapped__
    graph = captured((world := World()).step)
    world.drop_table()
    tripguard.enable(cuda_graphs=True, strict=False)
    assert raises(graph)
    tripguard.enable()
    assert torch.cuda.CUDAGraph.replay is replay and not raises(graph)
    tripguard.enable(cuda_graphs=True)
    with pytest.warns(tripguard.TripguardWarning, match="knows nothing of this graph"):
        assert tripguard.graph_changes(graph) == []


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"takes a torch\.cuda\.CUDAGraph, not NoneType"):
        tripguard.graph_changes(None)
    with pytest.raises(TypeError, match="cuda_graphs must be True or False"):
        tripguard.enable(cuda_graphs="yes")
