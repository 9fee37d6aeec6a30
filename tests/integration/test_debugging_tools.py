"""The tools that read Dynamo's guards and bytecode."""

import shutil
import subprocess

import pytest
import torch

import tripguard

from .harness import fresh_compiler, python

RECOMPILING = """
import torch, tripguard
tripguard.enable()
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
compiled = torch.compile(lambda x, factor: model(x) * factor, backend="eager")
for factor in (2, 2, 2, 2, 3):
    compiled(torch.ones(2), factor)
model[0].register_forward_hook(lambda *_: None)
compiled(torch.ones(2), 3)
assert tripguard.stats().entries == 3 and tripguard.stats().fast_checks
"""


@pytest.mark.slow
def test_torch_trace_and_tlparse(tmp_path):
    python("-c", RECOMPILING, TORCH_TRACE=str(tmp_path / "trace"))
    (log,) = (tmp_path / "trace").iterdir()
    assert "factor == 2" in log.read_text()
    if shutil.which("tlparse") is None:
        pytest.skip("tlparse is not installed")
    subprocess.run(["tlparse", log, "-o", tmp_path / "report", "--no-browser"], check=True, timeout=120)

    def read(name):
        return [file.read_text() for file in sorted((tmp_path / "report").rglob(f"{name}*"))]

    assert len(read("dynamo_cpp_guards_str")) == 3
    assert all("TENSOR_MATCH" in guards for guards in read("dynamo_cpp_guards_str"))
    assert "_forward_hooks" in read("recompile_reasons")[-1]


def scaled(x, factor):
    return x.sin() * factor


@pytest.mark.filterwarnings("ignore:.*You are trying to debug", "ignore:There is a problem when decompiling")
def test_depyf(tmp_path):
    depyf = pytest.importorskip("depyf")

    def dump(folder):
        compiled, x = torch.compile(scaled, backend="eager"), torch.ones(2)
        with depyf.prepare_debug(str(folder)):
            for factor in (2, 2, 2, 2):
                assert torch.equal(compiled(x, factor), scaled(x, factor))
        assert torch.equal(compiled(x, 2), scaled(x, 2))
        return "".join(file.read_text() for file in folder.glob("full_code_for_scaled*"))

    try:
        with fresh_compiler("stock"):
            dump(tmp_path / "stock")
    except Exception as error:
        pytest.skip(f"depyf does not work with this PyTorch: {error!r}")
    with fresh_compiler("verified"):
        before = tripguard.stats()
        source = dump(tmp_path / "tripguard")
    assert "L['factor'] == 2" in source
    assert "__compiled_fn" in source
    assert tripguard.stats().fast_checks > before.fast_checks
