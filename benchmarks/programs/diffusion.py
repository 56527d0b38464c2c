"""The U-Nets of Stable Diffusion, from diffusers. Prompts and images are already encoded."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from .steps import RATE, Step, training_step

PROMPT_TOKENS = 77
NOISE_SCHEDULE: dict[str, Any] = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
}
SDXL: dict[str, Any] = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def stable_diffusion_training(device: str, batch: int = 8, pixels: int = 512) -> Step:
    """Stable Diffusion 1.5 learns to predict the noise in 8 images, with AdamW and clipping."""
    import diffusers

    with torch.device(device):
        unet = diffusers.UNet2DConditionModel(cross_attention_dim=768).train()
    scheduler = diffusers.DDPMScheduler(**NOISE_SCHEDULE)
    latents = torch.randn(batch, 4, pixels // 8, pixels // 8, device=device)
    prompts = torch.randn(batch, PROMPT_TOKENS, 768, device=device)

    def forward() -> torch.Tensor:
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (batch,), device=device)
        predicted = unet(scheduler.add_noise(latents, noise, times), times, prompts).sample
        return F.mse_loss(predicted.float(), noise)

    optimiser = torch.optim.AdamW(unet.parameters(), lr=RATE)
    return training_step(forward, optimiser, torch.bfloat16, clip=True)


def sdxl_denoising(device: str, pixels: int = 1024) -> Step:
    """One of the 50 steps in which SDXL makes an image, in float16, with guidance."""
    import diffusers

    with torch.device(device):
        unet = diffusers.UNet2DConditionModel(**SDXL).half().eval()
    scheduler = diffusers.EulerDiscreteScheduler(**NOISE_SCHEDULE, timestep_spacing="leading")
    scheduler.set_timesteps(50)
    time = scheduler.timesteps[0].to(device)
    noise = torch.randn(1, 4, pixels // 8, pixels // 8, device=device).half()
    latents = noise * float(scheduler.init_noise_sigma)
    # Guidance runs the U-Net without the prompt and with it, as a batch of two.
    prompts = torch.randn(2, PROMPT_TOKENS, 2048, device=device).half()
    conditions = {
        "text_embeds": torch.randn(2, 1280, device=device).half(),
        "time_ids": torch.tensor([[pixels, pixels, 0, 0, pixels, pixels]] * 2).to(device).half(),
    }

    @torch.no_grad()
    def step() -> torch.Tensor:
        scheduler._step_index = 0  # it counts its calls, and would run out of steps
        both = scheduler.scale_model_input(torch.cat([latents] * 2), time)
        free, prompted = unet(both, time, prompts, added_cond_kwargs=conditions).sample.chunk(2)
        return scheduler.step(free + 5.0 * (prompted - free), time, latents).prev_sample

    return step
