"""The ways in which code that Dynamo does not trace comes by a value, and keeps state of its own."""

import collections
import contextvars
import dataclasses
import enum
import gc
import logging
import os
import sys
import threading
import types
import weakref

import numpy
import torch
import torch.nn.functional as F
from torch._dynamo import allow_in_graph

from ..models import call, item_setter, setter
from ..registry import case, harmless
from .surroundings import module_from
from .untraced import defined, gradient, opaque

GAIN = 2
LOG = logging.getLogger(__name__)


@dataclasses.dataclass
class Options:
    gain: int = 2


def scaled_by(read):
    return opaque(lambda x: x * read())


def used_eagerly(function):
    """The change is a call with a tensor of another rank, outside the compiled code."""
    return opaque(function), call, lambda: function(torch.ones(3))


@case
def tensor_operator_replaced_under_a_functional():
    return lambda x: F.normalize(x), call, setter(torch.Tensor, "__truediv__", torch.mul)


@harmless
def unused_tensor_operator_replaced():
    return lambda x: F.relu(x), call, setter(torch.Tensor, "__truediv__", torch.mul)


@case
def untraced_enum_value():
    level = enum.Enum("Level", "LOW HIGH")
    settings = types.SimpleNamespace(level=level.LOW)
    return scaled_by(lambda: settings.level.value), call, setter(settings, "level", level.HIGH)


@case
def untraced_function_that_calls_itself():
    options = Options()

    def repeated(x, times=2):
        return repeated(x * options.gain, times - 1) if times else x

    allow_in_graph(repeated)
    return lambda x: repeated(x), call, setter(options, "gain", 3)


@case
def untraced_head_of_a_long_chain():
    head = None
    for _ in range(1000):
        head = types.SimpleNamespace(gain=2, rest=head)

    def read():
        link = head
        return link.rest.gain

    return scaled_by(read), call, setter(head.rest, "gain", 3)


def by_computed_name():
    settings, names = types.SimpleNamespace(gain=2, step=0), ["gain"]
    return settings, scaled_by(lambda: getattr(settings, names[0]))


@case
def untraced_attribute_by_a_computed_name():
    settings, function = by_computed_name()
    return function, call, setter(settings, "gain", 3)


@harmless
def untraced_attribute_that_no_name_leads_to():
    settings, function = by_computed_name()
    return function, call, setter(settings, "step", 1)


@case
def untraced_attribute_under_an_alias():
    """As in a `transformers` config."""

    class Config:
        def __getattribute__(self, name):
            return super().__getattribute__(aliases.get(name, name))

    aliases, config = {"hidden_size": "width"}, Config()
    config.width = 2
    return scaled_by(lambda: config.hidden_size), call, setter(config, "width", 3)


@case
def untraced_vars():
    options = Options()
    return scaled_by(lambda: vars(options)["gain"]), call, setter(options, "gain", 3)


@harmless
def untraced_vars_gain_another_key():
    options = Options()
    return scaled_by(lambda: vars(options)["gain"]), call, setter(options, "step", 3)


@case
def untraced_own_dict():
    class Settings(Options):
        def read(self):
            return self.__dict__["gain"]

    return scaled_by((settings := Settings()).read), call, setter(settings, "gain", 3)


@case
def untraced_asdict():
    outer = Options(inner := Options())
    return scaled_by(lambda: dataclasses.asdict(outer)["gain"]["gain"]), call, setter(inner, "gain", 3)


@case
def untraced_globals_call():
    return scaled_by(lambda: globals()["GAIN"]), call, item_setter(globals(), "GAIN", 3)


@case
def untraced_class_pattern():
    options = Options()

    def read():
        match options:
            case Options(gain):
                return gain

    return scaled_by(read), call, setter(options, "gain", 3)


@case
def untraced_attribute_of_the_own_class():
    class Settings(Options):
        shift = 1

        def read(self):
            return self.__class__.shift

    return scaled_by(Settings().read), call, setter(Settings, "shift", 3)


@case
def untraced_property_of_a_metaclass():
    class Meta(type):
        gain = property(lambda cls: cls.stored)

    settings = Meta("Settings", (), {"stored": 2})
    return scaled_by(lambda: settings.gain), call, setter(settings, "stored", 3)


@case
def untraced_list_that_holds_itself():
    (gains := [2]).append(gains)
    return scaled_by(lambda: gains[1][0]), call, item_setter(gains, 0, 3)


