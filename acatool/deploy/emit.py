"""A model as an ONNX file's content."""

from collections.abc import Callable
from typing import Any

import onnx
import torch

from acatool.deploy.emit_cells import emit_cells
from acatool.deploy.emit_stochastic import emit_ensemble
from acatool.deploy.graph import Graph
from acatool.nets.cells.target import TargetNet
from acatool.nets.nsa.ensemble import Ensemble
from acatool.store.model import Model

# Each adds a net's nodes to a graph, and returns the name of the logits.
EMITTERS: dict[type, Callable[[Any, Graph], str]] = {TargetNet: emit_cells, Ensemble: emit_ensemble}


@torch.no_grad()
def to_onnx(
    model: Model, precision: str = "fp32", *, padded: bool | None = None
) -> onnx.ModelProto:
    shape = model.net.shape
    graph = Graph(precision, padded=shape.padded if padded is None else padded)
    logits = EMITTERS[type(model.net)](model.net, graph)
    return graph.finish(logits, shape.input, shape.classes, model.description())
