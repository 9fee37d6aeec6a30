"""The manifest matches this PyTorch, each of its rows fires, and nothing is patched in any other way."""

import ast
import json
from pathlib import Path

import pytest

import tripguard
from integration.harness import python
from tripguard import _plugin
from tripguard._dynamo.hooks import features, survey

PACKAGE = Path(tripguard.__file__).parent


def test_this_pytorch_matches_every_row(stock):
    # Without trust, as for a nightly, which a row that matches only on trust would cost the engine.
    assert survey.problems(survey.release(), trusting=False, late_too=True) == {}
    tripguard.enable()
    assert [it for it in features.FEATURES if _plugin.attachment().why_off(it)] == []


def test_each_row_serves_a_feature():
    for hook in survey.all_rows():
        assert hook.needed_by and set(hook.needed_by) <= set(features.FEATURES)


def test_every_row_fires(tmp_path):
    found = json.loads(python("-m", "hooks.firing", tmp_path))
    assert {problem: rows for problem, rows in found.items() if rows} == {}


def test_enable_changes_only_what_the_manifest_lists():
    found = json.loads(python("-m", "hooks.footprint"))
    assert found.pop("changed") > 100
    assert found == {"unlisted": [], "left after disable": []}


def stores_into_pytorch(text):
    """The lines that assign to, or delete from, something that was imported from PyTorch."""
    nodes, imported = list(ast.walk(ast.parse(text))), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [
                it for it in node.names if (getattr(node, "module", None) or it.name).startswith("torch")
            ]
            imported |= {(it.asname or it.name).partition(".")[0] for it in names}

    def is_pytorch(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("vars", "target_of"):
            return ast.unparse(node.func) == "target_of" or is_pytorch(node.args[0])
        return is_pytorch(node.value) if hasattr(node, "value") else getattr(node, "id", None) in imported

    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            # These tables have a row for each piece of compiled code, which goes when the code does.
            is_a_row = ast.unparse(node.value) in ("orig_code_map", "CleanupManager.instance")
            if is_pytorch(node) and not is_a_row:
                yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            yield node.lineno


@pytest.mark.parametrize(
    "text",
    [
        "import torch\ntorch.nn.Module.forward = None",
        "from torch._dynamo import guards as g\nvars(g)['x'] = 1",
        "\nsetattr(anything, 'x', 1)",
    ],
)
def test_the_search_for_patches_finds_one(text):
    assert list(stores_into_pytorch(text)) == [2]


def test_no_other_module_assigns_into_pytorch():
    files = [it for it in PACKAGE.rglob("*.py") if it != PACKAGE / "_dynamo/hooks/patches.py"]
    assert [f"{it}:{line}" for it in files for line in stores_into_pytorch(it.read_text())] == []


def test_enable_with_no_cache_loads_neither_that_nor_inductors_compiler():
    loaded = python("-c", "import sys, tripguard; tripguard.enable(); print(*sys.modules)").split()
    assert "tripguard._compiles" in loaded
    assert {"tripguard._dynamo.saving.folder", "torch._inductor.compile_fx"}.isdisjoint(loaded)
