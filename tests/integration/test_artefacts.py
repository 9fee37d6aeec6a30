"""Compiled code that is saved with Tripguard loads without it, and the reverse."""

import pytest
import torch
from torch._dynamo.package import CompilePackage, DiskDynamoStore

import tripguard

from .harness import fresh_compiler, python

DIRECTIONS = [("verified", "stock"), ("stock", "verified"), ("plain", "plain")]
PRIVATE_MODULE = b"tripguard" + b"._"  # in two parts, since an artefact quotes this file


def affine(x, scale):
    return x * scale + 1


def with_a_break(x, scale):
    y = x * scale
    torch._dynamo.graph_break()
    return y + 1


def portable(entries):
    return [not entry.is_global for entry in entries]


def save_ahead_of_time(path):
    if torch.__version__ < "2.12":
        pytest.skip("this PyTorch cannot save what aot_eager compiles")
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(affine, fullgraph=True, backend="aot_eager")
        compiled.aot_compile(((torch.ones(3), 2), {})).save_compiled_function(str(path))


def save_package(function, path):
    package, store = CompilePackage(function), DiskDynamoStore()
    compiled = torch._dynamo.optimize("eager", package=package, guard_filter_fn=portable)(function)
    for _ in range(4):
        assert compiled(torch.ones(3), 2).tolist() == [3, 3, 3]
    for name, backend in package.cached_backends.items():
        store.record_eager_backend(name, backend)
    store.save_package(package, str(path))


def load_package(function, path):
    package, backends = DiskDynamoStore().load_package(function, str(path))
    compiled = torch._dynamo.optimize("eager", package=package, guard_filter_fn=portable)(function)
    package.install(backends)
    return compiled


@pytest.mark.parametrize(("saving", "loading"), DIRECTIONS)
def test_aot_compile(tmp_path, saving, loading):
    with fresh_compiler(saving):
        save_ahead_of_time(tmp_path / "function")
    assert PRIVATE_MODULE not in (tmp_path / "function").read_bytes()
    with fresh_compiler(loading), torch.compiler.set_stance("fail_on_recompile"):
        with (tmp_path / "function").open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        for _ in range(4):
            assert loaded(torch.zeros(3), 2).tolist() == [1, 1, 1]
        with pytest.raises(RuntimeError, match="GuardManager check failed"):
            loaded(torch.ones(3), 3)


@pytest.mark.parametrize("function", [affine, with_a_break])
@pytest.mark.parametrize(("saving", "loading"), DIRECTIONS)
def test_precompile(tmp_path, saving, loading, function):
    before = tripguard.stats()
    with fresh_compiler(saving):
        save_package(function, tmp_path)
    assert not any(PRIVATE_MODULE in it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
    with fresh_compiler(loading):
        compiled = load_package(function, tmp_path)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(torch.ones(3), 2).tolist() == [3, 3, 3]
        for _ in range(4):
            assert [compiled(torch.ones(3), scale)[0] for scale in (2, 5)] == [3, 6]
    assert tripguard.stats().fallback_entries == before.fallback_entries


@pytest.mark.slow
def test_loading_where_tripguard_is_not_installed(tmp_path):
    with fresh_compiler("plain"):
        save_ahead_of_time(tmp_path / "function")
    program = """
import sys, types
sys.modules["tripguard"] = None
for name in ("integration", "integration.test_artefacts"):
    sys.modules[name] = types.ModuleType(name)
import torch
print(torch.compiler.load_compiled_function(open(sys.argv[1], "rb"))(torch.ones(3), 2).tolist())
"""
    assert python("-c", program, tmp_path / "function").strip() == "[3.0, 3.0, 3.0]"
