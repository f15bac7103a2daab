"""Weights that quark0/darts or one of its forks saved."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from acatool.console import say
from acatool.data.originals import STATISTICS
from acatool.errors import UserError
from acatool.genotype.model import INPUTS
from acatool.genotype.sources import Opened
from acatool.nets.cells.layers import OffsetConvs
from acatool.nets.cells.target import TargetCell, TargetNet
from acatool.plan.network import CellPlan, plan_source
from acatool.plan.shape import ShapeOptions
from acatool.store.own import stack_shape

# The auxiliary head, counters that torch 0.3 lacks, and what the thop profiler leaves behind.
UNUSED = re.compile(r"^auxiliary_head\.|(num_batches_tracked|total_ops|total_params)$")
REDUCE_NAMES = {"1.convs.0.": "conv_1.", "1.convs.1.": "conv_2.", "2.": "bn."}
BY_NODE = re.compile(r"\._ops\.\d+\.\d+\.\d+\.")  # FairDARTS: by node, source and repetition
OTHER_FORK = (
    "They come from a fork that builds its layers differently, which may change more than weights "
    "can show. Export them with that fork's own code, or train the genotype anew."
)


def _shape(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    layout, stem = ("imagenet", "stem0") if "stem0.0.weight" in tensors else ("cifar", "stem")
    keys = (f"{stem}.0.weight", "cells.0.preprocess1.op.1.weight", "classifier.weight")
    for key in keys:
        if key not in tensors or tensors[key].ndim < 2:
            raise UserError(f"it has no {key}, so it is not a network that DARTS saved.")
    first, projection, classifier = (tensors[key] for key in keys)
    cells = len({key.split(".")[1] for key in tensors if key.startswith("cells.")})
    return stack_shape(layout, first, projection, classifier, cells)


def _named(layers: nn.Module, prefix: str, inner: str = "op.") -> Iterator[tuple[str, Tensor]]:
    """Their layers come in the same order as ours, so most names differ only by a prefix."""
    reduces = any(isinstance(layer, OffsetConvs) for layer in layers.children())
    for name, tensor in layers.state_dict().items():
        if reduces:
            ours = next(start for start in REDUCE_NAMES if name.startswith(start))
            yield prefix + name.replace(ours, REDUCE_NAMES[ours], 1), tensor
        else:
            yield prefix + inner + name, tensor


def _edge_names(plan: CellPlan, *, by_node: bool) -> Iterator[str]:
    repetitions: Counter[tuple[int, int]] = Counter()
    for state, node in enumerate(plan.nodes, INPUTS):
        for edge in node:
            source = edge.edge.source
            number = repetitions.total()
            yield f"{state}.{source}.{repetitions[state, source]}" if by_node else str(number)
            repetitions[state, source] += 1


def _their_edges(net: TargetNet, *, by_node: bool) -> Iterator[tuple[str, str, nn.Module]]:
    """Each edge's prefix, its operation, and our layers for it."""
    for number, (cell, plan) in enumerate(zip(net.cells, net.plan.cells, strict=True)):
        assert isinstance(cell, TargetCell)
        edges = (edge for node in cell.edges_by_node() for edge in node)
        ops = (edge.edge.op for node in plan.nodes for edge in node)
        for name, op, edge in zip(_edge_names(plan, by_node=by_node), ops, edges, strict=True):
            yield f"cells.{number}._ops.{name}.", op, edge.op


def _their_names(net: TargetNet, *, by_node: bool) -> Iterator[tuple[str, Tensor]]:
    for index, stem in enumerate(net.stems):
        prefix = "stem." if net.plan.shape.layout == "cifar" else f"stem{index}."
        yield from _named(stem, prefix, "")
    for number, cell in enumerate(net.cells):
        assert isinstance(cell, TargetCell)
        for index, adapter in enumerate(cell.inputs):
            yield from _named(adapter, f"cells.{number}.preprocess{index}.")
    for prefix, op, layers in _their_edges(net, by_node=by_node):
        yield from _named(layers, prefix, "" if op == "conv_7x1_1x7" else "op.")
    yield from _named(net.head.get_submodule("0.linear"), "classifier.", "")


def _refuse_other_layers(net: TargetNet, tensors: Mapping[str, Tensor], by_node: bool) -> None:
    """Name the difference where it lies in the program, and not in the genotype."""
    for prefix, op, _ in _their_edges(net, by_node=by_node):
        own = [name for name in tensors if name.startswith(prefix)]
        if "pool" in op and own and all(tensors[name].ndim == 1 for name in own):
            raise UserError(
                f"these weights have a batch norm after each pool ({own[0]}), as DrNAS's do, "
                f"and DARTS's network has none. {OTHER_FORK}"
            )
    for name, _ in _their_names(net, by_node=by_node):
        layer, _, kind = name.rpartition(".")
        if kind == "running_mean" and name in tensors and f"{layer}.weight" not in tensors:
            raise UserError(
                f"the batch norm {layer} has no scale and shift in these weights (affine=False), "
                f"and DARTS's network has both. {OTHER_FORK}"
            )


def _fill(net: TargetNet, tensors: dict[str, Tensor]) -> None:
    by_node = any(map(BY_NODE.search, tensors))
    _refuse_other_layers(net, tensors, by_node)
    cure = "Is this the genotype that the weights were trained with?"
    for name, ours in _their_names(net, by_node=by_node):
        if UNUSED.search(name):
            continue
        if name not in tensors:
            raise UserError(f"the genotype needs {name}, which the file lacks. {cure}")
        theirs = tensors.pop(name)
        if theirs.shape != ours.shape:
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


def foreign_net(
    opened: Opened,
    state: Mapping[str, Tensor],
    options: ShapeOptions,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> TargetNet:
    """The network's size is read from the weights; only the input's sides cannot be."""
    tensors = {name: tensor for name, tensor in state.items() if not UNUSED.search(name)}
    plan = plan_source(Opened(opened.genotype, _shape(tensors)), options)
    if plan.genotype.allocation != "none" or plan.shape.se:
        raise UserError("DARTS's networks have no refills or SE. Use --allocation none.")
    net = TargetNet(plan)
    _fill(net, tensors)
    _normalise(net, mean, std)
    return net.eval()
