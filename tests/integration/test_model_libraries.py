"""Inference with transformers, peft, diffusers and timm. Only the pretrained models need a download."""

import pytest
import torch

from .harness import compare

PROMPT = torch.tensor([[5, 17, 9, 30]])


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def tiny_llama(transformers, layers=1):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def pretrained(auto_class, name):
    try:
        return auto_class.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def generating(model, run, tokens=12, warm_up=3, **options):
    """Each `generate` brings a new cache, which takes two checks to witness, for each of two entries."""
    model.forward = run.compile(model.forward)

    def generate():
        output = model.generate(
            PROMPT,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences, output.logits

    run.settle(generate, warm_up=warm_up, new_objects=4)


@pytest.mark.parametrize("cache", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_generate(transformers, cache):
    compare(lambda run: generating(tiny_llama(transformers), run, cache_implementation=cache))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_with_a_pretrained_model(transformers, cache):
    def program(run):
        model = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
        generating(model, run, tokens=8, cache_implementation=cache)

    compare(program, tolerance=1e-3)


@pytest.mark.slow
def test_encoder_decoder(transformers):
    def program(run):
        config = transformers.T5Config(
            vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
        # The first ten calls or so have more slow checks than the later ones.
        generating(transformers.T5ForConditionalGeneration(config).eval(), run, warm_up=15)

    compare(program)


@pytest.mark.slow
def test_steering_hooks(transformers):
    def program(run):
        model = tiny_llama(transformers)
        compiled, direction = run.compile(model), torch.randn(16)

        def logits():
            return compiled(PROMPT, use_cache=False).logits

        run.settle(logits)
        for _ in range(2):
            with model.model.layers[0].mlp.register_forward_hook(lambda _m, _i, output: output + direction):
                run.settle(logits)
            run.settle(logits)

    compare(program, extra_graphs_if_stale=1)


def test_regional_compilation(transformers):
    def program(run):
        model = tiny_llama(transformers, layers=4)
        for layer in model.model.layers:
            run.compile_in_place(layer)
        run.settle(lambda: model(PROMPT, use_cache=False).logits)
        model.model.layers[2].mlp.up_proj.weight = torch.nn.Parameter(torch.randn(32, 16))
        run.settle(lambda: model(PROMPT, use_cache=False).logits)

    assert compare(program)["plain"].graphs == 1


@pytest.mark.slow
def test_lora_adapters(transformers):
    peft = pytest.importorskip("peft")

    def program(run):
        def adapter(rank):
            return peft.LoraConfig(r=rank, target_modules=["v_proj"], init_lora_weights=False)

        model = peft.get_peft_model(tiny_llama(transformers), adapter(2), adapter_name="first")
        model.add_adapter("second", adapter(4))
        compiled = run.compile(model.eval())

        def logits():
            return compiled(input_ids=PROMPT, use_cache=False).logits

        run.settle(logits)
        model.set_adapter("second")
        run.settle(logits)
        with model.disable_adapter():
            run.settle(logits)
        model.merge_adapter()
        run.settle(logits)
        model.unmerge_adapter()
        model.set_adapter("first")
        run.settle(logits)

    compare(program, extra_graphs_if_stale=1)


@pytest.mark.slow
def test_diffusion_unet():
    diffusers = pytest.importorskip("diffusers")

    def program(run):
        unet = diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(8, 8),
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=8,
            attention_head_dim=2,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            mid_block_type=None,
        )
        compiled, text = run.compile(unet.eval(), fullgraph=True), torch.randn(1, 3, 8)
        scheduler = diffusers.DDIMScheduler()
        scheduler.set_timesteps(2)

        def denoise():
            latents = torch.randn(1, 4, 8, 8)
            for time in scheduler.timesteps:
                latents = scheduler.step(compiled(latents, time, text).sample, time, latents).prev_sample
            return latents

        run.settle(denoise)

    compare(program)


@pytest.mark.slow
def test_timm_model():
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # a torchvision that was built for another PyTorch
        pytest.skip(f"timm does not import: {error}")

    def program(run):
        model = timm.create_model("resnet10t", num_classes=5).eval()
        compiled, image = run.compile(model), torch.randn(1, 3, 32, 32)
        run.settle(lambda: compiled(image))
        model.reset_classifier(3)
        run.settle(lambda: compiled(image))

    compare(program)
