"""The pages on strict guards agree with the code."""

import pathlib
import re

import pytest

from tripguard._dynamo.strict.waivers import KINDS

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def test_the_reference_lists_each_kind_of_guard():
    page = (DOCS / "strictness-reference.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| \[?`([A-Z_]+)`", page, re.MULTILINE)) == KINDS


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_example_passes_only_with_tripguard(stock, is_enabled):
    page = (DOCS / "strictness.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    example = example.replace("model(x))\nx =", "model(x), backend='aot_eager')\nx =")  # Inductor is slow
    if is_enabled:
        exec(example, {})
    else:
        with pytest.raises(AssertionError):
            exec(example.replace("tripguard.enable()", ""), {})
