"""Runs programs that should reach every hook, and prints the rows that none reached.

It has a process of its own, since Dynamo's caches keep some hooks from firing twice.
"""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import importlib
import json
import math
import os
import random
import sys
import types
import typing
import warnings
import weakref
from unittest import mock

import torch
from torch import nn
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame, guards, trace_rules
from torch.testing._internal.distributed import fake_pg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tripguard
from tripguard import _core
from tripguard._cli import worker
from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches, name_of, target_of
from tripguard._dynamo.runtime import entries

fired = set()
PROGRAMS = []
X = torch.ones(2)
Pair = collections.namedtuple("Pair", "first second")


def noting(key, function):
    def noted(*args, **kwargs):
        fired.add(key)
        return function(*args, **kwargs)

    eval_frame.skip_code(noted.__code__)
    # With these globals it counts as a part of Tripguard, and is not watched as the user's untraced code.
    ours = {"__name__": "noting", "__file__": tripguard.__file__, "fired": fired}
    noted = types.FunctionType(noted.__code__, ours, closure=noted.__closure__)
    return functools.update_wrapper(
        noted, function, updated=() if isinstance(function, type) else ["__dict__"]
    )


def note_each_firing():
    """Each feature's patch is noted by itself, so that one cannot hide behind another on the same row."""
    wrap, put, attached = Patches.wrap, Patches.set, set()

    def noting_wrap(patches, hook, wrapper):
        if name_of(hook):
            attached.add((hook, patches.feature))
        wrap(patches, hook, lambda original: noting((hook, patches.feature), wrapper(original)))

    def noting_set(patches, hook, value):
        key = (hook, patches.feature)
        if name_of(hook):
            attached.add(key)
        is_property = isinstance(value, property)
        put(
            patches,
            hook,
            property(noting(key, value.fget), value.fset) if is_property else noting(key, value),
        )

    Patches.wrap, Patches.set = noting_wrap, noting_set
    attached.add((manifest.SKIPPED_FOLDERS, "hiding"))
    attached.add((manifest.ENTRY_MADE, "engine"))
    entries._restore_root = noting((manifest.ENTRY_MADE, "engine"), entries._restore_root)
    return attached


def program(function):
    PROGRAMS.append(function)


def run(function, *arguments, backend="eager", **options):
    compiled = torch.compile(function, backend=backend, **options)
    for _ in range(3):
        compiled(*arguments)
    return compiled


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    gain: int = 2
    KIND = 3

    @classmethod
    def make(cls):
        return cls()

    def __call__(self, x, scale=2, *, shift=1):
        return x * scale + shift

    def __str__(self):
        return "settings"

    def __len__(self):
        return 1

    def __getitem__(self, key):
        return 1

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


class Child(Settings):
    def __call__(self, x):
        return super().__call__(x)


class Plain:
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


class Block(nn.Module):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x.sin()


@torch.compiler.nested_compile_region(**({"reuse_hash_fn": lambda x: 0} if survey.release() >= 12 else {}))
def hashed(x):
    return x.cos()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


@program
def before_inductor_is_imported():
    if survey.release() >= 14:
        torch.compile(torch.neg)
        assert not any(hasattr(it.owner(), "absent") for it in manifest.INDUCTOR_PACKAGES)


@program
def objects():
    plain = Plain()
    plain.gain = 2
    for function in (
        lambda x, a, b: a(x) + Child()(x) + b(x) + Settings.KIND + Settings.make().gain + a.KIND + a[0],
        lambda x, a, b: x + hasattr(a, "absent") + getattr(a, "other", 1) + callable(a) + len(a) + bool(a),
        lambda x, a, b: x + (a == b) + (a != b) + (a is b) + (a is not b) + isinstance(a, Child),
        lambda x, a, b: x + len({a: 1}) + a.__eq__(a),
        lambda x, a, b: x + len(str(a)),
        lambda x, a, b: x + len(repr(a)),
        lambda x, a, b: setattr(a, "written", 1) or x + 1,
        lambda x, a, b: x + len({**vars(a)}) + ("gain" in vars(a)) + vars(a)["gain"],
        lambda x, a, b: x + copy.copy(a).gain,
        lambda x, a, b: x + plain.gain + Settings.make.__func__(Settings).gain,
    ):
        run(function, X, Settings(), Child())

    def managed(x, settings):
        with settings:
            return x + 1

    run(managed, X, Settings())


