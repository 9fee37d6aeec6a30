"""Follows docs/guide.md as a reader would: it saves the script, makes the edit and runs each command."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tripguard
from tripguard._dynamo.hooks import survey

pytestmark = pytest.mark.skipif(survey.release() < 14, reason="the cache on disk needs PyTorch 2.14")

GUIDE = pathlib.Path(__file__).parents[2] / "docs" / "guide.md"
PROGRAMS = {"python": [sys.executable], "tripguard": [sys.executable, "-m", "tripguard"]}


def follow_the_guide(folder, backend, **variables):
    """Returns each command's result, with the output that the page shows for it as `shown`."""
    script, results = folder / "score.py", []
    variables |= {"PYTHONPATH": str(pathlib.Path(tripguard.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    source = ""
    for block in MarkdownIt().parse(GUIDE.read_text(encoding="utf-8")):
        if block.type != "fence":
            continue
        if block.info == "python":
            source = block.content
        elif block.info == "diff":
            old, new = (line[1:] for line in block.content.splitlines(keepends=True))
            assert source.count(old) == 1
            source = source.replace(old, new)
        else:
            assert block.info == "console"
            script.write_text(with_backend(source, backend))
            for session in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
                command, _, shown = session.partition("\n")
                program, *arguments = shlex.split(command)
                result = subprocess.run(
                    [*PROGRAMS[program], *arguments],
                    cwd=folder,
                    env=os.environ | variables,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    timeout=1200,
                )
                result.shown = shown
                results.append(result)
    return results


def with_backend(source, backend):
    """It adds no line, so that reports have the page's line numbers."""
    if backend == "inductor":
        return source
    return re.sub(r"@torch\.compile(?:\((.*)\))?", rf"@torch.compile(backend={backend!r}, \1)", source)


def losses(result):
    return re.findall(r"^(?:whole model|one MLP off): (.*)", result.stdout, re.MULTILINE)


def check_the_story(results, folder):
    assert [it.returncode for it in results] == [0, 1, 0, 0, 0, 0, 1], [it.stdout for it in results]
    stock, audit, profile, filling, info, frozen, refused = results
    whole, ablated = losses(audit)
    assert whole != ablated
    assert losses(stock) == [whole, whole]
    assert losses(profile) == losses(filling) == losses(frozen) == [whole, ablated]
    assert losses(refused) == [whole]
    assert (folder / "profile.html").exists()

    # These words must be both on the page and in the output.
    for result, words in [
        (audit, "stock PyTorch would have run stale code on 2 calls"),
        (audit, "loss (score.py:14): 2 stale calls, from call 3 to call 4"),
        (audit, "model.transformer.h[0].mlp._forward_hooks: 0 hooks -> 1 hook  (strict guard)"),
        (profile, "What to change"),
        (profile, "ids.shape: (1, 7) -> (1, 12)"),
        (profile, "dynamic=True"),
        (info, "compiled: 2 entries"),
        (refused, "FrozenError: the cache is frozen, and loss (score.py:14) would be traced"),
        (refused, "forward hook 1 of model.transformer.h[0].mlp: function <lambda> -> absent"),
    ]:
        assert words in result.shown
        assert words in result.stdout


def save_a_tiny_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    # As with GPT-2's tokenizer, each word and each punctuation mark of the guide's texts is one token.
    tokenizer = Tokenizer(models.WordLevel({"?": 0, ".": 1, "the": 2, "cat": 3, "of": 4}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_guide_with_a_tiny_model(tmp_path):
    """`from_pretrained` prefers a folder of the model's name to the hub. Inductor would take too long."""
    save_a_tiny_model(tmp_path / "distilbert" / "distilgpt2")
    check_the_story(follow_the_guide(tmp_path, "eager", HF_HUB_OFFLINE="1"), tmp_path)


@pytest.mark.slow
def test_the_guide_as_it_is_written(tmp_path):
    results = follow_the_guide(tmp_path, "inductor")
    check_the_story(results, tmp_path)
    for result in results:
        assert all(it in result.stdout for it in re.findall(r"\w+: \[.*\]", result.shown))
