"""Each test wraps one primitive in a tiny kernel: a body `(source, target, n, k)` for a `Probe`."""

import math

import numpy as np
import pytest
import torch
from cutlass import Int32, Int64, cute

from native_cutedsl.device import describe
from native_cutedsl.launch import CUstream, compile_kernel, scalar_arguments


class Probe:
    """Runs `body` in each thread. Its grid is `blocks` by `cluster`."""

    def __init__(self, body, clustered=False):
        self.body, self.clustered, self.compiled = body, clustered, None

    def compile(self, arch="sm_90"):
        return compile_kernel(self, *scalar_arguments(self), arch=arch)

    def run(self, source, target, n=0, k=0, *, blocks=1, cluster=1, threads=32, smem=0):
        """Takes CPU tensors, and returns what the kernel made of a copy of `target`."""
        if self.clustered and describe(0).capability < 90:
            pytest.skip("needs clusters, from sm_90")
        self.compiled = self.compiled or self.compile(describe(0).arch)
        source, target = source.cuda(), target.cuda()
        shape = blocks, cluster, threads, smem
        self.compiled(
            source.data_ptr(),
            target.data_ptr(),
            n,
            k,
            *shape,
            torch.cuda.current_stream().cuda_stream,
        )
        return target.cpu()

    @cute.jit
    def __call__(
        self,
        source: Int64,
        target: Int64,
        n: Int32,
        k: Int32,
        blocks: Int32,
        cluster: Int32,
        threads: Int32,
        smem: Int32,
        stream: CUstream,
    ):
        self.kernel(source, target, n, k).launch(
            grid=(blocks, cluster, 1),
            block=(threads, 1, 1),
            max_number_threads=(256, 1, 1),
            cluster=(1, cluster, 1) if self.clustered else None,
            smem=smem,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, source: Int64, target: Int64, n: Int32, k: Int32):
        self.body(source, target, n, k)


@pytest.fixture
def probe():
    return Probe


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hard_bytes():
    """Every 16-bit pattern, and the wider floats' special values: 33 times 4096 bytes in all."""
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-45, -1e-45, 3.4e38, 1.0]
    picks = torch.tensor(special, dtype=torch.float64)[torch.randint(len(special), (768,))]
    parts = [torch.randperm(1 << 16).short(), picks[:512].float(), picks[512:]]
    return torch.cat([part.view(torch.uint8) for part in parts])


@pytest.fixture
def hard_rank_keys():
    """Gives a row of `n` rank keys, as `uint64`, for each way in which keys can fill bins."""

    def make(n):
        generator = np.random.default_rng(n)
        index = np.arange(n, dtype=np.uint64)
        spread = generator.integers(0, 1 << 32, n, dtype=np.uint64)
        rows = [
            spread,
            np.where(index % 97 == 5, spread, (1 << 31) + spread % 1024),  # crowded, with outliers
            np.where(index % 50 == 7, spread, 0),  # mostly masked
            spread % 4 * 0x55555555,  # four values, the lowest and the highest among them
            np.full(n, 12345),
            index,
        ]
        low = ~(index << np.uint64(32 - n.bit_length())) & np.uint64(0xFFFFFFFF)
        return np.stack([row.astype(np.uint64) << np.uint64(32) | low for row in rows])

    return make
