import random

import pytest
import torch

from native_core.runtime import compiling

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def pointwise_is_off():
    """Here it is on, and its kernels are waited for."""
    torch.manual_seed(0)
    with compiling.wait_for_optional():
        yield


class Draw(random.Random):
    """Tensors of any layout. A third of their elements are special numbers."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device = device

    def shape(self):
        sizes = [self.choice([1, 2, 3, 5, 8]) for _ in range(self.randint(0, 3))]
        sizes += [self.choice([1, 7, 12, 40, 64, 131]) for _ in range(self.randint(1, 2))]
        self.shuffle(sizes)
        return sizes

    def dtype(self, usual):
        return usual if self.random() < 0.75 else self.choice(DTYPES)

    def tensor(self, shape, dtype):
        order = list(range(len(shape)))
        if self.random() < 0.4:
            self.shuffle(order)
        cuts = [self.choice([(0, 1)] * 6 + [(1, 1), (8, 1), (0, 2)]) for _ in shape]
        stored = [start + step * shape[d] for d, (start, step) in zip(order, cuts, strict=True)]
        limits = torch.finfo(dtype)
        special = [0, -0.0, torch.inf, -torch.inf, torch.nan, limits.tiny / 4, -limits.max]
        special = torch.tensor(special, dtype=torch.float64)[torch.randint(7, stored)]
        x = torch.randn(stored, dtype=torch.float64).where(torch.rand(stored) < 0.67, special)
        x = x.to(dtype).to(self.device)[tuple(slice(start, None, step) for start, step in cuts)]
        return x.permute([order.index(d) for d in range(len(shape))])

    def broadcast(self, shape, dtype):
        if self.random() < 0.5:
            shape = [self.choice([1, size]) for size in shape][self.randint(0, len(shape)) :]
        return self.tensor(shape, dtype)


@pytest.fixture
def draw():
    return Draw
