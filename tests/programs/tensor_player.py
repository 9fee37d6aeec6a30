"""Plays the tensor programs on stock PyTorch and on Tripguard, and compares all that a user could observe.

cd tests && python -m programs.tensor_player [--backend inductor] [--seed FIRST] [--programs COUNT]

With `--device cuda --backend reduce-overhead` it uses that mode of Inductor. On the null GPU, which computes
nothing, it compares what the GPU is asked in place of values.
"""

import argparse
import concurrent.futures
import contextlib
import contextvars
import gc
import itertools
import logging
import re
import sys
import types
import warnings

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tripguard
from integration.harness import fresh_compiler
from null_gpu import stand_in

from .tensor_programs import generate

REPEATS = 7  # the plans take over after a few calls
DEVICE = "cpu"
ON_NULL_GPU = stand_in.is_loaded()
NUMBERS = itertools.count()
CALLER = contextvars.ContextVar("caller", default="nobody")

seen = []
"""What has been observed in this call, in order."""
storages = {}
failing = set()


def watched(name, tensor):
    storages[name] = StorageWeakRef(tensor.untyped_storage())
    return tensor


def look(where):
    alive = sorted(name for name, it in storages.items() if not it.expired())
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE), torch._C._is_view_replay_enabled()
    seen.append((where, alive, modes, CALLER.get()))


@torch.library.custom_op("tripguard_tests::probe", mutates_args=())
def probe(x: torch.Tensor, name: str) -> torch.Tensor:
    """Runs inside a graph, and looks around."""
    look(name)
    if failing:
        raise KeyError(name)
    return watched(name, x.clone(memory_format=torch.contiguous_format))


probe.register_fake(lambda x, name: x.new_empty(x.shape))
probe.register_autograd(lambda _, gradient: (probe(gradient, "gradient"), None))


class Operators(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        seen.append(str(operator))
        return operator(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def saved_hooks():
    def pack(tensor):
        seen.append(("pack", tensor.shape, tensor._is_view(), tensor.requires_grad))
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda it: (seen.append(("unpack", it.shape)), it)[1]
    )


@contextlib.contextmanager
def profiler():
    with torch.autograd.profiler.profile() as profile:
        yield
    seen.append([re.sub(r"(Graph|Region:) \S+", r"\1", it.name) for it in profile.function_events])


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE),
    "saved_hooks": saved_hooks,
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "dispatch_mode": Operators,
    "function_mode": Functions,
    "device": lambda: torch.device(DEVICE),
    "profiler": profiler,
}


def describe(value, others):
    if not torch.is_tensor(value):
        return value

    def among(test):
        return [index for index, it in enumerate(others) if torch.is_tensor(it) and test(it)]

    return {
        "values": None if ON_NULL_GPU else value.detach().float().nan_to_num().tolist(),
        "layout": (type(value), value.dtype, value.stride(), value.storage_offset()),
        "autograd": (value.requires_grad, value.is_leaf, type(value.grad_fn).__name__, value.output_nr),
        "version": None if value.is_inference() else value._version,
        "is": among(lambda it: it is value),
        "base": (value._base is not None, among(lambda it: it is value._base)),
        "storage": among(lambda it: it.untyped_storage() is value.untyped_storage()),
        "attributes": vars(value).copy(),
    }


def run_backward(kind, outputs, leaves):
    roots = [it for it in outputs if torch.is_tensor(it) and it.requires_grad]
    if kind == "none" or not roots:
        return
    loss = sum(it.sum() for it in (roots[:1] if kind == "first_only" else roots))
    if kind == "after_a_write":
        leaves[0].detach().add_(1)
    if kind == "failing":
        failing.add("backward")
    torch.use_deterministic_algorithms(kind == "deterministic")
    if kind == "strided":
        gradients = [it.new_ones(*it.shape, 2)[..., 0] for it in roots]
        torch.autograd.backward(roots, gradients)
    elif kind == "double":
        first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        seen.append([describe(it, ()) for it in first])
        sum(it.sum() for it in first if it is not None).backward()
    elif kind == "in_a_thread":
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
    else:
        for _ in range(2 if kind.startswith("twice") else 1):
            loss.backward(retain_graph=kind == "twice")


