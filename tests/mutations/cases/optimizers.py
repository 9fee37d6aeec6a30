"""Optimizers."""

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import item_setter, setter, stepper, two_params
from ..registry import case


@case
def optimizer_lr_changed():
    """The learning rate of a parameter group changes."""
    params = two_params()
    opt = torch.optim.SGD(params, lr=0.1)
    return *stepper(params, opt), item_setter(opt.param_groups[0], "lr", 0.5)


@case
def optimizer_group_added():
    """A parameter group is added."""
    params = two_params()
    opt = torch.optim.SGD(params[:1], lr=0.1)
    return *stepper(params, opt), lambda: opt.add_param_group({"params": params[1:]})


@case
def optimizer_state_cleared():
    """The optimizer's state is thrown away."""
    params = two_params()
    opt = torch.optim.SGD(params, lr=0.1, momentum=0.9)
    return *stepper(params, opt), opt.state.clear


@case
def optimizer_grad_dropped():
    """One parameter's grad becomes None."""
    params = two_params()
    opt = torch.optim.SGD(params, lr=0.1)
    return *stepper(params, opt), setter(params[1], "grad", None)


@case
def optimizer_grad_appears():
    """A parameter that had no grad gets one."""
    params = two_params()
    step, run = stepper(params, torch.optim.SGD(params, lr=0.1))
    params[1].grad = None
    return step, run, setter(params[1], "grad", torch.ones(4))


@case
def optimizer_parameters_converted():
    """The parameters of a compiled optimizer are converted to another dtype."""
    params = two_params()
    step, run = stepper(params, torch.optim.SGD(params, lr=0.1, foreach=True))

    def mutate():
        for p in params:
            p.data, p.grad.data = p.data.double(), p.grad.double()

    return step, run, mutate


@case
def optimizer_parameter_restrided():
    """A parameter of a compiled optimizer is given other strides."""
    params = [nn.Parameter(torch.randn(4, 4))]
    step, run = stepper(params, torch.optim.SGD(params, lr=0.1, foreach=True))
    return step, run, lambda: setattr(params[0], "data", params[0].data.t())


@case
def optimizer_grad_restrided():
    """A gradient is replaced by one with other strides."""
    params = [nn.Parameter(torch.randn(4, 4))]
    step, run = stepper(params, torch.optim.SGD(params, lr=0.1, foreach=True))
    return step, run, lambda: setattr(params[0], "grad", params[0].grad.clone().t())


@case
def optimizer_init_group_replaced():
    """The method that collects a group's parameters, which Dynamo runs without tracing, is replaced."""
    params = two_params()
    opt = torch.optim.SGD(params, lr=0.1)
    return *stepper(params, opt), setter(torch.optim.SGD, "_init_group", lambda *_: False)
