"""CUDA programs. A scene sets one up, and returns its step, which is then repeated.

What a step returns is compared too: a tensor by its device and shape, and anything else by its text.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SCENES = {}
with_cuda_graphs = functools.partial(torch.compile, mode="reduce-overhead")


def scene(function):
    SCENES[function.__name__] = function
    return function


def network(device="cuda"):
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 64)).to(device)


def empty(*shape, device="cuda", **options):
    return torch.empty(*shape, device=device, **options)


def batch(device="cuda"):
    return empty(512, 64, device=device)


def training(forward, model, device="cuda"):
    def step():
        model.zero_grad()
        forward(batch(device)).sum().backward()

    return step


@scene
def infer():
    compiled = torch.compile(network().eval())
    return torch.no_grad()(lambda: compiled(batch()))


@scene
def infer_graphed():
    compiled = with_cuda_graphs(network().eval())
    return torch.inference_mode()(lambda: compiled(batch()))


@scene
def train():
    model = network()
    return training(torch.compile(model), model)


@scene
def train_graphed():
    model = network()
    return training(with_cuda_graphs(model), model)


@scene
def second_device_graphed():
    model = network("cuda:1")
    return training(with_cuda_graphs(model), model, "cuda:1")


@scene
def autocast_graphed():
    model = network()
    return training(torch.autocast("cuda", torch.bfloat16)(with_cuda_graphs(model)), model)


@scene
def graph_break_graphed():
    model = network()

    def forward(x):
        y = model(x).sin()
        torch._dynamo.graph_break()
        return model(y).cos()

    return training(with_cuda_graphs(forward), model)


@scene
def partition_graphed():
    """The trip to the CPU splits the CUDA graph in two."""
    model = network()
    return training(with_cuda_graphs(lambda x: model(model(x).cpu().cuda() + 1)), model)


@scene
def overwritten_output_graphed():
    """PyTorch refuses to read a result that a later replay has overwritten."""
    compiled = with_cuda_graphs(lambda x: x.sin() + 1)

    def step():
        first, _second = compiled(empty(64)), compiled(empty(64))
        try:
            return first + 1
        except RuntimeError as error:
            return "overwritten" in str(error)

    return step


@scene
def new_weights_graphed():
    model = network().eval()
    compiled, steps, retired = with_cuda_graphs(model), itertools.count(1), []

    @torch.no_grad()
    def step():
        if next(steps) % 4 == 0:
            retired.append(model[0].weight)  # so that the new one has another address
            model[0].weight = nn.Parameter(empty(256, 64))
        return compiled(batch())

    return step


@scene
def key_value_cache_graphed():
    cache, position = empty(8, 64), torch.tensor([1]).cuda()
    torch._dynamo.mark_static_address(cache)

    @with_cuda_graphs(fullgraph=True)
    def append(x, position):
        cache.index_copy_(0, position, x)
        return cache.sum(0)

    def step():
        append(empty(1, 64), position)
        return cache._version

    return step


@scene
def misaligned():
    """The kernel was compiled for aligned inputs, so others are copied in, and back out."""
    compiled, steps = torch.compile(lambda x, y: x.add_(y) * y), itertools.count(1)

    def step():
        number = next(steps)
        start = number % 2 if number > 5 else 0
        return compiled(empty(65)[start : start + 64], empty(65)[start : start + 64])

    return step


@scene
def dynamic_shapes_graphed():
    model = network()
    compiled, rows = with_cuda_graphs(model, dynamic=True), itertools.cycle((32, 16))

    def step():
        model.zero_grad()
        compiled(empty(next(rows), 64)).sum().backward()

    return step


@scene
def changing_float():
    compiled, scales = torch.compile(lambda x, scale: x * scale + 1), itertools.count(1.5)
    return lambda: compiled(empty(64), next(scales))


def on_two_streams_in_turn(step):
    streams = itertools.cycle((None, torch.cuda.Stream()))

    def switching():
        with torch.cuda.stream(next(streams)):
            return step()

    return switching


@scene
def side_stream():
    return on_two_streams_in_turn(train())


@scene
def traced_streams():
    model, side = network(), torch.cuda.Stream()

    def forward(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = model(x).sin()
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    return training(torch.compile(forward), model)


@scene
def traced_event():
    @torch.compile
    def compiled(x):
        event = torch.cuda.current_stream().record_event()
        y = x.sin()
        event.wait()
        return y

    return lambda: compiled(empty(64))


@scene
def manual_capture():
    compiled, x = torch.compile(network().eval()), batch()

    @torch.no_grad()
    def step():
        compiled(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            compiled(x)
        graph.replay()

    return step


@scene
def inner_checkpoint_graphed():
    model = network()
    return training(with_cuda_graphs(lambda x: checkpoint(model, x, use_reentrant=False)), model)


@scene
def outer_checkpoint():
    model = network()
    compiled = torch.compile(model)
    return training(lambda x: checkpoint(compiled, x, use_reentrant=False), model)


@scene
def two_devices():
    first, second = network("cuda:0"), network("cuda:1")
    step = training(torch.compile(lambda x: second(first(x).to("cuda:1"))), nn.ModuleList([first, second]))
    # With a thread for each device, the order of the log would be a race.

    def on_this_thread():
        with torch.autograd.set_multithreading_enabled(False):  # as a decorator it would stay off for good
            return step()

    return on_this_thread


@scene
def attention():
    query = empty(2, 4, 64, 64, dtype=torch.half, requires_grad=True)
    compiled = torch.compile(lambda q: F.scaled_dot_product_attention(q, q * 2, q + 1))

    def step():
        query.grad = None
        compiled(query).sum().backward()

    return step


def optimizing(compile_):
    """Dynamo moves the optimizer's state to the GPU, and marks it as static. The step reports on that."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    compiled = compile_(lambda: optimizer.step())

    def step():
        compiled()
        state = [it for of_one in optimizer.state.values() for it in of_one.values()]
        marks = [(str(it.device), getattr(it, "_dynamo_static_input_type", None)) for it in state]
        return optimizer.param_groups[0]["capturable"], marks

    return step


