"""The examples and the guide's code run, and do what they say."""

import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def output_of(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def test_the_kernel_cache_plans_once_for_all_batch_sizes(capsys):
    pytest.importorskip("numpy")
    output = output_of("numpy_kernel_cache", capsys)
    assert "Plans: ['float64, width 6, window 3', 'float32, width 6, window 2']" in output
    assert "A miss, because: L['window']: 3 -> 2" in output


def test_the_runner_captures_again_only_when_its_pin_breaks(capsys):
    pytest.importorskip("torch")
    output = output_of("trace_runner", capsys)
    assert re.findall(r"(\d) captures", output) == ["1", "1", "2", "3", "3"]
    assert "changed: 1.negative_slope: 0.1 -> 0.5" in output


def test_the_tracer_guards_its_forward_pass_by_its_backward_pass(capsys):
    pytest.importorskip("numpy")
    output = output_of("tiny_tracer", capsys)
    assert re.findall(r"(\d) traces", output) == ["1", "1", "2", "2", "3"]
    assert "miss: s0 == s1" in output


def test_the_guide_runs():
    pytest.importorskip("torch")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.S)
    assert len(blocks) >= 5
    scope = {"__name__": "guide"}
    for block in blocks:
        exec(block, scope)
