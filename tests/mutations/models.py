"""Small models, and ways to call and change them, that many cases share."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(4, 4)
        self.act = nn.Tanh()
        self.fc2 = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))
        self.gain = 2

    def finish(self, x):
        return x * self.gain

    def forward(self, x):
        return self.finish(self.fc2(self.act(self.fc1(x))) + self.shift)


class Probe(nn.Module):
    """Its output depends on the metadata of its weight as well as the values."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4), requires_grad=False)

    def forward(self, x):
        w = self.weight
        y = x.to(w.dtype) @ w.t() / w.shape[0]
        return y if w.is_contiguous() else -y


class Holder(nn.Module):
    """Computes ``rule(x, state)`` with ``state`` kept as a module attribute."""

    def __init__(self, state, rule):
        super().__init__()
        self.state = state
        self.rule = rule

    def forward(self, x):
        return self.rule(x, self.state)


class Config:
    def __init__(self, gain=2):
        self.gain = gain

    def apply(self, x):
        return x * self.gain


def sample(rows=2):
    return torch.linspace(-1, 2, rows * 4).reshape(rows, 4)


def call(f):
    return f(sample())


def with_grads(model):
    def run(f):
        model.zero_grad()
        x = sample().requires_grad_()
        y = f(x)
        y.sum().backward()
        return y, x.grad, [p.grad for p in model.parameters()]

    return run


def setter(obj, name, value):
    return lambda: setattr(obj, name, value)


def item_setter(container, key, value):
    return lambda: container.__setitem__(key, value)


def times_gain(x, state):
    return x * state.gain


def applied(x, state):
    return state.apply(x)


def horner(x, values):
    for v in values:
        x = x * 2 + v
    return x


def double_output(module, args, output):
    return output * 2


def shift_output(module, args, output):
    return output + 1


def negate_input(module, args):
    return (-args[0],)


def triple_grad_input(module, grad_input, grad_output):
    return (grad_input[0] * 3,)


def stepper(params, opt):
    for p in params:
        p.grad = torch.linspace(1, 2, p.numel()).reshape(p.shape)

    def step():
        opt.step()

    def run(f):
        f()
        return [p.detach().clone() for p in params]

    return step, run


def two_params():
    return [nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))]


def gain_or_one(x, state):
    try:
        return x * state.gain
    except AttributeError:
        return x + 0


def update_then_add(a, b):
    a.mul_(2)
    return a + b
