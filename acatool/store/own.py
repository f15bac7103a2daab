"""The way back from a user's own training loop: a net, or its state dict, as a model."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from acatool.errors import UserError
from acatool.genotype.model import NB201
from acatool.genotype.sources import Opened
from acatool.nets.cells.target import TargetNet
from acatool.nets.classifier import Classifier
from acatool.plan.network import plan_source
from acatool.plan.shape import COMPACT, LAYOUTS, ShapeOptions
from acatool.seeds import seeded
from acatool.store.model import Model, ModelCard, read_card, unnamed_card

WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # DDP's prefix, and torch.compile's
FIRST_WEIGHT, CLASSIFIER = "stems.0.0.weight", "head.0.linear.weight"
TOLERANCE = 1e-3


def unwrapped(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    tensors = ((str(name), value) for name, value in state.items() if isinstance(value, Tensor))
    return {WRAPPERS.sub("", name): tensor for name, tensor in tensors}


def stack_shape(
    layout: str, first: Tensor, projection: Tensor, classifier: Tensor, cells: int
) -> dict[str, Any]:
    """What weights tell of a shape: from the stem's, the first cell's and the classifier's."""
    return {
        "layout": layout,
        "channels": len(projection) // (2 if cells < 3 else 1),  # then the first cell reduces
        "cells": cells,
        "classes": len(classifier),
        "input": LAYOUTS[layout].input.with_channels(first.shape[1]),
    }


def _shape(tensors: Mapping[str, Tensor], stored: Mapping[str, Any]) -> dict[str, Any]:
    def weight(key: str) -> Tensor:
        if key not in tensors or tensors[key].ndim < 2:
            raise UserError(f"the weights lack {key}, so they are not those of a built net.")
        return tensors[key]

    first, classifier = weight(FIRST_WEIGHT), weight(CLASSIFIER)
    if stored.get("layout") in (COMPACT, NB201):  # many cells have no weights to tell by
        return {**stored, "classes": len(classifier)}
    projection = weight("cells.0.inputs.1.1.weight")
    layout = "imagenet" if "stems.1.1.weight" in tensors else "cifar"
    cells = len({name.split(".")[1] for name in tensors if name.startswith("cells.")})
    shape = stack_shape(layout, first, projection, classifier, cells)
    shape["se"] = any(".gate." in name for name in tensors)
    return shape | {key: stored[key] for key in ("input", "align", "padded") if key in stored}


def net_with(opened: Opened, tensors: Mapping[str, Tensor], options: ShapeOptions) -> TargetNet:
    """From weights under our own names. Only the input's sides and `align` cannot be read there."""
    layout = str(options.get("layout") or opened.shape.get("layout")).lower()
    shape = _shape(tensors, {**opened.shape, "layout": layout})
    plan = plan_source(replace(opened, shape=shape), options)
    with seeded(torch.device("cpu"), 0):
        net = TargetNet(plan)
    given = {name: each for name, each in tensors.items() if not name.startswith("auxiliary.")}
    wanted = net.state_dict()
    cure = "Is this their genotype, and were only the net's weights changed, not its layers?"
    for name in [*wanted, *given]:
        if name not in wanted or name not in given:
            side = "lack" if name in wanted else "have no place for"
            raise UserError(f"the weights {side} {name}. {cure}")
        if given[name].shape != wanted[name].shape:
            sizes = f"{list(given[name].shape)} in the weights and {list(wanted[name].shape)}"
            raise UserError(f"{name} is {sizes} in the genotype's net. {cure}")
    net.load_state_dict(given)
    return net.eval()


def card_after_changes(stored: Mapping[str, Any], classes: int) -> ModelCard:
    """A model's card still holds after the user's own training, but not as its whole past."""
    if not stored:
        return unnamed_card(classes)
    card = read_card(stored)
    names = card.classes if len(card.classes) == classes else unnamed_card(classes).classes
    seen = card.seen and replace(card.seen, complete=False)
    return replace(card, classes=names, seen=seen, calibration=None)


@torch.no_grad()
def _require_same_function(theirs: nn.Module, ours: Classifier) -> None:
    """A replaced layer or a hook would otherwise be lost in silence."""
    device = next(theirs.parameters()).device
    modes = {module: module.training for module in theirs.modules()}
    pixels = torch.rand(2, *ours.shape.input, generator=torch.Generator().manual_seed(0))
    try:
        with seeded(device, 0):
            expected = theirs.eval()(pixels.to(next(theirs.parameters())))
    finally:
        for module, training in modes.items():
            module.training = training
    with seeded(device, 0):
        found = deepcopy(ours).to(expected)(pixels.to(expected))
    tolerance = max(TOLERANCE, 10 * torch.finfo(expected.dtype).eps)
    if not (found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1):
        raise UserError(
            "this net no longer computes what its genotype describes, or its weights are not "
            "finite. Undo changes to its layers and hooks, or export it with torch.onnx."
        )


def model_of(module: nn.Module, options: ShapeOptions) -> Model:
    """A copy on the CPU. The module may be wrapped, as by DDP, and is left as it was."""
    theirs = next((each for each in module.modules() if isinstance(each, Classifier)), None)
    if theirs is None:
        raise UserError("this module did not come from acatool.build or acatool.load_model.")
    if isinstance(theirs, TargetNet):
        opened = Opened(theirs.plan.genotype, theirs.shape.to_dict())
        ours: Classifier = net_with(opened, theirs.state_dict(), options)
    else:
        ours = deepcopy(theirs).cpu().float().eval()
    is_thinly_wrapped = unwrapped(module.state_dict()).keys() == theirs.state_dict().keys()
    _require_same_function(theirs if is_thinly_wrapped else module, ours)
    return Model(ours, card_after_changes(theirs.stored_card, ours.shape.classes))