@case
def untraced_long_list():
    gains = list(range(10_000))
    return scaled_by(lambda: gains[9000]), call, item_setter(gains, 9000, 3)


@case
def untraced_dict_with_a_tensor_as_a_key():
    state = {"gain": 2, torch.ones(2): 1, torch.ones(2): 1}
    return scaled_by(lambda: next(iter(state.values()))), call, item_setter(state, "gain", 3)


@case
def untraced_deque():
    gains = collections.deque([2], maxlen=1)
    return scaled_by(lambda: gains[-1]), call, lambda: gains.append(3)


@case
def untraced_chain_map():
    options = collections.ChainMap({}, {"gain": 2})
    return scaled_by(lambda: options["gain"]), call, item_setter(options, "gain", 3)


@case
def untraced_user_dict():
    options = type("Table", (collections.UserDict,), {})(gain=2)
    return scaled_by(lambda: options.get("gain")), call, item_setter(options, "gain", 3)


@case
def untraced_mapping_proxy():
    view = types.MappingProxyType(options := {"gain": 2})
    return scaled_by(lambda: view["gain"]), call, item_setter(options, "gain", 3)


@case
def untraced_weak_reference():
    reference = weakref.ref(options := Options())
    return scaled_by(lambda: reference().gain), call, setter(options, "gain", 3)


@case
def untraced_event():
    event = threading.Event()
    return scaled_by(lambda: 2 + event.is_set()), call, event.set


@case
def untraced_set_of_classes():
    kinds = {int}
    return scaled_by(lambda: 2 + (float in kinds)), call, lambda: kinds.add(float)


@case
def untraced_array():
    gains = numpy.array([2.0])
    return scaled_by(lambda: float(gains[0])), call, item_setter(gains, 0, 3)


@harmless
def untraced_numpy_scalar_made_again():
    options = Options(numpy.float32(2))
    return scaled_by(lambda: float(options.gain)), call, setter(options, "gain", numpy.float32(2))


@case
def untraced_context_variable_first_set():
    gain = contextvars.ContextVar("gain")
    return scaled_by(lambda: gain.get(2)), call, lambda: gain.set(3)


@case
def untraced_thread_local_first_set():
    local = threading.local()
    return scaled_by(lambda: getattr(local, "gain", 2)), call, setter(local, "gain", 3)


def from_the_environment():
    def number(name):
        return int(os.environ.get(name, "2"))

    return scaled_by(lambda: number("GAIN"))


@case
def untraced_environment_variable_through_a_helper():
    return from_the_environment(), call, item_setter(os.environ, "GAIN", "3")


@harmless
def untraced_helper_reads_another_variable():
    return from_the_environment(), call, item_setter(os.environ, "STEP", "3")


@case
def untraced_optional_import():
    def read():
        try:
            import kernels_of_a_case
        except ImportError:
            return 2
        return kernels_of_a_case.GAIN

    return scaled_by(read), call, item_setter(sys.modules, "kernels_of_a_case", module_from("GAIN = 3"))


@case
def untraced_switch_read():
    cudnn = torch.backends.cudnn
    return scaled_by(lambda: 2 + torch.backends.cudnn.benchmark), call, setter(cudnn, "benchmark", True)


@case
def untraced_switch_getter_called():
    torch.set_float32_matmul_precision("high")
    function = scaled_by(lambda: len(torch.get_float32_matmul_precision()))
    return function, call, lambda: torch.set_float32_matmul_precision("medium")


@harmless
def untraced_code_reads_another_switch():
    function = scaled_by(lambda: 2 + torch.backends.cuda.flash_sdp_enabled())
    return function, call, setter(torch.backends.cudnn, "benchmark", True)


