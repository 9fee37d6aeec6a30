"""The manifest: one row for each place where Tripguard patches PyTorch, or reproduces its work.

A key such as `14` means "from PyTorch 2.14 on". `rows.Hook` explains the columns.
"""

from tripguard._dynamo.hooks.rows import Builtin, Digest, Field, Forms, Hook, Name

_OBJECT = ".variables.user_defined:UserDefinedObjectVariable"
_CLASS = ".variables.user_defined:UserDefinedClassVariable"
_MODULE = ".variables.nn_module:UnspecializedNNModuleVariable"
_TENSOR = ".variables.tensor:TensorVariable"
_SUBCLASS = ".variables.torch_function:TensorWithTFOverrideVariable"
_FUNCTION = ".variables.functions:UserFunctionVariable"
_CLOSURE = ".variables.functions:NestedUserFunctionVariable"
_WRAPPER = ".variables.functions:WrapperUserFunctionVariable"  # a function under `lru_cache`
_PYTHON_MODULE = ".variables.misc:PythonModuleVariable"
_BUILTIN = ".variables.builtin:BuiltinVariable"
_DICT = ".variables.dicts:ConstDictVariable"
_ATTRIBUTES = ".variables.dicts:SideEffectsProxyDict"  # what stands for an object's `__dict__`
_VARIABLE_BUILDER = ".variables.builder:VariableBuilder"
_TRANSLATOR = ".symbolic_convert:InstructionTranslatorBase"
_GUARDS = ".guards:CheckFunctionManager"
_FRAME_HOOKS = "torch._C._dynamo.eval_frame"

_CALL = "call_function(self, tx, args, kwargs)"
_METHOD = "call_method(self, tx, name, args, kwargs)"
_HASATTR = "call_obj_hasattr(self, tx, name)"
_GETATTR = {10: "var_getattr(self, tx, name)", 14: "tp_getattro_impl(self, tx, name)"}

# Tracing: objects and their classes.
OBJECT_GETATTR = Hook(_OBJECT, _GETATTR, "lookups")
OBJECT_GENERIC_GETATTR = Hook(
    _OBJECT, {10: _GETATTR[10], 13: "generic_getattr(self, tx, name)"}, "absent_attributes"
)
OBJECT_HAS_KEY = Hook(_OBJECT, "has_key_in_generic_dict(self, tx, key)", "absent_attributes")
OBJECT_SETATTR = Hook(_OBJECT, {10: "method_setattr_standard(self, tx, name, ...)", 16: None}, "lookups")
GENERIC_SETATTR = Hook(
    ".variables.object_protocol", {16: "object_generic_setattr_str(tx, obj, name, value)"}, "lookups"
)
OBJECT_CALL = Hook(_OBJECT, _CALL, "lookups")
OBJECT_METHOD = Hook(_OBJECT, _METHOD, "lookups")
OBJECT_COMPARING_METHOD = Hook(_OBJECT, {10: _METHOD, 13: None}, "identity")
OBJECT_MRO_LOOKUP = Hook(_OBJECT, {12: "lookup_class_mro_attr(self, name)"}, "lookups")
OBJECT_BASE_METHOD = Hook(_OBJECT, "_maybe_get_baseclass_method(self, name)", "lookups", inherited_since=11)
OBJECT_STATIC_LOOKUP = Hook(_OBJECT, "_getattr_static(self, name)", "lookups")
OBJECT_GETATTR_LOOKUP = Hook(_OBJECT, "_check_for_getattr(self)", "lookups")
_HASH = {10: "get_python_hash(self)", 13: "hash_impl(self, tx)", 16: "tp_hash_impl(self, tx)"}
OBJECT_HASH = Hook(_OBJECT, _HASH, "operators identity folded_slots")
_COMPARE = {13: "richcompare_impl(self, tx, other, op)", 14: "tp_richcompare_impl(self, tx, other, op)"}
OBJECT_COMPARE = Hook(_OBJECT, _COMPARE, "operators identity folded_slots")
OBJECT_REPR = Hook(_OBJECT, {13: "repr_impl(self, tx)", 14: "tp_repr_impl(self, tx)"}, "operators")
OBJECT_STR = Hook(_OBJECT, {14: "tp_str_impl(self, tx)"}, "operators")
_BY_MRO = "get_source_by_walking_mro(self, tx, name)"
OBJECT_MRO_SOURCE = Hook(_OBJECT, {12: _BY_MRO, 15: None}, "shared_sources audit")
CLASS_MRO_SOURCE = Hook(_CLASS, {13: _BY_MRO, 15: None}, "shared_sources audit")
CLASS_GETATTR = Hook(_CLASS, _GETATTR, "lookups names")
CLASS_REPR = Hook(_CLASS, {13: "repr_impl(self, tx)", 14: "tp_repr_impl(self, tx)"}, "reflection")
CLASS_AS_CONSTANT = Hook(_CLASS, "as_python_constant(self)", "reflection")
CLASS_CALL = Hook(_CLASS, _CALL, "lookups saving")
CLASS_METHOD = Hook(_CLASS, _METHOD, "lookups")
METACLASS_LOOKUP = Hook(_CLASS, {12: "lookup_metaclass_attr(self, name)"}, "lookups")
SLOT_TABLES = (
    Hook(".variables.object_protocol", {12: "_get_cached_slots(obj_type)"}, "operators"),
    Hook(".variables.base", {14: "_tp_type(obj_type)"}, "operators"),
    Hook(".variables.base", {14: "_compute_slotdefs(obj_type)"}, "operators"),
)
NAMED_TUPLE_READS = (  # later, a named tuple is a user-defined object
    Hook(".variables.lists:NamedTupleVariable", {10: _GETATTR[10], 11: None}, "lookups"),
    Hook(".variables.lists:NamedTupleVariable", {10: _HASATTR, 11: None}, "lookups"),
)
SUPER_LOOKUP = Hook(
    ".variables.misc:SuperVariable", "_resolved_getattr_and_source(self, tx, name)", "inheritance"
)
CONTEXT_MANAGER = Hook(
    ".variables.ctx_manager:GenericContextWrappingVariable", "__init__(self, cm_obj, ...)", "operators"
)

