"""A super-net with its α, and the views of it that a method's functions are given."""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acatool.config.search import SearchRecipe
from acatool.data.batches import Batch, Batches
from acatool.errors import UserError, brief
from acatool.genotype.derive import derive, rounded
from acatool.genotype.model import Edge, Genotype
from acatool.genotype.spaces import Space
from acatool.kernels.backends import full_precision
from acatool.nets.cells.supernet import MixWeights, SuperNet, call_with_cast_weights
from acatool.search.candidates import Output, outputs, parameters_of
from acatool.seeds import forked_random
from acatool.training.optimiser import Metrics, gradients

LOGGED_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
RECORDED = {  # the entries of an epoch's record that are not a method's own
    *("epoch", "seconds", "images", "stage", "learning_rate", "skip_share", "operations"),
    *("strengths", "genotype", "eigenvalue", "stopped_early", "returned_to_epoch", "candidates"),
    *(f"{split}_{name}" for split in ("train", "validation") for name in ("loss", "accuracy")),
}


class NoSuperNetError(LookupError):
    """A method's function has asked for the super-net while it was tried on a bare table."""


@dataclass(frozen=True)
class Progress:
    """How far a stage has come, and the settings that the method declares."""

    epoch: Tensor  # a scalar on the device, from 0
    epochs: int
    settings: Mapping[str, Any]
    _model: "SearchModel | None" = None

    @property
    def searched(self) -> "Searched":
        """The search itself, with its super-net. Its `batch` is that of α's step."""
        if self._model is None:
            raise NoSuperNetError
        return Searched(self._model, None)

    def log(self, name: str, value: Tensor) -> None:
        """Add a figure to the history, as its mean over the epoch's steps."""
        if self._model is not None:
            self._model.log(name, value)


OnTables = Callable[[Tensor, Progress], Tensor]


class ArchitectureParameters(nn.Module):
    """α for each operation, and perhaps β for each edge. The first index is the kind of cell."""

    kept: Tensor  # like α: 1 for each candidate that is still in the search, else 0
    scores: Tensor  # like α: whatever a method notes of its candidates

    def __init__(
        self, space: Space, *, edge_normalisation: bool, prunes: bool = False, scale: float = 1e-3
    ) -> None:
        super().__init__()
        self.space, self.prunes = space, prunes
        size = space.alpha_size
        self.alpha = nn.Parameter(scale * torch.randn(size))
        self.beta = nn.Parameter(scale * torch.randn(size[:2])) if edge_normalisation else None
        self.register_buffer("kept", torch.ones(size), persistent=prunes)
        self.register_buffer("scores", torch.zeros(size), persistent=prunes)

    def among_kept(self, weights: Tensor) -> Tensor:
        """Share each edge's total weight among its kept candidates. An edge with none gets 0."""
        if not self.prunes:
            return weights
        left = weights * self.kept
        had, has = weights.abs().sum(-1, keepdim=True), left.abs().sum(-1, keepdim=True)
        return left / has.clamp(min=1e-30) * had

    def edge_weights(self) -> Tensor | None:
        """Return the softmax of β over each node's edges, if there is a β."""
        if self.beta is None:
            return None
        edges_of_nodes = list(Counter(state for _, state in self.space.links).values())
        by_node = torch.split(self.beta, edges_of_nodes, 1)
        return torch.cat([node.softmax(-1) for node in by_node], 1)


def by_kind(tables: Tensor) -> dict[str, list[list[float]]]:
    """Return the tables as rounded lists under `normal` and `reduce`, as the history holds them."""
    rows = ([list(map(rounded, row)) for row in table] for table in tables.tolist())
    return dict(zip(("normal", "reduce"), rows, strict=False))