@scene
def adamw():
    return optimizing(torch.compile)


@scene
def adamw_graphed():
    return optimizing(with_cuda_graphs)


@scene
def constant_graphed():
    compiled = with_cuda_graphs(lambda x: x + torch.tensor([float(it) for it in range(64)], device="cuda"))
    return lambda: compiled(empty(64))


def overriding(compile_, **passes):
    model = network()

    def forward(x):
        with torch._dynamo.override_cudagraphs(**passes):
            return model(x)

    return training(compile_(forward), model)


@scene
def override_on():
    return overriding(torch.compile, fwd=True, bwd=True)


@scene
def override_off():
    return overriding(with_cuda_graphs, fwd=False)


@scene
def override_backward_off():
    return overriding(with_cuda_graphs, fwd=True, bwd=False)


@scene
def threads_graphed():
    compiled = with_cuda_graphs(network().eval())

    @torch.no_grad()
    def work():
        for _ in range(6):
            compiled(batch())

    def step():
        with ThreadPoolExecutor() as new_thread:
            new_thread.submit(work).result()

    return step


@scene
def large_vocabulary():
    """The backward pass reuses the memory of the saved logits."""
    with torch.device("cuda"):
        head, labels = nn.Linear(64, 32000, bias=False).bfloat16(), torch.empty(2048, dtype=torch.long)
    compiled = torch.compile(lambda x: F.cross_entropy(head(x), labels))

    def step():
        head.zero_grad()
        compiled(empty(2048, 64, dtype=torch.bfloat16)).backward()

    return step


@scene
def current_device(device=1):
    """The graph names no device. The cold start plays this with another one current than the warm start."""
    compiled = torch.compile(lambda size: torch.ones(size, size, device="cuda").tril())

    def step():
        with torch.cuda.device(device):
            return compiled(8)

    return step
