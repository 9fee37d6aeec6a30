"""The engine's side of each of PyTorch's cache entries, from when PyTorch makes it until it drops it.

PyTorch's cache entry reads `guard_manager.root` once, and keeps a raw pointer. For that moment the root is a
thin one, whose only guard is the engine's. All else sees the stock tree, which explains recompiles.
"""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame
from torch._dynamo.guards import GuardManagerWrapper, RootGuardManager
from torch._dynamo.utils import ExactWeakKeyDictionary

from tripguard import _core
from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches, name_of
from tripguard._dynamo.lowering.draft import MARK, Note
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._engine.builder import Built, Failure

innermost_backend = getattr(eval_frame, "innermost_backend", None) or functools.partial(
    eval_frame.innermost_fn, unaltered_fn_attr="_torchdynamo_orig_backend"
)


@dataclasses.dataclass(eq=False)
class ManagedEntry:
    """The engine's side of one cache entry."""

    entry: _core.Entry
    built: Built[Note]
    kept_alive: list[object]
    stock_root: Any
    manager: "weakref.ref[Any]"
    """PyTorch's wrapper around the stock tree."""
    owner: "weakref.ref[Any]"
    """The CheckFunctionManager that built the guards."""
    thin_root: Any = None
    """None if PyTorch's own evaluator checks the entry. The engine's tree then only serves reports."""
    cache: _core.Cache | None = None
    needs_stock_lookup: bool = False
    ends_the_call: bool = False
    """Whether its code runs to the function's end, with no graph break."""
    is_loaded: bool = False
    """Whether it came from the cache on disk. Its `stock_root` then only calls the plain evaluator."""
    journal_time: int | None = None
    """When it was compiled, if writes to what it reads have been followed since."""
    code_watch: "weakref.finalize[Any, Any] | None" = None
    """None once the entry has been dropped."""
    backend: object = None
    is_original: bool = True
    """Whether stock would have compiled it too. See `variants`."""
    conditions: Sequence[Callable[[dict[str, Any]], bool]] = ()
    """For a variant: tests of a call's variables that all pass while the change that caused it lasts."""
    variants: Any = None
    """The `VariantGroup` of its variants."""
    on_drop: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    invalidate: Callable[[str], None] | None = None
    """For a variant: the function that makes PyTorch drop it."""

    def call_on_stock_hit(self, listener: Callable[[dict[str, Any]], object]) -> None:
        """For an entry with no thin root: call `listener` with the variables of each call that passes."""

        def hear(variables: dict[str, Any]) -> bool:
            with torch._C._EnableTorchFunction():  # stock's tree has turned it off, and guards would see that
                listener(variables)
            return True

        self.stock_root.add_epilogue_lambda_guard(hear, *survey.explanation(["tripguard"], None))


# A thin root may be running when its entry is dropped, so it is kept alive until no check is.
_dropped_while_checking: list[ManagedEntry] = []

variant_codes = ExactWeakKeyDictionary()
"""The compiled code of each variant."""

# Regions came with `isolate_recompiles`, in PyTorch 2.13.
current_region = getattr(frame_hooks, "get_eval_frame_isolate_recompiles_id", functools.partial(int, -1))


def region_of(entry: Any) -> int:
    return getattr(entry, "isolate_recompiles_id", -1)


def managed_entry(manager: object) -> ManagedEntry | None:
    managed = vars(manager).get("_tripguard")
    return managed if isinstance(managed, ManagedEntry) else None


def live_entries(code: types.CodeType) -> list[Any]:
    """PyTorch's entries for this code. They must not be kept: nothing keeps their memory valid."""
    return [entry for entry in frame_hooks._debug_get_cache_entry_list(code) if entry.code is not None]


def sibling_entries(code: types.CodeType, backend: object, region: int) -> list[Any]:
    """The entries that PyTorch's lookup would choose among."""
    here = [entry for entry in live_entries(code) if region_of(entry) == region]
    return [entry for entry in here if entry.backend is backend or entry.backend == backend]


def cache_of(siblings: list[Any]) -> _core.Cache | None:
    """The engine's cache of these entries, to which it adds the new ones. None if one is not the engine's."""
    managed_entries = [managed_entry(entry.guard_manager) for entry in siblings]
    ours = [it for it in managed_entries if it and it.thin_root and not it.needs_stock_lookup]
    if not ours or len(ours) < len(siblings):
        return None
    cache = next((it.cache for it in ours if it.cache), None) or _core.frame_cache()
    for managed, cache_entry in zip(reversed(ours), reversed(siblings), strict=True):
        if managed.cache is None:
            managed.cache = cache
            _core.set_code(managed.entry, _for_direct_calls(cache_entry.code), managed.ends_the_call)
            cache.add(managed.entry)
    return cache if all(it.cache is cache for it in ours) else None


def _for_direct_calls(code: types.CodeType) -> types.CodeType:
    """A copy of an entry's code, marked so that Dynamo runs it and does not compile it again."""
    copy = code.replace()
    frame_hooks.set_code_exec_strategy(copy, _SKIP)
    if code in variant_codes:
        variant_codes[copy] = True
    return copy


_SKIP = frame_hooks._FrameExecStrategy(frame_hooks._FrameAction.SKIP, frame_hooks._FrameAction.DEFAULT)


def _restore_root(name: str, manager: Any, value: object) -> None:
    vars(manager)[name] = value
    if managed := managed_entry(manager):
        manager.root = managed.stock_root