# Tracing: PyTorch's own objects.
MODULE_CALL = Hook(_MODULE, _CALL, "module_hooks lookups absent_attributes")
MODULE_METHOD = Hook(_MODULE, _METHOD, "lookups")
OPTIMIZER_METHOD = Hook(".variables.optimizer:OptimizerVariable", _METHOD, "lookups", inherited_since=15)
AUTOGRAD_FUNCTION_METHOD = Hook(".variables.misc:AutogradFunctionVariable", _METHOD, "autograd_functions")
TORCH_FUNCTION_CALL = Hook(
    ".variables.torch:TorchInGraphFunctionVariable", _CALL, "torch_state groups untraced_code saving"
)
TENSOR_INIT = Hook(_TENSOR, "__init__(self, ...)", "tensor_methods")
TENSOR_GETATTR = Hook(_TENSOR, _GETATTR, "tensor_methods tensor_properties hidden_methods blind_spots")
TENSOR_DYNAMIC_GETATTR = Hook(_TENSOR, "dynamic_getattr(self, tx, name)", "absent_attributes")
TENSOR_METHOD = Hook(_TENSOR, _METHOD, "tensor_methods")
SUBCLASS_GETATTR = Hook(_SUBCLASS, _GETATTR, "tensor_methods")
SUBCLASS_METHOD = Hook(_SUBCLASS, _METHOD, "tensor_methods")
STORAGE_METHOD = Hook(
    ".variables.tensor:UntypedStorageVariable", _METHOD, "tensor_properties", inherited_since=14
)
DESCRIBE_TENSOR = Hook(
    "torch._subclasses.meta_utils:MetaTensorDescriber", "describe_tensor(self, t, ...)", "former_views"
)
TENSOR_HASH = Hook(_TENSOR, _HASH, "identity")


def _region(form: str, inside: str = "") -> Hook:
    return Hook(f".variables.invoke_subgraph{inside}", {12: form}, "nested_regions")


REGION_CALL = _region("_call_function(self, tx, args, kwargs)", ":InvokeSubgraphHigherOrderVariable")
REGION_REUSE = _region("is_reuse_eligible(tx, body_r, fingerprint, tracing_info, ...)")
REGION_SAVED = _region(
    "save_reuse_entry(tx, fn_var, fingerprint, body_name, body_gmod, config, p_args, body_r, example_value, "
    "max_reuse_entries, condition, hash_key)"
)
REGION_MATCHED = _region("is_reusable(tx, condition, fingerprint, cached_entry)")
REGION_FOUND_BY_HASH = _region("find_reuse_entry_by_key(tx, fn_var, hash_key)")
REGION_STAMPED = _region("stamp_out_subgraph(tx, fingerprint, cached)")
REGIONS_MERGED = Hook(
    ".variables.higher_order_ops",
    "are_same_graph_modules(fn_name, a_mod, b_mod, fake_mode)",
    "nested_regions",
)
VALUE_PUSHED = Hook(_TRANSLATOR, {12: "push(self, val)"}, "nested_regions")
WRITE_SOUGHT = Hook(
    ".side_effects:SideEffects", {12: "has_pending_mutation_of_attr(self, item, name, ...)"}, "nested_regions"
)

