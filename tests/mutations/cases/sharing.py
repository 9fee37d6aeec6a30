"""One cache entry, several objects."""

import torch
import torch.utils.checkpoint

from ..models import Config, Holder, Net, call, double_output, horner, item_setter, sample, setter
from ..registry import case


@case
def twin_with_hook_shares_entry():
    """A second module of the same class, hooked from the start, reaches the same entry."""
    first, second = Net(), Net()
    second.fc1.register_forward_hook(double_output)
    blocks = [first]
    return lambda x, m: m(x), lambda f: [f(sample(), m) for m in blocks], lambda: blocks.append(second)


SHARED = Config()
SHARED_TENSOR = torch.ones(4)


def second_argument_changes(fn, first, before, after):
    args = [before]
    return fn, lambda f: f(sample(), first, args[0]), item_setter(args, 0, after)


@case
def objects_become_one():
    """One object is passed for two arguments, and the code tests that with `is`."""
    cfg = Config()
    return second_argument_changes(lambda x, a, b: x + (a is b), cfg, Config(), cfg)


@case
def sentinel_is_passed():
    """An argument becomes the sentinel that it is compared with."""
    sentinel = object()
    return second_argument_changes(lambda x, a, b: x + (a is b), sentinel, object(), sentinel)


@case
def sentinel_is_no_longer_passed():
    """An argument stops being the sentinel that it is compared with."""
    sentinel = object()
    return second_argument_changes(lambda x, a, b: x + (a is b), sentinel, sentinel, object())


@case
def written_object_becomes_read_object():
    """One object is passed for two arguments, and is written through the first."""
    shared = []

    def fn(x, a, b):
        a.gain = 5
        return x * b.gain

    def run(f):
        cfg = Config()
        return f(sample(), cfg, cfg if shared else Config())

    return fn, run, lambda: shared.append(True)


@case
def written_list_becomes_read_list():
    """One list is passed for two arguments, and grows through the first."""
    shared = []

    def fn(x, a, b):
        a.append(5)
        return horner(x, b)

    def run(f):
        values = [1]
        return f(sample(), values, values if shared else [1])

    return fn, run, lambda: shared.append(True)


@case
def argument_stops_being_global():
    """An argument that was also a global becomes another object."""
    return second_argument_changes(lambda x, a, b: x * SHARED.gain + b.gain, None, SHARED, Config(5))


@case
def argument_stops_being_global_tensor():
    """An argument that was also a global becomes another tensor."""
    return second_argument_changes(lambda x, a, b: x * SHARED_TENSOR + b, None, SHARED_TENSOR, torch.zeros(4))


@case
def submodules_become_one():
    """Two layers become one object, which changes what parameters() yields."""
    net = Net()
    return Holder(net, lambda x, s: x * len(list(s.children()))), call, setter(net, "fc2", net.fc1)


@case
def object_joins_list():
    """An argument becomes one of the objects in a list that the code searches."""
    known = [Config(), Config()]
    return second_argument_changes(lambda x, a, b: x + (b in a), known, Config(), known[1])