@program
def modules_and_tensors():
    model = nn.Sequential(nn.Linear(2, 2), Block(), Block())
    run(model, X)
    run(lambda x, y: x + y, X, X.clone())
    run(lambda x: hashed(hashed(x)) + len({x}) + model[1](x) + model[1](x[:1]), X)
    run(lambda x: x + len(list(model.parameters())) + model[0].forward(x) + len(model), X)
    run(lambda x: Double.apply(x) + x.is_leaf + x.untyped_storage().size() + torch.sin(x).sum(), X)
    run(lambda x: x + hasattr(x, "absent") + getattr(x, "other", 1) + (x.grad is None), X)
    run(lambda x: x.sin() + x.ndim, X.as_subclass(Subclass))
    run(lambda x: setattr(model, "written", 1) or x + 1, X)
    run(lambda x, blocks: x + len({**blocks}), X, nn.ModuleDict({"first": model}))
    model(X).sum().backward()
    run(torch.optim.SGD(model.parameters(), momentum=0.5).step)
    run(lambda x, y: x * y * x.stride(0), torch.ones(4, 4)[1:, ::2], 2.5, dynamic=True)


@program
def functions_and_builtins():
    generator, program.tag = random.Random(0), None
    run(lambda x: x + hasattr(math, "absent") + math.pi + hasattr(run, "absent") + (program.tag is run), X)
    run(lambda x: x + len(os.getenv("ABSENT", "")) + generator.random() + random.Random(1).random(), X)
    run(lambda x, v: x + v.first + hasattr(v, "third"), X, Pair(1, 2))


@program
def containers():
    def fold(x, values):
        for value in values:
            x = x + value
        return x

    table = {"a": 1, "b": 2}
    run(
        lambda x, d: fold(x, d.values()) + d["a"] + d.get("c", 1) + ("d" in d) + len([k * 2 for k in d]),
        X,
        table,
    )
    run(lambda x, d: x + len([*d]) + len(str(d)) + len(f"{d}") + len(list(zip(d, d, strict=True))), X, table)
    run(lambda x, d: x + len("{}".format(d)), X, table)  # noqa: UP032
    run(lambda x, d: fold(x, d.values()) + d.pop("c", 1), X, collections.OrderedDict(table))
    run(lambda x, d: x + typing.cast(dict, d)["a"] + (lambda a, b: a)(**d) + len({"c"}.union(d)), X, table)
    run(
        lambda x, d: torch.vmap(lambda y: y * d["a"])(x) + Settings(lambda: 1).gain() + (1 if [d] else 2),
        X,
        table,
    )
    run(lambda x, d: x + d["c"] + d["a"], X, collections.defaultdict(int, table))
    for make in (lambda: iter((1, 2)), lambda: iter(range(2)), lambda: {1, 2}, lambda: [1, 2]):
        torch.compile(fold, backend="eager")(X, make())
    for value in (None, True, False, math.nan, complex(math.nan, 1)):
        run(lambda x, v: x + (v is None) + (v == 1), X, value)
    run(lambda x, v: x + (v < 1) + (v <= 1) + (v > 1) + (v >= 1), X, 2)


