"""Export for PyTorch: as source, or as torch.export's program. Each is run before it is written."""

import io
import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acatool.deploy.runtime import random_pixels
from acatool.deploy.source import python_source
from acatool.errors import UserError, parsing
from acatool.files import require_signed_or_new, write_atomically, write_signed
from acatool.genotype.sources import require_replaceable
from acatool.genotype.stored import PROGRAM_DESCRIPTION, pack
from acatool.nets.cells.target import TargetNet
from acatool.seeds import seeded
from acatool.store.model import Model, describe, fingerprint, write_model

TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is more
CHECKED_IMAGES = 3


def _without_noise(net: nn.Module) -> nn.Module:
    """Copy a net with zeros in place of any noise, whose draws follow the memory layout."""
    quiet = deepcopy(net)
    for module in quiet.modules():
        if type(module).__name__ == "Filler":  # ours, or the exported source's
            module.register_forward_hook(lambda _module, _inputs, y: torch.zeros_like(y))
    return quiet


@torch.no_grad()
def _largest_error(theirs: nn.Module, ours: nn.Module, model: Model) -> float:
    """Return the largest difference between two nets' logits, and refuse a large one."""
    pixels, logits = random_pixels(CHECKED_IMAGES, model.net.architecture.input), []
    for net in (theirs, ours):
        with seeded(torch.device("cpu"), 0):
            logits.append(net(pixels))
    error = float((logits[0] - logits[1]).abs().max())
    if not error <= TOLERANCE * max(float(logits[1].abs().max()), 1):
        raise UserError(
            f"the exported net's logits differ from ours by {error:.3g}, so nothing was written. "
            "Check that the weights are finite."
        )
    return error


def write_source(model: Model, out: Path, overwrite: bool) -> float:
    """Write a net's source, with trained weights beside it, and return its largest error."""
    net = model.net
    if not isinstance(net, TargetNet):
        raise UserError("only a genotype's network can be written as source. Export to .pt2.")
    weights = out.with_suffix(".safetensors") if model.trained else None
    holds_them_already = weights and model.file and weights.resolve() == model.file.resolve()
    require_signed_or_new(out, overwrite)
    if weights and not holds_them_already:
        require_replaceable(weights, overwrite, fingerprint(net))
    source = python_source(net.plan, model.card, weights)
    module: dict[str, Any] = {"__file__": str(out)}
    exec(compile(source, out, "exec"), module)  # our own text, in which a user's is only quoted
    with seeded(torch.device("cpu"), 0):
        theirs = module["Network"](None) if weights else module["Network"]()
    theirs.load_state_dict(net.state_dict())
    error = _largest_error(_without_noise(theirs).eval(), _without_noise(net), model)
    if weights and not holds_them_already:
        write_model(replace(model, card=model.card.for_deployment()), weights)
    write_signed(out, source, overwrite)
    return error


def write_program(model: Model, out: Path, overwrite: bool) -> float:
    """Write a net as torch.export's program for any batch size, and return its largest error."""
    require_replaceable(out, overwrite, fingerprint(model.net))
    example = random_pixels(2, model.net.architecture.input)
    with parsing("torch.export cannot trace this net"):
        any_batch = ({0: torch.export.Dim.DYNAMIC},)  # type: ignore[attr-defined,unused-ignore]
        program = torch.export.export(model.net, (example,), dynamic_shapes=any_batch)
    error = _largest_error(program.module(), model.net, model)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names folders of this machine
    description = pack(describe(replace(model, card=model.card.for_deployment())))
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={PROGRAM_DESCRIPTION: json.dumps(description)})
    write_atomically(out, file.getvalue())
    return error