# Tracing: functions, Python modules and builtins.
FUNCTION_INLINED = Hook(_FUNCTION, "bind_args(self, parent, args, kwargs)", "functions environment saving")
FUNCTION_GETATTR = Hook(_FUNCTION, _GETATTR, "absent_attributes names reflection", inherited_since=14)
FUNCTION_HASATTR = Hook(_FUNCTION, _HASATTR, "absent_attributes", inherited_since=14)
FUNCTION_FIELD = Hook(_FUNCTION, {14: "_fn_getattr(self, tx, name)", 15: None}, "reflection")
WRAPPER_READS = (
    Hook(_WRAPPER, {14: _GETATTR[14]}, "absent_attributes", inherited_since=14),
    Hook(_WRAPPER, {14: _HASATTR}, "absent_attributes", inherited_since=14),
)
PYTHON_MODULE_GETATTR = Hook(_PYTHON_MODULE, _GETATTR, "absent_attributes")
PYTHON_MODULE_HASATTR = Hook(_PYTHON_MODULE, _HASATTR, "absent_attributes", inherited_since=14)
# In later releases `str`, `int`, `list`, `dict` and other builtins have classes of their own, which this
# misses.
BUILTIN_CALL = Hook(
    _BUILTIN, _CALL, "instance_checks texts whole_dicts identity operators names reflection set_order saving"
)
BUILTIN_CALLABLE = Hook(_BUILTIN, "call_callable(self, tx, arg)", "operators")
LOAD_BUILTIN = Hook(_TRANSLATOR, "load_builtin(self, inst)", "shadowed_builtins")
MODULE_IMPORTED = Hook(_TRANSLATOR, Name("import_source"), "surroundings untraced_code")
GLOBAL_ADDED = Hook(".utils:CleanupHook", "create(scope, name, val)", "untraced_code saving")
INLINED_GLOBAL = Hook(
    ".symbolic_convert:InliningInstructionTranslator",
    "get_globals_source_and_value(self, name)",
    "surroundings",
)
CONSTANT_RESULT = Hook(
    ".variables.functions",
    "invoke_and_store_as_constant(tx, fn, name, args, kwargs)",
    "untraced_code saving nested_regions",
)
SKIPPED_FUNCTION_CALL = Hook(".variables.functions:SkipFunctionVariable", {14: _CALL}, "saving")
ORDERINGS = tuple(
    Hook(".symbolic_convert:compare_op_handlers", {14: Name(it)}, "saving") for it in ("<", "<=", ">", ">=")
)
COMPARISONS = {
    operator: Hook(".symbolic_convert:compare_op_handlers", Name(operator), "identity")
    for operator in ("is", "is not", "==", "!=")
}
RANDOM_METHOD = Hook(".variables.misc:RandomVariable", _METHOD, "randomness audit", inherited_since=14)
RANDOM_MADE = Hook(".variables.misc:RandomClassVariable", _CALL, "randomness")
RANDOM_DRAWS = Hook(".output_graph", "_get_gen_rand_values_fn(random_calls)", "randomness")

# Tracing: dicts.
DICT_SUBSCRIPT = Hook(_DICT, "getitem_const_raise_exception_if_absent(self, tx, arg)", "absent_keys")
DICT_PROBE = Hook(_DICT, "maybe_getitem_const(self, arg)", "absent_keys")
DICT_CONTAINS = Hook(_DICT, "__contains__(self, vt)", "absent_keys")
DICT_ITEMS = Hook(_DICT, Field("items"), "whole_dicts")
READS_SHOWING_NOTHING = (
    Hook(".variables.base:VariableTracker", "is_python_constant(self)", "whole_dicts"),
    Hook(_DICT, {14: "is_python_constant(self)"}, "whole_dicts"),
    Hook(".variables.torch_function", "_flatten_vts(vts)", "whole_dicts"),  # a search for tensor subclasses
    Hook(_CLOSURE, {11: "is_python_constant(self)"}, "whole_dicts"),
)
CLOSURE_MADE = Hook(_CLOSURE, "get_function(self, ...)", "whole_dicts untraced_code")
DICT_LENGTH = Hook(_DICT, "len(self)", "whole_dicts")
READS_SHOWING_KEYS = (
    Hook(_DICT, "keys_as_python_constant(self)", "whole_dicts"),  # for `f(**d)`
    Hook(".variables.dicts:SetVariable", {10: _METHOD, 12: None}, "whole_dicts"),
    Hook(".variables.sets:SetVariable", {12: _METHOD}, "whole_dicts", inherited_since=14),
)
CLOSURE_AS_CONSTANT = Hook(_CLOSURE, {11: "as_python_constant(self)"}, "whole_dicts")
SEQUENCE_AS_CONSTANT = Hook(".variables.lists:BaseListVariable", "as_python_constant(self)", "whole_dicts")
POLYFILL_CALL = Hook(".variables.functions:PolyfilledFunctionVariable", {12: _CALL}, "casts")
ATTRIBUTES_ITER = Hook(_ATTRIBUTES, {12: "__iter__(self)"}, "whole_dicts")
ATTRIBUTES_BY_KEY = (
    Hook(_ATTRIBUTES, {12: "__getitem__(self, key)"}, "absent_attributes"),
    Hook(_ATTRIBUTES, {12: "__contains__(self, key)"}, "absent_attributes"),
)
SET_ITEMS = (
    Hook(".variables.sets:SetVariable", {12: Field("items"), 15: None}, "set_order"),
    Hook(".variables.sets:BaseSetVariable", {15: Field("items")}, "set_order"),
)