class SearchModel:
    """A super-net whose operations are weighted by a method's `mix` of α."""

    def __init__(
        self,
        net: SuperNet,
        mix: OnTables,
        recipe: SearchRecipe,
        device: torch.device,
        *,
        prunes: bool,
    ) -> None:
        self.net, self._mix, self.recipe, self.device = net.to(device), mix, recipe, device
        self.architecture = ArchitectureParameters(
            net.plan.space,
            edge_normalisation=recipe.edge_normalisation,
            prunes=prunes,
            scale=recipe.alpha_scale,
        ).to(device)
        epoch = torch.zeros((), device=device)
        itself = weakref.proxy(self)  # a cycle of references would hold on to the GPU's memory
        self.progress = Progress(epoch, recipe.epochs, recipe.own_settings, itself)
        self.batch: Batch | None = None  # α's, during a step
        self.logged: Metrics = {}  # by the method, and not yet taken into the history
        self.auxiliary_skip = torch.ones((), device=device)
        self.skip_dropout = torch.zeros((), device=device) if recipe.skip_dropout else None

    def log(self, name: str, value: Tensor | float) -> None:
        """Keep one of a method's own figures for the history."""
        if not LOGGED_NAME.fullmatch(str(name)) or name in RECORDED:
            raise UserError(
                f"cannot log {brief(name)}. Give it a new name of small letters and underscores."
            )
        if not isinstance(value, Tensor):
            value = torch.full((), float(value), device=self.device)
        if value.numel() != 1:
            raise UserError(f"log takes one number, and {name} has the shape {list(value.shape)}.")
        self.logged[name] = value.detach().float().reshape(())

    def take_logged(self) -> Metrics:
        """Return what has been logged since the last call."""
        logged, self.logged = self.logged, {}
        return logged

    def steady_mix(self) -> Tensor:
        """Return the mix of the kept candidates. α's softmax stands for a mix that is random."""
        alpha = self.architecture.alpha
        with forked_random(alpha.device):
            first, second = self._mix(alpha, self.progress), self._mix(alpha, self.progress)
        weights = first if torch.equal(first, second) else alpha.softmax(-1)
        return self.architecture.among_kept(weights)

    @torch.no_grad()
    def weights(self) -> Tensor:
        """Return the steady mix, without a gradient."""
        return self.steady_mix().detach()

    @torch.no_grad()
    def strengths(self) -> Tensor:
        """Return what ranks the edges: the weights times any edge weights, within [0, 1]."""
        tables, edge_weights = self.weights().abs(), self.architecture.edge_weights()
        if edge_weights is not None:
            tables = tables * edge_weights[..., None]
        return tables / tables.max().clamp(min=1)

    def logits(self, images: Tensor, strengths: Tensor, *, by_cell: bool = False) -> Tensor:
        """Run the super-net, with a table of strengths for each kind of cell or for each cell."""
        edge_weights = self.architecture.edge_weights()
        weights = MixWeights(
            strengths, edge_weights, self.auxiliary_skip, self.skip_dropout, by_cell
        )
        return call_with_cast_weights(self.net, images, weights)


