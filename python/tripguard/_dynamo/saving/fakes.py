"""Runs a saved graph on fake tensors, with the symbolic sizes that Dynamo gave it.

The saved shape environment is restored, and this call's inputs are made fake in it. Each node must then give
a result of the sizes that Dynamo saw, since the entry's bytecode and guards were made for those.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import guards, utils
from torch._dynamo.source import RandomValueSource
from torch._functorch import config as aot_config
from torch._guards import SLoc, TracingContext
from torch._library import fake_class_registry
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._traceback import CapturedTraceback

from tripguard._dynamo.saving import ranks
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.pickles import Pickled, pickled
from tripguard._objects import owners

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# Of a shape environment, these are caches or serve only logs. A new environment's own will do.
_NOT_SAVED = ("log", "co_fields", "tracked_fakes", "fake_tensor_cache", "fx_node_cache", "_symop_cache")
# What is saved as a number, to be made anew: the environment's address, and places in the user's code.
_BLANKS = {int: 0, SLoc: 1, CapturedTraceback: 2}


class _Input(NamedTuple):
    source: Any
    context: Any
    """Which sizes of a tensor are symbolic, and their symbols."""
    number: tuple[Any, sympy.Expr] | None
    """The class and the symbol of a symbolic number."""
    dtype: torch.dtype | None
    """Of a tensor. A Python number may be passed as one."""
    drawn: float | None
    """A number from `random`, which the entry's bytecode draws only when it runs."""


def _summary(value: Any) -> Iterator[object]:
    """What Dynamo may have compiled in of one node's result."""
    if isinstance(value, torch.Tensor):
        yield from (value.dtype, ranks.place_of(value.device), value.dim())
        for size in (*value.shape, *(value.stride() if value.layout is torch.strided else ())):
            yield from _summary(size)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _summary(item)
    elif type(value) in _NUMBERS:
        yield value.node.expr
    elif type(value) in _NUMBERS.values():
        yield value


