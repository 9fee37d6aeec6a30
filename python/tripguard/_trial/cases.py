"""For each method that builds PyTorch's guards: a way to call it, and values on either side of the guard."""

import collections
import contextlib
import ctypes
import functools
import math
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards as native
from torch._dynamo import guards as dynamo_guards
from torch.overrides import BaseTorchFunctionMode
from torch.utils._device import DeviceContext

from tripguard._dynamo.hooks import survey

_PLAIN = dynamo_guards.GuardManagerType.GUARD_MANAGER
_DICT = dynamo_guards.GuardManagerType.DICT_GUARD_MANAGER
_GRAPH = torch.fx.symbolic_trace(torch.nn.Identity())
Contexts = Mapping[str, Callable[[], Any]]
_AS_IT_IS: Contexts = {"": contextlib.nullcontext}
_THREAD_STATES: Contexts = {
    **_AS_IT_IS,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "a default device": lambda: DeviceContext("meta"),
    "a function mode": BaseTorchFunctionMode,
    "a dual level": torch.autograd.forward_ad.dual_level,
    "hooks for saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(id, id),
    "graphs as such hooks": lambda: torch.autograd.graph.saved_tensors_hooks(_GRAPH, _GRAPH),
}


class Pair(NamedTuple):
    """A stock tree over the local `x`. Tripguard listens as it grows, and so builds the engine's."""

    root: Any
    example: Any

    def x(self, kind: object = _PLAIN) -> Any:
        return self.root.framelocals_manager(("x", 0), "L['x']", self.example, kind)

    def item(self, index: int) -> Any:
        return self.x().tuple_getitem_manager(index, f"L['x'][{index}]", self.example[index], _PLAIN)


class Case(NamedTuple):
    method: str
    build: Callable[[Pair], object]
    values: Sequence[Any]
    """The first is the one that the guard is built for."""
    contexts: Contexts = _AS_IT_IS


class _Object:
    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)


class _Lenient(_Object):
    def __getattr__(self, _name: str) -> int:
        return 1


class _Tensor(torch.Tensor):  # type: ignore[misc]
    pass


def _text() -> tuple[object, ...]:
    return survey.explanation(["trial"], None)


def _leaf(name: str, arguments: Sequence[Any], values: Sequence[Any], kind: object = _PLAIN) -> Case:
    method = f"add_{name}_guard"
    return Case(method, lambda it: getattr(it.x(kind), method)(*arguments, *_text()), values)


def _of_thread(name: str, *arguments: object) -> Case:
    method = f"add_{name}_guard"
    return Case(method, lambda it: getattr(it.root, method)(*arguments, *_text()), [0], _THREAD_STATES)


def _step(
    name: str, key: Sequence[Any], wanted: object, values: Sequence[Any], kind: object = _PLAIN
) -> Case:
    """An accessor, with a guard that what it finds is `wanted`."""
    method = f"{name}_manager"

    def build(pair: Pair) -> None:
        child = getattr(pair.x(kind), method)(*key, "found", wanted, _PLAIN)
        child.add_lambda_guard(lambda it: it is wanted or repr(it) == repr(wanted), *_text())

    return Case(method, build, values)


def _values() -> Iterator[Case]:
    nans = [math.nan, -math.nan, complex(math.nan, 0), complex(0, math.nan)]
    plain = [None, True, False, 0, 1, 2**70, 0.0, -0.0, 1.0, 1j, "", "a", b"a", (), (1,), (1.0,), [1], {1}]
    values = [*plain, *nans, torch.float32, torch.Size([1]), range(2), _Object()]
    for it in plain:
        yield _leaf("equals_match", [it], [it, *values])
        yield _leaf("type_match", [id(type(it))], [it, *values])
        yield _leaf("id_match", [id(it)], [it, *values])
    yield from (_leaf(it, [], values) for it in ("none_match", "true_match", "false_match", "not_none"))
    for name, nan in (("float_is_nan", nans[0]), ("complex_is_nan", nans[2])):
        yield _leaf(name, [nan] * (survey.release() >= 15), values)
    yield _leaf("lambda", [lambda it: it > 0], [1, 0, "a"])
    yield _leaf("no_hasattr", ["a"], [_Object(), _Object(a=None), _Lenient(), 0])
    yield _leaf("fake_script_type_match", [_Object, id(int)], [1, _Object(real_obj=1), _Object(real_obj="")])


