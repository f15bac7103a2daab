"""A genotype's net from a bare state dict: one of ours, or one that DARTS or a fork saved."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acatool.console import say
from acatool.data.originals import STATISTICS
from acatool.errors import UserError
from acatool.genotype.model import INPUTS, NB201
from acatool.genotype.sources import Opened
from acatool.nets.cells.layers import OffsetConvs
from acatool.nets.cells.target import TargetCell, TargetNet
from acatool.plan.network import plan_source
from acatool.plan.shape import COMPACT, LAYOUTS, ShapeOptions
from acatool.seeds import seeded

Tensors = Mapping[str, Tensor]

HOLDERS = ("state", "net", "state_dict", "model_state_dict", "model")  # of weights, in checkpoints
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # DDP's prefix, and torch.compile's
OUR_STEM, OUR_CLASSIFIER = "stems.0.0.weight", "head.0.linear.weight"
# DARTS's auxiliary head, counters that torch 0.3 lacks, and what the thop profiler leaves behind.
UNUSED = re.compile(r"^auxiliary_head\.|(num_batches_tracked|total_ops|total_params)$")
REDUCE_NAMES = {"1.convs.0.": "conv_1.", "1.convs.1.": "conv_2.", "2.": "bn."}
BY_NODE = re.compile(r"\._ops\.\d+\.\d+\.\d+\.")  # FairDARTS: by node, source and repetition
MISFIT = (
    "Is this the genotype that they were trained with? Weights of a net whose layers were changed, "
    "or of a fork with other layers such as DrNAS, must be exported by their own code."
)


def unwrapped(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return the tensors of a state dict or a checkpoint, without any wrapper's prefix."""
    for holder in HOLDERS:
        if isinstance(state.get(holder), Mapping):
            state = state[holder]
    tensors = ((str(name), value) for name, value in state.items() if isinstance(value, Tensor))
    return {WRAPPERS.sub("", name): tensor for name, tensor in tensors}


def _weight(tensors: Tensors, name: str) -> Tensor:
    if name not in tensors or tensors[name].ndim < 2:
        raise UserError(f"the weights lack {name}, so neither acatool nor DARTS saved them.")
    return tensors[name]


def _shape_from(
    tensors: Tensors, layout: str, stem: str, projection: str, classifier: str
) -> dict[str, Any]:
    """Infer a shape from the named weights of the stem, the first cell and the classifier."""
    colours = _weight(tensors, stem).shape[1]
    cells = len({name.split(".")[1] for name in tensors if name.startswith("cells.")})
    first_width = len(_weight(tensors, projection))
    return {
        "layout": layout,
        "channels": first_width // 2 if cells < 3 else first_width,  # then the first cell reduces
        "cells": cells,
        "classes": len(_weight(tensors, classifier)),
        "input": LAYOUTS[layout].input.with_channels(colours),
    }


def _require_fit(given: Tensors, wanted: Tensors) -> None:
    """Refuse weights whose names or sizes differ from those that the net needs."""
    for name, tensor in wanted.items():
        if name not in given:
            raise UserError(f"the weights lack {name}. {MISFIT}")
        if given[name].shape != tensor.shape:
            sizes = f"{list(given[name].shape)} in the weights and {list(tensor.shape)}"
            raise UserError(f"{name} is {sizes} in the genotype's net. {MISFIT}")
    for name in given:
        if name not in wanted:
            raise UserError(f"the genotype's net has no place for {name}. {MISFIT}")


def _our_shape(tensors: Tensors, stored: Mapping[str, Any]) -> dict[str, Any]:
    if stored["layout"] in (COMPACT, NB201):  # many of their cells have no weights to tell by
        return {**stored, "classes": len(_weight(tensors, OUR_CLASSIFIER))}
    layout = "imagenet" if "stems.1.1.weight" in tensors else "cifar"
    shape = _shape_from(tensors, layout, OUR_STEM, "cells.0.inputs.1.1.weight", OUR_CLASSIFIER)
    shape["se"] = any(".gate." in name for name in tensors)
    return shape | {key: stored[key] for key in ("input", "align", "padded") if key in stored}


