"""Ambient state."""

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from ..models import Holder, Net, call, item_setter, sample, setter
from ..registry import case


@case
def grad_mode_disabled():
    """Grad mode is switched off."""
    m = Holder(Net(), lambda x, s: s(x) + torch.is_grad_enabled())
    return m, call, lambda: torch.set_grad_enabled(False)


@case
def grad_mode_enabled():
    """A model first called under no_grad is called with grad mode on."""
    enabled = [False]

    def run(f):
        with torch.set_grad_enabled(enabled[0]):
            return call(f).requires_grad

    return Net(), run, item_setter(enabled, 0, True)


@case
def inference_mode_entered():
    """Calls move from no_grad to inference mode."""
    modes, x = [torch.no_grad], sample()

    def run(f):
        with modes[0]():
            y = f(x)
        return y, y.is_inference()

    return Net(), run, item_setter(modes, 0, torch.inference_mode)


@case
def autocast_entered():
    """Autocast is switched on."""
    return Net(), call, torch.autocast("cpu", dtype=torch.bfloat16).__enter__


@case
def default_dtype_changed():
    """The default dtype changes."""
    x = sample()

    def fn(t):
        return t + torch.ones(4)

    return fn, lambda f: f(x), lambda: torch.set_default_dtype(torch.float64)


@case
def default_device_changed():
    """The default device changes."""
    x = sample()

    def fn(t):
        return t + 1, torch.ones(4)

    return fn, lambda f: f(x)[1].is_meta, lambda: torch.set_default_device("meta")


@case
def deterministic_algorithms_enabled():
    """Deterministic algorithms are switched on."""

    def fn(x):
        return x + 1 if torch.are_deterministic_algorithms_enabled() else x - 1

    return fn, call, lambda: torch.use_deterministic_algorithms(True)


@case
def backend_flag_changed():
    """An attention backend flag that the code branches on changes."""

    def fn(x):
        return x + 1 if torch.backends.cuda.flash_sdp_enabled() else x - 1

    return fn, call, lambda: torch.backends.cuda.enable_flash_sdp(False)


class ScaleSin(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.gain = 2

    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return out * self.gain if func is torch.sin else out


@case
def function_mode_entered():
    """A torch function mode becomes active."""
    return lambda x: torch.sin(x), call, ScaleSin().__enter__


@case
def function_mode_state_changed():
    """An attribute of the active torch function mode changes."""
    mode = ScaleSin()

    def run(f):
        with mode:
            return call(f)

    return lambda x: torch.sin(x), run, setter(mode, "gain", 3)


@case
def process_group_started():
    """A process group is started after code has asked whether there is one."""

    def mutate():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)

    def fn(x):
        return x / torch.distributed.get_world_size() if torch.distributed.is_initialized() else x + 0

    return fn, call, mutate


def flag_changed(read, mutate):
    return lambda x: x + 1 if read() else x - 1, call, mutate


@case
def cudnn_flag_changed():
    """A flag of torch.backends that the code branches on changes."""
    return flag_changed(
        lambda: torch.backends.cudnn.benchmark, setter(torch.backends.cudnn, "benchmark", True)
    )


@case
def matmul_precision_changed():
    """The float32 matmul precision changes."""
    return flag_changed(
        lambda: torch.get_float32_matmul_precision() == "high",
        lambda: torch.set_float32_matmul_precision("high"),
    )


@case
def autocast_dtype_changed():
    """The dtype that autocast would use changes while autocast is off."""
    return flag_changed(
        lambda: torch.get_autocast_dtype("cpu") == torch.half,
        lambda: torch.set_autocast_dtype("cpu", torch.half),
    )


@case
def autocast_dtype_changed_under_a_block():
    def function(x):
        with torch.autocast("cpu"):
            return torch.mm(x.reshape(1, -1) / 3, x.reshape(-1, 1)).float()

    return function, call, lambda: torch.set_autocast_dtype("cpu", torch.half)


@case
def function_mode_method_replaced():
    """The active torch function mode's class gets another __torch_function__."""
    mode = ScaleSin()

    def run(f):
        with mode:
            return call(f)

    def passing(self, func, kinds, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

    return lambda x: torch.sin(x), run, setter(ScaleSin, "__torch_function__", passing)