class Searched:
    """A search, as a method or a user sees it.

    Every table is kinds × edges × operations: the normal cell, then any reduction cell.
    """

    def __init__(
        self, model: SearchModel, epoch: int | None, images: Batches | None = None
    ) -> None:
        self._model, self._images = model, images
        self.net, self.recipe = model.net, model.recipe
        self.shape = model.net.plan.shape
        self._epoch = epoch
        self.alpha = model.architecture.alpha
        self.kept, self.scores = model.architecture.kept, model.architecture.scores
        space = model.net.plan.space
        self.edges = space.links  # each row's source and target
        self.operations = tuple(space.cells.values())  # the name of each entry of a table
        self.keeps_every_edge = space.is_nb201  # even one with `none`
        self.settings = model.recipe.own_settings
        self.batch = model.batch  # α's images and labels, during a step

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        if self._epoch is None:
            raise UserError("within a step use progress.epoch, since a CUDA graph freezes an int.")
        return self._epoch

    def weights(self) -> Tensor:
        """Return the method's mix among the kept candidates; α's softmax if the mix is random."""
        return self._model.weights()

    def strengths(self) -> Tensor:
        """Return the weights, times those of the edges if the method learns any."""
        return self._model.strengths()

    def logits(self, images: Tensor, weights: Tensor | None = None) -> Tensor:
        """Run the super-net with this table of weights. Batch norm uses the batch's statistics."""
        return self._model.logits(images, self.weights() if weights is None else weights)

    def outputs(self, images: Tensor, weights: Tensor | None = None) -> Iterator[Output]:
        """Run the super-net, and yield each operation's own output on every edge of every cell."""
        return outputs(self.net, lambda: self.logits(images, weights))

    def parameters(
        self, cell: int, edge: int, op: str, *, gradients: bool = False
    ) -> dict[str, Tensor]:
        """Return one operation's weights by name, as views. `edge` is its row in `edges`.

        With `gradients`, return the same parts of their `.grad`.
        """
        return parameters_of(self.net, cell, edge, op, gradients=gradients)

    def log(self, name: str, value: Tensor | float) -> None:
        """Add a figure to the record of this epoch."""
        self._model.log(name, value)

    def batches(self, count: int = 0) -> Iterator[Batch]:
        """Yield α's images, augmented and in a new order: all batches, or at most `count`."""
        if self._images is None:
            raise UserError(
                "a search that is opened from its folder brings no images, and one within a step "
                "has only its `batch`."
            )
        return islice(self._images, count or None)

    def derive(self, strengths: Tensor | None = None) -> Genotype:
        """Keep each node's two strongest operations, from different sources (ACA eq. 3 and 4).

        In NAS-Bench-201's space, keep each edge's strongest.
        """
        with torch.no_grad():
            tables = by_kind(self.strengths() if strengths is None else strengths)
        return derive(tables, self.net.plan.space, self.recipe.allocation, self.recipe.skip_limit)


def offers(searched: Searched, kind: int) -> list[list[list[Edge]]]:
    """Return a cell's candidates with their strengths, by node and by edge, the strongest first."""
    table, names = searched.strengths()[kind].tolist(), searched.operations[kind]
    nodes = defaultdict(list)
    for (source, state), row, ops in zip(searched.edges, table, names, strict=True):
        edges = [Edge(op, source, rounded(value)) for op, value in zip(ops, row, strict=True)]
        nodes[state].append(sorted(edges, key=strength_of, reverse=True))
    return list(nodes.values())


def strength_of(edge: Edge) -> float:
    """Return an edge's strength, or 0 if it has none."""
    return edge.strength or 0


class Gradients(NamedTuple):
    """The gradients of the training loss."""

    weights: list[Tensor]
    mixes: Tensor  # cells × edges × operations


class WeightStep:
    """The step on the weights, as a method that replaces it sees it.

    Each cell has its own copy of the `mix`, so that their gradients stay apart.
    """

    def __init__(
        self,
        model: SearchModel,
        weights: Sequence[Tensor],
        mix: Tensor,
        batch: Batch,
        loss: Callable[..., tuple[Tensor, Metrics]],
    ) -> None:
        self._model, self._batch, self._loss = model, batch, loss
        self.progress, self.weights = model.progress, weights
        self.kinds = [cell.kind for cell in model.net.mixing]  # each cell's table of α
        self.mixes = torch.stack([mix[kind] for kind in self.kinds]).detach()
        self.metrics: Metrics = {}  # of the first pass

    def gradients(self, mixes: Tensor | None = None) -> Gradients:
        """Make one pass, by default with `self.mixes`, and return its gradients.

        Passes are in float32 and draw the same random numbers, so that they can be subtracted.
        """
        recipe, device = self._model.recipe, self._model.device
        given = (self.mixes if mixes is None else mixes).detach().requires_grad_()
        measure = partial(self._loss, strengths=given, precision="float32", by_cell=True)
        wanted = [*self.weights, given]
        same_draws = forked_random(device) if recipe.draws_in_a_pass else nullcontext()
        with same_draws, full_precision():
            found, metrics = gradients(measure, self._batch, wanted, recipe.accumulate)
        self.metrics = self.metrics or metrics
        return Gradients(list(found[:-1]), found[-1])
