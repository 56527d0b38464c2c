"""A small transformer learns as well with all our kernels as on stock PyTorch."""

from statistics import mean

import pytest
import torch

import native_core
from native_core.runtime import compiling

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.gpu

STEPS, VOCABULARY = 200, 512


@pytest.fixture(autouse=True)
def pointwise_is_off():
    """Here it is on, and its kernels are waited for."""
    with compiling.wait_for_optional():
        yield


def final_loss(seed):
    """Each token mostly follows from the one before, and so the loss falls from 6.2 to under 2."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    model, losses = transformers.LlamaForCausalLM(config).cuda(), []
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    steps = torch.where(torch.rand(STEPS, 16, 64) < 0.9, 7, torch.randint(99, (STEPS, 16, 64)))
    for batch in (steps.cumsum(-1) + torch.randint(VOCABULARY, (STEPS, 16, 1))).cuda() % VOCABULARY:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses[-20:]).mean().item()


def test_the_loss_is_within_stocks_spread_over_seeds(force):
    with native_core.disabled():
        stock = [final_loss(seed) for seed in range(3)]
    before, ours = native_core.stats()["accepted"], final_loss(0)
    after = native_core.stats()["accepted"]
    of_the_loss = "cross_entropy_loss", "native_ops::scale_counted_rows_"
    for op in *of_the_loss, "_fused_adamw_", "_foreach_norm.Scalar", "_foreach_mul_.Tensor":
        assert sum(after[op].values()) - sum(before.get(op, {}).values()) == STEPS
    print(f"stock {stock}, ours {ours}")
    assert mean(stock) < 2 and abs(ours - stock[0]) <= max(stock) - min(stock)
