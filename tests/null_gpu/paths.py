"""Calls CUDA graphs in changing orders, with outputs that live or die, on stock and on Tripguard.

After each action it compares what the null GPU was asked, any error, and PyTorch's own records of its trees.

    cd tests && python -m null_gpu -m null_gpu.paths [--seed FIRST] [--programs COUNT]
"""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import itertools
import logging
import random
import re
import sys
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch._inductor import config, cudagraph_trees

import tripguard
from integration.harness import fresh_compiler

from .scenes import empty, with_cuda_graphs
from .stand_in import take_log

SLOTS = 3
SETTINGS = {
    "force_cudagraph_sync": True,
    "force_cudagraphs_warmup": True,
    "cudagraph_capture_sizes": (8,),
    "cudagraph_unexpected_rerecord_limit": 0,
}


def plain(x, y, weight, state):
    return [x @ weight]


def two_inputs(x, y, weight, state):
    return [x @ weight, y @ weight]


def views(x, y, weight, state):
    """The outputs that are saved for the backward pass share storage with each other, and with inputs."""
    z = x @ weight
    return [z @ z.t(), z, z.t()]


def writes_state(x, y, weight, state):
    return [state.add_(x.detach()) @ weight]


def writes_input(x, y, weight, state):
    return [x.detach().mul_(2) @ weight]


def with_a_break(x, y, weight, state):
    z = x @ weight
    torch._dynamo.graph_break()
    return [z @ y, z @ weight]


def in_two_partitions(x, y, weight, state):
    return [(x @ weight).cpu().cuda() @ weight]


def dynamic(x, y, weight, state):
    return [x @ weight]


FUNCTIONS = (plain, two_inputs, views, writes_state, writes_input, with_a_break, in_two_partitions, dynamic)


class Action(NamedTuple):
    verb: str
    slot: int = 0
    """Where an output is kept, or which kept one is meant."""
    function: int = 0
    x: str | int = "new"
    y: str | int = "new"
    """A kind of new input, or a slot."""
    weight: int = 0
    setting: str = ""


class Program(NamedTuple):
    functions: list
    trains: bool
    actions: list[Action]


def generate(seed):
    """A few steps, each repeated until it replays, and then mixed."""
    generator = random.Random(seed)
    trains, marks = generator.random() < 0.5, generator.random() < 0.6
    rare = ["keep_view", "keep_storage", "hook", "read", "move_weight", "share_weight", "mark"]
    manners = ["call"] * 12 + ["call_on_a_stream", "call_in_a_thread", "call_with_a_setting"]

    def action():
        verb = generator.choice([*manners, *["drop"] * 5, *["backward"] * 4 * trains, generator.choice(rare)])
        x, y = (generator.choice(["new"] * 4 + [*range(SLOTS)] * 2 + ["odd"]) for _ in range(2))
        x = generator.choice(["misaligned", "expanded", "longer"]) if x == "odd" else x
        slot, function, weight = generator.randrange(SLOTS), generator.randrange(2), generator.randrange(2)
        return Action(verb, slot, function, x, y, weight, generator.choice([*SETTINGS]))

    def step():
        middle = [action() for _ in range(generator.randint(1, 5))]
        ending = [Action("backward", middle[0].slot)] * (trains and generator.random() < 0.8)
        ending += [Action("drop", it) for it in range(SLOTS) if generator.random() < 0.8]
        return [Action("mark")] * marks + [middle[0]._replace(verb="call"), *middle[1:], *ending]

    steps = [step() for _ in range(3)]
    actions = [it for each in steps for it in each * 5]
    for _ in range(25):
        actions += [action() if generator.random() < 0.05 else it for it in generator.choice(steps)]
    return Program(generator.sample(FUNCTIONS, 2), trains, actions)


