"""`warm` lists the kernels that calls turn out to need. Nothing is compiled."""

from functools import cache

import pytest
import torch

from native_core.kit.common import common_specs, plans_of, specs_of
from native_core.kit.workloads import installed_workloads
from native_cutedsl.device import H100

common = cache(lambda device: common_specs("cutedsl", device))


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def needed(call, x=None, device=H100):
    return {spec for plan in plans_of(call, x, "cutedsl", device) for spec in specs_of(plan)}


def test_every_workload_is_covered():
    for _, workload in installed_workloads():
        assert workload.syncs or needed(*workload.prepare("meta")) <= common(H100), workload.name


def deepseek_router(scores):
    groups = scores.view(-1, 8, 32).topk(2)[0].sum(-1)
    return groups.topk(4, sorted=False), scores.topk(8, sorted=False)[0].sum(-1)


JOBS = {
    "min": (lambda x: x.min(), [(64, 151936), (1, 151936), (8, 50257), (4096, 4096)]),
    "max": (lambda x: x.max(), [(64, 151936), (1, 151936), (8, 50257), (4096, 4096)]),
    "router": (deepseek_router, [(tokens, 256) for tokens in (1, 64, 1000, 2048, 8192, 32768)]),
    "logsumexp": (lambda x: x.logsumexp(-1), [(1, 151936), (64, 151936), (4096, 32000)]),
    "any": (lambda x: (x > 0).any(), [(64, 151936), (8192, 8192)]),
    "any of rows": (lambda x: (x > 0).any(-1), [(64, 151936), (4096, 4096)]),
}


@pytest.mark.parametrize("call, shapes", JOBS.values(), ids=JOBS)
def test_ordinary_jobs_are_covered(call, shapes):
    for dtype in torch.float32, torch.bfloat16:
        specs = {spec for shape in shapes for spec in needed(call, meta(*shape, dtype=dtype))}
        assert specs and specs - common(H100) == set()
