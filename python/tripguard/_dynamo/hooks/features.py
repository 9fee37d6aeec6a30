"""The protections, shortcuts and reports. Each is on only if all of its rows in the manifest match."""

from typing import Literal, NamedTuple


class Feature(NamedTuple):
    kind: Literal["protection", "shortcut", "report"]
    title: str
    needs: tuple[str, ...] = ()
    """The features that must be on for this one to be. They come earlier in the table."""
    in_stock_since: int | None = None
    """The release from which PyTorch guards this itself, and our rule is off."""
    guards: tuple[str, ...] = ()
    """The kinds of strict guard that a rule adds, as logs and `relax` name them."""
    since: int = 0
    """For a shortcut: the first release that it is written for."""
    skipped: tuple[int, ...] = ()
    """The later releases that it is not written for."""

    def is_written_for(self, release: int) -> bool:
        return self.since <= release and release not in self.skipped


def _rule(title: str, *needs: str, guards: str = "", in_stock_since: int | None = None) -> Feature:
    return Feature("protection", title, ("assembly", *needs), in_stock_since, tuple(guards.split()))


# Each rule has a module of the same name in `strict/rules`. Rules make their guards from the last to the
# first, so a rule may ask one that is listed before it for more guards, as many ask `classes`.
RULES = {
    "settings": _rule("the guards that PyTorch skips for speed"),
    "module_hooks": _rule("module hooks", guards="EMPTY_NN_MODULE_HOOKS_DICT GLOBAL_MODULE_HOOKS"),
    "classes": _rule("changes to classes", guards="CLASS_BASES CLASS_LOOKUP"),
    "lookups": _rule("class attributes", "classes"),
    "shared_sources": _rule("equal attributes of unrelated classes", in_stock_since=15),
    "names": _rule("the names of classes and functions", "classes", in_stock_since=12, guards="EXACT_VALUE"),
    "operators": _rule("special methods", "classes"),
    "inheritance": _rule("super()", "classes"),
    "autograd_functions": _rule("autograd functions", "classes"),
    "tensor_methods": _rule("tensor methods", "classes"),
    "functions": _rule("functions and classes held in variables", guards="CALLABLE_MATCH"),
    "absent_attributes": _rule("new attributes", guards="ABSENT_ATTRIBUTE"),
    "absent_keys": _rule("new dict keys", guards="ABSENT_KEY"),
    "shadowed_builtins": _rule("globals that hide builtins", guards="SHADOWED_BUILTIN"),
    "instance_checks": _rule("isinstance and issubclass", guards="INSTANCE_CHECK"),
    "values": _rule("values that compare equal", guards="EXACT_VALUE"),
    "folded_slots": _rule("comparisons of dates, decimals and the like", guards="EXACT_VALUE"),
    "texts": _rule("objects that are turned into text", in_stock_since=14, guards="EXACT_VALUE"),
    "moved_keys": _rule("the order of an OrderedDict", guards="DICT_ORDER"),
    "ordering": _rule("the order of a copied dict", guards="DICT_ORDER"),
    "whole_dicts": _rule("dicts that are unpacked, copied or printed", "absent_keys", "ordering"),
    "casts": _rule("dicts that pass through typing.cast"),
    "environment": _rule("environment variables", guards="ENVIRONMENT"),
    "surroundings": _rule("imports, and a function's own globals", guards="IMPORTED_MODULE OWN_GLOBALS"),
    "registrations": _rule("new kernels for operators", guards="OPERATOR_RULES"),
    "backend_settings": _rule("the settings that choose kernels", guards="BACKEND_SETTING"),
    "inductor_config": _rule("Inductor's config", guards="BACKEND_SETTING"),
    "frozen_parameters": _rule("parameters that Inductor freezes", guards="FROZEN_VALUE"),
    "untraced_code": _rule(
        "code that only the backend runs",
        "tensor_methods",
        "registrations",
        "backend_settings",
        "environment",
        guards="UNTRACED_CODE",
    ),
    "cached_floats": _rule("floats that a cached graph has compiled in"),
    "reflection": _rule("the text of a class, dir() and annotations", guards="EXACT_VALUE"),
    "set_order": _rule("the order of a set", guards="SET_ORDER"),
    "stored_constants": _rule("the fields of stored constants", guards="EXACT_VALUE"),
    "hidden_methods": _rule("attributes that hide a tensor's method", guards="ABSENT_ATTRIBUTE"),
    "torch_state": _rule("autocast dtypes", guards="TORCH_STATE"),
    "groups": _rule("process groups and device meshes", guards="TORCH_STATE"),
    "opaque_methods": _rule("what the methods of opaque objects answer", "untraced_code"),
    "identity": _rule("objects that become one, or two", guards="DISTINCT_OBJECTS SAME_OBJECT"),
    "tensor_metadata": _rule("tensors matched by identity", guards="TENSOR_METADATA"),
    "tensor_properties": _rule("what code reads of a tensor's history and storage", guards="TENSOR_METADATA"),
    "former_views": _rule("recompiling for converted views"),
    "storage": _rule("inputs that share storage", guards="SEPARATE_STORAGE"),
    "randomness": _rule("random generators"),
    "nested_regions": _rule("layers that share a nested region"),
    "blind_spots": _rule("naming what no guard can see"),
}