@case
def untraced_precision_switch_read():
    function = scaled_by(lambda: 2 + (torch.backends.cudnn.conv.fp32_precision == "ieee"))
    return function, call, setter(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@case
def untraced_refusing_switch_read():
    def read():
        try:
            return 2 + torch.backends.cudnn.allow_tf32
        except RuntimeError:
            return 5

    torch.backends.cudnn.conv.fp32_precision = "ieee"
    return scaled_by(read), call, setter(torch.backends.cudnn.conv, "fp32_precision", "tf32")


@harmless
def untraced_code_reads_another_precision():
    function = scaled_by(lambda: 2 + (torch.backends.cudnn.conv.fp32_precision == "ieee"))
    return function, call, setter(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


@case
def untraced_setting_made_on_first_use():
    options = None

    def current():
        nonlocal options
        if options is None:
            options = Options()
        return options

    return scaled_by(lambda: current().gain), call, lambda: setattr(current(), "gain", 3)


@case
def untraced_setting_made_after_an_early_return():
    holder = types.SimpleNamespace(options=None)

    def current():
        if holder.options is not None:
            return holder.options
        holder.options = Options()
        return holder.options

    return scaled_by(lambda: current().gain), call, lambda: setattr(current(), "gain", 3)


@harmless
def untraced_cache_that_starts_as_none():
    cache = types.SimpleNamespace(rank=0, options=None)

    def scaled(x):
        if cache.rank != x.ndim or cache.options is None:
            cache.rank, cache.options = x.ndim, Options(x.ndim)
        return x * cache.options.gain

    return used_eagerly(scaled)


@case
def untraced_setdefault():
    options = {}
    return scaled_by(lambda: options.setdefault("gain", 2)), call, item_setter(options, "gain", 3)


@case
def untraced_object_with_a_method_called_add():
    class Shift(Options):
        def add(self, x):
            return x + self.gain

    shift = Shift()
    return opaque(lambda x: shift.add(x)), call, setter(shift, "gain", 3)


def counting_layer():
    class Layer:
        def __init__(self):
            self.state, self.seen = types.SimpleNamespace(gain=2, calls=0), {}

        def __call__(self, x):
            rank = x.ndim
            self.state.calls += 1
            self.seen[rank] = rank
            return x * self.state.gain + self.seen[rank]

    layer = Layer()
    return layer, lambda x: layer(x)


@case
def untraced_setting_beside_a_counter():
    layer, function = counting_layer()
    return opaque(function), call, setter(layer.state, "gain", 3)


@harmless
def untraced_counter_beside_a_setting():
    return used_eagerly(counting_layer()[1])


@harmless
def untraced_cache_filled_by_a_helper():
    def remembered(table, key, value):
        if key not in table:
            table[key] = value
        return table[key]

    gains = {}
    return used_eagerly(lambda x: x * remembered(gains, x.ndim, 2))


@harmless
def untraced_table_of_lists():
    ranks = collections.defaultdict(list)
    return used_eagerly(lambda x: ranks[x.ndim].append(1) or x * 2)


def logging_function():
    progress = types.SimpleNamespace(step=0, gain=2)

    def scaled(x):
        LOG.debug("step %d, gain %d", progress.step, progress.gain)
        return x * progress.gain

    return progress, opaque(scaled)


@harmless
def untraced_value_that_is_only_logged():
    progress, function = logging_function()
    return function, call, setter(progress, "step", 1)


@case
def untraced_setting_that_is_also_logged():
    progress, function = logging_function()
    return function, call, setter(progress, "gain", 3)


def closures(decorate):
    def make(gain):
        return decorate(lambda x: x * gain)

    holder = types.SimpleNamespace(act=make(2), spare=make(3))
    return holder, lambda x: holder.act(x)


@case
def untraced_closure_swapped():
    holder, function = closures(allow_in_graph)
    kept = holder.act
    return function, call, lambda: vars(holder).update(act=holder.spare, spare=kept)


@harmless
def untraced_spare_closure_swapped():
    holder, function = closures(allow_in_graph)
    return function, call, setter(holder, "spare", holder.act)


def scaling_kernel(x):
    return x * GAIN


@case
def composite_kernel_setting_in_a_frozen_heap():
    gc.freeze()
    return defined(scaling_kernel, "CompositeImplicitAutograd"), call, item_setter(globals(), "GAIN", 3)


def autograd_kernel():
    settings = types.SimpleNamespace(gain=1, step=0)

    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, incoming):
            return incoming * settings.gain

    return settings, defined(Rounded.apply, "Autograd")


@case
def autograd_kernel_backward_setting():
    settings, function = autograd_kernel()
    return function, gradient, setter(settings, "gain", 3)


@harmless
def autograd_kernel_other_setting():
    settings, function = autograd_kernel()
    return function, gradient, setter(settings, "step", 3)


@case
def composite_kernel_in_no_module():
    namespace = {"GAIN": 2}
    exec("def kernel(x): return x * GAIN", namespace)
    return defined(namespace["kernel"], "CompositeImplicitAutograd"), call, item_setter(namespace, "GAIN", 3)