def call_once(function, scene, rows):
    torch.manual_seed(rows)
    weight, state = torch.nn.Parameter(torch.randn(3, 3, device=DEVICE)), torch.randn(3, device=DEVICE)
    leaf = torch.randn(2 * rows, 3, requires_grad=scene.requires_grad, device=DEVICE)
    x, given = (leaf * 1).split(rows) if scene.shares_storage else (leaf[:rows] * 1, leaf[rows:] * 1)
    inputs = [watched("x", x), watched("given", given), weight, state]
    del x, given
    if scene.surroundings.endswith("checkpoint"):
        outputs = checkpoint(
            lambda *it: tuple(function(*it)), *inputs, use_reentrant="reent" in scene.surroundings
        )
    else:
        outputs = function(*inputs)
    look("returned")
    seen.append([describe(it, [*inputs, *outputs]) for it in (*inputs, *outputs)])
    del inputs
    leaves = [weight, leaf] if scene.requires_grad else [weight]
    run_backward(scene.backward, outputs, leaves)
    look("after the backward pass")
    seen.append([describe(it.grad, ()) for it in leaves])


def observe(function, scene, rows):
    CALLER.set(f"{rows} rows")
    try:
        with torch.enable_grad(), CONTEXTS.get(scene.surroundings, contextlib.nullcontext)():
            call_once(function, scene, rows)
    except Exception as error:
        seen.append((type(error), re.sub(r"0x\w+", "", str(error))[:120]))
    torch.use_deterministic_algorithms(False)
    look("at the end")
    if ON_NULL_GPU:
        seen.extend(re.sub(r" code=\w+", "", it) for it in stand_in.take_log())
    observed = seen.copy()
    for it in (seen, storages, failing):
        it.clear()
    return observed


def play(program, mode, backend):
    """Gives what was observed in each call, except the first few of a scene, which may compile."""
    name = f"tensor_program{next(NUMBERS)}"
    scope = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    scope.update(torch=torch, probe=probe, checkpoint=checkpoint)
    exec(compile(program.source, f"{name}.py", "exec"), scope)
    calls = []
    with fresh_compiler(mode), torch._dynamo.config.patch(recompile_limit=64):
        options = {"mode": backend} if backend == "reduce-overhead" else {"backend": backend}
        function = torch.compile(scope["target"], **options, dynamic=program.dynamic or None)
        for scene, repeat in itertools.product(program.scenes, range(REPEATS)):
            if ON_NULL_GPU and repeat <= 2:
                gc.collect()  # whether a graph is recorded again depends on which addresses are free
                torch.cuda.empty_cache()
            if repeat >= 2 or ON_NULL_GPU:
                gc.disable()  # when a tensor is freed must not depend on the collector
            observed = observe(function, scene, 4 + (program.dynamic and repeat % 2))
            gc.enable()
            calls += [(scene, observed)] * (repeat >= 2)
    del sys.modules[name]
    return calls


def faults(program, backend, mode="plain"):
    stock, ours = (play(program, it, backend) for it in ("stock", mode))
    for (scene, theirs), (_, mine) in zip(stock, ours, strict=True):
        for expected, found in itertools.zip_longest(theirs, mine):
            if expected != found:
                yield f"{scene}:\n{found}\nbut stock has\n{expected}"


def main():
    global DEVICE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--scenes", type=int, default=6)
    parser.add_argument("--device", default=DEVICE)
    options = parser.parse_args()
    DEVICE = options.device
    if ON_NULL_GPU:  # autograd's thread frees tensors after a pass has ended, in a race with the next call
        torch.autograd.set_multithreading_enabled(False)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Tripguard (failed|leaves)", tripguard.TripguardWarning)
    logging.disable(logging.CRITICAL)
    failed = 0
    for seed in range(options.seed, options.seed + options.programs):
        program = generate(seed, options.scenes)
        if fault := next(faults(program, options.backend), None):
            failed += 1
            print(f"seed {seed}, dynamic={program.dynamic}: {fault}\n{program.source}", flush=True)
    counters = tripguard._core.counters()
    print(f"{counters['planned_graphs']} planned calls and {counters['planned_backwards']} backward passes")
    print(f"{counters['planned_replays']} planned replays of CUDA graphs")
    print(f"{options.programs} programs, of which {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
