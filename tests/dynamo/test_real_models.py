"""Real architectures and a real backend."""

import subprocess
import sys

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm

import tripguard


def test_training_with_inductor_agrees_with_eager(enabled):
    models = [Net(), Net()]
    models[1].load_state_dict(models[0].state_dict())
    runners, since = [torch.compile(models[0]), models[1]], Since()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for step in range(12):
        for model, run, optimizer in zip(models, runners, optimizers, strict=True):
            if step == 6:
                model.first.register_forward_hook(lambda _module, _inputs, output: output * 2)
            run(sample()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert (since.entries, since.fallback_entries) == (2, 0) and since.fast_checks >= 6


def test_a_language_model_stays_on_the_fast_path(stock):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4, "vocab_size": 64}
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    model, ids = transformers.Qwen3ForCausalLM(config).eval(), torch.ones(1, 8, dtype=torch.long)
    tripguard.enable(verify=True)
    compiled = torch.compile(model, backend="eager")

    def steps(count):
        for step in range(count):
            vars(model)["steps_taken"] = vars(model.model.layers[1])["last_step"] = step
            logits = compiled(input_ids=ids, use_cache=False).logits
        return logits

    steps(30)
    since = Since()
    torch.testing.assert_close(steps(10), model(input_ids=ids, use_cache=False).logits)
    assert (since.checks, since.fast_checks, since.direct_calls, since.fed_graphs) == (10, 10, 10, 10)

    model.model.layers[1].mlp.register_forward_hook(lambda _module, _inputs, output: output + 1)
    logits = warm(compiled, input_ids=ids, use_cache=False).logits
    torch.testing.assert_close(logits, model(input_ids=ids, use_cache=False).logits)
    assert (since.entries, since.fallback_entries) == (1, 0)


def demo(*arguments):
    command = [sys.executable, "-m", "tripguard", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)


def test_the_demo():
    result = demo("--layers", "1", "--backend", "eager")
    assert result.returncode == 0, result.stderr
    assert "Overhead per call" in result.stdout
    assert "stock:     misses the hook" in result.stdout
    assert "tripguard: notices the hook" in result.stdout


def test_the_demo_refuses_bad_input_in_one_line():
    result = demo("--layers", "0")
    assert (result.returncode, result.stderr) == (1, "tripguard demo: --layers must be 1 or more\n")
