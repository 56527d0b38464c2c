"""Speech recognition with transformers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy
import torch
import transformers

from .steps import Step, fused_adamw, training_step

SAMPLES_A_SECOND = 16_000
LETTERS_A_SECOND = 14


def whisper_transcription(
    device: str, batch: int = 16, new_tokens: int = 64, width: int = 1280, layers: int = 32
) -> Step:
    """Whisper large-v3-turbo writes 64 tokens for each of 16 clips of 30 seconds, in float16."""
    sizes: dict[str, Any] = {"d_model": width, "encoder_layers": layers, "decoder_layers": 4}
    for half in "encoder", "decoder":
        sizes |= {f"{half}_attention_heads": width // 64, f"{half}_ffn_dim": 4 * width}
    config = transformers.WhisperConfig(vocab_size=51866, num_mel_bins=128, **sizes)
    with torch.device(device):
        model = transformers.WhisperForConditionalGeneration(config).half().eval()
    spectrograms = torch.randn(batch, config.num_mel_bins, 3000, device=device).half()
    # Random weights would end a text at any length, or start another pass over its clip.
    model.generation_config.update(max_length=new_tokens, eos_token_id=None)
    return partial(model.generate, spectrograms, force_unique_generate_call=True)


def wav2vec2_training(device: str, batch: int = 16, seconds: int = 10) -> Step:
    """wav2vec 2.0 base learns 16 clips of 10 seconds by CTC, with AdamW and clipping.

    As in the CTC example of transformers, the convolutions are frozen and no layer is dropped.
    """
    config = transformers.Wav2Vec2Config(layerdrop=0.0, ctc_loss_reduction="mean")
    with torch.device(device):
        model = transformers.Wav2Vec2ForCTC(config)
    model.to(device).train()  # one of its weights ignores the default device
    model.freeze_feature_encoder()
    sound = torch.randn(batch, seconds * SAMPLES_A_SECOND, device=device)
    text = torch.randint(1, config.vocab_size, (batch, seconds * LETTERS_A_SECOND), device=device)

    def forward() -> torch.Tensor:
        numpy.random.seed(0)  # it picks the frames to mask, and timing needs steps that are alike
        return model(sound, labels=text).loss

    optimiser = fused_adamw(p for p in model.parameters() if p.requires_grad)
    return training_step(forward, optimiser, torch.bfloat16, clip=True)