@program
def guards_that_few_programs_have():
    """Each method of the guard managers that is left, called as Dynamo's builder would call it."""
    plain, ordered = guards.GuardManagerType.GUARD_MANAGER, guards.GuardManagerType.DICT_GUARD_MANAGER
    values = {
        "table": collections.OrderedDict(a=1),
        "members": {1},
        "x": torch.ones(2, 2, requires_grad=True),
        "y": X,
        "also y": X,
        "keys": torch._C._dispatch_keys(X),
        "reference": weakref.ref(Settings),
        "function": Settings.make,
    }
    original = guards.GuardBuilder.GLOBAL_STATE

    def explained(text):
        return survey.explanation([text], None)

    def guard_more(builder, guard):
        original(builder, guard)
        root = builder.guard_manager.root
        held = root.globals_dict_manager(values, "values", values, plain)

        def at(name, kind=plain):
            return held.dict_getitem_manager(name, name + str(kind), values[name], kind)

        def call(manager, method, *arguments):
            if hasattr(manager, method):
                getattr(manager, method)(*arguments, *explained(method))

        for table in (at("table"), at("table", ordered)):
            call(table, "add_type_match_guard", id(collections.OrderedDict))
            call(table, "add_dict_length_check_guard", 1)
            call(table, "add_dict_contains_guard", True, "a")
            call(table, "add_dict_version_guard", values["table"])
            call(table, "add_no_hasattr_guard", "absent")
            call(table, "add_ordered_dict_order_guard", (0,))
            table.getattr_manager("keys", "keys", None, plain)
        call(at("table"), "add_mapping_keys_guard", values["table"])
        call(at("members"), "add_set_contains_guard", True, 1)
        call(at("members"), "add_fake_script_type_match_guard", Plain, id(set))
        call(at("keys"), "add_dispatch_key_set_guard", values["keys"])
        call(at("x"), "add_not_none_guard")
        call(at("x"), "add_fake_tensor_match_guard", False)
        call(at("x"), "add_dynamic_indices_guard", set())
        call(root, "add_dual_level_match_guard", -1)
        at("members").set_getitem_manager(0, "member", 1, plain)
        at("x").grad_manager("grad", None, plain)
        at("x").generic_getattr_manager("ndim", "ndim", 2, plain)
        at("table").getitem_manager("a", "a", 1, plain)
        at("function").call_function_no_args_manager("call", None, plain)
        held.global_weakref_manager("reference", "referent", Settings, plain)
        size = at("x").tensor_property_size_manager(0, "size", 2, plain)
        at("x").tensor_property_stride_manager(0, "stride", 2, plain)
        at("x").tensor_property_storage_offset_manager(0, "offset", 0, plain)
        guards.install_storage_overlapping_guard([at("x"), at("y")], [], *explained("overlap"))
        guards.install_object_aliasing_guard(at("y"), at("also y"), *explained("aliasing"))
        always = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 1)
        operand = size.indexed_manager(0, "indexed", 2, plain)
        guards.install_symbolic_shape_guard(
            [operand], 1, 0, ctypes.cast(always, ctypes.c_void_p).value, always, *explained("shapes")
        )

    with mock.patch.object(guards.GuardBuilder, "GLOBAL_STATE", guard_more):
        run(lambda x: x + 1, X)