# Custom operators.
KERNEL_REGISTERED = Hook(
    "torch.library:Library", "impl(self, op_name, fn, dispatch_key, ...)", "registrations"
)
LIBRARY_DESTROYED = Hook("torch.library:Library", "_destroy(self)", "registrations")

# Tracing: inputs and the graph.
VALUE_REACHED = Hook(_VARIABLE_BUILDER, "__call__(self, value)", "identity storage")
VALUE_WRAPPED = Hook(
    _VARIABLE_BUILDER,
    "_wrap(self, value)",
    "functions operators stored_constants absent_keys module_hooks surroundings untraced_code saving "
    "recompiles",
)
FLOAT_WRAPPED = Hook(_VARIABLE_BUILDER, "wrap_symfloat(self, value)", "values")
NODE_MADE = Hook(
    ".output_graph:SubgraphTracer",
    "create_proxy(self, kind, target, ...)",
    "tensor_methods identity recompiles",
)
NODE_RUN = Hook(".utils", "run_node(tracer, node, args, kwargs, nnmodule)", "untraced_code audit")
GRAPH_FINISHED = Hook(
    ".output_graph:OutputGraph", "compile_subgraph(self, ...)", "identity whole_dicts blind_spots"
)
BACKEND_CALLED = Hook(
    ".output_graph:OutputGraph",
    "call_user_compiler(self, gm, ...)",
    "assembly storage untraced_code torch_state groups registrations inductor_config frozen_parameters "
    "saving audit",
)
_AOT_CACHE = "torch._functorch._aot_autograd.autograd_cache"
RECORD_CACHED = Hook(f"{_AOT_CACHE}:AOTAutogradCache", "save(key, entry, remote)", "untraced_code saving")
RECORD_GUARDED = Hook(
    f"{_AOT_CACHE}:AOTAutogradCache", "generate_guards_expression(cache_info)", "untraced_code cached_floats"
)
RECORD_TESTED = Hook(
    f"{_AOT_CACHE}:AOTAutogradCache", "evaluate_guards(guard_expr, hints)", "untraced_code cached_floats"
)
BACKEND_KEY = Hook(_AOT_CACHE, Name("autograd_cache_key"), "untraced_code cached_floats saving")
INDUCTOR_KEY = Hook(
    "torch._inductor.codecache:FxGraphHashDetails",
    {10: "__init__(self, gm, ...)", 16: None},
    "backend_settings",
)
INDUCTOR_SETTING_ASSIGNED = Hook(
    "torch._inductor.config:__class__",
    {10: "__setattr__(self, name, value)", 13: "_mark_get_dict_dirty(self, name)"},
    "inductor_config",
    inherited_since=10,
)
GRAPH_CALL_EMITTED = Hook(".codegen:PyCodegen", "make_call_generated_code(self, fn_name)", "feed")


def _setting(name: str, until: int | None = None) -> Hook:
    forms: Forms = {10: Name(name)} if until is None else {10: Name(name), until: None}
    return Hook(".config:_config", forms, "settings")


SKIPPED_GUARDS = (
    _setting("skip_nnmodule_hook_guards"),
    _setting("skip_tensor_guards_with_matching_dict_tags"),
    _setting("assume_dunder_attributes_remain_unchanged"),
    _setting("skip_guards_on_constant_func_defaults", until=12),  # it is off by default from then on
)

# Building guards. `builder.py` has the methods of the guard managers.
GUARDS_BUILT = Hook(
    _GUARDS,
    "__init__(self, f_code, output_graph, ...)",
    "assembly misses dropped_guards build_speedups saving",
)
GUARDS_SORTED = Hook(_GUARDS, "build_guards(self, sorted_guards, ...)", "assembly dropped_guards")
BUILDER_MADE = Hook(".guards:GuardBuilder", "__init__(self, f_code, ...)", "recording")
GUARD_CREATED = Hook("torch._guards:Guard", "create(self, builder)", "recording fresh_tensors")
GUARD_FROM_TEXT = Hook(
    ".guards:GuardBuilder",
    "add_python_lambda_leaf_guard_to_root(self, code_parts, verbose_code_parts, closure_vars, ...)",
    "recording",
)
SOURCE_EVALUATED = Hook("torch._guards", Builtin("eval"), "build_speedups")
SETTING_READ = Hook(".config:__class__", Name("__getattribute__"), "build_speedups")
FILE_SHORTENED = Hook("torch.utils._traceback", "shorten_filename(fn, base)", "build_speedups")

