"""What Dynamo turns into a constant while it traces."""

import dataclasses
import functools
import types

import torch
from torch.utils import _pytree

from ..models import call, item_setter, setter
from ..registry import case, harmless


def case_since(release):
    """Before that release, Dynamo gets it wrong even on a fresh compile."""
    return case if torch.__version__ >= release else lambda build: build


@case
def annotation_replaced():
    def scaled(x: int): ...

    return lambda x: x * len(scaled.__annotations__), call, item_setter(scaled.__annotations__, "y", int)


@case
def listed_class_gains_an_attribute():
    class Heads:
        first = 1

    def function(x):
        return x * len([name for name in dir(Heads) if name[0] != "_"])

    return function, call, setter(Heads, "second", 2)


@harmless
def listed_class_gets_another_value():
    class Heads:
        first = 1

    return lambda x: x * ("first" in dir(Heads)), call, setter(Heads, "first", 2)


@case
def function_attribute_behind_a_method():
    class Layer:
        def apply(self): ...

    Layer.apply.gain, layer = 2, Layer()
    return lambda x: x * layer.apply.gain, call, setter(Layer.apply, "gain", 3)


def named_class(text=str):
    cls = type("Short", (), {})
    return cls, lambda x: x * len(text(cls))


@case
def class_renamed_under_str():
    cls, function = named_class()
    return function, call, setter(cls, "__qualname__", "Much.Longer")


@case
def class_renamed_in_a_formatted_string():
    cls, function = named_class(lambda it: f"{it}")
    return function, call, setter(cls, "__qualname__", "Much.Longer")


@harmless
def class_gains_an_attribute_under_str():
    cls, function = named_class()
    return function, call, setter(cls, "other", 1)


@case_since("2.16")
def cached_function_gains_an_attribute():
    cached = functools.lru_cache(lambda: 1)
    return lambda x: x * getattr(cached, "gain", 2), call, setter(cached, "gain", 3)


@case_since("2.14")
def exception_class_gains_a_text():
    class RefusalError(Exception): ...

    return (
        lambda x: x * len(str(RefusalError("no"))),
        call,
        setter(RefusalError, "__str__", lambda _: "longer"),
    )


@case
def registered_constant_changed_in_place():
    @dataclasses.dataclass(unsafe_hash=True)
    class Options:
        gain: int

    _pytree.register_constant(Options)
    options, scaled = Options(2), torch._dynamo.nonstrict_trace(lambda x, options: x * options.gain)
    return lambda x: scaled(x, options), call, setter(options, "gain", 3)


@case
def dict_reordered_under_new_values():
    table = {"a": 1, "b": 2}

    def function(x):
        copy = {**table}
        copy["a"], copy["b"] = 3, 4
        return x * next(iter(copy.values()))

    return function, call, lambda: table.update(a=table.pop("a"))


@case
def object_behind_a_method_of_a_new_object():
    settings = types.SimpleNamespace(gain=2)

    class Scaler:
        def apply(self, x, shift=types.SimpleNamespace(size=1)):  # noqa: B008
            return x * settings.gain + shift.size

    def make():
        return Scaler()

    return lambda x: type(make())().apply(x), call, setter(settings, "gain", 3)


@case
def attention_switch_read():
    return (
        lambda x: x + torch.backends.cuda.flash_sdp_enabled(),
        call,
        lambda: torch.backends.cuda.enable_flash_sdp(False),
    )


@case
def cudnn_switch_read():
    return lambda x: x + torch.backends.cudnn.enabled, call, setter(torch.backends.cudnn, "enabled", False)


@case
def cudnn_benchmark_read():
    return lambda x: x + torch.backends.cudnn.benchmark, call, setter(torch.backends.cudnn, "benchmark", True)


@case
def mkldnn_switch_read():
    return lambda x: x + torch.backends.mkldnn.enabled, call, setter(torch.backends.mkldnn, "enabled", False)


@case
def anomaly_mode_read():
    return lambda x: x + torch.is_anomaly_enabled(), call, lambda: torch.set_anomaly_enabled(True)


@case
def matmul_precision_read():
    def function(x):
        return x * len(torch.get_float32_matmul_precision())

    torch.set_float32_matmul_precision("high")
    return function, call, lambda: torch.set_float32_matmul_precision("medium")


@case
def fast_path_switch_read():
    mha = torch.backends.mha
    return lambda x: x + mha.get_fastpath_enabled(), call, lambda: mha.set_fastpath_enabled(False)
