"""Where Tripguard cannot attach at all, there is one warning and nothing else changes."""

import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch

import tripguard
from tripguard import _interpreter

from .harness import python


def expect_stock_after_one_warning(text):
    before = tripguard.stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tripguard.enable()
        tripguard.enable(strict=False)
    assert [(it.category, it.filename) for it in caught] == [(tripguard.TripguardWarning, __file__)]
    assert text in str(caught[0].message)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == 2
    assert tripguard.stats() == before


def test_a_pytorch_that_is_too_different_to_attach_to(stock, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("3.0.0"))
    with monkeypatch.context() as patch:
        patch.delattr(torch._dynamo.convert_frame, "compile_lock")
        with pytest.warns(tripguard.TripguardWarning, match="does not know PyTorch 3.0.0.*stock guards"):
            tripguard.enable()
    before = tripguard.stats()
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == 2
    assert tripguard.stats() == before


def test_the_command_prints_the_version():
    assert python("-m", "tripguard", "--version").strip() == f"tripguard {tripguard.__version__}"


def test_free_threaded_python(stock, monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    expect_stock_after_one_warning("free-threaded")


def test_newer_python(stock, monkeypatch):
    monkeypatch.setattr(_interpreter, "NEWEST", (3, 10))
    expect_stock_after_one_warning(f"does not know Python 3.{sys.version_info.minor}")


def test_the_package_works_without_its_engine(tmp_path):
    package = tmp_path / "tripguard"
    shutil.copytree(Path(tripguard.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(Path(__file__).parents[2] / "src/python/stand_in.py", package / "_core.py")
    program = """
import sys, warnings
sys.abiflags = "t"
from tripguard import TripguardWarning, VerificationError, disable, enable, explain, relax, stats
try:
    from tripguard import pin
except RuntimeError as error:
    assert "free-threaded" in str(error)
else:
    raise SystemExit("the library needs the engine")
with warnings.catch_warnings(record=True) as caught:
    enable()
disable()
print(len(caught), stats().checks, "torch" in sys.modules, VerificationError.__mro__[1].__name__)
"""
    base = tripguard.VerificationError.__mro__[1].__name__
    # Without `site`, no installed Tripguard can take the copy's place.
    path = f"{tmp_path}:{Path(torch.__file__).parents[1]}"
    assert python("-S", "-c", program, PYTHONPATH=path).split() == ["1", "0", "False", base]