# The files that Dynamo does not trace.
SKIPPED_FOLDERS = Hook(".trace_rules", Name("SKIP_DIRS"), "hiding")
SKIPPED_PATTERN_MADE = Hook(".trace_rules", "_recompile_re()", "hiding", patched=False)

# The cache.
MISS = Hook(".convert_frame:CatchErrorsWrapper", "__call__(self, frame, cache_entry, frame_state)", "misses")
ENTRY_RETURNED = Hook(".convert_frame", "wrap_guarded_code(guarded_code)", "misses")
# PyTorch's C++ assigns this once it has made a cache entry, and has read the root of its guards.
ENTRY_MADE = Hook(".guards:GuardManagerWrapper", {10: Field("cache_entry"), 16: Field("code_ref")}, "engine")
ENTRY_INVALIDATED = Hook(_GUARDS, "invalidate(self, obj_str)", "recording")
CODE_RESET = tuple(Hook(it, Name("reset_code"), "recording") for it in ("torch._dynamo", ".eval_frame"))
RESET = Hook("torch._dynamo", "reset()", "engine")
CACHES_RESET = Hook("torch._dynamo", "reset_code_caches()", "misses engine")
LIMIT_TESTED = Hook(
    ".convert_frame", "exceeds_recompile_limit(cache_size, compile_id)", "variants recompiles"
)
ENTRY_COUNTED = Hook(
    ".cache_size", "_has_same_id_matched_objs(frame, cache_entry)", "variants", patched=False
)
SHAPES_SEEN = Hook(".pgo", "get_code_state()", "variants")
FRAME_TRACED = Hook(
    ".symbolic_convert:InstructionTranslator",
    "run(self)",
    "variants epilogues saving recompiles",
    inherited_since=10,
)

# Fewer recompiles.
FRAME_COMPILED = Hook(".convert_frame", {14: "_compile(code, ...)"}, "recompiles")
FRAME_ATTEMPTED = Hook(".convert_frame", {14: "compile_frame(code, ...)"}, "recompiles")
TRANSLATOR_MADE = Hook(_TRANSLATOR, {14: Name("__init__")}, "recompiles")
BACKEND_RUN = Hook(
    ".output_graph:OutputGraph", {14: "_call_user_compiler(self, gm, example_inputs)"}, "recompiles"
)
SIZES_CHOSEN = Hook(
    ".variables.builder", {14: "_automatic_dynamic(e, tx, source, static_shapes, ...)"}, "recompiles"
)
VALUE_EMITTED = Hook(".codegen:PyCodegen", {14: "__call__(self, value, allow_cache)"}, "recompiles")

# What else has a say in PyTorch's lookup.
COLLECTIVES_SET = Hook(_FRAME_HOOKS, Name("set_guard_complete_hook"), "engine")
ORDER_SET = Hook(_FRAME_HOOKS, "_set_lru_cache(_)", "engine")
PRECOMPILED_LOADED = Hook(_FRAME_HOOKS, "_load_precompile_entry(_, _, _)", "engine dropped_guards")
PRECOMPILED_RESET = Hook(_FRAME_HOOKS, "_reset_precompile_entries(_)", "engine")
STRATEGY_SET = tuple(
    Hook(it, Name("set_code_exec_strategy"), "engine eager_calls") for it in (_FRAME_HOOKS, ".eval_frame")
)
MODE_ENTERED = Hook(
    "torch.utils._python_dispatch", "set_is_in_mode_without_ignore_compile_internals(_)", "engine"
)
DEBUGGER_SET = Hook(_FRAME_HOOKS, {12: Name("set_bytecode_debugger_callback")}, "engine")
STANCE_APPLIED = Hook(".eval_frame", "_callback_from_stance(callback)", "engine eager_calls")
STANCE_SET = Hook(".decorators", "_set_stance(stance)", "dropped_guards")
CHECKPOINT_FORWARD = Hook("torch.utils.checkpoint", "_checkpoint_hook(frame)", "checkpoints")
CHECKPOINT_RECOMPUTED = Hook(
    "torch.utils.checkpoint", "_recomputation_hook(target_frame_ref, gid)", "checkpoints"
)

# What Dynamo logs of a compile.
EVENT_BEGAN = Hook(".utils:ChromiumEventLogger", "log_event_start(self, event_name, ...)", "phases")
EVENT_ENDED = Hook(".utils:ChromiumEventLogger", "log_event_end(self, event_name, ...)", "phases")
BREAK_LOGGED = Hook(_TRANSLATOR, "log_graph_break(self, code_options, reason, ...)", "graph_breaks")

