"""Parameters, buffers and tensor metadata."""

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import Holder, Net, Probe, call, horner, setter, with_grads
from ..registry import case, harmless


@case
def param_unfrozen():
    """A frozen layer becomes trainable."""
    m = Net()
    m.fc1.requires_grad_(False)
    return m, with_grads(m), m.fc1.requires_grad_


@case
def param_all_frozen():
    """Every parameter is frozen, so the output stops requiring grad."""
    m = Net()
    return m, lambda f: call(f).requires_grad, lambda: m.requires_grad_(False)


@case
def param_data_other_dtype():
    """param.data is replaced by a tensor of another dtype."""
    m = Probe()
    return m, call, setter(m.weight, "data", m.weight.data.double())


@case
def param_data_other_shape():
    """param.data is replaced by a tensor of another shape."""
    m = Probe()
    return m, call, setter(m.weight, "data", torch.randn(6, 4))


@case
def param_data_same_metadata():
    """param.data is replaced by new storage with identical metadata."""
    m = Net()
    return m, call, setter(m.fc1.weight, "data", torch.randn(4, 4))


@case
def module_half():
    """module.half() converts the parameters in place."""
    m = Probe()
    return m, call, m.half


@case
def module_double_input_unchanged():
    """module.double() makes the unchanged float32 input an error."""
    m = Net()
    return m, call, m.double


@case
def param_transposed_in_place():
    """t_() swaps the strides of a square parameter."""
    m = Probe()
    return m, call, m.weight.t_


@case
def param_resized_in_place():
    """resize_() shrinks a parameter without moving its storage."""
    m = Probe()
    return m, call, lambda: m.weight.resize_(2, 4)


@case
def param_swap_tensors():
    """swap_tensors puts another tensor behind the same Python object."""
    m = Probe()
    other = nn.Parameter(torch.randn(3, 4).double(), requires_grad=False)
    return m, call, lambda: torch.utils.swap_tensors(m.weight, other)


@case
def load_state_dict_assign():
    """load_state_dict(assign=True) installs a parameter of another dtype."""
    m = Probe()
    state = {"weight": torch.randn(4, 4).double()}
    return m, call, lambda: m.load_state_dict(state, assign=True)


@case
def param_set_to_none():
    """A bias is removed."""
    m = Net()
    return m, call, setter(m.fc2, "bias", None)


@case
def param_python_attribute():
    """A plain attribute stored on a parameter changes."""
    w = nn.Parameter(torch.randn(4))
    w.gain = 2
    return Holder(w, lambda x, s: x * s * s.gain), call, setter(w, "gain", 3)


@case
def param_grad_appears():
    """A parameter's grad goes from None to a tensor."""
    w = nn.Parameter(torch.randn(4))
    m = Holder(w, lambda x, s: x + 1 if s.grad is None else x + s.grad)
    return m, call, setter(w, "grad", torch.randn(4))


@case
def weights_tied():
    """Two layers start sharing a weight."""
    m = Net()
    return m, with_grads(m), setter(m.fc2, "weight", m.fc1.weight)


@case
def weights_tied_identity_branch():
    """Code that tests whether two parameters are one object sees them tied."""
    net = Net()
    m = Holder(net, lambda x, s: x + 1 if s.fc1.weight is s.fc2.weight else x - 1)
    return m, call, setter(net.fc2, "weight", net.fc1.weight)


def tied_under(compute):
    net = Net()
    m = Holder(net, lambda x, s: compute(x, s.fc1.weight, s.fc2.weight))
    return m, call, setter(net.fc2, "weight", net.fc1.weight)


@case
def weights_tied_under_a_composite_kernel():
    library = torch.library.Library("tied", "DEF")
    library.define("pick(Tensor x, Tensor a, Tensor b) -> Tensor")
    library.impl("pick", lambda x, a, b: x * (2 if a is b else 3), "CompositeImplicitAutograd")
    model, run, tie = tied_under(lambda x, a, b: torch.ops.tied.pick(x, a, b))
    return model, run, lambda: library and tie()


@harmless
def weights_tied_under_plain_operators():
    return tied_under(lambda x, a, b: (x @ a.float().t()).add_(torch.nn.functional.linear(x, b[:]).relu()))


@case
def buffer_replaced():
    """A buffer is replaced by one of another dtype."""
    m = Net()
    return m, call, setter(m, "shift", torch.arange(4).double())


@case
def buffer_registered():
    """A module whose buffers are iterated over gains one."""
    net = Net()
    m = Holder(net, lambda x, s: horner(x, s.buffers()))
    return m, call, lambda: net.register_buffer("extra", torch.ones(4))


@case
def param_static_address_other_shape():
    """A tensor that is marked as static, and so matched by identity, changes its shape."""
    m = Probe()
    torch._dynamo.mark_static_address(m.weight, guard=True)
    return m, call, setter(m.weight, "data", torch.randn(6, 4))
