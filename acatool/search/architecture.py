"""What a search learns besides the weights: α for each operation, and perhaps β for each edge."""

from collections import Counter

import torch
from torch import Tensor, nn

from acatool.genotype.derive import rounded
from acatool.genotype.spaces import Space

INITIAL_SCALE = 1e-3


class ArchitectureParameters(nn.Module):
    """Each table's first index is the kind of cell: normal, then any reduction."""

    kept: Tensor  # like α: 1 for each candidate that is still in the search, else 0
    scores: Tensor  # like α: whatever a method notes of its candidates

    def __init__(self, space: Space, *, edge_normalisation: bool, prunes: bool = False) -> None:
        super().__init__()
        self.space, self.prunes = space, prunes
        size = space.alpha_size
        self.alpha = nn.Parameter(INITIAL_SCALE * torch.randn(size))
        self.beta = (
            nn.Parameter(INITIAL_SCALE * torch.randn(size[:2])) if edge_normalisation else None
        )
        self.register_buffer("kept", torch.ones(size), persistent=prunes)
        self.register_buffer("scores", torch.zeros(size), persistent=prunes)

    def among_kept(self, weights: Tensor) -> Tensor:
        """Each edge's kept candidates share what all had. An edge without any gets nothing."""
        if not self.prunes:
            return weights
        left = weights * self.kept
        had, has = weights.abs().sum(-1, keepdim=True), left.abs().sum(-1, keepdim=True)
        return left / has.clamp(min=1e-30) * had

    def edge_weights(self) -> Tensor | None:
        """The softmax of β over each node's edges."""
        if self.beta is None:
            return None
        edges_of_nodes = list(Counter(state for _, state in self.space.links).values())
        by_node = torch.split(self.beta, edges_of_nodes, 1)
        return torch.cat([node.softmax(-1) for node in by_node], 1)

    def strengths(self, weights: Tensor) -> Tensor:
        """What ranks the edges: the operations' weights, times any edge weights, within [0, 1]."""
        edge_weights = self.edge_weights()
        tables = weights.abs() if edge_weights is None else weights.abs() * edge_weights[..., None]
        return tables / tables.max().clamp(min=1)


def by_kind(tables: Tensor) -> dict[str, list[list[float]]]:
    """As the history stores them, and as a genotype is derived from them."""
    rows = ([list(map(rounded, row)) for row in table] for table in tables.tolist())
    return dict(zip(("normal", "reduce"), rows, strict=False))
