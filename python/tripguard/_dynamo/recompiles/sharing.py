"""Gives an entry the code of an equal graph that has been compiled, in place of calling the backend.

Equal keys are not enough, since a backend makes assumptions of its own: it adds shape guards, and runs
untraced code that reads settings. Those must hold now too, and the new entry takes them on.
"""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo import config
from torch._functorch import config as aot_config

from tripguard._dynamo import assumptions, extensions, inductor, operators
from tripguard._dynamo.plans import training
from tripguard._dynamo.recompiles.graph_keys import Keys, Unequal


@dataclasses.dataclass(eq=False)
class Graph:
    """What a backend has made of a graph. Each entry that uses it keeps it alive, and nothing else does."""

    code: Callable[..., Any]
    key: Hashable = None
    """None if it cannot be shared."""
    key_hash: int = 0
    conditions: Sequence[sympy.Basic] = ()
    """The shape guards that the backend has added."""
    ranges: Hashable = None
    reads: Sequence[str] = ()
    """What its untraced code has read, as `untraced.cache_checks` writes it."""
    runs_live: bool = False
    has_wrappers: bool = False
    trainers: list[Any] = dataclasses.field(default_factory=list)
    """The `autograd.Function`s that AOTAutograd has made for it, until it is first shared."""
    saved: Any = None
    """For the cache on disk."""


_graphs = weakref.WeakValueDictionary[int, Graph]()
_numbers = itertools.count()
loaded = weakref.WeakValueDictionary[str, Graph]()
"""The graphs that have come from the cache on disk, by their names there."""


def forget() -> None:
    _graphs.clear()
    loaded.clear()


def _require_shareable(output: Any, module: Any, backend: Any) -> None:
    record, watch = assumptions.of(output), assumptions.of(output).scratch.watch
    has_hooks = getattr(output, "saved_tensors_hooks_subgraph_names", None)
    is_debugged = config.verify_correctness or config.repro_after or config.debug_backend_override
    is_debugged = is_debugged or config.debug_inductor_config_override
    if watch is None or watch.module is not module or record.unseen or watch.graph.unknown_calls:
        raise Unequal("not all that its untraced code depends on is known")
    if is_debugged or has_hooks or output.shape_env.specializations or inductor.freezes(backend):
        raise Unequal("the backend is given more than the graph")
    if torch.compiler.config.force_disable_caches:
        raise Unequal("PyTorch's caches are disabled")


class Lookup:
    """For one call of the backend. Make it just before that call, which rewrites the graph."""

    def __init__(self, output: Any, module: Any, inputs: Sequence[Any], backend: Any) -> None:
        self._output, self._module = output, module
        self._record, self._keys = assumptions.of(output), Keys(output.shape_env)
        self._key: Hashable = None
        with contextlib.suppress(Unequal):
            _require_shareable(output, module, backend)
            additions = frozenset(self._record.backend_key.texts), extensions.overrides()
            self._key = self._keys.of_compile(module, inputs, backend), additions
        self._hash = hash(self._key)

    def find(self) -> Graph | None:
        alike = (it for it in list(_graphs.values()) if it.key_hash == self._hash and it.key == self._key)
        if (graph := next(filter(self._take_on, alike), None)) is None:
            return None
        self._record.scratch.runs_live = graph.runs_live
        if graph.has_wrappers:
            self._output.tracing_context._tripguard_has_wrappers = True
        while graph.trainers:
            _allow_retaining(graph.trainers.pop())
        return graph

    def _take_on(self, graph: Graph) -> bool:
        """Whether the backend's assumptions hold. If so, the entry that is being made now has them too."""
        env, own = self._output.shape_env, {new: old for old, new in self._keys.symbols.items()}
        conditions = [it.xreplace(own) for it in graph.conditions]
        if not all(it.xreplace(env.backed_var_to_val) is sympy.true for it in conditions):
            return False
        if not self._record.scratch.watch.take_on(graph.reads):
            return False
        return all(map(env.evaluate_expr, conditions)) and self._keys.ranges() == graph.ranges

    def compile(self, call_backend: Callable[[], Any]) -> Graph:
        context, guards = self._output.tracing_context, self._output.shape_env.guards
        count, functions = len(guards), set(torch.autograd.Function.__subclasses__())
        graph = Graph(code := call_backend())
        graph.runs_live = operators.runs_live(code, self._module)
        watch, added = self._record.scratch.watch, guards[count:]
        # These say which inputs are one tensor or overlap, and are tied to this entry's sources.
        if self._key is None or context.guards_context.aotautograd_guards:
            return graph
        reads = [] if graph.runs_live else watch.written()
        is_about_others = any(it.expr.free_symbols - self._keys.symbols.keys() for it in added)
        if reads is None or is_about_others or self._record.unseen or watch.graph.unknown_calls:
            return graph
        graph.key, graph.key_hash, graph.reads = self._key, self._hash, reads
        graph.conditions, graph.ranges = self._keys.conditions(added), self._keys.ranges()
        graph.has_wrappers = hasattr(context, "_tripguard_has_wrappers")
        made = (it for it in torch.autograd.Function.__subclasses__() if it not in functions)
        graph.trainers = [it for it in made if "_backward_impl" in vars(it)]
        _graphs[next(_numbers)] = graph
        return graph


def _allow_retaining(function: Any) -> None:
    """Let one entry use `retain_graph` after another has had the backward graph compiled without it.

    That graph overwrites some of its saved tensors, so it is given copies of them.
    """
    backward, this = function._backward_impl, weakref.ref(function)

    @functools.wraps(backward)
    def retaining(context: Any, inputs: list[Any]) -> Any:
        function: Any = this()
        if function.compiled_bw is None or not torch._C._autograd._get_current_graph_task_keep_graph():
            return backward(context, inputs)
        training.copy_donated(inputs, function.metadata)
        with aot_config.patch(donated_buffer=False):  # or PyTorch would refuse
            return backward(context, inputs)

    function._backward_impl = staticmethod(retaining)
