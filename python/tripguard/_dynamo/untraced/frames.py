"""Chooses the frames to watch while a graph is traced. `src/dynamo/frame_watch.h` shows each as it starts.

The user's code is watched whoever calls it, as long as a node of the graph is being run. PyTorch's API and
the standard library are watched where watched code calls them. The compiler is never watched.
"""

import contextlib
import enum
import functools
import gc
import inspect
import signal
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from tripguard import _core
from tripguard._dynamo.hooks.patches import report_failure
from tripguard._dynamo.untraced.calls import Calls
from tripguard._dynamo.untraced.facts import Fact
from tripguard._dynamo.untraced.instructions import Watcher
from tripguard._dynamo.untraced.monitoring import DISABLE, monitor
from tripguard._objects import owners
from tripguard._objects.lookups import ABSENT, lookup, members, mro
from tripguard._objects.owners import Owner


class Treatment(enum.IntEnum):
    PASS = 1
    ASK = 2
    ASK_IF_INVITED = 3
    MUTE = 4
    OPEN = 5


# The parts of PyTorch that are known to hold no setting of a model's. All other parts are watched. These are
# the compiler, the layers beneath an operator, and the runtimes of devices and process groups.
_MACHINERY = """
    _C _compile _decomp _dispatch _dynamo _export _functorch _guards _higher_order_ops _inductor _library
    _logging _meta_registrations _native _numpy _ops _prims _prims_common _refs _subclasses _tensor_str _utils
    _utils_internal autograd compiler export func fx jit library overrides profiler serialization storage
    accelerator cpu cuda distributed mps mtia multiprocessing random xpu nested._internal
    utils._config_module utils._contextlib utils._cxx_pytree utils._device utils._mode_utils
    utils._ordered_set utils._python_dispatch utils._pytree utils._stats utils._sympy utils._traceback
    utils.checkpoint utils.weak
"""
_MACHINERY_PREFIXES = tuple(f"torch.{it}." for it in _MACHINERY.split())
_HOLD_RULES = ("torch._library.autograd", "torch.library")
# By then the graph has only operators. These run graphs of their own, with functions that they generate.
_WRITE_KERNELS = ("torch._inductor.graph", "torch._inductor.loop_body")
_BESIDE_THE_RUN = {"logging", "warnings", "_py_warnings", "linecache", "traceback", "importlib"}
_BESIDE_THE_RUN |= {"_frozen_importlib", "_frozen_importlib_external"}
_RUN_A_NODE = [
    it.__code__
    for it in (
        fx.Interpreter.call_function,
        fx.Interpreter.call_method,
        torch.autograd.graph._engine_run_backward,
    )
]


def _owner(code: types.CodeType, namespace: dict[str, Any]) -> Owner:
    if namespace.get("_tuple_new") is tuple.__new__:  # `namedtuple` has generated it
        return Owner.STANDARD_LIBRARY
    owner = owners.of_namespace(namespace)
    return owners.of_file(code.co_filename) if owner is Owner.PROGRAM else owner  # PyTorch generates code too


def _classify(code: types.CodeType, namespace: dict[str, Any]) -> int:
    owner, module = _owner(code, namespace), str(namespace.get("__name__"))
    package = module.partition(".")[0]
    if code in _RUN_A_NODE:
        return Treatment.OPEN
    if owner is Owner.PYTORCH and module in _WRITE_KERNELS:
        return Treatment.MUTE
    if owner in (Owner.STANDARD_LIBRARY, Owner.NUMPY):
        is_beside = package in _BESIDE_THE_RUN or code is weakref.finalize.__call__.__code__
        return Treatment.MUTE if is_beside else Treatment.ASK_IF_INVITED
    is_api = package == "torch" and not f"{module}.".startswith(_MACHINERY_PREFIXES)
    is_open = owner is Owner.PYTORCH and (is_api or module in _HOLD_RULES)
    return Treatment.ASK if is_open or owner in owners.USERS else Treatment.PASS


def is_watched(function: types.FunctionType) -> bool:
    if function.__globals__ is vars(fx._symbolic_trace):  # one of FX's wrappers
        function = inspect.unwrap(function)
        if type(function) is not types.FunctionType:
            return False
    treatment = _classify(function.__code__, function.__globals__)
    return treatment not in (Treatment.PASS, Treatment.OPEN) and function.__module__ not in _HOLD_RULES


def _interrupts(function: types.FunctionType, parameters: Sequence[Any]) -> bool:
    """Whether Python has called this as a finaliser, a signal handler or a callback of the collector's."""
    match parameters:
        case _ if any(getattr(it, "__func__", it) is function for it in gc.callbacks):
            return True
        case [*_, number, frame] if type(number) is int and type(frame) is types.FrameType:
            return number in signal.valid_signals() and callable(signal.getsignal(number))
        case [first] if lookup(type(first), "__del__") is function:
            return True
    references = (it for it in parameters if issubclass(type(it), weakref.ref))
    return any(weakref.ref.__call__(it) is None for it in references)