def _containers() -> Iterator[Case]:
    ordered = collections.OrderedDict
    dicts = [{"a": 1, "b": 2}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}, {"b": 2}, {}]
    dicts += [ordered(dicts[0]), collections.defaultdict(int), {"a": 1, "b": 2, "c": 3}]
    for kind in (_PLAIN, _DICT):
        yield _leaf("dict_length_check", [2], dicts, kind)
        yield _leaf("dict_version", dicts[:1], dicts, kind)
        yield from (_leaf("dict_contains", [it, "a"], dicts, kind) for it in (True, False))
    moved = ordered(a=1, b=2)
    moved.move_to_end("a")
    yield _leaf("ordered_dict_order", [(0, 1)], [ordered(a=1, b=2), ordered(b=1, a=2), moved])
    yield _leaf("mapping_keys", dicts[:1], list(map(types.MappingProxyType, dicts)))
    yield _leaf("length_check", [2], [[1, 2], (1, 2), [1], [1, 2, 3], "ab", collections.deque([1, 2])])
    yield from (
        _leaf("set_contains", [it, 1], [{1}, {1.0}, {2}, set(), frozenset({1})]) for it in (True, False)
    )
    fresh, begun, longer = iter((1, 2)), iter((1, 2)), iter((0, 1, 2))
    ranges = [iter(range(*it)) for it in ((1, 4), (0, 4), (1, 5), (1, 4, 2), (0, 4))]
    for it in (begun, longer, ranges[-1]):
        next(it)
    yield _leaf("tuple_iterator_length", [2, id(type(fresh))], [fresh, begun, longer, (1, 2)])
    yield _leaf("range_iterator_match", [1, 4, 1, id(type(ranges[0]))], [*ranges, fresh])
    yield _step("tuple_iterator_getitem", [0], 1, [fresh, begun, longer])
    yield _step("getitem", ["a"], 1, [*dicts, 0])
    yield _step("dict_getitem", ["a"], 1, dicts)
    yield _step("get_key", [0], "a", dicts, _DICT)
    yield _step("get_value", [0], 1, dicts, _DICT)
    yield _step("list_getitem", [1], 2, [[1, 2], [2, 1], [2], [1, 2, 3]])
    yield _step("tuple_getitem", [1], 2, [(1, 2), (2, 1), (2,), (1, 2, 3)])
    yield _step("set_getitem", [1], 2, [{1, 2}, {2, 3}, {0, 2}])


def _objects() -> Iterator[Case]:
    def closing(value: int) -> Callable[..., int]:
        return lambda a=value, *, b=value: value

    objects, functions = (
        [_Object(a=1), _Object(a=2), _Object(), _Lenient()],
        [closing(1), closing(2), closing],
    )
    references = [weakref.ref(it) for it in (*objects, _Object())]
    yield _step("getattr", ["a"], 1, objects)
    yield _step("generic_getattr", ["a"], 1, objects)
    yield _step("get_generic_dict", [], {"a": 1}, objects)
    yield _step("type", [], _Object, objects)
    yield _step("type_dict", [], dict(vars(_Lenient)), [_Lenient, _Object])
    yield _step("type_mro", [], _Lenient.__mro__, [_Lenient, _Object])
    yield _step("lambda", [abs], 1, [1, -1, 2, "a"])
    yield _step("weakref_call", [], objects[0], [*references, objects])
    yield _step("global_weakref", ["a"], objects[0], [{"a": it} for it in references])
    yield _step("call_function_no_args", [], 1, functions)
    yield _step("code", [], functions[0].__code__, [*functions, types.MethodType(closing(1), 0)])
    yield _step("closure", [], functions[0].__closure__, functions)
    yield _step("func_defaults", [], (1,), functions)
    yield _step("func_kwdefaults", [], {"b": 1}, functions)
    yield from (_step("globals_dict", [{"a": it}], {"a": 1}, [0]) for it in (1, 2))


def _match_tensor(is_dynamic: bool, pair: Pair) -> None:
    it = pair.example
    sizes, strides = ([None, *part[1:]] if is_dynamic else list(part) for part in (it.size(), it.stride()))
    rest = [type(it), torch._C._dispatch_keys(it), *[False] * (survey.release() >= 15)]
    pair.x().add_tensor_match_guard(it, sizes, strides, "x", *_text(), *rest)


