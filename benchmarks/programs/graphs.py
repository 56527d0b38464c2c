"""Classifying the nodes of one whole graph with torch_geometric, in float32.

The graph and the models have about the sizes of ogbn-arxiv and its baselines.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from .steps import RATE, Step, power_law_ids, training_step

NODES, EDGES = 170_000, 2_300_000
FEATURES, CLASSES = 128, 40
LAYERS = {
    "in_channels": FEATURES,
    "hidden_channels": 256,
    "out_channels": CLASSES,
    "num_layers": 3,
    "norm": "batch_norm",
    "dropout": 0.5,
}


def power_law_graph(nodes: int = NODES, edges: int = EDGES) -> torch.Tensor:
    """An `edge_index` on the CPU, sorted by source, with each link in both directions.

    It has no loops and no repeats. Degrees follow a power law with exponent 2.5, so the best
    connected node has about ten thousand neighbours, and the typical one under ten.
    """
    # A link is one number, lower end * nodes + higher end. Spare ones replace loops and repeats.
    first, second = power_law_ids(nodes, 2, edges * 3 // 5, exponent=2 / 3)
    links = (first.minimum(second) * nodes + first.maximum(second))[first != second].unique()
    links = links[torch.randperm(len(links))[: edges // 2]]
    both_ways = torch.cat([links, links % nodes * nodes + links // nodes]).sort().values
    return torch.stack([both_ways // nodes, both_ways % nodes])


def node_classification(device: str, model: torch.nn.Module, nodes: int, edges: int) -> Step:
    """With Adam. The loss is over the half of the nodes that have labels."""
    edge_index = power_law_graph(nodes, edges).to(device)
    features = torch.randn(nodes, FEATURES, device=device)
    labelled = torch.randperm(nodes)[: nodes // 2].sort().values.to(device)
    labels = torch.randint(CLASSES, labelled.shape, device=device)
    optimiser = torch.optim.Adam(model.to(device).parameters(), lr=RATE)
    return training_step(
        lambda: F.cross_entropy(model(features, edge_index)[labelled], labels), optimiser
    )


def gcn_training(device: str, nodes: int = NODES, edges: int = EDGES) -> Step:
    """The graph never changes, so each layer keeps its edges' weights from the first step."""
    from torch_geometric.nn import GCN

    return node_classification(device, GCN(**LAYERS, cached=True), nodes, edges)


def gat_training(device: str, nodes: int = NODES, edges: int = EDGES) -> Step:
    """With four heads."""
    from torch_geometric.nn import GAT

    return node_classification(device, GAT(**LAYERS, heads=4), nodes, edges)
