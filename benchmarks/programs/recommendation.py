"""Recommenders from torch.nn alone, in float32. A few ids are far commoner than the rest."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from .steps import RATE, Step, power_law_ids, training_step


def perceptron(*widths: int) -> nn.Sequential:
    """With a ReLU between each two layers."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DLRM(nn.Module):
    """Predicts a click from the dot products of its features' vectors (Naumov et al., 2019)."""

    pairs: torch.Tensor

    def __init__(self, numbers: int, table_rows: list[int], width: int) -> None:
        super().__init__()
        self.bottom = perceptron(numbers, 512, 256, width).append(nn.ReLU())
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for rows in table_rows
        )
        for table in self.tables.parameters():
            nn.init.normal_(table, std=len(table) ** -0.5)
        vectors = len(table_rows) + 1
        self.register_buffer("pairs", torch.tril_indices(vectors, vectors, -1))
        self.top = perceptron(width + self.pairs.shape[1], 512, 512, 256, 1)

    def forward(self, numbers: torch.Tensor, categories: list[torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(numbers)
        looked_up = [table(ids) for table, ids in zip(self.tables, categories, strict=True)]
        vectors = torch.stack([dense, *looked_up], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def dlrm_training(device: str, batch: int = 16384, most_rows: int = 10**7) -> Step:
    """DLRM with sparse gradients and SGD, on 16384 records like those of Criteo's click logs.

    A record has 13 numbers and 26 categories. The tables have from 4 to ten million rows of 64.
    """
    table_rows = [round(4 * (most_rows / 4) ** (table / 25)) for table in range(26)]
    with torch.device(device):
        model = DLRM(13, table_rows, 64)
    numbers = torch.rand(batch, 13, device=device)
    categories = [power_law_ids(rows, batch, 1).to(device) for rows in table_rows]
    clicks = (torch.rand(batch, device=device) < 0.25).float()
    return training_step(
        lambda: F.binary_cross_entropy_with_logits(model(numbers, categories), clicks),
        torch.optim.SGD(model.parameters(), lr=RATE),
    )


class SASRec(nn.Module):
    """Scores every item as the next after each part of a history (Kang and McAuley, 2018)."""

    causal: torch.Tensor

    def __init__(self, items: int, length: int, width: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, width)
        nn.init.normal_(self.items.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.entry = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.2))
        layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.2, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, histories: torch.Tensor) -> torch.Tensor:
        states = self.entry(self.items(histories) + self.positions)
        return self.encoder(states, self.causal, is_causal=True) @ self.items.weight.T


def sasrec_training(device: str, batch: int = 128) -> Step:
    """SASRec on 128 histories of 200 films, with Adam and a softmax over every film.

    There are 26,744 films, as in MovieLens-20M.
    """
    films, length = 26_744, 200
    with torch.device(device):
        model = SASRec(films, length, 64)
    watched = power_law_ids(films, batch, length + 1).to(device)
    histories, following = watched[:, :-1].contiguous(), watched[:, 1:].flatten()
    return training_step(
        lambda: F.cross_entropy(model(histories).flatten(0, 1), following),
        torch.optim.Adam(model.parameters(), lr=RATE),
    )