class Recorder(Calls):
    def __init__(self) -> None:
        super().__init__(is_watched)
        self.is_complete = True
        self.users_frames = 0
        self.autocast_dtypes: set[torch.dtype] = set()
        self._generated: dict[int, object] = {}
        """The globals of the code that the compiler has been seen to generate."""
        self._helpers: dict[int, tuple[object, object]] = {}
        """By address: each function of PyTorch's that the compiler calls for itself, with the class of its
        first argument. A trace makes thousands of such calls."""

    @contextlib.contextmanager
    def watching(self, *, is_in_a_node: bool) -> Iterator[None]:
        self.start_run()
        watch = _core.FrameWatch(_classify, self._on_start, ABSENT, is_in_a_node)
        try:
            with monitor:
                yield
        finally:
            watch.stop()
            self.is_complete &= watch.is_complete

    def _on_start(self, function: Any, parameters: list[Any], is_invited: bool, is_in_a_node: bool) -> object:
        helper = None if is_invited else self._helpers.get(id(function))
        if (
            helper
            and id(function) not in self.known
            and helper[1] is type(parameters[0] if parameters else None)
        ):
            return Treatment.PASS
        try:
            return self._watcher_of(function, parameters, is_invited, is_in_a_node)
        except Exception as error:
            return self.failed(error) or Treatment.PASS

    def _watcher_of(
        self, function: Any, parameters: list[Any], is_invited: bool, is_in_a_node: bool
    ) -> object:
        code, namespace, is_known = function.__code__, function.__globals__, id(function) in self.known
        owner, first = _owner(code, namespace), parameters[0] if parameters else None
        is_users = owner in owners.USERS
        self.users_frames += is_users
        if is_users and issubclass(type(first), fx.GraphModule) and not is_known and not is_invited:
            return Treatment.OPEN if lookup(type(first), "forward") is function else Treatment.PASS
        if not code.co_flags & inspect.CO_OPTIMIZED:  # `eval` and `exec` make a function for each run
            self.note_made(function)
            if not is_invited and "__name__" not in namespace:  # the compiler is running text of its own
                self._generated[id(namespace)] = namespace
        if id(namespace) in self._generated and not is_known and not is_invited:
            return Treatment.PASS
        if not is_in_a_node and not (is_known and is_users):
            return Treatment.PASS
        # Watched code may itself call such a function, pass it on, or give it such arguments.
        if not is_known and id(function) not in self.called and _interrupts(function, parameters):
            if self.handled.isdisjoint(map(id, (function, *parameters))):
                return Treatment.MUTE
            self.called.add(id(function))
        if namespace.get("__name__") in _HOLD_RULES:
            self._use_rules_of(function)
            return Treatment.PASS
        # While FX traces, its own wrappers stand between a module and whoever calls it or reads from it.
        is_invited |= not is_users and issubclass(type(first), torch.nn.Module) and id(first) in self.known
        if owner in (Owner.PYTORCH, *owners.USERS):
            if not is_known and (is_users or is_invited or issubclass(type(first), torch.Tensor)):
                self._find_method(function, first)
            if id(function) not in self.known and not is_users and not is_invited:
                if not issubclass(type(first), torch.Tensor | torch.nn.Module):
                    self._helpers[id(function)] = function, type(first)
                return Treatment.PASS
            self._enter(function, is_users)
        watcher = Watcher(self, function, owner in (Owner.STANDARD_LIBRARY, Owner.NUMPY), is_invited)
        self.is_complete &= monitor.add(code)
        return functools.partial(self._step, watcher)

    def _step(self, watcher: Watcher, offset: int) -> object:
        try:
            return None if watcher.step(offset) else DISABLE
        except Exception as error:
            return self.failed(error)

    def facts_so_far(self) -> list[Fact]:
        try:
            if self.kept_facts is None:
                with torch._C.DisableTorchFunction():
                    self.kept_facts = list(self.facts())
        except Exception as error:
            self.failed(error)
        return self.kept_facts or []

    def failed(self, error: Exception) -> Any:
        self.is_complete = False
        report_failure("untraced_code", error)

    def _find_method(self, function: types.FunctionType, first: Any) -> None:
        """C, or the compiler, has called it. If a class holds it, that is the way to it."""
        if issubclass(type(first), torch.autograd.function.BackwardCFunction):
            if owners.is_users((cls := vars(type(first))["_forward_cls"]).__module__):
                self.use_autograd_function(cls)
        elif (
            issubclass(type(first), type) and owners.is_users(first.__module__) and id(first) not in self.made
        ):
            self.start_at(first)
        for cls in (self.class_of(first), *[first] * issubclass(type(first), type)):
            for base in mro(cls) if id(cls) in self.known else ():
                for name, it in list(members(base).items()):
                    if it is function or (
                        type(it) in (classmethod, staticmethod) and it.__func__ is function
                    ):
                        self.look_up(cls, name)

    def use_autograd_function(self, cls: type) -> None:
        self.start_at(cls)
        for name in ("forward", "setup_context", "backward", "vjp"):
            self.look_up(cls, name)

    def _use_rules_of(self, wrapper: types.FunctionType) -> None:
        """`torch.library` keeps a backward rule, and the dtype of an autocast rule, in closures."""
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if "info" in cells:
            self.use_rules(cells["info"].cell_contents, "_backward_fn", "_setup_context_fn")
        if "cast_inputs" in cells:
            self.autocast_dtypes.add(cells["cast_inputs"].cell_contents)

    def _enter(self, function: types.FunctionType, is_users: bool) -> None:
        self.add_root(function.__globals__, is_namespace=True)
        self.texts.update(
            function.__code__.co_names, (it for it in function.__code__.co_consts if type(it) is str)
        )
        if id(function) not in self.known and is_users and id(function) not in self.made:
            self.start_at(function)
        if id(function) in self.known and id(function) not in self.ran:
            self.ran.add(id(function))
            self.cells_of(function)
            self.read(function, "attribute", "__globals__", is_used=is_users)
            for name in ("__defaults__", "__kwdefaults__"):
                self.take_whole(self.read(function, "attribute", name), is_deep=False)