class Player:
    """Each public method is a verb."""

    def __init__(self, program, pool):
        self.functions = [with_cuda_graphs(it, dynamic=it is dynamic) for it in program.functions]
        self.is_dynamic = [it is dynamic for it in program.functions]
        self.weights = [nn.Parameter(empty(8, 8), requires_grad=program.trains) for _ in range(2)]
        self.state, self.stream, self.pool = empty(8, 8), torch.cuda.Stream(), pool
        torch._dynamo.mark_static_address(self.state, guard=False)
        self.leaf, self.gradient = empty(1, requires_grad=True), empty(1)
        self.kept, self.retired, self.hooks_run = {}, [], 0

    def _input(self, kind, action):
        if torch.is_tensor(found := self.kept.get(kind)) and found.shape == (8, 8):
            return found
        if kind == "longer" and self.is_dynamic[action.function]:
            return empty(16, 8)
        if kind == "expanded":
            return empty(1, 8).expand(8, 8)
        return empty(65)[1:].view(8, 8) if kind == "misaligned" else empty(8, 8)

    def call(self, action):
        inputs = self._input(action.x, action), self._input(action.y, action)
        outputs = self.functions[action.function](*inputs, self.weights[action.weight], self.state)
        self.kept.update(zip(range(action.slot, SLOTS), outputs, strict=False))
        return [(it.shape, it.stride(), it.requires_grad, it._version, it._backward_hooks) for it in outputs]

    def call_on_a_stream(self, action):
        with torch.cuda.stream(self.stream):
            return self.call(action)

    def call_in_a_thread(self, action):
        is_supported = torch.__version__ >= "2.14"
        return self.pool.submit(self.call, action).result() if is_supported else self.call(action)

    def call_with_a_setting(self, action):
        with config.patch({f"triton.{action.setting}": SETTINGS[action.setting]}):
            return self.call(action)

    def backward(self, action):
        if getattr(self.kept.get(action.slot), "requires_grad", False):
            for weight in self.weights:
                weight.grad = None
            try:
                self.kept.pop(action.slot).sum().backward()
            finally:
                # Autograd's thread frees some of a pass after its end. It is done once it has run another.
                torch.autograd.grad(self.leaf.view(1), self.leaf, self.gradient)
        return self.hooks_run

    def mark(self, _):
        torch.compiler.cudagraph_mark_step_begin()

    def drop(self, action):
        self.kept.pop(action.slot, None)

    def read(self, action):
        if torch.is_tensor(found := self.kept.get(action.slot)):
            found.detach().clone()

    def keep_view(self, action):
        if torch.is_tensor(found := self.kept.get(action.slot)):
            self.kept[action.slot] = found[0]

    def keep_storage(self, action):
        if torch.is_tensor(found := self.kept.get(action.slot)):
            self.kept[action.slot] = found.detach().view(-1)

    def hook(self, action):
        def count(_):
            self.hooks_run += 1

        if getattr(self.kept.get(action.slot), "requires_grad", False):
            self.kept[action.slot].register_hook(count)

    def move_weight(self, action):
        self.retired.append(self.weights[action.weight].data)
        self.weights[action.weight].data = empty(8, 8)

    def share_weight(self, action):
        """The weight becomes copy-on-write, so asking for its address moves it."""
        self.retired.append(self.weights[action.weight].detach()._lazy_clone())


def _tree(children):
    """Reading an output's liveness could change it, so only its bookkeeping is shown."""
    return {
        function.id: [
            (
                it.id.id,
                it.expected_dead_indices_before_graph,
                it.expected_dead_indices_after_graph,
                [output is not None and output.grad_fn is not None for output in it.cached_tensor_outputs],
                [reference and reference.extra_ref_check is None for reference in it.outputs_weakrefs],
                _tree(it.children),
            )
            for it in nodes
        ]
        for function, nodes in children.items()
    }


def records():
    """What this thread's manager knows."""
    if (manager := cudagraph_trees.get_manager(0, create_if_none_exists=False)) is None:
        return None
    return {
        "node": manager.current_node and manager.current_node.id,
        "state": (manager.path_state, manager.mode, manager.running_forwards_with_pending_backwards),
        "compile": str(manager.compile_id),
        "is in this generation": manager.current_gen == manager.get_curr_generation(),
        "counts": (manager.debug_fail_counter, manager.debug_checkpointing_counter),
        "trees": _tree(manager.roots),
    }


def observe(player, action):
    take_log()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = getattr(player, action.verb)(action)
        except Exception as error:
            result = type(error), re.sub(r"0x\w+|\d+", "", str(error))[:100]
    return {
        "result": result,
        "warnings": [str(it.message) for it in caught if re.search("CUDAGraphs|Tripguard", str(it.message))],
        "bytes": torch.cuda.memory_allocated() - before,
        "log": [re.sub(r" code=\w+", "", it) for it in take_log()],
        "records": records(),
    }


@contextlib.contextmanager
def no_collections():
    """When an output dies must not depend on the collector."""
    gc.collect()
    torch.cuda.empty_cache()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def play(program, engine):
    with (
        fresh_compiler("stock"),
        torch._dynamo.config.patch(recompile_limit=64),
        no_collections(),
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        if engine == "tripguard":
            tripguard.enable(strict=False)  # strict guards recompile when one of Inductor's settings changes
        player = Player(program, pool)
        observed = [observe(player, it) for it in program.actions]
        pool.submit(cudagraph_trees.reset_cudagraph_trees).result()
        torch._C._set_cached_tensors_enabled(True)  # that turned it off for this thread's trees too
        return observed


def faults(program):
    return differences(functools.partial(play, program), program.actions)


def differences(play_on, actions):
    stock, ours = play_on("stock"), play_on("tripguard")
    if stock != ours:  # the first play may have filled caches, or allocated a workspace for cuBLAS
        stock = play_on("stock")
    for index, action, expected, found in zip(itertools.count(), actions, stock, ours):
        for name in expected:
            if expected[name] != found[name]:
                yield f"action {index}, {action}, {name}:\n{found[name]}\nbut stock has\n{expected[name]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=50)
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    failed = 0
    for seed in range(options.seed, options.seed + options.programs):
        program = generate(seed)
        if fault := next(faults(program), None):
            failed += 1
            print(f"seed {seed}, {[it.__name__ for it in program.functions]}: {fault}", flush=True)
    print(f"{tripguard._core.counters()['planned_replays']} planned replays")
    print(f"{options.programs} programs, of which {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