def _summaries(module: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        metas = (it.meta for it in module.graph.nodes)
        return [list(_summary(it["example_value"])) if "example_value" in it else None for it in metas]


def saved(output: Any, module: Any, inputs: Sequence[Any]) -> Pickled:
    """Take this before the backend runs, since that adds to the shape environment."""
    env, contexts = output.shape_env, output.tracing_context.tensor_to_context
    generated = {*output.installed_globals, *output.import_sources}

    def of_input(node: fx.Node, value: Any) -> _Input:
        source = node.meta["grapharg"].source
        if not isinstance(value, torch.Tensor):
            return _Input(
                source, None, (type(value), value.node._expr) if type(value) in _NUMBERS else None, None, None
            )
        drawn = value.item() if type(source) is RandomValueSource else None
        return _Input(source, contexts.get(value), None, value.dtype, drawn)

    def is_set_aside(value: Any) -> bool:
        if (kind := type(value)) in (int, str):  # a context knows its environment by address
            return value == id(env) or value in generated
        return kind in _BLANKS or _is_users(kind) or (isinstance(value, type) and _is_users(value))

    state = {name: it for name, it in vars(env).items() if name not in _NOT_SAVED}
    held = {name: contexts.get(it) for name, it in (*module.named_parameters(), *module.named_buffers())}
    with torch._C.DisableTorchFunction():
        given = list(map(of_input, module.graph.find_nodes(op="placeholder"), inputs))
    parts = state, given, held, output.param_name_to_source, _summaries(module)
    data, set_aside = pickled(parts, is_set_aside)
    return Pickled(data, [_BLANKS.get(type(it), it) for it in set_aside])


@functools.lru_cache(maxsize=256)
def _is_users_module(name: str) -> bool:
    return owners.is_users(name)


def _is_users(kind: type) -> bool:
    """A source may have any object of the user's as a key."""
    return _is_users_module(kind.__module__)


def _restored(saved: Pickled, value_of: Callable[[Any], Any]) -> tuple[Any, ...]:
    env = symbolic_shapes.ShapeEnv(tracked_fakes=[])
    blanks = id(env), SLoc(None, None), CapturedTraceback(None)
    set_aside = [blanks[it] if type(it) is int else it for it in saved.set_aside]
    state, *rest = Pickled(saved.data, set_aside).load()
    vars(env).update(state, val_to_var={})
    for symbol, sources in env.var_to_sources.items():
        try:
            env.backed_var_to_val[symbol] = type(env.backed_var_to_val[symbol])(value_of(sources[0]))
        except Exception:  # such as a size of a view's base. If a guard had read it, it would be there
            continue
    return env, *rest


def _new_mode(env: Any) -> Any:
    with aot_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return torch._subclasses.FakeTensorMode(shape_env=env)


class Fakes:
    """One call's inputs to a saved graph, and the context in which Dynamo would give them to a backend."""

    def __init__(self, saved: Pickled, frame: Any) -> None:
        scope, found = {"G": frame.f_globals, "L": frame.f_locals}, {}  # type: ignore[var-annotated]
        helpers = dict(guards._get_closure_vars())
        self._value_of: Callable[[Any], Any] = lambda source: source.get_value(scope, helpers, found)
        self._saved = saved
        self.env, self._inputs, self._held, self.sources, self._expected = _restored(saved, self._value_of)
        self.context = TracingContext(_new_mode(self.env))
        self.inputs = list(map(self._real, self._inputs))

    def _real(self, saved: _Input) -> Any:
        value = self._value_of(saved.source) if saved.drawn is None else saved.drawn
        if saved.dtype and not isinstance(value, torch.Tensor):
            return torch.tensor(value, dtype=saved.dtype, device="cpu")
        if saved.number is None:
            return value
        kind, symbol = saved.number
        hint = None if symbolic_shapes.free_unbacked_symbols(symbol) else _NUMBERS[kind](value)
        return kind(SymNode(symbol, self.env, _NUMBERS[kind], hint))

    def _fake(self, value: Any, context: Any) -> Any:
        mode = self.context.fake_mode
        if not isinstance(value, torch.Tensor):
            is_opaque = isinstance(value, torch.ScriptObject) or _is_opaque(type(value))
            return fake_class_registry.maybe_to_fake_obj(mode, value) if is_opaque else value
        if context is None:
            return mode.from_tensor(value, static_shapes=True)
        self.context.tensor_to_context[value] = context
        return mode.from_tensor(value, source=context.tensor_source, symbolic_context=context)

    def run(self, module: Any) -> None:
        """Give each node its `example_value`. Raises Rejected if one is not as it was."""
        results: dict[fx.Node, Any] = {}
        inputs = zip(self.inputs, self._inputs, strict=True)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                value, saved = next(inputs)
                node._dynamo_source, results[node] = saved.source, self._fake(value, saved.context)
            elif node.op == "get_attr":
                held = fx.graph_module._get_attr(module, node.target)
                is_a_tensor = isinstance(held, torch.Tensor)
                results[node] = self._fake(held, self._held.get(node.target)) if is_a_tensor else held
            elif node.op != "output":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
                with self.context.fake_mode, enable_python_dispatcher():
                    results[node] = utils.run_node(None, node, args, kwargs, None)
                symbolic_shapes.rebind_unbacked(self.env, node, results[node])
        self.env.pending_fresh_unbacked_symbols.clear()
        for node, expected in zip(module.graph.nodes, self._expected, strict=True):
            if expected is not None:
                node.meta["example_value"] = results[node]
        for node, old, new in zip(module.graph.nodes, self._expected, _summaries(module), strict=True):
            if old != new and (len(old) != len(new) or not all(map(self._is_equal, old, new))):
                raise Rejected(f"{node.name} in its graph has another size, stride, dtype or device")
        self.context.fake_mode = _new_mode(self.env)  # the graph may have resized its fake inputs

    def _is_equal(self, old: object, new: object) -> bool:
        is_symbolic = isinstance(old, sympy.Basic) or isinstance(new, sympy.Basic)
        return old == new or (
            is_symbolic and self.env._maybe_evaluate_static(sympy.Eq(old, new)) is sympy.true
        )

    def follow_from(self, guarded: list[sympy.Basic]) -> bool:
        """Whether each shape guard added since loading is one of these, or follows from them."""
        env = _restored(self._saved, self._value_of)[0]
        if not (added := [it.expr for it in self.env.guards[len(env.guards) :] if it.expr not in guarded]):
            return True
        if not all(map(env.evaluate_expr, guarded)):
            return False
        count = len(env.guards)
        return all(map(env.evaluate_expr, added)) and len(env.guards) == count


_is_opaque = getattr(
    torch._library.opaque_object, "is_custom_class", torch._library.opaque_object.is_opaque_type
)
