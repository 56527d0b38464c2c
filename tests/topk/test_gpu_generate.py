"""An unchanged Hugging Face program reaches our kernels, and says the same things."""

import pytest
import torch

import native_core

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options", [{"do_sample": True, "top_k": 50}, {"num_beams": 4}], ids=["sampling", "beams"]
)
def test_generate(options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    prompts = torch.randint(3, config.vocab_size, (4, 8), device="cuda")
    steps, tokens = 16, []

    def generate():
        torch.manual_seed(1)
        mask = torch.ones_like(prompts)
        tokens.append(model.generate(prompts, attention_mask=mask, max_new_tokens=steps, **options))

    records = native_core.explain(generate)
    with native_core.cutedsl.disabled():
        generate()

    assert sum(record.op == "topk" and record.kernel == "groups" for record in records) == steps
    assert torch.equal(*tokens)