@program
def untraced_code():
    @torch.compiler.assume_constant_result
    def gain():
        return 2

    library = torch.library.Library("firing", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    taps, cached = {0, 8}, functools.lru_cache(lambda: 1)

    def reflect():
        absent = getattr(cached, "gain", 1) + hasattr(cached, "bias")
        return len(str(Settings)) + len(repr(Settings)) + len(reflect.__annotations__) + absent

    def function(x):
        import json

        return torch.ops.firing.twice(x).relu() * gain() * len(json.__name__) + sum(taps) + reflect()

    run(function, X)
    library._destroy()


@program
def the_backends_cache():
    torch._inductor.config.dce = False
    for _ in range(2):  # a record is made, and then tested
        torch._dynamo.reset()
        torch.compile(lambda x: x @ x, dynamic=True)(torch.ones(2, 2))  # no kernel has to be built
    if survey.release() >= 14:  # these options make one quick to build
        torch.compile(torch.neg, options={"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})(X)
        config = types.SimpleNamespace(kwargs={}, num_warps=1, num_stages=1)  # only a GPU's kernels are tuned
        torch._inductor.runtime.autotune_cache.AutotuneCache("").save(config, 0)
        torch._inductor.runtime.autotune_cache.AutotuneCache._prepare_key("")
        with contextlib.suppress(AttributeError, TypeError):
            importlib.import_module("torch._inductor.runtime.triton_heuristics")
            torch._inductor.runtime.triton_heuristics.CachingAutotuner._precompile_config(None, config)
        wrappers = torch._inductor.codecache.CppWrapperCodeCache
        with mock.patch.object(wrappers, "load_async"):  # building one takes many seconds
            wrappers.load_pybinding_async([], "")


@program
def ranks():
    if survey.release() >= 14:
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=fake_pg.FakeStore())
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        mesh.get_coordinate(), mesh._sym_get_coordinate(0)
        fake = types.SimpleNamespace(real_obj=None, wrapped_obj=None, script_class_name="")
        torch._inductor.codecache.FxGraphCachePickler._reduce_fake_script_object(None, fake)
        torch.distributed.tensor._utils.compute_local_shape_and_global_offset((2,), mesh, [])
        run(lambda x, group: x * group.size() * (group == group), X, torch.distributed.group.WORLD)
        torch.distributed.destroy_process_group()


@program
def the_call_path():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    compiled = torch.compile(function, backend="aot_eager")
    for _ in range(8):
        compiled(torch.ones(2, requires_grad=True)).sum().backward()
    if hasattr(frame_hooks, "set_bytecode_debugger_callback"):
        frame_hooks.set_bytecode_debugger_callback(None)


@program
def hiding():
    if trace_rules.check(entries.live_entries):
        fired.add((manifest.SKIPPED_FOLDERS, "hiding"))


@program
def checkpoints():
    step = torch.compile(lambda x: x.sin(), backend="aot_eager")
    checkpoint(step, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()


@program
def the_cache():
    def function(x, settings):
        return x + settings.gain

    compiled = run(function, X, Settings())
    compiled(torch.ones(3), type("Mortal", (), {"gain": 1})())
    with Passing():
        compiled(X, Settings())
    with torch.compiler.set_stance("force_eager"):
        compiled(X, Settings())
    (entry, *_) = entries.live_entries(function.__code__)
    with warnings.catch_warnings(action="ignore"):  # both drop guards
        frame_hooks._load_precompile_entry(function.__code__, guards.GuardManagerWrapper(), entry.code)
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            pass
    frame_hooks._reset_precompile_entries(function.__code__)
    frame_hooks.set_guard_complete_hook(None)
    frame_hooks._set_lru_cache(True)
    eval_frame.skip_code(function.__code__)
    frame_hooks.set_code_exec_strategy(function.__code__, frame_hooks._FrameExecStrategy())
    eval_frame.remove_from_cache(function)
    torch._dynamo.reset()
    gc.collect()


def main():
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tripguard.TripguardWarning)
    attached = note_each_firing()
    # Start as `tripguard audit` does, since that has rows of its own.
    os.environ["TRIPGUARD_JOB"] = json.dumps({"task": "audit", "folder": sys.argv[1]})
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(sys.argv[1], "torch")  # a hit would save nothing
    os.environ["TRIPGUARD_CACHE"] = os.path.join(sys.argv[1], "cache")
    worker.start_at_first_compile()
    if survey.release() < 14:  # `enable()` would warn that it has no cache there
        del os.environ["TRIPGUARD_CACHE"]
    for function in PROGRAMS:
        function()
    release, counters = survey.release(), _core.counters()
    rows = [hook for hook in survey.all_rows() if hook.form(release)]
    settings = [hook for hook in manifest.SKIPPED_GUARDS if hook in rows]
    shortcuts = ["direct_calls", "fed_graphs"]
    shortcuts += ["direct_resumes", "planned_graphs", "planned_backwards"] * (release >= 13)
    never_attached = {hook for hook in rows if hook.patched} - {hook for hook, _ in attached} - set(settings)
    print(
        json.dumps(
            {
                "never attached": sorted(hook.title(release) for hook in never_attached),
                "never fired": sorted(f"{hook.title(release)} for {it}" for hook, it in attached - fired),
                "still set": [hook.title(release) for hook in settings if target_of(hook).default],
                "shortcuts not taken": [it for it in shortcuts if not counters[it]],
                "fallbacks": list(tripguard.stats().fallback_causes),
            }
        )
    )


if __name__ == "__main__":
    main()