@functools.cache
def _manager_class(name: str) -> type:
    """A guard manager class that puts the stock root back when PyTorch, having read the root, sets `name`."""
    hook = _core.assignment_hook(functools.partial(_restore_root, name))
    members = {name: hook, "check_verbose": _check_verbose}
    return type(GuardManagerWrapper.__name__, (GuardManagerWrapper,), members)


def _check_verbose(manager: Any, variables: dict[str, Any]) -> Any:
    """The check that explains a recompile. It catches what stock's guards raise on, say, a nested tensor."""
    try:
        return _core.call_stock_check(manager.root.check_verbose, variables)
    except RuntimeError as error:
        manager.root.check({})  # a check that fails clears what the relations have seen
        reason = f"a guard raised {str(error).splitlines()[0]}"
        return types.SimpleNamespace(result=False, verbose_code_parts=[reason], user_stack=None)


def passes_stock_tree(root: Any, variables: dict[str, Any]) -> bool:
    try:
        return bool(_core.call_stock_check(root.check, variables))
    except RuntimeError:
        root.check({})
        return False


def strict_notes(managed: ManagedEntry, failure: Failure) -> list[Note]:
    """The notes of the guards that fail, or none if stock has one of them too."""
    notes = managed.built.notes_of(failure)
    return notes if all(note.strict for note in notes) else []


def _suits_stock(reference: "weakref.ref[ManagedEntry]", variables: dict[str, Any]) -> bool:
    managed = reference()
    return managed is not None and all(strict_notes(managed, it) for it in managed.built.failures(variables))


def put_engine_in_charge(managed: ManagedEntry, manager: Any) -> None:
    """Give the manager a thin root that runs the engine. Call this just before PyTorch makes its entry."""
    root = RootGuardManager()
    gate = _core.gate(managed.entry, functools.partial(_suits_stock, weakref.ref(managed)))
    root.add_lambda_guard(gate, *survey.explanation(["tripguard"], None))
    manager.__class__ = _manager_class(name_of(manifest.ENTRY_MADE))
    # From PyTorch 2.16 a lookup holds the manager, and counts on that to keep the root alive.
    managed.thin_root = manager._tripguard_root = manager.root = root


def watch(managed: ManagedEntry, compiled_code: types.CodeType) -> None:
    """Drop the entry when its compiled code dies, since PyTorch frees some entries with no call to a hook."""
    managed.code_watch = weakref.finalize(compiled_code, drop, managed)
    managed.code_watch.atexit = False


@never_compile
def drop(managed: ManagedEntry) -> None:
    if managed.code_watch is None:
        return
    managed.code_watch.detach()
    managed.code_watch = managed.invalidate = None
    _core.new_epoch()
    if _core.checks_running():
        _dropped_while_checking.append(managed)
    else:
        _dropped_while_checking.clear()
    managed.entry.retire()
    if manager := managed.manager():
        del manager._tripguard
    while managed.on_drop:
        managed.on_drop.pop()()
    # Otherwise the finalisers of guarded classes keep the owner's stock tree for as long as they live.
    if (owner := managed.owner()) and vars(owner).get("guard_manager") is manager:
        vars(owner).pop("guard_manager", None)


def _invalidating(original: Callable[..., None]) -> Callable[..., None]:
    """Make `invalidate` drop our entry too. Dynamo binds it with the guards, so it outlives `disable()`."""

    @never_compile
    def invalidate(owner: Any, obj_str: str) -> None:
        manager = vars(owner).get("guard_manager")
        managed = manager and managed_entry(manager)
        # The globals that Dynamo has added for an entry, which its guards read, go when its code does.
        code = managed and managed.code_watch and managed.code_watch.peek()
        original(owner, obj_str)
        if managed:
            if (tombstone := vars(owner).get("guard_manager")) is not manager:
                tombstone._tripguard_explained = obj_str == _EVICTED
                if managed.is_original and MARK in obj_str:  # stock would still have this entry
                    tombstone._tripguard_outlived, tombstone._tripguard_code = managed, code
            drop(managed)

    return invalidate


_EVICTED = "a variant that had to make way"


def evict(variant: ManagedEntry) -> None:
    if variant.invalidate:
        variant.invalidate(_EVICTED)


on_reset: list[Callable[[], object]] = []
"""Each is called when the entries of some code are dropped, as by `torch.compiler.reset()`."""


def _resetting(original: Callable[[Any], None]) -> Callable[[Any], None]:
    @never_compile
    def reset_code(code: Any) -> None:
        entries = live_entries(code) if isinstance(code, types.CodeType) else ()
        managed_entries = [managed_entry(entry.guard_manager) for entry in entries]
        original(code)
        for managed in filter(None, managed_entries):
            drop(managed)
        for listener in on_reset:
            listener()

    return reset_code


def leave_to_stock_lookup(code: types.CodeType) -> None:
    """End direct lookups for code that PyTorch now treats specially, as after `skip_code` or at its limit."""
    for entry in live_entries(code):
        if managed := managed_entry(entry.guard_manager):
            managed.needs_stock_lookup = True
            _core.new_epoch()


def install(patches: Patches) -> None:
    patches.wrap(manifest.ENTRY_INVALIDATED, _invalidating)
    for hook in manifest.CODE_RESET:
        patches.wrap(hook, _resetting)
