"""Instance attributes."""

import dataclasses
import threading
import types

import torch
import torch.utils.checkpoint
from torch import nn

from ..models import Config, Holder, Net, applied, call, gain_or_one, horner, item_setter, setter, times_gain
from ..registry import case


@case
def attr_setattr():
    """A module attribute is assigned."""
    m = Net()
    return m, call, setter(m, "gain", 3)


@case
def attr_dict_item():
    """An attribute is written through __dict__."""
    cfg = Config()
    return Holder(cfg, times_gain), call, lambda: cfg.__dict__.update(gain=3)


@case
def attr_dict_replaced():
    """An object's whole __dict__ is replaced."""
    cfg = Config()
    return Holder(cfg, times_gain), call, setter(cfg, "__dict__", {"gain": 3})


@case
def attr_deleted():
    """Deleting an instance attribute uncovers the class attribute."""

    class WithDefault(Config):
        gain = 5

    cfg = WithDefault()
    return Holder(cfg, times_gain), call, lambda: delattr(cfg, "gain")


@case
def attr_appears():
    """An attribute read by getattr with a default comes into existence."""
    net = Net()
    m = Holder(net, lambda x, s: x * getattr(s, "boost", 1))
    return m, call, setter(net, "boost", 3)


@case
def attr_shadows_submodule():
    """object.__setattr__ hides a registered submodule."""
    m = Net()
    return m, call, lambda: object.__setattr__(m, "act", nn.ReLU())


@case
def attr_shadows_class_attribute():
    """An instance attribute hides the class attribute that was read."""

    class Defaults:
        gain = 2

    cfg = Defaults()
    return Holder(cfg, times_gain), call, setter(cfg, "gain", 3)


@case
def attr_shadows_method():
    """An instance attribute hides a method of a plain object."""
    cfg = Config()
    return Holder(cfg, applied), call, setter(cfg, "apply", torch.sin)


@case
def attr_shadows_module_method():
    """An instance attribute hides a helper method of a module."""
    m = Net()
    return m, call, setter(m, "finish", torch.sin)


@case
def attr_shadows_forward():
    """A submodule's forward is wrapped on the instance."""
    m = Net()
    inner = m.fc1.forward
    return m, call, setter(m.fc1, "forward", lambda x: inner(x) * 2)


def hot_setter_case(cfg):
    def store(value):
        cfg.gain = value

    def run(f):
        value = cfg.gain
        for _ in range(200):
            store(value)
        return call(f)

    return Holder(cfg, times_gain), run, lambda: store(3)


@case
def attr_hot_setter():
    """A store that the interpreter has specialised writes a new value."""
    return hot_setter_case(Config())


@case
def attr_hot_setter_materialised_dict():
    """A specialised store writes to an object whose __dict__ has been taken."""
    cfg = Config()
    vars(cfg)
    return hot_setter_case(cfg)


@case
def attr_hot_setter_slots():
    """A specialised store writes to a __slots__ member."""

    class Slotted:
        __slots__ = ("gain",)

    cfg = Slotted()
    cfg.gain = 2
    return hot_setter_case(cfg)


@case
def attr_set_by_other_thread():
    """Another thread assigns a module attribute."""
    m = Net()

    def mutate():
        thread = threading.Thread(target=setter(m, "gain", 3))
        thread.start()
        thread.join()

    return m, call, mutate


@case
def attr_set_during_graph_break():
    """Uncompiled code in the middle of a call changes what the rest reads."""
    cfg, schedule = Config(), [2]

    @torch.compiler.disable
    def refresh():
        cfg.gain = schedule[0]

    def fn(x):
        x = x + cfg.gain
        refresh()
        return x * cfg.gain

    return fn, call, item_setter(schedule, 0, 3)


@case
def dataclass_nested_field():
    """A field of a dataclass inside a dataclass is assigned."""

    @dataclasses.dataclass
    class Inner:
        gain: int = 2

    @dataclasses.dataclass
    class Outer:
        inner: Inner

    cfg = Outer(Inner())
    return Holder(cfg, lambda x, s: x * s.inner.gain), call, setter(cfg.inner, "gain", 3)


@case
def attr_shadows_parameter():
    """A __dict__ entry hides a parameter."""
    m = Net()
    return m, call, item_setter(vars(m.fc1), "weight", torch.ones(4, 4))


@case
def attr_shadows_buffer():
    """A __dict__ entry hides a buffer."""
    m = Net()
    return m, call, item_setter(vars(m), "shift", torch.zeros(4))


@case
def attr_shadows_call_impl():
    """An instance attribute hides Module._call_impl."""
    m = Net()
    return m, call, setter(m.act, "_call_impl", torch.sin)


@case
def parameter_shadows_buffer():
    """A parameter is filed under the name of a buffer."""
    m = Net()
    return m, call, item_setter(m._parameters, "shift", nn.Parameter(torch.zeros(4)))


@case
def attr_overtakes_getattr():
    """An object gains an attribute that its __getattr__ used to supply."""

    class View:
        def __getattr__(self, name):
            if name == "gain":
                return 2
            raise AttributeError(name)

    view = View()
    return Holder(view, times_gain), call, setter(view, "gain", 3)


def attribute_error_ends(state, value=3):
    return Holder(state, gain_or_one), call, setter(state, "gain", value)


@case
def attr_ends_attribute_error():
    """An object gains an attribute whose absence the code used to catch."""
    return attribute_error_ends(types.SimpleNamespace())


@case
def slot_ends_attribute_error():
    """An empty slot is filled."""
    return attribute_error_ends(type("Slotted", (), {"__slots__": ("gain",)})())


@case
def thread_local_ends_attribute_error():
    """A thread-local gains an attribute."""
    return attribute_error_ends(threading.local())


@case
def parameter_ends_attribute_error():
    """A module gains a parameter whose absence the code used to catch."""
    return attribute_error_ends(nn.Identity(), nn.Parameter(torch.full((4,), 3.0)))


@case
def tensor_attribute_ends_attribute_error():
    """A parameter gains an attribute whose absence the code used to catch."""
    return attribute_error_ends(nn.Parameter(torch.ones(4)))


def default_overtaken(state):
    return Holder(state, lambda x, s: x * getattr(s, "gain", 2)), call, setter(state, "gain", 3)


@case
def python_module_attribute_appears():
    """A settings module gains an attribute that is read with a default."""
    return default_overtaken(types.ModuleType("settings"))


@case
def function_attribute_appears():
    """A function gains an attribute that is read with a default."""
    return default_overtaken(lambda: None)


@case
def python_module_attribute_deleted():
    """A settings module loses an attribute that hasattr found."""
    settings = types.ModuleType("settings")
    settings.fast = True
    return Holder(settings, lambda x, s: x + hasattr(s, "fast")), call, lambda: delattr(settings, "fast")


@case
def vars_gain_an_entry():
    """An object whose vars() are iterated over gains an attribute."""
    cfg = Config()
    return Holder(cfg, lambda x, s: horner(x, vars(s).values())), call, setter(cfg, "extra", 3)


@case
def vars_get_key_appears():
    """A key that is read from __dict__ with a default comes into existence."""
    cfg = Config()
    return Holder(cfg, lambda x, s: x * s.__dict__.get("boost", 2)), call, setter(cfg, "boost", 3)