# The call path.
# These are patched while Dynamo is half imported, when a nightly's release cannot be told yet. So one form
# must hold for every release.
BACKEND_CHOSEN = Hook(".eval_frame", "get_compiler_fn(compiler_fn)", "startup")
CONTEXT_MADE = Hook(".eval_frame:OptimizeContext", "__init__(self, ...)", "startup")
FUNCTION_COMPILED = Hook(".eval_frame:_TorchDynamoContext", "__call__(self, fn)", "engine")


def _reproduced(place: str, needed_by: str, digests: str, patched: bool = False) -> Hook:
    """A row for code that we reimplement. `place` is "owner name"; `digests` has "first release:digest"s."""
    (owner, name), pairs = place.split(), (it.split(":") for it in digests.split())
    return Hook(owner, {int(since): Digest(name, it) for since, it in pairs}, needed_by, patched=patched)


COMPILE_WRAPPER = _reproduced(
    ".eval_frame:_TorchDynamoContext __call__.compile_wrapper",
    "compile_wrapper",
    "10:3907d0d2924e 11:df624208418e 12:f42fe28de975 13:e566fff1b1f8 14:238108abb736 15:a4c23f89242a "
    "16:a40d8ea28db5",
)
DISABLE_WRAPPER = _reproduced(
    ".eval_frame:DisableContext __call__._fn",
    "disable_wrapper saving",
    "10:a0ea7880f56b 11:b7c35fc19502 14:f32cec84d55e",
)
STANCES = _reproduced(
    ".eval_frame _callback_from_stance",
    "compile_wrapper disable_wrapper",
    "10:ee2252a813ba 12:50fd1a2f2377 13:60114a517758 16:0acd6c116aac",
)
FX_TRACING = _reproduced(
    "torch.fx._symbolic_trace is_fx_symbolic_tracing",
    "compile_wrapper",
    "10:a8f0247a7fcf 12:daf587e70593 14:586c673a1c2c",
)
MODULE_WRAPPED_CALL = _reproduced("torch.nn:Module _wrapped_call_impl", "module_call", "10:6b8858160bb0")
MODULE_CALL_IMPL = _reproduced("torch.nn:Module _call_impl", "module_call", "10:07d39839e727 15:42a1763b236b")
_WRAPPED = "wrapper_module_call"
COMPILED_MODULE_CALL = _reproduced(".eval_frame:OptimizedModule __call__", _WRAPPED, "10:4efc66add3fe", True)
IN_MODULE = _reproduced(".eval_frame _set_in_optimized_module", _WRAPPED, "10:f84ae5cd5f70 11:b19394b663c7")
GLOBAL_HOOKS = _reproduced("torch.nn.modules.module _has_any_global_hook", _WRAPPED, "10:492e28497ebb")
ANNOTATION = _reproduced("torch.fx.traceback _get_current_annotation", "annotations", "16:2d6d36120337")
RESUME_INSTALLED = _reproduced(
    ".output_graph:OutputGraph install_resume_function_global", "resuming saving", "13:7c3b769dbded", True
)

# The hooks that run before each call.
_CONTEXT = ".eval_frame:_TorchDynamoContext"
ENTER_HOOK = _reproduced(f"{_CONTEXT} __init__.call_on_enter", "enter_hooks", "13:096411a7ab36")
CALL_COUNTED = _reproduced(
    ".eval_frame:OptimizeContext __init__.on_enter", "enter_hooks", "13:08a71656f827 16:0e1005628ee3"
)
MODULES_TAGGED = _reproduced(
    ".mutation_guard install_generation_tagging_init",
    "enter_hooks",
    "13:1a5235b10bb0 15:48fbb636ce81 16:7d07dc07803c",
)

