"""A search as a method, or its user, gets to see it."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from acatool.data.batches import Batch, Batches
from acatool.errors import UserError
from acatool.genotype.derive import derive
from acatool.genotype.model import Genotype
from acatool.plan.shape import Shape
from acatool.search.architecture import by_kind

if TYPE_CHECKING:
    from acatool.search.bilevel import BilevelStep


class Searched:
    """Every table is kinds × edges × operations: the normal cell, then any reduction cell."""

    def __init__(self, step: "BilevelStep", epoch: int, images: Batches | None = None) -> None:
        self._step, self._images = step, images
        self.net, self.recipe = step.net, step.recipe
        self.epoch = epoch  # how many have ended
        self.alpha = step.architecture.alpha
        self.kept, self.scores = step.architecture.kept, step.architecture.scores
        space = step.net.plan.space
        self.edges = space.links  # each row's source and target
        self.operations = tuple(space.cells.values())  # the name of each entry of a table
        self.keeps_every_edge = space.is_nb201  # even one with `none`
        self.settings = step.recipe.own_settings

    @property
    def shape(self) -> Shape:
        return self.net.plan.shape

    def weights(self) -> Tensor:
        """The method's mix among the kept candidates; α's softmax if the mix is random."""
        return self._step.weights()

    def strengths(self) -> Tensor:
        """The weights, times those of the edges if the method learns any."""
        return self._step.strengths()

    def logits(self, images: Tensor, weights: Tensor | None = None) -> Tensor:
        """The super-net's, with its operations mixed by this table. Batch norm uses the batch."""
        return self._step.logits(images, self.weights() if weights is None else weights)

    def batches(self, count: int = 0) -> Iterator[Batch]:
        """Of α's images, augmented and in a new order: all, or at most `count`."""
        if self._images is None:
            raise UserError("a search that is opened from its folder brings no images.")
        return islice(self._images, count or None)

    def derive(self, strengths: Tensor | None = None) -> Genotype:
        """Each node's two strongest operations, from different sources (ACA eq. 3 and 4); or in
        NAS-Bench-201, each edge's strongest."""
        with torch.no_grad():
            tables = by_kind(self.strengths() if strengths is None else strengths)
        return derive(tables, self.net.plan.space, self.recipe.allocation, self.recipe.skip_limit)