FEATURES = {
    "hiding": Feature("report", "keeping Dynamo out of Tripguard's own code"),
    "assembly": Feature("protection", "strict guards", ("hiding",)),
    **RULES,
    "fresh_tensors": Feature("protection", "NumPy values under inference_mode"),
    "captured_graphs": Feature("protection", "CUDA graphs that are captured by hand", ("hiding",)),
    "misses": Feature("report", "explain() and no_recompiles()", ("hiding",)),
    "recording": Feature("report", "changes in your own names, and the profile", ("misses",)),
    "variants": _rule("a separate budget for the recompiles that strict guards cause", "recording"),
    "phases": Feature("report", "the phases of a compile", ("misses",)),
    "graph_breaks": Feature("report", "graph breaks in the profile", ("misses",)),
    "eager_calls": Feature("report", "counting and forbidding the calls that run eagerly", ("recording",)),
    "dropped_guards": Feature("report", "the warning when guards are dropped", ("misses",)),
    "audit": Feature("report", "the audit", ("recording",)),
    "startup": Feature("report", "the start of `tripguard run`"),
    "engine": Feature("shortcut", "the engine", ("recording",)),
    "checkpoints": Feature("shortcut", "recomputing a checkpoint with the same entries", ("engine",)),
    "guard_kinds": Feature("shortcut", "every kind of guard in the engine", ("engine",)),
    "tensor_layout": Feature("shortcut", "reading tensors in place", ("engine",)),
    "dict_watchers": Feature("shortcut", "witnesses on dicts", ("engine",)),
    "annotations": Feature("shortcut", "the native check of FX annotations", ("engine",)),
    "compile_wrapper": Feature("shortcut", "the native wrapper and direct lookup", ("engine",)),
    "module_call": Feature("shortcut", "the native call of a module", ("engine",)),
    "wrapper_module_call": Feature("shortcut", "the native call of a compiled module", ("module_call",)),
    "feed": Feature("shortcut", "graph inputs from the check", ("engine",)),
    "disable_wrapper": Feature("shortcut", "the native call of a graph", ("feed",)),
    "enter_hooks": Feature("shortcut", "the native count of calls", ("engine",), since=13),
    "resuming": Feature("shortcut", "the direct lookup after a graph break", ("engine",), since=13),
    "epilogues": Feature("shortcut", "shorter bytecode after a graph", ("feed",), since=13),
    "plans": Feature("shortcut", "the native run-time wrappers", ("disable_wrapper",), since=13),
    "graph_trees": Feature(
        "shortcut",
        "the native replay under reduce-overhead",
        ("tensor_layout",),
        since=11,
        skipped=(12, 13, 15),
    ),
    "build_speedups": Feature("shortcut", "quicker guard building"),
    "recompiles": Feature(
        "shortcut", "sharing graphs and generalising values", ("variants", *RULES), since=14
    ),
    "saving": Feature("shortcut", "the cache on disk", ("engine", "variants", *RULES), since=14),
}
