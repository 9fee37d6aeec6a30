"""Changes after the capture of a CUDA graph. A case's name says whether the next replay must raise.

Each is given a `World`, and returns the function to capture and the change. They run on a real GPU too, where
no stale graph is launched:

cd tests && python -m null_gpu.graph_cases
"""

import gc
import sys
import threading

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor

import tripguard

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def new(*shape):
    return torch.zeros(shape or (4, 8), device="cuda")


@triton.jit
def add_kernel(left, right, out, count: tl.constexpr):
    at = tl.arange(0, count)
    tl.store(out + at, tl.load(left + at) + tl.load(right + at))


def triton_add(left, right):
    add_kernel[(1,)](left, right, out := torch.empty_like(left), 32)
    return out


def alias(tensor):
    """A tensor with just the address of another, as `at::from_blob` makes."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.tail = nn.Sequential(nn.LeakyReLU(), nn.Dropout(), nn.Linear(8, 8, bias=False))
        self.idle = nn.Sequential(nn.Linear(8, 8), self.tail[0])
        self.idle[0].weight = self.layers[0].weight
        self.borrowed = nn.Linear(8, 8)
        self.spare = nn.Parameter(torch.zeros(8))
        self.adapter = None
        self.register_buffer("scale", torch.ones(8))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        if self.adapter is not None:
            x = self.adapter(x)
        return self.tail(x) * self.scale + self.borrowed.bias


def net():
    with torch.device("cuda"):
        return Net().eval()


class World:
    def __init__(self):
        self.model, self.x, self.table, self.kept = net(), new(), new(), []

    def step(self):
        return self.model(self.x) + self.table

    def keep(self):
        """Whatever is replaced from now on stays alive."""
        self.kept += [*self.model.modules(), *self.model.state_dict().values()]

    def drop_table(self):
        self.table = new()


def hook(*_):
    return None


def _swap_weights(w):
    first, second = w.model.layers
    first.weight, second.weight = second.weight, first.weight


def _to_buffer(w):
    weight = w.model.tail[2]._parameters.pop("weight")
    w.model.tail[2].register_buffer("weight", weight.data)


def _replace_twice(w):
    w.kept.clear()
    w.model.tail[1] = None
    w.model.tail[1] = nn.Dropout().eval()  # very likely at the old one's address


def _free_and_reuse(w):
    w.table = None
    w.kept += [new() for _ in range(50)]


# Changes to a model, all of whose tensors and modules are kept alive.
STALE = {
    "weight_replaced": lambda w: setattr(w.model.layers[1], "weight", nn.Parameter(new(8, 8))),
    "data_assigned": lambda w: setattr(w.model.layers[1].weight, "data", new(8, 8)),
    "weight_set": lambda w: w.model.layers[1].weight.set_(new(8, 8)),
    "weight_transposed": lambda w: w.model.layers[1].weight.t_(),
    "weight_reinterpreted": lambda w: setattr(w.model, "scale", w.model.scale.view(torch.int32)),
    "weight_narrowed": lambda w: setattr(w.model, "scale", w.model.scale[:4]),
    "weights_exchanged": _swap_weights,
    "tensors_swapped": lambda w: torch.utils.swap_tensors(w.model.scale, new(8)),
    "weight_deleted": lambda w: delattr(w.model.layers[1], "weight"),
    "bias_given": lambda w: setattr(w.model.tail[2], "bias", nn.Parameter(new(8))),
    "bias_of_a_module_that_is_not_called": lambda w: setattr(w.model.borrowed.bias, "data", new(8)),
    "buffer_replaced": lambda w: setattr(w.model, "scale", new(8)),
    "model_converted": lambda w: w.model.half(),
    "model_offloaded": lambda w: w.model.cpu(),
    "weight_parametrized": lambda w: parametrize.register_parametrization(
        w.model.layers[1], "weight", nn.Tanh()
    ),
    "storage_emptied": lambda w: w.model.scale.untyped_storage().resize_(0),
    "input_grown": lambda w: w.x.resize_(4096, 8),
    "input_dropped": lambda w: setattr(w, "x", None),
    "address_reused": _free_and_reuse,
    "activation_replaced": lambda w: w.model.tail.__setitem__(0, nn.ReLU().eval()),
    "module_replaced_twice": _replace_twice,
    "layer_appended": lambda w: w.model.layers.append(nn.Linear(8, 8)),
    "step_appended": lambda w: w.model.tail.append(nn.ReLU()),
    "layer_deleted": lambda w: w.model.layers.__delitem__(1),
    "adapter_given": lambda w: setattr(w.model, "adapter", nn.ReLU()),
    "pre_hook_added": lambda w: w.model.layers[0].register_forward_pre_hook(hook),
    "hook_without_parameters": lambda w: w.model.tail[0].register_forward_hook(hook),
    "global_hook_added": lambda w: w.kept.append(nn.modules.module.register_module_forward_hook(hook)),
    "dropout_turned_on": lambda w: w.model.tail[1].train(),
}
HARMLESS = {
    "loaded_in_place": lambda w: w.model.load_state_dict(net().state_dict()),
    "own_tensors_assigned": lambda w: w.model.load_state_dict(w.model.state_dict(), assign=True),
    "parameter_over_an_alias": lambda w: setattr(
        w.model.layers[1], "bias", nn.Parameter(alias(w.model.layers[1].bias))
    ),
    "parameter_made_a_buffer": _to_buffer,
    "swapped_with_its_own_view": lambda w: torch.utils.swap_tensors(w.model.scale, w.model.scale.detach()),
    "frozen": lambda w: w.model.requires_grad_(False),
    "moved_to_where_it_is": lambda w: w.model.to("cuda", torch.float32),
    "mode_switched_back": lambda w: w.model.train().eval(),
    "hook_removed_again": lambda w: w.model.layers[0].register_forward_hook(hook).remove(),
    "idle_part_replaced": lambda w: setattr(w.model, "idle", nn.ReLU()),
    "idle_part_hooked_and_trained": lambda w: w.model.idle[0].train().register_forward_hook(hook),
    "idle_part_untied": lambda w: setattr(w.model.idle[0], "weight", nn.Parameter(new(8, 8))),
    "hook_on_a_module_that_is_not_called": lambda w: w.model.borrowed.register_forward_hook(hook),
    "unused_parameter_replaced": lambda w: setattr(w.model, "spare", nn.Parameter(new(8))),
    "part_added": lambda w: setattr(w.model, "probe", nn.Linear(8, 8)),
    "model_dropped_while_its_tensors_stay": lambda w: (
        setattr(w, "model", None),
        w.kept.__setitem__(slice(None), [it for it in w.kept if torch.is_tensor(it)]),
    ),
    "input_replaced_by_its_view": lambda w: setattr(w, "x", w.x[:2]),
}


def _add_changes(verdict, changes):
    for name, change in changes.items():

        def eager(w, change=change):
            return w.step, lambda: (w.keep(), change(w))

        def compiled(w, change=change):
            return torch.compile(lambda: w.step(), backend="eager"), lambda: (w.keep(), change(w))

        CASES[f"{verdict}_{name}"], CASES[f"{verdict}_{name}_in_compiled_code"] = eager, compiled


_add_changes("stale", STALE)
_add_changes("harmless", HARMLESS)


def _on_another_thread(w):
    stream = torch.cuda.current_stream()

    def work():
        with torch.cuda.stream(stream):
            w.x * w.table

    (thread := threading.Thread(target=work)).start()
    thread.join()


def _on_a_side_stream(w):
    w.side = side = getattr(w, "side", None) or torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        product = w.model.layers[0](w.x * w.table)
    torch.cuda.current_stream().wait_stream(side)
    return product + 1


def _backward(w):
    with torch.enable_grad():
        leaf = w.x.detach().requires_grad_()
        leaf.register_hook(lambda grad: grad * w.table)
        (leaf * 2).sum().backward()


@torch.library.custom_op("graph_cases::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: list[torch.Tensor]) -> torch.Tensor:
    return torch.empty_like(x)  # as far as PyTorch can see, an extension's kernel does no more


compiled_add = torch.compile(lambda a, b: a + b)

# Ways to use a tensor that no module holds.
USES = {
    "in_a_list": lambda w: torch.cat([w.x, w.table]),
    "in_a_foreach": lambda w: torch._foreach_add_([w.x], [w.table]),
    "as_an_output": lambda w: torch.neg(w.x, out=w.table),
    "through_a_view": lambda w: w.table.t()[2:].contiguous(),
    "through_data": lambda w: w.table.data + 1,
    "through_an_alias": lambda w: alias(w.table) + 1,
    "through_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.table)) + 1,
    "in_a_subclass": lambda w: TwoTensor(w.x, w.table) + 1,
    "by_a_custom_operator": lambda w: scaled(w.x, [w.table]),
    "by_triton": lambda w: triton_add(w.x, w.table),
    "by_triton_reinterpreted": lambda w: triton_add(w.x, triton.reinterpret(w.table, tl.int32)),
    "by_inductor": lambda w: compiled_add(w.x, w.table),
    "on_a_side_stream": _on_a_side_stream,
    "on_another_thread": _on_another_thread,
    "in_a_backward_pass": _backward,
}
for _name, _use in USES.items():
    CASES[f"stale_tensor_used_{_name}"] = lambda w, use=_use: (lambda: use(w), w.drop_table)


@case
def stale_index(w):
    w.table = w.table.long()
    return lambda: w.x[:, w.table], w.drop_table


@case
def stale_pinned_source(w):
    w.table = torch.zeros(4, 8).pin_memory()
    return lambda: w.x.copy_(w.table, non_blocking=True), w.drop_table


@case
def stale_owner_freed_while_its_alias_lives(w):
    borrowed = alias(w.table)
    return lambda: borrowed + 1, w.drop_table


@case
def stale_storage_shrunk_at_the_same_address(w):
    return w.step, lambda: w.table.untyped_storage().resize_(0).resize_(8)


@case
def stale_hook_removed(w):
    return w.step, w.model.layers[0].register_forward_hook(hook).remove


@case
def stale_hook_exchanged(w):
    handle = w.model.layers[0].register_forward_hook(hook)
    return w.step, lambda: (handle.remove(), w.model.layers[0].register_forward_hook(hook))


@case
def stale_mode_when_forward_is_called_directly(w):
    return lambda: w.model.tail[1].forward(w.x), w.model.train


@case
def stale_weight_used_without_a_call(w):
    return lambda: w.x @ w.model.borrowed.weight, lambda: (w.keep(), w.model.borrowed.half())


@case
def stale_tensor_inside_a_parameter(w):
    w.model.scale = TwoTensor(new(8), new(8))
    return w.step, lambda: (w.kept.append(w.model.scale.b), setattr(w.model.scale, "b", new(8)))


@case
def stale_hook_in_a_model_that_inductor_compiled(w):
    model = torch.compile(w.model.tail)
    return lambda: model(w.x), lambda: w.model.tail[0].register_forward_hook(hook)


def _sum_of(w, container, members):
    w.model.terms = container
    return lambda: [w.x + it for it in members(w.model.terms)]


@case
def stale_parameter_appended(w):
    return _sum_of(w, nn.ParameterList([new()]), iter), lambda: w.model.terms.append(new())


@case
def stale_parameter_appended_in_compiled_code(w):
    step, change = stale_parameter_appended(w)
    return torch.compile(step, backend="eager"), change


@case
def stale_parameter_added_to_a_dict(w):
    step = _sum_of(w, nn.ParameterDict({"a": new()}), nn.ParameterDict.values)
    return step, lambda: w.model.terms.update({"b": new()})


@case
def harmless_parameter_added_beside_the_one_that_is_looked_up(w):
    step = _sum_of(w, nn.ParameterDict({"a": new()}), lambda it: [it["a"]])
    return step, lambda: w.model.terms.update({"b": new()})


def _flatten(model):
    """Put all weights into one buffer."""
    parameters = list(model.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters), parameters)


@case
def stale_weight_in_a_flat_buffer_that_is_used_without_a_call(w):
    _flatten(w.model)
    return w.step, lambda: setattr(w.model.borrowed.bias, "data", new(8))


@case
def harmless_unused_weights_in_a_flat_buffer(w):
    _flatten(w.model)
    return w.step, lambda: [
        setattr(it, "data", it.clone()) for it in (w.model.spare, w.model.borrowed.weight)
    ]


@case
def stale_hook_on_the_wrapper_of_a_compiled_model(w):
    model = torch.compile(w.model, backend="eager")
    return lambda: [model(w.x) for _ in range(3)], lambda: model.register_forward_hook(hook)


@case
def stale_mode_of_a_model_that_is_compiled_in_place(w):
    w.model.compile(backend="eager")
    return w.step, w.model.tail[1].train


def _training(w):
    optimizer = torch.optim.Adam(w.model.parameters(), capturable=True)

    def step():
        with torch.enable_grad():
            optimizer.zero_grad(set_to_none=False)
            w.step().sum().backward()
        optimizer.step()

    return step, optimizer


@case
def stale_gradients_set_to_none(w):
    step, optimizer = _training(w)
    return step, optimizer.zero_grad


@case
def stale_optimizer_state_cleared(w):
    step, optimizer = _training(w)
    return step, optimizer.state.clear


@case
def harmless_eager_training_steps(w):
    step, _ = _training(w)
    return step, step


@case
def harmless_template_dropped(w):
    return lambda: (
        torch.zeros_like(w.table),
        w.table.new_ones(3),
        w.x.type_as(w.table),
        w.x.view_as(w.table),
        w.table[0],
    ), w.drop_table


@case
def harmless_host_scalar_dropped(w):
    w.table = torch.tensor(2.0)
    return lambda: w.x * w.table, w.drop_table


@case
def harmless_output_dropped(w):
    return lambda: w.kept.append(w.step()), w.kept.clear


@case
def harmless_buffer_that_the_capture_computes(w):
    w.model.register_forward_hook(lambda module, _, y: module.register_buffer("last", y + 1))
    return w.step, w.step


@case
def harmless_alias_dropped(w):
    w.kept.append(w.table)
    w.table = alias(w.table)
    return w.step, w.drop_table


@case
def harmless_dlpack_alias_dropped(w):
    w.kept.append(w.table)
    w.table = torch.from_dlpack(w.table)
    return w.step, w.drop_table


@case
def harmless_temporary_container(w):
    return lambda: w.model.tail[:2](w.x), gc.collect


@case
def harmless_work_of_another_thread(w):
    def step():
        (thread := threading.Thread(target=lambda: w.table.add_(1))).start()
        thread.join()
        return w.x + 1

    return step, w.drop_table


def captured(function, **options):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local", **options):
        function()
    return graph


def raises(graph):
    try:
        graph.replay()
    except tripguard.StaleGraphError:
        return True
    return False


@torch.no_grad()
def verdicts(name):
    """Whether each of some replays raises: four before the change, which arm a witness, and four after it."""
    world = World()
    function, change = CASES[name](world)
    graph = captured(function)
    before = [raises(graph) for _ in range(4)]
    torch.cuda.synchronize()
    try:
        change()
        gc.collect()
        is_stale = bool(tripguard.graph_changes(graph))
        # A graph that is wrongly let through must not run on a real GPU.
        return before + [
            raises(graph) if is_stale or name.startswith("harmless") else False for _ in range(4)
        ]
    finally:
        nn.modules.module._global_forward_hooks.clear()
        torch.compiler.reset()


def expected(name):
    return [False] * 4 + [name.startswith("stale")] * 4


def main():
    tripguard.enable(cuda_graphs=True)
    gc.freeze()
    failed = [name for name in sys.argv[1:] or CASES if verdicts(name) != expected(name)]
    print(*failed, f"{len(sys.argv[1:] or CASES) - len(failed)} passed, {len(failed)} failed", sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