def _marked(dimension: int) -> Any:
    torch._dynamo.mark_dynamic(tensor := torch.ones(2, 3), dimension)
    return tensor


def _tensors() -> Iterator[Case]:
    x, trained = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    trained.grad = x
    with torch.inference_mode():
        inferred = torch.ones(2, 3)
    tensors = [x, trained, inferred, torch.nn.Parameter(x), x.as_subclass(_Tensor), x.to("meta"), x.double()]
    tensors += [x[:1], torch.ones(3, 2).t(), x[:1].expand(2, 3), x.cfloat().conj(), x.cfloat(), x._neg_view()]
    tensors += [torch.ones(4, 3), torch.ones(4, 3)[2:], x.t(), x[None], x[1:, :1], x[:0], x.bfloat16()]
    for it in tensors:
        for is_dynamic in (False, True):
            build = functools.partial(_match_tensor, is_dynamic)
            contexts = _AS_IT_IS if is_dynamic else _THREAD_STATES
            yield Case("add_tensor_match_guard", build, [it, *tensors, x[0], x[0, 0], None], contexts)
    keys = list(map(torch._C._dispatch_keys, tensors))
    yield _leaf("dispatch_key_set", keys[:1], keys)._replace(contexts=_THREAD_STATES)
    yield from (_leaf("fake_tensor_match", [it], tensors) for it in (True, False))
    name, marks = "_dynamo_dynamic_indices", [_marked(0), _marked(1), x]
    yield _leaf("dynamic_indices", [{0}], marks)
    yield _leaf("dimension_marking", [{name: {0}}, [], {}], marks)
    yield _leaf("dimension_marking", [{}, [name], {}], marks)
    yield _step("grad", [], x, [trained, x, None])
    for name, wanted in (("size", 2), ("stride", 3), ("storage_offset", 0)):
        yield _step(f"tensor_property_{name}", [0], wanted, [*tensors, None])


def _relate(method: str, arguments: Callable[[Pair], Sequence[Any]], values: Sequence[Any]) -> Case:
    return Case(method, lambda it: getattr(dynamo_guards, method)(*arguments(it), *_text()), values)


def _relations() -> Iterator[Case]:
    x, y = torch.ones(4), torch.ones(4)
    pairs = [(x, y), (x, x), (x[:3], x[1:]), (x[:2], x[2:]), (x, x[:])]
    yield _relate("install_object_aliasing_guard", lambda it: (it.item(0), it.item(1)), pairs)
    yield _relate(
        "install_no_tensor_aliasing_guard", lambda it: ([it.item(0), it.item(1)], ["x", "y"]), pairs
    )
    yield _relate("install_storage_overlapping_guard", lambda it: ([it.item(0), it.item(1)], []), pairs)
    yield _relate("install_storage_overlapping_guard", lambda it: ([], [it.item(0), it.item(1)]), pairs)
    signature = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p)
    is_less = signature(lambda numbers, _: numbers[0] < numbers[1])

    def shapes(pair: Pair) -> Sequence[Any]:
        operands = [pair.item(it).indexed_manager(it, "size", 1, _PLAIN) for it in range(2)]
        return operands, 2, 0, ctypes.cast(is_less, ctypes.c_void_p).value, is_less

    yield _relate("install_symbolic_shape_guard", shapes, [(1, 2), (2, 1), (2, 2)])
    method = "add_epilogue_lambda_guard"
    yield Case(method, lambda it: getattr(it.root, method)(lambda scope: scope["x"], *_text()), [True, False])


def _thread() -> Iterator[Case]:
    yield _of_thread("global_state", native.GlobalStateGuard())
    yield _of_thread("torch_function_mode_stack", [])
    yield _of_thread("torch_function_mode_stack", [BaseTorchFunctionMode()])
    yield _of_thread("default_device")
    yield _of_thread("dual_level_match", -1)
    yield _of_thread("autograd_saved_tensors_hooks", torch.fx.GraphModule)


def all_cases() -> Iterator[Case]:
    for group in (_values, _containers, _objects, _tensors, _relations, _thread):
        yield from group()
