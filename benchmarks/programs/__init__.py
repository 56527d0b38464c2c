"""The programs that models.py times, and the headline set among them.

Weights and inputs are random, and nothing is downloaded. Sizes are those of the public models that
are named. Every library but transformers is imported by the program that needs it.
"""

from __future__ import annotations

from functools import partial

import torch

from .convolutional import convnext_training, resnet_inference, torchvision_training
from .diffusion import sdxl_denoising, stable_diffusion_training
from .experts import olmoe_training, qwen3_prefill
from .graphs import gat_training, gcn_training
from .hash_grid import hash_grid_training
from .language_models import gpt2, qwen
from .llm_inference import DECODING, generate, log_probabilities, new_lengths, prefill, sampling
from .llm_training import fine_tuning, llama_training
from .memory_heavy import (
    nearest_neighbours,
    pruning,
    semantic_search,
    sparse_autoencoder,
    vae_decoding,
)
from .recommendation import dlrm_training, sasrec_training
from .segmentation import (
    deeplab_training,
    deformable_attention,
    feature_resizing,
    segformer_training,
)
from .speech import wav2vec2_training, whisper_transcription
from .steps import Program, Step
from .vision_transformers import clip_embedding, swin_inference, vit_training

__all__ = ["HEADLINE", "PROGRAMS", "Program", "Step"]

HEADLINE: dict[str, str] = {
    "fine-tuning": "LLM training",
    "llama-training": "LLM training",
    "prefill": "LLM inference",
    "llama-sampling-b32": "LLM inference",
    "qwen3-moe-prefill": "mixtures of experts",
    "olmoe-training": "mixtures of experts",
    "vit-training": "vision transformers",
    "swin-inference": "vision transformers",
    "clip-embedding": "vision transformers",
    "resnet-training": "convolutional classifiers",
    "resnet-inference": "convolutional classifiers",
    "mobilenet-training": "convolutional classifiers",
    "deeplab-training": "segmentation or detection",
    "segformer-training": "segmentation or detection",
    "stable-diffusion-training": "diffusion",
    "sdxl-denoising": "diffusion",
    "whisper-transcription": "speech",
    "wav2vec2-training": "speech",
    "gcn-training": "graphs",
    "gat-training": "graphs",
    "dlrm-training": "recommendation",
    "sasrec-training": "recommendation",
}
"""Each headline program's field. A program is here because its job is common, and none may be
dropped or resized for its speed-up."""

_resnet_training = partial(torchvision_training, name="resnet50")

PROGRAMS: dict[str, Program] = {
    "fine-tuning": fine_tuning,
    "llama-training": llama_training,
    "prefill": prefill,
    "short-prefill": partial(prefill, prompts=1, length=1200),  # ours, but the host bounds it
    "short-prefill-qwen": partial(prefill, prompts=1, length=3000, build=qwen),
    "tiny-prefill": partial(prefill, prompts=1, length=300),  # we decline all its calls
    **{
        f"llama-{name}-b{batch}": partial(generate, batch=batch, **options)
        for name, options in DECODING.items()
        for batch in (1, 32)
    },
    # Its tiny norms are ours.
    "gpt2-greedy-b1": partial(generate, batch=1, build=gpt2, do_sample=False),
    "log-probabilities": log_probabilities,
    "sampling": sampling,
    "new-lengths": new_lengths,
    "qwen3-moe-prefill": qwen3_prefill,
    "olmoe-training": olmoe_training,
    "vit-training": vit_training,
    "swin-inference": swin_inference,
    "clip-embedding": clip_embedding,
    "resnet-training": _resnet_training,
    "resnet-training-last": partial(_resnet_training, layout=torch.channels_last),
    "resnet-training-float16": partial(_resnet_training, dtype=torch.float16),
    "resnet-inference": resnet_inference,
    "mobilenet-training": partial(torchvision_training, name="mobilenet_v3_large"),
    "convnext-training": convnext_training,
    "deeplab-training": deeplab_training,
    "segformer-training": segformer_training,
    "deformable-attention": deformable_attention,
    "feature-resizing": feature_resizing,
    "stable-diffusion-training": stable_diffusion_training,
    "sdxl-denoising": sdxl_denoising,
    "whisper-transcription": whisper_transcription,
    "wav2vec2-training": wav2vec2_training,
    "gcn-training": gcn_training,
    "gat-training": gat_training,
    "dlrm-training": dlrm_training,
    "sasrec-training": sasrec_training,
    "hash-grid-training": hash_grid_training,
    "vae-decoding": vae_decoding,
    "semantic-search": semantic_search,
    "semantic-search-compiled": partial(semantic_search, compiled=True),
    "nearest-neighbours": nearest_neighbours,
    "pruning": pruning,
    "sparse-autoencoder": sparse_autoencoder,
}
