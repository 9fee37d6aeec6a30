"""The key of an entry, held against the keys of Inductor's and AOTAutograd's caches."""

import ast
import inspect
import os
import shutil
import textwrap

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor.codecache import FxGraphHashDetails

import tripguard

# Each part of PyTorch's keys is covered in one of these ways. A new part must be considered, and listed.
BY_OUR_KEY = """autograd_config cache_key_tag compile_on_one_rank custom_backend_codegen_configs
    custom_backend_codegen_implications custom_backend_passes custom_estimator_solver_uuids
    default_cuda_device_index fx_kwargs inductor_config inductor_config_comms joint_custom_post_pass
    joint_custom_pre_pass post_grad_custom_post_pass post_grad_custom_pre_pass pre_grad_custom_pass
    precompile_enabled provenance_profiler_markers provenance_tracking_level provenance_tracking_to_timeline
    system_info torch_version aten_c_shim_ops _custom_partitioner_fn _fuse_ddp_communication_passes
    _post_fusion_custom_pass _pre_fusion_custom_pass cudagraph_override"""
BY_GUARDS = """aot_config autocast_state constant_annotations conv_template_allow_tf32
    cpp_runtime_thread_count cuda_matmul_settings default_dtype deterministic_algorithms
    deterministic_algorithms_settings example_inputs gm grad_enabled mm_template_allow_tf32
    nested_inductor_config_patches sac_context_fn_hashes cudagraph_annotation
    region_activation_memory_budget region_activation_memory_budget_annotations"""
BY_CALLING_THE_BACKEND = "act_input_paths triton_kernel_source_codes user_defined_triton_source"
NEVER_SAVED = "saved_tensors_hooks_fx_wrap_cache_hashes"
ONLY_TUNES = "var_to_hint_override"


@pytest.fixture
def settings(job):
    from tripguard._dynamo.saving import settings

    return settings


def key(settings):
    callback = torch._dynamo.optimize("eager").callback
    return settings.of_compile(callback, torch._TorchCompileInductorWrapper(None, None, None))


@pytest.mark.parametrize("details", [FxGraphHashDetails, AOTAutogradCacheDetails])
def test_each_part_of_pytorchs_keys_has_been_considered(job, details):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(details))))
    stored = (it for it in nodes if isinstance(it, ast.Attribute) and isinstance(it.ctx, ast.Store))
    parts = {it.attr for it in stored if getattr(it.value, "id", None) == "self"}
    considered = f"{BY_OUR_KEY} {BY_GUARDS} {BY_CALLING_THE_BACKEND} {NEVER_SAVED} {ONLY_TUNES}".split()
    assert len(parts) > 5 and parts - set(considered) == set()


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        ("compiler.config", "cache_key_tag", "other"),
        ("_inductor.config", "trace.provenance_tracking_level", 2),
        ("_inductor.config_comms", "runtime_estimations_align_across_all_distributed_ranks", True),
        ("_functorch.config", "activation_memory_budget", 0.5),
    ],
)
def test_a_config_is_in_the_key(settings, module, name, value):
    before = key(settings)
    with eval(f"torch.{module}").patch({name: value}):
        assert len(settings.differences(before, key(settings))) == 1


def test_a_plugins_pass_is_in_the_key(settings, monkeypatch):
    from torch._inductor.codegen.common import custom_backend_passes

    keys = []
    for number in (1, 1, 2):
        monkeypatch.setitem(custom_backend_passes, "cpu", type("Pass", (), {"uuid": lambda _, n=number: n})())
        keys.append(key(settings))
    assert keys[0] == keys[1] != keys[2]


def test_each_setting_that_is_left_out_exists(settings):
    from tripguard._dynamo import configs

    key(settings)
    for path, left_out in configs.IGNORED.items():
        assert set(left_out.split()) <= set(eval(path)._config)


def test_the_text_of_a_setting_is_only_hashed(settings):
    with torch.compiler.config.patch(cache_key_tag="made-up token"):
        assert "made-up" not in str(key(settings))


@pytest.mark.parametrize("edited", ["_stats.py", "engine"])
def test_an_edit_of_the_same_size_changes_our_version(settings, monkeypatch, tmp_path, edited):
    shutil.copy(tripguard._stats.__file__, tmp_path)
    monkeypatch.setattr(
        tripguard._core, "__file__", shutil.copy(tripguard._core.__file__, tmp_path / "engine")
    )
    monkeypatch.setattr(tripguard, "__path__", [str(tmp_path)])
    before, path = settings._own_version(), tmp_path / edited
    path.write_bytes(path.read_bytes())
    assert settings._own_version() == before
    path.write_bytes(path.read_bytes()[::-1])
    assert settings._own_version() != before


def test_an_edit_to_pytorchs_source_is_seen(settings, tmp_path):
    source, record = tmp_path / "torch/a.py", tmp_path / "torch-1.dist-info/RECORD"
    source.parent.mkdir(), record.parent.mkdir()
    source.write_text("a = 1")
    record.write_text(f"torch/a.py,sha256={settings._contents(source)},5\n")
    os.utime(record, (1, 1))
    assert settings._edits_to(str(source.parent)) == []
    source.write_text("a = 2")
    assert settings._edits_to(str(source.parent)) != []