# The run-time wrappers, from the outside in.
_AOT = "torch._functorch._aot_autograd.runtime_wrappers"
_GRAPH_CALL = ".output_graph:OutputGraph compile_and_call_fx_graph"
GRAPH_IN_MODES = {  # by the variable that holds the graph
    "mode_compiled_fn": _reproduced(f"{_GRAPH_CALL}._clear_modes_wrapper", "plans", "16:61425d167ffd"),
    "subclass_compiled_fn": _reproduced(
        f"{_GRAPH_CALL}._tf_subclass_disabled_wrapper", "plans", "16:e1bd325d34d5"
    ),
}
AOT_FORWARD = _reproduced(
    "torch._functorch.aot_autograd aot_module_simplified",
    "plans saving",
    "13:26a0f1b4820f 14:e34b5e7d2d97 16:fcc6632ab9b1",
)
SERIALIZABLE_CALL = _reproduced(f"{_AOT}:SerializableCompiledFunction __call__", "plans", "13:fadd3f30e85e")
RUNTIME_WRAPPER_MADE = _reproduced(
    f"{_AOT} _create_runtime_wrapper", "plans", "13:8b7ea024b8b1 14:6c54371fe1d1 16:b023dba81e33", True
)
RUNTIME_WRAPPER = _reproduced(
    f"{_AOT} _create_runtime_wrapper.runtime_wrapper", "plans", "13:4d3d7da2c9c9 16:249290c8663e"
)
RUNTIME_WRAPPER_PARTS = (
    _reproduced(f"{_AOT} _codegen_increment_mutation_versions", "plans", "13:8255d415dfb5 14:5a2bcb9fd6ff"),
    _reproduced(
        f"{_AOT} _codegen_compiled_fn_invocation", "plans", "13:3dcc09b45877 14:ebfc51d48c44 16:bece7d4e1c2d"
    ),
    _reproduced(f"{_AOT} _codegen_epilogue", "plans", "13:b1554b8b45f5 14:628970a64881"),
    _reproduced(f"{_AOT} mark_dynamo_propagated_dynamic_indices", "plans", "13:28609a04db91"),
    _reproduced(f"{_AOT} gen_alias_from_base", "plans", "13:b55c23fd3c2d 14:4bc38ebaf0e1"),
)
AUTOGRAD_FUNCTION_PARTS = (
    _reproduced(
        f"{_AOT}:_AOTDispatchAutogradFunctionFactory build",
        "plans",
        "13:f480f432649e 14:143839db474b 15:afd5a428b371 16:beb0b1fa93be",
    ),
    _reproduced(f"{_AOT} _codegen_compiled_forward", "plans", "13:8ee82b63d9b1 14:2ed683bc159f"),
    _reproduced(f"{_AOT}:_AutogradSavedState save_from_forward", "plans", "13:0d14c596c837 14:4bddc7213931"),
    _reproduced(f"{_AOT} _codegen_save_from_forward", "plans", "16:9426124af7dd"),
    _reproduced(f"{_AOT} _codegen_compiled_backward", "plans", "13:2f5850677c30 14:34666ebb81f2"),
    _reproduced(f"{_AOT} _codegen_backward_prologue", "plans", "13:b8845b96628d 14:99c4d9a57780"),
    _reproduced(
        f"{_AOT}:AOTDispatchAutograd process_runtime_tangent",
        "plans",
        "13:43f0152b4b03 14:624a24416258 15:e1c2aa620783",
    ),
    _reproduced(f"{_AOT} coerce_to_expected_memory_format", "plans", "13:8a78e2484070"),
    _reproduced(f"{_AOT} _codegen_backward_epilogue", "plans", "13:239a21e1fa84 14:6485f59082d6"),
)
INDUCTOR_CALL = _reproduced(
    "torch._inductor.output_code:CompiledFxGraph __call__",
    "plans",
    "13:aa5c433fe337 14:86aa0e513827 16:e3cd90dae03f",
)
INPUTS_ALIGNED = _reproduced(
    "torch._inductor.utils align_inputs_from_check_idxs.run", "plans", "13:fdebc28e8100"
)


def _in_trees(place: str, *digests: str) -> Hook:
    """A row for the replay of CUDA graphs, with its digests on 2.11, 2.14 and 2.16."""
    owner, name = place.split()
    first, second, third = (Digest(name, it) for it in digests)
    forms = {11: first, 12: None, 14: second, 15: None, 16: third}
    return Hook(owner, forms, "graph_trees", patched=False, is_late=True)


INDUCTOR_GRAPH_FINISHED = Hook(
    "torch._inductor.output_code:CompiledFxGraph",
    {11: Name("post_compile"), 12: None, 14: Name("post_compile"), 15: None, 16: Name("post_compile")},
    "graph_trees",
)
CUDA_GRAPH_CALL = _in_trees(
    "torch._inductor.compile_fx cudagraphify.run", "c56012fe75ff", "77350603fb2e", "70a5fde65737"
)
# All of it, since the engine also relies on which fields never change once a graph is recorded.
TREES = _in_trees("torch._inductor.cudagraph_trees *", "e40a9b5604e2", "32c0461b367b", "1ef747f0eac8")
TREE_FUNCTION_CHOSEN = _in_trees(
    "torch._inductor.cudagraph_trees cudagraphify_impl.deferred_cudagraphify",
    "680f3ab2bc3f",
    "417a59965170",
    "d5e197ba5b71",
)
TREE_INPUTS_ALIGNED = _in_trees(
    "torch._inductor.utils align_inputs_from_check_idxs.run", "fdebc28e8100", "fdebc28e8100", "fdebc28e8100"
)
TREE_PARTS = (
    _in_trees("torch._inductor.utils copy_misaligned_inputs", "ea303f53ebab", "705f5180a933", "705f5180a933"),
    _in_trees(
        "torch._inductor.output_code index_expanded_dims", "4dd90b4dc6be", "4dd90b4dc6be", "4dd90b4dc6be"
    ),
    _in_trees(
        "torch.utils._config_module:ConfigModule __getattr__", "15cbaadcda7c", "3942db06b36f", "3942db06b36f"
    ),
)

