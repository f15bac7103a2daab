"""Weights that quark0/darts or one of its forks saved."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from acatool.console import say
from acatool.data.originals import STATISTICS
from acatool.errors import UserError, within
from acatool.files import load_tensors
from acatool.genotype.sources import Opened
from acatool.models.model import Model, numbered_classes
from acatool.nets.layers import OffsetConvs
from acatool.nets.target import TargetCell, TargetNet
from acatool.plan.network import plan_source
from acatool.plan.shape import LAYOUTS, ShapeOptions

# The auxiliary head, counters that torch 0.3 lacks, and what the thop profiler leaves behind.
UNUSED = re.compile(r"^auxiliary_head\.|(num_batches_tracked|total_ops|total_params)$")
REDUCE_NAMES = {"1.convs.0.": "conv_1.", "1.convs.1.": "conv_2.", "2.": "bn."}


def _read(path: Path) -> dict[str, Tensor]:
    stored: Mapping[Any, Any] = load_tensors(path)
    stored = next(
        (stored[key] for key in ("state_dict", "model") if isinstance(stored.get(key), dict)),
        stored,
    )
    named = {str(key).removeprefix("module."): value for key, value in stored.items()}
    return {k: v for k, v in named.items() if isinstance(v, Tensor) and not UNUSED.search(k)}


def _shape(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    layout, stem = ("imagenet", "stem0") if "stem0.0.weight" in tensors else ("cifar", "stem")
    keys = (f"{stem}.0.weight", "cells.0.preprocess1.op.1.weight", "classifier.weight")
    for key in keys:
        if key not in tensors or tensors[key].ndim < 2:
            raise UserError(f"it has no {key}, so it is not a network that DARTS saved.")
    first, projection, classifier = (tensors[key] for key in keys)
    cells = len({key.split(".")[1] for key in tensors if key.startswith("cells.")})
    return {
        "layout": layout,
        "channels": len(projection) // (2 if cells < 3 else 1),  # then the first cell reduces
        "cells": cells,
        "classes": len(classifier),
        "input": LAYOUTS[layout].input.with_channels(first.shape[1]),
    }


def _named(layers: nn.Module, prefix: str, inner: str = "op.") -> Iterator[tuple[str, Tensor]]:
    """Their layers come in the same order as ours, so most names differ only by a prefix."""
    reduces = any(isinstance(layer, OffsetConvs) for layer in layers.children())
    for name, tensor in layers.state_dict().items():
        if reduces:
            ours = next(start for start in REDUCE_NAMES if name.startswith(start))
            yield prefix + name.replace(ours, REDUCE_NAMES[ours], 1), tensor
        else:
            yield prefix + inner + name, tensor


def _their_names(net: TargetNet) -> Iterator[tuple[str, Tensor]]:
    for index, stem in enumerate(net.stems):
        yield from _named(
            stem, "stem." if net.plan.shape.layout == "cifar" else f"stem{index}.", ""
        )
    for number, (cell, plan) in enumerate(zip(net.cells, net.plan.cells, strict=True)):
        assert isinstance(cell, TargetCell)
        for index, adapter in enumerate(cell.inputs):
            yield from _named(adapter, f"cells.{number}.preprocess{index}.")
        edges = (edge for node in cell.edges_by_node() for edge in node)
        ops = (edge.edge.op for node in plan.nodes for edge in node)
        for index, (edge, op) in enumerate(zip(edges, ops, strict=True)):
            inner = "" if op == "conv_7x1_1x7" else "op."
            yield from _named(edge.op, f"cells.{number}._ops.{index}.", inner)
    yield from _named(net.head.get_submodule("0.linear"), "classifier.", "")


def _fill(net: TargetNet, tensors: dict[str, Tensor]) -> None:
    cure = "Is this the genotype that the weights were trained with?"
    for name, ours in _their_names(net):
        if UNUSED.search(name):
            continue
        if name not in tensors:
            raise UserError(f"the genotype needs {name}, which the file lacks. {cure}")
        if (theirs := tensors.pop(name)).shape != ours.shape:
            sizes = f"{list(theirs.shape)} in the file and {list(ours.shape)} in the genotype's net"
            raise UserError(f"{name} is {sizes}. {cure}")
        ours.copy_(theirs)
    if tensors:
        raise UserError(f"the genotype has no place for {next(iter(tensors))}. {cure}")


def _normalise(net: TargetNet, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
    colours = net.plan.shape.input.channels
    name = "cifar10" if net.plan.shape.layout == "cifar" else "imagenet"
    usual = dict(zip(("mean", "std"), STATISTICS[name], strict=True))
    chosen = {"mean": mean or usual["mean"], "std": std or usual["std"]}
    for flag, values in chosen.items():
        usable = all(abs(value) < 1e6 and (flag == "mean" or value > 0) for value in values)
        if len(values) not in (1, colours) or not usable:
            raise UserError(
                f"--{flag} takes 1 or {colours} numbers for pixels in [0, 1]; a std is above 0."
            )
    if not (mean and std):
        assumed = " and ".join(flag for flag, given in (("mean", mean), ("std", std)) if not given)
        say(f"The weights carry no normalisation: assuming {name}'s {assumed} (--mean, --std).")
    net.set_normalisation(*chosen.values())


def foreign_model(
    opened: Opened,
    path: Path,
    options: ShapeOptions,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Model:
    """The network's size is read from the weights; only the input's sides cannot be."""
    with within(path):
        tensors = _read(path)
        plan = plan_source(Opened(opened.genotype, _shape(tensors)), options)
        if plan.genotype.allocation != "none" or plan.shape.se:
            raise UserError("DARTS's networks have no refills or SE. Use --allocation none.")
        net = TargetNet(plan)
        _fill(net, tensors)
    _normalise(net, mean, std)
    return Model(net.eval(), numbered_classes(plan.shape.classes), file=path)
