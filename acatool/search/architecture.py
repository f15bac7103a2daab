"""What a search learns besides the weights: α for each operation, and perhaps β for each edge."""

import torch
from torch import Tensor, nn

from acatool.genotype.derive import rounded
from acatool.genotype.model import INPUTS
from acatool.genotype.spaces import Space

INITIAL_SCALE = 1e-3


class ArchitectureParameters(nn.Module):
    """Each table's first index is the cell: normal, then reduction."""

    def __init__(self, space: Space, *, edge_normalisation: bool) -> None:
        super().__init__()
        self.space = space
        size = (len(space.cells), len(space.normal), len(space.normal[0]))
        self.alpha = nn.Parameter(INITIAL_SCALE * torch.randn(size))
        self.beta = (
            nn.Parameter(INITIAL_SCALE * torch.randn(size[:2])) if edge_normalisation else None
        )

    def edge_weights(self) -> Tensor | None:
        """The softmax of β over each node's edges."""
        if self.beta is None:
            return None
        edges_of_nodes = list(range(INPUTS, INPUTS + self.space.nodes))
        by_node = torch.split(self.beta, edges_of_nodes, 1)
        return torch.cat([node.softmax(-1) for node in by_node], 1)

    @torch.no_grad()
    def strengths(self) -> dict[str, list[list[float]]]:
        """What ranks the edges: the softmax of α, times any edge weights."""
        tables, edge_weights = self.alpha.softmax(-1), self.edge_weights()
        if edge_weights is not None:
            tables = tables * edge_weights[..., None]
        return {
            kind: [list(map(rounded, row)) for row in table]
            for kind, table in zip(self.space.cells, tables.tolist(), strict=True)
        }
