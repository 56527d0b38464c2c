"""The encoder of Instant NGP (Müller et al., 2022) in plain PyTorch, in float32."""

from __future__ import annotations

from itertools import product

import torch
import torch.nn.functional as F
from torch import nn

from .recommendation import perceptron
from .steps import RATE, Step, training_step

LEVELS, FEATURES = 16, 2
COARSEST, FINEST = 16, 2048
PRIMES = 1, 2_654_435_761, 805_459_861


class HashGrid(nn.Module):
    """At each resolution, a point blends the features of its cell's eight corners.

    A corner's row is a hash of its coordinates. The levels' rows lie end to end in one table.
    """

    resolutions: torch.Tensor
    first_rows: torch.Tensor

    def __init__(self, level_rows: int) -> None:
        super().__init__()
        self.level_rows = level_rows
        self.table = nn.Parameter(torch.empty(LEVELS * level_rows, FEATURES).uniform_(-1e-4, 1e-4))
        growth = (FINEST / COARSEST) ** torch.linspace(0, 1, LEVELS)
        self.register_buffer("resolutions", (COARSEST * growth).floor())
        self.register_buffer("first_rows", level_rows * torch.arange(LEVELS))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        scaled = points.T[:, :, None] * self.resolutions  # axis, point, level
        # Along each axis, the hash and the weight of the cell's near face and of its far face.
        faces = [
            [(cell * prime, 1 - within), ((cell + 1) * prime, within)]
            for cell, within, prime in zip(scaled.long(), scaled.frac(), PRIMES, strict=True)
        ]
        blended = points.new_zeros(())
        for (x, x_weight), (y, y_weight), (z, z_weight) in product(*faces):
            rows = (x ^ y ^ z) % self.level_rows + self.first_rows
            blended = blended + self.table[rows] * (x_weight * y_weight * z_weight)[..., None]
        return blended.flatten(1)


def hash_grid_training(device: str, rays: int = 4096, level_rows: int = 2**19) -> Step:
    """The encoder and a small network learn a density and a colour at 48 points on each ray."""
    with torch.device(device):
        model = nn.Sequential(HashGrid(level_rows), perceptron(LEVELS * FEATURES, 64, 64, 4))
    starts, ends = torch.rand(2, rays, 1, 3, device=device)
    points = starts.lerp(ends, torch.linspace(0, 1, 48, device=device)[:, None]).flatten(0, 1)
    wanted = torch.rand(len(points), 4, device=device)
    optimiser = torch.optim.Adam(model.parameters(), lr=RATE, eps=1e-15)
    return training_step(lambda: F.mse_loss(model(points), wanted), optimiser)
