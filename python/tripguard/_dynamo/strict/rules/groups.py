"""What process groups and device meshes have answered, which Dynamo folds into constants."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._library.fake_class_registry import FakeScriptObject

from tripguard._dynamo import process_groups
from tripguard._dynamo.hooks.patches import name_of
from tripguard._dynamo.operators import nodes_in

from ..framework import (
    GuardCursor,
    Label,
    Patches,
    Trace,
    assume,
    assumed,
    backend_key,
    manifest,
    strict_guard,
)

# These follow from the ranks, the shape and the names of a mesh, which stock guards.
_GUARDED_OF_A_MESH = ("size", "_get_mesh_dim_by_name")
_THE_JOB = Label("TORCH_STATE", "process groups")
_COMPARISONS = ("__eq__", "__ne__")  # Meshes compare by those too, and groups by identity.


def install(patches: Patches) -> None:
    patches.before(manifest.TORCH_FUNCTION_CALL, _function_called)
    patches.before(manifest.BACKEND_CALLED, _compiling)
    patches.after(manifest.OPAQUE_METHOD, _method_called)


def _function_called(variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if process_groups.is_query(variable):
        _asked(variable.value.__module__, variable.value.__name__, args, kwargs)


def _real(value: Any) -> Any:
    return value.real_obj if type(value) is FakeScriptObject else value


def _group_or_mesh(variable: Any) -> Any:
    value = _real(vars(variable.realize()).get("value"))
    return value if process_groups.is_group(value) or process_groups.is_mesh(value) else None


def _method_called(result: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
    if (owner := _group_or_mesh(variable)) is None or name in _COMPARISONS:
        return
    if _group_or_mesh(result) is not None:  # It has no source, so what is read of it gets no guard.
        _rely_on_the_job()
        if variable.source:
            assume(Label("TORCH_STATE", name), variable.source, _require_groups, of=dist.DeviceMesh)
    elif result.is_python_constant() and not (name in _GUARDED_OF_A_MESH and process_groups.is_mesh(owner)):
        _asked(None, name, (variable, *args), kwargs)


@dataclasses.dataclass(frozen=True)
class _Question:
    """A call for `process_groups.ask`. Among its values, `...` stands for the group or the mesh."""

    module: str | None
    name: str
    keywords: tuple[str, ...]
    values: tuple[Any, ...] = dataclasses.field(hash=False)

    def words(self, subject: str) -> str:
        values = [subject if it is ... else repr(it) for it in self.values]
        owner = "" if self.module else f"{values.pop(0)}."
        return f"{owner}{self.name}({', '.join(values)})"


def _asked(module: str | None, name: str, args: Any, kwargs: Any) -> None:
    """Dynamo compiles in the answer, and guards little but that the next call gets a group or a mesh."""
    variables = (*args, *kwargs.values())
    subjects = [it for it in variables if _group_or_mesh(it) is not None]
    others = [it for it in variables if _group_or_mesh(it) is None]
    if len(subjects) > 1:
        assumed().unseen.add(f"it calls {name} with several process groups or meshes")
    elif subjects and not subjects[0].source:  # The trace has taken it from a mesh.
        _rely_on_the_job()
    elif all(it.is_python_constant() for it in others):  # or else Dynamo does not answer
        values = tuple(it.as_python_constant() if _group_or_mesh(it) is None else ... for it in variables)
        source = subjects[0].source if subjects else None
        question = _Question(module, name, tuple(kwargs), values)
        assume(Label("TORCH_STATE", name), source, _require_same_answer, question, bool(subjects))


def _answer(question: _Question, subject: object) -> object:
    values = [subject if it is ... else it for it in question.values]
    return _ask(process_groups.ask, (question.module, question.name, question.keywords, *values))


def _require_same_answer(cursor: GuardCursor, question: _Question, has_subject: bool) -> None:
    cursor = cursor if has_subject else cursor.held(torch, "torch")
    answer = _answer(question, _real(cursor.value))
    cursor.require(
        lambda it: _answer(question, _real(it)) == answer, f"{question.words(cursor.text)} == {answer!r}"
    )


def _group_names(mesh: Any) -> list[object]:
    """Those that a slice of this mesh may have."""
    meshes = mesh, *(mesh._root_mesh or mesh)._flatten_mapping.values()
    return [list(getattr(it, "_dim_group_names", ())) for it in meshes]


def _require_groups(cursor: GuardCursor) -> None:
    names = _group_names(cursor.value)
    cursor.require(lambda it: _group_names(_real(it)) == names, f"{cursor.text} has the same process groups")


class _SameJob:
    """A guard for code that may have compiled in this process's place in any mesh, or the name of any group.

    Those change only if the default group is destroyed and made anew. Loading has its own checks of them, so
    a saved copy starts from the process that loads it.
    """

    def __init__(self) -> None:
        self._default = (default := dist.group.WORLD) and weakref.ref(default)
        self._rank, self._groups = self._now()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SameJob, ()

    @staticmethod
    def _now() -> tuple[object, dict[str, object]]:
        ranks = dist.distributed_c10d._world.pg_group_ranks
        groups = {name: dict(ranks.get(it, ())) for name, it in process_groups.by_name().items()}
        return _ask(dist.get_rank, ()), groups  # type: ignore[return-value]

    def __call__(self, _torch: object) -> bool:
        default = dist.group.WORLD
        if default is not None and self._default and self._default() is default:
            return True
        rank, groups = self._now()
        if is_same := rank == self._rank and self._groups.items() <= groups.items():
            self._default = default and weakref.ref(default)
        return is_same


def _rely_on_the_job() -> None:
    assume(_THE_JOB, None, _require_same_job)


def _require_same_job(root: GuardCursor) -> None:
    root.held(torch, "torch").require(_SameJob(), "the rank and the process groups are unchanged")


def _mesh_of(value: Any) -> Any:
    value = _real(value._spec.mesh if process_groups.is_on_a_mesh(value) else value)
    return value if process_groups.is_mesh(value) else None


def _compiling_for(mesh: Any) -> None:
    """The backend compiles in this rank's part of a DTensor, and its groups. Its cache's key has neither."""
    _rely_on_the_job()
    config = torch.compiler.config
    if process_groups.RANK_TAG not in config.cache_key_tag and not getattr(config, "compile_on_one_rank", 0):
        backend_key.add(f"rank {_ask(dist.get_rank, ())} in the groups {_group_names(mesh)}")


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    values = (it.meta.get("example_value") for it in nodes_in(module))
    for mesh in {id(it): it for it in map(_mesh_of, values) if it is not None}.values():
        _compiling_for(mesh)


def make_guards(trace: Trace) -> Iterator[Any]:
    if not name_of(manifest.OPAQUE_METHOD) and dist.is_available() and dist.is_initialized():
        # In this release nothing shows what a mesh was asked.
        guards = trace.of_kind("OPAQUE_OBJ_GUARD_FN_MATCH", "EQUALS_MATCH", "ID_MATCH")
        if any(process_groups.is_mesh(trace.value(it.originating_source)) for it in guards):
            yield strict_guard(_THE_JOB, None, None, _require_same_job)


def _ask(query: Any, arguments: tuple[Any, ...]) -> object:
    try:
        return query(*arguments)
    except (RuntimeError, ValueError, KeyError):
        return None