TRAINING_FUNCTION_MADE = Hook(f"{_AOT}:AOTDispatchAutograd", {14: "post_compile(spec)"}, "saving")
RECORD_CONSIDERED = Hook(
    "torch._functorch._aot_autograd.graph_compile", {14: Name("_should_save_cache")}, "saving"
)
KERNEL_TUNED = Hook(
    "torch._inductor.runtime.autotune_cache:AutotuneCache",
    {14: "save(self, config, time_taken_ns, ...)"},
    "saving",
)
CPP_KERNEL_LOADED = Hook(
    "torch._inductor.async_compile:AsyncCompile", {14: "cpp_pybinding(self, argtypes, source_code)"}, "saving"
)
CPP_WRAPPER_LOADED = Hook(
    "torch._inductor.codecache:CppWrapperCodeCache", {14: Name("load_pybinding_async")}, "saving"
)
CODE_GENERATED = Hook(
    "torch._inductor.compile_fx", {14: "fx_codegen_and_compile(gm, ...)"}, "saving", is_late=True
)
CONFIG_ASKED = Hook("torch:_TorchCompileInductorWrapper", {14: "get_compiler_config(self)"}, "saving")
RESULT_FINISHED = Hook(
    "torch._inductor.codecache:FxGraphCache",
    {14: "cache_hit_post_compile(graph, cache_info, constants)"},
    "saving",
)
INDUCTOR_PACKAGES = tuple(
    Hook(f"torch._inductor{it}", {14: Builtin("__getattr__")}, "saving")
    for it in ("", ".codegen", ".runtime")
)
KERNEL_COMPILED = Hook(
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner",
    {14: "_precompile_config(self, cfg, ...)"},
    "saving",
    is_late=True,
)
EXTERN_KERNELS = Hook(
    "torch._inductor.select_algorithm", {14: Name("extern_kernels")}, "saving", patched=False, is_late=True
)
TUNING_KEY = Hook(
    "torch._inductor.runtime.autotune_cache:AutotuneCache", {14: "_prepare_key(filename)"}, "saving"
)
ARTIFACT_RECORDED = Hook(
    "torch.compiler._cache:CacheArtifactRecorder", {14: "record(self, content)"}, "saving"
)
SHARD_SIZED = Hook(
    "torch.distributed.tensor._utils",
    {14: "_compute_local_shape_and_global_offset(global_shape, mesh_shape, my_coordinate, ...)"},
    "saving",
)
OBJECT_HASHED = Hook(
    "torch._inductor.codecache:FxGraphCachePickler", {14: "_reduce_fake_script_object(self, t)"}, "saving"
)
_OPAQUE = ".variables.script_object:CustomClassObjectVariable"
OPAQUE_METHOD = Hook(_OPAQUE, {14: _METHOD}, "saving groups opaque_methods")
OPAQUE_COMPARED = Hook(_OPAQUE, {14: "tp_richcompare_impl(self, tx, other, op)"}, "saving")
_MESH = "torch.distributed.device_mesh:DeviceMesh"
RANK_ASKED = (
    Hook("torch.distributed:ProcessGroup", {14: Name("rank")}, "saving"),
    Hook(_MESH, {14: "get_coordinate(self)"}, "saving"),
    Hook(_MESH, {14: "_sym_get_coordinate(self, index)"}, "saving"),
)


# What the cache on disk calls, or does in PyTorch's place.
def _called_for_saving(owner: str, signature: Name | str) -> Hook:
    return Hook(owner, {14: signature}, "saving", patched=False)


SAVING = (
    _called_for_saving(".convert_frame", "get_compile_id(frame_state)"),
    _called_for_saving(".convert_frame", Name("has_tensor_in_frame")),  # a decorator hides the rest
    _called_for_saving(".convert_frame", "preserve_global_state(fn)"),
    _called_for_saving(".trace_rules", "_maybe_init_lazy_module(obj)"),
    _called_for_saving(".trace_rules", "lookup_callable(obj)"),
    _called_for_saving(_GUARDS, "id_ref(self, obj, obj_str)"),
    _called_for_saving(".resume_execution:ContinueExecutionCache", "lookup(code, lineno, init_offset, *key)"),
    _called_for_saving(
        "torch._functorch._aot_autograd.aot_autograd_result:GenericAOTAutogradResult",
        "wrap_post_compile(self, args, aot_config, fx_config)",
    ),
)