def our_net(opened: Opened, tensors: Tensors, options: ShapeOptions) -> TargetNet:
    """Build a net from weights with our names, which give all but the input's sides and `align`."""
    layout = str(options.get("layout") or opened.shape.get("layout")).lower()
    shape = _our_shape(tensors, {**opened.shape, "layout": layout})
    plan = plan_source(replace(opened, shape=shape), options)
    with seeded(torch.device("cpu"), 0):
        net = TargetNet(plan)
    given = {name: each for name, each in tensors.items() if not name.startswith("auxiliary.")}
    _require_fit(given, net.state_dict())
    net.load_state_dict(given)
    return net.eval()


def _named(layers: nn.Module, prefix: str, inner: str = "op.") -> Iterator[tuple[str, Tensor]]:
    """Rename a block's tensors. DARTS's layers come in our order, so most need only a prefix."""
    reduces = any(isinstance(layer, OffsetConvs) for layer in layers.children())
    for name, tensor in layers.state_dict().items():
        if reduces:
            ours = next(start for start in REDUCE_NAMES if name.startswith(start))
            yield prefix + name.replace(ours, REDUCE_NAMES[ours], 1), tensor
        else:
            yield prefix + inner + name, tensor


def _darts_names(net: TargetNet, by_node: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of our net under DARTS's name for it."""
    for index, stem in enumerate(net.stems):
        prefix = "stem." if net.shape.layout == "cifar" else f"stem{index}."
        yield from _named(stem, prefix, "")
    for number, (cell, plan) in enumerate(zip(net.cells, net.plan.cells, strict=True)):
        assert isinstance(cell, TargetCell)
        for index, adapter in enumerate(cell.inputs):
            yield from _named(adapter, f"cells.{number}.preprocess{index}.")
        repeats: Counter[str] = Counter()
        for state, edges in enumerate(cell.edges_by_node(), INPUTS):
            for edge, planned in zip(edges, plan.nodes[state - INPUTS], strict=True):
                link = f"{state}.{edge.source}"
                name = f"{link}.{repeats[link]}" if by_node else repeats.total()
                inner = "" if planned.edge.op == "conv_7x1_1x7" else "op."
                yield from _named(edge.op, f"cells.{number}._ops.{name}.", inner)
                repeats[link] += 1
    yield from _named(net.classifier(), "classifier.", "")


def _likely_data_set(net: TargetNet, data: object) -> str:
    """Return the published data set that `data` names, or else the one that the net suggests."""
    typed = Path(data).name.lower() if isinstance(data, str | Path) else ""
    named = re.sub(r"[-_]|python$|batches-py$", "", typed)
    if named in STATISTICS:
        return named
    if net.shape.layout == "imagenet":
        return "imagenet"
    return "cifar100" if net.shape.classes == 100 else "cifar10"


def normalise(
    net: TargetNet, mean: Sequence[float] | None, std: Sequence[float] | None, data: object
) -> None:
    """Give another program's net the normalisation that is named, or else its data set's."""
    colours, name = net.shape.input.channels, _likely_data_set(net, data)
    if not (mean and std):
        say(f"The weights carry no normalisation: assuming {name}'s, but for any --mean or --std.")
    usual_mean, usual_std = STATISTICS[name]
    mean, std = mean or usual_mean, std or usual_std
    usable = all(abs(value) < 1e6 for value in (*mean, *std)) and min(std) > 0
    if not (usable and {len(mean), len(std)} <= {1, colours}):
        raise UserError(
            f"--mean and --std take 1 or {colours} numbers for pixels in [0, 1]; a std is above 0."
        )
    net.set_normalisation(mean, std)


def darts_net(opened: Opened, state: Tensors, options: ShapeOptions) -> TargetNet:
    """Build a net from weights with DARTS's names, which give all but the input's sides."""
    given = {name: tensor for name, tensor in state.items() if not UNUSED.search(name)}
    layout, stem = ("imagenet", "stem0") if "stem0.0.weight" in given else ("cifar", "stem")
    projection = "cells.0.preprocess1.op.1.weight"
    shape = _shape_from(given, layout, f"{stem}.0.weight", projection, "classifier.weight")
    plan = plan_source(Opened(opened.genotype, shape), options)
    if plan.genotype.allocation != "none" or plan.shape.se:
        raise UserError("DARTS's networks have no refills or SE. Use --allocation none.")
    net = TargetNet(plan)
    by_node = any(map(BY_NODE.search, given))
    wanted = {name: each for name, each in _darts_names(net, by_node) if not UNUSED.search(name)}
    _require_fit(given, wanted)
    for name, tensor in wanted.items():
        tensor.copy_(given[name])
    return net.eval()
