"""The programs of benchmarks/models.py, at full size on meta tensors."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from native_core.kit.common import common_specs, plans_of, specs_of
from native_cutedsl.device import H100

pytest.importorskip("transformers")

common = cache(lambda: common_specs("cutedsl", H100))


def programs_on_meta():
    source = (Path(__file__).parents[2] / "benchmarks" / "programs.py").read_text()
    for on_gpu, on_meta in {
        'torch.autocast("cuda", torch.bfloat16)': "torch.enable_grad()",
        'torch.autocast("cuda", dtype)': "torch.enable_grad()",
        "encoder(x)": "encoder(x).bfloat16()",
        "fused=True": "",
        "torch.compile(search)": "search",
        "timm.create_model(name)": 'timm.create_model(name, device="meta")',
        '"cuda"': '"meta"',
    }.items():
        assert on_gpu in source
        source = source.replace(on_gpu, on_meta)
    exec(source, names := {"__name__": "programs"})
    return names["PROGRAMS"]


PROGRAMS = programs_on_meta()
LIBRARIES = {"convnext": "timm", "swin": "timm", "semantic": "torchmetrics"}
LIBRARIES |= dict.fromkeys(["resnet", "mobilenet"], "torchvision")
# Without data, generation never ends. So many embeddings take it through a prompt and one token.
LOOKUPS = {"llama": 2, "gpt2": 4}
# The packages whose kernels each program is there to time. A sort's are in the backend.
KERNELS_OF = {
    "fine-tuning": "norm pointwise reductions",
    "prefill": "pointwise reductions",
    "log-probabilities": "norm pointwise reductions",
    "sampling": "cutedsl norm reductions scan topk",
    "convnext-training": "norm pointwise reductions",
    "resnet-training": "norm",
    "resnet-training-last": "norm",
    "resnet-training-float16": "norm",
    "mobilenet-training": "norm",
    "swin-inference": "norm pointwise",
    "vae-decoding": "norm",
    "semantic-search": "topk",
    "pruning": "cutedsl pointwise",
    "new-lengths": "norm pointwise",
    "short-prefill": "pointwise",
    "short-prefill-qwen": "pointwise",
    "tiny-prefill": "",
    "semantic-search-compiled": "topk",
    "llama-greedy-b1": "",
    "llama-greedy-b32": "reductions",
    "llama-sampling-b1": "norm topk",
    "llama-sampling-b32": "norm reductions topk",
    "llama-beams-b1": "norm topk",
    "llama-beams-b32": "norm topk",
    "gpt2-greedy-b1": "norm",
    "qwen3-moe-prefill": "cutedsl pointwise topk",
    "llama-training": "norm pointwise reductions",
    "sparse-autoencoder": "topk",
    "nearest-neighbours": "topk",
}


class Enough(Exception):
    pass


class WithoutData(TorchDispatchMode):
    """Lets a program that looks at its data take a few steps on meta tensors."""

    def __init__(self, lookups):
        super().__init__()
        self.lookups = lookups

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.lookups -= op is torch.ops.aten.embedding.default
        if self.lookups < 0:
            raise Enough
        if op is torch.ops.aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 1
        if op is torch.ops.aten.multinomial.default:  # the calls that aten makes inside it
            args[0].max(), args[0].min(), args[0].aminmax(), args[0].sum(1)
            return args[0].argmax(-1, keepdim=True)
        return op(*args, **(kwargs or {}))


def plans(name):
    if library := LIBRARIES.get(name.partition("-")[0]):
        pytest.importorskip(library)

    def run(step):
        with WithoutData(LOOKUPS.get(name.partition("-")[0], 100)), suppress(Enough):
            step()

    return plans_of(run, PROGRAMS[name](), "cutedsl", H100)


@pytest.mark.parametrize("name", PROGRAMS)
def test_we_take_its_calls_with_kernels_that_warm_covers(name):
    asked = plans(name)
    specs = {spec for plan in asked for spec in specs_of(plan)}
    packages = {type(spec).__module__.partition(".")[0].rpartition("_")[2] for spec in specs}
    assert asked and packages >= set(KERNELS_OF[name].split())
    assert specs - common() == set()
